//! The run-time compiler. `cargo xtask kernels` builds this file too, to check what a GPU would get.

use std::ffi::c_char;
use std::path::Path;
use std::sync::LazyLock;

use shmem_api::{Error, Result};
use shmem_gpu::internal::rtc::Rtc;
use shmem_gpu::internal::{Built, Compiler, Program, VendorCalls, source};
use shmem_platform::internal::search;

use super::linker::{Linker, PRELUDE};
use crate::sys::nvrtc::{self as sys, _nvrtcProgram};

const PRELUDE_NAME: &str = "anyshmem_prelude.cuh";

/// NVRTC, set up for one architecture.
pub struct Nvrtc {
    api: sys::Nvrtc,
    version: (i32, i32),
    target: Target,
    /// The GPU's architecture, and those whose machine code it runs and this NVRTC makes, the best first.
    gpu: i32,
    linkable: Vec<i32>,
    /// It is looked for only when a job needs it.
    linker: LazyLock<Result<Linker>, FindLinker>,
}

type FindLinker = Box<dyn FnOnce() -> Result<Linker> + Send>;

/// What to compile to, with a compute capability such as 90.
#[derive(Clone, Copy)]
pub enum Target {
    /// Machine code for exactly this architecture.
    Cubin(i32),
    /// Text that the driver compiles for this architecture or any later one.
    Ptx(i32),
}

impl Nvrtc {
    /// Loads NVRTC. If it is older than the wanted architecture, it gives PTX for its newest one.
    ///
    /// # Safety
    /// The file is NVRTC.
    pub unsafe fn open(path: &Path, wanted: Target) -> Result<Self> {
        let unusable = |why: String| Error::Vendor {
            call: "loading NVRTC",
            message: format!("{}: {why}", path.display()),
        };
        // SAFETY: the caller vouches for the file.
        let api = unsafe { search::open(path, sys::Nvrtc::from_library) }.map_err(unusable)?;
        let (mut major, mut minor, mut count) = (0, 0, 0);
        // SAFETY: the outputs are valid, and the list has the length that NVRTC asks for.
        let known = unsafe {
            let check = |status| rtc(&api, wanted).check(status).map_err(unusable);
            check((api.nvrtcVersion)(&mut major, &mut minor))?;
            check((api.nvrtcGetNumSupportedArchs)(&mut count))?;
            let mut known = vec![0; count as usize];
            check((api.nvrtcGetSupportedArchs)(known.as_mut_ptr()))?;
            known
        };

        // NVRTC 13 opens this by name, with no run path to its own folder. If it is elsewhere, the
        // loader may still find it, and otherwise the compiler's log says so.
        let builtins = path.with_file_name(format!("libnvrtc-builtins.so.{major}.{minor}"));
        // SAFETY: it is part of NVRTC.
        let _ = unsafe { search::load(&builtins) };

        let (Target::Cubin(arch) | Target::Ptx(arch)) = wanted;
        // From Blackwell on, NVSHMEM's archive has only the first architecture of each family, and
        // nvJitLink does not take that for the others.
        let mut linkable = if arch >= 100 { vec![arch, arch / 10 * 10] } else { vec![arch] };
        linkable.retain(|arch| known.contains(arch));
        let target = match known.into_iter().filter(|&known| known <= arch).max() {
            Some(nearest) if nearest == arch => wanted,
            Some(older) => Target::Ptx(older),
            None => return Err(unusable(format!("{major}.{minor} has dropped sm_{arch}"))),
        };
        let none = Err(unusable("it was given no linker".into()));
        let linker: LazyLock<_, FindLinker> = LazyLock::new(Box::new(|| none));
        Ok(Self { api, version: (major, minor), target, gpu: arch, linkable, linker })
    }

    /// `find` is given this NVRTC's major version.
    pub fn with_linker(self, find: impl FnOnce(i32) -> Result<Linker> + Send + 'static) -> Self {
        let (major, _) = self.version;
        Self { linker: LazyLock::new(Box::new(move || find(major))), ..self }
    }

    fn linker(&self) -> Result<&Linker> {
        if self.linkable.is_empty() {
            let message = "this NVRTC is older than the GPU; install a newer one".into();
            return Err(Error::Vendor { call: "linking them", message });
        }
        self.linker.as_ref().map_err(Clone::clone)
    }

    fn describe(&self, target: Target) -> String {
        format!("NVRTC {}.{} {}", self.version.0, self.version.1, Self::options(target).join(" "))
    }

    fn options(target: Target) -> [String; 4] {
        let architecture = match target {
            Target::Cubin(arch) => format!("--gpu-architecture=sm_{arch}"),
            Target::Ptx(arch) => format!("--gpu-architecture=compute_{arch}"),
        };
        // NVRTC 12 has __builtin_LINE only in C++20. Without the last one, NVRTC takes a generic lambda for host code.
        [&architecture, "--std=c++20", "--fmad=false", "-default-device"].map(String::from)
    }

    /// One of the program's options replaces ours of the same name, because NVRTC refuses to have both.
    /// PTX ends with a NUL.
    fn run(&self, target: Target, program: &Program) -> Result<Built> {
        let key =
            |option: &str| option.trim_start_matches('-').split('=').next().map(str::to_owned);
        let is_kept = |ours: &&str| program.options.iter().all(|theirs| key(theirs) != key(ours));
        let ours = Self::options(target);
        let mut options: Vec<_> = ours.iter().map(String::as_str).filter(is_kept).collect();
        options.extend(program.options);
        // SAFETY: these are NVRTC's functions.
        unsafe { rtc(&self.api, target).compile(&Program { options: &options, ..*program }) }
    }
}

/// NVRTC's `uint64_t` is `unsigned long long`, and that of NVSHMEM's archive `unsigned long`. They are passed
/// alike, but the put-with-signal has one in its mangled name, just before the operator.
fn mangle_as_nvcc(object: &mut [u8]) {
    const NVRTCS: &[u8] = b"y14nvshmemi_amo_t";
    for symbol in object.split_mut(|&byte| byte == 0) {
        if symbol.starts_with(b"_Z")
            && let Some(at) = symbol.windows(NVRTCS.len()).position(|part| part == NVRTCS)
        {
            symbol[at] = b'm';
        }
    }
}

impl Compiler for Nvrtc {
    fn identity(&self) -> String {
        self.describe(self.target)
    }

    fn build(&self, program: &Program) -> Result<Built> {
        let Some(cache) = program.link else { return self.run(self.target, program) };
        let linker = self.linker()?;
        let arch = linker.first_served(&self.linkable, self.gpu)?;
        let (target, mut options) =
            (Target::Cubin(arch), [program.options, &["-rdc=true"]].concat());
        let (mut headers, folders) = (program.headers.to_vec(), linker.include_options());
        if program.includes_vendor {
            headers.extend(source::c_headers().chain(["cuda.h"]).map(|name| (name, "")));
            headers.push((PRELUDE_NAME, PRELUDE));
            options.extend(folders.iter().map(String::as_str).chain(["-include", PRELUDE_NAME]));
        }
        let mut object =
            self.run(target, &Program { options: &options, headers: &headers, ..*program })?;
        mangle_as_nvcc(&mut object.image);
        let compile_shim = || {
            let (source, options) = (&Linker::shim(), linker.shim_options());
            let options = &Vec::from_iter(options.iter().map(String::as_str));
            Ok(self
                .run(target, &Program { options, ..Program::plain("nvshmem_shim.cu", source) })?
                .image)
        };
        let key = [&*self.describe(target), &linker.identity];
        let shim = cache.get_or_make("shim", &key, compile_shim)?;
        let image = linker.link(arch, [(c"kernels", &object.image), (c"shim", &shim)])?;
        Ok(Built { image, ..object })
    }

    fn misses_vendor(&self, log: &str) -> bool {
        let sdks = ["nvshmem", "cuda", "cooperative_groups"].map(|start| format!("file \"{start}"));
        let stand_ins = source::c_headers().map(|name| format!("file \"{name}\""));
        stand_ins.chain(sdks).any(|missing| log.contains(&missing))
    }

    fn vendor_calls(&self) -> Result<VendorCalls> {
        Ok(VendorCalls { identity: self.linker()?.identity.clone(), definitions: String::new() })
    }
}

fn rtc(api: &sys::Nvrtc, target: Target) -> Rtc<_nvrtcProgram, *const *const c_char> {
    Rtc {
        call: "nvrtcCompileProgram",
        list: <*mut _>::cast_const,
        create_program: api.nvrtcCreateProgram,
        compile_program: api.nvrtcCompileProgram,
        add_name_expression: api.nvrtcAddNameExpression,
        get_lowered_name: api.nvrtcGetLoweredName,
        destroy_program: api.nvrtcDestroyProgram,
        get_error_string: api.nvrtcGetErrorString,
        log: (api.nvrtcGetProgramLogSize, api.nvrtcGetProgramLog),
        image: match target {
            Target::Cubin(_) => (api.nvrtcGetCUBINSize, api.nvrtcGetCUBIN),
            Target::Ptx(_) => (api.nvrtcGetPTXSize, api.nvrtcGetPTX),
        },
    }
}
