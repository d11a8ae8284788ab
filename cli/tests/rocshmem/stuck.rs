//! A library that never returns from a call, as when a peer's host freezes inside it, and a driver
//! that does not, as behind a kernel that never ends.

use std::time::{Duration, Instant};
use std::{env, thread};

use anyshmem::platform::Launch;
use anyshmem::{Error, Pe, Result, Settings, TeamRank};

use crate::machine::*;

fn machine(timeout: &str) -> Machine {
    let mut machine = Machine::with("usual");
    machine.set("SHMEM_TIMEOUT", timeout).set("SHMEM_COLLECTIVES", "vendor");
    machine
}

/// Joins the job, whose library then sticks in this call.
fn join_and_stick_in(call: &str) -> Pe {
    let launch = Launch::detect().unwrap().unwrap();
    let pe = anyshmem::dynamic::join_launched(&launch, &Settings::from_env().unwrap()).unwrap();
    // SAFETY: no thread of this process is in the stand-ins, and the others read no variable.
    unsafe { env::set_var(format!("STAND_IN_STUCK_{call}"), "1") };
    pe
}

fn allocate(pe: &Pe) -> Result<()> {
    pe.alloc::<u8>(300 << 20).map(drop)
}

/// The handle is dropped at once, so the next registration unpins the memory.
fn register(pe: &Pe) -> Result<()> {
    let mut memory = vec![0_u8; 64];
    // SAFETY: the vector owns the bytes, and nothing touches them.
    unsafe { pe.register_host_memory(memory.as_mut_ptr(), memory.len(), memory) }.map(drop)
}

const IN_LIBRARY: [&str; 3] = ["allocation", "barrier", "shutdown"];
const IN_DRIVER: [&str; 4] = ["finish", "freeing", "pinning", "unpinning"];

#[test]
#[ignore = "needs g++"]
fn each_wait_inside_the_library_or_driver_ends_in_a_timeout_and_the_process_can_exit() {
    let all = IN_LIBRARY.into_iter().chain(IN_DRIVER).map(String::from).collect();
    let calls = env::var("CALL").map_or(all, |call| vec![call]);
    let body = || {
        let call = env::var("CALL").unwrap();
        let pe = join_and_stick_in(&call);
        let error = match &*call {
            "allocation" => allocate(&pe),
            "freeing" => pe
                .alloc_local::<u8>(1)
                .map(drop)
                .and_then(|()| pe.alloc_local::<u8>(1 << 40).map(drop)),
            "pinning" | "unpinning" => register(&pe).and_then(|()| register(&pe)),
            _ => pe.finish(),
        };
        // The PE that gives up later may have heard from the other by then.
        let error = error.unwrap_err();
        assert!(matches!(error, Error::Timeout { .. } | Error::PeerFailed { .. }), "{error}");
        println!("{error}");
    };
    // The jobs only sleep, so they do that side by side.
    thread::scope(|scope| {
        for call in &calls {
            let prepare = move || {
                let mut machine = machine("5");
                machine.set("CALL", call);
                machine
            };
            let place = if IN_DRIVER.contains(&&**call) { "work on its GPU" } else { "rocshmem's" };
            let check = move |output: &str| assert_mentions(output, &[place, call]);
            scope.spawn(move || on_pes(2, prepare, body, check));
        }
    });
}

/// The library's split would wait for the device, and so for the stream.
#[test]
#[ignore = "needs g++"]
fn a_split_does_not_call_the_library() {
    let body = || {
        let pe = join_and_stick_in("split");
        let team = pe.split_strided(pe.world(), TeamRank(0), 1, 2).unwrap().unwrap();
        assert_eq!(team.members(), [0, 1]);
        pe.finish().unwrap();
    };
    on_pes(2, || machine("60"), body, |_| {});
}

#[test]
#[ignore = "needs g++"]
fn a_streams_failure_ends_a_wait_inside_the_library() {
    on_pes(
        2,
        || {
            let mut machine = machine("100");
            machine.set("SHMEM_COLLECTIVES", "auto");
            machine
        },
        || {
            let (pe, start) = (join_and_stick_in("allocation"), Instant::now());
            let stream = pe.stream().unwrap();
            let (team, is_first) = (pe.world().clone(), pe.rank() == 0);
            thread::spawn(move || {
                thread::sleep(Duration::from_secs(2));
                if is_first { stream.barrier(&team) } else { stream.sync(&team) }
            });
            let error = allocate(&pe).unwrap_err();
            assert!(matches!(error, Error::Mismatch { .. } | Error::PeerFailed { .. }), "{error}");
            assert!(start.elapsed() < Duration::from_secs(50), "{:?}", start.elapsed());
        },
        |_| {},
    );
}

#[test]
#[ignore = "needs g++"]
fn a_pe_that_leaves_while_inside_the_library_is_named_before_the_deadline() {
    on_pes(
        2,
        || machine("100"),
        || {
            let (pe, start) = (join_and_stick_in("allocation"), Instant::now());
            if pe.rank() == 1 {
                thread::spawn(move || allocate(&pe));
                return thread::sleep(Duration::from_secs(2));
            }
            let error = allocate(&pe).unwrap_err();
            assert!(matches!(error, Error::PeerFailed { pe: 1, .. }), "{error}");
            assert!(start.elapsed() < Duration::from_secs(50), "{:?}", start.elapsed());
        },
        |_| {},
    );
}
