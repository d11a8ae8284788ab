//! The snapshot of the public API: a file for each library, with a line for each item.
//!
//! It names types by their public paths and sorts its lines, so moving code does not change it.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::output::{root, update};

const LIBRARIES: [&str; 10] = [
    "anyshmem",
    "shmem-api",
    "shmem-backend-mock",
    "shmem-backend-nvshmem",
    "shmem-backend-openshmem",
    "shmem-backend-rocshmem",
    "shmem-conformance",
    "shmem-gpu",
    "shmem-moe",
    "shmem-platform",
];

/// Traits that the compiler implements and programs cannot name. They differ between its releases.
const UNSTABLE_TRAITS: [&str; 3] = ["Freeze", "StructuralPartialEq", "UnsafeUnpin"];

/// Brings the snapshot up to date, or with `check` fails if it is not.
pub fn snapshot(check: bool) -> Result<()> {
    // Rustdoc's JSON is unstable. Cargo would rebuild everything if it saw the variable that allows it.
    let (target, folder) = (root().join("target"), tempfile::tempdir()?);
    let rustdoc = folder.path().join("rustdoc");
    fs::write(&rustdoc, "#!/bin/sh\nRUSTC_BOOTSTRAP=1 exec rustdoc \"$@\"\n")?;
    fs::set_permissions(&rustdoc, Permissions::from_mode(0o700))?;
    let status = Command::new(env!("CARGO"))
        .current_dir(root())
        .args(["doc", "--quiet", "--locked", "--lib", "--no-deps", "--all-features"])
        .args(LIBRARIES.iter().flat_map(|library| ["--package", library]))
        .env("CARGO_TARGET_DIR", &target)
        .env("RUSTDOC", &rustdoc)
        .env("RUSTDOCFLAGS", "-Z unstable-options --output-format json")
        .status()?;
    ensure!(status.success(), "rustdoc failed");

    // Rustdoc names another crate's type by the module that defines it, which is mostly private.
    let (mut shortest, mut libraries) = (BTreeMap::<_, String>::new(), Vec::new());
    for library in LIBRARIES {
        let json = target.join(format!("doc/{}.json", library.replace('-', "_")));
        let api = public_api::Builder::from_rustdoc_json(&json)
            .omit_blanket_impls(true)
            .build()
            .context("the public-api crate cannot read this Rust's rustdoc; update it")?;
        let types = our_types(&serde_json::from_slice(&fs::read(json)?)?);
        for item in api.items() {
            let line = item.to_string();
            if let Some(defined) = types.get(&item.id().0.to_string())
                && let Some(public) = line.split(ends_path).find(|word| word.contains("::"))
            {
                let known = shortest.entry(defined.clone()).or_insert_with(|| public.into());
                if (public.len(), public) < (known.len(), known) {
                    *known = public.into();
                }
            }
        }
        libraries.push((library, api, types));
    }

    for (library, api, types) in libraries {
        let own = format!("{}::", library.replace('-', "_"));
        let rename = |defined: &String| match shortest.get(defined) {
            Some(_) if defined.starts_with(&own) => None,
            Some(public) => Some(public.clone()),
            None => {
                let (library, name) = (defined.split_once("::")?.0, defined.rsplit_once("::")?.1);
                Some(format!("{library}::_::{name}"))
            }
        };
        let names = types.into_values().filter_map(|it| Some((it.clone(), rename(&it)?))).collect();
        let is_stable = |line: &String| {
            !UNSTABLE_TRAITS.iter().any(|name| line.contains(&format!("marker::{name} for")))
        };
        let lines = api.items().map(|item| renamed(&format!("{item}\n"), &names));
        let lines: BTreeSet<_> = lines.filter(is_stable).collect();
        update(&format!("api/{library}.txt"), &String::from_iter(lines), check, "api")?;
    }
    Ok(())
}

/// Where each of the workspace's types and traits that `rustdoc` mentions is defined, by its id there.
fn our_types(rustdoc: &Value) -> BTreeMap<String, String> {
    let defined = |(id, item): (&String, &Value)| {
        let path: Vec<_> = item["path"].as_array()?.iter().filter_map(Value::as_str).collect();
        let is_type = ["struct", "enum", "trait", "type_alias"].contains(&item["kind"].as_str()?);
        let is_ours = LIBRARIES.contains(&&*path.first()?.replace('_', "-"));
        (is_type && is_ours).then(|| (id.clone(), path.join("::")))
    };
    rustdoc["paths"].as_object().into_iter().flatten().filter_map(defined).collect()
}

fn ends_path(letter: char) -> bool {
    !(letter.is_alphanumeric() || "_:".contains(letter))
}

/// Replaces each of `names` in `line`, also where a member's name follows it.
fn renamed(line: &str, names: &BTreeMap<String, String>) -> String {
    let rename = |word: &str| {
        let mut ends = word.match_indices(|letter| letter == ':' || ends_path(letter));
        ends.find_map(|(end, _)| Some(names.get(&word[..end])?.clone() + &word[end..]))
            .unwrap_or_else(|| word.into())
    };
    line.split_inclusive(ends_path).map(rename).collect()
}

#[test]
fn only_whole_paths_are_renamed() {
    let names = [("a::private::Pe".into(), "a::Pe".into())].into();
    let line = "fn a::private::Pe::f(&a::private::Pe<T>, a::private::PeTeam) -> a::private::Pe\n";
    assert_eq!(renamed(line, &names), "fn a::Pe::f(&a::Pe<T>, a::private::PeTeam) -> a::Pe\n");
}
