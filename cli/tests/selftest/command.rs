//! What `anyshmem selftest` prints, and how it deals with PEs that crash or hang.

use std::fs;
use std::io::{BufRead, BufReader, Read};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};

use crate::{anyshmem, complete, temp};

fn selftest(args: &str) -> (Option<i32>, String, String) {
    let temp = temp();
    complete(&mut anyshmem(&format!("selftest {args}"), &temp), &temp)
}

fn lines_with<'a>(stdout: &'a str, start: &str) -> Vec<&'a str> {
    stdout.lines().filter(|line| line.starts_with(start)).collect()
}

#[test]
fn the_mock_passes_as_processes_with_a_line_for_each_case() {
    let (code, stdout, stderr) = selftest("--backend Mock -n 3");
    assert_eq!((code, &*stderr), (Some(0), ""), "{stdout}");
    assert!(stdout.starts_with("testing mock on Cpu with -n 3 "), "{stdout}");
    let (passed, skipped) = (lines_with(&stdout, "ok "), lines_with(&stdout, "skip "));
    let summary = format!("{} passed, 0 failed, {} skipped", passed.len(), skipped.len());
    assert_eq!(stdout.lines().last(), Some(&*summary));
    // This machine may have no C++ compiler, which the kernels' own tests announce; CI has one.
    let is_excused =
        |line: &&str| line.ends_with("kernel is missing") && std::env::var_os("CI").is_none();
    assert!(skipped.iter().all(is_excused), "{skipped:#?}");
    let rest = selftest("--list").1.lines().count() - passed.len() - skipped.len();
    assert!(stdout.contains(&format!("that --full adds: {rest}\n")), "{stdout}");
}

#[test]
fn filters_pick_cases_and_full_adds_more() {
    let summary = |args: &str| selftest(args).1.lines().last().unwrap().to_owned();
    let filters = "different_roots_are one_compare_swap";
    assert!(selftest(filters).1.ends_with("--full adds: 1\n1 passed, 0 failed, 0 skipped\n"));
    assert_eq!(summary(&format!("--full --no-mps {filters}")), "2 passed, 0 failed, 0 skipped");
    let (code, _, stderr) = selftest("different_roots");
    assert!(code == Some(1) && stderr.contains("need --full"), "{stderr}");
    assert!(selftest(&format!("--full -n 1 {filters}")).1.contains("are_named: needs 2 PEs"));
}

#[test]
fn the_users_own_limits_fail_no_case() {
    let temp = temp();
    let mut command = anyshmem("selftest megabytes_are_moved teams::", &temp);
    command.env("SHMEM_SYMMETRIC_SIZE", "64K").env("SHMEM_MAX_TEAMS", "2");
    let (code, stdout, _) = complete(&mut command, &temp);
    assert!(code == Some(0) && stdout.ends_with(" 0 failed, 1 skipped\n"), "{stdout}");
    assert!(
        lines_with(&stdout, "skip ")[0].contains("16777216 by SHMEM_SYMMETRIC_SIZE"),
        "{stdout}"
    );
}

#[test]
fn bad_arguments_and_settings_are_refused_by_name() {
    for (args, words) in [("atomic nonsense", "no case has \"nonsense\""), ("-n 0", "1..=1024")] {
        let (code, stdout, stderr) = selftest(args);
        assert!(code != Some(0) && stdout.is_empty() && stderr.contains(words), "{stderr}");
    }
    let temp = temp();
    let (code, _, stderr) =
        complete(anyshmem("selftest", &temp).env("SHMEM_TIMEOUT", "soon"), &temp);
    assert!(code == Some(1) && stderr.contains("SHMEM_TIMEOUT=\"soon\""), "{stderr}");
}

#[test]
fn a_backend_that_cannot_start_is_one_failure() {
    let (code, stdout, _) = selftest("--backend nonesuch");
    assert!(stdout.contains("there is no backend called \"nonesuch\""), "{stdout}");
    assert_eq!((code, stdout.lines().last()), (Some(1), Some("0 passed, 1 failed, 0 skipped")));
}

/// The PEs of the selftest with this process id.
fn pes_of(selftest: u32) -> Vec<Pid> {
    let mark = format!("\0selftest-pe\0/proc/{selftest}/fd/");
    let pid = |entry: fs::DirEntry| {
        let command = fs::read_to_string(entry.path().join("cmdline")).ok()?;
        Pid::from_raw(entry.file_name().to_str()?.parse().ok()?).filter(|_| command.contains(&mark))
    };
    fs::read_dir("/proc").unwrap().flatten().filter_map(pid).collect()
}

fn cpu_ticks(process: Pid) -> u64 {
    let stat = fs::read_to_string(format!("/proc/{}/stat", process.as_raw_pid())).unwrap();
    let user_and_system = stat.rsplit(") ").next().unwrap().split(' ').skip(11).take(2);
    user_and_system.map(|ticks| ticks.parse::<u64>().unwrap()).sum()
}

/// Calls `disturb` with the selftest and its PEs during a case that lasts for many seconds, and gives
/// the rest of the log.
fn disturbed(args: &str, timeout: &str, disturb: impl FnOnce(Pid, Vec<Pid>)) -> String {
    let temp = temp();
    let mut command = anyshmem(&format!("selftest {args}"), &temp);
    let mut child = command.env("SHMEM_TIMEOUT", timeout).spawn().unwrap();
    let (mut stdout, mut log) = (BufReader::new(child.stdout.take().unwrap()), String::new());
    while !log.contains("\nok ") {
        assert_ne!(stdout.read_line(&mut log).unwrap(), 0, "{log}");
    }
    // The line comes between two cases. A PE that has computed for a while since is inside the second.
    let pes = pes_of(child.id());
    for &pe in &pes {
        let (before, start) = (cpu_ticks(pe), Instant::now());
        while cpu_ticks(pe) < before + 3 {
            assert!(start.elapsed() < Duration::from_secs(60), "PE {pe:?} does not compute");
            std::thread::sleep(Duration::from_millis(2));
        }
    }
    disturb(Pid::from_child(&child), pes);
    stdout.read_to_string(&mut log).unwrap();
    assert_eq!(child.wait().unwrap().code(), Some(1), "{log}");
    assert_eq!((pes_of(child.id()), temp.path().read_dir().unwrap().count()), (vec![], 0));
    log
}

/// A quick case, one that takes far longer than any test waits, and another quick one.
const AROUND_A_LONG_CASE: &str =
    "-n 8 --full one_compare_swap every_type_and_operator_works_at_every_size rows_are_put_and_got";

#[test]
fn a_crash_fails_its_case_and_the_rest_run_in_a_new_job() {
    let log =
        disturbed(AROUND_A_LONG_CASE, "60", |_, pes| kill_process(pes[3], Signal::KILL).unwrap());
    let failures = lines_with(&log, "FAIL");
    assert!(failures[0].contains("at_every_size") && failures[0].contains("SIGKILL"), "{log}");
    assert!(log.ends_with("\n2 passed, 1 failed, 0 skipped\n"), "{log}");
}

#[test]
fn ctrl_c_ends_the_run_and_says_what_was_left() {
    let log = disturbed(AROUND_A_LONG_CASE, "60", |it, _| kill_process(it, Signal::INT).unwrap());
    assert!(log.contains("SIGINT") && log.contains("cases not run"), "{log}");
    assert!(log.ends_with("\n1 passed, 1 failed, 0 skipped\n"), "{log}");
}

#[test]
fn a_pe_that_is_stuck_outside_any_wait_is_killed() {
    // With one PE no wait lasts at all, so the timeout only sets the watchdog.
    let args = "-n 1 --full one_compare_swap every_type_and_operator_works_at_every_size";
    let log = disturbed(args, "50ms", |_, pes| kill_process(pes[0], Signal::STOP).unwrap());
    assert!(
        log.contains("stuck for 3s") && log.ends_with("1 passed, 1 failed, 0 skipped\n"),
        "{log}"
    );
}
