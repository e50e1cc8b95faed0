//! Checks a third-party algorithm before it runs a call, unless the user selected it by name.
//!
//! Each rank builds the plans of all ranks and runs the checker on them. The result depends only on
//! data that all ranks share, and the limits count work instead of time, so every rank gets the
//! same result without communicating.

use std::{
    collections::{HashMap, HashSet},
    mem::{self, Discriminant},
    sync::{Mutex, MutexGuard},
};

use oxccl_abi::{Call, Plan};
use oxccl_os::lock;
use oxccl_verify::{CheckError, Guarantee, SampleCall, WorkBudget, call_of_rank, check_within};

use crate::PlanTarget;

/// The most ranks whose plans are checked.
const MAX_RANKS: usize = 256;

/// The most operands that the checked plans may read, over all ranks and rounds.
const MAX_READS: usize = 1 << 17;

/// The work that one run of the checker may do. See [`WorkBudget`].
const BUDGET: usize = 1 << 26;

/// Masks of the ranks that call in place, for [`SampleCall::new`]: none, all, and every second
/// rank. A rank cannot know how its peers call, so the plans must be correct in each case.
const IN_PLACE: [u8; 3] = [0, 0xff, 0x55];

/// The most cached results. Dropping a result only costs the time to compute it again.
const MAX_CACHED_RESULTS: usize = 1024;

/// Why an algorithm may not run a call.
#[derive(Clone, Debug, PartialEq, Eq)]
enum RejectReason {
    /// Checking the plans would cost too much.
    TooLarge,
    /// The algorithm returned no plan, or its plans are wrong. The text says how.
    FailedCheck(String),
}

/// A third-party algorithm, with one chunk size.
pub(crate) struct ThirdPartyAlgorithm<'a> {
    /// The algorithm's index in the chooser's list.
    pub(crate) index: usize,
    pub(crate) name: &'a str,
    /// What its reductions must guarantee.
    pub(crate) bits: Guarantee,
    /// Returns the plan that a rank would run for that rank's call.
    pub(crate) plan: &'a dyn Fn(&Call<'_>, usize) -> Result<Plan, String>,
}

/// There is one warning for each algorithm and kind of rejection.
type WarningKey = (usize, Discriminant<RejectReason>);

#[derive(Default)]
struct CheckRecords {
    /// By algorithm index, and by the call and target formatted as text.
    results: HashMap<(usize, String), Result<(), RejectReason>>,
    warned: HashSet<WarningKey>,
    /// Warnings that have not been printed yet.
    warnings: Vec<(WarningKey, String)>,
}

/// The results of the checks so far, shared by all of a rank's communicators.
#[derive(Default)]
pub(crate) struct CheckCache(Mutex<CheckRecords>);

impl CheckCache {
    fn records(&self) -> MutexGuard<'_, CheckRecords> {
        lock(&self.0)
    }

    /// Whether the algorithm's plans for the `shared` part of a call pass the checker.
    pub(crate) fn may_run(
        &self,
        algorithm: &ThirdPartyAlgorithm<'_>,
        shared: &Call<'_>,
        target: &PlanTarget<'_>,
    ) -> bool {
        let result = if target.facts.size() > MAX_RANKS {
            Err(RejectReason::TooLarge)
        } else {
            let key = (algorithm.index, format!("{shared:?} {target:?}"));
            // Do not hold the lock during the check, so that other communicators need not wait.
            let known = self.records().results.get(&key).cloned();
            known.unwrap_or_else(|| {
                let result = algorithm.check(shared, target);
                let results = &mut self.records().results;
                if results.len() == MAX_CACHED_RESULTS {
                    results.clear();
                }
                results.insert(key, result.clone());
                result
            })
        };
        let Err(reason) = result else { return true };
        let warning_key = (algorithm.index, mem::discriminant(&reason));
        let mut records = self.records();
        if records.warned.insert(warning_key) {
            records.warnings.push((warning_key, algorithm.warning(&reason, shared, target)));
        }
        false
    }

    /// Takes the pending warnings. `chosen` is the algorithm that will run the call.
    pub(crate) fn take_warnings(&self, chosen: Option<usize>) -> Vec<String> {
        let CheckRecords { warned, warnings, .. } = &mut *self.records();
        // Do not warn that the chosen algorithm was too large to check: a larger chunk passed.
        let obsolete = chosen.map(|index| (index, mem::discriminant(&RejectReason::TooLarge)));
        for (warning_key, _) in warnings.extract_if(.., |warning| Some(warning.0) == obsolete) {
            warned.remove(&warning_key);
        }
        warnings.drain(..).map(|(_, text)| text).collect()
    }
}

impl ThirdPartyAlgorithm<'_> {
    fn check(&self, shared: &Call<'_>, target: &PlanTarget<'_>) -> Result<(), RejectReason> {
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
            // Some ranks do not know the real counts, so all ranks check the same generated counts:
            // blocks of up to 4 elements, blocks of up to 1.5 chunks, and on devices blocks of more
            // chunks than a FIFO holds.
            let chunk = target.facts.chunk_bytes.div_ceil(shared.element_size);
            let over_fifo = target.devices.map(|devices| 2 * (devices.slots() + 1) * chunk);
            for count in [3, chunk].into_iter().chain(over_fifo) {
                let mut call = shared.with_counts(&[], &[]);
                call.count = count;
                self.check_calls(&SampleCall::new(call, size, in_place).calls(), target)?;
            }
        }
        Ok(())
    }

    /// Checks the plans for one call of each rank.
    fn check_calls(&self, calls: &[Call<'_>], target: &PlanTarget<'_>) -> Result<(), RejectReason> {
        let mut plans = Vec::new();
        let mut reads = 0_usize;
        for (rank, call) in calls.iter().enumerate() {
            let plan = (self.plan)(call, rank).map_err(|why| {
                RejectReason::FailedCheck(format!("rank {rank} has no usable plan: {why}"))
            })?;
            for step in &plan.steps {
                let rounds = plan.rounds_of(step.count);
                reads = reads.saturating_add(rounds.saturating_mul(step.inputs.len()));
            }
            if reads > MAX_READS {
                return Err(RejectReason::TooLarge);
            }
            plans.push(plan);
        }
        let budget = WorkBudget::new(BUDGET);
        check_within(calls, &plans, self.bits, target.devices, &budget).map_err(|error| match error
        {
            CheckError::OverBudget => RejectReason::TooLarge,
            error => RejectReason::FailedCheck(error.to_string()),
        })
    }

    fn warning(&self, reason: &RejectReason, shared: &Call<'_>, target: &PlanTarget<'_>) -> String {
        let name = self.name;
        let ranks = target.facts.size();
        let Call { collective, data_type, .. } = shared;
        let size = match collective.counts_are_shared() {
            true => format!("{} bytes of ", shared.bytes(ranks)),
            false => String::new(),
        };
        let place = target.on_devices_text();
        let plans =
            format!("its plans for {collective} of {size}{data_type} among {ranks} ranks{place}");
        match reason {
            RejectReason::TooLarge => format!(
                "algorithm {name} is skipped where it cannot be checked: {plans} are too large to \
                 check. To use it unchecked, name it in NCCL_ALGO"
            ),
            RejectReason::FailedCheck(error) => format!(
                "algorithm {name} is skipped where it fails the checker, as {plans} do: {error}. \
                 Fix or remove its plugin, or exclude it with NCCL_ALGO=^{name}"
            ),
        }
    }
}
