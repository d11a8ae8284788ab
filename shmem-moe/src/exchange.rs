//! An exchange's memory and kernels, and the signals that its halves share.

use std::ops::Range;

use shmem_api::{
    Buffer, Error, Grid, Kernel, KernelArg, Pe, PeStream, PeTeam, Pod, ReduceOp, Result, Shmem,
    View,
};

use crate::combine::Answered;
use crate::config::ALIGNMENT;
use crate::dispatch::Dispatched;
use crate::kernels::{self, Layout, MOST_THREADS, Member, REFUSED, Source, Step, WIDTHS};
use crate::{Answer, Config, Refusal};

/// One member's part in the rounds of a team. [The crate's page](crate) has an example.
///
/// Members make the same calls in the same order. A round is a dispatch and then a combine, each whole
/// or as a send half and a receive half. Calls only queue work, and all can be captured. Use one
/// stream, or order the streams with events.
///
/// A member that refuses a call's arguments still takes part. If all refuse, nothing has changed, and
/// otherwise the world fails.
#[derive(Debug)]
pub struct Exchange {
    pub(crate) config: Config,
    pub(crate) ranks: usize,
    pub(crate) layout: Layout,
    /// Its first parts hold addresses, and so are never lent out.
    memory: Buffer<u8>,
    ids: Buffer<i32>,
    pub(crate) has_unmapped: bool,
    meet: Kernel,
    pub(crate) send_tokens: Kernel,
    pub(crate) copy_answers: Kernel,
    pub(crate) sum_answers: Vec<Kernel>,
    /// How many of a combine's blocks of each of the [`WIDTHS`] fit on this member's part of the GPU.
    pub(crate) resident_blocks: [usize; 2],
    pub(crate) dispatched: Option<Dispatched>,
    pub(crate) answered: Option<Answered>,
    /// Whether the last call that was queued, or captured, left a round without its combine.
    pub(crate) is_round_open: bool,
}

/// Which halves of a dispatch or a combine a call makes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Halves {
    Send,
    Receive,
    Both,
}

/// With the number of its send half.
#[derive(Clone, Copy)]
pub(crate) enum Direction {
    Dispatch = 0,
    Combine = 2,
}

impl Step {
    pub fn new(direction: Direction, halves: Halves, signature: u64) -> Self {
        let (signals, waits) =
            (u64::from(halves != Halves::Receive), (halves != Halves::Send).into());
        Self { half: direction as u64 + 1 - signals, signals, waits, signature }
    }
}

impl Exchange {
    /// How many payloads a token can have, beside its ids.
    pub const MOST_PAYLOADS: usize = kernels::MOST_PAYLOADS;

    /// Allocates an exchange for `team`, and compiles its kernels.
    ///
    /// Collective over the world, as any allocation is: each PE passes its own team of one split.
    ///
    /// # Errors
    /// A [`Refusal`], on all PEs, or those of [`Pe::alloc`] and [`Pe::compile`].
    #[track_caller]
    pub fn new(pe: &Pe<impl Shmem>, team: &PeTeam, config: Config) -> Result<Self> {
        Self::from_edited_source(pe, team, config, |_| {})
    }

    #[track_caller]
    pub(crate) fn from_edited_source(
        pe: &Pe<impl Shmem>,
        team: &PeTeam,
        config: Config,
        edit: impl FnOnce(&mut String),
    ) -> Result<Self> {
        config.agree(pe, team)?;
        let (rank, ranks) = (team.rank().0, team.size());
        let is_unmapped = |&member: &usize| pe.shared().rank_of(member).is_none();
        let has_unmapped = team.members().iter().any(is_unmapped);
        let (layout, bytes) = config.layout(rank, ranks, has_unmapped);
        let mut bytes = [bytes as u64];
        pe.all_reduce(pe.world(), &mut bytes, ReduceOp::Max)?;
        let memory = pe.alloc_aligned::<u8>(bytes[0] as usize, ALIGNMENT)?;

        let mut members = Vec::with_capacity(ranks);
        for member in team.members() {
            let theirs = pe.peer_ptr(&memory, *member)?.filter(|_| !is_unmapped(member));
            members.push(Member {
                memory: theirs.map_or(0, |at| at.expose_provenance() as u64),
                pe: *member as u64,
            });
        }
        pe.write(&part(&memory, layout.members, ranks)?, &members)?;

        let mut source = Source::exchange(ranks, config.top_k, has_unmapped);
        edit(&mut source.text);
        let (module, sum_answers) = source.compile(pe)?;
        let mut resident_blocks = [usize::MAX; 2];
        for (least, threads) in resident_blocks.iter_mut().zip(WIDTHS) {
            for kernel in &sum_answers {
                *least = kernel.resident_blocks(threads, 0)?.min(*least);
            }
        }
        Ok(Self {
            config,
            ranks,
            layout,
            ids: part(&memory, layout.ids, ranks * config.max_tokens * config.top_k)?,
            memory,
            has_unmapped,
            meet: module.kernel("meet")?,
            send_tokens: module.kernel("send_tokens")?,
            copy_answers: module.kernel("copy_answers")?,
            sum_answers,
            resident_blocks,
            dispatched: None,
            answered: None,
            is_round_open: false,
        })
    }

    /// Its sizes.
    pub fn config(&self) -> Config {
        self.config
    }

    /// This member's experts.
    pub fn local_experts(&self) -> Range<usize> {
        self.config.experts_of(self.layout.rank as usize, self.ranks)
    }

    /// How many tokens can arrive. Token `t` of the member with rank `r` has slot `r * max_tokens + t`.
    pub fn slots(&self) -> usize {
        self.ranks * self.config.max_tokens
    }

    /// How much of the symmetric heap it takes.
    pub fn bytes(&self) -> usize {
        self.memory.len()
    }

    /// `top_k` ids for each slot, from a dispatch until its combine. Each is one of this member's experts, in
    /// the place that it had among the token's ids, or -1. A slot with no token has only -1.
    pub fn received_ids(&self) -> &Buffer<i32> {
        &self.ids
    }

    /// A row for each slot, of the payload with this index, from a dispatch until its combine. A slot with
    /// no token holds anything.
    ///
    /// # Errors
    /// [`Refusal::Order`], [`Error::OutOfBounds`] if the last dispatch had no such payload, or those of
    /// [`Buffer::cast`].
    pub fn received<T: Pod>(&self, payload: usize) -> Result<Buffer<T>> {
        let Dispatched { payloads, count, .. } = self.last_dispatch("received")?;
        if payload >= count {
            return Err(Error::OutOfBounds {
                start: payload,
                end: payload.saturating_add(1),
                len: count,
            });
        }
        let bytes = self.slots() * payloads.row_bytes[payload] as usize;
        part::<u8>(&self.memory, self.layout.inbox + payloads.starts[payload], bytes)?.cast()
    }

    /// A row of `row_len` for each slot, from where a combine needs no copy. It may be written between a
    /// dispatch and its combine.
    ///
    /// # Errors
    /// [`Refusal::TooLarge`].
    pub fn answers<T: Answer>(&self, row_len: usize) -> Result<Buffer<T>> {
        self.check_fits("answer", row_len.saturating_mul(size_of::<T>()))?;
        part(&self.memory, self.layout.answers, self.slots() * row_len)
    }

    /// Takes part in a dispatch or a combine whose arguments the caller has refused, as a binding to another
    /// language may, so that no member takes the next call for this one.
    ///
    /// # Errors
    /// Always: `error`, unless the world has ended.
    #[track_caller]
    pub fn refuse<T>(&self, stream: &PeStream, error: Error) -> Result<T> {
        self.meet(stream, Step::new(Direction::Dispatch, Halves::Both, REFUSED))?;
        // Nothing that the members send back shows that the signal has landed before the next.
        stream.quiet()?;
        Err(error)
    }

    pub(crate) fn last_dispatch(&self, call: &'static str) -> Result<Dispatched, Refusal> {
        self.dispatched.ok_or(Refusal::Order { call, needed: "a dispatch" })
    }

    pub(crate) fn check_fits(&self, what: &'static str, bytes: usize) -> Result<(), Refusal> {
        let token_bytes = self.config.token_bytes;
        if bytes > token_bytes {
            Err(Refusal::TooLarge { what, bytes, token_bytes })
        } else {
            Ok(())
        }
    }

    /// The addresses of some of its memory.
    pub(crate) fn addresses(&self, offsets: Range<u64>) -> Range<usize> {
        let start = addresses(&self.memory.as_view()).start;
        start + offsets.start as usize..start + offsets.end as usize
    }

    #[track_caller]
    pub(crate) fn meet(&self, stream: &PeStream, step: Step) -> Result<()> {
        let threads = if self.has_unmapped { MOST_THREADS } else { self.ranks.min(MOST_THREADS) };
        // SAFETY: that is its parameter, and it touches only the exchange's memory.
        unsafe { self.launch(stream, &self.meet, Grid::new(1, threads), &[&step]) }
    }

    /// # Safety
    /// As for [`PeStream::launch`], with the layout and the memory before `arguments`.
    #[track_caller]
    pub(crate) unsafe fn launch(
        &self,
        stream: &PeStream,
        kernel: &Kernel,
        grid: Grid,
        arguments: &[&dyn KernelArg],
    ) -> Result<()> {
        let all = [&[&self.layout as &dyn KernelArg, &self.memory], arguments].concat();
        // SAFETY: the caller's promise is the same.
        unsafe { stream.launch(kernel, grid.early(), &all) }
    }
}

fn part<T: Pod>(memory: &Buffer<u8>, start: u64, len: usize) -> Result<Buffer<T>> {
    memory.slice(start as usize..start as usize + len * size_of::<T>())?.cast()
}

pub(crate) fn addresses<T: Pod>(view: &View<T>) -> Range<usize> {
    let start = view.as_ptr().map_or(0, <*mut T>::addr);
    start..start + view.len() * size_of::<T>()
}

pub(crate) fn check_apart(
    (what, one): (impl FnOnce() -> String, Range<usize>),
    (other, range): (&'static str, Range<usize>),
) -> Result<(), Refusal> {
    let overlaps = one.start.max(range.start) < one.end.min(range.end);
    if overlaps { Err(Refusal::Overlap { what: what(), other }) } else { Ok(()) }
}

/// The length of each row, if `len` elements are that many.
pub(crate) fn row_len(what: &str, len: usize, rows: usize, of: &str) -> Result<usize, Refusal> {
    if len.is_multiple_of(rows) {
        return Ok(len.checked_div(rows).unwrap_or(0));
    }
    let expected = format!("a row for each of {rows} {of}");
    Err(Refusal::Length { what: what.into(), found: len, expected })
}
