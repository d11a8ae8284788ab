//! Refuses a coarse-grained heap. Such memory is coherent only between kernels, but ours poll flags in it.

use std::path::Path;
use std::{env, fs};

use shmem_api::{Error, Result};

pub const ALLOCATOR: &str = "ROCSHMEM_HEAP_ALLOCATOR_TYPE";

/// From 3.7 on, a variable chooses the kind of memory, and a value that is unknown ends the process.
pub fn check_allocator() -> Result<()> {
    const COHERENT: [&str; 4] = ["uncached", "finegrained", "vmm_posix", "vmm_fabric"];
    let value = env::var_os(ALLOCATOR).unwrap_or_default().display().to_string();
    if value.is_empty() || COHERENT.contains(&&*value.to_lowercase()) {
        return Ok(());
    }
    let expected = format!(
        "no value, or one of {}: in a coarse-grained heap, a running kernel need not see a peer's signal",
        COHERENT.join(", ")
    );
    Err(Error::Setting { name: ALLOCATOR, value, expected })
}

/// Before that, the build chose it, and only the header that was installed with `library` tells.
pub fn check_build(library: &Path) -> Result<()> {
    const OPTION: &str = "USE_HEAP_DEVICE_COARSEGRAIN";
    // The library is in the prefix's `lib`, or in a folder below that.
    let prefixes = library.ancestors().skip(2).take(2);
    let mut headers = prefixes.map(|prefix| prefix.join("include/rocshmem/rocshmem_config.h"));
    let Some(header) = headers.find(|header| header.is_file()) else { return Ok(()) };
    let text = fs::read_to_string(&header).unwrap_or_default();
    if !text.lines().any(|line| line.split_whitespace().take(2).eq(["#define", OPTION])) {
        return Ok(());
    }
    let message = format!(
        "{} says that it was built with {OPTION}, and in such a heap a running kernel need not see \
         a peer's signal; use AMD's build, or one with -D{OPTION}=OFF -DUSE_HEAP_DEVICE_FINEGRAIN=ON",
        header.display()
    );
    Err(Error::Vendor { call: "loading rocSHMEM", message })
}
