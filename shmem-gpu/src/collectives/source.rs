//! The source of the collectives' kernels.

use shmem_api::internal::PLACEMENT_WORDS;
use shmem_api::{DType, ReduceOp};

use super::algorithm::{CallArgs, Entry, Kind, Method};
use super::algorithms::{INBOX_MASK, PLAN, RING_SLOTS};
use super::exchange::{HandshakeArgs, TeamArgs};
use super::norm::{self, NormAloneArgs};
use super::operator::Operator;
use super::sizes::SizesArgs;
use super::turns::{AwaitTurnsArgs, Turn, TurnCopyArgs, WHOLE_LAUNCH};
use crate::kernels::{MAX_BLOCKS, Turns, defines};
use crate::layout::{CHANNEL_BYTES, CHANNEL_HEAD};
use crate::topology::MAX_MEMBERS;

/// Only the sums of these types have kernels of their own, because most of the world's traffic is theirs.
const FLOATS: [DType; 3] = [DType::F32, DType::F16, DType::Bf16];

/// What one kernel of a template is made for. Those of one template can work with each other.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Variant {
    Move {
        is_aligned: bool,
    },
    /// Only the one for any alignment has registers to spare for an average or a factor.
    Reduce {
        is_aligned: bool,
    },
    /// It averages and scales too, and needs aligned memory.
    Sum(DType),
    Norm {
        dtype: DType,
        is_aligned: bool,
    },
}

impl Variant {
    /// Those that an algorithm of these kinds needs.
    pub fn all(kinds: &[Kind]) -> impl Iterator<Item = Self> {
        let either = |is_aligned| {
            FLOATS
                .map(|dtype| Self::Norm { dtype, is_aligned })
                .into_iter()
                .chain([Self::Move { is_aligned }, Self::Reduce { is_aligned }])
        };
        let all = FLOATS.map(Self::Sum).into_iter().chain(either(true)).chain(either(false));
        all.filter(|variant| {
            kinds.iter().any(|&kind| match variant {
                Self::Move { .. } => {
                    !matches!(kind, Kind::ReduceScatter | Kind::AllReduce | Kind::Norm)
                }
                Self::Reduce { .. } | Self::Sum(_) => {
                    matches!(kind, Kind::ReduceScatter | Kind::AllReduce)
                }
                Self::Norm { .. } => kind == Kind::Norm,
            })
        })
    }

    #[inline]
    pub fn of(reduction: Option<(DType, ReduceOp)>, has_norm: bool, is_aligned: bool) -> Self {
        match reduction {
            None => Self::Move { is_aligned },
            Some((dtype, _)) if has_norm => Self::Norm { dtype, is_aligned },
            Some((dtype, ReduceOp::Sum | ReduceOp::Avg | ReduceOp::ScaledSum(_)))
                if is_aligned && FLOATS.contains(&dtype) =>
            {
                Self::Sum(dtype)
            }
            Some((_, ReduceOp::Avg | ReduceOp::ScaledSum(_))) => Self::Reduce { is_aligned: false },
            Some(_) => Self::Reduce { is_aligned },
        }
    }

    /// Whether common sizes of team get kernels of their own. Every 100 instructions on a thread's way cost about
    /// a tenth of a short collective's time, and one kernel for all sizes would spill its registers.
    pub fn is_tuned(self) -> bool {
        matches!(
            self,
            Self::Sum(_) | Self::Norm { dtype: DType::F16 | DType::Bf16, is_aligned: true }
        )
    }

    /// The name of its kernel after `anyshmem_`, and the call in that. It serves teams of `size`, or any.
    pub fn instance(self, template: &str, size: Option<usize>) -> (String, String) {
        let (name, arguments) = match self {
            Self::Move { is_aligned: true } => ("move".into(), "Move, Destination<true>".into()),
            Self::Move { .. } => ("move_unaligned".into(), "Move, Destination<false>".into()),
            Self::Reduce { is_aligned: true } => {
                ("reduce".into(), "AnyReduction<false>, Destination<true>".into())
            }
            Self::Reduce { .. } => {
                ("reduce_unaligned".into(), "AnyReduction<true>, Destination<false>".into())
            }
            Self::Sum(dtype) => {
                (format!("sum_{dtype}"), format!("Sum<{dtype}, true>, Destination<true>"))
            }
            Self::Norm { dtype, is_aligned: true } => {
                (format!("norm_{dtype}"), format!("Sum<{dtype}>, RmsNorm<{dtype}, true>"))
            }
            Self::Norm { dtype, .. } => (
                format!("norm_{dtype}_unaligned"),
                format!("Sum<{dtype}>, RmsNorm<{dtype}, false>"),
            ),
        };
        let among = size.map_or(String::new(), |size| format!("_among_{size}"));
        (format!("{template}_{name}{among}"), format!("{template}<{arguments}>(call)"))
    }
}

fn common() -> String {
    defines([("WHOLE_LAUNCH", WHOLE_LAUNCH)])
        + &Turns::cpp()
        + &Turn::cpp()
        + &Operator::cpp()
        + include_str!("turns.cuh")
        + include_str!("reduce.cuh")
        + include_str!("units.cuh")
        + &Kind::cpp()
}

/// The collectives of several launches. Where both modules have a kernel, the one with the device calls serves.
pub(crate) fn exchange_source(has_device_calls: bool) -> String {
    let mut source = common()
        + &defines([("HAS_DEVICE_CALLS", has_device_calls.into())])
        + &TeamArgs::cpp()
        + &HandshakeArgs::cpp()
        + include_str!("exchange.cu");
    if !has_device_calls {
        source += &(TurnCopyArgs::cpp() + &AwaitTurnsArgs::cpp() + include_str!("turns.cu"));
        source += &(norm::source() + &NormAloneArgs::cpp() + include_str!("norm.cu"));
    }
    source.extend(PLAN.iter().filter_map(|(algorithm, _)| match algorithm.method {
        Method::Exchange { source, .. } => Some(source(has_device_calls)),
        Method::Direct { .. } => None,
    }));
    source
}

/// The collectives over peer pointers: the name and source of each module. They are many, so that they compile
/// side by side, and the plan's last rows come first because they take longest.
pub(crate) fn direct_sources(prelude: &str, tuned_sizes: &[usize]) -> Vec<(String, String)> {
    let constants = [
        ("MAX_MEMBERS", MAX_MEMBERS),
        ("MAX_BLOCKS", MAX_BLOCKS),
        ("CHANNEL_BYTES", CHANNEL_BYTES),
        ("CHANNEL_HEAD", CHANNEL_HEAD),
        ("PLACEMENT_WORDS", PLACEMENT_WORDS as usize),
        ("INBOX_MASK", INBOX_MASK),
        ("RING_SLOTS", RING_SLOTS),
    ];
    let start = common()
        + &norm::source()
        + &defines(constants)
        + &CallArgs::cpp()
        + &SizesArgs::cpp()
        + include_str!("handshake.cuh")
        + include_str!("zero_copy.cuh")
        + include_str!("shares.cuh");
    assert!(tuned_sizes.iter().all(|size| size.is_power_of_two()), "their sums cannot divide");
    let sizes = || [None].into_iter().chain(tuned_sizes.iter().copied().map(Some));
    let mut modules = Vec::<(String, String)>::new();
    for (algorithm, _) in PLAN.iter().rev() {
        let Method::Direct { sources, entry, max_threads, .. } = algorithm.method else { continue };
        let mut add = |name, size: Option<usize>, kernel: &str| {
            let size = defines([("TEAM_SIZE", size.unwrap_or(0))]);
            let source = [prelude, &size, &start, &sources.concat(), kernel].concat();
            // Algorithms can share their kernels.
            if modules.iter().all(|(_, other)| *other != source) {
                modules.push((name, source));
            }
        };
        match entry {
            Entry::Kernel(name) => add(name.into(), None, ""),
            Entry::Template(template) => {
                for variant in Variant::all(algorithm.kinds) {
                    for size in sizes().filter(|size| size.is_none() || variant.is_tuned()) {
                        let (name, call) = variant.instance(template, size);
                        let kernel = format!(
                            "#undef THREADS\n#define THREADS {max_threads}\nKERNEL({name}, Call, call) {{ {call}; }}\n"
                        );
                        add(name, size, &kernel);
                    }
                }
            }
        }
    }
    modules
}
