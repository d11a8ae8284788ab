//! Happens-before.
//!
//! Hosts, streams and blocks are *actors*, with a vector clock each. A put, signal or atomic also has a
//! *landing*, which program order does not reach. Landings get no clock components: there would be one
//! per pair of PEs, and they still could not say that a signal vouches for its own payload alone.
//! Instead a landing remembers its *witnesses*, the moments at which some actor learned of it. Whoever
//! knows of one of those moments knows of the landing.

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

/// A landing's place in a channel.
#[derive(Clone, Copy)]
struct Position {
    channel: u32,
    /// How many fences and quiets its sender had run before it.
    fences: u32,
    quiets: u32,
}

struct Landing {
    /// What a block sends is in its stream's channel too, so the fences and quiets of both count.
    positions: (Position, Option<Position>),
    witnesses: Vec<Epoch>,
}

impl Landing {
    fn positions(&self) -> impl Iterator<Item = Position> + use<> {
        [self.positions.0].into_iter().chain(self.positions.1)
    }
}

/// All that one stream or block sends to one PE.
struct Channel {
    sender: usize,
    /// For each actor that has seen a landing here, the number of fences before that landing and the
    /// time, both rising. It then knew of every landing behind fewer fences.
    witnesses: Vec<(u32, Vec<(u32, u32)>)>,
}

#[derive(Default)]
pub struct Order {
    clocks: Vec<Clock>,
    landings: Vec<Landing>,
    channels: Vec<Channel>,
    /// The moments at which each sender's quiets ended.
    quiets: Vec<Vec<Epoch>>,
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
        self.channels.push(Channel { sender, witnesses: Vec::new() });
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

    /// The point of something sent at `epoch`, in one or two channels, each after so many fences.
    pub fn launch(
        &mut self,
        epoch: Epoch,
        first: (usize, u32),
        second: Option<(usize, u32)>,
    ) -> Point {
        let position = |(channel, fences): (usize, u32)| {
            let quiets = self.quiets[self.channels[channel].sender].len() as u32;
            Position { channel: channel as u32, fences, quiets }
        };
        self.landings.push(Landing {
            positions: (position(first), second.map(position)),
            witnesses: Vec::new(),
        });
        Point { epoch, landing: Some(LandingId(self.landings.len() as u32 - 1)) }
    }

    /// Makes `epoch` a witness of all that `sender` has sent.
    pub fn quiet(&mut self, sender: usize, epoch: Epoch) {
        self.quiets[sender].push(epoch);
    }

    /// Makes `epoch`, which is now, a witness of a landing and of those that a fence put before it.
    pub fn witness(&mut self, point: Point, epoch: Epoch) {
        let Some(LandingId(id)) = point.landing else { return };
        if self.is_known(point, self.clock(epoch.actor)) {
            return;
        }
        let landing = &mut self.landings[id as usize];
        landing.witnesses.push(epoch);
        for position in landing.positions().filter(|position| position.fences > 0) {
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
        landing.positions().any(|position| self.is_passed(position, clock))
            || landing.witnesses.iter().any(|&witness| clock.knows(witness))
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
        let is_fenced = earlier.landing.zip(now.landing).is_some_and(|(earlier, now)| {
            let [earlier, now] = [earlier, now].map(|id| &self.landings[id.0 as usize]);
            let mut pairs = earlier.positions().zip(now.positions());
            pairs
                .any(|(earlier, now)| earlier.channel == now.channel && earlier.fences < now.fences)
        });
        is_fenced || self.is_known(earlier, self.clock(now.epoch.actor))
    }
}
