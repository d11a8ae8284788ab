//! Warps of both sizes, on both engines.

use anyshmem::{Grid, KernelArg, Pe, Result, run_with};

use crate::{ENGINES, assert_has, compiler, launch, marked_lines, settings};

const SOURCE: (&str, &str) = ("warps.cu", include_str!("warps.cu"));
const SIZES: [&[&str]; 2] = [&[], &["-DANYSHMEM_WARP_SIZE=64"]];

/// How many of the 128 threads of each block came to the end of the kernel.
fn passed(pe: &Pe, options: &[&str], name: &str, blocks: usize) -> Result<u32> {
    // SAFETY: the source is ours.
    let kernel = unsafe { pe.compile(SOURCE.0, SOURCE.1, options) }?.kernel(name)?;
    let (passed, word, stream) = (pe.alloc::<u32>(1)?, pe.signal()?, pe.stream()?);
    let arguments: [&dyn KernelArg; 2] = [&passed, &word];
    let count = 1 + usize::from(name == "wait_in_one_lane");
    launch(&stream, &kernel, Grid::new_3d([blocks, 1, 1], [16, 8, 1]), &arguments[..count])?;
    stream.synchronize()?;
    Ok(pe.to_vec(&passed)?[0])
}

#[test]
fn lanes_shuffle_vote_and_form_groups() {
    if compiler::is_missing() {
        return;
    }
    for (engine, options) in ENGINES.into_iter().flat_map(|it| SIZES.map(|size| (it, size))) {
        let program = |pe: &Pe| {
            for name in ["shuffle", "vote", "part_and_meet", "in_groups"] {
                assert_eq!(passed(pe, options, name, 2)?, 256, "{name}");
            }
            passed(pe, options, "wait_in_one_lane", 1)
        };
        let found = run_with(&settings(engine, 2), program);
        assert_eq!(found, Ok(vec![128; 2]), "on {engine} with {options:?}");
    }
}

#[test]
fn lanes_that_disagree_fail_the_world_at_their_line() {
    if compiler::is_missing() {
        return;
    }
    for name in ["skip_a_shuffle", "disagree_on_a_mask", "leave_out_the_caller"] {
        for engine in ENGINES {
            let error = run_with(&settings(engine, 1), |pe| passed(pe, &[], name, 1)).unwrap_err();
            assert_has(error, ["lanes disagree", &marked_lines(SOURCE, name)[0]]);
        }
    }
}
