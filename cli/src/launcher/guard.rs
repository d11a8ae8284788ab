//! A second process that cleans up if the launcher is killed and cannot.
//!
//! It reads a pipe that only the launcher holds, so it wakes however the launcher ends.

use std::io::{self, BufRead, Write};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, ExitCode, Stdio};
use std::time::Duration;

use anyhow::{Result, ensure};
use rustix::process::Pid;
use shmem_platform::internal::JobFolder;

use super::processes::Family;
use super::signals::Signals;
use super::{FOLDER_PREFIX, job_folder, mps};

/// The launcher's handle on its guard.
#[derive(Debug)]
pub(super) struct Guard(Child);

impl Guard {
    pub fn start(folder: &Path) -> io::Result<Self> {
        let mut command = Command::new(std::env::current_exe()?);
        command.arg("guard").arg(folder).stdin(Stdio::piped());
        // In its own group, it outlives a kill that is aimed at the launcher's.
        command.stdout(Stdio::null()).stderr(Stdio::null()).process_group(0).spawn().map(Self)
    }

    pub fn watch(&mut self, group: Pid) {
        self.send(group.as_raw_pid());
    }

    pub fn forget(&mut self, group: Pid) {
        self.send(-group.as_raw_pid());
    }

    fn send(&mut self, number: i32) {
        if let Some(pipe) = &mut self.0.stdin {
            let _ = pipe.write_all(format!("{number}\n").as_bytes());
        }
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        // This closes the pipe first.
        let _ = self.0.wait();
    }
}

/// The guard's `main`.
pub fn guard(folder: &Path) -> Result<ExitCode> {
    let name = folder.file_name().unwrap_or_default().to_string_lossy();
    ensure!(name.starts_with(FOLDER_PREFIX), "{} is not a launcher's folder", folder.display());
    // Whatever signal stops the launcher must not stop us.
    let _signals = Signals::catch()?;

    let mut family = Family::marked_by(JobFolder::VARIABLE, &job_folder(folder));
    for number in io::stdin().lock().lines().map_while(|line| line.ok()?.parse::<i32>().ok()) {
        match Pid::from_raw(number.saturating_abs()) {
            Some(group) if number > 0 => family.groups.insert(group),
            Some(group) => family.groups.remove(&group),
            None => continue,
        };
    }
    if folder.exists() {
        family.end(Duration::ZERO, Duration::ZERO);
        clean_up(folder);
    }
    Ok(ExitCode::SUCCESS)
}

pub(super) fn clean_up(folder: &Path) {
    mps::stop(folder);
    let _ = std::fs::remove_dir_all(folder);
}
