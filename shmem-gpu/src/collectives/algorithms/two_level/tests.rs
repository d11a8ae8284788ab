use std::fmt::Write;

use shmem_api::Settings;
use shmem_api::backend::Scope;

use super::*;
use crate::layout::{Layout, NCCL_SLOTS};

const MIB: usize = 1 << 20;
const CARRIERS: [Carrier; 3] = [Carrier::Nccl, Carrier::Kernel, Carrier::Puts];

fn hosts(sizes: &[usize]) -> Hosts {
    Hosts::new(sizes.iter().zip(0..).flat_map(|(&size, host)| vec![host; size]))
}

/// On a team of all PEs, in that slot.
fn work(kind: Kind, piece: usize, is_half: bool, hosts: &Hosts, slot: usize) -> Work<'_> {
    let size = hosts.ranks.len();
    let scratch = Layout::new(size, Settings::default().max_teams).slot(slot, size);
    let (room, blocks) = room_in(&scratch, hosts, scratch.ring().end);
    Work {
        kind,
        piece,
        is_half,
        root: hosts.count() - 1,
        hosts,
        room: room.len(),
        blocks: blocks.min(64),
    }
}

/// The source, the destination and the size of all that one host sends in one step.
fn sent(steps: &Steps, hosts: &Hosts, step: usize, from: usize) -> Vec<(usize, usize, usize)> {
    let ends = (0..hosts.rails).flat_map(|rail| (0..hosts.count()).map(move |to| (rail, to)));
    (steps.crossings().flat_map(|crossing| ends.clone().map(move |ends| (crossing, ends))))
        .filter_map(|(crossing, (rail, to))| {
            steps.transfer((step, crossing), hosts, rail, (from, to))
        })
        .collect()
}

fn bytes_leaving(steps: &Steps, hosts: &Hosts, host: usize) -> usize {
    let layers = 0..steps.count() / steps.chunks;
    steps.chunks
        * layers.flat_map(|step| sent(steps, hosts, step, host)).map(|it| it.2).sum::<usize>()
}

fn shapes() -> Vec<Hosts> {
    let lopsided = [&[72][..], &[1; 56]].concat();
    let shapes =
        [&[3][..], &[1, 1], &[2, 2], &[4, 4], &[1, 5, 2], &[8, 8, 4], &[1; 9], &[8; 16], &lopsided];
    shapes.map(hosts).into()
}

#[test]
fn every_step_fits_the_largest_slot_and_the_smallest() {
    for hosts in &shapes() {
        let cases = Kind::EVEN
            .iter()
            .flat_map(|&kind| [2, 1000, 77_778, 3 * MIB, 1 << 32].map(|piece| (kind, piece)));
        for ((kind, piece), slot) in cases.flat_map(|case| [(case, 0), (case, 200)]) {
            let work = work(
                kind,
                piece,
                matches!(kind, Kind::AllReduce | Kind::ReduceScatter),
                hosts,
                slot,
            );
            for carrier in CARRIERS {
                let steps = Steps::new(&work, carrier);
                let covered = match kind {
                    Kind::AllReduce | Kind::Broadcast => steps.partials,
                    _ => steps.slot,
                };
                assert!((piece..piece + covered).contains(&(steps.chunks * covered)), "{work:?}");
                assert!(
                    steps.slot.is_multiple_of(16) && (1..=work.blocks).contains(&steps.blocks),
                    "{work:?}"
                );
                let room = if carrier == Carrier::Kernel { steps.own_room } else { work.room };
                assert!(steps.own_room * steps.blocks <= work.room, "{work:?}");
                assert!(steps.results + steps.alternate + steps.slot <= room, "{work:?}");
                for (src, dst, bytes) in sent(&steps, hosts, 1, work.root) {
                    assert!(
                        src.min(dst) >= steps.partials && src.max(dst) + bytes <= room,
                        "{work:?}"
                    );
                }
            }
        }
    }
}

#[test]
fn no_element_crosses_more_often_than_in_a_ring() {
    for hosts in &shapes()[..8] {
        let (count, size) = (hosts.count() as f64, hosts.ranks.len());
        // A ring has a link out of each host, and an element takes all but one of its steps, or twice that.
        let ring = if count == 1.0 { 0.0 } else { count * (size - 1) as f64 / size as f64 };
        for (kind, pieces, most) in [
            (Kind::AllReduce, 1, 2.0 * ring),
            (Kind::ReduceScatter, size, ring),
            (Kind::AllGather, size, ring),
            (Kind::Broadcast, 1, count - 1.0),
            (Kind::AllToAll, size * size, 1.0),
        ] {
            for (piece, carrier) in
                [MIB / 4, 48 * MIB].into_iter().flat_map(|it| CARRIERS.map(|by| (it, by)))
            {
                let work = work(kind, piece, false, hosts, 0);
                let steps = Steps::new(&work, carrier);
                let bytes: usize =
                    (0..hosts.count()).map(|host| bytes_leaving(&steps, hosts, host)).sum();
                // Slots are rounded up, and cross whole.
                let padded = steps.chunks * if pieces == 1 { steps.partials } else { steps.slot };
                assert!(padded - piece <= piece / 8, "{padded}: {carrier:?} {work:?}");
                let crossings = bytes as f64 / (padded * pieces) as f64;
                assert!(
                    crossings <= most && (crossings > 0.0) == (count > 1.0),
                    "{crossings}: {work:?}"
                );
            }
        }
    }
}

#[test]
fn a_call_of_any_size_leaves_room_in_the_drivers_queue() {
    for (hosts, slot) in shapes().iter().flat_map(|hosts| NCCL_SLOTS.map(|slot| (hosts, slot))) {
        for (&kind, shift) in
            Kind::EVEN.iter().flat_map(|kind| [2, 20, 27, 36].map(|shift| (kind, shift)))
        {
            let (steps, carrier) = plan(&work(kind, 1 << shift, false, hosts, slot), 1, true, true);
            assert!(launches(&steps, carrier) <= MOST_LAUNCHES);
            assert!(carrier == Carrier::Nccl || shift > 2 || hosts.layers() > 8);
        }
    }
}

#[test]
fn the_manual_has_the_plan_for_large_jobs() {
    let mut table = String::new();
    for (count, each) in [(2, 2), (2, 4), (8, 8), (128, 8), (2048, 8)] {
        let (hosts, size) = (&hosts(&vec![each; count]), count * each);
        let scratch = Layout::new(size, Settings::default().max_teams).bytes / MIB;
        write!(table, "| {count} x {each} | {scratch} MiB | {} |", NCCL_SLOTS.len() * (count - 1))
            .unwrap();
        let (whole, piece) = (128 * MIB, 128 * MIB / size);
        for (kind, piece, trips) in [
            (Kind::AllReduce, whole, 2),
            (Kind::AllGather, piece, 1),
            (Kind::ReduceScatter, piece, 1),
        ] {
            let work = work(kind, piece, kind != Kind::AllGather, hosts, Scope::World as usize);
            let (steps, carrier) = plan(&work, 1, true, true);
            assert_eq!(carrier, Carrier::Nccl);
            let [ours, ring] = [bytes_leaving(&steps, hosts, 0), trips * whole / size * (size - 1)]
                .map(|bytes| (bytes + MIB / 2) / MIB);
            write!(table, " {}; {ours} ({ring}) |", launches(&steps, carrier)).unwrap();
        }
        table += "\n";
    }
    let page = std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/hosts.md"));
    assert!(page.unwrap().contains(&format!("--:|\n{table}\n")), "docs/hosts.md needs:\n{table}");
}
