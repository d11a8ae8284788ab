//! Cutting a job on one machine into hosts that do not map each other's memory.

use std::fmt;
use std::ops::Range;
use std::str::FromStr;

use super::{Settings, count};
use crate::{Error, Result};

pub(super) const NAME: &str = "SHMEM_PRETEND_HOSTS";

/// The hosts that a job pretends to run on. Each has consecutive ranks.
///
/// ```
/// use anyshmem::mock::Checker;
///
/// let hosts = Checker::new(3).pretend_hosts([1, 2]).run(|pe| Ok(pe.node().members().to_vec()));
/// assert_eq!(hosts, [vec![0], vec![1, 2], vec![1, 2]]);
/// ```
#[derive(Clone, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum PretendHosts {
    /// This many. If the PEs do not divide evenly, the first hosts have one more.
    Count(usize),
    /// One for each of these numbers of PEs.
    Sizes(Vec<usize>),
}

impl PretendHosts {
    pub(super) fn is_valid(&self) -> bool {
        match self {
            Self::Count(hosts) => *hosts > 0,
            Self::Sizes(sizes) => !sizes.is_empty() && !sizes.contains(&0),
        }
    }

    /// The PEs of `rank`'s host, unless the hosts do not fit the world.
    fn around(&self, rank: usize, n_pes: usize) -> Option<Range<usize>> {
        let sizes = match self {
            &Self::Count(hosts) if (1..=n_pes).contains(&hosts) => {
                (0..hosts).map(|host| n_pes / hosts + usize::from(host < n_pes % hosts)).collect()
            }
            Self::Count(_) => return None,
            Self::Sizes(sizes) => sizes.clone(),
        };
        sizes
            .iter()
            .try_fold(0, |sum: usize, &size| sum.checked_add(size))
            .filter(|&sum| sum == n_pes)?;
        let mut hosts =
            sizes.iter().scan(0, |end, size| Some(std::mem::replace(end, *end + size)..*end));
        Some(hosts.find(|host| host.contains(&rank)).unwrap_or(rank..rank + 1))
    }
}

impl From<usize> for PretendHosts {
    fn from(hosts: usize) -> Self {
        Self::Count(hosts)
    }
}

impl<const N: usize> From<[usize; N]> for PretendHosts {
    fn from(sizes: [usize; N]) -> Self {
        Self::Sizes(sizes.into())
    }
}

/// Reads `2`, or sizes such as `3+5` or `3,5`.
impl FromStr for PretendHosts {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let numbers = text.split(['+', ',']).map(|part| count(part.trim()));
        let hosts = match numbers.collect::<Option<Vec<_>>>().as_deref() {
            Some(&[hosts]) => Some(Self::Count(hosts)),
            sizes => sizes.map(|sizes| Self::Sizes(sizes.into())),
        };
        hosts.filter(Self::is_valid).ok_or_else(|| Error::Setting {
            name: NAME,
            value: text.into(),
            expected: "a number of hosts, or each one's PEs, such as 3+5".into(),
        })
    }
}

impl fmt::Display for PretendHosts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Count(hosts) => hosts.fmt(f),
            Self::Sizes(sizes) => {
                Vec::from_iter(sizes.iter().map(usize::to_string)).join("+").fmt(f)
            }
        }
    }
}

impl fmt::Debug for PretendHosts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// What the settings let one PE take for its neighbours.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Neighbourhood {
    /// Only these can count as on its host.
    pub host: Range<usize>,
    /// A backend maps only these. It is always among them.
    pub mapped: Range<usize>,
}

impl Settings {
    /// For a backend: what [`peer_access`](Self::peer_access) and [`pretend_hosts`](Self::pretend_hosts) leave a PE.
    ///
    /// # Errors
    /// [`Error::Setting`] if the hosts do not fit a world of `n_pes`.
    pub fn neighbourhood(&self, rank: usize, n_pes: usize) -> Result<Neighbourhood> {
        let host = self.pretend_hosts.around(rank, n_pes).ok_or_else(|| Error::Setting {
            name: NAME,
            value: self.pretend_hosts.to_string(),
            expected: format!(
                "at most {n_pes} hosts, or sizes that add up to the job's {n_pes} PEs"
            ),
        })?;
        let mapped = if self.peer_access { host.clone() } else { rank..rank + 1 };
        Ok(Neighbourhood { host, mapped })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hosts(text: &str, n_pes: usize) -> Result<Vec<Range<usize>>> {
        let settings = Settings { pretend_hosts: text.parse()?, ..Settings::default() };
        let all = (0..n_pes).map(|rank| Ok(settings.neighbourhood(rank, n_pes)?.host));
        all.collect::<Result<Vec<_>>>().map(|mut all| {
            all.dedup();
            all
        })
    }

    #[test]
    fn hosts_take_consecutive_ranks() {
        assert_eq!(hosts("2", 8), Ok(vec![0..4, 4..8]));
        assert_eq!(hosts("3", 8), Ok(vec![0..3, 3..6, 6..8]));
        for text in ["1+5+2", " 1, 5, 2"] {
            assert_eq!(hosts(text, 8), Ok(vec![0..1, 1..6, 6..8]));
        }
    }

    #[test]
    fn hosts_that_do_not_fit_are_refused() {
        for text in ["0", "9", "4+3", "8+0", "4+", "two", "18446744073709551615+9"] {
            assert!(matches!(hosts(text, 8), Err(Error::Setting { name: NAME, .. })), "{text}");
        }
    }
}
