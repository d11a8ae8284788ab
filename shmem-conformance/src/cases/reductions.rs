//! All-reduce and reduce-scatter: of symmetric buffers, of ordinary memory, and of host slices.

use shmem_api::Operation::{AllReduce, Copy, ReduceScatter};
use shmem_api::{DType, Element, ReduceOp, Result, Shmem, bf16, bytemuck};

use super::collectives::{HUGE, check_large, sweep};
use crate::arena::Arena;
use crate::batch::{Batch, Call, Except, Kind, Memory, Placing};
use crate::case::cases;
use crate::numbers::{Reduction, Values, operators, with_type};
use crate::tester::Tester;

cases! {
    all_reduce_works_at_every_size: needs([AllReduce]),
    reduce_scatter_works_at_every_size: needs([ReduceScatter]),
    all_reduce_has_every_type_and_operator: needs([AllReduce]),
    reduce_scatter_has_every_type_and_operator: needs([ReduceScatter]),
    special_floats_keep_their_meaning: needs([AllReduce, ReduceScatter]),
    halves_accumulate_in_f32: needs([AllReduce]),
    averages_and_scaled_sums_have_the_same_bits_at_every_size: needs([AllReduce, Copy, ReduceScatter]),
    megabytes_are_reduced_whole: needs([AllReduce, ReduceScatter]),
    ordinary_memory_is_reduced_in_chunks: needs([AllReduce]),
    host_slices_have_every_type_and_operator,
    every_type_and_operator_works_at_every_size: full() needs([AllReduce, ReduceScatter]),
    pieces_of_17_mib_are_reduced_whole: full() needs([ReduceScatter]),
}

const SUM: ReduceOp = ReduceOp::Sum;

fn all_reduce_works_at_every_size(pe: &Tester<impl Shmem>) -> Result<()> {
    sweep(pe, Kind::AllReduce(SUM), [DType::Bf16, DType::F32, DType::F16])?;
    sweep(pe, Kind::AllReduce(SUM), [DType::U8, DType::Bf16, DType::F64])
}

fn reduce_scatter_works_at_every_size(pe: &Tester<impl Shmem>) -> Result<()> {
    sweep(pe, Kind::ReduceScatter(SUM), [DType::I8, DType::Bf16, DType::F32])
}

/// Each combination gets a short call, and one that is past every backend's low-latency algorithm.
fn every_type_and_operator(pe: &Tester<impl Shmem>, kind: fn(ReduceOp) -> Kind) -> Result<()> {
    for (turn, &dtype) in DType::ALL.iter().enumerate() {
        let mut calls = Vec::new();
        for (index, kind) in (turn..).zip(operators(dtype).map(kind)) {
            let long = (257 << 10) / dtype.size() / kind.pieces(pe.n_pes()).1;
            let placing = |shift: usize| Placing::EACH[(index + shift) % Placing::EACH.len()];
            calls.extend([Call::new(kind, 67, placing(0)), Call::new(kind, long + 1, placing(1))]);
        }
        Batch::check(pe, Some(pe.world()), dtype, &calls)?;
    }
    Ok(())
}

fn all_reduce_has_every_type_and_operator(pe: &Tester<impl Shmem>) -> Result<()> {
    every_type_and_operator(pe, Kind::AllReduce)
}

fn reduce_scatter_has_every_type_and_operator(pe: &Tester<impl Shmem>) -> Result<()> {
    every_type_and_operator(pe, Kind::ReduceScatter)
}

fn special_floats_keep_their_meaning(pe: &Tester<impl Shmem>) -> Result<()> {
    for &dtype in DType::ALL.iter().filter(|dtype| dtype.is_float()) {
        let calls = operators(dtype).flat_map(|op| {
            [
                Call::new(Kind::AllReduce(op), 509, Placing::SKEWED),
                Call::new(Kind::AllReduce(op), (257 << 10) / dtype.size(), Placing::IN_PLACE),
                Call::new(Kind::ReduceScatter(op), 509, Placing::ALIGNED),
            ]
        });
        let calls: Vec<_> = calls.map(Call::of_special_values).collect();
        Batch::check(pe, Some(pe.world()), dtype, &calls)?;
    }
    Ok(())
}

/// Added one at a time in bf16, the ones would all be lost.
fn halves_accumulate_in_f32(pe: &Tester<impl Shmem>) -> Result<()> {
    let mine = bf16::from_f32(if pe.rank() == 0 { 256.0 } else { 1.0 });
    let (stream, expected) = (pe.stream()?, bf16::from_f32(255.0 + pe.n_pes() as f32));
    for len in [1, 200_000] {
        let values = pe.alloc_from(&vec![mine; len])?;
        stream.all_reduce(pe.world(), &values, &values, SUM)?;
        stream.synchronize()?;
        pe.check_each("256 and a 1 from each other PE", &pe.to_vec(&values)?, |_| expected);
    }
    Ok(())
}

/// Aligned floats, for which a GPU has kernels of their own.
fn averages_and_scaled_sums_have_the_same_bits_at_every_size(
    pe: &Tester<impl Shmem>,
) -> Result<()> {
    let ops = [ReduceOp::Avg, ReduceOp::scaled_sum(1.0 / 7.0)];
    for (turn, dtype) in [DType::Bf16, DType::F32, DType::F16].into_iter().enumerate() {
        let mut calls = Vec::new();
        for (index, kib) in [1, 200, 600].into_iter().enumerate() {
            let (op, count) = (ops[(turn + index) % 2], (kib << 10) / dtype.size());
            let part = (count / pe.n_pes()).next_multiple_of(8);
            let scattered = Call::new(Kind::ReduceScatter(op), part, Placing::ALIGNED);
            let whole = Call::new(Kind::AllReduce(op), count, Placing::IN_PLACE);
            calls.extend([scattered.on(Memory::Ordinary, Except::Nobody), whole]);
        }
        Batch::check(pe, Some(pe.world()), dtype, &calls)?;
    }
    Ok(())
}

fn megabytes_are_reduced_whole(pe: &Tester<impl Shmem>) -> Result<()> {
    let world = Some(pe.world());
    for kind in [Kind::AllReduce(SUM), Kind::ReduceScatter(SUM)] {
        check_large(pe, world, (kind, DType::F32), 3 << 20, Placing::ALIGNED)?;
        check_large(pe, world, (kind, DType::F16), 3 << 20, Placing::SKEWED)?;
        check_large(pe, world, (kind, DType::Bf16), HUGE, Placing::IN_PLACE)?;
    }
    Ok(())
}

fn ordinary_memory_is_reduced_in_chunks(pe: &Tester<impl Shmem>) -> Result<()> {
    let world = Some(pe.world());
    for (dtype, op) in [(DType::Bf16, SUM), (DType::I8, ReduceOp::Max), (DType::F64, SUM)] {
        let chunk = (256 << 10) / dtype.size();
        let placings = [Placing::SKEWED, Placing::IN_PLACE];
        let calls = Call::grid(&[Kind::Staged(op)], &[0, 1, 1001, chunk, chunk + 1], &placings);
        Batch::check(pe, world, dtype, &calls)?;
    }
    check_large(pe, world, (Kind::Staged(SUM), DType::F32), HUGE, Placing::IN_PLACE)
}

fn host_slices_have_every_type_and_operator(pe: &Tester<impl Shmem>) -> Result<()> {
    fn check<T: Element>(pe: &Tester<impl Shmem>) -> Result<()> {
        let dtype = T::DTYPE;
        let mut shapes: Vec<_> = operators(dtype).map(|op| (op, Values::Random, 67)).collect();
        shapes.extend([0, (17 << 10) / dtype.size() + 1].map(|len| (SUM, Values::Random, len)));
        let special = operators(dtype).filter(|_| dtype.is_float());
        shapes.extend(special.map(|op| (op, Values::Special, 509)));

        // The results are laid out in a buffer only to be compared.
        let results = pe.alloc::<T>(shapes.iter().map(|&(_, _, len)| len).sum())?;
        let (mut arena, mut all) = (Arena::over(&results), Vec::new());
        for (op, values, len) in shapes {
            let reduction =
                Reduction { dtype, op, values, len, seed: pe.seed(), in_any_order: false };
            let input = reduction.input_of(pe.rank()).to_vec(len * dtype.size());
            let range = all.len()..all.len() + len;
            all.extend(bytemuck::pod_collect_to_vec::<u8, T>(&input));
            pe.all_reduce(pe.world(), &mut all[range.clone()], op)?;
            let expected = reduction.result(&[pe.world().members().into()]);
            arena.expect_reduced(range, expected, 0, format!("{op} on the host"));
        }
        pe.write(&results, &all)?;
        arena.verify(pe)
    }
    DType::ALL.iter().try_for_each(|&dtype| with_type!(dtype, check(pe)))
}

fn every_type_and_operator_works_at_every_size(pe: &Tester<impl Shmem>) -> Result<()> {
    for &dtype in DType::ALL {
        for op in operators(dtype) {
            sweep(pe, Kind::AllReduce(op), [dtype; 3])?;
            sweep(pe, Kind::ReduceScatter(op), [dtype; 3])?;
        }
    }
    Ok(())
}

fn pieces_of_17_mib_are_reduced_whole(pe: &Tester<impl Shmem>) -> Result<()> {
    let placings = [Placing::SKEWED, Placing::IN_PLACE];
    for call in Call::grid(&[Kind::ReduceScatter(SUM)], &[HUGE / 2 + 1], &placings) {
        Batch::check(pe, Some(pe.world()), DType::Bf16, &[call])?;
    }
    Ok(())
}
