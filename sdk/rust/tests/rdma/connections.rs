//! Connections by themselves, for what a communicator would mend or cannot ask for.

use std::{
    fs::File,
    io::Read,
    os::fd::{AsRawFd, FromRawFd},
    ptr,
    sync::Arc,
    thread,
    time::Duration,
};

use abi_stable::{
    sabi_trait::TD_Opaque,
    std_types::{RArc, ROption, RStr, RString},
};
use oxccl_abi::{ConnectionBox, DmaBuf, HostArc, ListenerBox, LogLevel, MemoryKind, NetBuffer};
use oxccl_loader::Loaded;
use rustix::mm::{self, MapFlags, MprotectFlags, ProtFlags};

use crate::guest::{Cut, RestoreRails, SHORT_TIMEOUT, plugin_file, run, until};

#[derive(Clone)]
struct FixedSettings(Arc<[(&'static str, &'static str)]>);

impl oxccl_abi::Host for FixedSettings {
    fn setting(&self, name: RStr<'_>) -> ROption<RString> {
        self.0
            .iter()
            .find(|setting| setting.0 == name.as_str())
            .map(|setting| setting.1.into())
            .into()
    }

    fn address(&self) -> ROption<RString> {
        ROption::RNone
    }

    fn log(&self, _: LogLevel, _: RStr<'_>) {}
}

/// The left end of a connection on the first rail, which has begun to connect, and the right's
/// listener.
fn dial(settings: &[(&'static str, &'static str)]) -> (ConnectionBox, ListenerBox) {
    let plugin = Loaded::open(&plugin_file()).unwrap().plugin;
    let [left, right] = ["=left0", "=right0"].map(|adapter| {
        let settings = FixedSettings([settings, &[("IB_HCA", adapter)]].concat().into());
        plugin.net(HostArc::from_ptr(RArc::new(settings), TD_Opaque)).unwrap()
    });
    let listener = right.listen(0).unwrap();
    (left.connect(0, listener.address().unwrap().as_rslice()).unwrap(), listener)
}

fn accept(left: &mut ConnectionBox, listener: &mut ListenerBox) -> Result<ConnectionBox, RString> {
    until(|| {
        assert!(!left.ready().unwrap());
        listener.accept().into_result().map(ROption::into_option).transpose()
    })
}

/// The left and the right end of a connection on the first rail.
fn connect(settings: &[(&'static str, &'static str)]) -> [ConnectionBox; 2] {
    let (mut left, mut listener) = dial(settings);
    let mut right = accept(&mut left, &mut listener).unwrap();
    until(|| (left.ready().unwrap() & right.ready().unwrap()).then_some(()));
    [left, right]
}

fn unregistered(bytes: &mut [u8], kind: MemoryKind) -> NetBuffer {
    NetBuffer { address: bytes.as_mut_ptr(), size: bytes.len(), kind, key: 0 }
}

/// Registers and posts bytes that are never freed.
fn post(end: &mut ConnectionBox, bytes: Vec<u8>, kind: MemoryKind, sends: bool) -> NetBuffer {
    let mut buffer = unregistered(bytes.leak(), kind);
    // SAFETY: the bytes are valid for good, and are looked at only after they have completed.
    unsafe {
        buffer.key = end.register(buffer).unwrap();
        if sends { end.post_send(buffer) } else { end.post_receive(buffer) }.unwrap();
    }
    buffer
}

/// Sends a message from the left into `room`, which is posted on the right, and asserts it came.
fn deliver([left, right]: &mut [ConnectionBox; 2], kind: MemoryKind, room: NetBuffer) {
    let message = Vec::from_iter((0..room.size).map(|index| (index % 251) as u8));
    post(left, message.clone(), kind, true);
    let mut sent = 0;
    let mut received = None;
    until(|| {
        sent += left.poll_send().unwrap();
        received = received.or_else(|| right.poll_receive().unwrap().into_option());
        received.filter(|_| sent == 1)
    });
    until(|| right.flush(room).unwrap().then_some(()));
    assert_eq!(received, Some(message.len()));
    // SAFETY: the receive has completed.
    assert!(*unsafe { std::slice::from_raw_parts(room.address, room.size) } == message);
}

fn carry(ends: &mut [ConnectionBox; 2], size: usize, [from, to]: [MemoryKind; 2]) {
    let room = post(&mut ends[1], vec![0; size], to, false);
    deliver(ends, from, room);
}

/// With no GPU, host memory stands in: it takes the same calls, and the processor never touches it.
#[test]
fn device_memory_is_sent_received_and_flushed() {
    let mut ends = connect(&[]);
    let [host, device] = [MemoryKind::HOST, MemoryKind::DEVICE];
    for kinds in [[device, device], [host, device], [device, host]] {
        [0, 1, 4000, 50_000].into_iter().for_each(|size| carry(&mut ends, size, kinds));
    }
}

#[test]
fn a_dma_buf_that_the_adapter_cannot_take_is_named() {
    let [mut end, _peer] = connect(&[]);
    let mut bytes = [0; 8];
    let file = tempfile::tempfile().unwrap();
    let mut buffer = unregistered(&mut bytes, MemoryKind::DMA_BUF);
    // SAFETY: the bytes outlive the failed send.
    let error = unsafe {
        buffer.key = end
            .register_dma_buf(buffer, DmaBuf { descriptor: file.as_raw_fd(), offset: 0 })
            .unwrap();
        end.post_send(buffer).unwrap_err()
    };
    assert!(error.contains("cannot register 8 bytes of dma-buf memory"), "{error}");
}

#[test]
fn a_forked_child_takes_nothing_from_its_parent() {
    let mut ends = connect(&[]);
    let room = post(&mut ends[1], vec![7; 200_000], MemoryKind::HOST, false);
    // SAFETY: no other thread is at work, and nothing has been sent into the room yet.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            let first = room.address.read_volatile();
            drop(ends);
            libc::_exit(first.into());
        }
        // Pages that were still shared with the child would now move away from the adapter.
        room.address.write_bytes(0, room.size);
        let mut status = 0;
        assert_eq!(libc::waitpid(child, &mut status, 0), child);
        assert!(libc::WIFEXITED(status) && libc::WEXITSTATUS(status) == 7, "{status:#x}");
    }
    deliver(&mut ends, MemoryKind::HOST, room);
}

#[test]
fn settings_reach_the_queue_pairs_and_the_wire() {
    let ip = i32::from((libc::ETH_P_IP as u16).to_be());
    // SAFETY: the descriptor is new.
    let mut tap = unsafe { File::from_raw_fd(libc::socket(libc::AF_PACKET, libc::SOCK_DGRAM, ip)) };
    let mut ends = connect(&[("IB_QPS_PER_CONNECTION", "3"), ("IB_TC", "0x68"), ("IB_SL", "3")]);
    let pairs = run("rdma resource show qp link left0/1");
    assert_eq!(pairs.matches("type RC state RTS").count(), 3, "{pairs}");
    carry(&mut ends, 100_000, [MemoryKind::HOST; 2]);

    let mut header = [0; 20];
    while header[9] != libc::IPPROTO_UDP as u8 {
        tap.read_exact(&mut header).unwrap();
    }
    assert_eq!((header[1], &header[12..]), (0x68, &[10, 0, 0, 1, 10, 0, 0, 2][..]));
}

#[test]
fn both_ends_of_a_silent_rail_name_the_ports_the_status_and_what_to_check() {
    let [mut left, mut right] = connect(&[("IB_TIMEOUT", SHORT_TIMEOUT)]);
    let _repair = RestoreRails;
    Cut::Silent(0).make();
    post(&mut left, vec![0; 50_000], MemoryKind::HOST, true);
    post(&mut right, vec![0; 8], MemoryKind::HOST, false);
    let errors = [
        until(|| left.poll_send().err().into_option()),
        until(|| right.poll_receive().err().into_option()),
    ];
    let ports = [
        "left0 port 1 at GID 1 = 10.0.0.1 (RoCE v2)",
        "right0 port 1 at GID 1 = 10.0.0.2 (RoCE v2)",
    ];
    for (side, error) in errors.iter().enumerate() {
        let own = ports[side];
        let peer = ports[1 - side];
        let start =
            format!("{own}, to {peer} on host 127.0.0.1: completion status 12 (retries exceeded)");
        assert!(
            error.contains(&start) && error.contains("Check that the peer is alive"),
            "{error}"
        );
    }
}

/// Both ends would otherwise wait for ever, since `IB_TIMEOUT` is 0.
#[test]
fn a_port_that_goes_down_is_named() {
    let [mut left, _right] = connect(&[("IB_TIMEOUT", "0")]);
    let _repair = RestoreRails;
    post(&mut left, vec![0; 8], MemoryKind::HOST, false);
    Cut::Unplugged(0).make();
    let error = until(|| left.poll_receive().err().into_option());
    assert!(error.starts_with("left0 port 1") && error.contains("port went down"), "{error}");
}

#[test]
fn a_connection_outlasts_a_port_that_is_back_before_it_is_polled() {
    let mut ends = connect(&[("IB_TIMEOUT", SHORT_TIMEOUT)]);
    Cut::Unplugged(0).make();
    drop(RestoreRails);
    let room = post(&mut ends[1], vec![0; 50_000], MemoryKind::HOST, false);
    thread::sleep(Duration::from_millis(200));
    (0..100).for_each(|_| assert!(ends[1].poll_receive().unwrap().is_none()));
    deliver(&mut ends, MemoryKind::HOST, room);
}

/// While every packet is lost, the kernel cannot resolve the peer's Ethernet address.
#[test]
fn connecting_a_queue_pair_is_retried_after_a_timeout() {
    let repair = RestoreRails;
    Cut::Silent(0).make();
    run("ip neighbour flush all");
    let (mut left, mut listener) = dial(&[("IB_MQP_RETRY_CNT", "0")]);
    let error = accept(&mut left, &mut listener).map(drop).unwrap_err();
    assert!(error.contains("cannot set up a queue pair: Connection timed out"), "{error}");

    let (mut left, mut listener) = dial(&[]);
    let mut right = accept(&mut left, &mut listener).unwrap();
    assert!(!right.ready().unwrap());
    drop(repair);
    until(|| (left.ready().unwrap() & right.ready().unwrap()).then_some(()));
    carry(&mut [left, right], 50_000, [MemoryKind::HOST; 2]);
}

/// As the kernel does for a file that is mapped for writing, it refuses a range that has a page
/// that cannot be accessed.
#[test]
fn memory_that_the_kernel_refuses_to_pin_is_copied() {
    const SIZE: usize = 1 << 17;
    let mut ends = connect(&[]);
    // SAFETY: the pages are new, and are never unmapped. Only the first half is posted.
    let room = unsafe {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        let start = mm::mmap_anonymous(ptr::null_mut(), 2 * SIZE, access, MapFlags::PRIVATE);
        let address = start.unwrap().cast::<u8>();
        mm::mprotect(address.add(SIZE).cast(), SIZE, MprotectFlags::empty()).unwrap();
        let whole = NetBuffer { address, size: 2 * SIZE, kind: MemoryKind::HOST, key: 0 };
        let room = NetBuffer { size: SIZE, key: ends[1].register(whole).unwrap(), ..whole };
        ends[1].post_receive(room).unwrap();
        room
    };
    deliver(&mut ends, MemoryKind::HOST, room);
    let regions = run("rdma resource show mr dev right0");
    assert!(regions.contains("mrlen") && !regions.contains(&format!("mrlen {} ", 2 * SIZE)));
}
