//! Finding the driver and the library, and refusing what will not do.

use super::*;

const IN_PREFIX: &str = "lib/python3.12/site-packages/nvidia/nvshmem/lib";

#[track_caller]
fn assert_absent(parts: &[&str]) {
    let error = probe().unwrap_err();
    assert!(matches!(error, Error::Unavailable { .. }), "{error}");
    assert_mentions(error, parts);
}

#[track_caller]
fn assert_broken(parts: &[&str]) {
    let error = probe().unwrap_err();
    assert!(!matches!(error, Error::Unavailable { .. }), "{error}");
    assert_mentions(error, parts);
}

#[test]
fn nccl_is_taken_from_its_home_and_otherwise_from_beside_nvshmems_wheel() {
    const FILES: [&str; 2] = ["home/lib/libnccl.so.2", "elsewhere/nvidia/nccl/lib/libnccl.so.2"];
    for_each(
        &[0, 1],
        |&first, machine| {
            machine.with_python().install("elsewhere/nvidia/nvshmem/lib");
            FILES[first..].iter().for_each(|file| fs::write(machine.path(file), "").unwrap());
            machine.set_path("NCCL_HOME", "home");
        },
        |&first| assert_mentions(probe().unwrap(), &[&format!("NCCL at {}", here(FILES[first]))]),
    );
}

#[test]
fn each_place_wins_over_the_later_ones_and_python_starts_last() {
    let places = [
        ("NVSHMEM_HOME", "home", "home/lib".to_owned()),
        ("VIRTUAL_ENV", "venv", format!("venv/{IN_PREFIX}")),
        ("PATH", "bin", IN_PREFIX.into()),
        ("CONDA_PREFIX", "conda", "conda/lib".into()),
        ("CONDA_PREFIX", "conda", format!("conda/{IN_PREFIX}")),
        ("NVHPC_ROOT", "sdk", "sdk/comm_libs/13.0/nvshmem/lib".into()),
        ("NVHPC_ROOT", "sdk", "sdk/comm_libs/12.9/nvshmem/lib".into()),
        ("LD_LIBRARY_PATH", "driver", "driver".into()),
        ("PATH", "bin", "elsewhere/nvidia/nvshmem/lib".into()),
    ];
    for_each(
        &Vec::from_iter(0..places.len()),
        |&first, machine| {
            machine.with_python().install("built");
            for (variable, root, folder) in &places[first..] {
                let file = machine.path(&format!("{folder}/{NVSHMEM_FILE}"));
                fs::copy(machine.path("built").join(NVSHMEM_FILE), file).unwrap();
                machine.set_path(variable, root);
            }
        },
        |&first| {
            let file = here(&format!("{}/{NVSHMEM_FILE}", places[first].2));
            let found = format!("NVSHMEM 3.4.5 at {file}, CUDA 13.0 driver, 1 GPU, ");
            assert_eq!(probe().unwrap().get(..found.len()), Some(&*found));
            // No context is made, either.
            let expected: &[&str] = if first == places.len() - 1 { &["python"] } else { &[] };
            assert_eq!(take_calls(), expected);
        },
    );
}

#[test]
fn a_library_that_the_process_has_loaded_wins_over_all() {
    isolated!(|machine| machine.with_nvshmem().install("torch"), {
        let file = here(&format!("torch/{NVSHMEM_FILE}"));
        // SAFETY: the stand-in has no constructor.
        unsafe { shmem_platform::internal::search::load(Path::new(&file)) }.unwrap();
        assert_mentions(probe().unwrap(), &[&file]);
    });
}

/// This and the next test need a machine whose system folders hold no NVSHMEM.
#[test]
fn with_no_library_the_error_lists_each_place_and_the_fix() {
    isolated!(|machine| machine.with_python().set_path("CONDA_PREFIX", "conda"), {
        let (conda, python) = (here("conda/lib"), here("elsewhere/nvidia/nvshmem/lib"));
        assert_absent(&[NVSHMEM_FILE, &conda, &python, "hpc_sdk", "LD_LIBRARY_PATH"]);
        assert_absent(&["pip install --upgrade nvidia-nvshmem-cu13", "NVSHMEM_HOME"]);
    });
}

#[test]
fn a_broken_driver_ends_detection_only_where_nvshmem_is_installed() {
    for_each(
        &[false, true],
        |&installed, machine| {
            machine.set("STAND_IN_CUDA_STATUS", "803");
            if installed {
                machine.with_nvshmem();
            }
        },
        |&installed| {
            if installed { assert_broken(&["cuInit", "803"]) } else { assert_absent(&["803"]) }
        },
    );
}

#[test]
fn no_driver_and_no_gpu_are_told_apart_without_starting_python() {
    for_each(
        &[
            "no NVIDIA driver (",
            "only a linker stub",
            "sees no GPU; check CUDA_VISIBLE_DEVICES=\"\"",
        ],
        |reason, machine| match machine.with_python() {
            machine if reason.contains("stub") => _ = machine.set("STAND_IN_CUDA_STATUS", "34"),
            machine if reason.contains("GPU") => {
                machine.set("STAND_IN_GPUS", "0").set("CUDA_VISIBLE_DEVICES", "");
            }
            // Removing the file would let a real driver show through.
            machine => fs::write(machine.path("driver/libcuda.so.1"), "").unwrap(),
        },
        |reason| {
            assert_absent(&[reason]);
            assert_eq!(take_calls(), [""; 0]);
        },
    );
}

#[test]
fn a_wrong_nvshmem_home_is_an_error_though_another_copy_exists() {
    isolated!(|machine| machine.install("driver").set_path("NVSHMEM_HOME", "typo"), {
        assert_broken(&["NVSHMEM_HOME", &here("typo"), NVSHMEM_FILE]);
    });
}

#[test]
fn an_unsupported_version_gives_found_wanted_and_path() {
    for_each(
        &[("30320", "version 3.3.20"), ("40000", "version 4.0.0")],
        |(version, _), machine| {
            // An old release lacks functions too, but its version is the better explanation.
            machine
                .install_without("driver", "nvshmem_barrier_all")
                .set("STAND_IN_VERSION", version);
        },
        |(_, found)| assert_broken(&[found, "3.4 or a later 3.x", &here("driver")]),
    );
}

#[test]
fn a_missing_required_symbol_is_named_with_version_and_path() {
    isolated!(|machine| machine.install_without("driver", "nvshmem_barrier_all"), {
        assert_broken(&["nvshmem_barrier_all", "version 3.4.5", &here("driver")]);
    });
}

#[test]
fn a_file_that_is_no_library_is_an_error() {
    isolated!(
        |machine| {
            let file =
                machine.set_path("NVSHMEM_HOME", "home").path("home/lib/libnvshmem_host.so.3");
            fs::write(file, "half a download").unwrap()
        },
        { assert_broken(&[&here("home/lib"), "cannot be used"]) }
    );
}

#[test]
fn a_wheel_that_is_too_new_for_the_driver_is_refused() {
    isolated!(
        |machine| {
            machine.path("venv/lib/python3.12/site-packages/nvidia_nvshmem_cu13-3.4.5.dist-info/x");
            machine.install(&format!("venv/{IN_PREFIX}")).set_path("VIRTUAL_ENV", "venv");
            machine.set("STAND_IN_CUDA", "12080")
        },
        { assert_broken(&["built for CUDA 13", "nvidia-nvshmem-cu12"]) }
    );
}

#[test]
fn bitcode_is_the_newest_that_the_gpu_can_run() {
    let folder = tempfile::tempdir().unwrap();
    let file = |suffix| folder.path().join(format!("libnvshmem_device{suffix}.bc"));
    let chosen = |major, minor| {
        crate::library::locate::bitcode_beside(
            &file(""),
            shmem_api::platform::Arch::nvidia(major, minor),
        )
    };
    assert_eq!(chosen(8, 6), None);
    std::fs::write(file(""), "").unwrap();
    assert_eq!(chosen(8, 6), Some(file("")));
    for suffix in ["_sm_80", "_sm_89", "_sm_90"] {
        std::fs::write(file(suffix), "").unwrap();
    }
    assert_eq!((chosen(8, 6), chosen(9, 0)), (Some(file("_sm_80")), Some(file("_sm_90"))));
}
