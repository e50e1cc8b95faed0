//! The results of a check.

use std::fmt;

/// The result of one rule.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Finding {
    /// The plugin followed the rule. The text, which may be empty, is what was observed.
    Kept(String),
    /// The plugin broke the rule. The text says how.
    Broken(String),
    /// The rule was not tried. The text says why.
    Untried(String),
}

/// A rule and its result. It displays as one line.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Verdict {
    /// The rule's name, such as `net.order`.
    pub rule: &'static str,
    /// What the rule requires.
    pub demand: &'static str,
    /// The result.
    pub finding: Finding,
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (word, detail) = match &self.finding {
            Finding::Kept(seen) => ("ok", seen),
            Finding::Broken(how) => ("BROKEN", how),
            Finding::Untried(why) => ("untried", why),
        };
        write!(f, "{word:<8}{:<19}{}", self.rule, self.demand)?;
        if !detail.is_empty() {
            f.write_str(": ")?;
        }
        // Part of this text comes from the plugin, so escape control characters.
        detail.chars().try_for_each(|c| match c.is_control() {
            true => write!(f, "{}", c.escape_debug()),
            false => write!(f, "{c}"),
        })
    }
}

/// The results of all rules that apply to a plugin.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Report {
    /// In the order in which the rules were tried.
    pub verdicts: Vec<Verdict>,
}

impl Report {
    /// The names of the rules that the plugin broke. It has passed if there are none.
    pub fn broken(&self) -> Vec<&'static str> {
        let broken = self.verdicts.iter().filter(|v| matches!(v.finding, Finding::Broken(_)));
        broken.map(|result| result.rule).collect()
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.verdicts.iter().try_for_each(|result| writeln!(f, "{result}"))
    }
}
