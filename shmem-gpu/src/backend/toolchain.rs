//! Compiling and loading our kernels.
//!
//! All are loaded at the start. Loading one later can wait for the whole device, and so for a kernel that is
//! spinning until a peer hears from this very PE.

use std::collections::BTreeMap;
use std::sync::Once;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;
use std::{iter, thread};

use parking_lot::Mutex;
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
    /// [`source::basic`], with stamps, in a form that the driver can load with no compiler.
    pub prebuilt_basic: Option<&'static [u8]>,
    /// The sizes of team that get kernels of their own, in a job that divides into such teams.
    pub tuned_sizes: &'static [usize],
}

impl Toolchain {
    /// Gives the basic kernels, and the direct collectives or the reason that there are none.
    pub(super) fn load(
        &self,
        driver: &dyn Driver,
        cache: &Cache,
        (rank, n_pes): (usize, usize),
        are_stamped: bool,
    ) -> Result<(KernelTable, Result<KernelTable>)> {
        let sizes = self.tuned_sizes.iter().copied().filter(|&size| n_pes.is_multiple_of(size));
        let sources = source::unlinked(&Vec::from_iter(sizes), are_stamped);
        let loading = Mutex::new(());
        let load = |source: &str, image: &[u8]| {
            let _one_at_a_time = loading.lock();
            // SAFETY: the image is our own source, compiled.
            KernelTable::new(source, |names| unsafe { driver.load(image, names) })
        };
        let mut tables = self.build(&sources, cache, rank, load).into_iter();
        let basic = tables.next().expect("it is the first");
        let basic =
            basic.or_else(|error| load(&sources[0].1, self.prebuilt_basic.ok_or(error)?))?;
        let mut direct = KernelTable::default();
        let loaded = tables.try_for_each(|table| table.map(|table| direct.extend(table)));
        Ok((basic, loaded.map(|()| direct)))
    }

    /// Uses every core, and loads each image while others compile. A host's PEs share the cache, and leave
    /// what another is compiling for last, so that they also share the work.
    fn build(
        &self,
        sources: &[(String, String)],
        cache: &Cache,
        rank: usize,
        load: impl Fn(&str, &[u8]) -> Result<KernelTable> + Sync,
    ) -> Vec<Result<KernelTable>> {
        let compiler = match &self.compiler {
            Ok(compiler) => compiler,
            Err(error) => return sources.iter().map(|_| Err(error.clone())).collect(),
        };
        let (identity, notice) = (compiler.identity(), Once::new());
        let build = |(name, source): &(String, String), waits: bool| {
            let (key, compile) = ([&*identity, source], || {
                if rank == 0 {
                    notice.call_once(|| {
                        warn("compiling kernels for this GPU, which takes some seconds once")
                    });
                }
                compiler.compile(name, source)
            });
            let image = match waits {
                true => cache.get_or_make(name, &key, compile),
                false => cache.get_or_make_within(Duration::ZERO, name, &key, compile)?,
            };
            Some(image.and_then(|image| load(source, &image)))
        };
        let cores = thread::available_parallelism().map_or(1, usize::from).min(sources.len());
        let (tables, taken) = (Mutex::new(BTreeMap::new()), AtomicUsize::new(0));
        let work = || {
            let mut passed_over = Vec::new();
            let fresh = iter::repeat_with(|| taken.fetch_add(1, Relaxed));
            for index in fresh.take_while(|&index| index < sources.len()) {
                match build(&sources[index], false) {
                    Some(table) => drop(tables.lock().insert(index, table)),
                    None => passed_over.push(index),
                }
            }
            for index in passed_over {
                let table = build(&sources[index], true).expect("it waits");
                tables.lock().insert(index, table);
            }
        };
        thread::scope(|scope| {
            for _ in 1..cores {
                // If there is no thread to be had, this one does more.
                let _ = thread::Builder::new().stack_size(16 << 20).spawn_scoped(scope, work);
            }
            work();
        });
        tables.into_inner().into_values().collect()
    }
}
