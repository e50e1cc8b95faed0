//! The paths across networks between two ranks, which each works out from their cards.

use serde::{Deserialize, Serialize};

use crate::NetPart;

/// The most rails of one network that a link uses.
const RAILS: usize = 32;

/// Some of the paths between two ranks, as a bit for each.
pub(super) type PathSet = u128;

/// The set of these paths.
pub(super) fn set_of(paths: impl IntoIterator<Item = usize>) -> PathSet {
    paths.into_iter().fold(0, |set, path| set | 1 << path)
}

pub(super) fn members(set: PathSet) -> impl Iterator<Item = usize> {
    (0..PathSet::BITS as usize).filter(move |path| set >> path & 1 == 1)
}

/// What a rank's card says of one of its networks.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Offering {
    name: String,
    rails: usize,
    turn: usize,
}

impl Offering {
    pub(super) fn of(net: &NetPart) -> Self {
        Self { name: net.name.clone(), rails: net.rails.len(), turn: net.turn }
    }

    fn rails(&self) -> usize {
        self.rails.clamp(1, RAILS)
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
pub(super) struct Course {
    pub(super) net: usize,
    pub(super) paths: Vec<usize>,
}

impl Paths {
    /// Where the ranks order their networks differently, the word of the one that `leads` stands.
    pub(super) fn between(own: &[Offering], theirs: &[Offering], leads: bool) -> Self {
        let position = |peer: &Offering| own.iter().position(|net| net.name == peer.name);
        let mut shared: Vec<_> = theirs.iter().filter_map(|p| Some((position(p)?, p))).collect();
        if leads {
            shared.sort_unstable_by_key(|(net, _)| *net);
        }
        let paths = shared.into_iter().flat_map(|(net, peer)| {
            let (mine, their) = (own[net].rails(), peer.rails());
            // Hosts with as many rails are likely to be cabled alike, so like is paired with like.
            let turn = if leads || mine != their { own[net].turn } else { peer.turn } % mine;
            let width = mine.min(their);
            (0..mine.max(their)).map(move |index| Path { net, rail: (turn + index) % mine, width })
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

    /// The best course that avoids the `lost` paths: what is left of the first network that has any.
    pub(super) fn course(&self, lost: PathSet) -> Option<Course> {
        let Path { net, width, .. } = self.0[members(self.all(|_| true) & !lost).next()?];
        let paths = members(self.all(|path| path.net == net) & !lost).take(width).collect();
        Some(Course { net, paths })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::seeded;

    fn offering(name: &str, (rails, turn): (usize, usize)) -> Offering {
        Offering { name: name.into(), rails, turn }
    }

    /// The rails of the course on either side, given each side's count of rails and turn.
    fn rails(leader: (usize, usize), other: (usize, usize), lost: PathSet) -> [Vec<usize>; 2] {
        let [leader, other] = [leader, other].map(|side| [offering("a", side)]);
        [Paths::between(&leader, &other, true), Paths::between(&other, &leader, false)].map(|all| {
            let course = all.course(lost).into_iter().flat_map(|course| course.paths);
            course.map(|path| all.get(path).rail).collect()
        })
    }

    #[test]
    fn like_rails_pair_from_the_leaders_turn() {
        assert_eq!(rails((2, 3), (2, 0), 0), [[1, 0], [1, 0]]);
        assert_eq!(rails((8, 6), (4, 0), 0)[0], [6, 7, 0, 1]);
    }

    #[test]
    fn the_rails_that_remain_serve_together() {
        assert_eq!(rails((4, 0), (4, 0), 0b0010), [[0, 2, 3], [0, 2, 3]]);
        assert_eq!(rails((2, 0), (2, 0), 0b11), [[0; 0], []]);
    }

    #[test]
    fn ranks_with_fewer_rails_meet_each_of_the_others() {
        let courses = [0, 0b1, 0b11].map(|lost| rails((1, 0), (3, 1), lost));
        assert_eq!(courses, [[[0], [1]], [[0], [2]], [[0], [0]]]);
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn any_card_gives_both_ranks_like_courses(
            sides in [(0..70_usize, any::<usize>()), (0..70_usize, any::<usize>())],
            lost: u64,
        ) {
            let leader = [offering("a", sides[0]), offering("b", (1, 0))];
            let other = [offering("b", (1, 0)), offering("a", sides[1])];
            let [mine, theirs] = [(&leader, &other, true), (&other, &leader, false)].map(|side| {
                let course = Paths::between(side.0, side.1, side.2).course(lost.into());
                course.map(|course| (side.0[course.net].name.clone(), course.paths))
            });
            prop_assert_eq!(mine, theirs);
        }
    }
}
