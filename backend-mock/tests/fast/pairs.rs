//! A PE that finishes while a single peer waits for it is named long before the timeout.

use shmem_api::TeamRank;

use crate::{assert_has, run, settings};

#[test]
fn a_receive_from_a_pe_that_has_finished_is_a_mismatch() {
    let ended = run(&settings(2), |pe| {
        let stream = pe.stream()?;
        if pe.rank() == 0 {
            stream.recv(pe.world(), &pe.alloc_local::<u8>(3)?, TeamRank(1))?;
        }
        stream.synchronize()
    });
    assert_has(&ended.unwrap_err(), "PE 0 entered recv of 3 x u8 from PE 1; PE 1 entered finish");
}

#[test]
fn a_team_with_a_pe_that_has_finished_is_a_mismatch() {
    let ended = run(&settings(2), |pe| match pe.rank() {
        0 => pe.team_of(&[0, 1]).map(drop),
        _ => Ok(()),
    });
    assert_has(&ended.unwrap_err(), "PE 0 entered team_of; PE 1 entered finish");
}
