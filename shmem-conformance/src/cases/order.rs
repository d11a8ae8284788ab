//! A team's collectives take effect in the order in which the host queued them, whatever their streams.

use shmem_api::Operation::{AllReduce, Copy, Fill, Graph};
use shmem_api::{Cmp, Device, PeStream, ReduceOp::Sum, Result, Shmem, SignalOp};

use super::streams::Gated;
use crate::case::cases;
use crate::tester::Tester;

cases! {
    staged_all_reduces_on_two_streams_keep_apart: needs([AllReduce]),
    a_barrier_completes_the_puts_of_its_own_stream: needs([Copy]),
    replays_take_their_place_among_a_teams_collectives: needs([AllReduce, Copy, Graph]),
    a_team_leaves_later_work_on_its_old_stream_behind: needs([AllReduce]),
    a_team_follows_its_collective_on_a_dropped_stream: needs([AllReduce]),
    five_teams_may_be_reached_in_opposite_orders: needs([AllReduce, Fill]),
}

/// For each of two streams, whether its work is the replay of a graph.
type Replays = [bool; 2];

/// Gives each of two streams its work, and lets neighbours start the streams in opposite orders.
fn on_two_streams(
    pe: &Tester<impl Shmem>,
    replays: Replays,
    queue: impl Fn(usize, &PeStream) -> Result<()>,
) -> Result<()> {
    let (capturer, mut graphs) = (pe.stream()?, Vec::new());
    for (index, is_replayed) in replays.into_iter().enumerate() {
        graphs.push(is_replayed.then(|| capturer.capture(|it| queue(index, it))).transpose()?);
    }
    let gated = [Gated::new(pe)?, Gated::new(pe)?];
    for (index, Gated { stream, .. }) in gated.iter().enumerate() {
        graphs[index].as_ref().map_or_else(|| queue(index, stream), |it| stream.replay(it))?;
    }
    gated[1 - pe.rank() % 2].open(pe)?;
    pe.delay();
    gated[pe.rank() % 2].open(pe)?;
    gated.iter().try_for_each(|it| pe.land(&it.stream))
}

fn check_staged(pe: &Tester<impl Shmem>, replays: Replays) -> Result<()> {
    const ADDENDS: [u32; 2] = [1, 100];
    for len in [5, 70_000] {
        let values = [pe.alloc_local::<u32>(len)?, pe.alloc_local(len)?];
        values.iter().zip(ADDENDS).try_for_each(|(it, addend)| pe.write(it, &vec![addend; len]))?;
        on_two_streams(pe, replays, |index, stream| {
            stream.all_reduce_staged(pe.world(), &values[index], &values[index], Sum)
        })?;
        for (index, sums) in values.iter().enumerate() {
            let what = format_args!("the sum on stream {index}, with replays {replays:?}");
            pe.check_each(what, &pe.to_vec(sums)?, |_| ADDENDS[index] * pe.n_pes() as u32);
        }
    }
    Ok(())
}

fn check_barriers(pe: &Tester<impl Shmem>, replays: Replays) -> Result<()> {
    const LEN: usize = 1000;
    let src = pe.alloc_from(&[pe.rank() + 1; LEN])?;
    let pair = || Ok::<_, shmem_api::Error>([pe.alloc::<usize>(LEN)?, pe.alloc(LEN)?]);
    let (inboxes, copies) = (pair()?, pair()?);
    on_two_streams(pe, replays, |index, stream| {
        stream.put(&inboxes[index], &src, pe.right())?;
        stream.barrier(pe.world())?;
        stream.copy(&copies[index], &inboxes[index])
    })?;
    for (index, copy) in copies.iter().enumerate() {
        let what = format_args!("the copy on stream {index}, with replays {replays:?}");
        pe.check_each(what, &pe.to_vec(copy)?, |_| pe.left() + 1);
    }
    Ok(())
}

fn staged_all_reduces_on_two_streams_keep_apart(pe: &Tester<impl Shmem>) -> Result<()> {
    check_staged(pe, [false; 2])
}

fn a_barrier_completes_the_puts_of_its_own_stream(pe: &Tester<impl Shmem>) -> Result<()> {
    check_barriers(pe, [false; 2])
}

fn replays_take_their_place_among_a_teams_collectives(pe: &Tester<impl Shmem>) -> Result<()> {
    for replays in [[true, true], [true, false], [false, true]] {
        check_staged(pe, replays)?;
        check_barriers(pe, replays)?;
    }
    Ok(())
}

/// The old stream goes on to wait for a signal that is sent only once the new one has finished.
fn a_team_leaves_later_work_on_its_old_stream_behind(pe: &Tester<impl Shmem>) -> Result<()> {
    for len in [5, 70_000] {
        let (values, released) = (pe.alloc_from(&vec![1_u32; len])?, pe.signal()?);
        let (old, new) = (Gated::new(pe)?, pe.stream()?);
        old.stream.all_reduce(pe.world(), &values, &values, Sum)?;
        old.stream.wait_until(&released, Cmp::Eq(1))?;
        new.all_reduce(pe.world(), &values, &values, Sum)?;
        old.open(pe)?;
        new.synchronize()?;
        pe.send_signal(&released, SignalOp::Set(1), pe.rank())?;
        old.stream.synchronize()?;
        pe.check_each("a sum of sums", &pe.to_vec(&values)?, |_| pe.n_pes().pow(2) as u32);
    }
    Ok(())
}

fn a_team_follows_its_collective_on_a_dropped_stream(pe: &Tester<impl Shmem>) -> Result<()> {
    let values = pe.alloc_from(&[1_u64; 100])?;
    let sum = |stream: &PeStream| stream.all_reduce(pe.world(), &values, &values, Sum);
    let Gated { stream: held, gate } = Gated::new(pe)?;
    sum(&held)?;
    drop(held);
    let second = pe.stream()?;
    sum(&second)?;
    let passed = second.record()?;
    pe.delay();
    pe.check(!passed.is_done()?, "a collective overtook one on a dropped stream");
    pe.send_signal(&gate, SignalOp::Set(1), pe.rank())?;
    second.synchronize()?;
    // This one has nothing left to do, so making the next destroys it.
    drop((passed, second));
    let third = pe.stream()?;
    sum(&third)?;
    third.synchronize()?;
    pe.check_each("three sums", &pe.to_vec(&values)?, |_| pe.n_pes().pow(3) as u64);
    // With no handle to synchronize, only a free can wait for the first stream.
    pe.free(values)
}

/// Collectives that wait for a late member must leave room on a GPU for the one that it has begun with.
fn five_teams_may_be_reached_in_opposite_orders(pe: &Tester<impl Shmem>) -> Result<()> {
    let len = if pe.device() == Device::Cpu { 20_000 } else { 1 << 23 };
    let mut jobs = Vec::new();
    for addend in 1..=5_u32 {
        let (team, _) = pe.split_2d(pe.world(), pe.n_pes())?;
        let (values, stream) = (pe.alloc(len)?, pe.stream()?);
        stream.fill(&values, addend)?;
        stream.synchronize()?;
        jobs.push((team, values, stream, addend));
    }
    if pe.rank() % 2 == 1 {
        jobs.reverse();
    }
    // The first half of each PE's teams then wait for the neighbours' second half.
    for (team, values, stream, _) in &jobs {
        stream.all_reduce(team, values, values, Sum)?;
        pe.world_barrier()?;
        pe.delay();
    }
    for (_, values, stream, addend) in &jobs {
        stream.synchronize()?;
        let what = format_args!("the sum of team {addend}");
        pe.check_each(what, &pe.to_vec(values)?, |_| addend * pe.n_pes() as u32);
    }
    Ok(())
}
