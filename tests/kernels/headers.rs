//! The vendors' and the standard's headers, and a program's own.

use std::fs;

use anyshmem::{Grid, Pe, bf16, f16, run_with};

use crate::{ENGINES, assert_has, compiler, kernel, launch, settings};

const SOURCE: (&str, &str) = ("headers.cu", include_str!("headers.cu"));

#[test]
fn narrow_floats_and_the_standard_library_calculate() {
    if compiler::is_missing() {
        return;
    }
    for engine in ENGINES {
        let found = run_with(&settings(engine, 1), |pe| {
            let (passed, stream) = (pe.alloc::<u32>(1)?, pe.stream()?);
            launch(&stream, &kernel(pe, SOURCE, "calculate")?, Grid::new(1, 1), &[&passed])?;
            stream.synchronize().and_then(|()| pe.to_vec(&passed))
        });
        assert_eq!(found, Ok(vec![vec![1]]), "on {engine}");
    }
}

#[test]
fn both_halves_round_at_and_beside_every_tie_as_in_rust() {
    if compiler::is_missing() {
        return;
    }
    let around = (0..1_u32 << 20).flat_map(|top| [top << 12, (top << 12) + 1]).map(f32::from_bits);
    let values = Vec::from_iter(around.filter(|value| !value.is_nan()));
    let check = |pe: &Pe| {
        let (len, stream) = (values.len(), pe.stream()?);
        let (halves, brains) = (pe.alloc::<f16>(len)?, pe.alloc::<bf16>(len)?);
        let (given, widened) = (pe.alloc_from(&values)?, pe.alloc::<[f32; 2]>(len)?);
        let narrow = kernel(pe, SOURCE, "narrow")?;
        launch(&stream, &narrow, Grid::new(1, 1), &[&given, &halves, &brains, &widened, &len])?;
        stream.synchronize()?;
        let (halves, brains) = (pe.to_vec(&halves)?, pe.to_vec(&brains)?);
        for (at, (&value, wide)) in values.iter().zip(pe.to_vec(&widened)?).enumerate() {
            let (half, brain) = (f16::from_f32(value), bf16::from_f32(value));
            let found = (halves[at].to_bits(), brains[at].to_bits(), wide);
            assert_eq!(found, (half.to_bits(), brain.to_bits(), [half.into(), brain.into()]));
        }
        Ok(())
    };
    run_with(&settings("mock", 1), check).unwrap();
}

#[test]
fn a_report_names_the_header_that_has_the_line() {
    const HEADER: &str = "\n\n\
        __device__ void send(int* cell, int pe) { anyshmem::put_value(cell, 1, pe); }\n\
        __device__ void store(int* cell) { *cell = 2; }";
    const MAIN: &str = "#include <anyshmem.cuh>\n#include \"mine.cuh\"\n\
        extern \"C\" __global__ void k(int* cell, int pe) { anyshmem::my_pe() ? store(cell) : send(cell, pe); }";
    if compiler::is_missing() {
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("mine.cuh"), HEADER).unwrap();
    let option = format!("-I{}", folder.path().display());
    let report = |engine, target: i32| {
        let ended = run_with(&settings(engine, 2), |pe| {
            // SAFETY: the source is ours.
            let kernel = unsafe { pe.compile("main.cu", MAIN, &[&option]) }?.kernel("k")?;
            let (cell, stream) = (pe.alloc::<i32>(1)?, pe.stream()?);
            launch(&stream, &kernel, Grid::new(1, 1), &[&cell, &target])?;
            stream.synchronize()
        });
        ended.unwrap_err()
    };
    assert_has(report("check", 1), ["mine.cuh:3", "void send(", "mine.cuh:4", "*cell = 2"]);
    for engine in ENGINES {
        assert_has(report(engine, 2), ["there is no rank 2", "mine.cuh:3"]);
    }
}
