//! Keeping a team's turns in order across streams.
//!
//! An event after each collective would slow them all, and one placed only when the team moves on would
//! also wait for whatever the old stream was given since. So a turn's last kernel counts it in device
//! memory, and a kernel on the new stream waits for that count. Within a capture events are free.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use bytemuck::Zeroable;
use parking_lot::Mutex;
use shmem_api::Result;
use shmem_api::backend::Route;

use crate::device::{Context, DRIVER_COPY_FROM};
use crate::kernels::{KernelTable, kernel_set, shared_structs};
use crate::vendor::{RawEvent, RawStream};

/// What the blocks of one launch add to a counter between them.
pub(super) const WHOLE_LAUNCH: usize = 1 << 16;

shared_structs! {
    /// A kernel's place in a turn of several.
    Turn { turns as "Turns*", slot, opens, closes, is_counted }
    TurnCopyArgs { control as "Control*", dst, src, bytes, turn: Turn as "Turn" }
    AwaitTurnsArgs { control as "Control*", turns as "Turns*", count }
}

kernel_set!(Kernels { copy_in_turn, await_turns });

/// What takes turns: the collectives of the team in a slot, or its messages on one route.
type Order = (usize, Option<Route>);

pub(crate) struct TurnOrder {
    context: Arc<Context>,
    kernels: Kernels,
    /// The last turn of each on every stream that the program has captured, with the latest at the back. A capture
    /// may span streams, and several may be under way.
    captured: Mutex<HashMap<Order, Vec<CapturedTurn>>>,
}

struct CapturedTurn {
    capture: Option<u64>,
    stream: RawStream,
    end: RawEvent,
}

impl Turn {
    /// For the first of several kernels that stand for one operation.
    pub fn start(self) -> Self {
        Self { closes: 0, ..self }
    }

    /// For the last of them.
    pub fn end(self) -> Self {
        Self { opens: 0, ..self }
    }
}

impl TurnOrder {
    pub fn new(context: Arc<Context>, basic: &KernelTable) -> Self {
        Self { context, kernels: Kernels::find(basic), captured: Mutex::default() }
    }

    pub unsafe fn copy(
        &self,
        dst: usize,
        src: usize,
        bytes: usize,
        turn: Turn,
        on: RawStream,
    ) -> Result<()> {
        // SAFETY: both sides are allocated, and the team is live.
        unsafe {
            if bytes < DRIVER_COPY_FROM {
                let args = TurnCopyArgs { control: self.context.base, dst, src, bytes, turn };
                return self.context.launch(
                    self.kernels.copy_in_turn,
                    bytes.div_ceil(16),
                    &args,
                    on,
                );
            }
            self.mark(turn.start(), on)?;
            self.context.driver.copy(dst, src, bytes, on)?;
            self.mark(turn.end(), on)
        }
    }

    /// Opens or closes a turn, if `turn` says so, with a kernel of its own.
    pub unsafe fn mark(&self, turn: Turn, on: RawStream) -> Result<()> {
        if turn.opens == 0 && turn.closes == 0 {
            return Ok(());
        }
        let args = TurnCopyArgs { control: self.context.base, turn, ..Zeroable::zeroed() };
        // SAFETY: the team is live.
        unsafe { self.context.launch(self.kernels.copy_in_turn, 1, &args, on) }
    }

    pub unsafe fn await_all(&self, team: usize, on: RawStream) -> Result<()> {
        let team = self.context.teams.get(team)?;
        let (turns, count) =
            (self.context.base + team.scratch.turns, team.turns.load(Relaxed) * WHOLE_LAUNCH);
        let args = AwaitTurnsArgs { control: self.context.base, turns, count };
        // SAFETY: the team is live, and its `Turns` starts with the count.
        unsafe {
            // A kernel that spun meanwhile could keep a cooperative one before those turns from starting.
            self.context.driver.hold_until(turns, count as u64, on)?;
            self.context.launch(self.kernels.await_turns, 1, &args, on)
        }
    }

    pub unsafe fn follow_in_capture(&self, order: Order, on: RawStream) -> Result<()> {
        // SAFETY: the stream is live.
        let capture = unsafe { self.context.driver.capture_id(on) }?;
        let captured = self.captured.lock();
        match captured.get(&order).into_iter().flatten().rfind(|turn| turn.capture == capture) {
            // SAFETY: the stream is live, and events are never destroyed.
            Some(last) if last.stream != on => unsafe {
                self.context.driver.wait_event(on, last.end)
            },
            _ => Ok(()),
        }
    }

    pub unsafe fn note_captured(&self, order: Order, stream: RawStream) -> Result<()> {
        let mut captured = self.captured.lock();
        let turns = captured.entry(order).or_default();
        let end = match turns.iter().position(|turn| turn.stream == stream) {
            Some(earlier) => turns.remove(earlier).end,
            None => self.context.driver.create_event()?,
        };
        // SAFETY: the stream is live, and events are never destroyed.
        unsafe {
            let capture = self.context.driver.capture_id(stream)?;
            turns.push(CapturedTurn { capture, stream, end });
            self.context.driver.record(end, stream)
        }
    }
}
