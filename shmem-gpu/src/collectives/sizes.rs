//! The sizes of uneven parts that the host knows. They travel in kernels' arguments, so that they need no memory
//! and a graph keeps them.

use bytemuck::Zeroable;
use shmem_api::backend::Sizes;

use crate::kernels::shared_structs;
use crate::topology::MAX_MEMBERS;

shared_structs! {
    /// All is zero if the counts are in memory.
    SizesArgs { are_known: u32, is_shared: u32, sent: [u64; MAX_MEMBERS], expected: [u64; MAX_MEMBERS] }
}

impl SizesArgs {
    /// Those of as many members as fit, from rank `first` on.
    pub fn new(sizes: &Sizes, first: usize) -> Self {
        let mut args = Self { are_known: 1, is_shared: sizes.is_shared.into(), ..Self::zeroed() };
        let count = MAX_MEMBERS.min(sizes.sent.len() - first);
        args.sent[..count].copy_from_slice(&sizes.sent[first..][..count]);
        args.expected[..count].copy_from_slice(&sizes.expected[first..][..count]);
        args
    }
}
