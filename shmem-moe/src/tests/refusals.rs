//! Mistakes that leave the exchange usable.

use anyshmem::mock::Checker;
use anyshmem::{Pe, Result};

use super::{CONFIG, Layer, compiler, on_the_fast_engine};
use crate::{Config, Exchange, Groups, Payload, Refusal};

#[track_caller]
fn assert_refused<T>(result: Result<T>, words: &str) {
    let Err(error) = result else { panic!("a call passed that should have said {words:?}") };
    assert!(Refusal::of(&error).is_some() && error.to_string().contains(words), "{error}");
}

fn refuse_calls(pe: &Pe) -> Result<()> {
    let mut layer = Layer::new(pe)?;
    let (words, floats) = (pe.alloc_local::<i32>(9)?, pe.alloc_local::<f32>(20)?);
    assert_refused(layer.exchange.dispatch_receive(&layer.stream), "needs a dispatch");
    assert_refused(layer.exchange.combine(&layer.stream, &floats, &floats), "needs a dispatch");
    layer.dispatch()?;

    let Layer { exchange, stream, ids, rows, out } = &mut layer;
    let (row, received) = (Payload::new(rows, 1), exchange.received::<f32>(0)?);
    assert_refused(
        exchange.dispatch(stream, &words, &[]),
        "3 tokens, but the exchange has room for 2",
    );
    assert_refused(
        exchange.dispatch(stream, &words.slice(..4)?, &[]),
        "4 elements, but must have 3 for each",
    );
    assert_refused(exchange.dispatch(stream, ids, &vec![row; 5]), "5 payloads");
    assert_refused(exchange.dispatch(stream, ids, &[Payload::new(&floats, 10)]), "40 bytes");
    assert_refused(
        exchange.dispatch(stream, ids, &[Payload::new(rows, usize::MAX)]),
        "token_bytes",
    );
    assert_refused(
        exchange.dispatch(stream, ids, &[Payload::new(rows, 2)]),
        "2 for each of 2 tokens",
    );
    assert_refused(
        exchange.dispatch(stream, ids, &[Payload::new(&received, 2)]),
        "payload 0 overlaps",
    );
    assert_refused(exchange.combine(stream, out, &floats), "answer would take 20 bytes");
    assert_refused(exchange.combine(stream, out, &floats.slice(..3)?), "each of 4 slots");
    assert_refused(exchange.combine(stream, &floats, &received), "out has 20 elements");
    assert_refused(exchange.combine(stream, &received.slice(2..)?, &received), "out overlaps");
    assert_refused(
        exchange.combine(stream, out, &exchange.answers(2)?.slice(4..)?),
        "answers overlaps",
    );
    assert_refused(exchange.combine_receive(stream, out), "needs a combine_send");

    // None of that has touched the round.
    exchange.combine_send(stream, &received)?;
    assert_refused(exchange.combine_receive(stream, &pe.alloc_local::<f64>(2)?), "sent hold f32");
    exchange.combine_receive(stream, out)?;
    assert_refused(layer.exchange.dispatch(&layer.stream, &words, &[]), "3 tokens");
    assert_refused(layer.exchange.dispatch(&layer.stream, &words, &[]), "3 tokens");
    layer.check_sums(pe)?;
    layer.dispatch().and_then(|()| layer.dispatch()).and_then(|()| layer.combine())?;
    layer.check_sums(pe)
}

#[test]
fn calls_that_all_members_refuse_overwrite_nothing() {
    if compiler::is_missing() {
        return;
    }
    Checker::new(2).seeds(0..8).run(refuse_calls);
    Checker::new(2).seeds(0..8).without_peer_access().run(refuse_calls);
}

#[test]
fn every_pe_hears_of_a_bad_request_for_an_exchange() {
    Checker::new(3).seeds(0..2).run(|pe| {
        let on_last = |config| if pe.rank() == 2 { config } else { CONFIG };
        let new = |config| Exchange::new(pe, pe.world(), on_last(config));
        assert_refused(
            new(Config { top_k: 0, ..CONFIG }),
            "PE 2 asked for an exchange whose top_k is 0",
        );
        assert_refused(new(Config { max_tokens: usize::MAX, ..CONFIG }), "from 1 to 2796202");
        assert_refused(new(Config { token_bytes: usize::MAX, ..CONFIG }), "token_bytes");
        assert_refused(new(Config { experts: 5, ..CONFIG }), "PE 2 has Config { experts: 5");
        let (pair, _) = pe.split_2d(pe.world(), 2)?;
        let team = if pe.rank() == 2 { pe.world() } else { &pair };
        assert_refused(Exchange::new(pe, team, CONFIG), "PE 2 has PE 0 in the team");
        Ok(())
    });
}

#[test]
fn groups_refuse_rows_that_do_not_fit() {
    if compiler::is_missing() {
        return;
    }
    on_the_fast_engine(|pe| {
        let Layer { exchange, stream, .. } = Layer::new(pe)?;
        let (groups, floats) = (Groups::new(pe, &exchange)?, pe.alloc_local::<f32>(40)?);
        let (slots, rows) = (floats.slice(..8)?, floats.slice(8..32)?);
        assert_refused(groups.gather(&stream, &rows, &slots.slice(1..)?), "each of 4 slots");
        assert_refused(groups.gather(&stream, &rows.slice(1..)?, &slots), "whole rows of 2");
        assert_refused(groups.gather(&stream, &floats, &slots), "dst overlaps src");
        assert_refused(groups.scatter(&stream, &slots, &rows, &rows), "each of 12 choices");
        Ok(())
    })
    .unwrap();
}

#[test]
fn memory_is_within_two_rounds_of_the_worst_case() {
    let config = Config { experts: 256, top_k: 8, max_tokens: 128, token_bytes: 2 * 7168 + 32 };
    let round = 8 * 128 * (2 * 7168 + 32 + 32 + 2 * 7168);
    let [mapped, unmapped] = [false, true].map(|has_unmapped| config.layout(0, 8, has_unmapped).1);
    assert!(mapped < round + round / 100 && unmapped < 2 * round, "{mapped} and {unmapped}");
}
