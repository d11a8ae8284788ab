//! Collectives on views, and the fused norm.

use shmem_api::{PeStream, ReduceOp, Result, RmsNorm, Scaling, View};
use shmem_backend_mock::ReportKind::{Mismatch, Race};

use crate::{Pe, caught};

/// The host touches the last element of `memory`, and waits for the stream first only if `fixed`.
fn touch_early(
    pe: &Pe,
    stream: &PeStream,
    memory: &View<f32>,
    writes: bool,
    fixed: bool,
) -> Result<()> {
    if fixed {
        stream.synchronize()?;
    }
    let last = memory.slice(memory.len() - 1..)?;
    if writes { pe.write(&last, &[1.0]) } else { pe.to_vec(&last).map(drop) }?;
    stream.synchronize()
}

#[test]
fn a_collective_reads_and_writes_the_memory_that_each_member_chose() {
    for (culprit, writes_source) in [(0, false), (0, true), (1, false), (1, true)] {
        caught(2, Race, &["all_gather"], |pe, fixed| {
            let (all, stream) = ([pe.alloc(6)?.as_view(), pe.alloc_local(6)?], pe.stream()?);
            let (dst, src) = (all[pe.rank()].slice(..4)?, all[pe.rank()].slice(4..)?);
            stream.all_gather(pe.world(), &dst, &src)?;
            pe.to_vec(&src)?;
            let touched = if writes_source { &src } else { &dst };
            touch_early(pe, &stream, touched, writes_source, fixed || pe.rank() != culprit)
        });
    }
}

#[test]
fn an_all_to_all_v_reads_and_writes_each_of_its_views() {
    // The destination, the counts received, the source and the counts sent.
    for argument in 0..4 {
        caught(2, Race, &["all_to_all_v"], |pe, fixed| {
            let (all, stream) = (pe.alloc_local::<u64>(8)?, pe.stream()?);
            pe.write(&all, &[1; 8])?;
            let nth = |index: usize| all.slice(2 * index..2 * index + 2);
            stream.all_to_all_v(pe.world(), &nth(0)?, &nth(1)?, &nth(2)?, &nth(3)?)?;
            if fixed {
                stream.synchronize()?;
            }
            let touched = nth(argument)?;
            if argument < 2 { pe.to_vec(&touched).map(drop) } else { pe.write(&touched, &[1; 2]) }?;
            stream.synchronize()
        });
    }
}

#[test]
fn a_norm_reads_and_writes_each_of_its_arguments() {
    for argument in ["source", "destination", "residual", "weight", "static scale", "scales"] {
        caught(2, Race, &["all_reduce_rms_norm"], |pe, fixed| {
            let local = |len| pe.alloc_local::<f32>(len);
            let (x, out, residual, weight) = (local(32)?, local(32)?, local(32)?, local(16)?);
            let (scale, scales, fp8) = (local(1)?, local(4)?, pe.alloc_local(32)?);
            let (stream, norm) = (pe.stream()?, RmsNorm::new(&residual, &weight));
            let quantise = |scaling, scales| {
                stream.all_reduce_rms_norm(pe.world(), &fp8, &x, norm.fp8(scaling, scales))
            };
            match argument {
                "static scale" => quantise(Scaling::Static, &scale),
                "scales" => quantise(Scaling::PerGroup(8), &scales),
                _ => stream.all_reduce_rms_norm(pe.world(), &out, &x, norm),
            }?;
            // It only reads these.
            [&x, &weight, &scale].into_iter().try_for_each(|input| pe.to_vec(input).map(drop))?;
            let (touched, writes) = match argument {
                "source" => (&x, true),
                "destination" => (&out, false),
                "residual" => (&residual, false),
                "weight" => (&weight, true),
                "static scale" => (&scale, true),
                _ => (&scales, false),
            };
            touch_early(pe, &stream, touched, writes, fixed)
        });
    }
}

#[test]
fn all_members_pass_a_view_or_none_does() {
    caught(2, Mismatch, &["differ in whether they pass a view"], |pe, fixed| {
        let (data, stream) = (pe.alloc::<u32>(8)?, pe.stream()?);
        match fixed || pe.rank() == 0 {
            true => stream.all_reduce(pe.world(), &data, &data.as_view(), ReduceOp::Sum),
            false => stream.all_reduce(pe.world(), &data, &data, ReduceOp::Sum),
        }?;
        stream.synchronize()
    });
}

#[test]
fn the_rows_of_a_norm_must_be_equally_long() {
    caught(2, Mismatch, &["differ in row length", "rows of 8", "rows of 4"], |pe, fixed| {
        let (x, residual) = (pe.alloc_local::<f32>(8)?, pe.alloc_local(8)?);
        let (weight, stream) =
            (pe.alloc_local(if fixed || pe.rank() == 0 { 8 } else { 4 })?, pe.stream()?);
        stream.all_reduce_rms_norm(pe.world(), &x, &x, RmsNorm::new(&residual, &weight))?;
        stream.synchronize()
    });
}

#[test]
fn a_put_reads_and_a_get_writes_ordinary_memory() {
    for (name, gets) in [("put", false), ("get", true)] {
        caught(2, Race, &[name], |pe, fixed| {
            let (remote, local, stream) = (pe.alloc::<f32>(2)?, pe.alloc_local(2)?, pe.stream()?);
            let peer = 1 - pe.rank();
            if gets {
                stream.get(&local, &remote, peer)
            } else {
                stream.put(&remote, &local, peer)
            }?;
            touch_early(pe, &stream, &local, !gets, fixed)
        });
    }
}

#[test]
fn a_put_from_ordinary_memory_lands_only_after_a_quiet() {
    caught(2, Race, &["put", "copy"], |pe, fixed| {
        let (inbox, local, stream) = (pe.alloc::<f32>(2)?, pe.alloc_local(2)?, pe.stream()?);
        stream.put(&inbox, &local, 1 - pe.rank())?;
        if fixed { stream.barrier(pe.world()) } else { stream.sync(pe.world()) }?;
        stream.copy(&local, &inbox)?;
        stream.synchronize()
    });
}
