//! The program's own kernels on the mock: what builds, what runs, and what the checker finds.

#![cfg(feature = "mock")]

mod building;
mod compiler;
mod headers;
mod model;
mod running;
mod threads;
mod twins;
mod vendors;
mod warps;

use std::time::Duration;

use anyshmem::{Grid, Kernel, KernelArg, Pe, PeStream, Result, Settings};

const ENGINES: [&str; 2] = ["mock", "check"];

fn settings(engine: &str, pes: usize) -> Settings {
    let mut settings = Settings::from_env().unwrap();
    (settings.backend, settings.pes) = (Some(engine.into()), pes);
    settings.timeout = Duration::from_secs(60);
    settings
}

fn kernel(pe: &Pe, (file, source): (&str, &str), name: &str) -> Result<Kernel> {
    // SAFETY: the source is ours.
    unsafe { pe.compile(file, source, &[]) }?.kernel(name)
}

#[track_caller]
fn launch(stream: &PeStream, kernel: &Kernel, grid: Grid, args: &[&dyn KernelArg]) -> Result<()> {
    // SAFETY: each test passes its kernel's parameters. The faults stay within the mock's heaps.
    unsafe { stream.launch(kernel, grid, args) }
}

/// "file:line" for each line of the kernel `name` that ends in `// here`.
fn marked_lines((file, source): (&str, &str), name: &str) -> Vec<String> {
    let start = format!("KERNEL({name}");
    let is_start =
        |line: &str| line.strip_prefix(&start).is_some_and(|it| it.starts_with([')', ',']));
    let lines = source.lines().zip(1..).skip_while(|(line, _)| !is_start(line));
    let marked =
        lines.take_while(|(line, _)| !line.is_empty()).filter(|(it, _)| it.ends_with("// here"));
    marked.map(|(_, number)| format!("{file}:{number}")).collect()
}

#[track_caller]
fn assert_has<T: AsRef<str>>(text: impl ToString, phrases: impl IntoIterator<Item = T>) {
    let text = text.to_string();
    for phrase in phrases {
        assert!(text.contains(phrase.as_ref()), "{:?} is not in:\n{text}", phrase.as_ref());
    }
}
