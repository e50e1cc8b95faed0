//! The five environment variables that `oxccl run` or the user sets.

use std::num::NonZeroU16;

use crate::{
    Launch, LaunchOptions, Launcher, RendezvousMethod, Result,
    variables::{is_set, optional, required, unset_error},
};

pub(crate) const LAUNCHER: Launcher =
    Launcher { variables: &["RANK", "WORLD_SIZE", "MASTER_PORT"], read };

/// Variables of unsupported launchers. Without this check, each rank would run as a one-rank job.
const UNSUPPORTED: [&str; 3] = ["PMI_RANK", "PMI_PORT", "OMPI_COMM_WORLD_RANK"];

fn read(options: &LaunchOptions) -> Result<Launch> {
    if !is_set("RANK") && !is_set("WORLD_SIZE") {
        if let Some(name) = UNSUPPORTED.into_iter().find(|name| is_set(name)) {
            return Err(format!(
                "{name} is from a launcher that offers neither PMI_FD nor PMIx, and {}",
                unset_error("RANK")
            ));
        }
        return Launch::new("no launcher", (0, 1), true, || Ok(RendezvousMethod::Alone));
    }
    let (rank_and_size, one_host) = rank_and_size()?;
    Launch::new("RANK and WORLD_SIZE", rank_and_size, one_host, || {
        let (host, port) = master()?;
        let key = options.key.clone().ok_or_else(|| unset_error("OXCCL_JOB_KEY"))?;
        Ok(RendezvousMethod::Address { host, port, key })
    })
}

/// Returns the rank and the size, and whether all ranks are on this host.
pub(crate) fn rank_and_size() -> Result<((usize, usize), bool)> {
    let rank = required("RANK")?;
    let size = required("WORLD_SIZE")?;
    Ok(((rank, size), optional("LOCAL_WORLD_SIZE")? == Some(size)))
}

pub(crate) fn master() -> Result<(String, u16)> {
    Ok((required("MASTER_ADDR")?, required::<NonZeroU16>("MASTER_PORT")?.get()))
}
