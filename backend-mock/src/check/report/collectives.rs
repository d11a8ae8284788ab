//! Explaining collectives that do not fit together.

use std::collections::BTreeMap;
use std::mem::discriminant;

use shmem_api::Operation;
use shmem_api::backend::{Collective, CollectiveKind as Kind, Signature, Sizes};
use shmem_api::internal::{different_members, is_bookkeeping};

use super::{Finding, ReportKind, name_pes};
use crate::check::model::teams::{Arrival, Entry, Pending, Team};
use crate::check::model::{Call, World};

fn is_making_team(arrival: &Arrival) -> bool {
    arrival.call.operation == Operation::TeamOf
}

impl World {
    /// Every collective that some member has entered, with its team's id.
    pub(super) fn pending_collectives(&self) -> impl Iterator<Item = (usize, &Team, &Pending)> {
        let teams = self.teams.iter().enumerate();
        let all = teams.flat_map(|(id, team)| [(id, team, &team.hosts), (id, team, &team.streams)]);
        all.filter(|(.., pending)| !pending.0.is_empty())
    }

    pub(super) fn name_team(&self, id: usize) -> String {
        let members = &self.teams[id].members;
        let mut slots = self.hosts[members[0]].teams.iter();
        match slots.find_map(|(&slot, &team)| (team == id).then_some(slot)) {
            Some(0) => "the world".into(),
            Some(1) => "the node team".into(),
            Some(2) => "the shared team".into(),
            None if self.teams[id].hosts.0.values().any(is_making_team) => name_pes(members),
            _ => format!("team {id} ({})", name_pes(members)),
        }
    }

    /// The members of a team that have entered different collectives, if any have.
    pub(in crate::check) fn mismatch(&self) -> Option<Finding> {
        let (id, team, pending) =
            self.pending_collectives().find(|(.., pending)| pending.is_mismatched())?;
        let first = pending.0.values().next()?;
        let other = pending.0.values().find(|arrival| !arrival.matches(first))?;
        let title = format!(
            "mismatched collectives on {}: they differ in {}",
            self.name_team(id),
            self.difference(first, other)
        );
        let mut finding = Finding::new(ReportKind::Mismatch, title);
        for Arrival { call, signature, entry } in pending.0.values() {
            if call.operation == Operation::Finish {
                let text = format!(": reached the finish; {}", self.name_last_call(call.pe));
                finding.label(call.pe, text, Some(call.site));
                continue;
            }
            self.label_call(&mut finding, *call, format_args!("entered {signature}"));
            if let Entry::Stream { collective, any: None, .. } = entry
                && collective.count > 0
            {
                let size = team.members.len();
                for bytes in [collective.src_range(size), collective.dst_range(size)] {
                    if let Some((start, _)) = self.block_at(Some(call.pe), bytes.start) {
                        let (_, buffer) = self.name_bytes(Some(call.pe), bytes);
                        finding.note("buffer", format!("heap offset {start:#x} starts {buffer}"));
                    }
                }
            }
        }
        finding.note("help", "every member of a team must make the same collectives in the same order, with the same arguments");
        let calls = pending.0.values().map(|arrival| (arrival.call.pe, arrival.signature));
        Some(Finding { elsewhere: Some(Signature::mismatch(calls)), ..finding })
    }

    /// A part of an uneven collective, with the size that its sender and its receiver each give it.
    pub(in crate::check) fn unequal_sizes(
        &self,
        (sender, sent): (Call, u64),
        (receiver, expected): (Call, u64),
    ) -> Finding {
        let title = "mismatched collectives: they differ in the size of a part".to_owned();
        let mut finding = Finding::new(ReportKind::Mismatch, title);
        let (from, to) = (sender.pe, receiver.pe);
        self.label_call(&mut finding, sender, format_args!("sends {sent} elements to PE {to}"));
        self.label_call(&mut finding, receiver, format_args!("expects {expected} from PE {from}"));
        Finding { elsewhere: Some(Sizes::mismatch((from, sent), (to, expected))), ..finding }
    }

    fn difference(&self, one: &Arrival, other: &Arrival) -> &'static str {
        let is_refused = |it: &Collective| {
            it.kind == Kind::Sync && it.signature != Signature::new(Operation::Sync)
        };
        let (a, b) = match (&one.entry, &other.entry) {
            _ if one.call.operation != other.call.operation => return "kind",
            (Entry::Stream { collective: a, .. }, Entry::Stream { collective: b, .. }) => (a, b),
            _ => return "arguments",
        };
        let is_chosen = |it: &Arrival| matches!(it.entry, Entry::Stream { any: Some(_), .. });
        let block = |pe, offset| self.block_at(Some(pe), offset).map(|(start, _)| start);
        let blocks = |call: Call, it: &Collective| [block(call.pe, it.src), block(call.pe, it.dst)];
        let is_same_kind = discriminant(&a.kind) == discriminant(&b.kind);
        match (a.kind, b.kind) {
            _ if is_refused(a) || is_refused(b) || !is_same_kind => "arguments",
            _ if one.signature.root() != other.signature.root() => "root",
            (Kind::AllReduce(a), Kind::AllReduce(b))
            | (Kind::ReduceScatter(a), Kind::ReduceScatter(b))
                if a != b =>
            {
                "operator"
            }
            _ if (a.dtype, a.width) != (b.dtype, b.width) => "element type",
            _ if a.count != b.count => "count",
            _ if is_chosen(one) != is_chosen(other) => "whether they pass a view",
            _ if one.call.operation == Operation::AllReduceRmsNorm => "row length",
            _ if is_chosen(one) => "count",
            _ if blocks(one.call, a) != blocks(other.call, b) => "buffer",
            _ if (a.src, a.dst) != (b.src, b.dst) => "offset",
            _ => "arguments",
        }
    }

    /// Whether two PEs wait for each other in collectives of different teams.
    pub(super) fn has_crossed_teams(&self) -> bool {
        let awaits = |team: &Team, pending: &Pending, other: &Pending| {
            let is_missing = |pe| team.find(pe).is_some_and(|rank| !pending.0.contains_key(&rank));
            other.0.values().any(|arrival| is_missing(arrival.call.pe))
        };
        let pending_collectives: Vec<_> = self
            .pending_collectives()
            .filter(|(.., it)| it.0.values().all(|it| it.call.operation != Operation::Finish))
            .collect();
        pending_collectives.iter().any(|&(id, team, pending)| {
            pending_collectives.iter().any(|&(other_id, other_team, other)| {
                id < other_id && awaits(team, pending, other) && awaits(other_team, other, pending)
            })
        })
    }

    pub(in crate::check) fn counted_mismatch(&self) -> Option<Finding> {
        self.mismatch()
            .map(|finding| self.with_counts(finding))
            .or_else(|| self.different_members())
    }

    /// Two PEs that have named each other in different lists, if any have.
    fn different_members(&self) -> Option<Finding> {
        let calls = self.pending_collectives().flat_map(|(id, team, pending)| {
            pending.0.values().filter(|it| is_making_team(it)).map(move |it| (id, team, it.call))
        });
        let calls: Vec<_> = calls.collect();
        let both = calls.iter().find_map(|one @ &(id, team, call)| {
            let differs = |&&(other_id, other_team, other): &&(usize, &Team, Call)| {
                id != other_id && team.find(other.pe).and(other_team.find(call.pe)).is_some()
            };
            Some([one, calls.iter().find(differs)?])
        })?;
        let mut finding = Finding::new(
            ReportKind::Mismatch,
            "mismatched calls of `team_of`: they differ in members",
        );
        for (_, team, call) in both {
            self.label_call(&mut finding, *call, format_args!("names {:?}", team.members));
        }
        finding.note("help", "two PEs must make the teams that have both of them in the same order, from the same lists");
        let error = different_members(both.map(|(_, team, call)| (call.pe, &*team.members)));
        Some(Finding { elsewhere: Some(error), ..finding })
    }

    /// Adds the counts of each team that has a collective under way. A PE that skipped one in a loop
    /// stops at the same line as the others, and only the counts tell them apart.
    pub(super) fn with_counts(&self, mut finding: Finding) -> Finding {
        let mut notes = Vec::new();
        for (id, team, pending) in self.pending_collectives() {
            let calls = || pending.0.values().map(|arrival| arrival.call);
            let on_stream = calls().any(|call| call.stream.is_some());
            let mut groups = BTreeMap::<u64, Vec<usize>>::new();
            for &pe in team.members.iter() {
                let count = self.hosts[pe].collectives.get(&(id, on_stream));
                groups.entry(count.copied().unwrap_or(0)).or_default().push(pe);
            }
            if groups.len() == 1 && calls().all(|call| is_bookkeeping(call.operation)) {
                continue;
            }
            let (place, verb) =
                if on_stream { ("streams", "queued") } else { ("the host", "entered") };
            let groups =
                groups.iter().rev().map(|(count, pes)| format!("{} {verb} {count}", name_pes(pes)));
            let (team, groups) = (self.name_team(id), groups.collect::<Vec<_>>().join("; "));
            notes.push(("count", format!("of {team}'s collectives on {place}, {groups}")));
        }
        finding.notes.splice(..0, notes);
        finding
    }
}
