//! Groups of PEs, and their hosts' collectives.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use super::{Signature, Site};
use crate::reduce::Reducer;
use crate::{DType, Error, Operation, ReduceOp, Result};

/// The teams that exist from the start.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Scope {
    /// Every PE.
    World,
    /// The PEs on this host.
    Node,
    /// The PEs that all have each other's heaps mapped.
    Shared,
}

impl Scope {
    /// How many slots come before those of split teams.
    pub const SLOTS: usize = 3;
}

/// An ordered group of PEs, as one of them sees it.
///
/// A team occupies a *slot*, which is the same on all its members and names it in a
/// [`Collective`](super::Collective). There are [`Scope::SLOTS`] plus `SHMEM_MAX_TEAMS` of them.
///
/// # Safety
/// See [`Shmem`](super::Shmem).
pub unsafe trait Team: Send + Sync {
    /// The world rank of each member, by team rank.
    fn members(&self) -> &[usize];

    /// Translates a world rank into a team rank.
    fn rank_of(&self, pe: usize) -> Option<usize> {
        // Most teams are in rising order.
        let members = self.members();
        members.binary_search(&pe).ok().or_else(|| members.iter().position(|&member| member == pe))
    }

    /// Heap offsets that the typed layer may use as this team's buffer: at least 256 bytes, aligned
    /// to 256, and equal on all members.
    fn staging(&self) -> Range<usize>;

    /// Whether [`Stream::submit_any`](super::Stream::submit_any) serves it, which is the same on all members. If so, the backend may
    /// use [`staging`](Self::staging) for that. If not, the typed layer copies through there.
    fn takes_any_memory(&self) -> bool {
        false
    }

    /// Bounds this PE's later waits for the team's members by `timeout`, in place of `SHMEM_TIMEOUT`.
    ///
    /// # Errors
    /// [`Error::Unsupported`], or a fatal error.
    fn set_timeout(&self, timeout: Duration) -> Result<()> {
        let (_, reason) = (timeout, "its teams have no timeouts of their own".into());
        Err(Error::Unsupported { backend: "selected", operation: Operation::TeamOf, reason })
    }

    /// Gathers `mine` from every member's host into `all`, in rank order. Collective. It is ordered
    /// with the team's other exchanges, and with no stream.
    ///
    /// # Safety
    /// `all` holds as much as `mine` for each member. `mine` is what `call` says, because the members
    /// lay out their heaps by it.
    ///
    /// # Errors
    /// [`Error::Mismatch`] if the members' signatures differ, or another fatal error.
    unsafe fn exchange(
        &self,
        call: &Signature,
        mine: &[u8],
        all: &mut [u8],
        site: Site,
    ) -> Result<()>;

    /// Replaces `values` by their reduction over the members' hosts, in rank order. Collective, and
    /// ordered as an [`exchange`](Self::exchange) is. By default every member reads all the others' values.
    ///
    /// # Safety
    /// Equal `call`s mean equal arguments. `dtype` has the operator, and there is at least one whole element.
    ///
    /// # Errors
    /// As for `exchange`.
    unsafe fn all_reduce(
        &self,
        call: &Signature,
        values: &mut [u8],
        dtype: DType,
        op: ReduceOp,
        site: Site,
    ) -> Result<()> {
        let (size, mut reducer, mut all) = (self.members().len(), Reducer::default(), Vec::new());
        for chunk in values.chunks_mut(Reducer::CHUNK) {
            let bytes = chunk.len();
            all.resize(bytes * size, 0);
            // SAFETY: there is a slot for each member, and the signature is the program's own call.
            unsafe { self.exchange(call, chunk, &mut all, site) }?;
            chunk.copy_from_slice(reducer.reduce(dtype, op, size, bytes, |rank, input| {
                input.copy_from_slice(&all[rank * bytes..][..bytes]);
                Ok(())
            })?);
        }
        Ok(())
    }

    /// Makes the team of ranks `start`, `start + stride`, ... in `slot`; gives `None` to the others.
    /// Collective over this team, with equal arguments. An exchange follows before the team is used.
    ///
    /// # Safety
    /// The `size` ranks exist, and the slot is free on the new team's members.
    ///
    /// # Errors
    /// [`Error::TeamLimit`] if the backend has no such slot or the vendor no more teams, or a fatal error.
    unsafe fn split(
        &self,
        start: usize,
        stride: usize,
        size: usize,
        slot: usize,
    ) -> Result<Option<Arc<dyn Team>>>;

    /// Frees the team's slot.
    ///
    /// # Safety
    /// No member uses the team any more.
    unsafe fn destroy(&self) {}
}
