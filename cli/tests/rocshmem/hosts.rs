//! Collectives among pretend hosts, with each carrier between them.

use std::collections::BTreeSet;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use anyshmem::platform::Launch;
use anyshmem::{Error, Pe, ReduceOp, Result, RmsNorm, Scaling, Settings, TeamRank, bf16};
use shmem_api::internal::digest;

use crate::machine::*;

fn machine(hosts: &str, has_rccl: bool, variables: &[(&str, &str)]) -> Machine {
    let mut machine = Machine::among_hosts(hosts, has_rccl);
    machine.link("usual.so", "rocm/lib/librocshmem_device_gfx942.bc");
    for (name, value) in [("STAND_IN_TRACE", "1"), ("SHMEM_TIMEOUT", "120")].iter().chain(variables)
    {
        machine.set(name, value);
    }
    machine
}

/// Prints a digest of each result. The third team's scratch takes several steps for these, in a graph.
fn run_each_collective(pe: &Pe) -> Result<()> {
    const ROW: usize = 1001;
    let (size, everyone) = (pe.n_pes(), Vec::from_iter(0..pe.n_pes()));
    let teams = [pe.team_of(&everyone)?, pe.team_of(&everyone)?, pe.team_of(&everyone)?];
    let (team, stream, len) = (&teams[2], pe.stream()?, size * 320 * ROW);
    let input =
        |pe: usize, at: usize| bf16::from_f32(((at * (pe + 3)) % 509) as f32 / (1 << pe) as f32);
    let src = pe.alloc_from(&Vec::from_iter((0..len).map(|at| input(pe.rank(), at))))?;
    let (part, ones) = (src.slice(..len / size)?, pe.alloc_from(&[bf16::ONE; ROW])?);
    let [sums, gathered, traded, copied, residual] =
        [(); 5].map(|()| pe.alloc::<bf16>(len).unwrap());
    let (shard, bytes, scale) =
        (pe.alloc(len / size)?, pe.alloc::<u8>(len)?, pe.alloc_from(&[0.01])?);
    let graph = stream.capture(|stream| {
        stream.all_reduce(team, &sums, &src, ReduceOp::Sum)?;
        stream.reduce_scatter(team, &shard, &src, ReduceOp::Avg)?;
        stream.all_gather(team, &gathered, &part)?;
        stream.all_to_all(team, &traded, &src)?;
        stream.broadcast(team, &copied, &src, TeamRank(size - 3))?;
        stream.all_reduce_rms_norm(
            team,
            &bytes,
            &src,
            RmsNorm::new(&residual, &ones).fp8(Scaling::Static, &scale),
        )
    })?;
    stream.replay(&graph)?;
    stream.synchronize()?;
    // These sums are exact in `f32`, and few of them in `bf16`.
    let sum = |at| bf16::from_f32((0..size).map(|pe| input(pe, at).to_f32()).sum());
    assert!(pe.to_vec(&sums)?.into_iter().eq((0..len).map(sum)));
    assert!(pe.to_vec(&residual)? == pe.to_vec(&sums)?);
    assert!(pe.to_vec(&copied)?.into_iter().eq((0..len).map(|at| input(size - 3, at))));
    let bits = |halves: Vec<bf16>| Vec::from_iter(halves.into_iter().map(bf16::to_bits));
    let results = [&shard, &gathered, &traded].map(|buffer| bits(pe.to_vec(buffer).unwrap()));
    println!("PE {} has {:x}", pe.rank(), digest((results, pe.to_vec(&bytes)?)));
    Ok(())
}

#[test]
#[ignore = "needs g++"]
fn every_carrier_gives_the_same_bits_on_uneven_hosts() {
    compare_carriers("2+3+2", 7, || anyshmem::run(run_each_collective).unwrap());
}

#[test]
#[ignore = "needs g++"]
fn every_carrier_gives_the_same_bits_on_two_hosts() {
    compare_carriers("2", 4, || anyshmem::run(run_each_collective).unwrap());
}

fn compare_carriers(hosts: &str, n_pes: usize, body: impl Fn() + Copy) {
    let seen = Mutex::new(BTreeSet::new());
    for (has_rccl, has_device_calls) in [(true, true), (false, true), (false, false)] {
        let prepare = || match has_device_calls {
            true => machine(hosts, has_rccl, &[]),
            false => Machine::among_hosts(hosts, false),
        };
        let check = |output: &str| {
            assert_eq!(output.contains("RCCL sends"), has_rccl);
            let results = output.lines().filter_map(|line| Some(&line[line.find("PE ")?..]));
            seen.lock()
                .unwrap()
                .extend(results.filter(|line| line[4..].starts_with(" has ")).map(String::from));
        };
        on_pes(n_pes, prepare, body, check);
        if is_pe() {
            return;
        }
    }
    assert_eq!(seen.lock().unwrap().len(), n_pes, "{seen:?}");
}

fn all_reduce(pe: &Pe) -> Result<()> {
    let (values, stream) = (pe.alloc_from(&[1.0_f32; 1 << 18])?, pe.stream()?);
    stream.all_reduce(pe.world(), &values, &values, ReduceOp::Sum)?;
    stream.synchronize()?;
    assert_eq!(pe.to_vec(&values)?, [pe.n_pes() as f32; 1 << 18]);
    Ok(())
}

#[test]
#[ignore = "needs g++"]
fn rccl_carries_each_hosts_sum_once_and_only_if_all_can_use_it() {
    let differs = "by rocshmem's puts, because PE 0 has RCCL 2.27.7 and PE 1 has 2.27.8";
    for (variable, mebibytes, warning) in [
        (("SHMEM_NCCL", "on"), 2, None),
        (("SHMEM_NCCL", "off"), 0, None),
        (("STAND_IN_RCCL_PATCHED_BY_RANK", "1"), 0, Some(differs)),
    ] {
        let check = |output: &str| {
            let sent = output
                .lines()
                .filter_map(|line| line.split_once("RCCL sends ")?.1.strip_suffix(" bytes"));
            assert_eq!(
                sent.map(|bytes| bytes.parse::<usize>().unwrap()).sum::<usize>(),
                mebibytes << 20
            );
            assert_eq!(
                output.matches("cross between hosts").count(),
                warning.iter().len(),
                "{output}"
            );
            assert_mentions(output, warning.as_slice());
            // Only a second one shows that RCCL has carried what a sound member made.
            let handshakes = output.matches("PE 3 runs anyshmem_handshake.").count();
            assert_eq!(handshakes, if mebibytes > 0 { 2 } else { 1 });
        };
        on_pes(
            4,
            || machine("2", true, &[variable, ("STAND_IN_TRACE_KERNELS", "1")]),
            || anyshmem::run(all_reduce).unwrap(),
            check,
        );
        if is_pe() {
            return;
        }
    }
}

#[test]
#[ignore = "needs g++"]
fn one_pe_that_cannot_connect_ends_the_start_at_once_and_says_why() {
    let body = || {
        let (start, error) = (Instant::now(), anyshmem::run(all_reduce).unwrap_err());
        assert_mentions(error, &["RCCL cannot connect PEs [1, 3]", "SHMEM_NCCL=off"]);
        assert!(start.elapsed() < Duration::from_secs(100));
    };
    on_pes(4, || machine("2", true, &[("STAND_IN_RCCL_REFUSES", "3")]), body, |_| {});
}

/// PE 2 has no place on a rail, so it has nothing to connect.
#[test]
#[ignore = "needs g++"]
fn every_pe_waits_for_rccl_to_connect_beyond_the_timeout() {
    let variables = [("SHMEM_TIMEOUT", "5"), ("STAND_IN_RCCL_START_SECONDS", "8")];
    let check = |output: &str| assert_mentions(output, &["RCCL sends"]);
    on_pes(3, || machine("1+2", true, &variables), || anyshmem::run(all_reduce).unwrap(), check);
}

#[test]
#[ignore = "needs g++"]
fn an_exit_straight_after_a_failure_first_aborts_rccl() {
    let differ = |pe: &Pe| if pe.rank() == 0 { all_reduce(pe) } else { barrier(pe) };
    let body = || assert!(anyshmem::run(differ).unwrap_err().is_fatal());
    on_pes(4, || machine("2", true, &[]), body, |_| {});
}

fn barrier(pe: &Pe) -> Result<()> {
    let (_values, stream) = (pe.alloc_from(&[1.0_f32; 1 << 18])?, pe.stream()?);
    stream.barrier(pe.world()).and_then(|()| stream.synchronize())
}

/// Runs `program` on a world whose collectives time out after two seconds, and prints its error.
fn fails_soon(program: fn(&Pe) -> Result<()>) {
    let launch = Launch::detect().unwrap().unwrap();
    let pe = anyshmem::dynamic::join_launched(&launch, &Settings::from_env().unwrap()).unwrap();
    pe.world().set_timeout(Duration::from_secs(2)).unwrap();
    let (start, error) = (Instant::now(), program(&pe).unwrap_err());
    assert!(error.is_fatal() && start.elapsed() < Duration::from_secs(30), "{error}");
    println!("{error}");
    // The others must not learn of it by this process's exit.
    std::thread::sleep(Duration::from_secs(2));
}

#[test]
#[ignore = "needs g++"]
fn a_cut_link_ends_the_job_on_every_host() {
    // The second is an error that RCCL itself reports.
    for (kind, said) in
        [("1", "RCCL to carry a collective between hosts"), ("6", "lost touch with PEs [")]
    {
        let prepare = || machine("2", true, &[("STAND_IN_CUT_LINK", kind)]);
        on_pes(4, prepare, || fails_soon(all_reduce), |output| assert_mentions(output, &[said]));
        if is_pe() {
            return;
        }
    }
}

/// Only its neighbour waits for it directly.
#[test]
#[ignore = "needs g++"]
fn an_absent_member_alone_is_named_on_every_host() {
    let program = |pe: &Pe| {
        let (signal, stream) = (pe.signal()?, pe.stream()?);
        if pe.rank() == 3 {
            return pe.wait_until(&signal, anyshmem::Cmp::Eq(1), Duration::from_secs(60)).map(drop);
        }
        // Those of the other host give up first.
        pe.world().set_timeout(Duration::from_secs(if pe.rank() < 2 { 2 } else { 8 }))?;
        let waited = stream.barrier(pe.world()).and_then(|()| stream.synchronize());
        if let Err(Error::Timeout { missing, .. }) = &waited {
            println!("missing: {missing:?}");
            assert_eq!(missing, &[3]);
        }
        waited
    };
    on_pes(
        4,
        || machine("2", true, &[]),
        || fails_soon(program),
        |said| assert_mentions(said, &["missing: [3]"]),
    );
}

/// PE 2 has no place on a rail, and so waits for its neighbour while that waits for RCCL.
#[test]
#[ignore = "needs g++"]
fn a_timeout_after_the_handshake_names_only_the_awaited_member() {
    let program = |pe: &Pe| {
        pe.world().set_timeout(Duration::from_secs(if pe.rank() == 2 { 2 } else { 20 }))?;
        all_reduce(pe).inspect_err(|error| {
            if let Error::Timeout { missing, .. } = error {
                println!("missing: {missing:?}");
            }
        })
    };
    let prepare = || machine("1+2", true, &[("STAND_IN_CUT_LINK", "1")]);
    on_pes(3, prepare, || fails_soon(program), |said| assert_mentions(said, &["missing: [1]"]));
}
