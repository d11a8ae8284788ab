//! How a PE comes to be watched, and how its host's calls are noted.

use std::io::{Write, stderr};
use std::path::Path;
use std::time::{Duration, SystemTime};

use super::Pe;
use crate::backend::Site;
use crate::internal::digest;
use crate::typed::team::PeTeam;
use crate::typed::world::World;
use crate::typed::world::span::NotedSpan;
use crate::warnings::warn;
use crate::watch::trace::{self, TraceFile, Tracer};
use crate::watch::{About, Identity, Watch};
use crate::{Operation, Result, Settings, Shmem};

/// In nanoseconds of Unix time.
pub(super) fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_nanos() as u64)
}

/// The trace's file, if the job has one. Each host's first PE empties it, so a round must follow before any PE writes.
pub(super) fn prepare_trace(
    world: &World,
    node: &PeTeam,
    settings: &Settings,
) -> Result<Option<TraceFile>> {
    let Some(path) = settings.trace.as_ref().filter(|_| world.journal.is_some()) else {
        return Ok(None);
    };
    let begin =
        |file: TraceFile| if node.rank().0 == 0 { file.begin().map(|()| file) } else { Ok(file) };
    TraceFile::at(path).and_then(begin).map(Some).inspect_err(|error| world.backend.fail(error))
}

/// `processes` has each PE's host and process, and `started` is PE 0's [`now`].
pub(super) fn begin(
    world: &World,
    settings: &Settings,
    processes: &[[u64; 2]],
    started: u64,
    file: Option<TraceFile>,
) {
    let (Some(journal), World { rank, n_pes, backend, .. }) = (world.journal.clone(), world) else {
        return;
    };
    let (rank, n_pes) = (*rank, *n_pes);
    let neighbours =
        Vec::from_iter((0..n_pes).filter(|&pe| processes[pe][0] == processes[rank][0]));
    let job = digest((processes[0], started));
    journal.publish(&Identity {
        job,
        rank,
        n_pes,
        backend: backend.name(),
        neighbours: &neighbours,
    });
    let tracer = file.map(|file| {
        let started = SystemTime::UNIX_EPOCH + Duration::from_nanos(started);
        Tracer::new(journal.clone(), file, [rank, n_pes], started)
    });
    let (patience, first_process) = (settings.status_after, processes[neighbours[0]][1]);
    world.watch.get_or_init(|| Watch { journal, tracer, patience, first_process }.begin());
}

/// Completes a trace that all PEs have written their parts of.
pub(super) fn finish_trace(path: &Path) {
    match trace::finish(path) {
        Ok(table) => {
            let text = trace::announcement(path, &table.unwrap_or_default());
            let _ = stderr().write_all(format!("anyshmem: {text}").as_bytes());
        }
        Err(error) => warn(error),
    }
}

impl<B: Shmem> Pe<B> {
    #[inline(always)]
    pub(crate) fn noted_span(
        &self,
        operation: Operation,
        site: Site,
        about: About,
    ) -> NotedSpan<'_> {
        self.world.noted_span(self.lane.as_ref(), operation, site, about, || None)
    }

    #[inline(always)]
    pub(super) fn collective_span(
        &self,
        operation: Operation,
        site: Site,
        team: &PeTeam,
        bytes: usize,
    ) -> NotedSpan<'_> {
        self.noted_span(
            operation,
            site,
            team.count_collectives(&self.world, false, 1, (bytes, None)),
        )
    }
}
