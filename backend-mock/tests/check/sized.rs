//! Collectives with a root, or with uneven parts.

use shmem_api::{ReduceOp, TeamRank};
use shmem_backend_mock::ReportKind::{Mismatch, Race};

use crate::caught;

const ROOT: TeamRank = TeamRank(0);

#[test]
fn a_reduce_writes_only_the_roots_destination() {
    caught(2, Race, &["reduce"], |pe, fixed| {
        let (dst, src, stream) = (pe.alloc_local::<f32>(2)?, pe.alloc(2)?, pe.stream()?);
        stream.reduce(pe.world(), Some(&dst), &src, ReduceOp::Avg, ROOT)?;
        if pe.rank() == usize::from(fixed) {
            pe.to_vec(&dst)?;
        }
        stream.synchronize()
    });
}

#[test]
fn a_scatter_reads_only_the_roots_source() {
    caught(2, Race, &["scatter"], |pe, fixed| {
        let (dst, src, stream) = (pe.alloc::<u8>(1)?, pe.alloc_local(2)?, pe.stream()?);
        stream.scatter(pe.world(), &dst, Some(&src), ROOT)?;
        if pe.rank() == usize::from(fixed) {
            pe.write(&src.slice(1..)?, &[1])?;
        }
        stream.synchronize()
    });
}

#[test]
fn a_member_that_gets_nothing_learns_nothing_of_the_others() {
    for gathers in [false, true] {
        caught(2, Race, &["fill", "get"], |pe, fixed| {
            let [flag, copy, all] = [1, 1, 2].map(|len| pe.alloc::<u32>(len));
            let (flag, copy, all, stream) = (flag?, copy?, all?, pe.stream()?);
            stream.fill(&flag, 1)?;
            match gathers {
                true => stream.gather(pe.world(), Some(&all), &copy, ROOT)?,
                false => stream.reduce(pe.world(), Some(&all), &all, ReduceOp::Sum, ROOT)?,
            }
            if pe.rank() == usize::from(!fixed) {
                stream.get(&copy, &flag, 1 - pe.rank())?;
            }
            stream.synchronize()
        });
    }
}

#[test]
fn sizes_that_differ_are_shown_with_both_lines() {
    let phrases = ["the size of a part", "sends 1 elements to PE 0", "expects 2 from PE 1"];
    caught(2, Mismatch, &phrases, |pe, fixed| {
        let sizes = [1, if pe.rank() == 0 && !fixed { 2 } else { 1 }];
        let (dst, src, stream) = (pe.alloc_local::<u8>(1 + sizes[1])?, pe.alloc(1)?, pe.stream()?);
        stream.all_gather_uneven(pe.world(), &dst, &src, &sizes)?;
        stream.synchronize()
    });
}

#[test]
fn roots_and_factors_that_differ_are_named() {
    caught(2, Mismatch, &["differ in root", "gather of 1 x u8 with root 1"], |pe, fixed| {
        let (dst, src, stream) = (pe.alloc::<u8>(2)?, pe.alloc(1)?, pe.stream()?);
        let root = if fixed { ROOT } else { pe.world().rank() };
        stream.gather(pe.world(), Some(&dst), &src, root)?;
        stream.synchronize()
    });
    caught(2, Mismatch, &["differ in operator", "sum times 1.5"], |pe, fixed| {
        let (values, stream) = (pe.alloc::<f32>(2)?, pe.stream()?);
        let factor = if fixed { 0.5 } else { 0.5 + pe.rank() as f64 };
        stream.all_reduce(pe.world(), &values, &values, ReduceOp::scaled_sum(factor))?;
        stream.synchronize()
    });
}
