//! The vendors' own names on the mock, where their rules differ from ours.

use std::time::Duration;

use anyshmem::mock::ReportKind::*;
use anyshmem::{Cmp, Grid, Pe, run_with};

use crate::twins::{BLOCK, Scene, THREAD, caught, twins};
use crate::{ENGINES, assert_has, compiler, launch, marked_lines, settings};

const SOURCE: (&str, &str) = ("vendors.cu", include_str!("vendors.cu"));

twins! {
    SOURCE;
    a_signal_covers_a_store_only_after_a_fence: "store_then_signal" on THREAD => Race "a vendor's signal";
    a_signal_covers_a_get: "load_then_answer" on THREAD => Race "`get` reads";
    a_put_must_not_end_a_wait: "put_as_a_flag" on THREAD => Race "not with plain accesses";
    a_put_nbi_reads_until_a_quiet: "reuse_a_source" on BLOCK => Race "before reusing the source";
    a_collectives_destination_must_be_ready: "destination_not_ready" on BLOCK => Race;
    a_workgroups_put_has_no_barrier_before_it: "workgroup_puts_early" on BLOCK => Race "threads of a block";
    a_wait_vouches_for_no_word_that_is_left_out: "some_words" on THREAD => Race "element 0 of";
}

#[test]
fn a_quiet_covers_the_pes_earlier_kernels() {
    caught(SOURCE, Race, &["put", "notify_and_load"], &["has not completed"], |scene| {
        scene.launch("put", THREAD).and_then(|()| scene.launch("notify_and_load", THREAD))
    });
}

#[test]
fn a_streams_quiet_completes_a_get_nbi() {
    caught(SOURCE, Race, &["get", "load"], &["non-blocking get"], |scene| {
        scene.launch("get", THREAD)?;
        if scene.fixed {
            scene.stream.quiet()?;
        }
        scene.launch("load", THREAD)
    });
}

#[test]
fn a_network_reaches_only_symmetric_memory() {
    if compiler::is_missing() {
        return;
    }
    let program = |pe: &Pe| {
        let scene = Scene::new(pe, SOURCE, false)?;
        scene.launch("put_from_a_variable", THREAD).and_then(|()| scene.stream.synchronize())
    };
    for engine in ENGINES {
        let mut settings = settings(engine, 2);
        run_with(&settings, program).unwrap();
        settings.peer_access = false;
        let line = &marked_lines(SOURCE, "put_from_a_variable")[0];
        assert_has(run_with(&settings, program).unwrap_err(), ["symmetric memory", line]);
    }
}

#[test]
fn each_of_nvshmems_families_gives_its_result() {
    if compiler::is_missing() {
        return;
    }
    for engine in ENGINES {
        let program = |pe: &Pe| {
            let source = include_str!("nvshmem_calls.cu");
            // SAFETY: the source is ours.
            let module =
                unsafe { pe.compile_named("nvshmem_calls.cu", source, &[], &["each_family"]) }?;
            let (words, signals, stream) = (pe.alloc::<i32>(64 * 3)?, pe.signals(3)?, pe.stream()?);
            launch(&stream, &module.kernel("each_family")?, Grid::new(1, 32), &[&words, &signals])?;
            stream.synchronize()?;
            pe.wait_until(&signals.get(2)?, Cmp::Ne(0), Duration::MAX)
        };
        assert_eq!(run_with(&settings(engine, 3), program), Ok(vec![1; 3]), "on {engine}");
    }
}
