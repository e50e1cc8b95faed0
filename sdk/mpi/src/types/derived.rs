//! Finds out what a derived datatype holds, from how it was built.

use std::{cell::OnceCell, ffi::c_int};

use super::{ANY_CLASS, Datatype, MIXED_CLASS, Types, predefined::DATATYPES};
use crate::library::{Handle, Raised, abi::Combiner, check, output};

/// What sizes alone do not show about a datatype. It fits in an attribute's value, so threads that
/// cache it at the same time free nothing that another uses.
#[derive(Clone, Copy)]
struct Summary {
    /// Whether the elements are known to be packed in the order in which they lie in memory.
    is_in_order: bool,
    class: u8,
    /// The row of [`Datatype::element`].
    row: Option<u8>,
}

impl Summary {
    /// A predefined datatype that the interposer does not know.
    const UNKNOWN: Self = Self { is_in_order: true, class: ANY_CLASS, row: None };

    fn of(datatype: &Datatype) -> Self {
        let row = datatype.element.map(|element| element.row);
        Self { is_in_order: datatype.is_dense, class: datatype.class, row }
    }

    fn to_attribute(self) -> usize {
        let row = self.row.map_or(0, |row| row + 1);
        u32::from_le_bytes([self.is_in_order.into(), self.class, row, 0]) as usize
    }

    fn from_attribute(value: usize) -> Self {
        let [is_in_order, class, row, ..] = value.to_le_bytes();
        Self { is_in_order: is_in_order != 0, class, row: row.checked_sub(1) }
    }

    /// The summary of a datatype that has the elements of both.
    fn join(self, other: Self) -> Self {
        let class = match (self.class, other.class) {
            (ANY_CLASS, _) | (_, ANY_CLASS) => ANY_CLASS,
            (a, b) if a == b => a,
            _ => MIXED_CLASS,
        };
        Self { is_in_order: false, class, row: self.row.filter(|_| self.row == other.row) }
    }
}

/// How many arguments of each kind a datatype's constructor had.
#[derive(Default)]
struct Envelope {
    integers: i64,
    addresses: i64,
    large_counts: i64,
    datatypes: i64,
    combiner: c_int,
}

impl Types {
    /// Describes a datatype that is not in the table.
    #[inline(never)]
    pub(super) unsafe fn derived(&self, handle: Handle) -> Result<Datatype, Raised> {
        let mpi = self.mpi;
        let mut value = 0;
        // SAFETY: the caller passes a datatype.
        let (measured, summary) = unsafe {
            let measured = Datatype::measure(mpi, handle)?;
            if output(|found| (mpi.Type_get_attr)(handle, self.keyval, &mut value, found))? == 0 {
                value = self.summarise(&measured)?.to_attribute();
                check((mpi.Type_set_attr)(handle, self.keyval, value))?;
            }
            (measured, Summary::from_attribute(value))
        };
        let element = summary.row.map(|row| self.predefined(row)).transpose()?;
        Ok(Datatype {
            is_dense: measured.is_dense && summary.is_in_order,
            class: summary.class,
            element: element.and_then(|datatype| datatype.element),
            ..measured
        })
    }

    unsafe fn summarise(&self, datatype: &Datatype) -> Result<Summary, Raised> {
        // SAFETY: the caller passes a datatype.
        let envelope = unsafe { self.envelope(datatype.handle) }?;
        let combiner = self.mpi.abi.combiner(envelope.combiner);
        if combiner.is_predefined() {
            return self.summarise_unnamed(combiner, datatype.size);
        }

        // Join the summaries of the parts. A struct's member of no bytes adds no element.
        // SAFETY: the envelope is the datatype's.
        let (block_lengths, parts) = unsafe { self.contents(datatype.handle, &envelope) }?;
        let mut joined = None::<Summary>;
        for (index, mut handle) in parts.into_iter().enumerate() {
            // SAFETY: the library has returned the handle, and wants it freed unless it is
            // predefined.
            unsafe {
                let room = OnceCell::new();
                let part = self.datatype(handle, &room)?;
                if part.size > 0 && (combiner != Combiner::Struct || block_lengths[index] > 0) {
                    let part = Summary::of(part);
                    joined = Some(joined.map_or(part, |joined| joined.join(part)));
                }
                if !self.mpi.abi.combiner(self.envelope(handle)?.combiner).is_predefined() {
                    check((self.mpi.Type_free)(&mut handle))?;
                }
            }
        }
        let joined = joined.unwrap_or(Summary::UNKNOWN);
        let keeps_order = matches!(combiner, Combiner::DupOrResized | Combiner::Contiguous);
        Ok(Summary { is_in_order: joined.is_in_order && keeps_order, ..joined })
    }

    /// Fortran's `MPI_Type_create_f90_*` give predefined datatypes that have C equivalents. A real
    /// of 16 bytes has none, since it may be either extended or quadruple precision.
    fn summarise_unnamed(&self, combiner: Combiner, size: usize) -> Result<Summary, Raised> {
        let name = match (combiner, size) {
            (Combiner::F90Integer, 1) => "MPI_INT8_T",
            (Combiner::F90Integer, 2) => "MPI_INT16_T",
            (Combiner::F90Integer, 4) => "MPI_INT32_T",
            (Combiner::F90Integer, 8) => "MPI_INT64_T",
            (Combiner::F90Real, 4) => "MPI_FLOAT",
            (Combiner::F90Real, 8) => "MPI_DOUBLE",
            (Combiner::F90Complex, 8) => "MPI_C_FLOAT_COMPLEX",
            (Combiner::F90Complex, 16) => "MPI_C_DOUBLE_COMPLEX",
            _ => return Ok(Summary::UNKNOWN),
        };
        let row = DATATYPES.iter().position(|row| row.0 == name).expect("the table has C's types");
        Ok(Summary::of(self.predefined(row as u8)?))
    }

    /// The `int` forms of this function and the next refuse datatypes that were built with large
    /// counts, so the `_c` forms are used where they exist.
    unsafe fn envelope(&self, handle: Handle) -> Result<Envelope, Raised> {
        let mut envelope = Envelope::default();
        let Envelope { integers, addresses, large_counts, datatypes, combiner } = &mut envelope;
        // SAFETY: the caller passes a datatype.
        unsafe {
            if let Some(get) = self.mpi.Type_get_envelope_c {
                check(get(handle, integers, addresses, large_counts, datatypes, combiner))?;
            } else {
                let mut counts = [0; 3];
                let [a, b, c] = &mut counts;
                check((self.mpi.Type_get_envelope)(handle, a, b, c, combiner))?;
                [*integers, *addresses, *datatypes] = counts.map(i64::from);
            }
        }
        Ok(envelope)
    }

    /// The constructor's counts after its first, which in a struct are the block lengths, and its
    /// datatypes.
    unsafe fn contents(
        &self,
        handle: Handle,
        envelope: &Envelope,
    ) -> Result<(Vec<i64>, Vec<Handle>), Raised> {
        let abi = self.mpi.abi;
        let &Envelope { integers: a, addresses: b, large_counts: c, datatypes: d, .. } = envelope;
        let mut integers = vec![0; a as usize];
        let mut addresses = vec![0; b as usize];
        let mut counts = vec![0; c as usize];
        let mut handles = vec![Handle(0); d as usize];
        let (w, x, y) = (integers.as_mut_ptr(), addresses.as_mut_ptr(), counts.as_mut_ptr());
        let z = handles.as_mut_ptr().cast::<u8>();
        // SAFETY: each array has the length that the envelope gives.
        let handles = unsafe {
            check(match self.mpi.Type_get_contents_c {
                Some(get) => get(handle, a, b, c, d, w, x, y, z),
                None => (self.mpi.Type_get_contents)(
                    handle, a as c_int, b as c_int, d as c_int, w, x, z,
                ),
            })?;
            (0..d as usize).map(|index| abi.read_handle(z.add(index * abi.handle_size()))).collect()
        };
        let counts = counts.into_iter().chain(integers.into_iter().map(i64::from));
        Ok((counts.skip(1).collect(), handles))
    }
}
