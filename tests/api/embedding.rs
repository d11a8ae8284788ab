//! Joining by unique id.

use std::io::{BufRead, BufReader, Read};
use std::sync::OnceLock;
use std::thread;
use std::time::Duration;

use anyshmem::{Error, Pe, ReduceOp, Result, Settings, UniqueId};

use crate::process::{again, alone, passed, role};
use crate::{CORES, assert_error, mock};

fn to_hex(id: &UniqueId) -> String {
    id.to_bytes().iter().map(|byte| format!("{byte:02x}")).collect()
}

fn from_hex(hex: &str) -> UniqueId {
    let byte = |at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap();
    UniqueId::from_bytes(&(0..hex.len()).step_by(2).map(byte).collect::<Vec<_>>()).unwrap()
}

fn impatient() -> Settings {
    let mut settings = mock(1);
    settings.timeout = Duration::from_secs(2);
    settings
}

fn sum_of_ranks(pe: &Pe) -> Result<u64> {
    let (values, stream) = (pe.alloc_from(&vec![pe.rank() as u64; 50_000])?, pe.stream()?);
    stream.all_reduce(pe.world(), &values, &values, ReduceOp::Sum)?;
    stream.synchronize()?;
    Ok(pe.to_vec(&values)?[49_999])
}

/// Joins as each of `places`, a rank and a size, on a thread of its own.
fn join_all(id: &UniqueId, places: &[(usize, usize)], settings: &Settings) -> Vec<Result<Pe>> {
    thread::scope(|scope| {
        let join = |&(rank, n_pes)| scope.spawn(move || anyshmem::join(id, rank, n_pes, settings));
        let threads: Vec<_> = places.iter().map(join).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

#[test]
fn unrelated_processes_join_work_and_finish() {
    if let Some(role) = role() {
        let (rank, id) = role.split_once(' ').unwrap();
        let pe = anyshmem::join(&from_hex(id), rank.parse().unwrap(), 3, &mock(1)).unwrap();
        assert_eq!(sum_of_ranks(&pe), Ok(3));
        assert_eq!(pe.all_gather(pe.node(), &[std::process::id()]).unwrap().len(), 3);
        return pe.finish().unwrap();
    }
    // The process that makes the id is not one of the PEs.
    let id = anyshmem::unique_id(&mock(1)).unwrap();
    let test = "embedding::unrelated_processes_join_work_and_finish";
    let children = [2, 0, 1].map(|rank| again(test, &format!("{rank} {}", to_hex(&id))).spawn());
    children.into_iter().for_each(|child| drop(passed(child.unwrap())));
    assert_error!(anyshmem::join(&id, 0, 3, &mock(1)), Error::Launch { .. });
}

#[test]
fn a_process_that_only_makes_ids_does_not_keep_their_worlds() {
    let test = "embedding::a_process_that_only_makes_ids_does_not_keep_their_worlds";
    if let Some(id) = role().and_then(|role| Some(from_hex(role.strip_prefix("join ")?))) {
        return anyshmem::join(&id, 0, 1, &mock(1)).unwrap().finish().unwrap();
    }
    alone(test, || {
        let waiting = anyshmem::unique_id(&mock(1)).unwrap();
        let open_files = [(); 5].map(|()| {
            let id = anyshmem::unique_id(&mock(1)).unwrap();
            passed(again(test, &format!("join {}", to_hex(&id))).spawn().unwrap());
            std::fs::read_dir("/proc/self/fd").unwrap().count()
        });
        assert_eq!(open_files, [open_files[0]; 5]);
        anyshmem::join(&waiting, 0, 1, &mock(1)).unwrap().finish().unwrap();
    });
}

#[test]
fn an_id_whose_maker_has_exited_is_refused() {
    if role().is_some() {
        return println!("<{}>", to_hex(&anyshmem::unique_id(&mock(1)).unwrap()));
    }
    let test = "embedding::an_id_whose_maker_has_exited_is_refused";
    let (stdout, _) = passed(again(test, "maker").spawn().unwrap());
    let id = from_hex(stdout.split(['<', '>']).nth(1).unwrap());
    assert_error!(anyshmem::join(&id, 0, 2, &mock(1)), Error::Launch { .. }, "must still run");
}

#[test]
fn a_process_may_exit_without_finishing_and_its_peer_names_it() {
    if role().is_some() {
        let id = anyshmem::unique_id(&mock(1)).unwrap();
        println!("<{}>", to_hex(&id));
        let pe = anyshmem::join(&id, 1, 2, &mock(1)).unwrap();
        let (never, stream) = (pe.signal().unwrap(), pe.stream().unwrap());
        // Neither this wait nor the missing finish may keep the process from exiting cleanly.
        return stream.wait_until(&never, anyshmem::Cmp::Eq(1)).unwrap();
    }
    let _share = CORES.read();
    let test = "embedding::a_process_may_exit_without_finishing_and_its_peer_names_it";
    let mut child = again(test, "quitter").spawn().unwrap();
    let mut stdout = BufReader::new(child.stdout.take().unwrap());
    let line = stdout.by_ref().lines().map(|line| line.unwrap()).find(|line| line.contains('<'));
    let id = from_hex(line.unwrap().split(['<', '>']).nth(1).unwrap());
    let pe = anyshmem::join(&id, 0, 2, &impatient()).unwrap();
    pe.signal().unwrap();
    assert!(child.wait().unwrap().success());
    assert_error!(pe.finish(), Error::PeerFailed { pe: 1, .. }, "it exited");
}

#[test]
fn an_id_serves_once() {
    let id = anyshmem::unique_id(&mock(1)).unwrap();
    anyshmem::join(&id, 0, 1, &mock(1)).unwrap().finish().unwrap();
    // The next world may well get the same file descriptor.
    let next = anyshmem::unique_id(&mock(1)).unwrap();
    assert_error!(anyshmem::join(&id, 0, 1, &mock(1)), Error::Launch { .. }, "serves once");
    anyshmem::join(&next, 0, 1, &mock(1)).unwrap().finish().unwrap();
}

#[test]
fn a_duplicate_rank_is_refused_and_the_missing_one_is_named() {
    let _share = CORES.read();
    let id = anyshmem::unique_id(&mock(1)).unwrap();
    let mut results = join_all(&id, &[(0, 2), (0, 2)], &impatient());
    results.sort_by_key(|result| matches!(result, Err(Error::Launch { .. })));
    assert_error!(results.pop().unwrap(), Error::Launch { .. }, "rank 0 has already joined");
    assert_error!(results.pop().unwrap(), Error::Timeout { ref missing, .. } if missing[..] == [1]);
}

#[test]
fn different_sizes_are_refused_with_both_numbers() {
    let _share = CORES.read();
    let id = anyshmem::unique_id(&mock(1)).unwrap();
    let results = join_all(&id, &[(0, 5), (1, 7)], &impatient());
    let errors: Vec<_> = results.into_iter().map(|result| result.unwrap_err()).collect();
    let names_both =
        |error: &Error| ["of 5", "of 7"].iter().all(|it| error.to_string().contains(it));
    assert!(errors.iter().any(names_both), "{errors:?}");
}

#[test]
fn different_settings_are_refused_on_both_pes() {
    type Change = fn(&mut Settings);
    let changes: [(&str, Change); 3] = [
        ("SHMEM_SYMMETRIC_SIZE", |it| it.symmetric_size = Some(1 << 20)),
        ("SHMEM_MAX_TEAMS", |it| it.max_teams = 1),
        ("SHMEM_PEER_ACCESS", |it| it.peer_access = false),
    ];
    for (name, change) in changes {
        let (id, mut other) = (anyshmem::unique_id(&mock(1)).unwrap(), mock(1));
        change(&mut other);
        thread::scope(|scope| {
            scope.spawn(|| {
                assert_error!(anyshmem::join(&id, 1, 2, &other), Error::Disagreement { .. }, name)
            });
            assert_error!(anyshmem::join(&id, 0, 2, &mock(1)), Error::Disagreement { .. }, name);
        });
    }
}

#[test]
fn bad_places_and_bytes_are_refused() {
    let (id, settings) = (anyshmem::unique_id(&mock(1)).unwrap(), mock(1));
    assert_error!(anyshmem::join(&id, 2, 2, &settings), Error::NoSuchPe { rank: 2, size: 2 });
    assert_error!(anyshmem::join(&id, 0, 0, &settings), Error::NoSuchPe { .. });
    assert_error!(anyshmem::join(&id, 0, usize::MAX, &settings), Error::Launch { .. }, "1024");
    assert_error!(UniqueId::from_bytes(&[]), Error::Launch { .. }, "0 bytes");
    assert_error!(UniqueId::from_bytes(&[0; 128]), Error::Launch { .. }, "128 bytes");
    let bytes = id.to_bytes();
    let cut = UniqueId::from_bytes(&bytes[..bytes.len() - 1]).unwrap();
    assert_error!(anyshmem::join(&cut, 0, 1, &settings), Error::Launch { .. }, "unchanged");
    let foreign = UniqueId::new("other", id.payload().to_vec());
    assert_error!(anyshmem::join(&foreign, 0, 1, &settings), Error::UnknownBackend { .. });
    // None of that has spoilt the id.
    anyshmem::join(&id, 0, 1, &settings).unwrap().finish().unwrap();
}

#[test]
fn dropping_a_pe_ends_its_waits_and_does_not_finish() {
    let id = anyshmem::unique_id(&mock(1)).unwrap();
    let mut pes = join_all(&id, &[(0, 2), (1, 2)], &mock(1));
    let (dropped, other) = (pes.remove(0).unwrap(), pes.remove(0).unwrap());
    let stream = dropped.stream().unwrap();
    stream.barrier(dropped.world()).unwrap();
    drop(dropped);
    assert_eq!(stream.synchronize(), Err(Error::Finished));
    assert_eq!(other.to_vec(&other.alloc_local::<u8>(2).unwrap()), Ok(vec![0, 0]));
}

#[test]
fn an_abort_reaches_the_peers_with_its_words() {
    let id = anyshmem::unique_id(&mock(1)).unwrap();
    let mut pes = join_all(&id, &[(0, 2), (1, 2)], &mock(1));
    let (waiter, quitter) = (pes.remove(0).unwrap(), pes.remove(0).unwrap());
    let waiting = thread::spawn(move || waiter.finish());
    quitter.abort(&Error::other("the checkpoint is corrupt"));
    assert_error!(
        waiting.join().unwrap(),
        Error::PeerFailed { pe: 1, .. },
        "checkpoint is corrupt"
    );
    assert_error!(quitter.finish(), Error::PeerFailed { pe: 1, .. }, "checkpoint is corrupt");
}

#[test]
fn after_an_abort_the_pes_own_calls_give_a_fatal_error() {
    for backend in ["mock", "check"] {
        let mut settings = mock(1);
        settings.backend = Some(backend.into());
        let seen = OnceLock::new();
        let ended = anyshmem::run_with(&settings, |pe| {
            pe.abort(&Error::other("the checkpoint is corrupt"));
            seen.get_or_init(|| pe.signal().unwrap_err());
            Ok(())
        });
        assert!(seen.get().unwrap().is_fatal(), "{backend}: {seen:?}");
        assert_error!(ended, _, "checkpoint is corrupt");
    }
}
