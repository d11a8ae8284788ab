//! Building the stand-ins, and running commands on a machine that has them.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::{env, fs, thread};

use serde_json::Value;

pub const SOURCES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/stand_in");
const ABI: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../backend-rocshmem/abi");
/// The mock's scheduler and built-ins, which run the kernels here too.
const RUNNER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../backend-mock/src/runner/cpp");

/// How the stand-in for hiprtc compiles kernels. Arithmetic is as on a GPU. A higher level takes
/// longer to compile than it saves.
const KERNEL_OPTIONS: &str = "-std=c++20 -Og -w -nostdinc -fPIC -fno-semantic-interposition \
                              -fvisibility-inlines-hidden -fno-exceptions -fno-strict-aliasing \
                              -fsigned-char -fwrapv -ffp-contract=off";

/// The start of a shell's command that runs the C++ compiler, even with another `PATH`.
static COMPILER: LazyLock<String> = LazyLock::new(|| {
    let runs = |name: &&str| Command::new(name).arg("--version").output().is_ok();
    let named = env::var("CXX").ok().filter(|name| !name.trim().is_empty());
    let name = named.or_else(|| ["c++", "g++", "clang++"].into_iter().find(runs).map(String::from));
    let path = env::var("PATH").unwrap_or("/usr/bin:/bin".into()).replace('\'', r"'\''");
    format!("PATH='{path}' {}", name.expect("the stand-ins need a C++ compiler; install g++"))
});

/// Where the stand-ins and the kernels are built. It is kept between runs until their sources change.
static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| {
    let files = [SOURCES, ABI, RUNNER].into_iter().flat_map(|folder| fs::read_dir(folder).unwrap());
    let mut texts: Vec<_> = files.map(|file| fs::read(file.unwrap().path()).unwrap()).collect();
    texts.sort();
    let mut hasher = DefaultHasher::new();
    (texts, COMPILER.rsplit_once('\'').unwrap().1).hash(&mut hasher);
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("rocm-{:x}", hasher.finish()));
    fs::create_dir_all(&folder).unwrap();
    for (header, name) in [
        (format!("{RUNNER}/abi.h"), "anyshmem_abi.h"),
        (format!("{RUNNER}/builtins.h"), "anyshmem_builtins.h"),
        (format!("{RUNNER}/warp.h"), "anyshmem_warp.h"),
        (format!("{SOURCES}/device.hpp"), "device.hpp"),
    ] {
        // An earlier run has made it, if this fails.
        let _ = symlink(header, folder.join(name));
    }
    folder
});

/// The path of a stand-in's file, which is built when it is first asked for.
pub fn built(file: &str) -> PathBuf {
    const HIP: &str = "libamdhip64.so.7";
    let (inputs, arguments): (&[_], _) = match file {
        // A fortified `longjmp` refuses to jump down the stack.
        "runtime.o" => (
            &[],
            r#"-c "$RUNNER/runtime.cpp" -O2 -w -U_FORTIFY_SOURCE -fvisibility=hidden -DANYSHMEM_SHARED_BYTES=65536"#,
        ),
        HIP => (&[], r#"-shared "$SOURCES/hip.cpp" -Wl,-soname,libamdhip64.so.7 -ldl"#),
        "libhiprtc.so.7" => (&[], r#"-shared "$SOURCES/hiprtc.cpp""#),
        "rccl.so" => (&[HIP], r#"-shared "$SOURCES/rccl.cpp""#),
        "rocshmem.o" => (&[], r#"-c "$SOURCES/rocshmem.cpp""#),
        "usual.so" => (&["rocshmem.o", HIP], "-shared"),
        "lean.so" => (&[HIP], r#"-shared -DLEAN -DOLD_NAMES "$SOURCES/rocshmem.cpp""#),
        "incomplete.so" => {
            (&["rocshmem.o", HIP], r#"-shared -Wl,--version-script="$SOURCES/incomplete.map""#)
        }
        _ => panic!("no stand-in is called {file}"),
    };
    let lock = fs::File::create(FOLDER.join(format!("{file}.lock"))).unwrap();
    lock.lock().unwrap();
    if !FOLDER.join(file).exists() {
        // A newer compiler's warnings must not fail a user's run.
        let strict = if env::var_os("CI").is_some() { "-Werror" } else { "" };
        let rpath = if inputs.is_empty() { "" } else { r#"-Wl,-rpath,"$PWD""# };
        let script = format!(
            r#"{} -std=c++20 -Wall -Wextra {strict} -fwrapv -fPIC -pthread -I. -I"$ABI" {arguments} "$@" {rpath} -o {file}.new && mv {file}.new {file}"#,
            *COMPILER
        );
        let mut shell = Command::new("/bin/sh");
        shell.args(["-c", &script, "sh"]).args(inputs.iter().map(|input| built(input)));
        shell.envs([("SOURCES", SOURCES), ("ABI", ABI), ("RUNNER", RUNNER)]);
        succeed(shell.current_dir(&*FOLDER));
    }
    FOLDER.join(file)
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
        // HIP's library has hiprtc's beside it, which links the scheduler into each module.
        thread::scope(|scope| {
            scope.spawn(|| ["libhiprtc.so.7", "runtime.o"].map(built));
            built("libamdhip64.so.7");
        });
        let mut machine = Self::bare();
        machine.link("libamdhip64.so.7", "rocm/lib/libamdhip64.so.7");
        machine.set_path("ROCM_PATH", "rocm").set("STAND_IN_BUILD", &*FOLDER);
        machine.set("STAND_IN_CXX", format!("{} {KERNEL_OPTIONS}", *COMPILER));
        machine.set_path("SYSFS_PATH", "sys").path("sys/class/infiniband/mlx5_0/ports");
        machine
    }

    /// With this build of rocSHMEM too.
    pub fn with(build: &str) -> Self {
        let machine = Self::with_hip();
        machine.link(&format!("{build}.so"), "rocm/lib/librocshmem.so");
        machine
    }

    /// The same as one of several pretend hosts, with or without RCCL.
    pub fn among_hosts(hosts: &str, has_rccl: bool) -> Self {
        let mut machine = Self::with("usual");
        if has_rccl {
            machine.link("rccl.so", "rocm/lib/librccl.so.1");
        }
        machine.set("SHMEM_PRETEND_HOSTS", hosts);
        machine
    }

    /// A path below the machine's root. Its folder is made.
    pub fn path(&self, relative: &str) -> String {
        let path = self.root.path().canonicalize().unwrap().join(relative);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        path.into_os_string().into_string().unwrap()
    }

    pub fn link(&self, file: &str, relative: &str) {
        symlink(built(file), self.path(relative)).unwrap();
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

    /// Runs `anyshmem selftest`, which must print `heading`, and pass every case but those it `may_skip`.
    #[track_caller]
    pub fn conforms(
        &self,
        n_pes: usize,
        arguments: &[&str],
        heading: &str,
        may_skip: &[&str],
    ) -> String {
        // The stand-in for the device bitcode is the library itself.
        let library = self.path("rocm/lib/librocshmem.so");
        symlink(library, self.path("rocm/lib/librocshmem_device_gfx942.bc")).unwrap();
        let n_pes = n_pes.to_string();
        let output = expect_success(self.run(&[&["selftest", "-n", &n_pes], arguments].concat()));
        println!("{output}");
        assert_mentions(&output, &["testing rocshmem on Hip ", heading, " 0 failed"]);
        assert!(!output.contains("SHMEM_ALGORITHM is"), "the cases never ran the forced algorithm");
        for line in output.lines().filter(|line| line.starts_with("skip")) {
            assert!(may_skip.iter().any(|it| line.contains(it)), "{line}");
        }
        output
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
    let command = [program.to_str().unwrap(), test, "--exact", "--include-ignored", "--nocapture"];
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
