//! Whom the PEs waited for. A PE that is late because it was waiting itself passes the blame on.

use std::collections::{BTreeMap, HashMap};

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
    line: String,
}

/// A collective, as its members' spans come in.
#[derive(Default)]
struct Meeting {
    /// By PE, the start and the length.
    spans: BTreeMap<usize, (f64, f64)>,
    line: String,
}

#[derive(Default)]
pub(super) struct Blame {
    /// By team and number, and then by how often a member has had those before: a team can be made again.
    meetings: HashMap<(Option<Place>, u32, u64), Vec<Meeting>>,
    delays: Vec<Delay>,
}

impl Blame {
    pub fn note(&mut self, event: &Event) {
        let (pe, args) = (event.pe(), &event.args);
        if let (Some(team), Some(number), Some(dur)) = (args.team_id, args.number, event.dur) {
            let alike = self.meetings.entry((event.cat, team, number)).or_default();
            let index = alike.partition_point(|meeting| meeting.spans.contains_key(&pe));
            if index == alike.len() {
                let line = args.line.as_deref().unwrap_or_default().into();
                alike.push(Meeting { line, ..Meeting::default() });
            }
            alike[index].spans.insert(pe, (event.ts, dur));
        }
    }

    pub fn note_arrow(&mut self, Arrow { signal, wait, line }: &Arrow) {
        let (from, to, line) = (wait.start, signal.start, line.clone());
        self.delays.push(Delay { pe: wait.pe, culprit: signal.pe, from, to, line });
    }

    /// By the PE that held them up, and then by their line, how long the others waited.
    pub fn into_times(self) -> BTreeMap<usize, BTreeMap<String, f64>> {
        let Self { meetings, mut delays } = self;
        // Members leave together, so the one with the shortest time came last. That needs no common clock.
        for Meeting { spans, line } in meetings.into_values().flatten() {
            let shortest =
                spans.iter().min_by(|(_, (_, one)), (_, (_, other))| one.total_cmp(other));
            let Some((&culprit, &(_, least))) = shortest else { continue };
            delays.extend(spans.into_iter().map(|(pe, (from, dur))| Delay {
                pe,
                culprit,
                from,
                to: from + dur - least,
                line: line.clone(),
            }));
        }
        delays.retain(|delay| delay.pe != delay.culprit && delay.from < delay.to);
        delays.sort_unstable_by(|one, other| one.to.total_cmp(&other.to));

        let mut earlier = BTreeMap::<usize, Vec<Delay>>::new();
        let mut times = BTreeMap::<_, BTreeMap<_, _>>::new();
        for mut delay in delays {
            let own = earlier.get(&delay.culprit).into_iter().flatten().rev().take(MOST_EXCUSES);
            let overlaps = own.map(|own| (own.to - own.from.max(delay.from), own.culprit));
            let excuse = overlaps.max_by(|one, other| one.0.total_cmp(&other.0));
            if let Some((_, first)) =
                excuse.filter(|(overlap, _)| 2.0 * overlap > delay.to - delay.from)
            {
                delay.culprit = first;
            }
            if delay.culprit != delay.pe {
                let line = std::mem::take(&mut delay.line);
                *times.entry(delay.culprit).or_default().entry(line).or_default() +=
                    delay.to - delay.from;
            }
            earlier.entry(delay.pe).or_default().push(delay);
        }
        times
    }
}
