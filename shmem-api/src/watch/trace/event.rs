//! One line of a trace.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};

use crate::SignalOp;
use crate::backend::Wait;
use crate::internal::{comparison, comparison_number};
use crate::watch::About;

type Text<'a> = Cow<'a, str>;

/// In the order of [`comparison`].
const COMPARISONS: [&str; 6] = ["==", "!=", ">", ">=", "<", "<="];

/// So many of a PE's tracks come before those of its streams.
const HOST_TRACKS: u64 = 1000;

/// The format's kinds of event.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the format defines them")]
pub enum Phase {
    #[default]
    #[serde(rename = "X")]
    Whole,
    #[serde(rename = "B")]
    Begin,
    #[serde(rename = "E")]
    End,
    #[serde(rename = "i")]
    Instant,
    #[serde(rename = "s")]
    ArrowStart,
    #[serde(rename = "f")]
    ArrowEnd,
    #[serde(rename = "M")]
    Metadata,
}

/// What a span of time is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Place {
    /// A call that the host carries out.
    Host,
    /// The host's time in a call that it queues.
    Queue,
    /// The stream's time in that call.
    Stream,
    /// No span, but an arrow or a remark.
    Note,
}

/// A row of the timeline.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Track {
    /// The host's calls. Those that overlap take further rows.
    Host(u64),
    /// The stream of this number.
    Stream(u64),
    /// What lands on the PE. Only the checker knows when.
    Landings,
}

/// The fields are the format's. Times are in microseconds.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the format defines them")]
#[serde(default)]
pub struct Event<'a> {
    #[serde(borrow)]
    pub name: Text<'a>,
    pub ph: Phase,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cat: Option<Place>,
    pub pid: u64,
    pub tid: u64,
    pub ts: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dur: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub id: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bp: Option<Text<'a>>,
    #[serde(borrow)]
    pub args: Arguments<'a>,
}

macro_rules! arguments {
    ($($(#[$doc:meta])* $name:ident: $ty:ty,)*) => {
        /// What a viewer shows of the event that is picked.
        #[derive(Clone, Debug, Default, Serialize, Deserialize)]
        pub struct Arguments<'a> {$(
            $(#[$doc])*
            #[serde(skip_serializing_if = "Option::is_none")]
            pub $name: Option<$ty>,
        )*}
    };
}

arguments! {
    /// That of a kernel, a process or a track.
    name: Text<'a>,
    /// The program's line.
    line: Text<'a>,
    /// How much a call moves. For a collective that is its larger side.
    bytes: usize,
    /// The other PE.
    peer: usize,
    /// A team's members.
    team: Text<'a>,
    /// Tells apart teams of the same members.
    team_id: u32,
    /// A collective's place among its team's.
    number: u64,
    /// What a GPU's plan chose.
    algorithm: Text<'a>,
    /// The line that made the destination, or the signal.
    made_at: Text<'a>,
    /// The number of the signal's allocation, and its index in that.
    signal: (u64, usize),
    /// How many signals from there on are waited for.
    signals: usize,
    /// Whether one of them is enough.
    any: bool,
    /// The value that a signal is given.
    set: u64,
    /// What is added to a signal.
    add: u64,
    /// The comparison that ends a wait.
    until: (Text<'a>, u64),
    /// How many calls are missing here.
    lost: u64,
    /// A remark.
    text: Text<'a>,
    /// Where a viewer puts a process.
    sort_index: usize,
}

impl Arguments<'_> {
    /// Those that take no table to look up.
    pub fn of(about: About) -> Self {
        let (all, size) = (Self::default(), |bytes| Some(bytes).filter(|&bytes| bytes > 0));
        match about {
            About::Nothing | About::Kernel { .. } | About::NewTeam { .. } => all,
            About::Data { bytes, pe } => Self { bytes: size(bytes), peer: pe, ..all },
            About::Signal { update, bytes } => {
                let all = Self { bytes: size(bytes), peer: Some(update.pe), ..all };
                match update.op {
                    SignalOp::Set(value) => Self { set: Some(value), ..all },
                    SignalOp::Add(value) => Self { add: Some(value), ..all },
                }
            }
            About::Wait(Wait { count, cmp, any, .. }) => {
                let (number, value) = comparison_number(cmp);
                let until = Some((COMPARISONS[number as usize].into(), value));
                let (signals, any) = (count > 1).then_some((count, any)).unzip();
                Self { until, signals, any, ..all }
            }
            About::Collective { team, number, bytes, .. } => {
                Self { team_id: Some(team as u32), number: Some(number), bytes: size(bytes), ..all }
            }
        }
    }

    pub(super) fn comparison(&self) -> Option<crate::Cmp> {
        let (sign, value) = self.until.as_ref()?;
        Some(comparison(COMPARISONS.iter().position(|known| known == sign)? as u64, *value))
    }
}

impl<'a> Event<'a> {
    /// One that begins `nanos` after the job's start.
    pub fn new(name: impl Into<Text<'a>>, ph: Phase, pe: usize, track: Track, nanos: u64) -> Self {
        let tid = match track {
            Track::Host(row) => 1 + row.min(HOST_TRACKS - 2),
            Track::Landings => HOST_TRACKS,
            Track::Stream(number) => 1 + HOST_TRACKS + number,
        };
        Self {
            name: name.into(),
            ph,
            pid: pe as u64,
            tid,
            ts: nanos as f64 / 1e3,
            ..Self::default()
        }
    }

    /// Those that name a PE's process, and put it in its place.
    pub fn process(pe: usize) -> [Self; 2] {
        let new =
            |name, args| Self { args, ..Self::new(name, Phase::Metadata, pe, Track::Host(0), 0) };
        [
            new(
                "process_name",
                Arguments { name: Some(format!("PE {pe}").into()), ..Arguments::default() },
            ),
            new("process_sort_index", Arguments { sort_index: Some(pe), ..Arguments::default() }),
        ]
    }

    /// The one that names a track.
    pub fn track(pe: usize, track: Track) -> Self {
        let name = match track {
            Track::Host(0) => "host".into(),
            Track::Host(_) => "host, another thread".into(),
            Track::Landings => "landings".into(),
            Track::Stream(number) => format!("stream {number}").into(),
        };
        let args = Arguments { name: Some(name), ..Arguments::default() };
        Self { args, ..Self::new("thread_name", Phase::Metadata, pe, track, 0) }
    }

    /// Adds its line to `lines`.
    pub fn write(&self, lines: &mut Vec<u8>) {
        let (start, mut room) = (lines.len(), 512);
        let len = loop {
            lines.resize(start + room, 0);
            match serde_json_core::to_slice(self, &mut lines[start..]) {
                Ok(len) => break len,
                // Its only error is a full buffer.
                Err(_) => room *= 2,
            }
        };
        lines.truncate(start + len);
        lines.extend(b",\n");
    }

    /// The event of such a line.
    pub(super) fn read(line: &'a [u8]) -> Option<Self> {
        let (json, mut unescaped) = (line.strip_suffix(b",\n")?, vec![0; line.len()]);
        serde_json_core::from_slice_escaped(json, &mut unescaped).ok().map(|(event, _)| event)
    }

    pub(super) fn pe(&self) -> usize {
        self.pid as usize
    }

    /// Whether it is the time that a call took where it ran.
    pub(super) fn is_work(&self) -> bool {
        matches!(self.cat, Some(Place::Host | Place::Stream))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_text_and_any_number_survive_a_line() {
        let text = "\0\u{1b}\"},\n\\u00e9 \u{e9}\u{1f600}\\".repeat(99);
        let until = Some((">=".into(), u64::MAX));
        let args = Arguments { line: Some(text.as_str().into()), until, ..Arguments::default() };
        let event =
            Event { args, ..Event::new(&*text, Phase::Begin, 3, Track::Stream(1), 1 << 50) };
        let mut line = Vec::new();
        event.write(&mut line);
        assert_eq!(line.iter().position(|&byte| byte < b' '), Some(line.len() - 1));
        assert_eq!(format!("{:?}", Event::read(&line).unwrap()), format!("{event:?}"));
    }
}
