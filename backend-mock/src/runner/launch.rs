//! A kernel with its grid and arguments, and the way from its blocks back to an engine.

use std::any::Any;
use std::collections::BTreeMap;
use std::ffi::c_void;
use std::ops::Range;
use std::slice;
use std::sync::Arc;

use shmem_api::backend::{Argument, Kernel, Place, Scope};
use shmem_api::{Error, Grid, Operation, Result, bytemuck};

use super::interpreted::run_blocks;
use super::module::{Body, CpuKernel, Line};
use super::{Access, AccessKind, Event, Origin, RESIDENT_BLOCKS, Request, Wait, abi};

/// The world rank of each member.
pub(crate) type Team = Vec<usize>;

/// The heaps and the teams, as one PE sees them.
pub(crate) struct Heaps {
    pub rank: usize,
    /// The address of each PE's heap, or zero if it is not mapped.
    pub bases: Vec<usize>,
    /// The size of each.
    pub capacity: usize,
    /// The built-in ones, and those among a launch's arguments, by their slots.
    pub teams: BTreeMap<usize, Team>,
}

impl Heaps {
    pub fn new(rank: usize, host: Range<usize>, bases: Vec<usize>, capacity: usize) -> Self {
        let all = Team::from_iter(0..bases.len());
        let mapped = all.iter().copied().filter(|&pe| bases[pe] != 0).collect();
        let teams = [(Scope::World, all), (Scope::Node, host.collect()), (Scope::Shared, mapped)];
        Self { rank, bases, capacity, teams: teams.map(|(at, team)| (at as usize, team)).into() }
    }
}

/// An engine's side of one thread that runs blocks. An answer of `None` ends that thread's work.
pub(crate) trait Host {
    /// The number of the block to run next. The one before has ended.
    fn next_block(&mut self) -> Option<u64>;

    /// Gives the call's result, or anything if it has none.
    fn perform(&mut self, thread: u16, request: Request, line: Origin) -> Option<u64>;

    /// Fills in the waits that are over. If the block `is_idle`, it has nothing else to do until one is.
    fn wait(&mut self, waits: &mut [Wait], is_idle: bool) -> Option<()>;

    /// Fails the world, because the kernel has made a mistake.
    fn refuse(&mut self, mistake: String, line: Origin);

    /// Sees a plain access that a checked module is about to make. After `false`, the thread pauses
    /// and asks again.
    fn access(&mut self, access: Access) -> bool {
        let _ = access;
        true
    }

    /// Whether an address is of memory that another kernel could touch.
    fn is_global(&self, address: usize) -> bool {
        let _ = address;
        false
    }

    /// Sees what a checked module says of its threads.
    fn event(&mut self, event: Event, subject: u64, detail: u64) {
        let _ = (event, subject, detail);
    }
}

pub(crate) struct Launch {
    pub kernel: Arc<CpuKernel>,
    pub grid: Grid,
    pub heaps: Heaps,
    /// Each is aligned as a GPU's driver would have it.
    arguments: Vec<Vec<u128>>,
}

impl Launch {
    pub fn new(
        kernel: &Arc<dyn Kernel>,
        grid: &Grid,
        arguments: &[Argument],
        mut heaps: Heaps,
    ) -> Result<Self> {
        let kernel: Arc<dyn Any + Send + Sync> = kernel.clone();
        let kernel = kernel.downcast().map_err(|_| Error::OtherWorld { what: "kernel" })?;
        let aligned = |bytes: &[u8]| Ok(bytemuck::pod_collect_to_vec(bytes));
        let arguments = arguments.iter().map(|argument| match *argument {
            Argument::Value(bytes) => aligned(bytes),
            Argument::Pointer(Place::Private { address }) => aligned(&address.to_ne_bytes()),
            Argument::Pointer(Place::Heap { pe, offset }) => {
                aligned(&(heaps.bases[pe] + offset).to_ne_bytes())
            }
            Argument::Team { slot, members, .. } => {
                heaps.teams.insert(slot, members.into());
                aligned(&(slot as u64).to_le_bytes())
            }
            _ => Err(Error::Invalid {
                operation: Operation::Kernel,
                reason: format!("the mock cannot pass {argument:?}"),
            }),
        });
        Ok(Self { kernel, grid: *grid, arguments: arguments.collect::<Result<_>>()?, heaps })
    }

    pub fn blocks(&self) -> u64 {
        self.grid.blocks().iter().map(|&size| size as u64).product()
    }

    /// How many blocks run at once. One is all that a GPU promises a launch that is not cooperative, but
    /// Triton's programs count on more.
    pub fn resident_blocks(&self) -> u64 {
        let has_room = self.grid.is_cooperative() || self.kernel.is_interpreted();
        if has_room { self.blocks().min(RESIDENT_BLOCKS as u64) } else { 1 }
    }

    /// "block 3 of `relax`", with all three indices if the grid has more than one row.
    pub fn name_block(&self, number: u64) -> String {
        let ([x, y, z], kernel) = (self.grid.blocks().map(|size| size as u64), &self.kernel.name);
        let block = if self.kernel.is_interpreted() { "program" } else { "block" };
        match y * z {
            1 => format!("{block} {number} of `{kernel}`"),
            _ => {
                format!("{block} {:?} of `{kernel}`", (number % x, number / x % y, number / x / y))
            }
        }
    }

    /// The same, and a line.
    pub fn name_place(&self, block: u64, line: Option<Line>) -> String {
        let place = line.map(|line| format!(" at {}:{}", line.file, line.number));
        self.name_block(block) + &place.unwrap_or_default()
    }

    /// The fatal error for what [`Host::refuse`] was told.
    pub fn refusal(&self, block: u64, line: Option<Line>, mistake: &str) -> Error {
        let message =
            format!("PE {}, {}: {mistake}", self.heaps.rank, self.name_place(block, line));
        Error::Vendor { call: "a kernel", message }
    }

    /// Runs, on this thread, the blocks that `host` hands out.
    ///
    /// # Safety
    /// The kernel is sound with its arguments, and their memory is valid whenever `host` lets it go on.
    pub unsafe fn run<H: Host>(&self, host: &mut H) {
        let (module, invoke) = match &self.kernel.body {
            Body::Compiled { module, invoke, .. } => (module, *invoke),
            Body::Interpreted(interpreter) => return run_blocks(&**interpreter, host, &self.heaps),
        };
        let arguments: Vec<_> = self.arguments.iter().map(|it| it.as_ptr().cast()).collect();
        let mut bridge = Bridge { host, heaps: &self.heaps, waits: Vec::new() };
        let teams = self.heaps.teams.iter().map(|(&slot, members)| abi::Team {
            handle: slot as u32,
            rank: members.iter().position(|&pe| pe == self.heaps.rank).map_or(-1, |it| it as i32),
            size: members.len() as i32,
            members: members.as_ptr(),
        });
        let teams = Vec::from_iter(teams);
        let launch = abi::Launch {
            host: (&raw mut bridge).cast(),
            next_block: Bridge::<H>::next_block,
            call: Bridge::<H>::call,
            wait: Bridge::<H>::wait,
            access: Bridge::<H>::access,
            event: Bridge::<H>::event,
            invoke,
            arguments: arguments.as_ptr(),
            bases: self.heaps.bases.as_ptr(),
            teams: teams.as_ptr(),
            n_teams: teams.len() as i32,
            is_early: self.grid.is_early(),
            blocks: self.grid.blocks().map(|size| size as u32),
            threads: self.grid.threads().map(|size| size as u32),
            rank: self.heaps.rank as i32,
            n_pes: self.heaps.bases.len() as i32,
        };
        // SAFETY: the caller vouches for the kernel, and all that `launch` points to outlives the call.
        // The runtime switches fibers only while no callback runs, so it skips no frame of Rust's.
        unsafe { (module.run)(&launch) }
    }
}

struct Bridge<'a, H> {
    host: &'a mut H,
    heaps: &'a Heaps,
    waits: Vec<Wait>,
}

/// # Safety
/// `this` is the bridge of the launch in progress, and the other pointers are valid.
impl<H: Host> Bridge<'_, H> {
    unsafe extern "C" fn next_block(this: *mut c_void, block: *mut u64) -> bool {
        // SAFETY: see above.
        unsafe { (*this.cast::<Self>()).host.next_block().map(|next| block.write(next)).is_some() }
    }

    unsafe extern "C" fn call(
        this: *mut c_void,
        thread: u32,
        call: &abi::Call,
        result: *mut u64,
    ) -> bool {
        // SAFETY: see above.
        let Self { host, heaps, .. } = unsafe { &mut *this.cast::<Self>() };
        if call.kind == abi::Kind::TooEarly && call.src != 0 && !host.is_global(call.src) {
            return true;
        }
        let answer = match heaps.request(call) {
            Ok(Some(request)) => host.perform(thread as u16, request, call.line),
            Ok(None) => Some(0),
            Err(mistake) => {
                host.refuse(mistake, call.line);
                None
            }
        };
        // SAFETY: see above.
        answer.map(|value| unsafe { result.write(value) }).is_some()
    }

    unsafe extern "C" fn wait(
        this: *mut c_void,
        waiters: *mut abi::Waiter,
        count: usize,
        is_idle: bool,
    ) -> bool {
        // SAFETY: see above.
        let (Self { host, heaps, waits }, waiters) =
            unsafe { (&mut *this.cast::<Self>(), slice::from_raw_parts_mut(waiters, count)) };
        waits.clear();
        for waiter in &*waiters {
            match heaps.wait(waiter.thread as u16, &waiter.call) {
                Ok(wait) => waits.push(wait),
                Err(mistake) => {
                    host.refuse(mistake, waiter.call.line);
                    return false;
                }
            }
        }
        let goes_on = host.wait(waits, is_idle).is_some();
        for (waiter, wait) in waiters.iter_mut().zip(waits) {
            (waiter.is_met, waiter.found) = (wait.found.is_some(), wait.found.unwrap_or(0));
        }
        goes_on
    }

    unsafe extern "C" fn access(
        this: *mut c_void,
        address: usize,
        bytes: usize,
        kind: AccessKind,
        code: usize,
    ) -> bool {
        let addresses = address..address.saturating_add(bytes);
        // SAFETY: see above.
        unsafe { &mut *this.cast::<Self>() }.host.access(Access {
            addresses,
            kind,
            code: code as u32,
            thread: Access::SEVERAL,
        })
    }

    unsafe extern "C" fn event(this: *mut c_void, event: Event, subject: u64, detail: u64) {
        // SAFETY: see above.
        unsafe { &mut *this.cast::<Self>() }.host.event(event, subject, detail);
    }
}
