//! The compiler, its absence, and the cache.

use std::process::Command;
use std::{env, fs};

use anyshmem::{Error, Grid, Operation, Pe, Result, Settings, Support, run_with};

use crate::{ENGINES, assert_has, compiler, kernel, launch, settings};

const STORE: &str = "extern \"C\" __global__ void store(int* cell) { *cell = VALUE; }";

/// What the kernel `store` of this source writes.
fn stored(settings: &Settings, source: &str, options: &[&str]) -> Result<i32> {
    let program = |pe: &Pe| {
        // SAFETY: the source is ours.
        let kernel = unsafe { pe.compile("store.cu", source, options) }?.kernel("store")?;
        let (cell, stream) = (pe.alloc::<i32>(1)?, pe.stream()?);
        launch(&stream, &kernel, Grid::new(1, 1), &[&cell])?;
        stream.synchronize()?;
        Ok(pe.to_vec(&cell)?[0])
    };
    Ok(run_with(settings, program)?[0])
}

#[test]
fn with_no_compiler_kernels_are_missing_and_the_error_has_the_fix() {
    const EXPECTED: &str = "ANYSHMEM_TEST_EXPECTED";
    if let Ok(expected) = env::var(EXPECTED) {
        for engine in ENGINES {
            let program = |pe: &Pe| {
                Ok((pe.supports(Operation::Kernel), kernel(pe, ("k.cu", ""), "k").unwrap_err()))
            };
            let (support, error) = run_with(&settings(engine, 1), program).unwrap().remove(0);
            assert_eq!(support, Support::Missing);
            assert!(matches!(error, Error::Unsupported { .. }), "{error}");
            assert_has(error, [&expected]);
        }
        return;
    }
    let empty = tempfile::tempdir().unwrap();
    for (cxx, expected) in
        [("", "`apt install g++`"), ("absent++", "CXX=\"absent++\" does not run")]
    {
        let mut again = Command::new(env::current_exe().unwrap());
        again.arg("with_no_compiler").env("PATH", empty.path()).env("CXX", cxx);
        let output = again.env(EXPECTED, expected).output().unwrap();
        assert_has(String::from_utf8_lossy(&output.stdout), ["ok. 1 passed"]);
    }
}

#[test]
fn a_gpus_module_is_refused() {
    for engine in ENGINES {
        // SAFETY: the mock loads no image.
        let program = |pe: &Pe| Ok(unsafe { pe.load_module(b"cubin") }.unwrap_err());
        let error = run_with(&settings(engine, 1), program).unwrap().remove(0);
        assert!(matches!(error, Error::Unsupported { .. }), "{error}");
        assert_has(error, ["`Pe::compile`"]);
    }
}

#[test]
fn the_cache_keeps_options_apart_and_never_hides_an_edited_header() {
    if compiler::is_missing() {
        return;
    }
    let (folder, mut settings) = (tempfile::tempdir().unwrap(), settings("mock", 1));
    settings.cache_dir = Some(folder.path().into());
    let entries = || {
        let files = fs::read_dir(folder.path().join("kernels")).unwrap().map(Result::unwrap);
        let entries = files.filter(|file| file.path().extension().is_none());
        Vec::from_iter(entries.map(|file| file.metadata().unwrap().modified().unwrap()))
    };
    assert_eq!(stored(&settings, STORE, &["-DVALUE=1"]), Ok(1));
    assert_eq!(stored(&settings, STORE, &["-DVALUE=2"]), Ok(2));
    let written = entries();
    assert_eq!(stored(&settings, STORE, &["-DVALUE=1"]), Ok(1));
    assert_eq!((written.len(), &written), (2, &entries()));

    let source = format!("#include \"value.h\"\n{STORE}");
    for value in [3, 4, 3] {
        fs::write(folder.path().join("value.h"), format!("#define VALUE {value}")).unwrap();
        let option = format!("-I{}", folder.path().display());
        assert_eq!(stored(&settings, &source, &[&option]), Ok(value));
    }
    assert_eq!(entries().len(), 4);
}

#[test]
fn what_cannot_be_built_is_explained() {
    if compiler::is_missing() {
        return;
    }
    let with_ptx = |ptx| {
        format!("#define VALUE [] {{ int x = 0; asm volatile({ptx}); return x; }}()\n{STORE}")
    };
    for (source, words) in [
        (format!("\n\n{STORE}"), &["store.cu:3:", "VALUE"][..]),
        (format!("int absent();\n#define VALUE absent()\n{STORE}"), &["undefined", "absent()"]),
        (format!("#include <cub/cub.cuh>\n{STORE}"), &["no CUB", "`inclusive_scan`"]),
        (with_ptx("\"membar.sys;\""), &["inline PTX", "`__threadfence_system`"]),
        (with_ptx("\"ld.acquire.u32 %0, [%1];\" : \"=r\"(x) : \"l\"(&x)"), &["inline PTX"]),
        (
            format!("#include <nvshmemx.h>\n#define VALUE nvshmemx_tile_put(cell)\n{STORE}"),
            &["nvshmemx_tile_put", "only the vendors' device calls"],
        ),
    ] {
        let error = stored(&settings("mock", 1), &source, &[]).unwrap_err();
        assert!(matches!(error, Error::Compile { .. }), "{error}");
        assert_has(error, words);
    }
}

#[test]
fn unless_they_are_listed_only_extern_c_kernels_can_be_looked_up() {
    if compiler::is_missing() {
        return;
    }
    let source = "extern \"C\" {\n__global__ void declared();\n__device__ void helper() {}\n\
                  __global__ void sync() {}\n}\n__global__ void mangled() {}";
    let names = ["sync", "declared", "helper", "mangled", "malloc", "anyshmem_run"];
    let program = |pe: &Pe| Ok(names.map(|name| kernel(pe, ("k.cu", source), name).is_ok()));
    let found = run_with(&settings("mock", 1), program).unwrap();
    assert_eq!(found, [[true, false, false, false, false, false]]);
}
