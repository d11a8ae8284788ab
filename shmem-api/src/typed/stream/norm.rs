//! The all-reduce that goes on to add a residual and take the RMS norm.

use std::fmt;
use std::marker::PhantomData;

use super::PeStream;
use super::collectives::without_data;
use crate::backend::{AnyCollective, Collective, CollectiveKind as Kind, Norm, Scaling, Signature};
use crate::typed::memory::Addressable;
use crate::typed::memory::operand::{Region, check_len};
use crate::typed::team::PeTeam;
use crate::{DType, Element, Error, Operation, ReduceOp, Result};

const OPERATION: Operation = Operation::AllReduceRmsNorm;

/// What [`PeStream::all_reduce_rms_norm`] does with the sums of elements `T`, to give elements `Out`.
///
/// ```
/// # use anyshmem::{RmsNorm, Scaling};
/// anyshmem::mock::run(2, |pe| {
///     let (x, residual) = (pe.alloc_from(&[1.0_f32, -1.0])?, pe.alloc_local::<f32>(2)?);
///     let (offsets, scale) = (pe.alloc_from(&[447.0_f32, 0.0])?, pe.alloc_local::<f32>(1)?);
///     let norm = RmsNorm::new(&residual, &offsets).eps(0.0).adds_one(true);
///
///     let (fp8, stream) = (pe.alloc_local::<u8>(2)?, pe.stream()?);
///     stream.all_reduce_rms_norm(pe.world(), &fp8, &x, norm.fp8(Scaling::PerRow, &scale))?;
///     stream.synchronize()?;
///     assert_eq!(pe.to_vec(&fp8)?, [0x7e, 0xb8]); // 448 and -1
///     assert_eq!(pe.to_vec(&scale)?, [1.0]);
///     Ok(())
/// });
/// ```
#[derive(Clone, Copy)]
#[must_use]
pub struct RmsNorm<'a, T, Out = T> {
    arguments: Arguments<'a>,
    elements: PhantomData<fn(T) -> Out>,
}

/// Lengths are in elements.
#[derive(Clone, Copy)]
pub(crate) struct Arguments<'a> {
    pub residual: Region<'a>,
    pub weight: Region<'a>,
    pub eps: f32,
    pub adds_one: bool,
    pub fp8: Option<(Scaling, Region<'a>)>,
}

impl<'a, T: Element> RmsNorm<'a, T> {
    /// A row is as long as `weight`, from 1 to 16,384 elements. `residual` is as long as the source.
    pub fn new(residual: &'a impl Addressable<T>, weight: &'a impl Addressable<T>) -> Self {
        let (residual, weight) = (residual.region(), weight.region());
        let arguments = Arguments { residual, weight, eps: 1e-6, adds_one: false, fp8: None };
        Self { arguments, elements: PhantomData }
    }

    /// Quantises the result to FP8 (E4M3). `scales` holds the one static scale, or gets a scale for each
    /// row or group. A value times its scale is what it stands for.
    pub fn fp8(self, scaling: Scaling, scales: &'a impl Addressable<f32>) -> RmsNorm<'a, T, u8> {
        let arguments = Arguments { fp8: Some((scaling, scales.region())), ..self.arguments };
        RmsNorm { arguments, elements: PhantomData }
    }
}

impl<T, Out> RmsNorm<'_, T, Out> {
    /// What is added to a row's mean square; `1e-6` by default.
    pub fn eps(mut self, eps: f32) -> Self {
        self.arguments.eps = eps;
        self
    }

    /// Whether rows are multiplied by 1 plus the weight, as in Gemma; not by default.
    pub fn adds_one(mut self, adds_one: bool) -> Self {
        self.arguments.adds_one = adds_one;
        self
    }
}

impl<T, Out> fmt::Debug for RmsNorm<'_, T, Out> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Arguments { weight, eps, adds_one, fp8, .. } = self.arguments;
        let (row, fp8) = (weight.len, fp8.map(|(scaling, _)| scaling));
        write!(f, "RmsNorm(rows of {row}, eps {eps}, adds_one {adds_one}, fp8 {fp8:?})")
    }
}

/// The fused norm.
impl PeStream {
    /// Sums every member's rows in `src`, adds the sums to the residual, and leaves the RMS norm of the new
    /// residual in `dst`. In place, `dst` is `src`. Elements are `f16`, `bf16` or `f32`.
    ///
    /// Members agree on the type, the rows and their length. All else is each member's own, and any
    /// memory will do. A row's bits depend neither on the other rows nor on the memory:
    /// [`Norm`](crate::backend::Norm) defines them.
    ///
    /// Collective over the team. On return it is only queued; locally complete, this member's `dst`,
    /// residual and scales are filled and its `src` can be reused.
    ///
    /// ```
    /// # use anyshmem::RmsNorm;
    /// anyshmem::mock::run(2, |pe| {
    ///     let (x, stream) = (pe.alloc_local::<f32>(2)?, pe.stream()?);
    ///     pe.write(&x, &[1.5, -2.5])?;
    ///     let (residual, weight) = (pe.alloc_from(&[1.0, 1.0])?, pe.alloc_from(&[2.0, 3.0])?);
    ///     let norm = RmsNorm::new(&residual, &weight).eps(0.0);
    ///     stream.all_reduce_rms_norm(pe.world(), &x, &x, norm)?;
    ///     stream.synchronize()?;
    ///     assert_eq!(pe.to_vec(&residual)?, [4.0, -4.0]);
    ///     assert_eq!(pe.to_vec(&x)?, [2.0, -3.0]);
    ///     Ok(())
    /// });
    /// ```
    ///
    /// # Errors
    /// [`Error::Length`], [`Error::OtherWorld`] or [`Error::Unsupported`]. [`Error::Invalid`] for a bad
    /// type, row, `eps` or group, or if memory that is written overlaps another argument.
    #[track_caller]
    pub fn all_reduce_rms_norm<T: Element, Out: Element>(
        &self,
        team: &PeTeam,
        dst: &impl Addressable<Out>,
        src: &impl Addressable<T>,
        norm: RmsNorm<T, Out>,
    ) -> Result<()> {
        self.reduce_and_normalise(team, T::DTYPE, dst.region(), src.region(), &norm.arguments)
    }

    #[track_caller]
    pub(crate) fn reduce_and_normalise(
        &self,
        team: &PeTeam,
        dtype: DType,
        dst: Region,
        src: Region,
        arguments: &Arguments,
    ) -> Result<()> {
        team.in_world(&self.world)?;
        let Arguments { residual, weight, eps, adds_one, fp8 } = *arguments;
        let scales = fp8.map_or(weight, |(_, scales)| scales);
        let leases =
            [&team.lease, dst.lease, src.lease, residual.lease, weight.lease, scales.lease];
        let checked = (leases.iter())
            .try_for_each(|lease| self.world.check_owns(&lease.world, "buffer"))
            .and_then(|()| arguments.check_sizes(dtype, dst, src))
            .and_then(|()| arguments.check_overlaps(dtype.size(), dst, src));
        let in_place = self.or_refuse(team, OPERATION, checked)?;

        let (count, width, row) = (src.len, dtype.size(), weight.len);
        let signature =
            Signature::new(OPERATION).elements(count, width, Some(dtype)).extra(row as u64);
        if count == 0 {
            return self.handshake(team, Kind::Sync, signature);
        }
        let sum = without_data(team, Kind::AllReduce(ReduceOp::Sum), signature);
        let call = Collective { count, width, dtype: Some(dtype), in_place, ..sum };
        let (residual, weight) = (residual.place, weight.place);
        let fp8 = fp8.map(|(scaling, scales)| (scaling, scales.place));
        let norm = Some(Norm { dtype, row, residual, weight, eps, adds_one, fp8 });
        let call = AnyCollective { norm, ..AnyCollective::new(call, dst.place, src.place) };
        // SAFETY: every size was checked.
        unsafe { self.submit_on_any(team, &call, &leases) }
    }
}

impl Arguments<'_> {
    fn check_sizes(&self, dtype: DType, dst: Region, src: Region) -> Result<()> {
        let refuse = |reason| Err(Error::invalid(OPERATION, reason));
        let (row, eps, len) = (self.weight.len, self.eps, src.len);
        if !matches!(dtype, DType::F16 | DType::Bf16 | DType::F32) {
            return refuse(format!("the source holds {dtype}; use f16, bf16 or f32"));
        }
        if !(1..=Norm::LONGEST_ROW).contains(&row) {
            return refuse(format!(
                "the weight has {row} elements; it is one row, which must have from 1 to {}",
                Norm::LONGEST_ROW
            ));
        }
        if !len.is_multiple_of(row) {
            return refuse(format!(
                "the source's {len} elements are not whole rows as long as the weight, which has {row}; \
                 pass one weight for each element of a row"
            ));
        }
        if !(eps.is_finite() && eps >= 0.0) {
            return refuse(format!("eps is {eps}; use a finite value that is not negative"));
        }
        check_len(OPERATION, "residual", self.residual.len, len)?;
        check_len(OPERATION, "destination", dst.len, len)?;
        let Some((scaling, scales)) = self.fp8 else { return Ok(()) };
        if let Scaling::PerGroup(group) = scaling
            && !(matches!(group, 8 | 16 | 32 | 64 | 128) && row.is_multiple_of(group))
        {
            return refuse(format!(
                "a group of {group} elements cannot share a scale; use 8, 16, 32, 64 or 128, which \
                 must divide the row's {row}"
            ));
        }
        let expected = scaling.group(row).map_or(1, |group| len / group);
        check_len(OPERATION, "buffer of scales", scales.len, expected)
    }

    /// Gives whether the call is in place.
    fn check_overlaps(&self, width: usize, dst: Region, src: Region) -> Result<bool> {
        let bytes = |region: Region, width: usize| {
            let start = region.position();
            start..start + region.len * width
        };
        let (dst, src) =
            (bytes(dst, if self.fp8.is_some() { 1 } else { width }), bytes(src, width));
        let in_place = dst == src;
        let scales = self.fp8.map_or(0..0, |(_, scales)| bytes(scales, size_of::<f32>()));
        let writes_scales = self.fp8.is_some_and(|(scaling, _)| scaling != Scaling::Static);
        // Those that are written come first.
        let all = [
            ("residual", bytes(self.residual, width)),
            ("destination", dst),
            ("scales", scales),
            ("weight", bytes(self.weight, width)),
            ("source", if in_place { 0..0 } else { src }),
        ];
        for (index, (written, first)) in all[..2 + usize::from(writes_scales)].iter().enumerate() {
            for (other, second) in &all[index + 1..] {
                if first.start.max(second.start) < first.end.min(second.end) {
                    let reason = format!(
                        "the {written} and the {other} overlap; give each its own memory. Only a \
                         destination that is not FP8 may be the source, and then exactly"
                    );
                    return Err(Error::invalid(OPERATION, reason));
                }
            }
        }
        Ok(in_place)
    }
}
