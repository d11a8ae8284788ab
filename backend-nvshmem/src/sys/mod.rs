//! Tables of the vendor's functions. `cargo xtask bindings` generates the submodules.

#![allow(
    dead_code,
    non_camel_case_types,
    non_snake_case,
    unused_imports,
    clippy::type_complexity,
    clippy::undocumented_unsafe_blocks,
    clippy::upper_case_acronyms,
    reason = "generated code"
)]

#[rustfmt::skip]
pub mod cuda;
#[rustfmt::skip]
pub mod nvjitlink;
#[rustfmt::skip]
pub mod nvrtc;
#[rustfmt::skip]
pub mod nvshmem;
#[rustfmt::skip]
pub mod optional;
#[rustfmt::skip]
pub mod recent;
