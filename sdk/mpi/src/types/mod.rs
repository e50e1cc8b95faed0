//! What the interposer needs to know about a datatype or an operator.

mod derived;
pub(crate) mod predefined;

use std::{cell::OnceCell, ffi::c_int, sync::OnceLock};

use self::predefined::{DATATYPES, Kind, OPERATORS, Op};
use crate::library::{Handle, Library, Raised, SUCCESS, abi, check, never_copy, output};

/// The class of data that may stand for data of any type: see [`oxccl_select::Label::class`].
const ANY_CLASS: u8 = 0;
/// The class of data whose basic elements are not all of one class.
const MIXED_CLASS: u8 = 1;

/// The entries in the hash table of predefined datatypes.
const TABLE_SIZE: usize = 256;

/// A predefined datatype.
#[derive(Clone, Copy)]
pub(crate) struct Element {
    /// Its index in [`DATATYPES`].
    pub(crate) row: u8,
    pub(crate) kind: Kind,
    pub(crate) size: u8,
}

impl Element {
    /// Types with one representation, such as `MPI_INT` and `MPI_INTEGER`, share a class. So do a
    /// complex number or a like pair, and its two halves.
    fn class(self) -> u8 {
        let (family, size) = match self.kind {
            Kind::Bytes => return ANY_CLASS,
            Kind::SignedAndInt | Kind::RealAndInt | Kind::LongDoubleAndInt => return MIXED_CLASS,
            Kind::Signed => (1, self.size),
            Kind::TwoSigned => (1, self.size / 2),
            Kind::Unsigned => (2, self.size),
            Kind::Real => (3, self.size),
            Kind::Complex | Kind::TwoReals => (3, self.size / 2),
            Kind::LongDouble | Kind::LongDoubleComplex => (4, 1),
            Kind::Bool | Kind::Logical => (5, self.size),
        };
        family * 8 + size.max(1).ilog2() as u8
    }
}

/// A datatype. An *item* is one instance of it, of which a call has `count`.
#[derive(Clone, Copy)]
pub(crate) struct Datatype {
    pub(crate) handle: Handle,
    /// The bytes in an item when it is packed.
    pub(crate) size: usize,
    /// The distance from an item to the next.
    pub(crate) extent: isize,
    /// Where an item's data starts and how far it reaches.
    pub(crate) true_lower_bound: isize,
    pub(crate) true_extent: isize,
    /// Whether items lie in memory exactly as they do when packed.
    pub(crate) is_dense: bool,
    /// See [`oxccl_select::Label::class`]. Datatypes with the same type signature have one class,
    /// however they were built.
    pub(crate) class: u8,
    /// The predefined datatype of all its elements, if there is only one.
    pub(crate) element: Option<Element>,
}

impl Datatype {
    /// Asks the library for the datatype's sizes. It is dense if it has no gaps, unless the caller
    /// knows that its elements are out of order.
    unsafe fn measure(mpi: &Library, handle: Handle) -> Result<Self, Raised> {
        let mut true_lower_bound = 0;
        // SAFETY: the library checks the handle.
        unsafe {
            let size = output(|size| (mpi.Type_size_x)(handle, size))? as isize;
            let extent = output(|extent| (mpi.Type_get_extent)(handle, &mut 0, extent))?;
            let true_extent =
                output(|extent| (mpi.Type_get_true_extent)(handle, &mut true_lower_bound, extent))?;
            let is_dense = size == extent && size == true_extent;
            let size = size as usize;
            let (class, element) = (ANY_CLASS, None);
            Ok(Self {
                handle,
                size,
                extent,
                true_lower_bound,
                true_extent,
                is_dense,
                class,
                element,
            })
        }
    }
}

/// An operator argument.
#[derive(Clone, Copy)]
pub(crate) enum Operator {
    Predefined(Op),
    User,
    /// Null, or an operator that collectives do not take or that the standard lacks.
    Other,
}

struct Row {
    /// `None` if the library is known to lack the datatype.
    handle: Option<Handle>,
    /// Filled in at first use, because asking about a datatype that the library lacks is an error.
    datatype: OnceLock<Datatype>,
}

/// The program's datatypes and operators.
pub(crate) struct Types {
    mpi: &'static Library,
    /// One for each of [`DATATYPES`].
    rows: Vec<Row>,
    /// A hash table, with linear probing, of each predefined datatype's handle and row.
    table: [(Handle, u8); TABLE_SIZE],
    null: Handle,
    /// One for each of [`OPERATORS`].
    operators: [Option<Handle>; OPERATORS.len()],
    other_operators: [Option<Handle>; 3],
    /// The attribute that caches what [`derived`] finds out.
    keyval: c_int,
}

/// Where the search for `handle` starts in [`Types::table`].
#[inline]
fn hash(handle: Handle) -> usize {
    handle.0.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (usize::BITS - TABLE_SIZE.ilog2())
}

impl Types {
    /// # Safety
    /// MPI must be initialised for as long as the result is used.
    pub(crate) unsafe fn new(mpi: &'static Library) -> Result<Self, Raised> {
        extern "C" fn forget(_: Handle, _: c_int, _: usize, _: usize) -> c_int {
            SUCCESS
        }
        let row = |&(.., constant): &(&str, Kind, _)| Row {
            handle: mpi.constant(constant),
            datatype: OnceLock::new(),
        };
        let rows = Vec::from_iter(DATATYPES.iter().map(row));
        let mut table = [(Handle(0), 0); TABLE_SIZE];
        for (handle, row) in
            rows.iter().zip(0..).filter_map(|(row, index)| Some((row.handle?, index)))
        {
            let free =
                (hash(handle)..).map(|at| at % TABLE_SIZE).find(|&at| table[at].0 == Handle(0));
            table[free.expect("the table has more entries than there are datatypes")] =
                (handle, row);
        }
        let mut keyval = 0;
        // SAFETY: the callbacks use no pointer.
        check(unsafe { (mpi.Type_create_keyval)(never_copy, forget, &mut keyval, 0) })?;
        Ok(Self {
            mpi,
            rows,
            table,
            null: mpi.constant(abi::DATATYPE_NULL).unwrap_or_default(),
            operators: OPERATORS.map(|(.., constant)| mpi.constant(constant)),
            other_operators: [abi::OP_NULL, abi::REPLACE, abi::NO_OP].map(|op| mpi.constant(op)),
            keyval,
        })
    }

    #[inline]
    pub(crate) fn is_null(&self, handle: Handle) -> bool {
        handle == self.null || handle == Handle(0)
    }

    /// Describes a datatype. The description of a derived datatype is kept in `room`.
    ///
    /// # Safety
    /// `handle` must be a program's datatype argument, and not [null](Self::is_null).
    #[inline(always)]
    pub(crate) unsafe fn datatype<'a>(
        &'a self,
        handle: Handle,
        room: &'a OnceCell<Datatype>,
    ) -> Result<&'a Datatype, Raised> {
        let mut at = hash(handle);
        loop {
            match self.table[at] {
                (found, row) if found == handle => return self.predefined(row),
                (Handle(0), _) => {
                    // SAFETY: the caller passes a datatype.
                    let datatype = unsafe { self.derived(handle) }?;
                    assert!(room.get().is_none(), "a call has at most two datatypes");
                    return Ok(room.get_or_init(|| datatype));
                }
                _ => at = (at + 1) % TABLE_SIZE,
            }
        }
    }

    /// The datatype in a `row` of [`DATATYPES`], which the library must have.
    #[inline(always)]
    pub(crate) fn predefined(&self, row: u8) -> Result<&Datatype, Raised> {
        self.rows[usize::from(row)].datatype.get().map_or_else(|| self.measure_predefined(row), Ok)
    }

    #[cold]
    fn measure_predefined(&self, row: u8) -> Result<&Datatype, Raised> {
        let Row { handle, datatype } = &self.rows[usize::from(row)];
        // SAFETY: the handle is predefined.
        let measured = unsafe { Datatype::measure(self.mpi, handle.unwrap_or(self.null)) }?;
        let element =
            Element { row, kind: DATATYPES[usize::from(row)].1, size: measured.size as u8 };
        Ok(datatype.get_or_init(|| Datatype {
            class: element.class(),
            element: Some(element),
            ..measured
        }))
    }

    #[inline(always)]
    pub(crate) fn operator(&self, handle: Handle) -> Operator {
        match self.operators.iter().position(|&known| known == Some(handle)) {
            Some(row) => Operator::Predefined(OPERATORS[row].1),
            None if self.other_operators.contains(&Some(handle)) => Operator::Other,
            None if self.mpi.abi.looks_predefined(handle) => Operator::Other,
            None => Operator::User,
        }
    }
}
