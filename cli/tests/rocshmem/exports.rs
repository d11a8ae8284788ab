//! Memory that is lent to other libraries, whose work on the GPU we cannot see.

use std::thread;
use std::time::Duration;

use anyshmem::{Cmp, Settings, SignalOp};
use shmem_api::dynamic::Export;

use crate::machine::*;

fn traced() -> Machine {
    let mut machine = Machine::with("usual");
    machine.set("STAND_IN_TRACE", "1");
    machine
}

#[test]
#[ignore = "needs g++"]
fn an_exported_block_is_reused_only_after_the_whole_device_has_been_idle() {
    let job = || {
        anyshmem::run(|pe| {
            let (signal, most) = (pe.signal()?, pe.heap_usage().capacity.unwrap() / 4 * 3);
            drop(Export::new(&pe.alloc::<u8>(most)?)?);

            // Stands for another library's kernel: nothing ties it to the block.
            let (busy, other, me) = (pe.stream()?, pe.stream()?, pe.rank());
            busy.wait_until(&signal, Cmp::Eq(1))?;
            let kernel_ended = busy.record()?;
            let release = thread::spawn(move || {
                thread::sleep(Duration::from_secs(3));
                other.send_signal(&signal, SignalOp::Set(1), me)
            });
            pe.alloc::<u8>(most)?;
            assert!(kernel_ended.is_done()?);
            release.join().unwrap()
        })
        .unwrap()
    };
    on_pes(2, traced, job, |output| assert_mentions(output, &["PE 0 finalizes", "PE 1 finalizes"]));
}

#[test]
#[ignore = "needs g++"]
fn one_pes_live_export_keeps_the_library_running_on_all() {
    let job = || {
        let exports = anyshmem::run_with(&Settings::from_env().unwrap(), |pe| {
            let export = Export::new(&pe.alloc::<u8>(1)?)?;
            Ok((pe.rank() == 1).then_some(export))
        });
        drop(exports.unwrap());
    };
    on_pes(2, traced, job, |output| {
        assert_mentions(output, &["PE 0 starts"]);
        assert!(!output.contains("finalizes"), "{output}");
    });
}
