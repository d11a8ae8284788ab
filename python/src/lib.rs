//! `anyshmem._native`: the checks and calls behind the Python package, which only describes tensors
//! to it. `anyshmem/_native.pyi` has its types. It trusts the addresses that the package gives it.

mod capsule;
mod collectives;
mod dtype;
mod errors;
mod exit;
mod machine;
mod memory;
mod one_sided;
mod operand;
mod start;
mod streams;
mod teams;
mod warnings;
mod watchdog;
mod world;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::{
        capsule::describe,
        collectives::{barrier, collective, refuse_named},
        errors::ShmemError,
        machine::{device_bitcode, platform, vendor_variables},
        memory::{
            Array, HostRegistration, allocate, free, heap_bases, hold, in_heaps, peer_array,
            register_host_memory,
        },
        one_sided::{fence, get, put, put_signal, quiet, send_signal, wait_until},
        start::{join, launch, unique_id},
        teams::{destroy_team, drop_team, split_2d, split_strided, team_members},
        world::World,
    };

    #[pymodule_init]
    fn init(_module: &pyo3::Bound<'_, pyo3::types::PyModule>) -> pyo3::PyResult<()> {
        anyshmem::warnings::set_handler(crate::warnings::log);
        Ok(())
    }
}
