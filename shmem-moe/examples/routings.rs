//! Checks an exchange against a sequential reference, bit for bit, on this machine's backend.
//!
//! ```sh
//! cargo build --release --package shmem-moe --example routings
//! anyshmem run -n 4 -- target/release/examples/routings
//! ```

use anyshmem::moe::{Answer, Config, Exchange, Groups, Payload};
use anyshmem::{Device, Pe, PeStream, PeTeam, Pod, Result, Shmem, View, bf16, bytemuck, f16};
use fastrand::Rng;

const TOP_K: usize = 3;

#[derive(Clone, Copy, Debug)]
enum Routing {
    Random,
    /// Most choices are of the first experts, and some are of none.
    Skewed,
    OneExpert,
    /// Tokens that have no expert.
    Nowhere,
    NoTokens,
}

#[derive(Clone, Copy, Debug)]
struct Round {
    seed: u64,
    routing: Routing,
    tokens: usize,
    row_len: usize,
    in_halves: bool,
    answers_in_place: bool,
    /// How many elements past an aligned address each argument starts.
    skew: usize,
}

/// A type of answer, with the arithmetic of its sums.
trait Number: Answer {
    fn new(value: f64) -> Self;
    fn wide(self) -> f64;

    fn sum(terms: impl Iterator<Item = Self>) -> Self {
        let step = |sum: f64| if size_of::<Self>() == 8 { sum } else { f64::from(sum as f32) };
        let sum = terms.fold(0.0, |sum, term| step(sum + term.wide()));
        Self::new(if sum.is_nan() { f64::NAN } else { sum })
    }
}

macro_rules! numbers {
    ($($ty:ty: $new:expr),*) => {$(impl Number for $ty {
        fn new(value: f64) -> Self { $new(value) }
        fn wide(self) -> f64 { self.into() }
    })*};
}
numbers!(
    f16: |it| f16::from_f32(it as f32), bf16: |it| bf16::from_f32(it as f32),
    f32: |it| it as f32, f64: |it| it
);

impl Round {
    /// Any member can make any other's ids, and the first has all the tokens.
    fn ids(&self, rank: usize, experts: i32) -> Vec<i32> {
        let mut random = Rng::with_seed(self.seed << 16 | rank as u64);
        let tokens = if rank == 0 { self.tokens } else { random.usize(..=self.tokens) };
        let choose = |_| match self.routing {
            Routing::Random => Some(random.i32(0..experts)),
            Routing::Skewed => Some(random.i32(-1..experts).min(random.i32(0..experts))),
            Routing::OneExpert => Some(experts - 1),
            Routing::Nowhere => Some(-1),
            Routing::NoTokens => None,
        };
        (0..tokens * TOP_K).filter_map(choose).collect()
    }

    /// Of such different sizes that another order of summation shows, and now and then not finite.
    fn row<T: Number>(self, owner: usize, slot: usize) -> impl Iterator<Item = T> {
        let mut random = Rng::with_seed((self.seed << 16 | owner as u64) << 24 | slot as u64);
        (0..self.row_len).map(move |_| match random.u8(..) {
            0 => T::new(-f64::NAN),
            1 => T::new(f64::INFINITY),
            _ => T::new((random.f64() - 0.5) * 2_f64.powi(random.i32(-20..10))),
        })
    }

    fn upload<T: Pod>(&self, pe: &Pe<impl Shmem>, values: &[T]) -> Result<View<T>> {
        let view = pe.alloc_local(self.skew + values.len())?.slice(self.skew..)?;
        pe.write(&view, values).map(|()| view)
    }
}

fn bytes<T: Pod>(values: &[T]) -> &[u8] {
    bytemuck::cast_slice(values)
}

type Check<'a> = Box<dyn FnOnce() -> Result<()> + 'a>;

/// Queues a round with no wait, and gives what checks it afterwards.
fn queue<'a, T: Number>(
    (pe, team, stream): (&'a Pe<impl Shmem>, &PeTeam, &PeStream),
    (exchange, groups): (&mut Exchange, &Groups),
    round: Round,
) -> Result<Check<'a>> {
    let (config, me, ranks, slots) =
        (exchange.config(), team.rank().0, team.size(), exchange.slots());
    let slot_of = move |rank: usize, token: usize| rank * config.max_tokens + token;
    let all_ids = Vec::from_iter((0..ranks).map(|rank| round.ids(rank, config.experts as i32)));
    let tokens = all_ids[me].len() / TOP_K;
    let token_row = move |slot| round.row::<T>(ranks, slot);
    let tag = |slot: usize| [slot as u8, (slot >> 8) as u8, 0xa5];

    let ids = round.upload(pe, &all_ids[me])?;
    let rows =
        round.upload(pe, &Vec::from_iter((0..tokens).flat_map(|it| token_row(slot_of(me, it)))))?;
    let tags =
        round.upload(pe, &Vec::from_iter((0..tokens).flat_map(|it| tag(slot_of(me, it)))))?;
    let answers =
        round.upload(pe, &Vec::from_iter((0..slots).flat_map(|slot| round.row::<T>(me, slot))))?;
    let out = round.upload(pe, &vec![T::new(7.0); tokens * round.row_len])?;
    let (got_ids, got_tags) =
        (pe.alloc_local::<i32>(slots * TOP_K)?, pe.alloc_local::<u8>(slots * 3)?);
    let by_expert = round.upload(pe, &vec![T::new(7.0); slots * TOP_K * round.row_len])?;
    let counts = pe.alloc_local::<i32>(groups.counts().len())?;

    let payloads = [Payload::new(&tags, 3), Payload::new(&rows, round.row_len)];
    if round.in_halves {
        exchange.dispatch_send(stream, &ids, &payloads)?;
        exchange.dispatch_receive(stream)?;
    } else {
        exchange.dispatch(stream, &ids, &payloads)?;
    }
    stream.copy(&got_ids, exchange.received_ids())?;
    stream.copy(&got_tags, &exchange.received(0)?)?;
    groups.sort(stream)?;
    groups.gather(stream, &by_expert, &exchange.received(1)?)?;
    stream.copy(&counts, groups.counts())?;
    let own = exchange.answers(round.row_len)?.as_view();
    if round.answers_in_place {
        stream.copy(&own, &answers)?;
    }
    let answers = if round.answers_in_place { own } else { answers };
    if round.in_halves {
        exchange.combine_send(stream, &answers)?;
        exchange.combine_receive(stream, &out)?;
    } else {
        exchange.combine(stream, &out, &answers)?;
    }

    Ok(Box::new(move || {
        let is_on = |rank, id: i32| config.experts_of(rank, ranks).contains(&(id as usize));
        let mut arrived = vec![-1; slots * TOP_K];
        for (rank, ids) in all_ids.iter().enumerate() {
            for (choice, &id) in ids.iter().enumerate().filter(|&(_, &id)| is_on(me, id)) {
                arrived[slot_of(rank, 0) * TOP_K + choice] = id;
            }
        }
        assert_eq!(pe.to_vec(&got_ids)?, arrived, "the ids of {round:?}");
        let mut choices = Vec::from_iter((0..arrived.len()).filter(|&choice| arrived[choice] >= 0));
        choices.sort_by_key(|&choice| arrived[choice]);
        let count = |expert| arrived.iter().filter(|&&id| id == expert as i32).count() as i32;
        assert_eq!(pe.to_vec(&counts)?, Vec::from_iter(config.experts_of(me, ranks).map(count)));
        let (got_tags, by_expert) = (pe.to_vec(&got_tags)?, pe.to_vec(&by_expert)?);
        for (row, found) in by_expert.chunks(round.row_len).enumerate() {
            let slot = choices.get(row).map(|choice| choice / TOP_K);
            let expected =
                slot.map_or(vec![T::new(7.0); round.row_len], |it| token_row(it).collect());
            assert!(bytes(found) == bytes(&expected), "row {row} by expert, of {round:?}");
            assert!(slot.is_none_or(|slot| got_tags[3 * slot..][..3] == tag(slot)), "{round:?}");
        }

        for (token, found) in pe.to_vec(&out)?.chunks(round.row_len).enumerate() {
            let has_it = |&rank: &usize| {
                all_ids[me][token * TOP_K..][..TOP_K].iter().any(|&id| is_on(rank, id))
            };
            let mut terms = Vec::from_iter(
                (0..ranks).filter(has_it).map(|rank| round.row::<T>(rank, slot_of(me, token))),
            );
            let sums = found.iter().map(|_| T::sum(terms.iter_mut().flat_map(Iterator::next)));
            assert!(bytes(found) == bytes(&Vec::from_iter(sums)), "token {token} of {round:?}");
        }
        Ok(())
    }))
}

/// Each size is a number of tokens and a row's length. Gives how many rounds there were.
fn check(pe: &Pe<impl Shmem>, team: &PeTeam, sizes: &[(usize, usize)]) -> Result<usize> {
    use Routing::*;
    let (mut random, stream, mut rounds) = (Rng::with_seed(1), pe.stream()?, 0);
    let (max_tokens, longest) = sizes.iter().fold((0, 0), |a, b| (b.0.max(a.0), b.1.max(a.1)));
    let config = Config { experts: 7, top_k: TOP_K, max_tokens, token_bytes: 8 * longest + 3 };
    let mut exchange = Exchange::new(pe, team, config)?;
    let groups = Groups::new(pe, &exchange)?;
    for &(tokens, row_len) in sizes {
        let mut checks = Vec::new();
        for routing in [Random, NoTokens, Skewed, OneExpert, Nowhere, Random] {
            let (seed, skew) = (random.u64(..1 << 20), random.usize(..3) / 2);
            let (in_halves, answers_in_place) = (random.bool(), random.bool());
            let round = Round { seed, routing, tokens, row_len, in_halves, answers_in_place, skew };
            let queue = [queue::<bf16>, queue::<f32>, queue::<f16>, queue::<bf16>, queue::<f64>]
                [rounds % 5];
            checks.push(queue((pe, team, &stream), (&mut exchange, &groups), round)?);
            rounds += 1;
        }
        stream.synchronize()?;
        checks.into_iter().try_for_each(|check| check())?;
    }
    Ok(rounds)
}

/// On the world, and on the rows of a split of it, of which the last may be shorter.
fn check_teams(pe: &Pe<impl Shmem>, sizes: &[(usize, usize)]) -> Result<usize> {
    let (pairs, _) = pe.split_2d(pe.world(), 2.min(pe.n_pes()))?;
    Ok(check(pe, pe.world(), sizes)? + check(pe, &pairs, &sizes[..1])?)
}

fn main() -> Result<()> {
    anyshmem::run(|pe| {
        let long = if pe.device() == Device::Cpu { 1100 } else { 7168 };
        // Few tokens signal from the kernel that moves them, and many from another.
        let rounds = check_teams(pe, &[(5, 13), (2, long), (24, long), (300, 40)])?
            + check(pe, pe.world(), &[(1200, 256)])?;
        if pe.rank() == 0 {
            println!(
                "{}, {} PEs: {rounds} rounds match the reference",
                pe.backend_name(),
                pe.n_pes()
            );
        }
        Ok(())
    })
}

#[cfg(test)]
#[path = "../../tests/kernels/compiler.rs"]
mod compiler;

#[cfg(test)]
mod tests {
    use anyshmem::Settings;
    use anyshmem::mock::Checker;

    use super::*;

    #[test]
    fn routings_match_on_the_fast_engine() {
        if compiler::is_missing() {
            return;
        }
        let passes = |pes, hosts: usize, program: &(dyn Fn(&Pe) -> Result<usize> + Sync)| {
            let mut settings = Settings::from_env().unwrap();
            (settings.backend, settings.pes) = (Some("mock".into()), pes);
            settings.pretend_hosts = hosts.into();
            anyshmem::run_with(&settings, program).unwrap();
        };
        for (pes, hosts) in [(3, 1), (2, 2), (3, 2)] {
            passes(pes, hosts, &|pe| check_teams(pe, &[(5, 13), (2, 8500)]));
            passes(pes, hosts, &|pe| check(pe, pe.world(), &[(170, 8)]));
        }
        // More members than experts, and than a thread reads at once.
        passes(9, 1, &|pe| check(pe, pe.world(), &[(4, 24)]));
    }

    #[test]
    fn routings_are_clean_under_the_checker() {
        if compiler::is_missing() {
            return;
        }
        for (seeds, size) in [(0..4, (3, 8)), (4..5, (170, 1))] {
            for checker in [Checker::new(3), Checker::new(2).without_peer_access()] {
                checker.seeds(seeds.clone()).run(|pe| check(pe, pe.world(), &[size]));
            }
        }
        Checker::new(3).pretend_hosts(2).seeds(0..4).run(|pe| check(pe, pe.world(), &[(3, 8)]));
    }
}
