//! Modules and launches, and what `grid.cc` asks for while it runs one.

use std::cell::Cell;
use std::ffi::{CStr, c_char};
use std::slice;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use oxccl_gpu_kernels::layout::{Batch, Kernel, THREADS};

use crate::capture;
use crate::machine::{self, Gpu, MULTIPROCESSORS, Vendor};
use crate::memory::{self, Region};
use crate::status::*;
use crate::stream::{self, Stream};

thread_local! {
    static LAUNCHES: Cell<u64> = const { Cell::new(0) };
}

#[unsafe(no_mangle)]
extern "C" fn oxccl_test_launches() -> u64 {
    LAUNCHES.get()
}

/// What a vendor's compiler made of the kernels. It is only looked at, for the kernels that run
/// are those that were compiled for the CPU.
pub(crate) struct Module {
    gpu: &'static Gpu,
    image: Vec<u8>,
}

pub(crate) struct Function {
    gpu: &'static Gpu,
    kernel: Kernel,
}

impl Module {
    /// NVIDIA's GPUs are in turn sm_90, sm_80 and one that only PTX serves. AMD's are gfx90a.
    ///
    /// # Safety
    /// `image` is a 64-bit ELF file, or text that ends with a zero.
    pub(crate) unsafe fn load(image: *const u8) -> Result<Self> {
        let gpu = machine::current()?;
        capture::forbid()?;
        require(!image.is_null() && image.addr().is_multiple_of(8), INVALID_VALUE)?;
        // SAFETY: an ELF header has a zero in it too.
        let text = unsafe { CStr::from_ptr(image.cast()) }.to_bytes();
        if !text.starts_with(b"\x7fELF") {
            require(
                machine::vendor() == Vendor::Nvidia && contains(text, b".target sm_"),
                INVALID_IMAGE,
            )?;
            return Ok(Self { gpu, image: text.to_vec() });
        }
        // SAFETY: the header is 64 bytes.
        let header = unsafe { slice::from_raw_parts(image, 64) };
        let field = |at: usize, size| {
            header[at..][..size].iter().rfold(0, |sum, &byte| sum << 8 | usize::from(byte))
        };
        let (abi, processor, sections, flags) =
            (field(8, 1), field(18, 2), field(40, 8), field(48, 4));
        let (wanted, fits) = match machine::vendor() {
            Vendor::Nvidia => {
                let architecture = if abi >= 8 { flags >> 8 } else { flags } & 0xff;
                (190, architecture == [90, 80, 999][gpu.number as usize % 3])
            }
            Vendor::Amd => (224, flags & 0xff == 0x3f),
        };
        require(processor == wanted, INVALID_IMAGE)?;
        require(fits, NO_BINARY_FOR_GPU)?;
        // SAFETY: the table of sections is inside the file.
        Ok(Self { gpu, image: unsafe { slice::from_raw_parts(image, sections) }.to_vec() })
    }

    /// Loading is lazy: it happens here, and waits for the whole GPU.
    ///
    /// # Safety
    /// `name` ends with a zero.
    pub(crate) unsafe fn function(&self, name: *const c_char) -> Result<Function> {
        // SAFETY: the caller's promise.
        let name = unsafe { CStr::from_ptr(name) }.to_bytes();
        let kernel = Kernel::ALL.into_iter().find(|kernel| kernel.symbol().as_bytes() == name);
        let kernel = kernel.filter(|_| contains(&self.image, name)).ok_or(NOT_FOUND)?;
        capture::forbid()?;
        stream::drain(self.gpu);
        Ok(Function { gpu: self.gpu, kernel })
    }
}

fn contains(image: &[u8], text: &[u8]) -> bool {
    (0..image.len()).any(|at| image[at] == text[0] && image[at..].starts_with(text))
}

impl Function {
    pub(crate) fn launch(
        &self,
        grid: [u32; 3],
        block: [u32; 3],
        batch: Batch,
        stream: usize,
    ) -> Result {
        let (stream, gpu, kernel) = (Stream::get(stream)?, self.gpu, self.kernel as u32);
        require(
            [machine::current()?.number, stream.gpu.number] == [gpu.number; 2],
            INVALID_HANDLE,
        )?;
        require(matches!(grid, [1..0x8000_0000, 1, 1]) && block == [THREADS, 1, 1], INVALID_VALUE)?;
        LAUNCHES.set(LAUNCHES.get() + 1);
        stream.submit(move || {
            let mut launch = Launch { gpu, regions: Vec::new() };
            // SAFETY: the kernel exists, and all that it touches goes through `stand_in_resolve`.
            unsafe { stand_in_run(&mut launch, kernel, grid[0], &batch) }
        })
    }
}

/// Holds `stream` until the 64 bits at `address` compare with `value` as `flags` says.
pub(crate) fn wait_value(stream: usize, address: u64, value: u64, flags: u32) -> Result {
    let stream = Stream::get(stream)?;
    let tests: [fn(u64, u64) -> bool; 4] = [
        |found, value| found.wrapping_sub(value) as i64 >= 0,
        |found, value| found == value,
        |found, value| found & value != 0,
        |found, value| !(found | value) != 0,
    ];
    let (gpu, &passes) = (stream.gpu, tests.get(flags as usize).ok_or(INVALID_VALUE)?);
    let region = reach(gpu, address, 8).or(Err(INVALID_VALUE))?;
    stream.submit(move || {
        // SAFETY: the word is aligned, and in a region that this holds.
        let word = unsafe { AtomicU64::from_ptr(region.locate(address).cast()) };
        let mut polls = 0..;
        while !passes(word.load(SeqCst), value) && rest(gpu, polls.next().unwrap_or(0)) {}
    })
}

fn reach(gpu: &Gpu, address: u64, size: usize) -> Result<Arc<Region>> {
    require(address.is_multiple_of(size as u64), MISALIGNED_ADDRESS)?;
    memory::find(address, size).filter(|region| region.is_reached_by(gpu)).ok_or(ILLEGAL_ADDRESS)
}

/// Leaves the CPU to others, for longer the longer a wait has been. Returns whether to go on.
fn rest(gpu: &Gpu, polls: u32) -> bool {
    match polls {
        0..4 => thread::yield_now(),
        _ => thread::sleep(Duration::from_micros(u64::from(polls.min(200)) * 10)),
    }
    gpu.health().is_ok()
}

struct Launch {
    gpu: &'static Gpu,
    /// Those that `grid.cc` has been told of.
    regions: Vec<Arc<Region>>,
}

#[allow(improper_ctypes, reason = "the launch is opaque to C++")]
unsafe extern "C" {
    fn stand_in_run(launch: &mut Launch, kernel: u32, blocks: u32, batch: &Batch);
}

#[unsafe(no_mangle)]
extern "C" fn stand_in_resolve(
    launch: &mut Launch,
    address: u64,
    size: usize,
    range: &mut [u64; 3],
) -> bool {
    match reach(launch.gpu, address, size) {
        Ok(region) => {
            let host = region.bytes_seen_by(launch.gpu) as u64;
            *range = [region.address, region.address + region.size as u64, host];
            launch.regions.push(region);
        }
        Err(fault) => {
            eprintln!(
                "stand-in GPU {}: error {} at {size} bytes from {address:#x}",
                launch.gpu.number, fault.0
            );
            launch.gpu.fail(fault);
        }
    }
    launch.gpu.health().is_ok()
}

#[unsafe(no_mangle)]
extern "C" fn stand_in_trap(launch: &Launch) {
    launch.gpu.fail(LAUNCH_FAILED);
}

/// Takes room for a block, if there is any. A multiprocessor holds two.
#[unsafe(no_mangle)]
extern "C" fn stand_in_admit(launch: &Launch) -> bool {
    let take = |blocks| (blocks < 2 * MULTIPROCESSORS).then_some(blocks + 1);
    launch.gpu.resident.fetch_update(SeqCst, SeqCst, take).is_ok()
}

#[unsafe(no_mangle)]
extern "C" fn stand_in_retire(launch: &Launch) {
    launch.gpu.resident.fetch_sub(1, SeqCst);
}

#[unsafe(no_mangle)]
extern "C" fn stand_in_rest(launch: &mut Launch, polls: u32) -> bool {
    launch.regions.clear();
    rest(launch.gpu, polls)
}
