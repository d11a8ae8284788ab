//! `anyshmem run`.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;

use crate::launcher::{Job, Launcher, Options};
use crate::{arguments, trace};

#[derive(Debug, clap::Args)]
#[command(mut_arg("n_pes", arguments::pes))]
pub struct Args {
    /// How many PEs to start
    #[arg(short = 'n')]
    n_pes: usize,

    /// Write a timeline of the job, which Perfetto opens, and show where its time went [default: SHMEM_TRACE]
    #[arg(long, value_name = "FILE.json", value_parser = arguments::path())]
    trace: Option<PathBuf>,

    #[command(flatten)]
    options: Options,

    /// The program that each PE runs, and its arguments
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

pub fn main(Args { n_pes, trace, options, mut command }: Args) -> anyhow::Result<ExitCode> {
    let trace = trace::begin(trace)?;
    let env = Vec::from_iter(trace.iter().map(|file| ("SHMEM_TRACE".into(), file.path().into())));
    let job = Job { program: command.remove(0), args: command, env, n_pes };
    let outcome = Launcher::new(options)?.run(&job)?;
    trace.inspect(trace::end);
    Ok(ExitCode::from(outcome.exit_code()))
}
