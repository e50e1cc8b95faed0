//! The options of a run. One table defines the flags, their help and the configuration file's keys.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use serde::{Deserialize, Serialize};

use crate::{Error, pairing::Pairing};

/// The settings of a run. [`OptionKey::set`] and [`Hp2pOptions::read`] change them.
#[derive(Clone, Debug, PartialEq)]
pub struct Hp2pOptions {
    pub(crate) settings: RunSettings,
    pub(crate) snapshot_rounds: Option<u64>,
    pub(crate) snapshot_period: Option<Duration>,
    pub(crate) time_limit: Option<Duration>,
    pub(crate) slow_seconds: Option<f64>,
    pub(crate) slow_multiple: Option<f64>,
    pub(crate) output: PathBuf,
    /// If empty, the output's extension decides.
    pub(crate) formats: Vec<ReportFormat>,
    pub(crate) plotly: Option<PathBuf>,
    pub(crate) fail_on_outlier: bool,
}

/// What is measured, and the outlier threshold. Rank 0's values apply to all ranks, and are stored
/// in the report.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct RunSettings {
    pub(crate) rounds: u64,
    pub(crate) message_bytes: usize,
    pub(crate) messages: u64,
    pub(crate) alignment: usize,
    /// The plugin of the GPUs that hold the buffers.
    pub(crate) device: Option<String>,
    pub(crate) pairing: Pairing,
    /// A negative seed is replaced by a random seed when the run starts.
    pub(crate) seed: i64,
    pub(crate) anonymous: bool,
    /// The percentage by which bandwidth may fall short.
    pub(crate) tolerance: f64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum ReportFormat {
    Html,
    Json,
    Png,
    Binary,
}

impl ReportFormat {
    pub(crate) fn extension(self) -> &'static str {
        ["html", "json", "png", "bin"][self as usize]
    }

    pub(crate) fn named(name: &str) -> Option<Self> {
        let mut all = [Self::Html, Self::Json, Self::Png, Self::Binary].into_iter();
        all.find(|format| name.eq_ignore_ascii_case(format.extension()))
    }

    pub(crate) fn of(path: &Path) -> Option<Self> {
        Self::named(path.extension()?.to_str()?)
    }
}

impl Default for Hp2pOptions {
    fn default() -> Self {
        Self {
            settings: RunSettings {
                rounds: 5000,
                message_bytes: 1 << 20,
                messages: 10,
                alignment: 8,
                device: None,
                pairing: Pairing::Random,
                seed: 0,
                anonymous: false,
                tolerance: 30.0,
            },
            snapshot_rounds: None,
            snapshot_period: None,
            time_limit: Some(Duration::from_secs(86_400)),
            slow_seconds: None,
            slow_multiple: None,
            output: "resu".into(),
            formats: Vec::new(),
            plotly: None,
            fail_on_outlier: false,
        }
    }
}

impl RunSettings {
    pub(crate) fn validate(&self, ranks: usize, ranks_on_host: usize) -> Result<(), Error> {
        if ranks < 2 {
            let why = "the benchmark needs at least 2 ranks, and this job has 1; give --np, or \
                       use a launcher";
            return Err(Error::Options(why.into()));
        }
        let system = rustix::system::sysinfo();
        let share =
            u128::from(system.totalram) * u128::from(system.mem_unit) / ranks_on_host as u128;
        let wanted = 2 * (self.message_bytes as u128 + self.alignment as u128);
        if wanted > share {
            return Err(Error::Options(format!(
                "-s and -a ask for {wanted} bytes a rank, and this host has {share} for each of \
                 its {ranks_on_host}"
            )));
        }
        Ok(())
    }
}

/// An option, as a flag and as a line of the configuration file.
pub struct OptionKey {
    /// The short flag.
    pub flag: Option<char>,
    /// The key in the configuration file, which is also the long flag.
    pub name: &'static str,
    /// The value's name in the help, or `None` for a switch, whose value is 0 or 1.
    pub value_name: Option<&'static str>,
    /// The help text.
    pub help: &'static str,
    /// Parses and stores a value. The error says what was expected.
    pub set: fn(&mut Hp2pOptions, &str) -> Result<(), String>,
}

macro_rules! keys {
    ($($flag:expr, $name:literal, $value_name:expr, $($field:ident).+ = $parse:expr, $help:literal;)*) => {
        &[$(OptionKey {
            flag: $flag,
            name: $name,
            value_name: $value_name,
            help: $help,
            set: |options, text| $parse(text).map(|value| options.$($field).+ = value),
        }),*]
    };
}

/// Every option. Those with a short flag are HP2P's.
pub const KEYS: &[OptionKey] = keys! {
    Some('n'), "nb_shuffle", Some("N"), settings.rounds = count,
        "Rounds [default: 5000]";
    Some('s'), "msg_size", Some("SIZE"), settings.message_bytes = size,
        "Bytes in a message; K, M and G are powers of 1024 [default: 1M]";
    Some('m'), "nb_msg", Some("N"), settings.messages = count,
        "Timed exchanges of a pair in a round [default: 10]";
    Some('a'), "align", Some("SIZE"), settings.alignment = alignment,
        "The buffers' alignment [default: 8]";
    Some('c'), "build", Some("PAIRING"), settings.pairing = str::parse,
        "0 random, 1 shift, 2 bisection, or 3 all: every pair in the fewest rounds [default: 0]";
    Some('r'), "seed", Some("N"), settings.seed = seed,
        "The seed of random pairing; if negative, a fresh one [default: 0]";
    Some('t'), "max_time", Some("SECONDS"), time_limit = duration,
        "Start no round after this long [default: 86400]";
    Some('k'), "snap_freq", Some("N"), snapshot_rounds = every,
        "Also write the report every N rounds";
    Some('A'), "alarm", Some("SECONDS"), snapshot_period = duration,
        "Also write the report this often";
    Some('M'), "max_communication_time", Some("SECONDS"), slow_seconds = limit,
        "Warn of a pair whose exchange takes longer";
    Some('X'), "time_mult", Some("FACTOR"), slow_multiple = multiple,
        "Warn of a pair that takes this many times the mean of earlier ones of its kind";
    Some('y'), "anonymize", None, settings.anonymous = switch,
        "Hide the hosts' names";
    Some('o'), "outname", Some("NAME"), output = path,
        "The report's name, with or without an extension [default: resu]";
    Some('f'), "output_format", Some("FORMATS"), formats = formats,
        "Any of html, json, png and bin, with commas [default: the name's extension, or html]";
    Some('p'), "plotlyjs", Some("FILE"), plotly = |text| path(text).map(Some),
        "Put this plotly.js in the report, instead of the built-in one";
    None, "device", Some("PLUGIN"), settings.device = device,
        "Put the buffers on GPUs: cuda or rocm. The ranks on a host take its devices in turn";
    None, "tolerance", Some("PERCENT"), settings.tolerance = percentage,
        "How far below the median a host or link may be before it is an outlier [default: 30]";
    None, "fail-on-outlier", None, fail_on_outlier = switch,
        "Exit with status 3 if there is an outlier";
};

fn expected<T>(value: Option<T>, what: &str) -> Result<T, String> {
    value.ok_or_else(|| format!("expected {what}"))
}

fn count(text: &str) -> Result<u64, String> {
    expected(text.parse().ok().filter(|&count| count > 0), "a whole number, 1 or more")
}

fn seed(text: &str) -> Result<i64, String> {
    expected(text.parse().ok(), "a whole number")
}

fn every(text: &str) -> Result<Option<u64>, String> {
    seed(text).map(|rounds| u64::try_from(rounds).ok().filter(|&rounds| rounds > 0))
}

fn size(text: &str) -> Result<usize, String> {
    expected(Some(oxccl_perf::parse_size(text)?).filter(|&bytes| bytes > 0), "1 byte or more")
}

fn alignment(text: &str) -> Result<usize, String> {
    expected(size(text).ok().filter(|bytes| bytes.is_power_of_two()), "a power of two")
}

fn number(text: &str) -> Option<f64> {
    text.parse().ok().filter(|number: &f64| number.is_finite())
}

/// As in HP2P, 0 or less is no limit.
fn limit(text: &str) -> Result<Option<f64>, String> {
    let number = expected(number(text), "a number such as 2 or 0.5, or -1 for none")?;
    Ok(Some(number).filter(|&number| number > 0.0))
}

fn duration(text: &str) -> Result<Option<Duration>, String> {
    Ok(limit(text)?.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()))
}

fn multiple(text: &str) -> Result<Option<f64>, String> {
    let factor = limit(text).ok().filter(|factor| factor.is_none_or(|factor| factor >= 1.0));
    expected(factor, "a number, 1 or more, or -1 for none")
}

fn percentage(text: &str) -> Result<f64, String> {
    let share = number(text.trim_end_matches('%')).filter(|share| (1.0..100.0).contains(share));
    expected(share, "a percentage from 1 to 99")
}

fn switch(text: &str) -> Result<bool, String> {
    match &*text.to_ascii_lowercase() {
        "1" | "true" | "yes" => Ok(true),
        "0" | "false" | "no" => Ok(false),
        _ => expected(None, "0 or 1"),
    }
}

fn path(text: &str) -> Result<PathBuf, String> {
    let path = PathBuf::from(text);
    expected(
        Some(path).filter(|path| path.file_name().is_some() && !text.ends_with('/')),
        "a file's name",
    )
}

fn device(text: &str) -> Result<Option<String>, String> {
    let name = expected(Some(text).filter(|name| !name.is_empty()), "cuda, rocm or host")?;
    Ok(Some(name.to_owned()).filter(|name| name != "host"))
}

fn formats(text: &str) -> Result<Vec<ReportFormat>, String> {
    let formats = text.split(',').map(|name| ReportFormat::named(name.trim())).collect();
    expected(formats, "html, json, png or bin, or several with commas")
}
