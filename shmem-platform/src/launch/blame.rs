//! Which PE an error points to.

use shmem_api::Error;

/// The PE that caused an `error` which another PE met for itself, if the error tells.
pub(super) fn accused(error: &Error) -> Option<usize> {
    match error {
        Error::Timeout { missing: pes, .. } | Error::StillHeld { pes, .. } => pes.first().copied(),
        Error::Counts { pe, .. } => Some(*pe),
        Error::Mismatch { calls } | Error::Disagreement { calls, .. } => odd_one_out(calls),
        _ => None,
    }
}

/// The first PE of the smallest group in `PEs 0, 1 entered barrier; PE 2 entered finish`. Between equal
/// groups, the one that has left the program early is at fault.
fn odd_one_out(calls: &str) -> Option<usize> {
    let groups = calls.split("; ").filter_map(|group| {
        let words = group.strip_prefix("PE")?.split(' ').skip(1);
        let ranks: Vec<usize> =
            words.map_while(|it| it.trim_end_matches(',').parse().ok()).collect();
        Some((ranks.len(), !group.contains("entered finish"), *ranks.first()?))
    });
    groups.min().map(|(.., pe)| pe)
}

#[cfg(test)]
mod tests {
    use shmem_api::Operation::{self, Alloc, Barrier, Finish};
    use shmem_api::backend::Signature;

    use super::*;

    #[test]
    fn a_mismatch_points_to_the_fewest_pes_and_then_to_one_that_returned() {
        let odd = |calls: &[Operation]| {
            accused(&Signature::mismatch(calls.iter().copied().map(Signature::new).enumerate()))
        };
        assert_eq!(odd(&[Barrier, Finish]), Some(1));
        assert_eq!(odd(&[Finish, Finish, Barrier]), Some(2));
        assert_eq!(odd(&[&[Barrier; 20][..], &[Alloc; 2]].concat()), Some(20));
    }
}
