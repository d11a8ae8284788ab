//! Faults that end the world. Each must give an error that says what happened, on every PE, and
//! from then on.

use std::time::{Duration, Instant};

use shmem_api::Operation::{
    AllGather, AllReduce, AllReduceRmsNorm, AllToAllV, Broadcast, Graph, Reduce, SendRecv, TeamOf,
};
use shmem_api::{
    Buffer, Cmp, Device, Error, PeStream, PeTeam, ReduceOp, Result, RmsNorm, Shmem, Signal,
    SignalOp, TeamRank,
};

use super::sized::MOVES;
use super::uneven::takes_views;
use crate::case::Setup::ShortTimeout;
use crate::case::cases;
use crate::tester::{Tester, refused};

cases! {
    an_error_on_one_pe_is_shown_first: ends_world(),
    a_panic_on_one_pe_wakes_the_others: ends_world(),
    different_counts_are_named_and_nothing_is_written: breaks_a_collective() needs([AllReduce]),
    different_collectives_are_named: breaks_a_collective() needs([AllReduce]),
    a_collective_that_one_pe_refuses_fails_on_all: breaks_a_collective() needs([AllReduce]),
    counts_that_overrun_a_destination_are_named: ends_world() needs([AllToAllV]),
    counts_that_overrun_a_source_are_named: full() ends_world() needs([AllToAllV]),
    counts_that_overrun_one_members_view_are_named: full() ends_world() needs([AllToAllV]),
    counts_that_overrun_a_source_view_are_named: full() ends_world() needs([AllToAllV]),
    counts_that_pick_different_algorithms_are_named: full() breaks_a_collective() needs([AllReduce]),
    different_types_are_named: full() breaks_a_collective() needs([AllReduce]),
    different_operators_are_named: full() breaks_a_collective() needs([AllReduce]),
    different_factors_are_named: full() breaks_a_collective() needs([AllReduce]),
    different_roots_are_named: full() breaks_a_collective() needs([Broadcast]),
    different_roots_of_a_reduce_are_named: full() breaks_a_collective() needs([Reduce]),
    different_roots_on_the_host_are_named: full() ends_world() pes(2),
    different_sizes_of_a_part_are_named_and_nothing_is_written: full() breaks_a_collective() needs(MOVES),
    different_sizes_of_a_gathered_part_are_named: full() breaks_a_collective() needs(MOVES),
    different_offsets_are_named: full() breaks_a_collective() needs([AllGather]),
    different_ordinary_lengths_are_named: full() breaks_a_collective() needs([AllReduce]),
    ordinary_counts_that_pick_different_algorithms_are_named: full() breaks_a_collective() needs([AllReduce]),
    ordinary_memory_among_buffers_is_named: full() breaks_a_collective() needs([AllReduce]),
    counts_in_a_view_among_buffers_are_named: full() breaks_a_collective() needs([AllToAllV]),
    different_rows_of_a_norm_are_named: full() breaks_a_collective() needs([AllReduceRmsNorm]),
    a_norm_among_plain_sums_is_named: full() breaks_a_collective() needs([AllReduceRmsNorm]),
    a_mismatch_in_a_graph_is_named: full() breaks_a_collective() needs([Graph]),
    a_mismatch_in_a_team_reaches_outsiders: full() breaks_a_collective() pes(3),
    different_host_collectives_are_named: full() ends_world() pes(2),
    different_lists_of_members_are_named: full() ends_world() pes(2) needs([TeamOf]),
    a_pe_that_never_comes_to_its_team_is_named: full() ends_world() pes(2) needs([TeamOf]),
    a_teams_timeout_bounds_its_streams: full() breaks_a_collective() needs([TeamOf, AllReduce]),
    a_teams_timeout_bounds_its_hosts: full() ends_world() pes(2) needs([TeamOf]),
    messages_of_different_lengths_are_named: full() ends_world() pes(2) needs([SendRecv]),
    messages_of_different_types_are_named: full() ends_world() pes(2) needs([SendRecv]),
    a_receiver_that_never_comes_is_named: full() ends_world() pes(2) needs([TeamOf, SendRecv]),
    a_sender_that_never_comes_is_named: full() ends_world() pes(2) needs([TeamOf, SendRecv]),
    a_pe_that_misses_a_collective_is_named: setup(ShortTimeout) breaks_a_collective() needs([AllReduce]),
    a_stream_that_waits_too_long_times_out: setup(ShortTimeout) ends_world(),
    a_pe_that_misses_a_host_barrier_is_named: full() setup(ShortTimeout) ends_world() pes(2),
    a_host_that_waits_too_long_times_out: full() setup(ShortTimeout) ends_world(),
}

const SUM: ReduceOp = ReduceOp::Sum;

/// Checks that `result`, later calls and the finish all give the error that `is_it` recognizes. A PE
/// may hear of a peer's failure first, so long as one PE has the error itself.
#[track_caller]
pub(super) fn check_fatal(
    pe: &Tester<impl Shmem>,
    stream: &PeStream,
    result: Result<()>,
    is_it: impl Fn(&Error) -> bool + Send + 'static,
) -> Result<()> {
    pe.findings.lock().is_bystander = matches!(result, Err(Error::PeerFailed { .. }));
    let judge = move |call: &str, result: &Result<()>| match result {
        Ok(()) => Err(format!("{call} gave no error")),
        Err(error) if is_it(error) || matches!(error, Error::PeerFailed { .. }) => Ok(()),
        Err(error) => Err(format!("{call} gave the wrong error: {error}")),
    };
    let mut verdict = judge("the fault", &result);
    // A world that is still alive would take these as real work.
    if result.is_err_and(|error| error.is_fatal()) {
        verdict = verdict
            .and(judge("a later stream call", &stream.quiet()))
            .and(judge("a later synchronize", &stream.synchronize()))
            .and(judge("a later alloc", &pe.alloc::<u8>(1).map(drop)));
    }
    if let Err(why) = verdict {
        pe.fail(why);
    }
    pe.afterwards(move |ended, _| judge("the finish", ended));
    Ok(())
}

/// The checking engine has no timer: it reports a deadlock as soon as every PE waits.
fn proves_deadlocks(pe: &Tester<impl Shmem>) -> bool {
    pe.backend_name() == "check"
}

/// Recognizes what stands for a timeout: the error that `is_timeout` accepts, or from the checking
/// engine a report of a deadlock that has these `words`.
pub(super) fn stuck(
    pe: &Tester<impl Shmem>,
    words: String,
    is_timeout: impl Fn(&Error) -> bool + Send + 'static,
) -> Box<dyn Fn(&Error) -> bool + Send> {
    if !proves_deadlocks(pe) {
        return Box::new(is_timeout);
    }
    Box::new(move |error| ["deadlock", &words].iter().all(|it| error.to_string().contains(it)))
}

/// Waits for the world to fail, in steps that are too short to time out themselves.
pub(super) fn await_failure(pe: &Tester<impl Shmem>, never: &Signal) -> Result<()> {
    let step = if proves_deadlocks(pe) { Duration::MAX } else { pe.settings.timeout / 2 };
    for _ in 0..8 {
        match pe.wait_until(never, Cmp::Ne(0), step) {
            Err(Error::Deadline { .. }) => {}
            other => return other.map(drop),
        }
    }
    Ok(())
}

/// The last PE fails by `fail` once the others are on their way into waits of each kind.
fn one_pe_fails(
    pe: &Tester<impl Shmem>,
    is_it: fn(&Error) -> bool,
    fail: fn(&'static str) -> Error,
) -> Result<()> {
    const WORDS: &str = "the last PE gives up";
    let (signal, ready, stream, culprit) =
        (pe.signal()?, pe.signal()?, pe.stream()?, pe.n_pes() - 1);
    let is_culprit = pe.is_last();
    let is_echo = move |error: &Error| matches!(error, Error::PeerFailed { pe, message } if *pe == culprit && message.contains(WORDS));
    pe.afterwards(move |ended, _| match ended {
        Err(error) if is_it(error) && error.to_string().contains(WORDS) => Ok(()),
        Err(error) if !is_culprit && is_echo(error) => Ok(()),
        other => Err(format!("the run ended with {other:?}")),
    });
    if is_culprit {
        pe.wait_until(&ready, Cmp::Eq(culprit as u64), Duration::MAX)?;
        pe.delay();
        return Err(fail(WORDS));
    }
    stream.wait_until(&signal, Cmp::Eq(1))?;
    let waited =
        pe.send_signal(&ready, SignalOp::Add(1), culprit).and_then(|()| match pe.rank() % 3 {
            0 => stream.synchronize(),
            1 => pe.world_barrier(),
            _ => pe.wait_until(&signal, Cmp::Eq(1), Duration::MAX).map(drop),
        });
    refused!(pe, waited, ref error if is_echo(error));
    refused!(pe, stream.synchronize(), ref error if is_echo(error));
    Ok(())
}

fn an_error_on_one_pe_is_shown_first(pe: &Tester<impl Shmem>) -> Result<()> {
    one_pe_fails(pe, |error| matches!(error, Error::Other(_)), Error::other)
}

fn a_panic_on_one_pe_wakes_the_others(pe: &Tester<impl Shmem>) -> Result<()> {
    // Unlike `panic!`, this prints nothing.
    let panic = |words| std::panic::resume_unwind(Box::new(words));
    one_pe_fails(pe, |error| matches!(error, Error::Panicked { .. }), panic)
}

/// `queue` is told whether this PE is the odd one out. The error must have these words.
#[track_caller]
fn mismatch(
    pe: &Tester<impl Shmem>,
    words: &'static [&str],
    queue: impl FnOnce(&PeStream, &Buffer<u32>, bool) -> Result<()>,
) -> Result<()> {
    // The stream comes first, because the world can fail as soon as the allocation is over.
    let (stream, buffer) = (pe.stream()?, pe.alloc_from(&vec![1_u32; 200_000])?);
    let result = queue(&stream, &buffer, pe.rank() == 0).and_then(|()| stream.synchronize());
    check_fatal(
        pe,
        &stream,
        result,
        |error| matches!(error, Error::Mismatch { calls } if words.iter().all(|word| calls.contains(word))),
    )
}

fn different_counts_are_named_and_nothing_is_written(pe: &Tester<impl Shmem>) -> Result<()> {
    let dst = pe.alloc::<u32>(1000)?;
    leaves_zeros(pe, &dst, || {
        mismatch(pe, &["PE 0 entered", "1000 x u32", "998 x u32"], |stream, src, is_odd| {
            let len = if is_odd { 1000 } else { 998 };
            stream.all_reduce(pe.world(), &dst.slice(..len)?, &src.slice(..len)?, SUM)
        })
    })
}

/// `fail` ends the world, and leaves its streams idle.
fn leaves_zeros(
    pe: &Tester<impl Shmem>,
    dst: &Buffer<u32>,
    fail: impl FnOnce() -> Result<()>,
) -> Result<()> {
    // A failed world reads nothing, so only a heap in host memory can be looked at afterwards.
    let on_host = pe.peer_ptr(dst, pe.rank())?.filter(|_| pe.device() == Device::Cpu);
    fail()?;
    if let Some(pointer) = on_host {
        // SAFETY: `dst` keeps these elements until the finish, and this PE's stream is idle.
        let found: Vec<_> =
            (0..dst.len()).map(|at| unsafe { pointer.add(at).read_volatile() }).collect();
        pe.check_each("the destination", &found, |_| 0);
    }
    Ok(())
}

fn different_collectives_are_named(pe: &Tester<impl Shmem>) -> Result<()> {
    mismatch(pe, &["barrier", "all_reduce"], |stream, all, is_odd| match is_odd {
        true => stream.barrier(pe.world()),
        false => stream.all_reduce(pe.world(), all, all, SUM),
    })
}

fn a_collective_that_one_pe_refuses_fails_on_all(pe: &Tester<impl Shmem>) -> Result<()> {
    mismatch(pe, &["PE 0 entered", "refused"], |stream, all, is_odd| {
        let (dst, src) = (all.slice(..8)?, all.slice(8..if is_odd { 15 } else { 16 })?);
        let queued = stream.all_reduce(pe.world(), &dst, &src, SUM);
        if is_odd {
            refused!(pe, queued, Error::Length { found: 7, expected: 8, .. });
            return Ok(());
        }
        queued
    })
}

fn counts_that_pick_different_algorithms_are_named(pe: &Tester<impl Shmem>) -> Result<()> {
    mismatch(pe, &["200000 x u32", " 3 x u32"], |stream, all, is_odd| {
        let values = if is_odd { all.clone() } else { all.slice(..3)? };
        stream.all_reduce(pe.world(), &values, &values, SUM)
    })
}

fn different_types_are_named(pe: &Tester<impl Shmem>) -> Result<()> {
    mismatch(pe, &["u8", "u32"], |stream, all, is_odd| {
        let (bytes, words) = (all.as_bytes().slice(..8)?, all.slice(..8)?);
        match is_odd {
            true => stream.all_reduce(pe.world(), &bytes, &bytes, SUM),
            false => stream.all_reduce(pe.world(), &words, &words, SUM),
        }
    })
}

fn different_operators_are_named(pe: &Tester<impl Shmem>) -> Result<()> {
    mismatch(pe, &["max", "sum"], |stream, all, is_odd| {
        stream.all_reduce(pe.world(), all, all, if is_odd { ReduceOp::Max } else { SUM })
    })
}

fn different_factors_are_named(pe: &Tester<impl Shmem>) -> Result<()> {
    mismatch(pe, &["(sum times 0.1) of", "(sum times -0.1) of"], |stream, all, is_odd| {
        let (floats, factor) = (all.cast::<f32>()?, if is_odd { 0.1 } else { -0.1 });
        stream.all_reduce(pe.world(), &floats, &floats, ReduceOp::scaled_sum(factor))
    })
}

fn different_roots_are_named(pe: &Tester<impl Shmem>) -> Result<()> {
    mismatch(pe, &["root 0", "root 1"], |stream, all, is_odd| {
        let values = all.slice(..8)?;
        stream.broadcast(pe.world(), &values, &values, TeamRank(usize::from(!is_odd)))
    })
}

fn different_roots_of_a_reduce_are_named(pe: &Tester<impl Shmem>) -> Result<()> {
    mismatch(pe, &["reduce (sum) of 200000 x u32 with root 0", "root 1"], |stream, all, is_odd| {
        stream.reduce(pe.world(), Some(all), all, SUM, TeamRank(usize::from(!is_odd)))
    })
}

fn different_roots_on_the_host_are_named(pe: &Tester<impl Shmem>) -> Result<()> {
    mismatch(pe, &["root 0", "root 1"], |_, _, is_odd| {
        pe.broadcast(pe.world(), &mut [7_u32], TeamRank(usize::from(!is_odd)))
    })
}

/// Each member sends each 10 elements, but PE 0 expects one less of PE 1.
#[track_caller]
fn unequal_sizes(
    pe: &Tester<impl Shmem>,
    queue: impl FnOnce(&PeStream, &Buffer<u32>, &[usize], &Buffer<u32>) -> Result<()>,
) -> Result<()> {
    if !takes_views(pe)? {
        return Ok(());
    }
    let mut sizes = vec![10; pe.n_pes()];
    sizes[1] -= usize::from(pe.rank() == 0);
    let dst = pe.alloc::<u32>(10 * pe.n_pes())?.slice(..sizes.iter().sum::<usize>())?;
    let words = &["PE 1 sends 10 elements to PE 0, which expects 9"];
    leaves_zeros(pe, &dst, || {
        mismatch(pe, words, |stream, all, _| queue(stream, &dst, &sizes, all))
    })
}

fn different_sizes_of_a_part_are_named_and_nothing_is_written(
    pe: &Tester<impl Shmem>,
) -> Result<()> {
    let n = pe.n_pes();
    unequal_sizes(pe, |stream, dst, expected, all| {
        stream.all_to_all_uneven(pe.world(), dst, expected, &all.slice(..10 * n)?, &vec![10; n])
    })
}

fn different_sizes_of_a_gathered_part_are_named(pe: &Tester<impl Shmem>) -> Result<()> {
    unequal_sizes(pe, |stream, dst, sizes, all| {
        stream.all_gather_uneven(pe.world(), dst, &all.slice(..10)?, sizes)
    })
}

fn different_offsets_are_named(pe: &Tester<impl Shmem>) -> Result<()> {
    mismatch(pe, &["PE 0 entered", "offset"], |stream, all, is_odd| {
        let start = 1 + usize::from(is_odd);
        stream.all_gather(pe.world(), &all.slice(start..start + pe.n_pes())?, &all.slice(..1)?)
    })
}

/// PE 0 sums `odd_len` elements of ordinary memory, and the others 200,000 of a buffer.
#[track_caller]
fn ordinary_mismatch(
    pe: &Tester<impl Shmem>,
    words: &'static [&str],
    odd_len: usize,
    as_views: bool,
) -> Result<()> {
    let ordinary = pe.alloc_local::<u32>(odd_len)?;
    mismatch(pe, words, |stream, all, is_odd| match (is_odd, as_views) {
        (true, _) => stream.all_reduce(pe.world(), &ordinary, &ordinary, SUM),
        (false, true) => stream.all_reduce_staged(pe.world(), all, all, SUM),
        (false, false) => stream.all_reduce(pe.world(), all, all, SUM),
    })
}

fn different_ordinary_lengths_are_named(pe: &Tester<impl Shmem>) -> Result<()> {
    ordinary_mismatch(pe, &["200000 x u32", "199999 x u32"], 199_999, true)
}

fn ordinary_counts_that_pick_different_algorithms_are_named(pe: &Tester<impl Shmem>) -> Result<()> {
    ordinary_mismatch(pe, &["200000 x u32", " 3 x u32"], 3, true)
}

fn ordinary_memory_among_buffers_is_named(pe: &Tester<impl Shmem>) -> Result<()> {
    ordinary_mismatch(pe, &["PE 0 entered", "heap offset"], 200_000, false)
}

/// PE 0 normalises rows of 32 elements. The others have rows of `row`, or else only sum.
#[track_caller]
fn norm_mismatch(
    pe: &Tester<impl Shmem>,
    words: &'static [&str],
    row: Option<usize>,
) -> Result<()> {
    let [x, residual, weight] = [(); 3].map(|()| pe.alloc_local::<f32>(64));
    let (x, residual, weight) = (x?, residual?, weight?);
    mismatch(pe, words, |stream, _, is_odd| match if is_odd { Some(32) } else { row } {
        Some(row) => stream.all_reduce_rms_norm(
            pe.world(),
            &x,
            &x,
            RmsNorm::new(&residual, &weight.slice(..row)?),
        ),
        None => stream.all_reduce(pe.world(), &x, &x, SUM),
    })
}

fn different_rows_of_a_norm_are_named(pe: &Tester<impl Shmem>) -> Result<()> {
    norm_mismatch(pe, &["rows of 32", "rows of 16"], Some(16))
}

fn a_norm_among_plain_sums_is_named(pe: &Tester<impl Shmem>) -> Result<()> {
    norm_mismatch(pe, &["all_reduce_rms_norm of 64 x f32", "all_reduce (sum) of 64 x f32"], None)
}

fn a_mismatch_in_a_graph_is_named(pe: &Tester<impl Shmem>) -> Result<()> {
    mismatch(pe, &["barrier", "sync"], |stream, _, is_odd| {
        let barrier = if is_odd { PeStream::barrier } else { PeStream::sync };
        stream.replay(&stream.capture(|stream| barrier(stream, pe.world()))?)
    })
}

fn a_mismatch_in_a_team_reaches_outsiders(pe: &Tester<impl Shmem>) -> Result<()> {
    let (team, never) = (pe.split_strided(pe.world(), TeamRank(1), 1, 2)?, pe.signal()?);
    mismatch(pe, &["PE 1 entered barrier", "PE 2 entered sync"], |stream, _, _| match &team {
        Some(team) if pe.rank() == 1 => stream.barrier(team),
        Some(team) => stream.sync(team),
        None => await_failure(pe, &never),
    })
}

fn different_host_collectives_are_named(pe: &Tester<impl Shmem>) -> Result<()> {
    mismatch(pe, &["PE 0 entered alloc", "barrier"], |_, _, is_odd| match is_odd {
        true => pe.alloc::<u8>(1).map(drop),
        false => pe.world_barrier(),
    })
}

/// Every PE sends PE 0 `count` elements, from a source of 8 to a destination of `capacity`.
fn overrun(pe: &Tester<impl Shmem>, count: u64, capacity: usize, expected: Error) -> Result<()> {
    let (dst, src, stream) = (pe.alloc::<u32>(capacity)?, pe.alloc::<u32>(8)?, pe.stream()?);
    let (never, mut counts) = (pe.signal()?, vec![0; pe.n_pes()]);
    counts[0] = count;
    let (received, sent) = (pe.alloc(pe.n_pes())?, pe.alloc_from(&counts)?);
    let queued = stream.all_to_all_v(pe.world(), &dst, &received, &src, &sent);
    // A PE whose own counts fit may get through, and hear of the failure later.
    let result =
        queued.and_then(|()| stream.synchronize()).and_then(|()| await_failure(pe, &never));
    check_fatal(pe, &stream, result, move |error| *error == expected)
}

fn counts_that_overrun_a_destination_are_named(pe: &Tester<impl Shmem>) -> Result<()> {
    let total = 8 * pe.n_pes() as u64;
    let expected = Error::Counts { pe: 0, operand: "destination", total, capacity: total - 1 };
    overrun(pe, 8, total as usize - 1, expected)
}

fn counts_that_overrun_a_source_are_named(pe: &Tester<impl Shmem>) -> Result<()> {
    let expected = Error::Counts { pe: pe.n_pes() - 1, operand: "source", total: 9, capacity: 8 };
    overrun(pe, if pe.is_last() { 9 } else { 0 }, 100, expected)
}

/// Every PE sends each one element. The last PE's `operand` alone is too short, and the other is longer.
fn overrun_a_view(pe: &Tester<impl Shmem>, operand: &'static str) -> Result<()> {
    if !takes_views(pe)? {
        return Ok(());
    }
    let (n, stream) = (pe.n_pes(), pe.stream()?);
    let len = |side| if side == operand { n - usize::from(pe.is_last()) } else { n + pe.rank() };
    let (room, src) = (pe.alloc::<u32>(2 * n)?, pe.alloc_local(len("source"))?);
    let dst = room.slice(..len("destination"))?.as_view();
    pe.write(&src, &vec![7; src.len()])?;
    let expected = Error::Counts { pe: n - 1, operand, total: n as u64, capacity: n as u64 - 1 };
    leaves_zeros(pe, &room, || {
        // The collective call comes last, because the world can fail as soon as it is over.
        let (received, sent) = (pe.alloc_local(n)?, pe.alloc_from(&vec![1; n])?);
        let queued = stream.all_to_all_v(pe.world(), &dst, &received, &src, &sent);
        let result = queued.and_then(|()| stream.synchronize());
        check_fatal(pe, &stream, result, move |error| *error == expected)
    })
}

fn counts_in_a_view_among_buffers_are_named(pe: &Tester<impl Shmem>) -> Result<()> {
    if !takes_views(pe)? {
        return Ok(());
    }
    let (received, sent) = (pe.alloc(pe.n_pes())?, pe.alloc(pe.n_pes())?);
    mismatch(pe, &["any number x u32 with views", "8 x u32 from heap"], |stream, all, is_odd| {
        let (dst, src) = (all.slice(..8)?, all.slice(8..16)?);
        match is_odd {
            true => stream.all_to_all_v(pe.world(), &dst, &received.as_view(), &src, &sent),
            false => stream.all_to_all_v(pe.world(), &dst, &received, &src, &sent),
        }
    })
}

fn counts_that_overrun_one_members_view_are_named(pe: &Tester<impl Shmem>) -> Result<()> {
    overrun_a_view(pe, "destination")
}

fn counts_that_overrun_a_source_view_are_named(pe: &Tester<impl Shmem>) -> Result<()> {
    overrun_a_view(pe, "source")
}

/// All PEs but one call `enter`.
#[track_caller]
fn one_pe_is_missing(
    pe: &Tester<impl Shmem>,
    enter: impl FnOnce(&PeStream) -> Result<()>,
) -> Result<()> {
    let (never, stream, absent) = (pe.signal()?, pe.stream()?, pe.n_pes() / 2);
    let result = if pe.rank() == absent { await_failure(pe, &never) } else { enter(&stream) };
    let names_it = move |error: &Error| matches!(error, Error::Timeout { missing, .. } if missing[..] == [absent]);
    check_fatal(pe, &stream, result, stuck(pe, format!("PE {absent} has not arrived"), names_it))
}

fn a_pe_that_misses_a_collective_is_named(pe: &Tester<impl Shmem>) -> Result<()> {
    let values = pe.alloc::<f32>(100)?;
    one_pe_is_missing(pe, |stream| {
        stream.all_reduce(pe.world(), &values, &values, SUM)?;
        stream.synchronize()
    })
}

fn a_pe_that_misses_a_host_barrier_is_named(pe: &Tester<impl Shmem>) -> Result<()> {
    one_pe_is_missing(pe, |_| pe.world_barrier())
}

/// Holds PE 0 back until the others have left the collective calls before this, which its fault would fail.
fn go_last(pe: &Tester<impl Shmem>, ready: &Signal) -> Result<()> {
    match pe.rank() {
        0 => pe.wait_until(ready, Cmp::Eq(pe.n_pes() as u64 - 1), Duration::MAX).map(drop),
        _ => pe.send_signal(ready, SignalOp::Add(1), 0),
    }
}

fn different_lists_of_members_are_named(pe: &Tester<impl Shmem>) -> Result<()> {
    let (never, ready) = (pe.signal()?, pe.signal()?);
    mismatch(pe, &["PE 0 entered team_of([0, 1])", "PE 1 entered team_of([1, 0])"], |_, _, _| {
        go_last(pe, &ready)?;
        match pe.rank() {
            me @ (0 | 1) => pe.team_of(&[me, 1 - me]).map(drop),
            _ => await_failure(pe, &never),
        }
    })
}

/// Far below `SHMEM_TIMEOUT`.
const TEAM_TIMEOUT: Duration = Duration::from_millis(300);

/// PE 0 calls `enter`, and must give up on PE 1 after [`TEAM_TIMEOUT`].
#[track_caller]
fn outlasts_its_team(
    pe: &Tester<impl Shmem>,
    enter: impl FnOnce(&PeStream) -> Result<()>,
) -> Result<()> {
    let (stream, never, ready) = (pe.stream()?, pe.signal()?, pe.signal()?);
    let (waited, start) = (go_last(pe, &ready), Instant::now());
    let result = waited
        .and_then(|()| if pe.rank() == 0 { enter(&stream) } else { await_failure(pe, &never) });
    pe.check(start.elapsed() < pe.settings.timeout.max(10 * TEAM_TIMEOUT), "it took SHMEM_TIMEOUT");
    let names_it = |error: &Error| matches!(error, Error::Timeout { missing, after: TEAM_TIMEOUT, .. } if missing[..] == [1]);
    check_fatal(pe, &stream, result, stuck(pe, "PE 1 has not arrived".into(), names_it))
}

/// The team of PEs 1 and 0, with [`TEAM_TIMEOUT`].
fn impatient_pair(pe: &Tester<impl Shmem>) -> Result<PeTeam> {
    let team = if pe.rank() < 2 { pe.team_of(&[1, 0])? } else { pe.team_of(&[pe.rank()])? };
    team.set_timeout(TEAM_TIMEOUT).map(|()| team)
}

fn a_pe_that_never_comes_to_its_team_is_named(pe: &Tester<impl Shmem>) -> Result<()> {
    outlasts_its_team(pe, |_| pe.team_of_within(&[1, 0], TEAM_TIMEOUT).map(drop))
}

fn a_teams_timeout_bounds_its_streams(pe: &Tester<impl Shmem>) -> Result<()> {
    let (team, values) = (impatient_pair(pe)?, pe.alloc::<f32>(100)?);
    outlasts_its_team(pe, |stream| {
        stream.all_reduce(&team, &values, &values, SUM).and_then(|()| stream.synchronize())
    })
}

fn a_teams_timeout_bounds_its_hosts(pe: &Tester<impl Shmem>) -> Result<()> {
    let team = impatient_pair(pe)?;
    outlasts_its_team(pe, |_| pe.barrier(&team))
}

/// PE 1 sends 100,000 `u32`, and PE 0 calls `receive`.
#[track_caller]
fn unequal_messages(
    pe: &Tester<impl Shmem>,
    words: &'static [&str],
    receive: impl FnOnce(&PeStream, &Buffer<u32>) -> Result<()>,
) -> Result<()> {
    let (never, ready, dst) = (pe.signal()?, pe.signal()?, pe.alloc::<u32>(100_001)?);
    leaves_zeros(pe, &dst, || {
        mismatch(pe, words, |stream, all, _| {
            go_last(pe, &ready)?;
            match pe.rank() {
                0 => receive(stream, &dst),
                1 => stream.send(pe.world(), &all.slice(..100_000)?, TeamRank(0)),
                _ => await_failure(pe, &never),
            }
        })
    })
}

fn messages_of_different_lengths_are_named(pe: &Tester<impl Shmem>) -> Result<()> {
    let words = &["PE 1 entered send of 100000 x u32 to PE 0", "recv of 100001 x u32"];
    unequal_messages(pe, words, |stream, dst| stream.recv(pe.world(), dst, TeamRank(1)))
}

fn messages_of_different_types_are_named(pe: &Tester<impl Shmem>) -> Result<()> {
    unequal_messages(pe, &["100000 x u32", "400000 x u8"], |stream, dst| {
        stream.recv(pe.world(), &dst.as_bytes().slice(..400_000)?, TeamRank(1))
    })
}

fn a_receiver_that_never_comes_is_named(pe: &Tester<impl Shmem>) -> Result<()> {
    let (team, values) = (impatient_pair(pe)?, pe.alloc::<f32>(100)?);
    outlasts_its_team(pe, |stream| {
        stream.send(&team, &values, TeamRank(0)).and_then(|()| stream.synchronize())
    })
}

fn a_sender_that_never_comes_is_named(pe: &Tester<impl Shmem>) -> Result<()> {
    let (team, values) = (impatient_pair(pe)?, pe.alloc::<f32>(100)?);
    outlasts_its_team(pe, |stream| {
        stream.recv(&team, &values, TeamRank(0)).and_then(|()| stream.synchronize())
    })
}

fn is_timed_out_wait(error: &Error) -> bool {
    matches!(error, Error::Timeout { pe: 0, waiting_for, .. } if waiting_for.contains(">= 77"))
}

fn a_stream_that_waits_too_long_times_out(pe: &Tester<impl Shmem>) -> Result<()> {
    let (never, stream) = (pe.signal()?, pe.stream()?);
    let result = match pe.rank() {
        0 => stream.wait_until(&never, Cmp::Ge(77)).and_then(|()| stream.synchronize()),
        _ => await_failure(pe, &never),
    };
    check_fatal(pe, &stream, result, stuck(pe, ">= 77".into(), is_timed_out_wait))
}

fn a_host_that_waits_too_long_times_out(pe: &Tester<impl Shmem>) -> Result<()> {
    let (never, stream) = (pe.signal()?, pe.stream()?);
    let result = match pe.rank() {
        0 => pe.wait_until(&never, Cmp::Ge(77), Duration::MAX).map(drop),
        _ => await_failure(pe, &never),
    };
    check_fatal(pe, &stream, result, stuck(pe, ">= 77".into(), is_timed_out_wait))
}
