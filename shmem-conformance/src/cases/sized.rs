//! Reduce, scatter and gather, and the all-gather and all-to-all of uneven parts.

use std::ops::Range;

use fastrand::Rng;
use shmem_api::Operation::{self, Copy, Graph};
use shmem_api::{
    Buffer, DType, Element, Error, PeStream, PeTeam, Pod, ReduceOp, Result, Shmem, TeamRank, View,
    bf16,
};

use super::uneven::takes_views;
use super::{Pixel, Token};
use crate::arena::{Arena, GUARD, Layout};
use crate::case::cases;
use crate::numbers::{Reduction, Values};
use crate::tester::{Tester, mix, refused};

pub(super) const MOVES: [Operation; 4] =
    [Operation::Scatter, Operation::Gather, Operation::AllGatherUneven, Operation::AllToAllUneven];

cases! {
    parts_arrive_from_any_memory: needs([Copy]) needs(MOVES),
    parts_may_be_longer_than_a_split_teams_scratch: needs([Copy]) needs(MOVES),
    a_graph_keeps_the_sizes: needs([Copy, Graph]) needs(MOVES),
    a_reduce_writes_only_the_roots_destination: needs([Copy, Operation::Reduce]),
    a_reduce_is_replayed_with_a_late_member: needs([Copy, Graph, Operation::Reduce]),
    sides_that_do_not_fit_their_sizes_are_refused: needs([Operation::Reduce]) needs(MOVES),
}

/// One member's arguments, as ranges of the arena or of its mirror in ordinary memory.
struct Sides {
    dst: Range<usize>,
    src: Range<usize>,
    is_ordinary: [bool; 2],
}

/// A call, with what every member passes.
struct Call {
    operation: Operation,
    root: usize,
    /// By sender and receiver. In a reduce, the root gets a whole source from each.
    sizes: Vec<Vec<usize>>,
    sides: Vec<Sides>,
}

impl Call {
    /// Each member draws its own memory, and whether to work in place.
    fn new(
        operation: Operation,
        most: usize,
        size: usize,
        random: &mut Rng,
        layout: &mut Layout,
    ) -> Self {
        let root = random.usize(..size);
        let mut ragged = || if random.u8(..4) == 0 { 0 } else { random.usize(most / 2..=most) };
        let own: Vec<_> = (0..size).map(|_| ragged()).collect();
        let mut part = |from: usize, to| match operation {
            Operation::Scatter => most * usize::from(from == root),
            Operation::Gather | Operation::Reduce => most * usize::from(to == root),
            Operation::AllGatherUneven => own[from],
            _ => ragged(),
        };
        let sizes = (0..size).map(|from| (0..size).map(|to| part(from, to)).collect()).collect();
        let mut call = Self { operation, root, sizes, sides: Vec::new() };
        let before = *layout;
        for rank in 0..size {
            let mut theirs = before;
            call.sides.push(call.place(rank, most, random, &mut theirs));
            *layout = theirs.max(*layout);
        }
        call
    }

    fn place(&self, rank: usize, most: usize, random: &mut Rng, layout: &mut Layout) -> Sides {
        let (size, kept) = (self.sizes.len(), self.sizes[rank][rank]);
        let (dst, src) = match self.operation {
            Operation::Reduce => (most, most),
            _ => (
                self.received_before(size, rank),
                self.sent_before(rank, size - 1) + self.sizes[rank][size - 1],
            ),
        };
        let is_in_place = random.u8(..3) == 0;
        let mut place = |len| layout.place(len, random.usize(..2));
        let inside = |whole: &Range<usize>, at| whole.start + at..whole.start + at + kept;
        let (dst, src) = match self.operation {
            Operation::Reduce if is_in_place => Some(place(most)).map(|it| (it.clone(), it)),
            Operation::Scatter if is_in_place && rank == self.root => {
                Some(place(src)).map(|src| (inside(&src, rank * most), src))
            }
            Operation::Gather | Operation::AllGatherUneven if is_in_place && kept == src => {
                let at = self.received_before(rank, rank);
                Some(place(dst)).map(|dst| (dst.clone(), inside(&dst, at)))
            }
            _ => None,
        }
        .unwrap_or_else(|| (place(dst), place(src)));
        let first = random.bool();
        Sides { dst, src, is_ordinary: [first, if is_in_place { first } else { random.bool() }] }
    }

    fn sent_before(&self, from: usize, to: usize) -> usize {
        let is_shared = self.operation == Operation::AllGatherUneven;
        if is_shared { 0 } else { self.sizes[from][..to].iter().sum() }
    }

    fn received_before(&self, from: usize, to: usize) -> usize {
        self.sizes[..from].iter().map(|sent| sent[to]).sum()
    }

    fn queue_move<T: Pod>(
        &self,
        stream: &PeStream,
        team: &PeTeam,
        dst: &View<T>,
        src: &View<T>,
    ) -> Result<()> {
        let (me, root) = (team.rank().0, TeamRank(self.root));
        let received: Vec<_> = self.sizes.iter().map(|sent| sent[me]).collect();
        match self.operation {
            Operation::Scatter => stream.scatter(team, dst, (me == root.0).then_some(src), root),
            Operation::Gather => stream.gather(team, (me == root.0).then_some(dst), src, root),
            Operation::AllGatherUneven => stream.all_gather_uneven(team, dst, src, &received),
            _ => stream.all_to_all_uneven(team, dst, &received, src, &self.sizes[me]),
        }
    }

    fn expect_moved(&self, arena: &mut Arena, team: &PeTeam) {
        let (me, members) = (team.rank().0, team.members());
        let dst = &self.sides[me].dst;
        for (from, &member) in members.iter().enumerate() {
            let start = dst.start + self.received_before(from, me);
            let source = self.sides[from].src.start + self.sent_before(from, me);
            arena.set(start..start + self.sizes[from][me], &arena.noise_of(member), source);
        }
        arena.label(
            dst.clone(),
            format!("{} of {:?} on PEs {members:?}", self.operation, self.sizes),
        );
    }
}

/// Calls that are queued back to back. PEs with no team only check that they were left alone.
struct Calls<'a, T> {
    team: Option<&'a PeTeam>,
    calls: Vec<Call>,
    buffer: Buffer<T>,
    mirror: View<T>,
    arena: Arena,
}

impl<'a, T: Pod> Calls<'a, T> {
    fn new(
        pe: &Tester<impl Shmem>,
        team: Option<&'a PeTeam>,
        operations: &[Operation],
        mosts: &[usize],
    ) -> Result<Self> {
        let (mut random, mut layout) = (Rng::with_seed(pe.seed()), Layout::default());
        let mut calls = Vec::new();
        for (&most, team) in mosts.iter().zip(team.into_iter().cycle()) {
            let call =
                |&operation| Call::new(operation, most, team.size(), &mut random, &mut layout);
            calls.extend(operations.iter().map(call));
        }
        let buffer = pe.alloc_max::<T>(layout.len())?;
        let (mirror, arena) = (pe.alloc_local(buffer.len())?, Arena::over(&buffer));
        Ok(Self { team, calls, buffer, mirror, arena })
    }

    /// Ordinary sides come back to the arena with their guards, sources too.
    fn queue(
        &self,
        stream: &PeStream,
        one: impl Fn(&Call, &PeStream, &PeTeam, &View<T>, &View<T>) -> Result<()>,
    ) -> Result<()> {
        let Some(team) = self.team else { return Ok(()) };
        let (symmetric, mut mirrored) = (self.buffer.as_view(), Vec::new());
        stream.copy(&self.mirror, &symmetric)?;
        for call in &self.calls {
            let Sides { dst, src, is_ordinary } = &call.sides[team.rank().0];
            let [dst, src] =
                [(dst, is_ordinary[0]), (src, is_ordinary[1])].map(|(range, is_ordinary)| {
                    mirrored.extend(is_ordinary.then(|| range.start - GUARD..range.end + GUARD));
                    if is_ordinary { &self.mirror } else { &symmetric }.slice(range.clone())
                });
            one(call, stream, team, &dst?, &src?)?;
        }
        mirrored.into_iter().try_for_each(|span| {
            stream.copy(&symmetric.slice(span.clone())?, &self.mirror.slice(span)?)
        })
    }

    fn check_moves(
        &mut self,
        pe: &Tester<impl Shmem>,
        run: impl FnOnce(&Self) -> Result<()>,
    ) -> Result<()> {
        self.arena.scramble(pe);
        self.arena.upload(pe)?;
        run(self)?;
        for (call, team) in self.calls.iter().zip(self.team.into_iter().cycle()) {
            call.expect_moved(&mut self.arena, team);
        }
        self.arena.verify(pe)
    }
}

impl<T: Element> Calls<'_, T> {
    fn queue_reduces(&self, stream: &PeStream, op: ReduceOp) -> Result<()> {
        self.queue(stream, |call, stream, team, dst, src| {
            let has_dst = team.rank().0 == call.root || team.rank().0 % 2 == 0;
            stream.reduce(team, has_dst.then_some(dst), src, op, TeamRank(call.root))
        })
    }

    fn check_reduces(
        &mut self,
        pe: &Tester<impl Shmem>,
        op: ReduceOp,
        run: impl FnOnce(&Self) -> Result<()>,
    ) -> Result<()> {
        self.arena.scramble(pe);
        let (seed, in_any_order, mut results) =
            (pe.seed(), pe.uses_vendor_collectives(), Vec::new());
        for (index, (call, team)) in
            self.calls.iter().zip(self.team.into_iter().cycle()).enumerate()
        {
            let Sides { dst, src, .. } = &call.sides[team.rank().0];
            let (dtype, len, seed): (DType, _, _) = (T::DTYPE, src.len(), mix(seed, index));
            let reduction =
                Reduction { dtype, op, values: Values::Random, len, seed, in_any_order };
            self.arena.set(src.clone(), &reduction.input_of(pe.rank()), 0);
            if team.rank().0 == call.root {
                results.push((dst.clone(), reduction.result(&pe.by_host(team))));
            }
        }
        self.arena.upload(pe)?;
        run(self)?;
        for (dst, result) in results {
            self.arena.expect_reduced(dst.clone(), result, 0, format!("the {op} of {}", dst.len()));
        }
        self.arena.verify(pe)
    }
}

fn check_moves<T: Pod>(
    pe: &Tester<impl Shmem>,
    team: Option<&PeTeam>,
    mosts: &[usize],
) -> Result<()> {
    if !takes_views(pe)? {
        return Ok(());
    }
    let stream = pe.stream()?;
    Calls::<T>::new(pe, team, &MOVES, mosts)?.check_moves(pe, |calls| {
        calls.queue(&stream, Call::queue_move).and_then(|()| stream.synchronize())
    })
}

fn parts_arrive_from_any_memory(pe: &Tester<impl Shmem>) -> Result<()> {
    check_moves::<u8>(pe, Some(pe.world()), &[0, 1, 33, 9001])?;
    check_moves::<Pixel>(pe, Some(pe.world()), &[5, 7000])?;
    check_moves::<Token>(pe, pe.odd_pes()?.as_ref(), &[100])
}

fn parts_may_be_longer_than_a_split_teams_scratch(pe: &Tester<impl Shmem>) -> Result<()> {
    let (row, _) = pe.split_2d(pe.world(), 3)?;
    check_moves::<u64>(pe, Some(&row), &[190_001])
}

fn a_graph_keeps_the_sizes(pe: &Tester<impl Shmem>) -> Result<()> {
    if !takes_views(pe)? {
        return Ok(());
    }
    let (mut calls, stream) =
        (Calls::<bf16>::new(pe, Some(pe.world()), &MOVES, &[3000])?, pe.stream()?);
    let graph = stream.capture(|stream| calls.queue(stream, Call::queue_move))?;
    (0..3).try_for_each(|late| calls.check_moves(pe, |_| replay(pe, &stream, &graph, late)))
}

fn replay(
    pe: &Tester<impl Shmem>,
    stream: &PeStream,
    graph: &shmem_api::Graph,
    late: usize,
) -> Result<()> {
    if pe.rank() == late {
        pe.delay();
    }
    stream.replay(graph).and_then(|()| stream.synchronize())
}

fn a_reduce_writes_only_the_roots_destination(pe: &Tester<impl Shmem>) -> Result<()> {
    fn check<T: Element>(
        pe: &Tester<impl Shmem>,
        team: Option<&PeTeam>,
        op: ReduceOp,
        lens: &[usize],
    ) -> Result<()> {
        let (mut calls, stream) =
            (Calls::<T>::new(pe, team, &[Operation::Reduce; 2], lens)?, pe.stream()?);
        calls.check_reduces(pe, op, |calls| {
            calls.queue_reduces(&stream, op).and_then(|()| stream.synchronize())
        })
    }
    let (world, odd) = (Some(pe.world()), pe.odd_pes()?);
    check::<bf16>(pe, world, ReduceOp::Avg, &[0, 1, 1001, 110_000, 400_000])?;
    check::<f32>(pe, world, ReduceOp::Sum, &[8, 300_001])?;
    check::<i8>(pe, odd.as_ref(), ReduceOp::Max, &[67, 70_001])
}

fn a_reduce_is_replayed_with_a_late_member(pe: &Tester<impl Shmem>) -> Result<()> {
    let (op, stream) = (ReduceOp::scaled_sum(0.75), pe.stream()?);
    let mut calls =
        Calls::<f32>::new(pe, Some(pe.world()), &[Operation::Reduce], &[7, 7, 150_000])?;
    let graph = stream.capture(|stream| calls.queue_reduces(stream, op))?;
    (0..3).try_for_each(|late| calls.check_reduces(pe, op, |_| replay(pe, &stream, &graph, late)))
}

fn sides_that_do_not_fit_their_sizes_are_refused(pe: &Tester<impl Shmem>) -> Result<()> {
    let (n, world, stream, sum) = (pe.n_pes(), pe.world(), pe.stream()?, ReduceOp::Sum);
    let (a, b, ones) = (pe.alloc_local::<f32>(n)?, pe.alloc_local::<f32>(n + 1)?, vec![1; n]);
    let (one, nobody) = (b.slice(..1)?, TeamRank(n));
    refused!(pe, stream.scatter(world, &one, Some(&a), nobody), Error::NoSuchPe { .. });
    refused!(pe, stream.reduce(world, Some(&a), &a, sum, nobody), Error::NoSuchPe { .. });
    refused!(
        pe,
        stream.reduce(world, Some(&a), &a, ReduceOp::Or, TeamRank(0)),
        Error::Reduction { .. }
    );
    refused!(
        pe,
        stream.all_gather_uneven(world, &a, &one, &ones[1..]),
        Error::Length { .. },
        "list of sizes"
    );
    refused!(pe, stream.all_gather_uneven(world, &a, &b, &ones), Error::Length { .. }, "source");
    refused!(
        pe,
        stream.all_to_all_uneven(world, &b, &ones, &a, &ones),
        Error::Length { .. },
        "destination"
    );
    let huge = vec![usize::MAX; n];
    refused!(
        pe,
        stream.all_to_all_uneven(world, &a, &ones, &b, &huge),
        Error::Length { .. },
        "source"
    );

    // Each takes itself for the root, so that all are refused.
    let (me, none) = (world.rank(), None::<&View<f32>>);
    refused!(
        pe,
        stream.gather(world, none, &one, me),
        Error::Invalid { .. },
        "root",
        "destination"
    );
    refused!(pe, stream.scatter(world, &one, none, me), Error::Invalid { .. }, "root", "source");
    refused!(
        pe,
        stream.scatter(world, &a.slice(..1)?, Some(&b), me),
        Error::Length { .. },
        "source"
    );
    if n > 1 {
        let misplaced = a.slice(pe.right()..=pe.right())?;
        refused!(pe, stream.gather(world, Some(&a), &misplaced, me), Error::Overlap { .. });
        refused!(pe, stream.all_to_all_uneven(world, &a, &ones, &a, &ones), Error::Overlap { .. });
    }
    stream.synchronize()
}
