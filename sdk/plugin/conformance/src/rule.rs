//! The [`Rule`] type.

use crate::worker::TestContext;

/// A requirement on a plugin, and its test.
pub(crate) struct Rule {
    pub(crate) name: &'static str,
    pub(crate) demand: &'static str,
    /// How many processes run the test together.
    pub(crate) sides: usize,
    /// Whether to skip the later rules of the group if this rule fails.
    pub(crate) is_basic: bool,
    /// Returns only if the rule passes.
    pub(crate) test: fn(&TestContext),
}

impl Rule {
    pub(crate) const fn single(
        name: &'static str,
        test: fn(&TestContext),
        demand: &'static str,
    ) -> Self {
        Self { name, demand, sides: 1, is_basic: false, test }
    }

    pub(crate) const fn paired(
        name: &'static str,
        test: fn(&TestContext),
        demand: &'static str,
    ) -> Self {
        Self { sides: 2, ..Self::single(name, test, demand) }
    }

    pub(crate) const fn basic(self) -> Self {
        Self { is_basic: true, ..self }
    }

    /// Whether `name` is the name of this rule or of its group.
    pub(crate) fn matches(&self, name: &str) -> bool {
        self.name == name || self.name.split_once('.').is_some_and(|(group, _)| group == name)
    }
}

/// Whether a user could write `name` in a setting that lists names.
pub(crate) fn is_usable(name: &str) -> bool {
    let is_special = |c: char| c.is_control() || ",;:^".contains(c);
    !name.is_empty() && name.trim() == name && !name.contains(is_special)
}
