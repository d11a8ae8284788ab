//! Sends and receives, and teams that their members make alone.

use shmem_api::{Message, TeamRank};
use shmem_backend_mock::ReportKind::{Deadlock, Mismatch, Race};

use crate::caught;

#[test]
fn two_members_that_both_send_first_deadlock() {
    let phrases = ["waits in send of 4 x f32 to PE 1 on the world", "`send_recv`"];
    caught(2, Deadlock, &phrases, |pe, fixed| {
        let (src, dst) = (pe.alloc_local::<f32>(4)?, pe.alloc_local::<f32>(4)?);
        let (stream, peer) = (pe.stream()?, TeamRank(1 - pe.rank()));
        let both = [Message::send(&src, peer), Message::recv(&dst, peer)];
        for batch in both.chunks(if fixed { 2 } else { 1 }) {
            stream.send_recv(pe.world(), batch)?;
        }
        stream.synchronize()
    });
}

#[test]
fn a_send_reads_its_source_and_a_receive_writes_its_destination() {
    for (culprit, name) in [(0, "`send`"), (1, "`recv`")] {
        caught(2, Race, &[name], |pe, fixed| {
            let (values, stream) = (pe.alloc_local::<f32>(4)?, pe.stream()?);
            match pe.rank() {
                0 => stream.send(pe.world(), &values, TeamRank(1))?,
                _ => stream.recv(pe.world(), &values, TeamRank(0))?,
            }
            if fixed || pe.rank() != culprit {
                stream.synchronize()?;
            }
            if pe.rank() == 0 {
                pe.write(&values, &[1.0; 4])
            } else {
                pe.to_vec(&values).map(drop)
            }?;
            stream.synchronize()
        });
    }
}

#[test]
fn a_message_vouches_only_for_puts_that_have_landed() {
    caught(2, Race, &["`put`"], |pe, fixed| {
        let (inbox, outbox, stream) = (pe.alloc::<u8>(1)?, pe.alloc::<u8>(1)?, pe.stream()?);
        if pe.rank() == 1 {
            stream.recv(pe.world(), &outbox, TeamRank(0))?;
            stream.copy(&outbox, &inbox)?;
            return stream.synchronize();
        }
        stream.put(&inbox, &outbox, 1)?;
        if fixed {
            stream.quiet()?;
        }
        stream.send(pe.world(), &outbox, TeamRank(1))?;
        stream.synchronize()
    });
}

#[test]
fn unequal_messages_show_both_lines() {
    caught(2, Mismatch, &["send of 3 x u8 to PE 1", "recv of 4 x u8 from PE 0"], |pe, fixed| {
        let (values, stream) = (pe.alloc_local::<u8>(4)?, pe.stream()?);
        match pe.rank() {
            0 => stream.send(pe.world(), &values.slice(usize::from(!fixed)..)?, TeamRank(1))?,
            _ => stream.recv(pe.world(), &values, TeamRank(0))?,
        }
        stream.synchronize()
    });
}

#[test]
fn members_that_name_different_lists_show_both() {
    caught(
        3,
        Mismatch,
        &["they differ in members", "names [2, 0]", "names [0, 2]"],
        |pe, fixed| match pe.rank() {
            1 => Ok(()),
            2 if !fixed => pe.team_of(&[2, 0]).map(drop),
            _ => pe.team_of(&[0, 2]).map(drop),
        },
    );
}

#[test]
fn teams_that_are_made_in_a_cycle_deadlock() {
    caught(3, Deadlock, &["waits in `team_of` on PEs 0, 1 for PE 1"], |pe, fixed| {
        let mut pairs = [0, 2].map(|back| [0, 1].map(|step| (pe.rank() + back + step) % 3));
        if fixed {
            pairs.sort_unstable();
        }
        pairs.iter().try_for_each(|pair| pe.team_of(pair).map(drop))
    });
}
