//! The five variables that `oxccl run` sets, or a user does.

use std::num::NonZeroU16;

use crate::{
    Launch, Launcher, Result, Terms, Way,
    variables::{is_set, optional, required, unset},
};

pub(crate) const LAUNCHER: Launcher =
    Launcher { marks: &["RANK", "WORLD_SIZE", "MASTER_PORT"], read };

/// Marks of launchers that none here can speak to. Each of their ranks would pass for a whole job.
const UNSUPPORTED: [&str; 3] = ["PMI_RANK", "PMI_PORT", "OMPI_COMM_WORLD_RANK"];

fn read(terms: &Terms) -> Result<Launch> {
    if !is_set("RANK") && !is_set("WORLD_SIZE") {
        if let Some(name) = UNSUPPORTED.into_iter().find(|name| is_set(name)) {
            return Err(format!(
                "{name} is from a launcher that offers neither PMI_FD nor PMIx, and {}",
                unset("RANK")
            ));
        }
        return Launch::new("no launcher", (0, 1), true, || Ok(Way::Alone));
    }
    let (seat, one_host) = seat()?;
    Launch::new("RANK and WORLD_SIZE", seat, one_host, || {
        let (host, port) = master()?;
        let key = terms.key.clone().ok_or_else(|| unset("OXCCL_JOB_KEY"))?;
        Ok(Way::Address { host, port, key })
    })
}

/// The rank and the size, and whether all ranks are on this host.
pub(crate) fn seat() -> Result<((usize, usize), bool)> {
    let (rank, size) = (required("RANK")?, required("WORLD_SIZE")?);
    Ok(((rank, size), optional("LOCAL_WORLD_SIZE")? == Some(size)))
}

pub(crate) fn master() -> Result<(String, u16)> {
    Ok((required("MASTER_ADDR")?, required::<NonZeroU16>("MASTER_PORT")?.get()))
}
