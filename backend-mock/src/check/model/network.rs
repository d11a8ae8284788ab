//! Puts, signals and atomics between their local and their remote completion.

use std::collections::{BTreeMap, VecDeque};

use shmem_api::backend::{Atomic, Transfer};

use super::order::{Clock, Epoch, InBlock, Order, Point};
use super::schedule::Task;
use super::shadow::Mode;
use super::streams::Awaited;
use super::waits::{mode_of, span_of};
use super::{Call, Checked, Span, World};
use crate::check::worker::Reply;

/// From this size a payload is not copied aside, unless a fence holds it back. Its bytes go straight
/// to the target, which only a racing access could notice, and it still lands in a step of its own.
const LARGE: usize = 1 << 20;

/// What a stream or a block sends in one operation.
#[derive(Clone, Copy)]
pub(super) struct Message {
    pub target: usize,
    pub put: Option<Transfer>,
    pub source: Source,
    /// Applied after the put.
    pub atomic: Option<Atomic>,
    pub fetcher: Option<Fetcher>,
}

/// Where a put's bytes come from.
#[derive(Clone, Copy)]
pub(super) enum Source {
    /// The sender's heap, where the transfer says.
    Heap,
    Elsewhere(Span),
    Value(u64),
    /// Any memory that a kernel has.
    Kernel {
        span: Span,
        is_watched: bool,
        is_blocking: bool,
    },
}

/// What a kernel's thread adds to a message.
pub(super) struct FromThread {
    pub outbox: usize,
    pub fenced: Clock,
    /// What its atomic passes on.
    pub released: Clock,
}

/// Who waits for an atomic's old value.
#[derive(Clone, Copy)]
pub(super) enum Fetcher {
    /// The stream, which stores it at this offset.
    Stream(usize),
    Block(usize),
}

/// What a stream or a block has sent.
pub(super) struct Outbox {
    /// Its number as a sender in [`Order`].
    pub id: usize,
    pub fences: u32,
    pub in_flight: usize,
    /// By target.
    pub channels: BTreeMap<usize, usize>,
}

impl Outbox {
    pub fn new(order: &mut Order) -> Self {
        Self { id: order.add_sender(), fences: 0, in_flight: 0, channels: BTreeMap::new() }
    }
}

struct Packet {
    message: Message,
    call: Call,
    point: Point,
    stream: usize,
    outbox: Option<usize>,
    /// Its stream's, and its block's.
    channels: [Option<usize>; 2],
    /// In how many of them a fence holds it back.
    holds: u8,
    payload: Vec<u8>,
    /// What the sender knew, for whoever sees the atomic.
    clock: Clock,
}

/// The packets from one stream or block to one PE.
#[derive(Default)]
struct Channel {
    /// How many this channel lets land. They are all behind `fences` fences.
    free: usize,
    fences: u32,
    /// The rest, which a fence holds back.
    held: VecDeque<(u32, usize)>,
}

#[derive(Default)]
pub(super) struct Network {
    packets: Vec<Option<Packet>>,
    vacant: Vec<usize>,
    channels: Vec<Channel>,
    /// Those of running blocks, and those that the vendors' calls share on each PE, by their ids.
    pub outboxes: BTreeMap<usize, Outbox>,
    /// By PE, the ids of the latter.
    pub vendors_outboxes: BTreeMap<usize, usize>,
}

impl Network {
    /// A channel in which nothing else is, so that no fence orders what it has.
    pub fn lone_channel(&mut self, order: &mut Order, sender: usize) -> usize {
        add_channel(&mut self.channels, order, sender)
    }
}

fn add_channel(channels: &mut Vec<Channel>, order: &mut Order, sender: usize) -> usize {
    channels.push(Channel::default());
    order.add_channel(sender)
}

impl World {
    /// Completes `message` locally. Its accesses to the target count from now, since it can land at once.
    pub(super) fn send(
        &mut self,
        stream: usize,
        thread: Option<FromThread>,
        message: Message,
        call: Call,
        epoch: Epoch,
    ) -> Checked<Point> {
        let Self { network, order, streams, .. } = self;
        let id = network.vacant.pop().unwrap_or_else(|| {
            network.packets.push(None);
            network.packets.len() - 1
        });
        let (Network { channels, outboxes, .. }, target, mut holds) = (network, message.target, 0);
        let mut enter = |outbox: &mut Outbox| {
            let (fences, entry) = (outbox.fences, outbox.channels.entry(target));
            let index = *entry.or_insert_with(|| add_channel(channels, order, outbox.id));
            outbox.in_flight += 1;
            let channel = &mut channels[index];
            if channel.free > 0 && channel.fences < fences {
                channel.held.push_back((fences, id));
                holds += 1;
            } else {
                (channel.free, channel.fences) = (channel.free + 1, fences);
            }
            (index, fences)
        };
        let outer = enter(&mut streams[stream].outbox);
        let (outbox, fenced, released) = match thread {
            Some(FromThread { outbox, fenced, released }) => (Some(outbox), fenced, Some(released)),
            None => Default::default(),
        };
        let inner = outbox.and_then(|id| outboxes.get_mut(&id)).map(|outbox| enter(outbox).0);
        let point =
            order.launch(epoch, Some(outer), inner.map(|channel| InBlock { channel, fenced }));

        let mut payload = Vec::new();
        if let (Some(put), Source::Value(value)) = (message.put, message.source) {
            self.touch(Span::heap(target, put.dst, put.bytes), Mode::Write, call, point)?;
            payload.extend_from_slice(&value.to_le_bytes()[..put.bytes]);
        } else if let Some(put) = message.put {
            let goes_straight = put.bytes * put.rows >= LARGE && holds == 0;
            if !goes_straight {
                self.afford(put.bytes * put.rows, call)?;
                payload.reserve_exact(put.bytes * put.rows);
            }
            for (dst, src) in put.runs() {
                let src = match message.source {
                    Source::Elsewhere(span) | Source::Kernel { span, .. } => span,
                    _ => Span::heap(call.pe, src, put.bytes),
                };
                let dst = Span::heap(target, dst, put.bytes);
                match message.source {
                    Source::Kernel { is_watched: false, .. } => {}
                    Source::Kernel { is_blocking: false, .. } if src != dst => {
                        self.touch(src, Mode::Read, call, point)?
                    }
                    _ => self.touch(src, Mode::Read, call, epoch)?,
                }
                self.touch(dst, Mode::Write, call, point)?;
                if goes_straight {
                    self.overwrite(dst).copy(dst, src);
                } else {
                    let filled = payload.len();
                    payload.resize(filled + put.bytes, 0);
                    self.memory.read(&mut payload[filled..], src);
                }
            }
        }
        let mut clock = Clock::default();
        if let Some(atomic) = &message.atomic {
            self.touch(span_of(atomic), mode_of(atomic), call, point)?;
            clock = released.unwrap_or_else(|| self.order.clock(epoch.actor).clone());
            self.hosts[call.pe].peer_stores.fence(&clock);
        }

        let channels = [Some(outer.0), inner];
        self.network.packets[id] =
            Some(Packet { message, call, point, stream, outbox, channels, holds, payload, clock });
        if holds == 0 {
            self.schedule.push(Task::Packet(id), call.pe);
        }
        Ok(point)
    }

    /// Frees the packets behind the next fence, if one of `pe`'s was the last before it.
    fn leave_channel(&mut self, channel: usize, pe: usize) {
        let channel = &mut self.network.channels[channel];
        channel.free -= 1;
        let (0, Some(&(next, _))) = (channel.free, channel.held.front()) else { return };
        channel.fences = next;
        while let Some(&(_, id)) = channel.held.front().filter(|(fences, _)| *fences == next) {
            channel.held.pop_front();
            channel.free += 1;
            let packet = self.network.packets[id].as_mut().expect("a held packet is in flight");
            packet.holds -= 1;
            if packet.holds == 0 {
                self.schedule.push(Task::Packet(id), pe);
            }
        }
    }

    pub(super) fn land(&mut self, id: usize) -> Checked {
        let Packet { message, call, point, stream, outbox, channels, payload, clock, .. } =
            self.network.packets[id].take().expect("a packet lands once");
        self.network.vacant.push(id);
        self.log.note_landing(
            call,
            message.target,
            message.put.map_or(0, |put| put.bytes * put.rows),
        );
        channels.into_iter().flatten().for_each(|channel| self.leave_channel(channel, call.pe));

        let block = outbox.and_then(|id| self.network.outboxes.get_mut(&id));
        let mut has_drained = false;
        for outbox in [&mut self.streams[stream].outbox].into_iter().chain(block) {
            outbox.in_flight -= 1;
            has_drained |= outbox.in_flight == 0;
        }
        if self.streams[stream].outbox.in_flight == 0 {
            self.wake_streams(Awaited::Landings(stream), call.pe);
        }
        if has_drained {
            self.wake(call.pe);
        }

        if let Some(put) = message.put.filter(|_| !payload.is_empty()) {
            for ((dst, _), run) in put.runs().zip(payload.chunks(put.bytes)) {
                let dst = Span::heap(put.pe, dst, put.bytes);
                self.overwrite(dst).write(dst, run);
            }
        }
        let Some(atomic) = message.atomic else { return Ok(()) };
        let polls = self.callers.fruitless;
        let old = self.apply(&atomic, point, clock, message.fetcher.map(|_| call));
        match message.fetcher {
            Some(Fetcher::Stream(result)) => {
                let result = Span::heap(call.pe, result, atomic.width);
                let epoch = self.store_result(stream, result, old, call)?;
                self.complete(stream, epoch.into());
            }
            Some(Fetcher::Block(id)) => {
                self.answer_block(id, Reply::Value(old), self.has_polled_since(polls))
            }
            None => {}
        }
        Ok(())
    }
}
