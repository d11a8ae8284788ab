mod common;

use common::*;
use tempfile::NamedTempFile;

use super::{Args, histogram, words_of};

/// The file lives as long as the first.
fn on_file(bytes: &[u8], flags: &str) -> (NamedTempFile, Args) {
    let file = NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    let args = Args { file: file.path().into(), ..args(&format!("unused {flags}")) };
    (file, args)
}

fn words(bytes: &[u8]) -> std::io::Result<Vec<String>> {
    words_of(&on_file(bytes, "").1.file)?.collect()
}

const TEXT: &str = "Müller, MU\u{308}L\u{ad}LER don’t\r\n_Don't_\u{a0}1984 ﬁne Привет";

fn utf16(text: &str, bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
    text.encode_utf16().flat_map(bytes).collect()
}

#[test]
fn words_are_those_that_a_reader_sees_in_utf8_and_utf16() {
    let marked = format!("\u{feff}{TEXT}");
    let wide = [u16::to_le_bytes, u16::to_be_bytes].map(|order| utf16(&marked, order));
    for bytes in [TEXT.as_bytes(), marked.as_bytes(), &wide[0], &wide[1]] {
        assert_eq!(words(bytes).unwrap(), ["müller", "müller", "don't", "don't", "fine", "привет"]);
    }
}

#[test]
fn other_encodings_are_refused_by_line() {
    for (bytes, line) in [(&b"fine\nM\xfcller"[..], 2), (&utf16("plain", u16::to_le_bytes), 1)] {
        let error = words(bytes).unwrap_err().to_string();
        assert!(error.starts_with(&format!("line {line} is not UTF-8")), "{error}");
    }
}

#[test]
fn empty_files_and_words_longer_than_a_chunk_are_counted() {
    if compiler::is_missing() {
        return;
    }
    let text = format!("One word, one WORD; {} and {TEXT}", "long".repeat(40));
    for text in ["", &text] {
        let (_file, args) = on_file(text.as_bytes(), "--slots 512 --chunk 10");
        passes_on_both_engines(|pe| histogram(pe, &args));
    }
}

#[test]
fn a_large_file_is_counted_in_chunks() {
    if compiler::is_missing() {
        return;
    }
    let mut random = fastrand::Rng::with_seed(1);
    let text: String = (0..300_000)
        .map(|_| random.choice("abcdefgü \n".chars().collect::<Vec<_>>()).unwrap())
        .collect();
    let (_file, args) = on_file(text.as_bytes(), "--slots 65536 --chunk 50000");
    anyshmem::run_with(&settings("mock", 2), |pe| histogram(pe, &args)).unwrap();
    let (_file, args) = on_file(&include_bytes!("../../LICENSE-APACHE").repeat(3), "--chunk 4096");
    anyshmem::run_with(&settings("check", 2), |pe| histogram(pe, &args)).unwrap();
}

#[test]
fn a_full_table_and_a_missing_file_are_explained() {
    if compiler::is_missing() {
        return;
    }
    let (file, args) = on_file(b"a b c d e", "--slots 2");
    let error = || anyshmem::run_with(&settings("mock", 2), |pe| histogram(pe, &args)).unwrap_err();
    assert!(error().to_string().contains("raise --slots from 2"));
    drop(file);
    assert!(error().to_string().contains("cannot read"));
}
