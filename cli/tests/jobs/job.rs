//! Runs a command line in a folder of its own, and checks that it leaves nothing.

use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant, SystemTime};

/// A job that outlasts this has hung.
const HUNG: &str = "150s";

pub struct Ended {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
    pub at: SystemTime,
}

/// Runs a shell script in which `$PE` starts a program of `programs.rs`, and `anyshmem` is ours.
#[track_caller]
pub fn run(script: &str) -> Ended {
    // A long TMPDIR would make the launcher use another folder.
    let (temp, work) = (tempfile::tempdir_in("/tmp").unwrap(), tempfile::tempdir().unwrap());
    let ours = Path::new(env!("CARGO_BIN_EXE_anyshmem")).parent().unwrap();
    let mut command = Command::new("timeout");
    command.args(["--kill-after=5s", HUNG, "sh", "-c", script]).current_dir(&work).env_clear();
    command.env("PATH", format!("{}:{}", ours.display(), std::env::var("PATH").unwrap()));
    command.env("PE", format!("{} pe", std::env::current_exe().unwrap().display()));
    command.env("TESTS", concat!(env!("CARGO_MANIFEST_DIR"), "/tests/jobs"));
    command.env("TMPDIR", temp.path()).env("HOME", work.path()).env("SHMEM_BACKEND", "mock");
    command.env("OMPI_ALLOW_RUN_AS_ROOT", "1").env("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1");
    let output = command.stdin(Stdio::null()).output().unwrap();
    let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
    let ended = Ended {
        code: output.status.code().unwrap_or(-1),
        stdout: text(&output.stdout),
        stderr: text(&output.stderr),
        at: SystemTime::now(),
    };
    assert!(ended.code != 124, "`{script}` hung\n{ended}");

    let mark = format!("TMPDIR={}\0", temp.path().display());
    let start = Instant::now();
    // An MPI launcher does not wait for its daemons.
    let deadline = Duration::from_secs(if script.contains("anyshmem run") { 0 } else { 5 });
    while let Some(pid) = process_with(&mark) {
        assert!(start.elapsed() < deadline, "`{script}` left process {pid}\n{ended}");
        std::thread::sleep(Duration::from_millis(10));
    }
    let files = fs::read_dir(&temp).unwrap().map(|entry| entry.unwrap().file_name());
    let ours: Vec<_> = files.filter(|name| !name.to_string_lossy().starts_with("ompi.")).collect();
    assert!(ours.is_empty(), "`{script}` left {ours:?}\n{ended}");
    ended
}

fn process_with(variable: &str) -> Option<u32> {
    let pids = fs::read_dir("/proc").unwrap().flatten();
    pids.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).find(|pid| {
        let environment = fs::read(format!("/proc/{pid}/environ")).unwrap_or_default();
        String::from_utf8_lossy(&environment).contains(variable)
    })
}

impl Ended {
    #[track_caller]
    pub fn succeeded(&self, line: &str, times: usize) {
        assert_eq!(self.code, 0, "{self}");
        assert_eq!(self.stdout.lines().filter(|it| it.contains(line)).count(), times, "{self}");
    }

    #[track_caller]
    pub fn failed(&self, mentions: &[&str]) {
        assert_ne!(self.code, 0, "{self}");
        for mention in mentions {
            assert!(self.to_string().contains(mention), "{mention:?} is not in\n{self}");
        }
    }

    /// The launcher's one message, which must begin with the PE to blame.
    #[track_caller]
    pub fn blamed(&self, pe: usize) -> &str {
        let lines = self.stderr.lines().filter_map(|line| line.strip_prefix("anyshmem: "));
        let [message] = lines.collect::<Vec<_>>()[..] else { panic!("not one message:\n{self}") };
        assert!(self.code != 0 && message.starts_with(&format!("PE {pe} ")), "{self}");
        message
    }

    /// How long the job outlived the moment that a PE printed.
    #[track_caller]
    pub fn since_fault(&self) -> Duration {
        let micros = self.stdout.lines().find_map(|line| line.strip_prefix("fault at "));
        let micros = micros.unwrap_or_else(|| panic!("no fault in\n{self}")).parse().unwrap();
        self.at.duration_since(SystemTime::UNIX_EPOCH + Duration::from_micros(micros)).unwrap()
    }
}

impl std::fmt::Display for Ended {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "status {}\n{}{}", self.code, self.stdout, self.stderr)
    }
}
