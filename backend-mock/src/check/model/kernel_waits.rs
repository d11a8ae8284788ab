//! What a kernel's threads wait for: words, and the members of a team.

use shmem_api::Operation;

use super::blocks::Need;
use super::launches::Spot;
use super::order::{Clock, Epoch};
use super::schedule::Task;
use super::shadow::Mode;
use super::{Call, Checked, Span, World};
use crate::check::worker::Reply;
use crate::runner::{Awaited, Condition, Team, Wait};

/// One member's part in the syncs of a team's kernels.
#[derive(Default)]
pub(super) struct KernelSync {
    /// The call that is in one, or else the last.
    call: Option<Call>,
    state: State,
}

#[derive(Default)]
enum State {
    #[default]
    Unused,
    /// With its signature, and what it knew.
    Arrived(u64, Clock),
    /// All have arrived, and knew this.
    Passed(Clock),
    Left(Epoch),
}

impl World {
    fn team_of(&self, call: Call, slot: usize) -> &Team {
        let kernel = call.kernel.expect("only a kernel makes these");
        &self.launches[kernel.launch as usize].heaps.teams[&slot]
    }

    /// The members that have not come to the sync in which `call` is.
    pub(in crate::check) fn missing_members(&self, call: Call, slot: usize) -> Vec<usize> {
        let has_arrived = |sync: &KernelSync| matches!(sync.state, State::Arrived(..));
        let is_missing = |&pe: &usize| !self.kernel_syncs.get(&(slot, pe)).is_some_and(has_arrived);
        self.team_of(call, slot).iter().copied().filter(is_missing).collect()
    }

    pub(super) fn arrive(
        &mut self,
        slot: usize,
        signature: u64,
        call: Call,
        actor: u32,
    ) -> Checked {
        let (sync, clock) =
            (self.kernel_syncs.entry((slot, call.pe)).or_default(), self.order.clock(actor));
        if let Some(other) = sync.call
            && !matches!(sync.state, State::Left(epoch) if clock.knows(epoch))
        {
            return Err(self.unordered_syncs(other, call).into());
        }
        *sync = KernelSync { call: Some(call), state: State::Arrived(signature, clock.clone()) };
        if !self.missing_members(call, slot).is_empty() {
            return Ok(());
        }

        let (members, mut known) = (self.team_of(call, slot).clone(), Clock::default());
        for &pe in &members {
            if let KernelSync { call: Some(other), state: State::Arrived(theirs, clock) } =
                &self.kernel_syncs[&(slot, pe)]
            {
                if *theirs != signature {
                    return Err(self.different_collectives(*other, call).into());
                }
                known.join(clock);
            }
        }
        for pe in members {
            self.kernel_syncs.entry((slot, pe)).or_default().state = State::Passed(known.clone());
            self.wake(pe);
        }
        Ok(())
    }

    /// Whether the sync was over.
    fn leave(&mut self, (id, thread): (usize, u16), slot: usize) -> bool {
        let block = self.blocks.get_mut(&id).expect("it is running");
        let sync = self.kernel_syncs.entry((slot, block.call.pe)).or_default();
        let State::Passed(known) = &sync.state else { return false };
        let (actor, _) = block.threads.get(thread, &mut self.order);
        self.order.join(actor, known);
        sync.state = State::Left(self.order.tick(actor));
        true
    }

    /// A wait reads its word from now until it ends.
    fn read_word(
        &mut self,
        Condition { offset, width, .. }: Condition,
        call: Call,
        epoch: Epoch,
    ) -> Checked {
        self.check_within_buffer(call, offset..offset + width)?;
        self.touch(Span::heap(call.pe, offset, width), Mode::AtomicRead(width as u8), call, epoch)
    }

    pub(super) fn begin_waits(&mut self, id: usize, waits: Vec<Wait>, is_idle: bool) -> Checked {
        for &Wait { thread, awaited, line, .. } in &waits {
            if let Awaited::Word(condition) = awaited {
                let (call, epoch) = self.begin_call(id, thread, Operation::Wait, line);
                self.read_word(condition, call, epoch)?;
            }
        }
        self.serve_waits(id, waits, is_idle)
    }

    /// The value with which a thread sees the condition met, if it is.
    fn look(&mut self, (id, thread): (usize, u16), is: Condition, call: Call) -> Option<u64> {
        if !is.holds(self.memory.load(Span::heap(call.pe, is.offset, is.width))) {
            return None;
        }
        let (block, order) = self.block_and_order(id);
        block.call = call;
        let asks_again = block.met.insert((thread, is.offset), is) == Some(is);
        let (actor, _) = block.threads.get(thread, order);
        Some(self.observe((is.offset, is.width), |value| is.holds(value), asks_again, call, actor))
    }

    pub(super) fn test_word(
        &mut self,
        caller: (usize, u16),
        condition: Condition,
        call: Call,
        epoch: Epoch,
    ) -> Checked {
        self.read_word(condition, call, epoch)?;
        let polls = self.callers.fruitless;
        let is_met = self.look(caller, condition, call).is_some();
        if !is_met {
            self.note_fruitless(call, call.pe);
        }
        self.answer_block(caller.0, Reply::Value(is_met.into()), self.has_polled_since(polls));
        Ok(())
    }

    pub(super) fn serve_waits(
        &mut self,
        id: usize,
        mut waits: Vec<Wait>,
        is_idle: bool,
    ) -> Checked {
        let (polls, call) = (self.callers.fruitless, self.block(id).call);
        for of_thread in waits.chunk_by_mut(|one, other| one.thread == other.thread) {
            // It learns of only one, which the seed picks.
            let count = of_thread.len();
            let first = if count > 1 { self.schedule.rng().usize(..count) } else { 0 };
            for index in (first..count).chain(0..first) {
                let Wait { thread, awaited, line, found } = &mut of_thread[index];
                *found = match *awaited {
                    Awaited::Word(condition) => {
                        let call = call.at(Operation::Wait, Spot::Line(*line), *thread);
                        self.look((id, *thread), condition, call)
                    }
                    Awaited::Members { slot, .. } => self.leave((id, *thread), slot).then_some(0),
                };
                if found.is_some() {
                    break;
                }
            }
        }
        if is_idle && waits.iter().all(|wait| wait.found.is_none()) {
            self.block(id).need = Need::Waits(waits);
            self.blocked[call.pe].push(Task::Block(id));
        } else {
            self.answer_block(id, Reply::Waits(waits), self.has_polled_since(polls));
        }
        Ok(())
    }
}
