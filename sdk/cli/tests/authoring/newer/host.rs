//! A host of a release to come, whose interface has been appended to. It loads the plugins that it
//! is given, uses what is new on them, and prints what happens.

use std::{env, path::Path};

use abi_stable::{
    library::LibHeader,
    sabi_trait::TD_Opaque,
    std_types::{RArc, RNone, ROption, RStr, RString},
};
use oxccl_abi::*;
use oxccl_loader::Loaded;

#[derive(Clone)]
struct Quiet;

impl Host for Quiet {
    fn setting(&self, _name: RStr<'_>) -> ROption<RString> {
        RNone
    }

    fn address(&self) -> ROption<RString> {
        RNone
    }

    fn log(&self, _level: LogLevel, _text: RStr<'_>) {}
}

/// The module's new field, in a file that the loader has accepted.
fn field(path: &Path) -> Option<u32> {
    let library = oxccl_os::open_library(path).unwrap();
    // SAFETY: the loader has checked this entry, and keeps its file loaded.
    let module: ModuleRef = unsafe {
        let header = *library.get::<&LibHeader>(ENTRY_SYMBOL.as_bytes()).unwrap();
        header.init_root_module_with_unchecked_layout().unwrap()
    };
    module.appended()
}

fn use_net(net: NetBox) {
    let mut listener = net.listen(0).unwrap();
    let mut near = net.connect(0, listener.address().unwrap().as_rslice()).unwrap();
    let mut far = listener.accept().unwrap().unwrap();
    let mut sent = [1, 2, 3];
    let mut received = [0; 3];
    let buffer = |address| NetBuffer { address, size: 3, kind: MemoryKind::HOST, key: 0 };
    // SAFETY: both transfers complete below.
    unsafe {
        near.post_send(buffer(sent.as_mut_ptr())).unwrap();
        far.post_receive(buffer(received.as_mut_ptr())).unwrap();
    }
    assert_eq!((near.poll_send().unwrap(), far.poll_receive().unwrap().unwrap()), (1, 3));
    let a = net.appended();
    let b = listener.appended();
    let c = far.appended();
    println!("  net's {a}, listener's {b}, connection's {c}, message {received:?}");
}

fn use_algorithm(algorithm: &AlgorithmBox) {
    let mut calls = [Call::new(Collective::ALL_REDUCE, DataType::F32, 1); 4];
    calls[1].collective = Collective::APPENDED;
    calls[2].data_type = DataType::APPENDED;
    calls[3].op = ReduceOp::APPENDED;
    let serves =
        calls.map(|call| algorithm.cost(&call, &Facts::new(&[0, 0], true)).unwrap().is_some());
    println!("  algorithm's {}, serves {serves:?}", algorithm.appended());
}

fn main() {
    let host = || HostArc::from_ptr(RArc::new(Quiet), TD_Opaque);
    for path in env::args_os().skip(1) {
        let plugin = Loaded::open(path.as_ref()).unwrap().plugin;
        let name = plugin.name();
        let field = field(path.as_ref());
        let method = plugin.appended();
        let kind = plugin.provides(PluginKind::APPENDED);
        println!("{name}: field {field:?}, plugin's method {method}, new kind {kind}");
        match plugin.provides(PluginKind::NET) {
            true => use_net(plugin.net(host()).unwrap()),
            false => use_algorithm(&plugin.algorithms(host()).unwrap()[0]),
        }
    }
}
