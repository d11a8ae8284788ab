//! Atomics from the host and from streams, alone and under contention.

use shmem_api::Operation::Atomic;
use shmem_api::{AtomicElement, AtomicOp, Error, Result, Shmem, bytemuck};

use crate::case::cases;
use crate::tester::{Tester, refused};

cases! {
    every_operation_works_on_every_type: needs([Atomic]),
    contended_adds_hand_out_each_ticket_once: needs([Atomic]),
    one_compare_swap_wins: needs([Atomic]),
    contended_swaps_lose_no_value: needs([Atomic]),
    halves_of_one_word_are_independent: needs([Atomic]),
    a_fence_orders_atomics: needs([Atomic]),
    floats_add_and_refuse_what_only_integers_have: needs([Atomic]),
    a_lock_has_one_holder_at_a_time: needs([Atomic]),
}

/// The low bits, as a `T`.
fn narrow<T: AtomicElement>(bits: u64) -> T {
    bytemuck::pod_read_unaligned(&bits.to_le_bytes()[..size_of::<T>()])
}

fn every_operation_works_on_every_type(pe: &Tester<impl Shmem>) -> Result<()> {
    fn check<T: AtomicElement + Ord>(pe: &Tester<impl Shmem>) -> Result<()> {
        // The top bits make sums carry out of both widths, and signed values negative.
        let [old, operand] = [pe.seed(), pe.seed()].map(|bits| bits | 1 << 63 | 1 << 31);
        let (before, it) = (narrow::<T>(old), narrow::<T>(operand));
        let near_miss = narrow(old ^ 1 << (8 * size_of::<T>() - 1));
        // With a number whose top bit is clear, the order depends on whether the type has a sign.
        let (small, [least, greatest]) =
            (narrow(3), if narrow::<T>(3) < before { [3, old] } else { [old, 3] });
        let ops = [
            (AtomicOp::Min(small), least),
            (AtomicOp::Max(small), greatest),
            (AtomicOp::Fetch, old),
            (AtomicOp::Set(it), operand),
            (AtomicOp::CompareSwap { expected: before, new: it }, operand),
            (AtomicOp::CompareSwap { expected: near_miss, new: it }, old),
            (AtomicOp::Add(it), old.wrapping_add(operand)),
            (AtomicOp::And(it), old & operand),
            (AtomicOp::Or(it), old | operand),
            (AtomicOp::Xor(it), old ^ operand),
        ];
        // Three targets an operation, each between guards, and at both even and odd indices.
        let targets = pe.alloc_from(&vec![before; 9 * ops.len()])?;
        let (fetched, stream) = (pe.alloc::<T>(2 * ops.len())?, pe.stream()?);
        for (index, (op, _)) in ops.into_iter().enumerate() {
            let result = fetched.slice(2 * index..=2 * index)?;
            stream.atomic(&targets, 9 * index + 1, op, pe.right())?;
            stream.fetch_atomic(&result, &targets, 9 * index + 4, op, pe.right())?;
            let found = pe.atomic(&targets, 9 * index + 7, op, pe.right())?;
            pe.check_eq(format_args!("what {op:?} of {} fetched", T::DTYPE), found, before);
        }
        pe.land(&stream)?;
        for ((op, after), found) in ops.into_iter().zip(pe.to_vec(&targets)?.chunks(9)) {
            let what = format_args!("{op:?} of {} on {before:?}, at 1, 4 and 7", T::DTYPE);
            pe.check_each(what, found, |at| if at % 3 == 1 { narrow(after) } else { before });
        }
        let what = format_args!("what a stream fetched of {}", T::DTYPE);
        pe.check_each(what, &pe.to_vec(&fetched)?, |at| [before, T::zeroed()][at % 2]);
        Ok(())
    }
    check::<u32>(pe)?;
    check::<i32>(pe)?;
    check::<u64>(pe)?;
    check::<i64>(pe)
}

fn contended_adds_hand_out_each_ticket_once(pe: &Tester<impl Shmem>) -> Result<()> {
    fn check<T: AtomicElement + Ord>(pe: &Tester<impl Shmem>) -> Result<()> {
        let (counter, tickets, stream) = (pe.alloc::<T>(1)?, pe.alloc::<T>(50)?, pe.stream()?);
        let (one, mut mine) = (AtomicOp::Add(narrow(1)), Vec::new());
        for index in 0..tickets.len() {
            stream.fetch_atomic(&tickets.slice(index..=index)?, &counter, 0, one, 0)?;
            mine.push(pe.atomic(&counter, 0, one, 0)?);
        }
        stream.synchronize()?;
        mine.extend(pe.to_vec(&tickets)?);
        let mut all = pe.all_gather(pe.world(), &mine)?;
        all.sort_unstable();
        pe.check_each(format_args!("sorted {} tickets", T::DTYPE), &all, |at| narrow(at as u64));
        Ok(())
    }
    check::<u32>(pe)?;
    check::<i64>(pe)
}

fn one_compare_swap_wins(pe: &Tester<impl Shmem>) -> Result<()> {
    const LOCKS: usize = 24;
    let (locks, seen, stream) = (pe.alloc::<u32>(LOCKS)?, pe.alloc::<u32>(LOCKS)?, pe.stream()?);
    let claim = AtomicOp::CompareSwap { expected: 0, new: pe.rank() as u32 + 1 };
    for lock in 0..LOCKS {
        stream.fetch_atomic(&seen.slice(lock..=lock)?, &locks, lock, claim, 0)?;
    }
    pe.land(&stream)?;
    let mut owners = [0; LOCKS];
    pe.get(&mut owners, &locks, 0)?;
    pe.check(!owners.contains(&0), format_args!("a lock has no owner: {owners:?}"));
    let expected =
        |lock: usize| if owners[lock] == pe.rank() as u32 + 1 { 0 } else { owners[lock] };
    pe.check_each("what each claim saw", &pe.to_vec(&seen)?, expected);
    Ok(())
}

fn contended_swaps_lose_no_value(pe: &Tester<impl Shmem>) -> Result<()> {
    const SWAPS: usize = 40;
    let (word, taken, stream) = (pe.alloc::<u64>(1)?, pe.alloc::<u64>(SWAPS)?, pe.stream()?);
    for swap in 0..SWAPS {
        let op = AtomicOp::Set((pe.rank() * SWAPS + swap + 1) as u64);
        stream.fetch_atomic(&taken.slice(swap..=swap)?, &word, 0, op, 0)?;
    }
    stream.synchronize()?;
    let mut all = pe.all_gather(pe.world(), &pe.to_vec(&taken)?)?;
    all.push(pe.atomic(&word, 0, AtomicOp::Fetch, 0)?);
    all.sort_unstable();
    pe.check_each("the sorted values that the word held", &all, |at| at as u64);
    Ok(())
}

fn halves_of_one_word_are_independent(pe: &Tester<impl Shmem>) -> Result<()> {
    let (halves, stream) = (pe.alloc::<u32>(2)?, pe.stream()?);
    for _ in 0..101 {
        stream.atomic(&halves, 0, AtomicOp::Add(u32::MAX), 0)?;
        stream.atomic(&halves, 1, AtomicOp::Xor(1 << (pe.rank() % 32)), 0)?;
    }
    pe.land(&stream)?;
    let mut found = [0; 2];
    pe.get(&mut found, &halves, 0)?;
    let bits = (0..pe.n_pes()).fold(0, |bits, rank| bits ^ 1 << (rank % 32));
    pe.check_eq("the two halves", found, [(101 * pe.n_pes() as u32).wrapping_neg(), bits]);
    Ok(())
}

fn a_fence_orders_atomics(pe: &Tester<impl Shmem>) -> Result<()> {
    let (word, src, stream) = (pe.alloc::<u64>(1)?, pe.alloc_from(&[0b1100_u64])?, pe.stream()?);
    stream.put(&word, &src, pe.right())?;
    for op in [AtomicOp::And(0b0110), AtomicOp::Add(5), AtomicOp::Xor(0b0011), AtomicOp::Or(1)] {
        stream.fence()?;
        stream.atomic(&word, 0, op, pe.right())?;
    }
    pe.land(&stream)?;
    pe.check_eq("a put and four atomics in order", pe.to_vec(&word)?, vec![0b1011]);
    Ok(())
}

fn floats_add_and_refuse_what_only_integers_have(pe: &Tester<impl Shmem>) -> Result<()> {
    fn check<T: AtomicElement + From<f32>>(pe: &Tester<impl Shmem>) -> Result<()> {
        let (words, old) = (pe.alloc_from(&[T::from(-2.0); 3])?, pe.alloc::<T>(1)?);
        let (stream, quarter) = (pe.stream()?, AtomicOp::Add(T::from(0.25)));
        for _ in 0..5 {
            stream.atomic(&words, 1, quarter, 0)?;
            pe.atomic(&words, 1, quarter, 0)?;
        }
        stream.fetch_atomic(&old, &words, 2, quarter, pe.right())?;
        pe.land(&stream)?;
        let adds = if pe.rank() == 0 { 10 * pe.n_pes() } else { 0 };
        let expected = [-2.0, adds as f32 / 4.0 - 2.0, -1.75].map(T::from).to_vec();
        pe.check_eq(format_args!("the sums of {}", T::DTYPE), pe.to_vec(&words)?, expected);
        pe.check_eq("the old value", pe.to_vec(&old)?, vec![T::from(-2.0)]);
        let least = pe.atomic(&words, 0, AtomicOp::Min(T::from(1.0)), 0);
        refused!(pe, least, Error::Invalid { .. }, T::DTYPE.name(), "min");
        Ok(())
    }
    check::<f32>(pe)?;
    check::<f64>(pe)
}

fn a_lock_has_one_holder_at_a_time(pe: &Tester<impl Shmem>) -> Result<()> {
    const TURNS: usize = 6;
    let (mut lock, total, mut seen) = (pe.lock()?, pe.alloc::<u64>(1)?, [0]);
    for turn in 0..TURNS {
        let held = lock.acquire(pe)?;
        pe.get(&mut seen, &total, 0)?;
        pe.delay();
        pe.put(&total, &[seen[0] + 1], 0)?;
        if turn % 2 == 0 {
            held.release()?;
        }
    }
    pe.world_barrier()?;
    pe.get(&mut seen, &total, 0)?;
    pe.check_eq("the turns", seen[0], (TURNS * pe.n_pes()) as u64);

    let held = lock.try_acquire(pe)?;
    let holders: u8 = pe.all_gather(pe.world(), &[u8::from(held.is_some())])?.iter().sum();
    pe.check_eq("those whose try succeeded", holders, 1);
    drop(held);
    pe.world_barrier()
}
