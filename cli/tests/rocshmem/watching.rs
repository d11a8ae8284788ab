//! A status and a trace of a job whose streams do not say how far they are.

use std::time::Duration;
use std::{env, fs, thread};

use anyshmem::{Cmp, Pe, ReduceOp, Result, SignalOp};
use serde_json::Value;

use crate::machine::*;

/// PE 0's stream spins in a kernel until PE 1, which has queued nothing, has seen that in the status.
fn straggle(pe: &Pe) -> Result<()> {
    let (values, ready, stream) = (pe.alloc::<f32>(256)?, pe.signal()?, pe.stream()?);
    let await_status = |parts: &[&str]| {
        let status = || {
            Vec::from_iter(
                shmem_api::watch::status::jobs()
                    .iter()
                    .filter(|job| job.processes().any(|it| it == std::process::id()))
                    .map(ToString::to_string),
            )
            .concat()
        };
        for _ in 0..300 {
            thread::sleep(Duration::from_millis(100));
            if parts.iter().all(|part| status().contains(part)) {
                return;
            }
        }
        panic!("{parts:?} never showed in {}", status());
    };
    if pe.rank() == 1 {
        await_status(&["PE 1 is behind", "has queued all_reduce at", "waits for PE 1"]);
    }
    stream.all_reduce(pe.world(), &values, &values, ReduceOp::Sum)?;
    if pe.rank() == 1 {
        stream.synchronize()?;
        await_status(&["PE 1 may be behind", "has queued wait at", "until the signal (made at"]);
        stream.send_signal(&ready, SignalOp::Set(1), 0)?;
        stream.wait_until(&ready, Cmp::Eq(1))?;
    } else {
        stream.wait_until(&ready, Cmp::Eq(1))?;
        // A capture must come to no harm, and its calls have no times of their own.
        let graph = stream.capture(|stream| stream.fill(&values, 1.0))?;
        stream.replay(&graph)?;
        stream.synchronize()?;
    }
    stream.sync(pe.world())?;
    if pe.rank() == 0 {
        // PE 1 has queued the sync too, but behind its wait.
        await_status(&["PE 1 is behind", "has queued sync at", "has 1 more queued behind it"]);
        pe.send_signal(&ready, SignalOp::Set(1), 1)?;
    }
    stream.synchronize()
}

#[test]
#[ignore = "needs g++"]
fn a_spinning_kernel_shows_in_the_status_and_a_trace_has_the_devices_times() {
    let prepare = || {
        let mut machine = Machine::with("usual");
        machine.set_path("SHMEM_TRACE", "trace.json");
        machine
    };
    let body = || {
        anyshmem::run(straggle).unwrap();
        if env::var("ANYSHMEM_RANK").unwrap() == "0" {
            let text = fs::read_to_string(env::var("SHMEM_TRACE").unwrap()).unwrap();
            let events: Vec<Value> = serde_json::from_str(&text).unwrap();
            let on_stream =
                Vec::from_iter(events.iter().filter(|it| it["cat"] == "stream" && it["pid"] == 0));
            assert_eq!(
                Vec::from_iter(on_stream.iter().map(|it| &it["name"])),
                ["all_reduce", "wait", "graph", "sync"]
            );
            assert_eq!(on_stream[0]["args"]["algorithm"], "one-shot-push");
            assert!(on_stream[..2].iter().all(|it| it["dur"].as_f64() > Some(50_000.0)), "{text}");
            assert_eq!(events.iter().filter(|it| it["ph"] == "f").count(), 2, "{text}");
        }
    };
    on_pes(2, prepare, body, |output| {
        let first = output.lines().find(|line| line.starts_with("The others waited"));
        assert_mentions(first.expect(output), &["for PE 1 "]);
    });
}
