//! Where in the program a call was made.

use std::cell::Cell;
use std::fmt;

use shmem_api::backend::Site;
use shmem_api::internal::is_internal;

use crate::runner::{LineId, SourceLine};

thread_local! {
    /// The line on whose behalf a binding is making calls.
    static BOUND: Cell<Option<LineId>> = const { Cell::new(None) };
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Source {
    Rust(Site),
    Bound(LineId),
}

impl Source {
    /// That of a call that this thread is making.
    pub fn of(site: Site) -> Self {
        BOUND.get().map_or(Self::Rust(site), Self::Bound)
    }

    pub fn is_internal(self) -> bool {
        match self {
            Self::Rust(site) => is_internal(site),
            Self::Bound(line) => line.get().number == 0,
        }
    }

    pub fn bound(self) -> Option<&'static SourceLine> {
        if let Self::Bound(line) = self { Some(line.get()) } else { None }
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Rust(site) => site.fmt(f),
            _ if self.is_internal() => f.write_str("an unknown line"),
            Self::Bound(line) => write!(f, "{}:{}", line.get().file, line.get().number),
        }
    }
}

/// While this lives, the thread's calls are all parts of one call of a binding's.
pub(super) struct BoundCall(Option<LineId>);

impl BoundCall {
    pub fn at(line: LineId) -> Self {
        Self(BOUND.replace(Some(line)))
    }

    pub fn is_in_progress() -> bool {
        BOUND.get().is_some()
    }
}

impl Drop for BoundCall {
    fn drop(&mut self) {
        BOUND.set(self.0);
    }
}
