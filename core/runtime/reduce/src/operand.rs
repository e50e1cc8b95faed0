//! The buffers that a reduction reads and writes.

/// A buffer that a reduction reads.
#[derive(Clone, Copy, Debug)]
pub struct Source {
    /// The first element, at any alignment.
    pub ptr: *const u8,
    /// Whether the elements are `f32` instead of the narrow float type. Never set for other types.
    pub wide: bool,
}

/// The buffer that a reduction writes.
#[derive(Clone, Copy, Debug)]
pub struct Target {
    /// The first element, at any alignment.
    pub ptr: *mut u8,
    /// Whether the elements are `f32` instead of the narrow float type. Never set for other types.
    pub wide: bool,
}

impl Target {
    /// The same buffer, to be read.
    pub(crate) fn as_source(self) -> Source {
        Source { ptr: self.ptr, wide: self.wide }
    }
}
