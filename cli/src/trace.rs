//! `anyshmem trace`, and the launcher's part in `anyshmem run --trace`.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use shmem_api::Settings;
use shmem_api::watch::trace::{self, TraceFile};

use crate::{arguments, say};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// A trace whose job has ended
    #[arg(value_name = "FILE.json", value_parser = arguments::path())]
    file: PathBuf,
}

pub fn main(Args { file }: Args) -> Result<ExitCode> {
    crate::show(&trace::finish(&file)?.with_context(|| format!("{file:?} holds no call"))?)?;
    Ok(ExitCode::SUCCESS)
}

/// Empties the file that the option or the variable names, so that a bad one stops the job before it starts.
pub fn begin(option: Option<PathBuf>) -> Result<Option<TraceFile>> {
    let mut settings = Settings::from_env()?;
    settings.trace = option.or(settings.trace);
    settings.validate()?;
    let file = settings.trace.as_deref().map(TraceFile::at).transpose()?;
    file.iter().try_for_each(TraceFile::begin)?;
    Ok(file)
}

/// Does what PE 0 would have done at the finish, if the job never got there.
pub fn end(file: &TraceFile) {
    if !file.is_closed() {
        match trace::finish(file.path()) {
            Ok(Some(table)) => say(trace::announcement(file.path(), &table).trim_end()),
            Ok(None) => say("the trace is empty, as no PE got as far as a call"),
            Err(error) => say(error),
        }
    }
}
