//! The PEs' side: running cases one after another in one world.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use shmem_api::{Error, Pe, ReduceOp, Result, Settings, Shmem};

use crate::Record;
use crate::case::{Case, Setup};
use crate::record::Status;
use crate::tester::{Findings, Tester, mix};

/// What the suite asks to have run on every PE of a new world.
pub type PeMain<'a, B> = &'a (dyn Fn(&Pe<B>) -> Result<()> + Sync);

pub(crate) type Start<'a, B> = &'a (dyn Fn(&Settings, PeMain<B>) -> Result<()> + Sync);

/// How the suite runs. Start from the default, and change fields.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Options {
    /// Whether to run the long and large cases too.
    pub full: bool,
    /// All random data follows from this.
    pub seed: u64,
    /// `SHMEM_TIMEOUT` for the cases that wait it out. A world must be able to start within it.
    pub short_timeout: Duration,
}

impl Default for Options {
    fn default() -> Self {
        Self { full: false, seed: 1, short_timeout: Duration::from_secs(5) }
    }
}

/// Cases for one world, from [`Suite::run_jobs`](crate::Suite::run_jobs). It prints as one word
/// for a command line, and parses from that.
#[derive(Clone, Debug, PartialEq)]
pub struct Job {
    pub(crate) options: Options,
    pub(crate) cases: Vec<String>,
}

/// One PE inside one case.
struct Attempt<'a> {
    case: &'a str,
    rank: usize,
    n_pes: usize,
    start: Instant,
    findings: Arc<Mutex<Findings>>,
}

impl Attempt<'_> {
    fn record(&self, status: Status, text: String) -> Record {
        let Self { case, rank, n_pes, start, .. } = *self;
        Record { case: case.into(), rank, n_pes, status, time: start.elapsed(), text }
    }

    /// `error` is what cut the case short, if anything did.
    fn conclude(&self, error: Option<&Error>) -> Record {
        let (findings, rank) = (self.findings.lock(), self.rank);
        match (findings.failure(), error, &findings.skipped) {
            (Some(why), None, _) => self.record(Status::Failed, format!("PE {rank}: {why}")),
            (Some(why), Some(error), _) => {
                self.record(Status::Failed, format!("PE {rank}: {why}; then: {error}"))
            }
            (None, Some(error @ Error::PeerFailed { .. }), _) => {
                self.record(Status::Collateral, error.to_string())
            }
            (None, Some(error), _) => self.record(Status::Failed, format!("PE {rank}: {error}")),
            (None, None, Some(reason)) => self.record(Status::Skipped, reason.clone()),
            (None, None, None) if findings.is_bystander => {
                self.record(Status::Bystander, String::new())
            }
            (None, None, None) => self.record(Status::Passed, String::new()),
        }
    }

    /// Makes every PE's record a failure if any PE's is.
    fn agree(&self, pe: &Pe<impl Shmem>) -> Result<Record> {
        let mine = self.conclude(None);
        let mut first = [if mine.status == Status::Failed { self.rank as u64 } else { u64::MAX }];
        pe.all_reduce(pe.world(), &mut first, ReduceOp::Min)?;
        Ok(match first {
            [rank] if rank != u64::MAX && mine.status != Status::Failed => {
                self.record(Status::Collateral, format!("PE {rank} found a fault"))
            }
            _ => mine,
        })
    }
}

impl Job {
    /// The options of the suite that made it.
    pub fn options(&self) -> &Options {
        &self.options
    }

    /// The records that skip all its cases, in place of a run.
    pub fn skip(&self, reason: &str) -> impl Iterator<Item = Record> {
        self.cases.iter().map(|case| Record {
            case: case.clone(),
            rank: 0,
            n_pes: 1,
            status: Status::Skipped,
            time: Duration::ZERO,
            text: reason.into(),
        })
    }

    /// Runs the cases until one of them ends the world, and gives `report` the news of this
    /// process's PEs. `start` must run its second argument as `anyshmem::run_with` would.
    ///
    /// # Errors
    /// The world did not start, or it failed where no case meant it to.
    pub fn run<B: Shmem>(
        &self,
        settings: &Settings,
        start: impl Fn(&Settings, PeMain<B>) -> Result<()> + Sync,
        report: &(dyn Fn(Record) + Sync),
    ) -> Result<()> {
        let mut cases = crate::cases::all::<B>();
        cases.retain(|case| self.cases.contains(&case.name));
        if cases.len() != self.cases.len() || cases.is_empty() {
            return Err(Error::other("the job names cases that this build of the suite lacks"));
        }
        let settings = cases[0].setup.apply(settings, &self.options);
        let endings = Mutex::new(Vec::new());
        let ended = start(&settings, &|pe| {
            let hosts = crate::tester::hosts(pe)?;
            for case in &cases {
                let seed = case.name.bytes().map(usize::from).fold(self.options.seed, mix);
                let pe = Tester::new(pe, &settings, &hosts, &start, self.options.full, seed);
                let attempt = Attempt {
                    case: &case.name,
                    rank: pe.rank(),
                    n_pes: pe.n_pes(),
                    start: Instant::now(),
                    findings: pe.findings.clone(),
                };
                report(attempt.record(Status::Started, String::new()));
                if let Some(reason) = case.reason_to_skip(&pe) {
                    report(attempt.record(Status::Skipped, reason));
                } else if case.ends_world {
                    endings.lock().push(attempt);
                    return (case.body)(&pe);
                } else {
                    run_in_step(case, &pe, &attempt, report)?;
                }
            }
            Ok(())
        });

        let endings = endings.into_inner();
        let mut alone = settings.clone();
        (alone.pes, alone.pretend_hosts) = (1, 1.into());
        let run_another = || start(&alone, &|pe| pe.alloc_from(&[1_u8]).map(drop));
        let mut result = if endings.is_empty() { ended.clone() } else { Ok(()) };
        for attempt in endings {
            let last_check = attempt.findings.lock().last_check.take();
            match last_check.map(|check| check(&ended, &run_another)) {
                Some(Ok(())) => {}
                Some(Err(why)) => attempt.findings.lock().fail(why),
                None => result = ended.clone().and(Err(Error::other("the case was cut short"))),
            }
            report(attempt.conclude(result.as_ref().err()));
        }
        result
    }
}

fn run_in_step<B: Shmem>(
    case: &Case<B>,
    pe: &Tester<B>,
    attempt: &Attempt,
    report: &dyn Fn(Record),
) -> Result<()> {
    let is_users_limit = case.setup != Setup::Cramped && pe.settings.symmetric_size.is_some();
    let ran = match (case.body)(pe) {
        // Every PE gets this error from the same call, so they are still in step.
        Err(error @ Error::OutOfMemory { setting: Some(_), .. }) if is_users_limit => {
            pe.skip(error)
        }
        other => other,
    };
    let agreed = ran.and_then(|()| attempt.agree(pe));
    report(agreed.clone().unwrap_or_else(|error| attempt.conclude(Some(&error))));
    agreed.map(drop)
}

impl fmt::Display for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Options { full, seed, short_timeout } = self.options;
        write!(f, "{full},{seed},{},{}", short_timeout.as_millis(), self.cases.join(","))
    }
}

impl FromStr for Job {
    type Err = Error;

    fn from_str(word: &str) -> Result<Self> {
        let mut fields = word.split(',');
        let mut parse = || {
            Some(Options {
                full: fields.next()?.parse().ok()?,
                seed: fields.next()?.parse().ok()?,
                short_timeout: Duration::from_millis(fields.next()?.parse().ok()?),
            })
        };
        let options = parse().ok_or_else(|| Error::other(format!("{word:?} is not a job")))?;
        Ok(Self { options, cases: fields.map(String::from).collect() })
    }
}
