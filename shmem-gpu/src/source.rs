//! The source of our kernels. It is the same for CUDA and HIP, and includes no header.

use std::collections::BTreeSet;
use std::fmt::Write;

use shmem_api::{DType, ReduceOp};

use crate::args::{
    AtomicCode, FETCH_BYTES, Hold, Kind, MAX_MEMBERS, ReportCode, SIGNATURE_WORDS, THREADS,
};
use crate::layout::{CHANNEL_BYTES, CONTROL_BASES, KERNEL_SYNC};

/// The types whose sums have kernels of their own, because most of the world's traffic is theirs.
pub(crate) const TUNED_SUMS: [DType; 3] = [DType::F32, DType::F16, DType::Bf16];

/// Transfers, atomics, waits, and what surrounds the vendor's collectives. Every job needs these.
pub fn basic() -> String {
    [
        &prelude(),
        include_str!("../kernels/one_sided.cu"),
        include_str!("../kernels/turns.cuh"),
        include_str!("../kernels/turns.cu"),
        include_str!("../kernels/reduce.cuh"),
        include_str!("../kernels/vendor_support.cu"),
    ]
    .concat()
}

/// The collectives over peer pointers.
pub fn direct() -> String {
    let mut source = [
        &prelude(),
        include_str!("../kernels/turns.cuh"),
        include_str!("../kernels/meeting.cuh"),
        include_str!("../kernels/reduce.cuh"),
        include_str!("../kernels/small.cuh"),
        include_str!("../kernels/direct.cu"),
    ]
    .concat();
    source.extend(DType::ALL.iter().map(|dtype| format!("REDUCE_KERNELS({dtype})\n")));
    source.extend(TUNED_SUMS.iter().map(|dtype| format!("SUM_KERNELS({dtype})\n")));
    source
}

const VENDOR_DECLARATIONS: &str = include_str!("../kernels/vendor.cuh");

/// The vendor's device calls under our names, given the backend's part of them.
pub fn vendor_definitions(backend: &str) -> String {
    [backend, include_str!("../kernels/vendor_calls.cuh")].concat()
}

/// The same as a source of its own, for a backend whose part needs the vendor's headers.
pub fn vendor_shim(backend: &str) -> String {
    let codes = AtomicCode::NAMES.iter().map(|(name, code)| format!("#define {name} {code}\n"));
    let start = codes.collect::<String>() + "typedef unsigned long long u64;\n";
    start + VENDOR_DECLARATIONS + &vendor_definitions(backend)
}

/// Atomics, meetings and all-to-all-v by the vendor's device calls.
pub(crate) fn linked(definitions: &str) -> String {
    [&prelude(), VENDOR_DECLARATIONS, definitions, include_str!("../kernels/linked.cu")].concat()
}

/// The header that `anyshmem.cuh` includes. It calls the vendor if there are `definitions`.
pub(crate) fn primitives(definitions: Option<&str>) -> String {
    let body = [
        &prelude(),
        &format!("constexpr bool IS_LINKED = {};\n", definitions.is_some()),
        VENDOR_DECLARATIONS,
        definitions.unwrap_or_default(),
        include_str!("../kernels/primitives.cuh"),
    ]
    .concat();
    [
        include_str!("../kernels/primitives_start.cuh"),
        "namespace anyshmem::detail {\n",
        &with_macros_prefixed(&body),
        "}\n",
        include_str!("../kernels/primitives_end.cuh"),
    ]
    .concat()
}

/// Our macros have common names, such as THREADS, which a program may use for its own. NVRTC 12 has no
/// `#pragma push_macro` to set those aside with.
fn with_macros_prefixed(source: &str) -> String {
    let is_gap = |c: char| !c.is_ascii_alphanumeric() && c != '_';
    let macros: BTreeSet<_> = (source.lines().filter_map(|line| line.strip_prefix("#define ")))
        .filter_map(|rest| rest.split(is_gap).next())
        .collect();
    let prefix = |piece: &str| match macros.contains(piece.trim_end_matches(is_gap)) {
        true => "ANYSHMEM_GPU_",
        false => "",
    };
    source.split_inclusive(is_gap).flat_map(|piece| [prefix(piece), piece]).collect()
}

/// The constants that the host and the kernels share, so that each is written once, and the common code.
fn prelude() -> String {
    let mut source = String::new();
    let mut define = |name: &str, value: usize| {
        writeln!(source, "#define {} {value}", name.to_uppercase())
            .expect("a string can be written");
    };
    define("THREADS", THREADS);
    define("WHOLE_LAUNCH", crate::args::WHOLE_LAUNCH);
    define("MAX_MEMBERS", MAX_MEMBERS);
    define("MAX_BLOCKS", crate::args::MAX_BLOCKS);
    define("SIGNATURE_WORDS", SIGNATURE_WORDS);
    define("CHANNEL_BYTES", CHANNEL_BYTES);
    define("CONTROL_BASES", CONTROL_BASES);
    define("KERNEL_SYNC", KERNEL_SYNC);
    define("FETCH_BYTES", FETCH_BYTES);
    DType::ALL.iter().for_each(|&dtype| define(&format!("DTYPE_{dtype}"), dtype as usize));
    ReduceOp::ALL.iter().for_each(|&op| define(&format!("OP_{op}"), op as usize));
    [Kind::NAMES, AtomicCode::NAMES, ReportCode::NAMES, Hold::NAMES, crate::Atomics::NAMES]
        .concat()
        .iter()
        .for_each(|&(name, code)| define(name, code));
    source
        + include_str!("../kernels/portable.cuh")
        + include_str!("../kernels/ordering.cuh")
        + include_str!("../kernels/failure.cuh")
        + include_str!("../kernels/copy.cuh")
}
