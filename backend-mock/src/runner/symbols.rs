//! Finding a source's kernels and dynamic arrays in the compiler's output.

fn is_gap(letter: char) -> bool {
    !letter.is_ascii_alphanumeric() && letter != '_'
}

/// The `extern "C"` functions that `__global__` has marked, and that this assembly defines.
pub fn kernels_in(assembly: &str) -> impl Iterator<Item = &str> {
    let marked = assembly.lines().filter_map(|line| line.trim().strip_prefix(".protected"));
    marked
        .filter_map(|rest| rest.split_whitespace().next())
        .filter(|name| !name.starts_with("_Z") && assembly.contains(&format!("\n{name}:")))
}

/// Such as `::halo::inner`, for the kernel `name` of a source that has been preprocessed for its listing.
pub fn namespaces_of(name: &str, source: &str) -> String {
    // What each open brace adds to the path, or `None` within a type or a function.
    let mut open: Vec<Option<String>> = Vec::new();
    for statement in without_literals(source).split_inclusive(['{', '}', ';']) {
        let before_parenthesis = |part: &str| part.trim_end().rsplit(is_gap).next() == Some(name);
        if statement.split('(').any(before_parenthesis)
            && statement.contains("visibility")
            && let Some(path) = open.iter().cloned().collect()
        {
            return path;
        }
        let mut words = statement.split(is_gap).filter(|word| !word.is_empty());
        if statement.ends_with('}') {
            open.pop();
        } else if statement.ends_with('{') && words.clone().eq(["extern"]) {
            open.push(Some(String::new()));
        } else if statement.ends_with('{') {
            let is_namespace = words.any(|word| word == "namespace");
            open.push(is_namespace.then(|| words.flat_map(|word| ["::", word]).collect()));
        }
    }
    String::new()
}

/// The source without its strings, its characters, and the preprocessor's lines.
fn without_literals(source: &str) -> String {
    let mut kept = String::new();
    for line in source.lines().filter(|line| !line.starts_with('#')) {
        let mut letters = line.chars();
        while let Some(letter) = letters.next() {
            // After a digit, an apostrophe only groups digits.
            if letter != '"' && (letter != '\'' || kept.ends_with(|last| !is_gap(last))) {
                kept.push(letter);
                continue;
            }
            while let Some(inside) = letters.next().filter(|&inside| inside != letter) {
                letters.by_ref().take(usize::from(inside == '\\')).for_each(drop);
            }
        }
        kept.push(' ');
    }
    kept
}

/// The symbol of each `extern __shared__ T name[]` of a source that has been preprocessed.
pub fn dynamic_arrays_in<'a>(source: &'a str, assembly: &'a str) -> Vec<&'a str> {
    let declarations = source.split("extern").skip(1).filter_map(|rest| rest.split_once('['));
    let mut names: Vec<_> = declarations
        .filter(|(before, _)| before.contains("thread_local") && !before.contains([';', '{']))
        .filter_map(|(before, _)| before.trim_end().rsplit(is_gap).next())
        .filter(|name| !name.is_empty())
        .collect();
    // In a namespace it is mangled.
    let endings = Vec::from_iter(names.iter().map(|name| format!("{}{name}E", name.len())));
    names.extend(assembly.split(is_gap).filter(|symbol| {
        symbol.starts_with("_ZN") && endings.iter().any(|ending| symbol.ends_with(ending))
    }));
    names.sort_unstable();
    names.dedup();
    names
}
