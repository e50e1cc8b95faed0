//! The cases that are timed.

use std::fmt;

pub(crate) const COLLECTIVES: &[&str] =
    &["all_reduce", "broadcast", "reduce", "all_gather", "reduce_scatter", "alltoall"];

/// One line of a result table: usually a collective on f32 at one size.
#[derive(Clone, Copy)]
pub(crate) struct BenchCase {
    /// The name that is sent to the ranks.
    pub(crate) work: &'static str,
    /// The elements in a block.
    pub(crate) count: usize,
    /// The elements in the larger buffer.
    pub(crate) length: usize,
    pub(crate) has_root: bool,
}

impl BenchCase {
    /// A case that has no size.
    pub(crate) const fn named(work: &'static str, has_root: bool) -> Self {
        Self { work, count: 1, length: 1, has_root }
    }

    /// Every collective at every size. A size is rounded down to whole blocks of at least one
    /// element.
    pub(crate) fn grid(collectives: &[&'static str], sizes: &[usize], ranks: usize) -> Vec<Self> {
        let mut cells = Vec::new();
        for &work in collectives {
            let blocks = match work {
                "all_gather" | "reduce_scatter" | "alltoall" => ranks,
                _ => 1,
            };
            let has_root = matches!(work, "broadcast" | "reduce");
            for size in sizes {
                let count = (size / size_of::<f32>() / blocks).max(1);
                cells.push(Self { work, count, length: count * blocks, has_root });
            }
        }
        cells
    }

    pub(crate) fn bytes(self) -> usize {
        self.length * size_of::<f32>()
    }

    /// The size in bytes, formatted in the largest unit that divides it.
    pub(crate) fn size(self) -> String {
        let units = [(1 << 20, "MiB"), (1 << 10, "KiB")];
        let whole = units.into_iter().find(|&(size, _)| self.bytes().is_multiple_of(size));
        let (size, unit) = whole.unwrap_or((1, "B"));
        format!("{} {unit}", self.bytes() / size)
    }
}

impl fmt::Display for BenchCase {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match COLLECTIVES.contains(&self.work) {
            true => write!(f, "{} {}", self.work, self.size()),
            false => f.write_str(self.work),
        }
    }
}
