//! Summing the experts' answers where their tokens came from.

use shmem_api::{Addressable, DType, Grid, KernelArg, PeStream, Result, View};

use crate::exchange::{Direction, Halves, addresses, check_apart, row_len};
use crate::kernels::{
    CHUNK, DEPTH, MOST_THREADS, Parts, SKIPPED, Step, WIDTHS, answers_in_flight, cover, signature,
};
use crate::{Answer, Exchange, Refusal};

/// What the host knows of a combine.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Answered {
    tokens: usize,
    row_len: usize,
    dtype: DType,
}

impl Answered {
    fn step(&self, halves: Halves) -> Step {
        Step::new(Direction::Combine, halves, signature([self.row_len as u64, self.dtype as u64]))
    }
}

/// Combine.
impl Exchange {
    /// Gives each token of the last dispatch, in its row of `out`, the sum of its answers from the members that
    /// it went to. The sum is in rank order and rounds once, so it has the same bits in every run and on every
    /// backend. A token with no expert gets zeros.
    ///
    /// `answers` has a row for each slot, in any memory. Unless that is [`answers`](Self::answers), the slots
    /// with a token are copied there first. Members have rows of the same length and type.
    ///
    /// # Errors
    /// A [`Refusal`].
    #[track_caller]
    pub fn combine<T: Answer>(
        &mut self,
        stream: &PeStream,
        out: &impl Addressable<T>,
        answers: &impl Addressable<T>,
    ) -> Result<()> {
        let (out, answers) = (out.to_view(), answers.to_view());
        let admitted = self.admit_answers(&answers).and_then(|it| self.admit_out(&out, it));
        let answered = self.offer(stream, &answers, admitted)?;
        self.sum(stream, &out, answered, Halves::Both)
    }

    /// The first half of a [`combine`](Self::combine), which waits for no member.
    ///
    /// # Errors
    /// As for `combine`.
    #[track_caller]
    pub fn combine_send<T: Answer>(
        &mut self,
        stream: &PeStream,
        answers: &impl Addressable<T>,
    ) -> Result<()> {
        let answers = answers.to_view();
        let answered = self.offer(stream, &answers, self.admit_answers(&answers))?;
        self.meet(stream, answered.step(Halves::Send))
    }

    /// The second half of a [`combine`](Self::combine).
    ///
    /// # Errors
    /// A [`Refusal`], after which it can be called again. A half that comes out of turn on the device fails
    /// the world.
    #[track_caller]
    pub fn combine_receive<T: Answer>(
        &mut self,
        stream: &PeStream,
        out: &impl Addressable<T>,
    ) -> Result<()> {
        let unsent = Refusal::Order { call: "combine_receive", needed: "a combine_send" };
        let out = out.to_view();
        self.sum(stream, &out, self.admit_out(&out, self.answered.ok_or(unsent)?)?, Halves::Receive)
    }

    /// Ends the round of the last dispatch with no answers, on all members, unless it has ended. A graph
    /// with a dispatch and no combine needs this to be replayed again.
    ///
    /// # Errors
    /// A fatal error.
    #[track_caller]
    pub fn skip_combine(&mut self, stream: &PeStream) -> Result<()> {
        self.meet(stream, Step::new(Direction::Combine, Halves::Both, SKIPPED))?;
        self.is_round_open = false;
        Ok(())
    }

    fn is_in_place<T: Answer>(&self, answers: &View<T>) -> bool {
        addresses(answers).start == self.addresses(self.layout.answers..self.layout.staging).start
    }

    fn admit_answers<T: Answer>(&self, answers: &View<T>) -> Result<Answered, Refusal> {
        let tokens = self.last_dispatch("a combine")?.tokens;
        let row_len = row_len("answers", answers.len(), self.slots(), "slots")?;
        self.check_fits("answer", row_len * size_of::<T>())?;
        if !self.is_in_place(answers) {
            let own = self.addresses(self.layout.answers..self.layout.staging);
            check_apart((|| "answers".into(), addresses(answers)), ("the exchange's own", own))?;
        }
        Ok(Answered { tokens, row_len, dtype: T::DTYPE })
    }

    fn admit_out<T: Answer>(&self, out: &View<T>, answered: Answered) -> Result<Answered, Refusal> {
        let Answered { tokens, row_len, dtype } = answered;
        if T::DTYPE != dtype {
            return Err(Refusal::ElementType { found: T::DTYPE, expected: dtype });
        }
        if out.len() != tokens * row_len {
            let expected = format!("{row_len} for each of the {tokens} tokens of the dispatch");
            return Err(Refusal::Length { what: "out".into(), found: out.len(), expected });
        }
        let whole = self.addresses(0..self.bytes() as u64);
        check_apart((|| "out".into(), addresses(out)), ("the exchange's memory", whole))?;
        Ok(answered)
    }

    /// Brings the answers to where the members read them.
    #[track_caller]
    fn offer<T: Answer>(
        &mut self,
        stream: &PeStream,
        answers: &View<T>,
        admitted: Result<Answered, Refusal>,
    ) -> Result<Answered> {
        let answered = match admitted {
            Ok(answered) => answered,
            Err(refusal) => return self.refuse(stream, refusal.into()),
        };
        if !self.is_in_place(answers) {
            let row_bytes = answered.row_len * size_of::<T>();
            let (threads, _) = cover(row_bytes.div_ceil(CHUNK), DEPTH, MOST_THREADS);
            let grid = Grid::new(self.slots(), threads);
            // SAFETY: these are its parameters, and both sides have such a row for each slot.
            unsafe {
                self.launch(stream, &self.copy_answers, grid, &[answers, &(row_bytes as u64)])
            }?;
        }
        (self.answered, self.is_round_open) = (Some(answered), false);
        Ok(answered)
    }

    #[track_caller]
    fn sum<T: Answer>(
        &self,
        stream: &PeStream,
        out: &View<T>,
        answered: Answered,
        halves: Halves,
    ) -> Result<()> {
        /// More would keep other streams from the GPU while a member is late.
        const MOST_WAITING_BLOCKS: usize = 128;
        /// With fewer tokens than this, blocks share each.
        const ENOUGH_BLOCKS: usize = 32;
        let (tokens, row_bytes) = (answered.tokens, answered.row_len * size_of::<T>());
        let (chunks, (_, depth)) =
            (row_bytes.div_ceil(CHUNK), answers_in_flight(self.ranks, self.config.top_k));
        let mut sizes = WIDTHS.into_iter().zip(self.resident_blocks);
        let waiting = sizes.find(|&(_, resident)| tokens <= resident.min(MOST_WAITING_BLOCKS));
        let (width, resident) = waiting.unwrap_or((MOST_THREADS, 1));
        let (threads, _) = cover(chunks, depth, width);
        let most_parts = (resident.min(ENOUGH_BLOCKS) / tokens.max(1)).max(1);
        let part_bytes = chunks.div_ceil(most_parts).max(1).next_multiple_of(threads) * CHUNK;
        let of_a_token = row_bytes.div_ceil(part_bytes).max(1);

        let mut step = answered.step(halves);
        if waiting.is_none() {
            self.meet(stream, std::mem::take(&mut step))?;
        }
        let grid = Grid::new((tokens * of_a_token).max(1), threads);
        let [tokens, of_a_token, part_bytes, row_bytes] =
            [tokens, of_a_token, part_bytes, row_bytes].map(|it| it as u32);
        let arguments: [&dyn KernelArg; _] =
            [&step, &Parts { tokens, of_a_token, part_bytes, row_bytes }, out];
        // SAFETY: these are its parameters, and `out` and the exchange have such a row for each token.
        unsafe { self.launch(stream, &self.sum_answers[T::INDEX], grid, &arguments) }
    }
}
