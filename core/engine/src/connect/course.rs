//! The ways across networks that two ranks try, which each works out from their cards.

use serde::{Deserialize, Serialize};

use crate::NetPart;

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
}

/// A network, and the rails of it that a link uses. The peer's course has as many.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Course {
    /// A position in this rank's networks.
    pub(super) net: usize,
    /// Positions in that network's rails.
    pub(super) rails: Vec<usize>,
}

/// The courses between two ranks, in the order to try them: for each network that both have, all
/// the rails that they can pair, and then each alone. Both must rank them alike, so where they
/// differ the word of the one that `leads` stands.
pub(super) fn courses(own: &[Offering], theirs: &[Offering], leads: bool) -> Vec<Course> {
    let position = |peer: &Offering| own.iter().position(|net| net.name == peer.name);
    let mut shared: Vec<_> = theirs.iter().filter_map(|p| Some((position(p)?, p))).collect();
    if leads {
        shared.sort_unstable_by_key(|(net, _)| *net);
    }
    let mut courses = Vec::new();
    for (net, peer) in shared {
        let own = &own[net];
        // Hosts with as many rails are likely to be cabled alike, so like is paired with like.
        let turn = if leads || own.rails != peer.rails { own.turn } else { peer.turn };
        let rail = |index| (turn + index) % own.rails;
        let together = own.rails.min(peer.rails);
        if together > 1 {
            courses.push(Course { net, rails: (0..together).map(rail).collect() });
        }
        let alone = |index| Course { net, rails: vec![rail(index)] };
        courses.extend((0..own.rails.max(peer.rails)).map(alone));
    }
    courses
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The rails of each course on either side, given each side's count of rails and turn.
    fn rails(leader: (usize, usize), other: (usize, usize)) -> [Vec<Vec<usize>>; 2] {
        let [leader, other] =
            [leader, other].map(|(rails, turn)| [Offering { name: "a".into(), rails, turn }]);
        [courses(&leader, &other, true), courses(&other, &leader, false)]
            .map(|courses| courses.into_iter().map(|course| course.rails).collect())
    }

    #[test]
    fn like_rails_pair_from_the_leaders_turn() {
        let expected = vec![vec![1, 0], vec![1], vec![0]];
        assert_eq!(rails((2, 3), (2, 0)), [expected.clone(), expected]);
        assert_eq!(rails((8, 6), (4, 0))[0][0], [6, 7, 0, 1]);
    }

    #[test]
    fn ranks_with_fewer_rails_meet_each_of_the_others() {
        assert_eq!(rails((1, 0), (3, 1)), [[[0], [0], [0]], [[1], [2], [0]]]);
        assert_eq!(rails((1, 5), (1, 2)), [[[0]], [[0]]]);
    }
}
