//! Explaining a race: what the program probably relied on, and what it needs instead.

use shmem_api::Operation as O;

use super::{Finding, ReportKind, bound_name, kernels, name_of};
use crate::check::model::World;
use crate::check::model::shadow::{Access, Conflict, Mode};

impl World {
    /// `now` is the access being made, in the heap of `pe` or in private memory.
    pub(in crate::check) fn race(
        &self,
        pe: Option<usize>,
        conflict: &Conflict,
        now: &Access,
    ) -> Finding {
        let (earlier, (elements, buffer)) =
            (&conflict.earlier, self.name_bytes(pe, conflict.bytes.clone()));
        let owner = pe.map_or(format!("PE {}'s local memory", now.call.pe), |pe| {
            format!("PE {pe}'s copy of a buffer")
        });
        let is_shared = pe.is_none() && self.is_shared(conflict.bytes.start);
        let place = match is_shared {
            true => format!("{} bytes of a block's shared memory", conflict.bytes.len()),
            false => format!("{elements} of {owner}"),
        };
        let mut finding = Finding::new(ReportKind::Race, format!("data race on {place}"));
        let same_block = kernels::share_block(earlier, now);
        for (access, suffix) in [(earlier, ""), (now, ", with no order between the two")] {
            let verb = match access.mode {
                Mode::Read => "reads",
                Mode::Write => "writes",
                Mode::AtomicRead(_) | Mode::FlagRead(_) => "reads atomically",
                Mode::FlagWrite(_) => "writes atomically",
                Mode::AtomicWrite(_) | Mode::DeviceAtomic(_) => "updates atomically",
            };
            let text = match access.call.operation {
                O::Kernel if bound_name(access.call).is_none() => format!("{verb}{suffix}"),
                _ => format!("{} {verb}{suffix}", name_of(access.call)),
            };
            let thread = (same_block == Some(true) && self.has_siblings(access.call))
                .then(|| kernels::name_thread(access.call));
            self.label_call(&mut finding, access.call, thread.unwrap_or_default() + &text);
        }
        if !is_shared {
            finding.note("buffer", buffer);
        }
        let are_in_kernels = earlier.call.kernel.and(now.call.kernel).is_some();
        if are_in_kernels && earlier.call.pe == now.call.pe && same_block.is_none() {
            finding.note("note", "the two are in different launches");
        }

        let is_cudas = [earlier, now].iter().any(|it| matches!(it.mode, Mode::DeviceAtomic(_)));
        match [earlier, now].map(|access| access.mode.is_atomic()) {
            _ if is_cudas => finding.note("note", "`atomicAdd` and its kin are atomic only with each other, at one width, and order nothing without fences"),
            [true, true] => finding.note("note", "atomics of different widths are not atomic with each other"),
            [false, false] => {}
            _ => finding.note("note", "a signal or atomic is atomic only with other signals and atomics, not with plain accesses"),
        }
        let was_issued = self.order.clock(now.point.epoch.actor).knows(earlier.point.epoch);
        if earlier.point.landing.is_some() && was_issued {
            self.explain_incomplete(&mut finding, earlier, now);
        } else if same_block == Some(true) {
            finding.note(
                "note",
                "the threads of a block are not ordered with each other, even within a warp",
            );
            finding
                .note("help", "put `__syncthreads` between the two, or within a warp `__syncwarp`");
        } else if same_block.is_some() && now.call.site.bound().is_some() {
            finding.note("note", "the programs of a launch are not ordered with each other");
            finding.note("help", "use two launches, a signal, or atomics that release and acquire");
        } else if same_block.is_some() {
            finding.note("note", "the blocks of a launch are not ordered with each other");
            finding.note("help", "use two launches, or a signal and `Grid::cooperative`");
        } else if earlier.call.pe == now.call.pe {
            explain_one_pe(&mut finding, earlier, now);
        } else {
            explain_two_pes(&mut finding, earlier, now);
            if earlier.stores_to_a_peer(pe) {
                finding.note("note", "`signal_ready` and collectives with data announce a store to a peer only after a `fence`");
            }
        }
        if same_block != Some(true) && are_in_kernels {
            if !was_issued && [earlier, now].iter().any(|access| self.has_siblings(access.call)) {
                finding.note("note", "a signal, fence, quiet or wait counts for another thread of its block only across a `__syncthreads`");
            }
            if earlier.point.landing.is_none() && now.call.site.bound().is_some() {
                finding.note("note", "a flag of your own needs an atomic that releases and one that acquires, between PEs with `scope=\"sys\"`");
                finding.note("note", "an atomic counts as a plain store if its scope is `\"cta\"`, or on a peer's memory if it is not `\"sys\"`");
            } else if earlier.point.landing.is_none() {
                finding.note("note", "a volatile flag needs a fence before its store and one after its load, each of which reaches the other thread; a vendor's signal needs the first");
            }
        }
        finding
    }

    /// `sent` was locally complete before `now`, and only its landing is in doubt.
    fn explain_incomplete(&self, finding: &mut Finding, sent: &Access, now: &Access) {
        let (name, pe) = (name_of(sent.call), sent.call.pe);
        finding.note(
            "note",
            format!("PE {pe}'s {name} has been issued, but has not completed: it may land later"),
        );
        if sent.call.kernel.is_some() {
            return kernels::explain_incomplete(finding, sent, now);
        }
        if sent.call.stream == now.call.stream && now.point.landing.is_some() {
            return finding.note("help", "add a `fence` between the two");
        }

        let clock = self.order.clock(now.point.epoch.actor);
        let trail = sent.call.stream.iter().flat_map(|&id| &self.streams[id].trail);
        let relied_on =
            trail.filter(|(_, epoch)| epoch.time > sent.point.epoch.time && clock.knows(*epoch));
        let mut help = format!("add a `quiet` on PE {pe}'s stream after the {name}");
        let mut explained = Vec::new();
        for (call, _) in relied_on.filter(|(call, _)| call.operation != O::Barrier) {
            if explained.contains(&call.operation) || explained.len() == 2 {
                continue;
            }
            let is_fenced = explained.contains(&O::Fence);
            explained.push(call.operation);
            let lesson = match call.operation {
                O::Fence => {
                    "is not a quiet: it only orders later puts, signals and atomics to the same PE"
                }
                O::Event => "waits only for local completion",
                O::Signal | O::Atomic | O::PutSignal if is_fenced => continue,
                O::PutSignal if sent.call.operation == O::PutSignal => {
                    help =
                        "give each payload a signal of its own, or add a `fence` between the two"
                            .into();
                    "may land first, and a signal vouches only for its own payload"
                }
                O::Signal | O::Atomic | O::PutSignal => {
                    help = format!(
                        "add a `fence` after the {name} if both go to one PE, and otherwise a `quiet`"
                    );
                    "may land first, and a signal vouches only for its own payload"
                }
                O::Sync => {
                    help = "add a `quiet` before the `sync`, or use `barrier`".into();
                    "is not a barrier: it completes nothing"
                }
                _ => "completes no earlier put, signal or atomic",
            };
            finding.note("note", format!("the {} at {} {lesson}", name_of(*call), call.site));
        }
        finding.note("help", help);
    }
}

fn explain_one_pe(finding: &mut Finding, one: &Access, other: &Access) {
    if let Some(advice) = [one, other].iter().find_map(|it| it.call.site.bound()?.advice.as_ref()) {
        return finding.note("help", advice);
    }
    if one.call.thread != other.call.thread && one.call.stream.and(other.call.stream).is_none() {
        finding.note("note", "no join, lock or channel orders these two threads' calls");
    }
    let (queued, host) = match (one.call.stream, other.call.stream) {
        (Some(_), None) => (one, other),
        (None, Some(_)) => (other, one),
        (None, None) => return,
        _ => {
            finding.note("note", "the streams of a PE are not ordered with each other");
            let lands = [one, other].iter().any(|access| access.point.landing.is_some());
            let quiet = if lands {
                "; a put, signal or atomic needs a `quiet` before the event"
            } else {
                ""
            };
            return finding.note(
                "help",
                format!("`record` an event after one, and `wait_event` before the other{quiet}"),
            );
        }
    };
    let name = name_of(queued.call);
    let mistake = match (queued.mode.writes(), host.mode.writes()) {
        (false, _) => format!("the source of the {name} is reused too early"),
        (true, false) => format!("the result of the {name} is read too early"),
        (true, true) => format!("the {name} may run after the host's write"),
    };
    finding.note("note", format!("a stream call only queues its work, so {mistake}"));
    finding.note("help", "call `synchronize` on the stream before the host's access");
}

fn explain_two_pes(finding: &mut Finding, one: &Access, other: &Access) {
    let (first, second) = (one.call.pe, other.call.pe);
    finding.note(
        "note",
        format!(
            "no signal, barrier or collective orders these accesses of PE {first} and PE {second}"
        ),
    );
    if [one, other]
        .iter()
        .any(|access| access.call.stream.is_some() && access.call.site.bound().is_none())
    {
        finding.note("note", "a host collective waits for no stream, and a stream's collective or wait holds no host, without a `synchronize`");
    }
    let is_signalled = |access: &Access| matches!(access.call.operation, O::PutSignal | O::Signal);
    let resets_signal = |plain: &Access, signal: &Access| {
        plain.mode == Mode::Write && signal.mode.is_atomic() && is_signalled(signal)
    };
    let help = if resets_signal(one, other) || resets_signal(other, one) {
        "put a barrier between resetting a signal and its next use; a new signal is already zero"
    } else if [one, other]
        .iter()
        .any(|access| access.call.operation == O::PutSignal && access.mode == Mode::Write)
    {
        "wait for this payload's signal before using it, and acknowledge each use before it is sent again"
    } else {
        "put a `barrier` between them, or a signal that one sends once it is complete and the other waits for"
    };
    finding.note("help", help);
}
