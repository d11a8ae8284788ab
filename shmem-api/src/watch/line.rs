//! The line that makes a call, which is a binding's if it has named one.

use std::cell::Cell;
use std::fmt;
use std::marker::PhantomData;
use std::ptr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::backend::Site;
use crate::internal::is_internal;

thread_local! {
    static BOUND: Cell<Option<&'static str>> = const { Cell::new(None) };
}

/// It spares a Rust program's calls the thread-local.
static IS_ANY_BOUND: AtomicBool = AtomicBool::new(false);

/// While it lives, this thread's calls count as a line of a program in another language; from [`on_behalf_of`].
#[derive(Debug)]
#[must_use]
pub struct OnBehalfOf(Option<&'static str>, PhantomData<*const ()>);

/// Has `anyshmem status`, traces and timeouts give `line`, such as `train.py:12`, as the place of this thread's
/// calls. Lines are told apart by their addresses.
pub fn on_behalf_of(line: &'static str) -> OnBehalfOf {
    if !IS_ANY_BOUND.load(Relaxed) {
        IS_ANY_BOUND.store(true, Relaxed);
    }
    OnBehalfOf(BOUND.replace(Some(line)), PhantomData)
}

impl Drop for OnBehalfOf {
    fn drop(&mut self) {
        BOUND.set(self.0);
    }
}

/// Tells this thread's call at `site` from those of other lines.
#[inline(always)]
pub(super) fn key(site: Site) -> u64 {
    #[cold]
    fn bound_or(own: usize) -> usize {
        BOUND.get().map_or(own, |line| line.as_ptr().addr())
    }
    let own = ptr::from_ref(site).addr();
    (if IS_ANY_BOUND.load(Relaxed) { bound_or(own) } else { own }) as u64
}

/// The text that goes with that key. It is empty for the calls that the library makes by itself.
pub(super) fn text(site: Site) -> impl fmt::Display {
    match BOUND.get() {
        Some(line) => line.to_owned(),
        None if is_internal(site) => String::new(),
        None => format!("{}:{}", site.file(), site.line()),
    }
}
