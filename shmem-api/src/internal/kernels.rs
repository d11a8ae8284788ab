//! How a transport brings a way to run kernels, and how any backend reads their messages.

use std::sync::Arc;

use super::Wire;
use crate::backend::{Argument, Code, Kernel, Module};
use crate::{Grid, Result, Support};

/// What makes an [`Emulated`](crate::host::Emulated) backend run kernels.
#[allow(
    clippy::missing_safety_doc,
    clippy::missing_errors_doc,
    reason = "both are as for `Shmem::load` and `Stream::launch`"
)]
pub trait Kernels {
    /// Whether they can be built here.
    fn support(&self) -> Support;

    /// Compiles kernels.
    unsafe fn load(&self, code: &Code) -> Result<Arc<dyn Module>>;

    /// Binds a kernel to its grid and arguments. `sync_count` gives, for a team's slot, the offset of a
    /// word that starts as zero on each member.
    fn prepare(
        &self,
        kernel: &Arc<dyn Kernel>,
        grid: &Grid,
        arguments: &[Argument],
        sync_count: &dyn Fn(usize) -> Result<usize>,
    ) -> Result<Arc<dyn Prepared>>;
}

/// A launch that can be run any number of times.
pub trait Prepared: Send + Sync {
    /// Returns once every block has ended.
    ///
    /// # Safety
    /// As for [`Stream::launch`](crate::Stream::launch).
    ///
    /// # Errors
    /// A fatal error.
    unsafe fn run(&self, world: &(dyn Wire + Sync)) -> Result<()>;
}

/// What a kernel has passed to `fail_world`.
pub fn kernel_message(text: &[u8], values: [u64; 3]) -> String {
    let text = String::from_utf8_lossy(text.split(|&byte| byte == 0).next().unwrap_or_default());
    let fill = |text: String, value| text.replacen("{}", &(value as i64).to_string(), 1);
    values.into_iter().fold(text.into(), fill)
}
