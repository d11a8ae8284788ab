//! Finding HIP, rocSHMEM and its bitcode, and refusing what will not do.

use std::fs;

use crate::machine::*;

const IN_PYTHON: &str = "lib/python3.12/site-packages";

/// The variable that leads to each place, its value, and the folder; the best first.
fn places() -> [(&'static str, &'static str, String); 10] {
    [
        ("ROCSHMEM_HOME", "own", "own/lib".into()),
        ("VIRTUAL_ENV", "venv", format!("venv/{IN_PYTHON}/amd/rocshmem/lib")),
        ("VIRTUAL_ENV", "venv", format!("venv/{IN_PYTHON}/_rocm_sdk_devel/lib")),
        ("CONDA_PREFIX", "conda", "conda/lib".into()),
        ("CONDA_PREFIX", "conda", format!("conda/{IN_PYTHON}/_rocm_sdk_devel/lib")),
        ("ROCM_PATH", "rocm", "rocm/lib".into()),
        ("ROCM_PATH", "rocm", "rocm/core-10.0/lib".into()),
        ("ROCM_PATH", "rocm", "rocm/core-7.14/lib".into()),
        ("LD_LIBRARY_PATH", "libraries", "libraries".into()),
        ("HOME", "home", "home/rocshmem/lib".into()),
    ]
}

/// Whether detection goes on to the mock when no backend is named.
fn falls_back(machine: &mut Machine) -> bool {
    machine.set("SHMEM_BACKEND", "auto").set("CUDA_VISIBLE_DEVICES", "-1");
    machine.info()["selected"] == "mock"
}

#[test]
#[ignore = "needs g++"]
fn each_place_wins_over_the_later_ones_for_the_library_and_the_bitcode() {
    let places = places();
    for first in 0..places.len() {
        let mut machine = Machine::with_hip();
        for (variable, value, folder) in &places[first..] {
            machine
                .set_path(variable, value)
                .link("usual.so", &format!("{folder}/librocshmem.so.3"));
            for arch in ["gfx90a", "gfx942"] {
                fs::write(machine.path(&format!("{folder}/librocshmem_device_{arch}.bc")), "")
                    .unwrap();
            }
        }
        let folder = machine.path(&places[first].2);
        let expected = format!(
            "rocSHMEM 3.5.0 at {folder}/librocshmem.so.3, HIP 7.14, 16 x gfx942:sramecc+:xnack-, \
             device bitcode at {folder}/librocshmem_device_gfx942.bc, no RCCL"
        );
        assert_eq!(machine.probe(), Ok(expected));
    }
}

#[test]
#[ignore = "needs g++"]
fn bitcode_is_optional_unless_its_folder_is_named() {
    let mut machine = Machine::with("usual");
    assert_mentions(machine.probe().unwrap(), &["no device bitcode"]);

    fs::write(machine.path("rocm/lib/librocshmem_device_gfx942.bc"), "").unwrap();
    machine.set_path("ROCSHMEM_LIB_DIR", "mine");
    assert_mentions(machine.probe().unwrap_err(), &["ROCSHMEM_LIB_DIR", "device_gfx942.bc"]);

    let file = machine.path("mine/librocshmem_device_gfx942.bc");
    fs::write(&file, "").unwrap();
    assert_mentions(machine.probe().unwrap(), &[&file]);
}

#[test]
#[ignore = "needs g++"]
fn no_runtime_no_gpu_and_no_library_are_told_apart_and_never_give_the_mock_when_named() {
    let mut no_gpu = Machine::with("usual");
    no_gpu.set("STAND_IN_GPUS", "0").set("HIP_VISIBLE_DEVICES", "");
    let no_library = Machine::with_hip();
    let tried = no_library.path("rocm/lib");
    let advice = ["amdrocm-rocshmem-dev ", "amdrocm-rocshmem-devel", "`rocm-sdk init`"];
    assert_mentions(
        no_library.probe().unwrap_err(),
        &[&advice[..], &["/opt/rocm/core*/lib"]].concat(),
    );
    for (mut machine, parts) in [
        (Machine::bare(), vec!["there is no HIP runtime", "ROCM_PATH", "/opt/rocm/lib"]),
        (no_gpu, vec!["HIP 7.14 sees no GPU; check HIP_VISIBLE_DEVICES=\"\""]),
        (no_library, vec!["librocshmem.a was not found", "ROCSHMEM_HOME", &tried, "/opt/rocm/lib"]),
    ] {
        assert_mentions(machine.probe().unwrap_err(), &parts);
        assert_mentions(machine.run(&["selftest", "tensors::"]).unwrap_err(), &parts[..1]);
        assert!(falls_back(&mut machine));
    }
}

#[test]
#[ignore = "needs g++"]
fn an_archive_alone_names_the_command_that_relinks_it() {
    for mut machine in [Machine::with_hip(), Machine::bare()] {
        let archive = machine.set_path("ROCM_PATH", "rocm").path("rocm/lib/librocshmem.a");
        fs::write(&archive, "!<arch>\n").unwrap();
        let text = machine.run(&["info"]).unwrap_err();
        assert_mentions(text, &[&archive, "cannot be loaded", "`anyshmem setup rocshmem`"]);
    }
}

#[test]
#[ignore = "needs g++"]
fn a_library_that_will_not_do_is_named_and_ends_detection() {
    for (build, version, parts) in [
        ("usual", "30400", &["version 3.4.0", "3.5 or a later 3.x"][..]),
        ("incomplete", "40000", &["version 4.0.0", "3.5 or a later 3.x"]),
        ("incomplete", "30700", &["version 3.7.0", "rocshmem_quiet_on_stream"]),
    ] {
        let mut machine = Machine::with(build);
        let reason = machine.set("STAND_IN_VERSION", version).probe().unwrap_err();
        assert_mentions(&reason, parts);
        assert_mentions(&reason, &[&machine.path("rocm/lib/librocshmem.so")]);
        assert!(!falls_back(&mut machine));
        // With no GPU, nothing is lost by running on the CPU.
        assert!(falls_back(machine.set("STAND_IN_GPUS", "0")));
    }
}

#[test]
#[ignore = "needs g++"]
fn a_file_that_is_not_a_recent_rocshmem_is_an_error() {
    let machine = Machine::with_hip();
    machine.link("libhiprtc.so.7", "rocm/lib/librocshmem.so.3");
    assert_mentions(machine.probe().unwrap_err(), &["tells no version", "3.5"]);
    fs::write(machine.path("rocm/lib/librocshmem.so"), "half a download").unwrap();
    assert_mentions(machine.probe().unwrap_err(), &["librocshmem.so cannot be used"]);
}

#[test]
#[ignore = "needs g++"]
fn a_broken_runtime_ends_detection_only_where_rocshmem_is_installed() {
    for (mut machine, is_installed) in
        [(Machine::with("usual"), true), (Machine::with_hip(), false)]
    {
        let reason = machine.set("STAND_IN_HIP_STATUS", "35").probe().unwrap_err();
        assert_mentions(reason, &["hipGetDeviceCount", "35"]);
        assert_eq!(falls_back(&mut machine), !is_installed);
    }
}

#[test]
#[ignore = "needs g++"]
fn a_coarse_grained_heap_is_refused_however_it_was_chosen() {
    let mut machine = Machine::with("usual");
    for value in ["coarsegrained", "CoarseGrained", "fine"] {
        let reason = machine.set("ROCSHMEM_HEAP_ALLOCATOR_TYPE", value).probe().unwrap_err();
        assert_mentions(
            reason,
            &[&format!("ROCSHMEM_HEAP_ALLOCATOR_TYPE={value:?}"), "finegrained"],
        );
    }
    machine.set("ROCSHMEM_HEAP_ALLOCATOR_TYPE", "FineGrained");

    let header = machine.path("rocm/include/rocshmem/rocshmem_config.h");
    fs::write(&header, "/* #undef USE_HEAP_DEVICE_COARSEGRAIN */\n").unwrap();
    machine.probe().unwrap();
    fs::write(&header, "#define USE_IPC\n#define USE_HEAP_DEVICE_COARSEGRAIN\n").unwrap();
    let parts = [&header, "built with USE_HEAP_DEVICE_COARSEGRAIN"];
    assert_mentions(machine.probe().unwrap_err(), &parts);
    fs::write(machine.path("rocm/lib/librocshmem.a"), "!<arch>\n").unwrap();
    assert_mentions(machine.run(&["setup", "rocshmem"]).unwrap_err(), &parts);
    assert!(!falls_back(&mut machine));
}

#[test]
#[ignore = "needs g++"]
fn bad_variables_are_named() {
    for (name, value) in [("ROCSHMEM_HOME", "/no/such/folder"), ("ROCSHMEM_HEAP_SIZE", "2G")] {
        let reason = Machine::with("usual").set(name, value).probe().unwrap_err();
        assert_mentions(reason, &[&format!("{name}={value:?}")]);
    }
}

#[test]
#[ignore = "needs g++"]
fn an_old_compiler_is_not_given_a_processor_that_would_crash_it() {
    let mut machine = Machine::with("usual");
    machine.set("STAND_IN_TARGET", "gfx950:sramecc+:xnack-").probe().unwrap();
    let output =
        machine.set("STAND_IN_HIP", "60342134").run(&["selftest", "tensors::"]).unwrap_err();
    assert_mentions(output, &["HIP 6.3 is too old for gfx950"]);
}
