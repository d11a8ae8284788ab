//! Calls that have no room but what was dropped, on the mock and under the checker.

use std::thread;
use std::time::Duration;

use anyshmem::{Cmp, Error, Pe, PeStream, PeTeam, Result, Signal, SignalOp};

use crate::{assert_error, mock};

const HEAP: usize = 1 << 20;

fn run_cramped(reclaim_timeout: Duration, program: impl Fn(&Pe) -> Result<()> + Sync) {
    for backend in ["mock", "check"] {
        let mut settings = mock(3);
        (settings.backend, settings.reclaim_timeout) = (Some(backend.into()), reclaim_timeout);
        (settings.symmetric_size, settings.max_teams, settings.seeds) = (Some(HEAP), 2, 8);
        anyshmem::run_with(&settings, &program).unwrap();
    }
}

/// Only PE 1's stream is held up, and only its host can end that.
fn close(pe: &Pe, stream: &PeStream, gate: &Signal) -> Result<()> {
    stream.wait_until(gate, Cmp::Ge((pe.rank() == 1).into()))
}

fn open(pe: &Pe, gate: &Signal) -> Result<()> {
    pe.send_signal(gate, SignalOp::Set(1), pe.rank())
}

fn new_team(pe: &Pe) -> Result<PeTeam> {
    pe.team_of(&[2, 1, 0])
}

#[test]
fn an_allocation_behind_a_stream_that_waits_for_the_host_is_refused_on_every_pe() {
    run_cramped(Duration::from_millis(300), |pe| {
        let (stream, gate, most) = (pe.stream()?, pe.signal()?, pe.alloc::<u8>(HEAP / 4 * 3)?);
        close(pe, &stream, &gate)?;
        stream.fill(&most, 1)?;
        drop(most);
        let again = || pe.alloc::<u8>(HEAP / 4 * 3);
        assert_error!(again(), Error::StillBusy { .. }, "786432 bytes", "300ms", "RECLAIM_TIMEOUT");
        open(pe, &gate)?;
        stream.synchronize()?;
        assert_eq!(pe.to_vec(&again()?.slice(..8)?)?, [0; 8]);
        Ok(())
    });
}

#[test]
fn so_is_a_team() {
    run_cramped(Duration::from_millis(300), |pe| {
        let (stream, gate, _kept, team) =
            (pe.stream()?, pe.signal()?, new_team(pe)?, new_team(pe)?);
        close(pe, &stream, &gate)?;
        stream.sync(&team)?;
        let held = Some(team).filter(|_| pe.rank() == 0);
        assert_error!(new_team(pe), Error::TeamLimit { .. });
        drop(held);
        assert_error!(pe.split_2d(pe.world(), 1), Error::TeamLimit { .. });
        assert_error!(new_team(pe), Error::StillBusy { .. }, "more than 2 teams", "300ms");
        assert_error!(pe.split(pe.world(), Some(0), 0), Error::StillBusy { .. });
        open(pe, &gate)?;
        stream.synchronize()?;
        new_team(pe).map(drop)
    });
}

/// The other stream needs a thread that takes its time.
#[test]
fn a_stream_that_is_stuck_hides_no_other_that_lets_go() {
    run_cramped(Duration::from_secs(3600), |pe| {
        let (stuck, slow, opener) = (pe.stream()?, pe.stream()?, pe.stream()?);
        let (gate, late, me) = (pe.signal()?, pe.signal()?, pe.rank());
        for (stream, gate) in [(&stuck, &gate), (&slow, &late)] {
            let buffer = pe.alloc::<u8>(HEAP / 5 * 2)?;
            close(pe, stream, gate)?;
            stream.fill(&buffer, 1)?;
        }
        let opening = thread::spawn(move || {
            thread::sleep(Duration::from_millis(100));
            opener.send_signal(&late, SignalOp::Set(1), me).and_then(|()| opener.synchronize())
        });
        pe.alloc::<u8>(HEAP / 5 * 2)?;
        open(pe, &gate)?;
        stuck.synchronize().and(slow.synchronize()).and(opening.join().unwrap())
    });
}

#[test]
fn a_full_heap_waits_for_a_buffer_that_only_one_pe_is_still_using() {
    let mut settings = mock(2);
    settings.symmetric_size = Some(HEAP);
    let program = |pe: &Pe| {
        let (gate, most) = (pe.signal()?, pe.alloc::<u8>(HEAP / 4 * 3)?);
        let (gated, opener) = (pe.stream()?, pe.stream()?);
        if pe.rank() == 1 {
            gated.wait_until(&gate, Cmp::Ge(1))?;
            gated.fill(&most, 1)?;
        }
        drop(most);
        let me = pe.rank();
        let opening = thread::spawn(move || {
            thread::sleep(Duration::from_millis(200));
            opener.send_signal(&gate, SignalOp::Set(1), me)
        });
        // PE 0 has retired the buffer by the time that PE 1 says that it has dropped it.
        let successor = pe.to_vec(&pe.alloc::<u8>(HEAP / 4 * 3)?)?;
        assert!(successor.iter().all(|&byte| byte == 0));
        opening.join().unwrap()
    };
    anyshmem::run_with(&settings, program).unwrap();
}
