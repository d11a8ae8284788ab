//! Where the PEs are.

use std::ops::Range;

use bytemuck::{bytes_of, cast_slice_mut};

use super::{SyncArea, Wire, digest};
use crate::backend::Signature;
use crate::{Operation, Result};

/// Which PEs share a host, and which have each other mapped.
#[derive(Debug)]
pub struct Neighbours {
    /// By PE: a name for its host, one for the set of PEs that it has mapped, and one for its real machine.
    places: Vec<[u64; 3]>,
}

impl Neighbours {
    /// Learns them on the world's sync area.
    ///
    /// # Errors
    /// As for [`SyncArea::barrier`].
    pub fn discover(
        sync: &mut SyncArea,
        wire: &impl Wire,
        world: &[usize],
        pretend_host: &Range<usize>,
        is_mapped: impl Fn(usize) -> bool,
    ) -> Result<Self> {
        let name = |file| std::fs::read(file).unwrap_or_default();
        let machine =
            digest((name("/proc/sys/kernel/hostname"), name("/proc/sys/kernel/random/boot_id")));
        let mapped: Vec<_> =
            world.iter().filter(|&&pe| pe == wire.rank() || is_mapped(pe)).collect();
        let mut places = vec![[0; 3]; world.len()];
        let call = Signature::new(Operation::Start);
        let mine = [digest((machine, pretend_host)), digest(mapped), machine];
        sync.exchange(wire, world, &call, bytes_of(&mine), cast_slice_mut(&mut places))?;
        Ok(Self { places })
    }

    /// The PEs on `pe`'s host.
    pub fn node(&self, pe: usize) -> Vec<usize> {
        self.alike(pe, 0)
    }

    /// The same, whatever hosts the job pretends to have.
    pub fn machine(&self, pe: usize) -> Vec<usize> {
        self.alike(pe, 2)
    }

    /// The PEs that have the same PEs mapped as `pe`. Each counts itself, so they have each other.
    pub fn shared(&self, pe: usize) -> Vec<usize> {
        self.alike(pe, 1)
    }

    /// Whether all of these PEs have each other mapped.
    pub fn are_mapped(&self, pes: &[usize]) -> bool {
        pes.iter().all(|&pe| self.places[pe][1] == self.places[pes[0]][1])
    }

    fn alike(&self, pe: usize, aspect: usize) -> Vec<usize> {
        (0..self.places.len())
            .filter(|&other| self.places[other][aspect] == self.places[pe][aspect])
            .collect()
    }
}
