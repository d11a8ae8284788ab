//! How far a stream's work is known to have landed.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::time::Duration;

use parking_lot::Mutex;

use crate::backend::{Event, Site};
use crate::{Error, Operation, Result, Stream};

/// The id that no timeline has.
pub(crate) const NO_STREAM: u64 = 0;
static NEXT_ID: AtomicU64 = AtomicU64::new(NO_STREAM + 1);

pub(crate) fn new_stream_id() -> u64 {
    NEXT_ID.fetch_add(1, Ordering::Relaxed)
}

/// An event, and the last operation that it vouches for.
type Marker = (Arc<dyn Event>, u64);

/// Numbers one stream's operations from 1, so that a use of memory is just a number.
pub(crate) struct Timeline {
    id: u64,
    submitted: AtomicU64,
    landed: AtomicU64,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// `None` once the handle is gone and everything has landed.
    stream: Option<Arc<dyn Stream>>,
    marker: Option<Marker>,
    /// The ends of visits, oldest first. Each may be on another stream with the same handle, so all must be passed.
    visits: VecDeque<Marker>,
    capturing: bool,
    /// How many of the PE's streams have `capturing` set.
    captures: Option<Arc<AtomicUsize>>,
    has_handle: bool,
    /// Whether its owner may have destroyed the stream. Then `visits` covers all that has not landed.
    is_left: bool,
}

impl State {
    fn live_stream(&self) -> Option<&Arc<dyn Stream>> {
        self.stream.as_ref().filter(|_| !self.is_left)
    }

    fn is_capturing(&self) -> bool {
        let by_owner = || self.live_stream().is_some_and(|it| it.owners_capture().is_some());
        self.capturing || self.has_handle && by_owner()
    }
}

impl Timeline {
    pub fn new(stream: Arc<dyn Stream>) -> Arc<Self> {
        let state =
            Mutex::new(State { stream: Some(stream), has_handle: true, ..State::default() });
        Arc::new(Self { id: new_stream_id(), submitted: 0.into(), landed: 0.into(), state })
    }

    /// Unlike an address, it orders a PE's streams in the same way in every run.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// Counts an operation that the backend has taken. Only the stream's handle calls this.
    #[inline]
    pub fn advance(&self) -> u64 {
        let number = self.submitted.load(Ordering::Relaxed) + 1;
        self.submitted.store(number, Ordering::Release);
        number
    }

    #[inline]
    pub fn submitted(&self) -> u64 {
        self.submitted.load(Ordering::Acquire)
    }

    /// A racing store of an older number only makes a later question place another marker.
    #[inline]
    pub fn note_landed(&self, number: u64) {
        self.landed.store(number, Ordering::Release);
    }

    pub fn is_known_landed(&self, number: u64) -> bool {
        self.landed.load(Ordering::Acquire) >= number
    }

    /// Whether operation `number` has landed. If not, it arranges to know when asked again.
    pub fn poll(&self, number: u64, site: Site) -> Result<bool> {
        while !self.is_known_landed(number) {
            let Some((event, vouched)) = self.marker(0, site)? else {
                return Ok(self.state.lock().stream.is_none());
            };
            if !event.is_done(site)? {
                return Ok(false);
            }
            self.pass(vouched);
        }
        Ok(true)
    }

    /// Blocks until operation `number` has landed, or for at most `limit`, and says whether it has. A marker
    /// comes after all that is on its stream, which may be waiting for this very host.
    pub fn wait(&self, number: u64, limit: Option<Duration>, site: Site) -> Result<bool> {
        while !self.poll(number, site)? {
            let capturing = Error::Capturing { operation: Operation::Synchronize };
            let Some((event, vouched)) = self.marker(number, site)? else {
                // Another thread may just have passed the last visit's end.
                return self.is_known_landed(number).then_some(true).ok_or(capturing);
            };
            match limit {
                Some(limit) if !event.synchronize_within(limit, site)? => return Ok(false),
                Some(_) => {}
                None => event.synchronize(site)?,
            }
            self.pass(vouched);
        }
        Ok(true)
    }

    /// The oldest visit's end, or else a marker for at least `number`, unless the stream cannot take one.
    fn marker(&self, number: u64, site: Site) -> Result<Option<Marker>> {
        let mut state = self.state.lock();
        if let Some(oldest) = state.visits.front() {
            return Ok(Some(oldest.clone()));
        }
        if state.marker.as_ref().is_none_or(|&(_, vouched)| vouched < number) {
            let Some(stream) = state.live_stream().filter(|_| !state.is_capturing()) else {
                return Ok(None);
            };
            let vouched = self.submitted();
            state.marker = Some((stream.record_landing(site)?, vouched));
        }
        Ok(state.marker.clone())
    }

    fn pass(&self, vouched: u64) {
        self.landed.fetch_max(vouched, Ordering::AcqRel);
        let mut state = self.state.lock();
        state.marker.take_if(|&mut (_, marked)| marked <= vouched);
        if state.visits.front().is_some_and(|&(_, marked)| marked == vouched) {
            state.visits.pop_front();
        }
    }

    pub fn enter(&self) {
        self.state.lock().is_left = false;
    }

    /// Marks the end of a visit, so that nothing needs the stream until it is entered again, and gives the latest
    /// such event. The end counts as an operation, so that no two have the same number.
    pub fn leave(&self, stream: &dyn Stream, site: Site) -> Result<Option<Arc<dyn Event>>> {
        let (mut state, submitted) = (self.state.lock(), self.advance());
        (state.is_left, state.marker) = (true, None);
        match (stream.owners_capture(), state.visits.back_mut()) {
            // What the owner captures does not run here, and a capture allows no query.
            (Some(_), Some((_, vouched))) => *vouched = submitted,
            (Some(_), None) => self.note_landed(submitted),
            (None, _) => {
                if let Some((oldest, vouched)) = state.visits.front()
                    && oldest.is_done(site)?
                {
                    self.note_landed(*vouched);
                    state.visits.pop_front();
                }
                state.visits.push_back((stream.record_landing(site)?, submitted));
            }
        }
        Ok(state.visits.back().map(|(event, _)| event.clone()))
    }

    pub fn is_capturing(&self) -> bool {
        self.state.lock().is_capturing()
    }

    /// While this is on, no marker enters the stream: it would become part of the graph.
    pub fn set_capturing(&self, capturing: bool) {
        let mut state = self.state.lock();
        match (std::mem::replace(&mut state.capturing, capturing), &state.captures) {
            (false, Some(count)) if capturing => count.fetch_add(1, Ordering::Relaxed),
            (true, Some(count)) if !capturing => count.fetch_sub(1, Ordering::Relaxed),
            _ => 0,
        };
    }

    pub fn count_captures_in(&self, captures: &Arc<AtomicUsize>) {
        self.state.lock().captures = Some(captures.clone());
    }

    /// Whether the program can still reach the stream through the vendor's handle.
    pub fn has_raw_handle(&self) -> bool {
        let state = self.state.lock();
        state.has_handle && state.stream.as_ref().is_some_and(|stream| stream.raw().is_some())
    }

    pub fn note_handle_dropped(&self) {
        self.state.lock().has_handle = false;
    }

    /// Lets go of the backend's stream, if nothing can need it again.
    pub fn try_close(&self, site: Site) -> Result<bool> {
        let has_handle = self.state.lock().has_handle;
        if has_handle || !self.poll(self.submitted(), site)? {
            return Ok(false);
        }
        let mut state = self.state.lock();
        (state.stream, state.marker) = (None, None);
        Ok(true)
    }
}
