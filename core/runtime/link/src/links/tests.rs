//! A link over a network that registers memory, and whose devices' addresses are not the CPU's.

use std::{
    collections::VecDeque,
    mem,
    sync::{Arc, Mutex},
};

use abi_stable::{
    sabi_trait::TD_Opaque,
    std_types::{RErr, ROk, ROption},
};
use oxccl_abi::{Connection, ConnectionBox, DmaBuf, MemoryKind, NetBuffer, NetWake, Outcome};

use super::*;
use crate::{
    Completion, DeviceRange, Link, LinkClass, LinkErrorKind, Links, Outgoing, SendPattern,
    frame::{Header, MatchInfo},
    net::{ConnSet, MAX_BATCH, MAX_HEADER_MSG, MemoryRules, RailConn},
};

/// Where the device's memory seems to be. No CPU can touch it there.
const BASE: usize = 1 << 60;
const SIZE: usize = 10 << 20;

#[derive(Default)]
struct Device {
    memory: Vec<u8>,
    /// What was received and is not yet flushed, by its offset.
    unflushed: Vec<(usize, Vec<u8>)>,
    registered: Vec<(MemoryKind, Option<DmaBuf>, usize)>,
    refuses_to_register: bool,
    damages_headers: bool,
}

/// A connection to itself.
struct Loopback {
    device: Arc<Mutex<Device>>,
    messages: VecDeque<Vec<u8>>,
    sent: usize,
    receives: VecDeque<(usize, MemoryKind)>,
    delays_flush: bool,
}

impl Loopback {
    fn note(&self, buffer: NetBuffer, source: Option<DmaBuf>) -> Outcome<u64> {
        let registered = &mut self.device.lock().unwrap().registered;
        registered.extend((buffer.kind != MemoryKind::HOST).then_some((
            buffer.kind,
            source,
            buffer.size,
        )));
        ROk(0)
    }
}

impl Connection for Loopback {
    fn ready(&mut self) -> Outcome<bool> {
        ROk(true)
    }

    unsafe fn register(&mut self, buffer: NetBuffer) -> Outcome<u64> {
        if self.device.lock().unwrap().refuses_to_register {
            return RErr("no more memory may be locked".into());
        }
        self.note(buffer, None)
    }

    unsafe fn register_dma_buf(&mut self, buffer: NetBuffer, source: DmaBuf) -> Outcome<u64> {
        self.note(buffer, Some(source))
    }

    fn deregister(&mut self, _: u64) -> Outcome<()> {
        ROk(())
    }

    unsafe fn post_send(
        &mut self,
        NetBuffer { address, size, kind, .. }: NetBuffer,
    ) -> Outcome<()> {
        self.messages.push_back(match kind {
            // SAFETY: the caller of `post_send` guarantees that the buffer is valid.
            MemoryKind::HOST => unsafe { std::slice::from_raw_parts(address, size) }.into(),
            _ => self.device.lock().unwrap().memory[address.addr() - BASE..][..size].into(),
        });
        self.sent += 1;
        ROk(())
    }

    unsafe fn post_receive(&mut self, buffer: NetBuffer) -> Outcome<()> {
        self.receives.push_back((buffer.address.expose_provenance(), buffer.kind));
        ROk(())
    }

    fn poll_send(&mut self) -> Outcome<usize> {
        ROk(mem::take(&mut self.sent))
    }

    fn poll_receive(&mut self) -> Outcome<ROption<usize>> {
        let Some(mut message) = self.messages.pop_front() else { return ROk(None.into()) };
        if self.device.lock().unwrap().damages_headers && message.len() < MAX_HEADER_MSG {
            message[mem::offset_of!(Header, sequence)] ^= 1;
        }
        let size = message.len();
        let (address, kind) = self.receives.pop_front().unwrap();
        let target = std::ptr::with_exposed_provenance_mut(address);
        match kind {
            // SAFETY: the caller of `post_receive` keeps the buffer valid until this completion.
            MemoryKind::HOST => unsafe { std::ptr::copy(message.as_ptr(), target, size) },
            _ => self.device.lock().unwrap().unflushed.push((address - BASE, message)),
        }
        ROk(Some(size).into())
    }

    fn flush(&mut self, _: NetBuffer) -> Outcome<bool> {
        self.delays_flush = !self.delays_flush;
        let device = &mut *self.device.lock().unwrap();
        for (offset, bytes) in device.unflushed.extract_if(.., |_| !self.delays_flush) {
            device.memory[offset..][..bytes.len()].copy_from_slice(&bytes);
        }
        ROk(!self.delays_flush)
    }

    fn wake(&mut self, _: bool) -> Outcome<ROption<NetWake>> {
        ROk(None.into())
    }
}

fn conns(device: &Arc<Mutex<Device>>, kind: Option<MemoryKind>) -> ConnSet {
    let rail = |_| {
        let loopback = Loopback {
            device: device.clone(),
            messages: VecDeque::new(),
            sent: 0,
            receives: VecDeque::new(),
            delays_flush: false,
        };
        let rules = MemoryRules { registration: true, device: kind, takes_dma_buf: false };
        RailConn::new(ConnectionBox::from_value(loopback, TD_Opaque), rules)
    };
    ConnSet::new((0..2).map(rail).map(|rail| (rail, None)).collect(), 1).unwrap()
}

/// A link to itself, whose adapter takes device memory as `kind`.
fn link(device: &Arc<Mutex<Device>>, kind: Option<MemoryKind>) -> (Link, Links) {
    let mut links = Links::bare();
    let range = DeviceRange { address: BASE as u64, size: SIZE, dma_buf: Some(9) };
    // SAFETY: only the loopback connection uses the range, and it keeps the device alive.
    unsafe { links.resources.devices.add(range) };
    let mut link = NetLink::new(LinkClass::Collective, &Links::bare().resources).unwrap();
    link.resume(&mut links.resources, "loopback", conns(device, kind), Counts::default());
    (Link::Net(Box::new(link)), links)
}

fn at(address: usize, len: usize) -> RawBuf {
    RawBuf::new(std::ptr::with_exposed_provenance(address), len)
}

fn outgoing(address: usize, len: usize) -> Outgoing {
    Outgoing::new(MatchInfo::default(), at(address, len), SendPattern::OneWay)
}

/// Passes `len` bytes over the link.
fn pass(
    link: &mut Link,
    resources: &mut LinkResources,
    from: usize,
    to: usize,
    len: usize,
) -> Result<(), LinkError> {
    let mut sent = 0;
    let mut read = 0;
    let mut completion = Completion::default();
    while read < len || !link.is_complete(resources, completion) {
        let outgoing = outgoing(from + sent, len - sent);
        // SAFETY: both ranges are the device's, or a buffer that outlasts the transfer.
        unsafe {
            if sent < len {
                sent += link.send(resources, &outgoing, &mut completion)?.unwrap_or(0);
            }
            link.is_complete(resources, completion);
            if link.peek(resources)?.is_some() {
                let target = at(to + read, len - read);
                read += link.read(resources, target)?.unwrap_or(0);
            }
        }
    }
    Ok(())
}

#[test]
fn device_memory_is_registered_once_and_flushed_before_it_is_reported() {
    for (kind, source) in [
        (MemoryKind::DEVICE, None),
        (MemoryKind::DMA_BUF, Some(DmaBuf { descriptor: 9, offset: 0 })),
    ] {
        let device = Arc::new(Mutex::new(Device { memory: vec![0; SIZE], ..Device::default() }));
        let (mut link, mut links) = link(&device, Some(kind));
        let lens = [4097, (256 << 10) + 100, MAX_BATCH + 100];
        for (len, mark) in lens.into_iter().zip(1..) {
            let mut input = vec![mark; len];
            let mut output = vec![0_u8; len];
            input[len - 1] = 0xff;
            let from = input.as_ptr().expose_provenance();
            let to = output.as_mut_ptr();
            for stops in [from, BASE, BASE + SIZE / 2, to.expose_provenance()].windows(2) {
                pass(&mut link, &mut links.resources, stops[0], stops[1], len).unwrap();
                assert!(device.lock().unwrap().unflushed.is_empty());
            }
            assert!(output == input, "{len}");
        }
        assert_eq!(device.lock().unwrap().registered, [(kind, source, SIZE)]);
        let mut report = LinkReport::new(0, Default::default());
        link.report(&mut report);
        assert_eq!(report.sent.device, 2 * lens.iter().sum::<usize>() as u64);
    }
}

#[test]
fn an_adapter_that_takes_no_device_memory_is_never_given_any() {
    let host = vec![0_u8; 5000];
    for from in [BASE, host.as_ptr().expose_provenance()] {
        let (mut link, mut links) = link(&Arc::default(), None);
        let error = pass(&mut link, &mut links.resources, from, BASE, host.len()).unwrap_err();
        let LinkErrorKind::Link(text) = *error.0 else { panic!("the link is at fault") };
        assert!(text.contains("loopback") && text.contains("NCCL_NET_GDR_LEVEL"), "{text}");
    }
}

#[test]
fn connections_that_cannot_register_the_links_memory_count_as_stalled() {
    for refuses in [false, true] {
        let device = Device { refuses_to_register: refuses, ..Device::default() };
        let conns = conns(&Arc::new(Mutex::new(device)), None);
        let mut link = NetLink::new(LinkClass::Collective, &Links::bare().resources).unwrap();
        let mut links = Links::bare();
        assert_eq!(
            link.resume(&mut links.resources, "loopback", conns, Counts::default()),
            refuses
        );
        assert_eq!(link.take_broken().is_some(), refuses);
    }
}

#[test]
fn a_damaged_header_fails_its_checksum_before_it_is_shown() {
    for len in [8, 5000] {
        let payload = vec![0_u8; len];
        let device = Arc::new(Mutex::new(Device { damages_headers: true, ..Device::default() }));
        let (mut link, mut links) = link(&device, None);
        Arc::get_mut(&mut links.resources.transports).unwrap().checksum = true;
        let outgoing = outgoing(payload.as_ptr().expose_provenance(), len);
        // SAFETY: the payload outlasts the link.
        let sent =
            unsafe { link.send(&mut links.resources, &outgoing, &mut Completion::default()) };
        assert_eq!(sent.unwrap(), Some(len));
        let error = link.peek(&mut links.resources).unwrap_err();
        let LinkErrorKind::Link(text) = *error.0 else { panic!("the link is at fault") };
        assert!(text.contains("corrupted on its way over loopback"), "{text}");
    }
}
