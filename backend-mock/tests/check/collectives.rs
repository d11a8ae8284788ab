//! Collectives that do not fit together.

use std::sync::Mutex;

use shmem_api::{Cmp, Error, ReduceOp, SignalOp, TeamRank};
use shmem_backend_mock::ReportKind::{Deadlock, Failed, Mismatch, Race};

use crate::{Pe, caught};

#[test]
fn every_argument_of_a_collective_must_match() {
    for argument in ["kind", "buffer", "offset", "count", "element type", "operator", "root"] {
        caught(
            3,
            Mismatch,
            &[&format!("differ in {argument}"), "PEs 0, 2, stream 0", "PE 1, stream 0"],
            |pe, fixed| {
                let (data, other, stream) =
                    (pe.alloc::<u32>(8)?, pe.alloc::<u32>(8)?, pe.stream()?);
                let (world, part, odd) = (pe.world(), data.slice(..4)?, !fixed && pe.rank() == 1);
                let sum = |part| stream.all_reduce(world, &part, &part, ReduceOp::Sum);
                match argument {
                    "root" => stream.broadcast(world, &part, &part, TeamRank(odd.into())),
                    _ if !odd => sum(part),
                    "kind" => stream.barrier(world),
                    "buffer" => sum(other.slice(..4)?),
                    "offset" => sum(data.slice(4..)?),
                    "count" => sum(data),
                    "operator" => stream.all_reduce(world, &part, &part, ReduceOp::Max),
                    _ => {
                        stream.all_reduce(world, &part.as_bytes(), &part.as_bytes(), ReduceOp::Sum)
                    }
                }?;
                stream.synchronize()
            },
        );
    }
}

#[test]
fn pes_that_name_different_teams_are_mismatched() {
    caught(
        2,
        Mismatch,
        &["differ in team", "on the world for PE 1", "(PEs 0, 1) for PE 0"],
        |pe, fixed| {
            let (twin, stream) =
                (pe.split_strided(pe.world(), TeamRank(0), 1, 2)?.unwrap(), pe.stream()?);
            stream.barrier(if fixed || pe.rank() == 0 { pe.world() } else { &twin })?;
            stream.synchronize()
        },
    );
}

#[test]
fn alloc_against_barrier_gives_both_pes_both_lines() {
    let line = line!();
    let alloc = |pe: &Pe| pe.alloc::<u8>(1).map(drop);
    let barrier = |pe: &Pe| pe.barrier(pe.world());
    let errors = Mutex::new(Vec::new());
    caught(2, Mismatch, &["differ in kind"], |pe, fixed| {
        let result = if fixed || pe.rank() == 0 {
            alloc(pe).and(barrier(pe))
        } else {
            barrier(pe).and(alloc(pe))
        };
        result.inspect_err(|error| errors.lock().unwrap().push(error.clone()))
    });
    let errors = errors.into_inner().unwrap();
    assert_eq!(errors.len(), 4, "two PEs, in the run and in its replay");
    for error in errors {
        assert!(matches!(error, Error::Mismatch { .. }));
        let lines = [1, 2].map(|below| format!("{}:{}:", file!(), line + below));
        for phrase in ["entered alloc", "entered barrier", &lines[0], &lines[1]] {
            assert!(error.to_string().contains(phrase), "{phrase} is not in {error}");
        }
    }
}

#[test]
fn collectives_on_two_streams_are_ordered_only_by_a_common_team() {
    caught(2, Race, &["first.all_reduce(", "second.all_reduce("], |pe, fixed| {
        let twin = pe.split_strided(pe.world(), TeamRank(0), 1, 2)?.unwrap();
        let (data, first, second) = (pe.alloc::<f32>(4)?, pe.stream()?, pe.stream()?);
        first.all_reduce(pe.world(), &data, &data, ReduceOp::Sum)?;
        second.all_reduce(if fixed { pe.world() } else { &twin }, &data, &data, ReduceOp::Sum)?;
        first.synchronize().and(second.synchronize())
    });
}

#[test]
fn a_team_does_not_order_what_follows_its_collective_on_the_old_stream() {
    caught(2, Race, &["first.fill(", "second.all_reduce("], |pe, fixed| {
        let (data, first, second) = (pe.alloc::<f32>(4)?, pe.stream()?, pe.stream()?);
        first.sync(pe.world())?;
        first.fill(&data, 1.0)?;
        if fixed {
            first.sync(pe.world())?;
        }
        second.all_reduce(pe.world(), &data, &data, ReduceOp::Sum)?;
        first.synchronize().and(second.synchronize())
    });
}

#[test]
fn counts_that_exceed_a_buffer_fail_at_their_line() {
    let report = caught(2, Failed, &["add up to 6", "stream.all_to_all_v("], |pe, fixed| {
        let (dst, src, received) = (pe.alloc::<u8>(4)?, pe.alloc::<u8>(4)?, pe.alloc::<u64>(2)?);
        let (sent, stream) = (pe.alloc_from(&if fixed { [2, 2] } else { [3, 0] })?, pe.stream()?);
        stream.all_to_all_v(pe.world(), &dst, &received, &src, &sent)?;
        stream.synchronize()
    });
    assert!(matches!(report.error(), Some(Error::Counts { pe: 0, .. })));
}

#[test]
fn pes_that_skip_a_barrier_are_told_apart_by_their_counts() {
    for (on_stream, kind, counts) in [
        (false, Mismatch, "on the host, PEs 0-3 entered 5; PEs 4-7 entered 4"),
        (true, Deadlock, "on streams, PEs 0-3 queued 5; PEs 4-7 queued 4"),
    ] {
        caught(8, kind, &[counts], |pe, fixed| {
            let stream = pe.stream()?;
            for _ in 0..if fixed || pe.rank() < 4 { 5 } else { 4 } {
                if on_stream { stream.barrier(pe.world()) } else { pe.barrier(pe.world()) }?;
            }
            stream.synchronize()
        });
    }
}

#[test]
fn a_deadlock_shows_the_stream_that_waits_for_its_teams_last_collective() {
    caught(2, Deadlock, &["waits for the team's last collective"], |pe, fixed| {
        let (gate, first, second) = (pe.signal()?, pe.stream()?, pe.stream()?);
        let open = || second.send_signal(&gate, SignalOp::Add(1), pe.rank());
        first.wait_until(&gate, Cmp::Ge(1))?;
        first.sync(pe.world())?;
        if fixed {
            open()?;
        }
        second.sync(pe.world())?;
        open().and(second.synchronize()).and(first.synchronize())
    });
}
