//! Element types, by the names that PyTorch and NumPy give them.

use anyshmem::DType;
use dlpack_ffi::DLDataTypeCode as Code;

pub struct Known {
    pub name: &'static str,
    pub code: u8,
    pub width: usize,
    /// The type that reductions know it as, if they do.
    pub number: Option<DType>,
}

impl Known {
    pub fn is_complex(&self) -> bool {
        self.code == Code::kDLComplex.0 as u8
    }
}

const fn number(name: &'static str, code: Code, dtype: DType) -> Known {
    Known { name, code: code.0 as u8, width: dtype.size(), number: Some(dtype) }
}

const fn other(name: &'static str, code: Code, width: usize) -> Known {
    Known { name, code: code.0 as u8, width, number: None }
}

const UINT8: Known = number("uint8", Code::kDLUInt, DType::U8);
pub const BYTE: &Known = &UINT8;

/// Those that DLPack can describe. A PyTorch tensor may have any other type too.
pub const KNOWN: &[Known] = &[
    number("float32", Code::kDLFloat, DType::F32),
    number("bfloat16", Code::kDLBfloat, DType::Bf16),
    number("float16", Code::kDLFloat, DType::F16),
    number("float64", Code::kDLFloat, DType::F64),
    number("int8", Code::kDLInt, DType::I8),
    number("int16", Code::kDLInt, DType::I16),
    number("int32", Code::kDLInt, DType::I32),
    number("int64", Code::kDLInt, DType::I64),
    UINT8,
    number("uint16", Code::kDLUInt, DType::U16),
    number("uint32", Code::kDLUInt, DType::U32),
    number("uint64", Code::kDLUInt, DType::U64),
    other("bool", Code::kDLBool, 1),
    other("complex64", Code::kDLComplex, 8),
    other("complex128", Code::kDLComplex, 16),
    other("float8_e4m3fn", Code::kDLFloat8_e4m3fn, 1),
    other("float8_e4m3fnuz", Code::kDLFloat8_e4m3fnuz, 1),
    other("float8_e5m2", Code::kDLFloat8_e5m2, 1),
    other("float8_e5m2fnuz", Code::kDLFloat8_e5m2fnuz, 1),
    other("float8_e8m0fnu", Code::kDLFloat8_e8m0fnu, 1),
];

pub fn named(name: &str) -> Option<&'static Known> {
    KNOWN.iter().find(|known| known.name == name)
}
