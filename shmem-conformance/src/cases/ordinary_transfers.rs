//! Puts from, and gets into, memory that is not symmetric.

use shmem_api::Operation::{Copy, Graph};
use shmem_api::{Buffer, Cmp, Error, Result, Shmem, SignalOp, View};

use super::Pixel;
use crate::case::cases;
use crate::tester::{Tester, refused};

cases! {
    any_length_and_alignment_goes_there_and_back: needs([Copy]),
    two_streams_move_megabytes_at_once,
    a_graph_signals_each_payload: needs([Graph]),
    a_view_of_a_heap_is_a_side_too,
    bad_sides_are_refused,
}

/// Skips the case if the backend needs both sides symmetric here.
fn is_supported(pe: &Tester<impl Shmem>) -> Result<bool> {
    let (word, local, stream) = (pe.alloc::<u8>(1)?, pe.alloc_local(1)?, pe.stream()?);
    let got = stream.get(&local, &word, pe.right());
    let lacks = matches!(got, Err(Error::Unsupported { .. }));
    if pe.all_gather(pe.world(), &[u8::from(lacks)])?.contains(&1) {
        return pe.skip("a get needs a symmetric destination").map(|()| false);
    }
    got.and_then(|()| stream.synchronize()).map(|()| true)
}

fn pixel(pe: usize, at: usize) -> Pixel {
    [pe as u8 + 1, at as u8, (at >> 8) as u8 ^ (at >> 16) as u8]
}

/// An inbox, and ordinary memory with this PE's pixels.
fn sides(pe: &Tester<impl Shmem>, len: usize) -> Result<(Buffer<Pixel>, View<Pixel>)> {
    let (inbox, local) = (pe.alloc(len)?, pe.alloc_local(len)?);
    pe.write(&local, &Vec::from_iter((0..len).map(|at| pixel(pe.rank(), at))))?;
    Ok((inbox, local))
}

fn any_length_and_alignment_goes_there_and_back(pe: &Tester<impl Shmem>) -> Result<()> {
    if !is_supported(pe)? {
        return Ok(());
    }
    let stream = pe.stream()?;
    for (turn, len) in [0, 1, 7, 1025, 21_846].into_iter().enumerate() {
        let (n, (inbox, local)) = (pe.n_pes(), sides(pe, len + 4)?);
        let (to, from) = ((pe.rank() + turn) % n, (pe.rank() + 4 * n - turn) % n);
        let (back, part) = (pe.alloc_local(len + 4)?, inbox.slice(1..1 + len)?);
        stream.put(&part, &local.slice(2..2 + len)?, to)?;
        // The source can be reused at once.
        stream.copy(&local, &back)?;
        stream.barrier(pe.world())?;
        stream.get(&back.slice(3..3 + len)?, &part, to)?;
        pe.land(&stream)?;
        let within = |start: usize, of| {
            move |at: usize| {
                if (start..start + len).contains(&at) { pixel(of, at + 2 - start) } else { [0; 3] }
            }
        };
        pe.check_each("the inbox", &pe.to_vec(&inbox)?, within(1, from));
        pe.check_each("what came back", &pe.to_vec(&back)?, within(3, pe.rank()));
    }
    Ok(())
}

fn two_streams_move_megabytes_at_once(pe: &Tester<impl Shmem>) -> Result<()> {
    const HALF: usize = 400_001;
    if !is_supported(pe)? {
        return Ok(());
    }
    let ((inbox, local), back) = (sides(pe, 2 * HALF)?, pe.alloc_local(2 * HALF)?);
    let streams = [(pe.stream()?, 0..HALF), (pe.stream()?, HALF..2 * HALF)];
    for (stream, half) in &streams {
        let theirs = inbox.slice(half.clone())?;
        stream.put(&theirs, &local.slice(half.clone())?, pe.right())?;
        stream.quiet()?;
        stream.get(&back.slice(half.clone())?, &theirs, pe.right())?;
    }
    streams.iter().try_for_each(|(stream, _)| pe.land(stream))?;
    pe.check_each("the inbox", &pe.to_vec(&inbox)?, |at| pixel(pe.left(), at));
    pe.check_each("what came back", &pe.to_vec(&back)?, |at| pixel(pe.rank(), at));
    Ok(())
}

fn a_graph_signals_each_payload(pe: &Tester<impl Shmem>) -> Result<()> {
    const LEN: usize = 30_000;
    if !is_supported(pe)? {
        return Ok(());
    }
    let ((inbox, local), arrived, stream) = (sides(pe, LEN)?, pe.signal()?, pe.stream()?);
    let (add, none) = (SignalOp::Add(1), (inbox.slice(..0)?, local.slice(..0)?));
    let graph = stream.capture(|stream| {
        stream.put_signal(&inbox, &local, &arrived, add, pe.right())?;
        stream.put_signal(&none.0, &none.1, &arrived, add, pe.right())
    })?;
    for round in 1..4 {
        pe.write(&local, &Vec::from_iter((0..LEN).map(|at| pixel(pe.rank(), at + round))))?;
        stream.replay(&graph)?;
        stream.wait_until(&arrived, Cmp::Ge(2 * round as u64))?;
        stream.synchronize()?;
        pe.check_each("the payload", &pe.to_vec(&inbox)?, |at| pixel(pe.left(), at + round));
        pe.world_barrier()?;
    }
    Ok(())
}

fn a_view_of_a_heap_is_a_side_too(pe: &Tester<impl Shmem>) -> Result<()> {
    if !is_supported(pe)? {
        return Ok(());
    }
    let (inbox, ranks, stream) =
        (pe.alloc::<usize>(2)?, pe.alloc_from(&[pe.rank()])?, pe.stream()?);
    stream.put(&inbox.slice(..1)?, &ranks.as_view(), pe.right())?;
    match pe.peer_view(&ranks, pe.right())? {
        Some(theirs) => stream.put(&inbox.slice(1..)?, &theirs, pe.rank())?,
        None => stream.get(&inbox.slice(1..)?.as_view(), &ranks, pe.right())?,
    }
    pe.land(&stream)?;
    pe.check_eq("the ranks", pe.to_vec(&inbox)?, vec![pe.left(), pe.right()]);
    Ok(())
}

fn bad_sides_are_refused(pe: &Tester<impl Shmem>) -> Result<()> {
    let ((inbox, local), stream) = (sides(pe, 4)?, pe.stream()?);
    refused!(pe, stream.put(&inbox, &local.slice(1..)?, 0), Error::Length { found: 3, .. });
    refused!(pe, stream.get(&local.slice(1..)?, &inbox, 0), Error::Length { found: 4, .. });
    refused!(pe, stream.put(&inbox, &local, pe.n_pes()), Error::NoSuchPe { .. });
    refused!(pe, stream.get(&inbox.as_view(), &inbox, pe.rank()), Error::Overlap { .. });
    if let Some(theirs) = pe.peer_view(&inbox, pe.right())? {
        refused!(pe, stream.put(&inbox, &theirs, pe.right()), Error::Overlap { .. });
    }
    pe.land(&stream)?;
    pe.check_each("the inbox", &pe.to_vec(&inbox)?, |_| [0; 3]);
    Ok(())
}
