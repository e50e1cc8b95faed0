//! What the mock drivers count: launches, blocks and the bytes that kernels move.

use std::ffi::c_int;

use crate::device_rank::DeviceRank;

/// The bytes that a GPU's kernels have loaded and stored.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Traffic {
    pub(crate) peer_loads: u64,
    pub(crate) peer_stores: u64,
    pub(crate) host_loads: u64,
    pub(crate) host_stores: u64,
}

/// # Safety
/// `F` is the type of the function `name`.
unsafe fn function<F: Copy>(device_rank: &DeviceRank, name: &str) -> F {
    let is_cuda = device_rank.ranks.device().vendor() == "cuda";
    // SAFETY: the plugin has loaded this library and keeps it, and the caller knows the type.
    unsafe {
        let file = if is_cuda { "libcuda.so.1" } else { "libamdhip64.so.6" };
        *libloading::Library::new(file).unwrap().get::<F>(name.as_bytes()).unwrap()
    }
}

/// How many kernels `work` launches on this thread, and the blocks of the last.
pub(crate) fn launches_of(device_rank: &DeviceRank, work: impl FnOnce()) -> (u64, u64) {
    // SAFETY: that is the type of both functions.
    let count = |name| unsafe { function::<extern "C" fn() -> u64>(device_rank, name)() };
    let before = count("oxccl_test_launches");
    work();
    (count("oxccl_test_launches") - before, count("oxccl_test_latest_blocks"))
}

/// The traffic of what `work` puts on the rank's stream. No other rank of the process may have the
/// same GPU.
pub(crate) fn traffic_of(device_rank: &DeviceRank, work: impl FnOnce()) -> Traffic {
    let totals = || {
        device_rank.finish().unwrap();
        let mut totals = [0; 6];
        let gpu = device_rank.ranks.device().number() as c_int;
        // SAFETY: that is the function's type.
        unsafe {
            function::<extern "C" fn(c_int, &mut [u64; 6])>(device_rank, "oxccl_test_traffic")(
                gpu,
                &mut totals,
            );
        }
        totals
    };
    let before = totals();
    work();
    let after = totals();
    let [peer_loads, peer_stores, host_loads, host_stores] =
        [2, 3, 4, 5].map(|at| after[at] - before[at]);
    Traffic { peer_loads, peer_stores, host_loads, host_stores }
}
