//! `anyshmem run`.

use std::ffi::OsString;
use std::process::ExitCode;

use crate::arguments;
use crate::launcher::{Job, Launcher, Options};

#[derive(Debug, clap::Args)]
#[command(mut_arg("n_pes", arguments::pes))]
pub struct Args {
    /// How many PEs to start
    #[arg(short = 'n')]
    n_pes: usize,

    #[command(flatten)]
    options: Options,

    /// The program that each PE runs, and its arguments
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

pub fn main(Args { n_pes, options, mut command }: Args) -> anyhow::Result<ExitCode> {
    let job = Job { program: command.remove(0), args: command, env: Vec::new(), n_pes };
    Ok(ExitCode::from(Launcher::new(options)?.run(&job)?.exit_code()))
}
