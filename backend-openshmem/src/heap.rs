//! The one block that is taken from the library's heap. That heap cannot grow, and allocating from it
//! is a barrier inside the library, with no deadline; so it is done only at the start.

use std::ffi::{c_int, c_long};
use std::ptr;

use shmem_api::host::available_memory;
use shmem_api::{Error, Result, Settings};

use crate::sys::Api;

const MIB: usize = 1 << 20;
/// The same as Open MPI's own. Shared memory is backed at the start, so more would cost time.
const DEFAULT_CAPACITY: usize = 256 * MIB;
/// More than the emulation takes in any job, and for each team.
const SCRATCH: usize = 12 * MIB;
const SCRATCH_PER_TEAM: usize = 128 << 10;
/// The block starts at a multiple of this if it can do so at the same offset on all PEs.
const ALIGN: usize = 2 * MIB;
/// Heaps start at pages, so this alignment gives the same offset everywhere.
const PAGE: usize = 4096;
/// For the library's allocator, and for our few words beside the block.
const OVERHEAD: usize = 2 * MIB;

/// How much to ask for.
#[derive(Clone, Copy)]
pub(crate) struct Plan {
    block: usize,
}

impl Plan {
    /// Refuses a heap that the memory of this host cannot back for its `local_pes`.
    pub fn new(settings: &Settings, local_pes: usize) -> Result<Self> {
        let capacity = settings.symmetric_size.unwrap_or(DEFAULT_CAPACITY);
        let scratch = (SCRATCH + settings.max_teams * SCRATCH_PER_TEAM).next_multiple_of(MIB);
        let share = available_memory() / local_pes.max(1);
        let most = share.saturating_sub(scratch + ALIGN + OVERHEAD);
        if capacity > most {
            return Err(Error::Setting {
                name: "SHMEM_SYMMETRIC_SIZE",
                value: format!("{}M", capacity.div_ceil(MIB)),
                expected: format!(
                    "at most {}M, which is what free memory leaves for each of the {local_pes} PEs \
                     of this host; OpenSHMEM takes its whole heap at the start",
                    most / MIB
                ),
            });
        }
        Ok(Self { block: capacity.next_multiple_of(MIB) + scratch })
    }

    /// The size that the library's heap needs.
    pub fn library_bytes(self) -> usize {
        self.block + ALIGN + OVERHEAD
    }
}

/// Addresses in this PE, which name the same memory on every PE.
#[derive(Debug)]
pub(crate) struct Heap {
    pub start: usize,
    pub len: usize,
    /// Where each PE's block is mapped here.
    pub mapped: Vec<Option<usize>>,
    /// A word that starts at zero, outside the block.
    pub departures: usize,
}

impl Heap {
    /// Takes the planned block, or else the largest that the library has. Collective.
    ///
    /// # Safety
    /// The library has started with `n_pes`, and no other thread calls it.
    pub unsafe fn allocate(api: &Api, plan: Plan, n_pes: usize) -> Result<Self> {
        let refuse = || Error::Launch {
            reason: "the OpenSHMEM library's heap has no room; raise SHMEM_SYMMETRIC_SIZE and \
                     SHMEM_SYMMETRIC_HEAP_SIZE, and set them alike on all hosts"
                .into(),
        };
        // SAFETY: all PEs make the same calls, on words and blocks that the library has given.
        unsafe {
            let words = (api.shmem_align)(PAGE, PAGE).cast::<c_long>();
            if words.is_null() {
                return Err(refuse());
            }
            // Not `shmem_calloc`: Open MPI zeroes after its barrier, which wipes an early put.
            words.write_bytes(0, 2);
            let everywhere = |mine: usize| {
                words.add(1).write_volatile(mine as c_long);
                (api.shmem_barrier_all)();
                let of = |pe| (api.shmem_long_atomic_fetch)(words.add(1), pe as c_int) as usize;
                let all: Vec<_> = (0..n_pes).map(of).collect();
                (api.shmem_barrier_all)();
                all
            };

            // Unequal settings are for the typed layer to name, so they must not stop us here.
            let mut len = everywhere(plan.block).into_iter().fold(plan.block, usize::min);
            let block = loop {
                let block = (api.shmem_align)(PAGE, len + ALIGN);
                if !everywhere(block.addr()).contains(&0) {
                    break block;
                }
                len = len / 16 * 15 / MIB * MIB;
                if len == 0 || everywhere(block.addr()).iter().any(|&address| address != 0) {
                    return Err(refuse());
                }
            };
            let start = block.byte_add(everywhere(block.cast::<u8>().align_offset(ALIGN))[0]);
            let mapped = (0..n_pes).map(|pe| {
                let address = (api.shmem_ptr)(start, pe as c_int).expose_provenance();
                Some(address).filter(|&address| address != 0 && address % PAGE == 0)
            });
            Ok(Self {
                start: start.expose_provenance(),
                len,
                mapped: mapped.collect(),
                departures: words.expose_provenance(),
            })
        }
    }

    pub fn at<T>(&self, offset: usize) -> *mut T {
        ptr::with_exposed_provenance_mut(self.start + offset)
    }
}
