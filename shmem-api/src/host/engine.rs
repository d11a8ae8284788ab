//! What one emulated PE's host, streams and teams share: the transport, and the world's health.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bytemuck::{Zeroable, bytes_of, bytes_of_mut, cast};
use parking_lot::Mutex;

use super::collectives::Channel;
use super::layout::{self, Slot};
use super::messages::{BUFFERS, CHUNK, Mailboxes};
use super::queue::LastTurn;
use super::{Lock, Transport};
use crate::backend::Scope;
use crate::internal::{
    LAST_WORDS, LastCall, OwnFailure, Poller, Rendezvous, Wire, check_slot, last_calls, last_words,
    peer_failed,
};
use crate::{Error, Result, Settings};

// The control block. A PE is stored as its rank plus one, so that zero means none.
/// The PE that failed, as told to this one.
const CULPRIT: usize = 0;
/// On PE 0, the PE that failed first.
const FIRST: usize = 8;
const LAST_CALL: usize = 128;
/// The last words of the PE that failed.
const MESSAGE: usize = 256;
const CONTROL_BYTES: usize = 2048;
/// It follows the control block and the messages' buffers.
const RENDEZVOUS: usize = CONTROL_BYTES + BUFFERS * CHUNK;

pub(super) struct Engine<T> {
    pub transport: T,
    pub rank: usize,
    pub timeout: Duration,
    /// Or why the settings do not fit the world.
    pub pretend_host: Result<std::ops::Range<usize>>,
    pub poller: Poller,
    /// What the collectives of the team in each slot run on.
    pub channels: Box<[Lock<Option<Channel>>]>,
    /// By slot too.
    pub last_turns: Box<[LastTurn<T>]>,
    pub mailboxes: Box<[Lock<Option<Arc<Mailboxes>>>]>,
    /// The offsets of the buffers that no message holds.
    pub buffers: Lock<Vec<usize>>,
    /// Held during every access to private memory, so that it can be used as a plain slice.
    pub private_memory: Mutex<()>,
    /// The offset of the control block.
    control: OnceLock<usize>,
    pub own_error: OwnFailure,
    /// Whether an operation has met a failure, be it a peer's.
    pub has_failed: AtomicBool,
}

#[cold]
#[inline(never)]
fn repeat(error: &Error) -> Error {
    error.clone()
}

impl<T: Transport> Engine<T> {
    pub fn new(transport: T, settings: &Settings) -> Self {
        let slots = 0..Scope::SLOTS + settings.max_teams;
        Self {
            rank: transport.rank(),
            timeout: settings.timeout,
            pretend_host: settings
                .neighbourhood(transport.rank(), transport.n_pes())
                .map(|it| it.host),
            poller: Poller::new(transport.n_pes()),
            transport,
            channels: slots.clone().map(|_| Lock::new(None)).collect(),
            mailboxes: slots.clone().map(|_| Lock::new(None)).collect(),
            buffers: Lock::default(),
            last_turns: slots.map(|_| LastTurn::default()).collect(),
            private_memory: Mutex::new(()),
            control: OnceLock::new(),
            own_error: OwnFailure::default(),
            has_failed: false.into(),
        }
    }

    /// Makes the control block, and all that follows it. Collective.
    pub fn reserve(&self) -> Result<Rendezvous> {
        let bytes = self.slots(0).last().map_or(0, |(_, end)| end);
        let control = self.transport.grow(bytes)?.ok_or_else(|| {
            let or_raise =
                self.transport.headroom_limit().map(|limit| format!(", or raise {limit}"));
            let reason = format!(
                "the heap has no {bytes} bytes for the teams' scratch; lower SHMEM_MAX_TEAMS{}",
                or_raise.unwrap_or_default()
            );
            Error::Launch { reason }
        })?;
        // SAFETY: these bytes lie in the block that was just made.
        unsafe { self.post(control + CULPRIT, &[0; MESSAGE]) }?;
        self.control.get_or_init(|| control);
        self.buffers
            .lock()
            .extend((0..BUFFERS).map(|index| control + CONTROL_BYTES + index * CHUNK));
        // SAFETY: it has its bytes there.
        unsafe { Rendezvous::new(self, control + RENDEZVOUS, self.transport.n_pes()) }
    }

    fn slots(&self, control: usize) -> impl Iterator<Item = (Slot, usize)> {
        let n_pes = self.transport.n_pes();
        layout::slots(control + RENDEZVOUS + Rendezvous::bytes(n_pes), self.channels.len(), n_pes)
    }

    pub fn slot(&self, index: usize) -> Result<Slot> {
        check_slot(index, self.channels.len())?;
        let slot = self.control.get().and_then(|&control| self.slots(control).nth(index));
        slot.map(|(slot, _)| slot).ok_or(Error::Finished)
    }

    /// Every call asks this, so all that can make an error stays out of line.
    #[inline]
    pub fn status(&self) -> Result<()> {
        if let Some(error) = self.own_error.get() {
            return Err(repeat(error));
        }
        let Some(&control) = self.control.get() else { return Ok(()) };
        // SAFETY: the word lies in the control block.
        match unsafe { self.transport.load(self.rank, control + CULPRIT) }? {
            0 => Ok(()),
            culprit => Err(self.failure_of(culprit as usize - 1, control)),
        }
    }

    #[cold]
    fn failure_of(&self, pe: usize, control: usize) -> Error {
        let mut message = [0; LAST_WORDS];
        // SAFETY: the message lies in the control block. If it cannot be read, the PE is still named.
        let _ = unsafe { self.transport.get(self.rank, control + MESSAGE, &mut message) };
        peer_failed(pe, &message)
    }

    pub fn kernels(&self) -> Result<&dyn crate::internal::Kernels> {
        self.transport.kernels().ok_or_else(|| crate::backend::no_kernels(self.transport.name()))
    }

    #[cold]
    pub fn fail(&self, error: &Error) {
        self.has_failed.store(true, Relaxed);
        if self.own_error.fail(self.rank, error, || self.status().is_err())
            && let Some(&control) = self.control.get()
        {
            // If the transport is what failed, the peers are left to their timeouts.
            let _ = self.tell_peers(error, control);
        }
    }

    fn tell_peers(&self, error: &Error, control: usize) -> Result<()> {
        let (me, message) = (self.rank as u64 + 1, last_words(error));
        // SAFETY: all of these lie in the control block of a PE that exists.
        unsafe {
            if self.transport.compare_swap(0, control + FIRST, 0, me)? != 0 {
                return Ok(());
            }
            // Each gets its own copy, as this PE's heap may be gone by the time that it looks.
            (0..self.transport.n_pes()).try_for_each(|pe| {
                self.transport.put(pe, control + MESSAGE, &message)?;
                self.transport.fence()?;
                self.transport.store(pe, control + CULPRIT, me)
            })
        }
    }
}

impl<T: Transport> Wire for Engine<T> {
    #[inline]
    fn rank(&self) -> usize {
        self.rank
    }

    #[inline]
    fn polling(&self) -> (Poller, Duration) {
        (self.poller, self.timeout)
    }

    fn health(&self) -> Result<()> {
        self.status()
    }

    #[inline]
    unsafe fn post(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        // SAFETY: the caller's promise is the same.
        unsafe { self.transport.put(self.rank, offset, bytes) }?;
        self.transport.fence()
    }

    #[inline]
    unsafe fn publish(&self, offset: usize, word: u64) -> Result<()> {
        // SAFETY: the caller's promise is the same.
        unsafe { self.transport.store(self.rank, offset, word) }
    }

    #[inline]
    unsafe fn peek(&self, pe: usize, offset: usize) -> Result<u64> {
        // SAFETY: the caller's promise is the same.
        unsafe { self.transport.load(pe, offset) }
    }

    #[inline]
    unsafe fn fetch(&self, pe: usize, offset: usize, bytes: &mut [u8]) -> Result<()> {
        // SAFETY: the caller's promise is the same.
        unsafe { self.transport.get(pe, offset, bytes) }
    }

    #[inline]
    fn note(&self, call: &LastCall) -> Result<()> {
        let Some(note) = self.control.get().map(|control| control + LAST_CALL) else {
            return Ok(());
        };
        // Its first two words have just been stored, and one load of both would stall on them.
        let [kind, epoch, arguments @ ..]: [u64; 8] = cast(*call);
        // SAFETY: the note lies in the control block.
        unsafe {
            self.transport.put(self.rank, note, bytes_of(&kind))?;
            self.transport.put(self.rank, note + 8, bytes_of(&epoch))?;
            self.post(note + 16, bytes_of(&arguments))
        }
    }

    fn last_call(&self, pe: usize) -> Result<LastCall> {
        let mut call = LastCall::zeroed();
        if let Some(control) = self.control.get().filter(|_| pe < self.transport.n_pes()) {
            // SAFETY: the PE exists, and the note lies in its control block.
            unsafe { self.fetch(pe, control + LAST_CALL, bytes_of_mut(&mut call)) }?;
        }
        Ok(call)
    }

    fn last_calls(&self, missing: &[usize], pes: &[usize]) -> String {
        last_calls(missing, pes.iter().copied(), |pe| {
            self.last_call(pe).map_or("could not be asked".into(), |call| call.to_string())
        })
    }
}
