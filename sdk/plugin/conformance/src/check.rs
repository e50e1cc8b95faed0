//! The [`Check`] type, which runs the rules in order.

use std::{cell::Cell, collections::HashMap, env, ffi::OsString, io, path::PathBuf, thread};

use oxccl_abi::{Entry, HostArc, PluginBox, PluginKind};
use oxccl_loader::Loaded;

use crate::{
    Finding, Options, Report, Verdict, host, protocol::WorkerTask, rule::Rule, rules, supervisor,
    worker,
};

impl Options {
    fn validate(&self) -> io::Result<()> {
        let unknown = self.rules.iter().find(|name| !rules::all().any(|r| r.matches(name)));
        let problem = if !(0.1..=86_400.0).contains(&self.patience.as_secs_f64()) {
            format!("a patience of {:?} is not from 0.1 seconds to a day", self.patience)
        } else if !(4 << 10..=4 << 30).contains(&self.largest) {
            format!("a largest message of {} bytes is not from 4 KiB to 4 GiB", self.largest)
        } else if !(2..=4096).contains(&self.connections) {
            format!("{} connections are not from 2 to 4096", self.connections)
        } else if let Some(ranks) = self.ranks.iter().find(|ranks| !(1..=4096).contains(*ranks)) {
            format!("{ranks} ranks are not from 1 to 4096")
        } else if let Some(name) = unknown {
            let known: Vec<_> = rules::all().map(|rule| rule.name).collect();
            format!("there is no rule {name:?}; the rules are {}", known.join(", "))
        } else {
            return Ok(());
        };
        Err(io::Error::new(io::ErrorKind::InvalidInput, problem))
    }

    fn selects(&self, rule: &Rule) -> bool {
        self.rules.is_empty() || self.rules.iter().any(|name| rule.matches(name))
    }
}

/// Loads a plugin and creates its host. The map holds the settings from [`Check::set`].
type Load = dyn Fn(&HashMap<String, String>) -> Result<(PluginBox, HostArc), String>;

/// A check of one plugin.
///
/// The plugin's settings are the `OXCCL_` variables of the environment, and its address is the
/// loopback address.
pub struct Check {
    load: Box<Load>,
    settings: HashMap<String, String>,
    options: Options,
}

impl Check {
    /// Checks the plugin whose `ENTRY` the macro `plugin!` defined.
    pub fn linked(entry: &'static Entry) -> Self {
        Self::loading(move || Loaded::linked(entry).map_err(|why| why.to_string()))
    }

    /// Checks a plugin's file.
    pub fn file(path: impl Into<PathBuf>) -> Self {
        let path = path.into();
        Self::loading(move || Loaded::open(&path).map_err(|why| why.to_string()))
    }

    fn loading(load: impl Fn() -> Result<Loaded, String> + 'static) -> Self {
        Self::new(Box::new(move |settings| Ok((load()?.plugin, host::new(settings.clone())))))
    }

    /// For the `oxccl` command, which supplies its own host.
    #[doc(hidden)]
    pub fn hosted(load: impl Fn() -> Result<(PluginBox, HostArc), String> + 'static) -> Self {
        Self::new(Box::new(move |_| load()))
    }

    fn new(load: Box<Load>) -> Self {
        Self { load, settings: HashMap::new(), options: Options::default() }
    }

    /// Overrides the setting `OXCCL_<name>`.
    #[must_use]
    pub fn set(mut self, name: &str, value: &str) -> Self {
        self.settings.insert(name.into(), value.into());
        self
    }

    /// Replaces the default options.
    #[must_use]
    pub fn options(self, options: Options) -> Self {
        Self { options, ..self }
    }

    /// Runs the check from a `#[test]`, and prints the report.
    ///
    /// # Panics
    /// If a rule is broken, and as [`Self::report`] does.
    #[track_caller]
    pub fn assert(&self) {
        let report = self.report();
        assert!(report.broken().is_empty(), "\n{report}");
        println!("{report}");
    }

    /// Runs the check from a `#[test]`.
    ///
    /// # Panics
    /// If the check cannot be run, or this is not the thread of a test.
    #[track_caller]
    pub fn report(&self) -> Report {
        let thread = thread::current();
        let test = thread.name().filter(|&name| name != "main");
        let test = test.expect("a check must run on the thread of a #[test]");
        let arguments = [test, "--exact", "--nocapture", "--include-ignored"].map(Into::into);
        self.run_with_arguments(&arguments, |_| {}).expect("the check could not be run")
    }

    /// Runs the check from a program's `main`, and passes each verdict to `each`.
    pub fn run(&self, each: impl FnMut(&Verdict)) -> io::Result<Report> {
        self.run_with_arguments(&Vec::from_iter(env::args_os().skip(1)), each)
    }

    /// Runs the check. Workers are this program started with `arguments`, which must reach this
    /// function again.
    fn run_with_arguments(
        &self,
        arguments: &[OsString],
        mut each: impl FnMut(&Verdict),
    ) -> io::Result<Report> {
        thread_local!(static HAS_RUN: Cell<bool> = const { Cell::new(false) });

        // In a worker process, run the assigned test and never return.
        if let Some(task) = WorkerTask::of_this_process() {
            let rule = rules::all().find(|rule| rule.name == task.rule);
            let test = rule.expect("the worker is the same program, so it has the same rules").test;
            worker::work(test, task.side, &self.options, || (self.load)(&self.settings));
        }
        self.options.validate()?;
        if HAS_RUN.replace(true) {
            return Err(io::Error::other("a program or test can run only one check"));
        }

        let mut verdicts = Vec::new();
        let mut record = |rule: &Rule, finding: Finding| {
            let result = Verdict { rule: rule.name, demand: rule.demand, finding };
            each(&result);
            verdicts.push(result);
        };
        let try_rule = |rule| supervisor::try_rule(rule, arguments, self.options.patience);
        let (finding, kinds) = try_rule(&rules::LOAD)?;
        let has_loaded = matches!(finding, Finding::Kept(_));
        record(&rules::LOAD, finding);

        let provided = |kind: PluginKind| has_loaded && kinds.contains(&kind.code());
        let mut is_idle = has_loaded && !self.options.selects(&rules::LOAD);
        for (_, rules) in rules::GROUPS.iter().filter(|group| provided(group.0)) {
            let mut blocker = None;
            for rule in rules.iter().filter(|rule| self.options.selects(rule)) {
                let finding = match blocker {
                    Some(name) => Finding::Untried(format!("{name} is broken")),
                    None => try_rule(rule)?.0,
                };
                if rule.is_basic && matches!(finding, Finding::Broken(_)) {
                    blocker = Some(rule.name);
                }
                record(rule, finding);
                is_idle = false;
            }
        }
        if is_idle {
            let problem =
                format!("the plugin has no component to which {:?} apply", self.options.rules);
            return Err(io::Error::new(io::ErrorKind::InvalidInput, problem));
        }
        Ok(Report { verdicts })
    }
}
