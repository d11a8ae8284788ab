//! Puts, gets, signals, atomics and waits.

mod host;
mod queue;

pub(crate) use host::{atomic_now, signal_now, wait_now};
pub(crate) use queue::{OneSided, linked_source, source};
