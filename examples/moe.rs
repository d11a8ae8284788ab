//! A mixture-of-experts layer: dispatches each token to its experts on other PEs, and combines their
//! answers. The routing is uneven and never visits the host, so one graph serves every batch.
//!
//! ```sh
//! cargo run --release --example moe -- --tokens 128 --hidden 7168
//! ```

use anyshmem::{Cmp, Error, Grid, Pe, Pod, ReduceOp, Result, Shmem, Zeroable, bf16};
use clap::{Parser, value_parser};

#[derive(Parser)]
#[command(
    about = "Dispatches tokens to experts and combines the answers, checks them, and times it"
)]
struct Args {
    /// Tokens on each PE [default: 128, or 4 under the checker]
    #[arg(long, value_parser = value_parser!(u16).range(1..))]
    tokens: Option<u16>,
    /// Elements in a token [default: 7168, or 8 under the checker]
    #[arg(long, value_parser = value_parser!(u32).range(1..1 << 24))]
    hidden: Option<u32>,
    /// Experts in all [default: 64, or 8 under the checker]
    #[arg(long, value_parser = value_parser!(u16).range(1..))]
    experts: Option<u16>,
    /// Experts for each token [default: 8, or 2 under the checker]
    #[arg(long, value_parser = value_parser!(u16).range(1..))]
    top_k: Option<u16>,
    /// How many replays to time for each batch
    #[arg(long, default_value_t = 3, value_parser = value_parser!(u32).range(1..))]
    repeats: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[bytemuck(crate = "anyshmem::bytemuck")]
#[repr(C)]
struct Shape {
    tokens: usize,
    hidden: usize,
    experts: usize,
    top_k: usize,
}

fn main() -> Result<()> {
    let args = Args::parse();
    anyshmem::run(|pe| moe(pe, &args))
}

fn moe(pe: &Pe<impl Shmem>, args: &Args) -> Result<()> {
    let (defaults, threads) = match pe.backend_name() {
        "check" => ((4, 8, 8, 2), 4),
        _ => ((128, 7168, 64, 8), 256),
    };
    let shape @ Shape { tokens, hidden, experts, top_k } = Shape {
        tokens: args.tokens.unwrap_or(defaults.0).into(),
        hidden: args.hidden.unwrap_or(defaults.1) as usize,
        experts: args.experts.unwrap_or(defaults.2).into(),
        top_k: args.top_k.unwrap_or(defaults.3).into(),
    };
    if top_k > experts {
        return Err(Error::other(format!("--top-k {top_k} is more than --experts {experts}")));
    }

    // SAFETY: the source is ours.
    let module = unsafe { pe.compile("moe.cu", include_str!("moe.cu"), &[]) }?;
    let (dispatch, combine) = (module.kernel("dispatch")?, module.kernel("combine")?);
    let n_inboxes = experts.next_multiple_of(pe.n_pes());
    let inboxes = pe.alloc::<bf16>(n_inboxes * tokens * hidden)?;
    let (choices, filled) = (pe.alloc::<u32>(n_inboxes * tokens)?, pe.signals(n_inboxes)?);
    let (answers, answered) = (pe.alloc::<bf16>(tokens * top_k * hidden)?, pe.signal()?);
    let (input, output) = (pe.alloc::<bf16>(tokens * hidden)?, pe.alloc::<bf16>(tokens * hidden)?);
    let (routes, weights) = (pe.alloc_local(tokens * top_k)?, pe.alloc_local(tokens * top_k)?);

    let all_at_once =
        Grid::new(dispatch.resident_blocks(threads, 0)?.min(n_inboxes), threads).cooperative();
    let stream = pe.stream()?;
    // SAFETY: these are the kernels' parameters, and the buffers have the sizes that they assume.
    let layer = stream.capture(|stream| unsafe {
        stream.launch(
            &dispatch,
            all_at_once,
            &[&shape, &input, &routes, &inboxes, &choices, &filled, &answers, &answered],
        )?;
        stream.wait_until(&answered, Cmp::Eq(experts as u64))?;
        stream.fill(answered.as_buffer(), 0)?;
        stream.launch(&combine, Grid::new(tokens, threads), &[&shape, &output, &answers, &weights])
    })?;

    for number in 0..2 {
        let batch = Batch::new(shape, (2 * pe.rank() + number) as u64);
        pe.write(&input, &batch.input)?;
        pe.write(&routes, &batch.routes)?;
        pe.write(&weights, &batch.weights)?;
        stream.replay(&layer)?; // Untimed: it also brings the PEs into step.
        let start = stream.record()?;
        (0..args.repeats).try_for_each(|_| stream.replay(&layer))?;
        let time = stream.record()?.since(&start)? / args.repeats;
        stream.synchronize()?;
        batch.check(shape, &pe.to_vec(&output)?)?;

        let mut loads = vec![0_u64; experts];
        batch.routes.iter().for_each(|&expert| loads[expert as usize] += 1);
        pe.all_reduce(pe.world(), &mut loads, ReduceOp::Sum)?;
        if pe.rank() == 0 {
            println!(
                "{}, {} PEs: batch {number} of {tokens} x {hidden} bf16 a PE, top-{top_k} of {experts} \
                 experts (the busiest gets {} tokens, {} get none), is correct and takes {time:.1?}",
                pe.backend_name(),
                pe.n_pes(),
                loads.iter().max().unwrap_or(&0),
                loads.iter().filter(|&&load| load == 0).count()
            );
        }
    }
    Ok(())
}

/// One PE's tokens, and the `top_k` experts and weights of each.
struct Batch {
    input: Vec<bf16>,
    routes: Vec<u32>,
    weights: Vec<f32>,
}

impl Batch {
    fn new(Shape { tokens, hidden, experts, top_k }: Shape, seed: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut routes = Vec::new();
        for _ in 0..tokens {
            // The first experts are the most popular, and nobody picks the last eighth.
            let mut open = Vec::from_iter(0..(experts - experts / 8).max(top_k) as u32);
            routes.extend(
                (0..top_k).map(|_| {
                    open.remove(random.usize(..open.len()).min(random.usize(..open.len())))
                }),
            );
        }
        // Sixteenths multiply exactly, so it does not matter whether a compiler fuses the sum.
        let weights = routes.iter().map(|_| f32::from(random.u8(1..16)) / 16.0).collect();
        let input = (0..tokens * hidden).map(|_| bf16::from_f32(random.f32() - 0.5)).collect();
        Self { input, routes, weights }
    }

    /// Compares with the same layer, run by one thread.
    fn check(&self, Shape { hidden, top_k, .. }: Shape, output: &[bf16]) -> Result<()> {
        for (index, (&found, value)) in output.iter().zip(&self.input).enumerate() {
            let (token, element) = (index / hidden, index % hidden);
            let weighted = (token * top_k..(token + 1) * top_k).map(|choice| {
                let answer = bf16::from_f32(value.to_f32() * (self.routes[choice] + 1) as f32);
                self.weights[choice] * answer.to_f32()
            });
            let expected = bf16::from_f32(weighted.sum());
            if found != expected {
                return Err(Error::other(format!(
                    "element {element} of token {token} is {found}, but should be {expected}"
                )));
            }
        }
        Ok(())
    }
}

#[cfg(all(test, feature = "mock"))]
#[path = "tests/moe.rs"]
mod tests;
