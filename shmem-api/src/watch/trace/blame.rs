//! Whom the PEs waited for. A PE that is late because it was waiting itself passes the blame on.

use std::collections::{HashMap, HashSet};
use std::rc::Rc;

use super::arrows::Arrow;
use super::{Event, Place};

/// How many of a late PE's own last waits can excuse it.
const MOST_EXCUSES: usize = 64;

/// `pe` waited at `line` for `culprit`. Times are in microseconds.
struct Delay {
    pe: usize,
    culprit: usize,
    from: f64,
    to: f64,
    line: Rc<str>,
}

/// One member's time in a collective.
struct Visit {
    /// The place, the team and the number, and how often the member has had those before: a team can be made again.
    collective: (Option<Place>, u32, u64, u32),
    pe: usize,
    start: f64,
    length: f64,
    line: Rc<str>,
}

/// The time that others spent waiting for one PE.
#[derive(Default)]
pub(super) struct Waiting {
    /// By the line that waited, and summed over the PEs.
    pub by_line: HashMap<Rc<str>, f64>,
    /// It tells a PE that was very late once from one that is a little late in each step.
    pub longest: f64,
}

#[derive(Default)]
pub(super) struct Blame {
    visits: Vec<Visit>,
    delays: Vec<Delay>,
    lines: HashSet<Rc<str>>,
}

impl Blame {
    fn line(&mut self, text: &str) -> Rc<str> {
        self.lines.get(text).cloned().unwrap_or_else(|| {
            let line = Rc::<str>::from(text);
            self.lines.insert(line.clone());
            line
        })
    }

    pub fn note(&mut self, event: &Event) {
        let args = &event.args;
        if let (Some(team), Some(number), Some(length)) = (args.team_id, args.number, event.dur) {
            let line = self.line(args.line.as_deref().unwrap_or_default());
            let collective = (event.cat, team, number, 0);
            self.visits.push(Visit { collective, pe: event.pe(), start: event.ts, length, line });
        }
    }

    pub fn note_arrow(&mut self, Arrow { signal, wait, line }: &Arrow) {
        let (from, to, line) = (wait.start, signal.start.min(wait.end), self.line(line));
        self.delays.push(Delay { pe: wait.pe, culprit: signal.pe, from, to, line });
    }

    /// Members leave together, so the one with the shortest time came last. That needs no common clock.
    fn into_delays(self) -> Vec<Delay> {
        let Self { mut visits, mut delays, .. } = self;
        let sort = |visits: &mut [Visit]| {
            visits.sort_unstable_by_key(|it| (it.collective, it.pe, it.start as u64));
        };
        sort(&mut visits);
        for own in visits
            .chunk_by_mut(|one, other| (one.collective, one.pe) == (other.collective, other.pe))
        {
            own.iter_mut().zip(0..).for_each(|(visit, before)| visit.collective.3 = before);
        }
        sort(&mut visits);
        for members in visits.chunk_by(|one, other| one.collective == other.collective) {
            let last = members
                .iter()
                .fold(&members[0], |last, it| if it.length < last.length { it } else { last });
            delays.extend(members.iter().filter(|it| it.pe != last.pe).map(|it| {
                let to = it.start + it.length - last.length;
                Delay { pe: it.pe, culprit: last.pe, from: it.start, to, line: it.line.clone() }
            }));
        }
        delays.retain(|delay| delay.pe != delay.culprit && delay.from < delay.to);
        delays.sort_unstable_by(|one, other| one.to.total_cmp(&other.to));
        delays
    }

    /// How long the others waited, by the PE that held them up.
    pub fn into_times(self) -> HashMap<usize, Waiting> {
        let mut earlier = HashMap::<usize, Vec<(f64, f64, usize)>>::new();
        let mut times = HashMap::<_, Waiting>::new();
        for Delay { pe, culprit, from, to, line } in self.into_delays() {
            let own = earlier.get(&culprit).into_iter().flatten().rev().take(MOST_EXCUSES);
            let overlaps = own.map(|&(start, end, first)| (end - start.max(from), first));
            let excuse = overlaps.max_by(|one, other| one.0.total_cmp(&other.0));
            let culprit =
                excuse.filter(|(overlap, _)| 2.0 * overlap > to - from).map_or(culprit, |it| it.1);
            if culprit != pe {
                let waiting = times.entry(culprit).or_default();
                *waiting.by_line.entry(line).or_default() += to - from;
                waiting.longest = waiting.longest.max(to - from);
            }
            earlier.entry(pe).or_default().push((from, to, culprit));
        }
        times
    }
}
