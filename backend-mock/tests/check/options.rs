//! Seeds, vendor profiles and injected faults.

use std::collections::BTreeSet;
use std::sync::Mutex;
use std::thread;

use shmem_api::backend::Provider;
use shmem_api::{AtomicOp, Error, ReduceOp, Settings, Shmem, TeamRank};
use shmem_backend_mock::{Check, Checker, Mock, ReportKind, run};

#[test]
fn a_seed_always_gives_the_same_schedule_and_seeds_differ() {
    let tickets = |seed| {
        Checker::new(4).seeds(seed..seed + 1).run(|pe| {
            let counter = pe.alloc::<u32>(1)?;
            (0..3)
                .map(|_| pe.atomic(&counter, 0, AtomicOp::Add(1), 0))
                .collect::<Result<Vec<_>, _>>()
        })
    };
    let schedules: Vec<_> = (0..16).map(tickets).collect();
    assert_eq!(schedules, (0..16).map(tickets).collect::<Vec<_>>());
    assert!(BTreeSet::from_iter(schedules).len() >= 12);
}

#[test]
fn a_varied_reduction_order_exposes_a_test_that_assumes_one() {
    let sums = |checker: Checker| {
        let seen = Mutex::new(BTreeSet::new());
        checker.run(|pe| {
            let (value, stream) =
                (pe.alloc_from(&[[1e8_f32, 1.0, -1e8, 1.0][pe.rank()]])?, pe.stream()?);
            stream.all_reduce(pe.world(), &value, &value, ReduceOp::Sum)?;
            stream.synchronize()?;
            let all = pe.all_gather(pe.world(), &pe.to_vec(&value)?)?;
            assert_eq!(all, [all[0]; 4]);
            seen.lock().unwrap().insert(all[0] as i32);
            Ok(())
        });
        Vec::from_iter(seen.into_inner().unwrap())
    };
    assert_eq!(sums(Checker::new(4)), [1]);
    assert_eq!(sums(Checker::new(4).vary_reduction_order()), [0, 1, 2]);
}

#[test]
fn a_profile_can_unmap_peers() {
    let mapped = |checker: Checker| {
        checker.run(|pe| Ok((pe.peer_ptr(&pe.alloc::<u8>(1)?, 0)?.is_some(), pe.shared().size())))
    };
    assert_eq!(mapped(Checker::new(2)), [(true, 2), (true, 2)]);
    assert_eq!(mapped(Checker::new(2).without_peer_access()), [(true, 1), (false, 1)]);
}

#[test]
fn a_profile_can_limit_the_heap_and_the_teams() {
    Checker::new(2).heap_size(1 << 20).max_teams(1).run(|pe| {
        assert!(matches!(
            pe.alloc::<u8>(2 << 20),
            Err(Error::OutOfMemory { setting: Some("SHMEM_SYMMETRIC_SIZE"), .. })
        ));
        let split = || pe.split_strided(pe.world(), TeamRank(0), 1, 2);
        let first = split()?;
        assert!(matches!(split(), Err(Error::TeamLimit { limit: 1, .. })));
        drop(first);
        pe.barrier(&split()?.unwrap())
    });
}

#[test]
fn an_injected_allocation_failure_hits_all_pes_once() {
    let results = Checker::new(3).fail_allocation(1).run(|pe| {
        Ok([(); 3].map(|()| matches!(pe.alloc::<u8>(8), Err(Error::OutOfMemory { .. }))))
    });
    assert_eq!(results, [[false, true, false]; 3]);
}

#[test]
fn a_report_of_a_limit_names_the_option_behind_it() {
    let checker = || Checker::new(2).heap_size(1 << 20);
    for (checker, bytes, phrase) in [
        (checker(), 2 << 20, "`Checker::heap_size` takes the place of SHMEM_SYMMETRIC_SIZE"),
        (checker().max_teams(0), 9, "`Checker::max_teams` takes the place of SHMEM_MAX_TEAMS"),
        (checker().fail_allocation(0), 9, "`fail_allocation(0)` injected this failure"),
        (checker().fail_allocation(0), 9, "allocate 9 bytes"),
        (checker().fail_allocation(0), 9, "0 are in use, and the heap is limited to 0 by free"),
    ] {
        let report = checker.try_run(|pe| {
            pe.alloc::<u8>(bytes)?;
            pe.split_2d(pe.world(), 1).map(drop)
        });
        let text = report.unwrap_err().to_string();
        assert!(text.contains(phrase), "{text}");
    }
}

#[test]
fn a_killed_pe_fails_its_peers() {
    let errors = Mutex::new(Vec::new());
    let report = Checker::new(3).kill(1, 2).try_run(|pe| {
        pe.alloc::<u8>(1)?;
        let failure = (0..5).find_map(|round| Some((round, pe.barrier(pe.world()).err()?)));
        errors.lock().unwrap().push((pe.rank(), failure.unwrap()));
        Ok(())
    });
    let report = report.unwrap_err();
    assert_eq!(report.kind(), ReportKind::Failed);
    assert!(report.to_string().starts_with("error: PE 1 failed"), "{report}");
    let errors = errors.into_inner().unwrap();
    assert_eq!(errors.len(), 3);
    for (rank, (round, error)) in errors {
        assert!(if rank == 1 {
            round == 2
        } else {
            matches!(error, Error::PeerFailed { pe: 1, .. })
        });
    }
}

#[test]
fn options_that_make_no_sense_are_refused() {
    for (checker, phrase) in [
        (Checker::new(0), "from 1 to 1024"),
        (Checker::new(usize::MAX), "from 1 to 1024"),
        (Checker::new(2).seeds(3..3), "are empty"),
        (Checker::new(2).kill(2, 0), "no rank 2"),
        (Checker::new(2).heap_size(0), "above zero"),
        (Checker::new(2).max_teams(usize::MAX), "0 to 1024"),
        (Checker::new(0), "`n_pes` takes the place of SHMEM_PES"),
        (Checker::new(2).heap_size(0), "`Checker::heap_size`"),
    ] {
        let report = checker.try_run(|_| Ok(())).unwrap_err();
        assert!(
            report.kind() == ReportKind::Setup && report.to_string().contains(phrase),
            "{report}"
        );
    }
}

#[test]
fn worlds_run_side_by_side_without_cross_talk() {
    thread::scope(|scope| {
        for world in 0..8 {
            scope.spawn(move || {
                let sums = run(3, |pe| {
                    let (value, stream) = (pe.alloc_from(&[world])?, pe.stream()?);
                    stream.all_reduce(pe.world(), &value, &value, ReduceOp::Sum)?;
                    stream.synchronize()?;
                    pe.to_vec(&value)
                });
                assert_eq!(sums, [[3 * world]; 3]);
            });
        }
    });
}

#[test]
fn a_backend_with_fewer_teams_than_its_pe_expects_refuses_the_split() {
    fn split_on(provider: impl Provider<Backend: Shmem>) {
        let mut few = Settings::default();
        (few.pes, few.max_teams) = (2, 1);
        let backends = provider.start(&few).unwrap();
        let ran = shmem_api::run(backends, &Settings::default(), |pe| {
            let _first = pe.split_strided(pe.world(), TeamRank(0), 1, 2)?;
            let second = pe.split_strided(pe.world(), TeamRank(0), 1, 1);
            assert!(matches!(second, Err(Error::TeamLimit { limit: 1, .. })), "{second:?}");
            pe.barrier(pe.world())
        });
        ran.unwrap();
    }
    split_on(Check);
    split_on(Mock);
}

#[test]
fn results_that_depend_on_the_schedule_are_reported_on_request() {
    let draw = |pe: &crate::Pe| pe.atomic(&pe.alloc::<u64>(1)?, 0, AtomicOp::Add(1), 0);
    assert_eq!(Checker::new(3).run(draw).iter().sum::<u64>(), 3);
    let report = Checker::new(3).try_run_comparing(draw).unwrap_err();
    assert_eq!(report.kind(), ReportKind::Unstable);
    for seed in [0, report.seed().unwrap()] {
        assert!(report.to_string().contains(&format!("result: under seed {seed}, ")), "{report}");
    }
    assert_eq!(Checker::new(3).run_comparing(|pe| draw(pe).map(|it| it < 3)), [true; 3]);
}
