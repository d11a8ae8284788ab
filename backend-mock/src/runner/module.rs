//! A built source, loaded into this process, and its kernels.

use std::ffi::{CStr, c_char};
use std::fs::{self, File};
use std::io::Write;
use std::os::fd::AsRawFd;
use std::process::Command;
use std::slice;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use libloading::Library;
use rustix::fs::{MemfdFlags, memfd_create};
use shmem_api::backend::{Code, Kernel, Module};
use shmem_api::internal::Cache;
use shmem_api::{Error, Operation, Result};

use super::compiler::{COMPILER, SOURCE_FILE, output_of};
use super::headers::is_ours;
use super::{Interpreter, LineId, Origin, RESIDENT_BLOCKS, SHARED_BYTES, SourceLine, abi};

/// Which engine a source is built for.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Flavour {
    Fast,
    /// Each plain access is passed to the engine too.
    Checked,
}

/// Each PE loads a copy of its own, and so has its own `__device__` variables.
pub(super) struct Loaded {
    pub name: String,
    pub source: String,
    pub image: Vec<u8>,
    pub run: abi::Run,
    /// The kernels that were listed by their C++ names.
    named: Vec<String>,
    /// Whether it includes a vendor's header.
    has_vendor: bool,
    library: Library,
}

/// # Safety
/// As for [`Shmem::load`](shmem_api::Shmem::load).
pub(crate) unsafe fn load(
    backend: &'static str,
    flavour: Flavour,
    cache: &Cache,
    code: &Code,
) -> Result<Arc<dyn Module>> {
    let unsupported = |reason| Error::Unsupported { backend, operation: Operation::Kernel, reason };
    let Code::Source { name, text, options, kernels, .. } = *code else {
        let reason = "the CPU cannot run a GPU's module; pass its source to `Pe::compile`";
        return Err(unsupported(reason.into()));
    };
    let compiler = COMPILER.as_ref().map_err(|why| unsupported(why.clone()))?;
    let image = compiler.build(cache, flavour, name, text, (options, kernels))?;
    // SAFETY: the caller vouches for the source, and `runtime.cpp` gives the function this type.
    let opened = unsafe {
        open(&image).and_then(|library| Ok((*library.get::<abi::Run>("anyshmem_run")?, library)))
    };
    let (run, library) = opened.map_err(|error| {
        let why = error.source().unwrap_or(&*error);
        unsupported(format!("{name} was built, but does not load: {why}; check what CXX names"))
    })?;
    // SAFETY: the address is not used.
    let has_vendor = unsafe { library.get::<*const u8>("anyshmem_has_vendor") }.is_ok();
    let (name, source, named) = (name.into(), text.into(), kernels.iter().map(|&it| it.into()));
    let loaded = Loaded { name, source, image, run, named: named.collect(), has_vendor, library };
    Ok(Arc::new(CpuModule(Arc::new(loaded))))
}

/// Loads from memory, because a temporary folder may forbid execution.
///
/// # Safety
/// The image's constructors are harmless.
unsafe fn open(image: &[u8]) -> Result<Library, Box<dyn std::error::Error>> {
    static OPENED: AtomicU64 = AtomicU64::new(0);
    let mut file = File::from(memfd_create("kernels", MemfdFlags::CLOEXEC)?);
    file.write_all(image)?;
    // The loader takes a path that it knows for the same library, and descriptors are reused. So each
    // path spells a number of its own, in steps that lead nowhere.
    let number = format!("{:b}", OPENED.fetch_add(1, Relaxed));
    let detour = number.replace('0', "/").replace('1', "./");
    // A debugger would take `self` for itself.
    let process = fs::read_link("/proc/self")?;
    let path = format!("/proc/{}/fd/{detour}{}", process.display(), file.as_raw_fd());
    // SAFETY: the caller's promise is the same.
    Ok(unsafe { Library::new(path) }?)
}

struct CpuModule(Arc<Loaded>);

impl Module for CpuModule {
    fn kernel(&self, name: &str) -> Result<Option<Arc<dyn Kernel>>> {
        // SAFETY: `ANYSHMEM_ENTRY` defines a constant `Entry` of this name, with that many sizes.
        let (invoke, sizes) = unsafe {
            let symbol = match self.0.named.iter().position(|named| named == name) {
                Some(index) => format!("anyshmem_entry_{index}"),
                None if name.starts_with(|first: char| first.is_ascii_digit()) => return Ok(None),
                None => format!("anyshmem_entry_{name}"),
            };
            let Ok(entry) = self.0.library.get::<*const abi::Entry>(&*symbol) else {
                return Ok(None);
            };
            let entry = &**entry;
            (entry.invoke, slice::from_raw_parts(entry.sizes, entry.parameters).to_vec())
        };
        Ok(Some(Arc::new(CpuKernel {
            name: name.into(),
            body: Body::Compiled { module: self.0.clone(), invoke, sizes },
        })))
    }
}

pub(crate) struct CpuKernel {
    pub name: String,
    pub(super) body: Body,
}

pub(super) enum Body {
    Compiled { module: Arc<Loaded>, invoke: abi::Invoke, sizes: Vec<usize> },
    Interpreted(Box<dyn Interpreter>),
}

impl Kernel for CpuKernel {
    fn parameter_sizes(&self) -> Option<&[usize]> {
        if let Body::Compiled { sizes, .. } = &self.body { Some(sizes) } else { None }
    }

    fn resident_blocks(&self, _: usize, shared_bytes: usize) -> Result<usize> {
        Ok(if shared_bytes <= SHARED_BYTES { RESIDENT_BLOCKS } else { 0 })
    }
}

/// A line of a kernel's source, or of a file that it includes.
#[derive(Clone, PartialEq)]
pub(crate) struct Line {
    pub file: String,
    pub number: u32,
    pub text: Option<String>,
}

impl From<LineId> for Line {
    fn from(id: LineId) -> Self {
        let SourceLine { file, number, text, .. } = id.get().clone();
        Self { file, number, text }
    }
}

impl CpuKernel {
    fn module(&self) -> Option<&Loaded> {
        if let Body::Compiled { module, .. } = &self.body { Some(module) } else { None }
    }

    pub fn is_interpreted(&self) -> bool {
        self.module().is_none()
    }

    pub fn has_vendor(&self) -> bool {
        self.module().is_some_and(|module| module.has_vendor)
    }

    pub fn line(&self, origin: Origin) -> Line {
        self.module().map_or_else(|| LineId(origin.file as u32).into(), |it| it.line(origin))
    }

    /// The line of an [`Access`](super::Access).
    pub fn line_of_code(&self, code: u32) -> Option<Line> {
        self.module().map_or_else(|| Some(LineId(code).into()), |it| it.line_of_code(code))
    }
}

impl Loaded {
    fn line(&self, Origin { number, file, .. }: Origin) -> Line {
        let name = (self.run as *const c_char).wrapping_offset(file as isize);
        // SAFETY: `ANYSHMEM_HERE` took the distance to a string of this module, which is still loaded.
        let name = (file != 0).then(|| unsafe { CStr::from_ptr(name) }.to_string_lossy());
        self.line_in(name.as_deref().unwrap_or(SOURCE_FILE), number)
    }

    /// `path` is as the compiler saw it.
    fn line_in(&self, path: &str, number: u32) -> Line {
        let Self { name, source, .. } = self;
        let (file, source) = match path.ends_with(SOURCE_FILE) {
            true => (name.clone(), source.clone()),
            false => (path.into(), fs::read_to_string(path).unwrap_or_default()),
        };
        let index = (number as usize).checked_sub(1).filter(|_| !source.contains("#line"));
        let text = index.and_then(|index| source.lines().nth(index)).map(|it| it.trim().into());
        Line { file, number, text }
    }

    /// The line of the code at this offset in a checked module. It takes `addr2line`, which comes with
    /// the compiler's linker, and so is only for reports.
    fn line_of_code(&self, offset: u32) -> Option<Line> {
        let mut image = tempfile::NamedTempFile::new().ok()?;
        image.write_all(&self.image).ok()?;
        let frames = ["addr2line", "llvm-addr2line"].iter().find_map(|tool| {
            let mut command = Command::new(tool);
            output_of(command.args(["-i", "-e"]).arg(image.path()).arg(format!("{offset:#x}"))).ok()
        })?;
        // Innermost first, and our own headers are always inlined.
        frames.lines().find_map(|frame| {
            let (file, rest) = frame.rsplit_once(':')?;
            let number = rest.split(' ').next()?.parse().ok().filter(|&number| number > 0)?;
            (!is_ours(file.rsplit('/').next()?)).then(|| self.line_in(file, number))
        })
    }
}
