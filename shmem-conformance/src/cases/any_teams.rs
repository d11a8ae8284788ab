//! Teams of any members: made by those alone, or split by colour.

use std::time::Duration;

use shmem_api::Operation::{AllReduce, AllReduceRmsNorm, AllToAllV, TeamOf};
use shmem_api::{DType, Error, PeTeam, ReduceOp, Result, Shmem};

use super::COLLECTIVES;
use super::norm::check_problem;
use super::streams::Gated;
use super::teams::check_team;
use crate::batch::{Batch, Call, Except, Kind, Memory, Placing};
use crate::case::cases;
use crate::norm::{Form, Problem, Way};
use crate::tester::{Tester, refused};

cases! {
    members_make_a_team_alone_in_any_order: needs(COLLECTIVES) needs([TeamOf]),
    overlapping_teams_need_no_common_order: needs([TeamOf]),
    colours_and_keys_pick_the_members: needs(COLLECTIVES) needs([TeamOf]),
    making_a_team_waits_for_no_stream: needs([TeamOf, AllReduce]),
    two_hundred_teams_work_at_once: needs([TeamOf, AllReduce]),
    teams_with_little_scratch_have_every_collective:
        needs(COLLECTIVES) needs([TeamOf, AllReduceRmsNorm, AllToAllV]),
    bad_members_and_timeouts_are_refused: needs([TeamOf]),
}

/// All PEs, the last first.
pub(super) fn backwards(pe: &Tester<impl Shmem>) -> Vec<usize> {
    (0..pe.n_pes()).rev().collect()
}

#[track_caller]
pub(super) fn if_member(pe: &Tester<impl Shmem>, members: &[usize]) -> Result<Option<PeTeam>> {
    if members.contains(&pe.rank()) { pe.team_of(members).map(Some) } else { Ok(None) }
}

/// The outsiders are by then in the batch's allocation, which the members enter only afterwards.
fn members_make_a_team_alone_in_any_order(pe: &Tester<impl Shmem>) -> Result<()> {
    let mut shuffled = backwards(pe);
    fastrand::Rng::with_seed(pe.seed()).shuffle(&mut shuffled);
    shuffled.truncate(pe.n_pes().max(3) - 1);
    for members in [backwards(pe), shuffled, vec![pe.n_pes() / 2]] {
        check_team(pe, if_member(pe, &members)?.as_ref(), &members)?;
    }
    Ok(())
}

/// A PE waits for a neighbour that is still busy with its other one.
fn overlapping_teams_need_no_common_order(pe: &Tester<impl Shmem>) -> Result<()> {
    let mut teams = Vec::new();
    for second in 1..pe.n_pes() {
        if pe.rank() == 0 {
            pe.delay();
        }
        teams.extend(if_member(pe, &[second, second - 1])?);
    }
    for team in &teams {
        pe.check_eq("the ranks gathered", &pe.all_gather(team, &[pe.rank()])?[..], team.members());
    }
    Ok(())
}

fn colours_and_keys_pick_the_members(pe: &Tester<impl Shmem>) -> Result<()> {
    let (parent, timeout) = (pe.team_of(&backwards(pe))?, pe.settings.timeout / 2);
    parent.set_timeout(timeout)?;
    type ColourAndKey = (Option<i64>, i64);
    let choices: [fn(i64) -> ColourAndKey; 3] = [
        |pe| (Some(pe % 2 * i64::MIN), 0),
        |pe| ((pe != 1).then_some(0), (pe + 1) % 3 - 1),
        |_| (None, 0),
    ];
    for choose in choices {
        let (colour, key) = choose(pe.rank() as i64);
        let mut members = backwards(pe);
        members.retain(|&other| colour.is_some() && choose(other as i64).0 == colour);
        members.sort_by_key(|&other| choose(other as i64).1);
        let team = pe.split(&parent, colour, key)?;
        pe.check_eq(
            "the timeout",
            team.as_ref().and_then(PeTeam::timeout),
            colour.and(Some(timeout)),
        );
        check_team(pe, team.as_ref(), &members)?;
    }
    Ok(())
}

/// A team that was dropped still has work behind the gate.
fn making_a_team_waits_for_no_stream(pe: &Tester<impl Shmem>) -> Result<()> {
    let (value, gated) = (pe.alloc_from(&[1_u64])?, Gated::new(pe)?);
    for _ in 0..2 {
        gated.stream.all_reduce(&pe.team_of(&backwards(pe))?, &value, &value, ReduceOp::Sum)?;
    }
    let split = pe.split(pe.world(), Some(0), 0)?;
    pe.check_eq("the size of a split", split.map(|team| team.size()), Some(pe.n_pes()));
    gated.drain(pe)?;
    pe.check_eq("the sum", pe.to_vec(&value)?[0], pe.n_pes().pow(2) as u64);
    Ok(())
}

fn two_hundred_teams_work_at_once(pe: &Tester<impl Shmem>) -> Result<()> {
    const TEAMS: usize = 200;
    let (values, stream) = (pe.alloc_from(&Vec::from_iter(0..TEAMS as u64))?, pe.stream()?);
    let (mut members, mut teams) = (backwards(pe), Vec::new());
    for _ in 0..TEAMS {
        members.rotate_left(1);
        teams.push(pe.team_of(&members)?);
    }
    for (index, team) in teams.iter().enumerate() {
        let value = values.slice(index..=index)?;
        stream.all_reduce(team, &value, &value, ReduceOp::Sum)?;
    }
    stream.synchronize()?;
    pe.check_each("the teams' sums", &pe.to_vec(&values)?, |index| (index * pe.n_pes()) as u64);
    Ok(())
}

/// A backend may give its later teams less.
fn teams_with_little_scratch_have_every_collective(pe: &Tester<impl Shmem>) -> Result<()> {
    let (n, stream) = (pe.n_pes(), pe.stream()?);
    let teams = (0..26).map(|_| pe.team_of(&backwards(pe))).collect::<Result<Vec<_>>>()?;
    for team in [&teams[6], &teams[25]] {
        let calls = Call::grid(&Kind::EACH, &[7, 3000, 40_001], &[Placing::IN_PLACE]);
        let mixed = calls.iter().map(|call| call.on(Memory::Ordinary, Except::All(pe.seed())));
        Batch::check(pe, Some(team), DType::F32, &[Vec::from_iter(mixed), calls].concat())?;
        for (form, rows) in
            [(Form::plain(DType::Bf16, 250), 2), (Form::plain(DType::F32, 16_384), 3)]
        {
            check_problem(pe, team, &Problem::new(pe, team, form, rows), Way::USUAL)?;
        }

        let mut sums = Vec::from_iter(0..5000_u64);
        pe.all_reduce(team, &mut sums, ReduceOp::Sum)?;
        pe.check_each("a sum on the host", &sums, |index| (index * n) as u64);

        const PART: usize = 30_001;
        let (src, dst) = (pe.alloc_local::<u32>(n * PART)?, pe.alloc_local::<u32>(n * PART)?);
        let (sent, received) = (pe.alloc_from(&vec![PART as u64; n])?, pe.alloc::<u64>(n)?);
        let value = |from: usize, index: usize| (from * n * PART + index) as u32;
        let rank = team.rank().0;
        pe.write(&src, &Vec::from_iter((0..n * PART).map(|index| value(rank, index))))?;
        stream.all_to_all_v(team, &dst, &received, &src, &sent)?;
        stream.synchronize()?;
        pe.check_each("uneven parts", &pe.to_vec(&dst)?, |at| {
            value(at / PART, rank * PART + at % PART)
        });
    }
    Ok(())
}

fn bad_members_and_timeouts_are_refused(pe: &Tester<impl Shmem>) -> Result<()> {
    let (me, n) = (pe.rank(), pe.n_pes());
    refused!(pe, pe.team_of(&[]), Error::Invalid { .. }, "not among the members");
    refused!(pe, pe.team_of(&[me, me]), Error::Invalid { .. }, "twice");
    refused!(pe, pe.team_of(&[me, n]), Error::NoSuchPe { rank, .. } if rank == n);
    for timeout in [Duration::ZERO, Duration::MAX] {
        refused!(pe, pe.team_of_within(&[me], timeout), Error::Invalid { .. }, "1ms to a year");
        refused!(pe, pe.world().set_timeout(timeout), Error::Invalid { .. });
    }
    if n > 1 {
        refused!(pe, pe.team_of(&[pe.right()]), Error::Invalid { .. }, "not among the members");
        let split = match pe.is_last() {
            true => pe.split(pe.world(), Some(0), 0).map(drop),
            false => pe.split_2d(pe.world(), 1).map(drop),
        };
        refused!(pe, split, Error::Disagreement { .. }, "by colour", "rows of 1");
    }
    pe.barrier(&pe.team_of(&backwards(pe))?)
}
