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
            let received = NetBuffer { size: 100, ..to };
            assert!(!receiver.flush(received).unwrap());
            assert_eq!(to.address.read(), 0);
            until(|| receiver.flush(received).unwrap().then_some(()));
        }
        drop((sender, receiver));
        assert_eq!(room[..], [[7; 100], [0; 100]].concat());
        assert_eq!(plugin.count("mock_dma_bufs"), if kind == Kind::DMA_BUF { 2 } else { 0 });
    }
}

#[test]
fn sizes_that_the_plugin_cannot_take_are_refused() {
    for (version, size, why) in [(8, 1 << 31, "of 1073741824"), (9, 101 << 20, "of 104857600")] {
        let plugin = CPlugin::mock(version, &[]);
        let [mut sender, _receiver] = connect(&start(&plugin));
        let huge = NetBuffer { size, ..buffer(&mut [], MemoryKind::HOST) };
        // SAFETY: it is refused before the memory is touched.
        let error = unsafe { sender.post_send(huge) }.unwrap_err();
        assert!(error.contains(why), "{error}");
    }
    let plugin = CPlugin::mock(7, &[]);
    let [mut sender, _receiver] = connect(&start(&plugin));
    let huge = NetBuffer { size: 1 << 31, ..buffer(&mut [], MemoryKind::HOST) };
    // SAFETY: as above.
    assert!(unsafe { sender.register(huge) }.unwrap_err().contains("cannot express 2147483648"));
}

#[test]
fn a_plugin_that_gives_the_buffers_size_for_the_messages_is_refused() {
    let plugin = CPlugin::mock(8, &["GIVES_ROOM"]);
    let net = start(&plugin);
    let mut listener = net.listen(0).unwrap();
    let _sender = net.connect(0, listener.address().unwrap()[..].into()).unwrap();
    let error = until(|| listener.accept().into_result().err());
    assert!(error.contains("not of a receive"), "{error}");
}

#[test]
fn a_listener_that_nobody_came_to_is_closed_though_its_accept_blocks() {
    let plugin = CPlugin::mock(12, &["BLOCKS"]);
    let net = start(&plugin);
    let lonely: Vec<_> = (0..5).map(|_| net.listen(0).unwrap()).collect();
    // These come after the others, so by now a thread is blocked for each of those.
    drop(connect(&net));
    drop((lonely, net));
    plugin.assert_settles("mock_open", 0);
    plugin.assert_settles("mock_contexts", 0);
}
