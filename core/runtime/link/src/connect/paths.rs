//! The network paths between two ranks. Each rank computes the same list from both ranks'
//! [`NetInfo`].

use serde::{Deserialize, Serialize};

use crate::{Network, Rails};

/// The most rails of one network that a link uses.
const MAX_RAILS: usize = 32;

/// Some of the paths between two ranks, as a bit for each.
pub(super) type PathSet = u128;

/// The set of these paths.
pub(super) fn set_of(paths: impl IntoIterator<Item = usize>) -> PathSet {
    paths.into_iter().fold(0, |set, path| set | 1 << path)
}

pub(super) fn paths_in(set: PathSet) -> impl Iterator<Item = usize> {
    (0..PathSet::BITS as usize).filter(move |path| set >> path & 1 == 1)
}

/// What a rank tells a peer about one of its networks.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct NetInfo {
    name: String,
    rails: Rails,
    /// The name of each of the network's adapters.
    adapters: Vec<String>,
    is_ip: bool,
}

impl NetInfo {
    pub(super) fn of(net: &Network) -> Self {
        let devices = net.net.devices().unwrap_or_default();
        let adapters = devices.into_iter().map(|device| device.name.into()).collect();
        Self { name: net.name.clone(), rails: net.rails.clone(), adapters, is_ip: net.net.is_ip() }
    }
}

/// One of this rank's rails, paired with one of the peer's.
#[derive(Debug)]
pub(super) struct Path {
    /// A position in this rank's networks, and one in that network's adapters.
    pub(super) net: usize,
    pub(super) rail: usize,
    /// The name of the peer's adapter.
    pub(super) peer_adapter: String,
    /// Whether either rank says that the network is an ordinary IP network.
    pub(super) is_ip: bool,
    /// How many of the network's paths are used at once.
    width: usize,
}

/// The paths between two ranks, best first. Both ranks number them alike.
#[derive(Debug, Default)]
pub(super) struct Paths(Vec<Path>);

/// The paths that a link uses at once, which are all of one network.
#[derive(Debug)]
pub(super) struct ActivePaths {
    pub(super) net: usize,
    /// The path of each connection that carries frames.
    pub(super) paths: Vec<usize>,
}

impl ActivePaths {
    pub(super) fn set(&self) -> PathSet {
        set_of(self.paths.iter().copied())
    }

    /// Puts equally many connections on each path, and at least `flows` in all.
    pub(super) fn with_flows(self, flows: usize) -> Self {
        Self { paths: self.paths.repeat(flows.div_ceil(self.paths.len())), ..self }
    }
}

impl Paths {
    /// If the ranks order their networks differently, the order of the rank that `leads` is used.
    pub(super) fn between(own: &[NetInfo], theirs: &[NetInfo], leads: bool) -> Self {
        let position = |peer: &NetInfo| own.iter().position(|net| net.name == peer.name);
        let mut shared: Vec<_> = theirs.iter().filter_map(|p| Some((position(p)?, p))).collect();
        if leads {
            shared.sort_unstable_by_key(|(net, _)| *net);
        }
        let paths = shared.into_iter().flat_map(|(net, peer)| {
            let is_ip = own[net].is_ip || peer.is_ip;
            let names = &peer.adapters;
            let (own, peer) = (&own[net].rails, &peer.rails);
            let adapters = own.toward(peer, leads);
            let peer_adapters = peer.toward(own, !leads);
            let [mine, their] =
                [adapters.len(), peer_adapters.len()].map(|it| it.clamp(1, MAX_RAILS));
            // Hosts with equally many rails are likely to be cabled alike, so rail i pairs with
            // rail i.
            let [first_rail, their_first] = match mine == their {
                true if leads => [own.first % mine; 2],
                true => [peer.first % mine; 2],
                false => [own.first % mine, peer.first % their],
            };
            let width = mine.min(their);
            let peer_adapter = move |index: usize| {
                let position = peer_adapters.get((their_first + index) % their);
                position.and_then(|&position| names.get(position)).cloned().unwrap_or_default()
            };
            (0..mine.max(their)).map(move |index| Path {
                net,
                rail: adapters[(first_rail + index) % mine],
                peer_adapter: peer_adapter(index),
                is_ip,
                width,
            })
        });
        Self(paths.take(PathSet::BITS as usize).collect())
    }

    pub(super) fn get(&self, path: usize) -> &Path {
        &self.0[path]
    }

    /// The paths that pass a test.
    pub(super) fn all(&self, test: impl Fn(&Path) -> bool) -> PathSet {
        set_of((0..self.0.len()).filter(|&path| test(&self.0[path])))
    }

    /// The best paths that are not `lost`: what is left of the first network that has any.
    pub(super) fn active_paths(&self, lost: PathSet) -> Option<ActivePaths> {
        let mut active = self.first_network_of(!lost)?;
        active.paths.truncate(self.0[active.paths[0]].width);
        Some(active)
    }

    /// Those paths of `set` that are on the best network among them.
    pub(super) fn first_network_of(&self, set: PathSet) -> Option<ActivePaths> {
        let net = self.0[paths_in(self.all(|_| true) & set).next()?].net;
        Some(ActivePaths { net, paths: paths_in(self.all(|path| path.net == net) & set).collect() })
    }

    /// For each network on which the link would gain by them, its `lost` paths.
    pub(super) fn worth_regaining(&self, lost: PathSet) -> Vec<PathSet> {
        let mut sets = Vec::new();
        for network in self.0.chunk_by(|a, b| a.net == b.net) {
            let all = self.all(|path| path.net == network[0].net);
            let remaining = (all & !lost).count_ones() as usize;
            sets.extend((remaining < network[0].width).then_some(all & lost));
            if remaining > 0 {
                break;
            }
        }
        sets
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::seeded;

    fn net_info(name: &str, (count, first): (usize, usize)) -> NetInfo {
        let nearest = (0..count.max(1)).collect();
        let rails = Rails { nearest, first, speeds: vec![0; count], may_cross: false };
        let adapters = (0..count).map(|adapter| adapter.to_string()).collect();
        NetInfo { name: name.into(), rails, adapters, is_ip: false }
    }

    /// The active rails on each side, given each side's number of rails and first rail.
    fn rails(leader: (usize, usize), other: (usize, usize), lost: PathSet) -> [Vec<usize>; 2] {
        let [leader, other] = [leader, other].map(|side| [net_info("a", side)]);
        [Paths::between(&leader, &other, true), Paths::between(&other, &leader, false)].map(|all| {
            let active_paths =
                all.active_paths(lost).into_iter().flat_map(|active_paths| active_paths.paths);
            active_paths.map(|path| all.get(path).rail).collect()
        })
    }

    #[test]
    fn equal_rail_counts_pair_from_the_leaders_first_rail() {
        assert_eq!(rails((2, 3), (2, 0), 0), [[1, 0], [1, 0]]);
        assert_eq!(rails((8, 6), (4, 0), 0)[0], [6, 7, 0, 1]);
    }

    #[test]
    fn the_rails_that_remain_serve_together() {
        assert_eq!(rails((4, 0), (4, 0), 0b0010), [[0, 2, 3], [0, 2, 3]]);
        assert_eq!(rails((2, 0), (2, 0), 0b11), [[0; 0], []]);
    }

    #[test]
    fn a_rank_with_fewer_rails_pairs_with_each_rail_of_its_peer() {
        let active_paths = [0, 0b1, 0b11].map(|lost| rails((1, 0), (3, 1), lost));
        assert_eq!(active_paths, [[[0], [1]], [[0], [2]], [[0], [0]]]);
    }

    #[test]
    fn each_rank_knows_the_adapter_at_the_other_end() {
        for sides in [[(2, 3), (2, 0)], [(1, 0), (3, 1)], [(8, 6), (4, 1)]] {
            let [leader, other] = sides.map(|side| [net_info("a", side)]);
            let mine = Paths::between(&leader, &other, true);
            for (mine, theirs) in mine.0.iter().zip(Paths::between(&other, &leader, false).0) {
                assert_eq!(mine.peer_adapter, theirs.rail.to_string());
                assert_eq!(theirs.peer_adapter, mine.rail.to_string());
            }
        }
    }

    #[test]
    fn lost_paths_are_worth_regaining_if_the_link_would_use_them() {
        let nets = |rails| [net_info("a", (rails, 0)), net_info("b", (2, 0))];
        let even = Paths::between(&nets(2), &nets(2), true);
        assert_eq!(even.worth_regaining(0b0101), [0b0001]);
        assert_eq!(even.worth_regaining(0b0111), [0b0011, 0b0100]);
        assert_eq!(Paths::between(&nets(1), &nets(2), true).worth_regaining(0b01), [0; 0]);
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn both_ranks_choose_the_same_paths(
            sides in [(0..70_usize, any::<usize>()), (0..70_usize, any::<usize>())],
            lost: u64,
        ) {
            let leader = [net_info("a", sides[0]), net_info("b", (1, 0))];
            let other = [net_info("b", (1, 0)), net_info("a", sides[1])];
            let [mine, theirs] = [(&leader, &other, true), (&other, &leader, false)].map(|side| {
                let active_paths = Paths::between(side.0, side.1, side.2).active_paths(lost.into());
                active_paths.map(|active_paths| (side.0[active_paths.net].name.clone(), active_paths.paths))
            });
            prop_assert_eq!(mine, theirs);
        }
    }
}
