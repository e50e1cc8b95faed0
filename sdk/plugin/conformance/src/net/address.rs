//! The rule `net.address`, for mistakes that show only between hosts or to an intruder.

use std::{
    collections::BTreeSet,
    fs,
    net::{Ipv4Addr, SocketAddr},
    os::fd::BorrowedFd,
};

use oxccl_abi::PluginBox;
use rustix::net::getsockname;

use super::{flow::TrafficSpec, link::TestNet};
use crate::{
    host,
    worker::{TestContext, explain_failures, fail},
};

/// The wildcard addresses to which this process has bound a port.
fn wildcard_sockets() -> BTreeSet<SocketAddr> {
    let entries = fs::read_dir("/proc/self/fd")
        .unwrap_or_else(|error| fail(format!("cannot list /proc/self/fd: {error}")));
    let address_of = |entry: fs::DirEntry| {
        let number = entry.file_name().to_str()?.parse().ok()?;
        // SAFETY: the descriptor is only asked for its address, which fails if it has been closed.
        SocketAddr::try_from(getsockname(unsafe { BorrowedFd::borrow_raw(number) }).ok()?).ok()
    };
    let addresses = entries.flatten().filter_map(address_of);
    addresses.filter(|it| it.ip().to_canonical().is_unspecified() && it.port() != 0).collect()
}

pub(super) fn check(context: &TestContext) {
    let inherited = wildcard_sockets();
    let ensure_no_wildcard = || {
        if let Some(address) = wildcard_sockets().difference(&inherited).next() {
            fail(format!(
                "it binds {address}, which other hosts can reach even in a job on one host; bind \
                 `Host::address`"
            ));
        }
    };
    // Linux takes 0.0.0.0 for 127.0.0.1, or for the caller's own address. So with an address for
    // each side that is neither, a listener that announces 0.0.0.0 cannot be reached.
    let own = Ipv4Addr::new(127, 0, 0, 2 + context.side as u8);
    let start = |plugin: &PluginBox, host| plugin.net(host::with_address(host, own.into()));
    let network = TestNet::of(context, context.start(start));
    let ends = network.arrange(0);
    ensure_no_wildcard();
    context.barrier();

    explain_failures(
        "when `Host::address` is not 127.0.0.1. A listener must announce that address, and not \
         0.0.0.0",
    );
    let mut link = network.join(ends);
    link.each_way(&TrafficSpec::new(&[100], 1, 1));
    explain_failures("");
    ensure_no_wildcard();
    context.barrier();
}
