//! Mostly what goes wrong. `examples/routings.rs` tests what goes right, on any backend.

#[path = "../../../tests/kernels/compiler.rs"]
mod compiler;
mod failures;
mod refusals;
mod waits;

use std::time::Duration;

use anyshmem::{Pe, PeStream, Result, Settings, View};

use crate::{Config, Exchange, Payload};

/// Two PEs have two experts each.
const CONFIG: Config = Config { experts: 4, top_k: 3, max_tokens: 2, token_bytes: 16 };

fn on_the_fast_engine<T: Send>(program: impl Fn(&Pe) -> Result<T> + Sync) -> Result<Vec<T>> {
    let mut settings = Settings::from_env()?;
    (settings.backend, settings.pes) = (Some("mock".into()), 2);
    settings.timeout = Duration::from_secs(60);
    anyshmem::run_with(&settings, program)
}

/// Tokens of one `f32`, each of which goes to both PEs.
struct Layer {
    exchange: Exchange,
    stream: PeStream,
    ids: View<i32>,
    rows: View<f32>,
    out: View<f32>,
}

impl Layer {
    fn new(pe: &Pe) -> Result<Self> {
        Self::over(pe, Exchange::new(pe, pe.world(), CONFIG)?)
    }

    fn over(pe: &Pe, exchange: Exchange) -> Result<Self> {
        let Config { experts, max_tokens, .. } = exchange.config();
        let (ids, rows) = (pe.alloc_local(3 * max_tokens)?, pe.alloc_local(max_tokens)?);
        pe.write(&ids, &[0, -1, experts as i32 - 1].repeat(max_tokens))?;
        pe.write(&rows, &vec![1.5 + pe.rank() as f32; max_tokens])?;
        Ok(Self { exchange, stream: pe.stream()?, ids, rows, out: pe.alloc_local(max_tokens)? })
    }

    #[track_caller]
    fn dispatch(&mut self) -> Result<()> {
        self.exchange.dispatch(&self.stream, &self.ids, &[Payload::new(&self.rows, 1)])
    }

    /// Each token is its own answer.
    #[track_caller]
    fn combine(&mut self) -> Result<()> {
        self.exchange.combine(&self.stream, &self.out, &self.exchange.received(0)?)
    }

    fn check_sums(&self, pe: &Pe) -> Result<()> {
        self.stream.synchronize()?;
        assert_eq!(pe.to_vec(&self.out)?, vec![3.0 + 2.0 * pe.rank() as f32; self.out.len()]);
        Ok(())
    }
}

#[test]
fn a_token_can_have_more_answers_than_a_thread_loads_at_once() {
    if compiler::is_missing() {
        return;
    }
    let sums = anyshmem::mock::Checker::new(11).seeds(0..1).run(|pe| {
        let config = Config { experts: 11, top_k: 10, max_tokens: 1, token_bytes: 4 };
        let (mut exchange, stream) = (Exchange::new(pe, pe.world(), config)?, pe.stream()?);
        let others = Vec::from_iter((0..11).filter(|&other| other != pe.rank() as i32));
        let (ids, out) = (pe.alloc_from(&others)?, pe.alloc::<f32>(1)?);
        exchange.dispatch(&stream, &ids, &[])?;
        stream.fill(&exchange.answers(1)?, (1 << pe.rank()) as f32)?;
        exchange.combine(&stream, &out, &exchange.answers(1)?)?;
        stream.synchronize().and_then(|()| Ok(pe.to_vec(&out)?[0]))
    });
    assert_eq!(sums, Vec::from_iter((0..11).map(|rank| (2047 - (1 << rank)) as f32)));
}
