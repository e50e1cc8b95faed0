//! Open MPI's `mpirun` without PMIx, for where that library cannot be used.

use crate::{
    Launch, LaunchOptions, RendezvousMethod, Result,
    local_store::LocalStore,
    variables::{identity, is_set, optional, required},
};

pub(crate) const RANK: &str = "OMPI_COMM_WORLD_RANK";

pub(crate) fn read(options: &LaunchOptions) -> Result<Launch> {
    let size = required("OMPI_COMM_WORLD_SIZE")?;
    let one_host = optional("OMPI_COMM_WORLD_LOCAL_SIZE")? == Some(size);
    Launch::new("mpirun without PMIx", (required(RANK)?, size), one_host, || {
        let job = identity(&["PMIX_NAMESPACE"]);
        if one_host {
            return Ok(RendezvousMethod::Store(Box::new(LocalStore::new(&job))));
        }
        let has_address = is_set("MASTER_ADDR") && is_set("MASTER_PORT");
        let Some(key) = options.key.as_ref().filter(|_| has_address) else {
            return Err(
                "a job across hosts needs MASTER_ADDR and MASTER_PORT, which are rank 0's \
                        host and a free port there, and OXCCL_JOB_KEY. Pass each with `mpirun -x`"
                    .into(),
            );
        };
        let (host, port) = crate::env::master()?;
        // Include the job in the key, so that two jobs with the same key and port cannot mix ranks.
        Ok(RendezvousMethod::Address { host, port, key: format!("{job}{key}") })
    })
}
