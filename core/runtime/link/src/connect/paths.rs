//! The network paths between two ranks. Each rank computes the same list from both ranks'
//! [`NetInfo`].

use serde::{Deserialize, Serialize};

use crate::Network;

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
    rails: usize,
    first_rail: usize,
}

impl NetInfo {
    pub(super) fn of(net: &Network) -> Self {
        Self { name: net.name.clone(), rails: net.rails.len(), first_rail: net.first_rail }
    }

    fn rails(&self) -> usize {
        self.rails.clamp(1, MAX_RAILS)
    }
}

/// One of this rank's rails, paired with one of the peer's.
#[derive(Clone, Copy, Debug)]
pub(super) struct Path {
    /// A position in this rank's networks, and one in that network's rails.
    pub(super) net: usize,
    pub(super) rail: usize,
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
    pub(super) paths: Vec<usize>,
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
            let mine = own[net].rails();
            let their = peer.rails();
            // Hosts with equally many rails are likely to be cabled alike, so rail i pairs with
            // rail i.
            let first_rail =
                if leads || mine != their { own[net].first_rail } else { peer.first_rail } % mine;
            let width = mine.min(their);
            (0..mine.max(their)).map(move |index| Path {
                net,
                rail: (first_rail + index) % mine,
                width,
            })
        });
        Self(paths.take(PathSet::BITS as usize).collect())
    }

    pub(super) fn get(&self, path: usize) -> Path {
        self.0[path]
    }

    /// The paths that pass a test.
    pub(super) fn all(&self, test: impl Fn(Path) -> bool) -> PathSet {
        set_of((0..self.0.len()).filter(|&path| test(self.0[path])))
    }

    /// The best paths that are not `lost`: what is left of the first network that has any.
    pub(super) fn active_paths(&self, lost: PathSet) -> Option<ActivePaths> {
        let Path { net, width, .. } = self.0[paths_in(self.all(|_| true) & !lost).next()?];
        let paths = paths_in(self.all(|path| path.net == net) & !lost).take(width).collect();
        Some(ActivePaths { net, paths })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::seeded;

    fn net_info(name: &str, (rails, first_rail): (usize, usize)) -> NetInfo {
        NetInfo { name: name.into(), rails, first_rail }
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
