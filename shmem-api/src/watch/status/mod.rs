//! Why a job is stuck, from its PEs' journals.

mod show;
mod waits;

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use super::snapshot::Snapshot;

/// The PEs that one job has on this host, at one moment. It prints as its status.
pub struct Job {
    /// By rank. There is at least one.
    pes: BTreeMap<usize, Snapshot>,
}

/// The jobs that this user is running on this host. Looking disturbs none of them.
pub fn jobs() -> Vec<Job> {
    let mut jobs = BTreeMap::<_, BTreeMap<_, _>>::new();
    for pe in Snapshot::all() {
        jobs.entry(pe.job).or_default().insert(pe.rank, pe);
    }
    let mut jobs = Vec::from_iter(jobs.into_values().map(|pes| Job { pes }));
    jobs.sort_unstable_by_key(|job| job.any().process);
    jobs
}

impl Job {
    fn any(&self) -> &Snapshot {
        self.pes.values().next().expect("a job is found through a PE")
    }

    pub(super) fn id(&self) -> u64 {
        self.any().job
    }

    /// The process of each PE.
    pub fn processes(&self) -> impl Iterator<Item = u32> {
        self.pes.values().map(|pe| pe.process)
    }

    /// How long the oldest wait has lasted.
    pub(super) fn longest_wait(&self) -> Duration {
        let waits = self.pes.values().flat_map(|pe| self.stands(pe)).filter(|it| it.is_waiting);
        waits.map(|stand| stand.lane.still_for).max().unwrap_or_default()
    }
}

impl fmt::Debug for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Job(of {} PEs)", self.any().n_pes)
    }
}
