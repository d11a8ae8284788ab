//! A case, and what it needs of its world.

use shmem_api::{Collectives, Operation, Result, Settings, Shmem, Support};

use crate::Options;
use crate::tester::Tester;

pub(crate) const SMALL_HEAP: usize = 1 << 20;
pub(crate) const FEW_TEAMS: usize = 3;
/// Holds the cases that cannot be skipped halfway, because they hold a stream back or end their world.
const LEAST_HEAP: usize = 16 << 20;

/// The settings that a case needs. Neighbouring cases with the same ones share a world.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Setup {
    Ordinary,
    /// [`SMALL_HEAP`] and [`FEW_TEAMS`].
    Cramped,
    ShortTimeout,
}

impl Setup {
    pub fn apply(self, settings: &Settings, options: &Options) -> Settings {
        let mut settings = settings.clone();
        // The cases are written for the default number of teams.
        settings.max_teams = settings.max_teams.max(Settings::default().max_teams);
        settings.symmetric_size = settings.symmetric_size.map(|size| size.max(LEAST_HEAP));
        match self {
            Self::Ordinary => {}
            Self::Cramped => {
                (settings.symmetric_size, settings.max_teams) = (Some(SMALL_HEAP), FEW_TEAMS);
            }
            Self::ShortTimeout => settings.timeout = settings.timeout.min(options.short_timeout),
        }
        settings
    }
}

/// A function that all PEs run in step. It notes wrong values on its [`Tester`] and carries on. An
/// error leaves the PEs out of step, so it costs the world, and the next case gets a new one.
pub(crate) struct Case<B: Shmem> {
    pub name: String,
    pub body: fn(&Tester<B>) -> Result<()>,
    pub setup: Setup,
    pub only_in_full: bool,
    pub ends_world: bool,
    least_pes: usize,
    operations: Vec<Operation>,
    needs_own_collectives: bool,
}

impl<B: Shmem> Case<B> {
    pub fn new(module: &str, name: &str, body: fn(&Tester<B>) -> Result<()>) -> Self {
        Self {
            name: format!("{}::{name}", module.rsplit("::").next().unwrap_or(module)),
            body,
            setup: Setup::Ordinary,
            only_in_full: false,
            ends_world: false,
            least_pes: 1,
            operations: Vec::new(),
            needs_own_collectives: false,
        }
    }

    pub fn setup(self, setup: Setup) -> Self {
        Self { setup, ..self }
    }

    pub fn full(self) -> Self {
        Self { only_in_full: true, ..self }
    }

    /// The case gives its last check to [`Tester::afterwards`].
    pub fn ends_world(self) -> Self {
        Self { ends_world: true, ..self }
    }

    pub fn pes(self, least_pes: usize) -> Self {
        Self { least_pes, ..self }
    }

    pub fn needs<const N: usize>(mut self, operations: [Operation; N]) -> Self {
        self.operations.extend(operations);
        self
    }

    /// The members of a collective do not all make the same call, which a vendor's library cannot survive.
    pub fn breaks_a_collective(self) -> Self {
        Self { needs_own_collectives: true, ..self.pes(2).ends_world() }
    }

    /// It is the same on all PEs.
    pub fn reason_to_skip(&self, pe: &Tester<B>) -> Option<String> {
        if pe.n_pes() < self.least_pes {
            return Some(format!("needs {} PEs", self.least_pes));
        }
        let is_forced = pe.settings.collectives == Collectives::Vendor;
        if self.needs_own_collectives && is_forced && pe.uses_vendor_collectives() {
            let reason = "SHMEM_COLLECTIVES=vendor would leave a kernel spinning, \
                          which harms a shared GPU";
            return Some(reason.into());
        }
        let missing = self.operations.iter().find(|&&it| pe.supports(it) == Support::Missing);
        missing.map(|operation| format!("the backend says that {operation} is missing"))
    }
}

/// Lists a module's cases, each with calls of [`Case`]'s builders after a colon.
macro_rules! cases {
    ($($body:ident $(: $($builder:ident($($argument:expr)?))+)?,)*) => {
        pub(super) fn cases<B: shmem_api::Shmem>() -> Vec<crate::case::Case<B>> {
            vec![$(
                crate::case::Case::new(module_path!(), stringify!($body), $body)
                    $($(.$builder($($argument)?))+)?
            ),*]
        }
    };
}
pub(crate) use cases;
