//! Happens-before.
//!
//! Hosts, streams and the threads of kernels are *actors*, with a vector clock each. A put, signal or atomic also has a
//! *landing*, which program order does not reach. Landings get no clock components: there would be one
//! per pair of PEs, and they still could not say that a signal vouches for its own payload alone.
//! Instead a landing remembers its *witnesses*, the moments at which some actor learned of it. Whoever
//! knows of one of those moments knows of the landing.

use std::collections::BTreeMap;

pub use super::clock::{Clock, Epoch};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LandingId(u32);

/// When an access happens: at `epoch`, or at any time from then until its landing.
#[derive(Clone, Copy, Debug)]
pub struct Point {
    pub epoch: Epoch,
    pub landing: Option<LandingId>,
}

impl From<Epoch> for Point {
    fn from(epoch: Epoch) -> Self {
        Self { epoch, landing: None }
    }
}

/// A landing's place in its stream's channel.
#[derive(Clone, Copy)]
struct Position {
    channel: u32,
    /// How many fences and quiets its sender had run before it.
    fences: u32,
    quiets: u32,
}

/// A landing's place in its block's channel. A block's threads have no one order, so a fence or a quiet
/// covers what its thread knew to have been sent.
#[derive(Clone)]
pub struct InBlock {
    pub channel: usize,
    /// What the fences before it covered.
    pub fenced: Clock,
}

struct Landing {
    /// What a block sends is in its stream's channel too, so the fences and quiets of both count.
    in_stream: Option<Position>,
    in_block: Option<InBlock>,
    witnesses: Vec<Epoch>,
}

/// For each actor, the moments at which it learned that all that a clock knew to have been sent had landed.
#[derive(Default)]
struct Coverage(BTreeMap<u32, Vec<(u32, Clock)>>);

impl Coverage {
    fn add(&mut self, moment: Epoch, mut sent: Clock) {
        let log = self.0.entry(moment.actor).or_default();
        log.last().into_iter().for_each(|(_, before)| sent.join(before));
        log.push((moment.time, sent));
    }

    /// Whether whoever has `clock` knows that what was sent at `epoch` has landed.
    fn covers(&self, epoch: Epoch, clock: &Clock) -> bool {
        self.0.iter().any(|(&actor, log)| {
            let known = clock.time(actor);
            let earlier = &log[..log.partition_point(|&(time, _)| time <= known)];
            earlier.last().is_some_and(|(_, sent)| sent.knows(epoch))
        })
    }
}

/// All that one stream or block sends to one PE.
struct Channel {
    sender: usize,
    /// For each actor that has seen a landing here, the number of fences before that landing and the
    /// time, both rising. It then knew of every landing behind fewer fences.
    witnesses: Vec<(u32, Vec<(u32, u32)>)>,
    /// The same for a block's.
    coverage: Coverage,
}

#[derive(Default)]
pub struct Order {
    clocks: Vec<Clock>,
    landings: Vec<Landing>,
    channels: Vec<Channel>,
    /// The moments at which each sender's quiets ended.
    quiets: Vec<Vec<Epoch>>,
    /// The same for blocks, by sender.
    blocks_quiets: BTreeMap<usize, Coverage>,
}

impl Order {
    pub fn add_actor(&mut self) -> u32 {
        self.clocks.push(Clock::default());
        self.clocks.len() as u32 - 1
    }

    pub fn add_sender(&mut self) -> usize {
        self.quiets.push(Vec::new());
        self.quiets.len() - 1
    }

    pub fn add_channel(&mut self, sender: usize) -> usize {
        self.channels.push(Channel {
            sender,
            witnesses: Vec::new(),
            coverage: Coverage::default(),
        });
        self.channels.len() - 1
    }

    /// The size of its lists, which double when they are full.
    pub fn list_bytes(&self) -> usize {
        let quiets = self.quiets.iter().map(|quiets| size_of_val(&quiets[..]));
        size_of_val(&self.landings[..]) + size_of_val(&self.channels[..]) + quiets.sum::<usize>()
    }

    pub fn clock(&self, actor: u32) -> &Clock {
        &self.clocks[actor as usize]
    }

    pub fn now(&self, actor: u32) -> Epoch {
        Epoch { actor, time: self.clock(actor).time(actor) }
    }

    /// Starts a moment that nobody else knows of.
    pub fn tick(&mut self, actor: u32) -> Epoch {
        let time = self.clocks[actor as usize].time_mut(actor);
        *time += 1;
        Epoch { actor, time: *time }
    }

    pub fn learn(&mut self, actor: u32, epoch: Epoch) {
        let time = self.clocks[actor as usize].time_mut(epoch.actor);
        *time = epoch.time.max(*time);
    }

    pub fn join(&mut self, actor: u32, known: &Clock) {
        self.clocks[actor as usize].join(known);
    }

    /// The point of something sent at `epoch`. `in_stream` is a channel, and the number of fences before it.
    pub fn launch(
        &mut self,
        epoch: Epoch,
        in_stream: Option<(usize, u32)>,
        in_block: Option<InBlock>,
    ) -> Point {
        let in_stream = in_stream.map(|(channel, fences)| {
            let quiets = self.quiets[self.channels[channel].sender].len() as u32;
            Position { channel: channel as u32, fences, quiets }
        });
        self.landings.push(Landing { in_stream, in_block, witnesses: Vec::new() });
        Point { epoch, landing: Some(LandingId(self.landings.len() as u32 - 1)) }
    }

    /// Makes `epoch` a witness of all that `sender` has sent.
    pub fn quiet(&mut self, sender: usize, epoch: Epoch) {
        self.quiets[sender].push(epoch);
    }

    /// Makes `epoch`, which is now, a witness of all that its actor knows a block's `sender` to have sent.
    pub fn quiet_thread(&mut self, sender: usize, epoch: Epoch) {
        let sent = self.clock(epoch.actor).clone();
        self.blocks_quiets.entry(sender).or_default().add(epoch, sent);
    }

    /// Makes `epoch`, which is now, a witness of a landing and of those that a fence put before it.
    pub fn witness(&mut self, point: Point, epoch: Epoch) {
        let Some(LandingId(id)) = point.landing else { return };
        if self.is_known(point, self.clock(epoch.actor)) {
            return;
        }
        let landing = &mut self.landings[id as usize];
        landing.witnesses.push(epoch);
        if let Some(InBlock { channel, fenced }) = &landing.in_block
            && !fenced.is_empty()
        {
            self.channels[*channel].coverage.add(epoch, fenced.clone());
        }
        if let Some(position) = landing.in_stream.filter(|position| position.fences > 0) {
            let witnesses = &mut self.channels[position.channel as usize].witnesses;
            let seen = (position.fences, epoch.time);
            match witnesses.iter_mut().find(|(actor, _)| *actor == epoch.actor) {
                Some((_, log)) if log.last().is_some_and(|&(fences, _)| fences >= seen.0) => {}
                Some((_, log)) => log.push(seen),
                None => witnesses.push((epoch.actor, vec![seen])),
            }
        }
    }

    /// Whether whoever has `clock` is sure that `point` has passed.
    pub fn is_known(&self, point: Point, clock: &Clock) -> bool {
        let Some(LandingId(id)) = point.landing else { return clock.knows(point.epoch) };
        let landing = &self.landings[id as usize];
        landing.in_stream.is_some_and(|position| self.is_passed(position, clock))
            || landing.witnesses.iter().any(|&witness| clock.knows(witness))
            || landing.in_block.as_ref().is_some_and(|InBlock { channel, .. }| {
                let Channel { sender, coverage, .. } = &self.channels[*channel];
                let mut all = self.blocks_quiets.get(sender).into_iter().chain([coverage]);
                all.any(|coverage| coverage.covers(point.epoch, clock))
            })
    }

    /// Whether whoever has `clock` knows of a later quiet, or of a landing behind a later fence.
    fn is_passed(&self, position: Position, clock: &Clock) -> bool {
        let channel = &self.channels[position.channel as usize];
        let quiet = self.quiets[channel.sender].get(position.quiets as usize);
        quiet.is_some_and(|&quiet| clock.knows(quiet))
            || channel.witnesses.iter().any(|&(actor, ref log)| {
                let behind_it = log.partition_point(|&(fences, _)| fences <= position.fences);
                log.get(behind_it).is_some_and(|&(_, time)| clock.knows(Epoch { actor, time }))
            })
    }

    /// Whether `earlier` is over before `now` can begin. The actor of `now` has not moved on from it.
    pub fn precedes(&self, earlier: Point, now: Point) -> bool {
        let is_fenced = earlier.landing.zip(now.landing).is_some_and(|(first, second)| {
            let [first, second] = [first, second].map(|id| &self.landings[id.0 as usize]);
            let in_blocks = first.in_block.as_ref().zip(second.in_block.as_ref());
            (first.in_stream.zip(second.in_stream))
                .is_some_and(|(a, b)| a.channel == b.channel && a.fences < b.fences)
                || in_blocks
                    .is_some_and(|(a, b)| a.channel == b.channel && b.fenced.knows(earlier.epoch))
        });
        is_fenced || self.is_known(earlier, self.clock(now.epoch.actor))
    }
}
