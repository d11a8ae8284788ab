//! The simulated job: hosts, streams, the network and memory, as a state machine with no threads.
//!
//! An operation is *issued* when a host queues it, *locally complete* when its stream has run it, and
//! *remotely complete* when its packet lands. These are separate steps, in an order that the seed picks.

mod accesses;
pub mod blocks;
mod clock;
pub mod footprint;
pub mod hosts;
mod kernel_waits;
pub mod launches;
mod log;
pub mod messages;
mod network;
pub mod order;
mod peer_stores;
mod schedule;
pub mod shadow;
mod siblings;
pub mod streams;
pub mod teams;
mod threads;
mod waits;
mod word;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use shmem_api::backend::{Neighbourhood, Scope, Site};
use shmem_api::{Collectives, Operation, Result, Settings};

use self::accesses::Flag;
use self::blocks::RunningBlock;
use self::footprint::{Footprint, PER_RECORD};
use self::hosts::{Callers, Host};
use self::kernel_waits::KernelSync;
use self::launches::InKernel;
use self::log::Log;
use self::messages::Mail;
use self::network::Network;
use self::order::{Order, Point};
use self::schedule::{Schedule, Task};
use self::shadow::{Access, Mode, Shadow};
use self::siblings::Gate;
use self::streams::{Awaited, Stream};
use self::teams::Team;
pub use self::waits::Waiting;
use self::word::Word;
use super::memory::{Memory, Span};
use super::report::Finding;
use super::source::Source;
use super::worker::Vouched;

/// A step's result: it can uncover a fault.
pub type Checked<T = ()> = Result<T, Box<Finding>>;

/// The size of each team's scratch. Those of all slots lie at the start of the heap.
pub const STAGING: usize = 64 << 10;

/// One call of the program.
#[derive(Clone, Copy, Debug)]
pub struct Call {
    pub pe: usize,
    /// The number of the PE's thread that makes it, which the engine fills in.
    pub thread: u32,
    /// The stream that runs it, or `None` for the host.
    pub stream: Option<usize>,
    pub operation: Operation,
    pub site: Source,
    /// Where the graph that holds it was replayed.
    pub replay: Option<Site>,
    /// The block that makes it, if one does. `site` is then the launch.
    pub kernel: Option<InKernel>,
}

impl Call {
    pub fn host(pe: usize, operation: Operation, site: Site) -> Self {
        Self {
            pe,
            thread: 0,
            stream: None,
            operation,
            site: Source::of(site),
            replay: None,
            kernel: None,
        }
    }
}

/// One allocation, as reports name it.
pub struct Block {
    pub count: usize,
    pub width: usize,
    pub label: String,
    pub site: Source,
}

/// What is known about one PE's heap, or about all private memory.
#[derive(Default)]
struct Space {
    shadow: Shadow,
    words: BTreeMap<usize, Word>,
    flags: BTreeMap<usize, Flag>,
    blocks: BTreeMap<usize, Block>,
}

pub struct World {
    pub memory: Memory,
    pub order: Order,
    pub hosts: Vec<Host>,
    pub callers: Callers,
    pub gate: Gate,
    pub streams: Vec<Stream>,
    pub teams: Vec<Team>,
    /// The teams, in no slot, that stand for the lists of PEs that have had a rendezvous.
    rendezvous: BTreeMap<Arc<[usize]>, usize>,
    pub mail: Mail,
    pub log: Log,
    /// Every launch that has begun.
    pub launches: Vec<Arc<Vouched>>,
    /// This seed's choice of [`launches::ACTORS`].
    block_actors: u64,
    /// The blocks of kernels that are running.
    pub blocks: BTreeMap<usize, RunningBlock>,
    /// By a team's slot and a member.
    kernel_syncs: BTreeMap<(usize, usize), KernelSync>,
    network: Network,
    schedule: Schedule,
    /// One per PE, and then private memory.
    spaces: Vec<Space>,
    /// For each PE, the tasks to try again when anything happens there.
    blocked: Vec<Vec<Task>>,
    /// The streams that only one thing can wake, by that thing. There can be thousands.
    asleep: BTreeMap<Awaited, Vec<usize>>,
    footprint: Footprint,
    /// Where the teams' scratch ends.
    pub reserved: usize,
    vary_reductions: bool,
    accesses: u64,
    /// Counts plain writes, to tell a read that cannot have seen anything new.
    writes: u64,
    pub steps: u64,
    /// How many teams a PE has scratch for.
    pub slots: usize,
}

impl World {
    pub fn new(settings: &Settings, neighbourhoods: &[Neighbourhood], seed: u64) -> Result<Self> {
        let (n_pes, slots) = (settings.pes, Scope::SLOTS + settings.max_teams);
        let reserved = slots * STAGING;
        let mut order = Order::default();
        let mut world = Self {
            memory: Memory::new(n_pes, reserved)?,
            hosts: (0..n_pes).map(|_| Host::new(order.add_actor(), reserved)).collect(),
            order,
            slots,
            callers: Callers::new(n_pes),
            gate: Gate::new(n_pes, seed),
            streams: Vec::new(),
            teams: Vec::new(),
            rendezvous: BTreeMap::new(),
            mail: Mail::default(),
            log: Log::new(settings.trace.clone()),
            launches: Vec::new(),
            block_actors: launches::ACTORS[seed as usize % launches::ACTORS.len()],
            blocks: BTreeMap::new(),
            kernel_syncs: BTreeMap::new(),
            network: Network::default(),
            schedule: Schedule::new(seed, n_pes),
            spaces: (0..=n_pes).map(|_| Space::default()).collect(),
            blocked: vec![Vec::new(); n_pes],
            asleep: BTreeMap::new(),
            footprint: Footprint::default(),
            reserved,
            vary_reductions: settings.collectives == Collectives::Vendor,
            accesses: 0,
            writes: 0,
            steps: 0,
        };
        world.add_builtin_teams(neighbourhoods);
        Ok(world)
    }

    /// Takes one step, or gives `None` if nothing is ready.
    pub fn step(&mut self) -> Option<Checked> {
        let task = self.schedule.pop()?;
        self.steps += 1;
        Some(match task {
            Task::Caller(id) => self.step_caller(id),
            Task::Stream(id) => self.step_stream(id),
            Task::Block(id) => self.step_block(id),
            Task::Packet(id) => self.land(id),
        })
    }

    fn wake(&mut self, pe: usize) {
        for task in self.blocked[pe].drain(..) {
            self.schedule.push(task, pe);
        }
    }

    fn space_index(&self, pe: Option<usize>) -> usize {
        pe.unwrap_or(self.hosts.len())
    }

    /// Checks an access for races, and remembers it. It moves no bytes.
    fn touch(&mut self, span: Span, mode: Mode, call: Call, point: impl Into<Point>) -> Checked {
        self.touch_bytes(span.pe(), span.range(), mode, call, point.into())
    }

    fn touch_bytes(
        &mut self,
        pe: Option<usize>,
        bytes: Range<usize>,
        mode: Mode,
        call: Call,
        point: Point,
    ) -> Checked {
        // Only a team's own collectives use its scratch, and they take turns.
        if bytes.is_empty() || pe.is_some() && bytes.start < self.reserved {
            return Ok(());
        }
        self.afford(PER_RECORD, call)?;
        self.accesses += 1;
        let mut access = Access { call, point, mode, serial: self.accesses };
        if access.stores_to_a_peer(pe) {
            access.point.epoch = self.hosts[call.pe].peer_stores.note(point.epoch, &mut self.order);
        }
        let space = self.space_index(pe);
        match self.spaces[space].shadow.record(bytes, &access, &self.order) {
            Some(conflict) => Err(self.race(pe, &conflict, &access).into()),
            None => Ok(()),
        }
    }

    /// The memory, for a plain write to `span`. Such a write ends the history of the words in it.
    fn overwrite(&mut self, span: Span) -> &mut Memory {
        self.note_overwrite(span.pe(), span.range());
        &mut self.memory
    }

    fn note_overwrite(&mut self, pe: Option<usize>, bytes: Range<usize>) {
        let space = self.space_index(pe);
        remove_range(&mut self.spaces[space].words, bytes.clone());
        remove_range(&mut self.spaces[space].flags, bytes);
        self.writes += 1;
    }

    /// Drops the history of memory that has a new owner.
    pub fn forget(&mut self, pe: Option<usize>, bytes: Range<usize>) {
        let space = self.space_index(pe);
        self.spaces[space].shadow.forget(bytes.clone());
        remove_range(&mut self.spaces[space].words, bytes.clone());
        remove_range(&mut self.spaces[space].flags, bytes);
    }

    pub fn add_block(&mut self, pe: Option<usize>, start: usize, block: Block) {
        let (bytes, space) = (start..start + block.count * block.width, self.space_index(pe));
        // The engine is not told when private memory is freed, and its address can come back.
        if pe.is_none() {
            self.forget(pe, bytes.clone());
        }
        remove_range(&mut self.spaces[space].blocks, bytes);
        self.spaces[space].blocks.insert(start, block);
    }

    /// The allocation that holds a byte, and where it starts.
    pub fn block_at(&self, pe: Option<usize>, byte: usize) -> Option<(usize, &Block)> {
        self.block_before(pe, byte)
            .filter(|(start, block)| byte < start + block.count * block.width)
    }

    /// The last allocation that starts no later than a byte.
    pub fn block_before(&self, pe: Option<usize>, byte: usize) -> Option<(usize, &Block)> {
        let blocks = &self.spaces[self.space_index(pe)].blocks;
        blocks.range(..=byte).next_back().map(|(&start, block)| (start, block))
    }
}

fn remove_range<T>(map: &mut BTreeMap<usize, T>, keys: Range<usize>) {
    while let Some((&key, _)) = map.range(keys.clone()).next() {
        map.remove(&key);
    }
}
