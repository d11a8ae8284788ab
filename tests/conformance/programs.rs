//! Random race-free programs against the sequential model. A failure shrinks to a few steps.

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestError, TestRunner};
use shmem_conformance::Program;

use crate::settings;

fn search(backend: &str, cases: u32) -> Result<(), TestError<(usize, Program)>> {
    let (rng_seed, failure_persistence) = (RngSeed::Fixed(1), None);
    let config =
        Config { cases, rng_seed, failure_persistence, max_shrink_iters: 400, ..Config::default() };
    TestRunner::new(config).run(&(1..=5_usize, Program::strategy()), |(n_pes, program)| {
        let differences =
            anyshmem::run_with(&settings(backend, n_pes), |pe| program.first_difference(pe))?;
        prop_assert_eq!(differences, vec![None; n_pes]);
        Ok(())
    })
}

#[test]
fn the_mock_agrees_with_the_model() {
    search("mock", 200).unwrap();
}

#[test]
fn the_checker_finds_no_race_and_agrees_with_the_model() {
    search("check", 60).unwrap();
}

#[test]
fn puts_that_land_as_late_as_they_may_agree_with_the_model() {
    search("outsider", 60).unwrap();
}

#[test]
fn a_signal_that_overtakes_its_payload_is_found() {
    let Err(TestError::Fail(_, (_, program))) = search("unfenced", 2000) else {
        panic!("the flaw went unnoticed");
    };
    assert!(format!("{program:?}").contains("PutSignal"), "{program:#?}");
}
