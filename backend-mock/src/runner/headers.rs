//! The files that a source is built with.

use shmem_api::internal::{DEVICE_HEADER, DEVICE_PRIMITIVES, DEVICE_TEAMS};

const OURS: [(&str, &str); 15] = [
    DEVICE_HEADER,
    DEVICE_TEAMS,
    (DEVICE_PRIMITIVES, include_str!("cpp/primitives.h")),
    ("anyshmem_abi.h", include_str!("cpp/abi.h")),
    ("anyshmem_builtins.h", include_str!("cpp/builtins.h")),
    ("anyshmem_warp.h", include_str!("cpp/warp.h")),
    ("anyshmem_c_library.h", include_str!("cpp/c_library.h")),
    ("anyshmem_groups.h", include_str!("cpp/cooperative_groups.h")),
    ("anyshmem_narrow_floats.h", include_str!("cpp/narrow_floats.h")),
    ("anyshmem_atomic.h", include_str!("cpp/atomic.h")),
    ("anyshmem_openshmem.h", include_str!("cpp/openshmem.h")),
    ("anyshmem_nvshmem.h", include_str!("cpp/nvshmem.h")),
    ("anyshmem_rocshmem.h", include_str!("cpp/rocshmem.h")),
    ("runtime.cpp", include_str!("cpp/runtime.cpp")),
    ("hooks.cpp", include_str!("cpp/hooks.cpp")),
];

/// What stands in for each list of headers. The compiler's own serve the templates of C++.
const STAND_INS: [(&str, &str); 7] = [
    (
        "#include <anyshmem_c_library.h>",
        "assert.h cassert cmath cstdint cstdio cstdlib cstring math.h stdint.h stdio.h stdlib.h \
         string.h",
    ),
    (
        "#include <anyshmem_groups.h>",
        "cooperative_groups.h cooperative_groups/reduce.h cooperative_groups/scan.h \
         hip/hip_cooperative_groups.h",
    ),
    (
        "#include <anyshmem_narrow_floats.h>",
        "cuda_bf16.h cuda_fp16.h cuda_fp8.h hip/hip_bf16.h hip/hip_bfloat16.h hip/hip_fp16.h \
         hip/hip_fp8.h",
    ),
    ("#include <anyshmem_atomic.h>", "cuda/atomic cuda/std/atomic"),
    ("#include <anyshmem_nvshmem.h>", "nvshmem.h nvshmemx.h"),
    ("#include <anyshmem_rocshmem.h>", "rocshmem/rocshmem.hpp"),
    (
        "",
        "cuda.h cuda_runtime.h cuda_runtime_api.h device_launch_parameters.h hip/hip_runtime.h \
         hip/hip_runtime_api.h",
    ),
];

/// Each one's name and text.
pub(super) fn files<'a>() -> impl Iterator<Item = (&'a str, &'a str)> {
    let stand_ins = STAND_INS
        .into_iter()
        .flat_map(|(text, names)| names.split_whitespace().map(move |name| (name, text)));
    OURS.into_iter().chain(stand_ins)
}

/// The headers that only a new release of ours or of the compiler changes.
pub(super) fn unchanging<'a>() -> impl Iterator<Item = &'a str> {
    let standard = "algorithm array cfloat climits cstddef limits tuple type_traits utility";
    files().map(|(name, _)| name).chain(standard.split(' '))
}

/// Whether a file of this name has code that we add to a source.
pub(super) fn is_ours(file: &str) -> bool {
    OURS.iter().any(|&(name, _)| name == file)
}

/// What to use in place of something that a compiler's log complains of, and that the mock leaves out.
pub(super) fn advice(log: &str) -> Option<&'static str> {
    let mentions = |words: &[&str]| words.iter().any(|word| log.contains(word));
    if mentions(&["cub/", "rocprim/", "thrust/"]) {
        Some(
            "the mock has no CUB, rocPRIM or Thrust; use the `reduce` and `inclusive_scan` of \
             <cooperative_groups.h>, or `__shfl_down_sync` and shared memory",
        )
    } else if mentions(&["in 'asm'", "in ‘asm’", "in asm", "inline asm", "Assembler messages"])
    {
        Some(
            "the mock cannot run inline PTX or AMD assembly; for a flag use `load_acquire` and \
             `store_release`, for a fence `__threadfence_system`, and for a lane's number \
             `threadIdx.x % warpSize`",
        )
    } else if log.lines().any(|line| {
        ["nvshmem", "rocshmem"].iter().any(|vendor| line.contains(vendor))
            && ["not declared", "undeclared"].iter().any(|words| line.contains(words))
    }) {
        Some("the mock has only the vendors' device calls that the manual's \"Kernels\" lists")
    } else {
        None
    }
}
