//! A kernel's blocks. Each runs from one SHMEM call to the next in a step.

use std::collections::BTreeMap;
use std::mem;

use shmem_api::Operation;
use shmem_api::backend::{Atomic, Transfer};

use super::launches::{InKernel, Spot};
use super::network::{Fetcher, FromThread, Message, Source};
use super::order::{Clock, Epoch, InBlock, Order, Point};
use super::schedule::Task;
use super::shadow::Mode;
use super::threads::{SYSTEM, Threads};
use super::{Call, Checked, Span, World};
use crate::check::trace::Step;
use crate::check::worker::{Question, Reply, Worker};
use crate::runner::{ACQUIRES, Access, Condition, Move, Origin, RELEASES, Request, Rules, Wait};

/// A block that has made this many calls lets everything else run, in case it is waiting for that.
const SLICE: u64 = 512;

/// How many polls a slice of plain loads stands for, if it repeats the one before.
const POLLS_PER_SPIN: u64 = 50;

/// What a block needs before it can go on.
pub enum Need {
    /// Only to be picked by the scheduler.
    Turn(Reply),
    /// That one of these is over.
    Waits(Vec<Wait>),
    /// For this thread.
    Quiet(u16),
    /// The landing of its fetching atomic.
    Fetch,
}

/// What a signal or an atomic passes on, of all that is complete for its thread.
#[derive(Clone, Copy)]
enum Vouches {
    All,
    /// A vendor's bare one is not ordered after plain stores.
    Fenced,
    BeforeTheBlock,
}

pub struct RunningBlock {
    pub(in crate::check) worker: Worker,
    pub stream: usize,
    /// Where its stream keeps its actors.
    pub(super) slot: usize,
    /// The last that it made.
    pub call: Call,
    pub need: Need,
    pub(super) threads: Threads,
    pub(super) at_start: Clock,
    pub(super) outbox: usize,
    calls: u64,
    /// The non-blocking gets that it must complete.
    pub(super) gets: Vec<(Call, Point)>,
    /// The last condition that each thread has seen each word meet.
    pub(super) met: BTreeMap<(u16, usize), Condition>,
    /// What it did before its last pause, if that wrote nothing.
    loads: Vec<Step>,
}

impl RunningBlock {
    pub(super) fn new(
        worker: Worker,
        (stream, slot): (usize, usize),
        call: Call,
        threads: Threads,
        outbox: usize,
        number: u64,
    ) -> Self {
        let (need, (calls, gets, met, loads)) = (Need::Turn(Reply::Value(number)), <_>::default());
        let at_start = threads.common.clock.clone();
        Self {
            worker,
            stream,
            slot,
            call,
            need,
            threads,
            at_start,
            outbox,
            calls,
            gets,
            met,
            loads,
        }
    }
}

impl Call {
    /// Something else that the same block does.
    pub fn at(self, operation: Operation, spot: Spot, thread: u16) -> Self {
        Self { operation, kernel: self.kernel.map(|it| InKernel { spot, thread, ..it }), ..self }
    }
}

fn accesses_in(steps: &[Step]) -> impl Iterator<Item = &Access> {
    steps.iter().flat_map(|step| match step {
        Step::Accesses(_, accesses) => &accesses[..],
        _ => &[],
    })
}

impl World {
    pub(super) fn block_and_order(&mut self, id: usize) -> (&mut RunningBlock, &mut Order) {
        (self.blocks.get_mut(&id).expect("only a running block steps"), &mut self.order)
    }

    pub(super) fn block(&mut self, id: usize) -> &mut RunningBlock {
        self.block_and_order(id).0
    }

    /// Notes a thread's call, and gives it and its moment.
    pub(super) fn begin_call(
        &mut self,
        id: usize,
        thread: u16,
        operation: Operation,
        line: Origin,
    ) -> (Call, Epoch) {
        let (block, order) = self.block_and_order(id);
        block.call = block.call.at(operation, Spot::Line(line), thread);
        let (actor, _) = block.threads.get(thread, order);
        (block.call, order.tick(actor))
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
            Need::Quiet(thread) => return self.quiet_thread(id, thread),
            Need::Fetch => unreachable!("its landing gives the block a turn"),
        };
        let (steps, question) = self.block(id).worker.resume(reply);
        steps.iter().try_for_each(|step| self.replay_step(id, step))?;
        let at_access = |it: &Access| call.at(Operation::Kernel, Spot::Code(it.code), it.thread);
        let last_seen = accesses_in(&steps).next().map(at_access);
        if self.block(id).worker.is_overdue() {
            return Err(self.endless_block(last_seen.unwrap_or(call)).into());
        }
        match question {
            Question::Next(_) => self.end_block(id),
            Question::Pause => {
                self.pause(id, steps, last_seen);
                Ok(())
            }
            Question::Call { thread, request, line, is_watched } => {
                self.perform((id, thread), request, line, is_watched)
            }
            Question::Waits { waits, is_idle } => self.begin_waits(id, waits, is_idle),
            Question::Refused(mistake, line) => {
                let call = call.at(Operation::Kernel, Spot::Line(line), Access::SEVERAL);
                Err(self.mistake(call, &mistake).into())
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

    fn pause(&mut self, id: usize, mut steps: Vec<Step>, last_seen: Option<Call>) {
        let block = self.block(id);
        // A pause can come at any place in a loop.
        steps.retain(|step| matches!(step, Step::Accesses(..)));
        steps.dedup();
        if let Some(call) = last_seen.filter(|_| block.loads == steps) {
            block.call = call;
            self.callers.fruitless += POLLS_PER_SPIN;
        } else {
            let writes = accesses_in(&steps).any(|access| access.kind.writes());
            block.loads = if writes { Vec::new() } else { steps };
        }
        self.answer_block(id, Reply::Value(0), true);
    }

    fn perform(
        &mut self,
        (id, thread): (usize, u16),
        request: Request,
        line: Origin,
        is_watched: bool,
    ) -> Checked {
        use {Operation as O, Request as R};
        let (operation, atomic) = match request {
            R::Put(_, Some(signal)) => (O::PutSignal, Some(signal)),
            R::Put(_, None) | R::PutValue(..) => (O::Put, None),
            R::Get(_) | R::GetValue(_) => (O::Get, None),
            R::Signal(signal) | R::ReadySignal(signal) => (O::Signal, Some(signal)),
            R::Atomic(atomic) | R::FetchingAtomic(atomic) => (O::Atomic, Some(atomic)),
            R::Fence => (O::Fence, None),
            R::Quiet => (O::Quiet, None),
            R::Test(_) => (O::Wait, None),
            R::Arrive { .. } | R::Pause => (O::Sync, None),
        };
        let (call, epoch) = self.begin_call(id, thread, operation, line);
        if let Some(Atomic { offset, width, .. }) = atomic {
            self.check_within_buffer(call, offset..offset + width)?;
        }
        let target = atomic.map_or(call.pe, |atomic| atomic.pe);
        let message = Message { target, put: None, source: Source::Heap, atomic, fetcher: None };
        let vouches = match (request, line.rules) {
            (R::ReadySignal(_), _) => Vouches::BeforeTheBlock,
            (R::Put(..), _) | (_, Rules::Ours) => Vouches::All,
            _ => Vouches::Fenced,
        };
        let send =
            |world: &mut Self, message| world.send_from((id, thread), message, call, vouches);
        let mut result = 0;
        match request {
            R::Put(moved @ Move { pe, offset, bytes, is_blocking, .. }, _) => {
                let source = Source::Kernel {
                    span: self.local_side(id, moved, call)?,
                    is_watched,
                    is_blocking,
                };
                let put = Some(Transfer::contiguous(pe, offset, 0, bytes));
                send(self, Message { target: pe, put, source, ..message })?
            }
            R::PutValue(put, value) => {
                self.check_within_buffer(call, put.dst..put.dst + put.bytes)?;
                send(
                    self,
                    Message {
                        target: put.pe,
                        put: Some(put),
                        source: Source::Value(value),
                        ..message
                    },
                )?
            }
            R::Signal(_) | R::ReadySignal(_) | R::Atomic(_) => send(self, message)?,
            R::FetchingAtomic(_) => {
                return send(self, Message { fetcher: Some(Fetcher::Block(id)), ..message });
            }
            R::Get(moved) => {
                let (dst, src) = (
                    self.local_side(id, moved, call)?,
                    Span::heap(moved.pe, moved.offset, moved.bytes),
                );
                let point = match moved.is_blocking {
                    true => epoch.into(),
                    false => self.until_quiet(id, call, epoch, line.rules),
                };
                // Only a racing access could tell that the bytes move at once.
                self.touch(src, Mode::Read, call, point)?;
                if is_watched && dst != src {
                    self.touch(dst, Mode::Write, call, point)?;
                }
                self.overwrite(dst).copy(dst, src);
            }
            R::GetValue(get) => {
                let src = Span::heap(get.pe, get.src, get.bytes);
                self.check_within_buffer(call, src.range())?;
                self.touch(src, Mode::Read, call, epoch)?;
                result = self.memory.load(src);
            }
            R::Fence => self.fence_thread(id, thread),
            R::Quiet => return self.quiet_thread(id, thread),
            R::Test(condition) => return self.test_word((id, thread), condition, call, epoch),
            R::Arrive { slot, signature } => self.arrive(slot, signature, call, epoch.actor)?,
            R::Pause => {}
        }
        self.answer_block(id, Reply::Value(result), false);
        Ok(())
    }

    /// Also checks that neither side leaves its buffer.
    fn local_side(
        &self,
        id: usize,
        Move { local, offset, bytes, .. }: Move,
        call: Call,
    ) -> Checked<Span> {
        self.check_within_buffer(call, offset..offset + bytes)?;
        let (Some(pe), offset) = self.memory.locate(local) else {
            return Ok(self.blocks[&id].worker.span(local, bytes));
        };
        self.check_within_buffer(call, offset..offset + bytes)
            .map(|()| Span::heap(pe, offset, bytes))
    }

    fn send_from(
        &mut self,
        (id, thread): (usize, u16),
        message: Message,
        call: Call,
        vouches: Vouches,
    ) -> Checked {
        let (block, order) = (self.blocks.get_mut(&id).expect("it is running"), &mut self.order);
        let (actor, knows) = block.threads.get(thread, order);
        self.hosts[call.pe].peer_stores.fence(&knows.released[SYSTEM]);
        let (fenced, epoch, stream) = (knows.fenced.clone(), order.now(actor), block.stream);
        let released = match vouches {
            _ if message.atomic.is_none() => Clock::default(),
            Vouches::All => order.clock(actor).clone(),
            Vouches::Fenced => block.threads.without_unfenced(actor, order),
            Vouches::BeforeTheBlock => self.hosts[call.pe].peer_stores.left_out_of(&block.at_start),
        };
        let from = FromThread { outbox: block.outbox, fenced, released };
        let point = self.send(stream, Some(from), message, call, epoch)?;
        if message.fetcher.is_none() {
            self.streams[stream].unsettled.push((call, point));
        }
        Ok(())
    }

    /// The point of a get that only a quiet completes. For a vendor's, that of the stream will do.
    fn until_quiet(&mut self, id: usize, call: Call, epoch: Epoch, rules: Rules) -> Point {
        let RunningBlock { stream, outbox, .. } = *self.block(id);
        let mut channel = |sender| self.network.lone_channel(&mut self.order, sender);
        let in_stream =
            (rules != Rules::Ours).then(|| (channel(self.streams[stream].outbox.id), 0));
        let in_block = InBlock { channel: channel(outbox), fenced: Clock::default() };
        let point = self.order.launch(epoch, in_stream, Some(in_block));
        match in_stream {
            Some(_) => self.streams[stream].unsettled.push((call, point)),
            None => self.block(id).gets.push((call, point)),
        }
        point
    }

    fn fence_thread(&mut self, id: usize, thread: u16) {
        let (block, order) = self.block_and_order(id);
        block.threads.fence(thread, SYSTEM as u8 | ACQUIRES | RELEASES, order);
        let (outbox, (actor, knows)) = (block.outbox, block.threads.get(thread, order));
        knows.fenced = order.clock(actor).clone();
        // Packets wait for other threads' too, which the clocks do not count on.
        self.network.outboxes.entry(outbox).and_modify(|outbox| outbox.fences += 1);
    }

    fn quiet_thread(&mut self, id: usize, thread: u16) -> Checked {
        let RunningBlock { call, outbox, .. } = *self.block(id);
        if self.network.outboxes[&outbox].in_flight > 0 {
            self.block(id).need = Need::Quiet(thread);
            self.blocked[call.pe].push(Task::Block(id));
            return Ok(());
        }
        let (block, order) = self.block_and_order(id);
        let (actor, _) = block.threads.get(thread, order);
        let epoch = order.tick(actor);
        order.quiet_thread(outbox, epoch);
        block.threads.fence(thread, SYSTEM as u8 | ACQUIRES | RELEASES, order);
        block.gets.retain(|&(_, point)| !order.clock(actor).knows(point.epoch));
        self.answer_block(id, Reply::Value(0), false);
        Ok(())
    }
}
