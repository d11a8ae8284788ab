//! Ranks that bootstrap through a folder. Threads stand in for the processes.

mod store;

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use shmem_api::{Error, Result};
use shmem_platform::Launch;
use shmem_platform::internal::JobFolder;
use tempfile::tempdir;

const LONG: Duration = Duration::from_secs(60);

fn launch(pairs: &[(&str, &str)]) -> Launch {
    let lookup = |name: &str| pairs.iter().find(|pair| pair.0 == name).map(|pair| pair.1.into());
    Launch::detect_with(lookup).unwrap().unwrap()
}

fn torchrun(temp: &Path, port: &str, rank: usize, n_pes: usize) -> Launch {
    let (rank, n_pes) = (rank.to_string(), n_pes.to_string());
    launch(&[
        ("RANK", &rank),
        ("LOCAL_RANK", &rank),
        ("WORLD_SIZE", &n_pes),
        ("LOCAL_WORLD_SIZE", &n_pes),
        ("MASTER_PORT", port),
        ("TMPDIR", temp.to_str().unwrap()),
    ])
}

fn on_ranks<T: Send>(
    ranks: impl IntoIterator<Item = usize>,
    body: impl Fn(usize) -> T + Sync,
) -> Vec<T> {
    thread::scope(|scope| {
        let body = &body;
        let threads: Vec<_> = ranks.into_iter().map(|r| scope.spawn(move || body(r))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

fn entries(folder: &Path) -> Vec<PathBuf> {
    fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect()
}

fn id() -> Result<Vec<u8>> {
    Ok(vec![0, 255, b':', b'\n'])
}

/// The folder that the job on port 1 uses, made anew after checking how the job made it.
fn remake_folder(temp: &Path) -> PathBuf {
    let mut folder = PathBuf::new();
    let look = || {
        folder = entries(temp).remove(0);
        assert_eq!(fs::metadata(&folder).unwrap().mode() & 0o777, 0o700);
        assert_eq!(fs::metadata(&entries(&folder)[0]).unwrap().mode() & 0o777, 0o600);
        id()
    };
    torchrun(temp, "1", 0, 3).rendezvous("", Duration::ZERO, look).unwrap_err();
    fs::create_dir(&folder).unwrap();
    fs::set_permissions(&folder, fs::Permissions::from_mode(0o700)).unwrap();
    folder
}

/// Files as killed processes of a three-rank job would leave them, in every state.
fn leave_stale_files(folder: &Path) {
    for (nonce, state) in ["New", "Asked", "Alive", "Claimed", "Answered"].iter().enumerate() {
        for rank in 0..3 {
            fs::write(folder.join(format!("{rank}.3.{nonce}.{state}")), "id:stale").unwrap();
        }
    }
}

#[test]
fn jobs_at_once_and_rendezvous_in_a_row_never_mix_and_leave_nothing() {
    let temp = tempdir().unwrap();
    on_ranks(0..10, |index| {
        let job = index / 5;
        let launch = torchrun(temp.path(), &job.to_string(), index % 5, 5);
        for round in 0..100 {
            let make = || Ok(vec![job as u8, round, launch.rank() as u8]);
            assert_eq!(launch.rendezvous("", LONG, make), Ok(vec![job as u8, round, 0]));
        }
    });
    assert_eq!(entries(temp.path()), [] as [PathBuf; 0]);
}

#[test]
fn every_rank_names_the_same_absentees() {
    for (present, absent) in [([0, 2, 3], [1, 4]), ([1, 2, 4], [0, 3])] {
        let temp = tempdir().unwrap();
        let bootstrap = |rank| {
            torchrun(temp.path(), "1", rank, 5).rendezvous("", Duration::from_millis(1500), id)
        };
        for (result, rank) in on_ranks(present, bootstrap).into_iter().zip(present) {
            let Err(Error::Timeout { pe, missing, .. }) = result else { panic!("{result:?}") };
            assert_eq!((pe, missing), (rank, absent.to_vec()));
        }
        assert_eq!(entries(temp.path()), [] as [PathBuf; 0]);
    }
}

#[test]
fn a_failure_to_make_the_id_reaches_everyone_and_the_next_rendezvous_works() {
    let temp = tempdir().unwrap();
    let start = Instant::now();
    on_ranks(0..4, |rank| {
        let launch = torchrun(temp.path(), "1", rank, 4);
        let error = launch.rendezvous("", LONG, || Err(Error::other("no network"))).unwrap_err();
        let expected = if rank == 0 { "no network" } else { "PE 0 failed: no network" };
        assert_eq!(error.to_string(), expected);
        assert_eq!(launch.rendezvous("", LONG, id), id());
    });
    assert!(start.elapsed() < LONG / 2);
    assert_eq!(entries(temp.path()), [] as [PathBuf; 0]);
}

#[test]
fn a_dead_jobs_files_are_ignored_and_removed() {
    let temp = tempdir().unwrap();
    leave_stale_files(&remake_folder(temp.path()));
    let ids = on_ranks(0..3, |rank| torchrun(temp.path(), "1", rank, 3).rendezvous("", LONG, id));
    assert_eq!(ids, [id(), id(), id()]);
    assert_eq!(entries(temp.path()), [] as [PathBuf; 0]);
}

#[test]
fn a_dead_jobs_files_do_not_stand_in_for_an_absent_rank() {
    let temp = tempdir().unwrap();
    leave_stale_files(&remake_folder(temp.path()));
    let bootstrap =
        |rank| torchrun(temp.path(), "1", rank, 3).rendezvous("", Duration::from_secs(1), id);
    for result in on_ranks(0..2, bootstrap) {
        assert!(
            matches!(&result, Err(Error::Timeout { missing, .. }) if *missing == [2]),
            "{result:?}"
        );
    }
}

#[test]
fn ranks_that_time_out_together_are_not_misled_by_each_others_answers() {
    on_ranks(0..4, |_| {
        let temp = tempdir().unwrap();
        let folder = remake_folder(temp.path());
        // So many that one rank is still answering them when the other's time runs out.
        for nonce in 0..300 {
            fs::write(folder.join(format!("2.3.{nonce}.Asked")), "").unwrap();
        }
        let timeout = Duration::from_secs(2);
        let bootstrap = |rank| torchrun(temp.path(), "1", rank, 3).rendezvous("", timeout, id);
        for result in on_ranks(0..2, bootstrap) {
            let Err(Error::Timeout { missing, .. }) = result else { panic!("{result:?}") };
            assert_eq!(missing, [2]);
        }
    });
}

#[test]
fn a_folder_that_others_can_enter_is_refused() {
    let temp = tempdir().unwrap();
    let folder = remake_folder(temp.path());
    fs::set_permissions(&folder, fs::Permissions::from_mode(0o755)).unwrap();
    let error = torchrun(temp.path(), "1", 1, 3).rendezvous("", LONG, id).unwrap_err();
    assert!(error.to_string().contains("mode 755"), "{error}");
    assert_eq!(entries(&folder), [] as [PathBuf; 0]);
}

#[test]
fn ranks_that_contradict_each_other_are_refused() {
    for (places, mention) in
        [(&[(0, 2), (1, 3)][..], "PE 1 of 3"), (&[(0, 3), (1, 3), (1, 3)], "claim rank 1")]
    {
        let temp = tempdir().unwrap();
        on_ranks(0..places.len(), |index| {
            let (rank, n_pes) = places[index];
            let error =
                torchrun(temp.path(), "1", rank, n_pes).rendezvous("", LONG, id).unwrap_err();
            assert!(error.to_string().contains(mention), "{error}");
        });
    }
}

#[test]
fn several_hosts_need_a_shared_folder_and_a_name() {
    let shared = tempdir().unwrap();
    let path = shared.path().to_str().unwrap();
    let bootstrap = |rank: usize, folder, job| {
        let local = [("MPI_LOCALRANKID", "0"), ("MPI_LOCALNRANKS", "1"), ("PMI_SIZE", "2")];
        let rank = rank.to_string();
        let rest = [("PMI_RANK", &*rank), ("SHMEM_RENDEZVOUS", folder), ("SHMEM_JOB_ID", job)];
        launch(&[local, rest].concat()).rendezvous("", LONG, id)
    };
    let message = |folder, job| bootstrap(0, folder, job).unwrap_err().to_string();
    assert!(message("", "a").contains("set SHMEM_RENDEZVOUS"));
    assert!(message(path, "").contains("set SHMEM_JOB_ID"));
    let absent = format!("{path}/absent");
    assert!(message(&absent, "a").contains(&absent));
    assert_eq!(on_ranks(0..2, |rank| bootstrap(rank, path, "a")), [id(), id()]);
}

#[test]
fn the_launcher_and_its_pes_exchange_notes() {
    let temp = tempdir().unwrap();
    let folder = JobFolder::new(temp.path().into());
    let pe = |rank| {
        let variables = folder.variables(rank, 2);
        let lookup = |name: &str| variables.iter().find(|v| v.0 == name).map(|v| v.1.clone());
        Launch::detect_with(lookup).unwrap().unwrap()
    };

    pe(0).blame(&Error::PeerFailed { pe: 1, message: String::new() });
    pe(1).blame(&Error::PeerFailed { pe: 0, message: String::new() });
    assert_eq!((folder.culprit(), pe(0).check()), (Some(1), Ok(())));
    assert_eq!(on_ranks(0..2, |rank| pe(rank).rendezvous("", LONG, id)), [id(), id()]);
    assert_eq!(folder.culprit(), None);

    let membership = pe(1).enter();
    assert!(folder.is_needed(1) && !folder.is_needed(0));
    drop(membership);
    assert!(!folder.is_needed(1));

    folder.announce_exit(1);
    assert!(matches!(pe(0).rendezvous("", LONG, id), Err(Error::PeerFailed { pe: 1, .. })));
    folder.announce_end(Some(1), "it crashed");
    assert_eq!(pe(0).check().unwrap_err().to_string(), "PE 1 failed: it crashed");
}
