//! Puts and gets, and what orders them.

use std::time::Duration;

use shmem_api::Operation::{Fill, GetStrided, PutStrided};
use shmem_api::{Cmp, DType, Pod, Result, Shmem, SignalOp, Strides};

use super::{Pixel, Token};
use crate::arena::{Arena, Layout};
use crate::case::cases;
use crate::numbers::with_type;
use crate::tester::Tester;

cases! {
    the_host_puts_and_gets,
    put_moves_every_type,
    get_moves_every_type,
    put_with_signal_delivers_every_type,
    megabytes_arrive_whole,
    every_pe_reaches_every_pe,
    strided_puts_move_only_their_runs: needs([PutStrided]),
    strided_gets_move_only_their_runs: needs([GetStrided]),
    a_column_can_be_put_into_another_of_the_same_matrix: needs([PutStrided]),
    a_source_can_be_reused_after_its_put: needs([Fill]),
    a_get_is_there_for_the_next_operation,
    a_fence_orders_puts_before_a_signal,
    a_quiet_completes_puts_for_third_parties,
    a_barrier_completes_puts,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Way {
    Put,
    Get,
    PutSignal,
    HostPut,
    HostGet,
}

const LENGTHS: &[usize] = &[0, 1, 2, 3, 7, 64, 255, 1025];
const SKEWS: &[(usize, usize)] = &[(0, 0), (1, 0), (0, 1), (3, 5)];

/// Every PE moves each length at each skew, and the distance to its peer goes round.
fn transfer<T: Pod>(
    pe: &Tester<impl Shmem>,
    way: Way,
    lengths: &[usize],
    skews: &[(usize, usize)],
) -> Result<()> {
    let (mut layout, mut moves, n_pes) = (Layout::default(), Vec::new(), pe.n_pes());
    for &(dst, src) in skews {
        moves.extend(lengths.iter().map(|&len| (layout.place(len, dst), layout.place(len, src))));
    }
    let ((buffer, mut arena), stream) = (Arena::noisy::<T>(pe, layout.len())?, pe.stream()?);
    let signals = pe.signals(if way == Way::PutSignal { moves.len() } else { 0 })?;
    for (index, (dst_range, src_range)) in moves.into_iter().enumerate() {
        let distance = (index + index / lengths.len() + 1) % n_pes;
        let (to, from) = ((pe.rank() + distance) % n_pes, (pe.rank() + n_pes - distance) % n_pes);
        let (dst, src) = (buffer.slice(dst_range.clone())?, buffer.slice(src_range.clone())?);
        match way {
            Way::Put => stream.put(&dst, &src, to)?,
            Way::Get => stream.get(&dst, &src, from)?,
            Way::PutSignal => {
                let op = if index % 2 == 0 { SignalOp::Set(3) } else { SignalOp::Add(3) };
                stream.put_signal(&dst, &src, &signals.get(index)?, op, to)?;
            }
            Way::HostPut => pe.put(&dst, &pe.to_vec(&src)?, to)?,
            Way::HostGet => {
                let mut values = vec![T::zeroed(); src.len()];
                pe.get(&mut values, &src, from)?;
                pe.write(&dst, &values)?;
            }
        }
        let label = format!("{way:?} from {src:?} of PE {from} to {dst:?}");
        arena.expect_from(dst_range, from, src_range.start, label);
    }
    stream.wait_all(&signals, Cmp::Eq(3))?;
    stream.synchronize()?;
    if matches!(way, Way::Put | Way::HostPut) {
        pe.world_barrier()?;
    }
    arena.verify(pe)
}

fn transfer_every_type(pe: &Tester<impl Shmem>, way: Way) -> Result<()> {
    DType::ALL.iter().try_for_each(|&it| with_type!(it, transfer(pe, way, LENGTHS, SKEWS)))?;
    transfer::<Token>(pe, way, LENGTHS, SKEWS)?;
    transfer::<Pixel>(pe, way, LENGTHS, SKEWS)
}

fn the_host_puts_and_gets(pe: &Tester<impl Shmem>) -> Result<()> {
    for way in [Way::HostPut, Way::HostGet] {
        transfer::<u8>(pe, way, LENGTHS, SKEWS)?;
        transfer::<Token>(pe, way, LENGTHS, &[(1, 2)])?;
    }
    Ok(())
}

fn put_moves_every_type(pe: &Tester<impl Shmem>) -> Result<()> {
    transfer_every_type(pe, Way::Put)
}

fn get_moves_every_type(pe: &Tester<impl Shmem>) -> Result<()> {
    transfer_every_type(pe, Way::Get)
}

fn put_with_signal_delivers_every_type(pe: &Tester<impl Shmem>) -> Result<()> {
    transfer_every_type(pe, Way::PutSignal)
}

fn megabytes_arrive_whole(pe: &Tester<impl Shmem>) -> Result<()> {
    for way in [Way::Put, Way::Get, Way::PutSignal, Way::HostPut, Way::HostGet] {
        let lengths = [(1 << 20) + 5, 16 << 10, 64 << 10, (64 << 10) + 1];
        transfer::<u8>(pe, way, &lengths, &[(0, 0), (3, 6)])?;
        if pe.is_full {
            transfer::<u8>(pe, way, &[(33 << 20) + 1], &[(1, 0)])?;
        }
    }
    Ok(())
}

/// Neighbouring bytes come from different PEs at once, so a wider write would lose some.
fn every_pe_reaches_every_pe(pe: &Tester<impl Shmem>) -> Result<()> {
    let (stream, rank) = (pe.stream()?, pe.rank());
    let byte = |from: usize, to: usize| (from * 16 + to + 1) as u8;
    let outbox = pe.alloc_from(&(0..pe.n_pes()).map(|to| byte(rank, to)).collect::<Vec<_>>())?;
    let (put, got) = (pe.alloc::<u8>(pe.n_pes())?, pe.alloc::<u8>(pe.n_pes())?);
    for peer in 0..pe.n_pes() {
        stream.put(&put.slice(rank..=rank)?, &outbox.slice(peer..=peer)?, peer)?;
        stream.get(&got.slice(peer..=peer)?, &outbox.slice(rank..=rank)?, peer)?;
    }
    pe.land(&stream)?;
    pe.check_each("one byte put by each PE", &pe.to_vec(&put)?, |from| byte(from, rank));
    pe.check_each("one byte got from each PE", &pe.to_vec(&got)?, |from| byte(from, rank));
    Ok(())
}

fn strided<T: Pod>(pe: &Tester<impl Shmem>, way: Way) -> Result<()> {
    // The number of runs, their length, and the strides of the destination and the source.
    let shapes: [(usize, usize, usize, usize); 10] = [
        (0, 5, 9, 7),
        (5, 0, 9, 7),
        (1, 5, 0, 0),
        (17, 1, 3, 1),
        (17, 1, 1, 4),
        (9, 5, 5, 5),
        (9, 5, 11, 7),
        (6, 4, 5, 0),
        (6, 4, 4, 1),
        (40, 1001, 1024, 1003),
    ];
    let mut layout = Layout::default();
    let ranges = shapes.map(|(count, len, dst, src)| {
        let extent = |stride| if count * len == 0 { 0 } else { (count - 1) * stride + len };
        (layout.place(extent(dst), 1), layout.place(extent(src), 2))
    });
    let ((buffer, mut arena), stream) = (Arena::noisy::<T>(pe, layout.len())?, pe.stream()?);
    let noise = arena.noise_of(pe.left());
    for ((count, len, dst_stride, src_stride), (dst, src)) in shapes.into_iter().zip(ranges) {
        let strides = Strides::new(count, len).dst(dst_stride).src(src_stride);
        let (to, from) = (buffer.slice(dst.clone())?, buffer.slice(src.clone())?);
        match way {
            Way::Put => stream.put_strided(&to, &from, strides, pe.right())?,
            _ => stream.get_strided(&to, &from, strides, pe.left())?,
        }
        for run in (0..count).filter(|_| len > 0) {
            let start = dst.start + run * dst_stride;
            arena.set(start..start + len, &noise, src.start + run * src_stride);
        }
        arena.label(dst, format!("{way:?} with {strides:?}"));
    }
    pe.land(&stream)?;
    arena.verify(pe)
}

fn strided_of_each_width(pe: &Tester<impl Shmem>, way: Way) -> Result<()> {
    strided::<u8>(pe, way)?;
    strided::<u16>(pe, way)?;
    strided::<f32>(pe, way)?;
    strided::<u64>(pe, way)?;
    strided::<Token>(pe, way)
}

fn strided_puts_move_only_their_runs(pe: &Tester<impl Shmem>) -> Result<()> {
    strided_of_each_width(pe, Way::Put)
}

fn strided_gets_move_only_their_runs(pe: &Tester<impl Shmem>) -> Result<()> {
    strided_of_each_width(pe, Way::Get)
}

fn a_column_can_be_put_into_another_of_the_same_matrix(pe: &Tester<impl Shmem>) -> Result<()> {
    let (matrix, stream) = (pe.alloc_from(&(0..40).collect::<Vec<usize>>())?, pe.stream()?);
    stream.put_strided(
        &matrix.slice(3..)?,
        &matrix,
        Strides::new(10, 1).dst(4).src(4),
        pe.rank(),
    )?;
    stream.synchronize()?;
    pe.check_each("the matrix", &pe.to_vec(&matrix)?, |at| if at % 4 == 3 { at - 3 } else { at });
    Ok(())
}

fn a_source_can_be_reused_after_its_put(pe: &Tester<impl Shmem>) -> Result<()> {
    let stream = pe.stream()?;
    for len in [3, 20_000] {
        let (src, log) = (pe.alloc::<u32>(len)?, pe.alloc::<u32>(16 * len)?);
        for round in 0..16 {
            stream.fill(&src, round as u32 + 1)?;
            stream.put(&log.slice(round * len..(round + 1) * len)?, &src, pe.right())?;
        }
        pe.land(&stream)?;
        pe.check_each("16 puts of one source", &pe.to_vec(&log)?, |at| (at / len) as u32 + 1);
    }
    Ok(())
}

fn a_get_is_there_for_the_next_operation(pe: &Tester<impl Shmem>) -> Result<()> {
    let stream = pe.stream()?;
    for len in [3, 50_000] {
        let src = pe.alloc_from(&vec![pe.rank() as u32 + 1; len])?;
        let (relay, back) = (pe.alloc::<u32>(len)?, pe.alloc::<u32>(len)?);
        stream.get(&relay, &src, pe.right())?;
        stream.put(&back, &relay, pe.right())?;
        pe.land(&stream)?;
        pe.check_each("got and put back", &pe.to_vec(&back)?, |_| pe.rank() as u32 + 1);
    }
    Ok(())
}

fn a_fence_orders_puts_before_a_signal(pe: &Tester<impl Shmem>) -> Result<()> {
    let (stream, signal) = (pe.stream()?, pe.signal()?);
    for (round, len) in (1..).zip([1, 100, 200_000]) {
        let (stale, fresh) = (pe.alloc_from(&vec![1_u32; len])?, pe.alloc_from(&vec![2_u32; len])?);
        let inbox = pe.alloc::<u32>(len)?;
        stream.put(&inbox, &stale, pe.right())?;
        stream.fence()?;
        stream.put(&inbox, &fresh, pe.right())?;
        stream.fence()?;
        stream.send_signal(&signal, SignalOp::Set(round), pe.right())?;
        pe.wait_until(&signal, Cmp::Ge(round), Duration::MAX)?;
        pe.check_each("the later of two fenced puts", &pe.to_vec(&inbox)?, |_| 2);
    }
    stream.synchronize()
}

/// The reader hears of the put from its sender, and fetches it from its target.
fn a_quiet_completes_puts_for_third_parties(pe: &Tester<impl Shmem>) -> Result<()> {
    let (stream, signal) = (pe.stream()?, pe.signal()?);
    for (round, len) in (1..).zip([1, 200_000]) {
        let (src, inbox) = (pe.alloc_from(&vec![pe.rank() as u32 + 1; len])?, pe.alloc(len)?);
        stream.put(&inbox, &src, pe.right())?;
        stream.quiet()?;
        stream.send_signal(&signal, SignalOp::Set(round), pe.left())?;
        pe.wait_until(&signal, Cmp::Ge(round), Duration::MAX)?;
        let mut found = vec![0; len];
        pe.get(&mut found, &inbox, (pe.rank() + 2) % pe.n_pes())?;
        pe.check_each("a put after its quiet", &found, |_| pe.right() as u32 + 1);
    }
    stream.synchronize()
}

fn a_barrier_completes_puts(pe: &Tester<impl Shmem>) -> Result<()> {
    let stream = pe.stream()?;
    for (len, as_two_calls) in [(1, false), (200_000, false), (1, true), (200_000, true)] {
        let (src, inbox) = (pe.alloc_from(&vec![pe.rank() as u32 + 1; len])?, pe.alloc(len)?);
        if pe.is_last() {
            pe.delay();
        }
        stream.put(&inbox, &src, pe.right())?;
        if as_two_calls {
            stream.quiet()?;
            stream.sync(pe.world())?;
        } else {
            stream.barrier(pe.world())?;
        }
        // An event, because a synchronize would itself complete the put.
        stream.record()?.synchronize()?;
        let what =
            if as_two_calls { "a put after quiet and sync" } else { "a put after a barrier" };
        pe.check_each(what, &pe.to_vec(&inbox)?, |_| pe.left() as u32 + 1);
    }
    stream.synchronize()
}
