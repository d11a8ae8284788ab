//! How each operation is provided.

use shmem_api::backend::Scope;
use shmem_api::{Operation, Support};

use super::Gpu;
use crate::collectives::{self, Kind, Request, TeamFacts};
use crate::vendor::Atomics;

struct Abilities {
    all_mapped: bool,
    /// Whether every PE's kernels reach every other PE, by either route.
    reaches_all: bool,
    /// Whether there are atomics, and whether the program's kernels compile, by either route.
    has_atomics: bool,
    has_kernels: bool,
    world: TeamFacts,
}

impl Abilities {
    fn support(&self, operation: Operation) -> Support {
        use Operation as Op;
        let native_or = |is_native, otherwise| if is_native { Support::Native } else { otherwise };
        let planned = |kind| collectives::support(&Request::new(kind, 0, self.world));
        match operation {
            Op::PeerAccess => native_or(self.all_mapped, Support::Missing),
            Op::Atomic => native_or(self.has_atomics, Support::Missing),
            Op::Kernel => native_or(self.has_kernels, Support::Missing),
            Op::PutStrided | Op::GetStrided => native_or(self.all_mapped, Support::Emulated),
            Op::Send | Op::Recv | Op::SendRecv => native_or(self.reaches_all, Support::Missing),
            Op::Barrier | Op::Sync => planned(Kind::Barrier),
            Op::Broadcast => planned(Kind::Broadcast),
            Op::AllGather => planned(Kind::AllGather),
            Op::AllToAll => planned(Kind::AllToAll),
            Op::AllToAllV | Op::AllToAllUneven | Op::AllGatherUneven | Op::Scatter | Op::Gather => {
                planned(Kind::AllToAllV)
            }
            Op::ReduceScatter => planned(Kind::ReduceScatter),
            Op::AllReduce | Op::AllReduceRmsNorm | Op::Reduce => planned(Kind::AllReduce),
            Op::Start
            | Op::Finish
            | Op::Alloc
            | Op::Free
            | Op::Cast
            | Op::Read
            | Op::Write
            | Op::Fill
            | Op::Copy
            | Op::Put
            | Op::Get
            | Op::PutSignal
            | Op::Signal
            | Op::Wait
            | Op::Fence
            | Op::Quiet
            | Op::Split
            | Op::TeamOf
            | Op::Destroy
            | Op::Event
            | Op::Synchronize
            | Op::Graph
            | Op::AdoptStream => Support::Native,
            _ => Support::Missing,
        }
    }
}

pub(super) fn support(gpu: &Gpu, operation: Operation) -> Support {
    let Ok(world) = gpu.context.teams.get(Scope::World as usize) else { return Support::Missing };
    let (topology, world) = (gpu.context.topology(), gpu.collectives.facts(&world));
    let abilities = Abilities {
        all_mapped: gpu.context.bases.iter().all(Option::is_some),
        reaches_all: world.is_linked || topology.neighbours.are_mapped(&gpu.context.everyone()),
        has_atomics: topology.has_atomics || world.is_linked && topology.atomics == Atomics::All,
        has_kernels: topology.has_atomics && topology.has_direct_kernels || world.is_linked,
        world,
    };
    abilities.support(operation)
}

/// A GPU backend's answer to [`Provider::supports`](shmem_api::backend::Provider::supports). It takes
/// the PEs to have a compiler and a linker, and mapped ones to have links with atomics.
pub fn expected_support(operation: Operation, all_mapped: bool) -> Support {
    let world = TeamFacts {
        size: 2,
        is_direct: all_mapped,
        is_linked: !all_mapped,
        max_blocks: 1,
        ..TeamFacts::default()
    };
    Abilities { all_mapped, reaches_all: true, has_atomics: true, has_kernels: true, world }
        .support(operation)
}
