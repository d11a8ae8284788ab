//! Running a closure under many seeds.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Range, RangeInclusive};
use std::time::Duration;

use shmem_api::{Collectives, Error, Pe, PretendHosts, Result, Settings, Shmem};

use super::engine::Engine;
use super::{CheckShmem, Options, Report, ReportKind};

/// Runs `program` on `n_pes` PEs, once for each default seed, and gives each PE's result under the
/// first. [`Checker`] has the options.
///
/// ```should_panic
/// shmem_backend_mock::run(2, |pe| {
///     let (inbox, outbox) = (pe.alloc::<u32>(8)?, pe.alloc::<u32>(8)?);
///     let stream = pe.stream()?;
///     stream.put(&inbox, &outbox, 1 - pe.rank())?;
///     stream.sync(pe.world())?; // A race: `barrier` would have completed the put.
///     stream.synchronize()?;
///     pe.to_vec(&inbox)
/// });
/// ```
///
/// # Panics
/// With the [`Report`], if a seed uncovers a fault or a PE fails.
#[track_caller]
pub fn run<T: Send>(n_pes: usize, program: impl Fn(&Pe<CheckShmem>) -> Result<T> + Sync) -> Vec<T> {
    Checker::new(n_pes).run(program)
}

/// The options of a checked run; [`Builder`] documents them.
pub type Checker = Builder<CheckShmem>;

/// The options of a checked run whose closure gets a `Pe<B>`. Name it as `Checker`.
///
/// Of the environment, only `SHMEM_SEED`, `SHMEM_SEEDS`, `SHMEM_TRACE` and `SHMEM_CACHE_DIR` have an effect.
///
/// ```
/// use shmem_backend_mock::{Checker, ReportKind};
///
/// let report = Checker::new(2).seeds(0..100).without_peer_access().try_run(|pe| {
///     let team = if pe.rank() == 0 { pe.world() } else { pe.node() };
///     pe.barrier(team)
/// });
/// assert_eq!(report.unwrap_err().kind(), ReportKind::Mismatch);
/// ```
#[must_use]
pub struct Builder<B> {
    settings: Settings,
    options: Options,
    seeds: Option<Range<u64>>,
    backend: PhantomData<fn() -> B>,
}

impl<B: Shmem + From<CheckShmem>> Builder<B> {
    /// A world of `n_pes` PEs, from 1 to 1024, with the default settings.
    pub fn new(n_pes: usize) -> Self {
        let mut settings = Settings::default();
        settings.pes = n_pes;
        Self { settings, options: Options::default(), seeds: None, backend: PhantomData }
    }

    /// The schedules to try, in place of `0..32` or `0..SHMEM_SEEDS`. `SHMEM_SEED` overrides this.
    pub fn seeds(mut self, seeds: Range<u64>) -> Self {
        self.seeds = Some(seeds);
        self
    }

    /// Maps no peer's memory, as between hosts: `peer_ptr` and `peer_view` give `None`.
    pub fn without_peer_access(mut self) -> Self {
        self.settings.peer_access = false;
        self
    }

    /// Cuts the world into this many hosts, or into hosts of these sizes. A PE maps only its own host's
    /// memory, and `node` and `shared` follow.
    pub fn pretend_hosts(mut self, hosts: impl Into<PretendHosts>) -> Self {
        self.settings.pretend_hosts = hosts.into();
        self
    }

    /// Limits each PE's symmetric heap, as `SHMEM_SYMMETRIC_SIZE` does.
    pub fn heap_size(mut self, bytes: usize) -> Self {
        self.settings.symmetric_size = Some(bytes);
        self
    }

    /// Limits how many split teams can exist at once, as `SHMEM_MAX_TEAMS` does.
    pub fn max_teams(mut self, teams: usize) -> Self {
        self.settings.max_teams = teams;
        self
    }

    /// Combines the members of each reduction on a stream in an order that the seed picks, as a
    /// vendor's reduction may.
    pub fn vary_reduction_order(mut self) -> Self {
        self.settings.collectives = Collectives::Vendor;
        self
    }

    /// Fails a symmetric allocation on all PEs with [`Error::OutOfMemory`]. Those that are not empty
    /// are numbered from 0.
    pub fn fail_allocation(mut self, number: u64) -> Self {
        self.options.failed_allocations.push(number);
        self
    }

    /// Lets `pe` die after it has made `calls` calls; allocations and splits do not count. Its next
    /// call fails, and the other PEs get [`Error::PeerFailed`].
    pub fn kill(mut self, pe: usize, calls: u64) -> Self {
        self.options.kills.push((pe, calls));
        self
    }

    /// How many polls in a row may show nothing new before they count as endless. The default is 100,000.
    pub fn poll_limit(mut self, polls: u64) -> Self {
        self.options.poll_limit = polls;
        self
    }

    /// How many calls a PE may make before it counts as endless. The default is 2,000,000.
    pub fn call_limit(mut self, calls: u64) -> Self {
        self.options.call_limit = calls;
        self
    }

    /// How long the running PE may stay outside SHMEM. The default is a minute. Then every call fails,
    /// and if that does not bring the PE back, the report is printed and the process aborts. It is also
    /// how long one block of a kernel may compute.
    pub fn wall_limit(mut self, limit: Duration) -> Self {
        self.options.wall_limit = limit.max(Duration::from_millis(10));
        self
    }

    /// Runs `program` once for each seed, and gives each PE's result under the first.
    ///
    /// # Panics
    /// With the [`Report`], if a seed uncovers a fault or a PE fails.
    #[track_caller]
    pub fn run<T: Send>(&self, program: impl Fn(&Pe<B>) -> Result<T> + Sync) -> Vec<T> {
        match self.try_run(program) {
            Ok(results) => results,
            Err(report) => panic!("{report}"),
        }
    }

    /// Like [`run`](Self::run), but returns the report.
    ///
    /// # Errors
    /// The report of the first seed that has one.
    pub fn try_run<T: Send>(
        &self,
        program: impl Fn(&Pe<B>) -> Result<T> + Sync,
    ) -> Result<Vec<T>, Report> {
        self.explore(false, program, |_, _| Ok(()))
    }

    /// Like [`run`](Self::run), but each PE must also give the same result under every seed.
    ///
    /// # Panics
    /// Also with a report of [`ReportKind::Unstable`], if one does not.
    #[track_caller]
    pub fn run_comparing<T: Send + PartialEq + fmt::Debug>(
        &self,
        program: impl Fn(&Pe<B>) -> Result<T> + Sync,
    ) -> Vec<T> {
        match self.try_run_comparing(program) {
            Ok(results) => results,
            Err(report) => panic!("{report}"),
        }
    }

    /// Like [`run_comparing`](Self::run_comparing), but returns the report.
    ///
    /// # Errors
    /// The report of the first seed that has one, or whose results differ from the first seed's.
    pub fn try_run_comparing<T: Send + PartialEq + fmt::Debug>(
        &self,
        program: impl Fn(&Pe<B>) -> Result<T> + Sync,
    ) -> Result<Vec<T>, Report> {
        self.explore(true, program, |first, other| {
            let differing = first.1.iter().zip(&other.1).position(|(one, other)| one != other);
            let shown =
                |pe: usize| [first, other].map(|(seed, all)| (*seed, format!("{:?}", all[pe])));
            differing.map_or(Ok(()), |pe| Err(Report::of_results(pe, shown(pe))))
        })
    }

    fn explore<T: Send>(
        &self,
        compares: bool,
        program: impl Fn(&Pe<B>) -> Result<T> + Sync,
        compare: impl Fn(&(u64, Vec<T>), &(u64, Vec<T>)) -> Result<(), Report>,
    ) -> Result<Vec<T>, Report> {
        let Plan { settings, mut options, seeds } = self.plan(compares)?;
        let run = |options: &Options, seed| {
            let engine =
                Engine::start(&settings, options.clone(), seed).map_err(Report::of_setup)?;
            let backends = CheckShmem::all(&engine).into_iter().map(B::from).collect();
            let results = shmem_api::run(backends, &settings, &program).map_err(Report::of_setup);
            let control = engine.lock();
            Ok((control.report().cloned().map_or(results, Err), control.has_threads))
        };
        let mut first = None;
        for seed in seeds.into_iter().flatten() {
            let (mut outcome, has_threads) = run(&options, seed)?;
            let took_long = outcome.as_ref().is_err_and(|it| it.kind() == ReportKind::Blocked);
            // Looking for threads is slow, so it began only once one showed. That run would not replay.
            if has_threads && !options.expects_threads && !took_long {
                options.expects_threads = true;
                let (again, _) = run(&options, seed)?;
                outcome = again.and_then(|results| outcome.map(|_| results));
            }
            let this = (seed, outcome?);
            match &first {
                Some(first) => compare(first, &this)?,
                None => first = Some(this),
            }
        }
        Ok(first.expect("a plan has a seed").1)
    }

    /// If the run `compares` results, a replay needs the first seed too.
    pub(super) fn plan(&self, compares: bool) -> Result<Plan, Report> {
        self.settings.validate().map_err(Report::of_option)?;
        self.settings.neighbourhood(0, self.settings.pes).map_err(Report::of_option)?;
        let mut settings = self.settings.clone();
        let environment = Settings::from_env().map_err(Report::of_setup)?;
        (settings.cache_dir, settings.trace) = (environment.cache_dir, environment.trace);
        if let Some(&(rank, _)) = self.options.kills.iter().find(|(pe, _)| *pe >= settings.pes) {
            return Err(Report::of_setup(Error::NoSuchPe { rank, size: settings.pes }));
        }
        let all = self.seeds.clone().unwrap_or(0..environment.seeds as u64);
        let seeds = match environment.seed {
            Some(seed) if compares && seed != all.start => vec![all.start..=all.start, seed..=seed],
            Some(seed) => vec![seed..=seed],
            None if all.is_empty() => {
                let error = Error::other(format!("the seeds {all:?} are empty; give at least one"));
                return Err(Report::of_setup(error));
            }
            None => vec![all.start..=all.end - 1],
        };
        Ok(Plan { settings, options: self.options.clone(), seeds })
    }
}

/// A builder's options with those of the environment.
#[derive(Debug)]
pub(super) struct Plan {
    pub settings: Settings,
    pub options: Options,
    /// At least one.
    pub seeds: Vec<RangeInclusive<u64>>,
}

impl<B> fmt::Debug for Builder<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { settings, options, seeds, .. } = self;
        f.debug_struct("Builder")
            .field("seeds", seeds)
            .field("options", options)
            .field("settings", settings)
            .finish()
    }
}
