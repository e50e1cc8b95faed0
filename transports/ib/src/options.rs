//! The user's settings for connections.

use std::{ops::RangeInclusive, time::Duration};

use oxccl_sdk::{Error, Result};

use crate::{
    gid::{AddressRange, GidFilter},
    retries::RetryOptions,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct IbOptions {
    pub(crate) disabled: bool,
    pub(crate) gid: GidFilter,
    /// The entry of an InfiniBand port's GID table that may have a FLID.
    pub(crate) flid_gid_index: u8,
    pub(crate) pkey_index: u16,
    /// The retransmission timeout is 4.096 µs times two to this power. 0 means no timeout.
    pub(crate) timeout: u8,
    pub(crate) retries: u8,
    pub(crate) traffic_class: u8,
    pub(crate) service_level: u8,
    /// The number of queue pairs in a connection.
    pub(crate) qps: usize,
    pub(crate) relaxed_ordering: bool,
    /// Whether a fatal asynchronous event fails a connection.
    pub(crate) fails_on_events: bool,
    pub(crate) modify_retries: RetryOptions,
}

impl IbOptions {
    pub(crate) fn read(setting: impl Fn(&str) -> Option<String>) -> Result<Self> {
        let number = |name: &str, range: RangeInclusive<u16>| {
            let expected = format!("from {} to {}", range.start(), range.end());
            let text = setting(name).filter(|text| text != "-1");
            parsed(name, text, &expected, |text| unsigned(text).filter(|it| range.contains(it)))
        };
        let byte = |name, most| number(name, 0..=most).map(|it| it.map(|number| number as u8));
        let is_ipv4 =
            |text: &str| matches!(text, "AF_INET" | "AF_INET6").then(|| text == "AF_INET");
        let [family, range] = ["IB_ADDR_FAMILY", "IB_ADDR_RANGE"];
        let gid = GidFilter {
            index: byte("IB_GID_INDEX", 255)?,
            is_ipv4: parsed(family, setting(family), "AF_INET or AF_INET6", is_ipv4)?,
            range: parsed(
                range,
                setting(range),
                "a range such as 10.1.0.0/16",
                AddressRange::parse,
            )?,
            is_roce_v2: number("IB_ROCE_VERSION_NUM", 1..=2)?.map(|version| version == 2),
        };
        let pause = number("IB_MQP_RETRY_SLEEP_MSEC", 0..=u16::MAX)?.unwrap_or(100);
        let modify_retries = RetryOptions {
            count: number("IB_MQP_RETRY_CNT", 0..=u16::MAX)?.unwrap_or(34).into(),
            pause: Duration::from_millis(pause.into()),
            any_error: byte("IB_MQP_RETRY_ALL", 1)? == Some(1),
        };
        Ok(Self {
            disabled: byte("IB_DISABLE", 1)? == Some(1),
            gid,
            flid_gid_index: byte("IB_ROUTABLE_FLID_GID_INDEX", 255)?.unwrap_or(1),
            pkey_index: number("IB_PKEY", 0..=u16::MAX)?.unwrap_or(0),
            timeout: byte("IB_TIMEOUT", 31)?.unwrap_or(20),
            retries: byte("IB_RETRY_CNT", 7)?.unwrap_or(7),
            traffic_class: byte("IB_TC", 255)?.unwrap_or(0),
            service_level: byte("IB_SL", 15)?.unwrap_or(0),
            qps: number("IB_QPS_PER_CONNECTION", 1..=128)?.map_or(1, usize::from),
            relaxed_ordering: byte("IB_PCI_RELAXED_ORDERING", 2)? != Some(0),
            fails_on_events: byte("IB_RETURN_ASYNC_EVENTS", 1)? != Some(0),
            modify_retries,
        })
    }
}

/// Parses the `text` of the setting `name`, if it is set.
fn parsed<T>(
    name: &str,
    text: Option<String>,
    expected: &str,
    parse: impl Fn(&str) -> Option<T>,
) -> Result<Option<T>> {
    let invalid = |text| Error::new(format!("{name} is {text:?}, and must be {expected}"));
    text.map(|text| parse(&text).ok_or_else(|| invalid(text))).transpose()
}

/// Parses a number as C does, because NCCL does and traffic classes are often in hexadecimal.
fn unsigned(text: &str) -> Option<u16> {
    let text = text.trim_start_matches('+').to_ascii_lowercase();
    match text.strip_prefix("0x") {
        Some(digits) => u16::from_str_radix(digits, 16).ok(),
        None => u16::from_str_radix(&text, if text.starts_with('0') { 8 } else { 10 }).ok(),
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
            ("IB_ADDR_FAMILY", "AF_INET6"),
            ("IB_ADDR_RANGE", "fd00::/8"),
            ("IB_ROCE_VERSION_NUM", "1"),
            ("IB_ROUTABLE_FLID_GID_INDEX", "2"),
            ("IB_PKEY", "300"),
            ("IB_PCI_RELAXED_ORDERING", "0"),
            ("IB_RETURN_ASYNC_EVENTS", "0"),
            ("IB_MQP_RETRY_CNT", "5"),
            ("IB_MQP_RETRY_SLEEP_MSEC", "1000"),
            ("IB_MQP_RETRY_ALL", "1"),
        ]);
        let expected = IbOptions {
            disabled: true,
            gid: GidFilter {
                index: Some(3),
                is_ipv4: Some(false),
                range: Some(AddressRange::parse("fd00::/8").unwrap()),
                is_roce_v2: Some(false),
            },
            flid_gid_index: 2,
            pkey_index: 300,
            timeout: 22,
            retries: 0,
            traffic_class: 106,
            service_level: 5,
            qps: 128,
            relaxed_ordering: false,
            fails_on_events: false,
            modify_retries: RetryOptions {
                count: 5,
                pause: Duration::from_secs(1),
                any_error: true,
            },
        };
        assert_eq!(options, Ok(expected));
    }

    #[test]
    fn minus_one_leaves_nccls_default() {
        let options = read(&[("IB_GID_INDEX", "-1"), ("IB_DISABLE", "-1")]).unwrap();
        assert_eq!(options, read(&[]).unwrap());
        assert_eq!((options.timeout, options.retries, options.qps), (20, 7, 1));
        assert!(options.relaxed_ordering && options.fails_on_events);
    }

    #[test]
    fn a_value_out_of_range_is_named() {
        for (name, text) in [("IB_SL", "16"), ("IB_QPS_PER_CONNECTION", "0"), ("IB_TC", "fast")] {
            let error = read(&[(name, text)]).unwrap_err().to_string();
            assert!(error.starts_with(&format!("{name} is {text:?}, and must be from")), "{error}");
        }
        for text in ["10.0.0.0", "10.0.0.0/33", "eth0/8"] {
            let error = read(&[("IB_ADDR_RANGE", text)]).unwrap_err().to_string();
            assert!(error.starts_with(&format!("IB_ADDR_RANGE is {text:?}, and must")), "{error}");
        }
    }
}
