//! The ways to form a job.

use std::{env, io, sync::OnceLock, thread, time::Duration};

use oxccl::{ErrorKind, JobId, Reach, Store};

use crate::{
    common::{assert_all_passed, config, is_rank, outputs, processes, ranks},
    support::{assert_fails, assert_usable},
};

#[test]
fn an_id_travels_as_bytes() {
    let bytes = config().create_job(Reach::ThisHost).unwrap().to_bytes();
    thread::scope(|scope| {
        for rank in 0..3 {
            scope.spawn(move || {
                let id = JobId::from_bytes(&bytes).unwrap();
                assert_eq!(id.to_bytes(), bytes);
                let world = config().join(&id, rank, 3).unwrap();
                assert_eq!((world.rank(), world.size()), (rank, 3));
                assert_usable(&world);
            });
        }
    });
    assert_fails(JobId::from_bytes(&[0; 128]), ErrorKind::InvalidArgument, &["id"]);
}

#[test]
fn a_rank_that_is_joining_drives_the_library_that_carries_the_id() {
    let id = config().create_job(Reach::ThisHost).unwrap();
    let delivered = OnceLock::new();
    let caller = thread::current().id();
    thread::scope(|scope| {
        scope.spawn(|| assert_usable(&config().join(delivered.wait(), 1, 2).unwrap()));
        let mut polls = 0;
        let deliver_at_last = || {
            assert_eq!(thread::current().id(), caller);
            polls += 1;
            if polls == 100 {
                delivered.set(id.clone()).unwrap();
            }
        };
        assert_usable(&config().join_with_progress(&id, 0, 2, deliver_at_last).unwrap());
    });
}

struct MemoryStore<'a>(&'a OnceLock<(String, Vec<u8>)>);

impl Store for MemoryStore<'_> {
    fn publish(&mut self, key: &str, value: &[u8]) -> io::Result<()> {
        self.0.set((key.into(), value.into())).map_err(|_| io::Error::other("it is full"))
    }

    fn fetch(&mut self, key: &str, _: Option<Duration>) -> io::Result<Vec<u8>> {
        let (published, value) = self.0.wait();
        assert_eq!(key, published);
        Ok(value.clone())
    }
}

#[test]
fn an_id_admits_only_those_who_have_its_key() {
    const KEYS: [&str; 3] = ["the first of two keys", "the second of two keys", ""];
    let keyed = |key: &str| config().set("JOB_KEY", key).set("TIMEOUT", "5");
    for right in KEYS {
        let id = keyed(right).create_job(Reach::ThisHost).unwrap();
        let store = OnceLock::from(("oxccl-job-id".into(), id.to_bytes().into()));
        for wrong in KEYS.into_iter().filter(|key| *key != right) {
            let words = ["different job key", "OXCCL_JOB_KEY"];
            assert_fails(keyed(wrong).join(&id, 0, 1), ErrorKind::Startup, &words);
            let fetched =
                keyed(wrong).join_through(&mut MemoryStore(&store), Reach::ThisHost, 1, 2);
            assert_fails(fetched, ErrorKind::Startup, &words);
        }
        assert_usable(&keyed(right).join(&id, 0, 1).unwrap());
    }
}

#[test]
fn a_key_that_is_no_secret_is_refused_and_not_shown() {
    for key in [
        "fifteen bytes..",
        "$(openssl rand -hex 32)",
        "$my_long_secret_key",
        "job-${my_long_secret}",
        "job-$MY_LONG_SECRET",
        "`openssl rand -hex 32`",
    ] {
        let started = config().set("JOB_KEY", key).threads(1);
        let error = assert_fails(started, ErrorKind::Startup, &["OXCCL_JOB_KEY", "16 bytes"]);
        assert!(!error.to_string().contains(key), "{error}");
    }
    for key in ["sixteen bytes...", "x7$k2!Qm$9vLp0$Zr"] {
        assert_eq!(config().set("JOB_KEY", key).threads(2).unwrap().len(), 2);
    }
}

#[test]
fn an_id_travels_through_a_store() {
    let store = OnceLock::new();
    let join = |rank| config().join_through(&mut MemoryStore(&store), Reach::ThisHost, rank, 3);
    thread::scope(|scope| {
        for rank in 0..3 {
            scope.spawn(move || assert_usable(&join(rank).unwrap()));
        }
    });
    assert_fails(join(0), ErrorKind::Startup, &["it is full"]);
}

#[test]
fn an_id_outlives_the_timeout_until_a_rank_uses_it() {
    let id = config().set("TIMEOUT", "50ms").create_job(Reach::ThisHost).unwrap();
    thread::sleep(std::time::Duration::from_millis(300));
    // The rank reaches the server, which then applies its timeout to the rank that is missing.
    assert_fails(config().join(&id, 0, 2), ErrorKind::Timeout, &["rank 1", "never joined"]);
}

#[test]
fn a_rank_outside_the_job_is_refused() {
    let id = config().set("TIMEOUT", "1").create_job(Reach::ThisHost).unwrap();
    let refused = ErrorKind::InvalidArgument;
    assert_fails(config().join(&id, 2, 2), refused, &["no rank 2 in a job of 2"]);
    assert_fails(config().threads(0), refused, &["a job of 0 ranks"]);
}

#[test]
fn processes_join_by_their_environment() {
    processes(3, || {
        let world = config().init().unwrap();
        assert_eq!((world.rank().to_string(), world.size()), (env::var("RANK").unwrap(), 3));
        assert_usable(&world);
    });
}

#[test]
fn a_bad_environment_is_explained() {
    if is_rank() {
        let error = config().init().unwrap_err();
        let expected = env::var("EXPECTED").unwrap();
        return assert!(error.to_string().contains(&expected), "{error}");
    }
    let cases = [
        ("RANK", "", "RANK is not set. Start the program with `oxccl run`"),
        ("RANK", "-1", r#"RANK is "-1", and must be a whole number"#),
        ("RANK", "2", "there is no rank 2 in a job of 2 ranks"),
        ("WORLD_SIZE", "", "WORLD_SIZE is not set"),
        ("WORLD_SIZE", "0", "a job of 0 ranks"),
        ("MASTER_ADDR", "", "MASTER_ADDR is not set"),
        ("MASTER_PORT", "0", "must be a port from 1 to 65535"),
        ("MASTER_PORT", "65536", "must be a port from 1 to 65535"),
        ("OXCCL_JOB_KEY", "", "OXCCL_JOB_KEY is not set"),
        ("OXCCL_ALGO", "fastest", r#"in OXCCL_ALGO or NCCL_ALGO, "fastest" is none of: "#),
    ];
    let command = |(name, value, expected)| {
        let mut command = ranks(2, |_| Vec::new()).remove(0);
        command.env(name, value).env("EXPECTED", expected);
        command
    };
    assert_all_passed(&outputs(cases.map(command).into()));
}
