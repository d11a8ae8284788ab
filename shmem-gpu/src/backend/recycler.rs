//! Driver objects whose handles were dropped.
//!
//! A drop may run during a graph capture, where a driver call would ruin it, so objects wait here until
//! a later call reuses or destroys them.

use std::collections::BTreeSet;
use std::mem::take;

use parking_lot::Mutex;
use shmem_api::Result;

use crate::failure::Health;
use crate::vendor::deadline::OWN_WORK;
use crate::vendor::{Driver, RawEvent, RawGraph, RawStream};

#[derive(Default)]
pub(super) struct Recycler {
    pub streams: Mutex<Vec<RawStream>>,
    pub graphs: Mutex<Vec<RawGraph>>,
    /// These are reused, and never destroyed.
    pub events: Mutex<Vec<RawEvent>>,
    /// Sizes and addresses. Freeing waits for the whole device, so these are reused while there is room.
    pub memory: Mutex<BTreeSet<(usize, usize)>>,
}

impl Recycler {
    /// Busy streams stay, so that a split can still ask after them.
    pub fn destroy_streams_and_graphs(&self, driver: &dyn Driver) -> Result<()> {
        let (mut streams, graphs) = (self.streams.lock(), take(&mut *self.graphs.lock()));
        // SAFETY: each was put here by the drop of its only handle.
        unsafe {
            streams
                .extract_if(.., |&mut stream| driver.is_idle(stream) != Ok(false))
                .try_for_each(|stream| driver.destroy_stream(stream))?;
            graphs.into_iter().try_for_each(|graph| driver.destroy_graph(graph))
        }
    }

    /// The size and address of a dropped block that suits `size`.
    pub fn reuse(&self, size: usize) -> Option<(usize, usize)> {
        let mut dropped = self.memory.lock();
        let least = dropped.range((size, 0)..).next().copied();
        dropped.take(&least.filter(|&(held, _)| held / 2 <= size)?)
    }

    pub fn free_memory(&self, health: &Health) -> Result<()> {
        let memory = take(&mut *self.memory.lock());
        health.wait_in_driver("freeing memory", OWN_WORK, |driver| {
            // SAFETY: each was put here once no stream needed it any more.
            memory.into_iter().try_for_each(|(_, address)| unsafe { driver.free(address) })
        })
    }
}
