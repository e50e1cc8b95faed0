//! A value for every position, stored as runs.

use std::{collections::BTreeMap, ops::Range};

/// Maps each position to a value. A run lasts from its key to the next key.
#[derive(Clone, Debug)]
pub struct RangeMap<V>(BTreeMap<usize, V>);

impl<V: Clone + Default> Default for RangeMap<V> {
    fn default() -> Self {
        Self(BTreeMap::from([(0, V::default())]))
    }
}

impl<V: Clone> RangeMap<V> {
    /// The runs that make up `range`, each with where it starts.
    pub fn runs(&mut self, range: Range<usize>) -> impl Iterator<Item = (usize, &mut V)> {
        self.split(range.start);
        self.split(range.end);
        self.0.range_mut(range).map(|(start, value)| (*start, value))
    }

    /// Gives all of `range` one value.
    pub fn set(&mut self, range: Range<usize>, value: V) {
        if range.is_empty() {
            return;
        }
        self.split(range.end);
        self.0.extract_if(range.clone(), |_, _| true).for_each(drop);
        self.0.insert(range.start, value);
    }

    fn split(&mut self, at: usize) {
        if let Some((&start, value)) = self.0.range(..=at).next_back()
            && start != at
        {
            self.0.insert(at, value.clone());
        }
    }
}
