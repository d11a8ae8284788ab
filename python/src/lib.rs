//! `anyshmem._native`: the checks and calls behind the Python package. `anyshmem/_native.pyi` has its
//! types. It trusts the addresses in the package's descriptions of tensors.

mod atomics;
mod call;
mod callers;
mod capsule;
mod checker;
mod collectives;
mod daemons;
mod direct;
mod dtype;
mod errors;
mod exit;
mod experts;
mod hooks;
mod interrupts;
mod lines;
mod machine;
mod memory;
mod messages;
mod moves;
mod norm;
mod one_sided;
mod operand;
mod profiler;
mod programs;
mod reduction;
mod replays;
mod start;
mod storage;
mod streams;
mod teams;
mod torch;
mod uneven;
mod warnings;
mod watchdog;
mod world;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::{
        atomics::{atomic, fetch_atomic},
        callers::host_collective,
        capsule::describe,
        checker::{Event, Line, Run, Session, await_stream, catch_up, note_operator},
        collectives::collective,
        daemons::sleep_if_ended,
        errors::ShmemError,
        experts::Exchange,
        hooks::set_hooks,
        lines::Caller,
        machine::{default_timeout, device_bitcode, platform, vendor_variables},
        memory::{
            Array, HostRegistration, allocate, free, heap_bases, hold, in_heaps, peer_array,
            register_host_memory,
        },
        messages::send_recv,
        one_sided::{fence, get, put, put_signal, quiet, send_signal, wait_until},
        programs::{Program, launch_interpreted},
        replays::{CapturedCalls, begin_capture, end_capture},
        start::{join, launch, unique_id},
        teams::{
            destroy_team, drop_team, set_team_timeout, split_2d, split_by_colour, split_strided,
            team_members, team_of, team_timeout,
        },
        world::World,
    };

    #[pymodule_init]
    fn init(_module: &pyo3::Bound<'_, pyo3::types::PyModule>) -> pyo3::PyResult<()> {
        anyshmem::warnings::set_handler(crate::warnings::log);
        Ok(())
    }
}
