//! Chooses ports by `IB_HCA`, whose grammar is `[^][=]device[:port[:rail[:plane]]],...`.

use oxccl_sdk::{Error, Result};

/// A port's rail and plane, if the user gave them. Ports are sorted by these. The runtime pairs two
/// hosts' ports by position, so ports on the same rail are paired.
pub(crate) type RailAndPlane = [Option<u16>; 2];

#[derive(Debug)]
struct HcaEntry {
    device: String,
    port: Option<u16>,
    rail_and_plane: RailAndPlane,
}

#[derive(Debug)]
pub(crate) struct HcaFilter {
    excludes: bool,
    /// Whether entries are whole names, instead of prefixes.
    exact: bool,
    entries: Vec<HcaEntry>,
}

impl HcaEntry {
    fn parse(text: &str) -> Option<Self> {
        let mut fields = text.split(':').map(str::trim);
        let device = fields.next().filter(|name| !name.is_empty())?.into();
        let mut number = || match fields.next() {
            None | Some("" | "-1") => Some(None),
            Some(digits) => digits.parse().ok().map(Some),
        };
        let entry = Self { device, port: number()?, rail_and_plane: [number()?, number()?] };
        fields.next().is_none().then_some(entry)
    }
}

impl HcaFilter {
    pub(crate) fn parse(pattern: &str) -> Result<Self> {
        let mut rest = pattern;
        let mut has = |mark| rest.strip_prefix(mark).map(|after| rest = after).is_some();
        let excludes = has('^');
        let exact = has('=');
        let entry = |text: &str| {
            HcaEntry::parse(text).ok_or_else(|| {
                Error::new(format!(
                    "IB_HCA has {text:?}, which is not device[:port[:rail[:plane]]]"
                ))
            })
        };
        let entries = rest.split(',').filter(|text| !text.trim().is_empty()).map(entry);
        Ok(Self { excludes, exact, entries: entries.collect::<Result<_>>()? })
    }

    /// The rail and plane of a port, or `None` if it may not be used. As in NCCL, an empty list
    /// matches every port.
    pub(crate) fn select(&self, device: &str, port: u8) -> Option<RailAndPlane> {
        let names = |entry: &&HcaEntry| {
            let rest = device.strip_prefix(&entry.device);
            rest.is_some_and(|rest| rest.is_empty() || !self.exact)
                && entry.port.is_none_or(|number| number == u16::from(port))
        };
        let entry = self.entries.iter().find(names);
        let is_listed = entry.is_some() || self.entries.is_empty();
        (is_listed != self.excludes).then(|| entry.map_or([None; 2], |entry| entry.rail_and_plane))
    }

    /// Whether every possible port of `device` is excluded.
    pub(crate) fn excludes_device(&self, device: &str) -> bool {
        (1..=u8::MAX).all(|port| self.select(device, port).is_none())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PORTS: [(&str, u8); 5] =
        [("mlx5_0", 1), ("mlx5_1", 1), ("mlx5_1", 2), ("mlx5_10", 1), ("bnxt_re0", 1)];

    #[test]
    fn patterns_choose_ports() {
        let cases: [(&str, &[usize]); 12] = [
            ("", &[0, 1, 2, 3, 4]),
            ("mlx5", &[0, 1, 2, 3]),
            ("mlx5_1", &[1, 2, 3]),
            ("=mlx5_1", &[1, 2]),
            ("=mlx5_0:1,mlx5_1:2", &[0, 2]),
            ("mlx5:2, bnxt,", &[2, 4]),
            ("^mlx5_1", &[0, 4]),
            ("^=mlx5_1,bnxt_re0", &[0, 3]),
            ("^=mlx5_1:2", &[0, 1, 3, 4]),
            ("=mlx5_1::0:1", &[1, 2]),
            ("=mlx5", &[]),
            ("^", &[]),
        ];
        for (pattern, expected) in cases {
            let filter = HcaFilter::parse(pattern).unwrap();
            let admitted = |&index: &usize| filter.select(PORTS[index].0, PORTS[index].1).is_some();
            assert_eq!(Vec::from_iter((0..PORTS.len()).filter(admitted)), expected, "{pattern}");
        }
    }

    #[test]
    fn a_device_is_excluded_only_if_all_its_ports_are() {
        let excludes_device =
            |pattern| HcaFilter::parse(pattern).unwrap().excludes_device("mlx5_1");
        assert_eq!(["^mlx5", "=mlx5_10", "bnxt:1"].map(excludes_device), [true; 3]);
        assert_eq!(["", "mlx5:2", "^mlx5_1:1", "^=mlx5"].map(excludes_device), [false; 4]);
    }

    #[test]
    fn a_port_has_the_rail_and_plane_of_its_entry() {
        let filter = HcaFilter::parse("=mlx5_0:1:3:1,mlx5_1::2,mlx5_10").unwrap();
        let rail_and_plane =
            ["mlx5_0", "mlx5_1", "mlx5_10"].map(|name| filter.select(name, 1).unwrap());
        assert_eq!(rail_and_plane, [[Some(3), Some(1)], [Some(2), None], [None, None]]);
    }

    #[test]
    fn a_bad_entry_is_named() {
        for bad in ["mlx5_0:one", ":1", "mlx5_0:1:2:3:4", "mlx5_0:1:-2"] {
            let error = HcaFilter::parse(&format!("mlx5_1,{bad}")).unwrap_err().to_string();
            assert!(error.starts_with(&format!("IB_HCA has {bad:?}")), "{error}");
        }
    }
}
