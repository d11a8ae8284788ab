//! Long runs without a pause, and random programs.

use proptest::strategy::{Strategy, ValueTree};
use proptest::test_runner::{Config, RngAlgorithm, TestRng, TestRunner};
use shmem_api::Operation::{AllReduce, Broadcast, Copy};
use shmem_api::{Error, ReduceOp, Result, Shmem};

use super::COLLECTIVES;
use crate::Program;
use crate::batch::Kind;
use crate::case::cases;
use crate::tester::Tester;

cases! {
    a_thousand_all_reduces_with_one_pe_delayed: needs([AllReduce, Copy]),
    a_thousand_broadcasts_with_one_pe_delayed: needs([Broadcast, Copy]),
    collectives_and_sizes_alternate_with_one_pe_delayed: needs(COLLECTIVES) needs([Copy]),
    host_collectives_run_beside_a_streams: needs([AllReduce]),
    random_programs_agree_with_a_sequential_model,
}

const ALL_REDUCE: Kind = Kind::AllReduce(ReduceOp::Sum);

/// How many elements of each result are kept, from each of its ends.
const KEPT: usize = 4;

/// Queues the calls, each a kind and the elements in a piece, on one pair of buffers. Every call has
/// new inputs, and only the stream's order separates one call's use of the buffers from the next's.
fn back_to_back(pe: &Tester<impl Shmem>, calls: &[(Kind, usize)]) -> Result<()> {
    let (n, rank, stream) = (pe.n_pes(), pe.rank(), pe.stream()?);
    let lengths = |&(kind, count): &(Kind, usize)| {
        let (dst, src) = kind.pieces(n);
        (dst * count, src * count)
    };
    let longest = calls.iter().map(lengths).map(|(dst, src)| dst.max(src)).max().unwrap_or(0);
    let input = |pe: usize, at: usize| ((at + 1) as u32).wrapping_mul(0x9e37_79b1 + 2 * pe as u32);
    let inputs: Vec<_> = (0..longest + calls.len()).map(|at| input(rank, at)).collect();
    let (inputs, log) = (pe.alloc_from(&inputs)?, pe.alloc::<u32>(2 * KEPT * calls.len())?);
    let (dst, src) = (pe.alloc::<u32>(longest)?, pe.alloc::<u32>(longest)?);

    for (index, call) in calls.iter().enumerate() {
        if pe.is_last() && index % 97 == 1 {
            stream.synchronize()?;
            pe.delay();
        }
        let (dst_len, src_len) = lengths(call);
        let (dst, src) = (dst.slice(..dst_len)?, src.slice(..src_len)?);
        stream.copy(&src, &inputs.slice(index..index + src_len)?)?;
        call.0.queue(&stream, pe.world(), &dst, &src)?;
        for (slot, start) in [(2 * index, 0), (2 * index + 1, dst_len - KEPT)] {
            stream.copy(
                &log.slice(slot * KEPT..(slot + 1) * KEPT)?,
                &dst.slice(start..start + KEPT)?,
            )?;
        }
    }
    stream.synchronize()?;

    for (index, (call, kept)) in calls.iter().zip(pe.to_vec(&log)?.chunks(2 * KEPT)).enumerate() {
        let (kind, count) = *call;
        let sum = |at| (0..n).map(|pe| input(pe, index + at)).fold(0, u32::wrapping_add);
        pe.check_each(format_args!("the ends of call {index}, {call:?}"), kept, |slot| {
            let at = if slot < KEPT { slot } else { lengths(call).0 + slot - 2 * KEPT };
            match kind {
                Kind::Broadcast(root) => input(root % n, index + at),
                Kind::AllGather => input(at / count, index + at % count),
                Kind::AllToAll => input(at / count, index + rank * count + at % count),
                Kind::ReduceScatter(_) => sum(rank * count + at),
                Kind::AllReduce(_) | Kind::Staged(_) => sum(at),
            }
        });
    }
    Ok(())
}

fn a_thousand_all_reduces_with_one_pe_delayed(pe: &Tester<impl Shmem>) -> Result<()> {
    back_to_back(pe, &[(ALL_REDUCE, 37); 1000])?;
    back_to_back(pe, &vec![(ALL_REDUCE, 66_000); if pe.is_full { 1000 } else { 50 }])
}

/// A root needs nothing from the others, so it is the likeliest to run ahead.
fn a_thousand_broadcasts_with_one_pe_delayed(pe: &Tester<impl Shmem>) -> Result<()> {
    back_to_back(pe, &[(Kind::Broadcast(0), 37); 1000])
}

fn collectives_and_sizes_alternate_with_one_pe_delayed(pe: &Tester<impl Shmem>) -> Result<()> {
    let mut random = fastrand::Rng::with_seed(pe.seed());
    let mut call = |index| {
        let kind = match Kind::EACH.get(random.usize(..=Kind::EACH.len())) {
            Some(Kind::Broadcast(_)) => Kind::Broadcast(index),
            Some(&kind) => kind,
            None => Kind::Staged(ReduceOp::Sum),
        };
        let most = [8, 8, 600, 80_000 / kind.pieces(pe.n_pes()).0.max(kind.pieces(pe.n_pes()).1)];
        let most = most[random.usize(..most.len())];
        (kind, KEPT + random.usize(..=most))
    };
    back_to_back(pe, &(0..if pe.is_full { 5000 } else { 400 }).map(&mut call).collect::<Vec<_>>())
}

fn host_collectives_run_beside_a_streams(pe: &Tester<impl Shmem>) -> Result<()> {
    let (n, stream, values) = (pe.n_pes() as u64, pe.stream()?, pe.alloc_from(&[1_u64; 10])?);
    for round in 0..20 {
        let mut on_host = [round];
        // The two kinds are independent, so PEs may interleave them differently.
        for is_hosts_turn in [0, 1].map(|turn| turn == pe.rank() % 2) {
            if is_hosts_turn {
                pe.all_reduce(pe.world(), &mut on_host, ReduceOp::Sum)?;
            } else {
                stream.all_reduce(pe.world(), &values, &values, ReduceOp::Sum)?;
            }
        }
        pe.check_eq("the host's sum", on_host, [round * n]);
    }
    stream.synchronize()?;
    pe.check_each("the stream's sums", &pe.to_vec(&values)?, |_| n.wrapping_pow(20));
    Ok(())
}

/// How many simpler programs are tried in place of one that went wrong.
const MOST_SHRINKS: usize = 200;

fn random_programs_agree_with_a_sequential_model(pe: &Tester<impl Shmem>) -> Result<()> {
    let seed = [(); 4].map(|()| pe.seed().to_le_bytes());
    let random = TestRng::from_seed(RngAlgorithm::ChaCha, seed.as_flattened());
    let mut runner = TestRunner::new_with_rng(Config::default(), random);
    for index in 0..if pe.is_full { 200 } else { 16 } {
        let tree = Program::strategy().new_tree(&mut runner);
        let mut tree = tree.map_err(|reason| Error::other(reason.to_string()))?;
        let Some(mut fault) = fault_of(pe, &tree.current())? else { continue };
        let mut can_shrink = tree.simplify();
        for _ in 0..MOST_SHRINKS {
            if !can_shrink {
                break;
            }
            can_shrink = match fault_of(pe, &tree.current())? {
                Some(simpler) => {
                    fault = simpler;
                    tree.simplify()
                }
                None => tree.complicate(),
            };
        }
        pe.fail(format_args!("program {index}, shrunk: {fault}"));
        break;
    }
    Ok(())
}

/// Runs `program`, and gives every PE the same account of it if it went wrong on any.
fn fault_of(pe: &Tester<impl Shmem>, program: &Program) -> Result<Option<String>> {
    let mine = program.first_difference(pe).inspect_err(|error| {
        pe.check(
            matches!(error, Error::PeerFailed { .. }),
            format_args!("{error}\nin {program:?}"),
        );
    })?;
    let mut text = [0; 256];
    text.iter_mut().zip(mine.unwrap_or_default().bytes()).for_each(|(slot, byte)| *slot = byte);
    let all = pe.all_gather(pe.world(), &text)?;
    let first = all.chunks(text.len()).enumerate().find(|(_, text)| text[0] != 0);
    Ok(first.map(|(rank, text)| {
        let difference = String::from_utf8_lossy(text);
        format!("on PE {rank}, {}\nin {program:?}", difference.trim_end_matches('\0'))
    }))
}
