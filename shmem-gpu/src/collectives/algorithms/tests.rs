use super::*;
use crate::collectives::Kind::{self, *};
use crate::vendor::CollectiveLimits;

const LIMITS: CollectiveLimits =
    CollectiveLimits { all_gather: 0, all_to_all: 4 * MIB, reduces: true };

fn direct(kind: Kind, size: usize, piece: usize) -> Request {
    Request {
        kind,
        piece,
        in_place: false,
        size,
        is_direct: true,
        scratch: 8 * MIB,
        fences: false,
        is_linked: false,
        vendor: None,
    }
}

fn unmapped(kind: Kind, piece: usize, vendor: Option<CollectiveLimits>) -> Request {
    Request { is_direct: false, is_linked: true, vendor, ..direct(kind, 4, piece) }
}

fn name(request: Request, forced: Option<&str>) -> &'static str {
    let forced = forced.map(|name| forced_row(name).unwrap());
    plan(&request, forced).map_or("none", |row| PLAN[row].0.name)
}

#[test]
fn each_request_gets_its_algorithm() {
    let in_place = |request| Request { in_place: true, ..request };
    for (request, expected) in [
        (direct(Barrier, 8, 0), "barrier"),
        (Request { fences: true, ..direct(Barrier, 8, 0) }, "fenced-barrier"),
        (direct(AllReduce, 4, 0), "one-shot-push"),
        (direct(AllReduce, 4, 64 * KIB), "one-shot-push"),
        (direct(AllReduce, 4, 64 * KIB + 4), "one-shot-pull"),
        (Request { scratch: MIB, ..direct(AllReduce, 2, 129 * KIB) }, "one-shot-pull"),
        (direct(AllReduce, 1, MIB), "one-shot-pull"),
        (direct(AllReduce, 4, MIB), "one-shot-pull"),
        (direct(AllReduce, 4, MIB + 4), "two-shot-pull"),
        (in_place(direct(AllReduce, 4, 128 * KIB)), "two-shot-pull"),
        (in_place(direct(ReduceScatter, 4, 8 * MIB)), "one-shot-pull"),
        (direct(Broadcast, 2, 192 * KIB), "one-shot-push"),
        (direct(AllGather, 8, MIB), "one-shot-pull"),
        (direct(AllToAllV, 8, 8), "all-to-all-v"),
        (Request { vendor: Some(LIMITS), ..direct(AllToAllV, 8, 8) }, "all-to-all-v"),
        (Request { vendor: Some(LIMITS), ..direct(AllReduce, 8, 8) }, "vendor"),
        (Request { vendor: Some(LIMITS), ..direct(AllGather, 8, 8) }, "puts"),
        (unmapped(Barrier, 0, None), "puts"),
        (unmapped(Barrier, 0, Some(LIMITS)), "vendor"),
        (unmapped(AllToAll, MIB, Some(LIMITS)), "vendor"),
        (unmapped(AllToAll, MIB + 1, Some(LIMITS)), "puts"),
        (in_place(unmapped(Broadcast, 8, Some(LIMITS))), "puts"),
        (in_place(unmapped(AllReduce, 8, Some(LIMITS))), "vendor"),
        (unmapped(AllReduce, 8, Some(CollectiveLimits { reduces: false, ..LIMITS })), "puts"),
        (unmapped(AllToAllV, 8, Some(LIMITS)), "all-to-all-v-gets"),
        (Request { is_linked: false, ..unmapped(AllToAllV, 8, None) }, "none"),
    ] {
        assert_eq!(name(request, None), expected, "{request:?}");
    }
}

#[test]
fn a_forced_algorithm_gets_only_what_it_can_run() {
    assert_eq!(name(direct(AllReduce, 2, 8), Some("Two_Shot_Pull")), "two-shot-pull");
    assert_eq!(name(direct(AllGather, 2, 8), Some("two-shot-pull")), "one-shot-push");
    assert_eq!(name(direct(AllGather, 2, 8 * MIB), Some("one-shot-push")), "one-shot-pull");
    assert_eq!(name(unmapped(AllReduce, 8, None), Some("one-shot-push")), "puts");
    let message = forced_row("ring").unwrap_err().to_string();
    assert!(message.contains("ring") && message.contains("one-shot-push"), "{message}");
}
