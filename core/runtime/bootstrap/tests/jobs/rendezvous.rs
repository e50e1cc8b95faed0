//! Start-up, and each way in which it fails.

use std::collections::HashMap;
use std::io::{self, Read, Write};
use std::net::{IpAddr, TcpListener};
use std::sync::Mutex;
use std::thread;
use std::time::Duration;

use oxccl_bootstrap::{Error, Job, JobId, JoinArgs, Reach, Rendezvous, Store};

use crate::common::*;

const SIZES: [u32; 5] = [1, 2, 3, 8, 33];
const SHORT: Option<Duration> = Some(Duration::from_millis(700));

#[derive(Default)]
struct MemoryStore(Mutex<HashMap<String, Vec<u8>>>);

impl Store for &MemoryStore {
    fn publish(&mut self, key: &str, value: &[u8]) -> io::Result<()> {
        self.0.lock().unwrap().insert(key.into(), value.into());
        Ok(())
    }

    fn fetch(&mut self, key: &str, timeout: Option<Duration>) -> io::Result<Vec<u8>> {
        let start = std::time::Instant::now();
        while timeout.is_none_or(|timeout| start.elapsed() <= timeout) {
            if let Some(value) = self.0.lock().unwrap().get(key) {
                return Ok(value.clone());
            }
            thread::sleep(Duration::from_millis(2));
        }
        Err(io::ErrorKind::TimedOut.into())
    }
}

fn join_through(mut store: &MemoryStore, args: JoinArgs) -> Result<Job, Error> {
    Job::join(Rendezvous::Store { store: &mut store, reach: Reach::ThisHost }, args)
}

fn assert_joined(jobs: &[Job]) {
    for (rank, job) in jobs.iter().enumerate() {
        assert_eq!(job.rank() as usize, rank);
        assert_eq!(job.ranks().len(), jobs.len());
        assert_eq!(job.ranks(), jobs[0].ranks());
        assert_eq!(job.derive_key("a"), jobs[0].derive_key("a"));
        assert_ne!(job.derive_key("a"), job.derive_key("b"));
        let info = &job.ranks()[rank];
        assert_eq!(info.host_name, format!("host{rank}"));
        assert_eq!(info.peer_info, [rank as u8; 1024]);
        assert!(info.address.is_loopback());
    }
}

/// The one error that all of `all_args` get.
fn common_error(all_args: impl IntoIterator<Item = JoinArgs>) -> Error {
    let port = ReservedPort::new();
    let mut errors = each(all_args, |args| port.join(args).unwrap_err());
    errors.dedup();
    assert_eq!(errors.len(), 1, "{errors:?}");
    errors.remove(0)
}

#[track_caller]
fn assert_says(error: &Error, words: &str) {
    assert!(error.to_string().contains(words), "{error}");
}

#[test]
fn ranks_join_by_id() {
    for size in SIZES {
        let bytes = JobId::create(Reach::ThisHost, Default::default(), Some(LONG), None)
            .unwrap()
            .to_bytes();
        let rendezvous = || Rendezvous::Id(JobId::from_bytes(&bytes).unwrap());
        assert_joined(&each(0..size, |rank| {
            Job::join(rendezvous(), join_args(rank, size)).unwrap()
        }));
    }
}

#[test]
fn ranks_join_through_a_store_that_holds_the_last_jobs_id() {
    let store = MemoryStore::default();
    for size in SIZES {
        assert_joined(&each(0..size, |rank| {
            thread::sleep(Duration::from_millis(if rank == 0 { 50 } else { 0 }));
            join_through(&store, join_args(rank, size)).unwrap()
        }));
    }
}

#[test]
fn ranks_join_at_an_address_that_opens_late() {
    let port = ReservedPort::new();
    for size in SIZES {
        assert_joined(&each(0..size, |rank| {
            thread::sleep(Duration::from_millis(if rank == 0 { 50 } else { 0 }));
            port.join(JoinArgs { timeout: None, peer_timeout: None, ..join_args(rank, size) })
                .unwrap()
        }));
    }
}

#[test]
fn one_host_means_loopback_whatever_the_name() {
    let held = ReservedPort::new();
    let port = held.address.port();
    for (host, one_host) in [("localhost", false), ("no-such-host.invalid", true)] {
        let rendezvous = || Rendezvous::Address { host, port, key: KEY, one_host };
        assert_joined(&each(0..2, |rank| Job::join(rendezvous(), join_args(rank, 2)).unwrap()));
    }
}

#[test]
fn ranks_join_over_ipv6() {
    let ip: IpAddr = "::1".parse().unwrap();
    let Ok(port) = ReservedPort::on(ip) else { return eprintln!("skipped: this host has no IPv6") };
    let jobs = each([(0, "::1"), (1, "[::1]"), (2, "::1")], |(rank, host)| {
        join_at(host, port.address.port(), join_args(rank, 3)).unwrap()
    });
    assert_joined(&jobs);
    assert!(jobs[0].ranks().iter().all(|info| info.address == ip));
}

#[test]
fn one_address_works_for_job_after_job() {
    let port = ReservedPort::new();
    let keys = each(0..5, |rank| {
        let first = port.join(join_args(rank, 5)).unwrap();
        let later = (0..10).map(|_| port.join(join_args(rank, 5)).unwrap().derive_key("run"));
        Vec::from_iter(later.chain([first.derive_key("run")]))
    });
    assert!(keys.iter().all(|own| *own == keys[0]));
    assert_eq!(std::collections::HashSet::<&[u8; 32]>::from_iter(&keys[0]).len(), 11);
}

#[test]
fn ranks_join_from_inside_a_tokio_runtime() {
    let id = JobId::create(Reach::ThisHost, Default::default(), Some(LONG), None).unwrap();
    let ranks = each(0..2, |rank| {
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        runtime.block_on(async {
            Job::join(Rendezvous::Id(id.clone()), join_args(rank, 2)).unwrap().rank()
        })
    });
    assert_eq!(ranks, [0, 1]);
}

#[test]
fn the_minimum_reaches_every_rank() {
    for size in SIZES {
        let values = each(job_of(size), |job| {
            let rank = u64::from(job.rank());
            job.exchange(Some(LONG))
                .all_reduce([(rank ^ 1) + 7, 100 - rank], |a, b| [a[0].min(b[0]), a[1].min(b[1])])
        });
        let minima = [if size == 1 { 8 } else { 7 }, 101 - u64::from(size)];
        assert_eq!(values, vec![Ok(minima); size as usize]);
    }
}

#[test]
fn a_rank_that_gives_no_value_is_named_by_all() {
    let mut jobs = job_of(6);
    drop(jobs.remove(4));
    for error in each(jobs, |job| job.exchange(Some(LONG)).all_reduce(0, u64::min).unwrap_err()) {
        assert_says(&error, "rank 4 on host4 left during start-up");
    }
    let mut jobs = job_of(6);
    let _late = [jobs.remove(4), jobs.remove(1)];
    for error in each(&jobs, |job| job.exchange(SHORT).all_reduce(0, u64::min).unwrap_err()) {
        assert_says(&error, "ranks 1, 4 joined, but did not finish starting");
    }
}

#[test]
fn losing_an_existing_rank_fails_the_rendezvous() {
    let mut old = job_of(2);
    let port = ReservedPort::new();
    let existing_ranks = Some((old.remove(0), [0, 1].into()));
    drop(old);
    let error = port.join(JoinArgs { existing_ranks, ..join_args(0, 3) }).unwrap_err();
    assert_says(&error, "rank 1 on host1 left during start-up");
}

#[test]
fn a_duplicate_rank_is_named() {
    let duplicate = JoinArgs { host_name: "twin".into(), ..join_args(1, 3) };
    let error = common_error([join_args(0, 3), join_args(1, 3), duplicate]);
    ["rank 1 joined twice", "host1", "twin"].iter().for_each(|words| assert_says(&error, words));
}

#[test]
fn a_different_world_size_is_named() {
    let error = common_error([join_args(0, 2), join_args(1, 3)]);
    assert_says(&error, "the world size: rank 0 on host0 has 2, but rank 1 on host1 has 3");
}

#[test]
fn a_different_setting_fails_every_rank() {
    let odd = |agreed| {
        [join_args(0, 4), join_args(1, 4), JoinArgs { agreed, ..join_args(2, 4) }, join_args(3, 4)]
    };
    let error = common_error(odd(vec![("ALGO".into(), "tree".into())]));
    assert_says(&error, r#"ALGO: rank 0 on host0 has "ring", but rank 2 on host2 has "tree""#);
    assert!(!error.is_timeout());
    assert_says(&common_error(odd(vec![])), "rank 2 on host2 has no value");
}

#[test]
fn bad_join_arguments_are_refused() {
    assert_says(&common_error([join_args(2, 2)]), "rank 2 is out of range for a world size of 2");
    assert_says(
        &common_error([JoinArgs { peer_info: vec![0; 1025], ..join_args(0, 2) }]),
        "peer information is 1025",
    );
    assert_says(&common_error([join_args(0, u32::MAX)]), "world size is 4294967295");
}

#[test]
fn a_timeout_lists_who_never_joined() {
    let error = common_error([
        join_args(0, 7),
        join_args(2, 7),
        JoinArgs { timeout: SHORT, ..join_args(3, 7) },
    ]);
    assert!(error.is_timeout());
    assert_says(&error, "ranks 1, 4-6 of 7 never joined");
}

#[test]
fn a_missing_rank_0_is_a_timeout() {
    let alone = || JoinArgs { timeout: SHORT, ..join_args(1, 2) };
    for error in
        [common_error([alone()]), join_through(&MemoryStore::default(), alone()).unwrap_err()]
    {
        assert!(error.is_timeout());
        assert_says(&error, "rank 0");
    }
}

#[test]
fn a_wrong_key_is_named_at_both_ends() {
    let held = ReservedPort::new();
    let port = held.address.port();
    let errors = each([(0, "one"), (1, "another")], |(rank, key)| {
        let rendezvous = Rendezvous::Address { host: "127.0.0.1", port, key, one_host: true };
        let timeout = Some(Duration::from_secs(2));
        Job::join(rendezvous, JoinArgs { timeout, ..join_args(rank, 2) }).unwrap_err()
    });
    assert_says(&errors[0], "rank 1 of 2 never joined (connections rejected for a wrong job key");
    assert_eq!(errors[1], Error::WrongKey(held.address));
}

#[test]
fn another_version_or_program_on_the_port_is_named() {
    for (answer, words) in [(b"oxccl\0\x63\0", "version 99"), (b"HTTP/1.1", "not an oxccl")] {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let port = listener.local_addr().unwrap().port();
        assert_says(&join_at("127.0.0.1", port, join_args(0, 2)).unwrap_err(), "is another job");
        let server = thread::spawn(move || {
            let (mut stream, _) = listener.accept().unwrap();
            stream.write_all(answer).unwrap();
            stream.read_to_end(&mut Vec::new()).ok();
        });
        assert_says(&join_at("127.0.0.1", port, join_args(1, 2)).unwrap_err(), words);
        server.join().unwrap();
    }
}

#[test]
fn an_id_is_checked_hides_its_secret_and_works_once() {
    let id = JobId::create(Reach::ThisHost, Default::default(), None, None).unwrap();
    assert!(format!("{id:?}").ends_with("reach: ThisHost, .. }"));
    assert!(matches!(JobId::from_bytes(&[0; 128]), Err(Error::Invalid(_))));
    let mut newer = id.to_bytes();
    newer[6] = 99;
    assert!(matches!(JobId::from_bytes(&newer), Err(Error::Version { theirs: 99, .. })));
    each(0..2, |rank| Job::join(Rendezvous::Id(id.clone()), join_args(rank, 2)).unwrap());
    assert!(matches!(Job::join(Rendezvous::Id(id), join_args(0, 2)), Err(Error::Closed(_))));
}
