//! Runs an example as a job.

use std::process::{Child, Command, Stdio};

use oxccl_harness::port;

/// Starts `size` ranks of `program`, with more `variables`.
pub(crate) fn start(program: &str, size: usize, variables: &[(&str, &str)]) -> Vec<Child> {
    let port = port::free_port().into();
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
        command.envs(variables.iter().copied()).spawn().unwrap()
    };
    (0..size).map(start).collect()
}

/// The lines that the ranks print, in rank order.
pub(crate) fn finish(ranks: Vec<Child>) -> Vec<String> {
    let outputs: Vec<_> = ranks.into_iter().map(|rank| rank.wait_with_output().unwrap()).collect();
    assert!(outputs.iter().all(|o| o.status.success() && o.stderr.is_empty()), "{outputs:?}");
    let lines = outputs.iter().flat_map(|output| str::from_utf8(&output.stdout).unwrap().lines());
    lines.map(Into::into).collect()
}
