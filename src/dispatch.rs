//! One backend type for all backends. A built-in backend's calls are inlined, and the rest go through `dyn`.

use std::ffi::c_void;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use shmem_api::backend::{Atomic, Code, Module, Place, Scope, SignalUpdate, Site, Wait};
use shmem_api::{Device, Error, Operation, Result, Shmem, Stream, Support, SymmetricAlloc, Team};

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

/// Whichever backend was selected at run time.
pub struct AnyShmem(pub(crate) Backend);

impl fmt::Debug for AnyShmem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "AnyShmem({})", self.name())
    }
}

/// Implements each method by that of the selected backend.
macro_rules! forward {
    ($(unsafe fn $name:ident($($argument:ident: $ty:ty),*) -> $result:ty;)*) => {$(
        #[inline]
        unsafe fn $name(&self, $($argument: $ty),*) -> $result {
            // SAFETY: the caller's promise is the same.
            unsafe { forward!(self.$name($($argument),*)) }
        }
    )*};
    ($($(#[$inline:meta])? fn $name:ident($($argument:ident: $ty:ty),*) -> $result:ty;)*) => {$(
        $(#[$inline])?
        fn $name(&self, $($argument: $ty),*) -> $result {
            forward!(self.$name($($argument),*))
        }
    )*};
    ($any:ident.$name:ident $arguments:tt) => {
        match &$any.0 {
            #[cfg(feature = "mock")]
            Backend::Mock(backend) => backend.$name $arguments,
            #[cfg(feature = "mock")]
            Backend::Check(backend) => backend.$name $arguments,
            #[cfg(any(feature = "nvshmem", feature = "rocshmem"))]
            Backend::Gpu(backend) => backend.$name $arguments,
            Backend::External(backend) => backend.$name $arguments,
        }
    };
}

#[deny(clippy::missing_trait_methods)]
// SAFETY: every method only forwards to a backend that makes the same promises.
unsafe impl Shmem for AnyShmem {
    forward! {
        fn name() -> &'static str;
        fn rank() -> usize;
        fn n_pes() -> usize;
        fn device() -> Device;
        fn supports(operation: Operation) -> Support;
        fn heap() -> &dyn SymmetricAlloc;
        fn team(scope: Scope) -> Result<Arc<dyn Team>>;
        fn stream() -> Result<Arc<dyn Stream>>;
        #[inline(always)] fn status() -> Result<()>;
        fn fail(error: &Error) -> ();
        fn note_reported() -> ();
        fn abandon(error: &Error) -> ();
    }
    forward! {
        unsafe fn adopt_stream(raw: *mut c_void) -> Result<Arc<dyn Stream>>;
        unsafe fn load(code: &Code, site: Site) -> Result<Arc<dyn Module>>;
        unsafe fn write(dst: Place, src: &[u8], site: Site) -> Result<()>;
        unsafe fn read(dst: &mut [u8], src: Place, site: Site) -> Result<()>;
        unsafe fn atomic(atomic: &Atomic, site: Site) -> Result<u64>;
        unsafe fn signal(update: &SignalUpdate, site: Site) -> Result<()>;
        unsafe fn wait(wait: &Wait, deadline: Duration, site: Site) -> Result<Option<(usize, u64)>>;
        unsafe fn finish() -> Result<()>;
    }
}
