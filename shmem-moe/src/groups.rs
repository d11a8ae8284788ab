//! What has arrived, in order of expert.

use shmem_api::{
    Addressable, Buffer, Grid, Kernel, KernelArg, Pe, PeStream, Pod, Result, Shmem, View,
};

use crate::exchange::{addresses, check_apart, row_len};
use crate::kernels::{CHUNK, DEPTH, MOST_THREADS, Source, cover};
use crate::{Answer, Exchange, Refusal};

/// Puts an exchange's tokens in order of expert, for a grouped matrix product, and its results back.
///
/// A *choice* is one id of one slot, and has the number `slot * top_k + k`. In order of expert there is a row for
/// each choice of one of this member's experts, and those of one expert are in order of number. Calls only queue
/// work, and all can be captured. The `moe` example uses them all.
#[derive(Debug)]
pub struct Groups {
    ids: Buffer<i32>,
    slots: usize,
    first_expert: usize,
    counts: View<i32>,
    total: View<i32>,
    choices: View<i32>,
    /// The row of each choice, or -1.
    places: View<i32>,
    sort: Kernel,
    gather: Kernel,
    weigh: Vec<Kernel>,
}

impl Groups {
    /// Not collective.
    ///
    /// # Errors
    /// Those of [`Pe::alloc_local`] and [`Pe::compile`].
    #[track_caller]
    pub fn new(pe: &Pe<impl Shmem>, exchange: &Exchange) -> Result<Self> {
        let (ids, experts) = (exchange.received_ids().clone(), exchange.local_experts());
        let (module, weigh) = Source::groups(exchange.config().top_k).compile(pe)?;
        // The sort writes the total behind the counts.
        let counts = pe.alloc_local(experts.len() + 1)?;
        Ok(Self {
            slots: exchange.slots(),
            first_expert: experts.start,
            total: counts.slice(experts.len()..)?,
            counts: counts.slice(..experts.len())?,
            choices: pe.alloc_local(ids.len())?,
            places: pe.alloc_local(ids.len())?,
            ids,
            sort: module.kernel("sort_choices")?,
            gather: module.kernel("gather_rows")?,
            weigh,
        })
    }

    /// How many rows each of this member's experts has, after a [`sort`](Self::sort).
    pub fn counts(&self) -> &View<i32> {
        &self.counts
    }

    /// The choice of each row, and after the last row -1. Its length is the most rows that there can be.
    pub fn choices(&self) -> &View<i32> {
        &self.choices
    }

    /// Finds the order of what the last dispatch has brought. Call it before that one's combine.
    ///
    /// # Errors
    /// [`Error::OtherWorld`](shmem_api::Error::OtherWorld), or a fatal error.
    #[track_caller]
    pub fn sort(&self, stream: &PeStream) -> Result<()> {
        let Self { ids, counts, choices, places, .. } = self;
        let (count, first_expert) = (ids.len() as u32, self.first_expert as u32);
        let grid = Grid::new(counts.len() + 1, cover(ids.len(), DEPTH, MOST_THREADS).0);
        // SAFETY: these are its parameters, with a count for each block and the rest for each choice.
        unsafe {
            stream.launch(&self.sort, grid, &[ids, &count, &first_expert, counts, choices, places])
        }
    }

    /// Copies each row's slot of `src`, such as a received payload, to `dst`. Later rows of `dst` stay as they are.
    ///
    /// # Errors
    /// A [`Refusal`]. Too few rows in `dst` fail the world.
    #[track_caller]
    pub fn gather<T: Pod>(
        &self,
        stream: &PeStream,
        dst: &impl Addressable<T>,
        src: &impl Addressable<T>,
    ) -> Result<()> {
        const MOST_BLOCKS: usize = 4096;
        let (dst, src) = (dst.to_view(), src.to_view());
        let (rows, row_bytes, threads) = self.admit(("dst", &dst), ("src", &src))?;
        let grid = Grid::new((rows as usize).clamp(1, MOST_BLOCKS), threads);
        let arguments: [&dyn KernelArg; _] =
            [&dst, &rows, &src, &(self.slots as u32), &row_bytes, &self.choices, &self.total];
        // SAFETY: these are its parameters, and it keeps each index within these sizes.
        unsafe { stream.launch(&self.gather, grid, &arguments) }
    }

    /// Makes each slot's row of `answers` from the rows of `results`, which are in order of expert: it is their
    /// sum, each times its choice's element of `weights`. A slot with no token stays as it is.
    ///
    /// # Errors
    /// A [`Refusal`]. Too few rows in `results` fail the world.
    #[track_caller]
    pub fn scatter<T: Answer>(
        &self,
        stream: &PeStream,
        answers: &impl Addressable<T>,
        results: &impl Addressable<T>,
        weights: &impl Addressable<f32>,
    ) -> Result<()> {
        let (answers, results, weights) = (answers.to_view(), results.to_view(), weights.to_view());
        let (rows, row_bytes, threads) =
            self.admit(("results", &results), ("answers", &answers))?;
        if weights.len() != self.ids.len() {
            let expected = format!("one for each of {} choices", self.ids.len());
            return Err(
                Refusal::Length { what: "weights".into(), found: weights.len(), expected }.into()
            );
        }
        check_apart((|| "weights".into(), addresses(&weights)), ("answers", addresses(&answers)))?;
        let arguments: [&dyn KernelArg; _] =
            [&answers, &results, &rows, &row_bytes, &self.places, &weights, &self.total];
        // SAFETY: these are its parameters, and it keeps each index within these sizes.
        unsafe { stream.launch(&self.weigh[T::INDEX], Grid::new(self.slots, threads), &arguments) }
    }

    /// Gives how many rows there are in order of expert, their bytes, and the threads for one.
    fn admit<T: Pod>(
        &self,
        (name, by_expert): (&'static str, &View<T>),
        (other, by_slot): (&'static str, &View<T>),
    ) -> Result<(u64, u64, usize), Refusal> {
        const MOST_ROW_BYTES: usize = 1 << 30;
        let row_len = row_len(other, by_slot.len(), self.slots, "slots")?;
        let (found, row_bytes) = (by_expert.len(), row_len * size_of::<T>());
        if !(1..=MOST_ROW_BYTES).contains(&row_bytes) {
            let expected = format!("1 byte to 1 GiB for each of {} slots", self.slots);
            return Err(Refusal::Length { what: other.into(), found: by_slot.len(), expected });
        }
        if !found.is_multiple_of(row_len) {
            let expected = format!("whole rows of {row_len}");
            return Err(Refusal::Length { what: name.into(), found, expected });
        }
        check_apart((|| name.into(), addresses(by_expert)), (other, addresses(by_slot)))?;
        let (threads, _) = cover(row_bytes.div_ceil(CHUNK), DEPTH, MOST_THREADS);
        Ok(((found / row_len) as u64, row_bytes as u64, threads))
    }
}
