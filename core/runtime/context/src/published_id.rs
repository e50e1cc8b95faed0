//! A job whose id travels through a store that anyone may read, as PyTorch's is.

use oxccl_bootstrap::{JobId, Reach};
use oxccl_launchers::IdToken as Carrier;

use crate::{Error, RankConfig, Result};

/// A rendezvous server, and a message that leads the right ranks to it and is safe to publish. Keep
/// this value until the ranks have joined.
pub struct PublishedId {
    config: RankConfig,
    id: JobId,
    carrier: Carrier,
}

impl PublishedId {
    /// Starts a rendezvous server for ranks within `reach`. With no job key, only this user's ranks
    /// on this host can be given the id, so the server listens on loopback.
    pub fn new(config: RankConfig, reach: Reach) -> Result<Self> {
        let key = config.job_key();
        let id = config.create_job(if key.is_some() { reach } else { Reach::ThisHost })?;
        let carrier = Carrier::new(&id.to_bytes(), key.as_ref()).map_err(|error| {
            let why = oxccl_os::explain(error);
            let text = format!("cannot offer the job's id to the other ranks: {why}");
            config.cancel(&id, &text);
            Error::startup(text)
        })?;
        Ok(Self { config, id, carrier })
    }

    /// The job's id.
    pub fn id(&self) -> &JobId {
        &self.id
    }

    /// What to put in the store.
    pub fn message(&self) -> &[u8] {
        self.carrier.message()
    }

    /// Fails the ranks that wait at the rendezvous server, and tells them `why`.
    pub fn cancel(&self, why: &str) {
        self.config.cancel(&self.id, why);
    }

    /// The id that `message` leads to, as `rank` gets it with these settings.
    pub fn accept(config: &RankConfig, message: &[u8], rank: usize) -> Result<JobId> {
        let timeout = config.settings()?.timeout;
        let failed =
            |why: String| Error::startup(format!("rank {rank} cannot get the job's id: {why}"));
        let id = Carrier::accept(message, config.job_key().as_ref(), timeout);
        let id = id.map_err(|why| failed(why.to_string()))?;
        let short = |id: Vec<u8>| failed(format!("rank 0 gave {} bytes, not 128", id.len()));
        JobId::from_bytes(&id.try_into().map_err(short)?).map_err(Error::invalid)
    }
}
