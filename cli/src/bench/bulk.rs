//! The operations that move whole buffers: the nanoseconds of each, and what it must leave behind.

use std::ops::Range;

use anyshmem::{
    Addressable, Buffer, Element, Error, Numeric, Pe, PeStream, ReduceOp, Result, RmsNorm,
    SourceFor, TeamRank, View, bf16,
};

use super::timing::Timer;

pub const ROW_BYTES: usize = 7168 * size_of::<bf16>();
/// The elements that the host holds at a time.
const CHUNK: usize = 1 << 18;

pub trait Float: Element + Into<f32> {
    fn round(value: f32) -> Self;
}

impl Float for f32 {
    fn round(value: f32) -> Self {
        value
    }
}

impl Float for bf16 {
    fn round(value: f32) -> Self {
        Self::from_f32(value)
    }
}

/// Symmetric or ordinary memory.
pub trait Memory: Addressable<Self::Item> + SourceFor<Self> + Numeric + Sized {
    type Item: Float;

    fn zeros(pe: &Pe, len: usize) -> Result<Self>;
    fn part(&self, range: Range<usize>) -> Result<Self>;

    fn len_of(bytes: usize) -> usize {
        bytes / size_of::<Self::Item>()
    }

    fn filled(pe: &Pe, len: usize, value: impl Fn(usize) -> f32) -> Result<Self> {
        let memory = Self::zeros(pe, len)?;
        for chunk in chunks(len) {
            let values: Vec<_> = chunk.clone().map(|index| Float::round(value(index))).collect();
            pe.write(&memory.part(chunk)?, &values)?;
        }
        Ok(memory)
    }

    /// `tolerance` is a fraction of the expected value.
    fn check(
        &self,
        pe: &Pe,
        len: usize,
        tolerance: f32,
        expected: impl Fn(usize) -> f32,
    ) -> Result<()> {
        for chunk in chunks(len) {
            for (index, found) in chunk.clone().zip(pe.to_vec(&self.part(chunk)?)?) {
                let [found, expected] = [found, Float::round(expected(index))].map(Into::into);
                let error: f32 = found - expected;
                if error.is_nan() || error.abs() > tolerance * expected {
                    return Err(Error::other(format!(
                        "element {index} is {found}, not {expected}"
                    )));
                }
            }
        }
        Ok(())
    }
}

impl<T: Float> Memory for Buffer<T> {
    type Item = T;

    fn zeros(pe: &Pe, len: usize) -> Result<Self> {
        pe.alloc(len)
    }

    fn part(&self, range: Range<usize>) -> Result<Self> {
        self.slice(range)
    }
}

impl<T: Float> Memory for View<T> {
    type Item = T;

    fn zeros(pe: &Pe, len: usize) -> Result<Self> {
        pe.alloc_local(len)
    }

    fn part(&self, range: Range<usize>) -> Result<Self> {
        self.slice(range)
    }
}

fn chunks(len: usize) -> impl Iterator<Item = Range<usize>> {
    (0..len).step_by(CHUNK).map(move |start| start..len.min(start + CHUNK))
}

/// Element `index` of PE `rank`'s source: a scattered whole number from 1 to 16, so that sums are exact
/// in any order and no result is zero.
fn input(rank: usize, index: usize) -> f32 {
    (((index as u32 ^ (rank as u32).wrapping_mul(0x632b_e5ab)).wrapping_mul(0x9e37_79b1) >> 28) + 1)
        as f32
}

fn sum(pe: &Pe, index: usize) -> f32 {
    (0..pe.n_pes()).map(|rank| input(rank, index)).sum()
}

fn measure<M: Memory>(
    timer: &Timer,
    [dst_len, src_len]: [usize; 2],
    queue: impl Fn(&PeStream, &M, &M) -> Result<()>,
    expected: impl Fn(usize) -> f32,
) -> Result<f64> {
    let pe = timer.pe;
    let dst = M::zeros(pe, dst_len)?;
    let src = M::filled(pe, src_len, |index| input(pe.rank(), index))?;
    let (nanoseconds, _) = timer.on_stream(|stream| queue(stream, &dst, &src))?;
    dst.check(pe, dst_len, 0.0, expected).map(|()| nanoseconds)
}

pub fn put(timer: &Timer, bytes: usize) -> Result<f64> {
    let rank = timer.pe.rank();
    measure::<Buffer<f32>>(
        timer,
        [bytes / size_of::<f32>(); 2],
        |stream, dst, src| if rank == 0 { stream.put(dst, src, 1) } else { Ok(()) },
        |index| if rank == 1 { input(0, index) } else { 0.0 },
    )
}

pub fn copy<M: Memory>(timer @ Timer { pe, .. }: &Timer, bytes: usize) -> Result<f64> {
    measure::<M>(
        timer,
        [M::len_of(bytes); 2],
        |stream, dst, src| stream.copy(dst, src),
        |index| input(pe.rank(), index),
    )
}

pub fn all_reduce<M: Memory>(timer @ Timer { pe, .. }: &Timer, bytes: usize) -> Result<f64> {
    measure::<M>(
        timer,
        [M::len_of(bytes); 2],
        |stream, dst, src| stream.all_reduce(pe.world(), dst, src, ReduceOp::Sum),
        |index| sum(pe, index),
    )
}

pub fn all_to_all<M: Memory>(timer @ Timer { pe, .. }: &Timer, bytes: usize) -> Result<f64> {
    let part = M::len_of(bytes) / pe.n_pes();
    measure::<M>(
        timer,
        [M::len_of(bytes); 2],
        |stream, dst, src| stream.all_to_all(pe.world(), dst, src),
        |index| input(index / part, pe.rank() * part + index % part),
    )
}

pub fn all_gather<M: Memory>(timer @ Timer { pe, .. }: &Timer, bytes: usize) -> Result<f64> {
    let len = M::len_of(bytes);
    measure::<M>(
        timer,
        [len.saturating_mul(pe.n_pes()), len],
        |stream, dst, src| stream.all_gather(pe.world(), dst, src),
        |index| input(index / len, index % len),
    )
}

pub fn reduce_scatter<M: Memory>(timer @ Timer { pe, .. }: &Timer, bytes: usize) -> Result<f64> {
    let part = M::len_of(bytes) / pe.n_pes();
    measure::<M>(
        timer,
        [part, M::len_of(bytes)],
        |stream, dst, src| stream.reduce_scatter(pe.world(), dst, src, ReduceOp::Sum),
        |index| sum(pe, pe.rank() * part + index),
    )
}

pub fn broadcast<M: Memory>(timer @ Timer { pe, .. }: &Timer, bytes: usize) -> Result<f64> {
    measure::<M>(
        timer,
        [M::len_of(bytes); 2],
        |stream, dst, src| stream.broadcast(pe.world(), dst, src, TeamRank(0)),
        |index| input(0, index),
    )
}

pub fn all_reduce_rms_norm<M: Memory>(
    timer @ Timer { pe, stream, .. }: &Timer,
    bytes: usize,
) -> Result<f64> {
    let (len, row) = (M::len_of(bytes), M::len_of(bytes.min(ROW_BYTES)));
    let first_residual = |index| input(pe.n_pes(), index);
    let weight = |index| input(pe.n_pes() + 1, index % row);
    let (dst, src) = (M::zeros(pe, len)?, M::filled(pe, len, |index| input(pe.rank(), index))?);
    let (residual, weights) = (M::filled(pe, len, first_residual)?, M::filled(pe, row, weight)?);
    let norm = || RmsNorm::new(&residual, &weights).eps(0.0);
    let queue = |stream: &PeStream| stream.all_reduce_rms_norm(pe.world(), &dst, &src, norm());

    // Every call adds to the residual, so the first is the one to check.
    queue(stream).and_then(|()| stream.synchronize())?;
    let round = |value| M::Item::round(value).into();
    let x = |index| -> f32 { round(round(sum(pe, index)) + first_residual(index)) };
    residual.check(pe, len, 0.0, x)?;
    let squares = |first| (first..first + row).map(|index| x(index).powi(2)).sum::<f32>();
    let rms: Vec<_> =
        (0..len).step_by(row).map(|first| (squares(first) / row as f32).sqrt()).collect();
    dst.check(pe, len, 1.0 / 128.0, |index| x(index) / rms[index / row] * weight(index))?;
    timer.on_stream(queue).map(|timed| timed.0)
}
