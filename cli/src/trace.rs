//! `anyshmem trace`, and the launcher's part in `anyshmem run --trace`.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, anyhow, ensure};
use shmem_api::watch::trace::{self, TraceFile};
use shmem_api::{Error, Settings};

use crate::{arguments, say};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// A trace whose job has ended
    #[arg(value_name = "FILE.json", value_parser = arguments::path())]
    file: PathBuf,
}

/// The library speaks of its variable, which whoever typed the path may not know of.
fn refuse(path: &Path, error: Error) -> anyhow::Error {
    match error {
        Error::Setting { expected, .. } => {
            anyhow!("the trace cannot be {path:?}: expected {expected}")
        }
        error => error.into(),
    }
}

pub fn main(Args { file }: Args) -> Result<ExitCode> {
    let table = trace::finish(&file).map_err(|error| refuse(&file, error))?;
    crate::show(&table.with_context(|| format!("{file:?} holds no call"))?)?;
    Ok(ExitCode::SUCCESS)
}

/// Empties the file that the option or the variable names, so that a bad one stops the job before it starts.
pub fn begin(option: Option<PathBuf>) -> Result<Option<TraceFile>> {
    let mut settings = Settings::from_env()?;
    settings.trace = option.or(settings.trace);
    let Some(path) = &settings.trace else { return Ok(None) };
    let file = settings.validate().and_then(|()| TraceFile::at(path));
    let file = file.map_err(|error| refuse(path, error))?;
    let whole = file.path();
    ensure!(
        whole.to_str().is_some_and(|text| !text.contains('$')),
        "the trace cannot be {whole:?}, which SHMEM_TRACE cannot pass on; use a path of UTF-8 with no `$`"
    );
    file.begin().map(|()| Some(file)).map_err(|error| refuse(path, error))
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
