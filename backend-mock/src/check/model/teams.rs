//! Teams, and their collectives on hosts and on streams.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use shmem_api::backend::{
    Collective, CollectiveKind as Kind, Neighbourhood, Norm, Scope, Signature, Sizes,
};
use shmem_api::internal::{Normaliser, Reducer};
use shmem_api::{DType, Error, Operation, ReduceOp};

use super::order::{Clock, Epoch};
use super::shadow::Mode;
use super::{Call, Checked, STAGING, Span, World};
use crate::check::memory::{Chosen, locate};

/// A member that has entered a collective.
pub struct Arrival {
    pub call: Call,
    pub signature: Signature,
    pub entry: Entry,
}

pub enum Entry {
    /// The members' bytes are gathered, unless there is a reduction.
    Host { caller: usize, bytes: Vec<u8>, reduction: Option<(DType, ReduceOp)> },
    Stream {
        id: usize,
        collective: Collective,
        /// The memory that this member chose, if it could.
        any: Option<Arc<Chosen>>,
    },
}

impl Arrival {
    pub fn matches(&self, other: &Self) -> bool {
        self.signature == other.signature && self.bytes().len() == other.bytes().len()
    }

    fn bytes(&self) -> &[u8] {
        match &self.entry {
            Entry::Host { bytes, .. } => bytes,
            Entry::Stream { .. } => &[],
        }
    }
}

/// What a host collective gives each member.
fn combine(arrivals: &[Arrival]) -> Vec<u8> {
    let parts: Vec<_> = arrivals.iter().map(Arrival::bytes).collect();
    let Entry::Host { reduction: Some((dtype, op)), .. } = arrivals[0].entry else {
        return parts.concat();
    };
    let (mut reducer, mut total) = (Reducer::default(), parts[0].to_vec());
    for (index, chunk) in total.chunks_mut(Reducer::CHUNK).enumerate() {
        let reduced = reducer.reduce(dtype, op, parts.len(), chunk.len(), |rank, input| {
            input.copy_from_slice(&parts[rank][index * Reducer::CHUNK..][..input.len()]);
            Ok(())
        });
        chunk.copy_from_slice(reduced.expect("loads cannot fail"));
    }
    total
}

/// The collective that a team's hosts, or its streams, are gathering for. By team rank.
#[derive(Default)]
pub struct Pending(pub BTreeMap<usize, Arrival>);

impl Pending {
    pub fn is_mismatched(&self) -> bool {
        self.0.values().zip(self.0.values().skip(1)).any(|(one, next)| !one.matches(next))
    }

    /// Gives all arrivals if this is the last. Members that differ stay here for good: they are
    /// reported once nothing else can step, when the report can show all that will come.
    fn arrive(&mut self, rank: usize, size: usize, arrival: Arrival) -> Option<Vec<Arrival>> {
        self.0.insert(rank, arrival);
        (self.0.len() == size && !self.is_mismatched())
            .then(|| std::mem::take(&mut self.0).into_values().collect())
    }
}

pub struct Team {
    /// World ranks, in team order.
    pub members: Arc<[usize]>,
    pub hosts: Pending,
    pub streams: Pending,
    ranks: BTreeMap<usize, usize>,
    /// The members that have yet to make it, after the first has.
    unclaimed: BTreeSet<usize>,
}

impl Team {
    pub fn find(&self, pe: usize) -> Option<usize> {
        self.ranks.get(&pe).copied()
    }

    fn rank_of(&self, pe: usize) -> usize {
        self.find(pe).expect("only members have a handle to a team")
    }
}

impl World {
    fn add_team_without_slot(&mut self, members: Arc<[usize]>) -> usize {
        let ranks = members.iter().copied().zip(0..).collect();
        let (hosts, streams, unclaimed) = Default::default();
        self.teams.push(Team { members, hosts, streams, ranks, unclaimed });
        self.teams.len() - 1
    }

    fn add_team(&mut self, members: Arc<[usize]>, slot: usize) -> usize {
        for &pe in members.iter() {
            self.hosts[pe].teams.insert(slot, self.teams.len());
        }
        self.add_team_without_slot(members)
    }

    pub(super) fn add_builtin_teams(&mut self, neighbourhoods: &[Neighbourhood]) {
        self.add_team((0..self.hosts.len()).collect(), Scope::World as usize);
        for hosts in neighbourhoods.chunk_by(|one, next| one.host == next.host) {
            self.add_team(hosts[0].host.clone().collect(), Scope::Node as usize);
        }
        for mapped in neighbourhoods.chunk_by(|one, next| one.mapped == next.mapped) {
            self.add_team(mapped[0].mapped.clone().collect(), Scope::Shared as usize);
        }
    }

    /// The first member to ask makes the team for all.
    pub fn make_team(&mut self, pe: usize, members: &[usize], slot: usize) {
        let known = self.hosts[pe].teams.get(&slot);
        if !known.is_some_and(|&id| self.teams[id].unclaimed.remove(&pe)) {
            let id = self.add_team(members.into(), slot);
            self.teams[id].unclaimed.extend(members.iter().filter(|&&other| other != pe));
        }
    }

    /// The team whose host collectives are the rendezvous of these PEs.
    pub fn rendezvous_of(&mut self, members: &[usize]) -> usize {
        if let Some(&id) = self.rendezvous.get(members) {
            return id;
        }
        let id = self.add_team_without_slot(members.into());
        self.rendezvous.insert(members.into(), id);
        id
    }

    /// A parked caller enters a host collective. It orders the hosts, and completes nothing.
    pub fn enter_exchange(&mut self, team: usize, arrival: Arrival) -> Checked {
        let team = &mut self.teams[team];
        let (rank, size) = (team.rank_of(arrival.call.pe), team.members.len());
        let Some(arrivals) = team.hosts.arrive(rank, size, arrival) else { return Ok(()) };

        let mut known = Clock::default();
        for arrival in &arrivals {
            known.join(self.order.clock(self.host_actor(arrival.call)));
        }
        if arrivals[0].call.operation == Operation::Finish {
            self.check_settled(&known)?;
        }
        let gathered: Arc<[u8]> = combine(&arrivals).into();
        for arrival in arrivals {
            self.order.join(self.host_actor(arrival.call), &known);
            if let Entry::Host { caller, .. } = arrival.entry {
                self.end_exchange(caller, gathered.clone());
            }
        }
        Ok(())
    }

    fn check_settled(&self, known: &Clock) -> Checked {
        let work = self.streams.iter().flat_map(|stream| &stream.unsettled);
        let unknown = work.filter(|(_, done)| !self.order.is_known(*done, known));
        let calls: Vec<_> = unknown.map(|(call, _)| *call).collect();
        if calls.is_empty() { Ok(()) } else { Err(self.in_flight(&calls).into()) }
    }

    pub(super) fn enter_collective(
        &mut self,
        id: usize,
        collective: Collective,
        any: Option<Arc<Chosen>>,
        call: Call,
    ) -> Checked {
        let (team_id, actor) =
            (self.hosts[call.pe].teams[&collective.team], self.streams[id].actor);
        let team = &self.teams[team_id];
        let (rank, size) = (team.rank_of(call.pe), team.members.len());
        self.leave_trail(id, call, self.order.now(actor));

        let arrival = Arrival {
            call,
            signature: collective.signature,
            entry: Entry::Stream { id, collective, any },
        };
        let Some(arrivals) = self.teams[team_id].streams.arrive(rank, size, arrival) else {
            return Ok(());
        };
        let members = arrivals.iter().filter_map(|arrival| match arrival.entry {
            Entry::Stream { id, collective, ref any } => {
                let (call, actor) = (arrival.call, self.streams[id].actor);
                Some(Member { id, actor, call, collective, any: any.as_deref() })
            }
            Entry::Host { .. } => None,
        });
        self.run_collective(&members.collect::<Vec<_>>())
    }

    fn run_collective(&mut self, members: &[Member]) -> Checked {
        let (collective, size) = (members[0].collective, members.len());
        // A member that leaves knows only that those whom it needed had *entered*.
        let fences = collective.kind == Kind::Barrier
            || collective.signature == Signature::new(Operation::Sync);
        for member in members.iter().filter(|_| fences) {
            self.hosts[member.call.pe].peer_stores.fence(self.order.clock(member.actor));
        }
        #[deny(clippy::wildcard_enum_match_arm)]
        let needed = match collective.kind {
            Kind::Barrier | Kind::AllToAllV { .. } => members,
            Kind::Sync if fences => members,
            _ if collective.count == 0 => &[],
            Kind::Broadcast(root) => &members[root..=root],
            Kind::Sync
            | Kind::AllGather
            | Kind::AllToAll
            | Kind::ReduceScatter(_)
            | Kind::AllReduce(_) => members,
            _ => unreachable!("this crate and shmem-api are released together"),
        };
        let mut entered = Clock::default();
        needed.iter().for_each(|member| entered.join(&self.on_entry(member)));
        let lessons: Vec<_> = members.iter().map(|member| self.lesson(member, members)).collect();

        // A PE that has failed may have unwound past the memory that it lent.
        let is_gone = |it: &Member| it.any.is_some() && self.hosts[it.call.pe].failure.is_some();
        let can_run = !members.iter().any(is_gone);
        let counts = self.uneven_counts(members, can_run)?;
        for (rank, member) in members.iter().enumerate() {
            let Member { call, collective, .. } = *member;
            let epoch = self.order.tick(member.actor);
            let (mut src, mut dst) =
                (collective.src_range(size).len(), collective.dst_range(size).len());
            match collective.kind {
                Kind::Broadcast(root) if root != rank => src = 0,
                Kind::Broadcast(_) if collective.in_place => dst = 0,
                _ if member.discards() => dst = 0,
                Kind::AllToAllV { .. } if member.sizes().is_none() => {
                    let [sent, received] = member.counts(size);
                    self.touch(sent, Mode::Read, call, epoch)?;
                    self.touch(received, Mode::Write, call, epoch)?;
                    src = counts[rank].iter().sum::<u64>() as usize * collective.width;
                    dst = counts.iter().map(|sent| sent[rank]).sum::<u64>() as usize
                        * collective.width;
                }
                _ => {}
            }
            self.touch(member.src(0, src), Mode::Read, call, epoch)?;
            if let Some(norm) = member.norm() {
                let rows = src / norm.row_bytes();
                dst = rows * norm.dst_row_bytes();
                self.touch_norm(norm, rows, call, epoch)?;
            }
            self.touch(member.dst(0, dst), Mode::Write, call, epoch)?;
            self.overwrite(member.dst(0, dst));
        }
        if can_run {
            self.move_data(members, &counts);
        }

        for (member, lesson) in members.iter().zip(&lessons) {
            self.order.join(member.actor, lesson.as_ref().unwrap_or(&entered));
            self.complete(member.id, self.order.now(member.actor).into());
        }
        Ok(())
    }

    /// What `member` passes on.
    fn on_entry(&self, member: &Member) -> Clock {
        self.hosts[member.call.pe].peer_stores.left_out_of(self.order.clock(member.actor))
    }

    /// What `member` learns, if it gets data from only some of `members`.
    fn lesson(&self, member: &Member, members: &[Member]) -> Option<Clock> {
        let mut entered = Clock::default();
        if !member.discards() {
            let expected = &member.sizes().filter(|sizes| sizes.expected.contains(&0))?.expected;
            let senders = members.iter().zip(expected).filter(|&(_, &count)| count > 0);
            senders.for_each(|(sender, _)| entered.join(&self.on_entry(sender)));
        }
        Some(entered)
    }

    fn touch_norm(&mut self, norm: Norm, rows: usize, call: Call, epoch: Epoch) -> Checked {
        let scales = norm.fp8.map(|(_, scales)| match norm.scale_row_bytes() {
            0 => (scales, size_of::<f32>(), Mode::Read),
            bytes => (scales, rows * bytes, Mode::Write),
        });
        let weight = (norm.weight, norm.row_bytes(), Mode::Read);
        let residual = (norm.residual, rows * norm.row_bytes(), Mode::Write);
        for (place, bytes, mode) in [weight, residual].into_iter().chain(scales) {
            let (pe, start) = locate(place);
            self.touch_bytes(pe, start..start + bytes, mode, call, epoch.into())?;
            if mode == Mode::Write {
                self.note_overwrite(pe, start..start + bytes);
            }
        }
        Ok(())
    }

    /// What each member of an all-to-all-v sends to each. Empty for other collectives.
    fn uneven_counts(&mut self, members: &[Member], can_read: bool) -> Checked<Vec<Vec<u64>>> {
        if members[0].sizes().is_some() {
            return self.known_counts(members);
        }
        let mut counts = Vec::new();
        for member in members {
            let Kind::AllToAllV { .. } = member.collective.kind else {
                return Ok(counts);
            };
            let [sent, _] = member.counts(members.len());
            let count = |to| if can_read { self.memory.load(sent.part(8 * to, 8)) } else { 0 };
            counts.push((0..members.len()).map(count).collect::<Vec<_>>());
        }
        let sum = |counts: &mut dyn Iterator<Item = u64>| counts.fold(0, u64::saturating_add);
        let sources = members.iter().zip(&counts).map(|(member, sent)| {
            (member, "source", sum(&mut sent.iter().copied()), member.collective.count)
        });
        let destinations = members.iter().enumerate().filter_map(|(rank, member)| {
            let Kind::AllToAllV { capacity, .. } = member.collective.kind else { return None };
            Some((member, "destination", sum(&mut counts.iter().map(|sent| sent[rank])), capacity))
        });
        match sources.chain(destinations).find(|&(.., total, capacity)| total > capacity as u64) {
            Some((member, operand, total, capacity)) => {
                let error =
                    Error::Counts { pe: member.call.pe, operand, total, capacity: capacity as u64 };
                Err(self.refused_on_stream(member.call, error).into())
            }
            None => Ok(counts),
        }
    }

    fn known_counts(&self, members: &[Member]) -> Checked<Vec<Vec<u64>>> {
        let sizes: Vec<_> = members.iter().filter_map(Member::sizes).collect();
        for (to, receiver) in members.iter().enumerate() {
            for (from, sender) in members.iter().enumerate() {
                let (sent, expected) = (sizes[from].sent[to], sizes[to].expected[from]);
                if sent != expected {
                    return Err(self
                        .unequal_sizes((sender.call, sent), (receiver.call, expected))
                        .into());
                }
            }
        }
        Ok(sizes.iter().map(|sizes| sizes.sent.clone()).collect())
    }

    #[deny(clippy::wildcard_enum_match_arm)]
    fn move_data(&mut self, members: &[Member], counts: &[Vec<u64>]) {
        let collective = members[0].collective;
        let piece = collective.piece();
        let pairs = members
            .iter()
            .enumerate()
            .flat_map(|from| members.iter().enumerate().map(move |to| (from, to)));
        match collective.kind {
            Kind::Broadcast(root) => {
                members
                    .iter()
                    .for_each(|to| self.memory.copy(to.dst(0, piece), members[root].src(0, piece)));
            }
            Kind::AllGather => {
                pairs.for_each(|((i, from), (_, to))| {
                    self.memory.copy(to.dst(i * piece, piece), from.src(0, piece))
                });
            }
            Kind::AllToAll => {
                // Pieces are swapped in pairs, which works in place too.
                let mut aside = vec![0; piece];
                for ((i, one), (j, other)) in pairs.filter(|((i, _), (j, _))| i <= j) {
                    self.memory.read(&mut aside, other.src(i * piece, piece));
                    self.memory.copy(other.dst(i * piece, piece), one.src(j * piece, piece));
                    self.memory.write(one.dst(j * piece, piece), &aside);
                }
            }
            Kind::AllToAllV { .. } => {
                let (mut sent, mut received) = (vec![0; members.len()], vec![0; members.len()]);
                for ((i, from), (j, to)) in pairs {
                    let bytes = counts[i][j] as usize * collective.width;
                    self.memory.copy(to.dst(received[j], bytes), from.src(sent[i], bytes));
                    received[j] += bytes;
                    if !from.sizes().is_some_and(|sizes| sizes.is_shared) {
                        sent[i] += bytes;
                    }
                    if to.sizes().is_none() {
                        let count = to.counts(members.len())[1].part(8 * i, 8);
                        self.overwrite(count).store(count, counts[i][j]);
                    }
                }
            }
            Kind::ReduceScatter(op) => {
                (0..members.len())
                    .for_each(|rank| self.reduce(members, op, rank * piece, &members[rank..=rank]));
            }
            Kind::AllReduce(op) => self.reduce(members, op, 0, members),
            Kind::Barrier | Kind::Sync => {}
            _ => unreachable!("this crate and shmem-api are released together"),
        }
    }

    /// Reduces the piece at `offset` of every source into the destination of each of `targets`.
    fn reduce(&mut self, members: &[Member], op: ReduceOp, offset: usize, targets: &[Member]) {
        let (collective, mut reducer) = (members[0].collective, Reducer::default());
        let dtype = collective.dtype.expect("a reduction has an element type");
        let mut sources: Vec<_> = members.iter().collect();
        if self.vary_reductions {
            self.schedule.rng().shuffle(&mut sources);
        }
        // A norm takes whole rows.
        let step = members[0].norm().map_or(Reducer::CHUNK, |norm| norm.row_bytes());
        let mut normaliser = Normaliser::default();
        for (index, at) in (0..collective.piece()).step_by(step).enumerate() {
            let bytes = step.min(collective.piece() - at);
            let load = |index: usize, input: &mut [u8]| {
                self.memory.read(input, sources[index].src(offset + at, bytes));
                Ok(())
            };
            let total =
                reducer.reduce(dtype, op, sources.len(), bytes, load).expect("loads cannot fail");
            for target in targets.iter().filter(|target| !target.discards()) {
                match target.any.filter(|any| any.norm().is_some()) {
                    Some(any) => {
                        let scratch = (target.call.pe, target.collective.team * STAGING);
                        self.memory.normalise(&mut normaliser, any, (index, total), scratch);
                    }
                    None => self.memory.write(target.dst(at, bytes), total),
                }
            }
        }
    }
}

/// A stream inside a collective that all members have entered.
#[derive(Clone, Copy)]
struct Member<'a> {
    id: usize,
    actor: u32,
    call: Call,
    collective: Collective,
    any: Option<&'a Chosen>,
}

impl Member<'_> {
    fn norm(&self) -> Option<Norm> {
        self.any?.norm()
    }

    fn sizes(&self) -> Option<&Sizes> {
        self.any?.sizes()
    }

    fn discards(&self) -> bool {
        self.any.is_some_and(Chosen::discards)
    }

    fn span(&self, offset: usize, bytes: usize) -> Span {
        Span::heap(self.call.pe, offset, bytes)
    }

    /// Those that an all-to-all-v sends and receives.
    fn counts(&self, size: usize) -> [Span; 2] {
        let Kind::AllToAllV { send_counts, recv_counts, .. } = self.collective.kind else {
            unreachable!("no other has counts")
        };
        let symmetric = [send_counts, recv_counts].map(|offset| self.span(offset, 8 * size));
        self.any.and_then(|any| any.counts).unwrap_or(symmetric)
    }

    fn src(&self, offset: usize, bytes: usize) -> Span {
        let symmetric = self.span(self.collective.src + offset, bytes);
        self.any.map_or(symmetric, |any| any.src.part(offset, bytes))
    }

    fn dst(&self, offset: usize, bytes: usize) -> Span {
        let symmetric = self.span(self.collective.dst + offset, bytes);
        self.any.map_or(symmetric, |any| any.dst.part(offset, bytes))
    }
}
