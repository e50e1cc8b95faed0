//! Describes a call to oxccl, which compares the descriptions between ranks and shows them in
//! messages.

use std::fmt;

use oxccl_abi::Collective;
use oxccl_select::{CallDescription, LABEL_WRITER, Label};

use crate::{
    function::Function,
    types::{
        Datatype,
        predefined::{DATATYPES, Kind, OPERATORS, Op},
    },
};

/// A label's code has three fields of this many bits: the function, counted from 1, the operator,
/// and the kind of the elements that a predefined operator combines.
const FIELD_BITS: u32 = 5;

/// The operator fields that are not rows of [`OPERATORS`].
const COMMUTATIVE: u16 = OPERATORS.len() as u16;
const NOT_COMMUTATIVE: u16 = COMMUTATIVE + 1;

/// The name of elements that are not all of one predefined datatype.
const DERIVED: u8 = u8::MAX;

/// What must be the same about the operator on all ranks.
#[derive(Clone, Copy, Default)]
pub(crate) struct OperatorCode(u16);

impl OperatorCode {
    #[inline(always)]
    pub(crate) fn predefined(op: Op, kind: Kind) -> Self {
        Self(op as u16 | (kind as u16) << FIELD_BITS)
    }

    pub(crate) fn user(is_commutative: bool) -> Self {
        Self(if is_commutative { COMMUTATIVE } else { NOT_COMMUTATIVE })
    }
}

/// The label of a call of `function`, on items of `datatype` if it has any.
#[inline(always)]
pub(crate) fn of(function: Function, operator: OperatorCode, datatype: Option<&Datatype>) -> Label {
    let element = datatype.and_then(|datatype| datatype.element);
    Label {
        code: (function as u16 + 1) | operator.0 << FIELD_BITS,
        class: datatype.map_or(0, |datatype| datatype.class),
        name: element.map_or(DERIVED, |element| element.row),
        element_size: element.map_or(0, |element| element.size),
    }
}

/// Makes oxccl's messages show calls as in `MPI_Reduce(MPI_INT, count 4, MPI_SUM, root 0)`.
pub(crate) fn name_calls_as_mpi() {
    LABEL_WRITER.get_or_init(|| write);
}

/// An amount of data, as in `4 MPI_INT`.
pub(crate) fn amount(datatype: &Datatype, bytes: usize) -> String {
    match datatype.element {
        Some(element) => {
            format!(
                "{} {}",
                bytes / usize::from(element.size),
                DATATYPES[usize::from(element.row)].0
            )
        }
        None => format!("{bytes} bytes of a derived type"),
    }
}

fn field(code: u16, index: u32) -> u16 {
    (code >> (index * FIELD_BITS)) & ((1 << FIELD_BITS) - 1)
}

/// The function in a label's `code`.
pub(crate) fn function(code: u16) -> Option<Function> {
    Function::ALL.get(usize::from(field(code, 0)).wrapping_sub(1)).copied()
}

/// The description may be a peer's, so no field is trusted to be in range.
fn write(call: &CallDescription, f: &mut fmt::Formatter<'_>) -> fmt::Result {
    let label = call.label();
    let Some(function) = function(label.code) else { return f.write_str("an unknown MPI call") };
    let collective = function.collective();
    f.write_str(function.name())?;
    if collective == Collective::BARRIER {
        return Ok(());
    }

    let bytes = call.count().saturating_mul(call.element_size());
    let element = DATATYPES.get(usize::from(label.name));
    write!(f, "({}", element.map_or("a derived type", |element| element.0))?;
    let (amount, unit) =
        bytes.checked_div(label.element_size.into()).map_or((bytes, " bytes"), |count| (count, ""));
    if call.collective() == Collective::BARRIER {
        // The ranks only meet here, before they pass the call.
        f.write_str(" in items of over 4 KiB")?;
    } else if !call.collective().is_uneven() {
        write!(f, ", {}{amount}{unit}", if unit.is_empty() { "count " } else { "" })?;
    } else if collective.counts_are_shared() {
        write!(f, ", counts that sum to {amount}{unit} and hash to {:04x}", call.counts_hash())?;
    }
    if collective.reduces() {
        f.write_str(", ")?;
        f.write_str(match OPERATORS.get(usize::from(field(label.code, 1))) {
            Some(operator) => operator.0,
            None if field(label.code, 1) == COMMUTATIVE => "a commutative user operator",
            None => "a non-commutative user operator",
        })?;
    }
    if collective.is_rooted() {
        write!(f, ", root {}", call.root())?;
    }
    f.write_str(")")
}
