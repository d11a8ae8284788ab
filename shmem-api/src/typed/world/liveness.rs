//! Notices that a PE of this host has left without finishing, which no backend can tell.
//!
//! A host's PEs form a ring. Each has a thread that lives as long as its `Pe`, and that looks in `/proc`
//! for the next PE's thread. Unlike a process, a thread leaves no zombie, and a fork does not copy it.
//! News goes into one pipe, with a copy for each PE. So all hear the same first news, and a PE's work
//! does not grow with the job.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::sync::{Arc, Weak};
use std::time::Duration;
use std::{process, thread};

use parking_lot::Mutex;

use super::Round;
use crate::internal::digest;
use crate::{Error, Result, Shmem};

const LOOK_EVERY: Duration = Duration::from_millis(100);
/// Time for a more precise account to arrive, from the launcher or in the PE's own last words.
const GRACE: Duration = Duration::from_millis(500);

const O_NONBLOCK: i32 = 0o4000;
/// The news that a PE has finished, and so that all have. Any other is the rank of a PE that has left.
const FINISHED: u32 = u32::MAX;

const LEFT: &str = "it exited, was killed or dropped its `Pe` before the job had finished";

/// A name for the processes that see each other in `/proc`, and this one's id among them.
pub(crate) fn own_process() -> [u64; 2] {
    let host = fs::read("/proc/sys/kernel/random/boot_id").ok();
    [digest((host, fs::read_link("/proc/self/ns/pid").ok())), process::id().into()]
}

#[derive(Clone, Copy)]
struct Member {
    rank: usize,
    process: u64,
    thread: u64,
}

impl Member {
    /// The link goes with the thread's memory, before a driver's slow clean-up.
    fn look(&self) -> io::Result<()> {
        fs::read_link(format!("/proc/{}/task/{}/exe", self.process, self.thread)).map(drop)
    }

    fn has_left(&self) -> bool {
        self.look().is_err_and(|error| error.kind() == ErrorKind::NotFound)
    }
}

struct Ring {
    /// The next PE first, and this one last.
    members: Vec<Member>,
    pipe: File,
    heard: Mutex<Option<u32>>,
}

impl Ring {
    fn open(members: Vec<Member>, pipe: &str) -> io::Result<Self> {
        members[0].look()?;
        let pipe = File::options().read(true).write(true).custom_flags(O_NONBLOCK).open(pipe)?;
        Ok(Self { members, pipe, heard: Mutex::new(None) })
    }

    /// It fails only if the pipe is full of earlier news.
    fn tell(&self, news: u32) {
        let _ = (&self.pipe).write_all(&news.to_ne_bytes().repeat(self.members.len()));
    }

    /// The first news, after a look at this many of the next PEs.
    fn news(&self, suspects: usize) -> Option<u32> {
        let (mut heard, mut word) = (self.heard.lock(), [0; 4]);
        if heard.is_none() {
            if let Some(member) = self.members.iter().take(suspects).find(|it| it.has_left()) {
                self.tell(member.rank as u32);
            }
            *heard = (&self.pipe).read_exact(&mut word).ok().map(|()| u32::from_ne_bytes(word));
        }
        *heard
    }
}

/// One PE's part in the ring.
pub(crate) struct Liveness {
    ring: Arc<Ring>,
    /// The thread ends when this is dropped.
    to_thread: Mutex<Option<Sender<Arc<Ring>>>>,
}

impl Liveness {
    /// Collective. `processes` has each PE's [`own_process`]. There is no ring if no host has two of
    /// them, or if a PE may not look at the next.
    pub fn start(round: &Round, processes: &[[u64; 2]]) -> Result<Option<Self>> {
        let mut distinct = processes.to_vec();
        distinct.sort_unstable();
        distinct.dedup();
        if distinct.windows(2).all(|pair| pair[0][0] != pair[1][0]) {
            return Ok(None);
        }

        let (thread, pipe) = (spawn(Arc::downgrade(&round.world.backend)), io::pipe());
        let thread_id = thread.as_ref().map_or(0, |(id, _)| *id);
        let descriptor = pipe.as_ref().map_or(-1, |(end, _)| end.as_raw_fd());
        let all = round.gather(&[[thread_id, descriptor as u64]])?;

        let me = round.world.rank;
        let is_here = |&rank: &usize| processes[rank][0] == processes[me][0];
        let member =
            |rank: usize| Member { rank, process: processes[rank][1], thread: all[rank][0] };
        let members = (me + 1..all.len()).chain(0..=me).filter(is_here).map(member).collect();
        let first = (0..me).find(is_here).unwrap_or(me);
        let ring =
            Ring::open(members, &format!("/proc/{}/fd/{}", processes[first][1], all[first][1]));
        // This also keeps the first PE's pipe open until all have it.
        let all_can_look = round.least(ring.is_ok().into())? == 1;
        let (true, Ok(ring), Some((_, to_thread))) = (all_can_look, ring, thread) else {
            return Ok(None);
        };
        let ring = Arc::new(ring);
        let _ = to_thread.send(ring.clone());
        Ok(Some(Self { ring, to_thread: Mutex::new(Some(to_thread)) }))
    }

    /// Ends this PE's thread, because it has finished or else because of `culprit`.
    pub fn leave(&self, culprit: Option<usize>) {
        let is_fork = self.ring.members.last().is_some_and(|me| me.process != process::id().into());
        if !is_fork {
            self.ring.tell(culprit.map_or(FINISHED, |pe| pe as u32));
            self.to_thread.lock().take();
        }
    }
}

/// What to report for a driver's `fault`. A failure that the backend's `status` already has came first.
/// A GPU faults on a dead peer's memory before any thread has looked, so this looks at all PEs.
pub(crate) fn cause_of(fault: Error, status: Result<()>, liveness: Option<&Liveness>) -> Error {
    status.err().unwrap_or_else(|| match liveness.and_then(|it| it.ring.news(usize::MAX)) {
        None | Some(FINISHED) => fault,
        Some(pe) => Error::PeerFailed { pe: pe as usize, message: format!("{LEFT}; then {fault}") },
    })
}

/// Gives the thread's id, and the way to hand it its ring.
fn spawn(backend: Weak<dyn Shmem>) -> Option<(u64, Sender<Arc<Ring>>)> {
    let ((to_thread, inbox), (announce, id)) = (mpsc::channel::<Arc<Ring>>(), mpsc::channel());
    let watch = move || {
        let _ = announce.send(fs::read_link("/proc/thread-self"));
        let Ok(ring) = inbox.recv() else { return };
        let lives_after = |time| matches!(inbox.recv_timeout(time), Err(RecvTimeoutError::Timeout));
        while ring.news(1).is_none() && lives_after(LOOK_EVERY) {}
        if let Some(pe) = ring.news(0).filter(|&news| news != FINISHED)
            && lives_after(GRACE)
            && let Some(backend) = backend.upgrade().filter(|backend| backend.status().is_ok())
        {
            backend.abandon(&Error::PeerFailed { pe: pe as usize, message: LEFT.into() });
        }
    };
    let builder = thread::Builder::new().name("anyshmem ring".into()).stack_size(256 << 10);
    builder.spawn(watch).ok()?;
    Some((id.recv().ok()?.ok()?.file_name()?.to_str()?.parse().ok()?, to_thread))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Three PEs' views of a ring in which the thread of PE 2 has gone.
    fn bereaved() -> [Liveness; 3] {
        let ((end, _), process) = (io::pipe().unwrap(), process::id().into());
        let path = format!("/proc/self/fd/{}", end.as_raw_fd());
        [0, 1, 2].map(|me| {
            let members =
                [1, 2, 3].map(|step| Member { rank: (me + step) % 3, process, thread: process });
            let mut ring = Ring::open(members.into(), &path).unwrap();
            ring.members.iter_mut().filter(|it| it.rank == 2).for_each(|it| it.thread = 0);
            Liveness { ring: ring.into(), to_thread: Mutex::new(None) }
        })
    }

    fn fault() -> Error {
        Error::Vendor { call: "cuStreamQuery", message: "illegal address".into() }
    }

    #[test]
    fn a_fault_that_follows_a_peers_death_names_that_peer() {
        let [first, ..] = bereaved();
        let message = cause_of(fault(), Ok(()), Some(&first)).to_string();
        assert!(message.starts_with("PE 2 failed") && message.ends_with("address"), "{message}");
    }

    #[test]
    fn a_pe_that_has_finished_is_not_taken_for_dead() {
        let [first, second, third] = bereaved();
        third.leave(None);
        assert_eq!(second.ring.news(1), Some(FINISHED));
        assert_eq!(cause_of(fault(), Ok(()), Some(&first)), fault());
    }

    #[test]
    fn a_pes_own_failure_is_not_blamed_on_the_peers_that_it_sent_away() {
        let [first, ..] = bereaved();
        let own = Error::Mismatch { calls: "a barrier and a sum".into() };
        assert_eq!(cause_of(fault(), Err(own.clone()), Some(&first)), own);
    }
}
