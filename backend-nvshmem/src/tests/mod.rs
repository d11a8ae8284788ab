//! Tests through the real `dlopen` path, against stand-in libraries that `cc` builds.
//!
//! A process can load and start NVSHMEM only once, so each case runs in a process of its own.

mod atomics;
mod calls;
mod loading;
mod starting;
mod wheels;

use std::ffi::OsStr;
use std::fmt::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use shmem_api::backend::{Join, Provider};
use shmem_api::{Error, Result, Settings};

use crate::Nvshmem;

const NVSHMEM_FILE: &str = "libnvshmem_host.so.3";
const NVSHMEM_TABLES: [&str; 2] =
    [include_str!("../sys/nvshmem.rs"), include_str!("../sys/optional.rs")];

/// The files and environment of a test's process. It starts with a driver and one GPU.
struct Machine {
    root: tempfile::TempDir,
    command: Command,
}

impl Machine {
    fn path(&self, relative: &str) -> PathBuf {
        let path = self.root.path().canonicalize().unwrap().join(relative);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        path
    }

    fn set(&mut self, name: &str, value: impl AsRef<OsStr>) -> &mut Self {
        self.command.env(name, value);
        self
    }

    fn set_path(&mut self, name: &str, relative: &str) -> &mut Self {
        self.set(name, self.path(relative))
    }

    /// Builds a library. Functions of the tables that its source lacks do nothing and succeed.
    fn build(&self, file: &str, source: &str, tables: &[&str], omitted: &str) {
        let mut source = source.replace("#include \"stand_in.h\"", include_str!("stand_in.h"));
        let quoted = tables.iter().flat_map(|table| table.split("b\""));
        for (name, _) in quoted.filter_map(|rest| rest.split_once("\\0\"")) {
            if name != omitted && !source.contains(&format!(" {name}(")) {
                writeln!(source, "int {name}(void) {{ return 0; }}").unwrap();
            }
        }
        let (library, source_file) = (self.path(file), self.path("source.c"));
        fs::write(&source_file, source).unwrap();
        let soname = format!("-Wl,-soname,{}", library.file_name().unwrap().display());
        let mut cc = Command::new("cc");
        cc.args(["-shared", "-fPIC", "-pthread", &soname, "-o"]).args([&library, &source_file]);
        assert!(cc.arg("-ldl").status().unwrap().success());
    }

    /// Installs NVSHMEM in a folder, under its versioned name alone, without one function.
    fn install_without(&mut self, folder: &str, omitted: &str) -> &mut Self {
        let file = format!("{folder}/{NVSHMEM_FILE}");
        self.build(&file, include_str!("nvshmem.c"), &NVSHMEM_TABLES, omitted);
        self.build(&format!("{folder}/nvshmem_bootstrap_uid.so.3"), "int plugin;", &[], "");
        self
    }

    fn install(&mut self, folder: &str) -> &mut Self {
        self.install_without(folder, "")
    }

    fn with_nvshmem(&mut self) -> &mut Self {
        self.install("home/lib").set_path("NVSHMEM_HOME", "home")
    }

    /// Puts a `python3` on `PATH` that records its start, and imports from `elsewhere`.
    fn with_python(&mut self) -> &mut Self {
        let (python, packages) = (self.path("bin/python3"), self.path("elsewhere"));
        fs::create_dir_all(&packages).unwrap();
        let script = format!(
            "#!/bin/sh\necho python >> \"$STAND_IN_CALLS\"\nprintf '\\0%s\\0' '{}'",
            packages.display()
        );
        fs::write(&python, script).unwrap();
        fs::set_permissions(&python, fs::Permissions::from_mode(0o755)).unwrap();
        self
    }
}

/// For each case, prepares a machine and runs `body` in a new process on it.
fn for_each<C, B: Fn(&C)>(cases: &[C], prepare: impl Fn(&C, &mut Machine), body: B) {
    if let Ok(index) = env::var("STAND_IN_CASE") {
        return body(&cases[index.parse::<usize>().unwrap()]);
    }
    // A closure's type is named after the function that holds it, which is the test.
    let path = std::any::type_name::<B>();
    let test = path.split_once("::").unwrap().1.split("::{{").next().unwrap();
    for (index, case) in cases.iter().enumerate() {
        let mut command = Command::new(env::current_exe().unwrap());
        command.args([test, "--exact", "--include-ignored", "--nocapture"]).env_clear();
        let mut machine = Machine { root: tempfile::tempdir().unwrap(), command };
        let tables = [include_str!("../sys/cuda.rs")];
        machine.build("driver/libcuda.so.1", include_str!("cuda.c"), &tables, "");
        machine.set("STAND_IN_CASE", index.to_string()).set_path("STAND_IN_CALLS", "calls");
        machine.set_path("LD_LIBRARY_PATH", "driver").set_path("PATH", "bin");
        prepare(case, &mut machine);

        let output = machine.command.output().unwrap();
        let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        let passed = output.status.success() && text.contains(" 1 passed");
        assert!(passed, "case {index} ended with {}:\n{text}", output.status);
    }
}

/// Prepares a machine, and runs `body` in a new process on it.
macro_rules! isolated {
    (|$machine:ident| $prepare:expr, $body:block) => {
        for_each(&[()], |(), $machine| _ = $prepare, |()| $body)
    };
}
use isolated;

/// A path on this process's machine.
fn here(relative: &str) -> String {
    Path::new(&env::var("STAND_IN_CALLS").unwrap()).with_file_name(relative).display().to_string()
}

/// What the stand-ins have recorded since the last look.
fn take_calls() -> Vec<String> {
    let text = fs::read_to_string(here("calls")).unwrap_or_default();
    fs::write(here("calls"), "").unwrap();
    text.lines().map(str::to_owned).collect()
}

fn probe() -> Result<String> {
    Nvshmem.probe(&Settings::default())
}

/// The error with which a join ends.
fn refusal(place: (usize, usize), local: Option<(usize, usize)>, settings: &Settings) -> Error {
    let mut join = Join::new(Nvshmem.unique_id(settings).unwrap(), place.0, place.1).unwrap();
    join.local = local;
    Nvshmem.join(&join, settings).expect_err("the join succeeded")
}

#[track_caller]
fn assert_mentions(text: impl ToString, parts: &[&str]) {
    let text = text.to_string();
    for part in parts {
        assert!(text.contains(part), "{part:?} is not in: {text}");
    }
}
