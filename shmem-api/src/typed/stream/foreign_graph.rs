//! Graphs that a framework captures and replays, which take their turns if its binding tells of them.

use std::collections::BTreeMap;
use std::fmt;
use std::panic::Location;
use std::sync::Arc;

use parking_lot::Mutex;

use super::PeStream;
use super::graph::Captured;
use crate::Result;
use crate::typed::team::PeTeam;

/// Notes the collectives and messages that are queued while a framework captures its own streams. Several captures
/// may be under way at once.
#[derive(Clone, Default)]
pub struct ForeignCapture(Arc<Mutex<BTreeMap<u64, Captured>>>);

/// What a [`ForeignCapture`] has noted. It keeps those calls' teams alive.
///
/// With [`before_replay`](Self::before_replay) and [`after_replay`](Self::after_replay) around each replay, the graph
/// takes its place among its teams' calls, as in [`PeStream::replay`].
pub struct ForeignGraph(Captured);

impl fmt::Debug for ForeignCapture {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("ForeignCapture")
    }
}

impl fmt::Debug for ForeignGraph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("ForeignGraph")
    }
}

impl ForeignCapture {
    /// Adds an adopted stream to those whose calls it notes.
    pub fn watch(&self, stream: &mut PeStream) {
        stream.foreign = Some(self.clone());
    }

    /// Notes the calls of the capture with [that number](crate::Stream::owners_capture), on whichever streams.
    pub fn begin(&self, capture: u64) {
        self.0.lock().insert(capture, Captured::default());
    }

    /// Gives what it has noted of that capture, unless that is nothing.
    pub fn end(&self, capture: u64) -> Option<ForeignGraph> {
        self.0.lock().remove(&capture).filter(Captured::takes_turns).map(ForeignGraph)
    }
}

impl ForeignGraph {
    /// Whether it keeps `team` alive.
    pub fn holds(&self, team: &PeTeam) -> bool {
        self.0.team_leases().any(|lease| Arc::ptr_eq(lease, &team.lease))
    }

    /// Makes what is queued next on `stream` follow the earlier calls of the graph's teams.
    ///
    /// # Errors
    /// [`Error::OtherWorld`](crate::Error::OtherWorld), or a fatal error.
    #[track_caller]
    pub fn before_replay(&self, stream: &PeStream) -> Result<()> {
        let site = Location::caller();
        self.check(stream)?;
        let _span = stream.note_replay(&self.0, site);
        stream.begin_replay(&self.0, site).map(drop)
    }

    /// Makes the later calls of the graph's teams follow what is on `stream` by now.
    ///
    /// # Errors
    /// As for `before_replay`.
    #[track_caller]
    pub fn after_replay(&self, stream: &PeStream) -> Result<()> {
        let site = Location::caller();
        self.check(stream)?;
        let turns = stream.begin_replay(&self.0, site)?;
        stream.note_uses(self.0.team_leases());
        stream.world.escalate(stream.end_replay(&self.0, &turns, site))
    }

    fn check(&self, PeStream { world, .. }: &PeStream) -> Result<()> {
        world.check()?;
        self.0.team_leases().try_for_each(|team| world.check_owns(&team.world, "graph"))
    }
}

impl PeStream {
    #[cold]
    pub(super) fn note_captured_by_owner(&self, capture: u64, note: impl FnOnce(&mut Captured)) {
        let mut noted = self.foreign.as_ref().map(|captures| captures.0.lock());
        // A conditional node's body is a capture of its own, with a higher number than its graph's.
        match noted.as_mut().and_then(|captures| captures.range_mut(..=capture).next_back()) {
            Some((_, captured)) => note(captured),
            None => self.world.journal.iter().for_each(|it| it.note_foreign_graph()),
        }
    }
}
