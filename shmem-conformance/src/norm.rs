//! One fused norm: its inputs, its results worked out one element at a time, and a run of it between guard
//! bytes. None of this shares code with any backend.

use std::ops::Range;
use std::sync::LazyLock;

use fastrand::Rng;
use shmem_api::dynamic::{self, Memory};
use shmem_api::{DType, PeStream, PeTeam, ReduceOp, Result, Scaling, Shmem};

use crate::arena::Layout;
use crate::numbers::{Reduction, Values, bits_of, epsilon, from_float, to_float};
use crate::tester::{Tester, mix};

/// The values of FP8 (E4M3) that are not negative, by their codes.
static FP8: LazyLock<[f32; 127]> = LazyLock::new(|| {
    std::array::from_fn(|code| match (code as i32 / 8, (code % 8) as f32) {
        (0, fraction) => fraction / 512.0,
        (exponent, fraction) => (1.0 + fraction / 8.0) * 2_f32.powi(exponent - 7),
    })
});

/// The nearest value of FP8, and of two the one with an even code.
fn round_to_fp8(value: f32) -> f32 {
    let magnitude = value.abs();
    let above = FP8.partition_point(|&it| it < magnitude).clamp(1, FP8.len() - 1);
    let middle = (FP8[above - 1] + FP8[above]) / 2.0;
    let goes_up = magnitude > middle || magnitude == middle && above % 2 == 0;
    if value.is_nan() { value } else { FP8[above - usize::from(!goes_up)].copysign(value) }
}

fn decode_fp8(code: u8) -> f32 {
    let magnitude = FP8.get(usize::from(code & 0x7f)).copied().unwrap_or(f32::NAN);
    if code & 0x80 == 0 { magnitude } else { -magnitude }
}

fn pack(dtype: DType, values: &[f32]) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(values.len() * dtype.size());
    for &value in values {
        bytes.extend(&from_float(dtype, value.into()).to_le_bytes()[..dtype.size()]);
    }
    bytes
}

fn unpack(dtype: DType, bytes: &[u8]) -> Vec<f32> {
    bytes.chunks(dtype.size()).map(|element| to_float(dtype, bits_of(element)) as f32).collect()
}

/// What is computed.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Form {
    pub dtype: DType,
    pub row: usize,
    pub eps: f32,
    pub adds_one: bool,
    pub fp8: Option<Scaling>,
}

impl Form {
    pub fn plain(dtype: DType, row: usize) -> Self {
        Self { dtype, row, eps: 1e-6, adds_one: false, fp8: None }
    }

    fn round(self, value: f32) -> f32 {
        to_float(self.dtype, from_float(self.dtype, value.into())) as f32
    }

    /// How many elements share a scale that is written.
    fn group(self) -> Option<usize> {
        match self.fp8? {
            Scaling::PerRow => Some(self.row),
            Scaling::PerGroup(group) => Some(group),
            _ => None,
        }
    }
}

/// How a member makes the call.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Way {
    /// From the lowest bit: whether the source, destination, residual, weight and scales are ordinary.
    pub ordinary: u8,
    /// Unless the destination is FP8.
    pub in_place: bool,
    /// The elements by which each operand lies past an aligned one.
    pub skew: usize,
    pub in_graph: bool,
    /// Whether this member keeps the others waiting.
    pub is_late: bool,
}

impl Way {
    pub const USUAL: Self =
        Self { ordinary: 0b11111, in_place: true, skew: 0, in_graph: false, is_late: false };
    pub const SYMMETRIC: Self = Self { ordinary: 0, ..Self::USUAL };
    pub const APART: Self = Self { in_place: false, ..Self::USUAL };

    pub fn drawn(seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        Self {
            ordinary: random.u8(..32),
            in_place: random.bool(),
            skew: random.usize(..2),
            ..Self::USUAL
        }
    }
}

/// Elements as the `f32`s that they stand for.
#[derive(Clone, Default)]
pub(crate) struct Results {
    pub dst: Vec<f32>,
    pub residual: Vec<f32>,
    pub scales: Vec<f32>,
}

/// One member's side of a call. Its residual and weight differ from the other members'.
#[derive(Clone)]
pub(crate) struct Problem {
    pub form: Form,
    src: Vec<u8>,
    pub sums: Vec<f32>,
    pub residual: Vec<f32>,
    pub weight: Vec<f32>,
    pub static_scale: f32,
}

impl Problem {
    /// All PEs must call it.
    pub fn new(pe: &Tester<impl Shmem>, team: &PeTeam, form: Form, rows: usize) -> Self {
        let (dtype, len, seed) = (form.dtype, rows * form.row, pe.seed());
        let is_ours = !pe.uses_vendor_collectives();
        let values = if is_ours { Values::Random } else { Values::Exact };
        let sum = Reduction { dtype, op: ReduceOp::Sum, values, len, seed, in_any_order: false };
        let mut random = Rng::with_seed(mix(!seed, pe.rank()));
        let mut draw = |len, size| {
            Vec::from_iter((0..len).map(|_| form.round((2.0 * random.f32() - 1.0) * size)))
        };
        Self {
            form,
            src: sum.input_of(pe.rank()).to_vec(len * dtype.size()),
            sums: unpack(dtype, &sum.result(&pe.by_host(team)).0.to_vec(len * dtype.size())),
            residual: draw(len, 8.0),
            weight: draw(form.row, 2.0),
            // The largest results saturate.
            static_scale: 0.007,
        }
    }

    /// The problem of some of the rows.
    pub fn rows(&self, rows: Range<usize>) -> Self {
        let part = |unit: usize| rows.start * unit..rows.end * unit;
        let (elements, bytes) = (part(self.form.row), part(self.form.row * self.form.dtype.size()));
        Self {
            src: self.src[bytes].into(),
            sums: self.sums[elements.clone()].into(),
            residual: self.residual[elements].into(),
            weight: self.weight.clone(),
            ..*self
        }
    }

    /// Makes this member's source zero. All members must call it.
    pub fn clear_sums(&mut self) {
        self.src.fill(0);
        self.sums.fill(0.0);
    }

    fn weights(&self) -> impl Iterator<Item = f32> {
        self.weight.iter().map(|&weight| if self.form.adds_one { 1.0 + weight } else { weight })
    }

    pub fn expected(&self) -> Results {
        fn tree(runs: &[f32], size: usize) -> f32 {
            if size == 1 || runs.is_empty() {
                return runs.first().copied().unwrap_or(0.0);
            }
            let (low, high) = runs.split_at(runs.len().min(size / 2));
            tree(low, size / 2) + tree(high, size / 2)
        }
        let (form, mut all) = (self.form, Results::default());
        all.residual =
            self.sums.iter().zip(&self.residual).map(|(a, b)| form.round(a + b)).collect();
        for x in all.residual.chunks(form.row) {
            let runs = x.chunks(16 / form.dtype.size());
            let runs = Vec::from_iter(runs.map(|run| run.iter().map(|x| x * x).sum::<f32>()));
            let squares: f32 = runs.chunks(32).map(|runs| tree(runs, 32)).sum();
            let inverse = 1.0 / (squares / form.row as f32 + form.eps).sqrt();
            all.dst.extend(x.iter().zip(self.weights()).map(|(x, w)| form.round(x * inverse * w)));
        }
        if form.fp8.is_some() {
            for group in all.dst.chunks_mut(form.group().unwrap_or(form.row)) {
                let largest = group.iter().fold(0.0, |largest, y| y.abs().max(largest));
                let scale = match form.group() {
                    None => self.static_scale,
                    Some(_) if group.iter().any(|y| y.is_nan()) => f32::NAN,
                    Some(_) => (largest / 448.0).max(2_f32.powi(-126)),
                };
                group.iter_mut().for_each(|y| *y = round_to_fp8(*y * (1.0 / scale)));
                all.scales.extend(form.group().map(|_| scale));
            }
        }
        all
    }

    /// Makes the call, and checks that nothing but its outputs changed. All PEs must call it.
    #[track_caller]
    pub fn run(
        &self,
        pe: &Tester<impl Shmem>,
        stream: &PeStream,
        team: &PeTeam,
        way: Way,
    ) -> Result<Results> {
        let (form, len) = (self.form, self.sums.len());
        let (dtype, width) = (form.dtype, form.dtype.size());
        let out_width = if form.fp8.is_some() { 1 } else { width };
        let mut layout = Layout::default();
        // The two kinds of memory have one layout. A place is a kind, and a range in it.
        let mut place = |bit: u8, len: usize, width: usize| {
            (usize::from(way.ordinary >> bit & 1), layout.place(len * width, way.skew * width))
        };
        let (src, dst) = (place(0, len, width), place(1, len, out_width));
        let dst = if way.in_place && form.fp8.is_none() { src.clone() } else { dst };
        let (residual, weight) = (place(2, len, width), place(3, form.row, width));
        let scales = place(4, form.group().map_or(1, |group| len / group), 4);

        let total = layout.len();
        let memories = [pe.alloc_max(total)?.as_view().slice(..total)?, pe.alloc_local(total)?];
        let mut images = [vec![0xa5; total], vec![0x5a; total]];
        let mut set = |(kind, range): &(usize, Range<usize>), bytes: &[u8]| {
            images[*kind][range.clone()].copy_from_slice(bytes);
        };
        set(&src, &self.src);
        set(&residual, &pack(dtype, &self.residual));
        set(&weight, &pack(dtype, &self.weight));
        if form.group().is_none() {
            set(&scales, &self.static_scale.to_le_bytes());
        }
        let queue = |stream: &PeStream| {
            let [dst, src, residual, weight, scales] = [&dst, &src, &residual, &weight, &scales]
                .map(|(kind, range)| memories[*kind].slice(range.clone()));
            let (dst, src, residual, weight, scales) = (dst?, src?, residual?, weight?, scales?);
            let mut norm =
                dynamic::RmsNorm::new(Memory::Local(&residual), Memory::Local(&weight), form.eps);
            norm.adds_one = form.adds_one;
            norm.fp8 = form.fp8.map(|scaling| (scaling, Memory::Local(&scales)));
            dynamic::all_reduce_rms_norm(
                stream,
                team,
                dtype,
                Memory::Local(&dst),
                Memory::Local(&src),
                &norm,
            )
        };
        let graph = way.in_graph.then(|| stream.capture(queue)).transpose()?;
        for _ in 0..=usize::from(way.in_graph) {
            memories.iter().zip(&images).try_for_each(|(memory, image)| pe.write(memory, image))?;
            if way.is_late {
                pe.delay();
            }
            graph.as_ref().map_or_else(|| queue(stream), |graph| stream.replay(graph))?;
            stream.synchronize()?;
        }

        let mut found = [pe.to_vec(&memories[0])?, pe.to_vec(&memories[1])?];
        let mut take = |(kind, range): (usize, Range<usize>)| {
            let bytes = found[kind][range.clone()].to_vec();
            found[kind][range.clone()].copy_from_slice(&images[kind][range]);
            bytes
        };
        let results = Results {
            dst: match form.fp8 {
                Some(_) => take(dst).into_iter().map(decode_fp8).collect(),
                None => unpack(dtype, &take(dst)),
            },
            residual: unpack(dtype, &take(residual)),
            scales: form.group().map_or(Vec::new(), |_| unpack(DType::F32, &take(scales))),
        };
        pe.check(found == images, format_args!("{} wrote outside its outputs", self.name(way)));
        Ok(results)
    }

    pub fn name(&self, way: Way) -> String {
        format!("{} rows of {:?}, {way:?}", self.sums.len() / self.form.row, self.form)
    }

    /// Checks finite results against the formula in `f64`, from the new residual on.
    #[track_caller]
    pub fn check_accuracy(&self, pe: &Tester<impl Shmem>, name: &str, found: &Results) {
        let form = self.form;
        let relative = epsilon(form.dtype) / 2.0 + 64.0 * epsilon(DType::F32);
        for (index, x) in found.residual.chunks(form.row).enumerate() {
            let mean = x.iter().map(|&x| f64::from(x).powi(2)).sum::<f64>() / form.row as f64;
            let root = (mean + f64::from(form.eps)).sqrt();
            for (at, (&x, weight)) in (index * form.row..).zip(x.iter().zip(self.weights())) {
                let mut exact = f64::from(x) / root * f64::from(weight);
                let mut tolerance = relative * exact.abs() + to_float(form.dtype, 1);
                let mut value = f64::from(found.dst[at]);
                if form.fp8.is_some() {
                    let scale = form.group().map_or(self.static_scale, |it| found.scales[at / it]);
                    let scale = f64::from(scale);
                    (value, exact) = (value * scale, (exact / scale).clamp(-448.0, 448.0) * scale);
                    tolerance += ((exact.abs() + tolerance) / 16.0).max(scale / 1024.0);
                }
                if exact.is_finite() && value.is_finite() && (value - exact).abs() > tolerance {
                    return pe
                        .fail(format_args!("{name}, element {at}: {value} is far from {exact}"));
                }
            }
        }
    }
}

impl Results {
    /// Compares bits, but any NaN equals any other.
    #[track_caller]
    pub fn check(&self, pe: &Tester<impl Shmem>, name: &str, expected: &Self) {
        for (part, found, expected) in [
            ("residual", &self.residual, &expected.residual),
            ("scales", &self.scales, &expected.scales),
            ("destination", &self.dst, &expected.dst),
        ] {
            pe.check_eq(
                format_args!("{name}, the length of the {part}"),
                found.len(),
                expected.len(),
            );
            let differ =
                |(a, b): (&f32, &f32)| a.to_bits() != b.to_bits() && !(a.is_nan() && b.is_nan());
            if let Some(at) = found.iter().zip(expected).position(differ) {
                let (found, expected) = (found[at], expected[at]);
                pe.fail(format_args!(
                    "{name}, element {at} of the {part}: expected {expected:?}, found {found:?}"
                ));
            }
        }
    }

    /// What some of `all` rows gave.
    pub fn rows(&self, rows: Range<usize>, all: usize) -> Self {
        let part = |values: &[f32]| {
            let each = values.len() / all;
            values[rows.start * each..rows.end * each].to_vec()
        };
        Self { dst: part(&self.dst), residual: part(&self.residual), scales: part(&self.scales) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fp8_has_its_known_values_and_rounds_ties_to_even() {
        assert_eq!(
            [0x01, 0x08, 0x38, 0x7e, 0xc0].map(decode_fp8),
            [1. / 512., 1. / 64., 1., 448., -2.]
        );
        assert!(decode_fp8(0x7f).is_nan() && round_to_fp8(f32::NAN).is_nan());
        let rounded = [1. / 1024., 3. / 1024., 17., 19., -17.5, f32::INFINITY].map(round_to_fp8);
        assert_eq!(rounded, [0., 1. / 256., 16., 20., -18., 448.]);
    }
}
