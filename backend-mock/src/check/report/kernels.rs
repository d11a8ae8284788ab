//! Explaining what a kernel's blocks do wrong, and what they wait for.

use std::ops::Range;

use shmem_api::Operation as O;

use super::{Finding, Position, ReportKind, name_of, name_pes};
use crate::check::memory::Span;
use crate::check::model::blocks::Need;
use crate::check::model::launches::{InKernel, Spot};
use crate::check::model::shadow::{Access, Mode};
use crate::check::model::{Call, World};
use crate::check::worker::Vouched;
use crate::runner::{self, Awaited, Line, Origin, Wait};

/// The most blocks of one launch that a report shows.
const BLOCKS_SHOWN: usize = 2;

impl World {
    fn launch_of(&self, kernel: InKernel) -> &Vouched {
        &self.launches[kernel.launch as usize]
    }

    fn line_of(&self, kernel: InKernel) -> Option<Line> {
        match kernel.spot {
            Spot::Line(Origin { number: 0, .. }) | Spot::Unknown => None,
            Spot::Line(origin) => Some(self.launch_of(kernel).kernel.line(origin)),
            Spot::Code(offset) => self.launch_of(kernel).kernel.line_of_code(offset),
        }
    }

    pub(super) fn label_block(
        &self,
        finding: &mut Finding,
        call: Call,
        kernel: InKernel,
        text: String,
    ) {
        let (launch, line) = (self.launch_of(kernel), self.line_of(kernel));
        if line.is_none() && matches!(kernel.spot, Spot::Code(_)) {
            finding
                .note("note", "to see the line of a plain access, install binutils' `addr2line`");
        }
        let text = format!("{}, {}: {text}", self.timeline(call), launch.name_block(kernel.block));
        finding.label_at(call.pe, text, line.map(Position::Kernel));
        finding.note("launch", format!("`{}` at {}", launch.kernel.name, call.site));
    }

    /// Says where the blocks of a stream's launch are.
    pub(super) fn label_blocks(&self, finding: &mut Finding, stream: usize) {
        let blocks: Vec<_> = self.blocks.values().filter(|block| block.stream == stream).collect();
        for block in blocks.iter().take(BLOCKS_SHOWN) {
            let call = block.call;
            match &block.need {
                Need::Waits(waits) => self.label_waiting_thread(finding, call, waits[0]),
                _ if finding.kind == ReportKind::Endless => self.label_call(finding, call, "polls"),
                _ => self.label_call(finding, call, "could go on"),
            }
        }
        let Some(kernel) = blocks.first().and_then(|block| block.call.kernel) else { return };
        let (launch, name) = (self.launch_of(kernel), &self.launch_of(kernel).kernel.name);
        if blocks.len() > BLOCKS_SHOWN {
            finding.note("note", format!("{} blocks of `{name}` have not ended", blocks.len()));
        }
        if launch.kernel.is_interpreted() && launch.blocks() > launch.resident_blocks() {
            let resident = launch.resident_blocks();
            finding.note("help", format!("only {resident} programs of `{name}` run at once, so none may wait for a later one"));
        } else if launch.blocks() > launch.resident_blocks() {
            let help = format!(
                "a block of `{name}` may wait for another block of its launch, even through another \
                 PE, only if the launch is `Grid::cooperative`"
            );
            finding.note("help", help);
        }
    }

    fn label_waiting_thread(
        &self,
        finding: &mut Finding,
        call: Call,
        Wait { thread, awaited, line, .. }: Wait,
    ) {
        let call = call.at(O::Wait, Spot::Line(line), thread);
        let text = match awaited {
            Awaited::Word(is) => {
                let word = Span::heap(call.pe, is.offset, is.width);
                let (element, buffer) = self.name_bytes(Some(call.pe), word.range());
                finding.note("buffer", format!("the wait at line {} is on {buffer}", line.number));
                let value = is.number(self.memory.load(word));
                let setter =
                    is.from.map_or(String::new(), |pe| format!(", and PE {pe} is to set it"));
                format!("waits for {element} to become {is}; it is {value}{setter}")
            }
            Awaited::Members { slot, .. } => {
                let missing = name_pes(&self.missing_members(call, slot));
                format!("waits in a sync or barrier for {missing}")
            }
        };
        self.label_call(finding, call, text);
    }

    pub(in crate::check) fn mistake(&self, call: Call, mistake: &str) -> Finding {
        let kernel = call.kernel.expect("only a block makes these");
        let error = self.launch_of(kernel).refusal(kernel.block, self.line_of(kernel), mistake);
        let title = format!("a kernel failed: {mistake}");
        Finding { error: Some(error), ..self.finding_at(call, ReportKind::Failed, &title, "fails") }
    }

    pub(in crate::check) fn out_of_bounds(&self, call: Call, bytes: Range<usize>) -> Finding {
        let mistake = match self.block_before(Some(call.pe), bytes.start) {
            Some((start, buffer)) => format!(
                "it reaches element {} of {} x {}, allocated at {}; stay within the buffer",
                (bytes.end - 1 - start) / buffer.width,
                buffer.count,
                buffer.label,
                buffer.site
            ),
            None => format!("it reaches heap offset {:#x}, before every buffer", bytes.start),
        };
        self.mistake(call, &mistake)
    }

    pub(in crate::check) fn unfinished_get(&self, call: Call) -> Finding {
        let text = "nothing waits for this get";
        self.finding_at(call, ReportKind::InFlight, "a block ends with a get in flight", text)
            .with_note("help", "call `quiet_block` before the block ends")
    }

    pub(in crate::check) fn unordered_syncs(&self, earlier: Call, now: Call) -> Finding {
        let title = format!("two blocks of PE {} can be in a sync or barrier at once", now.pe);
        let mut finding =
            self.finding_at(earlier, ReportKind::UnorderedCollectives, &title, "enters one");
        self.label_call(&mut finding, now, "enters one, with no order between the two");
        finding.with_note("help", "let one block of each PE make these calls")
    }

    pub(in crate::check) fn different_collectives(&self, one: Call, other: Call) -> Finding {
        let title = "the members of a team are in different collectives of their kernels";
        let mut finding = self.finding_at(one, ReportKind::Mismatch, title, "enters one");
        self.label_call(&mut finding, other, "enters another");
        finding.with_note(
            "help",
            "make the same call on all, with the same buffers, count, root and operator",
        )
    }

    /// Whether an address lies in the shared memory of a running block.
    pub(super) fn is_shared(&self, address: usize) -> bool {
        self.blocks.values().any(|block| block.worker.shared.contains(&address))
    }

    /// Whether `call` is one of a block with several threads.
    pub(super) fn has_siblings(&self, call: Call) -> bool {
        call.kernel.is_some_and(|kernel| self.launch_of(kernel).grid.threads() != [1; 3])
    }

    pub(in crate::check) fn endless_block(&self, call: Call) -> Finding {
        let limit = call.kernel.map(|it| self.launch_of(it).wall_limit).unwrap_or_default();
        let title = format!("a block has computed for {limit:?}, and goes on");
        self.finding_at(call, ReportKind::Endless, &title, "was last seen here")
            .with_note("help", "if it is only slow, raise `Checker::wall_limit`, or SHMEM_TIMEOUT under SHMEM_BACKEND=check")
    }
}

/// Whether both are of one launch, and if so, whether of one block.
pub(super) fn share_block(one: &Access, other: &Access) -> Option<bool> {
    let (one, other) = one.call.kernel.zip(other.call.kernel)?;
    (one.launch == other.launch).then_some(one.block == other.block)
}

/// Such as "thread 3 ".
pub(super) fn name_thread(call: Call) -> String {
    let thread = call.kernel.map(|it| it.thread).filter(|&it| it != runner::Access::SEVERAL);
    thread.map_or("a thread ".into(), |thread| format!("thread {thread} "))
}

/// A block made the call `sent` before `now`, and only its landing is in doubt.
pub(super) fn explain_incomplete(finding: &mut Finding, sent: &Access, now: &Access) {
    let name = name_of(sent.call);
    if sent.call.operation == O::Get {
        return finding.note("help", "add a `quiet` or `quiet_block` after the non-blocking get");
    }
    if sent.mode == Mode::Read {
        return finding
            .note("help", "add a `quiet` before reusing the source of a non-blocking put");
    }
    let both_land = now.point.landing.is_some() && now.call.operation != O::Get;
    if both_land && share_block(sent, now) == Some(true) {
        return finding.note("help", "add a `fence` between the two");
    }
    finding.note(
        "note",
        "a signal vouches only for its own payload, neither `sync_block` nor a kernel's end completes \
         a put, and a block's fence and quiet cover only that block",
    );
    let help = format!(
        "after the {name}, add a `fence` before a signal to the same PE, and otherwise a `quiet`, in \
         that block or on its stream"
    );
    finding.note("help", help);
}
