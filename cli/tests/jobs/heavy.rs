//! What the PEs of `limits.rs` run, to see how memory grows with a job.

use std::time::Duration;

use anyshmem::{AtomicOp, Cmp, Pe, PeStream, ReduceOp, Result, SignalOp};

/// More operations than any of these jobs has the memory to hold.
const TOO_MANY: u64 = 30_000_000;

pub fn run(pe: &Pe, name: &str) -> Result<()> {
    match name {
        "page-tables" => page_tables(pe),
        "behind-a-wait" => {
            let (never, stream) = (pe.signal()?, pe.stream()?);
            stream.wait_until(&never, Cmp::Ge(1))?;
            flood(&stream)
        }
        "long-capture" => pe.stream()?.capture(flood).map(drop),
        "local-gibibyte" => pe.alloc_local::<u8>(1 << 30).map(drop),
        "far-ahead" => far_ahead(pe),
        "many-puts" => many_puts(pe),
        "live-streams" => live_streams(pe),
        _ => panic!("there is no program {name}"),
    }
}

fn kib(field: &str) -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
    line.split_whitespace().next().unwrap().parse().unwrap()
}

fn flood(stream: &PeStream) -> Result<()> {
    (0..TOO_MANY).try_for_each(|_| stream.fence())
}

/// A PE that touched every peer's heap would have 4 KiB of page tables or more for each.
fn page_tables(pe: &Pe) -> Result<()> {
    let (n, stream) = (pe.n_pes(), pe.stream()?);
    let (values, all) = (pe.alloc_from(&[1_u32; 16 << 10])?, pe.alloc::<u32>(n)?);
    stream.all_reduce(pe.world(), &values, &values, ReduceOp::Sum)?;
    stream.all_gather(pe.world(), &all, &values.slice(..1)?)?;
    stream.all_to_all(pe.world(), &all, &all)?;
    stream.synchronize()?;
    let mut found = pe.to_vec(&all)?;
    pe.all_reduce(pe.world(), &mut found, ReduceOp::Sum)?;
    assert_eq!(found, vec![(n * n) as u32; n]);
    let tables = kib("VmPTE:");
    println!("{} page tables: {tables} KiB", if tables < 4 * n { "few" } else { "many" });
    Ok(())
}

/// The stream starts late, when the host has long since filled it.
fn far_ahead(pe: &Pe) -> Result<()> {
    const COUNT: u64 = 5_000_000;
    let (gate, counter, stream) = (pe.signal()?, pe.alloc::<u64>(1)?, pe.stream()?);
    let opener = pe.stream()?;
    stream.wait_until(&gate, Cmp::Ge(1))?;
    std::thread::spawn(move || {
        std::thread::sleep(Duration::from_secs(2));
        opener.send_signal(&gate, SignalOp::Set(1), 0).unwrap();
    });
    (0..COUNT).try_for_each(|_| stream.atomic(&counter, 0, AtomicOp::Add(1), 0))?;
    stream.synchronize()?;
    assert_eq!(pe.to_vec(&counter)?, [COUNT]);
    println!("all ran");
    Ok(())
}

fn many_puts(pe: &Pe) -> Result<()> {
    let (inbox, outbox) = (pe.alloc::<u8>(TOO_MANY as usize)?, pe.alloc::<u8>(1)?);
    let (stream, right) = (pe.stream()?, (pe.rank() + 1) % pe.n_pes());
    (0..inbox.len()).try_for_each(|at| stream.put(&inbox.slice(at..=at)?, &outbox, right))?;
    stream.synchronize()
}

/// A clock for each stream with a time for each other would take 1 GB.
fn live_streams(pe: &Pe) -> Result<()> {
    const STREAMS: usize = 8_000;
    let (inbox, outbox) = (pe.alloc::<u64>(STREAMS)?, pe.alloc_from(&[7_u64])?);
    let streams: Vec<_> = (0..STREAMS).map(|_| pe.stream()).collect::<Result<_>>()?;
    for (at, stream) in streams.iter().enumerate() {
        stream.put(&inbox.slice(at..=at)?, &outbox, 1 - pe.rank())?;
    }
    streams.iter().try_for_each(PeStream::synchronize)?;
    pe.barrier(pe.world())?;
    assert_eq!(pe.to_vec(&inbox)?, [7; STREAMS]);
    let peak = kib("VmHWM:");
    assert!(peak < 200 << 10, "{peak} KiB were resident");
    println!("checked in {peak} KiB");
    Ok(())
}
