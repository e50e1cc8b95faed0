//! NCCL's profiling interface: each function `ncclName` is also exported as `pncclName`.

/// Exports each function a second time, with `p` in front of its name. Rust has no symbol aliases,
/// so the second symbol is a jump, which passes the arguments of any signature through.
macro_rules! profiling_aliases {
    ($($function:ident)*) => {$(
        const _: () = {
            #[unsafe(naked)]
            #[unsafe(export_name = concat!("p", stringify!($function)))]
            extern "C" fn alias() {
                #[cfg(target_arch = "x86_64")]
                std::arch::naked_asm!(concat!("jmp ", stringify!($function)));
                #[cfg(not(target_arch = "x86_64"))]
                std::arch::naked_asm!(concat!("b ", stringify!($function)));
            }
        };
    )*};
}

// The functions that `nccl.h` declares.
profiling_aliases! {
    ncclGetVersion ncclGetErrorString ncclGetLastError ncclCommGetAsyncError
    ncclGetUniqueId ncclCommInitRank ncclCommInitRankConfig ncclCommInitRankScalable ncclCommInitAll
    ncclCommSplit ncclCommShrink ncclCommFinalize ncclCommDestroy ncclCommAbort ncclCommRevoke
    ncclCommGetUniqueId ncclCommGrow ncclCommSuspend ncclCommResume ncclCommMemStats
    ncclCommCount ncclCommUserRank ncclCommCuDevice ncclCommQueryProperties
    ncclTeamWorld ncclTeamLsa ncclTeamRail ncclTeamRankToWorld ncclTeamRankToLsa
    ncclMemAlloc ncclMemFree ncclCommRegister ncclCommDeregister
    ncclCommWindowRegister ncclCommWindowDeregister ncclWinGetUserPtr
    ncclRedOpCreatePreMulSum ncclRedOpDestroy
    ncclAllReduce ncclReduce ncclReduceScatter ncclBroadcast ncclBcast ncclAllGather
    ncclAlltoAll ncclGather ncclScatter ncclSend ncclRecv
    ncclAllReduceConfig ncclReduceConfig ncclReduceScatterConfig ncclBroadcastConfig
    ncclAllGatherConfig ncclAlltoAllConfig ncclGatherConfig ncclScatterConfig
    ncclGroupStart ncclGroupEnd ncclGroupSimulateEnd
}
