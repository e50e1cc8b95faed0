//! A rank's settings, before it has joined a job.

use std::sync::Arc;

use oxccl_abi::Entry;
use oxccl_bootstrap::{Job, JobId, JobKey, ListenOptions, Reach};
use oxccl_ip::InterfaceChoice;
use oxccl_log::warn;
use oxccl_select::Alias;
use oxccl_settings::{Settings, Values};

use crate::{Error, Result};

/// The plugins that a program has without loading any file. The runtime knows of no others by name.
pub struct LinkedIn {
    /// The plugins.
    pub plugins: &'static [&'static Entry],
    /// Other names for those plugins' algorithms.
    pub aliases: &'static [Alias],
}

/// The settings with which a rank joins a job.
#[derive(Clone)]
pub struct RankConfig {
    /// The settings as the user gave them.
    pub values: Values,
    /// What is linked into the program.
    pub linked_in: &'static LinkedIn,
    /// While a job grows: the old job, and those of its ranks that are to join the new one.
    pub existing_ranks: Option<(Job, Arc<[u32]>)>,
}

impl RankConfig {
    /// Starts a rendezvous server in this process, for one job.
    pub fn create_job(&self, reach: Reach) -> Result<JobId> {
        let settings = self.settings()?;
        let reach = self.choose_interface(reach)?;
        JobId::create(
            reach,
            self.listen_options(&settings),
            settings.timeout,
            self.job_key().as_ref(),
        )
        .map_err(Error::from_bootstrap)
    }

    /// Puts a rendezvous server for other hosts on the interface that the user chose.
    pub(crate) fn choose_interface(&self, reach: Reach) -> Result<Reach> {
        let Reach::Network = reach else { return Ok(reach) };
        let choice = InterfaceChoice::new(|name| self.values.text(name));
        let chosen = choice.and_then(|choice| choice.first_address());
        Ok(chosen.map_err(Error::startup)?.map_or(reach, Reach::At))
    }

    pub(crate) fn listen_options(&self, settings: &Settings) -> ListenOptions {
        // An invalid choice is reported where a server or a network needs an interface.
        let interfaces = InterfaceChoice::new(|name| self.values.text(name)).unwrap_or_default();
        ListenOptions { ports: settings.port_range, interfaces }
    }

    pub(crate) fn job_key(&self) -> Option<JobKey> {
        self.values.text("JOB_KEY").as_deref().map(JobKey::new)
    }

    /// Cancels a rendezvous that cannot succeed, so that the other ranks need not wait.
    pub fn cancel(&self, id: &JobId, why: &str) {
        id.cancel(self.job_key().as_ref(), why);
    }

    /// The parsed settings, unless any value is a mistake that stops start-up.
    pub fn settings(&self) -> Result<Settings> {
        let settings = self.lenient_settings();
        let errors = Vec::from_iter(self.values.errors().iter().map(ToString::to_string));
        if errors.is_empty() {
            return Ok(settings);
        }
        Err(Error::startup(errors.join("; "))).inspect_err(|error| self.log_startup_error(error))
    }

    /// The parsed settings, ignoring bad values. It also starts the log, and prints the warnings.
    pub fn lenient_settings(&self) -> Settings {
        let (settings, ignored) = Settings::read(&self.values);
        oxccl_log::start(settings.debug, settings.debug_subsys, settings.debug_file.as_deref());
        ignored.iter().for_each(|ignored| warn(&ignored.to_string()));
        settings
    }

    /// Logs why start-up failed, and points out misspelt settings, which may be the cause.
    pub(crate) fn log_startup_error(&self, error: &Error) {
        self.warn_of_unknown_names(false);
        oxccl_log::failure(&error.to_string());
    }

    pub(crate) fn warn_of_unknown_names(&self, plugins_have_started: bool) {
        self.values.unknown(plugins_have_started).iter().for_each(|name| warn(&name.to_string()));
    }
}
