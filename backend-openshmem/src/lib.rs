//! anyshmem's backend for CPU clusters. It loads an OpenSHMEM 1.4 library, Open MPI's first, and is
//! used only when `SHMEM_BACKEND=openshmem` names it.
//!
//! It is written as an outside backend would be: a [`Transport`](shmem_api::host::Transport) of puts,
//! gets and 64-bit atomics, wrapped in [`Emulated`] for everything else, and registered by macro.

mod environment;
mod heap;
mod library;
mod session;
mod transport;

#[rustfmt::skip]
#[allow(
    dead_code,
    non_camel_case_types,
    clippy::type_complexity,
    clippy::undocumented_unsafe_blocks,
    reason = "generated code"
)]
mod sys;

use shmem_api::backend::{Join, Provider};
use shmem_api::host::Emulated;
use shmem_api::{Error, Operation, Result, Settings, Support, register_backend};

use library::Library;
use session::Session;
pub use transport::Cluster;

const NAME: &str = "openshmem";

/// Starts the backend. A process can hold one PE, once.
#[derive(Clone, Copy, Debug)]
pub struct OpenShmem;

register_backend!(OpenShmem);

fn unavailable(reason: impl Into<String>) -> Error {
    Error::Unavailable { backend: NAME, reason: reason.into() }
}

impl Provider for OpenShmem {
    type Backend = Emulated<Cluster>;

    fn name(&self) -> &'static str {
        NAME
    }

    fn supports(&self, operation: Operation, all_mapped: bool) -> Option<Support> {
        Some(match operation {
            Operation::PeerAccess if all_mapped => Support::Native,
            Operation::PeerAccess | Operation::AdoptStream | Operation::Kernel => Support::Missing,
            _ => transport::supports(operation),
        })
    }

    fn probe(&self, _: &Settings) -> Result<String> {
        Library::get().map(Library::to_string)
    }

    fn version(&self, _: &Settings) -> Option<String> {
        Some(Library::get().ok()?.release())
    }

    fn start(&self, settings: &Settings) -> Result<Vec<Self::Backend>> {
        let mut alone = Join::new(Vec::new(), 0, 1)?;
        alone.local = Some((0, 1));
        Ok(vec![self.join(&alone, settings)?])
    }

    fn needs_unique_id(&self) -> bool {
        false
    }

    fn unique_id(&self, _: &Settings) -> Result<Vec<u8>> {
        Err(unavailable(
            "its PEs find each other only through their launcher; start the program with oshrun, \
             and call `anyshmem::run`",
        ))
    }

    fn join(&self, join: &Join, settings: &Settings) -> Result<Self::Backend> {
        settings.validate()?;
        let session = Session::start(Library::get()?, join, settings)?;
        Ok(Emulated::new(Cluster::new(session, settings)?, settings))
    }
}
