//! Collectives on views, where each member chooses its own memory.

use shmem_api::Operation::{Copy, Graph};
use shmem_api::{DType, Error, PeTeam, ReduceOp, Result, Shmem, TeamRank};

use super::{COLLECTIVES, Pixel, Token};
use crate::batch::Memory::{Ordinary, OrdinaryDst, OrdinarySrc, Symmetric};
use crate::batch::{Batch, Call, Except, Kind, Memory, Placing};
use crate::case::cases;
use crate::numbers::operators;
use crate::tester::{Tester, mix, refused};

cases! {
    short_lengths_work_at_every_alignment: needs([Copy]) needs(COLLECTIVES),
    every_type_and_operator_is_reduced: needs([Copy]) needs(COLLECTIVES),
    structs_are_moved: needs([Copy]) needs(COLLECTIVES),
    every_bit_pattern_passes_unchanged: needs(COLLECTIVES),
    views_of_the_same_symmetric_ranges_work: needs(COLLECTIVES),
    one_member_alone_may_differ: needs([Copy]) needs(COLLECTIVES),
    all_members_may_differ_on_any_team: needs([Copy]) needs(COLLECTIVES),
    sizes_up_to_5_mib_work: needs([Copy]) needs(COLLECTIVES),
    any_member_may_be_late: needs([Copy]) needs(COLLECTIVES),
    graphs_replay_with_new_data: needs([Copy, Graph]) needs(COLLECTIVES),
    a_peers_copy_can_be_a_side: needs(COLLECTIVES),
    bad_sides_are_refused: needs(COLLECTIVES),
    sizes_up_to_64_mib_work: full() needs([Copy]) needs(COLLECTIVES),
}

/// Every kind of collective, with each count and placing.
fn each(counts: &[usize], placings: &[Placing], memory: Memory, except: Except) -> Vec<Call> {
    let calls = Call::grid(&Kind::EACH, counts, placings);
    calls.into_iter().map(|call| call.on(memory, except)).collect()
}

/// Every kind of collective, whose larger side has an odd count of about `bytes`.
fn each_of_size(team: &PeTeam, dtype: DType, bytes: usize, placing: Placing) -> [Call; 5] {
    Kind::EACH.map(|kind| {
        let (dst, src) = kind.pieces(team.size());
        Call::new(kind, (bytes / dtype.size() / dst.max(src)) | 1, placing)
    })
}

/// Calls in which each member draws its own memory and placing.
fn varied(seed: u64, team: &PeTeam, dtype: DType, sizes: &[usize]) -> Vec<Call> {
    let calls = sizes.iter().flat_map(|&bytes| each_of_size(team, dtype, bytes, Placing::ALIGNED));
    calls.enumerate().map(|(at, call)| call.on(Ordinary, Except::All(mix(seed, at)))).collect()
}

fn short_lengths_work_at_every_alignment(pe: &Tester<impl Shmem>) -> Result<()> {
    let world = Some(pe.world());
    let bytes = each(&[0, 1, 2, 7, 16, 33, 1025], &Placing::EACH, Ordinary, Except::Nobody);
    Batch::check(pe, world, DType::U8, &bytes)?;
    for (dtype, memory) in [(DType::Bf16, OrdinaryDst), (DType::F32, OrdinarySrc)] {
        let calls =
            each(&[1, 8, 255], &[Placing::ALIGNED, Placing::SKEWED], memory, Except::Nobody);
        Batch::check(pe, world, dtype, &calls)?;
    }
    Ok(())
}

fn every_type_and_operator_is_reduced(pe: &Tester<impl Shmem>) -> Result<()> {
    for &dtype in DType::ALL {
        let mut calls = Vec::new();
        for op in operators(dtype) {
            let all_reduce = Call::new(Kind::AllReduce(op), 1001, Placing::IN_PLACE);
            calls.extend([all_reduce, Call::new(Kind::ReduceScatter(op), 67, Placing::SKEWED)]);
            calls.extend(dtype.is_float().then(|| all_reduce.of_special_values()));
        }
        calls.iter_mut().for_each(|call| *call = call.on(Ordinary, Except::Nobody));
        Batch::check(pe, Some(pe.world()), dtype, &calls)?;
    }
    Ok(())
}

fn structs_are_moved(pe: &Tester<impl Shmem>) -> Result<()> {
    let (world, placings) = (Some(pe.world()), [Placing::SKEWED, Placing::IN_PLACE]);
    let calls = Call::grid(&Kind::EACH[..3], &[1, 100_001 / pe.n_pes()], &placings);
    let calls = Vec::from_iter(calls.into_iter().map(|call| call.on(Ordinary, Except::Nobody)));
    Batch::of_structs::<Token>(pe, world, &calls[..9])?.run(pe)?;
    Batch::of_structs::<Pixel>(pe, world, &calls)?.run(pe)
}

/// Words that a protocol might take for "nothing yet", or that arithmetic might change.
const WORDS: [u64; 9] = [
    // The GPU's low-latency protocol must escape these two.
    0x7ff9_a5c2_0000_0000,
    0x7ff9_a5c3_ffd5_e1b7,
    // Negative zeros of each width.
    0x8000_0000_0000_0000,
    0x8000_0000_8000_0000,
    0x8000_8000_8000_8000,
    // Signalling NaNs with payloads.
    0x7ff0_0000_0000_0001,
    0xff81_7c01_7f80_0001,
    0,
    u64::MAX,
];

/// They are the sources of the moves, and most sources and all results of the sums.
fn every_bit_pattern_passes_unchanged(pe: &Tester<impl Shmem>) -> Result<()> {
    let (n, me, stream) = (pe.n_pes(), pe.rank(), pe.stream()?);
    // Runs of four, so that each word also fills whole vectors, and then single ones.
    let word = |rank: usize, at: usize| WORDS[(if at % 72 < 36 { at / 4 } else { at } + rank) % 9];
    let addend = |at| match me {
        0 => (1..n).fold(word(0, at), |rest, rank| rest.wrapping_sub(word(rank, at))),
        _ => word(me, at),
    };
    for count in [1, 73, 40_001 / n, 160_001 / n] {
        let [dst, src] = [(); 2].map(|()| pe.alloc_local::<u64>(n * count));
        let (dst, src) = (dst?, src?);
        for kind in Kind::EACH {
            let (dst_pieces, src_pieces) = kind.pieces(n);
            let (dst, src) = (dst.slice(..dst_pieces * count)?, src.slice(..src_pieces * count)?);
            let is_sum = matches!(kind, Kind::ReduceScatter(_) | Kind::AllReduce(_));
            let source = (0..src.len()).map(|at| if is_sum { addend(at) } else { word(me, at) });
            pe.write(&src, &Vec::from_iter(source))?;
            pe.write(&dst, &vec![1; dst.len()])?;
            kind.queue(&stream, pe.world(), &dst, &src)?;
            stream.synchronize()?;
            let expected = |at: usize| match kind {
                Kind::Broadcast(root) => word(root % n, at),
                Kind::AllGather => word(at / count, at % count),
                Kind::AllToAll => word(at / count, me * count + at % count),
                Kind::ReduceScatter(_) => word(0, me * count + at),
                Kind::AllReduce(_) | Kind::Staged(_) => word(0, at),
            };
            pe.check_each(format_args!("{kind:?} of {count} a piece"), &pe.to_vec(&dst)?, expected);
        }
    }
    Ok(())
}

fn views_of_the_same_symmetric_ranges_work(pe: &Tester<impl Shmem>) -> Result<()> {
    for placing in [Placing::SKEWED, Placing::IN_PLACE] {
        let sized = |bytes| each_of_size(pe.world(), DType::F32, bytes, placing);
        let calls = [4, 20 << 10, 1100 << 10].into_iter().flat_map(sized);
        let calls = Vec::from_iter(calls.map(|call| call.on(Symmetric, Except::Nobody)));
        Batch::check(pe, Some(pe.world()), DType::F32, &calls)?;
    }
    Ok(())
}

fn one_member_alone_may_differ(pe: &Tester<impl Shmem>) -> Result<()> {
    const APART: Placing = Placing::ALIGNED;
    let (last, shifted) = (pe.n_pes() - 1, Placing::InPlace { skew: 8 });
    let differences = [
        (APART, Symmetric, Except::One(last, APART, Ordinary)),
        (APART, Symmetric, Except::One(0, APART, OrdinaryDst)),
        (APART, Symmetric, Except::One(1, APART, OrdinarySrc)),
        (APART, Symmetric, Except::One(last, Placing::Apart { dst: 8, src: 0 }, Symmetric)),
        (APART, Symmetric, Except::One(1, Placing::Apart { dst: 0, src: 1 }, Symmetric)),
        (APART, Symmetric, Except::One(0, Placing::IN_PLACE, Symmetric)),
        (Placing::IN_PLACE, Symmetric, Except::One(last, shifted, Symmetric)),
        (Placing::IN_PLACE, Ordinary, Except::One(0, Placing::SKEWED, Symmetric)),
    ];
    for (index, (placing, memory, except)) in differences.into_iter().enumerate() {
        let sized = |bytes| each_of_size(pe.world(), DType::Bf16, bytes, placing);
        let large = if pe.is_full || index % 3 == 0 { 1100 << 10 } else { 300 << 10 };
        let calls = [100, large].into_iter().flat_map(sized).map(|call| call.on(memory, except));
        Batch::check(pe, Some(pe.world()), DType::Bf16, &Vec::from_iter(calls))?;
    }
    Ok(())
}

fn all_members_may_differ_on_any_team(pe: &Tester<impl Shmem>) -> Result<()> {
    let ((_, column), odd) = (pe.split_2d(pe.world(), 2)?, pe.odd_pes()?);
    for (team, dtype) in
        [(Some(pe.world()), DType::F32), (Some(&column), DType::F16), (odd.as_ref(), DType::U8)]
    {
        let (seed, sizes) = (pe.seed(), [1, 200, 3000, 40 << 10, 300 << 10]);
        let calls = team.map_or(Vec::new(), |team| varied(seed, team, dtype, &sizes));
        Batch::check(pe, team, dtype, &calls)?;
    }
    Ok(())
}

/// Alternately in place and not.
fn check_sizes(pe: &Tester<impl Shmem>, sizes: &[usize]) -> Result<()> {
    let forms = [(DType::Bf16, Placing::IN_PLACE), (DType::F32, Placing::SKEWED)];
    for (&bytes, (dtype, placing)) in sizes.iter().zip(forms.into_iter().cycle()) {
        let calls = each_of_size(pe.world(), dtype, bytes, placing);
        for calls in calls.map(|it| it.on(Ordinary, Except::Nobody)).chunks(if bytes > 1 << 20 {
            1
        } else {
            5
        }) {
            Batch::check(pe, Some(pe.world()), dtype, calls)?;
        }
    }
    Ok(())
}

fn sizes_up_to_5_mib_work(pe: &Tester<impl Shmem>) -> Result<()> {
    check_sizes(pe, &[16, 64, 128, 256, 512, 1024, 5000].map(|kib| kib << 10))
}

fn sizes_up_to_64_mib_work(pe: &Tester<impl Shmem>) -> Result<()> {
    check_sizes(pe, &[2, 5, 17, 33, 64, 64].map(|mib| mib << 20))?;
    Batch::check(
        pe,
        Some(pe.world()),
        DType::U8,
        &varied(pe.seed(), pe.world(), DType::U8, &[17 << 20]),
    )
}

fn any_member_may_be_late(pe: &Tester<impl Shmem>) -> Result<()> {
    let stream = pe.stream()?;
    for (late, bytes) in [(0, 200), (pe.n_pes() - 1, 200), (pe.n_pes() / 2, 600 << 10)] {
        // The others run on into the next calls as far as they can.
        let calls = varied(pe.seed(), pe.world(), DType::F32, &[bytes, 200]);
        let mut batch = Batch::new(pe, Some(pe.world()), DType::F32, &calls)?;
        batch.load(pe)?;
        if pe.rank() == late {
            pe.delay();
        }
        batch.queue(&stream)?;
        stream.synchronize()?;
        batch.verify(pe)?;
    }
    Ok(())
}

fn graphs_replay_with_new_data(pe: &Tester<impl Shmem>) -> Result<()> {
    // An odd number, so that a replay does not start on the same side of a double buffer.
    let calls = varied(pe.seed(), pe.world(), DType::Bf16, &[14, 14 << 10, 300 << 10]);
    Batch::new(pe, Some(pe.world()), DType::Bf16, &calls)?.replay(pe)
}

fn a_peers_copy_can_be_a_side(pe: &Tester<impl Shmem>) -> Result<()> {
    let stream = pe.stream()?;
    for len in [3, 70_001] {
        let values = pe.alloc_from(&vec![pe.rank() as u32 + 1; len])?;
        let theirs = pe.peer_view(&values, pe.right())?;
        // Unless all PEs have their neighbour's copy, each takes its own.
        let are_mapped = pe.all_gather(pe.world(), &[u8::from(theirs.is_some())])?;
        let side = theirs.filter(|_| !are_mapped.contains(&0)).unwrap_or_else(|| values.as_view());
        stream.all_reduce(pe.world(), &side, &side, ReduceOp::Sum)?;
        pe.land(&stream)?;
        pe.check_each("the sum", &pe.to_vec(&values)?, |_| (1..=pe.n_pes() as u32).sum());
    }
    Ok(())
}

fn bad_sides_are_refused(pe: &Tester<impl Shmem>) -> Result<()> {
    let (n, world, stream, sum) = (pe.n_pes(), pe.world(), pe.stream()?, ReduceOp::Sum);
    let (buffer, local) = (pe.alloc::<f32>(4 * n)?, pe.alloc_local::<f32>(4 * n + 1)?);
    let (fitting, shifted) = (local.slice(..4 * n)?, local.slice(1..)?);
    refused!(pe, stream.all_reduce(world, &buffer, &local, sum), Error::Length { .. }, "source");
    refused!(pe, stream.all_gather(world, &local, &buffer), Error::Length { .. }, "destination");
    refused!(
        pe,
        stream.reduce_scatter(world, &buffer, &local, sum),
        Error::Length { .. },
        "source"
    );
    refused!(pe, stream.all_to_all(world, &fitting, &shifted), Error::Overlap { .. });
    let (whole, misplaced) = (buffer.as_view(), buffer.slice(1..4 * n)?);
    refused!(
        pe,
        stream.all_reduce(world, &whole.slice(..4 * n - 1)?, &misplaced, sum),
        Error::Overlap { .. }
    );
    refused!(
        pe,
        stream.all_reduce(world, &fitting, &buffer, ReduceOp::Or),
        Error::Reduction { .. }
    );
    refused!(pe, stream.broadcast(world, &fitting, &buffer, TeamRank(n)), Error::NoSuchPe { .. });

    pe.write(&fitting, &vec![1.0; 4 * n])?;
    stream.all_reduce(world, &buffer, &fitting, sum)?;
    stream.synchronize()?;
    pe.check_each("the next sum", &pe.to_vec(&buffer)?, |_| n as f32);
    Ok(())
}
