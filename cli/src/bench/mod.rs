//! `anyshmem bench`: times operations through the public API, and checks their results.

mod bulk;
mod output;
mod plot;
mod timing;
mod workloads;

use std::io::IsTerminal;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, ensure};
use anyshmem::{Device, Error, Pe, ReduceOp, Settings};
use clap::ValueEnum;

use crate::arguments;
use crate::launcher::{Job, Launcher, Options, check_size, job_to_join};
use crate::say;
use output::{Printer, Row};
use workloads::{Bench, Op};

/// Tells the PEs, whose stderr is a pipe, that the launcher's is a terminal.
const SHOW_PROGRESS: &str = "ANYSHMEM_BENCH_PROGRESS";

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    size: arguments::JobSize,

    #[command(flatten)]
    options: Options,

    /// Time the replay of a graph of many calls
    #[arg(long)]
    graph: bool,

    /// Give the collectives ordinary memory in place of symmetric buffers
    #[arg(long)]
    ordinary: bool,

    /// On a GPU, use this algorithm wherever it can run, such as one-shot-push [default: SHMEM_ALGORITHM]
    #[arg(long, value_name = "NAME")]
    algorithm: Option<String>,

    /// Print rows of op,bytes,ns in place of the table
    #[arg(long)]
    csv: bool,

    /// Also draw the times as an SVG file
    #[arg(long, value_name = "FILE.svg", value_parser = arguments::path())]
    plot: Option<PathBuf>,

    /// Only these operations, such as put_bw,all_reduce_f32
    #[arg(long, value_name = "OP,...", value_delimiter = ',', value_parser = parse_op)]
    ops: Vec<Op>,

    /// Only these sizes of each PE's source, such as 4K,1M [default: powers of two from 8 to 128M]
    #[arg(long, value_name = "BYTES,...", value_delimiter = ',', value_parser = parse_size)]
    sizes: Vec<usize>,
}

/// Case, blanks, hyphens and underscores do not matter.
fn parse_op(text: &str) -> Result<Op, String> {
    let letters = |name: &str| name.to_lowercase().replace([' ', '-', '_'], "");
    let all = Op::value_variants();
    all.iter().copied().find(|op| letters(&op.to_string()) == letters(text)).ok_or_else(|| {
        format!("expected one of {}", Vec::from_iter(all.iter().map(Op::to_string)).join(", "))
    })
}

fn parse_size(text: &str) -> Result<usize, String> {
    shmem_api::internal::parse_bytes(text.trim())
        .filter(|bytes| *bytes > 0 && bytes % 8 == 0)
        .ok_or_else(|| "expected a multiple of 8 bytes, such as 8, 4K or 1.5MiB".into())
}

pub fn main(args: Args) -> anyhow::Result<ExitCode> {
    let mut settings = Settings::from_env()?;
    settings = args.options.over(settings);
    if let Some(name) = args.algorithm.as_deref().map(str::trim) {
        settings.algorithm = (!name.eq_ignore_ascii_case("auto")).then(|| name.into());
    }
    let is_checker = |name: &str| name.trim().eq_ignore_ascii_case("check");
    ensure!(
        !settings.backend.as_deref().is_some_and(is_checker),
        "the checker simulates time, so there is nothing to measure; use --backend mock"
    );
    if let Some(launch) = job_to_join(args.size.n_pes)? {
        check_size(&launch, args.size.n_pes.unwrap_or(launch.n_pes()))?;
        anyshmem::run_with(&settings, |pe| sweep(pe, &args, settings.algorithm.as_deref()))?;
        return Ok(ExitCode::SUCCESS);
    }
    if let Some(path) = &args.plot {
        let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty());
        ensure!(
            folder.is_none_or(|folder| folder.is_dir()),
            "cannot write {}: its folder does not exist",
            path.display()
        );
    }
    let job = Job {
        program: std::env::current_exe().context("cannot find this program")?.into(),
        args: std::env::args_os().skip(1).collect(),
        env: std::io::stderr()
            .is_terminal()
            .then(|| (SHOW_PROGRESS.into(), "on".into()))
            .into_iter()
            .collect(),
        n_pes: args.size.n_pes.unwrap_or(2),
    };
    Ok(ExitCode::from(Launcher::new(args.options)?.run(&job)?.exit_code()))
}

fn sweep(pe: &Pe, args: &Args, algorithm: Option<&str>) -> anyshmem::Result<()> {
    if let (Some(name), Device::Cpu) = (algorithm, pe.device()) {
        let backend = pe.backend_name();
        return Err(Error::other(format!(
            "only a GPU can be made to use {name}, and {backend} runs on the CPU; pass --algorithm auto"
        )));
    }
    let ops = if args.ops.is_empty() { Op::value_variants() } else { &args.ops };
    let sizes = if args.sizes.is_empty() {
        (3..=27).map(|power| 1 << power).collect()
    } else {
        args.sizes.clone()
    };
    let how = if args.graph { "graph replay" } else { "direct calls" };
    let memory = if args.ordinary { ", ordinary memory" } else { "" };
    let forced = algorithm.map_or(String::new(), |name| format!(", {name} where it can run"));
    let title = format!("{}, {} PEs, {how}{memory}{forced}", pe.backend_name(), pe.n_pes());
    let mut printer = (pe.rank() == 0).then(|| Printer::start(&title, args.csv)).transpose()?;
    let note = |text: String| {
        if pe.rank() == 0 {
            say(text);
        }
    };

    let bench = Bench::new(pe, args.graph, args.ordinary)?;
    for (index, &op) in ops.iter().enumerate() {
        if std::env::var_os(SHOW_PROGRESS).is_some() && args.csv {
            note(format!("measuring {op} ({} of {})", index + 1, ops.len()));
        }
        if let Some(reason) = bench.obstacle(op) {
            note(format!("leaving out {op}: {reason}"));
            continue;
        }
        for bytes in op.sizes(&sizes, pe.n_pes()) {
            if bytes == 0 && op.has_bandwidth() {
                note(format!("leaving out {op} of less than 4 bytes for each PE"));
                continue;
            }
            match bench.measure(op, bytes) {
                Ok(nanoseconds) => printer
                    .as_mut()
                    .map_or(Ok(()), |printer| printer.add(Row { op, bytes, nanoseconds }))?,
                Err(error @ Error::OutOfMemory { .. }) => {
                    note(format!("leaving out {op} of {bytes} bytes: {error}"))
                }
                Err(error) => return Err(error),
            }
            // Only PE 0 knows that nobody wants more rows, and all have to stop together.
            let is_unread = printer.as_ref().is_some_and(|printer| printer.is_unread);
            let mut stops = [u8::from(is_unread && args.plot.is_none())];
            pe.all_reduce(pe.world(), &mut stops, ReduceOp::Max)?;
            if stops != [0] {
                return Ok(());
            }
        }
    }
    match (printer, &args.plot) {
        (Some(printer), _) if printer.rows.is_empty() => {
            Err(Error::other("nothing was measured; change --ops, --sizes or -n"))
        }
        (Some(printer), Some(path)) => plot::draw(path, &title, &printer.rows)
            .map_err(|error| Error::other(format!("cannot draw {}: {error}", path.display()))),
        _ => Ok(()),
    }
}
