//! A network device's properties. Each version inserts fields among those of the previous version.

use std::{
    alloc::Layout,
    ffi::{c_char, c_int, c_void},
    mem::{self, offset_of},
    ptr,
};

/// Declares [`NetDeviceProperties`], given the first version that has each field.
macro_rules! properties {
    ($($(#[$doc:meta])* $since:literal $field:ident: $type:ty,)*) => {
        /// `ncclNetProperties_vN_t`, in its latest and largest form.
        #[repr(C)]
        pub struct NetDeviceProperties {
            $($(#[$doc])* pub $field: $type,)*
        }

        /// Each field's first version, its offset in the latest version, and its type's layout.
        const FIELDS: &[(u8, usize, Layout)] =
            &[$(($since, offset_of!(NetDeviceProperties, $field), Layout::new::<$type>())),*];
    };
}

properties! {
    6 name: *const c_char,
    /// Null if the device has none.
    6 pci_path: *const c_char,
    /// The same for the ports of one chip.
    6 guid: u64,
    /// A mask of [`MEMORY_BITS`](super::MEMORY_BITS).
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
    /// The number of devices that are fused into this device, followed by their numbers.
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

/// For each field of `version`: its offset in the latest version, its offset in `version`, and its
/// size.
fn field_offsets(version: u8) -> impl Iterator<Item = (usize, usize, usize)> {
    let present = FIELDS.iter().filter(move |field| field.0 <= version);
    present.scan(0_usize, |end, &(_, latest, layout)| {
        let offset = end.next_multiple_of(layout.align());
        *end = offset + layout.size();
        Some((latest, offset, layout.size()))
    })
}

impl Default for NetDeviceProperties {
    fn default() -> Self {
        // SAFETY: every field is a number or a raw pointer, for which zero is valid.
        unsafe { mem::zeroed() }
    }
}

impl NetDeviceProperties {
    /// Reads properties with the layout of `version`. Fields that the version lacks are zero.
    ///
    /// # Safety
    /// `source` must point to that version's properties.
    pub unsafe fn read(source: *const c_void, version: u8) -> Self {
        let mut properties = Self::default();
        let from = source.cast::<u8>();
        let to = (&raw mut properties).cast::<u8>();
        for (latest, offset, size) in field_offsets(version) {
            // SAFETY: the caller guarantees that `source` has this field, and any bytes are valid
            // for it.
            unsafe { ptr::copy(from.add(offset), to.add(latest), size) };
        }
        properties
    }

    /// Writes the fields that `version` has, in that version's layout.
    ///
    /// # Safety
    /// `target` must have room for that version's properties.
    pub unsafe fn write(&self, target: *mut c_void, version: u8) {
        let from = ptr::from_ref(self).cast::<u8>();
        let to = target.cast::<u8>();
        for (latest, offset, size) in field_offsets(version) {
            // SAFETY: the caller guarantees that `target` has room for this field.
            unsafe { ptr::copy(from.add(latest), to.add(offset), size) };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_version_has_the_layout_of_nccl() {
        let offsets = |version| field_offsets(version).map(|place| place.1).collect::<Vec<_>>();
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
        assert_eq!(size_of::<NetDeviceProperties>(), 128);

        let speed = |version| {
            field_offsets(version).find(|p| p.0 == offset_of!(NetDeviceProperties, speed))
        };
        assert_eq!([6, 7, 8, 9, 12].map(|version| speed(version).unwrap().1), [28, 28, 32, 36, 36]);
    }
}
