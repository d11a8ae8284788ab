//! The all-reduce with a residual and an RMS norm.

use shmem_api::DType::{self, Bf16, F16, F32};
use shmem_api::Operation::{AllReduceRmsNorm, Graph};
use shmem_api::Scaling::{self, PerGroup, PerRow, Static};
use shmem_api::{Error, PeTeam, Result, RmsNorm, Shmem, f16};

use crate::case::cases;
use crate::norm::{Form, Problem, Way};
use crate::tester::{Tester, mix, refused};

cases! {
    every_type_works_at_every_row_length: needs([AllReduceRmsNorm]),
    every_form_and_scaling_works: needs([AllReduceRmsNorm]),
    any_number_of_rows_works: needs([AllReduceRmsNorm]),
    zeros_infinities_and_nans_stay_in_their_rows: needs([AllReduceRmsNorm]),
    every_f16_is_quantised_to_the_nearest_fp8: needs([AllReduceRmsNorm]),
    members_choose_their_own_memory_and_form_on_any_team: needs([AllReduceRmsNorm]),
    a_row_has_the_same_bits_in_any_batch_and_memory: needs([AllReduceRmsNorm]),
    a_member_may_come_late: needs([AllReduceRmsNorm]),
    graphs_replay_it: needs([AllReduceRmsNorm, Graph]),
    bad_arguments_are_refused_by_name: needs([AllReduceRmsNorm]),
    batches_of_64_mib_work: full() needs([AllReduceRmsNorm]),
}

const TYPES: [DType; 3] = [Bf16, F16, F32];

#[track_caller]
pub(super) fn check_problem(
    pe: &Tester<impl Shmem>,
    team: &PeTeam,
    problem: &Problem,
    way: Way,
) -> Result<()> {
    let (found, name) = (problem.run(pe, &pe.stream()?, team, way)?, problem.name(way));
    found.check(pe, &name, &problem.expected());
    problem.check_accuracy(pe, &name, &found);
    Ok(())
}

#[track_caller]
fn check(pe: &Tester<impl Shmem>, form: Form, rows: usize, way: Way) -> Result<()> {
    check_problem(pe, pe.world(), &Problem::new(pe, pe.world(), form, rows), way)
}

fn quantised(dtype: DType, row: usize, scaling: Scaling) -> Form {
    Form { fp8: Some(scaling), ..Form::plain(dtype, row) }
}

fn every_type_works_at_every_row_length(pe: &Tester<impl Shmem>) -> Result<()> {
    let ways = [Way::USUAL, Way::APART, Way::SYMMETRIC, Way { skew: 1, ..Way::APART }];
    let mut ways = ways.into_iter().cycle();
    for (row, rows) in [(1, 37), (7, 5), (8, 33), (250, 3), (4096, 2), (7168, 3), (16_384, 2)] {
        for (dtype, way) in TYPES.into_iter().zip(&mut ways) {
            check(pe, Form::plain(dtype, row), rows, way)?;
        }
    }
    Ok(())
}

fn every_form_and_scaling_works(pe: &Tester<impl Shmem>) -> Result<()> {
    let scalings = [
        (250, None),
        (7, Some(Static)),
        (4096, Some(Static)),
        (1, Some(PerRow)),
        (250, Some(PerRow)),
        (16_384, Some(PerRow)),
        (8, Some(PerGroup(8))),
        (272, Some(PerGroup(16))),
        (96, Some(PerGroup(32))),
        (4096, Some(PerGroup(64))),
        (7168, Some(PerGroup(128))),
    ];
    for (turn, dtype) in TYPES.into_iter().enumerate() {
        for (index, (row, fp8)) in scalings.into_iter().enumerate() {
            let adds_one = fp8.is_none() || (index + turn) % 2 == 0;
            let form = Form { dtype, row, eps: [1e-5, 0.5][index % 2], adds_one, fp8 };
            let way = Way { skew: usize::from((index + turn) % 3 == 0), ..Way::USUAL };
            check(pe, form, if row < 1000 { 5 } else { 2 }, way)?;
        }
    }
    Ok(())
}

fn any_number_of_rows_works(pe: &Tester<impl Shmem>) -> Result<()> {
    for (form, rows, way) in [
        (Form::plain(Bf16, 7168), 0, Way::USUAL),
        (quantised(F32, 8, PerRow), 0, Way::SYMMETRIC),
        (Form::plain(Bf16, 7168), 1, Way::USUAL),
        (Form::plain(Bf16, 7168), 16, Way::SYMMETRIC),
        (quantised(F16, 7168, PerGroup(128)), 37, Way::USUAL),
        (quantised(F32, 250, PerRow), 301, Way::APART),
        (Form::plain(F16, 7), 500, Way::APART),
        (quantised(F32, 16_384, Static), 19, Way::SYMMETRIC),
    ] {
        check(pe, form, rows, way)?;
    }
    Ok(())
}

fn batches_of_64_mib_work(pe: &Tester<impl Shmem>) -> Result<()> {
    check(pe, Form::plain(Bf16, 7168), 2048, Way::USUAL)?;
    check(pe, quantised(Bf16, 7168, PerGroup(128)), 2048, Way::SYMMETRIC)?;
    check(pe, quantised(F16, 4099, PerRow), 700, Way { skew: 1, ..Way::USUAL })?;
    check(pe, Form::plain(F32, 16_384), 1025, Way::APART)
}

fn zeros_infinities_and_nans_stay_in_their_rows(pe: &Tester<impl Shmem>) -> Result<()> {
    const ROW: usize = 264;
    for (dtype, fp8) in
        [(Bf16, None), (F16, Some(Static)), (F32, Some(PerRow)), (Bf16, Some(PerGroup(8)))]
    {
        for eps in [0.0, 1e-6] {
            let form = Form { eps, fp8, ..Form::plain(dtype, ROW) };
            let mut problem = Problem::new(pe, pe.world(), form, 6);
            let Problem { sums, residual, weight, .. } = &mut problem;
            (ROW..2 * ROW).for_each(|at| residual[at] = -sums[at]);
            (residual[3 * ROW - 1], residual[4 * ROW]) = (f32::NAN, f32::NEG_INFINITY);
            weight[8..16].fill(-0.0);
            check_problem(pe, pe.world(), &problem, Way::USUAL)?;
        }
    }
    Ok(())
}

/// A row of ones comes out as its weights.
fn every_f16_is_quantised_to_the_nearest_fp8(pe: &Tester<impl Shmem>) -> Result<()> {
    for quarter in 0..4 {
        let form = Form { eps: 0.0, ..quantised(F16, 16_384, Static) };
        let mut problem = Problem::new(pe, pe.world(), form, 1);
        problem.clear_sums();
        problem.residual.fill(1.0);
        problem.weight = (0..16_384).map(|at| f16::from_bits(quarter << 14 | at).into()).collect();
        problem.static_scale = 1.0;
        check_problem(pe, pe.world(), &problem, Way::USUAL)?;
    }
    Ok(())
}

fn members_choose_their_own_memory_and_form_on_any_team(pe: &Tester<impl Shmem>) -> Result<()> {
    let (_, column) = pe.split_2d(pe.world(), 2)?;
    for team in [pe.world(), &column] {
        for (turn, (dtype, row, rows)) in
            [(Bf16, 7168, 1), (F32, 256, 9), (F16, 4096, 41)].into_iter().enumerate()
        {
            let choice = team.rank().0 + turn;
            let fp8 = [None, Some(PerRow), None, Some(PerGroup(128)), Some(Static)][choice % 5];
            let form = Form { adds_one: choice % 2 == 1, fp8, ..Form::plain(dtype, row) };
            let (problem, way) =
                (Problem::new(pe, team, form, rows), Way::drawn(mix(pe.seed(), pe.rank())));
            check_problem(pe, team, &problem, way)?;
        }
    }
    Ok(())
}

fn a_row_has_the_same_bits_in_any_batch_and_memory(pe: &Tester<impl Shmem>) -> Result<()> {
    let (world, stream) = (pe.world(), pe.stream()?);
    for (form, all) in [
        (Form::plain(Bf16, 7168), if pe.is_full { 600 } else { 80 }),
        (quantised(F32, 250, PerRow), 300),
    ] {
        let problem = Problem::new(pe, world, form, all);
        let whole = problem.run(pe, &stream, world, Way::USUAL)?;
        whole.check(pe, &problem.name(Way::USUAL), &problem.expected());
        for (rows, way) in [
            (0..1, Way::USUAL),
            (77..78, Way::SYMMETRIC),
            (all - 3..all, Way { skew: 1, ..Way::APART }),
            (5..21, Way::drawn(mix(pe.seed(), pe.rank()))),
            (1..41, Way { in_place: false, ..Way::SYMMETRIC }),
        ] {
            let part = problem.rows(rows.clone());
            let name = format!("{}, against rows {rows:?} of {all}", part.name(way));
            part.run(pe, &stream, world, way)?.check(pe, &name, &whole.rows(rows, all));
        }
    }
    Ok(())
}

fn a_member_may_come_late(pe: &Tester<impl Shmem>) -> Result<()> {
    // Short rows that a GPU spreads over a few blocks, in each of its stages, and a batch that it does not.
    for (turn, (form, rows)) in [
        (Form::plain(Bf16, 4096), 1),
        (quantised(F32, 250, PerRow), 7),
        (quantised(F16, 1024, PerGroup(128)), 3),
        (quantised(Bf16, 4096, PerRow), 24),
    ]
    .into_iter()
    .enumerate()
    {
        check(pe, form, rows, Way { is_late: pe.rank() == turn % pe.n_pes(), ..Way::USUAL })?;
    }
    Ok(())
}

fn graphs_replay_it(pe: &Tester<impl Shmem>) -> Result<()> {
    let way = Way { in_graph: true, ..Way::USUAL };
    check(pe, Form::plain(Bf16, 7168), 1, way)?;
    check(pe, Form::plain(F32, 8), 0, way)?;
    check(pe, quantised(Bf16, 4096, PerGroup(128)), 40, way)
}

fn bad_arguments_are_refused_by_name(pe: &Tester<impl Shmem>) -> Result<()> {
    let (world, stream, all) = (pe.world(), pe.stream()?, pe.alloc_local::<f32>(40_000)?);
    let at = |start: usize, len: usize| all.slice(start..start + len);
    let (x, out, residual, weight) = (at(0, 48)?, at(100, 48)?, at(200, 48)?, at(300, 24)?);
    let usual = RmsNorm::new(&residual, &weight);
    let call = |dst: &_, norm: RmsNorm<f32>| stream.all_reduce_rms_norm(world, dst, &x, norm);
    refused!(pe, call(&at(100, 47)?, usual), Error::Length { found: 47, .. }, "destination");
    refused!(
        pe,
        call(&x, RmsNorm::new(&at(200, 24)?, &weight)),
        Error::Length { found: 24, .. },
        "residual"
    );
    for (len, words) in [(0, "from 1 to"), (16_385, "16384"), (5, "whole rows")] {
        refused!(
            pe,
            call(&x, RmsNorm::new(&residual, &at(300, len)?)),
            Error::Invalid { .. },
            "weight",
            words
        );
    }
    for eps in [-1e-6, f32::NAN, f32::INFINITY] {
        refused!(pe, call(&x, usual.eps(eps)), Error::Invalid { .. }, "eps");
    }
    refused!(pe, call(&at(1, 48)?, usual), Error::Invalid { .. }, "destination and the source");
    refused!(pe, call(&residual, usual), Error::Invalid { .. }, "residual and the destination");
    refused!(
        pe,
        call(&out, RmsNorm::new(&x, &weight)),
        Error::Invalid { .. },
        "residual and the source"
    );
    refused!(
        pe,
        call(&x, RmsNorm::new(&residual, &at(24, 24)?)),
        Error::Invalid { .. },
        "destination and the weight"
    );

    let fp8 = pe.alloc_local::<u8>(48)?;
    let quantise =
        |scaling, scales| stream.all_reduce_rms_norm(world, &fp8, &x, usual.fp8(scaling, &scales));
    for (scaling, len) in [(Static, 1), (PerRow, 2), (PerGroup(8), 6)] {
        refused!(pe, quantise(scaling, at(400, 3)?), Error::Length { expected, .. } if expected == len, "scales");
    }
    for group in [0, 4, 12, 16, 256] {
        refused!(pe, quantise(PerGroup(group), at(400, 3)?), Error::Invalid { .. }, "group");
    }
    refused!(pe, quantise(PerRow, at(323, 2)?), Error::Invalid { .. }, "scales and the weight");
    let (bytes, norm) = (fp8.slice(..1)?, [fp8.slice(1..2)?, fp8.slice(2..3)?]);
    let of_bytes =
        stream.all_reduce_rms_norm(world, &bytes, &bytes, RmsNorm::new(&norm[0], &norm[1]));
    refused!(pe, of_bytes, Error::Invalid { .. }, "u8", "bf16");

    stream.synchronize()?;
    pe.check_each("the operands", &pe.to_vec(&all)?, |_| 0.0);
    check(pe, Form::plain(F32, 24), 2, Way::USUAL)
}
