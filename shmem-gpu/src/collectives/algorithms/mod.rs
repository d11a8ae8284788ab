//! The algorithms, and the plan that picks one. A new algorithm is a file here, its kernel, and a row of
//! [`PLAN`].

mod all_to_all_v;
mod all_to_all_v_gets;
mod barrier;
mod pull;
mod push;
mod spread_norm;
#[cfg(test)]
mod tests;
mod two_level;
mod vendor;

use shmem_api::{Error, Result, Support};

use super::algorithm::{Algorithm, Kind, Method, Request};
pub(super) use {pull::RING_SLOTS, push::INBOX_MASK};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

/// An algorithm, and when to choose it.
type Row = (Algorithm, fn(&Request) -> bool);

/// The first row that can run a request, and whose condition holds, gets it.
pub(super) const PLAN: &[Row] = &[
    (vendor::VENDOR, |_| true),
    (two_level::TWO_LEVEL, |call| call.team.vendor.is_some() || !call.team.is_direct),
    (barrier::BARRIER, |_| true),
    (barrier::FENCED_BARRIER, |_| true),
    // An inbox is written twice, so from about here on the pulls are faster even with their barrier.
    (push::ONE_SHOT_PUSH, |call| call.piece * (call.team.size - 1) <= one_shot_limit(call)),
    (spread_norm::SPREAD_NORM, |call| call.piece * (call.team.size - 1) <= 768 * KIB),
    (push::TWO_SHOT_PUSH, |call| call.piece <= two_shot_limit(call)),
    // Over links, all would read a broadcast through the root's.
    (pull::PIPELINE, |call| {
        !call.is_symmetric
            || call.kind == Kind::Norm
            || call.kind == Kind::Broadcast && is_fanned_out(call)
    }),
    // On one GPU, reading more costs less than waiting for writes to peers to land.
    (pull::TWO_SHOT_PULL, |call| {
        call.in_place || is_fanned_out(call) || call.piece * call.team.size.pow(2) > 16 * MIB
    }),
    (pull::ONE_SHOT_PULL, |_| true),
    (all_to_all_v::ALL_TO_ALL_V, |_| true),
    (all_to_all_v_gets::ALL_TO_ALL_V_GETS, |_| true),
];

/// The most bytes that a member pushes to all others in one shot. Between GPUs a barrier costs more, and the
/// limits are about those that inference engines have published for NVLink.
fn one_shot_limit(call: &Request) -> usize {
    match (call.team.size, call.team.has_links) {
        (2, true) => 2 * MIB,
        (2, false) => 512 * KIB,
        (_, true) => 448 * KIB,
        (_, false) => 384 * KIB,
    }
}

/// Whether reading every peer's whole buffer would move more over a link than two shots do.
fn is_fanned_out(call: &Request) -> bool {
    call.team.has_links && call.team.size > 2
}

fn two_shot_limit(call: &Request) -> usize {
    match (call.kind, call.team.has_links) {
        (_, true) => 2 * MIB,
        (Kind::Norm, false) if call.team.size <= 4 => 2 * MIB,
        (Kind::Norm, false) => 4 * MIB / call.team.size,
        (_, false) => 256 * KIB,
    }
}

/// The row of [`PLAN`] for `request`. A `forced` row gets all that it can run.
#[inline]
pub(super) fn plan(request: &Request, forced: Option<usize>) -> Option<usize> {
    let can_run = |&row: &usize| {
        let Algorithm { kinds, can_run, ref method, .. } = PLAN[row].0;
        let is_available = match *method {
            Method::Direct { .. } => request.team.is_direct,
            Method::Exchange { is_linked, .. } => request.team.is_linked || !is_linked,
        };
        is_available && kinds.contains(&request.kind) && can_run(request)
    };
    // The vendor's algorithms work where the inboxes would be.
    forced
        .filter(|row| request.team.vendor.is_none() && can_run(row))
        .or_else(|| (0..PLAN.len()).filter(can_run).find(|&row| PLAN[row].1(request)))
}

pub(crate) fn support(request: &Request) -> Support {
    plan(request, None).map_or(Support::Missing, |row| match PLAN[row].0.method {
        Method::Direct { .. } => Support::Native,
        Method::Exchange { .. } => Support::Emulated,
    })
}

/// The row that `SHMEM_ALGORITHM` names.
pub(crate) fn forced_row(name: &str) -> Result<usize> {
    let mut direct = (PLAN.iter().enumerate())
        .filter(|(_, (algorithm, _))| matches!(algorithm.method, Method::Direct { .. }))
        .map(|(row, (algorithm, _))| (row, algorithm.name));
    let names: Vec<_> = direct.clone().map(|(_, name)| name).collect();
    let found =
        direct.find(|(_, known)| known.eq_ignore_ascii_case(&name.replace(['_', ' '], "-")));
    found.map(|(row, _)| row).ok_or_else(|| Error::Setting {
        name: "SHMEM_ALGORITHM",
        value: name.into(),
        expected: format!("auto, or one of {}", names.join(", ")),
    })
}
