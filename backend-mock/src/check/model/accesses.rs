//! A kernel's own loads, stores and atomics, and the flags that it makes of them.
//!
//! As in CUDA's memory model, a flag passes on what its writer knew at a release before the write, to a reader
//! that acquires after the read. Both fences must reach the other thread.

use std::collections::BTreeMap;
use std::ops::Range;

use shmem_api::Operation;

use super::launches::Spot;
use super::order::Clock;
use super::shadow::Mode;
use super::threads::REACHES;
use super::{Call, Checked, World};
use crate::check::trace::{Step, threads_of};
use crate::runner::{Access, AccessKind};

/// Who can learn something from a flag.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Audience {
    Block(usize),
    Pe(usize),
    All,
}

/// What the writes that a flag's value is built on have released.
pub type Flag = BTreeMap<Audience, Clock>;

impl World {
    /// The bytes have already moved.
    pub(super) fn replay_step(&mut self, id: usize, step: &Step) -> Checked {
        let (block, order) = self.block_and_order(id);
        match *step {
            Step::Fence(thread, bits) => block.threads.fence(thread, bits, order),
            Step::WarpMeets(first, lanes) => block.threads.meet(threads_of(first, lanes), order),
            Step::BlockMeets => block.threads.meet_all(order),
            Step::Accesses(thread, ref accesses) => {
                let (call, (actor, _)) = (block.call, block.threads.get(thread, order));
                order.tick(actor);
                for access in accesses {
                    let call = call.at(Operation::Kernel, Spot::Code(access.code), access.thread);
                    self.access((id, thread, actor), access, call)?;
                }
            }
        }
        Ok(())
    }

    fn access(
        &mut self,
        (id, thread, actor): (usize, u16, u32),
        access: &Access,
        call: Call,
    ) -> Checked {
        let (pe, start) = self.memory.locate(access.addresses.start);
        let bytes = start..start.saturating_add(access.addresses.len());
        // One instruction can reach into buffers that touch.
        let mut covered = start;
        while pe.is_some() && covered < bytes.end {
            covered = self.buffer_end(call, covered..bytes.end)?;
        }
        let width = bytes.len() as u8;
        let mode = match access.kind {
            AccessKind::Load => Mode::Read,
            AccessKind::FlagLoad => Mode::FlagRead(width),
            AccessKind::FlagStore | AccessKind::FlagUpdate => Mode::FlagWrite(width),
            AccessKind::DeviceAtomic if pe.is_some_and(|pe| pe != call.pe) => Mode::Write,
            AccessKind::DeviceAtomic | AccessKind::SystemAtomic => Mode::DeviceAtomic(width),
            AccessKind::Store => Mode::Write,
        };
        self.touch_bytes(pe, bytes.clone(), mode, call, self.order.now(actor).into())?;
        if mode.is_atomic() {
            self.use_flag((id, thread), access.kind, pe, bytes);
        } else if mode.writes() {
            self.note_overwrite(pe, bytes);
            if pe.is_some() {
                let deputy = self.hosts[call.pe]
                    .peer_stores
                    .deputy_of(actor)
                    .filter(|_| pe != Some(call.pe));
                let (block, order) = self.block_and_order(id);
                block.threads.note_store(deputy.unwrap_or(actor), order);
            }
        }
        Ok(())
    }

    fn use_flag(
        &mut self,
        (id, thread): (usize, u16),
        kind: AccessKind,
        pe: Option<usize>,
        bytes: Range<usize>,
    ) {
        let (space, at) = (self.space_index(pe), bytes.start);
        let Self { spaces, blocks, order, .. } = self;
        let (space, block) = (&mut spaces[space], blocks.get_mut(&id).expect("it is running"));
        let audiences: [_; REACHES] =
            [Audience::Block(id), Audience::Pe(block.call.pe), Audience::All];
        let (_, knows) = block.threads.get(thread, order);

        let mut flag =
            space.flags.remove(&at).filter(|_| kind != AccessKind::FlagStore).unwrap_or_default();
        for (acquirable, audience) in knows.acquirable.iter_mut().zip(audiences) {
            flag.get(&audience).into_iter().for_each(|released| acquirable.join(released));
        }
        if let Some(word) = space.words.get_mut(&at).filter(|_| kind != AccessKind::FlagStore) {
            let signalled = word.knowledge(order);
            knows.acquirable[1].join(&signalled);
            flag.entry(Audience::All).or_default().join(&signalled);
        }
        if kind.writes() {
            for (released, audience) in knows.released.iter().zip(audiences) {
                // A kernel's start is a release. Only a flag that is meant for others needs to show that.
                let is_bare = released.is_empty() && kind != AccessKind::DeviceAtomic;
                let released = if is_bare { &block.at_start } else { released };
                if !released.is_empty() {
                    flag.entry(audience).or_default().join(released);
                }
            }
            self.note_overwrite(pe, bytes);
            if let Some(pe) = pe.filter(|_| kind != AccessKind::DeviceAtomic) {
                self.wake_readers(pe, at);
            }
        }
        if !flag.is_empty() {
            let space = self.space_index(pe);
            self.spaces[space].flags.insert(at, flag);
        }
    }

    /// A wait or a fetching atomic acquires by itself.
    pub(super) fn acquire_flag(&mut self, (pe, offset): (usize, usize), reader: usize, actor: u32) {
        let Some(flag) = self.spaces[pe].flags.get(&offset) else { return };
        let released = [Audience::Pe(reader), Audience::All].map(|audience| flag.get(&audience));
        released.into_iter().flatten().for_each(|clock| self.order.join(actor, clock));
    }

    /// The end of the buffer in which heap offsets start. The caller's own PE is asked, because a peer
    /// may not have returned from the allocation yet.
    fn buffer_end(&self, call: Call, bytes: Range<usize>) -> Checked<usize> {
        match self.block_at(Some(call.pe), bytes.start) {
            Some((start, buffer)) => Ok(start + buffer.count * buffer.width),
            None => Err(self.out_of_bounds(call, bytes).into()),
        }
    }

    pub(super) fn check_within_buffer(&self, call: Call, bytes: Range<usize>) -> Checked {
        if bytes.is_empty() || bytes.end <= self.buffer_end(call, bytes.clone())? {
            return Ok(());
        }
        Err(self.out_of_bounds(call, bytes).into())
    }
}
