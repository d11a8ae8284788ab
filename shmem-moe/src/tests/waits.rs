//! The checker needs every wait that the kernels have.

use anyshmem::mock::{Checker, ReportKind};
use anyshmem::{Pe, Result};

use super::{CONFIG, Layer, compiler};
use crate::{Config, Exchange};

const SOURCE: &str = include_str!("../kernels/exchange.cu");
/// Each wait, with what takes its place, and whether mapped peers and how many tokens reach it.
const MUTANTS: [(&str, &str, bool, usize); 8] = [
    ("quiet_block();\n  }\n  const", "if (KEEPS) quiet_block(); } const", false, 1),
    (
        "signals.await(members);\n  if (step.sig",
        "if (KEEPS || !ends_sends) signals.await(members); if (step.sig",
        true,
        MANY,
    ),
    (" || !ends_sends)", " || !ends_sends) if (KEEPS || ends_sends)", true, MANY),
    ("signals.await(members);\n}", "if (KEEPS) signals.await(members); }", true, 1),
    (
        "!is_last_block((uint32_t*)&exchange.own()->senders)",
        "(KEEPS ? !is_last_block((uint32_t*)&exchange.own()->senders) : (__syncthreads(), blockIdx.x + 1 < gridDim.x))",
        true,
        3,
    ),
    (
        "signals.send(members, layout.rank, true)",
        "signals.send(members, layout.rank, KEEPS)",
        true,
        1,
    ),
    ("signals.await(members);\n    __sync", "if (KEEPS) signals.await(members); __sync", true, 1),
    ("quiet_block();\n  }\n  char*", "KEEPS ? quiet_block() : __syncthreads(); } char*", false, 1),
];
/// Too many for one kernel to signal too. The second and third mutants are the wait of `meet`, in each direction.
const MANY: usize = 170;
/// With this many experts and more, one wait is left out, so that one compilation serves for all.
const FIRST_MUTANT: usize = 100;

fn mutate(source: &mut String) {
    for (index, (wait, mutant, ..)) in MUTANTS.into_iter().enumerate() {
        assert_eq!(source.matches(wait).count(), 1, "{wait}");
        let keeps = format!("(layout.experts != {})", FIRST_MUTANT + index);
        *source = source.replace(wait, &mutant.replace("KEEPS", &keeps));
    }
}

fn rounds(pe: &Pe, experts: usize, max_tokens: usize) -> Result<()> {
    let config = Config { experts, max_tokens, ..CONFIG };
    let mut layer = Layer::over(pe, Exchange::from_edited_source(pe, pe.world(), config, mutate)?)?;
    for _ in 0..2 {
        layer.dispatch().and_then(|()| layer.combine())?;
    }
    layer.check_sums(pe)
}

#[test]
fn leaving_out_any_wait_is_reported() {
    if compiler::is_missing() {
        return;
    }
    let count = |call| SOURCE.matches(call).count();
    assert_eq!([".await(", "quiet_block("].map(count), [3, 2], "a wait has no mutant");
    for (index, (wait, _, is_mapped, tokens)) in MUTANTS.into_iter().enumerate() {
        let checker = Checker::new(2).seeds(0..if tokens == MANY { 2 } else { 16 });
        let checker = if is_mapped { checker } else { checker.without_peer_access() };
        checker.run(|pe| rounds(pe, FIRST_MUTANT - 1, tokens));
        let report =
            checker.try_run(|pe| rounds(pe, FIRST_MUTANT + index, tokens)).expect_err(wait);
        assert!(
            [Some(report.kind()), report.cause()].contains(&Some(ReportKind::Race)),
            "{wait}: {report}"
        );
    }
}

#[test]
fn answers_that_are_written_too_early_are_reported() {
    if compiler::is_missing() {
        return;
    }
    let report = Checker::new(2).try_run(|pe| {
        let mut layer = Layer::new(pe)?;
        layer.dispatch().and_then(|()| layer.combine())?;
        layer.stream.fill(&layer.exchange.answers(1)?, 0_f32)?;
        layer.stream.synchronize()
    });
    assert_eq!(report.unwrap_err().kind(), ReportKind::Race);
}
