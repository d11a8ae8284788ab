//! The safe layer that programs call. It checks every argument before a backend sees it.

pub(crate) mod heap;
pub(crate) mod kernel;
pub(crate) mod memory;
pub(crate) mod pe;
pub(crate) mod stream;
pub(crate) mod team;
pub(crate) mod world;
