//! Room that only a wait for the whole device can make, while that waits for the host.

use std::sync::Arc;

use anyshmem::{Cmp, Error, Pe, Result, SignalOp};
use shmem_api::dynamic::Export;

use crate::machine::*;

fn register(pe: &Pe, host: &Arc<[u8]>, len: usize) -> Result<()> {
    // SAFETY: the clone keeps the bytes, and nothing touches them.
    unsafe { pe.register_host_memory(host.as_ptr().cast_mut(), len, host.clone()) }.map(drop)
}

#[test]
#[ignore = "needs g++"]
fn each_call_that_needs_an_idle_device_is_refused_and_works_once_it_is() {
    let program = |pe: &Pe| {
        let (gate, stream, host) = (pe.signal()?, pe.stream()?, Arc::from([0; 128]));
        let most = pe.heap_usage().capacity.unwrap() / 4 * 3;
        drop(Export::new(&pe.alloc::<u8>(most)?)?);
        pe.alloc_local::<u8>(1)?;
        register(pe, &host, 64)?;

        stream.wait_until(&gate, Cmp::Eq(1))?;
        let calls = || {
            let too_much = pe.alloc_local::<u8>(1 << 40).map(drop);
            [pe.alloc::<u8>(most).map(drop), register(pe, &host, 128), too_much]
        };
        for outcome in calls() {
            assert!(matches!(outcome, Err(Error::StillBusy { .. })), "{outcome:?}");
        }
        pe.send_signal(&gate, SignalOp::Set(1), pe.rank())?;
        stream.synchronize()?;
        let outcomes = calls();
        assert!(matches!(outcomes, [Ok(()), Ok(()), Err(Error::Invalid { .. })]), "{outcomes:?}");
        Ok(())
    };
    let machine = || {
        let mut machine = Machine::with("usual");
        machine.set("SHMEM_RECLAIM_TIMEOUT", "1s");
        machine
    };
    on_pes(2, machine, || anyshmem::run(program).unwrap(), |_| {});
}
