//! Our kernels, compiled and loaded.
//!
//! All are loaded at the start. Loading one later can wait for the whole device, and so for a kernel
//! that is spinning until a peer hears from this very PE.

use std::ffi::CString;
use std::io::Write;

use shmem_api::internal::Cache;
use shmem_api::{DType, ReduceOp, Result};

use crate::source::{self, TUNED_SUMS};
use crate::{Compiler, Driver, RawKernel};

/// Where a backend's kernels come from.
#[allow(missing_debug_implementations, reason = "a compiler has nothing to show")]
pub struct Toolchain {
    /// The run-time compiler, or why there is none.
    pub compiler: Result<Box<dyn Compiler>>,
    /// [`source::basic`] in a form that the driver can load with no compiler.
    pub prebuilt_basic: Option<&'static [u8]>,
}

pub(crate) struct Basic {
    pub copy_rows: RawKernel,
    pub fill: RawKernel,
    pub fence: RawKernel,
    pub update: RawKernel,
    pub wait: RawKernel,
    pub copy_in_turn: RawKernel,
    pub await_turns: RawKernel,
    pub sign: RawKernel,
    pub verify: RawKernel,
    pub to_wide: RawKernel,
    pub from_wide: RawKernel,
    pub fold: RawKernel,
}

/// The two algorithms for one collective.
#[derive(Clone, Copy)]
pub(crate) struct BySize {
    pub small: RawKernel,
    pub bulk: RawKernel,
}

pub(crate) struct Direct {
    pub moves: BySize,
    pub all_to_all_v: RawKernel,
    pub fenced_meeting: RawKernel,
    /// One for each of [`DType::ALL`], then one for each of [`TUNED_SUMS`].
    reductions: Vec<BySize>,
}

impl Direct {
    pub fn reduction(&self, dtype: DType, op: ReduceOp) -> BySize {
        let tuned = TUNED_SUMS.iter().position(|&tuned| tuned == dtype && op == ReduceOp::Sum);
        self.reductions[tuned.map_or(dtype as usize, |index| DType::ALL.len() + index)]
    }
}

/// Gives the basic kernels, and the direct collectives or the reason that there are none.
pub(crate) fn load(
    driver: &dyn Driver,
    toolchain: &Toolchain,
    cache: &Cache,
) -> Result<(Basic, Result<Direct>)> {
    let compile = |name, source: String| {
        let compiler = toolchain.compiler.as_deref().map_err(Clone::clone)?;
        cache.get_or_make(name, &[&compiler.identity(), &source], || {
            if name == "direct" {
                let note =
                    "anyshmem: compiling the collectives for this GPU, which takes about 15 s once";
                let _ = writeln!(std::io::stderr(), "{note}");
            }
            compiler.compile(name, &source)
        })
    };
    let load = |image: &[u8], names: Vec<String>| {
        let names: Vec<_> = names
            .into_iter()
            .map(|name| CString::new(name).expect("our names have no NUL"))
            .collect();
        // SAFETY: the image is our own source, compiled.
        unsafe { driver.load(image, &names.iter().map(CString::as_c_str).collect::<Vec<_>>()) }
    };

    let load_basic = |image: &[u8]| {
        macro_rules! basic {
            ($($name:ident)*) => {{
                let names = vec![$(concat!("anyshmem_", stringify!($name)).to_owned()),*];
                let [$($name),*] = load(image, names)?.try_into().expect("one kernel for each name");
                Ok(Basic { $($name),* })
            }};
        }
        basic!(copy_rows fill fence update wait copy_in_turn await_turns sign verify to_wide from_wide fold)
    };
    let basic = compile("basic", source::basic())
        .and_then(|image| load_basic(&image))
        .or_else(|error| load_basic(toolchain.prebuilt_basic.ok_or(error)?))?;

    let direct = compile("direct", source::direct()).and_then(|image| {
        let reductions = DType::ALL.iter().map(|dtype| format!("reduce_{dtype}"));
        let pairs = ["move".to_owned()]
            .into_iter()
            .chain(reductions)
            .chain(TUNED_SUMS.map(|dtype| format!("sum_{dtype}")));
        let names = pairs
            .flat_map(|pair| [format!("anyshmem_small_{pair}"), format!("anyshmem_bulk_{pair}")]);
        let singles = ["anyshmem_all_to_all_v", "anyshmem_fenced_meeting"].map(String::from);
        let kernels = load(&image, singles.into_iter().chain(names).collect())?;
        let mut pairs: Vec<_> = kernels[2..]
            .chunks_exact(2)
            .map(|pair| BySize { small: pair[0], bulk: pair[1] })
            .collect();
        Ok(Direct {
            moves: pairs.remove(0),
            all_to_all_v: kernels[0],
            fenced_meeting: kernels[1],
            reductions: pairs,
        })
    });
    Ok((basic, direct))
}
