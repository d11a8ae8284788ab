//! Times a put by a thread, a warp and a block, beside the vendor's own call.
//!
//! ```sh
//! anyshmem run -n 2 -- target/release/examples/put_scopes
//! ```

use std::time::Duration;

use anyshmem::{Error, Grid, Kernel, Pe, Result, Shmem};
use clap::{Parser, value_parser};

/// With the threads of its block. The widest warp has 64.
const SCOPES: [(&str, usize); 3] = [("Thread", 1), ("Warp", 64), ("Block", 256)];

#[derive(Parser)]
#[command(about = "Times a put at each scope, by our header and by the vendor's")]
struct Args {
    /// Bytes in a put
    #[arg(
        long,
        value_delimiter = ',',
        default_value = "4,16,40,100,101,1000,1024,4100,16384,65536"
    )]
    sizes: Vec<usize>,
    /// Puts in a launch [default: 1000, or 2 under the checker]
    #[arg(long, value_parser = value_parser!(u16).range(1..))]
    puts: Option<u16>,
    /// Launches of each kernel, of which the fastest counts
    #[arg(long, default_value_t = 3, value_parser = value_parser!(u8).range(1..))]
    rounds: u8,
}

fn main() -> Result<()> {
    let args = Args::parse();
    anyshmem::run(|pe| compare(pe, &args))
}

fn compare(pe: &Pe<impl Shmem>, args: &Args) -> Result<()> {
    let puts = args.puts.unwrap_or(if pe.backend_name() == "check" { 2 } else { 1000 });
    let names = SCOPES.map(|(scope, _)| {
        [true, false].map(|is_ours| format!("fill<anyshmem::Scope::{scope}, {is_ours}>"))
    });
    let listed = Vec::from_iter(names.as_flattened().iter().map(String::as_str));
    let options: &[_] = if pe.backend_name() == "rocshmem" { &["-DFOR_ROCSHMEM"] } else { &[] };
    let source = include_str!("put_scopes.cu");
    // SAFETY: the source is ours.
    let module = unsafe { pe.compile_named("put_scopes.cu", source, options, &listed) }?;

    for ((scope, threads), [ours, theirs]) in SCOPES.into_iter().zip(&names) {
        let kernels = [module.kernel(ours)?, module.kernel(theirs)?];
        for &bytes in &args.sizes {
            let mut best = [Duration::MAX; 2];
            for _ in 0..args.rounds {
                for (best, kernel) in best.iter_mut().zip(&kernels) {
                    *best = time(pe, kernel, threads, bytes, puts)?.min(*best);
                }
            }
            if pe.rank() == 0 {
                let [ours, theirs] = best.map(|time| time.as_secs_f64() * 1e9 / f64::from(puts));
                let ratio = ours / theirs;
                println!(
                    "{scope:6} {bytes:6} B: {ours:8.1} ns, the vendor {theirs:8.1}, {ratio:.2}x"
                );
            }
        }
    }
    Ok(())
}

/// PE 0 alone puts, to the last PE, which checks what arrives.
fn time(
    pe: &Pe<impl Shmem>,
    kernel: &Kernel,
    threads: usize,
    bytes: usize,
    puts: u16,
) -> Result<Duration> {
    let sent = Vec::from_iter((0..bytes).map(|at| (at % 251 + 1) as u8));
    let (message, slots) = (pe.alloc_from(&sent)?, pe.alloc::<u8>(bytes * usize::from(puts))?);
    let (stream, last) = (pe.stream()?, pe.n_pes() - 1);
    let start = stream.record()?;
    if pe.rank() == 0 {
        let (grid, puts, last) = (Grid::new(1, threads), i32::from(puts), last as i32);
        // SAFETY: these are the kernel's parameters, and there is a slot for each put.
        unsafe { stream.launch(kernel, grid, &[&slots, &message, &bytes, &puts, &last]) }?;
    }
    let time = stream.record()?.since(&start)?;
    stream.synchronize()?;
    pe.barrier(pe.world())?;
    if pe.rank() == last && pe.to_vec(&slots)? != sent.repeat(puts.into()) {
        return Err(Error::other(format!(
            "puts of {bytes} bytes by {threads} threads went astray"
        )));
    }
    Ok(time)
}

#[cfg(all(test, feature = "mock"))]
#[path = "tests/put_scopes.rs"]
mod tests;
