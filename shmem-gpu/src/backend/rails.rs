//! Connecting the hosts through NCCL or RCCL, at the start.

use std::sync::Arc;
use std::time::Duration;

use shmem_api::backend::Scope;
use shmem_api::internal::Poller;
use shmem_api::warnings::warn;
use shmem_api::{Error, Result, Settings};

use super::survey::Survey;
use crate::collectives::Communicators;
use crate::device::Context;
use crate::layout::NCCL_SLOTS;
use crate::vendor::deadline::{COMPILING, Deadline};
use crate::vendor::nccl::{Communicator, Id, Nccl, Transfer};
use crate::vendor::with_current;

/// Gives every PE its communicators, or none any. Both ways give the same bits, so a lack only warns. Collective.
pub(super) fn connect(
    survey: &mut Survey,
    settings: &Settings,
    load: impl FnOnce() -> Result<Nccl, String>,
) -> Result<Option<Arc<Communicators>>> {
    let (health, context) = (survey.health.clone(), survey.health.context.clone());
    let topology = context.topology();
    // The PEs compare their settings only later.
    if topology.prefers_vendor
        || !topology.has_network()
        || survey.gather(u8::from(settings.nccl))?.contains(&0)
    {
        return Ok(None);
    }
    let go_without = |speaker: usize, why: &dyn Fn() -> String| {
        if speaker == context.rank {
            warn(format_args!(
                "collectives cross between hosts by {}'s puts, because {}",
                context.name,
                why()
            ));
        }
        Ok(None)
    };
    let loaded = load();
    let versions = survey.gather(loaded.as_ref().map_or(0, |nccl| nccl.version))?;
    let nccl = match (loaded, versions.iter().position(|&version| version == 0)) {
        (Ok(nccl), None) => Arc::new(nccl),
        (loaded, pe) => {
            let why = || {
                format!("on PE {} {}", context.rank, loaded.as_ref().err().expect("it has none"))
            };
            return go_without(pe.unwrap_or(0), &why);
        }
    };
    if let Some(pe) = versions.iter().position(|&version| version != versions[0]) {
        let [first, other] = [0, pe].map(|pe| Nccl::release(versions[pe]));
        let name = nccl.name;
        return go_without(0, &|| {
            format!("PE 0 has {name} {first} and PE {pe} has {other}; give all the same")
        });
    }

    let rail = Vec::from_iter(topology.hosts.rail(topology.hosts.places[context.rank].1));
    let rank = topology.ranks_on_rails[context.rank];
    let with_way_out = |error| Error::Launch {
        reason: format!(
            "{} cannot connect PEs {rail:?}: {error}. Check its variables, or set SHMEM_NCCL=off",
            nccl.name
        ),
    };
    let mut ids = Vec::new();
    for _ in NCCL_SLOTS.iter().filter(|&&slot| slot < context.layout.slots.len()) {
        let mine = if rank == 0 && rail.len() > 1 { nccl.unique_id() } else { Ok([0; 128]) };
        let theirs = survey.gather(mine.map_err(with_way_out)?)?[rail[0]];
        ids.extend((rail.len() > 1).then_some(theirs));
    }
    let waiting_for =
        format!("{} to connect PEs {rail:?}; SHMEM_NCCL=off does without it", nccl.name);
    let deadline = Deadline {
        pe: context.rank,
        waiting_for,
        after: settings.timeout.saturating_add(COMPILING),
    };
    let (theirs, library, place) = (context.clone(), nccl.clone(), (rank, rail.len()));
    let join_all =
        move || ids.into_iter().map(|id| join(&theirs, &library, id, place)).collect::<Result<_>>();
    // The rail's other PEs may be inside NCCL's start, which only the world's end gets them out of.
    let made = deadline.run(|| health.check().err(), join_all)?.map_err(with_way_out)?;
    // Unlike the vendor's barrier, it hears of such an end.
    survey.gather(0_u8)?;
    Communicators::new(health, nccl, made).map(Some)
}

/// NCCL connects two ranks at their first transfer, so each pair makes one now.
fn join(
    context: &Context,
    nccl: &Nccl,
    id: Id,
    (rank, size): (usize, usize),
) -> Result<Communicator> {
    let driver = &*context.driver;
    let scratch = context.base + context.layout.slot(Scope::World as usize, 1).work.start;
    let transfers = (0..size).filter(|&peer| peer != rank).flat_map(|peer| {
        [(true, rank), (false, peer)].map(|(is_send, at)| Transfer {
            is_send,
            peer,
            address: scratch + 16 * at,
            bytes: 16,
        })
    });
    let (communicator, stream) =
        (with_current(driver, || nccl.join(id, rank, size))?, driver.create_stream(false)?);
    // SAFETY: the world's work area has no other use yet, and 16 bytes for each PE. The stream is ours.
    unsafe {
        with_current(driver, || nccl.carry(communicator, transfers, stream))?;
        let is_idle = || Ok(driver.is_idle(stream)?.then_some(()));
        Poller::without_spinning().until(Duration::MAX, || nccl.status(communicator), is_idle)?;
        driver.destroy_stream(stream)?;
    }
    Ok(communicator)
}
