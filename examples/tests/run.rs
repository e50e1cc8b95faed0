//! Each example prints what it should, alone and among three ranks.

use std::{
    net::{TcpListener, TcpStream},
    process::{Child, Command, Stdio},
};

/// A loopback port that a closed connection holds, so that the kernel gives it only to a listener
/// that asks for it by number.
fn free_port() -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    let _client = TcpStream::connect(address).unwrap();
    drop(listener.accept().unwrap());
    address.port()
}

/// The lines that `size` ranks of `program` print, in rank order.
fn run(program: &str, size: usize) -> Vec<String> {
    let port = free_port().into();
    let start = |rank| {
        let numbers = [
            ("RANK", rank),
            ("WORLD_SIZE", size),
            ("LOCAL_WORLD_SIZE", size),
            ("MASTER_PORT", port),
        ];
        let mut command = Command::new(program);
        command.envs(numbers.map(|(name, number)| (name, number.to_string())));
        command.envs([("MASTER_ADDR", "127.0.0.1"), ("OXCCL_JOB_KEY", program)]);
        command.env("OXCCL_TIMEOUT", "60").stdout(Stdio::piped()).stderr(Stdio::piped());
        command.spawn().unwrap()
    };
    let ranks: Vec<Child> = (0..size).map(start).collect();
    let outputs: Vec<_> = ranks.into_iter().map(|rank| rank.wait_with_output().unwrap()).collect();
    assert!(outputs.iter().all(|o| o.status.success() && o.stderr.is_empty()), "{outputs:?}");
    let lines = outputs.iter().flat_map(|output| str::from_utf8(&output.stdout).unwrap().lines());
    lines.map(Into::into).collect()
}

#[test]
fn all_reduce() {
    let program = env!("CARGO_BIN_EXE_all_reduce");
    assert_eq!(run(program, 1), ["rank 0 of 1: the sum is [1.0, 10.0, 100.0]"]);
    let line = |rank| format!("rank {rank} of 3: the sum is [6.0, 60.0, 600.0]");
    assert_eq!(run(program, 3), [0, 1, 2].map(line));
}

#[test]
fn overlap() {
    for (size, weights) in [(1, [8, 12, 14, 15]), (3, [16, 24, 28, 30])] {
        let line = |step: usize| format!("step {step}: the last weight is {}", weights[step - 1]);
        assert_eq!(run(env!("CARGO_BIN_EXE_overlap"), size), [1, 2, 3, 4].map(line));
    }
}

#[test]
fn custom() {
    let program = env!("CARGO_BIN_EXE_custom");
    assert_eq!(run(program, 1), ["even ranks [0]: rank 0 wins with a loss of 0.50"]);
    let expected = [
        "even ranks [0, 2]: rank 2 wins with a loss of 0.25",
        "odd ranks [1]: rank 1 wins with a loss of 0.33",
    ];
    assert_eq!(run(program, 3), expected);
}
