//! Statistics over any number of values, in bounded memory.

use serde::{Deserialize, Serialize};

/// Reservoir sampling: a uniform sample of the values offered. It holds all values until the
/// capacity is reached.
#[derive(Clone)]
pub(crate) struct Reservoir<T> {
    kept: Vec<T>,
    offered: u64,
}

impl<T> Default for Reservoir<T> {
    fn default() -> Self {
        Self { kept: Vec::new(), offered: 0 }
    }
}

impl<T> Reservoir<T> {
    pub(crate) fn offer(&mut self, value: T, capacity: usize, random: &mut fastrand::Rng) {
        self.offered += 1;
        if self.kept.len() < capacity {
            self.kept.push(value);
        } else if let Some(old) = self.kept.get_mut(random.u64(..self.offered) as usize) {
            *old = value;
        }
    }

    pub(crate) fn offered(&self) -> u64 {
        self.offered
    }

    /// The sample, whose order does not matter to the reservoir.
    pub(crate) fn kept(&mut self) -> &mut [T] {
        &mut self.kept
    }
}

impl Reservoir<f32> {
    pub(crate) fn sorted(&mut self) -> &[f32] {
        self.kept.sort_unstable_by(f32::total_cmp);
        &self.kept
    }
}

/// The smallest of the `sorted` values that `percent` percent of the values do not exceed.
pub(crate) fn percentile(sorted: &[f32], percent: usize) -> f32 {
    sorted[(sorted.len() * percent).div_ceil(100) - 1]
}

/// The extremes, mean and standard deviation of some figures.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Spread {
    pub(crate) min: f64,
    pub(crate) max: f64,
    pub(crate) mean: f64,
    pub(crate) deviation: f64,
    /// The labels of the pair with the least figure, and of that with the greatest.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) pairs: Option<[[String; 2]; 2]>,
}

/// Makes a [`Spread`] by Welford's method, and remembers where the extremes were.
#[derive(Default)]
pub(crate) struct Moments<At> {
    count: f64,
    mean: f64,
    squares: f64,
    extremes: Option<[(f64, At); 2]>,
}

impl<At: Copy> Moments<At> {
    pub(crate) fn add(&mut self, value: f64, at: At) {
        let step = value - self.mean;
        self.count += 1.0;
        self.mean += step / self.count;
        self.squares += step * (value - self.mean);
        let [min, max] = self.extremes.get_or_insert([(value, at); 2]);
        if value < min.0 {
            *min = (value, at);
        } else if value > max.0 {
            *max = (value, at);
        }
    }

    pub(crate) fn mean(&self) -> Option<f64> {
        self.extremes.map(|_| self.mean)
    }

    pub(crate) fn spread(
        &self,
        name: impl Fn([At; 2]) -> Option<[[String; 2]; 2]>,
    ) -> Option<Spread> {
        let [min, max] = self.extremes?;
        let deviation = (self.squares / self.count).sqrt();
        let pairs = name([min.1, max.1]);
        Some(Spread { min: min.0, max: max.0, mean: self.mean, deviation, pairs })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reservoir_stays_small_and_fair() {
        let mut reservoir = Reservoir::default();
        let mut random = fastrand::Rng::with_seed(1);
        (0..100_000).for_each(|value| reservoir.offer(value as f32, 1000, &mut random));
        let sorted = reservoir.sorted();
        assert_eq!(sorted.len(), 1000);
        assert!((45_000.0..55_000.0).contains(&percentile(sorted, 50)));
        assert!(percentile(sorted, 99) > 97_000.0);
    }

    #[test]
    fn the_tail_of_a_few_values_is_the_worst() {
        assert_eq!([50, 99].map(|percent| percentile(&[1.0, 2.0, 9.0], percent)), [2.0, 9.0]);
    }
}
