//! `anyshmem status` and traces, on jobs with a planted hang or straggler.

use std::thread::{self, sleep};
use std::time::Duration;

use anyshmem::{Cmp, Pe, ReduceOp, Result, SignalOp, TeamRank, dynamic};
use libtest_mimic::Trial;
use serde_json::Value;

use crate::failures::side_by_side;
use crate::job::{Ended, run};

const FOREVER: Duration = Duration::from_secs(600);
const ROUNDS: u64 = 4;
const ODD_LINE: &str = "\u{1b}[2J\"},\n</script>.py:1";

pub fn trials() -> Vec<Trial> {
    Vec::from(crate::trials! {
        the_status_names_the_pe_that_is_behind,
        a_long_wait_prints_the_status_once_and_a_timeout_names_the_signals_line,
        a_trace_has_each_call_its_arrows_and_its_straggler,
        a_killed_job_leaves_a_trace_that_shows_where_it_hung,
        the_checker_writes_the_schedule_that_fails,
        a_profiler_gets_a_range_around_each_call,
        a_bad_trace_file_or_process_is_refused_and_a_lost_one_ends_only_the_trace,
    })
}

/// Each call that the tests look for stands for a line of another program, so that they need not count ours.
fn at<T>(line: &'static str, call: impl FnOnce() -> T) -> T {
    let _line = dynamic::on_behalf_of(line);
    call()
}

pub fn program(pe: &Pe, name: &str) -> Result<()> {
    let (me, stream, world) = (pe.rank(), pe.stream()?, pe.world());
    let (values, flags) = (at("values:1", || pe.alloc::<f32>(256))?, pe.signals(1)?.get(0)?);
    let ready = at("ready:2", || pe.signals(4))?.get(2)?;
    let sum = || at("sum:3", || stream.all_reduce(world, &values, &values, ReduceOp::Sum));
    let wait = |count| at("wait:4", || stream.wait_until(&ready, Cmp::Ge(count)));
    let signal = || stream.send_signal(&ready, SignalOp::Add(1), (me + 1) % pe.n_pes());
    sum()?;
    signal()?;
    wait(1)?;
    stream.synchronize()?;
    pe.barrier(world)?;
    match name {
        "absent" if me == 2 => sleep(FOREVER),
        "stopped" if me == 2 => {
            rustix::process::kill_process(rustix::process::getpid(), rustix::process::Signal::STOP)
                .unwrap();
        }
        "absent" | "stopped" => sum()?,
        "circle" => wait(2).and_then(|()| signal())?,
        "unsent" if me == 1 => stream.wait_until(&flags, Cmp::Eq(7)).and_then(|()| sum())?,
        "unsent" => sum()?,
        "message" if me == 0 => stream.recv(world, &values, TeamRank(3))?,
        "message" => sleep(FOREVER),
        "straggler" => (2..2 + ROUNDS).try_for_each(|round| {
            if me == 2 {
                thread::sleep(Duration::from_millis(40));
            }
            at(ODD_LINE, signal)?;
            wait(round).and_then(|()| sum()).and_then(|()| stream.synchronize())
        })?,
        _ => panic!("there is no program {name}"),
    }
    at("sync:5", || stream.synchronize())
}

/// Starts a job, and shows its status once that has `mark` and stays the same.
fn status_of(start: &str, mark: &str) -> Ended {
    run(&format!(
        "{start} >/dev/null 2>&1 & job=$!
         until now=$(anyshmem status $job 2>&1 | sed 1d); [ \"$now\" = \"$last\" ] && echo \"$now\" | grep -q '{mark}'
         do last=$now; sleep 0.1; done
         echo \"$now\"; kill -KILL $(echo \"$now\" | sed -n 's/.*process \\([0-9]*\\)), stopped/\\1/p') 2>/dev/null
         kill $job; wait $job; true"
    ))
}

#[track_caller]
fn assert_has(text: &str, parts: &[&str]) {
    let words = text.split_whitespace().collect::<Vec<_>>().join(" ");
    for part in parts {
        assert!(words.contains(part), "{part:?} is not in\n{text}");
    }
}

fn the_status_names_the_pe_that_is_behind() {
    const IN_SUM: &str = "stream 0 is in all_reduce at sum:3 collective 2 of PEs 0-3, 1024 bytes into the \
                          buffer (made at values:1) waits for PE";
    let launched = "anyshmem run -n 4 -- $PE watched";
    let cases: [(_, _, _, &[&str]); 5] = [
        (
            "SHMEM_PES=4 $PE watched",
            "absent",
            "^PEs 0, 1, 3$",
            &["PE 2 is behind.", "is outside anyshmem after barrier", IN_SUM],
        ),
        (
            launched,
            "stopped",
            "^PEs 0, 1, 3$",
            &["PE 2 is behind.", "), stopped", "is in synchronize at sync:5"],
        ),
        (
            launched,
            "circle",
            "^PEs 0-3$",
            &[
                "PEs 0-3 wait for each other.",
                "until the signal (element 2 of those made at ready:2) is >= 2 earlier updates came from PEs 0-3",
            ],
        ),
        (
            launched,
            "unsent",
            "^PEs 0, 2, 3$",
            &["PE 1 is behind.", "is == 7 no PE has sent it lately has 1 more queued", IN_SUM],
        ),
        (
            launched,
            "message",
            "^PEs 1-3$",
            &["PE 3 is behind.", "is in recv at", "1024 bytes waits for PE 3"],
        ),
    ];
    side_by_side(cases, |(start, name, mark, parts)| {
        assert_has(&status_of(&format!("{start} {name}"), mark).stdout, parts);
    });
}

fn a_long_wait_prints_the_status_once_and_a_timeout_names_the_signals_line() {
    let ended = run(
        "SHMEM_STATUS_AFTER=100ms SHMEM_TIMEOUT=1800ms anyshmem run -n 4 -- $PE watched circle",
    );
    assert_eq!(ended.stderr.matches("PEs 0-3 wait for each other.").count(), 1, "{ended}");
    let errors = Vec::from_iter(ended.stderr.lines().filter(|line| line.contains("Error: ")));
    assert_eq!(errors.len(), 4, "{ended}");
    for error in errors {
        assert_has(error, &["(element 2 of those made at ready:2) becoming >= 2"]);
    }
}

fn events_in(text: &str) -> Vec<Value> {
    serde_json::from_str(text).unwrap_or_else(|error| panic!("{error} in\n{text}"))
}

fn a_trace_has_each_call_its_arrows_and_its_straggler() {
    let starts = ["anyshmem run -n 4 --trace t.json --", "SHMEM_PES=4 SHMEM_TRACE=t.json"];
    side_by_side(starts, |start| {
        let ended =
            run(&format!("{start} $PE watched straggler && stat -c %a t.json >&2 && cat t.json"));
        let events = events_in(&ended.stdout);
        let (_, verdict) = ended.stderr.split_once("The others waited").unwrap();
        assert_has(verdict.lines().next().unwrap(), &["for PE 2 ", "The longest wait took "]);
        assert!(
            ended.stderr.matches("GB/s").count() == 1 && ended.stderr.ends_with("\n600\n"),
            "{ended}"
        );

        let starts = |name: &'static str, pid: u64| {
            let is_start = |it: &&Value| it["cat"] == "stream" && it["ph"] != "E";
            Vec::from_iter(
                events.iter().filter(is_start).filter(|it| it["name"] == name && it["pid"] == pid),
            )
        };
        for pe in 0..4 {
            assert!(
                events.iter().any(|it| it["pid"] == pe && it["args"]["name"] == format!("PE {pe}"))
            );
            let sums = starts("all_reduce", pe);
            assert_eq!(sums.len() as u64, 1 + ROUNDS);
            let args = &sums[1]["args"];
            let found = [&args["bytes"], &args["team"], &args["line"], &args["made_at"]]
                .map(Value::to_string);
            assert_eq!(found, ["1024", "\"0-3\"", "\"sum:3\"", "\"values:1\""]);
            assert_eq!(starts("signal", pe)[1]["args"]["line"], ODD_LINE);
        }
        let ends = |ph: &'static str| Vec::from_iter(events.iter().filter(|it| it["ph"] == ph));
        assert_eq!(ends("s").len() as u64, 4 * (1 + ROUNDS));
        for (from, to) in ends("s").into_iter().zip(ends("f")) {
            assert_eq!(
                (&from["id"], (from["pid"].as_u64().unwrap() + 1) % 4),
                (&to["id"], to["pid"].as_u64().unwrap())
            );
            assert!(from["ts"].as_f64() <= to["ts"].as_f64());
        }
    });
}

fn a_killed_job_leaves_a_trace_that_shows_where_it_hung() {
    let ended = run(r#"SHMEM_PES=4 SHMEM_TRACE=t.json $PE watched absent & job=$!
        until [ "$(grep -sc '"all_reduce","ph":"B"' t.json)" = 3 ]; do sleep 0.05; done
        kill -KILL $job; wait $job; cat t.json; printf '{"name":"cut sh' >> t.json
        anyshmem trace t.json >&2; echo ====; cat t.json"#);
    let (as_left, completed) = ended.stdout.split_once("====").unwrap();
    let as_left = events_in(&format!("{}]", as_left.rsplit_once(",\n").unwrap().0));
    assert!(as_left.len() > 40 && events_in(completed).starts_with(&as_left), "{ended}");
    assert_has(
        &ended.stderr,
        &["PEs 0, 1, 3 never left all_reduce at sum:3. PE 2 never entered it."],
    );
}

fn the_checker_writes_the_schedule_that_fails() {
    let checked = "SHMEM_BACKEND=check SHMEM_PES=4 SHMEM_TRACE=t.json $PE";
    let ended = run(&format!(
        "{checked} sum >&2 && ! test -e t.json && ! {checked} watched circle && cat t.json"
    ));
    let events = events_in(&ended.stdout);
    let count = |ph: &str, name: &str| {
        events.iter().filter(|it| it["ph"] == ph && it["name"] == name).count()
    };
    // Each PE has queued two signals, of which one was sent and has landed.
    assert_eq!(
        [count("B", "wait"), count("f", "signal"), count("X", "signal")],
        [4, 4, 4 * 4],
        "{ended}"
    );
    let report = events.iter().find(|it| it["name"] == "report").unwrap();
    assert_has(report["args"]["text"].as_str().unwrap(), &["deadlock", "SHMEM_SEED=0"]);
}

fn a_profiler_gets_a_range_around_each_call() {
    if crate::compiler::is_missing() {
        return;
    }
    let vendors = [
        ("nvtx", "libnvToolsExt.so.1", "NVTX_INJECTION64_PATH"),
        ("roctx", "libroctx64.so.4", "ROCPROF_MARKER_API_TRACE"),
    ];
    side_by_side(vendors, |(vendor, library, variable)| {
        let ended = run(&format!(
            r#"echo 'extern "C" {{ int puts(const char*); int {vendor}RangePushA(const char* name) {{ return puts(name); }}
                     int {vendor}RangePop() {{ return puts("pop"); }} }}' | c++ -x c++ -shared -fPIC -o {library} -
               export LD_LIBRARY_PATH=$PWD SHMEM_PES=1; $PE sum >&2 && {variable}=profiler $PE sum"#
        ));
        assert_has(&ended.stdout, &["anyshmem::all_reduce pop anyshmem::synchronize pop"]);
        assert_eq!(ended.stdout.matches("anyshmem::").count(), ended.stdout.matches("pop").count());
        assert!(!ended.stderr.contains("pop"), "{ended}");
    });
}

fn a_bad_trace_file_or_process_is_refused_and_a_lost_one_ends_only_the_trace() {
    for (script, part) in [
        ("anyshmem run -n 1 --trace python train.py", "a file whose name ends in .json"),
        ("anyshmem run -n 1 --trace no/t.json true", "the trace cannot be \"no/t.json\""),
        ("SHMEM_TRACE=no/t.json $PE sum", "No such file or directory"),
        ("echo '[]' > mine.json; anyshmem trace mine.json", "anyshmem did not write this one"),
        ("mkfifo t.json; anyshmem trace t.json", "it is not a plain file"),
        ("anyshmem run -n 1 --trace 'a$.json' true", "with no `$`"),
        (
            "echo {} > mine.json; anyshmem run -n 1 --trace mine.json true; ! grep -qx {} mine.json",
            "anyshmem did not write this one",
        ),
        ("anyshmem status $$", "this user has no job on this host in or below process"),
    ] {
        run(script).failed(&[part]);
    }
    let ended = run("SHMEM_PES=4 SHMEM_TRACE=t.json $PE watched straggler & job=$!
        until rm t.json 2>/dev/null; do sleep 0.01; done; wait $job");
    assert!(ended.code == 0 && ended.stderr.contains("traces no more"), "{ended}");
}
