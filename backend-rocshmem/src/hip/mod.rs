//! The HIP runtime and one GPU. This layer knows nothing of rocSHMEM's library.

pub mod gpu;
mod modules;
pub mod queues;
pub mod runtime;
