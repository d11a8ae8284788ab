//! The CUDA driver as a whole: loading it, its errors, and its list of GPUs.

use std::ffi::CStr;
use std::path::Path;
use std::ptr::null;

use shmem_api::{Error, Result};
use shmem_platform::internal::search;

use crate::error::unavailable;
use crate::sys::cuda::*;
use crate::sys::recent::Recent;

const FILE: &str = "libcuda.so.1";

/// The started driver. It has at least one GPU, and has made no context.
pub struct CudaDriver {
    pub api: Cuda,
    pub recent: Recent,
    /// The newest CUDA version that it runs, such as 12040 for 12.4.
    pub version: i32,
    pub gpus: usize,
}

/// Calls a driver function, and turns its status into a result that names it.
macro_rules! call {
    ($cuda:expr, $function:ident($($argument:expr),* $(,)?)) => {
        $cuda.check(stringify!($function), ($cuda.api.$function)($($argument),*))
    };
}
pub(crate) use call;

impl CudaDriver {
    /// Gives [`Error::Unavailable`] if there is no driver or no GPU, and otherwise a vendor error.
    pub fn start() -> Result<Self> {
        let no_driver = |why: &str| {
            unavailable(format!(
                "there is no NVIDIA driver ({why}); install one, and start a container with --gpus"
            ))
        };
        let too_old = |why: String| Error::Vendor {
            call: "loading the NVIDIA driver",
            message: format!("{why}; install one for CUDA 12 or later (release 525 or newer)"),
        };
        let file = Path::new(FILE);
        // SAFETY: this name belongs to the CUDA driver.
        let mut cuda = unsafe {
            search::load(file).map_err(|why| no_driver(&why))?;
            let api = search::open(file, Cuda::from_library).map_err(too_old)?;
            let recent = search::open(file, Recent::from_library).map_err(too_old)?;
            Self { api, recent, version: 0, gpus: 0 }
        };
        let (mut version, mut gpus) = (0, 0);
        // SAFETY: the outputs are valid.
        unsafe {
            match (cuda.api.cuInit)(0) {
                CUDA_ERROR_STUB_LIBRARY => return Err(no_driver("libcuda is only a linker stub")),
                CUDA_ERROR_NO_DEVICE => {}
                status => {
                    cuda.check("cuInit", status)?;
                    call!(cuda, cuDriverGetVersion(&mut version))?;
                    call!(cuda, cuDeviceGetCount(&mut gpus))?;
                }
            }
        }
        if gpus <= 0 {
            let fix = match std::env::var_os("CUDA_VISIBLE_DEVICES") {
                Some(value) => format!("check CUDA_VISIBLE_DEVICES={value:?}"),
                None => "check `nvidia-smi`".into(),
            };
            return Err(unavailable(format!("the NVIDIA driver sees no GPU; {fix}")));
        }
        (cuda.version, cuda.gpus) = (version, gpus as usize);
        if cuda.major() < 12 {
            return Err(too_old(format!("it is for CUDA {}", cuda.release())));
        }
        Ok(cuda)
    }

    pub fn major(&self) -> i32 {
        self.version / 1000
    }

    /// The version as people write it.
    pub fn release(&self) -> String {
        format!("{}.{}", self.major(), self.version % 1000 / 10)
    }

    /// The ordinal of the calling thread's device. With no context it is 0, as in CUDA's runtime.
    pub fn current_device(&self) -> Result<usize> {
        let mut device = 0;
        // SAFETY: the output is valid.
        match unsafe { (self.api.cuCtxGetDevice)(&mut device) } {
            CUDA_ERROR_INVALID_CONTEXT => Ok(0),
            status => self.check("cuCtxGetDevice", status).map(|()| device as usize),
        }
    }

    #[inline]
    pub fn check(&self, call: &'static str, status: CUresult) -> Result<()> {
        if status == CUDA_SUCCESS { Ok(()) } else { Err(self.failure(call, status)) }
    }

    #[cold]
    fn failure(&self, call: &'static str, status: CUresult) -> Error {
        let [name, meaning] =
            [self.api.cuGetErrorName, self.api.cuGetErrorString].map(|describe| {
                let mut text = null();
                // SAFETY: the driver gives a static string, or null for a status that it does not know.
                unsafe {
                    describe(status, &mut text);
                    if text.is_null() { c"unknown" } else { CStr::from_ptr(text) }.to_string_lossy()
                }
            });
        Error::Vendor { call, message: format!("{meaning} ({name}, {status})") }
    }
}
