//! The source of the collectives' kernels.

use shmem_api::DType;

use super::algorithm::{CallArgs, Kind, Method};
use super::algorithms::PLAN;
use super::exchange::{AnnounceArgs, HandshakeArgs};
use super::turns::{AwaitTurnsArgs, Turn, TurnCopyArgs, WHOLE_LAUNCH};
use crate::kernels::{MAX_BLOCKS, Turns, defines};
use crate::layout::CHANNEL_BYTES;
use crate::topology::MAX_MEMBERS;

/// The types whose sums have kernels of their own, because most of the world's traffic is theirs.
pub(super) const TUNED_SUMS: [DType; 3] = [DType::F32, DType::F16, DType::Bf16];

/// The name of each kernel that is made from a reducing `template`, and the call in it: one for each of
/// [`DType::ALL`], then one for each of [`TUNED_SUMS`].
pub(super) fn instances(template: &str) -> impl Iterator<Item = (String, String)> {
    let any = DType::ALL.iter().map(move |dtype| {
        (format!("{template}_{dtype}"), format!("{template}<{dtype}, false>(call, call.op)"))
    });
    any.chain(TUNED_SUMS.map(|dtype| {
        (format!("{template}_sum_{dtype}"), format!("{template}<{dtype}, true>(call, OP_SUM)"))
    }))
}

fn common() -> String {
    defines([("WHOLE_LAUNCH", WHOLE_LAUNCH)])
        + &Turns::cpp()
        + &Turn::cpp()
        + include_str!("turns.cuh")
        + include_str!("reduce.cuh")
}

fn exchanges(linked: bool) -> String {
    let sources = PLAN.iter().filter_map(|(algorithm, _)| match algorithm.method {
        Method::Exchange { source, is_linked, .. } => (is_linked == linked).then(source),
        Method::Direct { .. } => None,
    });
    sources.collect()
}

/// What every job needs.
pub(crate) fn basic_source() -> String {
    common()
        + &TurnCopyArgs::cpp()
        + &AwaitTurnsArgs::cpp()
        + include_str!("turns.cu")
        + &HandshakeArgs::cpp()
        + include_str!("exchange.cu")
        + &exchanges(false)
}

/// What makes the vendor's device calls.
pub(crate) fn linked_source() -> String {
    AnnounceArgs::cpp() + include_str!("exchange_linked.cu") + &exchanges(true)
}

/// The collectives over peer pointers.
pub(crate) fn direct_source() -> String {
    let limits = [
        ("MAX_MEMBERS", MAX_MEMBERS),
        ("MAX_BLOCKS", MAX_BLOCKS),
        ("CHANNEL_BYTES", CHANNEL_BYTES),
    ];
    let mut all = common()
        + &defines(limits)
        + &Kind::cpp()
        + &CallArgs::cpp()
        + include_str!("handshake.cuh")
        + include_str!("tiles.cuh");
    for (algorithm, _) in PLAN {
        let Method::Direct { source, reduces, .. } = algorithm.method else { continue };
        let kernels = (reduces.into_iter().flat_map(instances))
            .map(|(name, call)| format!("KERNEL anyshmem_{name}(const Call call) {{ {call}; }}\n"));
        // Algorithms can share a source and its kernels.
        for part in [source.into()].into_iter().chain(kernels) {
            if !all.contains(&part) {
                all += &part;
            }
        }
    }
    all
}
