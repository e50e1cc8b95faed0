//! NCCL's numbers for types and operators, and the operators that a program creates.

use std::{
    collections::BTreeMap,
    ffi::c_int,
    ptr,
    sync::{
        Mutex,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
};

use oxccl::untyped::{DataType, ReduceOp, Reduction};
use oxccl_os::lock;

use crate::{
    backends::Backends,
    gpus::host_can_read,
    result::{ApiError, Result},
};

const TYPES: [DataType; 12] = [
    DataType::I8,
    DataType::U8,
    DataType::I32,
    DataType::U32,
    DataType::I64,
    DataType::U64,
    DataType::F16,
    DataType::F32,
    DataType::F64,
    DataType::BF16,
    DataType::F8E4M3,
    DataType::F8E5M2,
];

const BUILT_IN: [ReduceOp; 5] =
    [ReduceOp::SUM, ReduceOp::PRODUCT, ReduceOp::MAX, ReduceOp::MIN, ReduceOp::AVERAGE];

/// The values of `ncclScalarResidence_t`.
const SCALAR_DEVICE: c_int = 0;
const SCALAR_HOST_IMMEDIATE: c_int = 1;

#[inline]
pub(crate) fn data_type(number: c_int) -> Result<DataType> {
    TYPES.get(number as usize).copied().ok_or_else(|| unknown_type(number))
}

#[cold]
fn unknown_type(number: c_int) -> ApiError {
    ApiError::argument(format!("datatype is {number}, and must be 0 to 11"))
}

/// On some AMD GPUs, RCCL's two 8-bit floats are the FNUZ formats, in which the bits of oxccl's -0
/// are a NaN. A program does not say which format it has.
#[inline]
pub(crate) fn check_rccl_reduces(data_type: DataType) -> Result<()> {
    if matches!(data_type, DataType::F8E4M3 | DataType::F8E5M2) {
        return Err(ApiError::argument(
            "librccl cannot reduce 8-bit floats, because their format in RCCL depends on the GPU; \
             convert them to a wider type",
        ));
    }
    Ok(())
}

/// The operators created for a communicator, by number.
pub(crate) type Operators = BTreeMap<c_int, ScaledSum>;

#[derive(Clone, Copy)]
pub(crate) enum ScaledSum {
    Fixed(Reduction),
    /// The factor is read from the scalar at each call.
    Deferred(Scalar, DataType),
}

impl ScaledSum {
    /// # Safety
    /// `address` must hold an element of that type, whenever `residence` says that it is read.
    pub(crate) unsafe fn new(
        address: usize,
        data_type: DataType,
        residence: c_int,
        backends: &Backends,
    ) -> Result<Self> {
        let scalar = Scalar::at(address, backends)?;
        match residence {
            SCALAR_DEVICE => Ok(Self::Deferred(scalar, data_type)),
            SCALAR_HOST_IMMEDIATE => {
                let address = scalar.on_host("residence says that it is on the host")?;
                // SAFETY: the caller guarantees that an immediate scalar is valid now.
                Ok(Self::Fixed(unsafe { scaled_by(address, data_type) }))
            }
            other => Err(ApiError::argument(format!("residence is {other}, not 0 or 1"))),
        }
    }
}

/// A scalar's address on the host and on the rank's GPU. At least one is set.
#[derive(Clone, Copy)]
pub(crate) struct Scalar {
    host: Option<usize>,
    gpu: Option<u64>,
}

impl Scalar {
    fn at(address: usize, backends: &Backends) -> Result<Self> {
        backends.unsupported_gpu.map_or(Ok(()), |gpus| gpus.check([address as u64], 0))?;
        let Some(gpu) = backends.gpu() else { return Ok(Self { host: Some(address), gpu: None }) };
        let found = gpu.address_of(address as u64)?;
        let is_readable = host_can_read(address as u64);
        // Memory that neither the driver nor the host knows is a graph's allocation.
        let gpu = found.or((!is_readable).then_some(address as u64));
        Ok(Self { host: is_readable.then_some(address), gpu })
    }

    fn on_host(self, why: &str) -> Result<usize> {
        self.host.ok_or_else(|| ApiError::argument(format!("the scalar is on a GPU, and {why}")))
    }
}

/// # Safety
/// `address` must hold an element of that type.
unsafe fn scaled_by(address: usize, data_type: DataType) -> Reduction {
    let mut factor = [0; 8];
    let size = data_type.size().unwrap_or(0);
    // SAFETY: the caller guarantees that `address` holds one element, and no type is larger than
    // `factor`.
    unsafe { factor.as_mut_ptr().copy_from(ptr::with_exposed_provenance(address), size) };
    Reduction::scaled_sum(data_type, factor)
}

#[inline(always)]
pub(crate) fn built_in(number: c_int) -> Option<ReduceOp> {
    BUILT_IN.get(number as usize).copied()
}

pub(crate) fn reduction(
    own: &Mutex<Operators>,
    number: c_int,
    is_on_gpu: bool,
) -> Result<Reduction> {
    built_in(number).map_or_else(|| created(own, number, is_on_gpu), |op| Ok(op.into()))
}

fn created(own: &Mutex<Operators>, number: c_int, is_on_gpu: bool) -> Result<Reduction> {
    Ok(match *lock(own).get(&number).ok_or_else(|| unknown(number))? {
        ScaledSum::Fixed(reduction) => reduction,
        ScaledSum::Deferred(Scalar { gpu: Some(address), .. }, data_type) if is_on_gpu => {
            // SAFETY: the caller of `ncclRedOpCreatePreMulSum` guaranteed that the scalar is valid
            // at each call.
            unsafe { Reduction::scaled_sum_at(data_type, address) }
        }
        // SAFETY: the caller of `ncclRedOpCreatePreMulSum` guaranteed that the scalar is valid at
        // each call.
        ScaledSum::Deferred(scalar, data_type) => unsafe {
            scaled_by(scalar.on_host("the buffers are the host's")?, data_type)
        },
    })
}

pub(crate) fn unknown(number: c_int) -> ApiError {
    ApiError::argument(format!("op is {number}, which was not created for this communicator"))
}

/// An operator number that is unique in the process, so that using it with the wrong communicator
/// is detected.
pub(crate) fn next_number() -> c_int {
    static CREATED: AtomicU32 = AtomicU32::new(0);
    let first = BUILT_IN.len() as u32;
    (first + CREATED.fetch_add(1, Relaxed) % (c_int::MAX as u32 - first)).cast_signed()
}
