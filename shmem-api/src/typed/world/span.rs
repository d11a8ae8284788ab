//! The one place where a call is shown to those who watch: the journal, a trace, a profiler and `tracing`.

use std::mem::ManuallyDrop;
use std::sync::Arc;

use tracing::level_filters::LevelFilter;
use tracing::span::EnteredSpan;

use super::World;
use crate::backend::Site;
use crate::watch::trace::{Traced, Tracer};
use crate::watch::{About, Inside, Journal, Lane, Range};
use crate::{Error, Operation, Stream};

/// A stream that is being queued on, and its number among its PE's.
pub(crate) type OnStream<'a> = Option<(&'a dyn Stream, u64)>;

struct Details<'a> {
    is_synchronize: bool,
    traced: Option<Traced<'a>>,
    _range: Option<Range>,
    _entered: EnteredSpan,
}

impl World {
    /// A span around a call that is too short to be worth the journal's stores. With nobody watching, this is two
    /// loads and a branch.
    #[inline(always)]
    pub fn span<'a>(
        &'a self,
        operation: Operation,
        site: Site,
        details: impl FnOnce() -> (About, OnStream<'a>),
    ) -> Span<'a> {
        let is_wanted = self.watched_from <= LevelFilter::current();
        Span(ManuallyDrop::new(is_wanted.then(|| self.enter(operation, site, &details()))))
    }

    /// The same for a call that can wait or end a wait, which `lane` notes too.
    #[inline(always)]
    pub fn noted_span<'a>(
        &'a self,
        lane: Option<&'a Lane>,
        operation: Operation,
        site: Site,
        about: About,
        stream: impl FnOnce() -> OnStream<'a>,
    ) -> NotedSpan<'a> {
        let inside = lane.map(
            #[inline(always)]
            |lane| lane.enter(operation, site, about),
        );
        (self.span(operation, site, move || (about, stream())), inside)
    }

    #[cold]
    #[inline(never)]
    fn enter<'a>(
        &'a self,
        operation: Operation,
        site: Site,
        &(about, stream): &(About, OnStream<'a>),
    ) -> Box<Details<'a>> {
        let (op, pe) = (operation.name(), self.rank);
        let _entered =
            tracing::trace_span!(target: "anyshmem", "shmem", op, pe, at = %site).entered();
        // The finish closes the trace, and recording an event is no work.
        let is_traced =
            stream.is_some() || !matches!(operation, Operation::Finish | Operation::Event);
        let tracer = self.tracer().filter(|_| is_traced);
        Box::new(Details {
            is_synchronize: operation == Operation::Synchronize,
            _range: self.ranges.map(|ranges| ranges.enter(operation)),
            traced: tracer.and_then(|tracer| tracer.enter(operation, site, about, stream)),
            _entered,
        })
    }

    pub fn tracer(&self) -> Option<&Tracer> {
        self.watch.get()?.tracer.as_ref()
    }

    pub fn about_new_team(&self, members: &[usize]) -> About {
        let named =
            |journal: &Arc<Journal>| About::NewTeam { members: journal.name_ranks(members) };
        self.journal.as_ref().map_or(About::Nothing, named)
    }

    pub fn lane(&self, stream: Option<u64>) -> Option<Lane> {
        self.journal.as_ref()?.lane(stream)
    }

    /// Adds the lines that made the memory which `error` speaks of.
    #[cold]
    pub fn explain(&self, error: Error) -> Error {
        explain(self.journal.as_ref(), error)
    }
}

pub(crate) fn explain(journal: Option<&Arc<Journal>>, error: Error) -> Error {
    match journal {
        Some(journal) => journal.explain(error),
        None => error,
    }
}

impl Drop for Details<'_> {
    fn drop(&mut self) {
        if let Some(traced) = self.traced.take() {
            traced.end(self.is_synchronize);
        }
    }
}

/// Left to the compiler, dropping an absent span is a call, which costs a tenth of a small get.
pub(crate) struct Span<'a>(ManuallyDrop<Option<Box<Details<'a>>>>);

pub(crate) type NotedSpan<'a> = (Span<'a>, Option<Inside<'a>>);

impl Drop for Span<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        #[cold]
        #[inline(never)]
        fn leave(_: Box<Details>) {}
        if let Some(details) = self.0.take() {
            leave(details);
        }
    }
}
