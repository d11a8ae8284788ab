//! The collectives that move data, and the sweeps over sizes that reductions use too.

use shmem_api::Operation::{AllGather, AllToAll, Broadcast, Sync};
use shmem_api::{DType, Error, PeTeam, Result, Shmem, SignalOp, TeamRank};

use super::{Pixel, Token};
use crate::batch::{Batch, Call, Kind, Placing};
use crate::case::cases;
use crate::tester::{Tester, refused};

cases! {
    a_host_barrier_holds_until_the_last_pe_arrives,
    a_sync_holds_until_the_last_pe_arrives: needs([Sync]),
    the_host_gathers_any_length,
    the_host_broadcasts_any_length,
    broadcast_works_from_every_root: needs([Broadcast]),
    broadcast_works_at_every_size: needs([Broadcast]),
    all_gather_works_at_every_size: needs([AllGather]),
    all_to_all_works_at_every_size: needs([AllToAll]),
    every_type_is_moved_bit_for_bit: needs([Broadcast, AllGather, AllToAll]),
    megabytes_are_moved_whole: needs([Broadcast, AllGather, AllToAll]),
    pieces_of_17_mib_are_moved_whole: full() needs([Broadcast, AllGather, AllToAll]),
}

const MOVES: [Kind; 3] = [Kind::Broadcast(1), Kind::AllGather, Kind::AllToAll];

/// More than the largest chunk of any backend's scratch.
pub(super) const HUGE: usize = 17 << 20;

/// Short lengths in every placing, then both sides of each size at which a backend may change its
/// algorithm: 16 to 256 KiB a piece, 16 or 32 KiB from all members together, 64 bytes for
/// each pair of members, and 192 KiB to all the others.
pub(super) fn sweep(pe: &Tester<impl Shmem>, kind: Kind, dtypes: [DType; 3]) -> Result<()> {
    let world = Some(pe.world());
    let short = Call::grid(&[kind], &[0, 1, 2, 3, 7, 16, 33, 255, 1025], &Placing::EACH);
    Batch::check(pe, world, dtypes[0], &short)?;
    for (dtype, placing) in
        dtypes.into_iter().zip([Placing::SKEWED, Placing::ALIGNED, Placing::IN_PLACE])
    {
        let together = [16 << 10, 32 << 10].map(|bytes| bytes / pe.n_pes());
        let switches = together
            .into_iter()
            .chain([64 * pe.n_pes().pow(2), (192 << 10) / (pe.n_pes() - 1).max(1)])
            .chain([16, 32, 64, 128, 256].map(|kib| kib << 10));
        let counts =
            switches.map(|bytes| bytes / dtype.size()).flat_map(|count| [count, count + 1]);
        Batch::check(
            pe,
            world,
            dtype,
            &Call::grid(&[kind], &counts.collect::<Vec<_>>(), &[placing]),
        )?;
    }
    Ok(())
}

/// One call whose larger buffer has a little over `bytes`.
#[track_caller]
pub(super) fn check_large(
    pe: &Tester<impl Shmem>,
    team: Option<&PeTeam>,
    (kind, dtype): (Kind, DType),
    bytes: usize,
    placing: Placing,
) -> Result<()> {
    let (dst_pieces, src_pieces) = kind.pieces(team.map_or(1, PeTeam::size));
    let count = (bytes / dtype.size() / dst_pieces.max(src_pieces)) | 1;
    Batch::check(pe, team, dtype, &[Call::new(kind, count, placing)])
}

/// Each PE tells all the others that it is about to arrive, and one of them is late.
fn check_barrier(pe: &Tester<impl Shmem>, barrier: &dyn Fn() -> Result<()>) -> Result<()> {
    let arrivals = pe.signals(3)?;
    for round in 0..arrivals.len() {
        let arrived = arrivals.get(round)?;
        if pe.rank() == round * (pe.n_pes() - 1) / 2 {
            pe.delay();
        }
        (0..pe.n_pes()).try_for_each(|peer| pe.send_signal(&arrived, SignalOp::Add(1), peer))?;
        barrier()?;
        pe.check_eq("PEs that had arrived", pe.fetch_signal(&arrived)?, pe.n_pes() as u64);
    }
    Ok(())
}

fn a_host_barrier_holds_until_the_last_pe_arrives(pe: &Tester<impl Shmem>) -> Result<()> {
    check_barrier(pe, &|| pe.world_barrier())
}

fn a_sync_holds_until_the_last_pe_arrives(pe: &Tester<impl Shmem>) -> Result<()> {
    let stream = pe.stream()?;
    check_barrier(pe, &|| stream.sync(pe.world()).and_then(|()| stream.synchronize()))
}

fn the_host_gathers_any_length(pe: &Tester<impl Shmem>) -> Result<()> {
    for len in [0, 1, 3, 1365, 1366, 5000] {
        let token = |rank: usize, at: usize| Token {
            id: at as u32,
            weight: len as f32,
            experts: [rank as u16, 1],
        };
        let mine: Vec<_> = (0..len).map(|at| token(pe.rank(), at)).collect();
        let all = pe.all_gather(pe.world(), &mine)?;
        pe.check_eq("the gathered length", all.len(), len * pe.n_pes());
        pe.check_each(format_args!("{len} from each PE"), &all, |at| token(at / len, at % len));
    }
    Ok(())
}

fn the_host_broadcasts_any_length(pe: &Tester<impl Shmem>) -> Result<()> {
    let (odd, pixel) =
        (pe.odd_pes()?, |pe: usize, at: usize| [pe as u8, at as u8, !(at >> 8) as u8]);
    for team in odd.iter().chain([pe.world()]) {
        for (turn, len) in [0, 1, 67, 25_001].into_iter().enumerate() {
            let root = TeamRank(turn % team.size());
            let mut values: Vec<Pixel> = (0..len).map(|at| pixel(pe.rank(), at)).collect();
            pe.broadcast(team, &mut values, root)?;
            pe.check_each("the root's pixels", &values, |at| pixel(team.members()[root.0], at));
        }
        refused!(
            pe,
            pe.broadcast(team, &mut [0_u8], TeamRank(team.size())),
            Error::NoSuchPe { .. }
        );
    }
    Ok(())
}

fn broadcast_works_from_every_root(pe: &Tester<impl Shmem>) -> Result<()> {
    let kinds: Vec<_> = (0..pe.n_pes()).rev().take(8).map(Kind::Broadcast).collect();
    let calls = Call::grid(&kinds, &[9, 70_001], &[Placing::SKEWED, Placing::IN_PLACE]);
    Batch::check(pe, Some(pe.world()), DType::U16, &calls)
}

const WIDTHS: [DType; 3] = [DType::U8, DType::F32, DType::U16];

fn broadcast_works_at_every_size(pe: &Tester<impl Shmem>) -> Result<()> {
    sweep(pe, Kind::Broadcast(1), WIDTHS)
}

fn all_gather_works_at_every_size(pe: &Tester<impl Shmem>) -> Result<()> {
    sweep(pe, Kind::AllGather, WIDTHS)
}

fn all_to_all_works_at_every_size(pe: &Tester<impl Shmem>) -> Result<()> {
    sweep(pe, Kind::AllToAll, WIDTHS)
}

fn every_type_is_moved_bit_for_bit(pe: &Tester<impl Shmem>) -> Result<()> {
    let world = Some(pe.world());
    let calls = Call::grid(&MOVES, &[1, 1001], &[Placing::SKEWED, Placing::IN_PLACE]);
    DType::ALL.iter().try_for_each(|&dtype| Batch::check(pe, world, dtype, &calls))?;
    let calls = Call::grid(&MOVES, &[0, 1, 7, 6001], &[Placing::SKEWED, Placing::IN_PLACE]);
    Batch::of_structs::<Token>(pe, world, &calls)?.run(pe)?;
    Batch::of_structs::<Pixel>(pe, world, &calls)?.run(pe)
}

fn megabytes_are_moved_whole(pe: &Tester<impl Shmem>) -> Result<()> {
    for kind in MOVES {
        check_large(pe, Some(pe.world()), (kind, DType::U8), 3 << 20, Placing::SKEWED)?;
        check_large(pe, Some(pe.world()), (kind, DType::F32), HUGE, Placing::IN_PLACE)?;
    }
    Ok(())
}

fn pieces_of_17_mib_are_moved_whole(pe: &Tester<impl Shmem>) -> Result<()> {
    for call in Call::grid(&MOVES, &[HUGE + 1], &[Placing::SKEWED, Placing::IN_PLACE]) {
        Batch::check(pe, Some(pe.world()), DType::U8, &[call])?;
    }
    Ok(())
}
