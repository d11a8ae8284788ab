//! rocSHMEM's host library: loading it, starting it, and calling it.

pub mod bootstrap;
mod coherence;
pub mod loaded;
mod reductions;
pub mod relinked;
mod started;
mod transport;
pub mod variables;
