//! Which work goes through our kernels and which through the vendor. All PEs decide alike.

use std::io::Write;

use bytemuck::{Pod, Zeroable};
use shmem_api::backend::Signature;
use shmem_api::internal::{Neighbours, SyncArea};
use shmem_api::{Collectives, Error, Operation, Result, Settings};

use crate::Atomics;
use crate::args::{MAX_BLOCKS, MAX_MEMBERS};
use crate::gpu::Gpu;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Facts {
    device: [u8; 16],
    has_direct_kernels: u8,
    wants_vendor: u8,
    is_time_sliced: u8,
    may_share: u8,
}

pub(crate) struct Routes {
    pub neighbours: Neighbours,
    /// Whether every PE is mapped over a link with atomics. If so, no one-sided work is the vendor's.
    pub has_atomics: bool,
    /// Those that work, if need be by the vendor's device calls.
    pub atomics: Atomics,
    /// Whether collectives that are not direct are made of puts, in place of the vendor's. Those cannot
    /// be left when a member fails, and under MPS a kernel left spinning harms the GPU's other users.
    pub collects_by_puts: bool,
    /// Whether any work on a stream may be the vendor's.
    pub uses_vendor: bool,
    /// Whether this PE can store to a GPU other than its own.
    pub maps_other_gpus: bool,
    /// Whether some PE on another GPU is not mapped, and so may write to this one by a network.
    pub has_remote_gpus: bool,
    /// How many PEs use this PE's GPU.
    pub sharers: usize,
    /// The most blocks in one launch. It is the same on all PEs, whose collectives need equal grids.
    pub max_blocks: usize,
    /// Whether every PE has a compiler.
    pub has_direct_kernels: bool,
    prefers_vendor: bool,
}

impl Routes {
    /// Collective, on the world's board.
    pub fn agree(
        gpu: &Gpu,
        board: &mut SyncArea,
        world: &[usize],
        settings: &Settings,
    ) -> Result<Self> {
        check_versions(gpu, board, world)?;
        let neighbours = Neighbours::discover(board, gpu, world, |pe| gpu.bases[pe].is_some())?;
        let (call, device) = (Signature::new(Operation::Start), gpu.driver.facts());
        let mine = Facts {
            device: device.id,
            has_direct_kernels: gpu.direct.is_ok().into(),
            wants_vendor: (settings.collectives == Collectives::Vendor).into(),
            is_time_sliced: gpu.library()?.is_time_sliced().into(),
            may_share: settings.share_gpu.into(),
        };
        let mut all = vec![Facts::zeroed(); world.len()];
        board.exchange(
            gpu,
            world,
            &call,
            bytemuck::bytes_of(&mine),
            bytemuck::cast_slice_mut(&mut all),
        )?;

        let sharers_of = |pe: usize| -> Vec<_> {
            neighbours
                .node(pe)
                .into_iter()
                .filter(|&other| all[other].device == all[pe].device)
                .collect()
        };
        if let Some(pes) = world
            .iter()
            .filter(|&&pe| all[pe].may_share == 0)
            .map(|&pe| sharers_of(pe))
            .find(|pes| pes.len() > 1)
        {
            let reason = format!(
                "PEs {pes:?} would share one GPU; give each its own, start them with `anyshmem run`, or set SHMEM_SHARE_GPU=on"
            );
            return Err(Error::Launch { reason });
        }

        let (has_atomics, atomics) = agree_on_atomics(gpu, board, world, &all)?;
        let prefers_vendor = all.iter().any(|facts| facts.wants_vendor != 0);

        let on_this_gpu = sharers_of(gpu.rank);
        let elsewhere = || world.iter().filter(|pe| !on_this_gpu.contains(pe));
        let sharers = on_this_gpu.len();
        let is_time_sliced = all.iter().any(|facts| facts.is_time_sliced != 0);
        let room =
            max_blocks(device.multiprocessors, if is_time_sliced { 1 } else { sharers }, settings);
        let mut rooms = vec![0_usize; world.len()];
        board.exchange(
            gpu,
            world,
            &call,
            &room.to_ne_bytes(),
            bytemuck::cast_slice_mut(&mut rooms),
        )?;
        let mut routes = Self {
            has_atomics,
            atomics,
            collects_by_puts: !prefers_vendor && world.iter().any(|&pe| sharers_of(pe).len() > 1),
            uses_vendor: true,
            maps_other_gpus: elsewhere().any(|&pe| gpu.bases[pe].is_some()),
            has_remote_gpus: elsewhere().any(|&pe| gpu.bases[pe].is_none()),
            sharers,
            max_blocks: rooms.into_iter().fold(MAX_BLOCKS, usize::min),
            has_direct_kernels: all.iter().all(|facts| facts.has_direct_kernels != 0),
            prefers_vendor,
            neighbours,
        };
        routes.uses_vendor = !routes.has_atomics || routes.needs_vendor(world);
        routes.admit(gpu, is_time_sliced)?;
        Ok(routes)
    }

    /// Refuses what would end the process, and warns of what will be slow.
    fn admit(&self, gpu: &Gpu, is_time_sliced: bool) -> Result<()> {
        let no_kernels =
            gpu.direct.as_ref().err().map_or("another PE has none".into(), Error::to_string);
        if is_time_sliced && self.uses_vendor {
            let cause = match self.has_direct_kernels {
                true => {
                    "SHMEM_COLLECTIVES=vendor, SHMEM_PEER_ACCESS=off or an unmapped peer".into()
                }
                false => format!("the lack of a kernel compiler ({no_kernels})"),
            };
            let reason = format!(
                "{}'s own collectives end the process when PEs share a GPU without MPS, and {cause} calls for them; \
                 start the job with `anyshmem run`, which sets MPS up",
                gpu.name
            );
            return Err(Error::Launch { reason });
        }
        let warning = if is_time_sliced {
            "PEs share a GPU without MPS, so they take turns and each wait costs milliseconds"
                .into()
        } else if !self.has_direct_kernels && !self.prefers_vendor {
            let cause = no_kernels.lines().next().unwrap_or_default();
            format!(
                "using {}'s slower collectives, because ours could not be compiled: {cause}",
                gpu.name
            )
        } else {
            return Ok(());
        };
        if gpu.rank == 0 {
            let _ = writeln!(std::io::stderr(), "anyshmem: {warning}");
        }
        Ok(())
    }

    /// Whether our kernels can serve a team of these members.
    pub fn can_be_direct(&self, members: &[usize]) -> bool {
        self.has_direct_kernels
            && members.len() <= MAX_MEMBERS
            && self.neighbours.are_mapped(members)
    }

    /// Whether the collectives of such a team are the vendor's.
    pub fn needs_vendor(&self, members: &[usize]) -> bool {
        !self.can_be_direct(members) || self.prefers_vendor && members.len() > 1
    }
}

/// Whether our own kernels can do all atomics, and which ones work by any route.
fn agree_on_atomics(
    gpu: &Gpu,
    board: &mut SyncArea,
    world: &[usize],
    all: &[Facts],
) -> Result<(bool, Atomics)> {
    // Another host's GPU can have the address of one of ours, so only a mapped PE's counts. The vendor
    // goes by its own mappings, which SHMEM_PEER_ACCESS does not hide.
    let has_links = {
        let library = gpu.library()?;
        // SAFETY: the address is symmetric, and the PE exists.
        let is_mapped = |pe| unsafe { library.peer_address(gpu.base, pe) }.is_some();
        world.iter().all(|&pe| is_mapped(pe) && gpu.driver.has_atomics_to(&all[pe].device))
    };
    let mut least = |mine: u8| -> Result<u8> {
        let mut all = vec![0; world.len()];
        board.exchange(gpu, world, &Signature::new(Operation::Start), &[mine], &mut all)?;
        Ok(all.into_iter().fold(mine, u8::min))
    };
    if least(has_links.into())? != 0 {
        return Ok((least(gpu.bases.iter().all(Option::is_some).into())? != 0, Atomics::All));
    }
    // One such link sends every PE's atomics through the network.
    let mine = gpu.library()?.network_atomics();
    Ok((false, [Atomics::None, Atomics::Adds, Atomics::All][usize::from(least(mine as u8)?)]))
}

/// Releases differ in their protocols. PEs that join by unique id have had no earlier chance to compare.
fn check_versions(gpu: &Gpu, board: &mut SyncArea, world: &[usize]) -> Result<()> {
    const LEN: usize = 32;
    let mine = format!("{:LEN$.LEN$}", gpu.library()?.version());
    let mut all = vec![0; LEN * world.len()];
    board.exchange(gpu, world, &Signature::new(Operation::Start), mine.as_bytes(), &mut all)?;
    let all: Vec<_> = all.chunks(LEN).map(|it| String::from_utf8_lossy(it.trim_ascii())).collect();
    let Some(pe) = all.iter().position(|version| *version != all[0]) else { return Ok(()) };
    let reason = format!(
        "PE 0 runs {}, but PE {pe} runs {}; give all the same installation, which `anyshmem info` shows",
        all[0], all[pe]
    );
    Err(Error::Launch { reason })
}

/// PEs that run on one GPU at once wait for each other inside kernels, so all of theirs must fit on it.
fn max_blocks(multiprocessors: usize, sharers: usize, settings: &Settings) -> usize {
    let is_divided_already = std::env::var_os("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE").is_some();
    let share = if is_divided_already { multiprocessors } else { multiprocessors / sharers };
    share.min(settings.max_sms.unwrap_or(usize::MAX)).max(1)
}
