//! Ranks as processes that a test directs: it hears their cues, gives its own, and sends signals.

use std::{
    io::{self, BufRead, BufReader, Read, Write},
    process::{Child, ChildStdout, Command, Stdio},
    time::{Duration, SystemTime},
};

use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};

use crate::common::assert_passed;

/// In a rank: tells the test that it has come to `point`, and when.
pub fn reach(point: &str) {
    println!("\nreached {point} {}", now().as_nanos());
}

/// In a rank: waits for [`Cast::release`], or for the test's end.
pub fn pause() {
    io::stdin().read_line(&mut String::new()).unwrap();
}

pub fn now() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap()
}

/// The ranks of a job. None outlives it, even if it is stopped.
pub struct Cast(Vec<Option<(Child, BufReader<ChildStdout>)>>);

impl Cast {
    pub fn start(ranks: Vec<Command>, variables: &[(&str, &str)]) -> Self {
        let start = |mut rank: Command| {
            let mut child = rank.envs(variables.to_vec()).stdin(Stdio::piped()).spawn().unwrap();
            let out = BufReader::new(child.stdout.take().unwrap());
            Some((child, out))
        };
        Self(ranks.into_iter().map(start).collect())
    }

    /// The ranks that have not been killed or waited for.
    pub fn living(&self) -> Vec<usize> {
        (0..self.0.len()).filter(|&rank| self.0[rank].is_some()).collect()
    }

    /// Waits until all of `ranks` have reached `point`, and returns when the last did.
    #[track_caller]
    pub fn hear(&mut self, ranks: impl IntoIterator<Item = usize>, point: &str) -> Duration {
        let words = format!("reached {point} ");
        let times = ranks.into_iter().map(|rank| self.await_words(rank, &words).parse().unwrap());
        Duration::from_nanos(times.max().unwrap())
    }

    /// Waits until `rank` prints `words`, and returns the rest of their line.
    #[track_caller]
    pub fn await_words(&mut self, rank: usize, words: &str) -> String {
        let mut lines = (&mut self.0[rank].as_mut().unwrap().1).lines().map(Result::unwrap);
        lines.find_map(|line| Some(line.split_once(words)?.1.to_owned())).unwrap_or_else(|| {
            let output = self.0[rank].take().unwrap().0.wait_with_output().unwrap();
            let said = String::from_utf8_lossy(&output.stderr);
            panic!("rank {rank} never printed {words:?}: {}\n{said}", output.status)
        })
    }

    pub fn release(&mut self, ranks: impl IntoIterator<Item = usize>) {
        for rank in ranks {
            writeln!(self.0[rank].as_mut().unwrap().0.stdin.as_mut().unwrap()).unwrap();
        }
    }

    pub fn pid(&self, rank: usize) -> Pid {
        Pid::from_child(&self.0[rank].as_ref().unwrap().0)
    }

    /// Returns when it was killed, with its standard input, which its children may be reading.
    pub fn kill(&mut self, rank: usize) -> (Duration, impl Write + use<>) {
        let (mut child, at) = (self.0[rank].take().unwrap().0, now());
        let input = child.stdin.take().unwrap();
        child.kill().and_then(|()| child.wait()).unwrap();
        (at, input)
    }

    pub fn stop(&self, rank: usize) {
        kill_process(self.pid(rank), Signal::STOP).unwrap();
        waitpid(Some(self.pid(rank)), WaitOptions::UNTRACED).unwrap();
    }

    pub fn wake(&self, rank: usize) {
        kill_process(self.pid(rank), Signal::CONT).unwrap();
    }

    /// Releases `ranks` for good, asserts that their tests pass, and returns their standard error.
    pub fn finish(&mut self, ranks: impl IntoIterator<Item = usize>) -> Vec<String> {
        let ranks = Vec::from_iter(ranks);
        ranks.iter().for_each(|&rank| self.0[rank].as_mut().unwrap().0.stdin = None);
        let finish = |rank: usize| {
            let (child, mut out) = self.0[rank].take().unwrap();
            let mut output = child.wait_with_output().unwrap();
            out.read_to_end(&mut output.stdout).unwrap();
            assert_passed(&output);
            String::from_utf8(output.stderr).unwrap()
        };
        ranks.into_iter().map(finish).collect()
    }

    pub fn finish_all(mut self) -> Vec<String> {
        self.finish(self.living())
    }
}

impl Drop for Cast {
    fn drop(&mut self) {
        for (child, _) in self.0.iter_mut().flatten() {
            _ = child.kill().and_then(|()| child.wait());
        }
    }
}
