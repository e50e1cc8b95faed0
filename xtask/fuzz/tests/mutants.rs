//! Each target's properties, on seeded mutations of its inputs.

use proptest::{collection::vec, prelude::*, sample::Index};

/// Cuts some bytes out at a place, and puts in some from another place, and one more.
type Edit = (Index, usize, Index, usize, Option<u8>);

fn mutate(seed: &[u8], edits: &[Edit]) -> Vec<u8> {
    let mut bytes = seed.to_vec();
    for (at, cut, from, copied, extra) in edits {
        let at = at.index(bytes.len() + 1);
        let from = from.index(seed.len());
        let pasted = seed[from..].iter().take(*copied).chain(extra).copied();
        bytes.splice(at..bytes.len().min(at + cut), pasted);
    }
    bytes
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(400))]

    #[test]
    fn no_parser_misbehaves(
        edits in vec((any::<Index>(), 0..6_usize, any::<Index>(), 0..6_usize, any::<Option<u8>>()), 0..4),
        noise in vec(any::<u8>(), 0..200),
    ) {
        for target in oxccl_fuzz::targets() {
            (target.run)(&noise);
            target.seeds.iter().for_each(|seed| (target.run)(&mutate(seed, &edits)));
        }
    }
}
