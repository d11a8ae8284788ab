//! How much memory is left.

use std::fs;
use std::path::Path;

/// The bytes that can still be used, within the machine and within this process's control groups.
/// It is huge if the system does not say.
///
/// Linux grants more than it has and later kills the process, so a heap must stop growing by itself:
/// see [`Transport::headroom`](crate::host::Transport::headroom).
pub fn available_memory() -> usize {
    Room::in_memory().bytes
}

/// How much more can be allocated, and why no more.
#[derive(Clone, Copy, Debug)]
pub struct Room {
    /// It is huge if the system does not say.
    pub bytes: usize,
    /// The limit that a user could raise, or `None` for the machine's free memory.
    pub limit: Option<&'static str>,
}

impl Room {
    /// What queues and histories leave untouched, so that the rest of the program can still allocate.
    /// The C allocator maps this much at once.
    pub const RESERVE: usize = 128 << 20;

    /// For pages that are mapped already.
    pub fn in_memory() -> Self {
        let machine = field(Path::new("/proc/meminfo"), "MemAvailable:");
        let groups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
        let group = room_in_groups(&groups, Path::new("/sys/fs/cgroup")).min();
        let least = Self { bytes: usize::MAX, limit: None }
            .within(machine.map(|kib| kib << 10), None)
            .within(group, Some("the control group's memory limit"));
        // The rest is for page tables and for the program itself.
        Self { bytes: least.bytes - least.bytes / 16, ..least }
    }

    /// For `malloc`, which needs addresses too.
    pub fn for_malloc() -> Self {
        let left = |limit, usage| {
            let limit = field(Path::new("/proc/self/limits"), limit)?;
            Some(limit.saturating_sub(field(Path::new("/proc/self/status"), usage)? << 10))
        };
        Self::in_memory()
            .within(left("Max address space", "VmSize:"), Some("`ulimit -v`"))
            .within(left("Max data size", "VmData:"), Some("`ulimit -d`"))
    }

    /// The lesser of this and what `limit` leaves.
    #[must_use]
    pub fn within(self, bytes: Option<u64>, limit: Option<&'static str>) -> Self {
        match bytes {
            Some(bytes) if bytes <= self.bytes as u64 => Self { bytes: bytes as usize, limit },
            _ => self,
        }
    }

    /// What sets the limit, for a message.
    pub fn cause(self) -> &'static str {
        self.limit.unwrap_or("free memory")
    }
}

fn room_in_groups<'a>(groups: &'a str, root: &'a Path) -> impl Iterator<Item = u64> + 'a {
    let memberships =
        groups.lines().filter_map(|line| match line.split_once(':')?.1.split_once(":/")? {
            ("", group) => Some(("", group, ["memory.max", "memory.current", "inactive_file "])),
            ("memory", group) => Some((
                "memory",
                group,
                ["memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file "],
            )),
            _ => None,
        });
    memberships.flat_map(move |(mount, group, [limit, usage, reclaimable])| {
        Path::new(group).ancestors().filter_map(move |group| {
            let folder = root.join(mount).join(group);
            let reclaimable = field(&folder.join("memory.stat"), reclaimable).unwrap_or(0);
            let used = field(&folder.join(usage), "")?.saturating_sub(reclaimable);
            Some(field(&folder.join(limit), "")?.saturating_sub(used))
        })
    })
}

/// The number that follows `key` at the start of a line.
fn field(file: &Path, key: &str) -> Option<u64> {
    let text = fs::read_to_string(file).ok()?;
    text.lines().find_map(|line| line.strip_prefix(key)?.split_whitespace().next()?.parse().ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_parent_groups_limit_counts_but_its_page_cache_does_not() {
        let root = tempfile::tempdir().unwrap();
        fs::create_dir_all(root.path().join("job/step")).unwrap();
        for (file, text) in [
            ("job/memory.max", "1000\n"),
            ("job/memory.current", "700\n"),
            ("job/memory.stat", "anon 500\ninactive_file 200\n"),
            ("job/step/memory.max", "max\n"),
            ("job/step/memory.current", "600\n"),
        ] {
            fs::write(root.path().join(file), text).unwrap();
        }
        assert_eq!(room_in_groups("0::/job/step\n", root.path()).collect::<Vec<_>>(), [500]);
    }
}
