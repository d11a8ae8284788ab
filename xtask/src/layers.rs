//! A test that imports run one way between the layers of a crate.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use crate::output::root;

/// Each crate's layers, from the lowest up. A layer is one or more modules, with all that they hold, and
/// may use only itself and those before it. A module that is not listed lies above them all.
const LAYERS: &[(&str, &[&str])] = &[
    (
        "shmem-api",
        &[
            "atomic_op element error grid reduce_op vocabulary warnings",
            "platform",
            "settings",
            "reduce",
            "internal::poll internal::wait_hook",
            "backend",
            "internal",
            "watch",
            "host",
            "typed::world",
            "typed::heap",
            "typed::memory",
            "typed::team",
            "typed::stream",
            "typed::pe",
            "typed::kernel",
            "dynamic",
        ],
    ),
    (
        "shmem-gpu",
        &[
            "vendor",
            "layout hosts",
            "topology",
            "kernels",
            "device",
            "failure",
            "modules",
            "one_sided",
            "collectives",
            "messages",
            "backend",
        ],
    ),
    ("backend-mock", &["runner", "support", "fast", "check"]),
    ("backend-nvshmem", &["sys error", "cuda", "library", "compiler"]),
    (
        "backend-rocshmem",
        &["sys error", "locate", "hip", "library", "compiler", "installation", "setup"],
    ),
];

/// The code of a file, without its comments and its unit tests.
fn code(source: &str) -> String {
    let source = source.split("#[cfg(test)]\nmod tests {").next().unwrap();
    source.lines().flat_map(|line| [line.split("//").next().unwrap(), "\n"]).collect()
}

/// Reads one path, or a tree of them as in `a::{b, c::d}`, from the start of `text`.
fn read_tree(text: &mut &str, prefix: &str, paths: &mut Vec<String>) {
    *text = text.trim_start();
    let end = text.find(|letter: char| !(letter.is_alphanumeric() || "_:".contains(letter)));
    let (head, rest) = text.split_at(end.unwrap_or(text.len()));
    let path = format!("{prefix}{head}");
    *text = rest;
    if !(head.ends_with("::") && rest.starts_with('{')) {
        return paths.extend((!head.is_empty()).then_some(path));
    }
    while !text.starts_with('}') {
        *text = &text[1..];
        read_tree(text, &path, paths);
        *text = &text[text.find([',', '}']).unwrap()..];
    }
    *text = &text[1..];
}

/// The paths that follow `marker` in `code`. A macro's `$crate` is expanded elsewhere.
fn paths_after(marker: &str, code: &str) -> Vec<String> {
    let mut paths = Vec::new();
    for (at, _) in code.match_indices(marker).filter(|(at, _)| !code[..*at].ends_with(['$', ':'])) {
        let start = if marker.ends_with("::") { at } else { at + marker.len() };
        read_tree(&mut &code[start..], "", &mut paths);
    }
    paths
}

/// Each use of a higher layer, among `files` given by their modules' paths. The root's is empty.
fn violations(layers: &[&str], files: &BTreeMap<String, String>) -> Vec<String> {
    let level = |path: &str| {
        let holds = |module: &str| format!("{path}::").starts_with(&format!("{module}::"));
        layers.iter().position(|layer| layer.split(' ').any(holds)).unwrap_or(layers.len())
    };
    let at_root = paths_after("use ", &code(&files[""]));
    let mut found = Vec::new();
    for (module, source) in files {
        for path in ["crate::", "super::"].iter().flat_map(|it| paths_after(it, &code(source))) {
            let mut segments: Vec<_> = module.split("::").collect();
            for segment in path.split("::") {
                match segment {
                    "crate" => segments.clear(),
                    "super" => drop(segments.pop()),
                    name => segments.push(name),
                }
            }
            let first = segments.first().copied().unwrap_or_default();
            let exported = at_root.iter().find(|it| it.rsplit("::").next() == Some(first));
            let target = exported.map_or(segments.join("::"), |it| it.replace("crate::", ""));
            // What the root defines itself, or takes from another crate, is in no layer.
            let is_in_module = files.contains_key(target.split("::").next().unwrap());
            if is_in_module && level(&target) > level(module) {
                found.push(format!("{module} uses {target}"));
            }
        }
    }
    found
}

fn read_modules(folder: &Path, module: &str, files: &mut BTreeMap<String, String>) {
    for entry in fs::read_dir(folder).unwrap() {
        let path = entry.unwrap().path();
        let name = match path.file_stem().unwrap().to_str().unwrap() {
            "tests" => continue,
            "lib" | "mod" => module.to_owned(),
            stem => format!("{module}::{stem}").trim_start_matches(':').to_owned(),
        };
        if path.is_dir() {
            read_modules(&path, &name, files);
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            files.insert(name, fs::read_to_string(path).unwrap());
        }
    }
}

#[test]
fn imports_run_down_the_layers() {
    let mut found = Vec::new();
    for (folder, layers) in LAYERS {
        let mut files = BTreeMap::new();
        read_modules(&root().join(folder).join("src"), "", &mut files);
        for module in layers.iter().flat_map(|layer| layer.split(' ')) {
            assert!(files.contains_key(module), "{folder} has no module {module}");
        }
        found.extend(violations(layers, &files).iter().map(|it| format!("{folder}: {it}")));
    }
    assert!(found.is_empty(), "these run against the table in {}:\n{}", file!(), found.join("\n"));
}

#[test]
fn every_way_to_name_a_higher_layer_is_found() {
    let low = "use crate::{low::Own, Pod, high::{A, B as C}, Exported,};\n\
               fn f() { super::super::high::g(); } // crate::high::Comment";
    let files = [
        ("", "pub use high::Exported; use other::Pod;"),
        ("low::inner", low),
        ("high", "use crate::low;"),
    ];
    let files = files.map(|(module, source)| (module.into(), source.into())).into();
    let expected = ["A", "B", "Exported", "g"].map(|name| format!("low::inner uses high::{name}"));
    assert_eq!(violations(&["low", "high"], &files), expected);
}
