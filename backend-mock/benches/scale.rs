//! How the fast engine's cost grows with its PEs: `cargo bench -p shmem-backend-mock --bench scale`.
//!
//! Each PE is a process. Numbers after `--` replace the sizes of the jobs.

use std::io::{Read, Write};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs, io};

use shmem_api::backend::{Join, Provider};
use shmem_api::{Pe, ReduceOp, Result, Settings};
use shmem_backend_mock::{Mock, MockShmem};

/// The most that all PEs together reduce.
const MOST_BYTES: usize = 512 << 20;

fn timed(pe: &Pe<MockShmem>, work: impl FnOnce() -> Result<()>) -> Result<Duration> {
    pe.barrier(pe.world())?;
    let start = Instant::now();
    work().and_then(|()| pe.barrier(pe.world())).map(|()| start.elapsed())
}

fn measure(pe: &Pe<MockShmem>, started: Instant) -> Result<()> {
    let (start_up, n, stream) = (started.elapsed(), pe.n_pes(), pe.stream()?);
    let mut values = vec![1.0_f32; (MOST_BYTES / n).min(16 << 20) / 4];
    let (small, large) = (pe.alloc::<f32>(16 << 10)?, pe.alloc_from(&values)?);
    let on_stream = |buffer| {
        let reduce = || stream.all_reduce(pe.world(), buffer, buffer, ReduceOp::Sum);
        timed(pe, || reduce().and_then(|()| stream.synchronize()))
    };
    let first = on_stream(&small)?;
    let tables = pe.all_gather(pe.world(), &[page_tables()?])?.iter().sum::<usize>() >> 10;
    let bulk = on_stream(&large)?;
    let on_host = timed(pe, || pe.all_reduce(pe.world(), &mut values, ReduceOp::Sum))?;
    assert!(values.iter().all(|&sum| sum == n as f32) && pe.to_vec(&large)? == values);
    if pe.rank() == 0 {
        let kib = size_of_val(&values[..]) >> 10;
        println!(
            "{n:5} {start_up:>10.2?} {first:>14.2?} {tables:>8} MiB {kib:>8} KiB {bulk:>12.2?} {on_host:>12.2?}"
        );
    }
    Ok(())
}

/// In KiB.
fn page_tables() -> io::Result<usize> {
    let status = fs::read_to_string("/proc/self/status")?;
    let mut words = status.split_whitespace().skip_while(|&word| word != "VmPTE:");
    Ok(words.nth(1).and_then(|kib| kib.parse().ok()).expect("Linux gives it"))
}

fn be_pe(rank: usize, n_pes: usize) -> Result<()> {
    let (started, settings, mut id) = (Instant::now(), Settings::default(), Vec::new());
    io::stdin().read_to_end(&mut id)?;
    let backend = Mock.join(&Join::new(id, rank, n_pes)?, &settings)?;
    shmem_api::run(vec![backend], &settings, |pe| measure(pe, started)).map(drop)
}

fn run_job(n_pes: usize) -> Result<()> {
    let (id, mut pes) = (Mock.unique_id(&Settings::default())?, Vec::new());
    for rank in 0..n_pes {
        let mut command = Command::new(env::current_exe()?);
        command.args(["pe", &rank.to_string(), &n_pes.to_string()]).stdin(Stdio::piped());
        let mut pe = command.spawn()?;
        pe.stdin.take().expect("it is piped").write_all(&id)?;
        pes.push(pe);
    }
    for mut pe in pes {
        assert!(pe.wait()?.success());
    }
    Ok(())
}

fn main() -> Result<()> {
    let numbers: Vec<usize> = env::args().filter_map(|word| word.parse().ok()).collect();
    if env::args().any(|word| word == "pe") {
        return be_pe(numbers[0], numbers[1]);
    }
    println!("  PEs   start-up   first 64 KiB  page tables   all-reduce  on a stream  on the host");
    let sizes = if numbers.is_empty() { vec![32, 102, 1024] } else { numbers };
    sizes.into_iter().try_for_each(run_job)
}
