//! Settings as people type them, and backends that cannot be had.

use anyshmem::{Error, Settings};

use crate::process::{again, passed, role};
use crate::{assert_error, mock};

#[test]
fn variables_are_read_as_people_type_them_or_refused_by_name() {
    if role().is_some() {
        let ended = anyshmem::run(|pe| {
            let (name, n_pes, capacity) = (pe.backend_name(), pe.n_pes(), pe.heap_usage().capacity);
            if pe.rank() == 0 {
                println!("{name}, {n_pes} PEs, capacity {capacity:?}.");
            }
            Ok(())
        });
        return println!("{ended:?}");
    }
    for (name, value, expected) in [
        ("SHMEM_BACKEND", "MOCK", "mock, 4 PEs, capacity None."),
        ("SHMEM_BACKEND", " mock ", "mock, 4 PEs"),
        ("SHMEM_BACKEND", " NCCL", "there is no backend called \"nccl\"; this program has:"),
        ("SHMEM_PES", " 7 ", "mock, 7 PEs"),
        ("SHMEM_PES", "0", "SHMEM_PES=\"0\" is not valid"),
        ("SHMEM_PES", "1025", "from 1 to 1024"),
        ("SHMEM_SYMMETRIC_SIZE", "512M", "Some(536870912)"),
        ("SHMEM_SYMMETRIC_SIZE", "512MiB", "Some(536870912)"),
        ("SHMEM_SYMMETRIC_SIZE", "1.5g", "Some(1610612736)"),
        ("SHMEM_SYMMETRIC_SIZE", "lots", "SHMEM_SYMMETRIC_SIZE=\"lots\" is not valid"),
        ("SHMEM_TIMEOUT", "-1", "SHMEM_TIMEOUT=\"-1\" is not valid"),
    ] {
        let test = "starting::variables_are_read_as_people_type_them_or_refused_by_name";
        let child = again(test, "run").env("SHMEM_BACKEND", "mock").env(name, value).spawn();
        let (stdout, _) = passed(child.unwrap());
        assert!(stdout.contains(expected), "{name}={value:?}: {stdout}");
    }
}

#[test]
fn an_unknown_backend_is_named_with_those_that_exist() {
    let mut settings = mock(1);
    settings.backend = Some("mok".into());
    assert_error!(
        anyshmem::run_with(&settings, |_| Ok(())),
        Error::UnknownBackend { ref name, ref known } if name == "mok" && known.contains(&"mock")
    );
}

#[test]
fn asking_for_nvshmem_never_gives_the_mock() {
    let mut settings = mock(1);
    settings.backend = Some(" NVSHMEM ".into());
    match anyshmem::select(&settings) {
        Ok(selection) => assert_eq!(selection.name(), "nvshmem"),
        refused => assert_error!(refused, Error::Unavailable { backend: "nvshmem", .. }),
    }
}

#[test]
fn settings_made_in_code_are_refused_by_name() {
    let start = |change: fn(&mut Settings)| {
        let mut settings = mock(2);
        change(&mut settings);
        anyshmem::run_with(&settings, |_| Ok(()))
    };
    assert_error!(start(|it| it.pes = 0), Error::Setting { name: "SHMEM_PES", .. });
    assert_error!(start(|it| it.pes = 1025), Error::Setting { name: "SHMEM_PES", .. }, "1025");
    assert_error!(
        start(|it| it.max_teams = usize::MAX),
        Error::Setting { name: "SHMEM_MAX_TEAMS", .. }
    );
    assert_error!(start(|it| it.symmetric_size = Some(0)), Error::Setting { .. }, "SIZE=\"0\"");
    assert_error!(start(|it| it.timeout = std::time::Duration::MAX), Error::Setting { .. });
}

#[test]
fn extreme_limits_work() {
    let mut settings = mock(2);
    (settings.max_teams, settings.symmetric_size) = (0, Some(1));
    anyshmem::run_with(&settings, |pe| {
        assert_error!(pe.split_2d(pe.world(), 1), Error::TeamLimit { limit: 0, .. });
        let capacity = pe.heap_usage().capacity.unwrap();
        assert_error!(
            pe.alloc::<u8>(capacity + 1),
            Error::OutOfMemory { setting: Some("SHMEM_SYMMETRIC_SIZE"), .. }
        );
        pe.alloc::<u8>(capacity).map(drop)
    })
    .unwrap();

    (settings.max_teams, settings.symmetric_size) = (256, Some(usize::MAX));
    anyshmem::run_with(&settings, |pe| {
        assert_error!(pe.alloc::<u8>(1 << 60), Error::OutOfMemory { setting: None, .. });
        let teams = (0..128).map(|_| pe.split_2d(pe.world(), 2)).collect::<Result<Vec<_>, _>>()?;
        assert_error!(pe.split_2d(pe.world(), 2), Error::TeamLimit { limit: 256, .. });
        assert_eq!(pe.all_gather(&teams[127].0, &[pe.rank()])?, [0, 1]);
        pe.alloc::<u8>(1).map(drop)
    })
    .unwrap();
}
