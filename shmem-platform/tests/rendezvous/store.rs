//! Ranks on several hosts that bootstrap through a fake of torchrun's store, on loopback.

use std::collections::HashMap;
use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

use super::*;

type Keys = Arc<Mutex<HashMap<Vec<u8>, Vec<u8>>>>;

/// Gives the port on which `serve` takes each connection.
fn listen(serve: impl Fn(TcpStream) -> io::Result<()> + Clone + Send + 'static) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    thread::spawn(move || {
        for client in listener.incoming() {
            let serve = serve.clone();
            thread::spawn(move || serve(client?));
        }
    });
    port.to_string()
}

fn fake_store() -> (String, Keys) {
    let keys = Keys::default();
    let served = keys.clone();
    (listen(move |client| serve(&client, &served)), keys)
}

fn serve(mut client: &TcpStream, keys: &Keys) -> io::Result<()> {
    let take = move |length| {
        let (mut client, mut bytes) = (client, vec![0; length]);
        client.read_exact(&mut bytes).map(|()| bytes)
    };
    let string = || take(usize::from_ne_bytes(take(8)?.try_into().unwrap()));
    assert_eq!(take(5)?, [0, 0xce, 0xf7, 0x85, 0x3c]);
    loop {
        let reply = match (take(1)?[0], string()?) {
            (2, key) => {
                let (expected, desired, mut keys) = (string()?, string()?, keys.lock().unwrap());
                if keys.get(&key).map_or(expected.is_empty(), |value| *value == expected) {
                    keys.insert(key.clone(), desired);
                }
                let value = keys.get(&key).unwrap_or(&expected);
                [&value.len().to_ne_bytes()[..], value].concat()
            }
            (8, key) => u64::from(keys.lock().unwrap().remove(&key).is_some()).to_ne_bytes().into(),
            (9, key) => {
                let value = string()?;
                keys.lock().unwrap().entry(key).or_default().extend(value);
                Vec::new()
            }
            (kind, _) => panic!("there is no request {kind}"),
        };
        client.write_all(&reply)?;
    }
}

/// Each rank has a host of its own, and the hosts spell the address in two ways. `more` comes first.
fn worker(port: &str, rank: usize, n_pes: usize, more: &[(&str, &str)]) -> Launch {
    let (address, rank, n_pes) =
        (["127.0.0.1", "localhost"][rank % 2], rank.to_string(), n_pes.to_string());
    let usual = [
        ("RANK", &*rank),
        ("WORLD_SIZE", &n_pes),
        ("LOCAL_RANK", "0"),
        ("LOCAL_WORLD_SIZE", "1"),
        ("MASTER_ADDR", address),
        ("MASTER_PORT", port),
        ("TORCHELASTIC_RUN_ID", "none"),
        ("TORCHELASTIC_USE_AGENT_STORE", "True"),
    ];
    launch(&[more, &usual].concat())
}

#[test]
fn jobs_at_once_and_rendezvous_in_a_row_never_mix_and_do_not_pile_up() {
    let (port, keys) = fake_store();
    on_ranks(0..8, |index| {
        let job = index / 4;
        let launch = worker(&port, index % 4, 4, &[("TORCHELASTIC_RUN_ID", &job.to_string())]);
        assert!(launch.can_rendezvous());
        for round in 0..20 {
            let id = |rank| Ok(vec![job as u8, round, rank as u8, b'\n', 255]);
            assert_eq!(launch.rendezvous("", LONG, || id(launch.rank())), id(0));
        }
    });
    let lines = |index: &Vec<u8>| index.iter().filter(|&&byte| byte == b'\n').count();
    let left: Vec<_> = keys.lock().unwrap().values().map(lines).collect();
    assert!(left.len() == 2 && left.iter().all(|&lines| lines <= 8), "{left:?}");
}

#[test]
fn workers_that_were_killed_before_a_restart_do_not_stand_in_for_the_new_ones() {
    let (port, keys) = fake_store();
    let index = "/anyshmem/TORCHELASTIC_RUN_ID=none";
    for (nonce, state) in ["New", "Asked", "Alive", "Claimed", "Answered"].iter().enumerate() {
        let (mailbox, mut keys) = (format!("2.3.{nonce}"), keys.lock().unwrap());
        keys.insert(format!("{index}/{mailbox}").into(), format!("{state} 0\nid:stale").into());
        keys.entry(index.into()).or_default().extend(format!("{mailbox}\n").bytes());
    }
    let bootstrap = |rank, timeout| worker(&port, rank, 3, &[]).rendezvous("", timeout, id);
    for result in on_ranks(0..2, |rank| bootstrap(rank, Duration::from_secs(1))) {
        let Err(Error::Timeout { missing, .. }) = result else { panic!("{result:?}") };
        assert_eq!(missing, [2]);
    }
    assert_eq!(on_ranks(0..3, |rank| bootstrap(rank, LONG)), [id(), id(), id()]);
    assert_eq!(keys.lock().unwrap().len(), 1);
}

#[test]
fn a_failure_to_make_the_id_and_a_difference_in_software_reach_everyone() {
    let (port, _) = fake_store();
    on_ranks(0..3, |rank| {
        let launch = worker(&port, rank, 3, &[]);
        let error = launch.rendezvous("", LONG, || Err(Error::other("no network"))).unwrap_err();
        assert!(error.to_string().ends_with("no network"), "{error}");
        let error = launch.rendezvous(["old", "old", "new"][rank], LONG, id).unwrap_err();
        assert!(error.to_string().contains("PE 0 runs old, but PE 2 runs new"), "{error}");
    });
}

#[test]
fn a_server_that_is_no_store_is_named() {
    let replying = |reply: &'static [u8]| {
        listen(move |mut client| {
            client.write_all(reply)?;
            io::copy(&mut client, &mut io::sink()).map(drop)
        })
    };
    for (port, why) in [
        (replying(b"HTTP/1.1 400 Bad Request"), "not that of a TCPStore"),
        (replying(b""), "did not reply"),
    ] {
        let error =
            worker(&port, 0, 2, &[]).rendezvous("", Duration::ZERO, id).unwrap_err().to_string();
        for part in [&format!("store at 127.0.0.1:{port}"), why, "SHMEM_RENDEZVOUS"] {
            assert!(error.contains(part), "{error}");
        }
    }
}

#[test]
fn a_shared_folder_serves_only_where_the_store_does_not() {
    let shared = tempdir().unwrap();
    let folder = ("SHMEM_RENDEZVOUS", shared.path().to_str().unwrap());
    let bootstrap = |port: &str, more: &[_], timeout| {
        on_ranks(0..2, |rank| worker(port, rank, 2, more).rendezvous("", timeout, id))
    };
    assert_eq!(bootstrap(&fake_store().0, &[folder], LONG), [id(), id()]);

    let hangs_up = listen(|_| Ok(()));
    assert_eq!(bootstrap(&hangs_up, &[folder, ("SHMEM_JOB_ID", "1")], LONG), [id(), id()]);
    for result in bootstrap(&hangs_up, &[folder], Duration::from_millis(100)) {
        assert!(result.unwrap_err().to_string().contains("spell MASTER_ADDR differently"));
    }
    assert!(
        !worker(&hangs_up, 0, 2, &[("TORCHELASTIC_USE_AGENT_STORE", "False")]).can_rendezvous()
    );
}
