//! What a rule is.

use crate::probe::Probe;

/// Something that a plugin must do, and the test of it.
pub(crate) struct Rule {
    pub(crate) name: &'static str,
    pub(crate) demand: &'static str,
    /// How many processes run the test together.
    pub(crate) sides: usize,
    /// Whether the later rules of its group are pointless once it is broken.
    pub(crate) is_basic: bool,
    /// Returns only if the rule is kept.
    pub(crate) test: fn(&Probe),
}

impl Rule {
    pub(crate) const fn alone(name: &'static str, test: fn(&Probe), demand: &'static str) -> Self {
        Self { name, demand, sides: 1, is_basic: false, test }
    }

    pub(crate) const fn paired(name: &'static str, test: fn(&Probe), demand: &'static str) -> Self {
        Self { sides: 2, ..Self::alone(name, test, demand) }
    }

    pub(crate) const fn basic(self) -> Self {
        Self { is_basic: true, ..self }
    }

    /// Whether `name` is its own, or that of its group.
    pub(crate) fn answers_to(&self, name: &str) -> bool {
        self.name == name || self.name.split_once('.').is_some_and(|(group, _)| group == name)
    }
}

/// Whether a user could write `name` in a setting that lists names.
pub(crate) fn is_usable(name: &str) -> bool {
    let is_special = |c: char| c.is_control() || ",;:^".contains(c);
    !name.is_empty() && name.trim() == name && !name.contains(is_special)
}
