//! Collectives of the hosts.

use shmem_api::{Pe, ReduceOp, Result, Shmem};
use shmem_backend_mock::Checker;

use crate::{assert_has, run, settings};

/// The lengths lie on both sides of where the algorithm changes, and of where a record is full.
fn reduces_in_rank_order(pe: &Pe<impl Shmem>) -> Result<()> {
    let value = |rank: usize, index: usize| 1.0 / (1 + (rank * 31 + index) % 97) as f32;
    let total = |index| (0..pe.n_pes()).map(|rank| value(rank, index)).sum::<f32>();
    let totals = Vec::from_iter((0..97).map(total));
    for len in [1, 481, 482, 2048, 2049, 15_360, 15_361, 33_001] {
        let mut values = Vec::from_iter((0..len).map(|index| value(pe.rank(), index)));
        pe.all_reduce(pe.world(), &mut values, ReduceOp::Sum)?;
        assert!(values.iter().eq(totals.iter().cycle().take(len)), "{len} elements");
    }
    Ok(())
}

#[test]
fn a_host_all_reduce_of_any_length_adds_in_rank_order() {
    for pes in [1, 2, 3, 15, 17, 70] {
        run(&settings(pes), reduces_in_rank_order).unwrap();
    }
    Checker::new(5).seeds(0..2).run(reduces_in_rank_order);
}

#[test]
fn pes_that_skip_a_barrier_are_told_apart_by_their_counts() {
    for (on_stream, place) in [(false, "the host"), (true, "streams")] {
        let error = run(&settings(8), |pe| {
            let (stream, mut long) = (pe.stream()?, vec![0_u32; 20_000]);
            // However many meetings it takes, this counts once.
            pe.all_reduce(pe.world(), &mut long, ReduceOp::Max)?;
            for _ in 0..if pe.rank() < 4 { 5 } else { 4 } {
                if on_stream { stream.barrier(pe.world()) } else { pe.barrier(pe.world()) }?;
            }
            stream.synchronize()
        })
        .unwrap_err();
        let most = if on_stream { 5 } else { 6 };
        assert_has(&error, &format!("collectives on {place}, PEs 0, 1, 2, 3 entered {most}; "));
        assert_has(&error, &format!(" entered {}", most - 1));
    }
}
