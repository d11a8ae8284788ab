//! One backend type for all backends.
//!
//! enum_dispatch cannot see a trait of another crate, so [`Hot`] mirrors the methods that are called for
//! every operation. A built-in backend's are then inlined, and the rest go through `dyn`.

use std::ffi::c_void;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use enum_dispatch::enum_dispatch;
use shmem_api::backend::{Atomic, Code, Module, Place, Scope, SignalUpdate, Site, Wait};
use shmem_api::{Device, Error, Operation, Result, Shmem, Stream, Support, SymmetricAlloc, Team};

#[enum_dispatch]
trait Hot {
    fn cold(&self) -> &dyn Shmem;
    fn hot_status(&self) -> Result<()>;
    unsafe fn hot_write(&self, dst: Place, src: &[u8], site: Site) -> Result<()>;
    unsafe fn hot_read(&self, dst: &mut [u8], src: Place, site: Site) -> Result<()>;
    unsafe fn hot_atomic(&self, atomic: &Atomic, site: Site) -> Result<u64>;
    unsafe fn hot_signal(&self, update: &SignalUpdate, site: Site) -> Result<()>;
    unsafe fn hot_wait(&self, wait: &Wait, deadline: Duration, site: Site) -> Result<Woken>;
}

/// The index and value of the signal that ended a wait, if one did.
type Woken = Option<(usize, u64)>;

#[enum_dispatch(Hot)]
#[allow(
    clippy::large_enum_variant,
    reason = "there is one per PE, and a box would cost each call a load"
)]
pub(crate) enum Backend {
    #[cfg(feature = "mock")]
    Mock(shmem_backend_mock::MockShmem),
    #[cfg(feature = "mock")]
    Check(shmem_backend_mock::CheckShmem),
    #[cfg(any(feature = "nvshmem", feature = "rocshmem"))]
    Gpu(shmem_gpu::GpuShmem),
    External(Box<dyn Shmem>),
}

/// Defines methods that call their namesakes through `dyn`.
macro_rules! forward {
    ($(fn $name:ident($($argument:ident: $ty:ty),*) $(-> $output:ty)?;)*) => {$(
        fn $name(&self, $($argument: $ty),*) $(-> $output)? {
            self.0.cold().$name($($argument),*)
        }
    )*};
}

/// Defines unsafe methods, each of which calls the one after its `=` on `$target`.
macro_rules! forward_unsafe {
    (|$this:ident| $target:expr;
        $(fn $name:ident($($argument:ident: $ty:ty),*) -> $output:ty = $callee:ident;)*
    ) => {$(
        #[inline]
        unsafe fn $name(&$this, $($argument: $ty),*) -> $output {
            // SAFETY: the caller's promise is the same.
            unsafe { $target.$callee($($argument),*) }
        }
    )*};
}

/// Implements [`Hot`] for a type, given how to reach its [`Shmem`].
macro_rules! mirror {
    ($ty:ty, |$this:ident| $shmem:expr) => {
        impl Hot for $ty {
            fn cold(&$this) -> &dyn Shmem {
                $shmem
            }

            #[inline]
            fn hot_status(&$this) -> Result<()> {
                $shmem.status()
            }

            forward_unsafe! {
                |$this| $shmem;
                fn hot_write(dst: Place, src: &[u8], site: Site) -> Result<()> = write;
                fn hot_read(dst: &mut [u8], src: Place, site: Site) -> Result<()> = read;
                fn hot_atomic(atomic: &Atomic, site: Site) -> Result<u64> = atomic;
                fn hot_signal(update: &SignalUpdate, site: Site) -> Result<()> = signal;
                fn hot_wait(wait: &Wait, deadline: Duration, site: Site) -> Result<Woken> = wait;
            }
        }
    };
}

#[cfg(feature = "mock")]
mirror!(shmem_backend_mock::MockShmem, |self| self);
#[cfg(feature = "mock")]
mirror!(shmem_backend_mock::CheckShmem, |self| self);
#[cfg(any(feature = "nvshmem", feature = "rocshmem"))]
mirror!(shmem_gpu::GpuShmem, |self| self);
mirror!(Box<dyn Shmem>, |self| &**self);

/// Whichever backend was selected at run time.
pub struct AnyShmem(Backend);

impl AnyShmem {
    pub(crate) fn new(backend: impl Into<Backend>) -> Self {
        Self(backend.into())
    }
}

impl fmt::Debug for AnyShmem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "AnyShmem({})", self.name())
    }
}

#[deny(clippy::missing_trait_methods)]
// SAFETY: every method only forwards to a backend that makes the same promises.
unsafe impl Shmem for AnyShmem {
    forward! {
        fn name() -> &'static str;
        fn rank() -> usize;
        fn n_pes() -> usize;
        fn device() -> Device;
        fn is_simulated() -> bool;
        fn supports(operation: Operation) -> Support;
        fn heap() -> &dyn SymmetricAlloc;
        fn team(scope: Scope) -> Result<Arc<dyn Team>>;
        fn stream() -> Result<Arc<dyn Stream>>;
        fn fail(error: &Error);
        fn note_reported();
        fn resident_blocks(per_multiprocessor: usize) -> Option<usize>;
        fn abandon(error: &Error);
    }

    forward_unsafe! {
        |self| self.0.cold();
        fn adopt_stream(raw: *mut c_void) -> Result<Arc<dyn Stream>> = adopt_stream;
        fn load(code: &Code, site: Site) -> Result<Arc<dyn Module>> = load;
        fn rendezvous(members: &[usize], mine: &[u8], all: &mut [u8], timeout: Duration, site: Site)
            -> Result<()> = rendezvous;
        fn make_team(members: &[usize], slot: usize) -> Result<Arc<dyn Team>> = make_team;
        fn finish() -> Result<()> = finish;
    }

    forward_unsafe! {
        |self| self.0;
        fn write(dst: Place, src: &[u8], site: Site) -> Result<()> = hot_write;
        fn read(dst: &mut [u8], src: Place, site: Site) -> Result<()> = hot_read;
        fn atomic(atomic: &Atomic, site: Site) -> Result<u64> = hot_atomic;
        fn signal(update: &SignalUpdate, site: Site) -> Result<()> = hot_signal;
        fn wait(wait: &Wait, deadline: Duration, site: Site) -> Result<Woken> = hot_wait;
    }

    #[inline(always)]
    fn status(&self) -> Result<()> {
        self.0.hot_status()
    }
}
