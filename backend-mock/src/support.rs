//! What both engines can do.

use shmem_api::{Operation, Support};

#[deny(clippy::wildcard_enum_match_arm)]
pub(crate) fn support(operation: Operation, all_mapped: bool) -> Support {
    use Operation::*;
    match operation {
        Kernel => crate::runner::support(),
        PeerAccess if all_mapped => Support::Native,
        PeerAccess | AdoptStream => Support::Missing,
        Start | Finish | Alloc | Free | Cast | Read | Write | Fill | Copy | Put | Get
        | PutStrided | GetStrided | PutSignal | Signal | Wait | Atomic | Fence | Quiet | Split
        | Destroy | Barrier | Sync | Broadcast | AllGather | AllToAll | AllToAllV
        | ReduceScatter | AllReduce | AllReduceRmsNorm | Reduce | Scatter | Gather
        | AllGatherUneven | AllToAllUneven | Event | Synchronize | Graph => Support::Native,
        TeamOf | Send | Recv | SendRecv => Support::Native,
        _ => Support::Missing,
    }
}
