//! A job's status as text, with the PEs that agree in one group.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{self, Write};
use std::time::Duration;

use super::Job;
use super::waits::{Stand, Verdict};
use crate::Operation;
use crate::watch::call::{About, Call};
use crate::watch::plain;
use crate::watch::snapshot::Snapshot;
use crate::watch::text::pes;

const MOST_GROUPS: usize = 8;
const LAST_CALLS: usize = 3;

/// Until a wait is this old, it is more likely the job's ordinary work.
const LONG: Duration = Duration::from_secs(2);

/// One line about a PE. Whom it waits for is kept apart, as that differs between PEs that are alike.
#[derive(Default)]
struct Row {
    place: String,
    text: String,
    awaited: BTreeSet<usize>,
}

struct Group {
    ranks: Vec<usize>,
    is_stopped: bool,
    rows: Vec<Row>,
}

fn row(place: &str, text: String) -> Row {
    Row { place: place.into(), text, awaited: BTreeSet::new() }
}

fn name_and_line(pe: &Snapshot, call: &Call) -> String {
    let kernel = if let About::Kernel { name } = call.about { pe.text(name) } else { None };
    let kernel = kernel.map(|name| format!(" `{name}`")).unwrap_or_default();
    let line = pe.text(call.line).map(|line| format!(" at {line}")).unwrap_or_default();
    format!("{}{kernel}{line}", call.operation)
}

/// What a call is about, and the words before the PEs that it waits for.
fn details(pe: &Snapshot, call: &Call) -> (Option<String>, &'static str) {
    match call.about {
        About::Collective { team, number, bytes, buffer } => {
            let mut text = format!("collective {number} of {}", pes(pe.members(team)));
            if bytes > 0 {
                let _ = write!(text, ", {bytes} bytes");
                text.extend(
                    buffer.map(|offset| format!(" into the buffer ({})", pe.origin_of(offset))),
                );
            }
            (Some(text), "waits for")
        }
        About::Wait(wait) => {
            let which = match (wait.count, wait.any) {
                (1, _) => "the signal".into(),
                (count, true) => format!("one of {count} signals"),
                (count, false) => format!("each of {count} signals"),
            };
            let text = format!("until {which} ({}) is {}", pe.origin_of(wait.offset), wait.cmp);
            (Some(text), "earlier updates came from")
        }
        About::Data { bytes, .. } => (Some(format!("{bytes} bytes")), "waits for"),
        About::NewTeam { members } => {
            (Some(format!("makes the team of {}", pes(pe.members(members)))), "waits for")
        }
        _ => (None, ""),
    }
}

fn describe(pe: &Snapshot, stand: &Stand, place: &str, rows: &mut Vec<Row>) {
    let Stand { lane, call, is_on_stream, ref awaited, .. } = *stand;
    let name = name_and_line(pe, call);
    let text = match (is_on_stream, lane.stream) {
        (false, Some(stream)) => {
            let queues = if call.operation == Operation::Synchronize { "" } else { "queueing " };
            return rows.push(row(place, format!("is in {queues}{name}, for stream {stream}")));
        }
        (true, _) if !lane.is_exact => format!("has queued {name}"),
        _ => format!("is in {name}"),
    };
    rows.push(row(place, text));
    let (about, lead) = details(pe, call);
    rows.extend(about.map(|text| row("", text)));
    if !awaited.is_empty() {
        rows.push(Row { awaited: awaited.clone(), ..row("", lead.into()) });
    } else if let About::Wait(_) = call.about {
        rows.push(row("", "no PE has sent it lately".into()));
    }
}

/// The last few distinct calls, the latest first.
fn history<'a>(
    pe: &Snapshot,
    calls: impl DoubleEndedIterator<Item = &'a Call>,
    lead: &str,
) -> Vec<Row> {
    let mut shown = Vec::new();
    for call in calls.rev() {
        if shown.len() == LAST_CALLS {
            break;
        }
        let text = format!("{lead} {}", name_and_line(pe, call));
        if !shown.contains(&text) {
            shown.push(text);
        }
    }
    shown.into_iter().map(|text| row("", text)).collect()
}

fn is_set_up(call: &Call) -> bool {
    use Operation::*;
    matches!(call.operation, Alloc | Free | Split | TeamOf | Destroy)
}

fn rows_of(pe: &Snapshot, stands: &[Stand], shows_set_up: bool) -> Vec<Row> {
    let mut rows = Vec::new();
    for stand in stands.iter().filter(|stand| !stand.is_on_stream) {
        describe(pe, stand, "host", &mut rows);
    }
    if rows.is_empty() {
        rows.push(row("host", "is outside anyshmem".into()));
    }
    let mut streams = Vec::from_iter(pe.live_lanes().filter_map(|lane| Some((lane.stream?, lane))));
    // Lanes have no common order, so an old allocation would pass for later than all that has been queued since.
    let has_queued = streams.iter().any(|(_, lane)| lane.done.len() + lane.pending.len() > 0);
    let is_shown = |call: &&Call| shows_set_up || !has_queued || !is_set_up(call);
    let hosts = pe.live_lanes().filter(|lane| lane.stream.is_none()).flat_map(|lane| &lane.done);
    rows.extend(history(pe, hosts.filter(is_shown), "after"));

    streams.sort_unstable_by_key(|&(number, _)| number);
    for (number, lane) in streams {
        let place = format!("stream {number}");
        let stand = stands.iter().find(|it| it.is_on_stream && std::ptr::eq(it.lane, lane));
        let index =
            stand.and_then(|it| lane.pending.iter().position(|call| std::ptr::eq(call, it.call)));
        match stand {
            Some(stand) => describe(pe, stand, &place, &mut rows),
            None if lane.is_busy => rows.push(row(&place, "is moving data".into())),
            None if lane.done.is_empty() => continue,
            None => rows.push(row(&place, "is idle".into())),
        }
        let (before, after) = lane.pending.split_at(index.unwrap_or(0));
        if after.len() > 1 {
            rows.push(row("", format!("has {} more queued behind it", after.len() - 1)));
        }
        rows.extend(history(pe, lane.done.iter().chain(before), "after"));
    }
    if pe.unseen_streams > 0 {
        rows.push(row(
            "streams",
            format!("{} more found no room in the journal", pe.unseen_streams),
        ));
    }
    rows
}

impl Job {
    fn groups(&self, stands: &BTreeMap<usize, Vec<Stand>>) -> Vec<Group> {
        let mut groups = Vec::<Group>::new();
        // A wait for a new team names its late members, so it needs no history.
        let needs_history = |call| is_set_up(call) && call.operation != Operation::TeamOf;
        let shows_set_up = stands.values().flatten().any(|stand| needs_history(stand.call));
        for pe in self.pes.values() {
            let rows = rows_of(pe, &stands[&pe.rank], shows_set_up);
            let is_alike = |group: &&mut Group| {
                let [ours, theirs] =
                    [&rows, &group.rows].map(|it| it.iter().map(|row| (&row.place, &row.text)));
                group.is_stopped == pe.is_stopped && ours.eq(theirs)
            };
            match groups.iter_mut().find(is_alike) {
                Some(group) => {
                    group.ranks.push(pe.rank);
                    group
                        .rows
                        .iter_mut()
                        .zip(rows)
                        .for_each(|(all, own)| all.awaited.extend(own.awaited));
                }
                None => {
                    groups.push(Group { ranks: vec![pe.rank], is_stopped: pe.is_stopped, rows })
                }
            }
        }
        groups
    }

    fn write_heading(&self, f: &mut fmt::Formatter<'_>, verdict: &Verdict) -> fmt::Result {
        let Snapshot { n_pes, process, backend, .. } = self.any();
        let program = std::fs::read_to_string(format!("/proc/{process}/comm")).unwrap_or_default();
        write!(
            f,
            "Job `{}` (process {process}), of {} on {backend}",
            plain(program.trim_end()),
            pes(0..*n_pes)
        )?;
        let wait = self.longest_wait();
        if wait >= LONG {
            write!(f, ", has waited for {} s", wait.as_secs())?;
        }
        let say = |ranks: &BTreeSet<usize>, one: &str, many: &str| {
            format!("{} {}", pes(ranks.iter().copied()), if ranks.len() == 1 { one } else { many })
        };
        let is_partial = self.any().neighbours.len() < *n_pes;
        let verdict = match verdict {
            Verdict::NobodyWaits => "No PE is known to wait for another".into(),
            Verdict::Behind(ranks) => say(ranks, "is behind", "are behind"),
            Verdict::MayBeBehind(ranks) => say(
                ranks,
                "may be behind, as it does not wait",
                "may be behind, as they do not wait",
            ),
            Verdict::Circle(ranks) => say(ranks, "waits for itself", "wait for each other"),
            Verdict::Unknown if is_partial => {
                "No PE of this host is behind; ask the other hosts".into()
            }
            Verdict::Unknown => "Every PE waits, and none is behind the others".into(),
        };
        writeln!(f, ".\n{verdict}.")
    }
}

impl fmt::Display for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let stands = BTreeMap::from_iter(self.pes.values().map(|pe| (pe.rank, self.stands(pe))));
        let verdict = self.verdict(&stands);
        self.write_heading(f, &verdict)?;

        let gone =
            Vec::from_iter(self.any().neighbours.iter().copied().filter(|&pe| self.is_gone(pe)));
        if !gone.is_empty() {
            writeln!(f, "\n{}\n  has ended, or cannot be read", pes(gone))?;
        }
        let mut groups = self.groups(&stands);
        if let Verdict::Behind(first) | Verdict::MayBeBehind(first) | Verdict::Circle(first) =
            &verdict
        {
            groups.sort_by_key(|group| !group.ranks.iter().any(|pe| first.contains(pe)));
        }
        let hidden = groups.split_off(MOST_GROUPS.min(groups.len()));
        for Group { ranks, is_stopped, rows } in groups {
            write!(f, "\n{}", pes(ranks.iter().copied()))?;
            if let [rank] = ranks[..] {
                write!(f, " (process {})", self.pes[&rank].process)?;
            }
            writeln!(f, "{}", if is_stopped { ", stopped" } else { "" })?;
            for Row { place, text, awaited } in rows {
                let whom =
                    if awaited.is_empty() { String::new() } else { format!(" {}", pes(awaited)) };
                writeln!(f, "  {place:9} {text}{whom}")?;
            }
        }
        if !hidden.is_empty() {
            let ranks = BTreeSet::from_iter(hidden.into_iter().flat_map(|group| group.ranks));
            writeln!(f, "\nNot shown: {}.", pes(ranks))?;
        }
        let Snapshot { n_pes, neighbours, .. } = self.any();
        let elsewhere =
            Vec::from_iter((0..*n_pes).filter(|pe| neighbours.binary_search(pe).is_err()));
        if !elsewhere.is_empty() {
            writeln!(f, "\nOn other hosts: {}.", pes(elsewhere))?;
        }
        Ok(())
    }
}
