//! `anyshmem info`.

use std::fmt::{self, Write as _};
use std::process::ExitCode;

use anyshmem::platform::{self, Gpu, Launch, Platform};
use anyshmem::{BackendInfo, Error, Operation, Result, Selection, Settings, Support};
use serde_json::{Map, Value, json};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

struct Report {
    platform: Platform,
    launch: Result<Option<Launch>>,
    backends: Vec<BackendInfo>,
    selection: Result<Selection>,
}

/// It fails, after the whole report, if no job could start here.
pub fn main(args: Args) -> anyhow::Result<ExitCode> {
    let settings = Settings::from_env()?;
    let report = Report {
        backends: anyshmem::backends(&settings),
        selection: anyshmem::select(&settings),
        platform: Platform::clone(&platform::detect()),
        launch: Launch::detect(),
    };
    let text = if args.json { format!("{:#}\n", report.to_json()) } else { report.to_string() };
    crate::show(&text)?;
    Ok(if report.selection.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// The error without the words that the report has already said.
fn reason(error: &Error) -> String {
    match error {
        Error::Unavailable { reason, .. } => reason.clone(),
        _ => error.to_string(),
    }
}

/// Each operation's support where all PEs are mapped, and where they are not.
fn supports(backend: &BackendInfo) -> impl Iterator<Item = (Operation, (Support, Support))> {
    Operation::ALL.iter().filter_map(|&operation| {
        let both = (backend.supports(operation, true)?, backend.supports(operation, false)?);
        Some((operation, both))
    })
}

impl Report {
    fn to_json(&self) -> Value {
        let mut platform = json!(self.platform);
        platform["vendor"] = json!(self.platform.vendor());
        platform["arch"] = json!(self.platform.arch());
        platform["generation"] = json!(self.platform.arch().map(|arch| arch.generation_name()));
        platform["features"] = json!(self.platform.features());
        platform["fp8_flavour"] = json!(self.platform.fp8_flavour());
        let launcher = match &self.launch {
            Ok(None) => Value::Null,
            Ok(Some(launch)) => json!({
                "name": launch.launcher(),
                "rank": launch.rank(),
                "n_pes": launch.n_pes(),
                "local_rank": launch.local().map(|(rank, _)| rank),
                "local_pes": launch.local().map(|(_, pes)| pes),
            }),
            Err(error) => json!({ "error": error.to_string() }),
        };
        let backends = self.backends.iter().map(|backend| {
            let supports = supports(backend).map(|(operation, (mapped, unmapped))| {
                let both =
                    json!({ "mapped": mapped.to_string(), "unmapped": unmapped.to_string() });
                (operation.to_string(), both)
            });
            json!({
                "name": backend.name(),
                "available": backend.found().is_ok(),
                "found": backend.found().ok(),
                "reason": backend.found().err().map(reason),
                "supports": supports.collect::<Map<_, _>>(),
            })
        });
        json!({
            "platform": platform,
            "launcher": launcher,
            "selected": self.selection.as_ref().ok().map(Selection::name),
            "error": self.selection.as_ref().err().map(Error::to_string),
            "backends": backends.collect::<Vec<_>>(),
        })
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write_platform(f, &self.platform)?;
        match &self.launch {
            Ok(None) => writeln!(f, "Launcher: none")?,
            Ok(Some(launch)) => {
                let (name, rank, n_pes) = (launch.launcher(), launch.rank(), launch.n_pes());
                writeln!(f, "Launcher: {name}, PE {rank} of {n_pes}")?;
            }
            Err(error) => writeln!(f, "Launcher: {error}")?,
        }
        match &self.selection {
            Ok(selection) => writeln!(f, "Selected: {}", selection.name())?,
            Err(error) => writeln!(f, "Selected: none; {}", indent(&error.to_string()))?,
        }
        self.backends.iter().try_for_each(|backend| write_backend(f, backend))?;
        writeln!(
            f,
            "\nPEs on other hosts are not mapped. A GPU with no run-time compiler, or a link with no \
             atomics,\nloses some of what mapping gives; in a job, `Pe::supports` has the last word."
        )
    }
}

fn indent(text: &str) -> String {
    text.replace('\n', "\n  ")
}

fn write_platform(f: &mut impl fmt::Write, platform: &Platform) -> fmt::Result {
    match platform.vendor() {
        None => writeln!(f, "Platform: no GPU")?,
        Some(vendor) => {
            writeln!(f, "Platform: {} x {vendor}, {}", platform.gpus.len(), platform.interconnect)?;
            for (index, gpu) in platform.gpus.iter().enumerate() {
                writeln!(f, "  GPU {index}: {}", describe(gpu))?;
            }
            let features: Vec<_> = platform.features().iter().map(|f| f.to_string()).collect();
            let fp8 = platform.fp8_flavour();
            writeln!(f, "  features: {}", features.join(", "))?;
            writeln!(f, "  FP8: {fp8}, up to {}", fp8.max())?;
        }
    }
    platform.problems.iter().try_for_each(|problem| writeln!(f, "  problem: {problem}"))
}

fn describe(gpu: &Gpu) -> String {
    let sm = if gpu.arch.vendor() == platform::Vendor::Amd { "CU" } else { "SM" };
    let facts = [
        Some(format!("{}, {} ({})", gpu.name, gpu.arch, gpu.arch.generation_name())),
        Some(format!("{} MiB", gpu.memory_bytes >> 20)),
        gpu.memory_bandwidth.map(|rate| format!("{:.0} GB/s", rate as f64 / 1e9)),
        gpu.sm_count.map(|count| format!("{count} {sm}s")),
        gpu.threads_per_sm.map(|threads| format!("{threads} threads/{sm}")),
        gpu.shared_memory_per_sm.map(|bytes| format!("{} KiB shared/{sm}", bytes >> 10)),
        gpu.pci_address.as_ref().map(|address| format!("PCI {address}")),
        (!gpu.cpus.is_empty()).then(|| format!("CPUs {}", ranges(&gpu.cpus))),
    ];
    facts.into_iter().flatten().collect::<Vec<_>>().join(", ")
}

/// Writes numbers as the kernel does: `0-3,8`.
fn ranges(numbers: &[usize]) -> String {
    let runs = numbers.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    runs.collect::<Vec<_>>().join(",")
}

fn write_backend(f: &mut impl fmt::Write, backend: &BackendInfo) -> fmt::Result {
    match backend.found() {
        Ok(found) => writeln!(f, "\n{}: available: {found}", backend.name())?,
        Err(error) => writeln!(f, "\n{}: unusable: {}", backend.name(), indent(&reason(error)))?,
    }
    let mut groups: Vec<(_, String)> = Vec::new();
    for (operation, support) in supports(backend) {
        match groups.iter_mut().find(|(known, _)| *known == support) {
            Some((_, names)) => write!(names, ", {operation}")?,
            None => groups.push((support, operation.to_string())),
        }
    }
    if groups.is_empty() && backend.found().is_ok() {
        writeln!(f, "  only a running job can tell what it supports")?;
    }
    // The commonest answer comes last, and stands for the rest.
    groups.sort_by_key(|(_, names)| names.len());
    let last = groups.len().saturating_sub(1);
    for (index, ((mapped, unmapped), names)) in groups.iter().enumerate() {
        let names = if index == last { "every other operation" } else { names };
        match mapped == unmapped {
            true => writeln!(f, "  {mapped}: {names}")?,
            false => writeln!(f, "  {mapped} if all PEs are mapped, else {unmapped}: {names}")?,
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use anyshmem::platform::{Arch, Interconnect};

    use super::*;

    #[test]
    fn gpus_are_described_in_the_units_of_their_vendors_tools() {
        let mut gpu = Gpu::new("MI300X", Arch::amd(9, 4, 2), 192 << 30);
        (gpu.sm_count, gpu.cpus) = (Some(304), vec![0, 1, 2, 7, 96, 97]);
        let report = Report {
            platform: Platform::new(vec![gpu; 2], Interconnect::XgmiFull),
            launch: Ok(None),
            backends: Vec::new(),
            selection: Err(Error::other("none")),
        };
        let text = report.to_string();
        let gpu = "GPU 1: MI300X, gfx942 (CDNA3), 196608 MiB, 304 CUs, CPUs 0-2,7,96-97\n";
        for part in ["2 x AMD, full xGMI", gpu, "e4m3fnuz, up to 224"] {
            assert!(text.contains(part), "{text}");
        }
        let json = report.to_json()["platform"].clone();
        assert_eq!(json["generation"], "CDNA3");
        assert_eq!(serde_json::from_value::<Platform>(json).unwrap(), report.platform);
    }
}
