//! The errors that carry this backend's name.

use shmem_api::{Error, Operation};

pub const NAME: &str = "rocshmem";

pub fn unavailable(reason: String) -> Error {
    Error::Unavailable { backend: NAME, reason }
}

pub fn unsupported(operation: Operation, reason: String) -> Error {
    Error::Unsupported { backend: NAME, operation, reason }
}
