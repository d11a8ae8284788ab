//! The rocSHMEM backend, through the real `dlopen` path, over the libraries in `../stand_in/`.
//!
//! They need more than Rust, so they are ignored unless asked for. Those that look for a library in
//! vain need a machine whose system folders hold no ROCm.

mod conformance;
mod exports;
mod fences;
mod fewer_atomics;
mod hosts;
mod loading;
#[path = "../stand_in/machine.rs"]
mod machine;
mod real_hip;
mod reclaiming;
mod running;
mod setup;
mod stuck;
mod watching;
