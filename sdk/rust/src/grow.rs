//! [`Config::grow`]: forming a larger job from a running job.

use oxccl_bootstrap::IdCipher;

use crate::{Communicator, Config, Error, ErrorKind, JobId, Result};

impl Config {
    /// Forms a new job of `size` ranks, whose first ranks are those of `world`, in order. Every
    /// rank of `world` calls this, and one of them passes an `id` from [`Self::create_job`]. Each
    /// new rank [joins](Self::join) with that id, as a rank from `world.size()` up.
    ///
    /// If the call fails, it fails on all surviving ranks of `world` and on the new ranks. The
    /// ranks of `world` can then [shrink] it and try again with a new id. If any rank dies at the
    /// very end, `grow` succeeds and the first call on the new communicator fails.
    ///
    /// [shrink]: Communicator::shrink
    pub fn grow(
        &self,
        world: &Communicator,
        id: Option<&JobId>,
        size: usize,
    ) -> Result<Communicator> {
        if size < world.size() {
            return Err(Error::invalid(format!(
                "grow: {size} is less than {} ranks",
                world.size()
            )));
        }
        let mut agreement_count = world.agreement_count()?;
        let mut config = self.clone();
        config.0.existing_ranks =
            Some((world.shared.context.job.clone(), world.shared.list.ranks.clone()));
        let cancel = |id: Option<&JobId>, error: &Error| {
            id.into_iter().for_each(|id| self.0.cancel(&id.0, &error.to_string()));
        };

        // Share the id among the existing ranks, and join the new job. On failure, cancel the
        // rendezvous so that the new ranks stop waiting.
        let shared_id = share_id(world, id).inspect_err(|error| cancel(id, error));
        let grown = shared_id.and_then(|id| {
            config.join(&id, world.rank(), size).inspect_err(|error| cancel(Some(&id), error))
        });
        // A death may let some ranks into the new job and not others, so the existing ranks
        // compare their results. They commit the new job only if all of them have joined it.
        let decision = world.agree(&mut agreement_count, &[], grown.is_ok())?;
        let failed =
            || Error::new(ErrorKind::Startup, "grow: another rank could not join the new job");
        grown
            .and_then(|grown| if decision.all_joined { Ok(grown) } else { Err(failed()) })
            .inspect(|grown| grown.shared.context.job.commit_grow())
    }
}

/// Returns the id from the lowest rank that passed one. Links do not encrypt data, so the id is
/// encrypted with a key derived from the old job's secret.
fn share_id(world: &Communicator, id: Option<&JobId>) -> Result<JobId> {
    const NONE: [u8; 128 + IdCipher::OVERHEAD] = [0; _];
    let cipher =
        IdCipher::new(world.shared.context.job.derive_key("oxccl grow: seal on the new id"));
    // A rank that cannot encrypt its id still takes part, so that the others do not wait for it.
    let sealed = id.map(|id| cipher.seal(&id.to_bytes())).transpose();
    let own = sealed.iter().flatten().find_map(|sealed| sealed[..].try_into().ok());
    let mut ids = vec![own.unwrap_or(NONE); world.size()];
    world.all_gather_in_place(&mut ids)?;
    let failed = |why: String| Error::new(ErrorKind::Startup, format!("grow: {why}"));
    sealed.map_err(|error| failed(format!("cannot encrypt the id: {error}")))?;
    let given = ids.iter().find(|id| **id != NONE);
    let given = given.ok_or_else(|| Error::invalid("grow: no rank gave an id"))?;
    let id = cipher.open(given).and_then(|id| id.try_into().ok());
    JobId::from_bytes(&id.ok_or_else(|| failed("the job id was corrupted in transit".into()))?)
}
