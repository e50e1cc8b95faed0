//! Parses `NCCL_ALGO` and `NCCL_PROTO`: `[function:][^]name,name;function:...`.

use std::collections::BTreeMap;

use oxccl_abi::Collective;

/// The names that each collective may use.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct NameFilter {
    /// Keyed by the even form of a collective. `None` is the rule for all unlisted collectives.
    rules: BTreeMap<Option<Collective>, FilterRule>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct FilterRule {
    excludes: bool,
    /// In lower case.
    names: Vec<String>,
}

/// A collective as the grammar spells it.
fn function(collective: Collective) -> String {
    collective.name().replace('_', "")
}

impl NameFilter {
    /// Parses `text`. Each name must be in `known`, ignoring case.
    pub(crate) fn parse(text: &str, known: &[&str]) -> Result<Self, String> {
        let mut rules = BTreeMap::new();
        let entries = text.split(';').map(str::trim).filter(|entry| !entry.is_empty());
        for (position, entry) in entries.enumerate() {
            let (collective, list) = match entry.split_once(':') {
                Some((prefix, list)) => (Some(Self::collective(prefix.trim())?), list.trim()),
                None if position == 0 => (None, entry),
                None => {
                    return Err(format!(
                        "{entry:?} needs a collective and a colon before it, as all but the first \
                         entry do"
                    ));
                }
            };
            let (excludes, list) =
                list.strip_prefix('^').map_or((false, list), |rest| (true, rest));
            let names: Vec<&str> =
                list.split(',').map(str::trim).filter(|name| !name.is_empty()).collect();
            if let Some(name) =
                names.iter().find(|name| !known.iter().any(|k| k.eq_ignore_ascii_case(name)))
            {
                return Err(format!("{name:?} is none of: {}", known.join(", ")));
            }
            if names.is_empty() {
                return Err(format!("{entry:?} names nothing"));
            }
            let names = names.into_iter().map(str::to_ascii_lowercase).collect();
            rules.insert(collective, FilterRule { excludes, names });
        }
        Ok(Self { rules })
    }

    fn collective(name: &str) -> Result<Collective, String> {
        let even = || Collective::ALL.iter().copied().filter(|collective| !collective.is_uneven());
        even().find(|&c| function(c).eq_ignore_ascii_case(&name.replace('_', ""))).ok_or_else(
            || {
                format!(
                    "{name:?} is none of: {}",
                    even().map(function).collect::<Vec<_>>().join(", ")
                )
            },
        )
    }

    fn rule(&self, collective: Collective) -> Option<&FilterRule> {
        self.rules.get(&Some(collective.even())).or(self.rules.get(&None))
    }

    /// Whether `collective` may use an algorithm or protocol that has any of `names`.
    pub(crate) fn allows(&self, collective: Collective, names: &[&str]) -> bool {
        self.rule(collective).is_none_or(|rule| {
            let is_listed = |name: &&str| rule.names.iter().any(|n| n.eq_ignore_ascii_case(name));
            names.iter().any(is_listed) != rule.excludes
        })
    }

    /// Whether the rule for `collective` lists `name`, as opposed to just not excluding it.
    pub(crate) fn asks_for(&self, collective: Collective, name: &str) -> bool {
        self.rule(collective).is_some_and(|rule| !rule.excludes) && self.allows(collective, &[name])
    }

    /// The canonical spelling, which is empty if there are no rules.
    pub(crate) fn text(&self) -> String {
        let entry = |(collective, rule): (&Option<Collective>, &FilterRule)| {
            let prefix =
                collective.map(|collective| function(collective) + ":").unwrap_or_default();
            format!("{prefix}{}{}", if rule.excludes { "^" } else { "" }, rule.names.join(","))
        };
        self.rules.iter().map(entry).collect::<Vec<_>>().join(";")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const KNOWN: [&str; 3] = ["Ash", "Birch", "ELM"];

    fn allowed(text: &str, collective: Collective) -> Vec<&'static str> {
        let selection = NameFilter::parse(text, &KNOWN).unwrap();
        KNOWN.into_iter().filter(|name| selection.allows(collective, &[name])).collect()
    }

    #[test]
    fn later_entries_replace_earlier_ones_for_their_collective() {
        let text = "ash;allreduce:^birch;AllGather:birch;allgather:elm,BIRCH";
        assert_eq!(allowed(text, Collective::BROADCAST), ["Ash"]);
        assert_eq!(allowed(text, Collective::ALL_REDUCE), ["Ash", "ELM"]);
        assert_eq!(allowed(text, Collective::ALL_GATHER_V), ["Birch", "ELM"]);
        assert_eq!(allowed("reduce:ash", Collective::ALL_REDUCE), KNOWN);
        assert_eq!(allowed("", Collective::REDUCE), KNOWN);
    }

    #[test]
    fn spacing_and_case_make_no_difference() {
        let text = |text| NameFilter::parse(text, &KNOWN).unwrap().text();
        assert_eq!(text(" Ash , birch, ; all_reduce : ^ ELM ;"), "ash,birch;allreduce:^elm");
    }

    #[test]
    fn an_error_lists_the_valid_names() {
        let error = |text| NameFilter::parse(text, &KNOWN).unwrap_err();
        assert_eq!(error("ash,birc"), r#""birc" is none of: Ash, Birch, ELM"#);
        assert!(
            error("bcast:ash").starts_with(r#""bcast" is none of: allreduce, reduce, broadcast,"#)
        );
        assert!(error("reduce:ash;birch").starts_with(r#""birch" needs a collective"#));
        assert_eq!(error("reduce:^"), r#""reduce:^" names nothing"#);
    }
}
