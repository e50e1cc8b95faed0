//! Takes one rank through a run.

use std::time::Instant;

use bytemuck::Zeroable;
use oxccl::{Communicator, Config, ErrorKind, Max};
use oxccl_log::withhold_warnings;

use crate::{
    Error, Options, Outcome,
    buffers::Buffers,
    formats::Writer,
    gpu::{self, Gpu},
    keeper::Keeper,
    options::Settings,
    port::{Port, UNUSED_TAG},
    report::{Ending, Rank, State},
    round::{self, Sample},
    signals::{self, Requests},
};

impl Options {
    /// Finds, before any rank is started, what would stop a job of `ranks` on this host.
    pub fn preflight(&self, ranks: usize) -> Result<(), Error> {
        self.settings.validate(ranks, ranks)?;
        Writer::new(self)?.check()
    }
}

/// Joins the job that started this process.
pub fn join(options: &Options) -> Result<Communicator, Error> {
    hide_names(&options.settings);
    let anonymous = options.settings.anonymous;
    // A trace names each rank's host.
    let config = if anonymous { Config::new().set("TRACE_FILE", "") } else { Config::new() };
    config.init().map_err(|error| Error::Job(describe(&error, anonymous)))
}

fn hide_names(settings: &Settings) {
    if settings.anonymous {
        withhold_warnings("the library has a warning that may name hosts; without -y, it is shown");
    }
}

/// Runs the benchmark as one rank of `world`. Rank 0 prints the results and writes the report.
///
/// This takes over SIGUSR1, SIGALRM, SIGTERM and SIGINT for the rest of the process's life.
pub fn run(world: &Communicator, options: &Options) -> Result<Outcome, Error> {
    let mut settings = options.settings.clone();
    if settings.seed < 0 {
        settings.seed = fastrand::u32(..).into();
    }
    let failed = |error| Error::Job(describe(&error, options.settings.anonymous));
    let settings = world.broadcast_value(Some(&settings), 0).map_err(failed)?;
    hide_names(&settings);
    let rounds = world.duplicate_with_private_links().map_err(failed)?;
    let job = Job { world, rounds: &rounds, options, settings: &settings };
    let (buffers, memory, keeper) = job.agree(job.prepare())?;
    let devices = memory.as_ref().map(|memory| world.on_device(&memory.device));
    let devices = devices.transpose().map_err(failed)?;
    let gpu = devices.as_ref().zip(memory.as_ref()).map(|(ranks, memory)| Gpu { ranks, memory });
    let port = gpu.as_ref().map_or::<&dyn Port, _>(&rounds, |gpu| gpu);
    let abort = || {
        rounds.abort();
        devices.iter().for_each(|devices| devices.abort());
    };
    signals::listen(world, abort, |requests| job.run(port, buffers, keeper, requests))
        .map_err(|cause| Error::Job(format!("cannot listen for signals: {cause}")))?
}

/// The library's own text names hosts and their addresses.
fn describe(error: &oxccl::Error, anonymous: bool) -> String {
    let rank = error.rank().map_or("a rank".into(), |rank| format!("rank {rank}"));
    match error.kind() {
        _ if !anonymous => error.to_string(),
        ErrorKind::PeerGone => format!("{rank} died, or left"),
        ErrorKind::Timeout => format!("the wait for {rank} timed out"),
        ErrorKind::Transport => format!("a link to {rank} failed"),
        kind => format!("{rank} failed ({kind:?}); without -y, the cause is shown"),
    }
}

struct Job<'a> {
    /// Carries the outcome, even after a signal has aborted `rounds`.
    world: &'a Communicator,
    rounds: &'a Communicator,
    options: &'a Options,
    settings: &'a Settings,
}

impl Job<'_> {
    fn run(
        &self,
        port: &dyn Port,
        mut buffers: Buffers,
        mut keeper: Option<Keeper>,
        requests: &Requests,
    ) -> Result<Outcome, Error> {
        let (ending, blamed) = match self.play(port, &mut buffers, &mut keeper, requests) {
            Ok(state) => (Ending { state, cause: None }, None),
            Err(error) => (self.ending_by(&error, requests), error.rank()),
        };
        let own = keeper.map_or(Ok(Outcome::Passed), |keeper| keeper.finish(&ending, blamed));
        if let Ending { state: State::Failed, cause: Some(cause) } = ending {
            return own.and(Err(Error::Job(cause)));
        }
        // A launcher ends the job when a rank fails, so none may before the report is out.
        let stopped = requests.stop().map(Outcome::Stopped);
        let mut code = [stopped.or(own.as_ref().ok().copied()).map_or(0, Outcome::code)];
        let shared = self.world.all_reduce_in_place(&mut code, Max);
        own?;
        let outcome = shared.map(|()| Outcome::from_code(code[0]));
        outcome.or_else(|error| stopped.ok_or_else(|| self.failed(&error)))
    }

    fn failed(&self, error: &oxccl::Error) -> Error {
        Error::Job(describe(error, self.settings.anonymous))
    }

    fn ending_by(&self, error: &oxccl::Error, requests: &Requests) -> Ending {
        let is_abort = |error: &oxccl::Error| error.kind() == ErrorKind::Aborted;
        // A rank that loses its GPU aborts too, but only among the devices, and then it leaves.
        let was_told = |&rank: &usize| match rank == self.rounds.rank() {
            true => requests.stop().is_some(),
            false => self.rounds.recv(&mut [0u8], rank, UNUSED_TAG).is_err_and(|e| is_abort(&e)),
        };
        let (state, cause) = match error.rank().filter(|_| is_abort(error)).filter(was_told) {
            Some(rank) => (State::Stopped, format!("rank {rank} was told to stop")),
            None => (State::Failed, describe(error, self.settings.anonymous)),
        };
        Ending { state, cause: Some(cause) }
    }

    fn prepare(&self) -> Result<(Buffers, Option<gpu::Memory>, Option<Keeper<'_>>), Error> {
        let Self { world, options, settings, .. } = *self;
        let hosts = Vec::from_iter((0..world.size()).map(|rank| world.host_name(rank)));
        let on_host = hosts.iter().filter(|&&host| host == hosts[world.rank()]).count();
        settings.validate(world.size(), on_host)?;
        // A second rank keeps the tally too, in case rank 0 dies, or its whole host.
        let deputy = hosts.iter().position(|&host| host != hosts[0]).unwrap_or(1);
        let keeper = [0, deputy].contains(&world.rank()).then(|| {
            Keeper::new(world.rank(), options, settings, Rank::all(&hosts, settings.anonymous))
        });
        let limit = oxccl_os::Limit::Memory;
        let too_large =
            || Error::Options(format!("cannot allocate the buffers: {limit}, or lower -s"));
        let on_device = |plugin| {
            gpu::Memory::new(oxccl_perf::device_of(world, plugin)?, settings.message_bytes)
        };
        let memory = settings.device.as_deref().map(on_device).transpose();
        let memory = memory.map_err(|error| self.failed(&error))?;
        Ok((Buffers::new(settings).ok_or_else(too_large)?, memory, keeper.transpose()?))
    }

    /// Fails on every rank if any is not `ready`.
    fn agree<T>(&self, ready: Result<T, Error>) -> Result<T, Error> {
        let mut failures = vec![0; self.world.size()];
        let shared = self.world.all_gather(&[u8::from(ready.is_err())], &mut failures);
        let ready = ready?;
        shared.map_err(|error| self.failed(&error))?;
        match failures.iter().position(|&failed| failed == 1) {
            Some(rank) => Err(Error::Job(format!("rank {rank} could not start the run"))),
            None => Ok(ready),
        }
    }

    fn play(
        &self,
        port: &dyn Port,
        buffers: &mut Buffers,
        keeper: &mut Option<Keeper>,
        requests: &Requests,
    ) -> oxccl::Result<State> {
        let Self { rounds, settings, .. } = *self;
        // Once the plan is shown, every rank is listening for signals.
        rounds.barrier()?;
        keeper.iter().for_each(Keeper::begin);
        let mut samples = vec![Sample::zeroed(); rounds.size()];
        let deadline = self.options.time_limit.and_then(|limit| Instant::now().checked_add(limit));
        for round in 0..settings.rounds {
            let start = Instant::now();
            let peer = settings.pairing.peer(settings.seed, round, rounds.rank(), rounds.size());
            let drawn = Instant::now();
            let mut own = round::measure(rounds, port, buffers, round, peer, settings.messages)?;
            own.wants_report = requests.take_report().into();
            own.is_out_of_time = deadline.is_some_and(|deadline| Instant::now() >= deadline).into();
            rounds.all_gather(&[own], &mut samples)?;
            if let Some(keeper) = keeper {
                keeper.take(&samples, drawn - start, drawn.elapsed());
            }
            // One clock decides, so that no rank goes on alone.
            if samples[0].is_out_of_time == 1 && round + 1 < settings.rounds {
                return Ok(State::OutOfTime);
            }
        }
        Ok(State::Finished)
    }
}
