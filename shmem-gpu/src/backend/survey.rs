//! How the PEs agree on their topology.

use std::sync::Arc;

use bytemuck::{Pod, Zeroable, bytes_of, cast_slice_mut};
use shmem_api::backend::Signature;
use shmem_api::internal::{Neighbours, SyncArea, digest};
use shmem_api::warnings::warn;
use shmem_api::{Collectives, Error, Operation, Result, Settings};

use crate::device::Context;
use crate::failure::Health;
use crate::hosts::Hosts;
use crate::kernels::MAX_BLOCKS;
use crate::topology::Topology;
use crate::vendor::Atomics;

/// These keep 2 MiB in flight, which is twice what NVLink holds. More would only crowd out the program's kernels.
const BLOCKS_FOR_LINKS: usize = 64;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Facts {
    device: [u8; 16],
    has_direct_kernels: u8,
    wants_vendor: u8,
    is_time_sliced: u8,
    may_share: u8,
    assumes_separate_gpus: u8,
    /// The forced row of the plan, plus one.
    algorithm: u8,
}

/// The PEs at the start, which tell each other things through the world's sync area.
pub(super) struct Survey<'a> {
    pub health: &'a Arc<Health>,
    pub sync_area: &'a mut SyncArea,
}

impl Survey<'_> {
    /// Gives every PE's value. Collective.
    pub fn gather<T: Pod>(&mut self, mine: T) -> Result<Vec<T>> {
        let (world, call) = (self.health.context.everyone(), Signature::new(Operation::Start));
        let mut all = vec![mine; world.len()];
        let received = cast_slice_mut(&mut all);
        self.sync_area.exchange(&**self.health, &world, &call, bytes_of(&mine), received)?;
        Ok(all)
    }

    /// `direct` says why this PE has no direct collectives, if it has none. Collective.
    pub fn topology(
        &mut self,
        settings: &Settings,
        direct: Result<(), &Error>,
        forced: Option<usize>,
    ) -> Result<Topology> {
        let (context, world) = (&*self.health.context, &self.health.context.everyone());
        self.check_versions()?;
        let is_mapped = |pe: usize| context.bases[pe].is_some();
        let host = settings.neighbourhood(context.rank, world.len())?.host;
        let neighbours =
            Neighbours::discover(self.sync_area, &**self.health, world, &host, is_mapped)?;
        let device = context.driver.facts();
        let mine = Facts {
            device: device.id,
            has_direct_kernels: direct.is_ok().into(),
            wants_vendor: (settings.collectives == Collectives::Vendor).into(),
            is_time_sliced: context.library()?.facts().is_time_sliced.into(),
            may_share: settings.share_gpu.into(),
            assumes_separate_gpus: settings.assume_separate_gpus.into(),
            algorithm: forced.map_or(0, |row| row as u8 + 1),
        };
        let all = self.gather(mine)?;
        if let Some(pe) = all.iter().position(|facts| facts.algorithm != all[0].algorithm) {
            let reason =
                format!("SHMEM_ALGORITHM differs between PEs 0 and {pe}; give all the same");
            return Err(Error::Launch { reason });
        }

        let gpus = Hosts::new(
            world.iter().map(|&pe| digest((neighbours.names(pe).machine, all[pe].device))),
        );
        let sharers_of = |pe: usize| gpus.on(gpus.places[pe].0);
        let unwilling = world.iter().filter(|&&pe| all[pe].may_share == 0);
        if let Some(pes) = unwilling.map(|&pe| sharers_of(pe)).find(|pes| pes.len() > 1) {
            let reason = format!(
                "PEs {pes:?} would share one GPU; give each its own, start them with `anyshmem run`, or set SHMEM_SHARE_GPU=on"
            );
            return Err(Error::Launch { reason });
        }

        let (has_atomics, atomics) = self.atomics(&all)?;
        let prefers_vendor = all.iter().any(|facts| facts.wants_vendor != 0);

        let are_separate = all.iter().any(|facts| facts.assumes_separate_gpus != 0);
        let is_elsewhere = |pe: usize| {
            pe != context.rank && (are_separate || gpus.places[pe].0 != gpus.places[context.rank].0)
        };
        let sharers = sharers_of(context.rank).len();
        let is_time_sliced = all.iter().any(|facts| facts.is_time_sliced != 0);
        let has_links = world.iter().any(|&pe| is_elsewhere(pe));
        let most =
            settings.max_sms.unwrap_or(if has_links { BLOCKS_FOR_LINKS } else { usize::MAX });
        let share = share_of(device.multiprocessors, if is_time_sliced { 1 } else { sharers });
        let hosts = Hosts::new(world.iter().map(|&pe| neighbours.names(pe).mapped));
        let mut ranks_on_rails = vec![0; world.len()];
        for (rank, pe) in (0..hosts.widest).flat_map(|rail| hosts.rail(rail).enumerate()) {
            ranks_on_rails[pe] = rank;
        }
        let topology = Topology {
            hosts,
            ranks_on_rails,
            has_atomics,
            atomics,
            uses_vendor: !has_atomics || prefers_vendor && world.len() > 1,
            maps_other_gpus: world.iter().any(|&pe| is_elsewhere(pe) && is_mapped(pe)),
            has_remote_gpus: world.iter().any(|&pe| is_elsewhere(pe) && !is_mapped(pe)),
            gpus: world
                .iter()
                .map(|&pe| if are_separate { pe } else { sharers_of(pe)[0] })
                .collect(),
            sharers,
            multiprocessors: self.gather(share)?.into_iter().fold(share, usize::min),
            max_blocks: self.gather(share.min(most))?.into_iter().fold(MAX_BLOCKS, usize::min),
            has_direct_kernels: all.iter().all(|facts| facts.has_direct_kernels != 0),
            prefers_vendor,
            neighbours,
        };
        admit(context, &topology, direct, is_time_sliced)?;
        Ok(topology)
    }

    /// Whether our own kernels can do all atomics, and which ones work by any route.
    fn atomics(&mut self, all: &[Facts]) -> Result<(bool, Atomics)> {
        let context = &*self.health.context;
        // Another host's GPU can have the address of one of ours, so only a mapped PE's counts. The vendor
        // goes by its own mappings, which SHMEM_PEER_ACCESS does not hide.
        let has_links = {
            let library = context.library()?;
            // SAFETY: the address is symmetric, and the PE exists.
            let is_mapped = |pe| unsafe { library.peer_address(context.base, pe) }.is_some();
            (0..all.len()).all(|pe| is_mapped(pe) && context.driver.has_atomics_to(&all[pe].device))
        };
        let mut least = |mine: u8| self.gather(mine).map(|all| all.into_iter().fold(mine, u8::min));
        if least(has_links.into())? != 0 {
            let maps_all = context.bases.iter().all(Option::is_some);
            return Ok((least(maps_all.into())? != 0, Atomics::All));
        }
        // One such link sends every PE's atomics through the network.
        let mine = context.library()?.network_atomics();
        Ok((false, [Atomics::None, Atomics::Adds, Atomics::All][usize::from(least(mine as u8)?)]))
    }

    /// Releases differ in their protocols. PEs that join by unique id have had no earlier chance to compare.
    fn check_versions(&mut self) -> Result<()> {
        let version = self.health.context.library()?.facts().version;
        let padded = |at| *version.as_bytes().get(at).unwrap_or(&b' ');
        let all = self.gather::<[u8; 32]>(std::array::from_fn(padded))?;
        let all: Vec<_> = all.iter().map(|it| String::from_utf8_lossy(it.trim_ascii())).collect();
        let Some(pe) = all.iter().position(|version| *version != all[0]) else { return Ok(()) };
        let reason = format!(
            "PE 0 runs {}, but PE {pe} runs {}; give all the same installation, which `anyshmem info` shows",
            all[0], all[pe]
        );
        Err(Error::Launch { reason })
    }
}

/// Refuses what would end the process, and warns of what will be slow.
fn admit(
    context: &Context,
    topology: &Topology,
    direct: Result<(), &Error>,
    is_time_sliced: bool,
) -> Result<()> {
    let name = context.name;
    let no_kernels = direct.err().map_or("another PE has none".into(), Error::to_string);
    if is_time_sliced && topology.uses_vendor {
        let reason = format!(
            "{name}'s own collectives end the process when PEs share a GPU without MPS, and SHMEM_COLLECTIVES=vendor, \
             SHMEM_PEER_ACCESS=off or an unmapped peer calls for them; start the job with `anyshmem run`, which sets MPS up"
        );
        return Err(Error::Launch { reason });
    }
    let warning = if is_time_sliced {
        "PEs share a GPU without MPS, so they take turns and each wait costs milliseconds".into()
    } else if !topology.has_direct_kernels && !topology.prefers_vendor {
        format!(
            "using slower collectives, because the fast ones could not be compiled: {no_kernels}"
        )
    } else {
        return Ok(());
    };
    if context.rank == 0 {
        warn(warning);
    }
    Ok(())
}

/// PEs that run on one GPU at once wait for each other inside kernels, so all of theirs must fit on it.
fn share_of(multiprocessors: usize, sharers: usize) -> usize {
    let is_divided_already = std::env::var_os("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE").is_some();
    let share = if is_divided_already { multiprocessors } else { multiprocessors / sharers };
    share.max(1)
}
