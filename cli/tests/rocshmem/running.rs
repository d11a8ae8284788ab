//! Starting a world, and the calls that rocSHMEM would get wrong.

use std::thread;
use std::time::{Duration, Instant};

use anyshmem::platform::Launch;
use anyshmem::{Cmp, Device, Error, Pe, ReduceOp, Settings, Shmem, SignalOp, TeamRank};
use shmem_api::dynamic::{backend_of, visit};

use crate::machine::*;

fn machine(build: &str, variables: &[(&str, &str)]) -> Machine {
    let mut machine = Machine::with(build);
    for (name, value) in variables {
        machine.set(name, value);
    }
    machine
}

/// The error that ends a job before its program runs.
fn refusal(change: impl Fn(&mut Settings)) -> Error {
    let mut settings = Settings::from_env().unwrap();
    change(&mut settings);
    anyshmem::run_with(&settings, |_| Ok(())).unwrap_err()
}

/// Joins by unique id, once `prepare` has run with this PE's rank.
fn join_after(prepare: impl Fn(usize)) -> anyshmem::Result<Pe> {
    let (settings, launch) = (Settings::from_env()?, Launch::detect()?.unwrap());
    let make_id = || Ok(anyshmem::unique_id(&settings)?.to_bytes());
    let id = anyshmem::UniqueId::from_bytes(&launch.rendezvous("", settings.timeout, make_id)?)?;
    prepare(launch.rank());
    anyshmem::join(&id, launch.rank(), launch.n_pes(), &settings)
}

/// What a job that cannot start says.
fn failed_job(variables: &[(&str, &str)]) -> String {
    machine("usual", variables).run(&["selftest", "-n", "3", "tensors::"]).unwrap_err()
}

#[test]
#[ignore = "needs g++"]
fn each_local_rank_has_its_own_device_when_the_library_starts() {
    on_pes(
        4,
        || machine("usual", &[("STAND_IN_GPUS", "4"), ("STAND_IN_TRACE", "1")]),
        || {
            anyshmem::run(|pe| {
                assert_eq!(pe.device(), Device::Hip(pe.rank()));
                Ok(())
            })
            .unwrap()
        },
        |output| assert_mentions(output, &["PE 0 starts on GPU 0", "PE 3 starts on GPU 3"]),
    );
}

#[test]
#[ignore = "needs g++"]
fn a_start_that_rocshmem_would_not_survive_is_refused() {
    for (variable, parts) in [
        (("STAND_IN_GPUS", "2"), &["3 PEs", "2 are visible", "SHMEM_SHARE_GPU"][..]),
        (("SHMEM_SYMMETRIC_SIZE", "17G"), &["17179869184 free", "lower SHMEM_SYMMETRIC_SIZE"]),
        (("ROCSHMEM_HEAP_SIZE", "1000000"), &["ROCSHMEM_HEAP_SIZE=\"1000000\"", "at least"]),
        (("ROCSHMEM_MAX_NUM_TEAMS", "4"), &["ROCSHMEM_MAX_NUM_TEAMS=\"4\"", "at least 5"]),
        (("ROCSHMEM_BACKEND", "ro"), &["ROCSHMEM_BACKEND=ro needs Open MPI"]),
        (("ROCSHMEM_BOOTSTRAP_SOCKET_IFNAME", "absent0"), &["\"absent0\"", "this host has"]),
        (("STAND_IN_SINGLETON", "1"), &["of 3, but rocSHMEM made it PE 0 of 1"]),
    ] {
        assert_mentions(failed_job(&[variable]), parts);
    }
    let no_network = [("ROCSHMEM_BACKEND", "gda"), ("SYSFS_PATH", "/no/such/folder")];
    assert_mentions(failed_job(&no_network), &["ROCSHMEM_BACKEND=gda needs an RDMA device"]);
    let posix_handles = [
        ("ROCSHMEM_BACKEND", "ro"),
        ("OMPI_COMM_WORLD_SIZE", "3"),
        ("ROCSHMEM_HEAP_ALLOCATOR_TYPE", "vmm_posix"),
    ];
    let job = ["run", "-n", "3", env!("CARGO_BIN_EXE_anyshmem"), "bench"];
    let output = machine("usual", &posix_handles).run(&job).unwrap_err();
    assert_mentions(output, &["through MPI", "vmm_posix rules out"]);
}

#[test]
#[ignore = "needs g++"]
fn a_pe_on_another_host_is_refused_where_no_transport_reaches_it() {
    let no_network = ("SYSFS_PATH", "/no/such/folder");
    let cases: [(&[_], _); 5] = [
        (&[no_network], "no RDMA device"),
        (&[("ROCSHMEM_BACKEND", "ipc")], "serves one host"),
        (&[], "joined"),
        (&[no_network, ("OMPI_COMM_WORLD_SIZE", "1")], "joined"),
        (&[no_network, ("ROCSHMEM_HEAP_ALLOCATOR_TYPE", "vmm_fabric")], "joined"),
    ];
    let body = || {
        let settings = Settings::from_env().unwrap();
        let mut payload = anyshmem::unique_id(&settings).unwrap().payload().to_vec();
        // An id ends with its maker's host.
        *payload.last_mut().unwrap() ^= 1;
        match anyshmem::join(&anyshmem::UniqueId::new("rocshmem", payload), 0, 1, &settings) {
            Ok(_) => println!("joined"),
            Err(error) => println!("{error}"),
        }
    };
    for &(variables, said) in &cases[..if is_pe() { 1 } else { cases.len() }] {
        on_pes(1, || machine("usual", variables), body, |output| assert_mentions(output, &[said]));
    }
}

#[test]
#[ignore = "needs g++"]
fn a_launchers_pes_with_different_releases_all_fail_naming_both() {
    let script = "STAND_IN_VERSION=3050$ANYSHMEM_RANK exec $0 bench";
    let job = ["run", "-n", "2", "sh", "-c", script, env!("CARGO_BIN_EXE_anyshmem")];
    let output = machine("usual", &[("STAND_IN_TRACE", "1")]).run(&job).unwrap_err();
    assert_eq!(output.matches("rocSHMEM 3.5.0, but PE 1 runs").count(), 2, "{output}");
    assert!(output.contains("rocSHMEM 3.5.1") && !output.contains("starts on GPU"), "{output}");
}

#[test]
#[ignore = "needs g++"]
fn pes_that_join_with_different_releases_all_fail_naming_both() {
    on_pes(
        2,
        || machine("usual", &[("SHMEM_SHARE_GPU", "on")]),
        || {
            // SAFETY: the harness's thread only waits for this one, and PE 1 has loaded no library.
            let upgrade = || unsafe { std::env::set_var("STAND_IN_VERSION", "30600") };
            let error = join_after(|rank| (rank == 1).then(upgrade).unwrap_or(())).unwrap_err();
            assert_mentions(error, &["PE 0 runs rocSHMEM 3.5.0, but PE 1 runs rocSHMEM 3.6.0"]);
        },
        |_| {},
    );
}

/// The launcher says nothing, because the PE's status is 0.
#[test]
#[ignore = "needs g++"]
fn a_pe_that_leaves_is_named_promptly_by_waiting_hosts_and_streams() {
    on_pes(
        5,
        || machine("usual", &[("SHMEM_SHARE_GPU", "on"), ("SHMEM_TIMEOUT", "100")]),
        || {
            let pe = join_after(|_| {}).unwrap();
            let (never, stream) = (pe.signal().unwrap(), pe.stream().unwrap());
            pe.barrier(pe.world()).unwrap();
            let start = Instant::now();
            let waited = match pe.rank() {
                0 => pe.barrier(pe.world()),
                1 => pe.wait_until(&never, Cmp::Eq(1), Duration::MAX).map(drop),
                2 => stream.barrier(pe.world()),
                3 => stream.wait_until(&never, Cmp::Eq(1)),
                _ => return,
            };
            let error = waited.and_then(|()| stream.synchronize()).unwrap_err();
            assert!(matches!(error, Error::PeerFailed { pe: 4, .. }), "{error}");
            assert!(start.elapsed() < Duration::from_secs(2), "{:?}", start.elapsed());
        },
        |_| {},
    );
}

#[test]
#[ignore = "needs g++"]
fn a_launch_that_rocshmem_ignores_is_an_error() {
    let output = failed_job(&[("ROCSHMEM_BACKEND", "gda"), ("STAND_IN_NO_KERNELS", "1")]);
    assert_mentions(output, &["_on_stream failed", "209"]);
}

#[test]
#[ignore = "needs g++"]
fn the_reverse_offload_transport_starts_under_open_mpi() {
    on_pes(
        2,
        || machine("usual", &[("ROCSHMEM_BACKEND", "ro"), ("OMPI_COMM_WORLD_SIZE", "2")]),
        || {
            anyshmem::run(|pe| {
                assert_eq!(pe.all_gather(pe.world(), &[pe.rank()])?, [0, 1]);
                Ok(())
            })
            .unwrap()
        },
        |_| {},
    );
}

#[test]
#[ignore = "needs g++"]
fn the_heap_is_fixed_and_all_of_its_capacity_can_be_used() {
    on_pes(
        2,
        || Machine::with("usual"),
        || {
            anyshmem::run(|pe| {
                let capacity = pe.heap_usage().capacity.unwrap();
                assert!((900 << 20..1 << 30).contains(&capacity), "{capacity}");
                let error = pe.alloc::<u8>(capacity + 1).unwrap_err();
                assert_mentions(error, &["SHMEM_SYMMETRIC_SIZE, which you can raise"]);
                pe.alloc::<u8>(capacity).map(drop)
            })
            .unwrap()
        },
        |_| {},
    );
}

/// The test harness has given this process a second thread.
#[test]
#[ignore = "needs g++"]
fn a_heap_size_that_comes_too_late_names_the_variable_to_set() {
    on_pes(
        1,
        || Machine::with("usual"),
        || {
            let beside_a_thread = || refusal(|settings| settings.symmetric_size = Some(2 << 30));
            let error = thread::spawn(beside_a_thread).join().unwrap();
            assert_mentions(error, &["ROCSHMEM_HEAP_SIZE", "at least 23", "before the program"]);
        },
        |_| {},
    );
}

#[test]
#[ignore = "needs g++"]
fn a_late_pe_is_waited_for_beyond_rocshmems_own_timeout() {
    on_pes(
        2,
        || machine("usual", &[("SHMEM_SHARE_GPU", "on")]),
        || {
            join_after(|rank| thread::sleep(Duration::from_secs(7) * rank as u32))
                .unwrap()
                .finish()
                .unwrap();
        },
        |_| {},
    );
}

#[test]
#[ignore = "needs g++"]
fn the_librarys_start_up_may_outlast_the_timeout_once_all_have_checked_in() {
    let variables = [("SHMEM_TIMEOUT", "5"), ("STAND_IN_START_SECONDS", "6")];
    let body = || anyshmem::run(|pe| pe.barrier(pe.world())).unwrap();
    on_pes(2, || machine("usual", &variables), body, |_| {});
}

#[test]
#[ignore = "needs g++"]
fn a_visited_stream_is_not_needed_once_its_owner_has_destroyed_it() {
    let body = |pe: &Pe| {
        let (buffer, owner) = (pe.alloc::<u32>(4)?, pe.stream()?);
        // SAFETY: it is only visited, and lives until then.
        let mut stream = unsafe { pe.adopt_stream(owner.as_raw().unwrap()) }?;
        let (filled, end) = visit(&mut stream, |stream| stream.fill(&buffer, 7))?;
        filled?;
        end.unwrap().synchronize()?;
        // Making a stream destroys those that were dropped.
        drop(owner);
        (0..2).try_for_each(|_| pe.stream().map(drop))?;
        assert_eq!(pe.to_vec(&buffer)?, [7; 4]);
        Ok(())
    };
    on_pes(
        2,
        || machine("usual", &[("SHMEM_TIMEOUT", "5")]),
        || anyshmem::run(body).unwrap(),
        |_| {},
    );
}

#[test]
#[ignore = "needs g++"]
fn an_absent_pe_ends_in_a_timeout_and_the_process_can_exit() {
    on_pes(
        1,
        || machine("usual", &[("SHMEM_TIMEOUT", "100ms")]),
        || {
            let settings = Settings::from_env().unwrap();
            let id = anyshmem::unique_id(&settings).unwrap();
            let cut = anyshmem::UniqueId::new("rocshmem", id.payload()[..127].to_vec());
            assert_mentions(anyshmem::join(&cut, 0, 2, &settings).unwrap_err(), &["127 bytes"]);
            let error = anyshmem::join(&id, 0, 2, &settings).unwrap_err();
            assert!(matches!(error, Error::Timeout { pe: 0, .. }), "{error}");
            assert_mentions(anyshmem::unique_id(&settings).unwrap_err(), &["one PE per process"]);
        },
        |_| {},
    );
}

#[test]
#[ignore = "needs g++"]
fn a_wait_that_was_abandoned_lets_no_later_signal_out() {
    on_pes(
        2,
        || Machine::with("usual"),
        || {
            let ended = anyshmem::run(|pe| {
                let (never, vouching, stream) = (pe.signal()?, pe.signal()?, pe.stream()?);
                if pe.rank() == 1 {
                    let woken = pe.wait_until(&vouching, Cmp::Eq(1), Duration::from_secs(60));
                    assert!(matches!(woken, Err(Error::PeerFailed { .. })), "{woken:?}");
                    return woken.map(drop);
                }
                stream.wait_until(&never, Cmp::Eq(1))?;
                stream.send_signal(&vouching, SignalOp::Set(1), 1)?;
                backend_of(pe).abandon(&Error::other("the launcher is ending the job"));
                thread::sleep(Duration::from_secs(1));
                stream.synchronize()
            });
            assert!(!matches!(ended, Ok(()) | Err(Error::Panicked { .. })), "{ended:?}");
        },
        |_| {},
    );
}

#[test]
#[ignore = "needs g++"]
fn a_process_that_never_finishes_exits_cleanly() {
    on_pes(
        1,
        || Machine::with("usual"),
        || {
            let settings = Settings::from_env().unwrap();
            let pe =
                anyshmem::join(&anyshmem::unique_id(&settings).unwrap(), 0, 1, &settings).unwrap();
            assert_eq!(pe.to_vec(&pe.alloc_from(&[7_u8]).unwrap()).unwrap(), [7]);
        },
        |_| {},
    );
}

#[test]
#[ignore = "needs g++"]
fn only_the_call_that_a_release_lacks_is_unsupported() {
    on_pes(
        2,
        || machine("lean", &[("SHMEM_COLLECTIVES", "vendor")]),
        || {
            anyshmem::run(|pe| {
                let (dst, src, stream) = (pe.alloc(1)?, pe.alloc_from(&[3.0_f64])?, pe.stream()?);
                let error =
                    stream.all_reduce(pe.world(), &dst, &src, ReduceOp::Product).unwrap_err();
                assert!(matches!(error, Error::Unsupported { .. }), "{error}");
                assert_mentions(error, &["rocSHMEM 3.5.0 lacks it", "double_prod"]);
                stream.barrier(pe.world())?;
                stream.all_reduce(pe.world(), &dst, &src, ReduceOp::Sum)?;
                stream.synchronize()?;
                assert_eq!(pe.to_vec(&dst)?, [6.0]);
                Ok(())
            })
            .unwrap()
        },
        |_| {},
    );
}

#[test]
#[ignore = "needs g++"]
fn rocshmem_reduces_only_for_the_teams_that_it_gets_right() {
    const LEN: usize = 1001;
    let body = || {
        anyshmem::run(|pe| {
            let (n, stream, world) = (pe.n_pes(), pe.stream()?, pe.world());
            let values = Vec::from_iter((0..n * LEN).map(|at| (at as i32 + 1) << pe.rank()));
            let sums = Vec::from_iter((0..n * LEN).map(|at| (at as i32 + 1) * ((1 << n) - 1)));
            let (src, all, share) = (pe.alloc_from(&values)?, pe.alloc(n * LEN)?, pe.alloc(LEN)?);
            stream.all_reduce(world, &all, &src, ReduceOp::Sum)?;
            stream.reduce_scatter(world, &share, &src, ReduceOp::Sum)?;
            stream.all_reduce(world, &src, &src, ReduceOp::Sum)?;
            stream.synchronize()?;
            assert_eq!(pe.to_vec(&share)?, sums[pe.rank() * LEN..][..LEN]);
            assert_eq!((pe.to_vec(&all)?, pe.to_vec(&src)?), (sums.clone(), sums));
            Ok(())
        })
        .unwrap()
    };
    let cases = [
        (2, "30500", true),
        (3, "30500", false),
        (4, "30600", false),
        (3, "30700", false),
        (4, "30700", true),
    ];
    for &(n_pes, version, is_used) in &cases[..if is_pe() { 1 } else { cases.len() }] {
        let variables = [
            ("SHMEM_COLLECTIVES", "vendor"),
            ("STAND_IN_VERSION", version),
            ("STAND_IN_TRACE", "1"),
        ];
        on_pes(
            n_pes,
            || machine("usual", &variables),
            body,
            |output| assert_eq!(output.contains("PE 0 reduces"), is_used, "{n_pes} on {version}"),
        );
    }
}

#[test]
#[ignore = "needs g++"]
fn seven_streams_have_a_queue_each_and_an_eighth_is_mentioned() {
    on_pes(
        1,
        || machine("usual", &[("SHMEM_TIMEOUT", "60")]),
        || {
            anyshmem::run(|pe| {
                let signal = pe.signal()?;
                let streams: Vec<_> = (0..7).map(|_| pe.stream().unwrap()).collect();
                streams[1..].iter().try_for_each(|it| it.wait_until(&signal, Cmp::Eq(1)))?;
                streams[0].send_signal(&signal, SignalOp::Set(1), 0)?;
                streams.iter().try_for_each(|stream| stream.synchronize())?;
                eprintln!("released");
                pe.stream().map(drop)
            })
            .unwrap()
        },
        |output| {
            let (_, later) = output.split_once("released").unwrap();
            assert_mentions(later, &["9 streams", "share 8 hardware queues", "GPU_MAX_HW_QUEUES"]);
        },
    );
}

#[test]
fn hip_gets_more_queues_unless_pes_share_a_gpu_or_the_user_has_chosen() {
    let queues = |machine: &Machine, n_pes| {
        let job =
            ["run", "--assume-gpus", "2", "-n", n_pes, "sh", "-c", "echo [$GPU_MAX_HW_QUEUES]"];
        expect_success(machine.run(&job))
    };
    assert_mentions(queues(&Machine::bare(), "2"), &["[8]"]);
    assert_mentions(queues(&Machine::bare(), "3"), &["[]"]);
    assert_mentions(queues(Machine::bare().set("GPU_MAX_HW_QUEUES", "2"), "2"), &["[2]"]);
}

#[test]
#[ignore = "needs g++ and 11 GiB of memory"]
fn two_gibibytes_are_not_dropped() {
    const LEN: usize = (2 << 30) / 4;
    const SAMPLES: [usize; 4] = [0, LEN / 2 - 1, LEN / 2, LEN - 1];
    on_pes(
        2,
        || {
            machine(
                "usual",
                &[
                    ("ROCSHMEM_BACKEND", "gda"),
                    ("SHMEM_COLLECTIVES", "vendor"),
                    ("SHMEM_SYMMETRIC_SIZE", "4097M"),
                ],
            )
        },
        || {
            anyshmem::run(|pe| {
                let (dst, src) = (pe.alloc::<i32>(LEN)?, pe.alloc::<i32>(LEN)?);
                let (signal, stream, is_sender) = (pe.signal()?, pe.stream()?, pe.rank() == 0);
                let mut round = 0;
                // PE 0 sends, and PE 1 must find each sample at its place, less `shift`.
                let mut check =
                    |call: &dyn Fn() -> anyshmem::Result<()>, samples: &[usize], shift| {
                        round += 10;
                        for (index, at) in SAMPLES.into_iter().enumerate().filter(|_| is_sender) {
                            pe.write(&src.slice(at..=at)?, &[round + index as i32])?;
                        }
                        pe.barrier(pe.world())?;
                        call().and_then(|()| stream.synchronize())?;
                        for &index in samples.iter().filter(|_| !is_sender) {
                            let at = SAMPLES[index] - shift;
                            assert_eq!(pe.to_vec(&dst.slice(at..=at)?)?, [round + index as i32]);
                        }
                        pe.barrier(pe.world())
                    };
                let put_signal = || match is_sender {
                    true => {
                        stream.put_signal(&dst, &src, &signal, SignalOp::Set(1), 1)?;
                        stream.wait_until(&signal, Cmp::Eq(1))
                    }
                    // The sender's stream waits for this, so it has not reached a quiet of its own.
                    false => {
                        pe.wait_until(&signal, Cmp::Eq(1), Duration::from_secs(300))?;
                        assert_eq!(pe.to_vec(&dst.slice(..1)?)?, [10]);
                        stream.send_signal(&signal, SignalOp::Set(1), 0)
                    }
                };
                let all = [0, 1, 2, 3];
                check(&put_signal, &all, 0)?;
                check(&|| if is_sender { Ok(()) } else { stream.get(&dst, &src, 0) }, &all, 0)?;
                check(&|| stream.broadcast(pe.world(), &dst, &src, TeamRank(0)), &all, 0)?;
                check(&|| stream.all_reduce(pe.world(), &dst, &src, ReduceOp::Sum), &all, 0)?;
                check(&|| stream.all_to_all(pe.world(), &dst, &src), &[2, 3], LEN / 2)
            })
            .unwrap()
        },
        |_| {},
    );
}
