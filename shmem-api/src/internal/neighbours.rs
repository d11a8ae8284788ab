//! Where the PEs are.

use std::ops::Range;

use bytemuck::{bytes_of, cast_slice_mut};

use super::{SyncArea, Wire, digest};
use crate::backend::Signature;
use crate::{Operation, Result};

/// Which PEs share a host, and which have each other mapped.
#[derive(Debug)]
pub struct Neighbours {
    places: Vec<Names>,
}

/// Each is equal for two PEs exactly if they have that in common.
#[derive(Clone, Copy, Debug, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Names {
    /// The host.
    pub node: u64,
    /// The set of PEs that are mapped.
    pub mapped: u64,
    /// The real machine, whatever hosts the job pretends to have.
    pub machine: u64,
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
        let mut places = vec![Names::default(); world.len()];
        let call = Signature::new(Operation::Start);
        let mine = Names { node: digest((machine, pretend_host)), mapped: digest(mapped), machine };
        sync.exchange(wire, world, &call, bytes_of(&mine), cast_slice_mut(&mut places))?;
        Ok(Self { places })
    }

    /// The PEs on `pe`'s host.
    pub fn node(&self, pe: usize) -> Vec<usize> {
        self.alike(pe, |names| names.node)
    }

    /// What `pe` has in common with others.
    pub fn names(&self, pe: usize) -> Names {
        self.places[pe]
    }

    /// The PEs that have the same PEs mapped as `pe`. Each counts itself, so they have each other.
    pub fn shared(&self, pe: usize) -> Vec<usize> {
        self.alike(pe, |names| names.mapped)
    }

    /// Whether all of these PEs have each other mapped.
    pub fn are_mapped(&self, pes: &[usize]) -> bool {
        pes.iter().all(|&pe| self.places[pe].mapped == self.places[pes[0]].mapped)
    }

    fn alike(&self, pe: usize, name: fn(Names) -> u64) -> Vec<usize> {
        (0..self.places.len())
            .filter(|&other| name(self.places[other]) == name(self.places[pe]))
            .collect()
    }
}
