//! Building the stand-ins, and running commands on a machine that has them.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::{env, fs};

use serde_json::Value;
use shmem_api::internal::digest;

pub const SOURCES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/stand_in");
const ABI: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../backend-rocshmem/abi");

/// The folder of the built stand-ins, which is kept between runs until their sources change.
pub static BUILT: LazyLock<PathBuf> = LazyLock::new(|| {
    let files = [SOURCES, ABI].into_iter().flat_map(|folder| fs::read_dir(folder).unwrap());
    let mut texts: Vec<_> = files.map(|file| fs::read(file.unwrap().path()).unwrap()).collect();
    texts.sort();
    let folder =
        Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("rocm-{:016x}", digest(texts)));
    fs::create_dir_all(&folder).unwrap();
    let lock = fs::File::create(folder.join("lock")).unwrap();
    lock.lock().unwrap();
    if !folder.join("device.hpp").exists() {
        build(&folder);
    }
    folder
});

fn build(folder: &Path) {
    let gxx = |output: &str, arguments: &str| {
        let mut gxx = Command::new("g++");
        gxx.args(
            "-std=c++17 -O2 -Wall -Wextra -Werror -fwrapv -fcf-protection=none -fPIC".split(' '),
        );
        gxx.args(["-pthread", "-I", ABI, "-o", output]).current_dir(folder);
        let source = |word: &str| match word.ends_with(".cpp") {
            true => format!("{SOURCES}/{word}"),
            false => word.replace("FOLDER", folder.to_str().unwrap()),
        };
        succeed(gxx.args(arguments.split(' ').map(source)));
    };
    gxx("libamdhip64.so.7", "-shared -Wl,-soname,libamdhip64.so.7 hip.cpp blocks.cpp");
    gxx("libhiprtc.so.7", "-shared hiprtc.cpp");
    gxx("rocshmem.o", "-c rocshmem.cpp");
    gxx("usual.so", "-shared rocshmem.o libamdhip64.so.7 -Wl,-rpath,FOLDER");
    gxx("lean.so", "-shared -DLEAN -DOLD_NAMES rocshmem.cpp libamdhip64.so.7 -Wl,-rpath,FOLDER");
    let hidden = "{ local: *rocshmem_quiet_on_stream*; };";
    fs::write(folder.join("incomplete.map"), hidden).unwrap();
    gxx(
        "incomplete.so",
        "-shared -Wl,--version-script=incomplete.map rocshmem.o libamdhip64.so.7 -Wl,-rpath,FOLDER",
    );
    fs::copy(format!("{SOURCES}/device.hpp"), folder.join("device.hpp")).unwrap();
}

#[track_caller]
pub fn succeed(command: &mut Command) {
    let status = command.status().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    assert!(status.success(), "{command:?} ended with {status}");
}

/// A home folder and an environment.
pub struct Machine {
    root: tempfile::TempDir,
    env: BTreeMap<String, OsString>,
}

impl Machine {
    /// With no part of ROCm.
    pub fn bare() -> Self {
        let mut machine = Self { root: tempfile::tempdir().unwrap(), env: BTreeMap::new() };
        machine
            .set("PATH", "/usr/bin:/bin")
            .set("SHMEM_BACKEND", "rocshmem")
            .set_path("HOME", "home");
        machine
    }

    /// With HIP and its GPUs in `ROCM_PATH`, an RDMA device, and no rocSHMEM.
    pub fn with_hip() -> Self {
        let mut machine = Self::bare();
        machine.link("libamdhip64.so.7", "rocm/lib/libamdhip64.so.7");
        machine.set_path("ROCM_PATH", "rocm").set("STAND_IN_BUILD", &*BUILT);
        machine.set_path("SYSFS_PATH", "sys").path("sys/class/infiniband/mlx5_0/ports");
        machine
    }

    /// With this build of rocSHMEM too.
    pub fn with(build: &str) -> Self {
        let machine = Self::with_hip();
        machine.link(&format!("{build}.so"), "rocm/lib/librocshmem.so");
        machine
    }

    /// A path below the machine's root. Its folder is made.
    pub fn path(&self, relative: &str) -> String {
        let path = self.root.path().canonicalize().unwrap().join(relative);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        path.into_os_string().into_string().unwrap()
    }

    pub fn link(&self, built: &str, relative: &str) {
        symlink(BUILT.join(built), self.path(relative)).unwrap();
    }

    pub fn set(&mut self, name: &str, value: impl AsRef<OsStr>) -> &mut Self {
        self.env.insert(name.into(), value.as_ref().into());
        self
    }

    pub fn set_path(&mut self, name: &str, relative: &str) -> &mut Self {
        self.set(name, self.path(relative))
    }

    /// Runs `anyshmem`, and gives all its output: as `Err` if it failed in good order.
    #[track_caller]
    pub fn run(&self, arguments: &[&str]) -> Result<String, String> {
        let mut command = Command::new(env!("CARGO_BIN_EXE_anyshmem"));
        let output = command.args(arguments).env_clear().envs(&self.env).output().unwrap();
        let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        assert!(output.status.code().is_some() && !text.contains("stand-in:"), "{text}");
        if output.status.success() { Ok(text) } else { Err(text) }
    }

    pub fn info(&self) -> Value {
        let text = self.run(&["info", "--json"]).unwrap_or_else(|text| text);
        serde_json::from_str(&text).expect(&text)
    }

    /// What the backend's probe found, or why it is unusable.
    pub fn probe(&self) -> Result<String, String> {
        let info = self.info();
        let backends = info["backends"].as_array().unwrap();
        let ours = backends.iter().find(|backend| backend["name"] == "rocshmem").unwrap();
        assert_eq!(info["selected"] == "rocshmem", ours["available"] == true, "{info:#}");
        let text = |key: &str| ours[key].as_str().map(str::to_owned);
        text("found").ok_or_else(|| text("reason").unwrap())
    }
}

/// Whether this process is one that [`on_pes`] started.
pub fn is_pe() -> bool {
    env::var_os("ANYSHMEM_RANK").is_some()
}

/// Runs `body` as each of `n_pes` processes, on the machine that `prepare` gives, and then `check`
/// here with their output. The processes are copies of the calling test.
pub fn on_pes<B: Fn()>(n_pes: usize, prepare: impl Fn() -> Machine, body: B, check: impl Fn(&str)) {
    if is_pe() {
        return body();
    }
    // A closure's type is named after the function that holds it, which is the test.
    let test = std::any::type_name::<B>().split_once("::").unwrap().1.split("::{{").next().unwrap();
    let (program, count) = (env::current_exe().unwrap(), n_pes.to_string());
    let command = [program.to_str().unwrap(), test, "--exact", "--ignored", "--nocapture"];
    let output =
        expect_success(prepare().run(&[&["run", "-n", &count, "--"], &command[..]].concat()));
    assert_eq!(output.matches(" 1 passed").count(), n_pes, "{output}");
    check(&output);
}

#[track_caller]
pub fn expect_success(ended: Result<String, String>) -> String {
    match ended {
        Ok(output) => output,
        Err(output) => panic!("it failed:\n{output}"),
    }
}

#[track_caller]
pub fn assert_mentions(text: impl ToString, parts: &[&str]) {
    let text = text.to_string();
    for part in parts {
        assert!(text.contains(part), "{part:?} is not in: {text}");
    }
}
