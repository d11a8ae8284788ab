//! What `anyshmem bench` prints. No test depends on a time.

use crate::{anyshmem, complete, temp};

fn bench(args: &str) -> (Option<i32>, String, String) {
    let temp = temp();
    complete(&mut anyshmem(&format!("bench {args}"), &temp), &temp)
}

/// The operation and size of each row.
#[track_caller]
fn rows(args: &str) -> Vec<String> {
    let (code, stdout, stderr) = bench(&format!("--csv {args}"));
    assert_eq!((code, stdout.lines().next()), (Some(0), Some("op,bytes,ns")), "{stderr}");
    let row = |line: &str| {
        let (row, nanoseconds) = line.rsplit_once(',').unwrap();
        assert!(nanoseconds.parse::<f64>().unwrap() > 0.0, "{line}");
        row.to_owned()
    };
    stdout.lines().skip(1).map(row).collect()
}

const ON_ANY_MEMORY: &str = "copy all_reduce_f32 all_reduce_bf16 all_reduce_rms_norm all_to_all \
    all_gather reduce_scatter broadcast";

#[test]
fn every_operation_has_a_row_and_all_but_allocation_replay() {
    let words = ["put_quiet,8", "get,8", "fetch_add,8", "pingpong_rtt,8", "barrier_all,0"];
    let bulk =
        ["put_bw"].into_iter().chain(ON_ANY_MEMORY.split(' ')).map(|op| format!("{op},4096"));
    let mut expected: Vec<_> = words.map(String::from).into_iter().chain(bulk).collect();
    assert_eq!(rows("--sizes 4K --graph"), expected);
    expected.push("alloc_free,4096".into());
    assert_eq!(rows("--sizes 4K"), expected);
}

#[test]
fn ordinary_memory_has_a_row_for_each_operation_that_takes_it() {
    let expected: Vec<_> = ON_ANY_MEMORY.split(' ').map(|op| format!("{op},4096")).collect();
    assert_eq!(rows("--sizes 4K --ordinary --algorithm auto"), expected);
}

#[test]
fn sizes_are_cut_to_whole_parts() {
    let norm = rows("-n 3 --ops all_reduce_rms_norm --sizes 8,32K");
    assert_eq!(norm, ["all_reduce_rms_norm,8", "all_reduce_rms_norm,28672"]);
    assert_eq!(rows("-n 3 --ops all_to_all --sizes 8,64"), ["all_to_all,60"]);
}

#[test]
fn the_table_and_the_plot_show_each_operation() {
    let folder = temp();
    let plot = folder.path().join("times.svg");
    let (code, table, _) =
        bench(&format!("--ops copy,broadcast --sizes 8,1K --plot {}", plot.display()));
    assert!(code == Some(0) && table.starts_with("mock, 2 PEs, direct calls\n"), "{table}");
    assert_eq!(table.lines().filter(|line| line.starts_with("broadcast ")).count(), 2, "{table}");
    let plot = std::fs::read_to_string(plot).unwrap();
    assert!(plot.starts_with("<svg") && plot.contains("copy") && plot.contains("broadcast"));
}

#[test]
fn a_reader_that_leaves_is_no_failure_and_the_plot_is_still_whole() {
    let (temp, folder) = (temp(), temp());
    let plot = folder.path().join("times.svg");
    for args in [String::new(), format!("--plot {}", plot.display())] {
        let args = format!("bench --csv --ops copy,broadcast --sizes 8,1K {args}");
        let (_, writer) = std::io::pipe().unwrap();
        let (code, _, stderr) = complete(anyshmem(&args, &temp).stdout(writer), &temp);
        assert_eq!((code, stderr.as_str()), (Some(0), ""), "{args}");
    }
    assert!(std::fs::read_to_string(plot).unwrap().contains("broadcast"));
}

#[test]
fn a_run_that_would_measure_nothing_fails_and_says_why() {
    for (args, why) in [
        ("-n 1 --ops pingpong_rtt", "it needs 2 PEs"),
        ("-n 3 --ops all_to_all --sizes 8", "less than 4 bytes"),
        ("--ordinary --ops put_bw", "it takes no ordinary memory"),
        ("--algorithm one-shot-push", "only a GPU can be made to use one-shot-push"),
        ("--backend check", "simulates time"),
        ("--sizes 7", "a multiple of 8"),
    ] {
        let (code, _, stderr) = bench(args);
        assert!(code != Some(0) && stderr.contains(why), "{args}: {stderr}");
    }
}
