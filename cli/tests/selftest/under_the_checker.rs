//! `anyshmem selftest --backend check`.

use std::process::Command;

#[test]
fn the_suite_is_clean_under_the_checker() {
    let mut command = Command::new(env!("CARGO_BIN_EXE_anyshmem"));
    command.args(["selftest", "--backend", "check", "-n", "3"]).env_remove("SHMEM_SEED");
    let output = command.output().unwrap();
    let stdout = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success(), "{stdout}{}", String::from_utf8_lossy(&output.stderr));
    assert_eq!(stdout.lines().filter(|line| line.starts_with("SHMEM_SEED=")).count(), 4);
    let judged =
        |line: &str| line.starts_with("ok") && line.ends_with("misses_a_collective_is_named");
    assert!(stdout.lines().any(judged), "{stdout}");
}
