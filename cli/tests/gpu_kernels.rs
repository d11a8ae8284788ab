//! The GPU collectives on the CPU: shmem-gpu's real host code launches its real kernels, which the
//! stand-ins for HIP in `stand_in/` compile with the host's compiler and run as fibers.
//!
//! Each test is a job's shape and the conformance cases that it runs. `CASES` replaces those, and
//! passes the caller's `SHMEM_*` and `STAND_IN_*` variables on:
//!
//! ```sh
//! CASES='all_reduce_works uneven::' cargo test -p anyshmem-cli --test gpu_kernels four
//! ```
//!
//! `rocshmem/conformance.rs` runs the cases that would take too long here.

#![cfg(all(feature = "mock", feature = "rocshmem"))]

#[path = "../../tests/kernels/compiler.rs"]
mod compiler;
#[path = "stand_in/machine.rs"]
#[allow(dead_code, reason = "the rocSHMEM backend's tests use the rest")]
mod machine;

use std::{env, thread};

use anyshmem::{Grid, Pe, Result, TeamRank};
use machine::{Machine, is_pe, on_pes};

/// Every collective on both sides of each size at which it changes its algorithm, at odd lengths and
/// alignments, in place and not.
const EVERY_SIZE: &str = "broadcast_works_at all_gather_works_at all_to_all_works_at \
                          all_reduce_works_at reduce_scatter_works_at";
const MAPPED: &str = "collectives native, peer access native";
const UNMAPPED: &str = "collectives emulated, peer access missing";

fn machine(variables: &[(&str, &str)]) -> Machine {
    let mut machine = Machine::with("usual");
    for (name, value) in variables {
        machine.set(name, value);
    }
    machine
}

/// `cases` are the words that `anyshmem selftest` takes.
#[track_caller]
fn conforms(mut machine: Machine, n_pes: usize, heading: &str, cases: &str) {
    // A case that waits its deadline out takes a tenth of this.
    machine.set("SHMEM_TIMEOUT", "50");
    let chosen = env::var("CASES").ok();
    for (name, value) in env::vars_os().filter(|_| chosen.is_some()) {
        let name = name.to_string_lossy();
        if name.starts_with("SHMEM_") || name.starts_with("STAND_IN_") {
            machine.set(&name, value);
        }
    }
    let cases: Vec<_> = chosen.as_deref().unwrap_or(cases).split_whitespace().collect();
    machine.conforms(n_pes, &cases, heading, &[]);
}

#[track_caller]
fn passes(n_pes: usize, variables: &[(&str, &str)], heading: &str, cases: &str) {
    if !compiler::is_missing() {
        conforms(machine(variables), n_pes, heading, cases);
    }
}

#[test]
fn two_pes_on_one_gpu() {
    let variables = [("STAND_IN_GPUS", "1"), ("SHMEM_SHARE_GPU", "on")];
    let cases = format!("{EVERY_SIZE} a_sync_holds megabytes_are_reduced in_chunks graphs::");
    passes(2, &variables, MAPPED, &cases);
}

#[test]
fn three_pes_with_every_type_and_operator() {
    let cases = "has_every_type special_floats halves_accumulate averages_and uneven:: sized:: ordinary_transfers::";
    passes(3, &[], MAPPED, cases);
}

/// Only blocks that run at the same time can be dismissed while a member is late.
#[test]
fn three_pes_of_which_one_is_late() {
    let cases = "with_one_pe_delayed any_member_may_be_late there_and_back";
    passes(3, &[("STAND_IN_RESIDENT_BLOCKS", "1")], MAPPED, cases);
}

#[test]
fn four_pes_with_more_blocks() {
    let cases = format!("{EVERY_SIZE} staged_all_reduces_on_two_streams");
    passes(4, &[("STAND_IN_MULTIPROCESSORS", "5")], MAPPED, &cases);
}

#[test]
fn five_pes_in_teams() {
    passes(5, &[], MAPPED, "built_in_teams strided_splits a_grid_has two_teams_run team_ranks");
}

#[test]
fn teams_of_any_members_in_slots_of_every_size() {
    passes(3, &[], MAPPED, "alone_in_any_order little_scratch");
}

#[test]
fn messages_between_mapped_and_unmapped_pes() {
    passes(3, &[], MAPPED, "messages::");
    passes(3, &[("ROCSHMEM_BACKEND", "gda")], UNMAPPED, "messages::");
}

#[test]
fn messages_in_three_stripes() {
    let variables = [("STAND_IN_MULTIPROCESSORS", "24"), ("STAND_IN_RESIDENT_BLOCKS", "1")];
    passes(2, &variables, MAPPED, "a_ring_passes one_by_one graphs_replay_messages");
}

#[test]
fn eight_pes() {
    passes(8, &[], MAPPED, "all_reduce_works_at");
}

#[test]
fn ordinary_memory_among_three_pes() {
    passes(3, &[], MAPPED, "short_lengths_work every_bit_pattern one_member_alone");
}

#[test]
fn each_algorithm_of_the_norm_is_right_with_a_late_member() {
    for algorithm in ["spread-norm", "two-shot-push", "pipeline"] {
        let variables = [
            ("SHMEM_ALGORITHM", algorithm),
            ("STAND_IN_MULTIPROCESSORS", "3"),
            ("STAND_IN_RESIDENT_BLOCKS", "1"),
        ];
        passes(2, &variables, MAPPED, "a_member_may_come_late stay_in_their_rows");
    }
}

#[test]
fn the_norm_has_every_form() {
    passes(2, &[], MAPPED, "every_form_and_scaling");
}

#[test]
fn each_forced_algorithm_is_right_at_every_size() {
    for algorithm in
        ["one-shot-push", "two-shot-push", "one-shot-pull", "two-shot-pull", "pipeline"]
    {
        passes(2, &[("SHMEM_ALGORITHM", algorithm)], MAPPED, "all_reduce_works_at");
    }
}

/// The case's short all-gather would otherwise go through the inboxes.
#[test]
fn an_all_to_all_v_and_the_pipeline_take_turns_with_the_ring() {
    let variables = [
        ("SHMEM_ALGORITHM", "pipeline"),
        ("STAND_IN_MULTIPROCESSORS", "3"),
        ("STAND_IN_RESIDENT_BLOCKS", "1"),
    ];
    passes(3, &variables, MAPPED, "views_go_there_and_back");
}

#[test]
fn a_forced_algorithm_that_never_runs_is_named() {
    if !compiler::is_missing() {
        let machine = machine(&[("SHMEM_ALGORITHM", "two-shot-pull")]);
        let output = machine::expect_success(machine.run(&["selftest", "-n", "2", "a_sync_holds"]));
        machine::assert_mentions(
            output,
            &["SHMEM_ALGORITHM is two-shot-pull, which could run none"],
        );
    }
}

#[test]
fn three_unmapped_pes() {
    let cases = format!(
        "{EVERY_SIZE} a_sync_holds halves_accumulate parts_arrive uneven::views a_reduce_writes ordinary_transfers::"
    );
    passes(3, &[("ROCSHMEM_BACKEND", "gda")], UNMAPPED, &cases);
}

#[test]
fn two_hosts_with_rccl() {
    if !compiler::is_missing() {
        conforms(
            Machine::among_hosts("2", true),
            4,
            UNMAPPED,
            "all_reduce_works_at halves_accumulate",
        );
    }
}

#[test]
fn mismatched_and_absent_members_are_named() {
    let cases = "--full failures::different_ failures::counts_ a_mismatch_in one_pe_refuses \
                 misses_a_collective messages_of_different never_comes a_teams_timeout";
    // Both jobs mostly sleep.
    thread::scope(|scope| {
        scope.spawn(|| passes(3, &[("SHMEM_PEER_ACCESS", "off")], UNMAPPED, cases));
        passes(3, &[], MAPPED, cases);
    });
}

/// Runs `program` as each PE of a job. It must be the calling test's own closure.
fn runs(n_pes: usize, program: impl Fn()) {
    if is_pe() || !compiler::is_missing() {
        on_pes(n_pes, || machine(&[]), program, |_| {});
    }
}

fn broadcast(pe: &Pe, bytes: usize) -> Result<()> {
    let of = |rank: u8| Vec::from_iter((0..251).map(|at| at ^ rank)).repeat(bytes.div_ceil(251));
    let (buffer, stream) = (pe.alloc_from(&of(pe.rank() as u8)[..bytes])?, pe.stream()?);
    stream.broadcast(pe.world(), &buffer, &buffer, TeamRank(1))?;
    stream.synchronize()?;
    assert!(pe.to_vec(&buffer)? == of(1)[..bytes], "PE {} lacks the root's bytes", pe.rank());
    Ok(())
}

/// No conformance case is large enough for the barrier that then precedes the grid.
#[test]
fn a_collective_beyond_128_mib() {
    runs(2, || anyshmem::run(|pe| broadcast(pe, (128 << 20) + 1)).unwrap());
}

#[test]
fn between_gpus_a_grid_leaves_multiprocessors_free_unless_told_not_to() {
    if !is_pe() && compiler::is_missing() {
        return;
    }
    let body = |pe: &Pe| {
        // SAFETY: the source is ours.
        let module =
            unsafe { pe.compile("idle.cu", r#"extern "C" __global__ void idle() {}"#, &[]) }?;
        // The limit is not for the program's kernels.
        assert_eq!(module.kernel("idle")?.resident_blocks(64, 0)?, 2 * 70);
        assert_eq!(
            shmem_api::Shmem::resident_blocks(&*shmem_api::dynamic::backend_of(pe), 3),
            Some(3 * 70)
        );
        broadcast(pe, 8 << 20)
    };
    let program = || anyshmem::run(body).unwrap();
    for (most, blocks) in [("auto", 64), ("all", 70)] {
        let variables = [
            ("SHMEM_MAX_SMS", most),
            ("STAND_IN_MULTIPROCESSORS", "70"),
            ("STAND_IN_TRACE_KERNELS", "1"),
        ];
        let grid = format!("PE 0 runs anyshmem_pull_move. Blocks: {blocks}.");
        on_pes(2, || machine(&variables), program, |said| machine::assert_mentions(said, &[&grid]));
        if is_pe() {
            return;
        }
    }
}

fn sum_in_each_block(pe: &Pe) -> Result<()> {
    const SOURCE: &str = r#"extern "C" __global__ void sum(unsigned* sums) {
      __shared__ unsigned of_warps[1024 / warpSize];
      unsigned sum = blockIdx.x * blockDim.x + threadIdx.x;
      for (int mask = warpSize / 2; mask; mask /= 2) sum += __shfl_xor(sum, mask);
      if (threadIdx.x % warpSize == 7) of_warps[threadIdx.x / warpSize] = sum;
      __syncthreads();
      if (threadIdx.x >= warpSize) return;
      sum = threadIdx.x < blockDim.x / warpSize ? of_warps[threadIdx.x] : 0;
      for (int delta = warpSize / 2; delta; delta /= 2) sum += __shfl_down(sum, delta);
      if (threadIdx.x == 0) sums[blockIdx.x] = sum;
    }"#;
    // SAFETY: the source is ours.
    let kernel = unsafe { pe.compile("sum.cu", SOURCE, &[]) }?.kernel("sum")?;
    let (sums, stream) = (pe.alloc::<u32>(2)?, pe.stream()?);
    // SAFETY: each block writes one element of the one argument.
    unsafe { stream.launch(&kernel, Grid::new(2, 1024), &[&sums]) }?;
    stream.synchronize()?;
    assert_eq!(pe.to_vec(&sums)?, [(0..1024).sum(), (1024..2048).sum::<u32>()]);
    Ok(())
}

#[test]
fn the_stand_in_shuffles_within_the_warps_of_a_full_block() {
    runs(1, || anyshmem::run(sum_in_each_block).unwrap());
}
