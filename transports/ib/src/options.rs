//! The user's settings for connections.

use std::ops::RangeInclusive;

use oxccl_sdk::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct IbOptions {
    pub(crate) disabled: bool,
    pub(crate) gid_index: Option<u8>,
    /// The retransmission timeout is 4.096 µs times two to this power. 0 means no timeout.
    pub(crate) timeout: u8,
    pub(crate) retries: u8,
    pub(crate) traffic_class: u8,
    pub(crate) service_level: u8,
    /// The number of queue pairs in a connection.
    pub(crate) qps: usize,
}

impl IbOptions {
    pub(crate) fn read(setting: impl Fn(&str) -> Option<String>) -> Result<Self> {
        let number = |name: &str, range: RangeInclusive<u8>| {
            let Some(text) = setting(name).filter(|text| text != "-1") else { return Ok(None) };
            let number = unsigned(&text).filter(|number| range.contains(number));
            let (least, most) = range.into_inner();
            number.map(Some).ok_or_else(|| {
                Error::new(format!("{name} is {text:?}, and must be from {least} to {most}"))
            })
        };
        Ok(Self {
            disabled: number("IB_DISABLE", 0..=1)? == Some(1),
            gid_index: number("IB_GID_INDEX", 0..=255)?,
            timeout: number("IB_TIMEOUT", 0..=31)?.unwrap_or(20),
            retries: number("IB_RETRY_CNT", 0..=7)?.unwrap_or(7),
            traffic_class: number("IB_TC", 0..=255)?.unwrap_or(0),
            service_level: number("IB_SL", 0..=15)?.unwrap_or(0),
            qps: number("IB_QPS_PER_CONNECTION", 1..=128)?.map_or(1, usize::from),
        })
    }
}

/// Parses a number as C does, because NCCL does and traffic classes are often in hexadecimal.
fn unsigned(text: &str) -> Option<u8> {
    let text = text.trim_start_matches('+').to_ascii_lowercase();
    match text.strip_prefix("0x") {
        Some(digits) => u8::from_str_radix(digits, 16).ok(),
        None => u8::from_str_radix(&text, if text.starts_with('0') { 8 } else { 10 }).ok(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(pairs: &[(&str, &str)]) -> Result<IbOptions> {
        IbOptions::read(|name| pairs.iter().find(|pair| pair.0 == name).map(|pair| pair.1.into()))
    }

    #[test]
    fn each_setting_is_read_as_c_spells_it() {
        let options = read(&[
            ("IB_DISABLE", "1"),
            ("IB_GID_INDEX", "3"),
            ("IB_TIMEOUT", "026"),
            ("IB_RETRY_CNT", "0"),
            ("IB_TC", "0x6A"),
            ("IB_SL", "+5"),
            ("IB_QPS_PER_CONNECTION", "128"),
        ]);
        let expected = IbOptions {
            disabled: true,
            gid_index: Some(3),
            timeout: 22,
            retries: 0,
            traffic_class: 106,
            service_level: 5,
            qps: 128,
        };
        assert_eq!(options, Ok(expected));
    }

    #[test]
    fn minus_one_leaves_nccls_default() {
        let options = read(&[("IB_GID_INDEX", "-1"), ("IB_DISABLE", "-1")]).unwrap();
        assert_eq!(options, read(&[]).unwrap());
        assert_eq!((options.timeout, options.retries, options.qps), (20, 7, 1));
    }

    #[test]
    fn a_value_out_of_range_is_named() {
        for (name, text) in [("IB_SL", "16"), ("IB_QPS_PER_CONNECTION", "0"), ("IB_TC", "fast")] {
            let error = read(&[(name, text)]).unwrap_err().to_string();
            assert!(error.starts_with(&format!("{name} is {text:?}, and must be from")), "{error}");
        }
    }
}
