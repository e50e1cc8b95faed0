//! The functions that NCCL exports and oxccl does not implement.
//!
//! They are exported anyway. Otherwise a program that links to one would fail to load or, under
//! `LD_PRELOAD`, would call the real NCCL with an oxccl communicator. They do not read their
//! arguments, so they declare none.

use std::ffi::c_int;

use crate::{
    group,
    result::{ApiError, ResultCode},
};

/// Exports each listed function. Its body passes the function's name and the reason to `$refuse`.
macro_rules! unsupported {
    ($result:ty, $refuse:ident, $reason:expr, [$($function:ident),* $(,)?]) => {
        $(
            #[unsafe(no_mangle)]
            extern "C" fn $function() -> $result {
                $refuse(stringify!($function), $reason)
            }
        )*
        profiling_aliases!($($function)*);
    };
}

fn refuse(function: &str, reason: &str) -> ResultCode {
    ApiError::usage(reason).report(function)
}

/// For a call that a group would defer. The group's other calls must not start without it.
fn refuse_with_group(function: &str, reason: &str) -> ResultCode {
    group::exported_in_group(function, || Err(ApiError::usage(reason)))
}

/// For a function without a result code, where the program would not know to ask for the reason.
fn warn(function: &str, reason: &str) {
    refuse(function, reason);
    oxccl_log::warn(&format!("{function}: {reason}"));
}

/// `ncclTeam_t`.
#[repr(C)]
#[derive(Default)]
struct Team {
    size: c_int,
    rank: c_int,
    stride: c_int,
}

fn empty_team(function: &str, reason: &str) -> Team {
    warn(function, reason);
    Team::default()
}

fn minus_one(function: &str, reason: &str) -> c_int {
    warn(function, reason);
    -1
}

const NO_DEVICE_API: &str =
    "oxccl has no device-side API, so a kernel cannot make calls; make them from the host";
const NO_PARAMETERS: &str =
    "oxccl does not have NCCL's parameters; `oxccl info` shows its settings";

unsupported!(
    ResultCode,
    refuse,
    NO_DEVICE_API,
    [
        ncclCommQueryProperties,
        ncclDevCommCreate,
        ncclDevCommDestroy,
        ncclGetCftDeviceLeInfo,
        ncclGetLsaDevicePointer,
        ncclGetLsaMultimemDevicePointer,
        ncclGetMultimemDeviceLeInfo,
        ncclGetMultimemDevicePointer,
        ncclGetPeerDeviceLeInfo,
        ncclGetPeerDevicePointer,
        ncclGinBarrierCreateRequirement,
        ncclGinInboxA2ACreateRequirement,
        ncclGinOutboxCreateRequirement,
        ncclLLA2ACreateRequirement,
        ncclLsaBarrierCreateRequirement,
        ncclWinGetUserPtr,
    ]
);
unsupported!(
    Team,
    empty_team,
    NO_DEVICE_API,
    [ncclTeamCft, ncclTeamCftMultimem, ncclTeamLsa, ncclTeamRail, ncclTeamWorld]
);
unsupported!(
    c_int,
    minus_one,
    NO_DEVICE_API,
    [ncclLLA2ACalcSlots, ncclTeamRankToLsa, ncclTeamRankToWorld]
);
unsupported!(
    ResultCode,
    refuse_with_group,
    "oxccl's collectives take no configuration; call the function without Config in its name",
    [
        ncclAllGatherConfig,
        ncclAllReduceConfig,
        ncclAlltoAllConfig,
        ncclBroadcastConfig,
        ncclGatherConfig,
        ncclReduceConfig,
        ncclReduceScatterConfig,
        ncclScatterConfig,
    ]
);
unsupported!(
    ResultCode,
    refuse_with_group,
    "oxccl has no one-sided calls; use ncclSend and ncclRecv",
    [ncclPutSignal, ncclSignal, ncclWaitSignal]
);
unsupported!(
    ResultCode,
    refuse_with_group,
    "oxccl's C API cannot grow a communicator; make a new one with ncclCommInitRank",
    [ncclCommGetUniqueId, ncclCommGrow]
);
unsupported!(
    ResultCode,
    refuse,
    "oxccl cannot suspend a communicator or report its memory; ncclCommDestroy frees the memory",
    [ncclCommMemStats, ncclCommResume, ncclCommSuspend]
);
unsupported!(ResultCode, refuse, "oxccl does not encrypt data", [ncclSetEncryption]);
unsupported!(
    ResultCode,
    refuse,
    NO_PARAMETERS,
    [
        ncclParamBind,
        ncclParamGet,
        ncclParamGetAllParameterKeys,
        ncclParamGetI8,
        ncclParamGetI16,
        ncclParamGetI32,
        ncclParamGetI64,
        ncclParamGetParameter,
        ncclParamGetStr,
        ncclParamGetU8,
        ncclParamGetU16,
        ncclParamGetU32,
        ncclParamGetU64,
    ]
);
unsupported!((), warn, NO_PARAMETERS, [ncclParamDumpAll]);
unsupported!(
    (),
    warn,
    "oxccl sets its log up once; set NCCL_DEBUG before the process's first call",
    [ncclResetDebugInit, ncclResetDebugInitInternal]
);
