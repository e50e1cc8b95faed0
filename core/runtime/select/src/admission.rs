//! Decides whether an algorithm from outside may serve a call that the user has not named it for.
//!
//! Each rank builds the plans of all ranks and runs the checker on them. The verdict depends only
//! on what the ranks share, and its limits count work and not time, so every rank reaches the same
//! one.

use std::{
    collections::{HashMap, HashSet},
    mem::{self, Discriminant},
    sync::{Mutex, MutexGuard},
};

use oxccl_abi::{Call, Plan};
use oxccl_os::lock;
use oxccl_verify::{CheckError, Guarantee, SampleCall, WorkBudget, call_of_rank, check_within};

use crate::Target;

/// The most ranks whose plans are checked.
const MOST_RANKS: usize = 256;

/// The most operands that those plans may read, over all ranks and rounds.
const MOST_READS: usize = 1 << 17;

/// The work that one run of the checker may do. See [`WorkBudget`].
const BUDGET: usize = 1 << 26;

/// Which ranks call in place, as [`SampleCall::new`] takes it: none, all, and every other one. A
/// rank cannot know how its peers call, so the plans must be right in each case.
const IN_PLACE: [u8; 3] = [0, 0xff, 0x55];

/// The most verdicts that are kept. Forgetting one costs only the time to reach it again.
const VERDICTS_KEPT: usize = 1024;

/// Why an algorithm may not serve a call.
#[derive(Clone, Debug, PartialEq, Eq)]
enum Refusal {
    /// Checking its plans would cost too much.
    TooLarge,
    /// It gave no plan, or its plans are wrong in this way.
    Flawed(String),
}

/// An algorithm, at one size of chunk.
pub(crate) struct OutsideAlgorithm<'a> {
    /// Its position in the chooser's list.
    pub(crate) index: usize,
    pub(crate) name: &'a str,
    /// What its reductions must keep to.
    pub(crate) bits: Guarantee,
    /// Gives the plan that a rank would run for that rank's call.
    pub(crate) plan: &'a dyn Fn(&Call<'_>, usize) -> Result<Plan, String>,
}

/// What gets one warning: an algorithm, and a kind of refusal.
type Topic = (usize, Discriminant<Refusal>);

#[derive(Default)]
struct Records {
    /// By the algorithm, and by the call and target written out.
    verdicts: HashMap<(usize, String), Result<(), Refusal>>,
    warned: HashSet<Topic>,
    /// The warnings that nobody has taken yet.
    warnings: Vec<(Topic, String)>,
}

/// The verdicts so far, which all of a rank's communicators share.
#[derive(Default)]
pub(crate) struct Admissions(Mutex<Records>);

impl Admissions {
    fn records(&self) -> MutexGuard<'_, Records> {
        lock(&self.0)
    }

    /// Whether the algorithm's plans for the `shared` part of a call pass the checker.
    pub(crate) fn admits(
        &self,
        algorithm: &OutsideAlgorithm<'_>,
        shared: &Call<'_>,
        target: &Target<'_>,
    ) -> bool {
        let verdict = if target.facts.size() > MOST_RANKS {
            Err(Refusal::TooLarge)
        } else {
            let key = (algorithm.index, format!("{shared:?} {target:?}"));
            // The lock is not held during the check, which other communicators need not wait for.
            let known = self.records().verdicts.get(&key).cloned();
            known.unwrap_or_else(|| {
                let verdict = algorithm.check(shared, target);
                let verdicts = &mut self.records().verdicts;
                if verdicts.len() == VERDICTS_KEPT {
                    verdicts.clear();
                }
                verdicts.insert(key, verdict.clone());
                verdict
            })
        };
        let Err(refusal) = verdict else { return true };
        let topic = (algorithm.index, mem::discriminant(&refusal));
        let mut records = self.records();
        if records.warned.insert(topic) {
            records.warnings.push((topic, algorithm.warning(&refusal, shared, target)));
        }
        false
    }

    /// The warnings that are due, given the algorithm that is `serving` in the end.
    pub(crate) fn take_warnings(&self, serving: Option<usize>) -> Vec<String> {
        let Records { warned, warnings, .. } = &mut *self.records();
        // An algorithm that could be checked with a larger chunk has lost nothing.
        let needless = serving.map(|index| (index, mem::discriminant(&Refusal::TooLarge)));
        for (topic, _) in warnings.extract_if(.., |warning| Some(warning.0) == needless) {
            warned.remove(&topic);
        }
        warnings.drain(..).map(|(_, text)| text).collect()
    }
}

impl OutsideAlgorithm<'_> {
    fn check(&self, shared: &Call<'_>, target: &Target<'_>) -> Result<(), Refusal> {
        let size = target.facts.size();
        for in_place in IN_PLACE {
            if shared.collective.counts_are_shared() {
                let call_of = |rank: usize| {
                    let mut call = call_of_rank(shared, rank);
                    call.in_place = in_place >> (rank % 8) & 1 == 1;
                    call
                };
                self.check_calls(&Vec::from_iter((0..size).map(call_of)), target)?;
                continue;
            }
            // Some ranks do not know the real counts, so all check the same made-up ones: blocks of
            // up to 4 elements, blocks of up to one and a half chunks, and on devices blocks of
            // more chunks than a pipe holds.
            let chunk = target.facts.chunk_bytes.div_ceil(shared.element_size);
            let over_pipe = target.devices.map(|devices| 2 * (devices.slots() + 1) * chunk);
            for count in [3, chunk].into_iter().chain(over_pipe) {
                let mut call = shared.with_counts(&[], &[]);
                call.count = count;
                self.check_calls(&SampleCall::new(call, size, in_place).calls(), target)?;
            }
        }
        Ok(())
    }

    /// Checks the plans for one call of each rank.
    fn check_calls(&self, calls: &[Call<'_>], target: &Target<'_>) -> Result<(), Refusal> {
        let (mut plans, mut reads) = (Vec::new(), 0_usize);
        for (rank, call) in calls.iter().enumerate() {
            let plan = (self.plan)(call, rank)
                .map_err(|why| Refusal::Flawed(format!("rank {rank} has no usable plan: {why}")))?;
            for step in &plan.steps {
                let rounds = plan.rounds_of(step.count);
                reads = reads.saturating_add(rounds.saturating_mul(step.inputs.len()));
            }
            if reads > MOST_READS {
                return Err(Refusal::TooLarge);
            }
            plans.push(plan);
        }
        let budget = WorkBudget::new(BUDGET);
        check_within(calls, &plans, self.bits, target.devices, &budget).map_err(|flaw| match flaw {
            CheckError::OverBudget => Refusal::TooLarge,
            flaw => Refusal::Flawed(flaw.to_string()),
        })
    }

    fn warning(&self, refusal: &Refusal, shared: &Call<'_>, target: &Target<'_>) -> String {
        let (name, ranks) = (self.name, target.facts.size());
        let Call { collective, data_type, .. } = shared;
        let size = match collective.counts_are_shared() {
            true => format!("{} bytes of ", shared.bytes(ranks)),
            false => String::new(),
        };
        let place = target.on_devices_text();
        let plans =
            format!("its plans for {collective} of {size}{data_type} among {ranks} ranks{place}");
        match refusal {
            Refusal::TooLarge => format!(
                "algorithm {name} does not serve where it cannot be checked: {plans} are too large \
                 for that. To use it unchecked, name it in NCCL_ALGO"
            ),
            Refusal::Flawed(flaw) => format!(
                "algorithm {name} does not serve where it fails the checker, as {plans} do: {flaw}. \
                 Mend or remove its plugin, or exclude it with NCCL_ALGO=^{name}"
            ),
        }
    }
}
