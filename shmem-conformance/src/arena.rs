//! One buffer that holds the operands of many operations, with guard bytes between them, and the
//! host's image of what it must hold. A whole batch then costs one write and one read.

use std::ops::Range;

use fastrand::Rng;
use shmem_api::{Buffer, DType, Pod, Result, Shmem};

use crate::numbers::{bits_of, is_close, show};
use crate::tester::{Tester, mix};

/// The fewest guard elements on each side of an operand. Before its skew, an operand starts at a
/// multiple of this.
pub(crate) const GUARD: usize = 64;

/// The period of an arena's first contents in bytes, a prime.
const NOISE: usize = 4099;

/// How much is read back at a time.
const WINDOW: usize = 1 << 20;

/// Bytes that repeat without end.
pub(crate) struct Cycle(Vec<u8>);

impl Cycle {
    pub fn new(period: Vec<u8>) -> Self {
        Self(period)
    }

    fn fill(&self, mut out: &mut [u8], from: usize) {
        let mut next = &self.0[from % self.0.len()..];
        while !out.is_empty() {
            let (now, later) = out.split_at_mut(next.len().min(out.len()));
            now.copy_from_slice(&next[..now.len()]);
            (out, next) = (later, &self.0);
        }
    }

    pub fn to_vec(&self, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        self.fill(&mut bytes, 0);
        bytes
    }
}

/// Hands out an arena's elements.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Layout {
    end: usize,
}

impl Layout {
    /// `len` elements that begin `skew` past an aligned one.
    pub fn place(&mut self, len: usize, skew: usize) -> Range<usize> {
        let start = self.len().next_multiple_of(GUARD) + skew;
        self.end = start + len;
        start..self.end
    }

    pub fn len(&self) -> usize {
        self.end + GUARD
    }
}

/// Elements that an operation writes.
struct Output {
    range: Range<usize>,
    label: String,
    /// For a reduction, where any NaN will do: the tolerances, from its first element on, if any.
    tolerances: Option<Vec<f64>>,
}

pub(crate) struct Arena {
    bytes: Buffer<u8>,
    width: usize,
    dtype: Option<DType>,
    seed: u64,
    image: Vec<u8>,
    outputs: Vec<Output>,
}

impl Arena {
    /// Watches over `buffer`, which has yet to be given its contents.
    pub fn over<T: Pod>(buffer: &Buffer<T>) -> Self {
        let name = std::any::type_name::<T>().rsplit("::").next();
        Self {
            bytes: buffer.as_bytes(),
            width: size_of::<T>(),
            dtype: DType::ALL.iter().copied().find(|dtype| name == Some(dtype.name())),
            seed: 0,
            image: vec![0; buffer.len() * size_of::<T>()],
            outputs: Vec::new(),
        }
    }

    /// Allocates the largest `len` of any PE, and returns once all have filled it with noise.
    pub fn noisy<T: Pod>(pe: &Tester<impl Shmem>, len: usize) -> Result<(Buffer<T>, Self)> {
        let buffer = pe.alloc_max(len)?;
        let mut arena = Self::over(&buffer);
        arena.scramble(pe);
        arena.upload(pe)?;
        pe.world_barrier()?;
        Ok((buffer, arena))
    }

    /// Fills the image with new noise. All PEs must call it.
    pub fn scramble(&mut self, pe: &Tester<impl Shmem>) {
        self.seed = pe.seed();
        self.outputs.clear();
        self.noise_of(pe.rank()).fill(&mut self.image, 0);
    }

    /// What scrambling gave `pe`.
    pub fn noise_of(&self, pe: usize) -> Cycle {
        let mut period = vec![0; NOISE];
        Rng::with_seed(mix(self.seed, pe)).fill(&mut period);
        Cycle(period)
    }

    pub fn upload(&self, pe: &Tester<impl Shmem>) -> Result<()> {
        pe.write(&self.bytes, &self.image)
    }

    /// Sets `range` of the image to the elements of `values` that start at `from`.
    pub fn set(&mut self, range: Range<usize>, values: &Cycle, from: usize) {
        let bytes = range.start * self.width..range.end * self.width;
        values.fill(&mut self.image[bytes], from * self.width);
    }

    /// Says which operation to blame for `range`, and for the guards around it.
    pub fn label(&mut self, range: Range<usize>, label: String) {
        self.outputs.push(Output { range, label, tolerances: None });
    }

    /// Expects `range` to get the noise that `pe` has from element `from` on.
    pub fn expect_from(&mut self, range: Range<usize>, pe: usize, from: usize, label: String) {
        self.set(range.clone(), &self.noise_of(pe), from);
        self.label(range, label);
    }

    /// Expects `range` to get a reduction's result from element `from` on.
    pub fn expect_reduced(
        &mut self,
        range: Range<usize>,
        (result, mut tolerances): (Cycle, Vec<f64>),
        from: usize,
        label: String,
    ) {
        self.set(range.clone(), &result, from);
        let phase = from.checked_rem(tolerances.len()).unwrap_or(0);
        tolerances.rotate_left(phase);
        self.outputs.push(Output { range, label, tolerances: Some(tolerances) });
    }

    /// Compares this PE's copy with the image.
    #[track_caller]
    pub fn verify(&self, pe: &Tester<impl Shmem>) -> Result<()> {
        let step = WINDOW.next_multiple_of(self.width);
        let mut window = vec![0; step.min(self.image.len())];
        for (index, expected) in self.image.chunks(step).enumerate() {
            let (start, found) = (index * step, &mut window[..expected.len()]);
            pe.read(found, &self.bytes.slice(start..start + expected.len())?)?;
            if found != expected
                && let Some(fault) = self.first_fault(start / self.width, found, expected)
            {
                pe.fail(fault);
                break;
            }
        }
        Ok(())
    }

    fn first_fault(&self, start: usize, found: &[u8], expected: &[u8]) -> Option<String> {
        let pairs = found.chunks(self.width).zip(expected.chunks(self.width));
        let mut nearest: Option<&Output> = None;
        for (at, (found, expected)) in (start..).zip(pairs).filter(|(_, (a, b))| a != b) {
            if !nearest.is_some_and(|output| output.range.contains(&at)) {
                nearest = self.outputs.iter().min_by_key(|Output { range, .. }| {
                    range.start.saturating_sub(at) + (at + 1).saturating_sub(range.end)
                });
            }
            if !nearest.is_some_and(|output| self.excuses(output, at, found, expected)) {
                return Some(self.describe(nearest, at, found, expected));
            }
        }
        None
    }

    fn excuses(&self, output: &Output, at: usize, found: &[u8], expected: &[u8]) -> bool {
        let (Some(dtype), Some(tolerances)) = (self.dtype, &output.tolerances) else {
            return false;
        };
        output.range.contains(&at) && {
            let index = (at - output.range.start).checked_rem(tolerances.len());
            is_close(dtype, bits_of(found), bits_of(expected), index.map(|i| tolerances[i]))
        }
    }

    fn describe(&self, near: Option<&Output>, at: usize, found: &[u8], expected: &[u8]) -> String {
        let (element, [found, expected]) = match self.dtype {
            Some(dtype) => {
                (dtype.to_string(), [found, expected].map(|it| show(dtype, bits_of(it))))
            }
            None => {
                (format!("{} bytes", self.width), [found, expected].map(|it| format!("{it:02x?}")))
            }
        };
        let place = match near {
            None => format!("element {at}, which nothing may write"),
            Some(Output { range, label, .. }) => {
                let index = at as isize - range.start as isize;
                let outside = if range.contains(&at) { "" } else { ", outside the output" };
                format!("{label}, element {index} of {} x {element}{outside}", range.len())
            }
        };
        format!("{place}: expected {expected}, found {found}")
    }
}
