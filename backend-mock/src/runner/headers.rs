//! The files that a source is built with.

use shmem_api::internal::{DEVICE_HEADER, DEVICE_PRIMITIVES};

const OURS: [(&str, &str); 10] = [
    DEVICE_HEADER,
    (DEVICE_PRIMITIVES, include_str!("cpp/primitives.h")),
    ("anyshmem_abi.h", include_str!("cpp/abi.h")),
    ("anyshmem_builtins.h", include_str!("cpp/builtins.h")),
    ("anyshmem_warp.h", include_str!("cpp/warp.h")),
    ("anyshmem_c_library.h", include_str!("cpp/c_library.h")),
    ("anyshmem_groups.h", include_str!("cpp/cooperative_groups.h")),
    ("anyshmem_narrow_floats.h", include_str!("cpp/narrow_floats.h")),
    ("runtime.cpp", include_str!("cpp/runtime.cpp")),
    ("hooks.cpp", include_str!("cpp/hooks.cpp")),
];

/// What stands in for each list of headers. The compiler's own serve the templates of C++.
const STAND_INS: [(&str, &str); 4] = [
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
    ("", "cuda.h cuda_runtime.h cuda_runtime_api.h device_launch_parameters.h hip/hip_runtime.h"),
];

/// Each one's name and text.
pub(super) fn files<'a>() -> impl Iterator<Item = (&'a str, &'a str)> {
    let stand_ins = STAND_INS
        .into_iter()
        .flat_map(|(text, names)| names.split_whitespace().map(move |name| (name, text)));
    OURS.into_iter().chain(stand_ins)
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
            "the mock cannot run inline PTX or AMD assembly; for a flag use `signal_set` and \
             `wait_until`, for a fence `__threadfence_system`, and for a lane's number \
             `threadIdx.x % warpSize`",
        )
    } else {
        None
    }
}
