//! Puts, gets, signals, atomics and waits.

mod queue;

pub(crate) use queue::{Fetch, OneSided, linked_source, source};
