//! Jobs on the mock that fail under `anyshmem run`.

use std::thread;
use std::time::Duration;

use libtest_mimic::Trial;

use crate::job::run;

pub const PROMPTLY: Duration = Duration::from_secs(2);

pub fn trials() -> Vec<Trial> {
    Vec::from(crate::trials! {
        every_kind_of_failure_ends_the_job_promptly_and_names_its_pe,
        a_killed_pe_is_named_though_a_peer_fails_by_itself_first,
        a_pe_that_exits_before_joining_is_named,
        a_pe_that_never_joins_is_named_by_the_timeout,
        a_timeout_names_the_absent_pe_and_each_last_call,
        a_pe_that_returns_while_streams_wait_for_it_is_named_promptly,
        the_last_line_names_the_pe_that_returned_early,
        a_hundred_random_kills_hang_nothing_and_leave_nothing,
    })
}

/// For jobs that spend most of their time asleep, until a deadline.
pub fn side_by_side<T: Send>(cases: impl IntoIterator<Item = T>, test: impl Fn(T) + Sync) {
    thread::scope(|scope| {
        for case in cases {
            scope.spawn(|| test(case));
        }
    });
}

fn every_kind_of_failure_ends_the_job_promptly_and_names_its_pe() {
    for (how, verdict, peers_hear) in [
        ("error", "exited with status 1", "PE 1 failed: no luck"),
        ("panic", "exited with status 1", "PE 1 failed: it panicked: no luck"),
        ("exit-0", "exited with status 0 while", "PE 1 failed: it exited"),
        ("exit-3", "exited with status 3", "PE 1 failed: it exited"),
        ("abort", "SIGABRT", "PE 1 failed: it was killed"),
        ("kill", "SIGKILL", "PE 1 failed: it was killed"),
    ] {
        let ended = run(&format!("ulimit -c 0; anyshmem run -n 3 -- $PE fail {how} 1"));
        assert!(ended.blamed(1).contains(verdict), "{ended}");
        ended.failed(&[peers_hear]);
        assert!(ended.since_fault() < PROMPTLY, "{how}: {:?}", ended.since_fault());
    }
}

fn a_killed_pe_is_named_though_a_peer_fails_by_itself_first() {
    // PE 1 stands for a process whose memory is gone, but which takes a moment to be seen dead.
    let ended = run("anyshmem run -n 2 -- sh -c \
        '[ $ANYSHMEM_RANK = 0 ] && exec $PE fail error 0; $PE fail error 0; kill -KILL $$'");
    assert!(ended.blamed(1).contains("SIGKILL") && ended.code == 137, "{ended}");
}

fn a_pe_that_exits_before_joining_is_named() {
    let ended = run("anyshmem run -n 4 -- $PE exit-first 2");
    ended.blamed(2);
    ended.failed(&["PE 2 failed: it exited without joining"]);
}

fn a_pe_that_never_joins_is_named_by_the_timeout() {
    let ended = run("SHMEM_TIMEOUT=2 anyshmem run -n 4 -- $PE sleep-first 2");
    assert!(ended.blamed(2).contains("hung"), "{ended}");
    ended.failed(&["the start of the job", "which PE 2 never reached"]);
}

fn a_timeout_names_the_absent_pe_and_each_last_call() {
    let cases = [
        ("sleep", "PE 5 entered alloc on the host"),
        ("signal", "PE 5 waited for the signal at heap offset"),
        ("team", "PE 5 entered sync on a stream"),
    ];
    side_by_side(cases, |(how, last_call)| {
        let ended = run(&format!("SHMEM_TIMEOUT=2500ms anyshmem run -n 8 -- $PE stray {how} 5"));
        let others = "PEs 0, 1, 2, 3, 4, 6, 7 entered barrier on a stream";
        ended.failed(&["which PE 5 never reached", last_call, others]);
        ended.blamed(5);
    });
}

fn a_pe_that_returns_while_streams_wait_for_it_is_named_promptly() {
    let ended = run("anyshmem run -n 4 -- $PE stray return 2");
    ended.failed(&["PE 2 entered finish", "entered barrier"]);
    assert!(ended.since_fault() < PROMPTLY, "{:?}", ended.since_fault());
}

fn the_last_line_names_the_pe_that_returned_early() {
    for round in 0..20 {
        let (n_pes, early) = (2 + round % 4, round / 4 % (2 + round % 4));
        run(&format!("anyshmem run -n {n_pes} -- $PE stray return {early}")).blamed(early);
    }
}

fn a_hundred_random_kills_hang_nothing_and_leave_nothing() {
    let mut random = fastrand::Rng::with_seed(8);
    let kills = [(); 100].map(|()| {
        // Spread over magnitudes, to hit the rendezvous and the start as well as the work.
        let (n_pes, magnitude) = (random.usize(2..=5), random.u32(8..=16));
        (n_pes, random.usize(..n_pes), random.u32(..1 << magnitude))
    });
    side_by_side(kills.chunks(25), |kills| {
        for &(n_pes, victim, micros) in kills {
            let ended =
                run(&format!("anyshmem run -n {n_pes} -- $PE killed-after {micros} {victim}"));
            assert!(ended.blamed(victim).ends_with("SIGKILL") && ended.code == 137, "{ended}");
            assert!(ended.since_fault() < PROMPTLY, "{:?}", ended.since_fault());
        }
    });
}
