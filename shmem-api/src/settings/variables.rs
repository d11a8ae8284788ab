//! Values as they arrive when no shell has read them: from Docker's env files, systemd units, YAML and
//! Python's `os.environ`.

use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

/// `text` without the blanks and quotes around it.
pub fn unquoted(text: &str) -> &str {
    text.trim().trim_matches(['"', '\'', '“', '”', '‘', '’']).trim()
}

/// Whether a setting's text leaves the choice to us.
pub(crate) fn is_default(text: &str) -> bool {
    ["", "auto", "default"].iter().any(|word| unquoted(text).eq_ignore_ascii_case(word))
}

/// Whether the user has chosen a value for this setting.
pub fn is_chosen(variable: &str) -> bool {
    env::var_os(variable).is_some_and(|value| !is_default(&value.to_string_lossy()))
}

/// The path that a variable names, unless it is unset or blank.
pub fn path_in(variable: &str) -> Option<PathBuf> {
    Some(expanded(Path::new(&env::var_os(variable)?))).filter(|path| path != Path::new(""))
}

/// The path that a shell would have made of `path`. If there is none, it is left for an error to show.
pub fn expanded(path: &Path) -> PathBuf {
    path.to_str().and_then(expand).unwrap_or_else(|| path.into())
}

/// Replaces a leading `~`, `$NAME` and `${NAME}`. `None` if a variable is unset, or for `~user`.
pub(crate) fn expand(text: &str) -> Option<PathBuf> {
    let (mut path, mut rest) = (OsString::new(), unquoted(text));
    if let Some(below) = rest.strip_prefix('~') {
        rest = Some(below).filter(|below| below.is_empty() || below.starts_with('/'))?;
        path.push(env::home_dir()?);
    }
    while let Some((before, after)) = rest.split_once('$') {
        let end = after.find(|c: char| !c.is_ascii_alphanumeric() && c != '_');
        let name;
        (name, rest) = match after.strip_prefix('{') {
            Some(braced) => braced.split_once('}')?,
            None => after.split_at(end.unwrap_or(after.len())),
        };
        path.push(before);
        path.push(if name.is_empty() { "$".into() } else { env::var_os(name)? });
    }
    path.push(rest);
    Some(path.into())
}
