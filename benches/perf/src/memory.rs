//! The two buffers that all calls of a run use.

use std::ops::DerefMut;

use bytemuck::Pod;
use oxccl::SharedBuffer;

use crate::Error;

/// Both start on a cache line, as a GPU's or a tensor library's buffers would.
const ALIGNMENT: usize = 64;

pub(crate) struct PerfBuffers([Box<dyn DerefMut<Target = [u8]>>; 2]);

impl PerfBuffers {
    pub(crate) fn new(bytes: usize, shared: bool) -> Result<Self, Error> {
        Ok(Self([allocate(bytes + ALIGNMENT, shared)?, allocate(bytes + ALIGNMENT, shared)?]))
    }

    /// The start of each buffer, as `first` and `second` elements.
    pub(crate) fn split<T: Pod>(&mut self, first: usize, second: usize) -> [&mut [T]; 2] {
        let [a, b] = &mut self.0;
        [(a, first), (b, second)].map(|(buffer, length)| {
            let start = buffer.as_ptr().align_offset(ALIGNMENT);
            bytemuck::cast_slice_mut(&mut buffer[start..][..length * size_of::<T>()])
        })
    }
}

fn allocate(bytes: usize, shared: bool) -> Result<Box<dyn DerefMut<Target = [u8]>>, Error> {
    if shared {
        return Ok(Box::new(SharedBuffer::<u8>::zeroed(bytes)?));
    }
    let buffer = oxccl_os::try_filled(0, bytes).map_err(|limit| {
        Error::Options(format!("cannot allocate a buffer of {bytes} bytes: {limit}, or lower -e"))
    })?;
    Ok(Box::new(buffer))
}
