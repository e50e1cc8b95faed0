//! Descriptors that run out while a job forms.

use std::{fs, os::fd::AsRawFd, thread};

use oxccl::ErrorKind;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::processes::{config, given, start_ranks};
use crate::{
    common::{self, TestTransport, is_rank},
    processes::{pause, report_checkpoint},
    support::assert_usable,
};

/// Lets this process open only so many more descriptors, and returns its new limit.
fn leave_spare(spare: usize) -> usize {
    // Holding these fills any gaps among the numbers in use.
    let fillers = Vec::from_iter((0..16).map(|_| fs::File::open("/dev/null").unwrap()));
    std::mem::forget(fillers);
    let limit = fs::File::open("/dev/null").unwrap().as_raw_fd() as usize + spare;
    let both = Some(limit as u64);
    setrlimit(Resource::Nofile, Rlimit { current: both, maximum: both }).unwrap();
    limit
}

#[test]
fn the_soft_limit_is_raised_when_it_is_near_and_only_then() {
    let soft_limit = || getrlimit(Resource::Nofile).current.unwrap();
    let set = |soft| {
        setrlimit(Resource::Nofile, Rlimit { current: Some(soft), ..getrlimit(Resource::Nofile) })
            .unwrap()
    };
    common::processes(3, || {
        for transport in [TestTransport::Both, TestTransport::Socket] {
            set(1024);
            assert_usable(&transport.config(false).init().unwrap());
            assert_eq!(soft_limit(), 1024);

            // None is free when the job starts, when its links are made, and for a shared buffer.
            let use_all = || {
                // The last step may have needed no descriptor, if a peer made the links first.
                set(1024);
                set(fs::File::open("/dev/null").unwrap().as_raw_fd() as u64)
            };
            let config = transport.config(false);
            use_all();
            let world = config.init().unwrap();
            use_all();
            assert_usable(&world);
            if transport == TestTransport::Both {
                use_all();
                let buffers =
                    Vec::from_iter((0..300).map(|_| oxccl::SharedBuffer::<u8>::zeroed(1).unwrap()));
                assert!(soft_limit() > buffers.len() as u64 + 100);
            }
        }
    });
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
