//! `anyshmem selftest` and `anyshmem bench`, and the mock with processes as PEs.

#![cfg(feature = "mock")]

mod bench;
mod command;
mod processes;
mod under_the_checker;

use std::process::{Command, Stdio};

use tempfile::TempDir;

/// `anyshmem ARGS` on the mock, with `temp` for its files.
fn anyshmem(args: &str, temp: &TempDir) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_anyshmem"));
    command.args(args.split_whitespace()).env_clear();
    command.env("SHMEM_BACKEND", "mock").env("TMPDIR", temp.path());
    // With no home there is no cache, and each PE would compile every kernel for itself.
    command.env("SHMEM_CACHE_DIR", env!("CARGO_TARGET_TMPDIR"));
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

/// A long TMPDIR would make the launcher use another folder.
fn temp() -> TempDir {
    tempfile::tempdir_in("/tmp").unwrap()
}

/// The exit code, stdout and stderr of a command that must leave no file behind.
#[track_caller]
fn complete(command: &mut Command, temp: &TempDir) -> (Option<i32>, String, String) {
    let output = command.output().unwrap();
    assert_eq!(temp.path().read_dir().unwrap().count(), 0);
    let [stdout, stderr] = [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
    (output.status.code(), stdout, stderr)
}
