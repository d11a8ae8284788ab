//! A kernel on its stream: which of its blocks run, and what they know at their start and end.

use std::ops::Range;
use std::sync::Arc;

use shmem_api::Error;

use super::blocks::RunningBlock;
use super::network::Outbox;
use super::schedule::Task;
use super::{Call, Checked, World};
use crate::check::worker::{Vouched, Worker};
use crate::runner::Origin;
use crate::runner::RESIDENT_BLOCKS;

/// How many blocks of a launch get a clock component of their own. A later one carries on that of an
/// earlier one, and so counts as ordered after it. It is prime, so that no usual stride meets it.
const ACTORS: u64 = 251;
const _: () = assert!(RESIDENT_BLOCKS as u64 <= ACTORS);

/// Where in a kernel something happened.
#[derive(Clone, Copy, Debug)]
pub struct InKernel {
    /// An index into [`World::launches`].
    pub launch: u32,
    pub block: u64,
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
}

impl World {
    /// A launch that is not cooperative gets room for one block, which is all that a GPU promises.
    pub(super) fn begin_launch(&mut self, id: usize, launch: &Arc<Vouched>, call: Call) -> Checked {
        let live = if launch.grid.is_cooperative() { launch.blocks() } else { 1 };
        let (index, is_reversed) = (self.launches.len() as u32, self.schedule.rng().bool());
        self.launches.push(launch.clone());
        self.streams[id].progress = Some(Progress { launch: index, started: 0, live, is_reversed });

        let private = launch.private.iter().filter_map(|&address| self.block_at(None, address));
        let mut watched: Vec<Range<usize>> = vec![self.memory.addresses()];
        watched.extend(private.map(|(start, block)| start..start + block.count * block.width));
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
    pub(super) fn next_block(&mut self, id: usize, worker: Worker) {
        let stream = &mut self.streams[id];
        let progress = stream.progress.as_mut().expect("a worker's launch is in progress");
        let (launch, started) = (progress.launch, progress.started);
        let blocks = self.launches[launch as usize].blocks();
        if started == blocks {
            progress.live -= 1;
            if progress.live == 0 {
                self.end_launch(id, blocks);
            }
            return;
        }
        progress.started += 1;
        let block = if progress.is_reversed { blocks - 1 - started } else { started };

        let slot = (started % ACTORS) as usize;
        if slot == stream.block_actors.len() {
            stream.block_actors.push(self.order.add_actor());
        }
        let (actor, known) = (stream.block_actors[slot], self.order.clock(stream.actor).clone());
        self.order.join(actor, &known);
        let kernel = Some(InKernel { launch, block, spot: Spot::Unknown });
        let (call, outbox) =
            (Call { kernel, ..stream.queue[0].call }, Outbox::new(&mut self.order));
        self.schedule.push(Task::Block(outbox.id), call.pe);
        self.blocks.insert(outbox.id, RunningBlock::new(worker, id, call, actor, outbox, block));
    }

    fn end_launch(&mut self, id: usize, blocks: u64) {
        let stream = &mut self.streams[id];
        stream.progress = None;
        for &actor in &stream.block_actors[..blocks.min(ACTORS) as usize] {
            let known = self.order.clock(actor).clone();
            self.order.join(stream.actor, &known);
        }
        let ended = self.order.tick(stream.actor);
        self.complete(id, ended.into());
    }
}
