//! The GPUs, and what the driver keeps for each thread.

use std::cell::{Cell, RefCell};
use std::env;
use std::ffi::c_int;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::sync::{LazyLock, Mutex, OnceLock};

use crate::status::*;

pub(crate) const MULTIPROCESSORS: u32 = 8;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Vendor {
    Nvidia,
    Amd,
}

pub(crate) struct Machine {
    pub(crate) gpus: Vec<Gpu>,
    pub(crate) memory: u64,
    pub(crate) peer_access: bool,
    pub(crate) broken_peer_access: bool,
    pub(crate) ipc: bool,
    start_error: u32,
}

#[derive(Default)]
pub(crate) struct Gpu {
    pub(crate) number: c_int,
    pub(crate) allocated: AtomicU64,
    /// The blocks that are running, of all kernels.
    pub(crate) resident: AtomicU32,
    /// The GPUs whose memory it has been allowed to reach.
    pub(crate) peers: Mutex<Vec<c_int>>,
    /// The first fault of a kernel, which every later call returns.
    fault: OnceLock<Error>,
}

pub(crate) static MACHINE: LazyLock<Machine> = LazyLock::new(|| {
    let setting = |name: &str, default: u64| {
        let value = env::var(format!("OXCCL_TEST_{name}"));
        value.map_or(default, |value| value.parse().expect("the stand-in's settings are numbers"))
    };
    let gpu = |number| Gpu { number: number as c_int, ..Gpu::default() };
    let visible = env::var(match vendor() {
        Vendor::Nvidia => "CUDA_VISIBLE_DEVICES",
        Vendor::Amd => "HIP_VISIBLE_DEVICES",
    });
    let visible = visible.map_or(usize::MAX, |list| list.split_terminator(',').count());
    Machine {
        gpus: (0..setting("GPUS", 4)).take(visible).map(gpu).collect(),
        memory: setting("GPU_MEMORY", 8 << 30),
        peer_access: setting("PEER_ACCESS", 1) != 0,
        broken_peer_access: setting("BROKEN_PEER_ACCESS", 0) != 0,
        ipc: setting("IPC", 1) != 0,
        start_error: setting("DRIVER_ERROR", 0) as u32,
    }
});

static VENDOR: OnceLock<Vendor> = OnceLock::new();
static STARTED: AtomicBool = AtomicBool::new(false);

thread_local! {
    /// The thread's stack of contexts, by their GPUs' numbers.
    pub(crate) static CONTEXTS: RefCell<Vec<c_int>> = const { RefCell::new(Vec::new()) };
    pub(crate) static LAST_ERROR: Cell<u32> = const { Cell::new(0) };
}

/// Runs the entry point `name`. CUDA must have been started, and HIP starts itself.
pub(crate) fn call(name: &str, body: impl FnOnce() -> Result) -> u32 {
    let vendor = if name.starts_with("hip") { Vendor::Amd } else { Vendor::Nvidia };
    assert!(*VENDOR.get_or_init(|| vendor) == vendor, "each vendor needs a copy of its own");
    let ready = || {
        if vendor == Vendor::Amd || name == "cuInit" {
            require(MACHINE.start_error == 0, Error(MACHINE.start_error))?;
            require(!MACHINE.gpus.is_empty(), NO_DEVICE)?;
            STARTED.store(true, SeqCst);
        }
        require(STARTED.load(SeqCst) || name.starts_with("cuGetError"), NOT_INITIALIZED)
    };
    let Err(Error(code)) = ready().and_then(|()| body()) else { return 0 };
    LAST_ERROR.set(code);
    code
}

pub(crate) fn vendor() -> Vendor {
    *VENDOR.get().expect("every entry point sets it")
}

pub(crate) fn gpu(number: c_int) -> Result<&'static Gpu> {
    usize::try_from(number).ok().and_then(|at| MACHINE.gpus.get(at)).ok_or(INVALID_DEVICE)
}

/// The thread's GPU, faulted or not. In CUDA it has none until it chooses.
pub(crate) fn chosen() -> Result<&'static Gpu> {
    let default = (vendor() == Vendor::Amd).then_some(0);
    gpu(CONTEXTS.with_borrow(|stack| stack.last().copied()).or(default).ok_or(INVALID_CONTEXT)?)
}

/// Replaces the top of the thread's stack, or with none pops it.
pub(crate) fn choose(gpu: Option<&Gpu>) {
    CONTEXTS.with_borrow_mut(|stack| {
        stack.pop();
        stack.extend(gpu.map(|gpu| gpu.number));
    });
}

/// The thread's GPU, if it still works.
pub(crate) fn current() -> Result<&'static Gpu> {
    chosen().and_then(|gpu| gpu.health().map(|()| gpu))
}

impl Gpu {
    pub(crate) fn health(&self) -> Result {
        self.fault.get().map_or(Ok(()), |&fault| Err(fault))
    }

    pub(crate) fn fail(&self, fault: Error) {
        self.fault.get_or_init(|| fault);
    }

    pub(crate) fn can_reach(&self, peer: c_int) -> bool {
        MACHINE.peer_access && peer != self.number
    }

    pub(crate) fn enable_peer(&self, peer: &Gpu, flags: u32) -> Result {
        require(flags == 0, INVALID_VALUE)?;
        require(self.can_reach(peer.number), PEER_ACCESS_UNSUPPORTED)?;
        let mut peers = self.peers.lock().unwrap();
        require(!peers.contains(&peer.number), PEER_ACCESS_ALREADY_ENABLED)?;
        peers.push(peer.number);
        Ok(())
    }

    pub(crate) fn uuid(&self) -> [u8; 16] {
        let mut uuid = *b"stand-in gpu ..\0";
        uuid[13..15].copy_from_slice(&[vendor() as u8, self.number as u8]);
        uuid
    }

    pub(crate) fn bus_id(&self) -> String {
        format!("0000:{:02X}:00.0", 0xa0 + 0x20 * vendor() as c_int + self.number)
    }
}
