//! Making and destroying the vendor's teams.
//!
//! Both synchronize the device, which never ends behind a stream that waits for something that the host
//! has yet to do. So they happen only once every stream of the parent's members is idle. A team that is
//! split off while one stays busy does without the vendor's collectives.

use std::sync::Once;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use shmem_api::backend::Signature;
use shmem_api::internal::Poller;
use shmem_api::{Operation, Result, Team};

use super::Gpu;
use super::team::GpuTeam;
use crate::vendor::{RawStream, RawTeam, Strided};

/// How long a split waits for this PE's streams.
const IDLE_DEADLINE: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(super) struct VendorTeams {
    /// The program's streams that are in use.
    pub streams: Mutex<Vec<RawStream>>,
    /// Teams that await their destruction, with their members.
    pub retired: Mutex<Vec<(RawTeam, Vec<usize>)>>,
    /// When a split last found a stream busy. One call can make many teams, and should wait only once.
    found_busy: Mutex<Option<Instant>>,
}

fn are_streams_idle(gpu: &Gpu) -> Result<bool> {
    let (held, dropped) = (gpu.vendor_teams.streams.lock(), gpu.recycler.streams.lock());
    for &stream in held.iter().chain(&*dropped) {
        // SAFETY: a stream leaves both lists before it is destroyed.
        if unsafe { gpu.driver().is_capturing(stream)? || !gpu.driver().is_idle(stream)? } {
            return Ok(false);
        }
    }
    Ok(true)
}

impl GpuTeam {
    /// Makes the vendor's team for `members` if they need one. Collective over this team.
    ///
    /// # Safety
    /// The members are this team's ranks from `start`, `stride` apart.
    pub unsafe fn split_vendor(
        &self,
        members: &[usize],
        start: usize,
        stride: usize,
    ) -> Result<Option<RawTeam>> {
        let (gpu, is_needed) = (&self.gpu, self.gpu.context.topology().needs_vendor(members));
        let Some(parent) = self.state.vendor.filter(|_| is_needed) else { return Ok(None) };
        let is_served = gpu.context.library()?.has_collectives_for(members);
        if !is_served || !self.is_idle_everywhere()? {
            return Ok(None);
        }
        let is_ours = |pe: &usize| self.members().contains(pe);
        let retired: Vec<_> = (gpu.vendor_teams.retired.lock())
            .extract_if(.., |(_, members)| members.iter().all(is_ours))
            .collect();
        // With one member, any stride is valid and may not fit the vendor's `int`.
        let size = members.len();
        let ranks = Strided { start, stride: if size == 1 { 1 } else { stride }, size };
        // SAFETY: no member uses a retired team, and all of them are here. The parent is live, and has
        // those ranks.
        gpu.health.wait_in_library("team split", move |library| unsafe {
            for (team, _) in retired {
                library.destroy(team);
            }
            library.split(parent.raw, ranks)
        })
    }

    fn is_idle_everywhere(&self) -> Result<bool> {
        static WARNING: Once = Once::new();
        let gpu = &self.gpu;
        let mut found_busy = gpu.vendor_teams.found_busy.lock();
        let has_waited = found_busy.is_some_and(|when| when.elapsed() < IDLE_DEADLINE);
        let is_idle = Poller::without_spinning().until(
            if has_waited { Duration::ZERO } else { IDLE_DEADLINE },
            || gpu.health.status(),
            || Ok(are_streams_idle(gpu)?.then_some(())),
        )?;
        *found_busy = is_idle.is_none().then(Instant::now);
        drop(found_busy);
        let (call, mut all) = (Signature::new(Operation::Split), vec![0; self.members().len()]);
        self.gather(&call, &[is_idle.is_some().into()], &mut all)?;
        let first_busy = all.iter().position(|&is_idle| is_idle == 0);
        if first_busy == Some(self.state.rank) {
            WARNING.call_once(|| {
                shmem_api::warnings::warn(format_args!(
                    "PE {} split a team while a stream was busy, so that team does without {}'s \
                     collectives; synchronize before a split",
                    gpu.context.rank, gpu.context.name
                ));
            });
        }
        Ok(first_busy.is_none())
    }
}
