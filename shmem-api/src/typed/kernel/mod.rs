//! The program's own kernels: compiling, looking up and launching.

mod arg;

use std::ffi::c_void;
use std::fmt;
use std::panic::Location;
use std::sync::Arc;

use crate::backend::{self, Argument, Code, Site};
use crate::grid::check_threads;
use crate::typed::pe::Pe;
use crate::typed::stream::PeStream;
use crate::typed::world::World;
use crate::watch::About;
use crate::{Error, Grid, Operation, Result, Shmem};
pub use arg::KernelArg;

/// What CUDA and HIP let a kernel's parameters add up to.
const MAX_ARGUMENT_BYTES: usize = 4096;

fn invalid(reason: String) -> Error {
    Error::invalid(Operation::Kernel, reason)
}

fn check_no_nul(what: &str, text: &str) -> Result<()> {
    match text.find('\0') {
        Some(at) => Err(invalid(format!("{what} has a NUL at byte {at}; remove it"))),
        None => Ok(()),
    }
}

/// Kernels. A module stays loaded until the finish.
///
/// On a GPU, loading can wait for the whole device. Load before you queue work that waits for a peer.
impl<B: Shmem> Pe<B> {
    /// Compiles CUDA C++, which gets its SHMEM calls by `#include <anyshmem.cuh>`, and loads it.
    /// The result is cached on disk.
    ///
    /// `name` stands for the source in the compiler's log and in reports. `options` go to the
    /// backend's compiler; `-DNAME=value` and `-Ifolder` mean the same to all of them.
    ///
    /// Not collective. On return its kernels can be looked up.
    ///
    /// # Safety
    /// The options are harmless, and so is any code of the source that runs on loading.
    ///
    /// # Errors
    /// [`Error::Compile`] with the compiler's log, [`Error::Unsupported`] with what to install, or
    /// [`Error::Capturing`].
    #[track_caller]
    pub unsafe fn compile(&self, name: &str, source: &str, options: &[&str]) -> Result<Module> {
        // SAFETY: the caller's promise is the same.
        unsafe { self.compile_named(name, source, options, &[]) }
    }

    /// A [`compile`](Self::compile) for kernels that are not `extern "C"`. Each of `kernels` is a C++
    /// name, such as `shift` or `halo::exchange<float, 4>`, which [`Module::kernel`] then takes as it is
    /// spelt here. A template is instantiated for it.
    ///
    /// # Safety
    /// As for `compile`. The names count as source.
    ///
    /// # Errors
    /// As for `compile`.
    #[doc(alias = "nvrtcAddNameExpression")]
    #[track_caller]
    pub unsafe fn compile_named(
        &self,
        name: &str,
        source: &str,
        options: &[&str],
        kernels: &[&str],
    ) -> Result<Module> {
        if let Some(bad) =
            kernels.iter().find(|it| it.trim().is_empty() || it.contains(char::is_control))
        {
            return Err(invalid(format!("{bad:?} cannot name a kernel; use a name on one line")));
        }
        if name.is_empty() || name.contains(|c: char| c.is_control() || c == '"' || c == '\\') {
            return Err(invalid(format!(
                "{name:?} cannot name a source; use a name like \"ring.cu\""
            )));
        }
        check_no_nul("the source", source)?;
        options.iter().try_for_each(|option| check_no_nul("an option", option))?;
        let code = Code::Source { name, text: source, options, kernels };
        // SAFETY: the caller's promise is the same.
        unsafe { self.load_code(name, &code, Location::caller()) }
    }

    /// Loads what nvcc, hipcc or Triton has built: a cubin, a fatbin, PTX or a code object. If it
    /// calls the vendor's library, that is made ready too.
    ///
    /// Not collective. On return its kernels can be looked up.
    ///
    /// # Safety
    /// The image is whole. Any vendor code in it is of the release that this PE runs.
    ///
    /// # Errors
    /// [`Error::Invalid`] if the driver refuses it, [`Error::Unsupported`] on a backend with no GPU,
    /// or [`Error::Capturing`].
    #[track_caller]
    pub unsafe fn load_module(&self, image: &[u8]) -> Result<Module> {
        if image.is_empty() {
            return Err(invalid("the image is empty; pass the compiled module's bytes".into()));
        }
        // SAFETY: the caller's promise is the same.
        unsafe { self.load_code("the loaded image", &Code::Image(image), Location::caller()) }
    }

    /// Makes the vendor's device calls work in a `CUmodule` or `hipModule_t` that the caller has
    /// loaded (`nvshmemx_cumodule_init`, `rocshmem_hipmodule_init`). Doing so again changes nothing.
    ///
    /// Not collective. On return its kernels can be looked up.
    ///
    /// # Safety
    /// `raw` is a module on this PE's device, and stays loaded until the finish. Any vendor code in
    /// it is of the release that this PE runs.
    ///
    /// # Errors
    /// As for [`load_module`](Self::load_module).
    #[track_caller]
    pub unsafe fn register_module(&self, raw: *mut c_void) -> Result<Module> {
        if raw.is_null() {
            return Err(invalid("the module's handle is null; load the module first".into()));
        }
        // SAFETY: the caller's promise is the same.
        unsafe { self.load_code("the registered module", &Code::Loaded(raw), Location::caller()) }
    }

    /// # Safety
    /// As for [`Shmem::load`].
    unsafe fn load_code(&self, name: &str, code: &Code, site: Site) -> Result<Module> {
        let _span = self.noted_span(Operation::Kernel, site, About::Nothing);
        self.check()?;
        self.world.check_not_capturing(Operation::Kernel)?;
        // SAFETY: the caller's promise is the same.
        let module = self.world.escalate(unsafe { self.backend.load(code, site) })?;
        Ok(Module { world: self.world.clone(), module, name: name.into() })
    }
}

/// Loaded kernels, from [`Pe::compile`], [`Pe::load_module`] or [`Pe::register_module`].
#[derive(Clone)]
pub struct Module {
    world: Arc<World>,
    module: Arc<dyn backend::Module>,
    name: Arc<str>,
}

impl Module {
    /// Looks up a kernel. On a GPU this finishes loading it, which can wait for the whole device.
    ///
    /// # Errors
    /// [`Error::Invalid`] if there is none of this name.
    pub fn kernel(&self, name: &str) -> Result<Kernel> {
        self.world.check()?;
        check_no_nul("the kernel's name", name)?;
        let kernel = self.world.escalate(self.module.kernel(name))?.ok_or_else(|| {
            invalid(format!(
                "{} has no kernel called {name:?}; declare it `extern \"C\" __global__`, or list it \
                 in `Pe::compile_named`",
                self.name
            ))
        })?;
        Ok(Kernel::new(&self.world, kernel, name))
    }
}

impl fmt::Debug for Module {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Module({} of PE {})", self.name, self.world.rank)
    }
}

/// A kernel that [`PeStream::launch`] can run, from [`Module::kernel`].
#[derive(Clone)]
pub struct Kernel {
    pub(crate) world: Arc<World>,
    pub(crate) kernel: Arc<dyn backend::Kernel>,
    pub(crate) name: Arc<str>,
    /// That of its name in the journal.
    key: u64,
}

impl Kernel {
    pub(crate) fn new(world: &Arc<World>, kernel: Arc<dyn backend::Kernel>, name: &str) -> Self {
        let key = world.journal.as_ref().map_or(0, |journal| journal.name(name));
        Self { world: world.clone(), kernel, name: name.into(), key }
    }

    /// The most blocks that a [cooperative](Grid::cooperative) launch can have, when each has
    /// `threads` threads and `shared_bytes` of dynamic shared memory. It is at least 1, and can
    /// differ between PEs.
    ///
    /// # Errors
    /// [`Error::Invalid`] if even one such block is too large.
    pub fn resident_blocks(&self, threads: usize, shared_bytes: usize) -> Result<usize> {
        self.world.check()?;
        let blocks = self.kernel.resident_blocks(check_threads(threads)?, shared_bytes);
        match self.world.escalate(blocks)? {
            0 => Err(invalid(format!(
                "a block of {} with {threads} threads and {shared_bytes} bytes of dynamic shared \
                 memory does not fit the device; ask for fewer of either",
                self.name
            ))),
            blocks => Ok(blocks),
        }
    }

    fn check_grid(&self, grid: &Grid) -> Result<()> {
        let (blocks, threads) = grid.check()?;
        let most = self.resident_blocks(threads, grid.shared_bytes())?;
        if grid.is_cooperative() && blocks > most {
            return Err(invalid(format!(
                "a cooperative launch of {} has {blocks} blocks, but only {most} of {threads} \
                 threads can run at once; ask `Kernel::resident_blocks`",
                self.name
            )));
        }
        Ok(())
    }

    fn check_arguments(&self, arguments: &[Argument]) -> Result<()> {
        let (name, sizes) = (&self.name, || arguments.iter().map(Argument::size));
        let total: usize = sizes().sum();
        if total > MAX_ARGUMENT_BYTES || sizes().any(|size| size == 0) {
            return Err(invalid(format!(
                "the arguments of {name} have {:?} bytes, but none may be empty and all must fit in \
                 {MAX_ARGUMENT_BYTES}; pass large data in a buffer",
                sizes().collect::<Vec<_>>()
            )));
        }
        let Some(expected) = self.kernel.parameter_sizes() else { return Ok(()) };
        if expected.len() != arguments.len() {
            let (expected, found) = (expected.len(), arguments.len());
            return Err(invalid(format!(
                "{name} takes {expected} arguments, but was given {found}"
            )));
        }
        let fits = |index: usize| match arguments[index] {
            // NVSHMEM's own handle.
            Argument::Team { .. } if expected[index] == size_of::<i32>() => true,
            argument => argument.size() == expected[index],
        };
        match sizes().zip(expected).enumerate().find(|&(index, _)| !fits(index)) {
            Some((index, (found, expected))) => Err(invalid(format!(
                "argument {index} of {name}, counting from 0, has {found} bytes, but its parameter \
                 has {expected}; give a number its type, as in `&(count as u32)`"
            ))),
            None => Ok(()),
        }
    }
}

impl fmt::Debug for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Kernel({} of PE {})", self.name, self.world.rank)
    }
}

/// Kernels.
impl PeStream {
    /// Queues a kernel. Not collective. Later work on the stream starts once its blocks have ended;
    /// its puts, signals and atomics land as if the stream had queued them itself.
    ///
    /// The launch, or the graph that captures it, keeps the arguments' memory alive.
    ///
    /// On the mock, this example needs a C++ compiler.
    ///
    /// ```no_run
    /// # use anyshmem::Grid;
    /// const SOURCE: &str = r#"
    ///     #include <anyshmem.cuh>
    ///     using namespace anyshmem;
    ///     extern "C" __global__ void greet(int* inbox) {
    ///       put_value(inbox, my_pe(), (my_pe() + 1) % n_pes());
    ///     }"#;
    ///
    /// anyshmem::mock::run(2, |pe| {
    ///     // SAFETY: the source runs nothing on loading.
    ///     let greet = unsafe { pe.compile("greet.cu", SOURCE, &[]) }?.kernel("greet")?;
    ///     let (inbox, stream) = (pe.alloc::<i32>(1)?, pe.stream()?);
    ///     // SAFETY: the kernel takes a pointer to one `int`.
    ///     unsafe { stream.launch(&greet, Grid::new(1, 1), &[&inbox]) }?;
    ///     stream.barrier(pe.world())?; // lands the kernel's put
    ///     stream.synchronize()?;
    ///     assert_eq!(pe.to_vec(&inbox)?, [1 - pe.rank() as i32]);
    ///     Ok(())
    /// });
    /// ```
    ///
    /// # Safety
    /// The arguments have the types of the kernel's parameters. The kernel has no undefined
    /// behaviour, and touches only their memory, on any PE, or memory that is otherwise kept alive
    /// until its work has landed.
    ///
    /// # Errors
    /// [`Error::Invalid`] for a grid that does not fit, and, where the backend can tell, for the
    /// wrong number or size of arguments. [`Error::OtherWorld`].
    #[track_caller]
    pub unsafe fn launch(
        &self,
        kernel: &Kernel,
        grid: Grid,
        args: &[&dyn KernelArg],
    ) -> Result<()> {
        let site = Location::caller();
        self.world.check_owns(&kernel.world, "kernel")?;
        kernel.check_grid(&grid)?;
        let leases = || args.iter().filter_map(|arg| arg.passed().lease);
        leases().try_for_each(|lease| self.world.check_owns(&lease.world, "buffer or team"))?;
        let arguments: Vec<_> = args.iter().map(|arg| arg.passed().argument).collect();
        kernel.check_arguments(&arguments)?;
        let _span = self.noted_span(Operation::Kernel, site, About::Kernel { name: kernel.key });
        // SAFETY: the caller vouches for the kernel, and noting the use keeps the arguments' memory.
        let launched = unsafe { self.stream.launch(&kernel.kernel, &grid, &arguments, site) };
        self.note_uses(leases());
        self.world.escalate(launched)
    }
}
