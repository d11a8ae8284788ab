//! Which signal ended which wait. A trace has no values, so it replays each signal's updates in the order of time.

use std::collections::BTreeMap;

use super::{Event, Phase, Place};
use crate::{Cmp, SignalOp};

/// How much later than a stream's wait its signal can seem, in microseconds. A device's clock is a little early.
const SKEW: f64 = 1000.0;

/// A signal: its PE, its allocation, and its index in that.
type Word = (usize, u64, usize);

#[derive(Clone, Copy)]
pub(super) struct Span {
    pub pe: usize,
    tid: u64,
    pub start: f64,
    pub end: f64,
}

struct Wait {
    span: Span,
    first: Word,
    count: usize,
    is_for_any: bool,
    /// A host's wait may have given up instead.
    has_succeeded: bool,
    cmp: Cmp,
    line: String,
}

pub(super) struct Arrow {
    pub signal: Span,
    pub wait: Span,
    /// The wait's.
    pub line: String,
}

#[derive(Default)]
struct History {
    /// Each with the value that it leaves, once they are in order.
    updates: Vec<(Span, SignalOp, u64)>,
    /// The update that ended the last wait, and how that compared.
    used: Option<(usize, Cmp)>,
}

#[derive(Default)]
pub(super) struct Arrows {
    signals: BTreeMap<Word, History>,
    waits: Vec<Wait>,
}

impl History {
    fn replay(&mut self) {
        self.updates.sort_unstable_by(|one, other| one.0.start.total_cmp(&other.0.start));
        let mut now = 0_u64;
        for (_, op, value) in &mut self.updates {
            now = match *op {
                SignalOp::Set(new) => new,
                SignalOp::Add(more) => now.wrapping_add(more),
            };
            *value = now;
        }
    }

    fn cause_of(&mut self, wait: &Wait) -> Option<Span> {
        let needs_update = wait.has_succeeded && !wait.cmp.holds(0);
        let cause = self.cause_before(wait.span.end, wait);
        cause.or_else(|| needs_update.then(|| self.cause_before(wait.span.end + SKEW, wait))?)
    }

    /// The first of the last run of updates before `time` that meet the wait's condition.
    fn cause_before(&mut self, time: f64, wait: &Wait) -> Option<Span> {
        let sent = self.updates.partition_point(|(span, ..)| span.start <= time);
        // The same wait again means that the program has reset the signal in a way that is not traced.
        let from = self.used.map_or(0, |(used, cmp)| used + usize::from(cmp == wait.cmp));
        let candidates = self.updates.get(from..sent)?;
        let holds = |(.., value): &(Span, SignalOp, u64)| wait.cmp.holds(*value);
        let last = candidates.iter().rposition(holds)?;
        let first =
            candidates[..last].iter().rposition(|it| !holds(it)).map_or(0, |unmet| unmet + 1);
        self.used = Some((from + first, wait.cmp));
        Some(candidates[first].0)
    }
}

impl Arrows {
    pub fn note(&mut self, event: &Event) {
        let args = &event.args;
        let (Some((allocation, index)), Some(dur), true) =
            (args.signal, event.dur, event.is_work())
        else {
            return;
        };
        let span = Span { pe: event.pe(), tid: event.tid, start: event.ts, end: event.ts + dur };
        if let Some((pe, op)) =
            args.peer.zip(args.set.map(SignalOp::Set).or(args.add.map(SignalOp::Add)))
        {
            self.signals.entry((pe, allocation, index)).or_default().updates.push((span, op, 0));
        } else if let Some(cmp) = args.comparison() {
            let (count, is_for_any) = (args.signals.unwrap_or(1), args.any == Some(true));
            let line = args.line.as_deref().unwrap_or_default().into();
            self.waits.push(Wait {
                span,
                first: (span.pe, allocation, index),
                count,
                is_for_any,
                has_succeeded: event.cat == Some(Place::Stream),
                cmp,
                line,
            });
        }
    }

    pub fn draw(self) -> Vec<Arrow> {
        let Self { mut signals, mut waits } = self;
        signals.values_mut().for_each(History::replay);
        waits.sort_unstable_by(|one, other| one.span.end.total_cmp(&other.span.end));
        let arrow = |wait: Wait| {
            let (pe, allocation, index) = wait.first;
            let words =
                signals.range_mut(wait.first..(pe, allocation, index.saturating_add(wait.count)));
            let causes = words.filter_map(|(_, history)| history.cause_of(&wait));
            let by_start = |one: &Span, other: &Span| one.start.total_cmp(&other.start);
            let signal =
                if wait.is_for_any { causes.min_by(by_start) } else { causes.max_by(by_start) };
            Some(Arrow { signal: signal?, wait: wait.span, line: wait.line })
        };
        waits.into_iter().filter_map(arrow).collect()
    }
}

impl Arrow {
    /// Perfetto points an arrow at the later of two spans, and at its start. So the wait gets a last nanosecond of its
    /// own to point at.
    pub fn events(&self, id: u64) -> [Event<'static>; 3] {
        let event = |span: Span, name: &'static str, ph, time: f64| Event {
            name: name.into(),
            ph,
            cat: Some(Place::Note),
            pid: span.pe as u64,
            tid: span.tid,
            ts: (time.max(span.start) * 1e3).round() / 1e3,
            ..Event::default()
        };
        let (signal, wait, id) = (self.signal, self.wait, Some(id));
        let woken = (wait.end - 2e-3).max(signal.start + 1e-3);
        [
            Event { id, ..event(signal, "signal", Phase::ArrowStart, signal.start) },
            Event { dur: Some(1e-3), ..event(wait, "woken", Phase::Whole, woken) },
            Event { id, bp: Some("e".into()), ..event(wait, "signal", Phase::ArrowEnd, woken) },
        ]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// For each wait, given by its end, the start of the update that its arrow comes from.
    fn causes(updates: &[(f64, SignalOp)], waits: &[(f64, Cmp)]) -> Vec<f64> {
        let span = |time| Span { pe: 0, tid: 1, start: time, end: time };
        let updates = updates.iter().map(|&(time, op)| (span(time), op, 0)).collect();
        let wait = |&(time, cmp)| Wait {
            span: span(time),
            first: (0, 0, 0),
            count: 1,
            is_for_any: false,
            has_succeeded: true,
            cmp,
            line: "".into(),
        };
        let signals = [((0, 0, 0), History { updates, used: None })].into();
        let arrows = Arrows { signals, waits: waits.iter().map(wait).collect() }.draw();
        arrows.iter().map(|arrow| arrow.signal.start).collect()
    }

    #[test]
    fn an_arrow_comes_from_the_update_that_met_the_condition() {
        let (add, set) = (SignalOp::Add(1), SignalOp::Set);
        let far_ahead = [(3.0, add), (1.0, add), (2.0, add)];
        assert_eq!(causes(&far_ahead, &[(8.0, Cmp::Ge(1)), (9.0, Cmp::Ge(3))]), [1.0, 3.0]);
        let back_and_forth = [(1.0, set(1)), (3.0, set(0)), (5.0, set(1))];
        let waits = [(2.0, Cmp::Eq(1)), (4.0, Cmp::Eq(0)), (6.0, Cmp::Eq(1))];
        assert_eq!(causes(&back_and_forth, &waits), [1.0, 3.0, 5.0]);
        let reset_unseen = [(1.0, add), (3.0, add)];
        assert_eq!(causes(&reset_unseen, &[(2.0, Cmp::Ge(1)), (4.0, Cmp::Ge(1))]), [1.0, 3.0]);
        assert_eq!(causes(&[(5.0, add)], &[(2.0, Cmp::Ge(1))]), [5.0]);
        assert!(causes(&[(5.0 + SKEW, add)], &[(2.0, Cmp::Ge(1))]).is_empty());
    }
}
