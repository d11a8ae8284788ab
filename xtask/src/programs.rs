//! Builds the kernels that include the device header, as a backend does at run time.

use std::fs;

use anyhow::{Context, Result, bail, ensure};
use shmem_api::internal::Cache;
use shmem_api::{Error, Settings};
use shmem_gpu::internal::{Builder, Compiler, Program, source};
use shmem_moe::Source;

use crate::output::root;

/// Each source, with what its program defines. A `.txt` beside it lists its kernels by their C++ names.
const SOURCES: [(&str, &[&str]); 6] = [
    ("examples/ring.cu", &[]),
    ("examples/jacobi.cu", &["-DTHREADS=64"]),
    ("examples/moe.cu", &[]),
    ("examples/histogram.cu", &[]),
    ("shmem-conformance/src/cases/kernels.cu", &[]),
    ("shmem-conformance/src/cases/scoped_kernels.cu", &[]),
];

/// A cache that lasts as long as its folder.
pub fn empty_cache() -> Result<(tempfile::TempDir, Cache)> {
    let (folder, mut settings) = (tempfile::tempdir()?, Settings::default());
    settings.cache_dir = Some(folder.path().into());
    Ok((folder, Cache::new(&settings)))
}

fn has_symbol(image: &[u8], symbol: &str) -> bool {
    let is_symbol = |bytes: &[u8]| bytes.strip_suffix(b"\0") == Some(symbol.as_bytes());
    image.windows(symbol.len() + 1).any(is_symbol)
}

/// Builds them all, with or without the vendor's device calls. A linked image must have the vendor's
/// `symbols`, and `fatal_warnings` are the compiler's options for that.
pub fn check(
    compiler: &dyn Compiler,
    symbols: Option<&[&str]>,
    fatal_warnings: &[&str],
) -> Result<()> {
    let (_folder, cache) = empty_cache()?;
    let (builder, is_linked) = (Builder { compiler, cache: &cache }, symbols.is_some());
    let inspect = |name: &str, image: &[u8], own: &str| {
        for symbol in symbols.unwrap_or_default().iter().chain([&own]) {
            ensure!(has_symbol(image, symbol), "{name} has no {symbol}");
        }
        let route = if is_linked { "linked" } else { "plain" };
        println!("{name}: {} bytes, {route}, from {}", image.len(), compiler.identity());
        Ok(())
    };
    if is_linked {
        inspect("linked.cu", &builder.linked(&source::linked(true))?, "anyshmem_fetch_parts")?;
    }
    let mut sources = Vec::new();
    for (file, defines) in SOURCES {
        let (source, name) =
            (fs::read_to_string(root().join(file))?, file.rsplit('/').next().context("no name")?);
        let list = fs::read_to_string(root().join(file).with_extension("txt")).unwrap_or_default();
        sources.push((name, source, defines, list));
    }
    for it in
        [Source::exchange(2, 8, is_linked), Source::exchange(16, 10, is_linked), Source::groups(8)]
    {
        sources.push((it.name, it.text, &[], it.typed_kernels.join("\n")));
    }
    for (name, source, defines, list) in sources {
        let (options, kernels) =
            (&[defines, fatal_warnings].concat(), &Vec::from_iter(list.lines()));
        let program = Program { options, kernels, ..Program::plain(name, &source) };
        let (image, lowered) = builder.program(&program, is_linked)?;
        for symbol in lowered {
            ensure!(has_symbol(&image, &symbol), "{name} has no {symbol}");
        }
        inspect(name, &image, "anyshmem_context")?;
    }

    for (call, words) in
        [("typo", &["typo"][..]), ("anyshmem::atomic_or((float*)p, 1, 0)", &["a float can only"])]
    {
        let source = format!("#include <anyshmem.cuh>\n\n__global__ void k(int* p) {{ {call}; }}");
        match builder.program(&Program::plain("bad.cu", &source), is_linked) {
            Err(Error::Compile { log, .. }) => {
                let places = ["bad.cu(3)", "bad.cu:3:", "line 3 of bad.cu"];
                let has = |text: &&str| log.contains(text);
                ensure!(places.iter().any(has) && words.iter().all(has), "{call} gave:\n{log}");
            }
            other => bail!("{call} gave {:?}", other.map(|(image, _)| image.len())),
        }
    }
    Ok(())
}
