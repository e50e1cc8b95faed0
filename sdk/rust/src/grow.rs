//! Forming a larger job from a running one.

use oxccl_bootstrap::IdCipher;

use crate::{Communicator, Config, Error, ErrorKind, JobId, Result};

impl Config {
    /// Forms a new job of `size` ranks, of which the first are those of `world`, in order. All of
    /// those call this, and one of them gives an `id` from [`Self::create_job`]. Each new rank
    /// [joins](Self::join) with that id, as a rank from `world.size()` up.
    ///
    /// If it fails, then it does on all ranks of `world` that carry on, and on the new ranks. The
    /// former can [shrink] `world` and try again, with a new id. A rank that is lost at the very
    /// end, old or new, fails the first call instead.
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
        let mut sittings = world.sittings()?;
        let mut config = self.clone();
        config.0.existing_ranks =
            Some((world.shared.member.job.clone(), world.shared.list.ranks.clone()));
        let call_off = |id: Option<&JobId>, error: &Error| {
            id.into_iter().for_each(|id| self.0.cancel(&id.0, &error.to_string()));
        };
        let shared_id = share(world, id).inspect_err(|error| call_off(id, error));
        let grown = shared_id.and_then(|id| {
            config.join(&id, world.rank(), size).inspect_err(|error| call_off(Some(&id), error))
        });
        // A death may let some ranks into the new job and not others.
        let accord = world.agree(&mut sittings, &[], grown.is_ok())?;
        let failed =
            || Error::new(ErrorKind::Startup, "grow: another rank could not join the new job");
        grown
            .and_then(|grown| if accord.unanimous { Ok(grown) } else { Err(failed()) })
            .inspect(|grown| grown.shared.member.job.commit_grow())
    }
}

/// The id that the first rank to give one gave. Links carry data in the clear, so it goes sealed
/// with a key of the old job's.
fn share(world: &Communicator, id: Option<&JobId>) -> Result<JobId> {
    const NONE: [u8; 128 + IdCipher::OVERHEAD] = [0; _];
    let seal = IdCipher::new(world.shared.member.job.derive_key("oxccl grow: seal on the new id"));
    // Even a rank that cannot seal its id takes part, so that the others do not wait for it.
    let sealed = id.map(|id| seal.seal(&id.to_bytes())).transpose();
    let own = sealed.iter().flatten().find_map(|sealed| sealed[..].try_into().ok());
    let mut ids = vec![own.unwrap_or(NONE); world.size()];
    world.all_gather_in_place(&mut ids)?;
    let failed = |why: String| Error::new(ErrorKind::Startup, format!("grow: {why}"));
    sealed.map_err(|error| failed(format!("cannot encrypt the id: {error}")))?;
    let given = ids.iter().find(|id| **id != NONE);
    let given = given.ok_or_else(|| Error::invalid("grow: no rank gave an id"))?;
    let id = seal.open(given).and_then(|id| id.try_into().ok());
    JobId::from_bytes(&id.ok_or_else(|| failed("the id was damaged on its way".into()))?)
}
