//! Mistakes that only the device can find, and that end the world.

use std::time::Duration;

use anyshmem::{Error, Pe, Result, Settings, bf16};

use super::{Layer, compiler, on_the_fast_engine};
use crate::{Groups, Payload};

#[track_caller]
fn fails_with(words: &str, program: impl Fn(&Pe, &mut Layer) -> Result<()> + Sync) {
    if compiler::is_missing() {
        return;
    }
    let ended = on_the_fast_engine(|pe| {
        let mut layer = Layer::new(pe)?;
        program(pe, &mut layer).and_then(|()| layer.stream.synchronize())
    });
    let error = ended.unwrap_err();
    assert!(error.is_fatal() && error.to_string().contains(words), "{error}");
}

#[test]
fn an_expert_that_does_not_exist_is_named() {
    for id in [4, -2, i32::MAX, i32::MIN] {
        fails_with(
            &format!("token 1 of a dispatch chose expert {id}, but there are 4"),
            |pe, layer| {
                pe.write(&layer.ids.slice(4..5)?, &[if pe.rank() == 1 { id } else { 0 }])?;
                layer.dispatch()
            },
        );
    }
}

#[test]
fn one_members_refusal_never_pairs_two_rounds() {
    fails_with(
        "PE 1 refused the arguments of a dispatch or combine that PE 0 made",
        |pe, layer| {
            if pe.rank() == 1 {
                let too_many = pe.alloc_local::<i32>(9)?;
                assert!(layer.exchange.dispatch(&layer.stream, &too_many, &[]).is_err());
            }
            layer.dispatch()
        },
    );
}

#[test]
fn different_rows_are_named() {
    fails_with("differ in the rows", |pe, Layer { exchange, stream, ids, rows, .. }| {
        exchange.dispatch(stream, ids, &vec![Payload::new(rows, 1); 1 + pe.rank()])
    });
    fails_with("differ in the rows", |pe, layer| {
        layer.dispatch()?;
        if pe.rank() == 0 {
            return layer.combine();
        }
        let Layer { exchange, stream, .. } = layer;
        exchange.combine(stream, &pe.alloc_local::<bf16>(2)?, &exchange.answers(1)?)
    });
}

#[test]
fn a_member_that_skips_a_combine_is_named() {
    fails_with("PE 1 left out a combine that PE 0 made", |pe, layer| {
        layer.dispatch()?;
        if pe.rank() == 0 { layer.combine() } else { layer.dispatch() }
    });
}

#[test]
fn halves_out_of_turn_are_named() {
    fails_with("half 2 of a round where half 0 was due", |_, layer| {
        layer.dispatch().and_then(|()| layer.combine()).and_then(|()| layer.combine())
    });
    fails_with("half 0 of a round where half 2 was due", |pe, layer| {
        let stream = pe.stream()?;
        let graph = stream.capture(|stream| layer.exchange.dispatch(stream, &layer.ids, &[]))?;
        layer.stream.replay(&graph).and_then(|()| layer.stream.replay(&graph))
    });
}

#[test]
fn a_combine_for_another_dispatch_is_named() {
    fails_with("a combine of 2 tokens followed a dispatch of 1", |pe, layer| {
        let (stream, one) = (pe.stream()?, layer.ids.slice(..3)?);
        let graph = stream.capture(|stream| layer.exchange.dispatch(stream, &one, &[]))?;
        layer.dispatch().and_then(|()| layer.exchange.skip_combine(&layer.stream))?;
        layer.stream.replay(&graph).and_then(|()| layer.combine())
    });
}

#[test]
fn too_few_rows_in_order_of_expert_are_named() {
    fails_with("chosen 4 times, but there are only 2 rows", |pe, layer| {
        let groups = Groups::new(pe, &layer.exchange)?;
        layer.dispatch().and_then(|()| groups.sort(&layer.stream))?;
        groups.gather(&layer.stream, &layer.out, &layer.exchange.received(0)?)
    });
}

#[test]
fn an_absent_member_is_named_at_the_deadline() {
    if compiler::is_missing() {
        return;
    }
    // This fills the cache, for which the deadline below leaves no time.
    on_the_fast_engine(|pe| Layer::new(pe).map(drop)).unwrap();
    let mut settings = Settings::from_env().unwrap();
    (settings.backend, settings.pes) = (Some("mock".into()), 2);
    settings.timeout = Duration::from_secs(2);
    let ended = anyshmem::run_with(&settings, |pe| {
        let mut layer = Layer::new(pe)?;
        while pe.rank() == 1 {
            layer.stream.synchronize().and_then(|()| layer.stream.fence())?;
            std::thread::sleep(Duration::from_millis(20));
        }
        layer.dispatch().and_then(|()| layer.stream.synchronize())
    });
    assert!(
        matches!(&ended, Err(Error::Timeout { pe: 0, missing, .. }) if *missing == [1]),
        "{ended:?}"
    );
}
