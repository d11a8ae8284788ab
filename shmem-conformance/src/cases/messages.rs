//! Sends and receives.

use shmem_api::Operation::{AllReduce, Graph, SendRecv, TeamOf};
use shmem_api::{Error, Message, PeStream, ReduceOp, Result, Shmem, TeamRank, View};

use super::Pixel;
use super::any_teams::backwards;
use super::streams::Gated;
use crate::case::cases;
use crate::tester::{Tester, refused};

cases! {
    a_ring_passes_any_length_in_any_memory: needs([SendRecv]),
    a_swap_of_megabytes_cannot_deadlock: needs([SendRecv]),
    a_batch_meets_messages_that_come_one_by_one: pes(2) needs([SendRecv]),
    a_long_batch_meets_them_too_and_can_be_replayed: pes(2) needs([SendRecv, Graph]),
    every_member_sends_many_to_every_member: needs([SendRecv, TeamOf]),
    a_route_keeps_its_order_across_streams: pes(2) needs([SendRecv]),
    a_waiting_message_holds_up_no_other_work: pes(2) needs([SendRecv, TeamOf, AllReduce]),
    graphs_replay_messages_in_their_place: pes(2) needs([SendRecv, Graph]),
    bad_messages_are_refused_and_tell_no_peer: needs([SendRecv]),
}

/// The byte at `index` of the message that `salt` stands for.
fn byte(salt: usize, index: usize) -> u8 {
    (index % 251 + index / 4099 + 37 * salt + 1) as u8
}

fn filled(pe: &Tester<impl Shmem>, salt: usize, len: usize) -> Result<View<u8>> {
    let view = pe.alloc_local(len)?;
    pe.write(&view, &Vec::from_iter((0..len).map(|index| byte(salt, index)))).map(|()| view)
}

#[track_caller]
fn check_holds(pe: &Tester<impl Shmem>, view: &View<u8>, salt: usize) -> Result<()> {
    pe.check_each(format_args!("message {salt}"), &pe.to_vec(view)?, |index| byte(salt, index));
    Ok(())
}

/// The right and the left neighbour.
fn neighbours(pe: &Tester<impl Shmem>) -> [TeamRank; 2] {
    [pe.right(), pe.left()].map(TeamRank)
}

/// The lengths lie on both sides of each backend's chunks. Neighbours differ in memory and alignment.
fn a_ring_passes_any_length_in_any_memory(pe: &Tester<impl Shmem>) -> Result<()> {
    const ROOM: usize = 400_000;
    let (stream, [right, left]) = (pe.stream()?, neighbours(pe));
    let (heap, ordinary) = (pe.alloc::<u8>(2 * ROOM)?.as_view(), pe.alloc_local::<u8>(2 * ROOM)?);
    for (round, len) in
        [0, 1, 17, 4096, 65_535, 65_536, 65_537, 131_073, 262_144, 393_219].into_iter().enumerate()
    {
        let (choice, salt) = (round + pe.rank(), |pe: usize| 16 * pe + round);
        let memory = |bit: usize| if choice & bit == 0 { &heap } else { &ordinary };
        let (skew, room) = (choice % 3 * 5, memory(1).slice(..len + 32)?);
        let (dst, src) =
            (room.slice(skew..skew + len)?, memory(2).slice(ROOM + round % 2..)?.slice(..len)?);
        pe.write(&room, &vec![0; room.len()])?;
        pe.write(&src, &Vec::from_iter((0..len).map(|index| byte(salt(pe.rank()), index))))?;
        stream.send_recv(pe.world(), &[Message::send(&src, right), Message::recv(&dst, left)])?;
        stream.synchronize()?;
        pe.check_each(format_args!("{len} bytes"), &pe.to_vec(&room)?, |index| {
            index.checked_sub(skew).filter(|&at| at < len).map_or(0, |at| byte(salt(left.0), at))
        });
    }
    Ok(())
}

/// It is more than any backend's buffers hold.
fn a_swap_of_megabytes_cannot_deadlock(pe: &Tester<impl Shmem>) -> Result<()> {
    const LEN: usize = (5 << 20) + 3;
    let (stream, peer) = (pe.stream()?, TeamRank(pe.n_pes() - 1 - pe.rank()));
    let (src, dst) = (filled(pe, pe.rank(), LEN)?, pe.alloc_local(LEN)?);
    stream.send_recv(pe.world(), &[Message::send(&src, peer), Message::recv(&dst, peer)])?;
    stream.synchronize()?;
    check_holds(pe, &dst, peer.0)
}

/// PE 1 returns what it gets, so PE 0's batch must finish a send while its receive waits.
fn a_batch_meets_messages_that_come_one_by_one(pe: &Tester<impl Shmem>) -> Result<()> {
    const LEN: usize = 300_000;
    let (stream, world, dst) = (pe.stream()?, pe.world(), pe.alloc_local(LEN)?);
    match pe.rank() {
        0 => {
            let (src, peer) = (filled(pe, 9, LEN)?, TeamRank(1));
            stream.send_recv(world, &[Message::recv(&dst, peer), Message::send(&src, peer)])?;
        }
        1 => {
            pe.delay();
            stream.recv(world, &dst, TeamRank(0))?;
            stream.send(world, &dst, TeamRank(0))?;
        }
        _ => return Ok(()),
    }
    stream.synchronize()?;
    check_holds(pe, &dst, 9)
}

/// Whichever of PE 0's two routes a backend took first, the other would have to begin before that had ended.
fn a_long_batch_meets_them_too_and_can_be_replayed(pe: &Tester<impl Shmem>) -> Result<()> {
    const COUNT: usize = 130;
    if pe.rank() > 1 {
        return Ok(());
    }
    let (stream, world, peer) = (pe.stream()?, pe.world(), TeamRank(1 - pe.rank()));
    let (src, dst) = (filled(pe, 4, COUNT)?, pe.alloc_local(COUNT)?);
    let parts = (0..COUNT).map(|index| Ok((src.slice(index..=index)?, dst.slice(index..=index)?)));
    let parts = parts.collect::<Result<Vec<_>>>()?;
    let queue = |stream: &PeStream| match pe.rank() {
        0 => {
            let both = parts
                .iter()
                .flat_map(|(src, dst)| [Message::send(src, peer), Message::recv(dst, peer)]);
            stream.send_recv(world, &Vec::from_iter(both))
        }
        _ => parts.iter().try_for_each(|(_, dst)| {
            stream.recv(world, dst, peer).and_then(|()| stream.send(world, dst, peer))
        }),
    };
    for is_replay in [false, true, false] {
        pe.write(&dst, &[0; COUNT])?;
        if is_replay { stream.replay(&stream.capture(queue)?) } else { queue(&stream) }?;
        stream.synchronize()?;
        check_holds(pe, &dst, 4)?;
    }
    Ok(())
}

/// They are more than a kernel's argument holds, and the team's ranks are not the world's.
fn every_member_sends_many_to_every_member(pe: &Tester<impl Shmem>) -> Result<()> {
    let (team, stream, n) = (pe.team_of(&backwards(pe))?, pe.stream()?, pe.n_pes());
    let (me, count) = (team.rank().0, 140_usize.div_ceil(n.max(2) - 1) * n);
    let pixel = |from: usize, index: usize| [from as u8, index as u8, (index >> 8) as u8];
    let src = pe.alloc_from(&Vec::from_iter((0..count).map(|index| pixel(me, index))))?;
    let dst = pe.alloc_local::<Pixel>(count)?;
    let parts = (0..count).map(|index| Ok((src.slice(index..=index)?, dst.slice(index..=index)?)));
    let parts = parts.collect::<Result<Vec<_>>>()?;
    let both = parts.iter().enumerate().flat_map(|(index, (src, dst))| {
        [Message::send(src, TeamRank(index % n)), Message::recv(dst, TeamRank(index % n))]
    });
    stream.send_recv(&team, &Vec::from_iter(both))?;
    stream.synchronize()?;
    pe.check_each("the pixels", &pe.to_vec(&dst)?, |index| pixel(index % n, index / n * n + me));
    Ok(())
}

/// The first message of each route is behind a gate, and the second is not.
fn a_route_keeps_its_order_across_streams(pe: &Tester<impl Shmem>) -> Result<()> {
    let (other, [right, left]) = (pe.stream()?, neighbours(pe));
    let sources = [filled(pe, 1, 100)?, filled(pe, 2, 100)?];
    let received = [pe.alloc_local(100)?, pe.alloc_local(100)?];
    let gated = Gated::new(pe)?;
    let first = if pe.rank().is_multiple_of(2) { &gated.stream } else { &other };
    for (stream, (src, dst)) in [first, &other].into_iter().zip(sources.iter().zip(&received)) {
        stream.send_recv(pe.world(), &[Message::send(src, right), Message::recv(dst, left)])?;
    }
    pe.delay();
    gated.drain(pe)?;
    other.synchronize()?;
    check_holds(pe, &received[0], 1).and(check_holds(pe, &received[1], 2))
}

/// PE 0's send is received only after a collective, a message the other way, and one on another team.
fn a_waiting_message_holds_up_no_other_work(pe: &Tester<impl Shmem>) -> Result<()> {
    const LEN: usize = 200_000;
    let (twin, world) = (pe.team_of(&Vec::from_iter(0..pe.n_pes()))?, pe.world());
    let (early, stream, total) = (pe.stream()?, pe.stream()?, pe.alloc_from(&[1_u64])?);
    let message = |salt, sender| filled(pe, if pe.rank() == sender { salt } else { 0 }, LEN);
    let messages =
        [(message(1, 1)?, world, 1), (message(2, 0)?, &twin, 0), (message(3, 0)?, world, 0)];
    if pe.rank() == 0 {
        early.send(world, &messages[2].0, TeamRank(1))?;
    }
    stream.all_reduce(world, &total, &total, ReduceOp::Sum)?;
    for (index, (view, team, sender)) in messages.iter().enumerate().filter(|_| pe.rank() < 2) {
        match (pe.rank() == *sender, index) {
            (true, 2) => {}
            (true, _) => stream.send(team, view, TeamRank(1 - sender))?,
            (false, _) => stream.recv(team, view, TeamRank(*sender))?,
        }
    }
    stream.synchronize().and(early.synchronize())?;
    pe.check_eq("the sum", pe.to_vec(&total)?[0], pe.n_pes() as u64);
    let mut checked = messages.iter().zip(1..).filter(|_| pe.rank() < 2);
    checked.try_for_each(|((view, ..), salt)| check_holds(pe, view, salt))
}

/// Each replay passes the messages on by one more PE. Streams and plain calls alternate with the graph.
fn graphs_replay_messages_in_their_place(pe: &Tester<impl Shmem>) -> Result<()> {
    const LEN: usize = 150_000;
    let (streams, [right, left]) = ([pe.stream()?, pe.stream()?], neighbours(pe));
    let (one, other) = (filled(pe, pe.rank(), LEN)?, pe.alloc_local(LEN)?);
    let shift = |dst, src| [Message::send(src, right), Message::recv(dst, left)];
    let graph = streams[0].capture(|stream| stream.send_recv(pe.world(), &shift(&other, &one)))?;
    for round in 0..3 {
        streams[(round + pe.rank()) % 2].replay(&graph)?;
        streams[round % 2].send_recv(pe.world(), &shift(&one, &other))?;
    }
    streams.iter().try_for_each(|stream| stream.synchronize())?;
    check_holds(pe, &one, (pe.rank() + 6 * (pe.n_pes() - 1)) % pe.n_pes())
}

fn bad_messages_are_refused_and_tell_no_peer(pe: &Tester<impl Shmem>) -> Result<()> {
    let (stream, world, [right, left]) = (pe.stream()?, pe.world(), neighbours(pe));
    let (me, n, all) = (world.rank(), pe.n_pes(), filled(pe, 5, 16)?);
    let (low, middle, high, short) =
        (all.slice(..8)?, all.slice(4..12)?, all.slice(8..)?, all.slice(9..)?);
    let batch = |messages: &[Message]| stream.send_recv(world, messages);
    refused!(pe, stream.send(world, &all, TeamRank(n)), Error::NoSuchPe { rank, .. } if rank == n);
    refused!(pe, stream.recv(world, &all, me), Error::Invalid { .. }, "1 receives from itself");
    refused!(
        pe,
        batch(&[Message::send(&low, me), Message::recv(&short, me)]),
        Error::Invalid { .. },
        "8 x u8",
        "7 x u8"
    );
    refused!(
        pe,
        batch(&[Message::send(&low, right), Message::recv(&middle, left)]),
        Error::Overlap { .. }
    );
    refused!(
        pe,
        batch(&[Message::recv(&middle, left), Message::recv(&high, left)]),
        Error::Overlap { .. }
    );
    batch(&[])?;
    batch(&[Message::send(&low, right), Message::recv(&high, left)])?;
    stream.synchronize()?;
    check_holds(pe, &high, 5)
}
