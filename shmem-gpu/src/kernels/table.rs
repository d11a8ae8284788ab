//! Finding our kernels in a loaded module.

use std::collections::HashMap;
use std::ffi::{CStr, CString};

use shmem_api::Result;

use crate::vendor::RawKernel;

const PREFIX: &str = "anyshmem_";

/// The kernels of one source, by their names after `anyshmem_`.
#[derive(Default)]
pub(crate) struct KernelTable(HashMap<String, RawKernel>);

impl KernelTable {
    /// `find` gives a kernel for each of the names.
    pub fn new(
        source: &str,
        find: impl FnOnce(&[&CStr]) -> Result<Vec<RawKernel>>,
    ) -> Result<Self> {
        let kernels = source.lines().filter_map(|line| line.strip_prefix("KERNEL("));
        let names: Vec<_> = kernels.filter_map(|rest| rest.split(',').next()).collect();
        let symbol = |name| CString::new(format!("{PREFIX}{name}")).expect("a name has no NUL");
        let symbols: Vec<_> = names.iter().map(symbol).collect();
        let kernels = find(&symbols.iter().map(CString::as_c_str).collect::<Vec<_>>())?;
        Ok(Self(names.into_iter().map(String::from).zip(kernels).collect()))
    }

    pub fn extend(&mut self, other: Self) {
        self.0.extend(other.0);
    }

    pub fn has(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    pub fn get(&self, name: &str) -> RawKernel {
        *self.0.get(name).unwrap_or_else(|| panic!("no line starts with KERNEL({name},"))
    }
}

/// A struct of the kernels that have its fields' names.
macro_rules! kernel_set {
    ($name:ident { $($kernel:ident),* }) => {
        pub(crate) struct $name { $(pub $kernel: $crate::vendor::RawKernel),* }

        impl $name {
            pub fn find(table: &$crate::kernels::KernelTable) -> Self {
                Self { $($kernel: table.get(stringify!($kernel))),* }
            }
        }
    };
}
pub(crate) use kernel_set;
