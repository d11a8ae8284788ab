//! The mock with one thing changed, for what needs a GPU's habits or a hand on a stream's timing.

use std::cell::Cell;
use std::ops::Range;
use std::sync::{Arc, Barrier, Mutex, Weak};
use std::thread;
use std::time::Duration;

use shmem_api::backend::{
    Atomic, Event, Graph, Norm, Op, Place, PrivateMemory, Provider, Scope, Site, Turn, Wait,
};
use shmem_api::dynamic::Export;
use shmem_api::{
    Cmp, Device, Error, Operation, Result, Settings, Shmem, SignalOp, Stream, Support,
    SymmetricAlloc, Team, register_backend,
};
use shmem_backend_mock::{Mock, MockShmem};
use shmem_conformance::Verdict;

use crate::{assert_clean, run, settings};

#[derive(Clone, Copy, PartialEq)]
enum Change {
    /// It calls itself a GPU, so exported memory waits for all its streams.
    Device,
    /// No collective waits for its team's last one.
    Unordered,
    /// Queueing a collective meets [`PAUSE`] twice.
    Pauses,
}

static PAUSE: Barrier = Barrier::new(2);

thread_local! {
    /// How often this PE has marked its device.
    static MARKS: Cell<usize> = const { Cell::new(0) };
}

struct Altered {
    mock: MockShmem,
    change: Change,
    streams: Mutex<Vec<Weak<dyn Stream>>>,
}

struct AlteredStream(Arc<dyn Stream>, Change);

/// Writes methods that pass their arguments on to `$target`.
macro_rules! forward {
    ($this:ident => $target:expr; $($($word:ident)+ ($($name:ident: $type:ty),*) -> $answer:ty;)*) => {
        $(forward!(@ $this, $target, $($word)+ ($($name: $type),*) -> $answer);)*
    };
    (@ $this:ident, $target:expr, fn $method:ident($($name:ident: $type:ty),*) -> $answer:ty) => {
        fn $method(&$this, $($name: $type),*) -> $answer {
            $target.$method($($name),*)
        }
    };
    (@ $this:ident, $target:expr, unsafe fn $method:ident($($name:ident: $type:ty),*) -> $answer:ty) => {
        unsafe fn $method(&$this, $($name: $type),*) -> $answer {
            // SAFETY: the caller's promise is the same.
            unsafe { $target.$method($($name),*) }
        }
    };
}

// SAFETY: the mock does the work.
unsafe impl Shmem for Altered {
    forward! { self => self.mock;
        fn name() -> &'static str;
        fn rank() -> usize;
        fn n_pes() -> usize;
        fn supports(operation: Operation) -> Support;
        fn team(scope: Scope) -> Result<Arc<dyn Team>>;
        unsafe fn write(dst: Place, src: &[u8], site: Site) -> Result<()>;
        unsafe fn read(dst: &mut [u8], src: Place, site: Site) -> Result<()>;
        unsafe fn atomic(atomic: &Atomic, site: Site) -> Result<u64>;
        unsafe fn wait(wait: &Wait, deadline: Duration, site: Site) -> Result<Option<(usize, u64)>>;
        fn status() -> Result<()>;
        fn fail(error: &Error) -> ();
        fn abandon(error: &Error) -> ();
        unsafe fn finish() -> Result<()>;
    }

    fn device(&self) -> Device {
        if self.change == Change::Device { Device::Cuda(0) } else { Device::Cpu }
    }

    fn heap(&self) -> &dyn SymmetricAlloc {
        self
    }

    fn stream(&self) -> Result<Arc<dyn Stream>> {
        let stream = self.mock.stream()?;
        self.streams.lock().unwrap().push(Arc::downgrade(&stream));
        Ok(Arc::new(AlteredStream(stream, self.change)))
    }
}

// SAFETY: the mock does the work.
unsafe impl SymmetricAlloc for Altered {
    forward! { self => self.mock.heap();
        unsafe fn grow(bytes: usize) -> Result<Option<usize>>;
        fn headroom() -> usize;
        fn granularity() -> usize;
        fn is_contiguous() -> bool;
        fn base(pe: usize) -> Option<usize>;
        unsafe fn prepare(block: Range<usize>, site: Site) -> Result<()>;
        fn alloc_private(bytes: usize) -> Result<Arc<dyn PrivateMemory>>;
    }

    fn begin_await_device(&self) -> Result<Option<Arc<dyn Event>>> {
        MARKS.set(MARKS.get() + 1);
        let (site, joined) = (std::panic::Location::caller(), self.mock.stream()?);
        for stream in self.streams.lock().unwrap().iter().filter_map(Weak::upgrade) {
            joined.wait_event(&stream.record_landing(site)?, site)?;
        }
        joined.record(site).map(Some)
    }
}

// SAFETY: the mock does the work, and gives a racy program no worse than stale bytes.
unsafe impl Stream for AlteredStream {
    forward! { self => self.0;
        unsafe fn submit(op: &Op, site: Site) -> Result<()>;
        fn synchronize(site: Site) -> Result<()>;
        fn record(site: Site) -> Result<Arc<dyn Event>>;
        fn wait_event(event: &Arc<dyn Event>, site: Site) -> Result<()>;
        fn begin_capture() -> Result<()>;
        fn end_capture() -> Result<Arc<dyn Graph>>;
        unsafe fn replay(graph: &Arc<dyn Graph>, site: Site) -> Result<()>;
        unsafe fn submit_norm(norm: &Norm, dst: Place, sums: (Place, usize), turn: Turn, site: Site)
            -> Result<Option<Arc<dyn Event>>>;
    }

    unsafe fn submit_in_turn(
        &self,
        op: &Op,
        turn: Turn,
        site: Site,
    ) -> Result<Option<Arc<dyn Event>>> {
        if self.1 == Change::Pauses {
            PAUSE.wait();
            PAUSE.wait();
        }
        // SAFETY: the caller's promise is the same.
        unsafe { self.submit(op, site) }?;
        let is_marked = turn.closes && !turn.is_captured && self.1 != Change::Unordered;
        is_marked.then(|| self.record(site)).transpose()
    }
}

struct Altering(&'static str, Change);

impl Provider for Altering {
    type Backend = Altered;

    fn name(&self) -> &'static str {
        self.0
    }

    fn probe(&self, settings: &Settings) -> Result<String> {
        Mock.probe(settings)
    }

    fn start(&self, settings: &Settings) -> Result<Vec<Altered>> {
        let alter = |mock| Altered { mock, change: self.1, streams: Mutex::default() };
        Ok(Mock.start(settings)?.into_iter().map(alter).collect())
    }
}

register_backend!(Altering("device", Change::Device));
register_backend!(Altering("unordered", Change::Unordered));
register_backend!(Altering("pauses", Change::Pauses));

#[test]
fn a_device_that_holds_on_to_lent_memory_passes_the_drop_rule() {
    for n_pes in [1, 3] {
        let report = run(&settings("device", n_pes), false, |name| name.starts_with("drops::"));
        assert_clean(&report, n_pes);
    }
}

#[test]
fn streams_that_take_only_symmetric_memory_get_the_rest_staged() {
    let is_wanted = |name: &str| {
        ["ordinary::", "norm::", "sized::a_reduce"].iter().any(|start| name.starts_with(start))
    };
    assert_clean(&run(&settings("device", 3), false, is_wanted), 3);
}

#[test]
fn streams_that_take_only_symmetric_memory_refuse_uneven_views() {
    let report =
        run(&settings("device", 2), false, |name| name.starts_with("uneven::views_may_be_e"));
    let verdicts = Vec::from_iter(report.outcomes.iter().map(|outcome| &outcome.verdict));
    assert!(
        matches!(verdicts[..], [Verdict::Skipped(why)] if why.contains("pass no views")),
        "{report}"
    );
}

#[test]
fn lent_temporaries_share_one_block_of_a_full_heap() {
    let mut settings = settings("device", 2);
    settings.symmetric_size = Some(1 << 20);
    let ended = anyshmem::run_with(&settings, |pe| {
        let stream = pe.stream()?;
        for _ in 0..20 {
            let buffer = pe.alloc::<u8>(600_000)?;
            assert_eq!(pe.to_vec(&buffer.slice(..8)?)?, [0; 8]);
            stream.sync(pe.world())?;
            stream.fill(&buffer, 1)?;
            Export::new(&buffer)?;
        }
        Ok(())
    });
    ended.unwrap();
}

#[test]
fn the_device_is_marked_only_for_want_of_a_gap_and_once_while_a_stream_waits() {
    let marks = anyshmem::run_with(&settings("device", 2), |pe| {
        let (stream, gate) = (pe.stream()?, pe.signal()?);
        stream.wait_until(&gate, Cmp::Eq(1))?;
        let marks_after = |bytes| {
            (0..3).try_for_each(|_| Export::new(&pe.alloc::<u8>(bytes)?).map(drop))?;
            Ok::<_, Error>(MARKS.get())
        };
        let marks = [marks_after(256)?, marks_after(1 << 20)?];
        pe.send_signal(&gate, SignalOp::Set(1), pe.rank()).map(|()| marks)
    });
    assert_eq!(marks, Ok(vec![[0, 1]; 2]));
}

/// Where teams keep no order, `case` must fail with these words. One run may miss it by chance.
#[track_caller]
fn assert_caught_without_order(case: &str, words: &[&str]) {
    let mut settings = settings("unordered", 2);
    settings.timeout = Duration::from_secs(5);
    let is_caught = |_| match &run(&settings, false, |name| name == case).outcomes[0].verdict {
        Verdict::Failed(why) => words.iter().all(|word| why.contains(word)),
        _ => false,
    };
    assert!((0..20).any(is_caught), "{case} never failed with {words:?}");
}

#[test]
fn a_team_that_keeps_no_order_is_caught() {
    for (case, words) in [
        ("staged_all_reduces_on_two_streams_keep_apart", "the sum on stream"),
        ("a_barrier_completes_the_puts_of_its_own_stream", "the copy on stream"),
        ("replays_take_their_place_among_a_teams_collectives", "with replays [false, true]"),
        ("a_team_follows_its_collective_on_a_dropped_stream", "overtook"),
    ] {
        assert_caught_without_order(&format!("order::{case}"), &[words]);
    }
}

#[test]
fn random_programs_catch_it_too_and_show_the_program_and_the_seed() {
    let case = "stress::random_programs_agree_with_a_sequential_model";
    assert_caught_without_order(case, &["in a program", "\n0: ", "(seed 2)"]);
}

#[test]
fn two_threads_that_collide_on_a_team_get_an_error_that_names_both_calls() {
    let lines = Mutex::new(Vec::new());
    let note = |line| lines.lock().unwrap().push(format!("{}:{line}:", file!()));
    let ended = anyshmem::run_with(&settings("pauses", 1), |pe| {
        let (first, second, team) = (pe.stream()?, pe.stream()?, pe.world());
        thread::scope(|scope| {
            scope.spawn(move || (first.sync(team), note(line!())));
            PAUSE.wait();
            let (collided, ()) = (second.barrier(team), note(line!()));
            PAUSE.wait();
            assert!(matches!(collided, Err(Error::Mismatch { .. })), "{collided:?}");
        });
        Ok(())
    });
    let (message, lines) = (ended.unwrap_err().to_string(), lines.into_inner().unwrap());
    assert!(message.contains("two threads of PE 0"), "{message}");
    assert!(lines.len() == 2 && lines.iter().all(|line| message.contains(line)), "{message}");
}
