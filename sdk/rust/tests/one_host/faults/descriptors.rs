//! Descriptors that run out while a job forms.

use std::{fs, os::fd::AsRawFd, thread};

use oxccl::ErrorKind;
use rustix::process::{Resource, getrlimit, setrlimit};

use super::processes::{config, given, start_ranks};
use crate::{
    common::is_rank,
    processes::{pause, report_checkpoint},
};

/// Lets this process open only so many more descriptors, and returns its new limit.
fn leave_spare(spare: usize) -> usize {
    // Holding these fills any gaps among the numbers in use.
    let fillers = Vec::from_iter((0..16).map(|_| fs::File::open("/dev/null").unwrap()));
    std::mem::forget(fillers);
    let limit = fs::File::open("/dev/null").unwrap().as_raw_fd() as usize + spare;
    let mut limits = getrlimit(Resource::Nofile);
    limits.current = Some(limit as u64);
    setrlimit(Resource::Nofile, limits).unwrap();
    limit
}

/// The spares cover each step: the listeners, registering, the rank table, and the neighbours.
#[test]
fn a_rank_that_runs_out_names_its_limit_and_the_others_name_that_rank() {
    if is_rank() {
        let config = config().set("TIMEOUT", "20");
        let victim = given::<usize>("VICTIM");
        // This starts the bootstrap thread, which has descriptors of its own.
        drop(config.threads(2).unwrap());
        let limit = (given::<usize>("RANK") == victim).then(|| leave_spare(given("SPARE")));
        report_checkpoint("the start");
        pause();
        let error = config.init().expect_err("there were enough");
        assert!(matches!(error.kind(), ErrorKind::Startup | ErrorKind::PeerGone), "{error:?}");
        let text = error.to_string();
        return match limit {
            Some(limit) => assert!(text.contains(&format!("(ulimit -n) is {limit}")), "{text}"),
            None => assert_eq!(error.rank(), Some(victim), "{text}"),
        };
    }
    let test = thread::current().name().unwrap().to_owned();
    thread::scope(|scope| {
        for (victim, spares) in [(0, 2..=5), (1, 1..=5)] {
            let cases = move || {
                for spare in spares {
                    println!("rank {victim} has {spare} to spare");
                    let mut ranks_under_test =
                        start_ranks(4, 0, &[("VICTIM", victim), ("SPARE", spare)]);
                    ranks_under_test.await_checkpoint(0..4, "the start");
                    ranks_under_test.finish_all();
                }
            };
            thread::Builder::new().name(test.clone()).spawn_scoped(scope, cases).unwrap();
        }
    });
}

#[test]
fn a_process_with_too_few_for_any_step_names_its_limit() {
    if is_rank() {
        let config = config().set("TIMEOUT", "20");
        let limit = leave_spare(given("SPARE"));
        let error = config.threads(3).expect_err("there were enough");
        assert_eq!(error.kind(), ErrorKind::Startup, "{error}");
        return assert!(error.to_string().contains(&format!("(ulimit -n) is {limit}")), "{error}");
    }
    for spare in [0, 2, 4, 8, 12, 16] {
        start_ranks(1, 0, &[("SPARE", spare)]).finish_all();
    }
}
