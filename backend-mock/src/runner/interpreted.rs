//! Kernels that a binding runs itself, such as Triton's. Each block is one thread.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use shmem_api::Cmp;
use shmem_api::backend::{Kernel, Scope};
use shmem_api::internal::comparison_number;

use super::abi::{ACQUIRES, Call, Kind, RELEASES};
use super::module::{Body, CpuKernel};
use super::{Access, AccessKind, Event, Heaps, Host, LineId, Origin, Request, Rules};

/// The code of a kernel that is not C++.
pub trait Interpreter: Send + Sync {
    /// Runs one block, on a thread of the engine's. It must return once a call gives [`Stopped`].
    fn run(&self, block: &mut Block<'_>);
}

/// A kernel that either engine can launch. Up to 160 of its blocks run at once, and may wait for each
/// other. It gets no arguments: those of the launch only keep their memory.
pub fn interpreted(name: &str, interpreter: impl Interpreter + 'static) -> Arc<dyn Kernel> {
    Arc::new(CpuKernel { name: name.into(), body: Body::Interpreted(Box::new(interpreter)) })
}

/// The world has ended. The block must touch no more memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stopped;

/// A call of `anyshmem.cuh`, by a whole block. Memory is named by this PE's addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "the header has the same names")]
pub enum DeviceCall {
    Put {
        dst: usize,
        src: usize,
        bytes: usize,
        signal: Option<DeviceSignal>,
        pe: i32,
    },
    Get {
        dst: usize,
        src: usize,
        bytes: usize,
        is_blocking: bool,
        pe: i32,
    },
    Signal {
        signal: DeviceSignal,
        pe: i32,
    },
    /// On an unsigned word of 4 or 8 bytes.
    Wait {
        word: usize,
        width: usize,
        cmp: Cmp,
    },
    Fence,
    Quiet,
    /// Of the world.
    Sync,
}

/// An update of a signal.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeviceSignal {
    /// That of this PE's copy.
    pub address: usize,
    /// Otherwise it sets.
    pub adds: bool,
    /// The operand.
    pub value: u64,
}

/// How a block touches memory by itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Touch {
    /// A plain load.
    Load,
    /// A plain store.
    Store,
    /// A volatile load, or an atomic that leaves the word as it is.
    FlagLoad,
    /// A volatile store.
    FlagStore,
    /// An atomic that changes the word, for these threads.
    Update(Reach),
}

/// The threads that a fence or an atomic is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    /// Those of the block.
    Block,
    /// Those of the PE.
    Device,
    /// Those of all PEs.
    System,
}

/// A block that an [`Interpreter`] is running.
pub struct Block<'a> {
    host: &'a mut dyn Host,
    heaps: &'a Heaps,
    number: u64,
    is_stopped: bool,
}

pub(super) fn run_blocks(interpreter: &dyn Interpreter, host: &mut dyn Host, heaps: &Heaps) {
    while let Some(number) = host.next_block() {
        let mut block = Block { host, heaps, number, is_stopped: false };
        interpreter.run(&mut block);
        if block.is_stopped {
            return;
        }
        host.event(Event::Settles, 0, 0);
    }
}

fn origin(line: LineId) -> Origin {
    Origin { number: line.get().number, file: line.0 as i32, rules: Rules::Ours }
}

impl Block<'_> {
    /// Its place in the grid.
    pub fn number(&self) -> u64 {
        self.number
    }

    /// That of its PE.
    pub fn rank(&self) -> usize {
        self.heaps.rank
    }

    /// The size of the world.
    pub fn n_pes(&self) -> usize {
        self.heaps.bases.len()
    }

    /// Where this PE sees `pe`'s copy of a symmetric address, or zero if that PE is not mapped.
    ///
    /// # Errors
    /// [`Stopped`], after failing the world for a rank that does not exist or memory that is not symmetric.
    pub fn peer_address(
        &mut self,
        address: usize,
        pe: i32,
        line: LineId,
    ) -> Result<usize, Stopped> {
        self.heaps.peer_address(address, pe).map_err(|why| self.refuse(why, line))
    }

    fn ask<T>(&mut self, ask: impl FnOnce(&mut dyn Host) -> Option<T>) -> Result<T, Stopped> {
        let answer = if self.is_stopped { None } else { ask(self.host) };
        self.is_stopped = answer.is_none();
        answer.ok_or(Stopped)
    }

    /// Fails the world, because the kernel has made a mistake.
    pub fn refuse(&mut self, mistake: String, line: LineId) -> Stopped {
        if !std::mem::replace(&mut self.is_stopped, true) {
            self.host.event(Event::StepsOut, 0, 0);
            self.host.refuse(mistake, origin(line));
        }
        Stopped
    }

    /// Lets everything else run. A loop that may be waiting must call this.
    ///
    /// # Errors
    /// [`Stopped`].
    pub fn pause(&mut self, line: LineId) -> Result<(), Stopped> {
        self.host.event(Event::StepsOut, 0, 0);
        self.ask(|host| host.perform(0, Request::Pause, origin(line))).map(drop)
    }

    /// Tells the checker of an access. Only a plain one may cover more than a word.
    pub fn touch(&mut self, addresses: Range<usize>, touch: Touch, line: LineId) {
        let is_own = self.heaps.is_own(addresses.start);
        let kind = match touch {
            Touch::Load => AccessKind::Load,
            Touch::Store => AccessKind::Store,
            Touch::FlagLoad => AccessKind::FlagLoad,
            Touch::FlagStore => AccessKind::FlagStore,
            // It is atomic only within its program, which is one actor.
            Touch::Update(Reach::Block) => AccessKind::Store,
            Touch::Update(Reach::Device) if !is_own => AccessKind::DeviceAtomic,
            Touch::Update(_) => AccessKind::FlagUpdate,
        };
        let access = Access { addresses, kind, code: line.0, thread: Access::SEVERAL };
        // It may have been made already, so a pause here would come too late.
        while !self.host.access(access.clone()) {}
    }

    /// Tells the checker that later flags pass on the block's earlier accesses.
    pub fn release(&mut self, reach: Reach) {
        self.host.event(Event::Fences, 0, u64::from(reach as u8 | RELEASES));
    }

    /// Tells the checker that the block takes what the flags that it has read pass on.
    pub fn acquire(&mut self, reach: Reach) {
        self.host.event(Event::Fences, 0, u64::from(reach as u8 | ACQUIRES));
    }

    /// Makes a call. A rank that does not exist or memory that is not symmetric fails the world.
    ///
    /// # Safety
    /// This PE's side of a transfer is valid memory.
    ///
    /// # Errors
    /// [`Stopped`].
    pub unsafe fn call(&mut self, call: DeviceCall, line: LineId) -> Result<(), Stopped> {
        let plain = |kind, pe| Call::new(kind, origin(line), pe);
        let updating = |call, DeviceSignal { address, adds, value }| Call {
            word: address,
            width: 8,
            op: adds.into(),
            value,
            ..call
        };
        let call = match call {
            DeviceCall::Put { dst, src, bytes, signal, pe } => {
                signal.into_iter().fold(Call { dst, src, bytes, ..plain(Kind::Put, pe) }, updating)
            }
            DeviceCall::Get { dst, src, bytes, is_blocking, pe } => {
                let kind = if is_blocking { Kind::Get } else { Kind::GetNbi };
                Call { dst, src, bytes, ..plain(kind, pe) }
            }
            DeviceCall::Signal { signal, pe } => updating(plain(Kind::Signal, pe), signal),
            DeviceCall::Wait { word, width, cmp } => {
                let (op, value) = comparison_number(cmp);
                let width = if width == 4 { 4 } else { 8 };
                return self.wait(
                    &Call { word, width, op: op as u16, value, ..plain(Kind::Wait, -1) },
                    line,
                );
            }
            DeviceCall::Fence => plain(Kind::Fence, 0),
            DeviceCall::Quiet => plain(Kind::Quiet, 0),
            DeviceCall::Sync => plain(Kind::Arrive, Scope::World as i32),
        };
        // On a GPU these are the vendor's own calls, which take the memory that its rules allow.
        let as_vendors = Call { line: Origin { rules: Rules::Nvshmem, ..call.line }, ..call };
        let request = self.heaps.request(&as_vendors).map_err(|why| self.refuse(why, line))?;
        let Some(request) = request else { return Ok(()) };
        let value = self.ask(|host| host.perform(0, request, call.line))?;
        match call.kind {
            Kind::Arrive => self.wait(&Call { kind: Kind::Sync, value, ..call }, line),
            _ => Ok(()),
        }
    }

    fn wait(&mut self, call: &Call, line: LineId) -> Result<(), Stopped> {
        let mut waits = [self.heaps.wait(0, call).map_err(|why| self.refuse(why, line))?];
        self.host.event(Event::StepsOut, 0, 0);
        self.ask(|host| host.wait(&mut waits, true))
    }
}

impl fmt::Debug for Block<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Block({} of PE {})", self.number, self.heaps.rank)
    }
}
