//! Every method of every trait crosses the ABI with its arguments, answers, errors and panics.

mod device;
mod mock_host;
mod mock_plugin;

use std::array;

use abi_stable::std_types::{RNone, RSome};
use mock_host::MockHost;
use oxccl_abi::{PluginBox, PluginKind, RegionBox};
use oxccl_sdk::{
    Builder, Call, Collective, DataType, DmaBuf, Facts, Handle, MemoryKind, NetBuffer,
    NetProperties, NetWake,
};

fn handle() -> Handle {
    Handle(array::from_fn(|i| i as u8))
}

fn check_region(host: &MockHost, region: RegionBox, pages: u8) {
    assert_eq!((region.size(), region.handle()), (usize::from(pages) * 4096, Handle([pages; _])));
    // SAFETY: the region is alive, and this is its last byte.
    assert_eq!(unsafe { region.address().add(region.size() - 1).read() }, 7);
    host.drop_in_panic(region);
}

#[test]
fn shm() {
    let (host, shm) = MockHost::start(PluginKind::SHM, PluginBox::shm);
    let handle = handle();
    check_region(&host, host.call("create 8192", || shm.create(8192)), 2);
    check_region(&host, host.call(&format!("attach {handle:?}"), || shm.attach(&handle)), 1);
    host.drop_in_panic(shm);
}

#[test]
fn p2p() {
    let (host, p2p) = MockHost::start(PluginKind::P2P, PluginBox::p2p);
    let handle = handle();
    check_region(&host, host.call("allocate 12288", || p2p.allocate(12288)), 3);
    check_region(&host, host.call(&format!("map {handle:?}"), || p2p.map(&handle)), 1);
    assert_eq!(host.call("export 4294967296 3", || p2p.export(1 << 32, 3)), Handle([9; _]));
    let mut target = [0; 4];
    // SAFETY: the target has room for three bytes.
    let read = || unsafe { p2p.read(&handle, 20, target.as_mut_ptr(), 3) };
    host.call(&format!("read {handle:?} 20"), read);
    assert_eq!(target, [20, 21, 22, 0]);
    host.drop_in_panic(p2p);
}

#[test]
fn algorithm() {
    let (host, mut all) = MockHost::start(PluginKind::ALGORITHM, PluginBox::algorithms);
    let algorithm = all.pop().unwrap();
    assert_eq!((algorithm.name().as_str(), all.len()), ("strings", 0));
    let call = Call::new(Collective::ALL_GATHER_V, DataType::F16, 5).with_counts(&[], &[3, 4, 5]);
    let facts = Facts::new(&[0, 1, 1], false);
    let seen = format!("cost {call:?} {facts:?}");
    assert_eq!(host.call_infallible(&seen, || algorithm.cost(&call, &facts)), RSome(0.25));

    let mut expected = Builder::new(&call, &facts, 2);
    expected.send(expected.input(), 0);
    let seen = format!("plan {call:?} {facts:?} 2");
    assert_eq!(host.call_infallible(&seen, || algorithm.plan(&call, &facts, 2)), expected.build());
    host.drop_in_panic(algorithm);
}

#[test]
fn an_algorithm_that_accepts_every_call_gets_no_scan_unless_it_opts_in() {
    let (_host, all) = MockHost::start(PluginKind::ALGORITHM, PluginBox::algorithms);
    let cost = |collective| {
        all[0].cost(&Call::new(collective, DataType::F32, 5), &Facts::new(&[0, 0], true)).unwrap()
    };
    let collectives = [Collective::ALL_REDUCE, Collective::SCAN, Collective::EXSCAN];
    assert_eq!(collectives.map(cost), [RSome(0.25), RNone, RNone]);
}

#[test]
fn net_and_listener() {
    let (host, net) = MockHost::start(PluginKind::NET, PluginBox::net);
    assert_eq!(
        host.call_infallible("properties", || net.properties()),
        NetProperties { priority: -3, one_way: true, needs_registration: false }
    );
    let [device] = &host.call("devices", || net.devices())[..] else { panic!("not one device") };
    assert_eq!((&*device.name, &*device.pci_path, device.speed), ("wire0", "pci0/b", 400_000));
    assert_eq!(device.memory[..], *MemoryKind::ALL);
    let mut listener = host.call("listen 3", || net.listen(3));
    assert_eq!(host.call("address", || listener.address())[..], [0, 255]);
    host.drop_in_panic(host.call("accept", || listener.accept()).unwrap());
    host.drop_in_panic(listener);
    host.drop_in_panic(net);
}

#[test]
fn connection() {
    let mut bytes = [1, 2, 3];
    let buffer = NetBuffer { address: bytes.as_mut_ptr(), size: 3, kind: MemoryKind::HOST, key: 8 };
    let (host, net) = MockHost::start(PluginKind::NET, PluginBox::net);
    let mut wire = host.call("connect 3 [0, 255]", || net.connect(3, [0, 255][..].into()));
    assert!(!host.call("ready", || wire.ready()));
    // SAFETY: the bytes outlive the connection, and the sends are over before the receive begins.
    unsafe {
        assert_eq!(host.call(&format!("register {buffer:?}"), || wire.register(buffer)), 41);
        let source = DmaBuf { descriptor: 9, offset: 4096 };
        let line = format!("register_dma_buf {buffer:?} {source:?}");
        assert_eq!(host.call(&line, || wire.register_dma_buf(buffer, source)), 42);
        for _ in 0..2 {
            host.call(&format!("post_send {buffer:?} [1, 2, 3]"), || wire.post_send(buffer));
        }
        assert_eq!(host.call("poll_send", || wire.poll_send()), 2);
        host.call(&format!("post_receive {buffer:?}"), || wire.post_receive(buffer));
    }
    assert_eq!(host.call("poll_receive", || wire.poll_receive()), RSome(2));
    assert_eq!(host.call("poll_receive", || wire.poll_receive()), RNone);
    assert!(!host.call(&format!("flush {buffer:?}"), || wire.flush(buffer)));
    host.call("deregister 41", || wire.deregister(41));
    let wake = NetWake { descriptor: 17, writable: true };
    assert_eq!(host.call_infallible("wake true", || wire.wake(true)), RSome(wake));
    host.drop_in_panic(wire);
    assert_eq!(bytes, *b"hi\x03");
}
