//! What NVIDIA's real libraries can do over a stand-in driver.

use std::time::Duration;

use shmem_gpu::internal::Compiler;

use super::*;

fn wheel(name: &str) -> PathBuf {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../target/wheels").join(name);
    path.canonicalize().unwrap_or_else(|_| panic!("no {name}; run `cargo xtask symbols` first"))
}

#[test]
#[ignore = "needs the wheels that `cargo xtask symbols` installs"]
fn real_releases_load_their_plugin_and_time_out_on_an_absent_pe() {
    for_each(
        &["3.4.5", "3.9.1"],
        |version, machine| {
            let home = wheel(&format!("nvidia-nvshmem-cu13-{version}/nvidia/nvshmem"));
            machine.set("NVSHMEM_HOME", home).command.envs(crate::library::defaults::one_host());
        },
        |version| {
            assert_mentions(probe().unwrap(), &[&format!("NVSHMEM {version} ")]);
            let mut settings = Settings::default();
            settings.timeout = Duration::from_secs(1);
            let error = refusal((0, 2), None, &settings);
            assert!(matches!(error, Error::Timeout { pe: 0, .. }), "{error}");
        },
    );
}

#[test]
#[ignore = "needs the wheels that `cargo xtask symbols` installs"]
fn the_newest_nvrtc_that_suits_driver_and_gpu_compiles() {
    for_each(
        &[
            (13, 90, "NVRTC 13.0 --gpu-architecture=sm_90"),
            (12, 90, "NVRTC 12.0 --gpu-architecture=sm_90"),
            (13, 70, "NVRTC 12.0 --gpu-architecture=sm_70"),
            (12, 100, "NVRTC 12.0 --gpu-architecture=compute_90"),
        ],
        |_, machine| {
            machine.with_nvshmem().set_path("VIRTUAL_ENV", "venv");
            for (name, folder) in [
                ("nvidia-cuda-nvrtc-13.0.88", "nvidia/cu13"),
                ("nvidia-cuda-nvrtc-cu12-12.0.140", "nvidia/cuda_nvrtc"),
            ] {
                let link = machine.path(&format!("venv/lib/python3.12/site-packages/{folder}"));
                std::os::unix::fs::symlink(wheel(name).join(folder), link).unwrap();
            }
        },
        |&(cuda, arch, identity)| {
            let nvrtc = crate::compiler::find(&crate::installed().unwrap().1, cuda, arch).unwrap();
            assert_mentions(nvrtc.identity(), &[identity]);
            let image = nvrtc.compile("good.cu", "__global__ void k(int *p) { *p = 1; }").unwrap();
            assert_eq!(image.starts_with(b"\x7fELF"), identity.contains("sm_"));
            let error = nvrtc.compile("bad.cu", "\n__global__ void k() { typo; }").unwrap_err();
            assert_mentions(error, &["bad.cu(2)", "typo"]);
        },
    );
}
