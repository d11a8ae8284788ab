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

            #[inline]
            unsafe fn hot_write(&$this, dst: Place, src: &[u8], site: Site) -> Result<()> {
                // SAFETY: the caller's promise is the same.
                unsafe { $shmem.write(dst, src, site) }
            }

            #[inline]
            unsafe fn hot_read(&$this, dst: &mut [u8], src: Place, site: Site) -> Result<()> {
                // SAFETY: the caller's promise is the same.
                unsafe { $shmem.read(dst, src, site) }
            }

            #[inline]
            unsafe fn hot_atomic(&$this, atomic: &Atomic, site: Site) -> Result<u64> {
                // SAFETY: the caller's promise is the same.
                unsafe { $shmem.atomic(atomic, site) }
            }

            #[inline]
            unsafe fn hot_signal(&$this, update: &SignalUpdate, site: Site) -> Result<()> {
                // SAFETY: the caller's promise is the same.
                unsafe { $shmem.signal(update, site) }
            }

            #[inline]
            unsafe fn hot_wait(&$this, wait: &Wait, deadline: Duration, site: Site) -> Result<Woken> {
                // SAFETY: the caller's promise is the same.
                unsafe { $shmem.wait(wait, deadline, site) }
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
    fn name(&self) -> &'static str {
        self.0.cold().name()
    }

    fn rank(&self) -> usize {
        self.0.cold().rank()
    }

    fn n_pes(&self) -> usize {
        self.0.cold().n_pes()
    }

    fn device(&self) -> Device {
        self.0.cold().device()
    }

    fn supports(&self, operation: Operation) -> Support {
        self.0.cold().supports(operation)
    }

    fn heap(&self) -> &dyn SymmetricAlloc {
        self.0.cold().heap()
    }

    fn team(&self, scope: Scope) -> Result<Arc<dyn Team>> {
        self.0.cold().team(scope)
    }

    fn stream(&self) -> Result<Arc<dyn Stream>> {
        self.0.cold().stream()
    }

    unsafe fn adopt_stream(&self, raw: *mut c_void) -> Result<Arc<dyn Stream>> {
        // SAFETY: the caller's promise is the same.
        unsafe { self.0.cold().adopt_stream(raw) }
    }

    unsafe fn load(&self, code: &Code, site: Site) -> Result<Arc<dyn Module>> {
        // SAFETY: the caller's promise is the same.
        unsafe { self.0.cold().load(code, site) }
    }

    #[inline]
    unsafe fn write(&self, dst: Place, src: &[u8], site: Site) -> Result<()> {
        // SAFETY: the caller's promise is the same.
        unsafe { self.0.hot_write(dst, src, site) }
    }

    #[inline]
    unsafe fn read(&self, dst: &mut [u8], src: Place, site: Site) -> Result<()> {
        // SAFETY: the caller's promise is the same.
        unsafe { self.0.hot_read(dst, src, site) }
    }

    #[inline]
    unsafe fn atomic(&self, atomic: &Atomic, site: Site) -> Result<u64> {
        // SAFETY: the caller's promise is the same.
        unsafe { self.0.hot_atomic(atomic, site) }
    }

    #[inline]
    unsafe fn signal(&self, update: &SignalUpdate, site: Site) -> Result<()> {
        // SAFETY: the caller's promise is the same.
        unsafe { self.0.hot_signal(update, site) }
    }

    #[inline]
    unsafe fn wait(&self, wait: &Wait, deadline: Duration, site: Site) -> Result<Woken> {
        // SAFETY: the caller's promise is the same.
        unsafe { self.0.hot_wait(wait, deadline, site) }
    }

    #[inline(always)]
    fn status(&self) -> Result<()> {
        self.0.hot_status()
    }

    fn fail(&self, error: &Error) {
        self.0.cold().fail(error);
    }

    fn note_reported(&self) {
        self.0.cold().note_reported();
    }

    fn abandon(&self, error: &Error) {
        self.0.cold().abandon(error);
    }

    unsafe fn finish(&self) -> Result<()> {
        // SAFETY: the caller's promise is the same.
        unsafe { self.0.cold().finish() }
    }
}
