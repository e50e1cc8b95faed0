//! A started driver, and each of its GPUs. There is one a process, and it lasts.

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
    Api, Object, Status, Vendor,
    api::{CAPTURE_MODE_RELAXED, text},
};

/// The kernels, as compiled for each architecture that is named.
pub type Images = &'static [(&'static str, &'static [u8])];

/// The loaded kernels, by [`Kernel`].
pub(crate) type Functions = [Object; Kernel::ALL.len()];

/// One vendor's driver.
pub struct Driver {
    pub(crate) api: Api,
    pub(crate) vendor: Box<dyn Vendor>,
    images: Images,
    pub(crate) gpus: Vec<Facts>,
}

/// What is known of one GPU.
pub(crate) struct Facts {
    pub(crate) properties: DeviceProperties,
    pub(crate) multiprocessors: u32,
    /// The queues that this process has on it.
    pub(crate) queues: AtomicUsize,
    functions: Mutex<Option<Functions>>,
}

impl Driver {
    /// Starts the driver. This makes no context on any GPU.
    ///
    /// # Errors
    /// If it does not start or has no GPU.
    pub fn start(api: Api, vendor: Box<dyn Vendor>, images: Images) -> Result<Self> {
        let mut driver = Self { api, vendor, images, gpus: Vec::new() };
        let mut count = 0;
        // SAFETY: the first takes no pointer, and the second one to an integer.
        unsafe {
            driver.vendor.check((driver.api.init)(0), &"start")?;
            driver.vendor.check((driver.api.device_count)(&mut count), &"start")?;
        }
        if count <= 0 {
            driver.vendor.check(Status::NO_DEVICE, &"start")?;
        }
        driver.gpus = (0..count).map(|device| driver.describe(device)).collect::<Result<_>>()?;
        Ok(driver)
    }

    fn describe(&self, device: c_int) -> Result<Facts> {
        let check = |status| self.vendor.check(status, &format_args!("describe GPU {device}"));
        let ask = |question: unsafe extern "C" fn(*mut c_char, c_int, c_int) -> Status| {
            let mut answer = [0; 256];
            // SAFETY: the driver is told of all but the last byte, which stays zero.
            unsafe {
                check(question(answer.as_mut_ptr(), 255, device)).map(|()| text(answer.as_ptr()))
            }
        };
        let (mut uuid, mut multiprocessors) = ([0; 16], 0);
        let attribute = self.vendor.multiprocessor_attribute();
        // SAFETY: each writes one value of the type that it is given.
        unsafe {
            check((self.api.device_uuid)(&mut uuid, device))?;
            check((self.api.device_attribute)(&mut multiprocessors, attribute, device))?;
        }
        let bus_id = ask(self.api.device_pci_bus_id)?.to_lowercase();
        // A container may hide the link. A topology file can still place the GPU by its name.
        let link = Path::new("/sys/bus/pci/devices").join(bus_id);
        let pci_path = fs::canonicalize(&link).unwrap_or(link).to_string_lossy().into_owned();
        Ok(Facts {
            properties: DeviceProperties { name: ask(self.api.device_name)?, pci_path, uuid },
            multiprocessors: multiprocessors.unsigned_abs(),
            queues: AtomicUsize::new(0),
            functions: Mutex::new(None),
        })
    }

    pub(crate) fn gpu(&'static self, device: usize) -> Result<Gpu> {
        let (name, count) = (self.vendor.name(), self.gpus.len());
        let missing = || Error::new(format!("there is no GPU {device}: {name} has {count}"));
        let facts = self.gpus.get(device).ok_or_else(missing)?;
        Ok(Gpu { api: &self.api, driver: self, facts, number: device as c_int })
    }
}

/// One GPU of a driver.
#[derive(Clone, Copy)]
pub(crate) struct Gpu {
    pub(crate) api: &'static Api,
    pub(crate) driver: &'static Driver,
    pub(crate) facts: &'static Facts,
    pub(crate) number: c_int,
}

/// While this lasts, the thread's calls go to one GPU, and no capture minds them.
pub(crate) struct Entered {
    gpu: Gpu,
    previous: Object,
    capture_mode: u32,
    _on_this_thread: PhantomData<*const ()>,
}

impl Gpu {
    pub(crate) fn check(self, status: Status, action: impl Display) -> Result<()> {
        self.driver.vendor.check(status, &format_args!("{action} on GPU {}", self.number))
    }

    pub(crate) fn enter(self) -> Result<Entered> {
        let mut capture_mode = CAPTURE_MODE_RELAXED;
        // First, because entering a GPU for the first time allocates.
        // SAFETY: it swaps one integer.
        let status = unsafe { (self.api.exchange_capture_mode)(&mut capture_mode) };
        self.check(status, "relax the capture mode")?;
        match self.driver.vendor.enter(self.number) {
            Ok(previous) => {
                Ok(Entered { gpu: self, previous, capture_mode, _on_this_thread: PhantomData })
            }
            Err(error) => {
                self.restore(capture_mode);
                Err(error)
            }
        }
    }

    fn restore(self, mut capture_mode: u32) {
        // SAFETY: it swaps one integer.
        let _ = unsafe { (self.api.exchange_capture_mode)(&mut capture_mode) };
    }

    /// Makes one call with the GPU entered.
    pub(crate) fn call(self, action: impl Display, call: impl FnOnce() -> Status) -> Result<()> {
        let _entered = self.enter()?;
        self.check(call(), action)
    }

    /// Gives something back to the driver. That fails only if the GPU is lost or the process is
    /// ending, and then nothing is left to do.
    pub(crate) fn release(self, call: impl FnOnce() -> Status) {
        let _ = self.call("release", call);
    }

    /// Every kernel, loaded. A driver that loads lazily would do so at a kernel's first launch,
    /// and first wait for the whole GPU, where another rank's kernel may be waiting for this one.
    pub(crate) fn functions(self) -> Result<Functions> {
        let mut functions = lock(&self.facts.functions);
        if let Some(functions) = *functions {
            return Ok(functions);
        }
        let _entered = self.enter()?;
        let mut refusals = Vec::new();
        for (architecture, image) in self.driver.images {
            match self.load(architecture, image) {
                Ok(loaded) => return Ok(*functions.insert(loaded)),
                Err(error) => refusals.push(error.to_string()),
            }
        }
        let name = &self.facts.properties.name;
        Err(Error::new(format!("no kernels load on this {name}: {}", refusals.join("; "))))
    }

    fn load(self, architecture: &str, image: &[u8]) -> Result<Functions> {
        let check = |status| self.check(status, format_args!("load code for {architecture}"));
        // The driver reads the headers in place, and embedded bytes have no alignment. HIP may
        // also read the image again later.
        let image = image.to_vec();
        let (mut module, mut functions) = (0, Functions::default());
        // SAFETY: the vendor's compiler made the image, and it is kept if it loads.
        check(unsafe { (self.api.module_load)(&mut module, image.as_ptr()) })?;
        image.leak();
        for (kernel, function) in Kernel::ALL.into_iter().zip(&mut functions) {
            let name = CString::new(kernel.symbol())?;
            // SAFETY: the module is loaded, and the name ends with a zero.
            check(unsafe { (self.api.module_function)(function, module, name.as_ptr()) })?;
        }
        Ok(functions)
    }
}

impl Drop for Entered {
    fn drop(&mut self) {
        self.gpu.driver.vendor.leave(self.previous);
        self.gpu.restore(self.capture_mode);
    }
}
