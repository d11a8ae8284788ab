//! What the checking engine costs: `cargo bench -p shmem-backend-mock --bench check`.
//!
//! Each case runs in a process of its own, so that its peak memory is its own.

use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, fs};

use shmem_api::{AtomicOp, Cmp, Pe, ReduceOp, Result, SignalOp};
use shmem_backend_mock::{CheckShmem, Checker};

type Workload = fn(&Pe<CheckShmem>, usize) -> Result<()>;

const WORKLOADS: [(&str, Workload); 5] = [
    ("mixed", mixed),
    ("pipeline", pipeline),
    ("counter", counter),
    ("streams", streams),
    ("live", live_streams),
];

/// Ten kinds of operation in turn, to a different peer each round.
fn mixed(pe: &Pe<CheckShmem>, operations: usize) -> Result<()> {
    let (inbox, outbox, sum) =
        (pe.alloc::<f32>(512)?, pe.alloc::<f32>(256)?, pe.alloc::<f32>(256)?);
    let (counter, arrived, stream) = (pe.alloc::<u64>(1)?, pe.signal()?, pe.stream()?);
    let (low, high) = (inbox.slice(..256)?, inbox.slice(256..)?);
    for round in 0..operations / 10 {
        let peer = (pe.rank() + 1 + round % (pe.n_pes() - 1)) % pe.n_pes();
        pe.write(&outbox, &[round as f32; 256])?;
        stream.put(&low, &outbox, peer)?;
        stream.fence()?;
        stream.put_signal(&high, &outbox, &arrived, SignalOp::Add(1), peer)?;
        stream.atomic(&counter, 0, AtomicOp::Add(1), 0)?;
        stream.wait_until(&arrived, Cmp::Ge(round as u64 + 1))?;
        stream.all_reduce(pe.world(), &sum, &low, ReduceOp::Sum)?;
        stream.get(&outbox, &high, peer)?;
        stream.barrier(pe.world())?;
        stream.synchronize()?;
    }
    Ok(())
}

/// Chunks stream round a ring with no barrier, so that many are in flight.
fn pipeline(pe: &Pe<CheckShmem>, operations: usize) -> Result<()> {
    let (inbox, outbox, used) =
        (pe.alloc::<u64>(operations)?, pe.alloc::<u64>(4)?, pe.alloc::<u64>(4)?);
    let (arrived, sender, receiver) = (pe.signal()?, pe.stream()?, pe.stream()?);
    let right = (pe.rank() + 1) % pe.n_pes();
    for chunk in 0..operations / 4 {
        let slot = inbox.slice(4 * chunk..4 * chunk + 4)?;
        sender.put_signal(&slot, &outbox, &arrived, SignalOp::Add(1), right)?;
        sender.fence()?;
        receiver.wait_until(&arrived, Cmp::Ge(chunk as u64 + 1))?;
        receiver.copy(&used, &slot)?;
    }
    sender.synchronize().and(receiver.synchronize())
}

/// Every host fetches from one word, so that any call may switch threads.
fn counter(pe: &Pe<CheckShmem>, operations: usize) -> Result<()> {
    let counter = pe.alloc::<u64>(1)?;
    (0..operations).try_for_each(|_| pe.atomic(&counter, 0, AtomicOp::Add(1), 0).map(drop))
}

/// A new stream for every put.
fn streams(pe: &Pe<CheckShmem>, operations: usize) -> Result<()> {
    let (inbox, outbox) = (pe.alloc::<u64>(4)?, pe.alloc::<u64>(4)?);
    (0..operations / 2).try_for_each(|_| {
        let stream = pe.stream()?;
        stream.put(&inbox, &outbox, (pe.rank() + 1) % pe.n_pes())?;
        stream.synchronize()
    })
}

/// All streams live at once. Each waits for its own count of one signal, and then adds to its neighbour's.
fn live_streams(pe: &Pe<CheckShmem>, operations: usize) -> Result<()> {
    let (count, right) = (operations / 3, (pe.rank() + 1) % pe.n_pes());
    let (inbox, outbox, gate) = (pe.alloc::<u64>(count)?, pe.alloc::<u64>(1)?, pe.signal()?);
    let streams: Vec<_> = (0..count).map(|_| pe.stream()).collect::<Result<_>>()?;
    for (at, stream) in streams.iter().enumerate() {
        stream.wait_until(&gate, Cmp::Ge(at as u64))?;
        stream.put_signal(&inbox.slice(at..=at)?, &outbox, &gate, SignalOp::Add(1), right)?;
    }
    streams.iter().try_for_each(|stream| stream.synchronize())
}

fn large_put(pe: &Pe<CheckShmem>, bytes: usize) -> Result<()> {
    let (inbox, outbox, stream) = (pe.alloc::<u8>(bytes)?, pe.alloc::<u8>(bytes)?, pe.stream()?);
    if pe.rank() == 0 {
        stream.fill(&outbox, 7)?;
        stream.put(&inbox, &outbox, 1)?;
    }
    stream.barrier(pe.world())?;
    stream.synchronize()?;
    assert_eq!(pe.to_vec(&inbox.slice(bytes - 1..)?)?, [7 * pe.rank() as u8]);
    Ok(())
}

fn cases() -> Vec<(&'static str, Workload, usize, usize)> {
    let sizes = [(4, 100), (4, 1_000), (4, 10_000), (64, 100), (64, 1_000)];
    let sized = WORKLOADS
        .into_iter()
        .flat_map(|(name, workload)| sizes.map(|(pes, size)| (name, workload, pes, size)));
    let eight_thousand_streams =
        [2_400, 24_000].map(|size| ("live", live_streams as Workload, 4, size));
    sized
        .chain(eight_thousand_streams)
        .chain([("1 GiB put", large_put as Workload, 2, 1 << 30)])
        .collect()
}

fn measure((name, workload, n_pes, size): (&str, Workload, usize, usize)) {
    // Seeds 0 to 3 are one of each strategy. The best of several runs hides a busy machine.
    let repeats = (400_000 / (n_pes * size)).clamp(3, 30);
    let best = |seed| {
        let once = || {
            let start = Instant::now();
            Checker::new(n_pes).seeds(seed..seed + 1).run(|pe| workload(pe, size));
            start.elapsed()
        };
        (0..repeats).map(|_| once()).min().unwrap_or_default()
    };
    let times = [0, 1, 2, 3].map(best);
    let (mean, worst) =
        (times.iter().sum::<Duration>() / 4, times.iter().max().copied().unwrap_or_default());
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let peak = status.lines().find_map(|line| {
        line.strip_prefix("VmHWM:")?.split_whitespace().next()?.parse::<u64>().ok()
    });
    let peak = peak.map_or("unknown".into(), |kib| format!("{} MiB", kib / 1024));
    println!("{name:10} {n_pes:4} {size:11} {mean:>12.2?} {worst:>12.2?} {peak:>12}");
}

fn main() -> std::io::Result<()> {
    if let Some(index) = env::args().nth(1).and_then(|index| index.parse::<usize>().ok()) {
        cases().into_iter().skip(index).take(1).for_each(measure);
        return Ok(());
    }
    println!("workload    PEs operations    mean seed   worst seed  peak memory");
    for index in 0..cases().len() {
        assert!(Command::new(env::current_exe()?).arg(index.to_string()).status()?.success());
    }
    Ok(())
}
