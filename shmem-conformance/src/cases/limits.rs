//! A world with a small heap, and room for few teams.

use shmem_api::Operation::{AllReduce, TeamOf};
use shmem_api::{Error, ReduceOp, Result, Shmem, TeamRank};

use super::any_teams::{backwards, if_member};
use super::streams::Gated;
use crate::case::Setup::Cramped;
use crate::case::{FEW_TEAMS, SMALL_HEAP, cases};
use crate::tester::{Tester, refused};

cases! {
    the_whole_capacity_can_be_allocated: setup(Cramped),
    a_full_heap_names_the_numbers_and_the_setting: setup(Cramped),
    a_full_heap_waits_for_dropped_buffers_to_drain: setup(Cramped),
    a_full_heap_does_not_wait_for_buffers_that_could_not_help: setup(Cramped),
    a_broken_up_heap_does_not_wait_for_buffers_that_could_not_help: setup(Cramped),
    freed_neighbours_merge: setup(Cramped),
    the_team_limit_names_its_setting: setup(Cramped),
    teams_are_made_and_given_up_without_end: setup(Cramped) needs([TeamOf, AllReduce]),
}

fn the_whole_capacity_can_be_allocated(pe: &Tester<impl Shmem>) -> Result<()> {
    pe.check_eq("the capacity", pe.heap_usage().capacity, Some(SMALL_HEAP));
    drop(pe.alloc::<u8>(1)?);
    let all = pe.alloc::<u8>(SMALL_HEAP)?;
    pe.put(&all, &vec![3; SMALL_HEAP], pe.right())?;
    pe.world_barrier()?;
    pe.check_each("the whole heap", &pe.to_vec(&all)?, |_| 3);
    pe.check_eq("an empty buffer on a full heap", pe.alloc::<u8>(0)?.len(), 0);
    refused!(pe, pe.alloc::<u8>(1), Error::OutOfMemory { asked: 1, in_use: SMALL_HEAP, .. });
    Ok(())
}

fn a_full_heap_names_the_numbers_and_the_setting(pe: &Tester<impl Shmem>) -> Result<()> {
    refused!(
        pe,
        pe.alloc::<u16>(SMALL_HEAP),
        Error::OutOfMemory { in_use: 0, setting: Some("SHMEM_SYMMETRIC_SIZE"), .. },
        "2097152"
    );
    let _most = pe.alloc::<u8>(768_000)?;
    refused!(
        pe,
        pe.alloc::<u8>(300_000),
        Error::OutOfMemory {
            asked: 300_000,
            in_use: 768_000,
            limit: SMALL_HEAP,
            setting: Some("SHMEM_SYMMETRIC_SIZE")
        },
        "300000",
        "768000",
        "1048576",
        "SHMEM_SYMMETRIC_SIZE",
    );
    pe.alloc::<u8>(SMALL_HEAP - 768_000).map(drop)
}

/// Two pairs of buffers do not fit, and a pair is dropped while its put is held up by a slow PE.
fn a_full_heap_waits_for_dropped_buffers_to_drain(pe: &Tester<impl Shmem>) -> Result<()> {
    const LEN: usize = SMALL_HEAP / 2;
    let stream = pe.stream()?;
    for _ in 0..6 {
        let (dst, src) = (pe.alloc::<u8>(LEN)?, pe.alloc::<u8>(LEN)?);
        pe.check_each("a new buffer", &pe.to_vec(&dst)?, |_| 0);
        pe.write(&src, &vec![0xff; LEN])?;
        if pe.is_last() {
            pe.delay();
        }
        stream.sync(pe.world())?;
        stream.put(&dst, &src, pe.right())?;
    }
    stream.synchronize()
}

fn a_full_heap_does_not_wait_for_buffers_that_could_not_help(
    pe: &Tester<impl Shmem>,
) -> Result<()> {
    let (gated, small) = (Gated::new(pe)?, pe.alloc::<u8>(8)?);
    let _half = Some(pe.alloc::<u8>(SMALL_HEAP / 2)?).filter(|_| pe.is_last());
    gated.stream.put(&pe.alloc(8)?, &small, pe.right())?;
    refused!(pe, pe.alloc::<u8>(SMALL_HEAP / 2), Error::OutOfMemory { .. });
    gated.drain(pe)
}

/// Nearly all bytes are free, but not side by side. Each PE alone would see a gap.
fn a_broken_up_heap_does_not_wait_for_buffers_that_could_not_help(
    pe: &Tester<impl Shmem>,
) -> Result<()> {
    let (gated, small) = (Gated::new(pe)?, pe.alloc::<u8>(8)?);
    let (mut spacers, mut posts) = (Vec::new(), Vec::new());
    for holder in [0, pe.n_pes() - 1] {
        spacers.push(pe.alloc::<u8>(SMALL_HEAP / 3)?);
        posts.push(Some(pe.alloc::<u8>(8)?).filter(|_| pe.rank() == holder));
    }
    gated.stream.put(&pe.alloc(8)?, &small, pe.right())?;
    drop(spacers);
    refused!(pe, pe.alloc::<u8>(SMALL_HEAP / 2), Error::OutOfMemory { .. });
    gated.drain(pe)
}

fn freed_neighbours_merge(pe: &Tester<impl Shmem>) -> Result<()> {
    let quarters = (0..4).map(|_| pe.alloc::<u8>(SMALL_HEAP / 4).map(Some));
    let mut quarters = quarters.collect::<Result<Vec<_>>>()?;
    (quarters[0], quarters[2]) = (None, None);
    refused!(pe, pe.alloc::<u8>(SMALL_HEAP / 2), Error::OutOfMemory { .. }, "no gap");
    quarters[1] = None;
    pe.alloc::<u8>(SMALL_HEAP / 4 * 3).map(drop)
}

fn the_team_limit_names_its_setting(pe: &Tester<impl Shmem>) -> Result<()> {
    let split = || {
        let team = pe.split_strided(pe.world(), TeamRank(0), 1, pe.n_pes())?;
        team.ok_or_else(|| Error::other("a PE is not in a team of all PEs"))
    };
    let mut teams = (0..FEW_TEAMS).map(|_| split()).collect::<Result<Vec<_>>>()?;
    refused!(pe, split(), Error::TeamLimit { limit: FEW_TEAMS, .. }, "SHMEM_MAX_TEAMS");
    pe.destroy(teams.remove(1))?;
    refused!(pe, pe.split_2d(pe.world(), 1), Error::TeamLimit { .. });
    teams.push(split()?);

    let kept = Some(teams.remove(0)).filter(|_| pe.is_last());
    refused!(pe, split(), Error::TeamLimit { .. });
    drop(kept);
    teams.push(split()?);
    for team in &teams {
        pe.check_each("the ranks gathered", &pe.all_gather(team, &[pe.rank()])?, |rank| rank);
    }
    Ok(())
}

/// There is room for only one more team. No pair has all the members of the one before it.
fn teams_are_made_and_given_up_without_end(pe: &Tester<impl Shmem>) -> Result<()> {
    let (value, stream, n) = (pe.alloc::<u64>(1)?, pe.stream()?, pe.n_pes());
    let kept = (1..FEW_TEAMS).map(|_| pe.team_of(&backwards(pe))).collect::<Result<Vec<_>>>()?;
    for round in 0..24 {
        let (is_dropped, mut members) = (round >= 16, vec![round % n, (round + 1) % n]);
        members.dedup();
        let members = if is_dropped { backwards(pe) } else { members };
        let Some(team) = if_member(pe, &members)? else { continue };
        pe.write(&value, &[round as u64])?;
        stream.all_reduce(&team, &value, &value, ReduceOp::Sum)?;
        if round == 0 {
            refused!(pe, pe.team_of(&members), Error::TeamLimit { limit: FEW_TEAMS, .. });
        }
        if is_dropped {
            drop(team)
        } else {
            pe.destroy(team)?
        }
        stream.synchronize()?;
        pe.check_eq("a team's sum", pe.to_vec(&value)?[0] as usize, round * members.len());
    }
    kept.into_iter().try_for_each(|team| pe.destroy(team))
}
