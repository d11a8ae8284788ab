//! How a backend is found and started.

use super::Shmem;
use crate::platform::Requirement;
use crate::{Error, Operation, Result, Settings, Support};

/// Starts one kind of backend. Register an outside one with
/// [`register_backend!`](crate::register_backend).
pub trait Provider: Sync + 'static {
    /// The backend that it starts.
    type Backend;

    /// The name that `SHMEM_BACKEND` selects, in lower case.
    fn name(&self) -> &'static str;

    /// Detection tries the highest priority first. The GPU backends have 100 and the mock has 0.
    /// With `None`, the default, the backend is used only when it is named.
    fn priority(&self) -> Option<i32> {
        None
    }

    /// What it needs of the GPUs. A backend that uses GPUs names their vendors here; one that names
    /// none is taken to run on the CPU.
    fn requirement(&self) -> Requirement {
        Requirement::new()
    }

    /// What [`Shmem::supports`] would say in a job whose PEs all have each other mapped, or in one
    /// whose PEs do not. `None`, the default, means that only a running job can tell.
    fn supports(&self, operation: Operation, all_mapped: bool) -> Option<Support> {
        let _ = (operation, all_mapped);
        None
    }

    /// Checks that the backend could start here, and describes what it found, such as a library's
    /// path and version. It has no side effect that a program could see.
    ///
    /// # Errors
    /// [`Error::Unavailable`] if something that it needs is absent, saying what and how to get it;
    /// detection then moves on. Any other error means present but broken, and ends detection.
    fn probe(&self, settings: &Settings) -> Result<String>;

    /// The release of the library that [`probe`](Self::probe) found, such as `NVSHMEM 3.4.5`. A
    /// launcher's job starts only if all its PEs give the same.
    fn version(&self, settings: &Settings) -> Option<String> {
        let _ = settings;
        None
    }

    /// Starts a world that lives wholly in this process, and gives its PEs in rank order:
    /// `settings.pes` of them if PEs can be threads, and otherwise one.
    ///
    /// # Errors
    /// The backend cannot start.
    fn start(&self, settings: &Settings) -> Result<Vec<Self::Backend>>;

    /// Whether its processes find each other by a [`unique_id`](Self::unique_id). If they do so
    /// through their launcher instead, [`join`](Self::join) gets an empty id, and a job on several
    /// hosts needs no shared folder.
    fn needs_unique_id(&self) -> bool {
        true
    }

    /// Makes the bytes by which the processes of one world find each other.
    ///
    /// # Errors
    /// The backend cannot start, or cannot span processes.
    fn unique_id(&self, settings: &Settings) -> Result<Vec<u8>> {
        let _ = settings;
        Err(single_process(self.name()))
    }

    /// Joins a world as one of its processes. Collective.
    ///
    /// # Errors
    /// The backend cannot start, cannot span processes, or a PE did not arrive in time.
    fn join(&self, join: &Join, settings: &Settings) -> Result<Self::Backend> {
        let _ = (join, settings);
        Err(single_process(self.name()))
    }
}

fn single_process(backend: &'static str) -> Error {
    let reason = "its PEs cannot be separate processes; start the program without a launcher";
    Error::Unavailable { backend, reason: reason.into() }
}

/// This process's place in a world that it is about to join.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Join {
    /// What [`Provider::unique_id`] gave one of the processes.
    pub id: Vec<u8>,
    /// This PE's rank.
    pub rank: usize,
    /// How many PEs there are.
    pub n_pes: usize,
    /// This PE's rank among those of its host, and their number, if a launcher said so. Without
    /// it, a GPU backend uses the calling thread's current device.
    pub local: Option<(usize, usize)>,
    /// The GPU that the launcher gave this PE, if it is not that of its local rank.
    pub gpu: Option<usize>,
    /// Whether every PE is known to have come this far, so that a long start is slow and not short of one.
    pub has_everyone: bool,
}

impl Join {
    /// A place in the world that `id` names.
    ///
    /// # Errors
    /// [`Error::NoSuchPe`] unless `rank < n_pes`.
    pub fn new(id: Vec<u8>, rank: usize, n_pes: usize) -> Result<Self> {
        if rank >= n_pes {
            return Err(Error::NoSuchPe { rank, size: n_pes });
        }
        Ok(Self { id, rank, n_pes, local: None, gpu: None, has_everyone: n_pes == 1 })
    }
}

/// Names a world that has yet to be joined. One process makes it, and passes its bytes to the
/// others in any way that it likes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct UniqueId {
    backend: String,
    payload: Vec<u8>,
}

const ID_PREFIX: &[u8] = b"anyshmem1:";

impl UniqueId {
    /// Wraps what the provider called `backend` made.
    pub fn new(backend: &str, payload: Vec<u8>) -> Self {
        Self { backend: backend.into(), payload }
    }

    /// The backend that made it, which is the one that joining uses.
    pub fn backend(&self) -> &str {
        &self.backend
    }

    /// The backend's own bytes.
    pub fn payload(&self) -> &[u8] {
        &self.payload
    }

    /// The bytes to send to the other processes.
    pub fn to_bytes(&self) -> Vec<u8> {
        [ID_PREFIX, self.backend.as_bytes(), b":", &self.payload].concat()
    }

    /// Reads what [`to_bytes`](Self::to_bytes) gave.
    ///
    /// # Errors
    /// [`Error::Launch`] if the bytes are something else.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let parsed = bytes.strip_prefix(ID_PREFIX).and_then(|rest| {
            let colon = rest.iter().position(|&byte| byte == b':')?;
            Some(Self::new(str::from_utf8(&rest[..colon]).ok()?, rest[colon + 1..].to_vec()))
        });
        parsed.ok_or_else(|| Error::Launch {
            reason: format!(
                "these {} bytes are not a unique id; pass what `UniqueId::to_bytes` gave, unchanged",
                bytes.len()
            ),
        })
    }
}

/// A provider whose backends pass through `wrap`, so that different providers fit one list.
#[derive(Debug)]
pub struct Wrapped<P: Provider + ?Sized, B> {
    /// The provider.
    pub provider: &'static P,
    /// Converts what it starts.
    pub wrap: fn(P::Backend) -> B,
}

#[deny(clippy::missing_trait_methods)]
impl<P: Provider + ?Sized, B: 'static> Provider for Wrapped<P, B> {
    type Backend = B;

    fn name(&self) -> &'static str {
        self.provider.name()
    }

    fn priority(&self) -> Option<i32> {
        self.provider.priority()
    }

    fn requirement(&self) -> Requirement {
        self.provider.requirement()
    }

    fn supports(&self, operation: Operation, all_mapped: bool) -> Option<Support> {
        self.provider.supports(operation, all_mapped)
    }

    fn probe(&self, settings: &Settings) -> Result<String> {
        self.provider.probe(settings)
    }

    fn version(&self, settings: &Settings) -> Option<String> {
        self.provider.version(settings)
    }

    fn start(&self, settings: &Settings) -> Result<Vec<B>> {
        Ok(self.provider.start(settings)?.into_iter().map(self.wrap).collect())
    }

    fn needs_unique_id(&self) -> bool {
        self.provider.needs_unique_id()
    }

    fn unique_id(&self, settings: &Settings) -> Result<Vec<u8>> {
        self.provider.unique_id(settings)
    }

    fn join(&self, join: &Join, settings: &Settings) -> Result<B> {
        self.provider.join(join, settings).map(self.wrap)
    }
}

type Outside = &'static dyn Provider<Backend = Box<dyn Shmem>>;

/// An entry in the list of outside backends.
#[allow(missing_debug_implementations, reason = "only the macro names it")]
pub struct Registration(pub Outside);

inventory::collect!(Registration);

/// The providers that [`register_backend!`](crate::register_backend) has added to this program.
pub fn registered() -> impl Iterator<Item = Outside> {
    inventory::iter::<Registration>.into_iter().map(|registration| registration.0)
}

/// Adds an outside backend to every program that links the calling crate.
///
/// The argument is a constant that implements [`Provider`](crate::backend::Provider). The linker
/// drops a crate that is never named, so a program needs at least `use my_backend as _;`.
#[macro_export]
macro_rules! register_backend {
    ($provider:expr) => {
        $crate::internal::inventory::submit! {
            $crate::internal::Registration(&$crate::internal::Wrapped {
                provider: &$provider,
                wrap: |backend| -> ::std::boxed::Box<dyn $crate::Shmem> {
                    ::std::boxed::Box::new(backend)
                },
            })
        }
    };
}
