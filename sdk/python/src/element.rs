//! The element types of arrays, from the buffer protocol and from DLPack.

use oxccl::untyped::DataType;

/// DLPack's type codes.
const INT: u8 = 0;
const UINT: u8 = 1;
const FLOAT: u8 = 2;
const BFLOAT: u8 = 4;
const COMPLEX: u8 = 5;
const BOOL: u8 = 6;
const FLOAT8_E4M3FN: u8 = 10;
const FLOAT8_E5M2: u8 = 12;

#[derive(Clone, Copy)]
pub(crate) struct ElementType {
    pub(crate) name: &'static str,
    class: u8,
    /// The type that represents this element in a call, and how many of those make one element.
    pub(crate) data_type: DataType,
    pub(crate) parts: usize,
}

const fn plain(name: &'static str, class: u8, data_type: DataType) -> ElementType {
    ElementType { name, class, data_type, parts: 1 }
}

const ELEMENTS: &[ElementType] = &[
    plain("float32", FLOAT, DataType::F32),
    plain("float64", FLOAT, DataType::F64),
    plain("float16", FLOAT, DataType::F16),
    plain("bfloat16", BFLOAT, DataType::BF16),
    plain("float8_e4m3fn", FLOAT8_E4M3FN, DataType::F8E4M3),
    plain("float8_e5m2", FLOAT8_E5M2, DataType::F8E5M2),
    plain("int8", INT, DataType::I8),
    plain("int16", INT, DataType::I16),
    plain("int32", INT, DataType::I32),
    plain("int64", INT, DataType::I64),
    plain("uint8", UINT, DataType::U8),
    plain("uint16", UINT, DataType::U16),
    plain("uint32", UINT, DataType::U32),
    plain("uint64", UINT, DataType::U64),
    plain("bool", BOOL, DataType::U8),
    ElementType { parts: 2, ..plain("complex64", COMPLEX, DataType::F32) },
    ElementType { parts: 2, ..plain("complex128", COMPLEX, DataType::F64) },
];

/// The names and codes of the types that calls support.
pub(crate) fn types() -> impl Iterator<Item = (&'static str, u8)> {
    let own = ELEMENTS.iter().filter(|element| !matches!(element.class, BOOL | COMPLEX));
    own.map(|element| (element.name, element.data_type.code()))
}

fn unknown(what: std::fmt::Arguments<'_>) -> String {
    format!("has elements of {what}, which oxccl does not know; view it as uint8 to move its bytes")
}

impl ElementType {
    pub(crate) fn size(self) -> usize {
        self.data_type.size().unwrap_or(0) * self.parts
    }

    fn find(class: u8, bits: usize) -> Option<Self> {
        ELEMENTS
            .iter()
            .copied()
            .find(|element| (element.class, element.size() * 8) == (class, bits))
    }

    pub(crate) fn of_dlpack(class: u8, bits: u8, lanes: u16) -> Result<Self, String> {
        let found = Self::find(class, bits.into()).filter(|_| lanes == 1);
        found.ok_or_else(|| {
            unknown(format_args!("DLPack's type {class}, with {lanes} x {bits} bits"))
        })
    }

    /// Parses a `struct` module format. Its letters mean different sizes in different modes, so the
    /// actual `size` is given too.
    pub(crate) fn of_format(format: &[u8], size: usize) -> Result<Self, String> {
        let (is_swapped, letters) = match format {
            [b'<', letters @ ..] => (cfg!(target_endian = "big"), letters),
            [b'>' | b'!', letters @ ..] => (cfg!(target_endian = "little"), letters),
            [b'@' | b'=' | b'^', letters @ ..] | letters => (false, letters),
        };
        let class = match letters {
            [b'b' | b'h' | b'i' | b'l' | b'q' | b'n'] => Some(INT),
            [b'B' | b'H' | b'I' | b'L' | b'Q' | b'N' | b'c'] => Some(UINT),
            [b'e' | b'f' | b'd'] => Some(FLOAT),
            [b'F' | b'D'] | [b'Z', b'f' | b'd'] => Some(COMPLEX),
            [b'?'] => Some(BOOL),
            _ => None,
        };
        match class.and_then(|class| Self::find(class, size * 8)) {
            None if letters == b"O" => Err("holds Python objects, and not numbers".into()),
            None => Err(unknown(format_args!("format '{}'", String::from_utf8_lossy(format)))),
            Some(element) if is_swapped && size > 1 => {
                Err(format!("is byte-swapped; convert it to this machine's {}", element.name))
            }
            Some(element) => Ok(element),
        }
    }
}

/// What either protocol says of an array.
pub(crate) struct ArrayLayout {
    pub(crate) address: u64,
    pub(crate) len: usize,
    pub(crate) element: ElementType,
    pub(crate) is_contiguous: bool,
    pub(crate) is_read_only: bool,
}
