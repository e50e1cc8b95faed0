//! Shrinking and growing.

use std::thread;

use oxccl::{Communicator, ErrorKind, Reach};

use super::processes::{config, given, start_ranks, work_until_failure};
use crate::{
    common::{self, is_rank, threads},
    processes::{pause, report_checkpoint},
    support::{TRANSPORTS, assert_fails, assert_usable, on_each_transport},
};

#[track_caller]
fn assert_made_of(world: &Communicator, ranks: impl IntoIterator<Item = usize>) {
    let found = Vec::from_iter((0..world.size()).map(|rank| world.job_rank(rank)));
    assert_eq!(found, Vec::from_iter(ranks));
    assert_usable(world);
}

#[test]
fn survivors_shrink_after_each_kill_until_one_is_left() {
    const VICTIMS: [usize; 4] = [0, 3, 1, 4];
    if is_rank() {
        let mut world = config().init().unwrap();
        for deaths in 1..=VICTIMS.len() {
            assert_fails(work_until_failure(&world, 100_000), ErrorKind::PeerGone, &["died"]);
            world = world.shrink(&[]).unwrap();
            assert_made_of(&world, (0..5).filter(|rank| !VICTIMS[..deaths].contains(rank)));
        }
        return;
    }
    for transport in 0..TRANSPORTS.len() {
        let mut ranks_under_test = start_ranks(5, transport, &[]);
        for victim in VICTIMS {
            ranks_under_test.await_checkpoint(ranks_under_test.running(), "work");
            ranks_under_test.kill(victim);
        }
        ranks_under_test.finish_all();
    }
}

#[test]
fn ranks_that_die_during_the_shrink_are_left_out_too() {
    if is_rank() {
        let world = config().init().unwrap();
        work_until_failure(&world, 2).unwrap_err();
        if world.rank() == 6 {
            pause();
        }
        report_checkpoint("the shrink");
        return assert_made_of(&world.shrink(&[]).unwrap(), [2, 3, 5, 6]);
    }
    let mut ranks_under_test = start_ranks(7, 0, &[]);
    ranks_under_test.await_checkpoint(0..7, "work");
    ranks_under_test.kill(0);
    ranks_under_test.await_checkpoint(1..6, "the shrink");
    // Rank 1 leads by now, and rank 4 has reported to it.
    ranks_under_test.kill(4);
    ranks_under_test.kill(1);
    ranks_under_test.finish_all();
}

#[test]
fn a_stopped_rank_is_left_out_and_learns_so_when_it_wakes() {
    const WAYS: [(&str, &str); 3] = [
        ("by the list", "excluded it"),
        ("by OXCCL_TIMEOUT", "had waited 4s for it"),
        ("by OXCCL_PEER_TIMEOUT", "declared dead"),
    ];
    if is_rank() {
        let way = given::<usize>("WAY");
        let victim = given::<usize>("VICTIM");
        let config = match way {
            2 => config().set("PEER_TIMEOUT", "4"),
            _ => config().set("TIMEOUT", "4"),
        };
        let world = config.init().unwrap();
        let error = work_until_failure(&world, 2).unwrap_err();
        if world.rank() == victim {
            assert_fails(world.shrink(&[]), ErrorKind::LeftOut, &["continue without", WAYS[way].1]);
            return;
        }
        assert_eq!(error.rank(), Some(victim), "{error}");
        let world = world.shrink(error.rank().filter(|_| way == 0).as_slice());
        assert_made_of(&world.unwrap(), (0..4).filter(|&rank| rank != victim));
        return;
    }
    let test = thread::current().name().unwrap().to_owned();
    thread::scope(|scope| {
        for (way, victim) in [(0, 0), (1, 0), (1, 2), (2, 3)] {
            let case = move || {
                println!("rank {victim} is left out {}", WAYS[way].0);
                let mut ranks_under_test = start_ranks(4, way, &[("WAY", way), ("VICTIM", victim)]);
                ranks_under_test.await_checkpoint(0..4, "work");
                ranks_under_test.stop(victim);
                // The others have ended by the time that it wakes.
                ranks_under_test.finish((0..4).filter(|&rank| rank != victim));
                ranks_under_test.resume(victim);
                ranks_under_test.finish_all();
            };
            thread::Builder::new().name(test.clone()).spawn_scoped(scope, case).unwrap();
        }
    });
}

#[test]
fn a_sound_communicator_shrinks_by_a_list_and_stays_sound() {
    on_each_transport(4, |world| {
        assert_fails(world.shrink(&[4]), ErrorKind::InvalidArgument, &["no rank 4 among 4"]);
        let backwards = world.split(Some(0), -(world.rank() as i64)).unwrap().unwrap();
        // One rank's word is enough, and the excluded rank need not call.
        match backwards.rank() {
            0 => {}
            1 => assert_made_of(&backwards.shrink(&[0]).unwrap(), [2, 1, 0]),
            _ => assert_made_of(&backwards.shrink(&[]).unwrap(), [2, 1, 0]),
        }
        assert_usable(&backwards);
        for _again in 0..3 {
            assert_made_of(&world.shrink(&[]).unwrap(), 0..4);
        }
    });
}

#[test]
fn a_few_ranks_may_list_the_many_that_can_hear_it() {
    threads(&common::config(), 6, |world| {
        if world.rank() == 3 {
            assert_made_of(&world.shrink(&[0, 1, 2, 4, 5]).unwrap(), [3]);
        }
        world.barrier().unwrap();
    });
}

#[test]
fn of_two_ranks_that_list_each_other_at_most_one_continues() {
    for _ in 0..30 {
        let together = std::sync::Barrier::new(2);
        let shrunk = threads(&common::config(), 2, |world| {
            together.wait();
            let outcome = world.shrink(&[1 - world.rank()]);
            together.wait();
            outcome.inspect_err(|error| assert_eq!(error.kind(), ErrorKind::LeftOut)).is_ok()
        });
        assert_ne!(shrunk, [true, true]);
    }
}

#[test]
fn new_ranks_join_the_survivors() {
    for transport in TRANSPORTS {
        let config = &transport.config(false);
        let id = &config.create_job(Reach::ThisHost).unwrap();
        let check = |grown: Communicator, rank| {
            assert_eq!(grown.rank(), rank);
            assert_made_of(&grown, 0..4);
        };
        thread::scope(|scope| {
            for rank in 2..4 {
                scope.spawn(move || check(config.join(id, rank, 4).unwrap(), rank));
            }
            threads(config, 3, |world| {
                if world.rank() > 0 {
                    let world = world.shrink(&[]).unwrap();
                    assert_fails(
                        config.grow(&world, None, 1),
                        ErrorKind::InvalidArgument,
                        &["less"],
                    );
                    assert_fails(
                        config.grow(&world, None, 4),
                        ErrorKind::InvalidArgument,
                        &["no rank gave"],
                    );
                    let grown = config.grow(&world, Some(id).filter(|_| world.rank() == 1), 4);
                    check(grown.unwrap(), world.rank());
                }
            });
        });
    }
}

#[test]
fn a_death_while_the_job_grows_fails_all_and_they_continue() {
    if is_rank() {
        let config = config();
        let me = given::<usize>("RANK");
        let world = config.init().unwrap();
        let id = (me == 0).then(|| config.create_job(Reach::ThisHost).unwrap());
        report_checkpoint("growth");
        // The new rank never comes.
        let error = assert_fails(config.grow(&world, id.as_ref(), 4), ErrorKind::PeerGone, &[]);
        assert_eq!(error.rank(), Some(given("VICTIM")), "{error}");
        let survivors = (0..3).filter(|&rank| Some(rank) != error.rank());
        return assert_made_of(&world.shrink(&[]).unwrap(), survivors);
    }
    for (victim, delay) in [(0, 300), (1, 0), (2, 300)] {
        let mut ranks_under_test = start_ranks(3, 0, &[("VICTIM", victim)]);
        ranks_under_test.await_checkpoint(0..3, "growth");
        thread::sleep(std::time::Duration::from_millis(delay));
        ranks_under_test.kill(victim);
        ranks_under_test.finish_all();
    }
}

#[test]
fn a_new_rank_is_told_when_the_job_cannot_grow() {
    let config = common::config();
    let world = config.threads(2).unwrap().remove(0);
    let id = config.create_job(Reach::ThisHost);
    let id = &id.unwrap();
    thread::scope(|scope| {
        let newcomer = scope.spawn(|| config.join(id, 2, 3).unwrap_err());
        assert_fails(
            config.grow(&world, Some(id), 3),
            ErrorKind::PeerGone,
            &["rank 1", "has left"],
        );
        // It hears why, unless it is so slow that the rendezvous server has closed.
        let error = newcomer.join().unwrap();
        let is_told = ["has left", "has closed"].iter().any(|why| error.to_string().contains(why));
        assert!(error.kind() == ErrorKind::Startup && is_told, "{error}");
    });
}

/// Or they would shrink to themselves, and there would be two jobs.
#[test]
fn new_ranks_do_not_join_a_job_whose_grow_is_abandoned() {
    let config = &common::config();
    let world = config.threads(1).unwrap().remove(0);
    let id = config.create_job(Reach::ThisHost);
    let id = &id.unwrap();
    // Its calls still work, so its growth fails only at the last step.
    assert_fails(world.shrink(&[0]), ErrorKind::LeftOut, &["excluded it"]);
    thread::scope(|scope| {
        // Ranks 3 and 5 are no neighbours of rank 0.
        for rank in 1..8 {
            let join = move || config.join(id, rank, 8);
            scope.spawn(move || assert_fails(join(), ErrorKind::PeerGone, &["rank 0", "left"]));
        }
        assert_fails(config.grow(&world, Some(id), 8), ErrorKind::LeftOut, &["excluded it"]);
    });
}

#[test]
fn a_rank_that_cannot_join_fails_the_growth_and_leaves_nobody_out() {
    let id = &common::config().create_job(Reach::ThisHost).unwrap();
    threads(&common::config(), 2, |world| {
        let config = common::config().set("ALGO", ["", "nonesuch"][world.rank()]);
        let error = config.grow(&world, Some(id), 2).unwrap_err();
        // Rank 0 hears why, unless it is so slow that the rendezvous server has closed.
        let is_told = ["nonesuch", "has closed"].iter().any(|why| error.to_string().contains(why));
        assert!(is_told, "{error}");
        assert_made_of(&world.shrink(&[]).unwrap(), 0..2);
    });
}

#[test]
fn a_job_of_one_shrinks_and_grows() {
    let config = common::config();
    let alone = config.threads(1).unwrap().remove(0);
    let id = config.create_job(Reach::ThisHost).unwrap();
    let alone = alone.shrink(&[]).unwrap();
    thread::scope(|scope| {
        scope.spawn(|| assert_made_of(&config.join(&id, 1, 2).unwrap(), 0..2));
        assert_made_of(&config.grow(&alone, Some(&id), 2).unwrap(), 0..2);
    });
}
