//! Other worlds, and the end of this one.

use shmem_api::{Cmp, Error, Result, Shmem, SignalOp};

use crate::case::cases;
use crate::tester::{Tester, refused};

cases! {
    a_second_world_is_separate_or_refused,
    handles_outlive_the_finish_and_a_restart_works_or_is_refused: ends_world(),
}

/// A vendor's library has one PE a process, and may not start twice. It must say so, on every PE.
fn is_clear_refusal(error: &Error) -> bool {
    matches!(error, Error::Unavailable { .. } | Error::Launch { .. } | Error::PeerFailed { .. })
}

fn a_second_world_is_separate_or_refused(pe: &Tester<impl Shmem>) -> Result<()> {
    let (buffer, signal, team) = (pe.alloc_from(&[1_u8; 8])?, pe.signal()?, pe.world().clone());
    let results = parking_lot::Mutex::new(Vec::new());
    let ran = pe.in_another_world(&|other| {
        let (own, stream) = (other.alloc_from(&[2_u8; 8])?, other.stream()?);
        results.lock().extend([
            other.write(&buffer, &[3; 8]),
            stream.put(&buffer, &own, 0),
            stream.get(&own, &buffer, 0),
            stream.send_signal(&signal, SignalOp::Add(1), 0),
            stream.barrier(&team),
        ]);
        stream.synchronize()
    });
    match ran {
        Ok(()) => pe.check_eq("calls made in the second world", results.lock().is_empty(), false),
        Err(error) => pe.check(is_clear_refusal(&error), format_args!("a second world: {error}")),
    }
    for result in results.into_inner() {
        refused!(pe, result, Error::OtherWorld { .. });
    }
    pe.world_barrier()?;
    pe.check_each("the first world's buffer", &pe.to_vec(&buffer)?, |_| 1);
    pe.check_eq("the first world's signal", pe.fetch_signal(&signal)?, 0);
    Ok(())
}

fn handles_outlive_the_finish_and_a_restart_works_or_is_refused(
    pe: &Tester<impl Shmem>,
) -> Result<()> {
    let (src, dst, signal) = (pe.alloc::<u8>(8)?, pe.alloc::<u8>(8)?, pe.signal()?);
    let (local, (team, _), stream) =
        (pe.alloc_local::<u8>(8)?, pe.split_2d(pe.world(), 2)?, pe.stream()?);
    let (event, right) = (stream.record()?, pe.right());
    stream.put(&dst, &src, right)?;
    stream.synchronize()?;
    pe.afterwards(move |ended, run_another| {
        ended.clone().map_err(|error| format!("the finish failed: {error}"))?;
        let calls = [
            ("put", stream.put(&dst, &src, right)),
            ("copy", stream.copy(&local, &src)),
            ("wait_until", stream.wait_until(&signal, Cmp::Eq(1))),
            ("barrier", stream.barrier(&team)),
            ("record", stream.record().map(drop)),
            ("capture", stream.capture(|_| Ok(())).map(drop)),
            ("synchronize", stream.synchronize()),
            ("an event's is_done", event.is_done().map(drop)),
            ("an event's synchronize", event.synchronize()),
        ];
        if let Some((call, result)) = calls.iter().find(|(_, it)| *it != Err(Error::Finished)) {
            return Err(format!("after the finish, {call} gave {result:?}"));
        }
        drop((src, dst, signal, local, team, stream, event));
        match run_another() {
            Err(error) if !is_clear_refusal(&error) => Err(format!("a restart: {error}")),
            _ => Ok(()),
        }
    });
    Ok(())
}
