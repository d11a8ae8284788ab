//! Reads a launcher's variables.

use std::ffi::OsString;
use std::path::PathBuf;

use shmem_api::Result;
use shmem_api::internal::variables::unquoted;

use super::launch_error;

#[derive(Clone, Copy)]
pub(super) struct Environment<'a>(pub &'a dyn Fn(&str) -> Option<OsString>);

impl Environment<'_> {
    /// The unquoted value, unless it is blank.
    pub fn text(self, name: &str) -> Option<String> {
        Some(unquoted(&self.0(name)?.to_string_lossy()).to_owned()).filter(|text| !text.is_empty())
    }

    pub fn path(self, name: &str) -> Option<PathBuf> {
        self.text(name).and(self.0(name)).map(PathBuf::from)
    }

    pub fn has(self, name: &str) -> bool {
        self.text(name).is_some()
    }

    pub fn number(self, name: &str) -> Result<Option<usize>> {
        let refuse = |text| launch_error(format!("{name}={text:?} is not a whole number"));
        self.text(name).map(|text| text.parse().map_err(|_| refuse(text))).transpose()
    }

    /// `A=1, B=2`, for those of `names` that are set.
    pub fn show(self, names: &[&str]) -> String {
        let set = names.iter().filter_map(|name| Some(format!("{name}={}", self.text(name)?)));
        set.collect::<Vec<_>>().join(", ")
    }

    /// A rank and the size that it must lie below. Both are set, or neither.
    pub fn pair(self, [rank, size]: [&str; 2]) -> Result<Option<(usize, usize)>> {
        let shown = self.show(&[rank, size]);
        let incomplete =
            |absent| format!("{shown} is set but {absent} is not; set both or neither");
        Err(launch_error(match (self.number(rank)?, self.number(size)?) {
            (None, None) => return Ok(None),
            (Some(rank), Some(size)) if rank < size => return Ok(Some((rank, size))),
            (Some(_), Some(_)) => format!("{shown}: {rank} must be below {size}"),
            (Some(_), None) => incomplete(size),
            (None, Some(_)) => incomplete(rank),
        }))
    }
}
