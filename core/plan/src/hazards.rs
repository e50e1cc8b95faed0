//! Which earlier steps a new step must wait for, given what each reads and writes.

use crate::{
    layout::{Extent, Memory},
    range_map::RangeMap,
};

#[derive(Clone, Debug, Default)]
struct Accesses {
    writer: Option<usize>,
    /// The other steps that the next writer must wait for.
    others: Vec<usize>,
}

/// The last writer of every element, and its readers since.
#[derive(Debug, Default)]
pub(crate) struct Hazards {
    memory: [RangeMap<Accesses>; Memory::COUNT],
    /// The number of rounds of each step so far.
    rounds: Vec<usize>,
}

impl Hazards {
    /// Records the next step, and returns the steps that it conflicts with, in order.
    pub(crate) fn add(
        &mut self,
        rounds: usize,
        reads: impl Iterator<Item = Extent>,
        write: Option<Extent>,
    ) -> Vec<usize> {
        let step = self.rounds.len();
        self.rounds.push(rounds);
        let mut after = Vec::new();
        for Extent { memory, range } in reads {
            for (_, accesses) in self.memory[memory as usize].runs(range) {
                after.extend(accesses.writer);
                accesses.others.push(step);
            }
        }
        if let Some(Extent { memory, range }) = write {
            for (_, accesses) in self.memory[memory as usize].runs(range) {
                accesses.others.extend(accesses.writer.replace(step));
                after.extend(accesses.others.iter().filter(|&&other| other != step));
                // The new step replaces earlier accesses only in the rounds that it takes part in.
                accesses.others.retain(|&other| self.rounds[other] > rounds);
            }
        }
        after.sort_unstable();
        after.dedup();
        after
    }
}
