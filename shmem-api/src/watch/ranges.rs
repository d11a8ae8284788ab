//! Ranges for the vendors' profilers: NVTX's in Nsight Systems, and roctx's in rocprof.

use std::env;
use std::ffi::{CString, c_char, c_int};
use std::sync::LazyLock;

use libloading::Library;

use crate::Operation;
use crate::warnings::warn;

struct Vendor {
    /// A profiler sets one of these for the program that it starts.
    variables: &'static [&'static str],
    libraries: &'static [&'static str],
    calls: [&'static str; 2],
}

const VENDORS: [Vendor; 2] = [
    Vendor {
        variables: &["NVTX_INJECTION64_PATH"],
        libraries: &["libnvtx3interop.so.1", "libnvToolsExt.so.1"],
        calls: ["nvtxRangePushA", "nvtxRangePop"],
    },
    Vendor {
        variables: &["ROCPROF_MARKER_API_TRACE", "ROCTRACER_DOMAIN"],
        libraries: &[
            "librocprofiler-sdk-roctx.so.1",
            "librocprofiler-sdk-roctx.so.0",
            "libroctx64.so.4",
        ],
        calls: ["roctxRangePushA", "roctxRangePop"],
    },
];

pub(crate) struct Ranges {
    push: unsafe extern "C" fn(*const c_char) -> c_int,
    pop: unsafe extern "C" fn() -> c_int,
    /// By operation.
    names: Vec<CString>,
    _library: Library,
}

impl Ranges {
    /// Those of the profiler that has started this process, if one has.
    pub fn find() -> Option<&'static Self> {
        static FOUND: LazyLock<Option<Ranges>> = LazyLock::new(|| {
            let is_set = |name: &&str| env::var_os(name).is_some_and(|value| !value.is_empty());
            let vendor = VENDORS.iter().find(|vendor| vendor.variables.iter().any(is_set))?;
            vendor.libraries.iter().find_map(|name| Ranges::load(name, vendor.calls)).or_else(|| {
                let names = vendor.libraries.join(" or ");
                warn(format_args!("the profiler will show no ranges without {names}; put its folder in LD_LIBRARY_PATH"));
                None
            })
        });
        FOUND.as_ref()
    }

    fn load(name: &str, [push, pop]: [&str; 2]) -> Option<Self> {
        let name_of =
            |operation| CString::new(format!("anyshmem::{operation}")).unwrap_or_default();
        // SAFETY: these libraries are made to be loaded into any program, and both vendors give the calls these types.
        unsafe {
            let library = Library::new(name).ok()?;
            let (push, pop) = (*library.get(push).ok()?, *library.get(pop).ok()?);
            Some(Self {
                push,
                pop,
                names: Operation::ALL.iter().map(name_of).collect(),
                _library: library,
            })
        }
    }

    pub fn enter(&'static self, operation: Operation) -> Range {
        // SAFETY: the name is a C string, and the library stays loaded.
        unsafe { (self.push)(self.names[operation as usize].as_ptr()) };
        Range(self)
    }
}

/// It must end on the thread that began it.
pub(crate) struct Range(&'static Ranges);

impl Drop for Range {
    fn drop(&mut self) {
        // SAFETY: the library stays loaded.
        unsafe { (self.0.pop)() };
    }
}
