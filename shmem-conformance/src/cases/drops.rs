//! The drop rule: a drop never communicates, and memory is reused only once every PE has let go of it
//! and its last use has landed.

use std::sync::Arc;

use fastrand::Rng;
use shmem_api::Operation::{Copy, Fill, Graph};
use shmem_api::dynamic::Export;
use shmem_api::{Buffer, Device, Error, Result, Shmem};

use super::streams::Gated;
use crate::case::cases;
use crate::tester::{Tester, mix, refused};

cases! {
    a_buffer_lives_until_the_last_pe_drops_it,
    pes_may_drop_in_different_orders,
    a_queued_put_keeps_its_buffers,
    a_graph_keeps_its_buffers: needs([Graph]),
    free_waits_for_queued_work,
    free_and_destroy_return_behind_a_wait: full() needs([Fill]),
    free_fails_while_any_pe_holds_a_handle,
    adopted_memory_is_kept_until_its_stream_has_passed: needs([Copy]),
    nothing_that_was_dropped_holds_up_an_allocation_behind_a_wait: needs([Fill]),
    lent_memory_is_reused_once_the_device_has_passed: needs([Copy]),
    random_drops_never_alias_live_buffers,
}

const BYTES: usize = 4096;

fn a_buffer_lives_until_the_last_pe_drops_it(pe: &Tester<impl Shmem>) -> Result<()> {
    let before = pe.settled_use()?;
    let kept = Some(pe.alloc_from(&[7_u8; BYTES])?.slice(..8)?).filter(|_| pe.is_last());
    pe.world_barrier()?;
    let other = pe.alloc_from(&[9_u8; BYTES])?;
    pe.check_eq("bytes in use while one PE holds it", pe.heap_usage().in_use, before + 2 * BYTES);
    if let Some(kept) = kept {
        let mut theirs = [0; 8];
        pe.get(&mut theirs, &kept, 0)?;
        pe.check_eq("the copy of a PE that has dropped it", theirs, [7; 8]);
    }
    drop(other);
    pe.check_eq("bytes in use at the end", pe.settled_use()?, before);
    Ok(())
}

fn pes_may_drop_in_different_orders(pe: &Tester<impl Shmem>) -> Result<()> {
    let before = pe.settled_use()?;
    let mut old = vec![pe.alloc::<u8>(BYTES)?, pe.alloc::<u8>(2 * BYTES)?];
    let mut new = Vec::new();
    for index in [pe.rank() % 2, 0] {
        old.remove(index);
        let buffer = pe.alloc::<u8>(BYTES)?;
        pe.put(&buffer, &[(pe.rank() + new.len()) as u8; BYTES], pe.right())?;
        new.push(buffer);
    }
    pe.world_barrier()?;
    for (index, buffer) in new.iter().enumerate() {
        pe.check_each("a put after drops", &pe.to_vec(buffer)?, |_| (pe.left() + index) as u8);
    }
    pe.check_eq("bytes in use", pe.heap_usage().in_use, before + 2 * BYTES);
    Ok(())
}

fn a_queued_put_keeps_its_buffers(pe: &Tester<impl Shmem>) -> Result<()> {
    let (gated, inbox) = (Gated::new(pe)?, pe.alloc::<u8>(BYTES)?);
    let before = pe.settled_use()?;
    let (src, target) = (pe.alloc_from(&[5_u8; BYTES])?, pe.alloc::<u8>(BYTES)?);
    // Only one PE's stream knows of the puts.
    if pe.is_last() {
        gated.stream.put(&target, &src, 0)?;
        gated.stream.put(&inbox, &src, 0)?;
    }
    drop((src, target));
    let successors = [pe.alloc::<u8>(BYTES)?, pe.alloc::<u8>(BYTES)?];
    pe.check_eq("bytes in use with puts queued", pe.heap_usage().in_use, before + 4 * BYTES);
    gated.drain(pe)?;
    for buffer in successors {
        pe.check_each("a buffer allocated meanwhile", &pe.to_vec(&buffer)?, |_| 0);
    }
    let expected = if pe.rank() == 0 { 5 } else { 0 };
    pe.check_each("a put of a dropped source", &pe.to_vec(&inbox)?, |_| expected);
    pe.check_eq("bytes in use at the end", pe.settled_use()?, before);
    Ok(())
}

fn a_graph_keeps_its_buffers(pe: &Tester<impl Shmem>) -> Result<()> {
    let (stream, inbox) = (pe.stream()?, pe.alloc::<u8>(BYTES)?);
    let (before, src) = (pe.settled_use()?, pe.alloc_from(&[5_u8; BYTES])?);
    let graph = stream.capture(|stream| stream.put(&inbox, &src, pe.right()))?;
    refused!(pe, pe.free(src), Error::StillHeld { ref pes, .. } if pes.len() == pe.n_pes());
    let successor = pe.alloc::<u8>(BYTES)?;
    stream.replay(&graph)?;
    pe.land(&stream)?;
    pe.check_each("a replayed put of a dropped source", &pe.to_vec(&inbox)?, |_| 5);
    drop((graph, successor));
    pe.check_eq("bytes in use at the end", pe.settled_use()?, before);
    Ok(())
}

fn free_waits_for_queued_work(pe: &Tester<impl Shmem>) -> Result<()> {
    const LEN: usize = 1 << 20;
    let (stream, inbox, src) =
        (pe.stream()?, pe.alloc::<u8>(LEN)?, pe.alloc_from(&vec![5_u8; LEN])?);
    if pe.is_last() {
        pe.delay();
    }
    stream.sync(pe.world())?;
    stream.put(&inbox, &src, pe.right())?;
    let before = pe.heap_usage().in_use;
    pe.free(src)?;
    pe.check_eq("bytes in use", pe.heap_usage().in_use, before - LEN);
    let _successor = pe.alloc::<u8>(LEN)?;
    pe.land(&stream)?;
    pe.check_each("a put of a freed source", &pe.to_vec(&inbox)?, |_| 5);
    Ok(())
}

/// Each takes a second. What the stream has yet to use must not be reused meanwhile.
fn free_and_destroy_return_behind_a_wait(pe: &Tester<impl Shmem>) -> Result<()> {
    let (gated, (team, _)) = (Gated::new(pe)?, pe.split_2d(pe.world(), 2)?);
    let (before, queued) = (pe.settled_use()?, pe.alloc::<u8>(BYTES)?);
    gated.stream.fill(&queued, 1)?;
    gated.stream.sync(&team)?;
    pe.free(queued)?;
    pe.destroy(team)?;
    pe.check_eq("bytes in use", pe.heap_usage().in_use, before);
    let (successor, (team, _)) = (pe.alloc::<u8>(BYTES)?, pe.split_2d(pe.world(), 2)?);
    gated.stream.sync(&team)?;
    gated.drain(pe)?;
    pe.check_each("a buffer allocated meanwhile", &pe.to_vec(&successor)?, |_| 0);
    drop(successor);
    pe.check_eq("bytes in use at the end", pe.settled_use()?, before);
    Ok(())
}

fn free_fails_while_any_pe_holds_a_handle(pe: &Tester<impl Shmem>) -> Result<()> {
    let (before, buffer) = (pe.settled_use()?, pe.alloc_from(&[5_u8; BYTES])?);
    let view = pe.peer_view(&buffer, pe.rank())?.filter(|_| pe.is_last());
    refused!(pe, pe.free(buffer), Error::StillHeld { ref pes, .. } if pes[..] == [pe.n_pes() - 1]);
    let mut others = vec![pe.alloc::<u8>(BYTES)?, pe.alloc::<u8>(BYTES)?];
    if let Some(view) = view {
        pe.check_each("the view that was held", &pe.to_vec(&view)?, |_| 5);
    }
    if pe.n_pes() > 1 {
        refused!(pe, pe.free(others.remove(pe.rank() % 2)), Error::Disagreement { .. });
    }
    drop(others);
    pe.check_eq("bytes in use at the end", pe.settled_use()?, before);
    Ok(())
}

fn adopted_memory_is_kept_until_its_stream_has_passed(pe: &Tester<impl Shmem>) -> Result<()> {
    let (dst, memory) = (pe.alloc::<u32>(100)?, Arc::new(pe.alloc_local::<u32>(100)?));
    let pointer = memory.as_ptr().ok_or(Error::other("ordinary memory has no address"))?;
    // SAFETY: the owner keeps these elements, and only the new handle touches them.
    let adopted = unsafe { pe.adopt_memory(pointer, 100, memory.clone()) }?;
    pe.write(&adopted, &[8; 100])?;
    let gated = Gated::new(pe)?;
    gated.stream.copy(&dst, &adopted)?;
    drop(adopted);
    // This is when owners that are no longer needed are dropped.
    pe.alloc_local::<u8>(1)?;
    pe.check_eq("the owners with a copy queued", Arc::strong_count(&memory), 2);
    gated.drain(pe)?;
    pe.check_eq("the owners after a synchronize", Arc::strong_count(&memory), 1);
    pe.check_each("a copy of adopted memory", &pe.to_vec(&dst)?, |_| 8);
    Ok(())
}

/// Lends `buffer` out and takes it back, as a framework's tensor does, if it has an address.
fn lend(pe: &Tester<impl Shmem>, buffer: Buffer<u8>) -> Result<Buffer<u8>> {
    pe.peer_ptr(&buffer, pe.rank())?.map(|_| Export::new(&buffer)).transpose()?;
    Ok(buffer)
}

fn nothing_that_was_dropped_holds_up_an_allocation_behind_a_wait(
    pe: &Tester<impl Shmem>,
) -> Result<()> {
    let (gated, (team, _)) = (Gated::new(pe)?, pe.split_2d(pe.world(), 2)?);
    let (before, freed) = (pe.settled_use()?, lend(pe, pe.alloc(BYTES)?)?);
    let queued = pe.alloc::<u8>(BYTES)?;
    gated.stream.fill(&queued, 1)?;
    gated.stream.sync(&team)?;
    drop((lend(pe, pe.alloc(BYTES)?)?, queued, team));

    pe.free(freed)?;
    pe.split_2d(pe.world(), 2)?;
    pe.alloc_local::<u8>(BYTES)?;
    find_no_gap(pe);
    let grown = pe.alloc::<u8>(pe.heap_usage().reserved).map(drop);
    gated.drain(pe)?;
    await_use(pe, before);
    match grown {
        Err(error @ Error::OutOfMemory { .. }) => pe.skip(error),
        grown => grown,
    }
}

/// Lent memory is asked after only for want of a gap.
#[track_caller]
fn find_no_gap(pe: &Tester<impl Shmem>) {
    refused!(pe, pe.alloc::<u8>(1 << 60), Error::OutOfMemory { .. });
}

/// Checks that the bytes in use come down to `expected`. Even an idle device takes a moment to answer.
fn await_use(pe: &Tester<impl Shmem>, expected: usize) {
    for _ in 0..1000 {
        find_no_gap(pe);
        if pe.heap_usage().in_use == expected {
            break;
        }
        pe.delay();
    }
    pe.check_eq("bytes in use at the end", pe.heap_usage().in_use, expected);
}

fn lent_memory_is_reused_once_the_device_has_passed(pe: &Tester<impl Shmem>) -> Result<()> {
    let (gated, ones) = (Gated::new(pe)?, pe.alloc_from(&[1_u8; BYTES])?);
    let (before, lent) = (pe.settled_use()?, lend(pe, pe.alloc(BYTES)?)?);
    // On the CPU a framework's work is over when its call returns.
    if let Some(pointer) = pe.peer_ptr(&lent, pe.rank())?.filter(|_| pe.device() != Device::Cpu) {
        // SAFETY: lent memory stays valid for the work that is on the device when it is dropped.
        let unseen = unsafe { pe.adopt_memory(pointer, BYTES, ()) }?;
        gated.stream.copy(&unseen, &ones)?;
    }
    drop(lent);
    find_no_gap(pe);
    let successor = pe.alloc::<u8>(BYTES)?;
    gated.drain(pe)?;
    pe.check_each("a buffer allocated meanwhile", &pe.to_vec(&successor)?, |_| 0);
    await_use(pe, before + BYTES);
    Ok(())
}

/// Every buffer gets a put of its own number, and each PE drops its handles when it likes.
fn random_drops_never_alias_live_buffers(pe: &Tester<impl Shmem>) -> Result<()> {
    let (before, stream) = (pe.settled_use()?, pe.stream()?);
    let mut sizes = Rng::with_seed(pe.seed());
    let mut whims = Rng::with_seed(mix(pe.seed(), pe.rank()));
    let mut live = Vec::new();
    for number in 1..=if pe.is_full { 600 } else { 60_u32 } {
        let len = sizes.usize(1..400);
        let (src, inbox) = (pe.alloc::<u32>(len)?, pe.alloc::<u32>(len)?);
        pe.write(&src, &vec![number; len])?;
        stream.put(&inbox, &src, pe.right())?;
        live.extend([(number, src), (number, inbox)]);
        if number % 10 == 0 {
            pe.land(&stream)?;
            for (number, buffer) in &live {
                pe.check_each(format_args!("{buffer:?}"), &pe.to_vec(buffer)?, |_| *number);
            }
        }
        live.retain(|_| whims.u8(..3) != 0);
    }
    drop(live);
    pe.check_eq("bytes in use at the end", pe.settled_use()?, before);
    Ok(())
}
