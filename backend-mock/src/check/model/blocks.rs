//! A kernel's blocks. Each is an actor, which runs from one SHMEM call to the next in a step.

use std::collections::BTreeMap;
use std::mem;
use std::ops::Range;

use shmem_api::backend::{Atomic, Transfer};
use shmem_api::{Cmp, Operation};

use super::launches::{InKernel, Spot};
use super::network::{Fetcher, Message, Outbox, Source};
use super::order::{Clock, Epoch, Point};
use super::schedule::Task;
use super::shadow::Mode;
use super::{Call, Checked, Span, World};
use crate::check::worker::{Question, Reply, Worker};
use crate::runner::{Access, AccessKind, Origin, Request, WordWait};

/// A block that has made this many calls lets everything else run, in case it is waiting for that.
const SLICE: u64 = 512;

/// How many polls a slice of plain loads stands for, if it repeats the one before.
const POLLS_PER_SPIN: u64 = 50;

/// What a block needs before it can go on.
pub enum Need {
    /// Only to be picked by the scheduler.
    Turn(Reply),
    /// That one of these is over.
    Waits(Vec<WordWait>),
    Quiet,
    /// The landing of its fetching atomic.
    Fetch,
    /// The other PEs' blocks.
    Sync,
}

pub struct RunningBlock {
    worker: Worker,
    pub stream: usize,
    /// The last that it made.
    pub call: Call,
    pub need: Need,
    actor: u32,
    pub(super) outbox: Outbox,
    calls: u64,
    /// The non-blocking gets that its next quiet performs.
    gets: Vec<(Transfer, Call)>,
    /// The last condition that each word has met.
    met: BTreeMap<usize, Cmp>,
    /// What it did before its last pause, if that was only loads.
    loads: Vec<Access>,
}

impl RunningBlock {
    pub(super) fn new(
        worker: Worker,
        stream: usize,
        call: Call,
        actor: u32,
        outbox: Outbox,
        number: u64,
    ) -> Self {
        let (need, (calls, gets, met, loads)) = (Need::Turn(Reply::Value(number)), <_>::default());
        Self { worker, stream, call, need, actor, outbox, calls, gets, met, loads }
    }
}

/// One PE's part in the syncs and barriers of kernels.
#[derive(Clone, Default)]
pub struct KernelSync {
    /// The block that is in one.
    pub block: Option<usize>,
    /// The last one, and when it ended.
    last: Option<(Call, Epoch)>,
}

impl Call {
    /// Something else that the same block does.
    pub fn at(self, operation: Operation, spot: Spot) -> Self {
        Self { operation, kernel: self.kernel.map(|it| InKernel { spot, ..it }), ..self }
    }
}

impl World {
    fn block(&mut self, id: usize) -> &mut RunningBlock {
        self.blocks.get_mut(&id).expect("only a running block steps")
    }

    pub(super) fn step_block(&mut self, id: usize) -> Checked {
        let call = self.block(id).call;
        let launch = &self.launches[call.kernel.expect("a block is in a kernel").launch as usize];
        // A PE that has failed may have unwound past the memory that it lent.
        if self.hosts[call.pe].failure.is_some() && !launch.private.is_empty() {
            return Ok(());
        }
        let reply = match mem::replace(&mut self.block(id).need, Need::Fetch) {
            Need::Turn(reply) => reply,
            Need::Waits(waits) => return self.serve_waits(id, waits, true),
            Need::Quiet => return self.quiet_block(id),
            Need::Fetch | Need::Sync => unreachable!("whatever ends these gives the block a turn"),
        };
        let block = self.block(id);
        let (actor, (accesses, question)) = (block.actor, block.worker.resume(reply));
        let epoch = self.order.tick(actor);
        accesses.iter().try_for_each(|access| self.access(access, call, epoch))?;
        if self.block(id).worker.is_overdue() {
            let spot = accesses.first().map(|it| call.at(Operation::Kernel, Spot::Code(it.code)));
            return Err(self.endless_block(spot.unwrap_or(call)).into());
        }
        match question {
            Question::Next => self.end_block(id),
            Question::Call(Request::Pause, _) => {
                self.pause(id, accesses);
                Ok(())
            }
            Question::Call(request, line) => self.perform(id, request, line),
            Question::Waits { waits, is_idle } => {
                for run in waits.chunk_by(PartialEq::eq) {
                    let WordWait { offset, width, line, .. } = run[0];
                    let (call, word) =
                        (call.at(Operation::Wait, Spot::Line(line)), offset..offset + width);
                    self.check_within_buffer(call, word)?;
                    let mode = Mode::AtomicRead(width as u8);
                    self.touch(Span::heap(call.pe, offset, width), mode, call, epoch)?;
                }
                self.serve_waits(id, waits, is_idle)
            }
            Question::Refused(mistake, line) => {
                Err(self.mistake(call.at(Operation::Kernel, Spot::Line(line)), &mistake).into())
            }
        }
    }

    /// Lets a block go on, after all else that can step if it `rests`.
    pub(super) fn answer_block(&mut self, id: usize, reply: Reply, rests: bool) {
        let block = self.block(id);
        (block.need, block.calls) = (Need::Turn(reply), block.calls + 1);
        let pe = block.call.pe;
        if rests || block.calls.is_multiple_of(SLICE) {
            self.rest(Task::Block(id));
        } else {
            self.schedule.push(Task::Block(id), pe);
        }
    }

    fn end_block(&mut self, id: usize) -> Checked {
        let block = self.blocks.remove(&id).expect("a block ends once");
        if let Some(&(_, call)) = block.gets.first() {
            return Err(self.unfinished_get(call).into());
        }
        self.callers.fruitless = 0;
        self.next_block(block.stream, block.worker);
        Ok(())
    }

    fn pause(&mut self, id: usize, accesses: Vec<Access>) {
        let block = self.block(id);
        let only_loads = accesses.iter().all(|access| access.kind == AccessKind::Load);
        if let Some(first) = accesses.first().filter(|_| block.loads == accesses) {
            block.call = block.call.at(Operation::Kernel, Spot::Code(first.code));
            self.callers.fruitless += POLLS_PER_SPIN;
        } else {
            block.loads = if only_loads { accesses } else { Vec::new() };
        }
        self.answer_block(id, Reply::Value(0), true);
    }

    /// Checks a plain access, which has already moved its bytes.
    fn access(&mut self, access: &Access, call: Call, epoch: Epoch) -> Checked {
        let call = call.at(Operation::Kernel, Spot::Code(access.code));
        let (pe, start) = self.memory.locate(access.addresses.start);
        let bytes = start..start.saturating_add(access.addresses.len());
        // One instruction can reach into buffers that touch.
        let mut covered = start;
        while pe.is_some() && covered < bytes.end {
            covered = self.buffer_end(call, covered..bytes.end)?;
        }
        let mode = match access.kind {
            AccessKind::Load => Mode::Read,
            AccessKind::DeviceAtomic if pe.is_none_or(|pe| pe == call.pe) => {
                Mode::DeviceAtomic(bytes.len() as u8)
            }
            AccessKind::Store | AccessKind::DeviceAtomic => Mode::Write,
        };
        if mode.writes() {
            self.note_overwrite(pe, bytes.clone());
        }
        self.touch_bytes(pe, bytes, mode, call, epoch.into())
    }

    /// The end of the buffer in which heap offsets start. The caller's own PE is asked, because a peer
    /// may not have returned from the allocation yet.
    fn buffer_end(&self, call: Call, bytes: Range<usize>) -> Checked<usize> {
        match self.block_at(Some(call.pe), bytes.start) {
            Some((start, buffer)) => Ok(start + buffer.count * buffer.width),
            None => Err(self.out_of_bounds(call, bytes).into()),
        }
    }

    fn check_within_buffer(&self, call: Call, bytes: Range<usize>) -> Checked {
        if bytes.is_empty() || bytes.end <= self.buffer_end(call, bytes.clone())? {
            return Ok(());
        }
        Err(self.out_of_bounds(call, bytes).into())
    }

    fn perform(&mut self, id: usize, request: Request, line: Origin) -> Checked {
        use {Operation as O, Request as R};
        let (operation, transfer, atomic) = match request {
            R::Put(put, Some(signal)) => (O::PutSignal, Some(put), Some(signal)),
            R::Put(put, None) | R::PutValue(put, _) => (O::Put, Some(put), None),
            R::Get(get) | R::GetNbi(get) | R::GetValue(get) => (O::Get, Some(get), None),
            R::Signal(signal) => (O::Signal, None, Some(signal)),
            R::Atomic(atomic) | R::FetchingAtomic(atomic) => (O::Atomic, None, Some(atomic)),
            R::Fence => (O::Fence, None, None),
            R::Quiet => (O::Quiet, None, None),
            R::Sync | R::Pause => (O::Sync, None, None),
        };
        let block = self.block(id);
        block.call = block.call.at(operation, Spot::Line(line));
        let (call, actor, stream) = (block.call, block.actor, block.stream);
        let sides = transfer.iter().flat_map(|it| [it.dst, it.src].map(|at| at..at + it.bytes));
        let word = atomic.map(|Atomic { offset, width, .. }| offset..offset + width);
        sides.chain(word).try_for_each(|bytes| self.check_within_buffer(call, bytes))?;

        let (epoch, mut result) = (self.order.tick(actor), 0);
        let target = transfer.map(|it| it.pe).or(atomic.map(|it| it.pe)).unwrap_or(call.pe);
        let message =
            Message { target, put: transfer, source: Source::Heap, atomic, fetcher: None };
        let mut send = |message| -> Checked {
            let point = self.send(stream, Some(id), message, call, epoch)?;
            self.streams[stream].unsettled.push((call, point));
            Ok(())
        };
        match request {
            R::Put(..) | R::Signal(_) | R::Atomic(_) => send(message)?,
            R::PutValue(_, value) => send(Message { source: Source::Value(value), ..message })?,
            R::FetchingAtomic(_) => {
                let message = Message { fetcher: Some(Fetcher::Block(id)), ..message };
                return self.send(stream, Some(id), message, call, epoch).map(drop);
            }
            R::Get(get) => self.get(get, call, epoch)?,
            R::GetNbi(get) => {
                let point = self.until_quiet(id, epoch);
                self.touch(Span::heap(get.pe, get.src, get.bytes), Mode::Read, call, point)?;
                self.touch(Span::heap(call.pe, get.dst, get.bytes), Mode::Write, call, point)?;
                self.block(id).gets.push((get, call));
            }
            R::GetValue(get) => {
                let src = Span::heap(get.pe, get.src, get.bytes);
                self.touch(src, Mode::Read, call, epoch)?;
                result = self.memory.load(src);
            }
            R::Fence => self.block(id).outbox.fences += 1,
            R::Quiet => return self.quiet_block(id),
            R::Sync => return self.enter_sync(id),
            R::Pause => {}
        }
        self.answer_block(id, Reply::Value(result), false);
        Ok(())
    }

    /// The point of something that only the block's next quiet completes, and that no fence orders.
    fn until_quiet(&mut self, id: usize, epoch: Epoch) -> Point {
        let channel = self.network.add_channel(&mut self.order, id);
        self.order.launch(epoch, (channel, 0), None)
    }

    fn quiet_block(&mut self, id: usize) -> Checked {
        let block = self.block(id);
        let (pe, actor) = (block.call.pe, block.actor);
        if block.outbox.in_flight > 0 {
            block.need = Need::Quiet;
            self.blocked[pe].push(Task::Block(id));
            return Ok(());
        }
        for (get, _) in mem::take(&mut block.gets) {
            let dst = Span::heap(pe, get.dst, get.bytes);
            self.overwrite(dst).copy(dst, Span::heap(get.pe, get.src, get.bytes));
        }
        let epoch = self.order.tick(actor);
        self.order.quiet(id, epoch);
        self.answer_block(id, Reply::Value(0), false);
        Ok(())
    }

    fn serve_waits(&mut self, id: usize, mut waits: Vec<WordWait>, is_idle: bool) -> Checked {
        let RunningBlock { call, actor, .. } = *self.block(id);
        let (polls, mut found) = (self.callers.fruitless, Vec::<WordWait>::new());
        for wait in &mut waits {
            let WordWait { offset, width, cmp, line, .. } = *wait;
            // Threads that wait alike learn no more than one of them would.
            if let Some(alike) = found.iter().find(|it| (it.offset, it.cmp) == (offset, cmp)) {
                wait.found = alike.found;
            } else if cmp.holds(self.memory.load(Span::heap(call.pe, offset, width))) {
                let block = self.block(id);
                block.call = call.at(Operation::Wait, Spot::Line(line));
                let asks_again = block.met.insert(offset, cmp) == Some(cmp);
                wait.found = Some(self.observe((offset, width), cmp, asks_again, call, actor));
                found.push(*wait);
            }
        }
        if found.is_empty() && is_idle {
            self.block(id).need = Need::Waits(waits);
            self.blocked[call.pe].push(Task::Block(id));
        } else {
            self.answer_block(id, Reply::Waits(waits), self.has_polled_since(polls));
        }
        Ok(())
    }

    fn enter_sync(&mut self, id: usize) -> Checked {
        let RunningBlock { call, actor, .. } = *self.block(id);
        let KernelSync { block, last } = self.kernel_syncs[call.pe];
        let unordered = last.filter(|(_, ended)| !self.order.clock(actor).knows(*ended));
        if let Some(other) = block.map(|id| self.blocks[&id].call).or(unordered.map(|it| it.0)) {
            return Err(self.unordered_syncs(other, call).into());
        }
        self.block(id).need = Need::Sync;
        self.kernel_syncs[call.pe].block = Some(id);

        let members: Option<Vec<_>> = self.kernel_syncs.iter().map(|sync| sync.block).collect();
        let (members, mut entered) = (members.unwrap_or_default(), Clock::default());
        members.iter().for_each(|id| entered.join(self.order.clock(self.blocks[id].actor)));
        for id in members {
            let RunningBlock { call, actor, .. } = *self.block(id);
            self.order.join(actor, &entered);
            let last = Some((call, self.order.tick(actor)));
            self.kernel_syncs[call.pe] = KernelSync { block: None, last };
            self.answer_block(id, Reply::Value(0), false);
        }
        Ok(())
    }
}
