//! `anyshmem setup rocshmem`, on an archive that clang builds from the stand-in and one kernel.

use std::fs;
use std::os::unix::fs::symlink;
use std::process::Command;

use crate::machine::*;

/// Debian's clang has no HIP headers or device libraries, and an empty source needs none.
const WITH_CLANG: [&str; 5] = ["--compiler", "clang++-19", "--", "-nogpuinc", "-nogpulib"];

fn with_archive() -> Machine {
    let machine = Machine::with_hip();
    machine.link("libamdhip64.so.7", "rocm/lib/libamdhip64.so");
    machine.link("libhiprtc.so.7", "rocm/lib/libhsa-runtime64.so");
    let (kernel, source) = (machine.path("kernel.o"), format!("{SOURCES}/kernel.hip"));
    let options = "-x hip -c -fPIC -fgpu-rdc -nogpuinc -nogpulib \
                   --offload-arch=gfx942 --offload-arch=gfx90a:xnack-";
    succeed(Command::new("clang++-19").args(options.split(' ')).args([&source, "-o", &kernel]));
    let archive = machine.path("rocm/lib/librocshmem.a");
    succeed(Command::new("ar").args(["rcs", &archive, &kernel]).arg(built("rocshmem.o")));
    machine
}

fn setup(machine: &Machine, arguments: &[&str]) -> Result<String, String> {
    machine.run(&[&["setup", "rocshmem"], arguments, &WITH_CLANG].concat())
}

#[test]
#[ignore = "needs g++ and clang-19"]
fn the_relinked_archive_is_found_and_runs_until_the_archive_changes() {
    let machine = with_archive();
    let output = expect_success(setup(&machine, &[]));
    let folder = machine.path("home/.local/share/anyshmem/rocshmem");
    assert_mentions(output, &["for gfx942:sramecc+:xnack-", "rocSHMEM 3.5.0", &folder]);
    assert_mentions(machine.probe().unwrap(), &[&folder]);
    expect_success(machine.run(&["selftest", "tensors::"]));

    fs::write(machine.path("rocm/lib/librocshmem.a"), "!<arch>\n").unwrap();
    assert_mentions(machine.probe().unwrap_err(), &["`anyshmem setup rocshmem`"]);
}

#[test]
#[ignore = "needs g++ and clang-19"]
fn a_target_that_the_archive_lacks_installs_nothing() {
    let machine = with_archive();
    for target in ["gfx1100", "gfx90a:xnack+"] {
        let output = setup(&machine, &["--arch", "gfx942", "--arch", target]).unwrap_err();
        assert_mentions(output, &[&format!("has no kernels for {target}")]);
    }
    assert_mentions(machine.probe().unwrap_err(), &["static archive"]);
}

#[test]
#[ignore = "needs g++ and clang-19"]
fn a_host_with_no_gpu_links_for_named_targets_and_other_gpus_are_refused() {
    let mut machine = with_archive();
    assert_mentions(setup(machine.set("STAND_IN_GPUS", "0"), &[]).unwrap_err(), &["--arch"]);
    expect_success(setup(&machine, &["--arch", "gfx90a:xnack-"]));
    let reason = machine.set("STAND_IN_GPUS", "1").probe().unwrap_err();
    assert_mentions(reason, &["linked for gfx90a:xnack-", "GPU is gfx942", "setup rocshmem"]);
    machine.set("STAND_IN_TARGET", "gfx90a:sramecc+:xnack-").probe().unwrap();
}

#[test]
#[ignore = "needs g++ and clang-19"]
fn an_archive_that_is_too_old_or_does_not_link_installs_nothing() {
    let mut machine = with_archive();
    let output = setup(machine.set("STAND_IN_VERSION", "30201"), &[]).unwrap_err();
    assert_mentions(output, &["version 3.2.1", "3.5"]);
    fs::remove_file(machine.path("rocm/lib/libhsa-runtime64.so")).unwrap();
    fs::write(machine.path("rocm/lib/libhsa-runtime64.so"), "no library").unwrap();
    assert_mentions(setup(&machine, &[]).unwrap_err(), &["the link failed", "--whole-archive"]);
    assert_mentions(machine.probe().unwrap_err(), &["static archive"]);
}

#[test]
fn the_archives_own_compiler_is_preferred_and_amdclang_to_hipcc() {
    let mut machine = Machine::bare();
    machine.set_path("ROCM_PATH", "rocm").set_path("PATH", "bin");
    fs::write(machine.path("rocm/core-7.14/lib/librocshmem.a"), "").unwrap();
    for compiler in [
        "bin/amdclang++",
        "rocm/core-7.14/bin/hipcc",
        "rocm/core-7.14/lib/llvm/bin/amdclang++",
        "rocm/core-7.14/bin/amdclang++",
    ] {
        symlink("/bin/false", machine.path(compiler)).unwrap();
        let output = machine.run(&["setup", "rocshmem", "--arch", "gfx942"]).unwrap_err();
        assert_mentions(output, &[&format!("The command was {:?}", machine.path(compiler))]);
    }
}

#[test]
fn bad_arguments_and_missing_files_are_named() {
    let mut machine = Machine::bare();
    let setup = |machine: &Machine, arguments: &[&str]| {
        machine.run(&[&["setup", "rocshmem"], arguments].concat()).unwrap_err()
    };
    for target in ["sm_90", "gfx", "gfx942:fast"] {
        assert_mentions(setup(&machine, &["--arch", target]), &[target, "such as gfx942"]);
    }
    machine.set_path("ROCSHMEM_HOME", "own");
    assert_mentions(setup(&machine, &[]), &["ROCSHMEM_HOME", "librocshmem.a"]);
    fs::write(machine.path("own/lib/librocshmem.a"), "").unwrap();
    let output = setup(&machine, &["--arch", "gfx942", "--compiler", "/no/such/hipcc"]);
    assert_mentions(output, &["cannot run \"/no/such/hipcc\"", "--compiler"]);
}
