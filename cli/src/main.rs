//! The `anyshmem` command.

mod arguments;
mod bench;
mod info;
mod launcher;
mod run;
mod selftest;
mod setup;
mod status;
mod trace;

use std::fmt::Display;
use std::io::{ErrorKind, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;

/// Launches, inspects and tests symmetric-memory (SHMEM) jobs.
#[derive(Debug, Parser)]
#[command(name = "anyshmem", version)]
enum Command {
    /// Start a program as several PEs on this host
    Run(run::Args),
    /// Show where the PEs of running jobs are, and whom they wait for
    Status(status::Args),
    /// Complete the trace of a job that was killed, and show its table
    Trace(trace::Args),
    /// Show the GPUs, the launcher, and each backend with what it supports or why it is unusable
    Info(info::Args),
    /// Time operations, and check their results
    Bench(bench::Args),
    /// Run the conformance suite on a backend
    Selftest(selftest::Args),
    /// Prepare a vendor's library for its backend
    #[command(subcommand)]
    Setup(setup::Backend),
    /// Be one PE of a selftest
    #[command(hide = true)]
    SelftestPe { pipe: PathBuf, job: shmem_conformance::Job },
    /// Gather the verdicts of a selftest under another launcher
    #[command(hide = true)]
    SelftestGather { output: PathBuf },
    /// Clean up after a launcher that was killed
    #[command(hide = true)]
    Guard { folder: PathBuf },
}

fn main() -> ExitCode {
    let result = match arguments::parse() {
        Command::Run(args) => run::main(args),
        Command::Status(args) => status::main(args),
        Command::Trace(args) => trace::main(args),
        Command::Info(args) => info::main(args),
        Command::Bench(args) => bench::main(args),
        Command::Selftest(args) => selftest::main(args),
        Command::SelftestPe { pipe, job } => selftest::work(&pipe, &job),
        Command::Setup(backend) => setup::main(backend),
        Command::SelftestGather { output } => selftest::gather(&output),
        Command::Guard { folder } => launcher::guard(&folder),
    };
    result.unwrap_or_else(|error| {
        say(format_args!("{error:#}"));
        ExitCode::FAILURE
    })
}

/// Writes one line to stderr, in one piece. Unlike `eprintln!`, it survives a closed stderr.
fn say(message: impl Display) {
    let _ = std::io::stderr().write_all(format!("anyshmem: {message}\n").as_bytes());
}

/// Writes to stdout. A reader that has gone, as `head` does, is no error.
fn show(text: &str) -> std::io::Result<()> {
    match std::io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        written => written,
    }
}
