//! What a plugin says of a device. Each version inserts fields among those of the one before.

use std::{
    alloc::Layout,
    ffi::{c_char, c_int, c_void},
    mem::{self, offset_of},
    ptr,
};

/// Declares [`Properties`], given the first version that has each field.
macro_rules! properties {
    ($($(#[$doc:meta])* $since:literal $field:ident: $type:ty,)*) => {
        /// `ncclNetProperties_vN_t`, in its latest and largest form.
        #[repr(C)]
        pub struct Properties {
            $($(#[$doc])* pub $field: $type,)*
        }

        /// Each field's first version, its offset in the latest, and its type's layout.
        const FIELDS: &[(u8, usize, Layout)] =
            &[$(($since, offset_of!(Properties, $field), Layout::new::<$type>())),*];
    };
}

properties! {
    6 name: *const c_char,
    /// Null if the device has none.
    6 pci_path: *const c_char,
    /// The same for the ports of one chip.
    6 guid: u64,
    /// Some of [`MEMORY_BITS`](super::MEMORY_BITS).
    6 memory: c_int,
    8 registrations_are_global: c_int,
    9 must_flush: c_int,
    /// Megabits a second.
    6 speed: c_int,
    6 port: c_int,
    6 latency: f32,
    6 connection_limit: c_int,
    /// The most buffers in one receive.
    6 group_limit: c_int,
    /// Zero, unless part of the work is done in NCCL's GPU kernels.
    7 offload: c_int,
    7 offload_version: c_int,
    /// How many devices this one is fused from, and then which they are.
    9 member_count: c_int,
    9 members: [c_int; 4],
    12 more_members: [c_int; 4],
    9 message_limit: usize,
    9 collective_limit: usize,
    11 batch_limit: c_int,
    /// Negative if unknown, as is the plane.
    12 rail: i16,
    12 plane: i16,
}

/// For each field that a version has: its offset in the latest, its offset in that, and its size.
fn places(version: u8) -> impl Iterator<Item = (usize, usize, usize)> {
    let present = FIELDS.iter().filter(move |field| field.0 <= version);
    present.scan(0_usize, |end, &(_, latest, layout)| {
        let offset = end.next_multiple_of(layout.align());
        *end = offset + layout.size();
        Some((latest, offset, layout.size()))
    })
}

impl Default for Properties {
    fn default() -> Self {
        // SAFETY: it is all numbers and raw pointers.
        unsafe { mem::zeroed() }
    }
}

impl Properties {
    /// Properties that lie as in `version`, with zero in the fields that it lacks.
    ///
    /// # Safety
    /// `source` must point to that version's properties.
    pub unsafe fn read(source: *const c_void, version: u8) -> Self {
        let mut properties = Self::default();
        let (from, to) = (source.cast::<u8>(), (&raw mut properties).cast::<u8>());
        for (latest, offset, size) in places(version) {
            // SAFETY: the field is in both, and any bytes are valid in it.
            unsafe { ptr::copy(from.add(offset), to.add(latest), size) };
        }
        properties
    }

    /// Writes the fields that `version` has, as they lie there.
    ///
    /// # Safety
    /// `target` must have room for that version's properties.
    pub unsafe fn write(&self, target: *mut c_void, version: u8) {
        let (from, to) = (ptr::from_ref(self).cast::<u8>(), target.cast::<u8>());
        for (latest, offset, size) in places(version) {
            // SAFETY: the field is in both.
            unsafe { ptr::copy(from.add(latest), to.add(offset), size) };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_version_lies_as_in_nccl() {
        let offsets = |version| places(version).map(|place| place.1).collect::<Vec<_>>();
        let v6 = [0, 8, 16, 24, 28, 32, 36, 40, 44];
        let v8 = [&v6[..], &[48, 52, 56]].concat();
        let members = [&v8[..], &[60, 64, 68]].concat();
        assert_eq!(offsets(6), v6);
        assert_eq!(offsets(7), v8[..11]);
        assert_eq!(offsets(8), v8);
        assert_eq!(offsets(9), [&members[..], &[88, 96]].concat());
        assert_eq!(offsets(10), offsets(9));
        assert_eq!(offsets(11), [&members[..], &[88, 96, 104]].concat());
        assert_eq!(offsets(12), [&members[..], &[84, 104, 112, 120, 124, 126]].concat());
        assert_eq!(size_of::<Properties>(), 128);

        let speed = |version| places(version).find(|p| p.0 == offset_of!(Properties, speed));
        assert_eq!([6, 7, 8, 9, 12].map(|version| speed(version).unwrap().1), [28, 28, 32, 36, 36]);
    }
}
