//! Where our PTX must have its fences.

use std::path::Path;

use anyhow::Result;
use shmem_gpu::internal::{Builder, Built, Compiler, Program, VendorCalls, source};

use crate::audit::conclude;
use crate::audit::ptx::Rule::{self, Guarded, Sequence};
use crate::audit::ptx::{self, Step};
use crate::nvrtc::{Nvrtc, Target};

const FENCE: Step = Step("system fence", &["membar.sys", "fence.sc.sys", "fence.acq_rel.sys"]);
const BARRIER: Step = Step("barrier", &["bar.sync", "bar.red"]);
const PREVIOUS_KERNEL: Step = Step("wait for the last kernel", &["griddepcontrol.wait"]);
const FLAG: Step = Step("flag", &["st.relaxed.sys"]);
const RELEASE: Step = Step("release", &["st.release.sys"]);
const ACQUIRE: Step = Step("acquire", &["ld.acquire.sys"]);
const PUT: Step = Step("put", &["st.volatile", "anyshmem_vendor_put_value"]);
const QUIET: Step = Step("vendor's quiet", &["anyshmem_vendor_quiet"]);
const VENDOR_ACQUIRE: Step = Step("vendor's acquire", &["anyshmem_vendor_acquire"]);
const UPDATE: Step = Step(
    "signal or atomic",
    &["atom.sys", "atom.global.sys", "anyshmem_vendor_signal", "anyshmem_vendor_atomic"],
);
const FENCED_UPDATES: Rule = Guarded { guard: FENCE, step: UPDATE };

const BASIC: &[(&str, Rule)] = &[
    ("anyshmem_fence", Sequence(&[FENCE])),
    ("anyshmem_update", FENCED_UPDATES),
    ("anyshmem_update", Sequence(&[BARRIER, FENCE, UPDATE])),
    ("anyshmem_wait", Sequence(&[ACQUIRE])),
    ("anyshmem_handshake", Sequence(&[FLAG, ACQUIRE])),
    ("anyshmem_two_level", Sequence(&[BARRIER, FENCE, FLAG, ACQUIRE])),
    ("anyshmem_messages", Sequence(&[ACQUIRE, BARRIER, RELEASE])),
];
/// For the modules with these names. The other types' kernels are of the same templates.
const DIRECT: &[(&str, &[(&str, Rule)])] = &[
    (
        "fenced_barrier",
        &[("anyshmem_fenced_barrier", Sequence(&[PREVIOUS_KERNEL, FENCE, BARRIER, FLAG, ACQUIRE]))],
    ),
    ("pull_move", &[("anyshmem_pull_move", PULLS)]),
    ("pull_sum_f32", &[("anyshmem_pull_sum_f32", PULLS)]),
    ("pull_sum_f32_among_4", &[("anyshmem_pull_sum_f32_among_4", PULLS)]),
    ("pull_norm_f32", &[("anyshmem_pull_norm_f32", PULLS)]),
    ("all_to_all_v", &[("anyshmem_all_to_all_v", OFFERS_COUNTS), ("anyshmem_all_to_all_v", PULLS)]),
    // Bytes on the side are the only data that a push vouches for.
    (
        "two_shot_push_sum_f32",
        &[("anyshmem_two_shot_push_sum_f32", Sequence(&[PREVIOUS_KERNEL, PUT, FENCE, FLAG]))],
    ),
];
const PULLS: Rule = Sequence(&[PREVIOUS_KERNEL, ACQUIRE, BARRIER, RELEASE, ACQUIRE]);
const OFFERS_COUNTS: Rule = Sequence(&[PREVIOUS_KERNEL, BARRIER, FENCE, FLAG, ACQUIRE]);
const LINKED: &[(&str, Rule)] = &[
    ("anyshmem_atomic", FENCED_UPDATES),
    ("anyshmem_acquire", Sequence(&[VENDOR_ACQUIRE])),
    ("anyshmem_linked_messages", Guarded { guard: FENCE, step: PUT }),
    ("anyshmem_handshake", Sequence(&[PUT, ACQUIRE, VENDOR_ACQUIRE])),
    ("anyshmem_two_level", Guarded { guard: FENCE, step: PUT }),
    ("anyshmem_two_level", Sequence(&[QUIET, BARRIER, FENCE, PUT, ACQUIRE, VENDOR_ACQUIRE])),
    ("anyshmem_relay_parts", Sequence(&[BARRIER, FENCE, PUT, ACQUIRE])),
];
/// For the kernels of `fences.cu`, linked or not.
const HEADER: &[(&str, Rule)] = &[
    ("signals", FENCED_UPDATES),
    ("puts_and_signals", FENCED_UPDATES),
    ("fetches", FENCED_UPDATES),
    ("fetches", Sequence(&[UPDATE, FENCE])),
    ("syncs", FENCED_UPDATES),
    ("counts", Sequence(&[Step("barrier", &["bar.sync"]), Step("count", &["atom.acq_rel.gpu"])])),
    ("waits", Sequence(&[ACQUIRE])),
    ("fences", Sequence(&[UPDATE, FENCE, PUT])),
    ("quiets", Sequence(&[UPDATE, FENCE, PUT])),
];
const LINKED_HEADER: &[(&str, Rule)] = &[
    ("waits", Sequence(&[ACQUIRE, VENDOR_ACQUIRE])),
    ("fences", Guarded { guard: QUIET, step: PUT }),
    ("quiets", Guarded { guard: QUIET, step: PUT }),
];

/// Stops before linking, where the vendor's calls still have their names.
struct Unlinked(Nvrtc);

impl Compiler for Unlinked {
    fn identity(&self) -> String {
        self.0.identity()
    }

    fn build(&self, program: &Program) -> shmem_api::Result<Built> {
        self.0.build(&Program { link: None, options: &["-rdc=true"], ..*program })
    }

    fn vendor_calls(&self) -> shmem_api::Result<VendorCalls> {
        Ok(VendorCalls { identity: "unlinked".into(), definitions: String::new() })
    }
}

pub fn audit(nvrtc: &Path) -> Result<()> {
    // SAFETY: the file comes from a pinned NVRTC wheel.
    let compiler = &Unlinked(unsafe { Nvrtc::open(nvrtc, Target::Ptx(90)) }?);
    let (_folder, cache) = crate::programs::empty_cache()?;
    let builder = Builder { compiler, cache: &cache };
    let probes = Program::plain("fences.cu", include_str!("fences.cu"));
    let header = |is_linked| builder.program(&probes, is_linked).map(|(image, _)| image);
    let direct = source::unlinked(&[4], false).into_iter().filter_map(|(name, source)| {
        let &(name, rules) = DIRECT.iter().find(|(audited, _)| *audited == name)?;
        Some(compiler.0.compile(name, &source).map(|image| (name, image, rules)))
    });
    let direct = direct.collect::<shmem_api::Result<Vec<_>>>()?;
    anyhow::ensure!(direct.len() == DIRECT.len(), "an audited module is gone");

    let (mut faults, mut count) = (Vec::new(), 0);
    for (name, image, rules) in [
        ("basic", compiler.0.compile("basic.cu", &source::basic(false))?, BASIC),
        ("linked", builder.linked(&source::linked(false))?, LINKED),
        ("plain header", header(false)?, HEADER),
        ("linked header", header(true)?, HEADER),
        ("linked header", header(true)?, LINKED_HEADER),
    ]
    .into_iter()
    .chain(direct)
    {
        let found = ptx::faults(&String::from_utf8(image)?, rules);
        faults.extend(found.iter().map(|fault| format!("{name}: {fault}")));
        count += rules.len();
    }
    println!("the PTX keeps {} of {count} rules for its fences", count - faults.len());
    conclude(&faults)
}
