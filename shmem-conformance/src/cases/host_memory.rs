//! Host memory that is registered for the device.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use shmem_api::Operation::Copy;
use shmem_api::{Device, Error, Result, Shmem, View};

use super::streams::Gated;
use crate::case::cases;
use crate::tester::{Tester, refused};

cases! {
    streams_copy_to_and_from_it: needs([Copy]),
    it_can_be_registered_again_once_dropped: needs([Copy]),
    a_dropped_registration_holds_up_no_other_behind_a_wait: full(),
    memory_within_a_registration_shares_it_behind_a_wait: full(),
    bad_pointers_are_refused,
}

fn words(len: usize, value: impl Fn(usize) -> u32) -> Arc<[AtomicU32]> {
    (0..len).map(|index| value(index).into()).collect()
}

fn register(pe: &Tester<impl Shmem>, host: &Arc<[AtomicU32]>) -> Result<View<u32>> {
    register_part(pe, host, 0..host.len())
}

fn register_part(
    pe: &Tester<impl Shmem>,
    host: &Arc<[AtomicU32]>,
    part: Range<usize>,
) -> Result<View<u32>> {
    let part = &host[part];
    // SAFETY: the clone keeps the words, and the cases touch them only while their stream is idle.
    unsafe { pe.register_host_memory(part.as_ptr().cast_mut().cast(), part.len(), host.clone()) }
}

/// A small copy is a kernel on a GPU, and a large one is the driver's.
fn streams_copy_to_and_from_it(pe: &Tester<impl Shmem>) -> Result<()> {
    let stream = pe.stream()?;
    for len in [1, 1001, (5 << 20) / 4] {
        let value = |rank: usize, index: usize| (index * 31 + rank) as u32;
        let host = words(len + 1, |index| value(pe.rank(), index));
        let (view, outbox, inbox) = (register(pe, &host)?, pe.alloc(len)?, pe.alloc(len)?);
        if pe.device() == Device::Cpu {
            pe.check_eq(
                "the address",
                view.as_ptr().map(|it| it.addr()),
                Some(host.as_ptr().addr()),
            );
        }
        stream.copy(&outbox, &view.slice(..len)?)?;
        stream.put(&inbox, &outbox, pe.right())?;
        stream.barrier(pe.world())?;
        stream.copy(&view.slice(1..)?, &inbox)?;
        stream.synchronize()?;
        let expected = |index: usize| match index {
            0 => value(pe.rank(), 0),
            _ => value(pe.left(), index - 1),
        };
        let on_host: Vec<_> = host.iter().map(|word| word.load(Relaxed)).collect();
        pe.check_each("the host's words", &on_host, expected);
        pe.check_each("the view's words", &pe.to_vec(&view)?, expected);
    }
    Ok(())
}

fn it_can_be_registered_again_once_dropped(pe: &Tester<impl Shmem>) -> Result<()> {
    let (host, buffer, stream) = (words(4097, |_| 0), pe.alloc::<u32>(4096)?, pe.stream()?);
    for round in 1..=3 {
        host.iter().for_each(|word| word.store(round, Relaxed));
        let view = register_part(pe, &host, 0..4096)?;
        pe.check_eq("owners, with the earlier ones gone", Arc::strong_count(&host), 2);
        if pe.device() != Device::Cpu {
            refused!(pe, register(pe, &host), Error::Invalid { .. }, "registered already");
        }
        stream.copy(&buffer, &view)?;
        drop(view);
        stream.synchronize()?;
        pe.check_each("the copy", &pe.to_vec(&buffer)?, |_| round);
    }
    Ok(())
}

/// Unpinning would wait for the gate.
fn a_dropped_registration_holds_up_no_other_behind_a_wait(pe: &Tester<impl Shmem>) -> Result<()> {
    let [old, new, newer, last] = [1, 2, 3, 4].map(|value| words(1 << 16, |_| value));
    register(pe, &old)?;
    let gated = Gated::new(pe)?;
    for (host, value) in [(&new, 2), (&newer, 3)] {
        pe.check_each("the words", &pe.to_vec(&register(pe, host)?)?, |_| value);
    }
    gated.drain(pe)?;
    // Even an idle device takes a moment to answer.
    let owners = || [&old, &new, &newer].map(Arc::strong_count);
    for _ in (0..1000).take_while(|_| owners() != [1; 3]) {
        register(pe, &last)?;
        pe.delay();
    }
    pe.check_eq("owners once the device is idle", owners(), [1; 3]);
    Ok(())
}

fn memory_within_a_registration_shares_it_behind_a_wait(pe: &Tester<impl Shmem>) -> Result<()> {
    const LEN: usize = (5 << 20) / 4;
    let host = words(LEN, |index| index as u32);
    register(pe, &host)?;
    let gated = Gated::new(pe)?;
    let (whole, part) = (register(pe, &host)?, register_part(pe, &host, 1001..LEN)?);
    pe.check_each("the whole", &pe.to_vec(&whole)?, |index| index as u32);
    drop(whole);
    gated.drain(pe)?;
    // This would unpin what the part did not keep.
    register(pe, &words(1, |_| 0))?;
    pe.check_each("the part", &pe.to_vec(&part)?, |index| index as u32 + 1001);
    Ok(())
}

fn bad_pointers_are_refused(pe: &Tester<impl Shmem>) -> Result<()> {
    let host = words(4, |_| 0);
    let start = host.as_ptr().cast_mut().cast::<u32>();
    // SAFETY: each call is refused before it touches memory, or names none.
    let register = |ptr, len| unsafe { pe.register_host_memory::<u32>(ptr, len, host.clone()) };
    refused!(pe, register(std::ptr::null_mut(), 1), Error::Invalid { .. });
    refused!(pe, register(start.wrapping_byte_add(1), 1), Error::Invalid { .. });
    refused!(pe, register(start, usize::MAX), Error::Overflow { .. });
    pe.check_eq("an empty registration's length", register(start, 0)?.len(), 0);
    Ok(())
}
