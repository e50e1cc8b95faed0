//! The cases that are timed.

use std::fmt;

pub(crate) const COLLECTIVES: &[&str] =
    &["all_reduce", "broadcast", "reduce", "all_gather", "reduce_scatter", "alltoall"];

/// One line of a result table: usually a collective on f32 at one size.
#[derive(Clone, Copy)]
pub(crate) struct BenchCase {
    /// The name by which the ranks know the work.
    pub(crate) work: &'static str,
    /// The elements in a block or message.
    pub(crate) count: usize,
    /// The elements in the larger buffer.
    pub(crate) length: usize,
    pub(crate) has_root: bool,
    /// The calls in a turn, if they are not as many as fill it.
    pub(crate) calls_in_turn: Option<usize>,
    /// Whether the size is part of the line's title.
    is_sized: bool,
    /// The messages that one call sends at once, if it is a window of sends.
    window: Option<usize>,
    /// Whether the buffers start a few elements into a page.
    is_unaligned: bool,
}

impl BenchCase {
    /// A case that has no size.
    pub(crate) const fn named(work: &'static str, has_root: bool) -> Self {
        Self {
            work,
            count: 1,
            length: 1,
            has_root,
            calls_in_turn: None,
            is_sized: false,
            window: None,
            is_unaligned: false,
        }
    }

    /// The same case, on buffers that start at neither a page nor a cache line.
    pub(crate) fn unaligned(self) -> Self {
        Self { is_unaligned: true, ..self }
    }

    /// A window of `messages` sends, of `size` bytes each.
    pub(crate) fn window(messages: usize, size: usize) -> Self {
        let one = Self::grid(&["window"], &[size], 2)[0];
        Self { length: messages * one.count, window: Some(messages), ..one }
    }

    /// Every collective at every size. A size is rounded down to whole blocks of at least one
    /// element.
    pub(crate) fn grid(collectives: &[&'static str], sizes: &[usize], ranks: usize) -> Vec<Self> {
        let mut cells = Vec::new();
        for &work in collectives {
            let blocks = match work {
                "gather" | "scatter" | "all_gather" | "reduce_scatter" | "alltoall" => ranks,
                "gatherv" | "scatterv" | "all_gatherv" | "reduce_scatterv" | "alltoallv" => ranks,
                "alltoallv_changing" => ranks,
                _ => 1,
            };
            let has_root = matches!(
                work,
                "broadcast" | "reduce" | "gather" | "scatter" | "gatherv" | "scatterv"
            );
            for size in sizes {
                let count = (size / size_of::<f32>() / blocks).max(1);
                let length = count * blocks;
                cells.push(Self { count, length, is_sized: true, ..Self::named(work, has_root) });
            }
        }
        cells
    }

    pub(crate) fn bytes(self) -> usize {
        self.length * size_of::<f32>()
    }

    /// The `WORK` of a request to the ranks.
    pub(crate) fn request_name(self) -> String {
        match self.window {
            Some(messages) => format!("{}_{messages}", self.work),
            None if self.is_unaligned => format!("unaligned_{}", self.work),
            None => self.work.into(),
        }
    }

    /// The size of the larger buffer, or of one message of a window, formatted in the largest unit
    /// that divides it.
    pub(crate) fn size(self) -> String {
        let bytes = self.bytes() / self.window.unwrap_or(1);
        let units = [(1 << 20, "MiB"), (1 << 10, "KiB")];
        let whole = units.into_iter().find(|&(size, _)| bytes.is_multiple_of(size));
        let (size, unit) = whole.unwrap_or((1, "B"));
        format!("{} {unit}", bytes / size)
    }
}

impl fmt::Display for BenchCase {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.is_sized, self.window) {
            (_, Some(messages)) => write!(f, "{messages} x {}", self.size()),
            (true, None) => write!(f, "{} {}", self.work, self.size()),
            (false, None) => f.write_str(self.work),
        }
    }
}
