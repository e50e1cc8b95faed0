//! `ncclUniqueId`: the id of a rendezvous server that is running, or the address in `NCCL_COMM_ID`.

use oxccl::{Communicator, Config, JobId, Reach};

use crate::{
    config::CommOptions,
    result::{ApiError, Out, Result, ResultCode, exported, non_null},
};

/// An id that holds an address starts with this. The port, the length of the host's name and the
/// name follow.
const ADDRESS_TAG: &[u8; 8] = b"oxccl:at";

#[repr(C)]
#[derive(Clone, Copy)]
pub(crate) struct UniqueId([u8; 128]);

/// What a [`UniqueId`] holds.
pub(crate) enum Destination {
    Server(JobId),
    /// Rank 0 starts the server here when it joins.
    Address {
        host: String,
        port: u16,
    },
}

impl UniqueId {
    pub(crate) fn of_server(id: &JobId) -> Self {
        Self(id.to_bytes())
    }

    fn of_address(host: &str, port: u16) -> Result<Self> {
        let mut bytes = [0; 128];
        let fields = [ADDRESS_TAG, &port.to_le_bytes()[..], &[host.len() as u8], host.as_bytes()];
        let fields = fields.concat();
        let too_long =
            || ApiError::argument("the host's name in NCCL_COMM_ID is too long for an id");
        bytes.get_mut(..fields.len()).ok_or_else(too_long)?.copy_from_slice(&fields);
        Ok(Self(bytes))
    }

    pub(crate) fn decode(&self) -> Result<Destination> {
        let address = || {
            let [low, high, len, rest @ ..] = self.0.strip_prefix(ADDRESS_TAG)? else {
                return None;
            };
            let host = str::from_utf8(rest.get(..usize::from(*len))?).ok()?.into();
            Some(Destination::Address { host, port: u16::from_le_bytes([*low, *high]) })
        };
        address().map_or_else(|| Ok(Destination::Server(JobId::from_bytes(&self.0)?)), Ok)
    }
}

impl Destination {
    pub(crate) fn join(&self, settings: &Config, rank: usize, size: usize) -> Result<Communicator> {
        Ok(match self {
            Self::Server(id) => settings.join(id, rank, size),
            Self::Address { host, port } => settings.join_at(host, *port, rank, size),
        }?)
    }

    /// Closes the server, if one is running, and tells the ranks that wait there `why`.
    pub(crate) fn cancel(&self, settings: &Config, why: &str) {
        if let Self::Server(id) = self {
            settings.0.cancel(&id.0, why);
        }
    }
}

fn create(settings: &Config) -> Result<UniqueId> {
    // A program that sets `NCCL_COMM_ID` may make an id on every rank. If the setting were ignored,
    // each rank would wait for the others at a server of its own.
    if settings.0.values.has_invalid("COMM_ID") {
        let rule = "NCCL_COMM_ID must be a host and a port, as in node7:29600 or [fd00::7]:29600";
        return Err(ApiError::argument(rule));
    }
    match settings.0.settings()?.comm_id {
        None => Ok(UniqueId::of_server(&settings.create_job(Reach::Network)?)),
        Some(_) if settings.0.values.text("JOB_KEY").is_none() => Err(ApiError::usage(
            "NCCL_COMM_ID is set, so the id holds no secret, and anyone could join the job. Give \
             every rank the same OXCCL_JOB_KEY, such as the output of `openssl rand -hex 32`, or \
             unset NCCL_COMM_ID and send one id to every rank",
        )),
        Some((host, port)) => UniqueId::of_address(&host, port),
    }
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetUniqueId(id: Out<'_, UniqueId>) -> ResultCode {
    exported("ncclGetUniqueId", || {
        non_null("uniqueId", id)?.write(create(&CommOptions::from_env().settings)?);
        Ok(())
    })
}
