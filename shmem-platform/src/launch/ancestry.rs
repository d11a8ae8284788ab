//! What the tree of processes says about a launch, which its variables cannot.

use std::fs;
use std::path::Path;

use super::launchers::Launcher;

const SHELLS: [&str; 8] = ["sh", "bash", "dash", "zsh", "fish", "ksh", "csh", "tcsh"];

#[derive(Clone, Debug)]
pub(super) struct Process {
    pub pid: u32,
    /// With the id, this tells it from every other process since the boot.
    pub start_time: u64,
    name: String,
    state: char,
    parent: u32,
    has_terminal: bool,
}

impl Process {
    /// `entry` is a name in `/proc`.
    fn read(entry: &str) -> Option<Self> {
        let stat = fs::read(format!("/proc/{entry}/stat")).ok()?;
        let stat = String::from_utf8_lossy(&stat);
        let (pid, rest) = stat.split_once(" (")?;
        let (name, rest) = rest.rsplit_once(')')?;
        let fields: Vec<_> = rest.split_whitespace().collect();
        Some(Self {
            pid: pid.parse().ok()?,
            start_time: fields.get(19)?.parse().ok()?,
            name: name.into(),
            state: fields[0].chars().next()?,
            parent: fields[1].parse().ok()?,
            has_terminal: fields[4] != "0",
        })
    }

    fn parent(&self) -> Option<Self> {
        Self::read(&self.parent.to_string())
    }

    fn strings(&self, file: &str) -> Vec<String> {
        let bytes = fs::read(format!("/proc/{}/{file}", self.pid)).unwrap_or_default();
        String::from_utf8_lossy(&bytes).split_terminator('\0').map(String::from).collect()
    }

    pub fn arguments(&self) -> Vec<String> {
        self.strings("cmdline")
    }

    /// The number in a variable that it was started with.
    fn number(&self, name: &str) -> Option<usize> {
        let value = |pair: &String| pair.strip_prefix(name)?.strip_prefix('=')?.trim().parse().ok();
        self.strings("environ").iter().find_map(value)
    }

    /// Whether it is one of these programs, or an interpreter that runs one.
    pub fn is_among(&self, programs: &[&str]) -> bool {
        let arguments = self.arguments();
        let command = arguments.iter().filter(|word| !word.starts_with('-')).take(2);
        let mut names = command.filter_map(|word| Path::new(word).file_name()?.to_str());
        // Debian calls Open MPI's `mpirun.openmpi`.
        let is_named = |name: &str| programs.contains(&name.trim_end_matches(".openmpi"));
        is_named(&self.name) || names.any(is_named)
    }

    fn is_interactive_shell(&self) -> bool {
        let arguments = self.arguments();
        SHELLS.contains(&&*self.name)
            && arguments.iter().skip(1).all(|word| word.starts_with('-'))
            && (self.has_terminal || arguments.iter().any(|word| word == "-i"))
    }

    /// The values that its children have for a variable. `None` while it is busy, or if a child has
    /// no value, as between a fork and its exec.
    pub fn numbers_of_children(&self, name: &str) -> Option<Vec<usize>> {
        let now = Self::read(&self.pid.to_string())?;
        if now.start_time != self.start_time || now.state != 'S' {
            return None;
        }
        let entries = fs::read_dir("/proc").ok()?.flatten();
        let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse::<u32>().ok());
        let all = pids.filter_map(|pid| Self::read(&pid.to_string()));
        let children = all.filter(|process| process.parent == self.pid && !process.has_exited());
        children.map(|child| child.number(name)).collect()
    }

    /// A process whose main thread alone has ended is a zombie too.
    fn has_exited(&self) -> bool {
        let threads =
            || fs::read_dir(format!("/proc/{}/task", self.pid)).map_or(0, Iterator::count);
        self.state == 'Z' && threads() <= 1
    }
}

/// Where this process's rank came from.
#[derive(Clone, Debug, Default)]
pub(super) struct Origin {
    /// The process that handed out the ranks: the nearest ancestor that lacks ours. A container can
    /// hide it.
    pub starter: Option<Process>,
    /// Whether the rank was given to an interactive shell, from which this process only inherits it.
    pub is_shells: bool,
}

impl Origin {
    pub fn find(launcher: &Launcher, rank: usize) -> Self {
        let mut origin = Self::default();
        let parent = Process::read("self").and_then(|own| own.parent());
        for ancestor in std::iter::successors(parent, Process::parent) {
            let has_rank = ancestor.number(launcher.world[0]) == Some(rank);
            if !has_rank || ancestor.is_among(launcher.programs) {
                origin.starter = Some(ancestor);
                break;
            }
            origin.is_shells |= ancestor.is_interactive_shell();
        }
        origin
    }

    /// The starter, if it is the launcher's own program and so the parent of all of this host's ranks.
    pub fn parent_of_ranks(&self, launcher: &Launcher) -> Option<&Process> {
        self.starter.as_ref().filter(|starter| starter.is_among(launcher.programs))
    }
}
