//! Sending tokens to their experts.

use shmem_api::{Addressable, Grid, KernelArg, PeStream, Pod, Result, View};

use crate::config::ALIGNMENT;
use crate::exchange::{Direction, Halves, addresses, check_apart};
use crate::kernels::{CHUNK, DEPTH, MOST_PAYLOADS, Payloads, Step, TILE, WIDTHS, cover, signature};
use crate::{Exchange, Refusal};

/// Something that travels with each token, such as its activations, their scales or its weights.
#[derive(Clone, Debug)]
pub struct Payload {
    rows: View<u8>,
    row_len: usize,
    element_bytes: usize,
}

impl Payload {
    /// `rows`, in any memory, has `row_len` elements for each token.
    ///
    /// # Panics
    /// Never: any memory can be seen as bytes.
    pub fn new<T: Pod>(rows: &impl Addressable<T>, row_len: usize) -> Self {
        let rows = rows.to_view().cast().expect("bytes need no alignment");
        Self { rows, row_len, element_bytes: size_of::<T>() }
    }

    fn row_bytes(&self) -> usize {
        self.row_len.saturating_mul(self.element_bytes)
    }
}

/// What the host knows of a dispatch.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Dispatched {
    pub tokens: usize,
    pub payloads: Payloads,
    pub count: usize,
}

impl Dispatched {
    fn step(&self, halves: Halves) -> Step {
        Step::new(Direction::Dispatch, halves, signature(self.payloads.row_bytes))
    }
}

/// Dispatch.
impl Exchange {
    /// Sends each token once to every member that has one of its experts, and receives the members' tokens.
    /// Later work on the stream finds them in [`received_ids`](Self::received_ids) and
    /// [`received`](Self::received), and may change the arguments.
    ///
    /// `ids` has `top_k` experts for each token, or -1 for none. Members may have different numbers of tokens,
    /// but their payloads have the same rows. If the last dispatch has had no combine, that is
    /// [skipped](Self::skip_combine).
    ///
    /// # Errors
    /// A [`Refusal`]. An id that names no expert fails the world.
    #[track_caller]
    pub fn dispatch(
        &mut self,
        stream: &PeStream,
        ids: &impl Addressable<i32>,
        payloads: &[Payload],
    ) -> Result<()> {
        self.send(stream, &ids.to_view(), payloads, Halves::Both)
    }

    /// The first half of a [`dispatch`](Self::dispatch), which waits for no member once the last round has ended.
    ///
    /// # Errors
    /// As for `dispatch`.
    #[track_caller]
    pub fn dispatch_send(
        &mut self,
        stream: &PeStream,
        ids: &impl Addressable<i32>,
        payloads: &[Payload],
    ) -> Result<()> {
        self.send(stream, &ids.to_view(), payloads, Halves::Send)
    }

    /// The second half of a [`dispatch`](Self::dispatch).
    ///
    /// # Errors
    /// [`Refusal::Order`]. A half that comes out of turn on the device fails the world.
    #[track_caller]
    pub fn dispatch_receive(&mut self, stream: &PeStream) -> Result<()> {
        self.meet(stream, self.last_dispatch("dispatch_receive")?.step(Halves::Receive))
    }

    fn admit(&self, ids: &View<i32>, payloads: &[Payload]) -> Result<Dispatched, Refusal> {
        let (top_k, max_tokens, count) =
            (self.config.top_k, self.config.max_tokens, payloads.len());
        let tokens = ids.len() / top_k;
        if ids.len() != tokens * top_k {
            let expected = format!("{top_k} for each token");
            return Err(Refusal::Length { what: "ids".into(), found: ids.len(), expected });
        }
        if tokens > max_tokens {
            return Err(Refusal::TooManyTokens { tokens, max_tokens });
        }
        if count > MOST_PAYLOADS {
            return Err(Refusal::TooManyPayloads { found: count, most: MOST_PAYLOADS });
        }
        self.check_fits(
            "payloads",
            payloads.iter().map(Payload::row_bytes).fold(0, usize::saturating_add),
        )?;
        let inbox = || {
            ("what the exchange has received", self.addresses(self.layout.ids..self.layout.answers))
        };
        check_apart((|| "ids".into(), addresses(ids)), inbox())?;

        for (index, payload) in payloads.iter().enumerate() {
            let (what, row_bytes) = (|| format!("payload {index}"), payload.row_bytes());
            if payload.rows.len() != tokens * row_bytes {
                let found = payload.rows.len() / payload.element_bytes;
                let expected = format!("{} for each of {tokens} tokens", payload.row_len);
                return Err(Refusal::Length { what: what(), found, expected });
            }
            check_apart((what, addresses(&payload.rows)), inbox())?;
        }

        let (mut placed, mut start, mut tiled_bytes) = (Payloads::default(), 0, 0);
        for index in 0..MOST_PAYLOADS {
            let row_bytes = payloads.get(index).map_or(0, Payload::row_bytes);
            placed.row_bytes[index] = row_bytes as u64;
            (placed.starts[index], placed.firsts[index]) = (start as u64, tiled_bytes as u64);
            start += (self.slots() * row_bytes).next_multiple_of(ALIGNMENT);
            tiled_bytes += row_bytes.next_multiple_of(TILE);
        }
        Ok(Dispatched { tokens, payloads: placed, count })
    }

    #[track_caller]
    fn send(
        &mut self,
        stream: &PeStream,
        ids: &View<i32>,
        payloads: &[Payload],
        halves: Halves,
    ) -> Result<()> {
        /// How many ids of slots with no token are worth a block.
        const IDS_IN_A_BLOCK: usize = 4096;
        let dispatched = match self.admit(ids, payloads) {
            Ok(dispatched) => dispatched,
            Err(refusal) => return self.refuse(stream, refusal.into()),
        };
        if self.is_round_open {
            self.skip_combine(stream)?;
        }
        let chunks =
            payloads.iter().map(|payload| payload.row_bytes().next_multiple_of(TILE) / CHUNK).sum();
        let [(wide, whole), (narrow, halved)] = WIDTHS.map(|width| cover(chunks, DEPTH, width));
        // Each block's fence then costs less than another kernel would.
        let signals = !self.has_unmapped && dispatched.tokens * whole <= self.resident_blocks[1];
        let (threads, parts) = if signals { (wide, whole) } else { (narrow, halved) };
        let blocks =
            (dispatched.tokens * parts).max(self.received_ids().len().div_ceil(IDS_IN_A_BLOCK));
        let step = if signals { dispatched.step(halves) } else { Step::default() };

        let rows =
            |index: usize| payloads.get(index).map_or(&0_u64 as &dyn KernelArg, |it| &it.rows);
        let (tokens, parts) = (dispatched.tokens as u32, parts as u32);
        let arguments: [&dyn KernelArg; _] =
            [&step, &dispatched.payloads, &tokens, &parts, ids, rows(0), rows(1), rows(2), rows(3)];
        // SAFETY: these are its parameters, and `admit` has checked each size against the memory.
        unsafe { self.launch(stream, &self.send_tokens, Grid::new(blocks, threads), &arguments) }?;
        (self.dispatched, self.is_round_open) = (Some(dispatched), true);
        if self.has_unmapped {
            stream.quiet()?;
        }
        if signals { Ok(()) } else { self.meet(stream, dispatched.step(halves)) }
    }
}
