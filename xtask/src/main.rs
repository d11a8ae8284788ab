//! Developer chores, run as `cargo xtask`. None needs a GPU.
//!
//! Each vendor has a module with a function per chore. The other modules name no vendor.

mod amd;
mod api;
mod audit;
mod bindings;
mod clang;
#[cfg(test)]
mod layers;
mod nvidia;
mod openshmem;
mod output;
mod packages;
mod programs;
mod triton;

// The backends' own compilers. Depending on those crates would keep this one from regenerating their
// bindings whenever they are stale. They come through links, so that this crate can be packaged.
#[path = "../backends/rocshmem/compiler/mod.rs"]
mod hiprtc;
#[path = "../backends/nvshmem/compiler/linker.rs"]
mod linker;
#[path = "../backends/nvshmem/compiler/nvrtc.rs"]
mod nvrtc;
mod sys;

use anyhow::Result;
use clap::{Parser, ValueEnum};

/// Developer chores. They install the vendors' packages under target/ as needed.
#[derive(Parser)]
enum Chore {
    /// Write the snapshot of the public API in api/, so that a change to it shows in review.
    Api {
        /// Fail if a committed file differs, and write nothing.
        #[arg(long)]
        check: bool,
    },
    /// Generate the bindings from the vendors' headers. Needs libclang and pip.
    Bindings {
        /// Fail if a committed file differs, and write nothing.
        #[arg(long)]
        check: bool,
    },
    /// Compile the kernels, failing on warnings, audit their code, and generate the prebuilt module.
    /// Needs pip and micromamba.
    Kernels {
        /// Fail if the committed module differs, and write nothing.
        #[arg(long)]
        check: bool,
        /// Compile for this vendor only.
        vendor: Option<Vendor>,
    },
    /// Look up every bound function in the vendors' real libraries. Needs pip and micromamba.
    Symbols,
    /// Generate the part of the device header that Triton kernels link. Needs micromamba.
    Triton {
        /// Fail if a committed file differs, and write nothing.
        #[arg(long)]
        check: bool,
    },
}

#[derive(Clone, Copy, ValueEnum)]
enum Vendor {
    Amd,
    Nvidia,
}

fn main() -> Result<()> {
    match Chore::parse() {
        Chore::Api { check } => api::snapshot(check),
        Chore::Bindings { check } => [openshmem::bindings, nvidia::bindings, amd::bindings]
            .into_iter()
            .try_for_each(|generate| generate(check)),
        Chore::Kernels { vendor: Some(Vendor::Amd), .. } => amd::kernels(),
        Chore::Kernels { vendor: Some(Vendor::Nvidia), check } => nvidia::kernels(check),
        // HIP goes first: it needs its own libstdc++, and NVIDIA's libraries would load the system's.
        Chore::Kernels { vendor: None, check } => {
            amd::kernels().and_then(|()| nvidia::kernels(check))
        }
        Chore::Triton { check } => triton::guards(check),
        Chore::Symbols => amd::symbols().and_then(|()| nvidia::symbols()),
    }
}
