//! Explaining collectives that do not fit together.

use std::mem::discriminant;

use shmem_api::Operation;
use shmem_api::backend::{Collective, CollectiveKind as Kind, Signature};

use super::{Finding, ReportKind, name_pes};
use crate::check::model::teams::{Arrival, Entry, Pending, Team};
use crate::check::model::{Call, World};

impl World {
    /// Every collective that some member has entered, with its team's id.
    pub(super) fn pending_collectives(&self) -> impl Iterator<Item = (usize, &Team, &Pending)> {
        let all = self
            .teams
            .iter()
            .enumerate()
            .flat_map(|(id, team)| [(id, team, &team.hosts), (id, team, &team.streams)]);
        all.filter(|(.., pending)| !pending.0.is_empty())
    }

    pub(super) fn name_team(&self, id: usize) -> String {
        let members = &self.teams[id].members;
        let slot = self.hosts[members[0]]
            .teams
            .iter()
            .find(|&(_, &team)| team == id)
            .map(|(&slot, _)| slot);
        match slot {
            Some(0) => "the world".into(),
            Some(1) => "the node team".into(),
            Some(2) => "the shared team".into(),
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
                finding.label(
                    call.pe,
                    format!(": reached the finish; {}", self.name_last_call(call.pe)),
                    Some(call.site),
                );
                continue;
            }
            self.label_call(&mut finding, *call, format_args!("entered {signature}"));
            if let Entry::Stream { collective, .. } = entry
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

    fn difference(&self, one: &Arrival, other: &Arrival) -> &'static str {
        let is_refused = |it: &Collective| {
            it.kind == Kind::Sync && it.signature != Signature::new(Operation::Sync)
        };
        let (a, b) = match (&one.entry, &other.entry) {
            _ if one.call.operation != other.call.operation => return "kind",
            (Entry::Stream { collective: a, .. }, Entry::Stream { collective: b, .. }) => (a, b),
            _ => return "arguments",
        };
        let block = |pe, offset| self.block_at(Some(pe), offset).map(|(start, _)| start);
        let blocks = |call: Call, it: &Collective| [block(call.pe, it.src), block(call.pe, it.dst)];
        match (a.kind, b.kind) {
            _ if is_refused(a)
                || is_refused(b)
                || discriminant(&a.kind) != discriminant(&b.kind) =>
            {
                "arguments"
            }
            (Kind::Broadcast(a), Kind::Broadcast(b)) if a != b => "root",
            (Kind::AllReduce(a), Kind::AllReduce(b))
            | (Kind::ReduceScatter(a), Kind::ReduceScatter(b))
                if a != b =>
            {
                "operator"
            }
            _ if (a.dtype, a.width) != (b.dtype, b.width) => "element type",
            _ if a.count != b.count => "count",
            _ if blocks(one.call, a) != blocks(other.call, b) => "buffer",
            _ if (a.src, a.dst) != (b.src, b.dst) => "offset",
            _ => "arguments",
        }
    }

    /// Whether two PEs wait for each other in collectives of different teams.
    pub(super) fn has_crossed_teams(&self) -> bool {
        let awaits = |team: &Team, pending: &Pending, other: &Pending| {
            let is_missing = |pe| {
                team.members.binary_search(&pe).is_ok_and(|rank| !pending.0.contains_key(&rank))
            };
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
}
