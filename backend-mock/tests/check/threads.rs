//! Closures that start threads of their own, or block where the engine cannot see.

use std::os::unix::process::ExitStatusExt;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Barrier, Mutex, mpsc};
use std::time::Duration;
use std::{env, thread};

use shmem_api::{AtomicOp, Cmp, Error, SignalOp};
use shmem_backend_mock::{Checker, ReportKind};

use crate::{FOREVER, Pe};

#[test]
fn a_thread_that_has_yet_to_make_its_first_call_is_no_deadlock() {
    for deadline in [FOREVER, Duration::from_secs(100)] {
        Checker::new(3).seeds(0..8).run(|pe| {
            let (inbox, outbox) = (pe.alloc::<usize>(1)?, pe.alloc_from(&[pe.rank()])?);
            let (signal, stream, right) = (pe.signal()?, pe.stream()?, (pe.rank() + 1) % 3);
            thread::scope(|scope| {
                let (inbox, outbox, signal) = (&inbox, &outbox, &signal);
                let named = thread::Builder::new().name("sender".into());
                let sender = named.spawn_scoped(scope, move || {
                    thread::sleep(Duration::from_millis(5));
                    stream.put_signal(inbox, outbox, signal, SignalOp::Set(1), right)
                })?;
                pe.wait_until(signal, Cmp::Eq(1), deadline)?;
                assert_eq!(pe.to_vec(inbox)?, [(pe.rank() + 2) % 3]);
                sender.join().unwrap()
            })
        });
    }
}

#[test]
fn nor_is_a_pool_that_was_there_before() {
    let (pool, jobs) = mpsc::channel::<Box<dyn FnOnce() + Send>>();
    thread::spawn(move || jobs.into_iter().for_each(|job| job()));
    let submit = |job: Box<dyn FnOnce() + Send>| {
        pool.send(Box::new(|| thread::sleep(Duration::from_millis(20)))).unwrap();
        pool.send(job).unwrap();
    };
    for (polls, deadline) in [(false, FOREVER), (false, Duration::from_secs(100)), (true, FOREVER)]
    {
        Checker::new(2).seeds(0..2).poll_limit(50).run(|pe| {
            let (signal, stream, peer) = (pe.signal()?, pe.stream()?, 1 - pe.rank());
            let (theirs, (sender, outcome)) = (signal.clone(), mpsc::channel());
            submit(Box::new(move || {
                sender.send(stream.send_signal(&theirs, SignalOp::Set(1), peer)).unwrap();
            }));
            while polls && !pe.test(&signal, Cmp::Eq(1))? {}
            pe.wait_until(&signal, Cmp::Eq(1), deadline)?;
            outcome.recv().unwrap()
        });
    }
    Checker::new(1).seeds(0..1).poll_limit(50).run(|pe| {
        let (signal, (sender, done)) = (pe.signal()?, mpsc::channel());
        submit(Box::new(move || sender.send(()).unwrap()));
        while done.try_recv().is_err() && !pe.test(&signal, Cmp::Eq(1))? {}
        Ok(())
    });
}

/// How a PE's own thread learns that its worker has fetched something.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Handover {
    Join,
    Channel,
    Lock,
    Barrier,
    Spin,
    /// It only waits for long enough.
    Sleep,
    Nothing,
}

fn fetch_on_a_thread(pe: &Pe, handover: Handover) -> shmem_api::Result<()> {
    let (data, copy, stream) = (pe.alloc_from(&[7_u32])?, pe.alloc::<u32>(1)?, pe.stream()?);
    let (sender, receiver) = mpsc::channel();
    let (is_fetched, barrier, flag) = (Mutex::new(false), Barrier::new(2), AtomicBool::new(false));
    let (peer, copy) = (1 - pe.rank(), &copy);
    thread::scope(|scope| {
        let (is_fetched, barrier, flag) = (&is_fetched, &barrier, &flag);
        let worker = scope.spawn(move || {
            let mut held = is_fetched.lock().unwrap();
            if handover == Handover::Lock {
                barrier.wait();
            }
            let fetched = stream.get(copy, &data, peer).and_then(|()| stream.synchronize());
            *held = true;
            flag.store(true, SeqCst);
            sender.send(()).unwrap();
            if handover == Handover::Barrier {
                barrier.wait();
            }
            fetched
        });
        match handover {
            Handover::Join => return worker.join().unwrap().and_then(|()| pe.to_vec(copy)),
            Handover::Channel => receiver.recv().unwrap(),
            Handover::Lock => {
                barrier.wait();
                assert!(*is_fetched.lock().unwrap());
            }
            Handover::Barrier => _ = barrier.wait(),
            Handover::Spin => {
                while !flag.load(SeqCst) {
                    thread::yield_now();
                }
            }
            Handover::Sleep => thread::sleep(Duration::from_millis(20)),
            Handover::Nothing => {}
        }
        pe.to_vec(copy)
    })
    .map(drop)
}

#[test]
fn whatever_really_orders_two_threads_counts() {
    use Handover::*;
    for handover in [Join, Channel, Lock, Barrier, Spin] {
        let seeds = if handover == Spin { 0..2 } else { 0..8 };
        Checker::new(2).seeds(seeds).run(|pe| fetch_on_a_thread(pe, handover));
    }
}

#[test]
fn threads_that_nothing_orders_race() {
    for handover in [Handover::Nothing, Handover::Sleep] {
        let report = Checker::new(2).try_run(|pe| fetch_on_a_thread(pe, handover)).unwrap_err();
        assert_eq!(report.kind(), ReportKind::Race, "{handover:?}: {report}");
        for part in ["from thread 1: `get` writes", "no join, lock or channel orders"] {
            assert!(report.to_string().contains(part), "{report}");
        }
    }
}

/// Each thread's one racing call stands among others, so the two must be made to meet.
fn race_in_the_middle(pe: &Pe, is_fixed: bool) -> shmem_api::Result<()> {
    let (cells, streams) = (pe.alloc::<u32>(3)?, [pe.stream()?, pe.stream()?]);
    let (turn, [shared, first, second]) =
        (Mutex::new(()), [0, 1, 2].map(|at| cells.slice(at..=at)));
    let (shared, turn) = (&shared?, &turn);
    thread::scope(|scope| {
        let workers = streams.into_iter().zip([first?, second?]).map(|(stream, own)| {
            scope.spawn(move || {
                stream.fill(&own, 1)?;
                stream.synchronize()?;
                stream.fill(&own, 2)?;
                let held = is_fixed.then(|| turn.lock());
                stream.fill(shared, 3)?;
                stream.synchronize()?;
                drop(held);
                stream.fill(&own, 4)?;
                stream.synchronize()
            })
        });
        Vec::from_iter(workers).into_iter().try_for_each(|worker| worker.join().unwrap())
    })
}

#[test]
fn a_seed_holds_one_thread_at_a_line_while_the_other_runs() {
    // The fourth line is the one that races.
    let report = Checker::new(1).seeds(7..8).try_run(|pe| race_in_the_middle(pe, false));
    assert_eq!(report.unwrap_err().kind(), ReportKind::Race);
    Checker::new(1).seeds(0..16).run(|pe| race_in_the_middle(pe, true));
}

/// The tickets that two threads of each PE draw from one counter.
fn draw_tickets(pe: &Pe) -> shmem_api::Result<Vec<u64>> {
    let (counter, tickets) = (pe.alloc::<u64>(1)?, pe.alloc::<u64>(6)?);
    thread::scope(|scope| {
        let mut workers = Vec::new();
        for first in [0, 3] {
            let (stream, counter, tickets) = (pe.stream()?, &counter, &tickets);
            workers.push(scope.spawn(move || {
                for at in first..first + 3 {
                    let ticket = tickets.slice(at..=at)?;
                    stream.fetch_atomic(&ticket, counter, 0, AtomicOp::Add(1), 0)?;
                }
                stream.synchronize()
            }));
        }
        workers.into_iter().try_for_each(|worker| worker.join().unwrap())
    })?;
    pe.to_vec(&tickets)
}

#[test]
fn a_seed_replays_with_threads() {
    let draw = |seed| Checker::new(2).seeds(seed..seed + 1).run(draw_tickets);
    let first = Vec::from_iter((0..6).map(draw));
    assert!(first.iter().any(|tickets| *tickets != first[0]));
    assert_eq!(Vec::from_iter((0..6).map(draw)), first);
}

fn exchange_on_a_thread(pe: &Pe, expected: u64) -> shmem_api::Result<()> {
    let (signal, stream, peer) = (pe.signal()?, pe.stream()?, 1 - pe.rank());
    let exchange = move || {
        stream.send_signal(&signal, SignalOp::Add(1), peer)?;
        stream.wait_until(&signal, Cmp::Ge(expected))?;
        stream.synchronize()
    };
    thread::Builder::new().name("worker".into()).spawn(exchange)?.join().unwrap()
}

#[test]
fn a_pe_can_join_a_thread_that_waits_for_a_peer() {
    Checker::new(2).run(|pe| exchange_on_a_thread(pe, 1));
}

#[test]
fn a_deadlock_behind_a_join_is_reported_at_the_wall_clock_limit() {
    let checker = Checker::new(2).wall_limit(Duration::from_secs(2));
    let report = checker.try_run(|pe| exchange_on_a_thread(pe, 2)).unwrap_err();
    assert_eq!(report.kind(), ReportKind::Blocked);
    assert!(report.to_string().contains("to become >= 2; it is 1"), "{report}");
}

#[test]
fn a_deadline_passes_in_real_time_while_another_thread_lives() {
    Checker::new(1).seeds(0..2).run(|pe| {
        let (signal, (sender, receiver)) = (pe.signal()?, mpsc::channel::<()>());
        let idler = thread::spawn(move || receiver.recv());
        let waited = pe.wait_until(&signal, Cmp::Eq(1), Duration::from_millis(20));
        assert!(matches!(waited, Err(Error::Deadline { .. })));
        drop(sender);
        idler.join().unwrap().unwrap_err();
        Ok(())
    });
}

#[test]
fn a_lock_held_across_a_barrier_is_reported() {
    let lock = Mutex::new(());
    let report = Checker::new(2).wall_limit(Duration::from_secs(2)).try_run(|pe| {
        let _held = lock.lock();
        pe.barrier(pe.world())
    });
    let report = report.unwrap_err();
    assert_eq!(report.kind(), ReportKind::Blocked);
    assert!(report.to_string().contains("is outside SHMEM"), "{report}");
}

#[test]
fn a_pe_that_never_comes_back_aborts_the_process_with_a_report() {
    const CHILD: &str = "CHECK_TEST_CHILD";
    if env::var_os(CHILD).is_some() {
        Checker::new(2).wall_limit(Duration::from_secs(1)).run(|_| -> shmem_api::Result<()> {
            loop {
                thread::park();
            }
        });
    }
    let (test, folder) = (thread::current(), tempfile::tempdir().unwrap());
    let mut child = Command::new(env::current_exe().unwrap());
    // In a folder of its own, in case the abort dumps core.
    let output = child
        .args(["--exact", test.name().unwrap()])
        .env(CHILD, "1")
        .current_dir(&folder)
        .output()
        .unwrap();
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.signal(), Some(6), "{stderr}");
    assert!(
        stderr.contains("stayed outside SHMEM for 1s") && stderr.contains("SHMEM_SEED=0"),
        "{stderr}"
    );
}

#[test]
fn strangers_that_start_and_end_change_no_report() {
    let report = || {
        let stuck = Checker::new(2).seeds(0..1).try_run(|pe| {
            let (stream, signal) = (pe.stream()?, pe.signal()?);
            stream.wait_until(&signal, Cmp::Eq(1))?;
            let own = pe.stream()?;
            own.barrier(if pe.rank() == 0 { pe.world() } else { pe.node() })?;
            own.synchronize()
        });
        stuck.unwrap_err().to_string()
    };
    let (first, is_done) = (report(), AtomicBool::new(false));
    let later = thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(SeqCst) {
                thread::spawn(|| ()).join().unwrap();
            }
        });
        // Each waits a while for the strangers.
        let runs = Vec::from_iter((0..20).map(|_| scope.spawn(report)));
        let later = Vec::from_iter(runs.into_iter().map(|run| run.join().ok()));
        is_done.store(true, SeqCst);
        later
    });
    assert_eq!(later, vec![Some(first); 20]);
}
