//! An initialised driver and its GPUs. A process has one per vendor, which is never dropped.

use std::{
    ffi::{CString, c_char, c_int},
    fmt::Display,
    fs,
    marker::PhantomData,
    path::Path,
    sync::{Mutex, atomic::AtomicUsize},
};

use oxccl_gpu_kernels::layout::Kernel;
use oxccl_sdk::{DeviceProperties, Error, Result, lock};

use crate::{
    Api, DriverHandle, DriverStatus, GpuFeatures, Vendor,
    api::{CAPTURE_MODE_RELAXED, text},
};

/// The compiled kernels, by architecture name.
pub type Images = &'static [(&'static str, &'static [u8])];

/// The loaded kernels, by [`Kernel`].
pub(crate) type Functions = [DriverHandle; Kernel::ALL.len()];

/// One vendor's driver.
pub struct GpuDriver {
    pub(crate) api: Api,
    pub(crate) vendor: Box<dyn Vendor>,
    images: Images,
    pub(crate) gpus: Vec<GpuInfo>,
}

/// The properties and loaded kernels of one GPU.
pub(crate) struct GpuInfo {
    pub(crate) properties: DeviceProperties,
    pub(crate) multiprocessors: u32,
    pub(crate) features: GpuFeatures,
    /// The number of queues that this process has on the GPU.
    pub(crate) queues: AtomicUsize,
    functions: Mutex<Option<Functions>>,
}

impl GpuDriver {
    /// Initialises the driver, without creating a context on any GPU.
    ///
    /// # Errors
    /// If the driver fails to start or has no GPU.
    pub fn start(api: Api, vendor: Box<dyn Vendor>, images: Images) -> Result<Self> {
        let mut driver = Self { api, vendor, images, gpus: Vec::new() };
        let mut count = 0;
        // SAFETY: `init` takes no pointer, and `device_count` writes only `count`.
        unsafe {
            driver.vendor.check((driver.api.init)(0), &"start")?;
            driver.vendor.check((driver.api.device_count)(&mut count), &"start")?;
        }
        if count <= 0 {
            driver.vendor.check(DriverStatus::NO_DEVICE, &"start")?;
        }
        driver.gpus = (0..count).map(|device| driver.describe(device)).collect::<Result<_>>()?;
        Ok(driver)
    }

    fn describe(&self, device: c_int) -> Result<GpuInfo> {
        let check = |status| self.vendor.check(status, &format_args!("describe GPU {device}"));
        let ask = |query: unsafe extern "C" fn(*mut c_char, c_int, c_int) -> DriverStatus| {
            let mut answer = [0; 256];
            // SAFETY: the driver is given all but the last byte of the buffer, so the text stays
            // terminated.
            unsafe {
                check(query(answer.as_mut_ptr(), 255, device)).map(|()| text(answer.as_ptr()))
            }
        };
        let mut uuid = [0; 16];
        let mut multiprocessors = 0;
        let attribute = self.vendor.multiprocessor_attribute();
        // SAFETY: each function writes one value of the type that it is given.
        unsafe {
            check((self.api.device_uuid)(&mut uuid, device))?;
            check((self.api.device_attribute)(&mut multiprocessors, attribute, device))?;
        }
        let bus_id = ask(self.api.device_pci_bus_id)?.to_lowercase();
        // A container may hide the link. A topology file can still locate the GPU by its bus id.
        let link = Path::new("/sys/bus/pci/devices").join(bus_id);
        let pci_path = fs::canonicalize(&link).unwrap_or(link).to_string_lossy().into_owned();
        Ok(GpuInfo {
            properties: DeviceProperties { name: ask(self.api.device_name)?, pci_path, uuid },
            multiprocessors: multiprocessors.unsigned_abs(),
            features: self.vendor.features(device),
            queues: AtomicUsize::new(0),
            functions: Mutex::new(None),
        })
    }

    pub(crate) fn gpu(&'static self, device: usize) -> Result<Gpu> {
        let name = self.vendor.name();
        let count = self.gpus.len();
        let missing = || Error::new(format!("there is no GPU {device}: {name} has {count}"));
        let info = self.gpus.get(device).ok_or_else(missing)?;
        Ok(Gpu { api: &self.api, driver: self, info, number: device as c_int })
    }
}

/// One GPU of a driver.
#[derive(Clone, Copy)]
pub(crate) struct Gpu {
    pub(crate) api: &'static Api,
    pub(crate) driver: &'static GpuDriver,
    pub(crate) info: &'static GpuInfo,
    pub(crate) number: c_int,
}

/// While this guard exists, the thread's driver calls go to one GPU and do not invalidate any
/// capture.
pub(crate) struct GpuGuard {
    gpu: Gpu,
    previous: DriverHandle,
    /// The thread's own capture mode, once that has been relaxed.
    capture_mode: Option<u32>,
    _on_this_thread: PhantomData<*const ()>,
}

impl Gpu {
    pub(crate) fn check(self, status: DriverStatus, action: impl Display) -> Result<()> {
        self.driver.vendor.check(status, &format_args!("{action} on GPU {}", self.number))
    }

    pub(crate) fn enter(self) -> Result<GpuGuard> {
        // Relax the capture mode first, because the first use of a GPU allocates. A driver may
        // refuse that to a thread with no context, so then relax it once the thread has one.
        let check = |status| self.check(status, "relax the capture mode");
        let (status, mode) = self.exchange_capture_mode(CAPTURE_MODE_RELAXED);
        let capture_mode = match status {
            DriverStatus::INVALID_CONTEXT => None,
            _ => Some(check(status).map(|()| mode)?),
        };
        let entered = self.driver.vendor.enter(self.number);
        let previous = entered.inspect_err(|_| self.restore(capture_mode))?;
        let mut guard =
            GpuGuard { gpu: self, previous, capture_mode, _on_this_thread: PhantomData };
        if capture_mode.is_none() {
            let (status, mode) = self.exchange_capture_mode(CAPTURE_MODE_RELAXED);
            guard.capture_mode = Some(check(status).map(|()| mode)?);
        }
        Ok(guard)
    }

    /// Sets the thread's capture mode, and returns the previous one.
    fn exchange_capture_mode(self, mut mode: u32) -> (DriverStatus, u32) {
        // SAFETY: the function swaps only `mode`.
        let status = unsafe { (self.api.exchange_capture_mode)(&mut mode) };
        (status, mode)
    }

    fn restore(self, capture_mode: Option<u32>) {
        if let Some(mode) = capture_mode {
            let _ = self.exchange_capture_mode(mode);
        }
    }

    /// Makes one driver call with the GPU current.
    pub(crate) fn call(
        self,
        action: impl Display,
        call: impl FnOnce() -> DriverStatus,
    ) -> Result<()> {
        let _guard = self.enter()?;
        self.check(call(), action)
    }

    /// Frees a driver object. That fails only if the GPU is lost or the process is exiting, so
    /// errors are ignored.
    pub(crate) fn release(self, call: impl FnOnce() -> DriverStatus) {
        let _ = self.call("release", call);
    }

    /// Loads every kernel up front. A lazy driver would load a kernel at its first launch, and
    /// would first wait for the whole GPU, where another rank's kernel may be waiting for this
    /// rank.
    pub(crate) fn functions(self) -> Result<Functions> {
        let mut functions = lock(&self.info.functions);
        if let Some(functions) = *functions {
            return Ok(functions);
        }
        let _guard = self.enter()?;
        let mut errors = Vec::new();
        for (architecture, image) in self.driver.images {
            match self.load(architecture, image) {
                Ok(loaded) => return Ok(*functions.insert(loaded)),
                Err(error) => errors.push(error.to_string()),
            }
        }
        let name = &self.info.properties.name;
        Err(Error::new(format!("no kernels load on this {name}: {}", errors.join("; "))))
    }

    fn load(self, architecture: &str, image: &[u8]) -> Result<Functions> {
        let check = |status| self.check(status, format_args!("load code for {architecture}"));
        // Copy the image: the driver reads its headers in place, and embedded bytes are unaligned.
        // HIP may also read the image again later.
        let image = image.to_vec();
        let mut module = 0;
        let mut functions = Functions::default();
        // SAFETY: the vendor's compiler produced the image, which is leaked if it loads.
        check(unsafe { (self.api.module_load)(&mut module, image.as_ptr()) })?;
        image.leak();
        for (kernel, function) in Kernel::ALL.into_iter().zip(&mut functions) {
            let name = CString::new(kernel.symbol())?;
            // SAFETY: the module is loaded, and `name` is a C string.
            check(unsafe { (self.api.module_function)(function, module, name.as_ptr()) })?;
        }
        Ok(functions)
    }
}

impl Drop for GpuGuard {
    fn drop(&mut self) {
        // Restore the mode while the thread is sure to have a context.
        self.gpu.restore(self.capture_mode);
        self.gpu.driver.vendor.leave(self.previous);
    }
}
