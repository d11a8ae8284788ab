//! A kernel on its stream: which of its blocks run, and what they know at their start and end.

use std::mem;
use std::ops::Range;
use std::sync::Arc;

use shmem_api::Error;

use super::blocks::RunningBlock;
use super::network::{Network, Outbox};
use super::schedule::Task;
use super::streams::Stream;
use super::threads::{Knowledge, SYSTEM, Threads};
use super::{Call, Checked, World};
use crate::check::worker::{Vouched, Worker};
use crate::runner::{Access, Origin, RESIDENT_BLOCKS};

/// How many blocks of a launch get clock components of their own. A later one carries on those of an
/// earlier one, and so may count as ordered after it. Seeds take these primes in turn, so no pair of blocks hides under all.
pub(super) const ACTORS: [u64; 4] = [251, 241, 239, 233];
const _: () = assert!(RESIDENT_BLOCKS as u64 <= ACTORS[3]);

/// Where in a kernel something happened.
#[derive(Clone, Copy, Debug)]
pub struct InKernel {
    /// An index into [`World::launches`].
    pub launch: u32,
    pub block: u64,
    /// Or [`Access::SEVERAL`].
    pub thread: u16,
    pub spot: Spot,
}

#[derive(Clone, Copy, Debug)]
pub enum Spot {
    /// A SHMEM call at this line.
    Line(Origin),
    /// A plain access at this offset of the module's code.
    Code(u32),
    /// Nowhere in particular.
    Unknown,
}

/// How far a stream's launch has come.
pub struct Progress {
    launch: u32,
    started: u64,
    live: u64,
    is_reversed: bool,
    /// What the blocks that have ended knew.
    ended: Knowledge,
}

impl World {
    pub(super) fn begin_launch(&mut self, id: usize, launch: &Arc<Vouched>, call: Call) -> Checked {
        let live = launch.resident_blocks();
        let (index, is_reversed) = (self.launches.len() as u32, self.schedule.rng().bool());
        // Where only some of Triton's programs fit, they count on the first starting first.
        let is_reversed = is_reversed && (live == 1 || live == launch.blocks());
        self.launches.push(launch.clone());
        let (started, ended) = Default::default();
        self.streams[id].progress =
            Some(Progress { launch: index, started, live, is_reversed, ended });

        let private = launch.private.iter().filter_map(|&address| self.block_at(None, address));
        let mut watched: Vec<Range<usize>> = vec![self.memory.addresses()];
        watched.extend(private.map(|(start, block)| start..start + block.count * block.width));
        // An interpreter tells of no access to its own variables.
        watched.extend(launch.kernel.is_interpreted().then_some(0..usize::MAX));
        for _ in 0..live {
            let worker = Worker::start(launch, watched.clone()).map_err(|error| {
                let message = format!("{error}; launch fewer blocks than {live}");
                self.refused_on_stream(call, Error::Vendor { call: "starting a block", message })
            })?;
            self.next_block(id, worker);
        }
        Ok(())
    }

    /// Gives an idle worker the next block of its stream's launch, or ends the launch with the last.
    fn next_block(&mut self, id: usize, worker: Worker) {
        let stream = &mut self.streams[id];
        let progress = stream.progress.as_mut().expect("a worker's launch is in progress");
        let (launch, started) = (progress.launch, progress.started);
        let blocks = self.launches[launch as usize].blocks();
        if started == blocks {
            progress.live -= 1;
            if progress.live == 0 {
                self.end_launch(id);
            }
            return;
        }
        progress.started += 1;
        let block = if progress.is_reversed { blocks - 1 - started } else { started };

        let slot = (started % self.block_actors) as usize;
        stream.block_actors.resize_with(stream.block_actors.len().max(slot + 1), Vec::new);
        let (clock, fenced) = (self.order.clock(stream.actor).clone(), stream.fenced.clone());
        let knows = Knowledge { clock, fenced, ..Knowledge::default() };
        let threads = Threads::new(knows, mem::take(&mut stream.block_actors[slot]));
        let kernel = InKernel { launch, block, thread: Access::SEVERAL, spot: Spot::Unknown };
        let call = Call { kernel: Some(kernel), ..stream.queue[0].call };

        // The vendors' fences and quiets cover all of a PE's kernels.
        let own = Outbox::new(&mut self.order);
        let (number, Network { outboxes, vendors_outboxes, .. }) = (own.id, &mut self.network);
        let outbox = match self.launches[launch as usize].kernel.has_vendor() {
            true => *vendors_outboxes.entry(call.pe).or_insert(number),
            false => number,
        };
        outboxes.entry(outbox).or_insert(own);
        self.forget(None, worker.shared.clone());
        self.schedule.push(Task::Block(number), call.pe);
        self.blocks
            .insert(number, RunningBlock::new(worker, (id, slot), call, threads, outbox, block));
    }

    pub(super) fn end_block(&mut self, id: usize) -> Checked {
        let block = self.blocks.remove(&id).expect("a block ends once");
        let RunningBlock { worker, stream, slot, call, mut threads, outbox, gets, .. } = block;
        threads.meet_all(&self.order);
        self.hosts[call.pe].peer_stores.fence(&threads.common.released[SYSTEM]);
        if let Some(&(call, _)) = gets.first() {
            return Err(self.unfinished_get(call).into());
        }
        if self.network.vendors_outboxes.get(&call.pe) != Some(&outbox) {
            self.network.outboxes.remove(&outbox);
        }
        let Stream { progress, block_actors, .. } = &mut self.streams[stream];
        progress.iter_mut().for_each(|progress| progress.ended.join(&threads.common));
        block_actors[slot] = threads.actors;
        self.callers.fruitless = 0;
        self.next_block(stream, worker);
        Ok(())
    }

    fn end_launch(&mut self, id: usize) {
        let stream = &mut self.streams[id];
        let Progress { ended, .. } = stream.progress.take().expect("a launch ends once");
        self.order.join(stream.actor, &ended.clock);
        stream.fenced = ended.fenced;
        let ended = self.order.tick(stream.actor);
        self.complete(id, ended.into());
    }
}
