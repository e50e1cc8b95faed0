//! The types of setting, and how each is spelled.

use std::{env, ffi::OsStr, path::PathBuf, time::Duration};

use oxccl_ip::PortRange;
use oxccl_log::{Level, Subsystems};

pub(crate) struct Kind<T> {
    /// What a value must be.
    pub(crate) wanted: &'static str,
    /// The one spelling that plugins are given, for a kind that users may spell in several ways.
    pub(crate) canonical: Option<fn(T) -> String>,
    pub(crate) parse: fn(&OsStr) -> Option<T>,
}

pub(crate) const SWITCH: Kind<bool> = Kind {
    wanted: "1, true, on or yes, or 0, false, off or no",
    canonical: Some(|is_on| u8::from(is_on).to_string()),
    parse: |text| match trimmed(text)?.to_ascii_lowercase().as_str() {
        "true" | "on" | "yes" => Some(true),
        "false" | "off" | "no" => Some(false),
        // NCCL turns a switch on for 1 alone, so -1 leaves it off.
        number => integer(number).filter(|n| (-1..=1).contains(n)).map(|n| n == 1),
    },
};

pub(crate) const BYTES: Kind<Option<usize>> = Kind {
    wanted: "a number of bytes above 0",
    canonical: None,
    parse: |text| match integer(trimmed(text)?)? {
        -1 => Some(None),
        bytes => usize::try_from(bytes).ok().filter(|&bytes| bytes > 0).map(Some),
    },
};

/// Kinds for a plugin's integers, which it reads for itself. As in NCCL, -1 leaves the default.
macro_rules! bounded {
    ($($name:ident: $least:literal to $most:literal;)+) => {$(
        pub(crate) const $name: Kind<()> = Kind {
            wanted: concat!("a number from ", $least, " to ", $most),
            canonical: None,
            parse: |text| {
                let number = integer(trimmed(text)?)?;
                (number == -1 || ($least..=$most).contains(&number)).then_some(())
            },
        };
    )+};
}

bounded! {
    THREE_BITS: 0 to 7;
    FOUR_BITS: 0 to 15;
    FIVE_BITS: 0 to 31;
    BYTE: 0 to 255;
    QUEUE_PAIRS: 1 to 128;
}

pub(crate) const TIME: Kind<Option<Duration>> = Kind {
    wanted: "a time, as in 90, 500ms, 90s, 10m or 2h, or 0 for no limit",
    canonical: Some(|limit| limit.unwrap_or_default().as_secs_f64().to_string()),
    parse: |text| limit(&trimmed(text)?.to_ascii_lowercase()),
};

pub(crate) const TEXT: Kind<Option<String>> =
    Kind { wanted: "text", canonical: None, parse: |text| Some(Some(trimmed(text)?.into())) };

pub(crate) const KEY: Kind<()> = Kind {
    wanted: "a secret of at least 16 bytes, with no unexpanded `$NAME` or `$(...)`",
    canonical: None,
    parse: |text| trimmed(text).filter(|key| key.len() >= 16 && !is_unexpanded(key)).map(drop),
};

pub(crate) const FILE: Kind<Option<PathBuf>> =
    Kind { wanted: "a path", canonical: None, parse: |text| Some(Some(text.into())) };

pub(crate) const FOLDERS: Kind<Vec<PathBuf>> = Kind {
    wanted: "paths separated by colons",
    canonical: None,
    parse: |text| Some(env::split_paths(text).filter(|f| !f.as_os_str().is_empty()).collect()),
};

pub(crate) const FAMILY: Kind<Option<String>> = Kind {
    wanted: "AF_INET or AF_INET6",
    canonical: None,
    parse: |text| {
        trimmed(text).filter(|t| matches!(*t, "AF_INET" | "AF_INET6")).map(|t| Some(t.into()))
    },
};

pub(crate) const PORTS: Kind<PortRange> = Kind {
    wanted: "a range of ports, as in 50000-50999",
    canonical: None,
    parse: |text| PortRange::parse(trimmed(text)?),
};

/// How many of NCCL's distances, from the nearest, are near enough. Its numbers go on past `SYS`.
pub(crate) const DISTANCE: Kind<u8> = Kind {
    wanted: "LOC, PIX, PXB, PHB or SYS, or 0 to 4",
    canonical: None,
    parse: |text| {
        let (names, text) = (["LOC", "PIX", "PXB", "PHB", "SYS"], trimmed(text)?);
        let named = names.iter().position(|name| name.eq_ignore_ascii_case(text));
        let level = named.or_else(|| integer(text)?.try_into().ok())?;
        Some(level.min(names.len() - 1) as u8)
    },
};

pub(crate) const LEVEL: Kind<Option<Level>> = Kind {
    wanted: "NONE, VERSION, WARN, INFO or TRACE",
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

pub(crate) const SUBSYSTEMS: Kind<Subsystems> = Kind {
    wanted: "a list of NCCL's subsystems, such as INIT,NET or ^COLL or ALL",
    canonical: None,
    parse: |text| subsystems(&trimmed(text)?.to_ascii_uppercase()),
};

fn trimmed(text: &OsStr) -> Option<&str> {
    text.to_str().map(str::trim)
}

/// Whether `text` was meant for a shell to expand. A `$` in a generated password seldom looks so.
fn is_unexpanded(text: &str) -> bool {
    let is_expansion = |after: &str| {
        let name = after.bytes().take_while(|byte| byte.is_ascii_uppercase() || *byte == b'_');
        after.starts_with(['(', '{']) || name.count() >= 3
    };
    text.starts_with(['$', '`']) || text.split('$').skip(1).any(is_expansion)
}

/// An integer as C spells it: decimal, hexadecimal after `0x`, or octal after `0`.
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

fn limit(text: &str) -> Option<Option<Duration>> {
    /// Longer ones could overflow a clock, and nobody will see the difference.
    const LONGEST: Duration = Duration::from_secs(1 << 32);
    const UNITS: [(&str, f64); 4] = [("ms", 0.001), ("s", 1.0), ("m", 60.0), ("h", 3600.0)];
    let scaled = |number: &str, unit: f64| {
        Duration::try_from_secs_f64(number.trim_end().parse::<f64>().ok()? * unit).ok()
    };
    let with_unit = UNITS.iter().find_map(|&(name, unit)| Some((text.strip_suffix(name)?, unit)));
    let limit = match (with_unit, integer(text)) {
        (Some((number, unit)), _) => scaled(number, unit)?,
        (None, Some(-1)) => Duration::ZERO,
        (None, Some(seconds)) => Duration::from_secs(seconds.try_into().ok()?),
        // Such as 08, which is not octal and must not pass for decimal.
        (None, None) if !text.contains(['.', 'e']) => return None,
        (None, None) => scaled(text, 1.0)?,
    };
    Some(Some(limit.min(LONGEST)).filter(|limit| !limit.is_zero()))
}

fn subsystems(text: &str) -> Option<Subsystems> {
    let excluded = text.strip_prefix('^');
    let names = excluded.unwrap_or(text).split(',').map(str::trim).filter(|name| !name.is_empty());
    let named: Subsystems = names.map(Subsystems::from_name).collect::<Option<_>>()?;
    Some(if excluded.is_some() { !named } else { named })
}
