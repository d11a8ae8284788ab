//! What a case sees: its PE, its random numbers, and a place to note what is wrong.

use std::cell::RefCell;
use std::fmt::{Debug, Display};
use std::ops::Deref;
use std::panic::Location;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use parking_lot::Mutex;
use shmem_api::{
    Collectives, Device, Error, Operation, Pe, PeStream, PeTeam, Result, Settings, Shmem, Support,
    TeamRank,
};

use crate::job::{PeMain, Start};

/// Given how the world ended, and a way to run another, says what is wrong.
pub(crate) type LastCheck =
    Box<dyn FnOnce(&Result<()>, &dyn Fn() -> Result<()>) -> Result<(), String> + Send>;

/// What one PE has seen of one case.
#[derive(Default)]
pub(crate) struct Findings {
    first_failure: Option<String>,
    failures: usize,
    pub skipped: Option<String>,
    /// This PE only heard that a peer failed, so some other PE must have had the error itself.
    pub is_bystander: bool,
    pub last_check: Option<LastCheck>,
}

impl Findings {
    pub fn fail(&mut self, message: String) {
        self.first_failure.get_or_insert(message);
        self.failures += 1;
    }

    pub fn failure(&self) -> Option<String> {
        self.first_failure.as_ref().map(|first| match self.failures - 1 {
            0 => first.clone(),
            more => format!("{first} (and {more} more)"),
        })
    }
}

/// Derives a seed from another.
pub(crate) fn mix(seed: u64, salt: usize) -> u64 {
    Rng::with_seed(seed ^ (salt as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15)).u64(..)
}

fn is_spread_over_gpus(pe: &Pe<impl Shmem>) -> bool {
    pe.device() != Device::Cpu && pe.supports(Operation::AllReduce) == Support::Emulated
}

fn is_built_in(pe: &Pe<impl Shmem>) -> bool {
    matches!(pe.backend_name(), "nvshmem" | "rocshmem")
}

/// For each PE, a number that it shares with those whose inputs a reduction combines first. Collective.
pub(crate) fn hosts(pe: &Pe<impl Shmem>) -> Result<Vec<usize>> {
    match is_spread_over_gpus(pe) && is_built_in(pe) {
        true => pe.all_gather(pe.world(), &pe.shared().members()[..1]),
        false => Ok(vec![0; pe.n_pes()]),
    }
}

pub(crate) struct Tester<'a, B: Shmem> {
    pe: &'a Pe<B>,
    pub settings: &'a Settings,
    pub is_full: bool,
    pub findings: Arc<Mutex<Findings>>,
    hosts: &'a [usize],
    start: Start<'a, B>,
    seeds: RefCell<Rng>,
}

impl<B: Shmem> Deref for Tester<'_, B> {
    type Target = Pe<B>;

    fn deref(&self) -> &Pe<B> {
        self.pe
    }
}

impl<'a, B: Shmem> Tester<'a, B> {
    pub fn new(
        pe: &'a Pe<B>,
        settings: &'a Settings,
        hosts: &'a [usize],
        start: Start<'a, B>,
        is_full: bool,
        seed: u64,
    ) -> Self {
        let seeds = RefCell::new(Rng::with_seed(seed));
        Self { pe, settings, is_full, findings: Arc::default(), hosts, start, seeds }
    }

    /// A new seed, which is the same on all PEs as long as all of them ask.
    pub fn seed(&self) -> u64 {
        self.seeds.borrow_mut().u64(..)
    }

    pub fn right(&self) -> usize {
        (self.rank() + 1) % self.n_pes()
    }

    pub fn left(&self) -> usize {
        (self.rank() + self.n_pes() - 1) % self.n_pes()
    }

    pub fn is_last(&self) -> bool {
        self.rank() + 1 == self.n_pes()
    }

    /// Whether a stream may reduce floats in any order.
    pub fn uses_vendor_collectives(&self) -> bool {
        let is_chosen = self.settings.collectives == Collectives::Vendor;
        is_spread_over_gpus(self) && (is_chosen || !is_built_in(self))
    }

    /// The members as a stream otherwise reduces them: host by host, and within each in rank order.
    pub fn by_host(&self, team: &PeTeam) -> Vec<Vec<usize>> {
        let mut groups = Vec::<Vec<usize>>::new();
        for &pe in team.members() {
            match groups.iter_mut().find(|group| self.hosts[group[0]] == self.hosts[pe]) {
                Some(group) => group.push(pe),
                None => groups.push(vec![pe]),
            }
        }
        groups
    }

    /// A host barrier of the world.
    #[track_caller]
    pub fn world_barrier(&self) -> Result<()> {
        self.barrier(self.world())
    }

    /// Returns once the work on every PE's `stream` has landed.
    #[track_caller]
    pub fn land(&self, stream: &PeStream) -> Result<()> {
        stream.synchronize()?;
        self.world_barrier()
    }

    /// Gives a faulty backend time to run ahead. No right answer depends on it.
    pub fn delay(&self) {
        std::thread::sleep(Duration::from_millis(3));
    }

    /// The team of the odd PEs, or of the only one.
    #[track_caller]
    pub fn odd_pes(&self) -> Result<Option<PeTeam>> {
        let start = TeamRank(usize::from(self.n_pes() > 1));
        self.split_strided(self.world(), start, 2, (self.n_pes() / 2).max(1))
    }

    /// The bytes in use once everything that all PEs have dropped is reclaimed. Collective.
    #[track_caller]
    pub fn settled_use(&self) -> Result<usize> {
        self.alloc::<u8>(0)?;
        Ok(self.heap_usage().in_use)
    }

    /// Runs `main` in a second world, of one PE where PEs are threads. Collective.
    pub fn in_another_world(&self, main: PeMain<B>) -> Result<()> {
        let mut settings = self.settings.clone();
        (settings.pes, settings.pretend_hosts) = (1, 1.into());
        (self.start)(&settings, main)
    }

    /// For a reason that only shows while the case runs. All PEs must give it.
    pub fn skip(&self, reason: impl Display) -> Result<()> {
        self.findings.lock().skipped = Some(reason.to_string());
        Ok(())
    }

    /// Sets the check that is made once the world has ended.
    pub fn afterwards(
        &self,
        check: impl FnOnce(&Result<()>, &dyn Fn() -> Result<()>) -> Result<(), String> + Send + 'static,
    ) {
        self.findings.lock().last_check = Some(Box::new(check));
    }

    #[track_caller]
    pub fn fail(&self, message: impl Display) {
        let site = Location::caller();
        let file = site.file().rsplit('/').next().unwrap_or_default();
        self.findings.lock().fail(format!("{message} [{file}:{}]", site.line()));
    }

    #[track_caller]
    pub fn check(&self, holds: bool, otherwise: impl Display) {
        if !holds {
            self.fail(otherwise);
        }
    }

    #[track_caller]
    pub fn check_eq<T: PartialEq + Debug>(&self, what: impl Display, found: T, expected: T) {
        if found != expected {
            self.fail(format_args!("{what}: expected {expected:?}, found {found:?}"));
        }
    }

    /// Checks that each element is what `expected` gives for its index.
    #[track_caller]
    pub fn check_each<T: PartialEq + Debug + Copy>(
        &self,
        what: impl Display,
        found: &[T],
        expected: impl Fn(usize) -> T,
    ) {
        if let Some(index) = (0..found.len()).find(|&index| found[index] != expected(index)) {
            let what = format_args!("{what}, element {index} of {}", found.len());
            self.check_eq(what, found[index], expected(index));
        }
    }

    /// Use [`refused!`].
    #[track_caller]
    pub fn check_error(
        &self,
        call: &str,
        error: Option<Error>,
        (pattern, matches): (&str, &dyn Fn(&Error) -> bool),
        mentions: &[&str],
    ) {
        match error {
            None => self.fail(format_args!("`{call}` succeeded, but must give {pattern}")),
            Some(error) if !matches(&error) => {
                self.fail(format_args!("`{call}` must give {pattern}, but gave: {error}"));
            }
            Some(error) => {
                let message = error.to_string();
                if let Some(word) = mentions.iter().find(|word| !message.contains(*word)) {
                    self.fail(format_args!("the error of `{call}` lacks {word:?}: {message}"));
                }
            }
        }
    }
}

/// Checks that a call gives an error that matches a pattern, and whose message has these words.
macro_rules! refused {
    ($pe:expr, $call:expr, $pattern:pat $(if $guard:expr)? $(, $mention:expr)* $(,)?) => {
        $pe.check_error(
            stringify!($call),
            $call.err(),
            (stringify!($pattern $(if $guard)?), &|error| matches!(*error, $pattern $(if $guard)?)),
            &[$($mention),*],
        )
    };
}
pub(crate) use refused;
