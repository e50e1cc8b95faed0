//! The ways in which a rank meets its job.

use oxccl_bootstrap::{Reach, Rendezvous, Store};
use oxccl_launchers::{Launch, Terms, Way};
use oxccl_log::info;
use oxccl_settings::Settings;

use crate::{Config, Error, Member, Result};

impl Config {
    /// Joins the job that started this process.
    pub fn join_as_launched(&self) -> Result<Member> {
        self.meet_as_launched(&self.settings()?).inspect_err(|error| self.explain(error))
    }

    fn meet_as_launched(&self, settings: &Settings) -> Result<Member> {
        let terms = Terms { key: self.values.text("JOB_KEY"), timeout: settings.timeout };
        let Launch { launcher, rank, size, one_host, mut way } =
            Launch::detect(&terms).map_err(Error::startup)?;
        info!(INIT, rank, "started by {launcher}");
        let meeting = match &mut way {
            Way::Alone => {
                Rendezvous::Address { host: "127.0.0.1", port: 1, key: "alone", one_host: true }
            }
            Way::Address { host, port, key } => {
                Rendezvous::Address { host, port: *port, key, one_host }
            }
            Way::Store(store) => {
                let reach = if one_host { Reach::ThisHost } else { Reach::Network };
                self.through(store.as_mut(), reach, rank)?
            }
        };
        self.meet(settings, meeting, rank, size)
    }

    /// The meeting at which rank 0 creates the job, and `store` carries its id.
    pub fn through<'a>(
        &self,
        store: &'a mut dyn Store,
        reach: Reach,
        rank: usize,
    ) -> Result<Rendezvous<'a>> {
        Ok(Rendezvous::Store { store, reach: if rank == 0 { self.aim(reach)? } else { reach } })
    }

    /// Joins a job as `rank` of `size`.
    pub fn meet(
        &self,
        settings: &Settings,
        meeting: Rendezvous<'_>,
        rank: usize,
        size: usize,
    ) -> Result<Member> {
        let (rank, size) = Self::check_seat(rank, size)?;
        oxccl_log::as_rank(rank as usize, || {
            info!(INIT, rank as usize, "rank {rank} nranks {size} - Init START");
            let announced = self.announce(&[]);
            let member = Member::join(self, settings, meeting, rank, size)
                .inspect_err(|error| self.explain(error))?;
            // Only now is it known which settings the plugins have.
            self.announce(&announced);
            self.warn_of_unknown_names(true);
            for plugin in &member.plugins {
                let origin =
                    plugin.file.as_ref().map_or("linked in".into(), |f| f.to_string_lossy());
                info!(INIT, rank as usize, "started plugin {} ({origin})", plugin.name);
            }
            let host = &member.job.ranks()[rank as usize].host_name;
            info!(INIT, rank as usize, "rank {rank} nranks {size} host {host} - Init COMPLETE");
            Ok(member)
        })
    }

    /// Fails unless a job of `size` ranks can have this `rank`.
    pub fn check_seat(rank: usize, size: usize) -> Result<(u32, u32)> {
        let seat = u32::try_from(size).ok().filter(|_| rank < size).map(|size| (rank as u32, size));
        seat.ok_or_else(|| {
            Error::invalid(format!("there is no rank {rank} in a job of {size} ranks"))
        })
    }

    /// Logs the settings that have values, but for those logged `already`, and returns them all.
    fn announce(&self, already: &[String]) -> Vec<String> {
        let lines = self.values.announcements();
        for line in lines.iter().filter(|line| !already.contains(line)) {
            info!(ENV, None, "{line}");
        }
        lines
    }
}
