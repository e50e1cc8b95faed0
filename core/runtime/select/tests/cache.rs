//! What the cache of plans tells apart, and what it keeps.

use oxccl_abi::{Call, Collective, DataType, ReduceOp};
use oxccl_select::{CachedPlan, Label, PlanCache};

struct Weight(usize);

impl CachedPlan for Weight {
    const MAX_WEIGHT: usize = 1000;

    fn weight(&self) -> usize {
        self.0
    }
}

fn reduce(count: usize) -> Call<'static> {
    Call::new(Collective::REDUCE, DataType::F32, count)
}

/// Selects `call`, and says whether its value had to be made.
fn misses(cache: &mut PlanCache<Weight>, call: &Call<'_>, weight: usize) -> bool {
    let mut is_made = false;
    let make = || {
        is_made = true;
        Ok::<_, ()>(Weight(weight))
    };
    assert_eq!(cache.select(call, Label::default(), make).unwrap().0, weight);
    is_made
}

#[test]
fn calls_that_differ_in_anything_have_their_own_values() {
    let changes: [fn(&mut Call<'_>); 8] = [
        |_| {},
        |call| call.collective = Collective::BROADCAST,
        |call| call.data_type = DataType::I32,
        |call| call.op = ReduceOp::MAX,
        |call| call.in_place = true,
        |call| call.element_size = 8,
        |call| call.root = 1,
        |call| call.count = 2,
    ];
    let changed = changes.map(|change| {
        let mut call = reduce(1);
        change(&mut call);
        call
    });
    let uneven = Call::new(Collective::ALL_TO_ALL_V, DataType::F32, 1);
    let counts = [([1, 2], [1, 2]), ([2, 1], [1, 2]), ([1, 2], [2, 1])];
    let counted = counts.iter().map(|(input, output)| uneven.with_counts(input, output));
    let calls = Vec::from_iter(changed.into_iter().chain(counted));
    let mut cache = PlanCache::default();
    for is_first in [true, false] {
        for (weight, call) in calls.iter().enumerate() {
            assert_eq!(misses(&mut cache, call, weight), is_first, "{call:?}");
        }
    }
}

#[test]
fn a_full_cache_drops_only_what_was_least_recently_used() {
    // The first reaches the limit on weight, and the second the limit on calls.
    for (weight, room) in [(100, 10), (1, 256)] {
        let mut cache = PlanCache::default();
        let mut misses = |count| misses(&mut cache, &reduce(count), weight);
        assert!((0..room).all(&mut misses));
        assert!(!misses(0) && misses(room));
        assert!(!(2..=room).chain([0]).any(&mut misses));
        assert!(misses(1));
    }
}

#[test]
fn a_value_that_cannot_be_made_leaves_the_cache_as_it_was() {
    let mut cache = PlanCache::default();
    assert!(misses(&mut cache, &reduce(1), 1000));
    assert_eq!(
        cache.select(&reduce(2), Label::default(), || Err("no plan")).err(),
        Some("no plan")
    );
    assert_eq!(cache.current().map(|value| value.0), Some(1000));
    assert!(!misses(&mut cache, &reduce(1), 1000));
}
