//! Explaining a world that does not move: what each PE waits for, and where.

use std::time::Duration;

use shmem_api::Operation;

use super::{Finding, ReportKind, name_of, name_pes};
use crate::check::model::hosts::Want;
use crate::check::model::streams::Work;
use crate::check::model::{Call, Waiting, World};

impl World {
    pub(in crate::check) fn deadlock(&self) -> Finding {
        if !self.has_crossed_teams() {
            let title = "deadlock: every PE waits, and nothing is in flight";
            return self.standstill(ReportKind::Deadlock, title);
        }
        self.standstill(ReportKind::Mismatch, "mismatched collectives: they differ in team")
            .with_note("help", "PEs that share two teams must use them in the same order")
    }

    pub(in crate::check) fn endless_polling(&self, polls: u64) -> Finding {
        let title =
            format!("endless polling: {polls} polls showed nothing new, and nothing else can step");
        self.standstill(ReportKind::Endless, &title)
            .with_note("help", "if the loop does end by itself, raise `Checker::poll_limit`")
    }

    pub(in crate::check) fn too_many_calls(&self, call: Call) -> Finding {
        let title =
            format!("PE {} has made {} calls, and goes on", call.pe, self.hosts[call.pe].calls);
        let text = format!("calls {}", name_of(call));
        self.finding_at(Call { stream: None, ..call }, ReportKind::Endless, &title, &text)
            .with_note("help", "if the program does end by itself, raise `Checker::call_limit`")
    }

    pub(in crate::check) fn blocked_outside(&self, limit: Duration) -> Finding {
        let title = format!(
            "a thread of the program has stayed outside SHMEM for {limit:?}, and no PE can go on"
        );
        self.standstill(ReportKind::Blocked, &title)
            .with_note("note", "one PE runs at a time, so a PE must not wait for another through a lock, a channel or a raw pointer")
            .with_note("help", "if it is only slow, raise `Checker::wall_limit`, or SHMEM_TIMEOUT under SHMEM_BACKEND=check")
    }

    pub(in crate::check) fn standstill(&self, kind: ReportKind, title: &str) -> Finding {
        let mut finding = Finding::new(kind, title);
        // Streams come first: a host that waits for its stream is seldom the cause.
        for (id, stream) in self.streams.iter().enumerate() {
            let Some(first) = stream.queue.front() else { continue };
            match (&stream.waiting, &first.work) {
                (_, Work::Launch(_)) => self.label_blocks(&mut finding, id),
                (_, Work::Messages(..)) => self.label_messages(&mut finding, id),
                (Some(waiting), _) => self.label_wait(&mut finding, first.call, waiting),
                (_, Work::Await(marker)) if marker.get().is_none() => {
                    self.label_call(&mut finding, first.call, "waits for an event");
                }
                (_, Work::Follow(marker)) if marker.get().is_none() => {
                    let text = "waits for the team's last collective or message, on another stream";
                    self.label_call(&mut finding, first.call, text);
                }
                _ => self.label_collective(&mut finding, first.call, Some(id)),
            }
        }
        for (call, want) in self.callers.parked.iter().flatten() {
            let host = Call { stream: None, ..*call };
            let number = |id: usize| self.streams[id].number;
            let mut label = |text: &str| self.label_call(&mut finding, host, text);
            match (want, call.stream) {
                (Want::Signals(waiting, _), _) => self.label_wait(&mut finding, host, waiting),
                (Want::Event(_), Some(id)) | (&Want::Idle(id, _), _) => {
                    label(&format!("waits for stream {}", number(id)))
                }
                (Want::Event(_), None) => label("waits for an event"),
                (&Want::Drained(id, ..), _) => {
                    let returned = if call.site.is_internal() { "has returned, and " } else { "" };
                    label(&format!("{returned}waits for stream {} to drain", number(id)));
                }
                (Want::Exchange, _) if call.operation == Operation::Finish => {
                    label("has reached the finish");
                }
                (Want::Exchange, _) => self.label_collective(&mut finding, host, None),
                (Want::Rest(_), _) if kind == ReportKind::Endless => {
                    let poll = self.hosts[call.pe].last_poll.unwrap_or(host);
                    self.label_call(&mut finding, poll, "polls");
                }
                (Want::Verdict, _) => {}
                _ if call.operation == Operation::Start => {
                    finding.label(call.pe, ": is ready to start".into(), None)
                }
                _ => label(&format!("is in {}, and could go on", name_of(host))),
            }
        }
        for (pe, host) in self.hosts.iter().enumerate() {
            if host.has_left {
                finding.label(pe, ": was dropped without a finish".into(), None);
            } else if self.callers.parked[pe].is_none() {
                finding.label(pe, format!(": is outside SHMEM; {}", self.name_last_call(pe)), None);
            }
        }
        self.with_counts(finding)
    }

    fn label_wait(&self, finding: &mut Finding, call: Call, waiting: &Waiting) {
        let (wait, signal) = (waiting.wait, waiting.signal(call.pe, waiting.passed));
        let any = wait.any && wait.count > 1;
        let bytes = if any { wait.offset..wait.offset + 8 * wait.count } else { signal.range() };
        let (elements, buffer) = self.name_bytes(Some(call.pe), bytes);
        let text = if any {
            format!("waits for one of {elements} to become {}", wait.cmp)
        } else {
            let value = self.memory.load(signal);
            format!("waits for {elements} to become {}; it is {value}", wait.cmp)
        };
        self.label_call(finding, call, text);
        finding.note("buffer", format!("the wait at {} is on {buffer}", call.site));
    }

    /// Labels the collective that this host or stream is in, if it is in one.
    fn label_collective(&self, finding: &mut Finding, call: Call, stream: Option<usize>) {
        let mut pending_collectives = self.pending_collectives();
        let is_ours = |other: Call| other.pe == call.pe && other.stream == stream;
        let Some((id, team, pending)) =
            pending_collectives.find(|(.., it)| it.0.values().any(|it| is_ours(it.call)))
        else {
            return;
        };
        let absent =
            team.members.iter().enumerate().filter(|(rank, _)| !pending.0.contains_key(rank));
        let missing: Vec<_> = absent.map(|(_, &pe)| pe).collect();
        let (name, team) = (name_of(call), self.name_team(id));
        let text = format!("waits in {name} on {team} for {}", name_pes(&missing));
        self.label_call(finding, call, text);
        for &pe in missing.iter().take(4) {
            finding.note("note", format!("PE {pe} has not arrived; {}", self.name_last_call(pe)));
        }
    }
}
