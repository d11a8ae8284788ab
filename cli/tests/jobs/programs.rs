//! What the PEs run.

use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::process::{ExitCode, exit};
use std::thread::{self, sleep};
use std::time::{Duration, Instant, SystemTime};

use anyshmem::platform::Launch;
use anyshmem::{Cmp, Error, Grid, Pe, ReduceOp, Result, TeamRank};
use rustix::process::{Signal, getpid, kill_process};

const FOREVER: Duration = Duration::from_secs(600);

pub fn main(words: &[&str]) -> ExitCode {
    let rank = Launch::detect().ok().flatten().map_or(0, |launch| launch.rank());
    let is = |victim: &str| victim == rank.to_string();
    let ended = match *words {
        ["sum"] => anyshmem::run(sum),
        ["meet"] => meet(),
        ["fail", how, victim] => anyshmem::run(|pe| fail(pe, how, is(victim))),
        ["exit-first", victim] if is(victim) => exit(0),
        ["sleep-first", victim] if is(victim) => {
            sleep(FOREVER);
            Ok(())
        }
        ["exit-first" | "sleep-first", _] => anyshmem::run(sum),
        ["killed-after", micros, victim] => {
            let delay = Duration::from_micros(micros.parse().unwrap());
            if is(victim) {
                thread::spawn(move || (sleep(delay), announce_fault(), raise(Signal::KILL)));
            }
            anyshmem::run(keep_busy)
        }
        ["stray", how, victim] => anyshmem::run(|pe| stray(pe, how, is(victim))),
        ["leave", how, victim] => anyshmem::run(|pe| leave(pe, how, is(victim))),
        ["linger", sleeper] => anyshmem::run(|pe| linger(pe, is(sleeper))),
        ["exit-together"] => anyshmem::run(|pe| sum(pe).map(|()| exit(0))),
        ["exhaust"] => anyshmem::run(exhaust),
        ["refused", bytes] => anyshmem::run(|pe| refused(pe, bytes.parse().unwrap())),
        ["heavy", name] => anyshmem::run(|pe| crate::heavy::run(pe, name)),
        ["watched", name] => anyshmem::run(|pe| crate::watching::program(pe, name)),
        ["idle"] => anyshmem::run(idle),
        ["churn"] => anyshmem::run(churn),
        ["read-a-sleeper"] => anyshmem::run(read_a_sleeper),
        ["exposure"] => anyshmem::run(exposure),
        _ => panic!("there is no program {words:?}"),
    };
    let Err(error) = ended else { return ExitCode::SUCCESS };
    let _ = std::io::stderr().write_all(format!("Error: {error}\n").as_bytes());
    ExitCode::FAILURE
}

fn raise(signal: Signal) {
    kill_process(getpid(), signal).unwrap();
}

fn announce_fault() {
    println!("fault at {}", SystemTime::UNIX_EPOCH.elapsed().unwrap().as_micros());
}

fn sum(pe: &Pe) -> Result<()> {
    let (n, stream) = (pe.n_pes() as u64, pe.stream()?);
    let values = pe.alloc_from(&[pe.rank() as u64 + 1; 1000])?;
    stream.all_reduce(pe.world(), &values, &values, ReduceOp::Sum)?;
    stream.synchronize()?;
    assert_eq!(pe.to_vec(&values)?, [n * (n + 1) / 2; 1000]);
    println!("summed on {} with {n} PEs, {} here", pe.backend_name(), pe.node().size());
    pe.barrier(pe.world())
}

/// Only the rendezvous, which needs no backend that spans hosts.
fn meet() -> Result<()> {
    let launch = Launch::detect()?.unwrap();
    for round in 0..3 {
        let id = launch
            .rendezvous("", Duration::from_secs(60), || Ok(vec![round, launch.rank() as u8]))?;
        assert_eq!(id, [round, 0]);
    }
    let line = format!("met {} PEs, {} here\n", launch.n_pes(), launch.local().unwrap().1);
    Ok(std::io::stdout().write_all(line.as_bytes())?)
}

fn keep_busy(pe: &Pe) -> Result<()> {
    let stream = pe.stream()?;
    loop {
        let values = pe.alloc::<u32>(20_000)?;
        stream.all_reduce(pe.world(), &values, &values, ReduceOp::Max)?;
        stream.synchronize()?;
    }
}

fn fail(pe: &Pe, how: &str, is_victim: bool) -> Result<()> {
    pe.barrier(pe.world())?;
    if !is_victim {
        return keep_busy(pe);
    }
    announce_fault();
    match how {
        "error" => return Err(Error::other("no luck")),
        "panic" => panic!("no luck"),
        "exit-0" => exit(0),
        "fork-and-exit" => {
            unsafe extern "C" {
                fn fork() -> i32;
                safe fn pause() -> i32;
                safe fn close(descriptor: i32) -> i32;
                safe fn alarm(seconds: u32) -> u32;
            }
            // SAFETY: the child only makes system calls. It outlives the others' deadline.
            if unsafe { fork() } == 0 {
                close(1);
                close(2);
                alarm(3);
                pause();
            }
            exit(0)
        }
        "exit-3" => exit(3),
        "abort" => std::process::abort(),
        "kill" => raise(Signal::KILL),
        "stop" => raise(Signal::STOP),
        _ => panic!("there is no failure {how}"),
    }
    keep_busy(pe)
}

/// One PE fails while the others wait, each in its own way, for what it would have done.
fn leave(pe: &Pe, how: &str, is_victim: bool) -> Result<()> {
    const SOURCE: &str = r#"#include <anyshmem.cuh>
        extern "C" __global__ void wait(uint64_t* word) { anyshmem::wait_until(word, anyshmem::Cmp::Eq, 1); }"#;
    // SAFETY: the source is ours.
    let module =
        (pe.n_pes() > 5).then(|| unsafe { pe.compile("wait.cu", SOURCE, &[]) }).transpose()?;
    let (never, word, stream) = (pe.signal()?, pe.alloc::<u64>(1)?, pe.stream()?);
    if is_victim {
        return fail(pe, how, true);
    }
    pe.barrier(pe.world())?;
    match pe.rank() {
        0 | 4 => pe.barrier(pe.world())?,
        1 => drop(pe.wait_until(&never, Cmp::Eq(1), FOREVER)?),
        2 => stream.barrier(pe.world())?,
        3 => stream.wait_until(&never, Cmp::Eq(1))?,
        // SAFETY: that is the kernel's parameter.
        _ => unsafe { stream.launch(&module.unwrap().kernel("wait")?, Grid::new(1, 1), &[&word]) }?,
    }
    stream.synchronize()
}

/// The others wait in their finish for longer than it takes to miss a PE.
fn linger(pe: &Pe, is_sleeper: bool) -> Result<()> {
    let word = pe.alloc_from(&[7_u8])?;
    if is_sleeper {
        sleep(Duration::from_secs(1));
        println!("read {:?}", pe.to_vec(&word)?);
    }
    Ok(())
}

/// One PE does something else while the others enter a collective on a stream.
fn stray(pe: &Pe, how: &str, is_victim: bool) -> Result<()> {
    let (team, stream) = (pe.split_strided(pe.world(), TeamRank(0), 1, pe.n_pes())?, pe.stream()?);
    let (never, _last) = (pe.signal()?, pe.alloc::<u8>(1)?);
    if !is_victim {
        return stream.barrier(pe.world()).and_then(|()| stream.synchronize());
    }
    announce_fault();
    match how {
        "return" => return Ok(()),
        "sleep" => {}
        // These begin later than the others' wait, so that it is the first to time out.
        "signal" => {
            sleep(Duration::from_secs(1));
            stream.wait_until(&never, Cmp::Ge(7))?;
        }
        "team" => {
            sleep(Duration::from_secs(1));
            stream.sync(&team.unwrap())?;
        }
        _ => panic!("there is no way to stray called {how}"),
    }
    sleep(FOREVER);
    Ok(())
}

/// Allocates, which writes every byte, until the heap is full.
fn exhaust(pe: &Pe) -> Result<()> {
    let mut held = Vec::new();
    let error = loop {
        match pe.alloc::<u8>(4 << 20) {
            Ok(buffer) => held.push(buffer),
            Err(error) => break error,
        }
        assert!(held.len() < 128, "no limit has applied");
    };
    assert!(matches!(error, Error::OutOfMemory { .. }) && !held.is_empty(), "{error}");
    println!("full after {} MiB: {error}", 4 * held.len());
    drop(held);
    sum(pe)
}

fn refused(pe: &Pe, bytes: usize) -> Result<()> {
    let error = pe.alloc::<u8>(bytes).unwrap_err();
    assert!(matches!(error, Error::OutOfMemory { .. }), "{error}");
    println!("refused: {error}");
    // One PE alone may take the share of all.
    let local = pe.alloc_local::<u8>(bytes * pe.n_pes()).unwrap_err();
    assert!(local.to_string().contains("no room"), "{local}");
    sum(pe)
}

/// In pages.
fn resident() -> usize {
    let pages = std::fs::read_to_string("/proc/self/statm").unwrap();
    pages.split(' ').nth(1).unwrap().parse().unwrap()
}

fn idle(pe: &Pe) -> Result<()> {
    pe.barrier(pe.world())?;
    // The program's code is left out. All PEs share it, and how much is mapped depends on the page cache.
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let kib_of = |name| {
        let line = status.lines().find_map(|line| line.strip_prefix(name)).unwrap();
        line.trim_end_matches("kB").trim().parse::<usize>().unwrap()
    };
    let kib = kib_of("RssAnon:") + kib_of("RssShmem:");
    assert!(kib < 1 << 10, "{kib} KiB are resident");
    println!("small: {kib} KiB");
    Ok(())
}

fn churn(pe: &Pe) -> Result<()> {
    let (stream, mut warm) = (pe.stream()?, (0, 0));
    for round in 0..100_000 {
        let buffer = pe.alloc::<u8>(1 + round * 7919 % 5000)?;
        stream.fill(&buffer, 1)?;
        if round == 1000 {
            warm = (pe.heap_usage().reserved, resident());
        }
    }
    assert_eq!(pe.heap_usage().reserved, warm.0);
    // Leaking 16 bytes a round would add 390 pages.
    assert!(resident() < warm.1 + 256, "{} pages became {}", warm.1, resident());
    println!("steady");
    Ok(())
}

/// PE 0 reads a PE that is making no call.
fn read_a_sleeper(pe: &Pe) -> Result<()> {
    const NAP: Duration = Duration::from_secs(3);
    let buffer = pe.alloc_from(&[pe.rank(); 100])?;
    pe.barrier(pe.world())?;
    if pe.rank() == 0 {
        sleep(NAP / 10);
        let (start, mut found) = (Instant::now(), [0; 100]);
        pe.get(&mut found, &buffer, 1)?;
        assert!(found == [1; 100] && start.elapsed() < NAP / 2, "{:?}", start.elapsed());
        println!("read it");
    } else {
        sleep(NAP);
    }
    Ok(())
}

/// Checks that this process has no listening socket, and no shared file that others may open.
fn exposure(pe: &Pe) -> Result<()> {
    const LISTEN: &str = "0A";
    let read = |file: &str| std::fs::read_to_string(file).unwrap_or_default();
    let open: Vec<_> = std::fs::read_dir("/proc/self/fd")?.flatten().map(|it| it.path()).collect();
    for descriptor in open {
        let target = descriptor.read_link().unwrap_or_default().display().to_string();
        for line in (read("/proc/self/net/tcp") + &read("/proc/self/net/tcp6")).lines() {
            let fields: Vec<_> = line.split_whitespace().collect();
            assert!(fields[3] != LISTEN || target != format!("socket:[{}]", fields[9]), "{line}");
        }
        if target.starts_with("/dev/shm") {
            assert_eq!(descriptor.metadata()?.mode() & 0o077, 0, "{target}");
        }
    }
    for line in read("/proc/sysvipc/shm").lines().skip(1) {
        assert!(line.split_whitespace().nth(2).unwrap().ends_with("00"), "{line}");
    }
    sum(pe)
}
