//! Allocating and freeing, and what one PE can address.

use shmem_api::Operation::{Copy, Fill, PeerAccess};
use shmem_api::{DType, Element, Error, Pod, Result, Shmem, Support, bytemuck};

use super::{Pixel, Token};
use crate::arena::{Arena, Cycle, Layout};
use crate::case::cases;
use crate::numbers::with_type;
use crate::tester::{Tester, refused};

cases! {
    the_host_reads_back_what_it_wrote,
    a_cast_names_the_same_bytes_on_every_pe,
    new_buffers_are_zero_even_where_memory_is_reused,
    a_peers_new_buffer_can_be_written_at_once,
    one_pe_may_bring_values_to_an_allocation,
    aligned_allocations_are_aligned,
    every_pe_gets_the_largest_size_asked_for,
    usage_follows_alloc_and_free,
    fill_sets_every_type: needs([Fill]),
    copies_pass_through_ordinary_memory: needs([Copy]),
    peer_pointers_agree_with_the_table_of_bases,
    views_read_and_write_mapped_peers: needs([Copy]),
    offsets_past_4_gib_do_not_wrap: full(),
}

fn the_host_reads_back_what_it_wrote(pe: &Tester<impl Shmem>) -> Result<()> {
    let (buffer, mut arena) = Arena::noisy::<u8>(pe, 100_000)?;
    arena.verify(pe)?;
    for range in [0..0, 1..2, 3..10, 16..32, 33..1057, 2001..99_999, 100_000..100_000] {
        let (values, part) =
            (arena.noise_of(pe.n_pes() + range.start), buffer.slice(range.clone())?);
        let written = values.to_vec(range.len());
        pe.write(&part, &written)?;
        pe.check_each(format_args!("bytes {range:?}"), &pe.to_vec(&part)?, |i| written[i]);
        arena.set(range.clone(), &values, 0);
        arena.label(range, "host write".into());
    }
    arena.verify(pe)?;

    let nested = pe.alloc_from(&[0_u32, 1, 2, 3, 4, 5, 6])?.slice(2..)?.slice(1..=2)?;
    pe.check_eq("a sub-range of a sub-range", pe.to_vec(&nested)?, vec![3, 4]);
    Ok(())
}

fn a_cast_names_the_same_bytes_on_every_pe(pe: &Tester<impl Shmem>) -> Result<()> {
    let (bytes, local) = (pe.alloc::<u8>(12)?, pe.alloc_local::<u32>(3)?);
    pe.put(&bytes.slice(4..8)?.cast::<u16>()?, &[0x0201, 0x0403], pe.right())?;
    pe.world_barrier()?;
    pe.check_eq("the words", pe.to_vec(&bytes.cast::<u32>()?)?, vec![0, 0x0403_0201, 0]);
    pe.write(&local.slice(1..)?.cast::<f32>()?, &[1.0, -0.0])?;
    pe.check_eq("ordinary words", pe.to_vec(&local)?, vec![0, 0x3f80_0000, 1 << 31]);

    refused!(pe, bytes.cast::<u64>(), Error::Invalid { .. }, "12 bytes", "u64");
    refused!(pe, bytes.slice(2..6)?.cast::<f32>(), Error::Invalid { .. }, "aligned to 4");
    refused!(pe, local.slice(1..)?.cast::<f64>(), Error::Invalid { .. }, "aligned to 8");
    refused!(pe, local.cast::<()>(), Error::Invalid { .. }, "no size");
    Ok(())
}

fn new_buffers_are_zero_even_where_memory_is_reused(pe: &Tester<impl Shmem>) -> Result<()> {
    fn check<T: Pod>(pe: &Tester<impl Shmem>, len: usize) -> Result<()> {
        for _ in 0..2 {
            let buffer = pe.alloc::<T>(len)?;
            pe.check_eq("length", (buffer.len(), buffer.is_empty()), (len, len == 0));
            let bytes = buffer.as_bytes();
            pe.check_each(format_args!("{buffer:?} as bytes"), &pe.to_vec(&bytes)?, |_| 0);
            pe.write(&bytes, &vec![0xff; len * size_of::<T>()])?;
        }
        Ok(())
    }
    [0, 1, 255, 256, 257, 70_001].into_iter().try_for_each(|len| check::<u8>(pe, len))?;
    check::<f64>(pe, 33)?;
    check::<Token>(pe, 100)?;
    check::<Pixel>(pe, 1001)?;
    pe.check_eq("a new signal", pe.fetch_signal(&pe.signal()?)?, 0);
    Ok(())
}

/// A slow PE's zeroing must not wipe a fast peer's put.
fn a_peers_new_buffer_can_be_written_at_once(pe: &Tester<impl Shmem>) -> Result<()> {
    for round in 1..=16 {
        let last = pe.alloc::<u64>(32 << 10)?.slice((32 << 10) - 1..)?;
        pe.put(&last, &[round], pe.right())?;
        pe.world_barrier()?;
        pe.check_eq("a put right after alloc", pe.to_vec(&last)?, vec![round]);

        let (filled, mut theirs) = (pe.alloc_from(&[round + pe.rank() as u64])?, [0]);
        pe.get(&mut theirs, &filled, pe.right())?;
        pe.check_eq("a get right after alloc_from", theirs, [round + pe.right() as u64]);
    }
    Ok(())
}

/// As the root of a broadcast would.
fn one_pe_may_bring_values_to_an_allocation(pe: &Tester<impl Shmem>) -> Result<()> {
    for values in [&[4_u32, 5, 6][..], &[]] {
        let buffer = if pe.is_last() { pe.alloc_from(values)? } else { pe.alloc(values.len())? };
        let mut theirs = vec![0; values.len()];
        pe.get(&mut theirs, &buffer, pe.n_pes() - 1)?;
        pe.check_eq("the values, right after the allocation", &theirs[..], values);
    }
    Ok(())
}

fn aligned_allocations_are_aligned(pe: &Tester<impl Shmem>) -> Result<()> {
    let base = pe.to_vec(&pe.heap_bases()?)?[pe.rank()];
    let bases = pe.all_gather(pe.world(), &[base])?;
    let mut kept = Vec::new();
    for align in [1, 8, 256, 512, 4096, 64 << 10, 2 << 20] {
        kept.push(pe.alloc::<u8>(1)?);
        if bases.iter().any(|base| base % align as u64 != 0) {
            refused!(pe, pe.alloc_aligned::<u8>(300, align), Error::Invalid { .. });
            continue;
        }
        let buffer = pe.alloc_aligned::<u8>(300, align)?;
        if let Some(pointer) = pe.peer_ptr(&buffer, pe.rank())? {
            let what = format_args!("{pointer:p} modulo {align} and 256");
            pe.check_eq(what, pointer.addr() % align.max(256), 0);
        }
        pe.put(&buffer, &[pe.rank() as u8; 300], pe.right())?;
        pe.world_barrier()?;
        pe.check_each(format_args!("aligned to {align}"), &pe.to_vec(&buffer)?, |_| {
            pe.left() as u8
        });
        kept.push(buffer);
    }
    Ok(())
}

fn every_pe_gets_the_largest_size_asked_for(pe: &Tester<impl Shmem>) -> Result<()> {
    let buffer = pe.alloc_max::<u32>([10, 0, 70][pe.rank() % 3])?;
    pe.check_eq("length", buffer.len(), if pe.n_pes() < 3 { 10 } else { 70 });
    pe.put(&buffer, &vec![7; buffer.len()], pe.right())?;
    pe.world_barrier()?;
    pe.check_each("a put over all of it", &pe.to_vec(&buffer)?, |_| 7);
    pe.check_eq("the largest of nothing", pe.alloc_max::<u32>(0)?.len(), 0);
    Ok(())
}

fn usage_follows_alloc_and_free(pe: &Tester<impl Shmem>) -> Result<()> {
    let before = pe.settled_use()?;
    let (buffer, tensor) = (pe.alloc::<u16>(1000)?, pe.tensor(&[4, 16], DType::F32)?);
    let (signals, usage) = (pe.signals(3)?, pe.heap_usage());
    pe.check_eq("bytes in use", usage.in_use, before + 2048 + 256 + 256);
    pe.check(usage.reserved >= usage.in_use, format_args!("more is used than reserved: {usage:?}"));
    let fits = usage.capacity.is_none_or(|capacity| usage.reserved <= capacity);
    pe.check(fits, format_args!("more is reserved than there is: {usage:?}"));

    pe.free(buffer)?;
    pe.check_eq("bytes in use after a free", pe.heap_usage().in_use, before + 512);
    pe.free(signals)?;
    pe.free(tensor)?;
    pe.free(pe.alloc::<u8>(0)?)?;
    pe.check_eq("bytes in use after all frees", pe.heap_usage().in_use, before);
    Ok(())
}

fn fill_sets_every_type(pe: &Tester<impl Shmem>) -> Result<()> {
    fn check<T: Element>(pe: &Tester<impl Shmem>) -> Result<()> {
        let mut layout = Layout::default();
        let shapes = [(0, 0), (1, 0), (1, 1), (2, 3), (31, 1), (64, 0), (1025, 5), (70_001, 1)];
        let ranges = shapes.map(|(len, skew)| layout.place(len, skew));
        let ((buffer, mut arena), stream) = (Arena::noisy::<T>(pe, layout.len())?, pe.stream()?);
        for (index, range) in ranges.into_iter().enumerate() {
            let bits = if index == 4 { 0 } else { pe.seed() };
            let element = bits.to_le_bytes()[..size_of::<T>()].to_vec();
            stream.fill(&buffer.slice(range.clone())?, bytemuck::pod_read_unaligned(&element))?;
            arena.set(range.clone(), &Cycle::new(element.repeat(64)), 0);
            arena.label(range, "fill".into());
        }
        stream.synchronize()?;
        arena.verify(pe)
    }
    DType::ALL.iter().try_for_each(|&dtype| with_type!(dtype, check(pe)))
}

fn copies_pass_through_ordinary_memory(pe: &Tester<impl Shmem>) -> Result<()> {
    let mut layout = Layout::default();
    let copies = [(0, 0, 0), (1, 1, 0), (7, 0, 3), (1025, 5, 2), (300_001, 1, 1)]
        .map(|(len, dst, src)| [dst, dst, src].map(|skew| layout.place(len, skew)));
    let ((buffer, mut arena), stream) = (Arena::noisy::<u8>(pe, layout.len())?, pe.stream()?);
    for [direct, indirect, src] in copies {
        let (len, source) = (src.len(), buffer.slice(src.clone())?);
        let (first, second) = (pe.alloc_local::<u8>(len)?, pe.alloc_local::<u8>(len + 2)?);
        pe.check_each("new ordinary memory", &pe.to_vec(&first)?, |_| 0);
        pe.write(&second, &vec![9; len + 2])?;
        let inner = second.slice(1..len + 1)?;
        stream.copy(&buffer.slice(direct.clone())?, &source)?;
        stream.copy(&first, &source)?;
        stream.copy(&inner, &first)?;
        stream.copy(&buffer.slice(indirect.clone())?, &inner)?;
        stream.synchronize()?;
        let guarded = pe.to_vec(&second)?;
        pe.check_eq("the guards of ordinary memory", [guarded[0], guarded[len + 1]], [9, 9]);
        arena.expect_from(direct, pe.rank(), src.start, "copy".into());
        arena.expect_from(indirect, pe.rank(), src.start, "copy through ordinary memory".into());
    }
    arena.verify(pe)
}

fn peer_pointers_agree_with_the_table_of_bases(pe: &Tester<impl Shmem>) -> Result<()> {
    let (buffer, bases) = (pe.alloc::<u32>(10)?.slice(3..)?, pe.to_vec(&pe.heap_bases()?)?);
    let address = |peer| Ok::<_, Error>(pe.peer_ptr(&buffer, peer)?.map(|it| it.addr() as u64));
    let offset = address(pe.rank())?.map(|own| own.wrapping_sub(bases[pe.rank()]));
    pe.check_eq("the table's length", bases.len(), pe.n_pes());
    for (peer, &base) in bases.iter().enumerate() {
        let expected = offset.filter(|_| base != 0).map(|offset| base.wrapping_add(offset));
        pe.check_eq(format_args!("the pointer to PE {peer}"), address(peer)?, expected);
        let is_other = peer != pe.rank();
        if !pe.settings.neighbourhood(pe.rank(), pe.n_pes())?.mapped.contains(&peer) {
            pe.check_eq(format_args!("PE {peer}'s base, which the settings hide"), base, 0);
        }
        if is_other
            && (pe.supports(PeerAccess) == Support::Native || pe.shared().rank_of(peer).is_some())
        {
            pe.check(base != 0, format_args!("PE {peer} is said to be mapped, but has no base"));
        }
    }
    Ok(())
}

fn views_read_and_write_mapped_peers(pe: &Tester<impl Shmem>) -> Result<()> {
    let mut layout = Layout::default();
    let [src, pulled, pushed, read, written] = [1, 0, 3, 0, 2].map(|skew| layout.place(999, skew));
    let ((buffer, mut arena), stream) = (Arena::noisy::<u16>(pe, layout.len())?, pe.stream()?);
    // A PE that maps no other takes the view of itself that it always has.
    let (members, me) = (pe.shared().members(), pe.shared().rank().0);
    let [peer, writer] = [1, members.len() - 1].map(|step| members[(me + step) % members.len()]);
    let view = pe.peer_view(&buffer, peer)?.ok_or(Error::other("the shared team is not mapped"))?;
    let [own, theirs] = [buffer.slice(src.clone())?, buffer.slice(pulled.clone())?];

    stream.copy(&theirs, &view.slice(src.clone())?)?;
    stream.copy(&view.slice(pushed.clone())?, &own)?;
    pe.write(&buffer.slice(read.clone())?, &pe.to_vec(&view.slice(src.clone())?)?)?;
    pe.write(&view.slice(written.clone())?, &pe.to_vec(&own)?)?;
    pe.land(&stream)?;
    arena.expect_from(pulled, peer, src.start, "copy from a view".into());
    arena.expect_from(pushed, writer, src.start, "copy to a view".into());
    arena.expect_from(read, peer, src.start, "read of a view".into());
    arena.expect_from(written, writer, src.start, "write to a view".into());
    arena.verify(pe)
}

fn offsets_past_4_gib_do_not_wrap(pe: &Tester<impl Shmem>) -> Result<()> {
    const GIB: usize = (1 << 30) / size_of::<u64>();
    if pe.n_pes() > 2 {
        return pe.skip("it takes 5 GiB a PE, so it runs on at most 2");
    }
    let buffer = match pe.alloc::<u64>(5 * GIB) {
        Err(error @ Error::OutOfMemory { .. }) => return pe.skip(error),
        other => other?,
    };
    let (stream, mine) = (pe.stream()?, pe.alloc_from(&[pe.rank() as u64 + 1])?);
    let (word, sent) = (|at: usize| buffer.slice(at..=at), pe.left() as u64 + 1);
    let total = (1..=pe.n_pes() as u64).sum();
    let signal = shmem_api::Signals::from(word(4 * GIB + 3)?).get(0)?;
    stream.put(&word(2 * GIB + 1)?, &mine, pe.right())?;
    pe.put(&word(4 * GIB + 1)?, &[pe.rank() as u64 + 1], pe.right())?;
    stream.put_signal(
        &word(4 * GIB + 2)?,
        &mine,
        &signal,
        shmem_api::SignalOp::Add(5),
        pe.right(),
    )?;
    stream.wait_until(&signal, shmem_api::Cmp::Eq(5))?;
    stream.all_reduce(
        pe.world(),
        &word(4 * GIB + 4)?,
        &word(4 * GIB + 2)?,
        shmem_api::ReduceOp::Sum,
    )?;
    pe.land(&stream)?;
    stream.get(&word(4 * GIB + 5)?, &word(2 * GIB + 1)?, pe.right())?;
    pe.land(&stream)?;
    for (start, expected) in [
        (0, [0; 7]),
        (2 * GIB, [0, sent, 0, 0, 0, 0, 0]),
        (4 * GIB, [0, sent, sent, 5, total, pe.rank() as u64 + 1, 0]),
    ] {
        let found = pe.to_vec(&buffer.slice(start..start + 7)?)?;
        pe.check_each(format_args!("at {} GiB", start / GIB), &found, |index| expected[index]);
    }
    Ok(())
}
