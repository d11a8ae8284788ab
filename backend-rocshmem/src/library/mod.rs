//! rocSHMEM's host library: loading it, starting it, and calling it.

pub mod bootstrap;
pub mod coherence;
mod started;
mod transport;
pub mod variables;
