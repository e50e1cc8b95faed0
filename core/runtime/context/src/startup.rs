//! The ways in which a rank joins its job.

use oxccl_bootstrap::{Reach, Rendezvous, Store};
use oxccl_launchers::{Launch, LaunchOptions, RendezvousMethod};
use oxccl_log::info;
use oxccl_settings::Settings;

use crate::{Error, RankConfig, RankContext, Result};

impl RankConfig {
    /// Joins the job that started this process.
    pub fn join_as_launched(&self) -> Result<RankContext> {
        self.join_with_launcher(&self.settings()?)
            .inspect_err(|error| self.log_startup_error(error))
    }

    fn join_with_launcher(&self, settings: &Settings) -> Result<RankContext> {
        let options = LaunchOptions { key: self.values.text("JOB_KEY"), timeout: settings.timeout };
        let Launch { launcher, rank, size, one_host, mut method } =
            Launch::detect(&options).map_err(Error::startup)?;
        info!(INIT, rank, "started by {launcher}");
        let rendezvous = match &mut method {
            RendezvousMethod::Alone => {
                Rendezvous::Address { host: "127.0.0.1", port: 1, key: "alone", one_host: true }
            }
            RendezvousMethod::Address { host, port, key } => {
                Rendezvous::Address { host, port: *port, key, one_host }
            }
            RendezvousMethod::Store(store) => {
                let reach = if one_host { Reach::ThisHost } else { Reach::Network };
                self.store_rendezvous(store.as_mut(), reach, rank)?
            }
        };
        self.join(settings, rendezvous, rank, size)
    }

    /// The rendezvous at which rank 0 creates the job, and `store` carries its id.
    pub fn store_rendezvous<'a>(
        &self,
        store: &'a mut dyn Store,
        reach: Reach,
        rank: usize,
    ) -> Result<Rendezvous<'a>> {
        Ok(Rendezvous::Store {
            store,
            reach: if rank == 0 { self.choose_interface(reach)? } else { reach },
        })
    }

    /// Joins a job as `rank` of `size`.
    pub fn join(
        &self,
        settings: &Settings,
        rendezvous: Rendezvous<'_>,
        rank: usize,
        size: usize,
    ) -> Result<RankContext> {
        let (rank, size) = Self::check_rank(rank, size)?;
        oxccl_log::as_rank(rank as usize, || {
            info!(INIT, rank as usize, "rank {rank} nranks {size} - Init START");
            let logged = self.log_settings(&[]);
            let join = || RankContext::join(self, settings, rendezvous, rank, size);
            let context = oxccl_reduce::in_default_float_mode(join)
                .inspect_err(|error| self.log_startup_error(error))?;
            // Only now is it known which settings the plugins have.
            self.log_settings(&logged);
            self.warn_of_unknown_names(true);
            for plugin in &context.plugins {
                let origin =
                    plugin.file.as_ref().map_or("linked in".into(), |f| f.to_string_lossy());
                info!(INIT, rank as usize, "started plugin {} ({origin})", plugin.name);
            }
            let host = &context.job.ranks()[rank as usize].host_name;
            info!(INIT, rank as usize, "rank {rank} nranks {size} host {host} - Init COMPLETE");
            Ok(context)
        })
    }

    /// Fails unless a job of `size` ranks can have this `rank`.
    pub fn check_rank(rank: usize, size: usize) -> Result<(u32, u32)> {
        let checked =
            u32::try_from(size).ok().filter(|_| rank < size).map(|size| (rank as u32, size));
        checked.ok_or_else(|| {
            Error::invalid(format!("there is no rank {rank} in a job of {size} ranks"))
        })
    }

    /// Logs the settings that have values, but for those logged `already`, and returns them all.
    fn log_settings(&self, already: &[String]) -> Vec<String> {
        let lines = self.values.log_lines();
        for line in lines.iter().filter(|line| !already.contains(line)) {
            info!(ENV, None, "{line}");
        }
        lines
    }
}
