//! Keeping a team's turns in order across streams.
//!
//! An event after each collective would slow them all, and one placed only when the team moves on would
//! also wait for whatever the old stream was given since. So a turn's last kernel counts it in device
//! memory, and a kernel on the new stream waits for that count. Within a capture events are free.
//!
//! # Safety
//! For every unsafe function here: as for [`Gpu::submit`].

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::atomic::Ordering::Relaxed;

use bytemuck::Zeroable;
use parking_lot::Mutex;
use shmem_api::Result;
use shmem_api::backend::{Op, Turn};

use crate::args::{AwaitTurnsArgs, TurnArgs, TurnCopyArgs, WHOLE_LAUNCH};
use crate::gpu::Gpu;
use crate::one_sided::DRIVER_COPY_FROM;
use crate::team::TeamState;
use crate::{RawEvent, RawStream};

/// By a team's slot, its last turn in a capture of the program's, which may span streams.
#[derive(Default)]
pub(crate) struct CapturedTurns(Mutex<HashMap<usize, CapturedTurn>>);

struct CapturedTurn {
    capture: Option<u64>,
    stream: RawStream,
    end: RawEvent,
}

impl TurnArgs {
    /// For the first of several kernels that stand for one operation.
    pub fn start(self) -> Self {
        Self { closes: 0, ..self }
    }

    /// For the last of them.
    pub fn end(self) -> Self {
        Self { opens: 0, ..self }
    }
}

impl Gpu {
    pub unsafe fn submit_in_turn(&self, op: &Op, turn: Turn, on: RawStream) -> Result<()> {
        let team = self.team(turn.team)?;
        let args = TurnArgs {
            turns: self.base + team.scratch.turns,
            slot: turn.team,
            opens: turn.opens.into(),
            closes: turn.closes.into(),
            is_counted: (!turn.is_captured).into(),
        };
        // SAFETY: the caller's promise is the same.
        unsafe {
            if turn.is_captured && turn.opens {
                self.follow_in_capture(turn.team, on)?;
            }
            let queued = match *op {
                Op::Collective(ref call) => self.collective(&team, call, args, on),
                Op::Copy { dst, src, bytes, .. } => self
                    .copy_ends(dst, src)
                    .and_then(|(dst, src)| self.copy_in_turn(dst, src, bytes, args, on)),
                _ => Err(self.unsupported(op.operation(), "it is no part of a collective")),
            };
            // A turn that stayed open would make the next one look like an overlap.
            if queued.is_err() {
                self.mark_turn(TurnArgs { closes: 1, ..args.end() }, on)?;
            }
            match (turn.closes || queued.is_err(), turn.is_captured) {
                (true, true) => self.note_captured_turn(turn.team, on)?,
                (true, false) => team.turns.store(team.turns.load(Relaxed) + 1, Relaxed),
                (false, _) => {}
            }
            queued
        }
    }

    unsafe fn copy_in_turn(
        &self,
        dst: usize,
        src: usize,
        bytes: usize,
        turn: TurnArgs,
        on: RawStream,
    ) -> Result<()> {
        // SAFETY: both sides are allocated, and the team is live.
        unsafe {
            if bytes < DRIVER_COPY_FROM {
                let args = TurnCopyArgs { control: self.base, dst, src, bytes, turn };
                return self.launch(self.basic.copy_in_turn, bytes.div_ceil(16), &args, on);
            }
            self.mark_turn(turn.start(), on)?;
            self.driver.copy(dst, src, bytes, on)?;
            self.mark_turn(turn.end(), on)
        }
    }

    /// Opens or closes a turn, if `turn` says so, with a kernel of its own.
    pub unsafe fn mark_turn(&self, turn: TurnArgs, on: RawStream) -> Result<()> {
        if turn.opens == 0 && turn.closes == 0 {
            return Ok(());
        }
        let args = TurnCopyArgs { control: self.base, turn, ..Zeroable::zeroed() };
        // SAFETY: the team is live.
        unsafe { self.launch(self.basic.copy_in_turn, 1, &args, on) }
    }

    pub unsafe fn await_turns(&self, team: &TeamState, on: RawStream) -> Result<()> {
        let (turns, count) =
            (self.base + team.scratch.turns, team.turns.load(Relaxed) * WHOLE_LAUNCH);
        let args = AwaitTurnsArgs { control: self.base, turns, count };
        // SAFETY: the team is live, and its `Turns` starts with the count.
        unsafe {
            // A kernel that spun meanwhile could keep a cooperative one before those turns from starting.
            self.driver.hold_until(turns, count as u64, on)?;
            self.launch(self.basic.await_turns, 1, &args, on)
        }
    }

    unsafe fn follow_in_capture(&self, team: usize, on: RawStream) -> Result<()> {
        let turns = self.captured_turns.0.lock();
        let Some(last) = turns.get(&team).filter(|last| last.stream != on) else { return Ok(()) };
        // SAFETY: the stream is live, and events are never destroyed.
        unsafe {
            match self.driver.capture_id(on)? == last.capture {
                true => self.driver.wait_event(on, last.end),
                false => Ok(()),
            }
        }
    }

    unsafe fn note_captured_turn(&self, team: usize, stream: RawStream) -> Result<()> {
        let mut turns = self.captured_turns.0.lock();
        let end = match turns.entry(team) {
            Entry::Occupied(last) => last.get().end,
            Entry::Vacant(_) => self.driver.create_event()?,
        };
        // SAFETY: the stream is live, and events are never destroyed.
        unsafe {
            let capture = self.driver.capture_id(stream)?;
            turns.insert(team, CapturedTurn { capture, stream, end });
            self.driver.record(end, stream)
        }
    }
}
