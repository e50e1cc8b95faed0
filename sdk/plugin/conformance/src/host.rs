//! The `Host`s that the check gives a plugin.

use std::{
    collections::HashMap,
    env,
    io::{self, Write},
    net::{IpAddr, Ipv4Addr},
};

use abi_stable::{
    sabi_trait::TD_Opaque,
    std_types::{RArc, ROption, RStr, RString},
};
use oxccl_abi::{Host, HostArc, LogLevel};

#[derive(Clone)]
struct TestHost(HashMap<String, String>);

impl Host for TestHost {
    fn setting(&self, name: RStr<'_>) -> ROption<RString> {
        let set = self.0.get(name.as_str()).cloned();
        set.or_else(|| env::var(format!("OXCCL_{name}")).ok()).map(Into::into).into()
    }

    fn address(&self) -> ROption<RString> {
        ROption::RSome(Ipv4Addr::LOCALHOST.to_string().into())
    }

    fn log(&self, level: LogLevel, text: RStr<'_>) {
        if level == LogLevel::WARN {
            let _ = writeln!(io::stderr(), "the plugin warns: {text}");
        }
    }
}

/// A host whose `settings` override the environment's.
pub(crate) fn new(settings: HashMap<String, String>) -> HostArc {
    HostArc::from_ptr(RArc::new(TestHost(settings)), TD_Opaque)
}

#[derive(Clone)]
struct Readdressed(HostArc, IpAddr);

impl Host for Readdressed {
    fn setting(&self, name: RStr<'_>) -> ROption<RString> {
        self.0.setting(name)
    }

    fn address(&self) -> ROption<RString> {
        ROption::RSome(self.1.to_string().into())
    }

    fn log(&self, level: LogLevel, text: RStr<'_>) {
        self.0.log(level, text);
    }
}

/// The same host, for a rank that the others reach at `address`.
pub(crate) fn with_address(host: HostArc, address: IpAddr) -> HostArc {
    HostArc::from_ptr(RArc::new(Readdressed(host, address)), TD_Opaque)
}
