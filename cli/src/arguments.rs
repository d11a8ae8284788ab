//! The command line, as people who know other launchers type it.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::builder::{PathBufValueParser, RangedU64ValueParser, TypedValueParser};
use clap::{Arg, Parser};
use shmem_api::internal::variables::expanded;

use crate::launcher::MAX_PES;

/// What mpirun, srun and torchrun call `--pes`.
const PES_ALIASES: [&str; 6] = ["n", "np", "ntasks", "nproc", "nproc-per-node", "nproc_per_node"];

// For a command that can also be one rank of a launcher's job.
#[derive(Debug, clap::Args)]
#[command(mut_arg("n_pes", pes))]
pub struct JobSize {
    /// How many PEs to start [default: 2, or all of the launcher's job that this is a rank of]
    #[arg(short = 'n')]
    pub n_pes: Option<usize>,
}

/// Gives a command's `-n` its other names and its range.
pub fn pes(argument: Arg) -> Arg {
    let range = RangedU64ValueParser::<usize>::new().range(1..=MAX_PES as u64);
    let named = argument.long("pes").aliases(PES_ALIASES).value_name("N");
    named.allow_negative_numbers(true).value_parser(range)
}

/// A shell leaves the `~` in `--flag=~/file`.
pub fn path() -> impl TypedValueParser<Value = PathBuf> {
    PathBufValueParser::new().map(|path| expanded(&path))
}

/// clap takes mpirun's `-np` for `-n p`. That never parses, unlike an `-np` among a program's arguments.
pub fn parse<T: Parser>() -> T {
    let mut words: Vec<OsString> = std::env::args_os().collect();
    T::try_parse_from(&words).unwrap_or_else(|_| {
        let respell = |word: &OsString| Some(format!("-n{}", word.to_str()?.strip_prefix("-np")?));
        if let Some((ours, word)) = words.iter_mut().find_map(|it| Some((respell(it)?, it))) {
            *word = ours.into();
        }
        T::parse_from(words)
    })
}
