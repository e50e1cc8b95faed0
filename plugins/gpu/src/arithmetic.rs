//! The kernels' names for element types, operators and traits.

use oxccl_gpu_kernels::layout::{self as code, Element};
use oxccl_sdk::{DataType, Error, ReduceOp, Result};

/// The `bit` of a trait if it `holds`, and otherwise 0.
pub(crate) fn trait_if(holds: bool, bit: u8) -> u8 {
    if holds { bit } else { 0 }
}

/// What a kernel needs to know of a type.
#[derive(Clone, Copy)]
pub(crate) struct ElementType {
    data_type: DataType,
    pub(crate) element: Element,
    pub(crate) bytes: u64,
    /// [`code::SIGNED`], or 0.
    pub(crate) traits: u8,
}

impl ElementType {
    pub(crate) fn of(data_type: DataType) -> Result<Self> {
        let unknown = || Error::new(format!("a GPU cannot compute with elements of {data_type}"));
        let element = match data_type {
            DataType::I8 | DataType::U8 => Element::Int8,
            DataType::I16 | DataType::U16 => Element::Int16,
            DataType::I32 | DataType::U32 => Element::Int32,
            DataType::I64 | DataType::U64 => Element::Int64,
            DataType::F16 => Element::F16,
            DataType::BF16 => Element::Bf16,
            DataType::F32 => Element::F32,
            DataType::F64 => Element::F64,
            DataType::F8E4M3 => Element::E4m3,
            DataType::F8E5M2 => Element::E5m2,
            _ => return Err(unknown()),
        };
        let is_signed =
            matches!(data_type, DataType::I8 | DataType::I16 | DataType::I32 | DataType::I64);
        let bytes = data_type.size().ok_or_else(unknown)? as u64;
        Ok(Self { data_type, element, bytes, traits: trait_if(is_signed, code::SIGNED) })
    }

    /// Fails if an operand `is_wide`, and the type has no wide form.
    pub(crate) fn check_width(self, is_wide: bool) -> Result<()> {
        if is_wide && !self.data_type.is_narrow_float() {
            return Err(Error::new(format!("{} has no wide form", self.data_type)));
        }
        Ok(())
    }
}

pub(crate) fn operator(op: ReduceOp, data_type: DataType) -> Result<u8> {
    let float = data_type.is_narrow_float() || matches!(data_type, DataType::F32 | DataType::F64);
    Ok(match op {
        ReduceOp::SUM | ReduceOp::AVERAGE | ReduceOp::SCALED_SUM => code::SUM,
        ReduceOp::PRODUCT => code::PRODUCT,
        ReduceOp::MAX => code::MAX,
        ReduceOp::MIN => code::MIN,
        ReduceOp::BIT_AND if !float => code::AND,
        ReduceOp::BIT_OR if !float => code::OR,
        ReduceOp::BIT_XOR if !float => code::XOR,
        _ => return Err(Error::new(format!("a GPU cannot apply \"{op}\" to {data_type}"))),
    })
}
