use std::os::unix::process::CommandExt;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process_group};

use crate::sandbox::{Sandbox, eventually, signal};

/// Ignores SIGTERM, and has one child that left its session and one that dropped its variables.
const STUBBORN: &str = "trap '' TERM
    setsid sleep 600 & note session$R $!
    (env -i sleep 600 & note bare$R $!)
    note $R $$
    ";

/// Does what `Launch::blame` does for a failure of PE 1.
const BLAME_PE_1: &str = "ln -s 1 $ANYSHMEM_JOB_FOLDER/culprit";

#[test]
fn the_first_failure_ends_even_stubborn_pes_within_two_seconds() {
    let sandbox = Sandbox::new();
    let script = format!("{STUBBORN} [ $R = 1 ] || exec sleep 600; await go; exit 7");
    let launcher = sandbox.script("-n 3", &script).spawn().unwrap();
    sandbox.wait_for(&["pid.0", "pid.1", "pid.2"]);
    std::fs::write(sandbox.path("go"), "").unwrap();
    let start = Instant::now();
    let ended = sandbox.finish(launcher);
    assert!(start.elapsed() < Duration::from_secs(2), "{:?}", start.elapsed());
    assert_eq!((ended.code, &*ended.stderr), (Some(7), "anyshmem: PE 1 exited with status 7\n"));
}

#[test]
fn a_killed_pe_gives_128_plus_its_signal_and_the_others_hear_before_any_signal() {
    let sandbox = Sandbox::new();
    let script = "[ $R = 1 ] && await 0 && kill -KILL $$
        touch 0; until readlink $ANYSHMEM_JOB_FOLDER/ending; do sleep 0.01; done; exit 1";
    let ended = sandbox.complete(&mut sandbox.script("-n 2", script));
    ended.assert(137, "anyshmem: PE 1 was killed by SIGKILL");
    assert_eq!(ended.stdout, b"1:it was killed by SIGKILL\n");
}

#[test]
fn a_reported_culprit_is_named_even_if_it_exits_later_or_never() {
    let sandbox = Sandbox::new();
    let culprit_does = |rest| {
        let script = format!(
            "[ $R = 0 ] && await 1 && {BLAME_PE_1} && exit 5
             touch 1; until [ -L $ANYSHMEM_JOB_FOLDER/ending ]; do sleep 0.01; done; {rest}"
        );
        sandbox.complete(&mut sandbox.script("-n 2", &script))
    };
    culprit_does("exit 101").assert(101, "anyshmem: PE 1 exited with status 101");
    culprit_does("sleep 2; exit 3").assert(3, "anyshmem: PE 1 exited with status 3");
    culprit_does("exit 0").assert(5, "anyshmem: PE 1 exited with status 0 while");
    culprit_does("exec sleep 600").assert(5, "anyshmem: PE 1 failed or hung, according to PE 0");
}

#[test]
fn a_pe_that_was_only_accused_is_not_waited_for() {
    let sandbox = Sandbox::new();
    let script = "[ $R = 1 ] && sleep 3 && exit 3
        cd $ANYSHMEM_JOB_FOLDER; ln -s 1 accused-by.0; ln -s 0 culprit; exit 5";
    let ended = sandbox.complete(&mut sandbox.script("-n 2", script));
    ended.assert(5, "anyshmem: PE 1 failed or hung, according to PE 0");
}

#[test]
fn a_report_alone_does_not_fail_the_job() {
    let sandbox = Sandbox::new();
    assert_eq!(sandbox.complete(&mut sandbox.script("-n 1", BLAME_PE_1)).code, Some(0));
}

#[test]
fn a_pe_that_exits_with_0_while_it_is_needed_fails_the_job() {
    let sandbox = Sandbox::new();
    let script = "[ $R = 0 ] && exec sleep 600; ln -s yes $ANYSHMEM_JOB_FOLDER/needed.1";
    let ended = sandbox.complete(&mut sandbox.script("-n 2", script));
    ended.assert(1, "anyshmem: PE 1 exited with status 0 while");
}

#[test]
fn a_job_that_succeeds_leaves_no_child_behind() {
    let sandbox = Sandbox::new();
    assert_eq!(sandbox.complete(&mut sandbox.script("-n 2", STUBBORN)).code, Some(0));
}

#[test]
fn ctrl_c_and_sigterm_end_the_job() {
    for (sent, code, name) in [(Signal::INT, 130, "SIGINT"), (Signal::TERM, 143, "SIGTERM")] {
        let sandbox = Sandbox::new();
        let script = format!("{STUBBORN} exec sleep 600");
        let launcher = sandbox.script("-n 2", &script).process_group(0).spawn().unwrap();
        sandbox.wait_for(&["pid.0", "pid.1"]);
        kill_process_group(Pid::from_child(&launcher), sent).unwrap();
        sandbox.finish(launcher).assert(code, name);
    }
}

#[test]
fn killing_the_launchers_whole_group_leaves_nothing() {
    let sandbox = Sandbox::new();
    let script = format!("{STUBBORN} exec sleep 600");
    let mut launcher = sandbox.script("-n 2", &script).process_group(0).spawn().unwrap();
    sandbox.wait_for(&["pid.0", "pid.1"]);
    assert_eq!(sandbox.leftovers().len(), 7, "six processes and a folder");
    kill_process_group(Pid::from_child(&launcher), Signal::KILL).unwrap();
    launcher.wait().unwrap();
    eventually("the clean-up", || sandbox.leftovers().is_empty());
}

#[test]
fn ctrl_z_pauses_the_pes_and_user_signals_reach_them() {
    let sandbox = Sandbox::new();
    let script = "trap 'echo saved; exit' USR1; sleep 600 & note $R $$; wait";
    let launcher = sandbox.script("-n 2", &format!("{script}; exit 9")).spawn().unwrap();
    std::fs::write(sandbox.path("launcher"), launcher.id().to_string()).unwrap();
    sandbox.wait_for(&["pid.0", "pid.1"]);
    signal(&launcher, Signal::TSTP);
    let is_paused = |name| sandbox.state(name) == Some('T');
    eventually("a pause", || ["pid.0", "pid.1", "launcher"].into_iter().all(is_paused));
    signal(&launcher, Signal::CONT);
    signal(&launcher, Signal::USR1);
    assert_eq!(sandbox.finish(launcher).stdout, b"saved\nsaved\n");
}
