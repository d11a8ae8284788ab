//! Scale, and what a program uses up: allocations, threads, mappings and files.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyshmem::{AtomicOp, Cmp, Error, Pe, ReduceOp, Result, SignalOp, TeamRank};

use crate::process::alone;
use crate::{CORES, assert_error, mock, run};

static ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);
static LIVE_BYTES: AtomicUsize = AtomicUsize::new(0);

struct Counting;

// SAFETY: it only counts, and forwards to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, Relaxed);
        LIVE_BYTES.fetch_add(layout.size(), Relaxed);
        // SAFETY: the caller's promise is the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        LIVE_BYTES.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the caller's promise is the same.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn queueing_allocates_nothing_once_a_stream_is_warm() {
    alone("resources::queueing_allocates_nothing_once_a_stream_is_warm", || {
        let counts = run(2, |pe| {
            let (stream, world, peer) = (pe.stream()?, pe.world(), 1 - pe.rank());
            let (src, dst, inbox) = (pe.alloc::<u32>(20_000)?, pe.alloc(20_000)?, pe.alloc(8)?);
            let (signal, gate, counter) = (pe.signal()?, pe.signal()?, pe.alloc::<u64>(1)?);
            let round = |number| {
                let (few, into) = (src.slice(..8)?, dst.slice(..8)?);
                stream.put_signal(&inbox, &few, &signal, SignalOp::Add(1), peer)?;
                stream.wait_until(&signal, Cmp::Ge(number))?;
                stream.get(&dst, &src, peer)?;
                stream.atomic(&counter, 0, AtomicOp::Add(1), peer)?;
                stream.fence()?;
                stream.put(&inbox, &few, peer)?;
                stream.barrier(world)?;
                stream.all_reduce(world, &dst, &src, ReduceOp::Sum)?;
                stream.all_reduce(world, &into, &few, ReduceOp::Sum)?;
                stream.broadcast(world, &into, &few, TeamRank(0))?;
                stream.all_to_all(world, &dst, &src)
            };
            // The gate makes the queue grow as long as it will ever be.
            stream.wait_until(&gate, Cmp::Eq(1))?;
            (1..=4).try_for_each(round)?;
            pe.send_signal(&gate, SignalOp::Set(1), pe.rank())?;
            let rounds = |mut numbers: std::ops::Range<u64>| {
                numbers.try_for_each(|number| round(number).and_then(|()| stream.synchronize()))?;
                pe.barrier(world).map(|()| ALLOCATIONS.load(Relaxed))
            };
            let (before, after) = (rounds(5..100)?, rounds(100..1100)?);
            pe.barrier(world).map(|()| after - before)
        });
        // The first time that each of the four threads sleeps on a lock, parking_lot may grow its
        // table. One allocation an operation would make 22,000.
        assert!(counts.iter().all(|&count| count <= 8), "{counts:?}");
    });
}

#[test]
fn a_thousand_and_twenty_four_pes_reduce() {
    let (_all, mut settings) = (CORES.write(), mock(1024));
    settings.timeout = Duration::from_secs(300);
    let results = anyshmem::run_with(&settings, |pe| {
        let (values, stream) = (pe.alloc::<u32>(100)?, pe.stream()?);
        pe.write(&values, &[pe.rank() as u32; 100])?;
        stream.all_reduce(pe.world(), &values, &values, ReduceOp::Sum)?;
        stream.synchronize()?;
        pe.to_vec(&values)
    });
    assert_eq!(results.unwrap(), vec![vec![1023 * 1024 / 2; 100]; 1024]);
}

/// This process's threads, open files, and mappings of the mock's memory.
fn holdings() -> [usize; 3] {
    let entries = |folder| fs::read_dir(folder).unwrap().count();
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    [entries("/proc/self/task"), entries("/proc/self/fd"), maps.matches("memfd:anyshmem").count()]
}

/// A stream's thread ends a moment after its last handle is dropped.
#[track_caller]
fn assert_holdings_return_to(before: [usize; 3]) {
    let start = Instant::now();
    while holdings() != before && start.elapsed() < Duration::from_secs(30) {
        thread::sleep(Duration::from_millis(5));
    }
    assert_eq!(holdings(), before);
}

/// Uses everything that holds a thread or memory, and leaves some of it queued.
fn busy(pe: &Pe, mark: u32) -> Result<u32> {
    let (values, stream) = (pe.alloc_from(&[mark; 5000])?, pe.stream()?);
    let (row, _) = pe.split_2d(pe.world(), pe.n_pes())?;
    assert!(holdings()[2] > 0);
    stream.replay(&stream.capture(|it| it.all_reduce(&row, &values, &values, ReduceOp::Sum))?)?;
    stream.record()?.synchronize()?;
    stream.copy(&pe.alloc_local(5000)?, &values)?;
    pe.stream()?.barrier(pe.world())?;
    Ok(pe.to_vec(&values)?[4999])
}

#[test]
fn a_hundred_worlds_in_a_row_leave_nothing() {
    alone("resources::a_hundred_worlds_in_a_row_leave_nothing", || {
        let before = holdings();
        for mark in 0..100 {
            assert_eq!(run(3, |pe| busy(pe, mark)), [3 * mark; 3]);
        }
        assert_holdings_return_to(before);
    });
}

#[test]
fn eight_worlds_at_once_keep_apart_and_leave_nothing() {
    alone("resources::eight_worlds_at_once_keep_apart_and_leave_nothing", || {
        let (before, all_alive) = (holdings(), std::sync::Barrier::new(8 * 3));
        thread::scope(|scope| {
            for mark in 1..=8 {
                let all_alive = &all_alive;
                let program = move |pe: &Pe| {
                    all_alive.wait();
                    let sum = busy(pe, mark);
                    all_alive.wait();
                    sum
                };
                scope.spawn(move || assert_eq!(run(3, program), [3 * mark; 3]));
            }
        });
        assert_holdings_return_to(before);
    });
}

#[test]
fn failed_worlds_leave_nothing() {
    alone("resources::failed_worlds_leave_nothing", || {
        let before = holdings();
        for _ in 0..10 {
            let ended = anyshmem::run_with(&mock(3), |pe| {
                let (never, stream, other) = (pe.signal()?, pe.stream()?, pe.stream()?);
                stream.wait_until(&never, Cmp::Eq(1))?;
                other.wait_event(&stream.record()?)?;
                busy(pe, 1)?;
                if pe.rank() == 1 { Err(Error::other("no")) } else { Ok(()) }
            });
            assert_error!(ended, Error::Other(_));
        }
        assert_holdings_return_to(before);
    });
}

#[test]
fn endless_churn_holds_steady() {
    alone("resources::endless_churn_holds_steady", || {
        run(2, |pe| {
            let (kept, stream) = (pe.alloc::<u8>(100)?, pe.stream()?);
            let churn = |rounds| {
                for round in 0..rounds {
                    let (buffer, fleeting) = (pe.alloc::<u8>(100 + round % 7000)?, pe.stream()?);
                    let (team, _) = pe.split_2d(pe.world(), 2)?;
                    fleeting.sync(&team)?;
                    fleeting.copy(&pe.alloc_local(100)?, &kept)?;
                    stream.put(&buffer.slice(..100)?, &kept, 1 - pe.rank())?;
                    stream.wait_event(&fleeting.record()?)?;
                }
                stream.synchronize()?;
                pe.barrier(pe.world()).map(|()| (LIVE_BYTES.load(Relaxed), holdings()[0]))
            };
            let (warm, later) = (churn(200)?, churn(2000)?);
            assert!(later.0 < warm.0 + (256 << 10) && later.1 < 100, "{warm:?}, then {later:?}");
            assert_eq!(pe.heap_usage().reserved, 1 << 20);
            Ok(())
        });
    });
}
