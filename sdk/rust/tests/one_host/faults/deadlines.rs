//! Waits that must end do, and those that are healthy are left alone.

use std::{thread, time::Duration};

use oxccl::{ErrorKind, Group, op};

use crate::common::{TestTransport, config, threads};

const LONGER_THAN_THE_TIMEOUT: Duration = Duration::from_millis(2500);

#[test]
fn a_receive_has_no_deadline_until_it_is_awaited() {
    threads(&config().set("TIMEOUT", "2"), 2, |world| {
        let request = (world.rank() == 0).then(|| world.start(op::recv(vec![0], 1, 0)).unwrap());
        thread::sleep(LONGER_THAN_THE_TIMEOUT);
        world.barrier().unwrap();
        match request {
            Some(request) => assert_eq!(request.wait().unwrap(), [7]),
            None => world.send(&[7], 0, 0).unwrap(),
        }
    });
}

#[test]
fn a_send_or_receive_that_is_only_polled_times_out() {
    for sends in [false, true] {
        let ranks = config().set("TIMEOUT", "1").threads(2).unwrap();
        let data = vec![0_u8; 1 << 20];
        let start = std::time::Instant::now();
        let mut request = match sends {
            true => ranks[0].start(op::send(data, 1, 0)).unwrap(),
            false => ranks[0].start(op::recv(data, 1, 0)).unwrap(),
        };
        while !request.is_complete() {
            assert!(start.elapsed() < Duration::from_secs(60), "it has no deadline");
            thread::sleep(Duration::from_millis(5));
        }
        let error = request.wait().unwrap_err().error;
        assert_eq!((error.kind(), error.rank()), (ErrorKind::Timeout, Some(1)), "{error}");
    }
}

#[test]
fn a_polled_receive_stays_pending_while_collectives_complete() {
    threads(&config().set("TIMEOUT", "2"), 2, |world| {
        let mut request =
            (world.rank() == 0).then(|| world.start(op::recv(vec![0], 1, 0)).unwrap());
        for _ in 0..25 {
            assert!(!request.as_mut().is_some_and(|request| request.is_complete()));
            thread::sleep(LONGER_THAN_THE_TIMEOUT / 20);
            world.barrier().unwrap();
        }
        match request {
            Some(request) => assert_eq!(request.wait().unwrap(), [7]),
            None => world.send(&[7], 0, 0).unwrap(),
        }
    });
}

#[test]
fn a_timeout_that_the_program_set_is_not_blamed_on_the_setting() {
    let ranks = config().threads(2).unwrap();
    ranks[0].set_timeout(Some(Duration::from_millis(300)));
    let child = ranks[0].duplicate().unwrap();
    let error = child.barrier().unwrap_err().to_string();
    assert!(error.ends_with("raise the timeout that the program set"), "{error}");
}

#[test]
fn a_new_receive_does_not_inherit_the_wait_of_an_old_send() {
    threads(&config().set("TIMEOUT", "2"), 2, |world| {
        let mut data = vec![world.rank(); 1 << 20];
        for sender in [0, 1] {
            if world.rank() == sender {
                thread::sleep(Duration::from_millis(100));
                world.send(&data, 1 - sender, 0).unwrap();
            } else {
                world.recv(&mut data, sender, 0).unwrap();
            }
            thread::sleep(LONGER_THAN_THE_TIMEOUT * (1 - sender as u32));
        }
        assert_eq!(data, vec![0; 1 << 20]);
    });
}

#[test]
fn a_link_that_always_fails_on_the_same_frame_gives_up() {
    let config = TestTransport::Strict.config(false).set("STRICT_FAULT", "reset=1000");
    let config = config.set("NET", "strict");
    for error in
        threads(&config, 2, |world| world.all_gather_in_place(&mut [0_u8; 100_000]).unwrap_err())
    {
        assert_eq!(error.kind(), ErrorKind::Transport, "{error}");
        assert!(error.to_string().contains("keeps failing on the same frame"), "{error}");
    }
}

#[test]
fn credits_that_the_sender_never_needs_do_not_hold_up_a_drop() {
    let mut ranks = TestTransport::Socket.config(false).set("TIMEOUT", "0").threads(2).unwrap();
    let mut group = Group::new();
    (0..2).for_each(|tag| group.add(&ranks[0], op::send([1_u8; 4096], 1, tag)));
    group.run().unwrap();
    for tag in 0..2 {
        let mut data = [0_u8; 4096];
        ranks[1].recv(&mut data, 0, tag).unwrap();
        assert_eq!(data, [1; 4096]);
    }
    let (dropped, has_dropped) = std::sync::mpsc::channel();
    let receiver = ranks.pop();
    thread::spawn(move || {
        drop(receiver);
        dropped.send(())
    });
    assert_eq!(has_dropped.recv_timeout(Duration::from_secs(60)), Ok(()));
}
