//! Where a traced job's time went, and whom its PEs waited for.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;

use super::blame::{Blame, Waiting};
use super::{Event, Phase, Place};
use crate::watch::plain;
use crate::watch::text::{pes, ranks_in, time};

pub(super) const LOST: &str = "calls lost";
pub(super) const FULL: &str = "trace full";

const MOST_ROWS: usize = 10;
const MOST_CULPRITS: usize = 3;

/// Times are in microseconds, and summed over the PEs.
#[derive(Default)]
struct Total {
    calls: u64,
    time: f64,
    bytes: f64,
}

/// A team's collectives on its hosts, or on its streams.
type Order = (Place, u32);

#[derive(Default)]
struct Unfinished {
    pes: BTreeSet<usize>,
    /// Each collective among them, with its number and its team's members.
    collectives: BTreeSet<(Order, u64, String)>,
}

#[derive(Default)]
pub(super) struct Table {
    totals: BTreeMap<(String, Place), Total>,
    pub blame: Blame,
    pes: BTreeSet<usize>,
    unfinished: BTreeMap<String, Unfinished>,
    /// The number of each PE's latest collective.
    entered: BTreeMap<(Order, usize), u64>,
    lost: u64,
    cut_short: BTreeSet<usize>,
}

impl Table {
    pub fn note(&mut self, event: &Event) {
        let (pe, args) = (event.pe(), &event.args);
        if event.ph == Phase::Instant {
            self.lost = self.lost.saturating_add(args.lost.unwrap_or(0));
            self.cut_short.extend((event.name == FULL).then_some(pe));
        }
        let (Some(place), true) = (event.cat, event.is_work()) else { return };
        self.pes.insert(pe);
        let line = args.line.as_deref().unwrap_or_default();
        let collective = args.team_id.map(|team| (place, team)).zip(args.number);
        if let Some((order, number)) = collective {
            let latest = self.entered.entry((order, pe)).or_default();
            *latest = number.max(*latest);
        }
        let Some(dur) = event.dur else {
            let call = self.unfinished.entry(format!("{}{}", event.name, at(line))).or_default();
            let members = args.team.as_deref().unwrap_or_default();
            call.pes.insert(pe);
            call.collectives
                .extend(collective.map(|(order, number)| (order, number, members.into())));
            return;
        };
        let total = self.totals.entry((event.name.to_string(), place)).or_default();
        total.calls += 1;
        total.time += dur;
        total.bytes += args.bytes.unwrap_or(0) as f64;
        self.blame.note(event);
    }

    pub fn into_text(self) -> Option<String> {
        let n_pes = Some(self.pes.len()).filter(|&count| count > 0)? as f64;
        let micros = |micros: f64| time(micros / 1e6);
        let columns = |[name, place, calls, each, mean, rate]: [&str; 6]| {
            format!("{name:20} {place:6} {calls:>8} {each:>11} {mean:>10} {rate:>8}")
                .trim_end()
                .to_owned()
                + "\n"
        };
        let mut text = columns(["operation", "on", "calls", "time per PE", "mean", "GB/s"]);
        let mut rows = Vec::from_iter(self.totals);
        rows.sort_unstable_by(|one, other| other.1.time.total_cmp(&one.1.time));
        for ((name, place), Total { calls, time, bytes }) in rows.into_iter().take(MOST_ROWS) {
            let place = if place == Place::Host { "host" } else { "stream" };
            // Below 1 MB/s it would print as zero.
            let has_rate = bytes >= time && time > 0.0;
            let rate = if has_rate { format!("{:.3}", bytes / time / 1e3) } else { String::new() };
            let (each, mean) = (micros(time / n_pes), micros(time / calls as f64));
            text += &columns([&plain(&name), place, &calls.to_string(), &each, &mean, &rate]);
        }

        let blame = self.blame.into_times();
        let mut culprits =
            Vec::from_iter(blame.iter().map(|(pe, by)| (pe, by.by_line.values().sum::<f64>(), by)));
        culprits.sort_unstable_by(|one, other| other.1.total_cmp(&one.1));
        let all: f64 = culprits.iter().map(|(_, time, _)| time).sum();
        text += "\n";
        let end = self.pes.last().map_or(0, |last| last.saturating_add(1));
        for (name, call) in self.unfinished.iter().take(MOST_ROWS) {
            let absent = BTreeSet::from_iter(call.collectives.iter().flat_map(
                |(order, number, members)| {
                    let is_absent = |&pe: &usize| self.entered.get(&(*order, pe)) < Some(number);
                    ranks_in(members, end).into_iter().filter(is_absent)
                },
            ));
            let _ = write!(text, "{} never left {}.", pes(call.pes.clone()), plain(name));
            if !absent.is_empty() {
                let _ = write!(text, " {} never entered it.", pes(absent));
            }
            text += "\n";
        }
        if !self.unfinished.is_empty() && !culprits.is_empty() {
            text += "In the calls that ended:\n";
        }
        for (pe, time, Waiting { by_line, longest }) in culprits.into_iter().take(MOST_CULPRITS) {
            let (line, _) = by_line.iter().max_by(|one, other| one.1.total_cmp(other.1))?;
            let (share, most) = (100.0 * time / all, if line.is_empty() { "" } else { ", most" });
            let (time, longest, line) = (micros(time), micros(*longest), plain(&at(line)));
            let _ = writeln!(
                text,
                "The others waited {time} for PE {pe} ({share:.0}% of all waiting){most}{line}. \
                 The longest wait took {longest}."
            );
        }
        if self.lost > 0 {
            let _ = writeln!(
                text,
                "{} spans are missing, as calls came faster than they were written.",
                self.lost
            );
        }
        if !self.cut_short.is_empty() {
            let _ = writeln!(
                text,
                "The file is full, and lacks the later calls of {}.",
                pes(self.cut_short)
            );
        }
        Some(text.trim_end().to_owned() + "\n")
    }
}

fn at(line: &str) -> String {
    if line.is_empty() { String::new() } else { format!(" at {line}") }
}
