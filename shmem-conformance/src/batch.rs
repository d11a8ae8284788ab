//! Collectives queued back to back on one arena, and their reference results.

use std::ops::Range;

use shmem_api::{
    Addressable, Buffer, DType, Element, Error, Numeric, Operation, PeStream, PeTeam, Pod,
    ReduceOp, Result, Shmem, SourceFor, TeamRank, View,
};

use crate::arena::{Arena, Cycle, GUARD, Layout};
use crate::numbers::{Reduction, Values, with_type};
use crate::tester::{Tester, mix};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Kind {
    /// The root is this, modulo the team's size.
    Broadcast(usize),
    AllGather,
    AllToAll,
    ReduceScatter(ReduceOp),
    AllReduce(ReduceOp),
    /// An all-reduce of memory that is not symmetric.
    Staged(ReduceOp),
}

impl Kind {
    /// One of each collective on symmetric memory.
    pub const EACH: [Self; 5] = [
        Self::Broadcast(1),
        Self::AllGather,
        Self::AllToAll,
        Self::ReduceScatter(ReduceOp::Sum),
        Self::AllReduce(ReduceOp::Sum),
    ];

    pub fn operation(self) -> Operation {
        match self {
            Self::Broadcast(_) => Operation::Broadcast,
            Self::AllGather => Operation::AllGather,
            Self::AllToAll => Operation::AllToAll,
            Self::ReduceScatter(_) => Operation::ReduceScatter,
            Self::AllReduce(_) | Self::Staged(_) => Operation::AllReduce,
        }
    }

    /// How many pieces the destination and the source have.
    pub fn pieces(self, size: usize) -> (usize, usize) {
        match self {
            Self::Broadcast(_) | Self::AllReduce(_) | Self::Staged(_) => (1, 1),
            Self::AllGather => (size, 1),
            Self::AllToAll => (size, size),
            Self::ReduceScatter(_) => (1, size),
        }
    }

    pub fn queue_move<M: SourceFor<M>>(
        self,
        stream: &PeStream,
        team: &PeTeam,
        dst: &M,
        src: &M,
    ) -> Result<()> {
        match self {
            Self::Broadcast(root) => stream.broadcast(team, dst, src, TeamRank(root % team.size())),
            Self::AllGather => stream.all_gather(team, dst, src),
            Self::AllToAll => stream.all_to_all(team, dst, src),
            _ => Err(Error::other(format!("{self:?} needs numbers"))),
        }
    }

    pub fn queue<T: Element, M: Addressable<T> + Numeric + SourceFor<M>>(
        self,
        stream: &PeStream,
        team: &PeTeam,
        dst: &M,
        src: &M,
    ) -> Result<()> {
        match self {
            Self::ReduceScatter(op) => stream.reduce_scatter(team, dst, src, op),
            Self::AllReduce(op) => stream.all_reduce(team, dst, src, op),
            Self::Staged(op) => stream.all_reduce_staged(team, dst, src, op),
            _ => self.queue_move(stream, team, dst, src),
        }
    }
}

/// Where the operands lie, in elements past an aligned address.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Placing {
    Apart { dst: usize, src: usize },
    InPlace { skew: usize },
}

impl Placing {
    pub const ALIGNED: Self = Self::Apart { dst: 0, src: 0 };
    pub const SKEWED: Self = Self::Apart { dst: 1, src: 3 };
    pub const IN_PLACE: Self = Self::InPlace { skew: 0 };
    pub const EACH: [Self; 6] = [
        Self::ALIGNED,
        Self::SKEWED,
        Self::IN_PLACE,
        Self::InPlace { skew: 1 },
        Self::Apart { dst: 0, src: 1 },
        Self::Apart { dst: 2, src: 0 },
    ];
}

/// What a member passes. All but the first are views.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Memory {
    Buffers,
    Symmetric,
    Ordinary,
    /// In place, these two are both ordinary and both symmetric.
    OrdinaryDst,
    OrdinarySrc,
}

/// The members that choose their own placing and memory.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Except {
    Nobody,
    /// Its rank is the first field, modulo the team's size.
    One(usize, Placing, Memory),
    /// By this seed.
    All(u64),
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Call {
    kind: Kind,
    /// The elements in one piece.
    count: usize,
    placing: Placing,
    memory: Memory,
    except: Except,
    values: Values,
}

impl Call {
    pub fn new(kind: Kind, count: usize, placing: Placing) -> Self {
        let memory =
            if matches!(kind, Kind::Staged(_)) { Memory::Ordinary } else { Memory::Buffers };
        Self { kind, count, placing, memory, except: Except::Nobody, values: Values::Random }
    }

    pub fn on(self, memory: Memory, except: Except) -> Self {
        Self { memory, except, ..self }
    }

    pub fn of_special_values(self) -> Self {
        Self { values: Values::Special, ..self }
    }

    /// Every combination.
    pub fn grid(kinds: &[Kind], counts: &[usize], placings: &[Placing]) -> Vec<Self> {
        let mut calls = Vec::new();
        for &count in counts {
            for &placing in placings {
                calls.extend(kinds.iter().map(|&kind| Self::new(kind, count, placing)));
            }
        }
        calls
    }

    fn choice_of(self, rank: usize, size: usize) -> (Placing, Memory) {
        use Memory::*;
        match self.except {
            Except::One(odd, placing, memory) if odd % size == rank => (placing, memory),
            Except::All(seed) => {
                let drawn = mix(seed, rank) as usize;
                let memory = [Symmetric, Ordinary, OrdinaryDst, OrdinarySrc][drawn % 4];
                (Placing::EACH[drawn / 4 % Placing::EACH.len()], memory)
            }
            _ => (self.placing, self.memory),
        }
    }

    /// A member's destination and source.
    fn sides_of(self, rank: usize, size: usize, layout: &mut Layout) -> [Side; 2] {
        let (dst_pieces, src_pieces) = self.kind.pieces(size);
        let (dst_len, src_len) = (dst_pieces * self.count, src_pieces * self.count);
        let (placing, memory) = self.choice_of(rank, size);
        let side =
            |range, only| Side { range, is_ordinary: [Memory::Ordinary, only].contains(&memory) };
        match placing {
            Placing::Apart { dst, src } => [
                side(layout.place(dst_len, dst), Memory::OrdinaryDst),
                side(layout.place(src_len, src), Memory::OrdinarySrc),
            ],
            Placing::InPlace { skew } => {
                let whole = layout.place(dst_len.max(src_len), skew);
                let mine = whole.start + rank * self.count;
                let part = |len| if len == whole.len() { whole.clone() } else { mine..mine + len };
                [dst_len, src_len].map(|len| side(part(len), Memory::OrdinaryDst))
            }
        }
    }

    fn place(self, layout: &mut Layout, team: &PeTeam) -> Placed {
        let (before, size) = (*layout, team.size());
        let mut sides_of = |rank| {
            let mut theirs = before;
            let sides = self.sides_of(rank, size, &mut theirs);
            *layout = theirs.max(*layout);
            sides
        };
        let sources = (0..size).map(|rank| sides_of(rank)[1].range.start).collect();
        let [dst, src] = sides_of(team.rank().0);
        Placed { call: self, dst, src, sources }
    }
}

/// Elements of the arena, or of its mirror in ordinary memory.
struct Side {
    range: Range<usize>,
    is_ordinary: bool,
}

struct Placed {
    call: Call,
    dst: Side,
    src: Side,
    /// Where each member's source starts.
    sources: Vec<usize>,
}

type Queue = Box<dyn Fn(&PeStream, &PeTeam, &[Placed]) -> Result<()>>;
type QueueOne<M> = fn(Kind, &PeStream, &PeTeam, &M, &M) -> Result<()>;

/// All PEs make, load and verify a batch. Those with no team only check that they were left alone.
pub(crate) struct Batch {
    team: Option<PeTeam>,
    calls: Vec<Placed>,
    dtype: Option<DType>,
    arena: Arena,
    queue: Queue,
}

impl Batch {
    /// Runs `calls` on a new stream, and checks the results.
    #[track_caller]
    pub fn check(
        pe: &Tester<impl Shmem>,
        team: Option<&PeTeam>,
        dtype: DType,
        calls: &[Call],
    ) -> Result<()> {
        Self::new(pe, team, dtype, calls)?.run(pe)
    }

    pub fn new(
        pe: &Tester<impl Shmem>,
        team: Option<&PeTeam>,
        dtype: DType,
        calls: &[Call],
    ) -> Result<Self> {
        with_type!(dtype, Self::of_numbers(pe, team, calls))
    }

    fn of_numbers<T: Element>(
        pe: &Tester<impl Shmem>,
        team: Option<&PeTeam>,
        calls: &[Call],
    ) -> Result<Self> {
        let batch = Self::of::<T>(pe, team, calls, Kind::queue, Kind::queue)?;
        Ok(Self { dtype: Some(T::DTYPE), ..batch })
    }

    pub fn of_structs<T: Pod>(
        pe: &Tester<impl Shmem>,
        team: Option<&PeTeam>,
        calls: &[Call],
    ) -> Result<Self> {
        Self::of::<T>(pe, team, calls, Kind::queue_move, Kind::queue_move)
    }

    fn of<T: Pod>(
        pe: &Tester<impl Shmem>,
        team: Option<&PeTeam>,
        calls: &[Call],
        on_buffers: QueueOne<Buffer<T>>,
        on_views: QueueOne<View<T>>,
    ) -> Result<Self> {
        let (calls, len) = lay_out(team, calls);
        let buffer = pe.alloc_max::<T>(len)?;
        let (arena, symmetric) = (Arena::over(&buffer), buffer.as_view());
        // The guards go to ordinary memory and back too.
        let sides = calls.iter().flat_map(|placed| [&placed.dst, &placed.src]);
        let mirrored: Vec<_> = (sides.filter(|side| side.is_ordinary))
            .map(|Side { range, .. }| range.start - GUARD..range.end + GUARD)
            .collect();
        let mirror = if mirrored.is_empty() { symmetric.clone() } else { pe.alloc_local(len)? };
        let queue: Queue = Box::new(move |stream, team, calls| {
            if !mirrored.is_empty() {
                stream.copy(&mirror, &symmetric.slice(..len)?)?;
            }
            for Placed { call, dst, src, .. } in calls {
                if call.memory == Memory::Buffers {
                    let [dst, src] = [dst, src].map(|side| buffer.slice(side.range.clone()));
                    on_buffers(call.kind, stream, team, &dst?, &src?)?;
                    continue;
                }
                let [dst, src] = [dst, src].map(|side| {
                    if side.is_ordinary { &mirror } else { &symmetric }.slice(side.range.clone())
                });
                on_views(call.kind, stream, team, &dst?, &src?)?;
            }
            mirrored.iter().try_for_each(|span| {
                stream.copy(&symmetric.slice(span.clone())?, &mirror.slice(span.clone())?)
            })
        });
        Ok(Self { team: team.cloned(), calls, dtype: None, arena, queue })
    }

    #[track_caller]
    pub fn run(mut self, pe: &Tester<impl Shmem>) -> Result<()> {
        let stream = pe.stream()?;
        self.load(pe)?;
        self.queue(&stream)?;
        stream.synchronize()?;
        self.verify(pe)
    }

    /// Captures the calls, and replays them with new inputs each time.
    #[track_caller]
    pub fn replay(mut self, pe: &Tester<impl Shmem>) -> Result<()> {
        let stream = pe.stream()?;
        let graph = stream.capture(|stream| self.queue(stream))?;
        for _ in 0..3 {
            self.load(pe)?;
            stream.replay(&graph)?;
            stream.synchronize()?;
            self.verify(pe)?;
        }
        Ok(())
    }

    /// Writes new inputs, and works out the results. No barrier follows: collectives need none.
    pub fn load(&mut self, pe: &Tester<impl Shmem>) -> Result<()> {
        self.arena.scramble(pe);
        let (seed, in_any_order) = (pe.seed(), pe.uses_vendor_collectives());
        let reduction = |index: usize, Placed { call, src, .. }: &Placed| match call.kind {
            Kind::ReduceScatter(op) | Kind::AllReduce(op) | Kind::Staged(op) => Some(Reduction {
                dtype: self.dtype?,
                op,
                values: call.values,
                len: src.range.len(),
                seed: mix(seed, index),
                in_any_order,
            }),
            _ => None,
        };
        for (index, placed) in self.calls.iter().enumerate() {
            if let Some(reduction) = reduction(index, placed) {
                self.arena.set(placed.src.range.clone(), &reduction.input_of(pe.rank()), 0);
            }
        }
        self.arena.upload(pe)?;
        if let Some(team) = &self.team {
            for (index, placed) in self.calls.iter().enumerate() {
                let result = reduction(index, placed).map(|it| it.result(&pe.by_host(team)));
                expect(&mut self.arena, team, placed, result);
            }
        }
        Ok(())
    }

    pub fn queue(&self, stream: &PeStream) -> Result<()> {
        let Some(team) = &self.team else { return Ok(()) };
        (self.queue)(stream, team, &self.calls)
    }

    #[track_caller]
    pub fn verify(&self, pe: &Tester<impl Shmem>) -> Result<()> {
        self.arena.verify(pe)
    }
}

fn lay_out(team: Option<&PeTeam>, calls: &[Call]) -> (Vec<Placed>, usize) {
    let mut layout = Layout::default();
    let calls = calls.iter().filter_map(|call| Some(call.place(&mut layout, team?))).collect();
    (calls, layout.len())
}

fn expect(arena: &mut Arena, team: &PeTeam, placed: &Placed, reduced: Option<(Cycle, Vec<f64>)>) {
    let Placed { call, dst: Side { range: dst, .. }, sources, .. } = placed;
    let Call { kind, count, placing, memory, except, .. } = call;
    let (members, mine) = (team.members(), team.rank().0 * count);
    let views = if *memory == Memory::Buffers {
        String::new()
    } else {
        format!(", {memory:?} except {except:?}")
    };
    let label = format!("{kind:?} of {count} a piece, {placing:?}{views}, on PEs {members:?}");
    if let Some(result) = reduced {
        let from = if matches!(kind, Kind::ReduceScatter(_)) { mine } else { 0 };
        return arena.expect_reduced(dst.clone(), result, from, label);
    }
    if let Kind::Broadcast(root) = kind {
        let root = root % members.len();
        return arena.expect_from(dst.clone(), members[root], sources[root], label);
    }
    for (rank, (&member, source)) in members.iter().zip(sources).enumerate() {
        let (piece, from) =
            (dst.start + rank * count, if *kind == Kind::AllToAll { mine } else { 0 });
        arena.set(piece..piece + count, &arena.noise_of(member), source + from);
    }
    arena.label(dst.clone(), label);
}
