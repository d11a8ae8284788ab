//! A status and a trace of a job whose streams do not say how far they are.

use std::time::Duration;
use std::{env, fs, thread};

use anyshmem::{Cmp, Pe, ReduceOp, Result, SignalOp};
use serde_json::Value;

use crate::machine::*;

fn traced_machine() -> Machine {
    let mut machine = Machine::with("usual");
    machine.set_path("SHMEM_TRACE", "trace.json");
    machine
}

/// A long call may be written as a beginning and an end, which become one event here.
fn read_trace() -> (String, Vec<Value>) {
    let text = fs::read_to_string(env::var("SHMEM_TRACE").unwrap()).unwrap();
    let mut events = Vec::<Value>::new();
    for event in serde_json::from_str::<Vec<Value>>(&text).unwrap() {
        if event["ph"] != "E" {
            events.push(event);
            continue;
        }
        let is_on_track = |it: &Value| it["pid"] == event["pid"] && it["tid"] == event["tid"];
        let begun = events.iter_mut().rfind(|it| it["ph"] == "B" && is_on_track(it)).expect(&text);
        begun["dur"] = (event["ts"].as_f64().unwrap() - begun["ts"].as_f64().unwrap()).into();
    }
    (text, events)
}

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
    let body = || {
        anyshmem::run(straggle).unwrap();
        if env::var("ANYSHMEM_RANK").unwrap() == "0" {
            let (text, events) = read_trace();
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
    on_pes(2, traced_machine, body, |output| {
        let first = output.lines().find(|line| line.starts_with("The others waited"));
        assert_mentions(first.expect(output), &["for PE 1 "]);
    });
}

fn traced_with(setting: &str, value: &str) -> Machine {
    let mut machine = traced_machine();
    machine.set(setting, value);
    machine
}

fn has_a_table(output: &str) {
    assert_mentions(output, &["time per PE"]);
}

/// The trace must have a stream's signal between the host's calls around it, and `micros` after the stream was made.
fn signal_no_sooner_than(micros: f64) {
    anyshmem::run(|pe| {
        let (ready, stream) = (pe.signal()?, pe.stream()?);
        thread::sleep(Duration::from_millis(100));
        stream.send_signal(&ready, SignalOp::Set(1), 0)?;
        stream.synchronize()?;
        pe.wait_until(&ready, Cmp::Eq(1), Duration::from_secs(30)).map(drop)
    })
    .unwrap();
    let (text, events) = read_trace();
    let time_of = |name: &str, place: &str| {
        let found = events.iter().rfind(|it| it["name"] == name && it["cat"] == place);
        found.and_then(|it| it["ts"].as_f64()).expect(&text)
    };
    let earliest = time_of("signal", "queue").max(time_of("alloc", "host") + micros);
    assert!((earliest..time_of("wait", "host")).contains(&time_of("signal", "stream")), "{text}");
}

#[test]
#[ignore = "needs g++"]
fn a_call_behind_untraced_work_shows_when_it_ran() {
    let prepare = || traced_with("STAND_IN_BUSY_MILLIS", "300");
    on_pes(1, prepare, || signal_no_sooner_than(290_000.0), has_a_table);
}

#[test]
#[ignore = "needs g++"]
fn a_slow_device_clock_is_corrected() {
    let prepare = || traced_with("STAND_IN_STATED_KHZ", "110000");
    on_pes(1, prepare, || signal_no_sooner_than(0.0), has_a_table);
}

#[test]
#[ignore = "needs g++"]
fn a_fast_device_clock_is_corrected() {
    let prepare = || traced_with("STAND_IN_STATED_KHZ", "90000");
    on_pes(1, prepare, || signal_no_sooner_than(0.0), has_a_table);
}
