//! oxccl's settings: what they are called, where they come from and what they mean.
//!
//! A value given in code wins over `OXCCL_<NAME>` in the environment, which wins over
//! `NCCL_<NAME>` where NCCL has the setting. The environment is read once, and never written.

use std::{collections::BTreeMap, env, ffi::OsString, path::PathBuf, time::Duration};

/// The settings that NCCL has too, with the same meaning.
const SHARED_WITH_NCCL: [&str; 8] = [
    "SHM_DISABLE",
    "P2P_DISABLE",
    "NET",
    "ALGO",
    "PROTO",
    "TOPO_FILE",
    "SOCKET_IFNAME",
    "SOCKET_FAMILY",
];

#[derive(Clone, Debug)]
struct Value {
    text: OsString,
    /// How the user spelled its name.
    name: String,
}

/// What the user set, by name without a prefix. Plugins may have settings of their own.
#[derive(Clone, Debug, Default)]
pub struct Values(BTreeMap<String, Value>);

impl Values {
    /// The values in this process's environment.
    pub fn from_env() -> Self {
        Self::from_variables(env::vars_os())
    }

    /// The values among some environment variables.
    pub fn from_variables(variables: impl IntoIterator<Item = (OsString, OsString)>) -> Self {
        let mut values = BTreeMap::new();
        for (name, text) in variables.into_iter().filter(|(_, text)| !text.is_empty()) {
            let Ok(name) = name.into_string() else { continue };
            let value = Value { text, name: name.clone() };
            if let Some(own) = name.strip_prefix("OXCCL_") {
                values.insert(own.into(), value);
            } else if let Some(shared) =
                name.strip_prefix("NCCL_").filter(|n| SHARED_WITH_NCCL.contains(n))
            {
                values.entry(shared.into()).or_insert(value);
            }
        }
        Self(values)
    }

    /// Sets a value, whose name may start with `OXCCL_`. An empty one restores the default.
    pub fn set(&mut self, name: &str, text: OsString) {
        let name = name.strip_prefix("OXCCL_").unwrap_or(name);
        if text.is_empty() {
            self.0.remove(name);
        } else {
            self.0.insert(name.into(), Value { text, name: format!("OXCCL_{name}") });
        }
    }

    /// A value as text.
    pub fn text(&self, name: &str) -> Option<String> {
        Some(self.0.get(name)?.text.to_string_lossy().into())
    }

    /// The settings that are set, with their values and sources.
    pub fn report(&self) -> Vec<SettingReport> {
        let report = |(name, value): (&String, &Value)| SettingReport {
            name: name.clone(),
            value: if name == "JOB_KEY" { Some("(hidden)".into()) } else { self.text(name) },
            default: String::new(),
            source: value.name.clone(),
            help: String::new(),
        };
        self.0.iter().map(report).collect()
    }
}

/// A setting as it stands.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct SettingReport {
    /// Its name, without a prefix.
    pub name: String,
    /// Its value, unless the default holds. The job's key reads `(hidden)`.
    pub value: Option<String>,
    /// Its default.
    pub default: String,
    /// Where the value came from.
    pub source: String,
    /// What it means.
    pub help: String,
}

/// A value that means nothing for its setting. The default holds.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{name}={text:?} is ignored: it must be {wanted}")]
pub struct Ignored {
    name: String,
    text: OsString,
    wanted: &'static str,
}

/// The runtime's own settings. `docs/settings.md` describes each.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Settings {
    /// `SHM_DISABLE`: use no `Shm` plugin.
    pub shm_disable: bool,
    /// `P2P_DISABLE`: use no `P2p` plugin.
    pub p2p_disable: bool,
    /// `NET`: the only network to use.
    pub net: Option<String>,
    /// `ALGO`: the algorithms to choose among, as the user wrote them.
    pub algo: Option<String>,
    /// `PROTO`: the protocols to choose among, as the user wrote them.
    pub proto: Option<String>,
    /// `REPRODUCIBLE`: reduce in one fixed order.
    pub reproducible: bool,
    /// `TUNING_FILE`: measurements that steer the choice of algorithm.
    pub tuning_file: Option<PathBuf>,
    /// `TRACE_FILE`: where to record a timeline.
    pub trace_file: Option<PathBuf>,
    /// `TOPO_FILE`: the host's topology, in NCCL's XML.
    pub topo_file: Option<PathBuf>,
    /// `SOCKET_IFNAME`: the interfaces to use.
    pub socket_ifname: Option<String>,
    /// `SOCKET_FAMILY`: `AF_INET` or `AF_INET6`.
    pub socket_family: Option<String>,
    /// `CHUNK_BYTES`: the size of chunk for pipelined plans.
    pub chunk_bytes: Option<usize>,
    /// `PLUGIN_PATH`: the folders to search first.
    pub plugin_path: Vec<PathBuf>,
    /// `BUILTIN_DISABLE`: use no linked-in plugin.
    pub builtin_disable: bool,
    /// `TIMEOUT`: how long start-up, or a call that makes no progress, may last.
    pub timeout: Option<Duration>,
    /// `PEER_TIMEOUT`: how long a rank may be silent before it counts as dead.
    pub peer_timeout: Option<Duration>,
}

impl Settings {
    /// What `values` mean, and those of them that mean nothing.
    pub fn read(values: &Values) -> (Self, Vec<Ignored>) {
        let mut reader = Reader { values, ignored: Vec::new() };
        let folders = values.0.get("PLUGIN_PATH").map(|value| env::split_paths(&value.text));
        let path = |name: &str| values.0.get(name).map(|value| PathBuf::from(&value.text));
        let settings = Self {
            shm_disable: reader.flag("SHM_DISABLE"),
            p2p_disable: reader.flag("P2P_DISABLE"),
            net: values.text("NET").map(|name| name.trim().into()),
            algo: values.text("ALGO").map(|name| name.trim().into()),
            proto: values.text("PROTO").map(|name| name.trim().into()),
            reproducible: reader.flag("REPRODUCIBLE"),
            tuning_file: path("TUNING_FILE"),
            trace_file: path("TRACE_FILE"),
            topo_file: path("TOPO_FILE"),
            socket_ifname: values.text("SOCKET_IFNAME").map(|name| name.trim().into()),
            socket_family: reader.parse("SOCKET_FAMILY", "AF_INET or AF_INET6", |text| {
                matches!(text, "AF_INET" | "AF_INET6").then(|| text.into())
            }),
            chunk_bytes: reader.parse("CHUNK_BYTES", "a number of bytes above 0", |text| {
                text.parse().ok().filter(|&bytes| bytes > 0)
            }),
            plugin_path: folders
                .into_iter()
                .flatten()
                .filter(|f| !f.as_os_str().is_empty())
                .collect(),
            builtin_disable: reader.flag("BUILTIN_DISABLE"),
            timeout: reader.limit("TIMEOUT", 600),
            peer_timeout: reader.limit("PEER_TIMEOUT", 60),
        };
        (settings, reader.ignored)
    }
}

struct Reader<'a> {
    values: &'a Values,
    ignored: Vec<Ignored>,
}

impl Reader<'_> {
    fn parse<T>(
        &mut self,
        name: &str,
        wanted: &'static str,
        parse: fn(&str) -> Option<T>,
    ) -> Option<T> {
        let Value { text, name } = self.values.0.get(name)?.clone();
        let parsed = text.to_str().map(str::trim).and_then(parse);
        if parsed.is_none() {
            self.ignored.push(Ignored { name, text, wanted });
        }
        parsed
    }

    fn flag(&mut self, name: &str) -> bool {
        self.parse(name, "0 or 1", |text| text.parse::<i64>().ok()).is_some_and(|flag| flag != 0)
    }

    fn limit(&mut self, name: &str, default_seconds: u64) -> Option<Duration> {
        /// Longer ones could overflow a clock, and nobody will see the difference.
        const LONGEST: Duration = Duration::from_secs(1 << 32);
        let seconds = |text: &str| Duration::try_from_secs_f64(text.parse().ok()?).ok();
        let limit = self.parse(name, "a number of seconds, or 0 for no limit", seconds);
        Some(limit.unwrap_or(Duration::from_secs(default_seconds)).min(LONGEST))
            .filter(|l| !l.is_zero())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn values(variables: &[(&str, &str)]) -> Values {
        Values::from_variables(variables.iter().map(|&(name, text)| (name.into(), text.into())))
    }

    #[test]
    fn code_beats_oxccl_which_beats_nccl() {
        for variables in
            [[("NCCL_NET", "a"), ("OXCCL_NET", "b")], [("OXCCL_NET", "b"), ("NCCL_NET", "a")]]
        {
            let mut values = values(&variables);
            assert_eq!(values.text("NET").unwrap(), "b");
            values.set("OXCCL_NET", "c".into());
            assert_eq!(values.text("NET").unwrap(), "c");
        }
        let (settings, _) =
            Settings::read(&values(&[("NCCL_P2P_DISABLE", "1"), ("NCCL_TIMEOUT", "5")]));
        assert!(settings.p2p_disable);
        assert_eq!(settings.timeout, Some(Duration::from_secs(600)));
    }

    #[test]
    fn values_read_as_people_write_them() {
        let (settings, ignored) = Settings::read(&values(&[
            ("OXCCL_TIMEOUT", " 1.5\r"),
            ("OXCCL_PEER_TIMEOUT", "0"),
            ("OXCCL_ALGO", "Ring "),
            ("OXCCL_PLUGIN_PATH", ":one::two/three:"),
            ("OXCCL_NET", ""),
        ]));
        assert_eq!(ignored, []);
        assert_eq!(
            (settings.timeout, settings.peer_timeout),
            (Some(Duration::from_millis(1500)), None)
        );
        assert_eq!((settings.algo.unwrap(), settings.net), ("Ring".into(), None));
        assert_eq!(settings.plugin_path, [PathBuf::from("one"), PathBuf::from("two/three")]);
    }

    #[test]
    fn a_bad_value_is_named_and_the_default_holds() {
        let bad =
            [("NCCL_SHM_DISABLE", "yes"), ("OXCCL_CHUNK_BYTES", "0"), ("OXCCL_TIMEOUT", "-3")];
        let (settings, ignored) = Settings::read(&values(&bad));
        assert_eq!(settings, Settings::read(&Values::default()).0);
        assert_eq!(ignored.len(), 3);
        assert_eq!(
            ignored[0].to_string(),
            r#"NCCL_SHM_DISABLE="yes" is ignored: it must be 0 or 1"#
        );
    }
}
