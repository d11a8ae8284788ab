//! The rules by brute force, with no clocks and none of the engine's code.
//!
//! A program becomes a graph of events, each of which may happen once those that the rules put before
//! it have. The search visits every reachable state. There is a race if, in some state, two conflicting
//! events could both happen next.

use std::collections::HashSet;

use shmem_api::SignalOp;
use shmem_backend_mock::ReportKind;

use super::{CELLS, Cell, Program, Queued, STREAMS, Step};

/// A set of events.
type Set = u128;

#[derive(Clone, Copy, PartialEq)]
enum Touch {
    Read,
    Write,
    Update(SignalOp),
    /// Happens only once the cell has reached this value, and reads it until then.
    Wait(u64),
}

#[derive(Default)]
struct Event {
    after: Set,
    /// Further events that it may have to wait for, but promises nothing about.
    may_wait_for: Set,
    touches: Vec<(Cell, Touch)>,
    is_work: bool,
}

#[derive(Clone, Default)]
struct Stream {
    last: Set,
    /// The landings of all that it has sent, and of those before its last fence, by target.
    sent: [Set; 3],
    fenced: [Set; 3],
}

/// Each member's entry and exit, and the root if there is one.
type Meeting = Vec<(Set, Set, Option<usize>)>;

#[derive(Default)]
struct Graph {
    events: Vec<Event>,
    /// Each host's last event.
    hosts: Set,
    /// The hosts' collectives, and the streams'.
    meetings: [Vec<Meeting>; 2],
}

impl Graph {
    fn add(&mut self, after: Set, touches: &[(Cell, Touch)]) -> Set {
        self.events.push(Event { after, touches: touches.to_vec(), ..Event::default() });
        1 << (self.events.len() - 1)
    }

    fn event(&mut self, event: Set) -> &mut Event {
        &mut self.events[event.trailing_zeros() as usize]
    }

    /// Adds a member's entry to its `number`th collective, and gives its exit.
    fn meet(
        &mut self,
        kind: usize,
        number: &mut usize,
        after: Set,
        touches: &[(Cell, Touch)],
        root: Option<usize>,
    ) -> Set {
        let entry = self.add(after, &[]);
        let exit = self.add(entry, touches);
        if self.meetings[kind].len() == *number {
            self.meetings[kind].push(Vec::new());
        }
        self.meetings[kind][*number].push((entry, exit, root));
        *number += 1;
        exit
    }

    fn add_pe(&mut self, pe: usize, steps: &[Step]) {
        let (mut host, mut streams, mut met) = (0, vec![Stream::default(); STREAMS], [0, 0]);
        let mut last_collective = 0;
        let all_sent = |stream: &Stream| stream.sent.iter().fold(0, |all, sent| all | sent);
        for &step in steps {
            host = match step {
                Step::Write(cell) => self.add(host, &[(cell, Touch::Write)]),
                Step::Read(cell) => self.add(host, &[(cell, Touch::Read)]),
                Step::Signal(cell, op) => self.add(host, &[(cell, Touch::Update(op))]),
                Step::Wait(cell, value) => self.add(host, &[((pe, cell), Touch::Wait(value))]),
                Step::Barrier => self.meet(0, &mut met[0], host, &[], None),
                Step::Synchronize(on) => host | streams[on].last | all_sent(&streams[on]),
                Step::AwaitEvent(on) => host | streams[on].last,
                Step::On(on, queued) => {
                    let other = streams[1 - on].last;
                    let stream = &mut streams[on];
                    let first_new = self.events.len();
                    stream.last |= host;
                    match queued {
                        Queued::AwaitEvent => stream.last |= other,
                        Queued::Quiet | Queued::Barrier => stream.last |= all_sent(stream),
                        _ => {}
                    }
                    let is_collective = matches!(
                        queued,
                        Queued::Sync
                            | Queued::Barrier
                            | Queued::AllReduce { .. }
                            | Queued::Broadcast { .. }
                    );
                    if is_collective {
                        stream.last |= last_collective;
                    }
                    self.add_queued(pe, stream, queued, &mut met[1]);
                    if is_collective {
                        last_collective = stream.last;
                    }
                    self.events[first_new..].iter_mut().for_each(|event| event.is_work = true);
                    host
                }
            };
        }
        self.hosts |= host;
    }

    fn add_queued(&mut self, pe: usize, stream: &mut Stream, queued: Queued, met: &mut usize) {
        let (after, read, write) =
            (stream.last, |cell| ((pe, cell), Touch::Read), |cell| ((pe, cell), Touch::Write));
        let mut send = |graph: &mut Self, after: Set, cell: Cell, touch| {
            let landing = graph.add(after | stream.fenced[cell.0], &[(cell, touch)]);
            stream.sent[cell.0] |= landing;
            landing
        };
        stream.last = match queued {
            Queued::Fill(dst) => self.add(after, &[write(dst)]),
            Queued::Get { dst, src } => self.add(after, &[write(dst), (src, Touch::Read)]),
            Queued::Put { dst, src, signal } => {
                let sent = self.add(after, &[read(src)]);
                let landed = send(self, sent, dst, Touch::Write);
                if let Some((signal, op)) = signal {
                    send(self, landed, (dst.0, signal), Touch::Update(op));
                }
                sent
            }
            Queued::Signal(cell, op) => {
                send(self, after, cell, Touch::Update(op));
                after
            }
            Queued::FetchAdd { old, target } => {
                let landed = send(self, after, target, Touch::Update(SignalOp::Add(1)));
                self.add(landed, &[write(old)])
            }
            Queued::Wait(cell, value) => self.add(after, &[((pe, cell), Touch::Wait(value))]),
            Queued::Fence => {
                stream.fenced = stream.sent;
                after
            }
            Queued::Quiet | Queued::AwaitEvent => after,
            Queued::Sync | Queued::Barrier => self.meet(1, met, after, &[], None),
            Queued::AllReduce { dst, src } => {
                self.meet(1, met, after, &[read(src), write(dst)], None)
            }
            Queued::Broadcast { cell, root } => self.meet(
                1,
                met,
                after,
                &[if pe == root { read(cell) } else { write(cell) }],
                Some(root),
            ),
        };
    }

    /// A member touches its buffers at any time from its entry, and leaves once the members that it
    /// needs have entered.
    fn join_meetings(&mut self) {
        for members in std::mem::take(&mut self.meetings).concat() {
            let everyone = members.iter().fold(0, |all, (entry, ..)| all | entry);
            for &(entry, exit, root) in &members {
                let touches = std::mem::take(&mut self.event(exit).touches);
                let inside = if touches.is_empty() { 0 } else { self.add(entry, &touches) };
                let exit = self.event(exit);
                exit.after |= inside | root.map_or(everyone, |root| members[root].0);
                exit.may_wait_for = everyone;
            }
        }
    }
}

fn conflict(one: &Event, other: &Event) -> bool {
    let writes = |touch| matches!(touch, Touch::Write | Touch::Update(_));
    let is_plain = |touch| matches!(touch, Touch::Read | Touch::Write);
    one.touches.iter().any(|&(cell, a)| {
        other.touches.iter().any(|&(same, b)| {
            cell == same && (writes(a) || writes(b)) && (is_plain(a) || is_plain(b))
        })
    })
}

/// The kinds of fault that some execution of `program` has.
pub fn faults(program: &Program) -> Vec<ReportKind> {
    let mut graph = Graph::default();
    program.iter().enumerate().for_each(|(pe, steps)| graph.add_pe(pe, steps));
    graph.join_meetings();
    let Graph { events, hosts, .. } = graph;

    let mut faults = Vec::new();
    let mut note =
        |kind, happens| faults.extend(Some(kind).filter(|kind| happens && !faults.contains(kind)));
    let start = (0 as Set, [[0_u8; CELLS]; 3]);
    let (mut seen, mut stack) = (HashSet::from([start]), vec![start]);
    while let Some((done, memory)) = stack.pop() {
        let to_do = || events.iter().enumerate().filter(|(index, _)| done >> index & 1 == 0);
        let open: Vec<_> = to_do().filter(|(_, event)| event.after & !done == 0).collect();
        let races =
            open.iter().any(|(i, one)| open.iter().any(|(j, other)| i < j && conflict(one, other)));
        note(ReportKind::Race, races);
        note(ReportKind::InFlight, hosts & !done == 0 && to_do().any(|(_, event)| event.is_work));

        let mut is_stuck = to_do().next().is_some();
        'events: for (index, event) in open {
            let mut memory = memory;
            for &((pe, cell), touch) in &event.touches {
                let value = &mut memory[pe][cell];
                match touch {
                    Touch::Wait(wanted) if u64::from(*value) < wanted => continue 'events,
                    Touch::Wait(_) | Touch::Read => {}
                    Touch::Write => *value = 0,
                    Touch::Update(SignalOp::Set(new)) => *value = new as u8,
                    Touch::Update(SignalOp::Add(more)) => *value += more as u8,
                    Touch::Update(op) => unreachable!("the generator makes no {op:?}"),
                }
            }
            is_stuck &= event.may_wait_for & !done != 0;
            if seen.insert((done | 1 << index, memory)) {
                stack.push((done | 1 << index, memory));
            }
        }
        note(ReportKind::Deadlock, is_stuck);
    }
    faults
}
