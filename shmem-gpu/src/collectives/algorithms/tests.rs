use bytemuck::Zeroable;

use super::*;
use crate::collectives::Kind::*;
use crate::collectives::TeamFacts;
use crate::collectives::algorithm::{CallArgs, Entry};
use crate::vendor::CollectiveLimits;

const LIMITS: CollectiveLimits =
    CollectiveLimits { all_gather: 0, all_to_all: 4 * MIB, reduces: true };
const ROW: usize = 14 * KIB;

fn direct(kind: Kind, size: usize, piece: usize) -> Request {
    let (max_blocks, inbox_units, ring_units) = (132 / size, 400_000, MIB);
    let team = TeamFacts {
        size,
        is_direct: true,
        max_blocks,
        inbox_units,
        ring_units,
        ..TeamFacts::default()
    };
    Request::new(kind, piece, team)
}

fn with(mut request: Request, change: impl Fn(&mut TeamFacts)) -> Request {
    change(&mut request.team);
    request
}

fn linked(request: Request) -> Request {
    with(request, |team| (team.has_links, team.max_blocks) = (true, 132))
}

fn ordinary(request: Request) -> Request {
    Request { is_symmetric: false, mixes: true, ..request }
}

fn norm(size: usize, rows: usize) -> Request {
    Request { row: ROW, mixes: true, ..direct(Norm, size, rows * ROW) }
}

fn unmapped(kind: Kind, piece: usize, vendor: Option<CollectiveLimits>) -> Request {
    with(direct(kind, 4, piece), |team| {
        (team.is_direct, team.is_linked, team.vendor) = (false, true, vendor)
    })
}

fn name(request: Request, forced: Option<&str>) -> &'static str {
    let forced = forced.map(|name| forced_row(name).unwrap());
    plan(&request, forced).map_or("none", |row| PLAN[row].0.name)
}

#[test]
fn each_request_gets_its_algorithm() {
    let in_place = |request| Request { in_place: true, ..request };
    let by_vendor = |request| with(request, |team| team.vendor = Some(LIMITS));
    for (request, expected) in [
        (direct(Barrier, 8, 0), "barrier"),
        (with(direct(Barrier, 8, 0), |team| team.fences = true), "fenced-barrier"),
        (direct(AllReduce, 4, 0), "one-shot-push"),
        (direct(AllReduce, 4, 128 * KIB), "one-shot-push"),
        (direct(AllReduce, 4, 128 * KIB + 4), "two-shot-push"),
        (with(direct(AllReduce, 2, 129 * KIB), |team| team.inbox_units = 1024), "one-shot-pull"),
        (direct(AllReduce, 1, 64 * MIB), "two-shot-pull"),
        (direct(AllReduce, 4, MIB), "one-shot-pull"),
        (direct(AllReduce, 4, MIB + 4), "two-shot-pull"),
        (in_place(direct(AllReduce, 2, MIB)), "two-shot-pull"),
        (in_place(direct(ReduceScatter, 4, 8 * MIB)), "one-shot-pull"),
        (direct(Broadcast, 2, 512 * KIB), "one-shot-push"),
        (direct(Broadcast, 8, MIB), "one-shot-pull"),
        (direct(AllGather, 8, MIB), "one-shot-pull"),
        (ordinary(direct(AllReduce, 8, ROW)), "one-shot-push"),
        (ordinary(direct(AllReduce, 8, 16 * ROW)), "two-shot-push"),
        (ordinary(direct(AllReduce, 8, 128 * ROW)), "pipeline"),
        (ordinary(direct(AllToAll, 8, MIB)), "pipeline"),
        (linked(direct(AllReduce, 2, 2 * MIB)), "one-shot-push"),
        (linked(direct(AllReduce, 8, 2 * MIB)), "two-shot-push"),
        (linked(direct(AllReduce, 3, 2 * MIB + 4)), "two-shot-pull"),
        (linked(direct(Broadcast, 8, MIB)), "pipeline"),
        (norm(8, 1), "spread-norm"),
        (norm(2, 16), "spread-norm"),
        (norm(8, 16), "two-shot-push"),
        (norm(4, 128), "two-shot-push"),
        (norm(8, 128), "pipeline"),
        (with(norm(8, 1), |team| team.has_short_channel = true), "two-shot-push"),
        (with(norm(8, 128), |team| team.ring_units = 4 * KIB), "none"),
        (direct(AllToAllV, 8, 8), "all-to-all-v"),
        (by_vendor(direct(AllToAllV, 8, 8)), "all-to-all-v"),
        (ordinary(direct(AllToAllV, 8, 8)), "all-to-all-v"),
        (ordinary(unmapped(AllToAllV, 8, None)), "all-to-all-v-gets"),
        (by_vendor(direct(AllReduce, 8, 8)), "vendor"),
        (by_vendor(direct(AllGather, 8, 8)), "two-level"),
        (unmapped(Barrier, 0, None), "two-level"),
        (ordinary(unmapped(AllReduce, MIB, None)), "two-level"),
        (ordinary(unmapped(Norm, ROW, None)), "two-level"),
        (unmapped(Barrier, 0, Some(LIMITS)), "vendor"),
        (unmapped(AllToAll, MIB, Some(LIMITS)), "vendor"),
        (unmapped(AllToAll, MIB + 1, Some(LIMITS)), "two-level"),
        (in_place(unmapped(Broadcast, 8, Some(LIMITS))), "two-level"),
        (in_place(unmapped(AllReduce, 8, Some(LIMITS))), "vendor"),
        (unmapped(AllReduce, 8, Some(CollectiveLimits { reduces: false, ..LIMITS })), "two-level"),
        (unmapped(AllToAllV, 8, Some(LIMITS)), "all-to-all-v-gets"),
        (with(unmapped(AllToAllV, 8, None), |team| team.is_linked = false), "none"),
    ] {
        assert_eq!(name(request, None), expected, "{request:?}");
    }
}

#[test]
fn a_forced_algorithm_gets_only_what_it_can_run() {
    assert_eq!(name(direct(AllReduce, 2, 8), Some("Two_Shot_Pull")), "two-shot-pull");
    assert_eq!(name(direct(AllGather, 2, 8), Some("two-shot-pull")), "one-shot-push");
    assert_eq!(name(direct(AllGather, 2, 8 * MIB), Some("one-shot-push")), "one-shot-pull");
    assert_eq!(name(unmapped(AllReduce, 8, None), Some("one-shot-push")), "two-level");
    let message = forced_row("ring").unwrap_err().to_string();
    assert!(message.contains("ring") && message.contains("one-shot-push"), "{message}");
}

/// The kernel's template, the blocks, and how the tiles are cut.
fn launch(request: &Request, forced: Option<usize>) -> (Entry, usize, CallArgs) {
    let Method::Direct { entry, grid, .. } = PLAN[plan(request, forced).unwrap()].0.method else {
        panic!("{request:?}")
    };
    let mut args = CallArgs::zeroed();
    (entry, grid(request, &mut args).0.clamp(1, request.team.max_blocks), args)
}

fn requests() -> impl Iterator<Item = Request> {
    let sizes = [1, 2, 3, 8, 72].into_iter();
    let even = sizes.flat_map(|size| Kind::EVEN.iter().map(move |&kind| (kind, size)));
    let all = even.flat_map(|(kind, size)| {
        (0..20).map(move |step| direct(kind, size, 3_usize.pow(step) + 3))
    });
    let norms = [2, 8, 72].into_iter().flat_map(|size| [1, 9, 4000].map(|rows| norm(size, rows)));
    let on_split_team =
        |request| with(request, |team| (team.inbox_units, team.ring_units) = (58_000, MIB / 4));
    let on_small_team = |request: Request, blocks| {
        let units = if request.kind == Norm { (7_000, MIB / 16) } else { (900, 4 * KIB) };
        with(request, |team| {
            ((team.inbox_units, team.ring_units), team.max_blocks) = (units, blocks)
        })
    };
    all.chain(norms).flat_map(move |request| {
        let [one_block, many] = [1, 28].map(|blocks| on_small_team(linked(request), blocks));
        [request, linked(request), on_split_team(linked(request)), one_block, many]
    })
}

#[test]
fn members_that_choose_different_memory_get_one_protocol_and_grid() {
    let direct = |&row: &usize| matches!(PLAN[row].0.method, Method::Direct { .. });
    for forced in (0..PLAN.len()).filter(direct).map(Some).chain([None]) {
        for request in requests() {
            let seen = [(false, false), (false, true), (true, false), (true, true)].map(
                |(is_symmetric, in_place)| {
                    let (entry, blocks, args) =
                        launch(&Request { is_symmetric, in_place, mixes: true, ..request }, forced);
                    (entry, blocks, args.tile, args.share, args.split)
                },
            );
            assert!(seen.iter().all(|it| *it == seen[0]), "{forced:?} {request:?}");
        }
    }
}

#[test]
fn a_pipeline_fits_its_ring() {
    for request in requests() {
        let (_, blocks, args) = launch(&ordinary(request), forced_row("pipeline").ok());
        let shares = if args.split != 0 || request.scatters() { request.team.size } else { 1 };
        let units = RING_SLOTS * blocks * shares * args.share as usize;
        assert!(units <= request.team.ring_units, "{request:?}");
        assert!(request.team.size * (args.share as usize).pow(2) < 1 << 31, "{request:?}");
    }
}

#[test]
fn over_links_a_large_all_reduce_or_broadcast_takes_two_shots() {
    let is_large = |it: &Request| it.team.has_links && it.team.size > 2 && it.piece > MIB;
    for request in
        requests().filter(is_large).filter(|it| matches!(it.kind, AllReduce | Norm | Broadcast))
    {
        for request in [request, ordinary(request)] {
            let (.., args) = launch(&request, None);
            assert!(args.split != 0 || args.is_two_shot_pull != 0, "{request:?}");
        }
    }
}
