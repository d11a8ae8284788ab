//! The algorithms, and the plan that picks one. A new algorithm is a file here, its kernel, and a row of
//! [`PLAN`].

mod all_to_all_v;
mod all_to_all_v_gets;
mod barrier;
mod pull;
mod push;
mod puts;
#[cfg(test)]
mod tests;
mod vendor;

use shmem_api::{Error, Result, Support};

use super::algorithm::{Algorithm, Method, Request};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

/// An algorithm, and when to choose it.
type Row = (Algorithm, fn(&Request) -> bool);

/// The first row that can run a request, and whose condition holds, gets it.
pub(super) const PLAN: &[Row] = &[
    (vendor::VENDOR, |_| true),
    (puts::PUTS, |call| call.vendor.is_some() || !call.is_direct),
    (barrier::BARRIER, |_| true),
    (barrier::FENCED_BARRIER, |_| true),
    // Up to here, doubling the bytes with flags costs less than a barrier.
    (push::ONE_SHOT_PUSH, |call| call.piece * (call.size - 1) <= 192 * KIB),
    // Below here, reading more costs less than waiting for writes to peers to land.
    (pull::TWO_SHOT_PULL, |call| call.in_place || call.piece * call.size.pow(2) > 16 * MIB),
    (pull::ONE_SHOT_PULL, |_| true),
    (all_to_all_v::ALL_TO_ALL_V, |_| true),
    (all_to_all_v_gets::ALL_TO_ALL_V_GETS, |_| true),
];

/// The row of [`PLAN`] for `request`. A `forced` row gets all that it can run.
#[inline]
pub(super) fn plan(request: &Request, forced: Option<usize>) -> Option<usize> {
    let can_run = |&row: &usize| {
        let Algorithm { kinds, can_run, ref method, .. } = PLAN[row].0;
        let is_available = match *method {
            Method::Direct { .. } => request.is_direct,
            Method::Exchange { is_linked, .. } => request.is_linked || !is_linked,
        };
        is_available && kinds.contains(&request.kind) && can_run(request)
    };
    forced
        .filter(can_run)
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
