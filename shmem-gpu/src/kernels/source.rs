//! The source that comes before a kernel of ours or of the program's.

use std::collections::BTreeSet;

use shmem_api::internal::code_of;
use shmem_api::{DType, ReduceOp};

use super::abi::*;
use crate::layout::CONTROL_BASES;
use crate::vendor::Atomics;

const VENDOR_DECLARATIONS: &str = include_str!("vendor.cuh");

/// The vendor's device calls under our names, given the backend's part of them.
pub fn vendor_definitions(backend: &str) -> String {
    [backend, include_str!("vendor_calls.cuh")].concat()
}

/// The same as a source of its own, for a backend whose part needs the vendor's headers.
pub fn vendor_shim(backend: &str) -> String {
    let start = AtomicCode::cpp() + "typedef unsigned long long u64;\n";
    start + VENDOR_DECLARATIONS + &vendor_definitions(backend)
}

/// What comes before those of our kernels that call the vendor.
pub(super) fn linked_prelude(definitions: &str) -> String {
    [&prelude(), VENDOR_DECLARATIONS, definitions, include_str!("vendor_atomics.cuh")].concat()
}

/// The header that `anyshmem.cuh` includes. It calls the vendor if there are `definitions`.
pub fn primitives(definitions: Option<&str>) -> String {
    let body = [
        &linked_prelude(definitions.unwrap_or_default()),
        &ModuleContext::cpp(),
        &KernelTeam::cpp(),
        &format!("constexpr bool IS_LINKED = {};\n", definitions.is_some()),
        include_str!("scopes.cuh"),
        include_str!("primitives.cuh"),
    ]
    .concat();
    let (start, end) = (include_str!("primitives_start.cuh"), include_str!("primitives_end.cuh"));
    [start, "namespace anyshmem::detail {\n", &with_macros_prefixed(&body), "}\n", end].concat()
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

/// What comes before every kernel.
pub(crate) fn prelude() -> String {
    [
        &*defines([
            ("THREADS", THREADS),
            ("SIGNATURE_WORDS", SIGNATURE_WORDS),
            ("CONTROL_BASES", CONTROL_BASES),
            ("ATOMICS_NONE", Atomics::None as usize),
            ("ATOMICS_ADDS", Atomics::Adds as usize),
            ("ATOMICS_ALL", Atomics::All as usize),
        ]),
        &defines(DType::ALL.iter().map(|&dtype| (format!("DTYPE_{dtype}"), dtype as usize))),
        &defines(ReduceOp::ALL.iter().map(|&op| (format!("OP_{op}"), code_of(op)))),
        &defines([("OP_SCALED_SUM", code_of(ReduceOp::scaled_sum(1.0)))]),
        &AtomicCode::cpp(),
        &ErrorCode::cpp(),
        &Hold::cpp(),
        include_str!("portable.cuh"),
        include_str!("ordering.cuh"),
        &Details::cpp(),
        &ErrorPage::cpp(),
        &Control::cpp(),
        include_str!("failure.cuh"),
        include_str!("copy.cuh"),
        include_str!("atomics.cuh"),
    ]
    .concat()
}

/// Defines `KERNEL(name, Args, argument)`, which begins the kernel `anyshmem_name`. Even the test for a stamp would
/// cost a short kernel 40 to 90 ns, so only a traced job's have any.
pub(crate) fn entries(are_stamped: bool) -> String {
    if !are_stamped {
        return "#define KERNEL(name, Args, argument) ENTRY anyshmem_##name(const Args argument)\n"
            .into();
    }
    defines([("STAMP_LAUNCH_BITS", STAMP_LAUNCH_BITS)]) + &Stamp::cpp() + include_str!("stamps.cuh")
}

/// The C library's headers, which sources for nvcc and hipcc include. A run-time compiler has built in what a
/// kernel needs of them.
pub fn c_headers<'a>() -> impl Iterator<Item = &'a str> {
    "assert.h cassert cmath cstdint cstdio cstdlib cstring math.h stdint.h stdio.h stdlib.h string.h"
        .split(' ')
}
