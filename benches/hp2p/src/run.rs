//! Runs the benchmark on one rank.

use std::time::Instant;

use bytemuck::Zeroable;
use oxccl::{Communicator, Config, ErrorKind, Max};
use oxccl_log::withhold_warnings;

use crate::{
    Error, Hp2pOptions, RunOutcome,
    buffers::MessageBuffers,
    collector::Collector,
    formats::ReportWriter,
    gpu::{self, GpuMessenger},
    messenger::{Messenger, UNUSED_TAG},
    options::RunSettings,
    report::{Ending, RankLabel, RunState},
    round::{self, Sample},
    signals::{self, SignalRequests},
};

impl Hp2pOptions {
    /// Checks the options for a job of `ranks` ranks on this host, before any rank is started.
    pub fn preflight(&self, ranks: usize) -> Result<(), Error> {
        self.settings.validate(ranks, ranks)?;
        ReportWriter::new(self)?.check()
    }
}

/// Joins the job that started this process.
pub fn join(options: &Hp2pOptions) -> Result<Communicator, Error> {
    hide_names(&options.settings);
    let anonymous = options.settings.anonymous;
    // A trace names each rank's host.
    let config = if anonymous { Config::new().set("TRACE_FILE", "") } else { Config::new() };
    config.init().map_err(|error| Error::Job(describe(&error, anonymous)))
}

fn hide_names(settings: &RunSettings) {
    if settings.anonymous {
        withhold_warnings("the library has a warning that may name hosts; without -y, it is shown");
    }
}

/// Runs the benchmark as one rank of `world`. Rank 0 prints the results and writes the report.
///
/// This takes over SIGUSR1, SIGALRM, SIGTERM and SIGINT for the rest of the process's life.
pub fn run(world: &Communicator, options: &Hp2pOptions) -> Result<RunOutcome, Error> {
    // The benchmark times sends and receives. Its collectives only coordinate the ranks.
    oxccl_select::with_fallback_warnings(false, || run_rank(world, options))
}

fn run_rank(world: &Communicator, options: &Hp2pOptions) -> Result<RunOutcome, Error> {
    let mut settings = options.settings.clone();
    if settings.seed < 0 {
        settings.seed = fastrand::u32(..).into();
    }
    let failed = |error| Error::Job(describe(&error, options.settings.anonymous));
    let settings = world.broadcast_value(Some(&settings), 0).map_err(failed)?;
    hide_names(&settings);
    let rounds = world.duplicate_with_private_links().map_err(failed)?;
    let job = RankRun { world, rounds: &rounds, options, settings: &settings };
    let (buffers, memory, collector) = job.fail_if_any_rank_failed(job.prepare())?;
    let devices = memory.as_ref().map(|memory| world.on_device(&memory.device));
    let devices = devices.transpose().map_err(failed)?;
    let gpu =
        devices.as_ref().zip(memory.as_ref()).map(|(ranks, memory)| GpuMessenger { ranks, memory });
    let messenger = gpu.as_ref().map_or::<&dyn Messenger, _>(&rounds, |gpu| gpu);
    let abort = || {
        rounds.abort();
        devices.iter().for_each(|devices| devices.abort());
    };
    signals::listen(world, abort, |requests| job.run(messenger, buffers, collector, requests))
        .map_err(|cause| Error::Job(format!("cannot listen for signals: {cause}")))?
}

/// Describes `error`. The library's own message names hosts and addresses, so an anonymous run gets
/// a shorter message.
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

struct RankRun<'a> {
    /// Shares the outcome. It still works after a signal has aborted `rounds`.
    world: &'a Communicator,
    rounds: &'a Communicator,
    options: &'a Hp2pOptions,
    settings: &'a RunSettings,
}

impl RankRun<'_> {
    fn run(
        &self,
        messenger: &dyn Messenger,
        mut buffers: MessageBuffers,
        mut collector: Option<Collector>,
        requests: &SignalRequests,
    ) -> Result<RunOutcome, Error> {
        let (ending, failed_rank) =
            match self.run_rounds(messenger, &mut buffers, &mut collector, requests) {
                Ok(state) => (Ending { state, cause: None }, None),
                Err(error) => (self.ending_for(&error, requests), error.rank()),
            };
        let own = collector
            .map_or(Ok(RunOutcome::Passed), |collector| collector.finish(&ending, failed_rank));
        if let Ending { state: RunState::Failed, cause: Some(cause) } = ending {
            return own.and(Err(Error::Job(cause)));
        }
        // A launcher kills the job when a rank fails, so no rank may exit before the report is
        // written.
        let stopped = requests.stop().map(RunOutcome::Stopped);
        let mut code = [stopped.or(own.as_ref().ok().copied()).map_or(0, RunOutcome::code)];
        let shared = self.world.all_reduce_in_place(&mut code, Max);
        own?;
        let outcome = shared.map(|()| RunOutcome::from_code(code[0]));
        outcome.or_else(|error| stopped.ok_or_else(|| self.failed(&error)))
    }

    fn failed(&self, error: &oxccl::Error) -> Error {
        Error::Job(describe(error, self.settings.anonymous))
    }

    fn ending_for(&self, error: &oxccl::Error, requests: &SignalRequests) -> Ending {
        let is_abort = |error: &oxccl::Error| error.kind() == ErrorKind::Aborted;
        // A rank that loses its GPU also aborts, but only the device communicator. A receive on
        // `rounds` tells the two cases apart.
        let was_signalled = |&rank: &usize| match rank == self.rounds.rank() {
            true => requests.stop().is_some(),
            false => self.rounds.recv(&mut [0u8], rank, UNUSED_TAG).is_err_and(|e| is_abort(&e)),
        };
        let (state, cause) = match error.rank().filter(|_| is_abort(error)).filter(was_signalled) {
            Some(rank) => (RunState::Stopped, format!("rank {rank} was told to stop")),
            None => (RunState::Failed, describe(error, self.settings.anonymous)),
        };
        Ending { state, cause: Some(cause) }
    }

    fn prepare(
        &self,
    ) -> Result<(MessageBuffers, Option<gpu::DeviceBuffers>, Option<Collector<'_>>), Error> {
        let Self { world, options, settings, .. } = *self;
        let hosts = Vec::from_iter((0..world.size()).map(|rank| world.host_name(rank)));
        let on_host = hosts.iter().filter(|&&host| host == hosts[world.rank()]).count();
        settings.validate(world.size(), on_host)?;
        // A backup rank also collects the results, in case rank 0 or its whole host dies.
        let backup = hosts.iter().position(|&host| host != hosts[0]).unwrap_or(1);
        let collector = [0, backup].contains(&world.rank()).then(|| {
            Collector::new(
                world.rank(),
                options,
                settings,
                RankLabel::all(&hosts, settings.anonymous),
            )
        });
        let limit = oxccl_os::Limit::Memory;
        let too_large =
            || Error::Options(format!("cannot allocate the buffers: {limit}, or lower -s"));
        let on_device = |plugin| {
            gpu::DeviceBuffers::new(oxccl_perf::device_of(world, plugin)?, settings.message_bytes)
        };
        let memory = settings.device.as_deref().map(on_device).transpose();
        let memory = memory.map_err(|error| self.failed(&error))?;
        Ok((MessageBuffers::new(settings).ok_or_else(too_large)?, memory, collector.transpose()?))
    }

    /// Returns an error on every rank if `ready` is an error on any rank.
    fn fail_if_any_rank_failed<T>(&self, ready: Result<T, Error>) -> Result<T, Error> {
        let mut failures = vec![0; self.world.size()];
        let shared = self.world.all_gather(&[u8::from(ready.is_err())], &mut failures);
        let ready = ready?;
        shared.map_err(|error| self.failed(&error))?;
        match failures.iter().position(|&failed| failed == 1) {
            Some(rank) => Err(Error::Job(format!("rank {rank} could not start the run"))),
            None => Ok(ready),
        }
    }

    fn run_rounds(
        &self,
        messenger: &dyn Messenger,
        buffers: &mut MessageBuffers,
        collector: &mut Option<Collector>,
        requests: &SignalRequests,
    ) -> oxccl::Result<RunState> {
        let Self { rounds, settings, .. } = *self;
        // Once the plan is shown, every rank is listening for signals.
        rounds.barrier()?;
        collector.iter().for_each(Collector::begin);
        let mut samples = vec![Sample::zeroed(); rounds.size()];
        let deadline = self.options.time_limit.and_then(|limit| Instant::now().checked_add(limit));
        for round in 0..settings.rounds {
            let start = Instant::now();
            let peer = settings.pairing.peer(settings.seed, round, rounds.rank(), rounds.size());
            let paired = Instant::now();
            let mut own =
                round::measure(rounds, messenger, buffers, round, peer, settings.messages)?;
            own.wants_report = requests.take_report().into();
            own.is_out_of_time = deadline.is_some_and(|deadline| Instant::now() >= deadline).into();
            rounds.all_gather(&[own], &mut samples)?;
            if let Some(collector) = collector {
                collector.take(&samples, paired - start, paired.elapsed());
            }
            // Only rank 0's clock counts, so that all ranks stop in the same round.
            if samples[0].is_out_of_time == 1 && round + 1 < settings.rounds {
                return Ok(RunState::OutOfTime);
            }
        }
        Ok(RunState::Finished)
    }
}
