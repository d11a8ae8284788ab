//! Compiling and loading our kernels.
//!
//! All are loaded at the start. Loading one later can wait for the whole device, and so for a kernel that is
//! spinning until a peer hears from this very PE.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Once, OnceLock};
use std::thread;

use shmem_api::Result;
use shmem_api::internal::Cache;
use shmem_api::warnings::warn;

use super::source;
use crate::kernels::KernelTable;
use crate::vendor::{Compiler, Driver};

/// Where a backend's kernels come from.
#[allow(missing_debug_implementations, reason = "a compiler has nothing to show")]
pub struct Toolchain {
    /// The run-time compiler, or why there is none.
    pub compiler: Result<Box<dyn Compiler>>,
    /// [`source::basic`] in a form that the driver can load with no compiler.
    pub prebuilt_basic: Option<&'static [u8]>,
}

impl Toolchain {
    /// Gives the basic kernels, and the direct collectives or the reason that there are none.
    pub(super) fn load(
        &self,
        driver: &dyn Driver,
        cache: &Cache,
        rank: usize,
    ) -> Result<(KernelTable, Result<KernelTable>)> {
        let sources = source::unlinked();
        let images = self.compile(&sources, cache, rank);
        let load = |source: &str, image: &[u8]| {
            // SAFETY: the image is our own source, compiled.
            KernelTable::new(source, |names| unsafe { driver.load(image, names) })
        };
        let mut tables =
            sources.iter().zip(images).map(|((_, source), image)| load(source, &image?));
        let basic = tables.next().expect("it is the first");
        let basic =
            basic.or_else(|error| load(&sources[0].1, self.prebuilt_basic.ok_or(error)?))?;
        let mut direct = KernelTable::default();
        let loaded = tables.try_for_each(|table| table.map(|table| direct.extend(table)));
        Ok((basic, loaded.map(|()| direct)))
    }

    /// Uses every core. A host's PEs share the cache, and each begins at another source, so that they also
    /// share the work where each is bound to a few cores.
    fn compile(
        &self,
        sources: &[(String, String)],
        cache: &Cache,
        rank: usize,
    ) -> Vec<Result<Vec<u8>>> {
        let notice = Once::new();
        let compile = |(name, source): &(String, String)| {
            let compiler = self.compiler.as_deref().map_err(Clone::clone)?;
            cache.get_or_make(name, &[&compiler.identity(), source], || {
                if rank == 0 {
                    notice.call_once(|| {
                        warn("compiling kernels for this GPU, which takes some seconds once")
                    });
                }
                compiler.compile(name, source)
            })
        };
        let cores = thread::available_parallelism().map_or(1, usize::from).min(sources.len());
        let (images, taken) = (vec![OnceLock::new(); sources.len()], AtomicUsize::new(0));
        let work = || {
            while let Some(nth) =
                Some(taken.fetch_add(1, Relaxed)).filter(|&nth| nth < sources.len())
            {
                let index = (nth + rank * cores) % sources.len();
                images[index].get_or_init(|| compile(&sources[index]));
            }
        };
        thread::scope(|scope| {
            for _ in 1..cores {
                // If there is no thread to be had, this one does more.
                let _ = thread::Builder::new().stack_size(16 << 20).spawn_scoped(scope, work);
            }
            work();
        });
        images.into_iter().map(|image| image.into_inner().expect("each was taken")).collect()
    }
}
