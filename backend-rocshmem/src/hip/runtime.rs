//! The HIP runtime as a whole: loading it, its errors, and its list of GPUs.

use std::ffi::CStr;
use std::path::Path;

use shmem_api::{Error, Result};
use shmem_platform::internal::search;

use crate::error::unavailable;
use crate::sys::hip::*;

/// The started runtime. It has at least one GPU.
pub struct Runtime {
    pub api: Hip,
    /// Major, minor and build.
    pub version: (i32, i32, i32),
    pub gpus: usize,
}

/// Calls a HIP function, and turns its status into a result that names it.
macro_rules! call {
    ($hip:expr, $function:ident($($argument:expr),* $(,)?)) => {
        $hip.check(stringify!($function), ($hip.api.$function)($($argument),*))
    };
}
pub(crate) use call;

impl Runtime {
    /// Starts the HIP that `file` is, or links to. Gives [`Error::Unavailable`] if there is no GPU.
    pub fn start(file: &Path) -> Result<Self> {
        // SAFETY: callers pass only files with the name of HIP or of rocSHMEM.
        let api =
            unsafe { search::open(file, Hip::from_library) }.map_err(|why| Error::Vendor {
                call: "loading HIP",
                message: format!("{why}; install ROCm 7.14 or later"),
            })?;
        let mut hip = Self { api, version: (0, 0, 0), gpus: 0 };
        let (mut version, mut gpus) = (0, 0);
        // SAFETY: the outputs are valid. Counting starts the runtime, and with no GPU is the one
        // call that gives the same status in every release.
        unsafe {
            call!(hip, hipRuntimeGetVersion(&mut version))?;
            match (hip.api.hipGetDeviceCount)(&mut gpus) {
                status if status == hipErrorNoDevice => {}
                status => hip.check("hipGetDeviceCount", status)?,
            }
        }
        hip.version = (version / 10_000_000, version / 100_000 % 100, version % 100_000);
        if gpus <= 0 {
            let hiding = ["ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"];
            let show = |name| Some(format!("{name}={:?}", std::env::var_os(name)?));
            let set = hiding.into_iter().find_map(show);
            let fix = set.unwrap_or("`rocminfo`, and that you may open /dev/kfd".into());
            let (major, minor, _) = hip.version;
            return Err(unavailable(format!("HIP {major}.{minor} sees no GPU; check {fix}")));
        }
        hip.gpus = gpus as usize;
        Ok(hip)
    }

    /// The ordinal of the calling thread's device, which is 0 until it chooses one.
    #[inline]
    pub fn current_device(&self) -> Result<usize> {
        let mut device = 0;
        // SAFETY: the output is valid.
        unsafe { call!(self, hipGetDevice(&mut device)) }.map(|()| device as usize)
    }

    /// What a compiler calls this device, such as `gfx942:sramecc+:xnack-`.
    pub fn target(&self, device: usize) -> Result<String> {
        // SAFETY: the struct is plain integers, and the suffix of the call fixes its layout.
        let properties = unsafe {
            let mut properties: hipDeviceProp_tR0600 = std::mem::zeroed();
            call!(self, hipGetDevicePropertiesR0600(&mut properties, device as _))?;
            properties
        };
        let name = properties.gcnArchName.iter().map(|byte| byte.to_ne_bytes()[0]);
        Ok(name.take_while(|&byte| byte != 0).map(char::from).collect())
    }

    #[inline]
    pub fn check(&self, call: &'static str, status: hipError_t) -> Result<()> {
        if status == hipSuccess { Ok(()) } else { Err(self.failure(call, status)) }
    }

    #[cold]
    fn failure(&self, call: &'static str, status: hipError_t) -> Error {
        // SAFETY: HIP has a static string for every status. It also keeps the failure for the
        // thread's next `hipGetLastError`, where other code would take it for its own.
        let [name, meaning] = unsafe {
            (self.api.hipGetLastError)();
            [self.api.hipGetErrorName, self.api.hipGetErrorString]
                .map(|describe| CStr::from_ptr(describe(status)).to_string_lossy())
        };
        Error::Vendor { call, message: format!("{meaning} ({name}, {status})") }
    }
}
