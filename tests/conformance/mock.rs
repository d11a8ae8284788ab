//! The suite on the mock, with threads as PEs.

use std::thread;

use crate::{assert_clean, compiler, run, settings};

fn ends_its_world(name: &str) -> bool {
    name.starts_with("failures::")
}

macro_rules! passes_at {
    ($($name:ident $n_pes:literal),*) => {$(
        #[test]
        fn $name() {
            assert_clean(&run(&settings("mock", $n_pes), false, |name| !ends_its_world(name)), $n_pes);
        }
    )*};
}

passes_at!(
    one_pe_passes 1, two_pes_pass 2, three_pes_pass 3, four_pes_pass 4,
    five_pes_pass 5, six_pes_pass 6, seven_pes_pass 7, eight_pes_pass 8
);

#[test]
fn every_failure_is_named_at_one_to_eight_pes() {
    // At once, because most of the time goes in waiting for timeouts.
    thread::scope(|scope| {
        for n_pes in 1..=8 {
            scope.spawn(move || {
                assert_clean(&run(&settings("mock", n_pes), true, ends_its_world), n_pes)
            });
        }
    });
}

#[test]
fn it_passes_with_peer_access_off_in_at_most_twelve_worlds() {
    let mut settings = settings("mock", 3);
    settings.peer_access = false;
    let report = run(&settings, false, |_| true);
    assert_clean(&report, 3);
    assert!(report.jobs <= 12, "{} worlds", report.jobs);
}

#[test]
fn both_engines_pass_on_uneven_pretend_hosts() {
    for engine in ["mock", "check"] {
        let mut settings = settings(engine, 3);
        settings.pretend_hosts = [1, 2].into();
        assert_clean(&run(&settings, false, |name| !ends_its_world(name)), 3);
    }
}

#[test]
fn both_engines_give_things_up_behind_a_wait() {
    for engine in ["mock", "check"] {
        let report = run(&settings(engine, 2), true, |name| name.ends_with("behind_a_wait"));
        assert_clean(&report, 2);
        assert_eq!(report.passed(), 4, "on {engine}:\n{report}");
    }
}

#[test]
fn both_engines_skip_no_kernel_case() {
    if compiler::is_missing() {
        return;
    }
    thread::scope(|scope| {
        for (engine, peer_access) in
            [("mock", true), ("mock", false), ("check", true), ("check", false)]
        {
            let mut settings = settings(engine, 3);
            settings.peer_access = peer_access;
            scope.spawn(move || {
                let report = run(&settings, true, |name| name.contains("kernels::"));
                assert_clean(&report, 3);
                assert_eq!(report.passed(), report.outcomes.len(), "on {engine}:\n{report}");
            });
        }
    });
}

#[test]
#[ignore = "it takes 10 GiB of memory and a minute"]
fn two_pes_pass_the_full_suite() {
    assert_clean(&run(&settings("mock", 2), true, |_| true), 2);
}
