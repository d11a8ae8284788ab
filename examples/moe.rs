//! A mixture-of-experts layer: dispatches each token to its experts on other PEs, and combines their
//! answers. The routing is uneven and never visits the host, so one graph serves every batch.
//!
//! ```sh
//! cargo run --release --example moe -- --tokens 128 --hidden 7168
//! ```

use anyshmem::moe::{Config, Exchange, Groups, Payload};
use anyshmem::{Error, Grid, Pe, ReduceOp, Result, Shmem, bf16};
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

fn main() -> Result<()> {
    let args = Args::parse();
    anyshmem::run(|pe| moe(pe, &args))
}

fn moe(pe: &Pe<impl Shmem>, args: &Args) -> Result<()> {
    let defaults = if pe.backend_name() == "check" { (4, 8, 8, 2) } else { (128, 7168, 64, 8) };
    let tokens = usize::from(args.tokens.unwrap_or(defaults.0));
    let hidden = args.hidden.unwrap_or(defaults.1) as usize;
    let experts = usize::from(args.experts.unwrap_or(defaults.2));
    let top_k = usize::from(args.top_k.unwrap_or(defaults.3));
    if top_k > experts {
        return Err(Error::other(format!("--top-k {top_k} is more than --experts {experts}")));
    }

    let config = Config { experts, top_k, max_tokens: tokens, token_bytes: 2 * hidden + 4 * top_k };
    let mut exchange = Exchange::new(pe, pe.world(), config)?;
    let (groups, mine) = (Groups::new(pe, &exchange)?, exchange.local_experts());
    // SAFETY: the source is ours.
    let run_experts =
        unsafe { pe.compile("moe.cu", include_str!("moe.cu"), &[]) }?.kernel("run_experts")?;
    let (input, output) = (pe.alloc_local(tokens * hidden)?, pe.alloc_local(tokens * hidden)?);
    let (routes, weights) = (pe.alloc_local(tokens * top_k)?, pe.alloc_local(tokens * top_k)?);
    let rows = pe.alloc_local::<bf16>(exchange.slots() * top_k.min(mine.len()) * hidden)?;

    let stream = pe.stream()?;
    let layer = stream.capture(|stream| {
        exchange.dispatch(
            stream,
            &routes,
            &[Payload::new(&input, hidden), Payload::new(&weights, top_k)],
        )?;
        groups.sort(stream)?;
        groups.gather(stream, &rows, &exchange.received(0)?)?;
        if !mine.is_empty() {
            let grid = Grid::new_3d([tokens.min(32), mine.len(), 1], [hidden.min(256), 1, 1]);
            // SAFETY: these are its parameters, and `rows` has all that the counts add up to.
            unsafe {
                stream.launch(
                    &run_experts,
                    grid,
                    &[&rows, &hidden, groups.counts(), &(mine.start as i32)],
                )
            }?;
        }
        let answers = exchange.answers::<bf16>(hidden)?;
        groups.scatter(stream, &answers, &rows, &exchange.received(1)?)?;
        exchange.combine(stream, &output, &answers)
    })?;

    for number in 0..2 {
        let batch = Batch::new(config, hidden, (2 * pe.rank() + number) as u64);
        pe.write(&input, &batch.input)?;
        pe.write(&routes, &batch.routes)?;
        pe.write(&weights, &batch.weights)?;
        stream.replay(&layer)?; // Untimed: it also brings the PEs into step.
        let start = stream.record()?;
        (0..args.repeats).try_for_each(|_| stream.replay(&layer))?;
        let time = stream.record()?.since(&start)? / args.repeats;
        stream.synchronize()?;
        batch.check(config, pe.n_pes(), &pe.to_vec(&output)?)?;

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
    routes: Vec<i32>,
    weights: Vec<f32>,
}

impl Batch {
    fn new(
        Config { max_tokens: tokens, experts, top_k, .. }: Config,
        hidden: usize,
        seed: u64,
    ) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut routes = Vec::new();
        for _ in 0..tokens {
            // The first experts are the most popular, and nobody picks the last eighth.
            let mut open = Vec::from_iter(0..(experts - experts / 8).max(top_k) as i32);
            routes.extend(
                (0..top_k).map(|_| {
                    open.remove(random.usize(..open.len()).min(random.usize(..open.len())))
                }),
            );
        }
        let weights = routes.iter().map(|_| random.f32()).collect();
        let input = (0..tokens * hidden).map(|_| bf16::from_f32(random.f32() - 0.5)).collect();
        Self { input, routes, weights }
    }

    /// Compares with the same layer, run by one thread. Each PE rounds its own answer.
    fn check(&self, config: Config, n_pes: usize, output: &[bf16]) -> Result<()> {
        let (top_k, hidden) = (config.top_k, self.input.len() / config.max_tokens);
        let owned = Vec::from_iter((0..n_pes).map(|pe| config.experts_of(pe, n_pes)));
        for (index, (&found, value)) in output.iter().zip(&self.input).enumerate() {
            let (token, element) = (index / hidden, index % hidden);
            let answers = owned.iter().map(|experts| {
                let choices = token * top_k..(token + 1) * top_k;
                let own =
                    choices.filter(|&choice| experts.contains(&(self.routes[choice] as usize)));
                let weighted = own.map(|choice| {
                    let result = bf16::from_f32(value.to_f32() * (self.routes[choice] + 1) as f32);
                    self.weights[choice] * result.to_f32()
                });
                bf16::from_f32(weighted.sum()).to_f32()
            });
            let expected = bf16::from_f32(answers.sum());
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
