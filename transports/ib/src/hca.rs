//! Chooses ports by `IB_HCA`, whose grammar is `[^][=]device[:port[:rail[:plane]]],...`.

use oxccl_sdk::{Error, Result};

/// A port's rail and plane, where the user gave them. Ports are listed in this order, and since
/// the runtime pairs two hosts' ports by position, ports on the same rail meet.
pub(crate) type Cabling = [Option<u16>; 2];

#[derive(Debug)]
struct Entry {
    device: String,
    port: Option<u16>,
    cabling: Cabling,
}

#[derive(Debug)]
pub(crate) struct Filter {
    excludes: bool,
    /// Whether entries are whole names, instead of prefixes.
    exact: bool,
    entries: Vec<Entry>,
}

impl Entry {
    fn parse(text: &str) -> Option<Self> {
        let mut fields = text.split(':').map(str::trim);
        let device = fields.next().filter(|name| !name.is_empty())?.into();
        let mut number = || match fields.next() {
            None | Some("" | "-1") => Some(None),
            Some(digits) => digits.parse().ok().map(Some),
        };
        let entry = Self { device, port: number()?, cabling: [number()?, number()?] };
        fields.next().is_none().then_some(entry)
    }
}

impl Filter {
    pub(crate) fn parse(pattern: &str) -> Result<Self> {
        let mut rest = pattern;
        let mut has = |mark| rest.strip_prefix(mark).map(|after| rest = after).is_some();
        let (excludes, exact) = (has('^'), has('='));
        let entry = |text: &str| {
            Entry::parse(text).ok_or_else(|| {
                Error::new(format!(
                    "IB_HCA has {text:?}, which is not device[:port[:rail[:plane]]]"
                ))
            })
        };
        let entries = rest.split(',').filter(|text| !text.trim().is_empty()).map(entry);
        Ok(Self { excludes, exact, entries: entries.collect::<Result<_>>()? })
    }

    /// The cabling of a port that may be used. As in NCCL, an empty list has every port.
    pub(crate) fn admits(&self, device: &str, port: u8) -> Option<Cabling> {
        let names = |entry: &&Entry| {
            let rest = device.strip_prefix(&entry.device);
            rest.is_some_and(|rest| rest.is_empty() || !self.exact)
                && entry.port.is_none_or(|number| number == u16::from(port))
        };
        let entry = self.entries.iter().find(names);
        let is_listed = entry.is_some() || self.entries.is_empty();
        (is_listed != self.excludes).then(|| entry.map_or([None; 2], |entry| entry.cabling))
    }

    /// Whether no port of `device` may be used, however many it has.
    pub(crate) fn shuns(&self, device: &str) -> bool {
        (1..=u8::MAX).all(|port| self.admits(device, port).is_none())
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
            let filter = Filter::parse(pattern).unwrap();
            let admitted = |&index: &usize| filter.admits(PORTS[index].0, PORTS[index].1).is_some();
            assert_eq!(Vec::from_iter((0..PORTS.len()).filter(admitted)), expected, "{pattern}");
        }
    }

    #[test]
    fn a_device_is_shunned_only_if_all_its_ports_are() {
        let shuns = |pattern| Filter::parse(pattern).unwrap().shuns("mlx5_1");
        assert_eq!(["^mlx5", "=mlx5_10", "bnxt:1"].map(shuns), [true; 3]);
        assert_eq!(["", "mlx5:2", "^mlx5_1:1", "^=mlx5"].map(shuns), [false; 4]);
    }

    #[test]
    fn a_port_has_the_rail_and_plane_of_its_entry() {
        let filter = Filter::parse("=mlx5_0:1:3:1,mlx5_1::2,mlx5_10").unwrap();
        let cabling = ["mlx5_0", "mlx5_1", "mlx5_10"].map(|name| filter.admits(name, 1).unwrap());
        assert_eq!(cabling, [[Some(3), Some(1)], [Some(2), None], [None, None]]);
    }

    #[test]
    fn a_bad_entry_is_named() {
        for bad in ["mlx5_0:one", ":1", "mlx5_0:1:2:3:4", "mlx5_0:1:-2"] {
            let error = Filter::parse(&format!("mlx5_1,{bad}")).unwrap_err().to_string();
            assert!(error.starts_with(&format!("IB_HCA has {bad:?}")), "{error}");
        }
    }
}
