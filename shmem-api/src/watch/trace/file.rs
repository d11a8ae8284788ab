//! The file that all of a job's PEs append to. Each takes a lock for that, which network file systems need.

use std::collections::HashMap;
use std::fmt::Display;
use std::fs::{File, OpenOptions};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::process::{Resource, getrlimit};

use super::{Event, Phase};
use crate::watch::file_lock::Locked;
use crate::{Error, Result};

/// It marks the file as ours.
const FIRST_LINES: &str =
    "[\n{\"name\":\"anyshmem trace\",\"ph\":\"M\",\"pid\":0,\"tid\":1,\"args\":{}},\n";
/// Every other event has a comma after it, which JSON does not allow the last.
const LAST_LINE: &str =
    "{\"name\":\"end of trace\",\"ph\":\"M\",\"pid\":0,\"tid\":1,\"args\":{}}]\n";

/// A PE that is stopped may hold the lock for ever.
const LOCK_DEADLINE: Duration = Duration::from_secs(30);

/// No line of ours is longer.
const LONGEST_LINE: u64 = 1 << 20;

/// A trace's file. It is open only while it is written, since one process can have a thousand PEs.
#[derive(Debug)]
pub struct TraceFile(PathBuf);

/// A trace that lacks its last line. Its lock is held.
pub(super) struct Unclosed<'a>(&'a TraceFile, Locked);

impl TraceFile {
    /// A later change of the working folder does not move it.
    ///
    /// # Errors
    /// [`Error::Setting`] if the path is empty.
    pub fn at(path: &Path) -> Result<Self> {
        std::path::absolute(path).map(Self).map_err(|error| Self(path.into()).refuse(error))
    }

    /// Its absolute path.
    pub fn path(&self) -> &Path {
        &self.0
    }

    fn refuse(&self, why: impl Display) -> Error {
        let expected = format!("a file that can hold a trace, but: {why}");
        Error::Setting { name: "SHMEM_TRACE", value: self.0.display().to_string(), expected }
    }

    /// Makes it an empty trace, unless it holds something else. A new file is private to the user.
    ///
    /// # Errors
    /// [`Error::Setting`], with the reason.
    pub fn begin(&self) -> Result<()> {
        let begun = self.open(File::options().append(true).create(true)).and_then(|file| {
            if file.metadata()?.len() > 0 {
                check_is_ours(&file)?;
            }
            file.set_len(0)?;
            add(&file, FIRST_LINES.as_bytes())
        });
        begun.map_err(|error| self.refuse(error))
    }

    fn open(&self, options: &mut OpenOptions) -> io::Result<Locked> {
        // Opening a pipe would wait for its other end.
        if self.0.metadata().is_ok_and(|about| !about.is_file()) {
            return Err(io::Error::other("it is not a plain file"));
        }
        Locked::within(LOCK_DEADLINE, options.read(true).mode(0o600).open(&self.0)?)
            .map_err(|_| io::Error::other("another process keeps it locked"))
    }

    /// Adds whole lines, or nothing.
    ///
    /// # Errors
    /// [`Error::Setting`], with the system's reason.
    pub fn append(&self, lines: &[u8]) -> Result<()> {
        let added =
            self.open(File::options().append(true)).and_then(|file| match is_closed(&file) {
                true => {
                    Err(io::Error::other("something else has finished it; give each job its own"))
                }
                false => add(&file, lines),
            });
        added.map_err(|error| self.refuse(error))
    }

    /// Whether a job's last PE has finished it.
    pub fn is_closed(&self) -> bool {
        self.open(&mut File::options()).is_ok_and(|file| is_closed(&file))
    }

    /// Visits the spans and remarks. A span that was written in two halves comes whole, and one that never ended
    /// has no `dur`.
    pub(super) fn read(&self, mut visit: impl FnMut(&Event)) -> Result<Option<Unclosed<'_>>> {
        let mut read = || {
            let is_writing = !self.is_closed();
            let file = self.open(File::options().append(is_writing))?;
            check_is_ours(&file)?;
            let (mut reader, mut line) = (BufReader::new(&*file), Vec::new());
            let mut begun = HashMap::new();
            while reader.by_ref().take(LONGEST_LINE).read_until(b'\n', &mut line)? > 0 {
                match Event::read(&line) {
                    Some(Event { ph: Phase::Begin, pid, tid, .. }) => {
                        drop(begun.insert((pid, tid), line.clone()))
                    }
                    Some(Event { ph: Phase::End, pid, tid, ts, .. }) => {
                        if let Some(first) =
                            begun.remove(&(pid, tid)).as_deref().and_then(Event::read)
                        {
                            visit(&Event { dur: Some(ts - first.ts), ..first });
                        }
                    }
                    Some(event @ Event { ph: Phase::Whole | Phase::Instant, .. }) => visit(&event),
                    _ => {}
                }
                line.clear();
            }
            begun.values().filter_map(|line| Event::read(line)).for_each(|event| visit(&event));
            Ok((!is_closed(&file)).then(|| Unclosed(self, file)))
        };
        read().map_err(|error: io::Error| self.refuse(error))
    }
}

impl Unclosed<'_> {
    pub fn close<'a>(self, last: impl Iterator<Item = Event<'a>>) -> Result<()> {
        let mut lines = Vec::new();
        last.for_each(|event| event.write(&mut lines));
        lines.extend(LAST_LINE.as_bytes());
        add(&self.1, &lines).map_err(|error| self.0.refuse(error))
    }
}

fn check_is_ours(file: &File) -> io::Result<()> {
    let mut start = [0; FIRST_LINES.len()];
    match file.read_exact_at(&mut start, 0).is_ok() && start == FIRST_LINES.as_bytes() {
        true => Ok(()),
        false => Err(io::Error::other("anyshmem did not write this one")),
    }
}

fn is_closed(file: &File) -> bool {
    let (mut end, len) = ([0; LAST_LINE.len()], file.metadata().map_or(0, |about| about.len()));
    file.read_exact_at(&mut end, len.saturating_sub(LAST_LINE.len() as u64)).is_ok()
        && end == LAST_LINE.as_bytes()
}

/// It first drops the part of a line that a killed PE may have left.
fn add(mut file: &File, lines: &[u8]) -> io::Result<()> {
    let (whole, mut last) = (file.metadata()?.len(), [0]);
    let mut len = whole;
    while len > 0 && file.read_exact_at(&mut last, len - 1).map(|()| last != *b"\n")? {
        len -= 1;
    }
    if len < whole {
        file.set_len(len)?;
    }
    // Passing that limit would raise `SIGXFSZ`.
    if getrlimit(Resource::Fsize).current.is_some_and(|limit| limit < len + lines.len() as u64) {
        return Err(io::Error::other("`ulimit -f` allows no more"));
    }
    file.write_all(lines).inspect_err(|_| drop(file.set_len(len)))
}
