//! Joining a world. The stand-ins run no kernel, so each join is made to end inside NVSHMEM's
//! start-up.

use std::panic::{UnwindSafe, catch_unwind};
use std::time::Duration;

use shmem_api::Collectives;

use super::calls::{start, start_as};
use super::*;

const MULTICAST: (&str, &str) = ("STAND_IN_MULTICAST", "1");
const LOST_TEAMS: (&str, &str) = ("STAND_IN_LOST_TEAMS", "1");

fn failing(machine: &mut Machine) -> &mut Machine {
    machine.with_nvshmem().set("STAND_IN_STATUS", "1")
}

/// Runs `body` in a fork, since the test harness gives every test a second thread.
fn with_one_thread(body: impl FnOnce() + UnwindSafe) {
    unsafe extern "C" {
        fn fork() -> i32;
        fn waitpid(process: i32, status: &mut i32, options: i32) -> i32;
        fn _exit(status: i32) -> !;
    }
    let mut status = -1;
    // SAFETY: this process runs one test, whose harness thread only waits for it.
    unsafe {
        match fork() {
            0 => _exit(catch_unwind(body).is_err().into()),
            child => assert_eq!(waitpid(child, &mut status, 0), child),
        }
    }
    assert_eq!(status, 0);
}

#[test]
fn each_local_rank_gets_its_own_device_before_the_library_starts() {
    for_each(
        &[0, 1, 2, 3],
        |_, machine| _ = failing(machine).set("STAND_IN_GPUS", "4"),
        |&rank| {
            let error = refusal((4 + rank, 8), Some((rank, 4)), &Settings::default());
            assert_mentions(error, &["the GPU could not be set up"]);
            let expected = [format!("context on device {rank}"), format!("init on device {rank}")];
            assert_eq!(take_calls()[1..], expected);
        },
    );
}

#[test]
fn too_few_gpus_is_an_error_unless_sharing_is_allowed() {
    isolated!(|machine| failing(machine).set("STAND_IN_GPUS", "2"), {
        let mut settings = Settings::default();
        assert_mentions(refusal((3, 4), Some((3, 4)), &settings), &["4 PEs", "SHMEM_SHARE_GPU"]);
        settings.share_gpu = true;
        refusal((3, 4), Some((3, 4)), &settings);
        assert_eq!(take_calls()[2..], ["context on device 1", "init on device 1"]);
    });
}

#[test]
fn embedding_uses_the_current_device_and_does_not_force_loopback() {
    isolated!(|machine| failing(machine).set("STAND_IN_GPUS", "4"), {
        with_one_thread(|| {
            Nvshmem.unique_id(&Settings::default()).unwrap();
            assert_eq!(take_calls(), ["listen on an outward interface"]);
        });
        let cuda = &crate::installed().unwrap().0;
        // SAFETY: in the stand-in, this is device 2's context.
        unsafe { (cuda.api.cuCtxSetCurrent)(3 as _) };
        refusal((0, 2), None, &Settings::default());
        assert_eq!(take_calls()[1..], ["context on device 2", "init on device 2"]);
    });
}

#[test]
fn loopback_is_set_only_before_the_driver_makes_threads() {
    for_each(
        &[(true, "listen on lo"), (false, "listen on an outward interface")],
        |_, machine| _ = failing(machine),
        |&(in_time, expected)| {
            with_one_thread(|| {
                if in_time {
                    Nvshmem::prepare(&Settings::default(), true);
                }
                probe().unwrap();
                assert!(Nvshmem.start(&Settings::default()).is_err());
                assert_eq!(take_calls()[0], expected);
            })
        },
    );
}

#[test]
fn the_users_own_interface_is_kept() {
    isolated!(|machine| failing(machine).set("NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME", "mine"), {
        with_one_thread(|| {
            assert!(Nvshmem.start(&Settings::default()).is_err());
            assert_eq!(take_calls()[0], "listen on mine");
            assert_eq!(env::var("NVSHMEM_REMOTE_TRANSPORT").unwrap(), "none");
        });
    });
}

#[test]
fn an_interface_that_this_host_lacks_is_refused_with_those_that_it_has() {
    const VARIABLE: &str = "NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME";
    isolated!(|machine| machine.with_nvshmem().set(VARIABLE, "absent0"), {
        for error in [probe().unwrap_err(), refusal((1, 2), None, &Settings::default())] {
            let message = error.to_string();
            assert_mentions(&message, &[VARIABLE, "absent0"]);
            assert!(message.split([' ', ',']).any(|word| word == "lo"), "{message}");
        }
    });
}

#[test]
fn an_exit_over_multicast_names_the_setting_that_avoids_it() {
    isolated!(|machine| failing(machine), {
        if env::var_os("STAND_IN_BROKEN_MULTICAST").is_some() {
            return drop(refusal((0, 2), None, &Settings::default()));
        }
        let again = |is_off| {
            let mut command = Command::new(env::current_exe().unwrap());
            command.args(env::args().skip(1)).env("STAND_IN_BROKEN_MULTICAST", "1");
            let output = command.env("NVSHMEM_DISABLE_NVLS", is_off).output().unwrap();
            (output.status.code(), String::from_utf8(output.stderr).unwrap())
        };
        let (code, said) = again("0");
        assert_eq!(code, Some(255));
        assert_mentions(said, &["ended the process in its start-up", "NVSHMEM_DISABLE_NVLS=1"]);
        assert_eq!(again("1"), (Some(0), String::new()));
    });
}

#[test]
fn multicast_that_would_fail_unnoticed_is_off_unless_the_vendors_collectives_are_chosen() {
    for_each(
        &[true, false],
        |_, machine| _ = machine.with_nvshmem().command.envs([MULTICAST, LOST_TEAMS]),
        |&is_one_host| {
            with_one_thread(|| {
                let mut settings = Settings::default();
                settings.collectives = Collectives::Vendor;
                Nvshmem::prepare(&settings, is_one_host);
                assert_eq!(env::var_os("NVSHMEM_DISABLE_NVLS"), None);
                assert_eq!(env::var_os("NVSHMEM_DISABLE_NCCL"), None);
                assert_eq!(env::var("NVSHMEM_DISABLE_LOCAL_ONLY_PROXY").as_deref(), Ok("1"));
                Nvshmem::prepare(&Settings::default(), is_one_host);
                assert_eq!(env::var("NVSHMEM_DISABLE_NCCL").as_deref(), Ok("1"));
                start();
            })
        },
    );
}

#[test]
fn multicast_that_stays_on_is_refused_only_where_it_has_failed() {
    let (off, shared_gpu) = (("NVSHMEM_DISABLE_NVLS", "1"), ("STAND_IN_STATUS", "4"));
    for_each(
        &[
            (&[MULTICAST, LOST_TEAMS][..], 2, true),
            (&[MULTICAST, LOST_TEAMS, ("NVSHMEM_DISABLE_NVLS", "0")], 2, true),
            (&[MULTICAST, LOST_TEAMS, ("STAND_IN_HOSTS", "2")], 4, true),
            (&[MULTICAST, LOST_TEAMS, off], 2, false),
            (&[MULTICAST, LOST_TEAMS], 1, false),
            (&[MULTICAST], 2, false),
            (&[MULTICAST, shared_gpu], 2, false),
            (&[LOST_TEAMS], 2, false),
        ],
        |(variables, ..), machine| _ = machine.with_nvshmem().command.envs(variables.to_vec()),
        |&(_, n_pes, is_refused)| match (start_as((0, n_pes)).err(), is_refused) {
            (Some(error @ Error::Vendor { .. }), true) => {
                assert_mentions(error, &["multicast", "every PE with NVSHMEM_DISABLE_NVLS=1"]);
            }
            outcome => assert_eq!(outcome, (None, false)),
        },
    );
}

#[test]
fn ranks_that_hosts_take_in_turns_are_refused_on_every_pe() {
    for_each(
        &[(0, "1"), (1, "1"), (2, "1"), (3, "1"), (0, "0"), (3, "0")],
        |(_, in_turns), machine| {
            machine.with_nvshmem().set("STAND_IN_HOSTS", "2").set("STAND_IN_ROUND_ROBIN", in_turns);
        },
        |&(rank, in_turns)| match (start_as((rank, 4)).err(), in_turns) {
            (Some(error @ Error::Launch { .. }), "1") => {
                assert_mentions(error, &[&format!("2 PEs on PE {rank}'s host"), "block placement"]);
            }
            (error, _) => assert_eq!((error, in_turns), (None, "0")),
        },
    );
}

#[test]
fn a_library_that_disagrees_with_the_launcher_gives_both_numbers() {
    isolated!(|machine| machine.with_nvshmem().set("STAND_IN_SINGLETON", "1"), {
        assert_mentions(refusal((2, 3), None, &Settings::default()), &["PE 2 of 3", "PE 0 of 1"]);
    });
}

#[test]
fn an_absent_pe_ends_in_a_timeout_and_the_process_can_exit() {
    isolated!(|machine| machine.with_nvshmem().set("STAND_IN_ABSENT_PE", "1"), {
        let mut settings = Settings::default();
        settings.timeout = Duration::from_millis(50);
        assert!(matches!(refusal((1, 2), None, &settings), Error::Timeout { pe: 1, .. }));
        assert_mentions(Nvshmem.unique_id(&settings).unwrap_err(), &["one PE per process"]);
    });
}

#[test]
fn a_library_that_other_code_has_started_is_left_alone() {
    isolated!(|machine| machine.with_nvshmem(), {
        let (cuda, found) = crate::installed().unwrap();
        // SAFETY: the stand-ins read neither pointer.
        unsafe {
            (cuda.api.cuCtxSetCurrent)(std::ptr::without_provenance_mut(1));
            (found.api.nvshmemx_hostlib_init_attr)(0, std::ptr::null_mut());
        }
        assert_mentions(Nvshmem.unique_id(&Settings::default()).unwrap_err(), &["other code"]);
    });
}

#[test]
fn bytes_that_are_no_id_are_refused() {
    for bytes in [0, 3, 127, 128, 129] {
        let join = Join::new(vec![0; bytes], 0, 2).unwrap();
        let error = Nvshmem.join(&join, &Settings::default()).err().unwrap();
        assert_mentions(error, &[&format!("these {bytes} bytes"), "128"]);
    }
}
