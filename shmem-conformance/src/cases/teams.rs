//! Making teams, their ranks, and collectives on teams that are not the world.

use shmem_api::Operation::AllReduce;
use shmem_api::{DType, Error, PeTeam, ReduceOp, Result, Shmem, TeamRank};

use super::COLLECTIVES;
use super::collectives::check_large;
use crate::batch::{Batch, Call, Kind, Placing};
use crate::case::cases;
use crate::tester::{Tester, refused};

cases! {
    the_built_in_teams_are_consistent: needs(COLLECTIVES),
    strided_splits_pick_their_members: needs(COLLECTIVES),
    a_grid_has_rows_and_columns: needs(COLLECTIVES),
    splits_nest: needs(COLLECTIVES),
    ranks_translate_between_teams,
    a_team_does_not_wait_for_outsiders: pes(2) needs([AllReduce]),
    two_teams_run_on_two_streams_at_once: needs(COLLECTIVES),
    a_split_team_moves_megabytes: needs(COLLECTIVES),
    a_teams_barrier_completes_puts,
    a_slot_serves_one_team_after_another: needs([AllReduce]),
    a_team_that_is_still_held_is_not_destroyed,
}

fn each_collective() -> Vec<Call> {
    let mut calls = Call::grid(&Kind::EACH, &[5], &[Placing::SKEWED]);
    calls.extend(Call::grid(&Kind::EACH, &[9001], &[Placing::IN_PLACE]));
    calls.push(Call::new(Kind::Staged(ReduceOp::Max), 77, Placing::SKEWED));
    calls
}

/// Checks who is in `team`, if this PE is, and runs each collective on it.
#[track_caller]
pub(super) fn check_team(
    pe: &Tester<impl Shmem>,
    team: Option<&PeTeam>,
    members: &[usize],
) -> Result<()> {
    let rank = members.iter().position(|&member| member == pe.rank());
    let found = team.map(|team| (team.rank().0, team.size(), team.members()));
    pe.check_eq("rank, size and members", found, rank.map(|rank| (rank, members.len(), members)));
    if let Some(team) = team {
        pe.check_eq("the ranks gathered", &pe.all_gather(team, &[pe.rank()])?[..], members);
        let mut sum = [pe.rank() as u64];
        pe.all_reduce(team, &mut sum, ReduceOp::Sum)?;
        pe.check_eq("the sum of the ranks", sum[0] as usize, members.iter().sum());
    }
    Batch::check(pe, team, DType::F32, &each_collective())
}

fn the_built_in_teams_are_consistent(pe: &Tester<impl Shmem>) -> Result<()> {
    check_team(pe, Some(pe.world()), &(0..pe.n_pes()).collect::<Vec<_>>())?;
    for team in [pe.node(), pe.shared()] {
        // PEs that name the same first member must be exactly each other's team.
        let leaders = pe.all_gather(pe.world(), &team.members()[..1])?;
        let members: Vec<_> =
            (0..pe.n_pes()).filter(|&it| leaders[it] == leaders[pe.rank()]).collect();
        check_team(pe, Some(team), &members)?;
    }
    let allowed = pe.settings.neighbourhood(pe.rank(), pe.n_pes())?;
    for (team, allowed) in [(pe.node(), allowed.host), (pe.shared(), allowed.mapped)] {
        let is_within = team.members().iter().all(|member| allowed.contains(member));
        pe.check(
            is_within,
            format_args!("the settings allow {allowed:?}, but {team:?} has {:?}", team.members()),
        );
    }
    if pe.supports(shmem_api::Operation::PeerAccess) == shmem_api::Support::Native {
        pe.check_eq("the shared team with all PEs mapped", pe.shared().size(), pe.n_pes());
    }
    Ok(())
}

fn strided_splits_pick_their_members(pe: &Tester<impl Shmem>) -> Result<()> {
    let n = pe.n_pes();
    let splits = [(0, 1, n), (n - 1, 7, 1), (1, 1, n - 1), (1, 2, n / 2), (0, 3, n.div_ceil(3))];
    for (start, stride, size) in splits.into_iter().filter(|&(_, _, size)| size > 0) {
        let team = pe.split_strided(pe.world(), TeamRank(start), stride, size)?;
        let members: Vec<_> = (start..).step_by(stride).take(size).collect();
        check_team(pe, team.as_ref(), &members)?;
    }
    Ok(())
}

fn a_grid_has_rows_and_columns(pe: &Tester<impl Shmem>) -> Result<()> {
    let those =
        |is_in: &dyn Fn(usize) -> bool| (0..pe.n_pes()).filter(|&it| is_in(it)).collect::<Vec<_>>();
    for row_len in [2, 3, usize::MAX] {
        let (row, column) = pe.split_2d(pe.world(), row_len)?;
        check_team(pe, Some(&row), &those(&|it| it / row_len == pe.rank() / row_len))?;
        check_team(pe, Some(&column), &those(&|it| it % row_len == pe.rank() % row_len))?;
    }
    Ok(())
}

fn splits_nest(pe: &Tester<impl Shmem>) -> Result<()> {
    // The even PEs and the odd ones each split on their own, at the same time.
    let (_, half) = pe.split_2d(pe.world(), 2)?;
    let (start, size) = (usize::from(half.size() > 1), (half.size() / 2).max(1));
    let quarter = pe.split_strided(&half, TeamRank(start), 2, size)?;
    let members: Vec<_> = half.members()[start..].iter().copied().step_by(2).take(size).collect();
    check_team(pe, quarter.as_ref(), &members)?;

    let last = match &quarter {
        Some(quarter) => pe.split_strided(quarter, TeamRank(size - 1), 1, 1)?,
        None => None,
    };
    // A team outlives its parent.
    drop((half, quarter));
    check_team(pe, last.as_ref(), &members[size - 1..])
}

fn ranks_translate_between_teams(pe: &Tester<impl Shmem>) -> Result<()> {
    let (row, column) = pe.split_2d(pe.world(), 2)?;
    for peer in 0..pe.n_pes() {
        let in_column = (peer % 2 == pe.rank() % 2).then_some(TeamRank(peer / 2));
        pe.check_eq(format_args!("PE {peer} in the column"), column.rank_of(peer), in_column);
        let translated = pe.world().translate(TeamRank(peer), &column)?;
        pe.check_eq(format_args!("PE {peer} translated"), translated, in_column);
        if let Some(rank) = in_column {
            pe.check_eq("a world rank", column.world_rank(rank)?, peer);
            let in_row = (peer == pe.rank()).then_some(TeamRank(peer % 2));
            pe.check_eq(
                format_args!("PE {peer} in the row"),
                column.translate(rank, &row)?,
                in_row,
            );
        }
    }
    pe.check_eq("a PE that does not exist", row.rank_of(pe.n_pes()), None);
    let size = row.size();
    refused!(pe, row.world_rank(TeamRank(size)), Error::NoSuchPe { rank, .. } if rank == size);
    refused!(pe, row.translate(TeamRank(size), &column), Error::NoSuchPe { .. });
    Ok(())
}

/// The outsiders sit in a barrier of the world, which the members enter only afterwards.
fn a_team_does_not_wait_for_outsiders(pe: &Tester<impl Shmem>) -> Result<()> {
    let (team, values) = (pe.odd_pes()?, pe.alloc_from(&vec![1_u32; 100_000])?);
    if let Some(team) = &team {
        let stream = pe.stream()?;
        pe.barrier(team)?;
        stream.sync(team)?;
        stream.barrier(team)?;
        stream.all_reduce(team, &values, &values, ReduceOp::Sum)?;
        stream.synchronize()?;
    }
    pe.world_barrier()?;
    let expected = team.map_or(1, |team| team.size() as u32);
    pe.check_each("a team's sum", &pe.to_vec(&values)?, |_| expected);
    Ok(())
}

/// Neighbours queue the two teams' work in opposite orders.
fn two_teams_run_on_two_streams_at_once(pe: &Tester<impl Shmem>) -> Result<()> {
    let twin = pe.split_strided(pe.world(), TeamRank(0), 1, pe.n_pes())?;
    let (row, column) = pe.split_2d(pe.world(), 2)?;
    let streams = [pe.stream()?, pe.stream()?];
    // A vendor may share scratch between teams for small reductions, so many of them must coincide.
    let mut calls = vec![Call::new(Kind::AllReduce(ReduceOp::Sum), 10, Placing::ALIGNED); 24];
    calls.extend(each_collective());
    for teams in [[Some(pe.world()), twin.as_ref()], [Some(&row), Some(&column)]] {
        let mut batches = Vec::new();
        for team in teams {
            let mut batch = Batch::new(pe, team, DType::Bf16, &calls)?;
            batch.load(pe)?;
            batches.push(batch);
        }
        for which in [pe.rank() % 2, 1 - pe.rank() % 2] {
            batches[which].queue(&streams[which])?;
        }
        for (batch, stream) in batches.iter().zip(&streams) {
            stream.synchronize()?;
            batch.verify(pe)?;
        }
    }
    Ok(())
}

fn a_split_team_moves_megabytes(pe: &Tester<impl Shmem>) -> Result<()> {
    let size = pe.n_pes().div_ceil(2).max(2).min(pe.n_pes());
    let team = pe.split_strided(pe.world(), TeamRank(pe.n_pes() - size), 1, size)?;
    let kinds = Kind::EACH.into_iter().chain([Kind::Staged(ReduceOp::Sum)]);
    for (kind, placing) in
        kinds.zip([Placing::SKEWED, Placing::IN_PLACE, Placing::IN_PLACE].repeat(2))
    {
        check_large(pe, team.as_ref(), (kind, DType::Bf16), 3 << 20, placing)?;
    }
    Ok(())
}

fn a_teams_barrier_completes_puts(pe: &Tester<impl Shmem>) -> Result<()> {
    let (_, column) = pe.split_2d(pe.world(), 2)?;
    let (src, inbox) = (pe.alloc_from(&vec![pe.rank() + 1; 20_000])?, pe.alloc(20_000)?);
    let neighbour = |step| column.world_rank(TeamRank((column.rank().0 + step) % column.size()));
    let (stream, sender) = (pe.stream()?, neighbour(column.size() - 1)?);
    if pe.is_last() {
        pe.delay();
    }
    stream.put(&inbox, &src, neighbour(1)?)?;
    stream.barrier(&column)?;
    stream.record()?.synchronize()?;
    pe.check_each("a put after a team's barrier", &pe.to_vec(&inbox)?, |_| sender + 1);
    stream.synchronize()
}

/// More teams than a vendor has room for. They differ in their members and in how many
/// collectives they run, so that what one leaves in a slot would mislead the next.
fn a_slot_serves_one_team_after_another(pe: &Tester<impl Shmem>) -> Result<()> {
    let (src, dst, stream) = (pe.alloc::<u64>(3)?, pe.alloc::<u64>(3)?, pe.stream()?);
    for round in 0..36 {
        let start = round % 3 % pe.n_pes();
        let size = pe.n_pes() - start;
        let Some(team) = pe.split_strided(pe.world(), TeamRank(start), 1, size)? else { continue };
        pe.write(&src, &[round as u64 + 1; 3])?;
        for _ in 0..=round % 4 {
            stream.all_reduce(&team, &dst, &src, ReduceOp::Sum)?;
        }
        // The team goes with its collectives still queued.
        if round % 2 == 0 {
            pe.destroy(team)?
        } else {
            drop(team)
        }
        stream.synchronize()?;
        let expected = ((round + 1) * size) as u64;
        pe.check_each(format_args!("the sum of team {round}"), &pe.to_vec(&dst)?, |_| expected);
    }
    Ok(())
}

fn a_team_that_is_still_held_is_not_destroyed(pe: &Tester<impl Shmem>) -> Result<()> {
    let (team, _) = pe.split_2d(pe.world(), pe.n_pes())?;
    let held = Some(team.clone()).filter(|_| pe.is_last());
    refused!(pe, pe.destroy(team), Error::StillHeld { ref pes, .. } if pes[..] == [pe.n_pes() - 1]);
    if let Some(held) = held {
        pe.check_eq("the size of the team that was held", held.size(), pe.n_pes());
    }
    for built_in in [pe.world(), pe.node(), pe.shared()] {
        refused!(pe, pe.destroy(built_in.clone()), Error::Invalid { .. });
        pe.barrier(built_in)?;
    }
    Ok(())
}
