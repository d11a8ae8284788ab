//! The calls of the device header at each scope, teams in kernels, and kernels by their C++ names.

use std::fmt::Debug;

use shmem_api::Operation::Kernel;
use shmem_api::{Device, Element, Error, Grid, KernelArg, ReduceOp, Result, Shmem, bf16, bytemuck};

use super::kernels::Runner;
use crate::case::cases;
use crate::tester::{Tester, refused};

cases! {
    every_transfer_takes_any_local_memory_at_each_scope: needs([Kernel]),
    strided_transfers_work_at_each_scope: needs([Kernel]),
    a_team_has_the_hosts_ranks: needs([Kernel]),
    every_collective_works_at_each_scope: needs([Kernel]),
    reductions_give_the_hosts_bits: needs([Kernel]),
    a_test_and_waits_for_several_words_vouch_for_puts: needs([Kernel]),
    a_kernels_own_flags_vouch_for_its_stores: needs([Kernel]),
    least_greatest_and_float_atomics_lose_nothing: needs([Kernel]),
    namespaces_and_templates_have_kernels: needs([Kernel]),
    the_vendors_own_names_work: needs([Kernel]),
}

const SOURCE: (&str, &str) = ("scoped_kernels.cu", include_str!("scoped_kernels.cu"));
const SCOPES: [&str; 3] = ["Thread", "Warp", "Block"];
const THREAD: Grid = Grid::new(1, 1);
/// Its last warp is short, whichever the width.
const THREADS: usize = 70;
const BLOCK: Grid = Grid::new(1, THREADS);

fn at_scope(kernel: &str, scope: &str) -> String {
    format!("{kernel}<anyshmem::Scope::{scope}>")
}

/// All cases list the same kernels, and so share one compilation.
fn runner(pe: &Tester<impl Shmem>) -> Result<Runner> {
    Runner::of(pe, SOURCE, &[], &Vec::from_iter(include_str!("scoped_kernels.txt").lines()))
}

fn every_transfer_takes_any_local_memory_at_each_scope(pe: &Tester<impl Shmem>) -> Result<()> {
    let byte = |rank: usize, at: usize| (1 + (at * 7 + rank * 31) % 255) as u8;
    let runner = runner(pe)?;
    for scope in SCOPES {
        for (memory, skew, count) in [
            ("symmetric", 0, 4096),
            ("symmetric", 3, 1201),
            ("ordinary", 0, 48),
            ("ordinary", 2, 10),
            ("shared", 4, 36),
            ("shared", 1, 3),
        ] {
            let row = 3 * count;
            let rows = (0..5 * row).map(|at| if at < row { byte(pe.rank(), at) } else { 0 });
            let (far, seen) = (pe.alloc_from(&Vec::from_iter(rows))?, pe.alloc::<u8>(6 * row)?);
            let (signals, len) = (pe.signals(4)?, skew + 3 * row);
            let (symmetric, ordinary) = (pe.alloc::<u8>(len)?, pe.alloc_local::<u8>(len)?);
            let near: &dyn KernelArg = if memory == "symmetric" { &symmetric } else { &ordinary };
            let [is_shared, skew, count] = [(memory == "shared").into(), skew as i32, count as i32];
            let arguments: [&dyn KernelArg; _] =
                [&far, near, &is_shared, &skew, &count, &signals, &seen];
            let grid = BLOCK.with_shared_bytes(len * is_shared as usize);
            runner.run(pe, &at_scope("transfers::each", scope), grid, &arguments)?;
            let what = format_args!(
                "four puts and two gets by a {scope}, of {count} bytes of {memory} memory"
            );
            pe.check_each(what, &pe.to_vec(&seen)?, |at| {
                byte(if at < 4 * row { pe.left() } else { pe.right() }, at % row)
            });
        }
    }
    Ok(())
}

fn strided_transfers_work_at_each_scope(pe: &Tester<impl Shmem>) -> Result<()> {
    const LEN: usize = 300;
    let element = |rank: usize, at: usize| (1 + at + rank * LEN) as u16;
    let runner = runner(pe)?;
    let src = pe.alloc_from(&Vec::from_iter((0..LEN).map(|at| element(pe.rank(), at))))?;
    for scope in SCOPES {
        for strides @ [count, len, to, from] in [[9_usize, 1, 3, 2], [3, 41, 100, 0], [0, 5, 5, 5]]
        {
            let dst = pe.alloc::<u16>(4 * LEN)?;
            runner.run(
                pe,
                &at_scope("transfers::strided", scope),
                BLOCK,
                &[&dst, &src, &LEN, &strides],
            )?;
            pe.check_each(format_args!("{strides:?} by a {scope}"), &pe.to_vec(&dst)?, |at| {
                let (rank, run, within) =
                    ([pe.left(), pe.right()][at / LEN / 2], at % LEN / to, at % LEN % to);
                if run < count && within < len { element(rank, run * from + within) } else { 0 }
            });
        }
    }
    Ok(())
}

/// The even or the odd PEs, backwards.
fn half_of(pe: &Tester<impl Shmem>) -> Result<shmem_api::PeTeam> {
    pe.team_of(&Vec::from_iter((0..pe.n_pes()).rev().filter(|other| other % 2 == pe.rank() % 2)))
}

fn a_team_has_the_hosts_ranks(pe: &Tester<impl Shmem>) -> Result<()> {
    let (runner, half) = (runner(pe)?, half_of(pe)?);
    for (team, other) in [(&half, pe.world()), (pe.world(), &half), (pe.shared(), pe.node())] {
        let found = pe.alloc_local::<i32>(6 + 2 * team.size())?;
        runner.run(pe, "teams::ranks", THREAD, &[team, other, &found])?;
        let mut expected =
            [team.rank().0, team.size(), pe.rank(), pe.n_pes()].map(|it| it as i32).to_vec();
        for &member in team.members() {
            expected
                .extend([member as i32, other.rank_of(member).map_or(-1, |rank| rank.0 as i32)]);
        }
        expected.extend([-1, -1]);
        pe.check_eq(format_args!("the ranks of {team:?}"), pe.to_vec(&found)?, expected);
    }
    Ok(())
}

fn every_collective_works_at_each_scope(pe: &Tester<impl Shmem>) -> Result<()> {
    let (runner, half) = (runner(pe)?, half_of(pe)?);
    for (scope, team, count) in [
        ("Thread", pe.world(), 2),
        ("Warp", &half, 5),
        ("Block", &half, 1),
        ("Block", pe.world(), 37),
    ] {
        let (size, row, most) = (team.size(), team.size() * count, pe.n_pes() * count);
        let value =
            |rank: usize, at: usize| ((team.members()[rank] * 37 + at * 11) % 101) as i32 - 50;
        let src = pe.alloc_from(&Vec::from_iter((0..most).map(|at| value(team.rank().0, at))))?;
        let dst = pe.alloc::<i32>(6 * most)?;
        runner.run(
            pe,
            &at_scope("teams::collectives", scope),
            BLOCK,
            &[team, &dst, &src, &count],
        )?;
        let what = format_args!("the collectives of a {scope} of {team:?}");
        pe.check_each(what, &pe.to_vec(&dst)?[..6 * row], |at| {
            let (call, at) = (at / row, at % row);
            let all = (0..size).map(|rank| value(rank, at));
            match call {
                0 => value(size - 1, at),
                1 => value(at / count, at % count),
                2 => value(at / count, team.rank().0 * count + at % count),
                3 => all.sum(),
                4 => all.fold(i32::MIN, i32::max),
                _ => all.fold(0, |total, term| total ^ term),
            }
        });
    }
    Ok(())
}

fn reductions_give_the_hosts_bits(pe: &Tester<impl Shmem>) -> Result<()> {
    fn on<T: Element>(
        pe: &Tester<impl Shmem>,
        runner: &Runner,
        name: &str,
        mine: [T; 5],
    ) -> Result<()> {
        use ReduceOp::*;
        let ops = &[Sum, Product, Min, Max, And, Or][..if T::DTYPE.is_float() { 4 } else { 6 }];
        let rows = pe.alloc_from(&mine.repeat(ops.len()))?;
        runner.run(pe, &format!("teams::reductions<{name}>"), BLOCK, &[&rows, &mine.len()])?;
        for (&op, found) in ops.iter().zip(pe.to_vec(&rows)?.chunks(mine.len())) {
            let mut expected = mine;
            pe.all_reduce(pe.world(), &mut expected, op)?;
            // As text, NaNs are equal and the zeros are not.
            pe.check_eq(
                format_args!("{op} of {name}"),
                format!("{found:?}"),
                format!("{expected:?}"),
            );
        }
        Ok(())
    }
    let (runner, rank) = (runner(pe)?, pe.rank() as f32);
    let (zero, last) =
        (if pe.rank() % 2 == 1 { -0.0 } else { 0.0 }, if pe.is_last() { f32::NAN } else { 1.0 });
    let floats = [zero, -zero, last, 1.1 + rank / 7.0, if pe.rank() == 0 { 256.0 } else { -1.0 }];
    on(pe, &runner, "float", floats)?;
    on(pe, &runner, "anyshmem::bf16", floats.map(bf16::from_f32))?;
    on(
        pe,
        &runner,
        "int8_t",
        [-128, 127, -3, 5, 0x55_i8].map(|it| it.wrapping_add(pe.rank() as i8)),
    )
}

fn a_test_and_waits_for_several_words_vouch_for_puts(pe: &Tester<impl Shmem>) -> Result<()> {
    let (runner, words, cells) = (runner(pe)?, pe.alloc::<i32>(4)?, pe.alloc::<i32>(2)?);
    let (go, found) = (pe.signal()?, pe.alloc_local::<i32>(6)?);
    runner.run(pe, "several_words", THREAD, &[&words, &cells, &go, &found])?;
    pe.check_eq("what the tests and waits gave", pe.to_vec(&found)?, vec![0, 1, 2, 7, 7, -13]);
    Ok(())
}

fn a_kernels_own_flags_vouch_for_its_stores(pe: &Tester<impl Shmem>) -> Result<()> {
    let (runner, words) = (runner(pe)?, pe.alloc::<i32>(THREADS)?);
    let (members, me) = (pe.shared().members(), pe.shared().rank().0);
    let [peer, writer] = [1, members.len() - 1].map(|step| members[(me + step) % members.len()]);
    let (flag, count, seen) =
        (pe.alloc::<u32>(1)?, pe.alloc_from(&[3_u64])?, pe.alloc_local::<i32>(THREADS)?);
    runner.run(pe, "own_flags", BLOCK, &[&words, &flag, &count, &seen, &(peer as i32)])?;
    pe.check_each("the words", &pe.to_vec(&seen)?, |at| (writer + THREADS - 1 - at) as i32);
    pe.check_eq("the wide flag", pe.to_vec(&count)?, vec![3 + (1 << 40)]);
    Ok(())
}

fn least_greatest_and_float_atomics_lose_nothing(pe: &Tester<impl Shmem>) -> Result<()> {
    fn extremes<T: Element + Ord>(
        pe: &Tester<impl Shmem>,
        runner: &Runner,
        name: &str,
    ) -> Result<()> {
        let number = |value: i64| -> T {
            bytemuck::pod_read_unaligned(&value.to_le_bytes()[..size_of::<T>()])
        };
        let (words, old) = (pe.alloc_from(&[number(5); 4])?, pe.alloc::<T>(2)?);
        runner.run(pe, &format!("extremes<{name}>"), BLOCK, &[&words, &old])?;
        let offers = if pe.rank() == 0 { THREADS * pe.n_pes() } else { 0 };
        let (offers, five) = ((0..offers as i64).map(|it| number(it - 50)), number(5));
        let (least, greatest) = (offers.clone().fold(five, T::min), offers.fold(five, T::max));
        let expected = vec![least, greatest, five.min(number(-1)), five.max(number(-1))];
        pe.check_eq(format_args!("the words of {name}"), pe.to_vec(&words)?, expected);
        pe.check_eq(format_args!("the old values of {name}"), pe.to_vec(&old)?, vec![five; 2]);
        Ok(())
    }
    fn sums<T: Element + From<f32> + Debug>(
        pe: &Tester<impl Shmem>,
        runner: &Runner,
        name: &str,
    ) -> Result<()> {
        let (words, old) = (pe.alloc_from(&[T::from(2.0); 4])?, pe.alloc::<T>(2)?);
        runner.run(pe, &format!("float_sums<{name}>"), BLOCK, &[&words, &old])?;
        let adds = if pe.rank() == 0 { THREADS * pe.n_pes() } else { 0 };
        let expected =
            [2.0 + adds as f32 / 4.0, 1.5, 1e30, f32::MIN_POSITIVE / 8192.0].map(T::from).to_vec();
        pe.check_eq(format_args!("the words of {name}"), pe.to_vec(&words)?, expected);
        pe.check_eq(
            format_args!("the old values of {name}"),
            pe.to_vec(&old)?,
            vec![T::from(2.0); 2],
        );
        Ok(())
    }
    let runner = runner(pe)?;
    extremes::<i32>(pe, &runner, "int32_t")?;
    extremes::<u32>(pe, &runner, "uint32_t")?;
    extremes::<i64>(pe, &runner, "int64_t")?;
    extremes::<u64>(pe, &runner, "uint64_t")?;
    sums::<f32>(pe, &runner, "float")?;
    sums::<f64>(pe, &runner, "double")
}

fn namespaces_and_templates_have_kernels(pe: &Tester<impl Shmem>) -> Result<()> {
    let (runner, cell) = (runner(pe)?, pe.alloc::<i32>(1)?);
    runner.run(pe, "unmangled", THREAD, &[&cell])?;
    runner.run(pe, "outer::inner::add<40, int>", THREAD, &[&cell])?;
    pe.check_eq("the sum", pe.to_vec(&cell)?, vec![41]);
    let unlisted = runner.run(pe, "outer::inner::add<41, int>", THREAD, &[&cell]);
    refused!(pe, unlisted, Error::Invalid { .. }, "add<41, int>", "compile_named");
    let absent = Runner::of(pe, ("empty.cu", ""), &[], &["nowhere::absent"]).map(drop);
    refused!(pe, absent, Error::Compile { .. }, "nowhere");
    pe.world_barrier()
}

fn the_vendors_own_names_work(pe: &Tester<impl Shmem>) -> Result<()> {
    let vendors: &[_] = match pe.device() {
        Device::Cpu => &["-DFOR_NVSHMEM", "-DFOR_ROCSHMEM"],
        Device::Cuda(_) => &["-DFOR_NVSHMEM"],
        _ => &["-DFOR_ROCSHMEM"],
    };
    let source = ("vendor_kernels.cu", include_str!("vendor_kernels.cu"));
    for &vendor in vendors {
        let runner = match Runner::of(pe, source, &[vendor], &["shift"]) {
            Err(Error::Compile { log, .. }) if log.contains("rocshmem/rocshmem.hpp") => {
                return pe.skip("rocSHMEM's headers are not installed");
            }
            runner => runner?,
        };
        let sources = |rank: usize| [0, 1, 2, 3].map(|at| 10 * rank as i32 + at);
        let words = pe.alloc_from(&[&sources(pe.rank())[..], &[0; 15]].concat())?;
        let signal = pe.signal()?;
        runner.run(pe, "shift", Grid::new(1, 64), &[pe.world(), &words, &signal])?;
        let (left, right) = (sources(pe.left()), sources(pe.right()));
        let values = [pe.left() as i32, right[1], (pe.rank() == 0).into()];
        let expected = [&left[..], &left, &right, &values].concat();
        pe.check_eq(vendor, &pe.to_vec(&words)?[4..], &expected);
        pe.check_eq("the signal", pe.fetch_signal(&signal)?, 3);
    }
    Ok(())
}
