//! What the checker tells the user, laid out like a compiler's diagnostics.

mod collectives;
mod kernels;
mod messages;
mod race;
mod standstill;

use std::fmt;
use std::ops::Range;
use std::path::Path;
use std::{env, fs};

use shmem_api::backend::Site;
use shmem_api::internal::Room;
use shmem_api::watch::plain;
use shmem_api::{Error, Operation};

use super::Options;
use super::model::{Call, World};
use super::source::Source;
use crate::runner::{Line, SourceLine};

/// The most places that one report shows.
const SHOWN: usize = 12;

/// The most that it shows of a result.
const SHOWN_LETTERS: usize = 200;

/// What kind of fault a [`Report`] is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ReportKind {
    /// Two accesses to the same memory conflict, and nothing orders them.
    Race,
    /// Every PE waits, and nothing can end the waits.
    Deadlock,
    /// The members of a team entered different collectives.
    Mismatch,
    /// One PE's kernels have two syncs or barriers in blocks that are not ordered.
    UnorderedCollectives,
    /// The program, or a block, ended without having waited for some of its work.
    InFlight,
    /// A PE panicked, returned an error or was killed, or an operation or a kernel failed on its stream.
    Failed,
    /// The program polls, or goes on making calls, with no end in sight.
    Endless,
    /// A thread stayed outside SHMEM for longer than the wall-clock limit.
    Blocked,
    /// The run could not start, because an option or a variable is not valid.
    Setup,
    /// The run's history would outgrow the memory that the process may use.
    OutOfMemory,
    /// A PE's result differs between two seeds, and the run was asked to compare them.
    Unstable,
}

/// A fault that a checked run found. It prints as a diagnostic that names the lines involved.
#[derive(Clone, PartialEq)]
pub struct Report {
    kind: ReportKind,
    cause: Option<ReportKind>,
    seed: Option<u64>,
    error: Option<Box<Error>>,
    text: String,
}

impl Report {
    pub(super) fn new(finding: Finding, seed: u64) -> Self {
        let mut text = format!("error: {finding}");
        if let Some(cause) = &finding.cause {
            text += &format!("\nnote: this may be why: {cause}");
        }
        text += &format!("{:6}= replay: SHMEM_SEED={seed}", "");
        let (kind, cause) = (finding.kind, finding.cause.map(|cause| cause.kind));
        Self { kind, cause, seed: Some(seed), error: finding.error.map(Box::new), text }
    }

    pub(super) fn of_setup(error: Error) -> Self {
        let text = format!("error: the checked run cannot start: {error}");
        Self { kind: ReportKind::Setup, cause: None, seed: None, error: Some(error.into()), text }
    }

    /// `results` are what `pe` gave under two seeds, as text. The second seed is the one to replay.
    pub(super) fn of_results(pe: usize, results: [(u64, String); 2]) -> Self {
        let title = format!("PE {pe}'s result depends on the schedule");
        let mut finding = Finding::new(ReportKind::Unstable, title);
        // Long results show the part where they first differ.
        let pairs = results[0].1.chars().zip(results[1].1.chars());
        let skipped = pairs.take_while(|(a, b)| a == b).count().saturating_sub(SHOWN_LETTERS / 2);
        for (seed, text) in &results {
            let part: String = text.chars().skip(skipped).take(SHOWN_LETTERS).collect();
            let [before, after] = [skipped > 0, text.chars().count() > skipped + SHOWN_LETTERS]
                .map(|is_cut| if is_cut { "..." } else { "" });
            finding.note("result", format!("under seed {seed}, {before}{part}{after}"));
        }
        finding.note(
            "note",
            "no accesses race, but the order of atomics, signals or locks shows in the result",
        );
        Self::new(finding, results[1].0)
    }

    /// Like [`of_setup`](Self::of_setup), for a value that the builder was given.
    pub(super) fn of_option(error: Error) -> Self {
        let help = option_behind(&error);
        let mut report = Self::of_setup(error);
        report.text.extend(help.map(|help| format!("\n{:6}= help: {help}", "")));
        report
    }

    pub(super) fn note_trace(&mut self, written: Result<&Path, Error>) {
        let outcome =
            written.map_or_else(|error| error.to_string(), |path| plain(&path.to_string_lossy()));
        self.text += &format!("\n{:6}= trace: {outcome}", "");
    }

    /// What kind of fault it is.
    pub fn kind(&self) -> ReportKind {
        self.kind
    }

    /// For a PE that failed, the kind of a fault that may be why: a race that gave it stale data, say.
    pub fn cause(&self) -> Option<ReportKind> {
        self.cause
    }

    /// The value of `SHMEM_SEED` that replays it, if the run started.
    pub fn seed(&self) -> Option<u64> {
        self.seed
    }

    /// The error of the PE that failed first, or the one that kept the run from starting.
    pub fn error(&self) -> Option<&Error> {
        self.error.as_deref()
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

/// Shows the diagnostic, because that is what `unwrap` prints.
impl fmt::Debug for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Report {}

/// A report before it is laid out.
pub(super) struct Finding {
    kind: ReportKind,
    title: String,
    labels: Vec<Label>,
    /// How many labels there was no room for.
    hidden: usize,
    notes: Vec<(&'static str, String)>,
    pub error: Option<Error>,
    /// What another backend would say.
    elsewhere: Option<Error>,
    pub cause: Option<Box<Finding>>,
}

/// What some PEs do at one line. `text` follows their names.
struct Label {
    pes: Vec<usize>,
    text: String,
    position: Option<Position>,
}

#[derive(PartialEq)]
enum Position {
    Host(Source),
    Kernel(Line),
}

impl Finding {
    /// The report, and what the program's calls return from then on: the error that real backends
    /// give, where they give one.
    pub fn publish(mut self, seed: u64) -> (Report, Error) {
        let elsewhere = self.elsewhere.take();
        let report = Report::new(self, seed);
        let error = match (elsewhere, report.error()) {
            (Some(Error::Mismatch { calls }), _) => {
                Error::Mismatch { calls: format!("{calls}\n{report}") }
            }
            (_, Some(error)) => error.clone(),
            _ => Error::Vendor { call: "the SHMEM check", message: format!("\n{report}") },
        };
        (report, error)
    }

    /// For a failure that a race may have caused, that race.
    pub fn behind_its_race(mut self) -> Self {
        match self.cause.take_if(|cause| cause.kind == ReportKind::Race) {
            Some(race) => race.with_note("note", format!("this may be why {}", self.title)),
            None => self,
        }
    }

    fn new(kind: ReportKind, title: impl Into<String>) -> Self {
        Self {
            kind,
            title: title.into(),
            labels: Vec::new(),
            hidden: 0,
            notes: Vec::new(),
            error: None,
            elsewhere: None,
            cause: None,
        }
    }

    /// PEs that do the same thing at the same line share a label.
    fn label(&mut self, pe: usize, text: String, site: Option<Source>) {
        self.label_at(pe, text, site.filter(|site| !site.is_internal()).map(Position::Host));
    }

    fn label_at(&mut self, pe: usize, text: String, position: Option<Position>) {
        let is_full = self.labels.len() == SHOWN;
        match self.labels.iter_mut().find(|it| it.text == text && it.position == position) {
            Some(label) if label.pes.contains(&pe) => {}
            Some(label) => label.pes.push(pe),
            None if is_full => self.hidden += 1,
            None => self.labels.push(Label { pes: vec![pe], text, position }),
        }
    }

    fn note(&mut self, heading: &'static str, text: impl Into<String>) {
        let note = (heading, text.into());
        if self.notes.len() < SHOWN && !self.notes.contains(&note) {
            self.notes.push(note);
        }
    }

    fn with_note(mut self, heading: &'static str, text: impl Into<String>) -> Self {
        self.note(heading, text);
        self
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}", self.title)?;
        for Label { pes, text, position } in &self.labels {
            let who = name_pes(pes);
            let shown = match position {
                Some(Position::Host(site)) => {
                    writeln!(f, "{:5}--> {site}", "")?;
                    match *site {
                        Source::Rust(site) => source_line(site).map(|line| (site.line(), line)),
                        Source::Bound(line) => {
                            let SourceLine { number, text, marked, .. } = line.get();
                            text.clone().map(|text| (*number, (text, marked.0, marked.1.max(1))))
                        }
                    }
                }
                Some(Position::Kernel(Line { file, number, text })) => {
                    writeln!(f, "{:5}--> {file}:{number}", "")?;
                    text.clone().map(|text| (*number, (text, 0, 1)))
                }
                None => None,
            };
            match shown {
                Some((number, (line, indent, width))) => {
                    writeln!(f, "{number:5} | {line}")?;
                    writeln!(f, "{:6}| {:indent$}{} {who}{text}", "", "", "^".repeat(width))?;
                }
                None => writeln!(f, "{:6}| {who}{text}", "")?,
            }
        }
        if self.hidden > 0 {
            writeln!(f, "{:6}| and {} more", "", self.hidden)?;
        }
        let mut notes = self.notes.iter().take(SHOWN);
        notes.try_for_each(|(heading, text)| writeln!(f, "{:6}= {heading}: {text}", ""))
    }
}

/// The line at `site` without its indentation, and where the name of the call is in it.
fn source_line(site: Site) -> Option<(String, usize, usize)> {
    // The path is relative to the workspace, and a test runs in its package's folder.
    let folder = env::current_dir().ok()?;
    let path = folder.ancestors().map(|folder| folder.join(site.file())).find(|it| it.is_file())?;
    let modified = |path: &Path| path.metadata().ok()?.modified().ok();
    // A file that was edited since the build would show the wrong line.
    if modified(&path)? > modified(&env::current_exe().ok()?)? {
        return None;
    }
    let source = fs::read_to_string(path).ok()?;
    let line = source.lines().nth((site.line() as usize).checked_sub(1)?)?;
    let indent = line.chars().take_while(|letter| letter.is_whitespace()).count();
    let column = (site.column() as usize).checked_sub(1 + indent)?;
    let rest = line.trim().chars().skip(column);
    let name = rest.take_while(|&letter| letter.is_alphanumeric() || letter == '_');
    Some((line.trim().into(), column, name.count().max(1)))
}

/// "PE 3", or "PEs 0-4, 6".
fn name_pes(pes: &[usize]) -> String {
    let mut pes = pes.to_vec();
    pes.sort_unstable();
    let runs = pes.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
        [first, _, .., last] => format!("{first}-{last}"),
        [first, second] => format!("{first}, {second}"),
        _ => run[0].to_string(),
    });
    format!("PE{} {}", if pes.len() == 1 { "" } else { "s" }, Vec::from_iter(runs).join(", "))
}

/// Pieces of text that several reports use.
impl World {
    /// What follows a PE's name: ", host" or ", stream 0".
    fn timeline(&self, call: Call) -> String {
        let mut timeline =
            call.stream.map_or("host".into(), |id| format!("stream {}", self.streams[id].number));
        match call.thread {
            0 => {}
            thread if call.stream.is_some() => timeline += &format!(", from thread {thread}"),
            thread => timeline = format!("thread {thread}"),
        }
        match call.replay {
            Some(site) => format!(", {timeline}, replayed at {site}"),
            None => format!(", {timeline}"),
        }
    }

    fn label_call(&self, finding: &mut Finding, call: Call, text: impl fmt::Display) {
        if let Some(kernel) = call.kernel {
            return self.label_block(finding, call, kernel, text.to_string());
        }
        finding.label(call.pe, format!("{}: {text}", self.timeline(call)), Some(call.site));
    }

    /// A finding that points at one call, of which it says `text`.
    fn finding_at(&self, call: Call, kind: ReportKind, title: &str, text: &str) -> Finding {
        let mut finding = Finding::new(kind, title);
        self.label_call(&mut finding, call, text);
        finding
    }

    /// The elements that `bytes` cover, and their allocation.
    fn name_bytes(&self, pe: Option<usize>, bytes: Range<usize>) -> (String, String) {
        // A peer can reach a new buffer before its owner's allocation has returned.
        let owners = [pe].into_iter().chain((0..pe.map_or(0, |_| self.hosts.len())).map(Some));
        let mut blocks = owners.filter_map(|owner| self.block_at(owner, bytes.start));
        let Some((start, block)) = blocks.next() else {
            return (format!("bytes {bytes:#x?}"), "memory of unknown origin".into());
        };
        let (first, end) =
            ((bytes.start - start) / block.width, (bytes.end - start).div_ceil(block.width));
        let elements = if first + 1 == end {
            format!("element {first}")
        } else {
            format!("elements {first}..{end}")
        };
        (elements, format!("{} x {}, allocated at {}", block.count, block.label, block.site))
    }

    fn name_last_call(&self, pe: usize) -> String {
        match self.hosts[pe].last_call {
            Some(call) => format!("its last call was {} at {}", name_of(call), call.site),
            None => "it has made no call".into(),
        }
    }

    pub(super) fn failure(&self, pe: usize, error: &Error, options: &Options) -> Finding {
        let title = match error {
            Error::Panicked { .. } => error.to_string(),
            _ => format!("PE {pe} failed: {error}"),
        };
        let mut finding = Finding::new(ReportKind::Failed, title);
        finding.note("note", self.name_last_call(pe));
        if let Some(number) = self.hosts[pe].allocations.checked_sub(1)
            && options.failed_allocations.contains(&number)
            && matches!(error, Error::OutOfMemory { in_use, limit, setting: None, .. } if in_use == limit)
        {
            finding.note("note", format!("`fail_allocation({number})` injected this failure"));
        } else if let Some(help) = option_behind(error) {
            finding.note("help", help);
        }
        Finding { error: Some(error.clone()), ..finding }
    }

    pub(super) fn refused_on_stream(&self, call: Call, error: Error) -> Finding {
        let text = format!("{} fails", name_of(call));
        let finding = self.finding_at(call, ReportKind::Failed, &error.to_string(), &text);
        Finding { error: Some(error), ..finding }
    }

    pub(super) fn out_of_memory(&self, call: Call, room: Room, needed: usize) -> Finding {
        let title = format!(
            "the checker is out of memory: {} leaves {} MiB, and its history may next need {} MiB",
            room.cause(),
            room.bytes >> 20,
            needed.div_ceil(1 << 20)
        );
        let text = format!("has come as far as this {}", name_of(call));
        let calls: u64 = self.hosts.iter().map(|host| host.calls).sum();
        let queued: usize = self.streams.iter().map(|stream| stream.queue.len()).sum();
        self.finding_at(call, ReportKind::OutOfMemory, &title, &text)
.with_note("note", format!("the PEs have made {calls} calls, and their streams have yet to run {queued} operations"))
.with_note("help", "check fewer steps or a smaller problem, or allow more memory")
    }

    pub(super) fn in_flight(&self, calls: &[Call]) -> Finding {
        let (count, plural) = (calls.len(), if calls.len() == 1 { "" } else { "s" });
        let title = format!("the program ends with {count} operation{plural} still in flight");
        let mut finding = Finding::new(ReportKind::InFlight, title);
        for &call in calls {
            let text = format!("nothing waits for this {}", name_of(call));
            self.label_call(&mut finding, call, text);
        }
        finding.with_note("help", "call `synchronize` on the stream before the PE returns")
    }
}

/// Errors name a limit by its variable, which the builder does not read.
fn option_behind(error: &Error) -> Option<String> {
    let variable = match *error {
        Error::Setting { name, .. } => name,
        Error::TeamLimit { setting, .. } => setting,
        Error::OutOfMemory { setting, .. } => setting?,
        Error::StillBusy { .. } => {
            return Some("under the checker, look for a stream that waits for the host".into());
        }
        _ => return None,
    };
    let option = match variable {
        "SHMEM_PES" => "the argument `n_pes`",
        "SHMEM_SYMMETRIC_SIZE" => "`Checker::heap_size`",
        "SHMEM_PRETEND_HOSTS" => "`Checker::pretend_hosts`",
        "SHMEM_MAX_TEAMS" => "`Checker::max_teams`",
        _ => return None,
    };
    Some(format!("under `mock::run` or a `Checker`, {option} takes the place of {variable}"))
}

/// A launch's name says nothing of what its blocks do.
fn bound_name(call: Call) -> Option<&'static str> {
    call.site.bound().filter(|_| call.kernel.is_none())?.name.as_deref()
}

/// The name of a call, in backquotes.
fn name_of(call: Call) -> String {
    if let Some(name) = bound_name(call) {
        return format!("`{name}`");
    }
    match call.operation {
        Operation::Signal if call.kernel.is_some() => "signal update".into(),
        Operation::Kernel => "`launch`".into(),
        Operation::Signal => "`send_signal`".into(),
        Operation::Graph => "`replay`".into(),
        operation => format!("`{operation}`"),
    }
}
