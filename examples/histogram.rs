//! Counts the words of a file by remote atomics on a hash table that is spread over the PEs.
//!
//! Words are Unicode's, in any case and script: "Müller" and "don't" are one each, and so is each
//! Chinese character. The file is UTF-8, or UTF-16 with a byte-order mark. It is read a line at a time,
//! so it can be of any size.
//!
//! ```sh
//! cargo run --release --example histogram -- LICENSE-APACHE
//! ```

use std::cmp::Reverse;
use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, ErrorKind};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyshmem::{Error, Grid, Pe, Pod, ReduceOp, Result, Shmem, Zeroable};
use clap::{Parser, value_parser};
use encoding_rs_io::DecodeReaderBytesBuilder;
use unicode_normalization::UnicodeNormalization;
use unicode_segmentation::UnicodeSegmentation;

const THREADS: usize = 64;

#[derive(Parser)]
#[command(about = "Counts a file's words by remote atomics, checks every count, and times it")]
struct Args {
    /// The file, which every PE must be able to read
    file: PathBuf,
    /// Distinct words that each PE has room for [default: 1048576, or 1024 under the checker]
    #[arg(long, value_parser = value_parser!(u32).range(1..))]
    slots: Option<u32>,
    /// Bytes of words that a PE takes at a time [default: 1048576, or 1024 under the checker]
    #[arg(long, value_parser = value_parser!(u32).range(1..1 << 30))]
    chunk: Option<u32>,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[bytemuck(crate = "anyshmem::bytemuck")]
#[repr(C)]
struct Slot {
    hash: u64,
    count: u64,
}

fn main() -> Result<()> {
    let args = Args::parse();
    anyshmem::run(|pe| histogram(pe, &args))
}

fn histogram(pe: &Pe<impl Shmem>, args: &Args) -> Result<()> {
    let default = if pe.backend_name() == "check" { 1 << 10 } else { 1 << 20 };
    let [slots, chunk] = [args.slots, args.chunk].map(|size| size.unwrap_or(default) as usize);
    let name = args.file.display();
    let unreadable = |why| Error::other(format!("cannot read {name}: {why}"));
    let mut words = words_of(&args.file).map_err(unreadable)?.peekable();

    // SAFETY: the source is ours.
    let module = unsafe { pe.compile("histogram.cu", include_str!("histogram.cu"), &[]) }?;
    let (kernel, stream) = (module.kernel("count_words")?, pe.stream()?);
    let (table, is_full) = (pe.alloc::<Slot>(slots)?, pe.alloc::<u32>(1)?);

    // Every PE's host counts the whole file, as the reference. The chunks go to the PEs in turn.
    let (mut reference, mut time) = (HashMap::<String, u64>::new(), Duration::ZERO);
    for owner in (0..pe.n_pes()).cycle() {
        let mut bytes = Vec::new();
        while let Some(word) = words.next_if(|_| bytes.len() < chunk) {
            let word = word.map_err(unreadable)?;
            bytes.extend(word.bytes().chain([0]));
            *reference.entry(word).or_default() += 1;
        }
        if bytes.is_empty() {
            break;
        } else if owner != pe.rank() {
            continue;
        }
        let (text, len, start) = (pe.alloc_local::<u8>(bytes.len())?, bytes.len(), Instant::now());
        pe.write(&text, &bytes)?;
        let grid = Grid::new(len.div_ceil(16 * THREADS), THREADS);
        // SAFETY: these are the kernel's parameters, and the text ends in a zero.
        unsafe { stream.launch(&kernel, grid, &[&text, &len, &table, &slots, &is_full]) }?;
        stream.synchronize()?;
        time += start.elapsed();
    }
    stream.barrier(pe.world())?;
    stream.all_reduce(pe.world(), &is_full, &is_full, ReduceOp::Max)?;
    stream.synchronize()?;
    if pe.to_vec(&is_full)? != [0] {
        return Err(Error::other(format!(
            "{name} has too many distinct words; raise --slots from {slots}"
        )));
    }

    // Each PE checks its own part of the table. Together they must have every word.
    let by_hash: HashMap<_, _> =
        reference.iter().map(|entry| (hash_word(entry.0), entry)).collect();
    let mut distinct = [0_u64];
    for Slot { hash, count } in pe.to_vec(&table)?.iter().filter(|slot| slot.hash != 0) {
        let expected = by_hash.get(hash);
        if expected.is_none_or(|(_, expected)| *expected != count) {
            return Err(Error::other(format!("the table has a count of {count} for {expected:?}")));
        }
        distinct[0] += 1;
    }
    pe.all_reduce(pe.world(), &mut distinct, ReduceOp::Sum)?;
    if distinct != [reference.len() as u64] {
        return Err(Error::other(format!(
            "the table has {} words, not {}",
            distinct[0],
            reference.len()
        )));
    }

    if pe.rank() == 0 {
        let mut counts = Vec::from_iter(reference);
        counts.sort_unstable_by(|a, b| (Reverse(a.1), &a.0).cmp(&(Reverse(b.1), &b.0)));
        let words: u64 = counts.iter().map(|(_, count)| count).sum();
        println!(
            "{}, {} PEs: the counts of {words} words ({} distinct) are correct, and PE 0's kernels \
             take {time:.1?}; the commonest are {:?}",
            pe.backend_name(),
            pe.n_pes(),
            counts.len(),
            &counts[..counts.len().min(3)]
        );
    }
    Ok(())
}

fn hash_word(word: &str) -> u64 {
    let mix = |hash: u64, byte| {
        let hash = (hash ^ u64::from(byte)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        hash ^ hash >> 29
    };
    word.bytes().fold(0, mix).max(1)
}

fn words_of(path: &Path) -> io::Result<impl Iterator<Item = io::Result<String>>> {
    // Asked first, because opening a pipe can block, and the PEs would each get a part of it.
    if !fs::metadata(path)?.is_file() {
        return Err(io::Error::other("it is not a file; copy it into one"));
    }
    let file = File::open(path)?;
    let text = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(file);
    Ok(BufReader::new(text).lines().zip(1_u64..).flat_map(|(line, number)| match line {
        Ok(line) if !line.contains('\0') => words_in(&line).into_iter().map(Ok).collect(),
        Err(error) if error.kind() != ErrorKind::InvalidData => vec![Err(error)],
        _ => vec![Err(io::Error::other(format!(
            "line {number} is not UTF-8, or has a zero byte; if the file is Windows-1252, or UTF-16 \
             with no byte-order mark, convert it, as with `iconv -f WINDOWS-1252 -t UTF-8`"
        )))],
    }))
}

/// Spellings that look alike become equal. Numbers are no words.
fn words_in(line: &str) -> Vec<String> {
    const SOFT_HYPHEN: char = '\u{ad}';
    let line = line.nfkc().filter(|&c| c != SOFT_HYPHEN).collect::<String>().replace('’', "'");
    let words = line.unicode_words().filter(|word| word.contains(char::is_alphabetic));
    words.map(|word| word.trim_matches('_').to_lowercase()).collect()
}

#[cfg(all(test, feature = "mock"))]
#[path = "tests/histogram.rs"]
mod tests;
