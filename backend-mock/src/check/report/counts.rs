//! How many collectives each PE has called. A PE that skipped one in a loop stops at the same line as
//! the others, and only the counts tell them apart.

use std::collections::BTreeMap;

use shmem_api::internal::is_bookkeeping;

use super::{Finding, name_pes};
use crate::check::model::World;

impl World {
    pub(in crate::check) fn counted_mismatch(&self) -> Option<Finding> {
        self.mismatch().map(|finding| self.with_counts(finding))
    }

    /// Adds the counts of each team that has a collective under way.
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
