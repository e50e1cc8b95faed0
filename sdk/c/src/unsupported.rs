//! The functions that NCCL exports and oxccl does not implement.
//!
//! They are exported anyway. Otherwise a program that links to one would fail to load or, under
//! `LD_PRELOAD`, would call the real NCCL with an oxccl communicator. They do not read their
//! arguments, so they declare none.

use std::ffi::c_int;

use crate::{
    group,
    properties::Team,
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
    ]
);
unsupported!(Team, empty_team, NO_DEVICE_API, [ncclTeamCft, ncclTeamCftMultimem]);
unsupported!(c_int, minus_one, NO_DEVICE_API, [ncclLLA2ACalcSlots]);
unsupported!(
    ResultCode,
    refuse_with_group,
    "oxccl has no one-sided calls; use ncclSend and ncclRecv",
    [ncclPutSignal, ncclSignal, ncclWaitSignal]
);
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

#[cfg(rccl)]
unsupported!(
    ResultCode,
    refuse_with_group,
    "oxccl has no fused bias; call ncclAllReduce, and then add the bias",
    [ncclAllReduceWithBias]
);
#[cfg(rccl)]
unsupported!(
    ResultCode,
    refuse_with_group,
    "oxccl does not read MSCCL's files; write the algorithm as a plugin",
    [mscclLoadAlgo, mscclRunAlgo, mscclUnloadAlgo]
);

/// `ncclCommDump(ncclComm_t, std::unordered_map<std::string, std::string> &)`, a C++ function.
#[cfg(rccl)]
#[unsafe(export_name = "_Z12ncclCommDumpP8ncclCommRSt13unordered_mapINSt7__cxx1112basic_stringIc\
                        St11char_traitsIcESaIcEEES7_St4hashIS7_ESt8equal_toIS7_ESaISt4pairIKS7_S7_EEE")]
extern "C" fn comm_dump() -> ResultCode {
    refuse("ncclCommDump", "oxccl has no such dump; `oxccl status` shows a job's state")
}
