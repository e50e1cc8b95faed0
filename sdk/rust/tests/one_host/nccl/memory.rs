//! What collectives on host memory do not reach, tried on the network itself.

use std::{
    fs::File,
    os::fd::AsRawFd,
    thread,
    time::{Duration, Instant},
};

use abi_stable::{
    sabi_trait::TD_Opaque,
    std_types::{RArc, ROption, RStr, RString},
};
use oxccl_abi::{ConnectionBox, DmaBuf, Host, HostArc, LogLevel, MemoryKind, NetBox, NetBuffer};
use oxccl_loader::Loaded;

use super::{CPlugin, VERSIONS};

#[derive(Clone)]
struct PluginNameSetting(RString);

impl Host for PluginNameSetting {
    fn setting(&self, name: RStr<'_>) -> ROption<RString> {
        (name == "NET_PLUGIN").then(|| self.0.clone()).into()
    }

    fn address(&self) -> ROption<RString> {
        ROption::RNone
    }

    fn log(&self, _: LogLevel, _: RStr<'_>) {}
}

fn start(plugin: &CPlugin) -> NetBox {
    let host = PluginNameSetting(plugin.file.to_str().unwrap().into());
    let loaded = Loaded::linked(&oxccl_nccl_net::ENTRY).unwrap();
    loaded.plugin.net(HostArc::from_ptr(RArc::new(host), TD_Opaque)).unwrap()
}

fn until<T>(mut poll: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        match poll() {
            Some(value) => return value,
            None => assert!(start.elapsed() < Duration::from_secs(30), "it never happened"),
        }
        thread::yield_now();
    }
}

/// A sender and a receiver.
fn connect(net: &NetBox) -> [ConnectionBox; 2] {
    let mut listener = net.listen(0).unwrap();
    let mut sender = net.connect(0, listener.address().unwrap()[..].into()).unwrap();
    let receiver = until(|| listener.accept().unwrap().into_option());
    until(|| sender.ready().unwrap().then_some(()));
    [sender, receiver]
}

fn buffer(bytes: &mut [u8], kind: MemoryKind) -> NetBuffer {
    NetBuffer { address: bytes.as_mut_ptr(), size: bytes.len(), kind, key: 0 }
}

#[test]
fn device_memory_is_registered_as_such_and_shows_once_flushed() {
    use MemoryKind as Kind;
    let file = File::open("/dev/null").unwrap();
    for (version, kind) in VERSIONS.flat_map(|v| [(v, Kind::DEVICE), (v, Kind::DMA_BUF)]) {
        let plugin = CPlugin::mock(version, &["DEVICES=2"]);
        let net = start(&plugin);
        let devices = net.devices().unwrap();
        assert_eq!(devices[0].memory[..], [Kind::HOST, Kind::DEVICE, Kind::DMA_BUF]);
        assert_eq!(devices[1].memory[..], [Kind::HOST, Kind::DEVICE]);

        let mut message = [7; 100];
        let mut room = [0; 200];
        let mut from = buffer(&mut message, kind);
        let mut to = buffer(&mut room, kind);
        let [mut sender, mut receiver] = connect(&net);
        let source = DmaBuf { descriptor: file.as_raw_fd(), offset: 4096 };
        // SAFETY: the arrays outlive the connections, and are read only between their calls.
        unsafe {
            for (connection, buffer) in [(&mut sender, &mut from), (&mut receiver, &mut to)] {
                buffer.key = match kind {
                    Kind::DMA_BUF => connection.register_dma_buf(*buffer, source).unwrap(),
                    _ => connection.register(*buffer).unwrap(),
                };
            }
            sender.post_send(from).unwrap();
            receiver.post_receive(to).unwrap();
            until(|| (sender.poll_send().unwrap() == 1).then_some(()));
            assert_eq!(until(|| receiver.poll_receive().unwrap().into_option()), 100);
            // The mock shows nothing before a flush, which the proxy has made by now.
            assert_eq!(to.address.read(), 7);
        }
        drop((sender, receiver));
        assert_eq!(room[..], [[7; 100], [0; 100]].concat());
        assert_eq!(plugin.count("mock_dma_bufs"), if kind == Kind::DMA_BUF { 2 } else { 0 });
    }
}

#[test]
fn a_range_that_the_plugins_version_cannot_express_is_refused() {
    let plugin = CPlugin::mock(7, &[]);
    let [mut sender, _receiver] = connect(&start(&plugin));
    let huge = NetBuffer { size: 1 << 31, ..buffer(&mut [], MemoryKind::DEVICE) };
    // SAFETY: it is refused before the memory is touched.
    assert!(unsafe { sender.register(huge) }.unwrap_err().contains("cannot express 2147483648"));
}

#[test]
fn a_message_over_the_plugins_limit_arrives_whole() {
    let plugin = CPlugin::mock(9, &[]);
    let mut message = Vec::from_iter((0..3 << 20).map(|at: usize| (at % 251) as u8));
    let mut room = vec![0; message.len()];
    let [mut sender, mut receiver] = connect(&start(&plugin));
    // SAFETY: the vectors outlive the connections, and are read only once the message is complete.
    unsafe {
        sender.post_send(buffer(&mut message, MemoryKind::HOST)).unwrap();
        receiver.post_receive(buffer(&mut room, MemoryKind::HOST)).unwrap();
    }
    assert_eq!(until(|| receiver.poll_receive().unwrap().into_option()), message.len());
    assert!(room == message);
}

#[test]
fn a_connection_that_is_dropped_in_mid_message_is_closed_with_nothing_in_flight() {
    let plugin = CPlugin::mock(6, &[]);
    let net = start(&plugin);
    let [mut message, mut room] = [(); 2].map(|()| vec![1; 8 << 20]);
    for first_dropped in [0, 1] {
        let mut ends = connect(&net);
        // SAFETY: the vectors outlive the connections, and are never read.
        unsafe {
            ends[0].post_send(buffer(&mut message, MemoryKind::HOST)).unwrap();
            ends[1].post_receive(buffer(&mut room, MemoryKind::HOST)).unwrap();
            ends[1].post_receive(buffer(&mut [], MemoryKind::HOST)).unwrap();
        }
        ends.swap(0, first_dropped);
        drop(ends);
        plugin.assert_settles("mock_open", 0);
    }
    assert_eq!(plugin.count("mock_aborts"), 0);
}

#[test]
fn a_receive_into_device_memory_that_cannot_finish_stops_the_proxy_before_it_is_closed() {
    let plugin = CPlugin::mock(12, &["STALLS=1000"]);
    let net = start(&plugin);
    let (mut message, mut room) = ([7; 2000], [0; 2000]);
    let mut to = buffer(&mut room, MemoryKind::DEVICE);
    let ([mut sender, mut receiver], [mut other, _peer]) = (connect(&net), connect(&net));
    // SAFETY: the arrays outlive the connections, and are never read.
    unsafe {
        to.key = receiver.register(to).unwrap();
        receiver.post_receive(to).unwrap();
        sender.post_send(buffer(&mut message, MemoryKind::HOST)).unwrap();
        plugin.assert_settles("mock_stalled", 1);
        drop(receiver);
        assert_eq!(["mock_aborts", "mock_open"].map(|name| plugin.count(name)), [1, 0]);
        other.post_send(buffer(&mut [], MemoryKind::HOST)).unwrap();
    }
    assert!(other.poll_send().unwrap_err().contains("its proxy has stopped"));
    // The next connection gets a new proxy.
    drop(connect(&net));
    assert_eq!(plugin.count("mock_endpoints"), 2);
}

#[test]
fn a_listener_that_nobody_came_to_is_closed_whether_or_not_its_accept_blocks() {
    for definitions in [&[][..], &["BLOCKS"]] {
        let plugin = CPlugin::mock(12, definitions);
        let net = start(&plugin);
        let mut lonely: Vec<_> = (0..5).map(|_| net.listen(0).unwrap()).collect();
        lonely[..3].iter_mut().for_each(|listener| assert!(listener.accept().unwrap().is_none()));
        // This comes after the others, so by now each `accept` has been called.
        drop((connect(&net), lonely));
        plugin.assert_settles("mock_open", 0);
        drop(net);
        plugin.assert_settles("mock_contexts", 0);
        assert_eq!(plugin.count("mock_aborts"), 0);
    }
}
