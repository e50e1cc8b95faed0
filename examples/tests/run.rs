//! Each example prints what it should, alone and among three ranks.

mod common;

use std::io::{BufRead, BufReader};

use common::{finish, start};

/// The lines that `size` ranks of `program` print, in rank order.
fn run(program: &str, size: usize) -> Vec<String> {
    finish(start(program, size, &[]))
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

#[test]
fn elastic() {
    let program = env!("CARGO_BIN_EXE_elastic");
    let undisturbed = start(program, 3, &[]);
    let mut ranks = start(program, 3, &[]);
    let mut victim = ranks.remove(0);
    BufReader::new(victim.stdout.as_mut().unwrap()).lines().next().unwrap().unwrap();
    std::thread::sleep(std::time::Duration::from_millis(500));
    victim.kill().and_then(|()| victim.wait()).unwrap();

    let expected = finish(undisturbed).remove(1);
    let lines = finish(ranks);
    assert!(expected.starts_with("step 40 on 3 ranks: the last weight is 28"), "{expected}");
    assert!(lines.iter().any(|line| line.starts_with("rank 0 on") && line.contains("died")));
    assert!(
        lines.contains(&"2 of 3 ranks continue".into()) && lines.contains(&expected),
        "{lines:?}"
    );
}
