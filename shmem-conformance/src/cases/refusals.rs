//! Bad input gets a typed error that names the values, changes nothing, and leaves the world usable.

use std::time::Duration;

use shmem_api::Operation::{self, AllReduce, AllToAllV};
use shmem_api::{
    AtomicOp, Cmp, Error, ReduceOp, Result, Shmem, SignalOp, Strides, Support, TeamRank,
};

use crate::arena::Arena;
use crate::case::cases;
use crate::tester::{Tester, refused};

cases! {
    ranges_out_of_bounds,
    pes_out_of_bounds,
    unequal_lengths,
    overlapping_operands,
    sizes_that_overflow,
    more_memory_than_there_is,
    allocations_that_make_no_sense,
    pes_that_ask_for_different_allocations: pes(2),
    collectives_that_all_pes_get_wrong: needs([AllReduce]),
    splits_that_make_no_sense,
    operations_that_are_missing,
}

const ADD: SignalOp = SignalOp::Add(1);

fn ranges_out_of_bounds(pe: &Tester<impl Shmem>) -> Result<()> {
    let (signals, stream) = (pe.signals(736)?, pe.stream()?);
    let (buffer, arena) = Arena::noisy::<u64>(pe, 400)?;
    let (ten, other) = (buffer.slice(..10)?, buffer.slice(100..110)?);
    refused!(
        pe,
        signals.get(1000),
        Error::OutOfBounds { start: 1000, len: 736, .. },
        "1000",
        "736"
    );
    refused!(pe, signals.get(736), Error::OutOfBounds { .. });
    refused!(pe, signals.get(usize::MAX), Error::OutOfBounds { .. });
    refused!(pe, signals.slice(700..737), Error::OutOfBounds { .. });
    refused!(pe, ten.slice(5..11), Error::OutOfBounds { start: 5, end: 11, len: 10 });
    refused!(pe, ten.slice(11..), Error::OutOfBounds { .. });
    refused!(pe, ten.slice(ten.len()..3), Error::OutOfBounds { start: 10, end: 3, .. });
    refused!(pe, ten.slice(..=usize::MAX), Error::OutOfBounds { .. });
    refused!(pe, pe.alloc_local::<u8>(4)?.slice(2..5), Error::OutOfBounds { len: 4, .. });

    let (op, old) = (AtomicOp::Add(1), other.slice(..1)?);
    refused!(pe, pe.atomic(&ten, 10, op, 0), Error::OutOfBounds { start: 10, len: 10, .. });
    refused!(pe, stream.atomic(&ten, usize::MAX, op, 0), Error::OutOfBounds { .. });
    refused!(pe, stream.fetch_atomic(&old, &ten, 1 << 61, op, 0), Error::OutOfBounds { .. });
    for strides in [
        Strides::new(4, 2).dst(3),
        Strides::new(4, 2).src(3),
        Strides::new(1, 11),
        Strides::new(3, 1).dst(1 << 63),
        Strides::new(2, 1).src(usize::MAX),
        Strides::new(usize::MAX, usize::MAX),
    ] {
        refused!(
            pe,
            stream.put_strided(&ten, &other, strides, 0),
            Error::OutOfBounds { len: 10, .. }
        );
        refused!(
            pe,
            stream.get_strided(&ten, &other, strides, 0),
            Error::OutOfBounds { len: 10, .. }
        );
    }
    pe.land(&stream)?;
    arena.verify(pe)
}

fn pes_out_of_bounds(pe: &Tester<impl Shmem>) -> Result<()> {
    let (signal, stream, tensor) =
        (pe.signal()?, pe.stream()?, pe.tensor(&[1], shmem_api::DType::U8)?);
    let (buffer, arena) = Arena::noisy::<u32>(pe, 2)?;
    let (dst, src, empty) = (buffer.slice(..1)?, buffer.slice(1..)?, buffer.slice(..0)?);
    let (op, strides) = (AtomicOp::Add(1), Strides::new(1, 1));
    for bad in [pe.n_pes(), 1 << 32, usize::MAX] {
        let results = [
            ("put", stream.put(&dst, &src, bad)),
            ("an empty put", stream.put(&empty, &empty, bad)),
            ("get", stream.get(&dst, &src, bad)),
            ("put_signal", stream.put_signal(&dst, &src, &signal, ADD, bad)),
            ("put_strided", stream.put_strided(&dst, &src, strides, bad)),
            ("get_strided", stream.get_strided(&dst, &src, strides, bad)),
            ("send_signal", stream.send_signal(&signal, ADD, bad)),
            ("atomic", stream.atomic(&dst, 0, op, bad)),
            ("fetch_atomic", stream.fetch_atomic(&src, &dst, 0, op, bad)),
            ("broadcast", stream.broadcast(pe.world(), &dst, &src, TeamRank(bad))),
            ("a host put", pe.put(&dst, &[1], bad)),
            ("a host get", pe.get(&mut [1], &src, bad)),
            ("a host signal", pe.send_signal(&signal, ADD, bad)),
            ("a host atomic", pe.atomic(&dst, 0, op, bad).map(drop)),
            ("peer_ptr", pe.peer_ptr(&dst, bad).map(drop)),
            ("peer_view", pe.peer_view(&dst, bad).map(drop)),
            ("peer_tensor", pe.peer_tensor(&tensor, bad).map(drop)),
        ];
        for (call, result) in results {
            pe.check_eq(call, result, Err(Error::NoSuchPe { rank: bad, size: pe.n_pes() }));
        }
    }
    pe.land(&stream)?;
    pe.check_eq("the signal", pe.fetch_signal(&signal)?, 0);
    arena.verify(pe)
}

fn unequal_lengths(pe: &Tester<impl Shmem>) -> Result<()> {
    let (signals, stream) = (pe.signals(2)?, pe.stream()?);
    let (buffer, arena) = Arena::noisy::<u64>(pe, 100)?;
    let (dst, signal) = (buffer.slice(..5)?, signals.get(0)?);
    for len in [0, 4, 6] {
        let (src, mut host) = (buffer.slice(50..50 + len)?, vec![0; len]);
        for (call, result) in [
            ("put", stream.put(&dst, &src, 0)),
            ("get", stream.get(&dst, &src, 0)),
            ("put_signal", stream.put_signal(&dst, &src, &signal, ADD, 0)),
            ("copy", stream.copy(&dst, &src)),
            ("write", pe.write(&dst, &host)),
            ("read", pe.read(&mut host, &dst)),
            ("a host put", pe.put(&dst, &host, 0)),
            ("a host get", pe.get(&mut host, &dst, 0)),
        ] {
            let is_named =
                matches!(result, Err(Error::Length { found, expected: 5, .. }) if found == len);
            pe.check(is_named, format_args!("{call} of {len} elements for 5 gave {result:?}"));
        }
        let fetched = stream.fetch_atomic(&src, &dst, 0, AtomicOp::Add(1), 0);
        refused!(pe, fetched, Error::Length { expected: 1, .. });
        refused!(
            pe,
            stream.wait_any(&src, &signals, Cmp::Eq(0)),
            Error::Length { expected: 1, .. }
        );
    }
    let none = signals.slice(..0)?;
    refused!(pe, stream.wait_any(&dst.slice(..1)?, &none, Cmp::Eq(0)), Error::Invalid { .. });
    refused!(pe, pe.wait_any(&none, Cmp::Eq(0), Duration::MAX), Error::Invalid { .. });
    pe.land(&stream)?;
    pe.check_eq("the signal", pe.fetch_signal(&signal)?, 0);
    arena.verify(pe)
}

fn overlapping_operands(pe: &Tester<impl Shmem>) -> Result<()> {
    let ((buffer, arena), stream, me) = (Arena::noisy::<u64>(pe, 100)?, pe.stream()?, pe.rank());
    let (low, high, apart) = (buffer.slice(..10)?, buffer.slice(9..19)?, buffer.slice(50..60)?);
    let (word, local) = (buffer.slice(9..10)?, pe.alloc_local::<u64>(10)?);
    let signals = shmem_api::Signals::from(word.clone());
    refused!(pe, stream.put(&low, &high, me), Error::Overlap { .. });
    refused!(pe, stream.get(&high, &low, me), Error::Overlap { .. });
    refused!(pe, stream.copy(&low, &low), Error::Overlap { .. });
    refused!(pe, stream.copy(&local.slice(..5)?, &local.slice(4..9)?), Error::Overlap { .. });
    refused!(
        pe,
        stream.put_signal(&low, &apart, &signals.get(0)?, ADD, pe.right()),
        Error::Overlap { .. }
    );
    refused!(pe, stream.wait_any(&word, &signals, Cmp::Ge(0)), Error::Overlap { .. });
    refused!(pe, stream.fetch_atomic(&word, &low, 9, AtomicOp::Add(1), me), Error::Overlap { .. });
    let interleaved = Strides::new(3, 2).dst(4).src(4);
    refused!(
        pe,
        stream.put_strided(&buffer.slice(1..)?, &low, interleaved, me),
        Error::Overlap { .. }
    );
    refused!(
        pe,
        stream.put_strided(&low, &apart, Strides::new(2, 3).dst(2), 0),
        Error::Invalid { .. }
    );
    pe.land(&stream)?;
    arena.verify(pe)
}

/// Shows that the PEs still agree on where things are.
fn check_next_allocation(pe: &Tester<impl Shmem>) -> Result<()> {
    let buffer = pe.alloc::<usize>(100)?;
    pe.put(&buffer, &[pe.rank() + 1; 100], pe.right())?;
    pe.world_barrier()?;
    pe.check_each("a put to the next allocation", &pe.to_vec(&buffer)?, |_| pe.left() + 1);
    Ok(())
}

fn sizes_that_overflow(pe: &Tester<impl Shmem>) -> Result<()> {
    for len in [usize::MAX, (1 << 61) + 1, 1 << 60] {
        refused!(pe, pe.alloc::<u64>(len), Error::Overflow { count, size: 8 } if count == len);
        refused!(pe, pe.alloc_max::<u64>(len), Error::Overflow { .. });
        refused!(pe, pe.alloc_local::<u64>(len), Error::Overflow { .. });
        refused!(pe, pe.signals(len), Error::Overflow { .. });
    }
    check_next_allocation(pe)
}

fn more_memory_than_there_is(pe: &Tester<impl Shmem>) -> Result<()> {
    for bytes in [1 << 44, isize::MAX as usize] {
        refused!(
            pe,
            pe.alloc::<u8>(bytes),
            Error::OutOfMemory { asked, limit, .. } if asked == bytes && limit < bytes,
            "SHMEM_SYMMETRIC_SIZE"
        );
        refused!(
            pe,
            pe.alloc_max::<u8>(if pe.is_last() { bytes } else { 1 }),
            Error::OutOfMemory { .. }
        );
    }
    refused!(pe, pe.alloc_local::<u8>(1 << 60), Error::Invalid { .. }, "1152921504606846976");
    check_next_allocation(pe)
}

fn allocations_that_make_no_sense(pe: &Tester<impl Shmem>) -> Result<()> {
    for align in [0, 3, 384, 1 << 40, usize::MAX] {
        refused!(pe, pe.alloc_aligned::<u8>(1, align), Error::Invalid { .. }, &align.to_string());
    }
    refused!(pe, pe.alloc::<()>(5), Error::Invalid { .. });
    for address in [0, 0x1002] {
        // SAFETY: both pointers are refused unseen.
        let adopted =
            unsafe { pe.adopt_memory(std::ptr::without_provenance_mut::<u32>(address), 1, ()) };
        refused!(pe, adopted, Error::Invalid { .. });
    }
    check_next_allocation(pe)
}

fn pes_that_ask_for_different_allocations(pe: &Tester<impl Shmem>) -> Result<()> {
    let (odd_one, before) = (pe.is_last(), pe.settled_use()?);
    let who = format!("PE {} asked for 200", pe.n_pes() - 1);
    let or = |odd: usize, usual: usize| if odd_one { odd } else { usual };
    refused!(pe, pe.alloc::<f32>(or(200, 100)), Error::Disagreement { .. }, "100 x f32", &who);
    refused!(pe, pe.alloc::<f32>(or(0, 100)), Error::Disagreement { .. });
    refused!(pe, pe.alloc_from(&vec![1_u8; or(2, 1)]), Error::Disagreement { .. });
    refused!(pe, pe.alloc_aligned::<u8>(1, or(256, 1)), Error::Disagreement { .. }, "256");
    let typed = if odd_one { pe.alloc::<i32>(9).map(drop) } else { pe.alloc::<f32>(9).map(drop) };
    refused!(pe, typed, Error::Disagreement { .. }, "i32", "f32");
    let largest = if odd_one { pe.alloc_max::<u8>(9) } else { pe.alloc::<u8>(9) };
    refused!(pe, largest, Error::Disagreement { .. }, "largest");
    match pe.alloc::<u64>(or(usize::MAX, 1)) {
        result if odd_one => refused!(pe, result, Error::Overflow { .. }),
        result => refused!(pe, result, Error::Disagreement { .. }, "refused"),
    }
    pe.check_eq("bytes in use", pe.heap_usage().in_use, before);
    check_next_allocation(pe)
}

fn collectives_that_all_pes_get_wrong(pe: &Tester<impl Shmem>) -> Result<()> {
    let (n, world, stream, sum) = (pe.n_pes(), pe.world(), pe.stream()?, ReduceOp::Sum);
    let (buffer, arena) = Arena::noisy::<f32>(pe, 40 * n)?;
    let at = |start: usize, len: usize| buffer.slice(start * n..start * n + len);
    let (dst, short, long, shifted) = (at(0, 4 * n)?, at(10, 3)?, at(20, 4 * n)?, at(1, 4 * n)?);
    refused!(pe, stream.all_reduce(world, &dst, &short, sum), Error::Length { found: 3, .. });
    refused!(
        pe,
        stream.all_reduce_staged(world, &dst, &short, sum),
        Error::Length { found: 3, .. }
    );
    refused!(
        pe,
        stream.broadcast(world, &dst, &short, TeamRank(0)),
        Error::Length { found: 3, .. }
    );
    refused!(pe, stream.all_to_all(world, &dst, &short), Error::Length { found: 3, .. });
    refused!(pe, stream.all_gather(world, &dst, &short), Error::Length { expected, .. } if expected == 3 * n);
    refused!(pe, stream.reduce_scatter(world, &short, &long, sum), Error::Length { found, .. } if found == 4 * n);
    refused!(pe, stream.all_reduce(world, &dst, &shifted, sum), Error::Overlap { .. });
    refused!(pe, stream.all_reduce_staged(world, &dst, &shifted, sum), Error::Overlap { .. });
    refused!(pe, stream.all_gather(world, &dst, &buffer.slice(1..5)?), Error::Overlap { .. });
    if n > 1 {
        refused!(
            pe,
            stream.all_to_all(world, &at(0, n + 1)?, &at(10, n + 1)?),
            Error::Invalid { .. }
        );
    }
    for op in [ReduceOp::And, ReduceOp::Or, ReduceOp::Xor] {
        refused!(pe, stream.all_reduce(world, &dst, &long, op), Error::Reduction { .. }, "f32");
        refused!(pe, stream.all_reduce_staged(world, &dst, &long, op), Error::Reduction { .. });
        refused!(pe, pe.all_reduce(world, &mut [1.0_f64], op), Error::Reduction { .. }, "f64");
    }
    let (counts, too_many) = (pe.alloc::<u64>(n)?, pe.alloc::<u64>(n + 1)?);
    refused!(pe, stream.all_to_all_v(world, &dst, &counts, &long, &too_many), Error::Length { .. });
    refused!(pe, stream.all_to_all_v(world, &dst, &too_many, &long, &counts), Error::Length { .. });
    refused!(pe, stream.all_to_all_v(world, &dst, &counts, &long, &counts), Error::Overlap { .. });

    let ones = pe.alloc_from(&[1_u32])?;
    stream.all_reduce(world, &ones, &ones, sum)?;
    stream.synchronize()?;
    pe.check_eq("the next sum", pe.to_vec(&ones)?, vec![n as u32]);
    arena.verify(pe)
}

fn splits_that_make_no_sense(pe: &Tester<impl Shmem>) -> Result<()> {
    let (n, world) = (pe.n_pes(), pe.world());
    let split = |start, stride, size| pe.split_strided(world, TeamRank(start), stride, size);
    for (start, stride, size) in [
        (0, 1, 0),
        (0, 0, 2),
        (n, 1, 1),
        (0, 1, n + 1),
        (0, n, 2),
        (0, 1 << 63, 3),
        (usize::MAX, 1, 2),
    ] {
        refused!(pe, split(start, stride, size), Error::Invalid { .. }, &format!("size {size}"));
    }
    refused!(pe, pe.split_2d(world, 0), Error::Invalid { .. });
    if n > 1 {
        let size = if pe.is_last() { 2 } else { 1 };
        refused!(pe, split(0, 1, size), Error::Disagreement { .. }, "size 1", "size 2");
        refused!(pe, pe.split_2d(world, size), Error::Disagreement { .. }, "rows of 2");
        refused!(pe, split(0, 1, size - 1), Error::Disagreement { .. } | Error::Invalid { .. });
    }
    pe.check_eq("membership of the next split", split(0, 1, 1)?.is_some(), pe.rank() == 0);
    Ok(())
}

/// `supports` is the same on all PEs, and what it calls missing is refused as such.
fn operations_that_are_missing(pe: &Tester<impl Shmem>) -> Result<()> {
    for &operation in Operation::ALL.iter().filter(|&&it| it != Operation::PeerAccess) {
        let mine = pe.supports(operation) as u8;
        let all = pe.all_gather(pe.world(), &[mine])?;
        pe.check_each(format_args!("each PE's support of {operation}"), &all, |_| mine);
    }
    let (n, stream) = (pe.n_pes(), pe.stream()?);
    let words = pe.alloc::<u64>(4 * n)?;
    let part = |index: usize| words.slice(index * n..(index + 1) * n);
    if pe.supports(Operation::Atomic) == Support::Missing {
        refused!(pe, pe.atomic(&words, 0, AtomicOp::Add(1), pe.right()), Error::Unsupported { .. });
        refused!(
            pe,
            stream.atomic(&words, 0, AtomicOp::Add(1), pe.right()),
            Error::Unsupported { .. }
        );
    }
    if pe.supports(AllToAllV) == Support::Missing {
        let result = stream.all_to_all_v(pe.world(), &part(0)?, &part(1)?, &part(2)?, &part(3)?);
        refused!(pe, result, Error::Unsupported { .. });
    }
    if pe.supports(Operation::Graph) == Support::Missing {
        refused!(pe, stream.capture(|_| Ok(())), Error::Unsupported { .. });
    }
    pe.land(&stream)?;
    pe.check_each("the operands", &pe.to_vec(&words)?, |_| 0);
    Ok(())
}
