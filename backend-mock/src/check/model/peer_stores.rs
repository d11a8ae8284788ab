//! Plain stores to other PEs, for which a GPU needs a fence that a kernel's end does not include.
//!
//! `signal_ready` and the collectives that move data make no such fence, and so pass them on to nobody.

use std::collections::BTreeMap;

use super::order::{Clock, Epoch};

/// By actor, the times of its first and last store that no fence of its PE has covered.
#[derive(Default)]
pub struct PeerStores(BTreeMap<u32, (u32, u32)>);

impl PeerStores {
    pub fn note(&mut self, Epoch { actor, time }: Epoch) {
        self.0.entry(actor).or_insert((time, time)).1 = time;
    }

    /// The PE has made a fence that knew `clock`.
    pub fn fence(&mut self, clock: &Clock) {
        self.0.retain(|&actor, (first, last)| {
            *first = (clock.time(actor) + 1).max(*first);
            first <= last
        });
    }

    /// What `clock` knows, up to each of these.
    pub fn left_out_of(&self, clock: &Clock) -> Clock {
        let mut known = clock.clone();
        for (&actor, &(first, _)) in &self.0 {
            if known.time(actor) >= first {
                *known.time_mut(actor) = first - 1;
            }
        }
        known
    }
}
