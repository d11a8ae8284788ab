//! Capturing a stream's operations, to replay them at less cost.

use std::collections::BTreeMap;
use std::fmt;
use std::panic::Location;
use std::sync::Arc;

use super::PeStream;
use super::turns::Queueing;
use crate::backend::{Route, Site};
use crate::typed::team::PeTeam;
use crate::typed::world::World;
use crate::typed::world::lease::Lease;
use crate::typed::world::span::NotedSpan;
use crate::watch::About;
use crate::{Operation, Result, backend};

/// Operations from [`PeStream::capture`]: a CUDA or HIP graph on a GPU. It keeps their buffers and
/// teams alive.
///
/// ```
/// # use anyshmem::ReduceOp;
/// anyshmem::mock::run(2, |pe| {
///     let (value, stream) = (pe.alloc_from(&[1_u32])?, pe.stream()?);
///     let double = stream.capture(|s| s.all_reduce(pe.world(), &value, &value, ReduceOp::Sum))?;
///     for _ in 0..3 {
///         stream.replay(&double)?;
///     }
///     stream.synchronize()?;
///     assert_eq!(pe.to_vec(&value)?, [8]); // the capture itself ran nothing
///     Ok(())
/// });
/// ```
pub struct Graph {
    world: Arc<World>,
    graph: Arc<dyn backend::Graph>,
    captured: Captured,
}

/// What a graph's operations use.
#[derive(Default)]
pub(crate) struct Captured {
    pub leases: Vec<Arc<Lease>>,
    /// Each with the number of its collectives.
    teams: Vec<(PeTeam, u64)>,
    /// Those of its messages, with their teams' slots.
    routes: BTreeMap<(usize, Route), PeTeam>,
}

impl Captured {
    pub fn add_collective(&mut self, team: &PeTeam) {
        match self.teams.iter_mut().find(|(known, _)| known.slot == team.slot) {
            Some((_, count)) => *count += 1,
            None => self.teams.push((team.clone(), 1)),
        }
    }

    pub fn add_messages<'a>(&mut self, used: impl Iterator<Item = (&'a PeTeam, Route)>) {
        self.routes.extend(used.map(|(team, route)| ((team.slot, route), team.clone())));
    }

    pub fn takes_turns(&self) -> bool {
        !(self.teams.is_empty() && self.routes.is_empty())
    }

    pub fn team_leases(&self) -> impl Iterator<Item = &Arc<Lease>> {
        self.teams.iter().map(|(team, _)| team).chain(self.routes.values()).map(|team| &team.lease)
    }

    fn routes(&self) -> impl Iterator<Item = (&PeTeam, Route)> {
        self.routes.iter().map(|(&(_, route), team)| (team, route))
    }
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Graph(of PE {})", self.world.rank)
    }
}

/// Ends a capture, even if its closure panics.
struct Capture<'a>(&'a PeStream);

impl Capture<'_> {
    fn end(&self) -> Option<Result<Graph>> {
        let stream = self.0;
        let mut captured = stream.captured.take()?;
        let graph = stream.stream.end_capture();
        stream.timeline.set_capturing(false);
        captured.leases.sort_unstable_by_key(Arc::as_ptr);
        captured.leases.dedup_by_key(|lease| Arc::as_ptr(lease));
        Some(graph.map(|graph| Graph { world: stream.world.clone(), graph, captured }))
    }
}

impl Drop for Capture<'_> {
    fn drop(&mut self) {
        self.end();
    }
}

/// Graphs.
impl PeStream {
    /// Records what `queue` queues on this stream, without running it. Not collective.
    ///
    /// Host calls in the closure run at once. Allocating, splitting, synchronizing, events and replays
    /// are refused there with [`Error::Capturing`](crate::Error::Capturing).
    ///
    /// # Errors
    /// The closure's error, after which the stream is usable and nothing was recorded.
    #[track_caller]
    pub fn capture(&self, queue: impl FnOnce(&Self) -> Result<()>) -> Result<Graph> {
        let _span =
            self.world.span(Operation::Graph, Location::caller(), || (About::Nothing, None));
        self.world.check()?;
        self.check_not_capturing(Operation::Graph)?;
        self.timeline.set_capturing(true);
        self.world
            .escalate(self.stream.begin_capture())
            .inspect_err(|_| self.timeline.set_capturing(false))?;
        self.captured.replace(Some(Captured::default()));
        let capture = Capture(self);
        queue(self)?;
        self.world.escalate(capture.end().expect("only its guard ends a capture"))
    }

    /// Queues a graph's operations. Any stream of the PE that captured it will do.
    ///
    /// Collective only as far as its operations are. On return they are only queued. Among its teams'
    /// collectives and messages, the whole graph takes the place of this call.
    ///
    /// # Errors
    /// [`Error::OtherWorld`](crate::Error::OtherWorld) or [`Error::Capturing`](crate::Error::Capturing).
    #[track_caller]
    pub fn replay(&self, graph: &Graph) -> Result<()> {
        let site = Location::caller();
        self.world.check()?;
        self.world.check_owns(&graph.world, "graph")?;
        self.check_not_capturing(Operation::Graph)?;
        let _span = self.note_replay(&graph.captured, site);
        let turns = self.begin_replay(&graph.captured, site)?;
        // SAFETY: the graph holds the leases of its operations, and their use is noted below.
        let replayed = unsafe { self.stream.replay(&graph.graph, site) };
        self.note_uses(graph.captured.leases.iter());
        self.world.escalate(replayed.and(self.end_replay(&graph.captured, &turns, site)))
    }

    pub(super) fn note_replay(&self, captured: &Captured, site: Site) -> NotedSpan<'_> {
        let count = |(team, count): &(PeTeam, u64)| {
            team.count_collectives(&self.world, true, *count, (0, None))
        };
        let about = captured.teams.iter().map(count).fold(About::Nothing, |_, last| last);
        self.noted_span(Operation::Graph, site, about)
    }

    pub(super) fn begin_replay<'a>(
        &self,
        captured: &'a Captured,
        site: Site,
    ) -> Result<Vec<Queueing<'a>>> {
        self.world.escalate(self.follow_routes(captured.routes(), site))?;
        captured.teams.iter().map(|(team, _)| self.begin_turn(team, site)).collect()
    }

    pub(super) fn end_replay(
        &self,
        captured: &Captured,
        turns: &[Queueing],
        site: Site,
    ) -> Result<()> {
        if captured.takes_turns() {
            let end = self.stream.record_turn(site)?;
            turns.iter().for_each(|turn| turn.ends_with(end.clone()));
            self.end_routes(captured.routes(), &end);
        }
        Ok(())
    }

    /// Whether a capture is at work. If so, `note` adds the call to its graph, which takes the turn when it is replayed.
    #[inline(always)]
    pub(super) fn note_captured(&self, note: impl FnOnce(&mut Captured)) -> bool {
        match &mut *self.captured.borrow_mut() {
            Some(captured) => note(captured),
            None => match self.stream.owners_capture() {
                Some(capture) => self.note_captured_by_owner(capture, note),
                None => return false,
            },
        }
        true
    }
}
