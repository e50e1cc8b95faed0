//! Reads an adapter's asynchronous events. No thread waits for them: a connection reads them when
//! nothing completes, or when a completion fails.

use std::{
    ffi::c_void,
    mem::MaybeUninit,
    ptr,
    sync::{Mutex, OnceLock},
};

use oxccl_sdk::{Error, Host, LogLevel, Result, lock};
use rdma_sys::{ibv_event_type::*, *};

use super::Adapter;
use crate::events::{AdapterEvent, AdapterHealth};

/// The first fatal event of a connection's queue pairs or completion queue, whose contexts point
/// here. It must outlive them.
#[derive(Default)]
pub(super) struct QueueFault(OnceLock<&'static str>);

impl QueueFault {
    pub(super) fn as_context(&self) -> *mut c_void {
        ptr::from_ref(self).cast_mut().cast()
    }

    pub(super) fn check(&self) -> Result<()> {
        self.0.get().map_or(Ok(()), |fault| {
            Err(Error::new(format!(
                "the adapter reported {fault}. Check the kernel's log on both hosts"
            )))
        })
    }
}

/// The events that are logged, each with its description.
const EVENTS: [(ibv_event_type, &str); 12] = [
    (IBV_EVENT_CQ_ERR, "an error in a completion queue"),
    (IBV_EVENT_QP_FATAL, "a fatal error in a queue pair"),
    (IBV_EVENT_QP_REQ_ERR, "an invalid request from the peer"),
    (IBV_EVENT_QP_ACCESS_ERR, "an access by the peer to memory that is not registered"),
    (IBV_EVENT_DEVICE_FATAL, "a fatal error"),
    (IBV_EVENT_PORT_ERR, "that a port went down"),
    (IBV_EVENT_PORT_ACTIVE, "that a port became active"),
    (IBV_EVENT_LID_CHANGE, "a new LID"),
    (IBV_EVENT_GID_CHANGE, "a change in a GID table"),
    (IBV_EVENT_PKEY_CHANGE, "a change in a partition table"),
    (IBV_EVENT_SM_CHANGE, "a new subnet manager"),
    (IBV_EVENT_CLIENT_REREGISTER, "a restarted subnet manager"),
];

pub(super) struct AsyncEvents {
    host: Host,
    health: Mutex<AdapterHealth>,
}

impl AsyncEvents {
    pub(super) fn new(host: &Host) -> Self {
        Self { host: host.clone(), health: Mutex::default() }
    }

    /// Reads the events that are waiting, and fails if `port` or the whole `adapter` is dead.
    pub(super) fn check(&self, adapter: &Adapter, port: u8) -> Result<()> {
        let mut health = lock(&self.health);
        // A newer library has types of event that the enumeration lacks, so no value is made.
        let mut event = MaybeUninit::<ibv_async_event>::zeroed();
        let event = event.as_mut_ptr();
        // SAFETY: the context is open, and its descriptor does not block. Destroying the object of
        // an event waits until the event is acknowledged.
        unsafe {
            while (adapter.verbs.ibv_get_async_event)(adapter.context.raw(), event) == 0 {
                let code = (&raw const (*event).event_type).cast::<u32>().read();
                let known = EVENTS.iter().find(|known| known.0 as u32 == code);
                if let Some(&(kind, description)) = known {
                    record(kind, description, &(*event).element, &mut health);
                }
                (adapter.verbs.ibv_ack_async_event)(event);
                if let Some((_, description)) = known {
                    let text = format!("{} reported {description}", adapter.name);
                    self.host.log(LogLevel::INFO, &text);
                }
            }
        }
        health.check(port)
    }
}

/// # Safety
/// `element` must be that of an event of this `kind` that is not yet acknowledged.
unsafe fn record(
    kind: ibv_event_type,
    description: &'static str,
    element: &ibv_async_event_element_t,
    health: &mut AdapterHealth,
) {
    // SAFETY: the kind says which field is set, and every queue's context is a `QueueFault`.
    unsafe {
        let fail = |context: *mut c_void| _ = (*context.cast::<QueueFault>()).0.set(description);
        match kind {
            IBV_EVENT_CQ_ERR => fail((*element.cq).cq_context),
            IBV_EVENT_QP_FATAL | IBV_EVENT_QP_REQ_ERR | IBV_EVENT_QP_ACCESS_ERR => {
                fail((*element.qp).qp_context)
            }
            IBV_EVENT_DEVICE_FATAL => health.record(AdapterEvent::Fatal),
            IBV_EVENT_PORT_ERR => health.record(AdapterEvent::PortDown(element.port_num as u8)),
            IBV_EVENT_PORT_ACTIVE => {
                health.record(AdapterEvent::PortActive(element.port_num as u8))
            }
            _ => {}
        }
    }
}
