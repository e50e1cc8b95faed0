//! Lists, opens and queries adapters.

use std::{
    ffi::{CStr, c_char},
    fs, io, mem,
    net::Ipv6Addr,
    os::fd::BorrowedFd,
    path::PathBuf,
    slice,
};

use oxccl_sdk::{Error, Result};
use rdma_sys::*;

use super::{Verbs, VerbsObject, checked};
use crate::{
    gid::Gid,
    options::IbOptions,
    port::{self, Fabric, Port},
};

// From verbs.h, where these constants are anonymous, so rdma-sys does not export them.
const LINK_LAYER_ETHERNET: u8 = 2;
const GRH_REQUIRED: u8 = 1;

/// The vendor of the kernel's Soft-RoCE.
const SOFT_ROCE: u32 = 0xff_ffff;

/// An open adapter.
pub(crate) struct Adapter {
    pub(super) verbs: Verbs,
    pub(super) context: VerbsObject<ibv_context>,
    pub(super) attributes: ibv_device_attr,
    pub(super) name: String,
    /// The adapter's directory under `/sys/class/infiniband`.
    directory: PathBuf,
}

fn text(field: &[c_char]) -> String {
    let text = CStr::from_bytes_until_nul(bytemuck::cast_slice(field)).unwrap_or_default();
    text.to_string_lossy().into()
}

/// Calls `visit` with this host's devices.
fn with_devices<T>(verbs: &Verbs, visit: impl FnOnce(&[*mut ibv_device]) -> T) -> Result<T> {
    let mut count = 0;
    // SAFETY: the call writes only `count`.
    let list = unsafe { (verbs.ibv_get_device_list)(&mut count) };
    if list.is_null() {
        return Err(match io::Error::last_os_error() {
            error if error.raw_os_error() == Some(libc::ENOSYS) => {
                Error::new("the kernel has no RDMA support loaded (the module ib_uverbs)")
            }
            error => Error::new(format!("cannot list the RDMA devices: {error}")),
        });
    }
    // SAFETY: the list has that many devices, and is freed once, after its last use.
    unsafe {
        let visited = visit(slice::from_raw_parts(list, count as usize));
        (verbs.ibv_free_device_list)(list);
        Ok(visited)
    }
}

fn name_of(device: &*mut ibv_device) -> String {
    // SAFETY: device pointers come only from `with_devices`, and are valid during its callback.
    text(unsafe { &(**device).name })
}

impl Adapter {
    /// Stops a fork from taking pinned pages away from this process. Kernels from 5.12 do that
    /// themselves, and also give the child a copy.
    pub(crate) fn prepare_for_forks(verbs: &Verbs) -> io::Result<()> {
        // SAFETY: neither call has preconditions.
        unsafe {
            let is_needed = (verbs.ibv_is_fork_initialized)() == IBV_FORK_DISABLED;
            if is_needed { checked((verbs.ibv_fork_init)()) } else { Ok(()) }
        }
    }

    pub(crate) fn names(verbs: &Verbs) -> Result<Vec<String>> {
        with_devices(verbs, |devices| devices.iter().map(name_of).collect())
    }

    pub(crate) fn open(verbs: &Verbs, name: &str) -> Result<Self> {
        with_devices(verbs, |devices| {
            let device = devices.iter().find(|device| name_of(device) == name);
            let &device = device.ok_or_else(|| Error::new("the device has gone"))?;
            // SAFETY: the device is valid in this callback, a context may outlive the list, and the
            // attributes are all integers.
            unsafe {
                if (*device).transport_type != ibv_transport_type::IBV_TRANSPORT_IB {
                    return Err(Error::new("it is neither InfiniBand nor RoCE"));
                }
                let context =
                    VerbsObject::new((verbs.ibv_open_device)(device), verbs.ibv_close_device);
                let context = context.map_err(|error| {
                    Error::new(format!("cannot open it: {error}. Check access to /dev/infiniband"))
                })?;
                rustix::io::ioctl_fionbio(BorrowedFd::borrow_raw((*context.raw()).async_fd), true)?;
                let mut attributes = mem::zeroed();
                checked((verbs.ibv_query_device)(context.raw(), &mut attributes))?;
                let directory = text(&(*device).ibdev_path).into();
                Ok(Self { verbs: *verbs, context, attributes, name: name.into(), directory })
            }
        })?
    }

    pub(crate) fn port_count(&self) -> u8 {
        self.attributes.phys_port_cnt
    }

    /// The largest finite retry count. Soft-RoCE treats 7 as unlimited.
    pub(super) fn max_retries(&self) -> u8 {
        if self.attributes.vendor_id == SOFT_ROCE { 6 } else { 7 }
    }

    /// The adapter's directory under `/sys/devices`, or empty.
    pub(crate) fn pci_path(&self) -> String {
        fs::canonicalize(self.directory.join("device")).unwrap_or_default().display().to_string()
    }

    pub(crate) fn megabits(&self, port: u8) -> u64 {
        port::megabits(&self.read(port, "rate"))
    }

    fn read(&self, port: u8, file: &str) -> String {
        fs::read_to_string(self.directory.join(format!("ports/{port}/{file}"))).unwrap_or_default()
    }

    /// Queries a port, and fails unless it is usable.
    pub(crate) fn port(&self, number: u8, options: &IbOptions) -> Result<Port> {
        // SAFETY: the context is open, and the attributes are all integers. The call writes an
        // older form of the attributes, which is a prefix of this one that ends with `flags`.
        let port = unsafe {
            let mut port: ibv_port_attr = mem::zeroed();
            let prefix = (&raw mut port).cast();
            checked((self.verbs.ibv_query_port)(self.context.raw(), number, prefix))?;
            port
        };
        match port.state {
            ibv_port_state::IBV_PORT_ACTIVE => {}
            ibv_port_state::IBV_PORT_DOWN => return Err(Error::new("it is down")),
            _ => return Err(Error::new("it is not active. Check that a subnet manager runs")),
        }
        if options.pkey_index >= port.pkey_tbl_len.max(1) {
            return Err(Error::new(format!(
                "IB_PKEY is {}, but it is an index in the port's partition table, whose last is {}",
                options.pkey_index,
                port.pkey_tbl_len.saturating_sub(1)
            )));
        }
        let indices = (0..=u8::MAX).take(port.gid_tbl_len as usize);
        let (fabric, gid) = if port.link_layer == LINK_LAYER_ETHERNET {
            let table = Vec::from_iter(indices.filter_map(|index| self.gid(number, index)));
            (Fabric::Roce, Gid::choose(&table, &options.gid)?)
        } else {
            let needs_gid = port.flags & GRH_REQUIRED != 0;
            let wanted = indices.filter(|&index| index == 0 || index == options.flid_gid_index);
            let table = Vec::from_iter(wanted.filter_map(|index| self.gid(number, index)));
            let gid = Gid::choose_on_infiniband(&table, options.flid_gid_index)?;
            (Fabric::InfiniBand { lid: port.lid, needs_gid }, gid)
        };
        let mtu = port.active_mtu;
        let largest = port.max_msg_sz.try_into()?;
        Ok(Port { device: self.name.clone(), number, fabric, gid, mtu, largest })
    }

    fn gid(&self, port: u8, index: u8) -> Option<Gid> {
        let mut gid = ibv_gid { raw: [0; 16] };
        // SAFETY: the context is open, and any bytes make a GID.
        let address = unsafe {
            let query = self.verbs.ibv_query_gid;
            checked(query(self.context.raw(), port, index.into(), &mut gid)).ok()?;
            Ipv6Addr::from(gid.raw)
        };
        // An unused entry has at most a prefix.
        (address.to_bits() as u64 != 0).then(|| {
            let is_roce_v2 = self.read(port, &format!("gid_attrs/types/{index}")).contains("v2");
            Gid { index, address, is_roce_v2 }
        })
    }
}
