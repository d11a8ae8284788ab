//! The audit of a code object for gfx90a, gfx942 or gfx950.

use anyhow::{Context, Result, ensure};

use super::{Flow, Function};

/// With more, two blocks of 512 threads do not fit on a multiprocessor.
const MOST_REGISTERS: usize = 128;

/// Gives the faults in the outputs of `llvm-objdump -d --symbolize-operands` and `llvm-readelf --notes`.
pub fn faults(listing: &str, notes: &str) -> Result<Vec<String>> {
    let mut faults = resource_faults(notes)?;
    let functions = parse(listing);
    let mut count = |what: &str, is_place: fn(&str) -> bool, find: fn(&Function) -> usize| {
        let places: usize = functions.iter().map(|function| function.all(is_place).len()).sum();
        let found: Vec<_> = functions.iter().map(|it| (find(it), it.name)).collect();
        if let Some((_, first)) = found.iter().find(|(count, _)| *count > 0) {
            let total: usize = found.iter().map(|(count, _)| count).sum();
            faults.push(format!("{total} of {places} {what}, first in {first}"));
        }
        places
    };
    let write_backs = count("write-backs lack their wait", is_write_back, unawaited_write_backs);
    count("barriers publish stores that may be in flight", is_barrier, early_barriers);
    count("cache invalidations belong to a poll", is_invalidation, acquiring_loads);
    let queries = functions.iter().filter(|function| function.name.starts_with("__ockl_get_"));
    faults.extend(queries.map(|it| format!("{} is a call, which waits for every load", it.name)));
    // Any SHMEM call that orders anything can report a failure, which is a release.
    let only_computes = !listing.contains("fail") && listing.contains("s_endpgm");
    ensure!(write_backs > 0 || only_computes, "the listing has no write-back, so it was misread");
    Ok(faults)
}

fn resource_faults(notes: &str) -> Result<Vec<String>> {
    let mut faults = Vec::new();
    // A kernel's keys are sorted, and this is the first.
    let kernels: Vec<_> = notes.split("- .agpr_count:").skip(1).collect();
    ensure!(!kernels.is_empty(), "the notes have no kernel");
    for kernel in kernels {
        let value = |key: &str| {
            let value = kernel.lines().find_map(|line| line.trim().strip_prefix(key));
            value.map(str::trim).with_context(|| format!("a kernel's notes lack {key}"))
        };
        let name = value(".symbol:")?.trim_end_matches(".kd");
        let (scratch, registers) = (value(".private_segment_fixed_size:")?, value(".vgpr_count:")?);
        if scratch != "0" {
            faults.push(format!("{name} has {scratch} bytes of scratch a thread"));
        }
        if registers.parse::<usize>()? > MOST_REGISTERS {
            faults.push(format!("{name} has {registers} vector registers"));
        }
        if name.contains("rocshmem") {
            faults.push(format!("{name} is the vendor's own kernel"));
        }
    }
    Ok(faults)
}

fn parse(listing: &str) -> Vec<Function<'_>> {
    let mut functions: Vec<Function> = Vec::new();
    for line in listing.lines() {
        let symbol = line.strip_suffix(">:").and_then(|line| Some(line.split_once('<')?.1));
        match (symbol, functions.last_mut()) {
            (Some(label), Some(function)) if label.starts_with('L') => function.label_next(label),
            (Some(name), _) => functions.push(Function { name, ..Function::default() }),
            (None, Some(function)) if line.starts_with('\t') => {
                let text = line.split("//").next().unwrap_or(line).trim();
                let (name, operands) = text.split_once(' ').unwrap_or((text, ""));
                let jumps_to = name.contains("branch").then_some(operands);
                let goes_on = !matches!(name, "s_branch" | "s_endpgm" | "s_setpc_b64");
                function.instructions.push((text, Flow { jumps_to, goes_on }));
            }
            _ => {}
        }
    }
    functions
}

fn is_access(text: &str, kinds: &[&str]) -> bool {
    let kind = text.strip_prefix("global_").or(text.strip_prefix("flat_"));
    kind.is_some_and(|kind| kinds.iter().any(|wanted| kind.starts_with(wanted)))
}

fn is_store(text: &str) -> bool {
    is_access(text, &["store", "atomic"])
}

/// A called function begins and ends with a wait.
fn is_wait(text: &str) -> bool {
    text.starts_with("s_waitcnt") && text.contains("vmcnt(0)") || text.starts_with("s_swappc")
}

fn is_write_back(text: &str) -> bool {
    text.starts_with("buffer_wbl2")
}

fn is_invalidation(text: &str) -> bool {
    text.starts_with("buffer_inv")
}

fn is_barrier(text: &str) -> bool {
    text == "s_barrier"
}

/// Those that a store, a barrier or the end can follow with no wait between.
fn unawaited_write_backs(function: &Function) -> usize {
    let overtakes = |text: &str| is_store(text) || is_barrier(text) || text == "s_endpgm";
    let is_unawaited = |&at: &usize| {
        let before_wait = function.reach(&[at], |at| is_wait(function.text(at)));
        before_wait.into_iter().any(|at| overtakes(function.text(at)))
    };
    function.all(is_write_back).into_iter().filter(is_unawaited).count()
}

/// Those that a wave can enter with a store in flight, and that are the last before a write-back.
fn early_barriers(function: &Function) -> usize {
    let in_flight = function.reach(&function.all(is_store), |at| is_wait(function.text(at)));
    let is_sound = |at| is_barrier(function.text(at)) && !in_flight.contains(&at);
    let publishes = |&at: &usize| {
        function.reach(&[at], is_sound).into_iter().any(|at| is_write_back(function.text(at)))
    };
    let early = function.all(is_barrier).into_iter().filter(|at| in_flight.contains(at));
    early.filter(publishes).count()
}

/// Loads that are followed at once by a wait and an invalidation.
fn acquiring_loads(function: &Function) -> usize {
    // This conformance kernel asks for them, by `load_acquire`.
    if function.name.contains("own_flags") {
        return 0;
    }
    let is_acquire = |window: &&[(&str, Flow)]| {
        is_access(window[0].0, &["load"]) && is_wait(window[1].0) && is_invalidation(window[2].0)
    };
    function.instructions.windows(3).filter(is_acquire).count()
}

#[cfg(test)]
mod tests {
    use super::*;

    const STORE: &str = "global_store_dword v0, v1, s[0:1]";
    const WAIT: &str = "s_waitcnt vmcnt(0)";
    const WRITE_BACK: &str = "buffer_wbl2 sc0 sc1";

    fn audit(code: &[&str], scratch: usize, registers: usize) -> Vec<String> {
        let line = |text: &&str| match text.ends_with(':') {
            true => format!("0010 {text}\n"),
            false => format!("\t{text}  // 0010: BF8A0000\n"),
        };
        let listing: String = ["<k>:"].iter().chain(code).chain(&["s_endpgm"]).map(line).collect();
        let notes = format!(
            "- .agpr_count: 0\n.private_segment_fixed_size: {scratch}\n.symbol: k.kd\n.vgpr_count: {registers}"
        );
        faults(&listing, &notes).unwrap()
    }

    #[test]
    fn a_wait_must_be_on_every_path() {
        let sound = [STORE, WAIT, "s_barrier", WRITE_BACK, WAIT, STORE];
        assert_eq!(audit(&sound, 0, 128), [""; 0]);
        let skipped = [WRITE_BACK, "s_cbranch_execz L0", WAIT, "<L0>:", STORE];
        assert_eq!(audit(&skipped, 0, 8), ["1 of 1 write-backs lack their wait, first in k"]);
    }

    #[test]
    fn only_the_barrier_before_a_release_must_wait() {
        let early = [STORE, "s_waitcnt lgkmcnt(0)", "s_barrier", WRITE_BACK, WAIT];
        assert!(audit(&early, 0, 8)[0].starts_with("1 of 1 barriers"));
        assert_eq!(
            audit(&[STORE, "s_barrier", WAIT, "s_barrier", WRITE_BACK, WAIT], 0, 8),
            [""; 0]
        );
    }

    #[test]
    fn slow_code_is_a_fault() {
        let poll = ["global_load_dword v0, v1, s[0:1] sc0 sc1", WAIT, "buffer_inv sc0 sc1"];
        assert_eq!(
            audit(&[&poll[..], &[WRITE_BACK, WAIT, "<__ockl_get_local_size>:"]].concat(), 16, 129),
            [
                "k has 16 bytes of scratch a thread",
                "k has 129 vector registers",
                "1 of 1 cache invalidations belong to a poll, first in k",
                "__ockl_get_local_size is a call, which waits for every load"
            ]
        );
    }
}
