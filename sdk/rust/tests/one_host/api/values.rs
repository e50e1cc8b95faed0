//! Collectives on serde values.

use oxccl::ErrorKind;
use serde::{Deserialize, Serialize, Serializer, ser::Error};

use crate::{
    common,
    support::{assert_fails, assert_usable, on_each_transport},
};

fn text(rank: usize, len: usize) -> String {
    (0..len).map(|i| char::from(b'a' + ((rank + i) % 26) as u8)).collect()
}

#[test]
fn values_of_every_size_arrive() {
    on_each_transport(3, |world| {
        for len in (0..40).chain([5000, 400_000]) {
            let root = len % 3;
            let of = |rank: usize| text(rank, len * rank);
            let mine = of(world.rank());
            let is_root = world.rank() == root;
            let offered = is_root.then(|| text(root, len));
            assert!(world.broadcast_value(offered.as_ref(), root).unwrap() == text(root, len));
            let all = is_root.then(|| vec![of(0), of(1), of(2)]);
            assert!(world.gather_values(&mine, root).unwrap() == all);
            let joined = world.reduce_values(&mine, |a, b| a + "," + &b, root).unwrap();
            assert!(joined == all.map(|all| all.join(",")));
        }
    });
}

#[test]
fn a_root_of_many_ranks_gets_every_value() {
    common::threads(&common::config(), 17, |world| {
        let all =
            (world.rank() == 16).then(|| Vec::from_iter((0..17).map(|rank| vec![rank; 2 * rank])));
        assert_eq!(world.gather_values(&vec![world.rank(); 2 * world.rank()], 16).unwrap(), all);
    });
}

/// Cannot be serialised if it is empty.
#[derive(Debug, Deserialize)]
struct NonEmpty(String);

impl Serialize for NonEmpty {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if self.0.is_empty() {
            return Err(S::Error::custom("it is empty, and so there is nothing to write"));
        }
        self.0.serialize(serializer)
    }
}

#[test]
fn a_value_that_cannot_be_serialised_fails_where_it_is_wanted() {
    on_each_transport(3, |world| {
        let mine = NonEmpty(text(0, [50, 0, 100_000][world.rank()]));
        let words = ["rank 1's value cannot be serialised", "there is nothing to write"];
        let error = assert_fails(world.broadcast_value(Some(&mine), 1), ErrorKind::Value, &words);
        assert_eq!(error.rank(), Some(1));
        let gathered = world.gather_values(&mine, 0);
        if world.rank() == 2 {
            assert!(gathered.unwrap().is_none());
        } else {
            assert_fails(gathered, ErrorKind::Value, &words);
        }
        assert_usable(&world);
    });
}

#[test]
fn a_value_of_another_type_fails_where_it_is_read() {
    on_each_transport(2, |world| {
        let long = text(0, 100);
        if world.rank() == 0 {
            assert_eq!(world.broadcast_value(Some(&long), 0).unwrap(), long);
            assert_eq!(world.gather_values(&long, 1).unwrap(), None);
        } else {
            let words = ["rank 0's value is not a valid u64"];
            assert_fails(world.broadcast_value::<u64>(None, 0), ErrorKind::Value, &words);
            assert_fails(world.gather_values(&1_u64, 1), ErrorKind::Value, &words);
        }
        assert_usable(&world);
    });
}
