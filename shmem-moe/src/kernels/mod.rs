//! The kernels' source, and what the host shares with it.

use bytemuck::{Pod, Zeroable};
use shmem_api::{Element, Kernel, Module, Pe, Result, Shmem, bf16, f16};

pub(crate) const MOST_PAYLOADS: usize = 4;
pub(crate) const MOST_THREADS: usize = 256;
/// The most threads of a wide block, and of a narrow one.
pub(crate) const WIDTHS: [usize; 2] = [MOST_THREADS, MOST_THREADS / 2];
/// The most that a thread moves by one access.
pub(crate) const CHUNK: usize = 16;
/// How many chunks of a row a thread has in flight.
pub(crate) const DEPTH: usize = 4;
/// What 32 threads have in flight.
pub(crate) const TILE: usize = 32 * DEPTH * CHUNK;
/// Those below a position, in a signal or a ticket.
const LOW_BITS: usize = 24;
/// A call's signature is below this prime, and the two from it on stand for no call.
const SIGNATURES: u64 = (1 << LOW_BITS) - 3;
pub(crate) const SKIPPED: u64 = SIGNATURES;
pub(crate) const REFUSED: u64 = SIGNATURES + 1;

/// Sizes that the members must agree on, in few enough bits for a signal.
pub(crate) fn signature(sizes: impl IntoIterator<Item = u64>) -> u64 {
    sizes.into_iter().fold(0, |hash, size| (hash * 1_000_003 + size) % SIGNATURES)
}

/// Structs whose C++ form is made from the Rust one.
macro_rules! shared_structs {
    ($($(#[$doc:meta])* $name:ident { $($(#[$field_doc:meta])* $field:ident: $ty:ty),* $(,)? })*) => {
        $(
            $(#[$doc])*
            #[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
            #[repr(C)]
            pub(crate) struct $name { $($(#[$field_doc])* pub $field: $ty),* }
        )*
        const STRUCTS: &str = concat!($(
            "struct ", stringify!($name), " {", $(" ", stringify!($ty), " ", stringify!($field), ";",)* " };\n",
        )*);
    };
}

type EachPayload = [u64; MOST_PAYLOADS];

shared_structs! {
    /// Where an exchange's parts lie in its allocation, and its sizes.
    Layout {
        members: u64, state: u64, signals: u64, routes: u64, ids: u64, inbox: u64, answers: u64, staging: u64,
        rank: u64, experts: u64, max_tokens: u64,
    }
    Member {
        /// Its copy of the allocation, or zero if that is not mapped.
        memory: u64,
        pe: u64,
    }
    /// It lives on the device, so that graphs can replay.
    State {
        /// How many halves have begun, above a count of the blocks that have begun the next.
        tickets: u64,
        /// How many rounds have ended.
        ended: u64,
        /// Of the last dispatch.
        tokens: u64,
        /// How many blocks of a dispatch have ended.
        senders: u64,
    }
    /// A kernel's part in the signals. It makes `half`, and if it both signals and waits the next one too.
    Step { half: u64, signals: u64, waits: u64, signature: u64 }
    /// How a combine's rows are shared among its blocks.
    Parts { tokens: u32, of_a_token: u32, part_bytes: u32, row_bytes: u32 }
    Payloads {
        row_bytes: EachPayload,
        /// In the inbox.
        starts: EachPayload,
        /// In a token whose payloads are padded to whole tiles.
        firsts: EachPayload,
    }
}

/// What answers can be: `f16`, `bf16`, `f32` or `f64`. The first three are summed in `f32`. This trait is sealed.
pub trait Answer: Element + sealed::Indexed {}

mod sealed {
    pub trait Indexed {
        /// Its place in `ANSWER_TYPES`.
        const INDEX: usize;
    }
}

macro_rules! answers {
    ($($index:literal $rust:ty: $cpp:literal),*) => {
        const ANSWER_TYPES: [&str; 4] = [$($cpp),*];
        $(impl Answer for $rust {} impl sealed::Indexed for $rust { const INDEX: usize = $index; })*
    };
}
answers!(0 f16: "anyshmem::f16", 1 bf16: "anyshmem::bf16", 2 f32: "float", 3 f64: "double");

/// A source, for one size of team and one top-k. It is public for the checks that compile it for each vendor.
#[derive(Clone, Debug)]
pub struct Source {
    /// For the compiler's log.
    pub name: &'static str,
    /// CUDA C++.
    pub text: String,
    /// A template's instance for each type of answer.
    pub typed_kernels: [String; 4],
}

/// How many members' answers a thread loads at once, and how many chunks of each.
pub(crate) fn answers_in_flight(ranks: usize, top_k: usize) -> (usize, usize) {
    const LOADS: usize = 8;
    let at_once = match (ranks, top_k) {
        (..=LOADS, _) => ranks,
        (_, ..=LOADS) => top_k,
        // The sums then take registers too.
        _ => return (LOADS / 2, 1),
    };
    (at_once, (LOADS / at_once).min(DEPTH))
}

impl Source {
    /// Dispatch and combine.
    pub fn exchange(ranks: usize, top_k: usize, has_unmapped: bool) -> Self {
        let (answer_ranks, answer_depth) = answers_in_flight(ranks, top_k);
        let most_answers = if answer_ranks == ranks { ranks } else { ranks.min(top_k) };
        let start = format!(
            "typedef uint32_t u32; typedef uint64_t u64, EachPayload[{MOST_PAYLOADS}];\n{STRUCTS}\
             constexpr int RANKS = {ranks}, MOST_PAYLOADS = {MOST_PAYLOADS}, HAS_UNMAPPED = {has_unmapped},\n\
             MOST_ANSWERS = {most_answers}, ANSWER_RANKS = {answer_ranks}, ANSWER_DEPTH = {answer_depth}, LOW_BITS = {LOW_BITS};\n\
             constexpr u64 REFUSED = {REFUSED}, SKIPPED = {SKIPPED};\n"
        );
        Self::new("exchange.cu", top_k, &start, include_str!("exchange.cu"), "sum_answers")
    }

    /// The order of experts.
    pub fn groups(top_k: usize) -> Self {
        Self::new("groups.cu", top_k, "", include_str!("groups.cu"), "weigh_rows")
    }

    fn new(name: &'static str, top_k: usize, start: &str, body: &str, template: &str) -> Self {
        let rows = include_str!("rows.cuh");
        let text = format!(
            "constexpr int TOP_K = {top_k}, DEPTH = {DEPTH}, MOST_THREADS = {MOST_THREADS};\n\
             {rows}{start}#line 1\n{body}"
        );
        Self { name, text, typed_kernels: ANSWER_TYPES.map(|it| format!("{template}<{it}>")) }
    }

    /// Gives the module, and the template's kernels by their type's index.
    pub(crate) fn compile(&self, pe: &Pe<impl Shmem>) -> Result<(Module, Vec<Kernel>)> {
        let names = self.typed_kernels.each_ref().map(String::as_str);
        // SAFETY: the source is ours, and runs nothing on loading.
        let module = unsafe { pe.compile_named(self.name, &self.text, &[], &names) }?;
        let typed = names.iter().map(|name| module.kernel(name)).collect::<Result<_>>()?;
        Ok((module, typed))
    }
}

/// The threads for a row of `chunks`, of which each moves `depth` at once, and how many such blocks cover it.
pub(crate) fn cover(chunks: usize, depth: usize, most_threads: usize) -> (usize, usize) {
    const WARP: usize = 32;
    let parts = chunks.div_ceil(depth * most_threads).max(1);
    (chunks.div_ceil(parts * depth).max(1).next_multiple_of(WARP), parts)
}
