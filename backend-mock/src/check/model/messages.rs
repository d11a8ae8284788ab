//! Sends and receives. A stream stays in its batch until each message has met its other side.

use std::collections::{BTreeMap, VecDeque};

use shmem_api::backend::Message;

use super::order::Clock;
use super::shadow::Mode;
use super::{Call, Checked, Span, World};

/// A message that waits for its other side.
pub struct Posted {
    pub message: Message,
    pub call: Call,
    pub stream: usize,
    span: Span,
    /// What its stream knew on entering the batch.
    entered: Clock,
}

#[derive(Default)]
pub struct Mail {
    /// By the team, the sender and the receiver. Those of one queue are all sends or all receives.
    pub posted: BTreeMap<[usize; 3], VecDeque<Posted>>,
    /// By stream, how many of its batch's messages those are.
    unmatched: BTreeMap<usize, usize>,
}

impl World {
    pub(super) fn enter_batch(
        &mut self,
        id: usize,
        slot: usize,
        batch: &[(Message, Span)],
        call: Call,
    ) -> Checked {
        let (team, actor) = (self.hosts[call.pe].teams[&slot], self.streams[id].actor);
        let entered = self.order.clock(actor).clone();
        self.leave_trail(id, call, self.order.now(actor));
        // The accesses last as long as the batch, so no peer learns from it that they are over.
        let epoch = self.order.tick(actor);
        for &(message, span) in batch {
            self.touch(
                span,
                if message.route.is_send { Mode::Read } else { Mode::Write },
                call,
                epoch,
            )?;
        }
        self.mail.unmatched.insert(id, batch.len());
        for &(message, span) in batch {
            let (peer, is_send) =
                (self.teams[team].members[message.route.peer], message.route.is_send);
            let pair = if is_send { [team, call.pe, peer] } else { [team, peer, call.pe] };
            let mine = Posted { message, call, stream: id, span, entered: entered.clone() };
            let queue = self.mail.posted.entry(pair).or_default();
            if queue.front().is_none_or(|first| first.message.route.is_send == is_send) {
                queue.push_back(mine);
            } else if let Some(theirs) = queue.pop_front() {
                if is_send { self.deliver(&mine, &theirs)? } else { self.deliver(&theirs, &mine)? }
            }
        }
        Ok(())
    }

    /// The receiver learns that the sender had entered. The sender learns nothing.
    fn deliver(&mut self, send: &Posted, recv: &Posted) -> Checked {
        if send.message.envelope != recv.message.envelope {
            return Err(self.unequal_messages(send, recv).into());
        }
        // A PE that has failed may have unwound past the memory that it lent.
        let can_run = [send, recv].iter().all(|it| self.hosts[it.call.pe].failure.is_none());
        if can_run && !send.span.range().is_empty() {
            self.overwrite(recv.span).copy(recv.span, send.span);
        }
        self.order.join(self.streams[recv.stream].actor, &send.entered);
        for id in [send.stream, recv.stream] {
            let unmatched = self.mail.unmatched.get_mut(&id).expect("its stream is in a batch");
            *unmatched -= 1;
            if *unmatched == 0 {
                self.complete(id, self.order.now(self.streams[id].actor).into());
            }
        }
        Ok(())
    }
}
