//! Who waits for whom.

use std::collections::{BTreeMap, BTreeSet};

use super::Job;
use crate::backend::Wait;
use crate::watch::call::{About, Call};
use crate::watch::snapshot::{LaneSnapshot, Snapshot};
use crate::{Operation, SignalOp};

/// The call that a host's thread or a stream is in.
pub(super) struct Stand<'a> {
    pub lane: &'a LaneSnapshot,
    pub call: &'a Call,
    pub is_on_stream: bool,
    /// Otherwise it may be busy with work of its own.
    pub is_waiting: bool,
    pub awaited: BTreeSet<usize>,
}

/// Where the trouble starts.
pub(super) enum Verdict {
    NobodyWaits,
    Behind(BTreeSet<usize>),
    /// Some wait names nobody, and these PEs do not wait.
    MayBeBehind(BTreeSet<usize>),
    Circle(BTreeSet<usize>),
    Unknown,
}

fn can_wait(call: &Call) -> bool {
    use Operation::*;
    matches!(call.about, About::Wait(_) | About::Collective { .. })
        || matches!(call.operation, Send | Recv | SendRecv | Synchronize | TeamOf)
}

impl Job {
    /// Whether a PE of this host has left no journal.
    pub(super) fn is_gone(&self, pe: usize) -> bool {
        !self.pes.contains_key(&pe) && self.any().neighbours.binary_search(&pe).is_ok()
    }

    fn is_halted(&self, pe: usize) -> bool {
        self.is_gone(pe) || self.pes.get(&pe).is_some_and(|pe| pe.is_stopped)
    }

    pub(super) fn stands<'a>(&self, pe: &'a Snapshot) -> Vec<Stand<'a>> {
        let mut stands = Vec::new();
        for lane in pe.live_lanes() {
            if let Some(call) = &lane.open {
                // On a stream's lane, any other call is only being queued.
                let is_own = lane.stream.is_none() || call.operation == Operation::Synchronize;
                let awaited = if is_own { self.awaited(pe, call, false) } else { BTreeSet::new() };
                let is_waiting = is_own && can_wait(call);
                stands.push(Stand { lane, call, is_on_stream: false, is_waiting, awaited });
            }
            if let Some(call) = self.current(pe, lane) {
                let awaited = self.awaited(pe, call, true);
                let is_proven = matches!(call.about, About::Collective { .. })
                    && awaited
                        .iter()
                        .any(|it| self.pes.get(it).is_none_or(|it| !it.has_foreign_graphs));
                let is_waiting = is_proven || lane.is_busy && can_wait(call);
                stands.push(Stand { lane, call, is_on_stream: true, is_waiting, awaited });
            }
        }
        stands
    }

    /// The call that a stream is in. A GPU does not say, so there it is the first that the journals show to be
    /// unable to end, or else the last.
    fn current<'a>(&self, pe: &Snapshot, lane: &'a LaneSnapshot) -> Option<&'a Call> {
        if lane.is_exact {
            return lane.pending.first();
        }
        let is_held = |call: &&Call| match call.about {
            About::Collective { team, number, .. } => {
                let members = pe.members(team).into_iter().filter_map(|it| self.pes.get(&it));
                members.into_iter().any(|member| entered(member, team, true) < number)
            }
            About::Wait(wait) => !self.may_have_ended(pe.rank, &wait),
            _ => false,
        };
        lane.pending.iter().find(is_held).or(lane.pending.last())
    }

    /// The calls in the journals that update the signals of `pe`'s wait, each with its PE, the signal's offset, and
    /// the update.
    fn signals_for(&self, pe: usize, wait: &Wait) -> Vec<(usize, usize, SignalOp)> {
        let words = wait.offset..wait.offset.saturating_add(wait.count.saturating_mul(8));
        let mut found = Vec::new();
        for sender in self.pes.values() {
            for call in sender.lanes.iter().flat_map(|lane| lane.done.iter().chain(&lane.pending)) {
                if let About::Signal { update, .. } = call.about
                    && update.pe == pe
                    && words.contains(&update.offset)
                {
                    found.push((sender.rank, update.offset, update.op));
                }
            }
        }
        found
    }

    /// False only if the journals hold all that hosts have queued, and that cannot end the wait. A kernel's
    /// signals are not among it.
    fn may_have_ended(&self, pe: usize, wait: &Wait) -> bool {
        let mut words = BTreeMap::<_, (bool, u64)>::new();
        for (_, offset, op) in self.signals_for(pe, wait) {
            let (has_held, value) = words.entry(offset).or_default();
            *value = match op {
                SignalOp::Set(new) => new,
                SignalOp::Add(more) => value.wrapping_add(more),
            };
            *has_held |= wait.cmp.holds(*value);
        }
        let met = words.values().filter(|(has_held, _)| *has_held).count();
        let is_whole = self.pes.len() == self.any().n_pes
            && self.pes.values().flat_map(|pe| &pe.lanes).all(|lane| lane.is_whole);
        !is_whole || wait.cmp.holds(0) || met >= if wait.any { 1 } else { wait.count }
    }

    /// For a signal, they are the PEs that have sent it before.
    fn awaited(&self, pe: &Snapshot, call: &Call, is_on_stream: bool) -> BTreeSet<usize> {
        match call.about {
            About::Collective { team, number, .. } => {
                // A member that has queued it may still be in an earlier call. A finish first drains the streams.
                let is_held_up = |member: &Snapshot, lane: &LaneSnapshot| {
                    let is_it = |call: &Call| matches!(call.about, About::Collective { team: a, number: b, .. } if (a, b) == (team, number));
                    match is_on_stream {
                        true => self.current(member, lane).is_some_and(|now| {
                            lane.pending
                                .iter()
                                .rev()
                                .take_while(|&it| !std::ptr::eq(it, now))
                                .any(is_it)
                        }),
                        false => lane.is_busy && call.operation == Operation::Finish,
                    }
                };
                let is_late = |member: &Snapshot| {
                    entered(member, team, is_on_stream) < number
                        || member.live_lanes().any(|lane| is_held_up(member, lane))
                };
                let others = pe.members(team).into_iter().filter(|&member| member != pe.rank);
                others
                    .filter(|it| self.is_halted(*it) || self.pes.get(it).is_some_and(is_late))
                    .collect()
            }
            About::Wait(wait) => {
                self.signals_for(pe.rank, &wait).into_iter().map(|(sender, ..)| sender).collect()
            }
            About::NewTeam { members } => {
                let is_late = |member: &Snapshot| {
                    !member
                        .live_lanes()
                        .any(|lane| lane.open.is_some_and(|it| it.about == call.about))
                };
                let members = pe.members(members).into_iter();
                members
                    .filter(|it| self.is_halted(*it) || self.pes.get(it).is_some_and(is_late))
                    .collect()
            }
            About::Data { pe: peer, .. } if can_wait(call) => peer.into_iter().collect(),
            _ => BTreeSet::new(),
        }
    }

    /// `stands` are those of each PE.
    pub(super) fn verdict(&self, stands: &BTreeMap<usize, Vec<Stand>>) -> Verdict {
        // By each PE that waits, the others that it is known to wait for.
        let mut edges = BTreeMap::<usize, BTreeSet<usize>>::new();
        for (&pe, stands) in stands.iter().filter(|(pe, _)| !self.is_halted(**pe)) {
            if stands.iter().any(|stand| stand.is_waiting) {
                let awaited = stands.iter().flat_map(|stand| &stand.awaited);
                edges.insert(pe, awaited.copied().filter(|&other| other != pe).collect());
            }
        }
        if edges.is_empty() {
            return Verdict::NobodyWaits;
        }
        let awaited = BTreeSet::from_iter(edges.values().flatten().copied());
        let among = |pes: &mut dyn Iterator<Item = &usize>, is_wanted: &dyn Fn(usize) -> bool| {
            Some(BTreeSet::from_iter(pes.copied().filter(|&pe| is_wanted(pe))))
                .filter(|it| !it.is_empty())
        };
        let (here, is_free) = (&self.any().neighbours, |pe| !edges.contains_key(&pe));
        let is_unexplained = |pe| edges.get(&pe).is_some_and(BTreeSet::is_empty);
        let may_need_anybody = edges.values().any(BTreeSet::is_empty);
        (among(&mut here.iter(), &|pe| self.is_halted(pe)).map(Verdict::Behind))
            .or_else(|| among(&mut awaited.iter(), &is_free).map(Verdict::Behind))
            .or_else(|| {
                among(&mut here.iter(), &|pe| may_need_anybody && is_free(pe))
                    .map(Verdict::MayBeBehind)
            })
            .or_else(|| among(&mut awaited.iter(), &is_unexplained).map(Verdict::Behind))
            .unwrap_or_else(|| circle(edges.clone()))
    }
}

fn entered(pe: &Snapshot, team: u64, is_on_stream: bool) -> u64 {
    pe.teams.get(&team).map_or(0, |counts| counts[usize::from(is_on_stream)])
}

/// Takes away the PEs that nobody waits for, until there are none.
fn circle(mut edges: BTreeMap<usize, BTreeSet<usize>>) -> Verdict {
    loop {
        let (awaited, before) =
            (BTreeSet::from_iter(edges.values().flatten().copied()), edges.len());
        edges.retain(|pe, _| awaited.contains(pe));
        match edges.len() {
            0 => return Verdict::Unknown,
            left if left == before => return Verdict::Circle(edges.into_keys().collect()),
            _ => {}
        }
    }
}
