//! Explaining sends and receives that do not meet, or do not fit together.

use shmem_api::backend::{Envelope, Message};

use super::{Finding, ReportKind};
use crate::check::model::World;
use crate::check::model::messages::Posted;

impl World {
    pub(in crate::check) fn unequal_messages(&self, send: &Posted, recv: &Posted) -> Finding {
        let title = "mismatched messages: they differ in length or element type";
        let mut finding = Finding::new(ReportKind::Mismatch, title);
        for (one, other) in [(send, recv), (recv, send)] {
            let Message { route, envelope, .. } = one.message;
            let message = route.describe(envelope, other.call.pe);
            self.label_call(&mut finding, one.call, format_args!("entered {message}"));
        }
        finding
            .note("help", "the messages from one member of a team to another are matched in order");
        let [sent, wanted] = [send, recv].map(|it| (it.call.pe, it.message.envelope));
        Finding { elsewhere: Some(Envelope::mismatch(sent, wanted)), ..finding }
    }

    /// Labels the messages that a stream waits in.
    pub(super) fn label_messages(&self, finding: &mut Finding, stream: usize) {
        for (&[team, from, to], queue) in &self.mail.posted {
            let Some(first) = queue.iter().find(|it| it.stream == stream) else { continue };
            let Message { route, envelope, .. } = first.message;
            let pe = if route.is_send { to } else { from };
            let text =
                format!("waits in {} on {}", route.describe(envelope, pe), self.name_team(team));
            self.label_call(finding, first.call, text);
            finding.note("note", format!("PE {pe} has not arrived; {}", self.name_last_call(pe)));
            if route.is_send {
                finding.note("help", "a send waits for its receive; members that both send first need `send_recv`, or two streams");
            }
        }
    }
}
