//! Starts one PE's process.

use std::io::{self, ErrorKind, IsTerminal};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use rustix::process::{self, Resource, Rlimit, Signal};
use shmem_platform::internal::JobFolder;

use super::placement::Plan;
use super::{Job, Outcome};

pub(super) fn start(job: &Job, plan: &Plan, notes: &JobFolder, rank: usize) -> io::Result<Child> {
    let mut command = Command::new(&job.program);
    command.args(&job.args);
    for (name, value) in &plan.env {
        match value {
            Some(value) => command.env(name, value),
            None => command.env_remove(name),
        };
    }
    command
        .envs(plan.pytorch.iter().flat_map(|variables| variables.of(rank)))
        .envs(plan.host_id(rank));
    command.envs(job.env.iter().cloned()).envs(notes.variables(rank, job.n_pes));
    if rank != 0 {
        command.stdin(Stdio::null());
    }
    if job.n_pes > 1 {
        command.stdout(Stdio::piped()).stderr(Stdio::piped());
    }

    let launcher = process::getpid();
    let cpus = plan.cpus(rank);
    let reads_terminal = rank == 0 && io::stdin().is_terminal();
    let prepare = move || {
        // Outside the launcher's group, Ctrl-C does not kill a PE in the middle of a kernel. But a
        // background group may read a terminal only if that is not its session's own.
        if reads_terminal {
            process::setsid()?;
        } else {
            process::setpgid(None, None)?;
        }
        process::set_parent_process_death_signal(Some(Signal::KILL))?;
        if process::getppid() != Some(launcher) {
            return Err(ErrorKind::Interrupted.into());
        }
        if let Some(cpus) = &cpus {
            // Binding only adds speed, so a sandbox that forbids it must not stop the job.
            let _ = rustix::thread::sched_setaffinity(None, cpus);
        }
        Ok(())
    };
    // SAFETY: between fork and exec the closure only makes system calls; it neither allocates nor
    // takes a lock.
    unsafe { command.pre_exec(prepare) };
    command.spawn()
}

/// Each PE takes two pipes, and the usual soft limit on open files is 1,024.
pub(super) fn make_room_for(n_pes: usize) {
    let Rlimit { current, maximum } = process::getrlimit(Resource::Nofile);
    let wanted = (4 * n_pes as u64 + 64).min(maximum.unwrap_or(u64::MAX));
    if current.is_some_and(|current| current < wanted) {
        let _ = process::setrlimit(Resource::Nofile, Rlimit { current: Some(wanted), maximum });
    }
}

/// The outcome of a job whose PE could not start, with the status that a shell would give.
pub(super) fn failure(job: &Job, rank: usize, error: &io::Error) -> Outcome {
    let (code, fix) = match error.kind() {
        ErrorKind::NotFound => (127, "give its path, such as ./program, or put it on PATH"),
        _ if rank == 0 => (126, "it must be an executable file"),
        _ => (126, "start fewer PEs, or raise `ulimit -n` and `ulimit -u`"),
    };
    let message = format!("cannot start {:?} as PE {rank}: {error}; {fix}", job.program);
    Outcome::Failed { code, message }
}
