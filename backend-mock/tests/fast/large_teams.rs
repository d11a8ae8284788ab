//! Beyond 64 members, a leader holds the meetings and a few workers move the data.

use std::time::Duration;

use shmem_api::{Cmp, Error, ReduceOp, Result, RmsNorm, TeamRank};

use crate::{Pe, assert_has, errors, run, settings};

/// The size of a team that is no multiple of its workers, in a world whose PE 0 is no member.
const SIZE: usize = 67;

fn value(rank: usize, index: usize) -> u64 {
    (rank << 20 | index) as u64
}

#[test]
fn a_large_team_in_falling_order_works_in_a_small_slot() {
    let ended = run(&settings(SIZE), |pe| {
        let _larger = (0..8).map(|_| pe.team_of(&[pe.rank()])).collect::<Result<Vec<_>>>()?;
        let team = pe.split(pe.world(), Some(0), -(pe.rank() as i64))?.expect("it has a colour");
        let parts = pe.all_gather(&team, &[pe.rank(); 40])?;
        assert!(parts.chunks(40).eq((0..SIZE).rev().map(|rank| [rank; 40])));

        let (sums, stream) = (pe.alloc_local::<u64>(20_000)?, pe.stream()?);
        let mut values = Vec::from_iter(0..20_000_u64);
        pe.write(&sums, &values)?;
        pe.all_reduce(&team, &mut values, ReduceOp::Sum)?;
        stream.all_reduce(&team, &sums, &sums, ReduceOp::Sum)?;
        stream.synchronize()?;
        assert!(values.iter().copied().eq((0..20_000).map(|value| value * SIZE as u64)));
        assert!(pe.to_vec(&sums)? == values);
        Ok(())
    });
    ended.unwrap();
}

fn collectives_give_what_they_promise(pe: &Pe, piece: usize, in_place: bool) -> Result<()> {
    let team = pe.split_strided(pe.world(), TeamRank(1), 1, SIZE)?;
    let (whole, stream) = (SIZE * piece, pe.stream()?);
    let (src, other) = (pe.alloc::<u64>(whole)?, pe.alloc::<u64>(whole)?);
    let Some(team) = &team else { return Ok(()) };
    let (dst, me) = (if in_place { &src } else { &other }, team.rank().0);
    let mine = me * piece..(me + 1) * piece;
    let own = |buffer: &shmem_api::Buffer<u64>| {
        buffer.slice(if in_place { mine.clone() } else { 0..piece })
    };
    let own_start = if in_place { mine.start } else { 0 };
    let sum = |index| value(SIZE * (SIZE - 1) / 2, 0) + (SIZE * index) as u64;
    let values = Vec::from_iter((0..whole).map(|index| value(me, index)));

    for kind in ["broadcast", "all_gather", "all_to_all", "reduce_scatter", "all_reduce"] {
        pe.write(&src, &values)?;
        let (result, expected): (_, &dyn Fn(usize) -> u64) = match kind {
            "broadcast" => {
                stream.broadcast(team, dst, &src, TeamRank(40))?;
                (dst.clone(), &|at| value(40, at))
            }
            "all_gather" => {
                stream.all_gather(team, dst, &own(&src)?)?;
                (dst.clone(), &|at| value(at / piece, if in_place { at } else { at % piece }))
            }
            "all_to_all" => {
                stream.all_to_all(team, dst, &src)?;
                (dst.clone(), &|at| value(at / piece, mine.start + at % piece))
            }
            "reduce_scatter" => {
                stream.reduce_scatter(team, &own(dst)?, &src, ReduceOp::Sum)?;
                (dst.slice(own_start..own_start + piece)?, &|at| sum(mine.start + at))
            }
            _ => {
                stream.all_reduce(team, dst, &src, ReduceOp::Sum)?;
                (dst.clone(), &sum)
            }
        };
        stream.synchronize()?;
        let is_right = pe.to_vec(&result)?.into_iter().eq((0..result.len()).map(expected));
        assert!(is_right, "{kind} of {piece} elements, in place: {in_place}");
    }
    Ok(())
}

#[test]
fn every_collective_of_a_large_team_is_right_with_and_without_mapped_peers() {
    for peer_access in [true, false] {
        let mut settings = settings(SIZE + 1);
        settings.peer_access = peer_access;
        let cases = [(1, false), (1, true), (41, false), (41, true)];
        run(&settings, |pe| {
            cases.into_iter().try_for_each(|(piece, in_place)| {
                collectives_give_what_they_promise(pe, piece, in_place)
            })
        })
        .unwrap();
    }
}

#[test]
fn a_large_team_stages_views_and_normalises_them() {
    run(&settings(SIZE), |pe| {
        let (stream, local) = (pe.stream()?, |len| pe.alloc_local::<f32>(len));
        let x = [pe.alloc(600)?.as_view(), local(600)?][pe.rank() % 2].clone();
        let (residual, weight) = (local(600)?, local(100)?);
        pe.write(&x, &[1.0; 600])?;
        pe.write(&residual, &[4096.0 - (SIZE * SIZE) as f32; 600])?;
        stream.all_reduce(pe.world(), &x, &x, ReduceOp::Sum)?;
        stream.all_reduce_rms_norm(
            pe.world(),
            &x,
            &x,
            RmsNorm::new(&residual, &weight).adds_one(true),
        )?;
        stream.synchronize()?;
        assert!(pe.to_vec(&residual)? == [4096.0; 600] && pe.to_vec(&x)? == [1.0; 600]);
        Ok(())
    })
    .unwrap();
}

#[test]
fn a_large_team_exchanges_uneven_counts() {
    let count = |from: usize, to: usize| (from + 2 * to) % 4;
    run(&settings(SIZE), |pe| {
        let (me, stream) = (pe.rank(), pe.stream()?);
        let sent = Vec::from_iter((0..SIZE).flat_map(|to| vec![value(me, to); count(me, to)]));
        let (src, dst) = (pe.alloc::<u64>(3 * SIZE)?, pe.alloc::<u64>(3 * SIZE)?);
        pe.write(&src.slice(..sent.len())?, &sent)?;
        let send_counts =
            pe.alloc_from(&Vec::from_iter((0..SIZE).map(|to| count(me, to) as u64)))?;
        let recv_counts = pe.alloc::<u64>(SIZE)?;
        stream.all_to_all_v(pe.world(), &dst, &recv_counts, &src, &send_counts)?;
        stream.synchronize()?;
        let counts = (0..SIZE).map(|from| count(from, me) as u64);
        assert!(pe.to_vec(&recv_counts)?.into_iter().eq(counts));
        let expected = (0..SIZE).flat_map(|from| vec![value(from, me); count(from, me)]);
        let expected = Vec::from_iter(expected);
        assert!(pe.to_vec(&dst)?.starts_with(&expected));

        let exact = pe.alloc_local(expected.len())?;
        stream.all_to_all_v(pe.world(), &exact, &recv_counts, &src, &send_counts)?;
        stream.synchronize()?;
        assert!(pe.to_vec(&exact)? == expected);
        Ok(())
    })
    .unwrap();
}

#[test]
fn the_hosts_of_a_large_team_gather_in_one_group_in_several_and_directly() {
    run(&settings(SIZE), |pe| {
        for len in [1, 100, 1024, 1025] {
            let of = |rank| (0..len).map(move |index| value(rank, index));
            let all = pe.all_gather(pe.world(), &Vec::from_iter(of(pe.rank())))?;
            assert!(all.into_iter().eq((0..SIZE).flat_map(of)), "{len} elements");
        }
        Ok(())
    })
    .unwrap();
}

#[test]
fn every_member_of_a_large_team_learns_of_a_mismatch() {
    let errors = errors(&settings(SIZE), |pe| match pe.rank() {
        50 => pe.all_reduce(pe.world(), &mut [1], ReduceOp::Sum),
        _ => pe.barrier(pe.world()),
    });
    assert_eq!(errors.len(), SIZE);
    errors.iter().for_each(|error| assert_has(error, "PE 50 entered all_reduce"));
}

#[test]
fn a_large_team_names_the_member_that_is_late_even_if_it_leads() {
    for late in [0, 50] {
        let mut settings = settings(SIZE);
        settings.timeout = Duration::from_secs(3);
        let errors = errors(&settings, |pe| {
            let (never, stream) = (pe.signal()?, pe.stream()?);
            if pe.rank() != late {
                return stream.barrier(pe.world()).and_then(|()| stream.synchronize());
            }
            while !pe.test(&never, Cmp::Ge(1))? {
                std::thread::sleep(Duration::from_millis(10));
            }
            Ok(())
        });
        let names_it =
            |error: &Error| matches!(error, Error::Timeout { missing, .. } if *missing == [late]);
        assert!(errors.iter().any(names_it), "{errors:?}");
    }
}
