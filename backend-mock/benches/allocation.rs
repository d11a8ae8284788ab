//! How the cost of allocations and streams grows with their number:
//! `cargo bench -p shmem-backend-mock --bench allocation`. A ratio of 10 is linear.
//! On a busy machine, pin it to one core: how long a PE spins for its peer is otherwise chance.

use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};
use shmem_api::backend::Provider;
use shmem_api::{Cmp, Pe, PeStream, Result, Settings, Shmem, SignalOp};
use shmem_backend_mock::{Mock, MockShmem};

type Workload = fn(&Pe<MockShmem>, usize) -> Result<()>;

const SIZE: usize = 2_000;

const WORKLOADS: [(&str, Workload); 7] = [
    ("kept", |pe, count| (0..count).map(|_| pe.alloc::<u8>(256)).keep()),
    ("kept by each PE in turn", kept_in_turn),
    ("dropped while queued", dropped_while_queued),
    ("aligned to 4,096", |pe, count| (0..count).map(|_| pe.alloc_aligned::<u8>(256, 4096)).keep()),
    ("private, dropped while queued", private_while_queued),
    ("a stream for each", |pe, count| (0..count).map(|_| Ok((pe.stream()?, pe.signal()?))).keep()),
    ("one buffer on every stream", one_buffer_on_every_stream),
];

trait Keep<T>: Iterator<Item = Result<T>> + Sized {
    /// Holds every item until the last is made.
    fn keep(self) -> Result<()> {
        self.collect::<Result<Vec<_>>>().map(drop)
    }
}

impl<T, I: Iterator<Item = Result<T>>> Keep<T> for I {}

fn kept_in_turn(pe: &Pe<MockShmem>, count: usize) -> Result<()> {
    (0..count).map(|i| Ok(Some(pe.alloc::<u8>(256)?).filter(|_| i % 2 == pe.rank()))).keep()
}

fn behind_a_wait(pe: &Pe<impl Shmem>, queue: impl FnOnce(&PeStream) -> Result<()>) -> Result<()> {
    let (stream, gate) = (pe.stream()?, pe.signal()?);
    stream.wait_until(&gate, Cmp::Eq(1))?;
    queue(&stream)?;
    pe.send_signal(&gate, SignalOp::Set(1), pe.rank())?;
    stream.synchronize()
}

fn dropped_while_queued(pe: &Pe<MockShmem>, count: usize) -> Result<()> {
    behind_a_wait(pe, |stream| (0..count).try_for_each(|_| stream.fill(&pe.alloc::<u8>(256)?, 1)))
}

fn private_while_queued(pe: &Pe<MockShmem>, count: usize) -> Result<()> {
    let src = pe.alloc::<u8>(256)?;
    behind_a_wait(pe, |stream| {
        (0..count).try_for_each(|_| stream.copy(&pe.alloc_local(256)?, &src))
    })
}

fn one_buffer_on_every_stream(pe: &Pe<MockShmem>, count: usize) -> Result<()> {
    let buffer = pe.alloc::<u8>(256)?;
    (0..count).map(|_| pe.stream().and_then(|it| it.fill(&buffer, 1).map(|()| it))).keep()
}

fn cpu_time() -> Duration {
    clock_gettime(ClockId::ProcessCPUTime).try_into().expect("no time is negative")
}

/// The least CPU time of three runs, which a busy machine sways less than it does the clock.
fn measure(workload: Workload, count: usize) -> Result<Duration> {
    let mut settings = Settings::default();
    settings.pes = 2;
    (0..3).try_fold(Duration::MAX, |best, _| {
        let times = shmem_api::run(Mock.start(&settings)?, &settings, |pe| {
            let start = cpu_time();
            pe.barrier(pe.world())?;
            workload(pe, count)?;
            pe.barrier(pe.world()).map(|()| cpu_time() - start)
        })?;
        Ok(best.min(times[0]))
    })
}

fn main() -> Result<()> {
    println!("{:30} {SIZE:>10} {:>10}  ratio", "CPU time of 2 PEs", 10 * SIZE);
    for (name, workload) in WORKLOADS {
        let (few, many) = (measure(workload, SIZE)?, measure(workload, 10 * SIZE)?);
        println!("{name:30} {few:>10.1?} {many:>10.1?} {:>6.1}", many.div_duration_f64(few));
    }
    Ok(())
}
