//! An active port, as both ends of a connection know it.

use std::{fmt, num::NonZeroU32};

use oxccl_sdk::{Error, Result};
use serde::{Deserialize, Serialize};

use crate::gid::Gid;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Port {
    pub(crate) device: String,
    pub(crate) number: u8,
    pub(crate) fabric: Fabric,
    pub(crate) gid: Gid,
    /// The MTU as a verbs enumeration value, which grows with the size.
    pub(crate) mtu: u32,
    /// The most bytes that one write carries.
    pub(crate) largest: NonZeroU32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Fabric {
    /// Virtual ports share a LID, and so need a GID in each packet as well.
    InfiniBand {
        lid: u16,
        needs_gid: bool,
    },
    Roce,
}

/// How packets find a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct PeerRoute {
    pub(crate) lid: u16,
    pub(crate) by_gid: bool,
}

impl Port {
    /// The route to `peer`. Fails if the two ports are incompatible.
    pub(crate) fn route(&self, peer: &Self) -> Result<PeerRoute> {
        let refuse = |why| Err(Error::new(format!("{self} cannot reach {peer}: {why}")));
        let version = |gid: Gid| (gid.is_roce_v2, gid.is_roce_v2 && gid.is_ipv4());
        match (self.fabric, peer.fabric) {
            (Fabric::InfiniBand { needs_gid: own, .. }, Fabric::InfiniBand { lid, needs_gid }) => {
                // A LID means nothing in another subnet, but the routers know the peer's FLID.
                let is_routed = self.gid.subnet() != peer.gid.subnet();
                let lid = if is_routed && peer.gid.flid() != 0 { peer.gid.flid() } else { lid };
                Ok(PeerRoute { lid, by_gid: own || needs_gid || is_routed })
            }
            (Fabric::Roce, Fabric::Roce) if version(self.gid) == version(peer.gid) => {
                Ok(PeerRoute { lid: 0, by_gid: true })
            }
            (Fabric::Roce, Fabric::Roce) => {
                refuse("their versions of RoCE or IP differ; choose like GIDs with IB_GID_INDEX")
            }
            _ => refuse("one is InfiniBand and one RoCE; choose one kind with IB_HCA"),
        }
    }
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} port {} at ", self.device, self.number)?;
        match self.fabric {
            Fabric::InfiniBand { lid, .. } => write!(f, "LID {lid}"),
            Fabric::Roce => self.gid.fmt(f),
        }
    }
}

/// Megabits a second, from the kernel's text for a port's rate, or 0 if that is unknown.
pub(crate) fn megabits(rate: &str) -> u64 {
    let gigabits = rate.split_once(" Gb/sec").and_then(|(number, _)| number.parse::<f64>().ok());
    (gigabits.unwrap_or(0.0) * 1000.0) as u64
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    pub(crate) fn port(fabric: Fabric, address: &str) -> Port {
        let gid = Gid { index: 1, address: address.parse().unwrap(), is_roce_v2: true };
        Port { device: "mlx5_0".into(), number: 1, fabric, gid, mtu: 5, largest: NonZeroU32::MAX }
    }

    fn infiniband(lid: u16, needs_gid: bool, address: &str) -> Port {
        port(Fabric::InfiniBand { lid, needs_gid }, address)
    }

    #[test]
    fn infiniband_goes_by_lid_alone_within_a_subnet() {
        let own = infiniband(4, false, "fe80::1");
        let route = |peer| own.route(&peer).unwrap();
        assert_eq!(route(infiniband(9, false, "fe80::2")), PeerRoute { lid: 9, by_gid: false });
        assert_eq!(route(infiniband(9, true, "fe80::2")), PeerRoute { lid: 9, by_gid: true });
        assert_eq!(route(infiniband(9, false, "fec0::2")), PeerRoute { lid: 9, by_gid: true });
    }

    #[test]
    fn infiniband_goes_by_flid_only_to_another_subnet() {
        let own = infiniband(4, false, "fec0:0:11:1::1");
        let route = |address| own.route(&infiniband(9, false, address)).unwrap();
        assert_eq!(route("fec0:0:12:1::2"), PeerRoute { lid: 9, by_gid: false });
        assert_eq!(route("fec0:0:22:2::2"), PeerRoute { lid: 0x22, by_gid: true });
    }

    #[test]
    fn unlike_ports_are_refused_by_name() {
        let own = port(Fabric::Roce, "::ffff:192.0.2.1");
        assert!(own.route(&port(Fabric::Roce, "::ffff:198.51.100.1")).unwrap().by_gid);
        let error_text = |peer| own.route(&peer).unwrap_err().to_string();
        assert!(error_text(port(Fabric::Roce, "2001:db8::1")).contains("IB_GID_INDEX"));
        assert_eq!(
            error_text(infiniband(9, false, "fe80::2")),
            "mlx5_0 port 1 at GID 1 = 192.0.2.1 (RoCE v2) cannot reach mlx5_0 port 1 at LID 9: \
             one is InfiniBand and one RoCE; choose one kind with IB_HCA"
        );
    }

    #[test]
    fn rates_are_read() {
        let rates = ["400 Gb/sec (4X NDR)\n", "2.5 Gb/sec (1X SDR)\n", ""];
        assert_eq!(rates.map(megabits), [400_000, 2500, 0]);
    }
}
