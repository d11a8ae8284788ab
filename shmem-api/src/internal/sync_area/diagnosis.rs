//! The errors of a barrier that cannot end well.

use super::{SyncArea, Wire, count_of};
use crate::backend::Signature;
use crate::error::who_did_what;
use crate::{Error, Operation, Result};

impl SyncArea {
    /// All members have arrived, but not in the same call.
    #[cold]
    pub(super) fn mismatch(
        &self,
        wire: &impl Wire,
        members: &[usize],
        mine: &Signature,
    ) -> Result<Error> {
        let calls = members.iter().map(|&pe| Ok((pe, self.call_of(wire, pe)?)));
        Ok(self.describe_mismatch(&calls.collect::<Result<Vec<_>>>()?, mine))
    }

    /// `finished` will never arrive. Members that still may are left out.
    #[cold]
    pub(super) fn finished_early(
        &self,
        wire: &impl Wire,
        members: &[usize],
        mine: &Signature,
        finished: usize,
    ) -> Result<Error> {
        let mut calls = Vec::new();
        for &pe in members {
            let is_finished = pe == finished || wire.last_call(pe)?.is_finish();
            if self.has_arrived(wire, pe)? {
                calls.push((pe, self.call_of(wire, pe)?));
            } else if is_finished {
                calls.push((pe, Signature::new(Operation::Finish)));
            }
        }
        Ok(self.describe_mismatch(&calls, mine))
    }

    fn describe_mismatch(&self, calls: &[(usize, Signature)], mine: &Signature) -> Error {
        let entered = who_did_what(calls.iter().map(|(pe, call)| (*pe, format!("entered {call}"))));
        let added = calls.iter().map(|(pe, call)| (*pe, count_of(call)));
        Error::Mismatch { calls: entered + &self.counts(added.collect(), mine) }
    }

    #[cold]
    pub(super) fn timed_out(
        &self,
        wire: &impl Wire,
        members: &[usize],
        mine: &Signature,
        awaited: usize,
    ) -> Error {
        let call_of = |pe| match self.has_arrived(wire, pe) {
            Ok(true) => self.call_of(wire, pe).ok(),
            _ => None,
        };
        let calls: Vec<_> = members.iter().map(|&pe| (pe, call_of(pe))).collect();
        let mut missing: Vec<_> =
            calls.iter().filter(|(_, call)| call.is_none()).map(|&(pe, _)| pe).collect();
        if missing.is_empty() {
            missing.push(awaited);
        }
        let added = calls.iter().map(|(pe, call)| (*pe, call.as_ref().map_or(0, count_of)));
        Error::Timeout {
            pe: wire.rank(),
            waiting_for: mine.to_string(),
            last_calls: wire.last_calls(&missing, members) + &self.counts(added.collect(), mine),
            missing,
            after: self.limit(wire),
        }
    }

    /// A sentence on how many collectives each member has entered, if they differ. All made the same
    /// ones before this barrier, so it is enough to know what each has `added`.
    fn counts(&self, added: Vec<(usize, u64)>, mine: &Signature) -> String {
        if self.epoch != self.first_epoch || added.iter().all(|&(_, count)| count == added[0].1) {
            return String::new();
        }
        let before = self.collectives - count_of(mine);
        let counts =
            added.into_iter().map(|(pe, count)| (pe, format!("entered {}", before + count)));
        let place = if self.on_stream { "streams" } else { "the host" };
        format!(". Of this team's collectives on {place}, {}", who_did_what(counts))
    }
}
