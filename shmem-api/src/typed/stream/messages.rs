//! Sends and receives between two members of a team.

use std::fmt;
use std::panic::Location;
use std::sync::Arc;

use bytemuck::Pod;

use super::PeStream;
use crate::backend::{self, Envelope, Event, Op, Route, Site};
use crate::typed::memory::operand::Region;
use crate::typed::team::{PeTeam, TeamRank};
use crate::watch::About;
use crate::{Addressable, DType, Error, Operation, Result};

/// A send or a receive, for [`PeStream::send_recv`].
#[derive(Clone, Copy)]
pub struct Message<'a> {
    pub(crate) route: Route,
    pub(crate) region: Region<'a>,
    /// The elements' width and type.
    pub(crate) element: (usize, Option<DType>),
}

impl<'a> Message<'a> {
    /// What [`PeStream::send`] queues.
    pub fn send<T: Pod>(src: &'a impl Addressable<T>, to: TeamRank) -> Self {
        Self::new(src, Route { peer: to.0, is_send: true })
    }

    /// What [`PeStream::recv`] queues.
    pub fn recv<T: Pod>(dst: &'a impl Addressable<T>, from: TeamRank) -> Self {
        Self::new(dst, Route { peer: from.0, is_send: false })
    }

    fn new<T: Pod>(memory: &'a impl Addressable<T>, route: Route) -> Self {
        Self { route, region: memory.region(), element: (size_of::<T>(), DType::of::<T>()) }
    }

    fn bytes(&self) -> usize {
        self.region.len * self.element.0
    }
}

impl fmt::Debug for Message<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Message({} bytes, {:?})", self.bytes(), self.route)
    }
}

/// Sends and receives.
///
/// The messages from one member of a team to another are matched in the order in which each host queued them,
/// whatever their streams. They are independent of the team's collectives, and of every other sender or receiver.
impl PeStream {
    /// Sends `src`, which is any memory, to the member `to`.
    ///
    /// On return it is only queued; locally complete, `src` can be reused. That waits for the receive, so two members
    /// that both send first need two streams, or [`send_recv`](Self::send_recv).
    ///
    /// ```
    /// # use anyshmem::TeamRank;
    /// anyshmem::mock::run(2, |pe| {
    ///     let (values, stream) = (pe.alloc_local::<f32>(3)?, pe.stream()?);
    ///     if pe.rank() == 0 {
    ///         pe.write(&values, &[1.0, 2.0, 3.0])?;
    ///         stream.send(pe.world(), &values, TeamRank(1))?;
    ///     } else {
    ///         stream.recv(pe.world(), &values, TeamRank(0))?;
    ///     }
    ///     stream.synchronize()?;
    ///     assert_eq!(pe.to_vec(&values)?, [1.0, 2.0, 3.0]);
    ///     Ok(())
    /// });
    /// ```
    ///
    /// # Errors
    /// As for [`send_recv`](Self::send_recv).
    #[doc(alias = "ncclSend")]
    #[track_caller]
    pub fn send<T: Pod>(
        &self,
        team: &PeTeam,
        src: &impl Addressable<T>,
        to: TeamRank,
    ) -> Result<()> {
        self.send_recv(team, &[Message::send(src, to)])
    }

    /// Fills `dst`, which is any memory, with the next message of the member `from`.
    ///
    /// On return it is only queued; locally complete, `dst` is filled.
    ///
    /// # Errors
    /// As for [`send_recv`](Self::send_recv).
    #[doc(alias = "ncclRecv")]
    #[track_caller]
    pub fn recv<T: Pod>(
        &self,
        team: &PeTeam,
        dst: &impl Addressable<T>,
        from: TeamRank,
    ) -> Result<()> {
        self.send_recv(team, &[Message::recv(dst, from)])
    }

    /// Queues sends and receives that progress together, so that a ring or a swap cannot deadlock. The peers may
    /// batch theirs differently. A member can send to itself, if the batch has the receive too.
    ///
    /// On return they are only queued; the batch is locally complete when each of them is.
    ///
    /// ```
    /// # use anyshmem::{Message, TeamRank};
    /// anyshmem::mock::run(3, |pe| {
    ///     let (mine, theirs) = (pe.alloc_from(&[pe.rank()])?, pe.alloc_local::<usize>(1)?);
    ///     let (right, left) = (TeamRank((pe.rank() + 1) % 3), TeamRank((pe.rank() + 2) % 3));
    ///     let stream = pe.stream()?;
    ///     stream.send_recv(pe.world(), &[Message::send(&mine, right), Message::recv(&theirs, left)])?;
    ///     stream.synchronize()?;
    ///     assert_eq!(pe.to_vec(&theirs)?, [left.0]);
    ///     Ok(())
    /// });
    /// ```
    ///
    /// # Errors
    /// [`Error::NoSuchPe`], [`Error::OtherWorld`], [`Error::Overlap`] if a destination overlaps another message,
    /// [`Error::Invalid`] if the messages to this member itself do not pair up, or [`Error::Unsupported`]. The peers
    /// then get nothing. A send and a receive of unequal lengths or types fail the stream with [`Error::Mismatch`].
    #[doc(alias = "batch_isend_irecv")]
    #[track_caller]
    pub fn send_recv(&self, team: &PeTeam, messages: &[Message]) -> Result<()> {
        let operation = match messages {
            [only] => only.route.operation(),
            _ => Operation::SendRecv,
        };
        let (site, me, size) = (Location::caller(), team.rank().0, team.size());
        self.world.check()?;
        team.in_world(&self.world)?;
        let described = messages.iter().map(|message| self.describe_message(team, message));
        let mut batch = described.collect::<Result<Vec<_>>>()?;
        check_destinations(operation, messages)?;
        batch.sort_by_key(|message| {
            let Route { peer, is_send } = message.route;
            let (from, to) = if is_send { (me, peer) } else { (peer, me) };
            ((to + size - from) % size, from)
        });
        let (own, batch) = batch.split_at(batch.partition_point(|it| it.route.peer == me));
        let copies = pair_up(operation, own)?;
        let peer = batch.first().map(|first| first.route.peer);
        let peer = peer.filter(|&peer| batch.iter().all(|it| it.route.peer == peer));
        let (bytes, pe) =
            (messages.iter().map(Message::bytes).sum(), peer.map(|rank| team.members()[rank]));
        let _span = self.noted_span(operation, site, About::Data { bytes, pe });

        // SAFETY: the messages have been checked, and their leases' use is noted below.
        let queued = unsafe {
            (self.submit_batch(team, batch, site))
                .and_then(|()| copies.iter().try_for_each(|copy| self.stream.submit(copy, site)))
        };
        // Even a failed call may have queued a part of its work.
        self.note_uses(messages.iter().map(|message| message.region.lease).chain([&team.lease]));
        self.world.escalate(queued)
    }

    fn describe_message(&self, team: &PeTeam, message: &Message) -> Result<backend::Message> {
        let Message { route, region, element: (width, dtype) } = *message;
        self.world.check_owns(&region.lease.world, "buffer")?;
        team.world_rank(TeamRank(route.peer))?;
        let envelope = Envelope::new(region.len, width, dtype).ok_or_else(|| {
            let reason =
                format!("a message of {} bytes is beyond 4 TiB; send it in parts", message.bytes());
            Error::invalid(route.operation(), reason)
        })?;
        Ok(backend::Message { route, place: region.place, envelope })
    }

    /// # Safety
    /// As for [`Stream::submit_messages`](crate::Stream::submit_messages), but there may be none.
    unsafe fn submit_batch(
        &self,
        team: &PeTeam,
        batch: &[backend::Message],
        site: Site,
    ) -> Result<()> {
        if batch.is_empty() {
            return Ok(());
        }
        let routes = || batch.iter().map(|message| (team, message.route));
        let is_captured = self.note_captured(|graph| graph.add_messages(routes()));
        if !is_captured {
            self.follow_routes(routes(), site)?;
        }
        // SAFETY: the caller's promise is the same.
        unsafe { self.stream.submit_messages(team.slot, batch, site) }?;
        if !is_captured {
            self.end_routes(routes(), &self.stream.record_turn(site)?);
        }
        Ok(())
    }

    /// Makes what is queued next follow the last messages on these routes.
    pub(super) fn follow_routes<'a>(
        &self,
        routes: impl Iterator<Item = (&'a PeTeam, Route)>,
        site: Site,
    ) -> Result<()> {
        for (team, route) in routes {
            let last = team.turns.routes.lock().get(&route).cloned();
            if let Some((_, end)) = last.filter(|&(stream, _)| stream != self.number) {
                self.stream.wait_event(&end, site)?;
            }
        }
        Ok(())
    }

    pub(super) fn end_routes<'a>(
        &self,
        routes: impl Iterator<Item = (&'a PeTeam, Route)>,
        end: &Arc<dyn Event>,
    ) {
        for (team, route) in routes {
            team.turns.routes.lock().insert(route, (self.number, end.clone()));
        }
    }
}

fn check_destinations(operation: Operation, messages: &[Message]) -> Result<()> {
    let extent =
        |it: &Message| (it.region.position()..it.region.position() + it.bytes(), it.route.is_send);
    let mut extents = Vec::from_iter(messages.iter().filter(|it| it.bytes() > 0).map(extent));
    extents.sort_unstable_by_key(|(bytes, _)| bytes.start);
    // Only sources can overlap, so it is enough to look at the one that reaches furthest.
    let mut furthest = (0..0, true);
    for (bytes, is_send) in extents {
        if bytes.start < furthest.0.end && !(is_send && furthest.1) {
            return Err(Error::Overlap { operation, first: furthest.0, second: bytes });
        }
        if bytes.end > furthest.0.end {
            furthest = (bytes, is_send);
        }
    }
    Ok(())
}

/// The copies that a member's messages to itself are.
fn pair_up(operation: Operation, own: &[backend::Message]) -> Result<Vec<Op>> {
    let (sends, recvs): (Vec<&backend::Message>, Vec<_>) =
        own.iter().partition(|it| it.route.is_send);
    let pairs = || sends.iter().zip(&recvs);
    let reason = match pairs().find(|(send, recv)| send.envelope != recv.envelope) {
        _ if sends.len() != recvs.len() => format!(
            "this member has {} sends to itself and {} receives from itself; put each with its match in one batch",
            sends.len(),
            recvs.len()
        ),
        Some((send, recv)) => {
            format!("this member sends {} to itself, but receives {}", send.envelope, recv.envelope)
        }
        None => {
            let pairs = pairs().filter(|(send, _)| send.envelope.bytes() > 0);
            let copy = |(send, recv): (&&backend::Message, &&backend::Message)| Op::Copy {
                dst: recv.place,
                src: send.place,
                bytes: send.envelope.bytes(),
            };
            return Ok(pairs.map(copy).collect());
        }
    };
    Err(Error::invalid(operation, reason))
}
