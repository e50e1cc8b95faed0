//! The types of setting, and how to parse each.

use std::{env, ffi::OsStr, net::IpAddr, path::PathBuf, time::Duration};

use oxccl_ip::PortRange;
use oxccl_log::{Level, Subsystems};

pub(crate) struct SettingType<T> {
    /// Describes a valid value, for error messages and the manual.
    pub(crate) expected: &'static str,
    /// For a type with several spellings, formats the one spelling that plugins receive.
    pub(crate) canonical: Option<fn(T) -> String>,
    pub(crate) parse: fn(&OsStr) -> Option<T>,
}

pub(crate) const BOOLEAN: SettingType<bool> = SettingType {
    expected: "1, true, on or yes, or 0, false, off or no",
    canonical: Some(|is_on| u8::from(is_on).to_string()),
    parse: |text| match trimmed(text)?.to_ascii_lowercase().as_str() {
        "true" | "on" | "yes" => Some(true),
        "false" | "off" | "no" => Some(false),
        // NCCL treats only 1 as true, so -1 (its "default") is false.
        number => integer(number).filter(|n| (-1..=1).contains(n)).map(|n| n == 1),
    },
};

/// A switch whose absence differs from both of its values. As in NCCL, -1 leaves it unset.
pub(crate) const OPTIONAL_BOOLEAN: SettingType<Option<bool>> = SettingType {
    expected: BOOLEAN.expected,
    canonical: None,
    parse: |text| match integer(trimmed(text)?) {
        Some(-1) => Some(None),
        _ => (BOOLEAN.parse)(text).map(Some),
    },
};

pub(crate) const BYTES: SettingType<Option<usize>> = SettingType {
    expected: "a number of bytes above 0",
    canonical: None,
    parse: |text| match integer(trimmed(text)?)? {
        -1 => Some(None),
        bytes => usize::try_from(bytes).ok().filter(|&bytes| bytes > 0).map(Some),
    },
};

pub(crate) const THREADS: SettingType<usize> = SettingType {
    expected: "a number from 1 to 64",
    canonical: None,
    parse: |text| {
        integer(trimmed(text)?).filter(|count| (1..=64).contains(count)).map(|count| count as usize)
    },
};

/// A factor of a link's number of connections.
pub(crate) const CONNECTIONS: SettingType<Option<usize>> = SettingType {
    expected: "a number from 0 to 64",
    canonical: None,
    parse: |text| match integer(trimmed(text)?)? {
        // NCCL's own default is -2.
        -2 | -1 => Some(None),
        count @ 0..=64 => Some(Some(count as usize)),
        _ => None,
    },
};

/// Integer types for settings that a plugin parses itself. As in NCCL, -1 means the default.
macro_rules! bounded {
    ($($name:ident: $least:literal to $most:literal;)+) => {$(
        pub(crate) const $name: SettingType<()> = SettingType {
            expected: concat!("a number from ", $least, " to ", $most),
            canonical: None,
            parse: |text| {
                let number = integer(trimmed(text)?)?;
                (number == -1 || ($least..=$most).contains(&number)).then_some(())
            },
        };
    )+};
}

bounded! {
    ONE_BIT: 0 to 1;
    THREE_WAYS: 0 to 2;
    THREE_BITS: 0 to 7;
    FOUR_BITS: 0 to 15;
    FIVE_BITS: 0 to 31;
    BYTE: 0 to 255;
    TWO_BYTES: 0 to 65535;
    ROCE_VERSION: 1 to 2;
    QUEUE_PAIRS: 1 to 128;
}

/// Like [`BYTE`], but plugins receive it in decimal.
pub(crate) const DECIMAL_BYTE: SettingType<Option<u8>> = SettingType {
    expected: BYTE.expected,
    canonical: Some(|number| number.unwrap_or_default().to_string()),
    parse: |text| integer(trimmed(text)?)?.try_into().ok().map(Some),
};

pub(crate) const TIME: SettingType<Option<Duration>> = SettingType {
    expected: "a time, as in 90, 500ms, 90s, 10m or 2h, or 0 for no limit",
    canonical: Some(|parse_duration| parse_duration.unwrap_or_default().as_secs_f64().to_string()),
    parse: |text| parse_duration(&trimmed(text)?.to_ascii_lowercase()),
};

pub(crate) const TEXT: SettingType<Option<String>> = SettingType {
    expected: "text",
    canonical: None,
    parse: |text| Some(Some(trimmed(text)?.into())),
};

pub(crate) const KEY: SettingType<()> = SettingType {
    expected: "a secret of at least 16 bytes, with no unexpanded `$NAME` or `$(...)`",
    canonical: None,
    parse: |text| trimmed(text).filter(|key| key.len() >= 16 && !is_unexpanded(key)).map(drop),
};

pub(crate) const FILE: SettingType<Option<PathBuf>> =
    SettingType { expected: "a path", canonical: None, parse: |text| Some(Some(text.into())) };

pub(crate) const DIRECTORIES: SettingType<Vec<PathBuf>> = SettingType {
    expected: "paths separated by colons",
    canonical: None,
    parse: |text| Some(env::split_paths(text).filter(|f| !f.as_os_str().is_empty()).collect()),
};

pub(crate) const FAMILY: SettingType<Option<String>> = SettingType {
    expected: "AF_INET or AF_INET6",
    canonical: None,
    parse: |text| {
        trimmed(text).filter(|t| matches!(*t, "AF_INET" | "AF_INET6")).map(|t| Some(t.into()))
    },
};

pub(crate) const ADDRESS_RANGE: SettingType<()> = SettingType {
    expected: "a range of addresses, as in 10.1.0.0/16 or fd00::/8",
    canonical: None,
    parse: |text| {
        let (address, bits) = trimmed(text)?.split_once('/')?;
        let most = if address.parse::<IpAddr>().ok()?.is_ipv4() { 32 } else { 128 };
        (bits.parse::<u8>().ok()? <= most).then_some(())
    },
};

/// Whether unlike adapters may be paired.
pub(crate) const CROSSING: SettingType<bool> = SettingType {
    expected: THREE_WAYS.expected,
    canonical: None,
    parse: |text| (THREE_WAYS.parse)(text).and(Some(integer(trimmed(text)?)? == 1)),
};

/// Whether a device's wait yields.
pub(crate) const WAIT: SettingType<Option<bool>> = SettingType {
    expected: "spin or yield",
    canonical: None,
    parse: |text| match trimmed(text)?.to_ascii_lowercase().as_str() {
        "spin" => Some(Some(false)),
        "yield" => Some(Some(true)),
        _ => None,
    },
};

pub(crate) const PORTS: SettingType<PortRange> = SettingType {
    expected: "a range of ports, as in 50000-50999",
    canonical: None,
    parse: |text| PortRange::parse(trimmed(text)?),
};

pub(crate) const ADDRESS: SettingType<Option<(String, u16)>> = SettingType {
    expected: "a host and a port, as in node7:29600 or [fd00::7]:29600",
    canonical: None,
    parse: |text| {
        let (host, port) = trimmed(text)?.rsplit_once(':')?;
        let port = port.parse().ok().filter(|&port| port > 0)?;
        let is_bracketed = host.starts_with('[') && host.ends_with(']');
        let is_host = !host.is_empty() && (is_bracketed || !host.contains(':'));
        is_host.then(|| Some((host.into(), port)))
    },
};

/// A PCI distance, as an index from `LOC` (0) to `SYS` (4). NCCL's larger numbers count as `SYS`.
pub(crate) const DISTANCE: SettingType<u8> = SettingType {
    expected: "LOC, PIX, PXB, PHB or SYS, or 0 to 4",
    canonical: None,
    parse: |text| {
        let names = ["LOC", "PIX", "PXB", "PHB", "SYS"];
        let text = trimmed(text)?;
        let named = names.iter().position(|name| name.eq_ignore_ascii_case(text));
        let level = named.or_else(|| integer(text)?.try_into().ok())?;
        Some(level.min(names.len() - 1) as u8)
    },
};

pub(crate) const LEVEL: SettingType<Option<Level>> = SettingType {
    expected: "NONE, VERSION, WARN, INFO or TRACE",
    canonical: None,
    parse: |text| match trimmed(text)?.to_ascii_uppercase().as_str() {
        "NONE" => Some(None),
        "VERSION" => Some(Some(Level::Version)),
        "WARN" => Some(Some(Level::Warn)),
        // NCCL's ABORT lies between INFO and TRACE.
        "INFO" | "ABORT" => Some(Some(Level::Info)),
        "TRACE" => Some(Some(Level::Trace)),
        _ => None,
    },
};

pub(crate) const SUBSYSTEMS: SettingType<Subsystems> = SettingType {
    expected: "a list of NCCL's subsystems, such as INIT,NET or ^COLL or ALL",
    canonical: None,
    parse: |text| subsystems(&trimmed(text)?.to_ascii_uppercase()),
};

fn trimmed(text: &OsStr) -> Option<&str> {
    text.to_str().map(str::trim)
}

/// Whether `text` looks like a shell expression that was never expanded. A `$` in a generated
/// password seldom matches.
fn is_unexpanded(text: &str) -> bool {
    let is_expansion = |after: &str| {
        let name = after.bytes().take_while(|byte| byte.is_ascii_uppercase() || *byte == b'_');
        after.starts_with(['(', '{']) || name.count() >= 3
    };
    text.starts_with(['$', '`']) || text.split('$').skip(1).any(is_expansion)
}

/// Parses an integer as C does: decimal, hexadecimal after `0x`, or octal after `0`.
fn integer(text: &str) -> Option<i64> {
    let sign = if text.starts_with('-') { -1 } else { 1 };
    let text = text.strip_prefix(['-', '+']).unwrap_or(text);
    let (digits, radix) = match text.as_bytes() {
        [b'0', b'x' | b'X', ..] => (&text[2..], 16),
        [b'0', ..] => (text, 8),
        _ => (text, 10),
    };
    let magnitude = i64::from_str_radix(digits, radix).ok();
    magnitude.filter(|_| !digits.starts_with(['-', '+'])).map(|magnitude| sign * magnitude)
}

fn parse_duration(text: &str) -> Option<Option<Duration>> {
    /// Longer durations are clamped, because they could overflow a clock.
    const MAX_DURATION: Duration = Duration::from_secs(1 << 32);
    const UNITS: [(&str, f64); 4] = [("ms", 0.001), ("s", 1.0), ("m", 60.0), ("h", 3600.0)];
    let scaled = |number: &str, unit: f64| {
        Duration::try_from_secs_f64(number.trim_end().parse::<f64>().ok()? * unit).ok()
    };
    let with_unit = UNITS.iter().find_map(|&(name, unit)| Some((text.strip_suffix(name)?, unit)));
    let parse_duration = match (with_unit, integer(text)) {
        (Some((number, unit)), _) => scaled(number, unit)?,
        (None, Some(-1)) => Duration::ZERO,
        (None, Some(seconds)) => Duration::from_secs(seconds.try_into().ok()?),
        // For example 08, which is invalid octal and must not be read as decimal.
        (None, None) if !text.contains(['.', 'e']) => return None,
        (None, None) => scaled(text, 1.0)?,
    };
    Some(Some(parse_duration.min(MAX_DURATION)).filter(|parse_duration| !parse_duration.is_zero()))
}

fn subsystems(text: &str) -> Option<Subsystems> {
    let excluded = text.strip_prefix('^');
    let names = excluded.unwrap_or(text).split(',').map(str::trim).filter(|name| !name.is_empty());
    let named: Subsystems = names.map(Subsystems::from_name).collect::<Option<_>>()?;
    Some(if excluded.is_some() { !named } else { named })
}
