//! What PEs tell whoever runs the suite. It travels outside the world, which a case may end.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use shmem_api::{Error, Result};

/// A pipe takes this much in one piece, whatever else is written to it.
const LONGEST_TEXT: usize = 3000;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Status {
    Started,
    Passed,
    /// Passed, if another PE had the expected error itself.
    Bystander,
    Skipped,
    Failed,
    /// Failed, because another PE did.
    Collateral,
}

impl Status {
    const ALL: [Self; 6] = [
        Self::Started,
        Self::Passed,
        Self::Bystander,
        Self::Skipped,
        Self::Failed,
        Self::Collateral,
    ];
}

/// One PE's news of one case. It prints as one line of under 4 KiB, and parses from that.
#[derive(Clone, Debug, PartialEq)]
pub struct Record {
    pub(crate) case: String,
    pub(crate) rank: usize,
    pub(crate) n_pes: usize,
    pub(crate) status: Status,
    pub(crate) time: Duration,
    pub(crate) text: String,
}

impl Record {
    /// The same news as the whole verdict, for a PE whose peers' records cannot reach it. Nothing then
    /// checks that a failure which it only heard of was the expected one.
    #[must_use]
    pub fn alone(self) -> Self {
        let status = if self.status == Status::Bystander { Status::Passed } else { self.status };
        Self { rank: 0, n_pes: 1, status, ..self }
    }
}

impl fmt::Display for Record {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { case, rank, n_pes, status, time, text } = self;
        let text = String::from_utf8_lossy(&text.as_bytes()[..text.len().min(LONGEST_TEXT)]);
        let (micros, text) = (time.as_micros(), text.replace('\n', "\t"));
        write!(f, "{case} {rank} {n_pes} {status:?} {micros} {text}")
    }
}

impl FromStr for Record {
    type Err = Error;

    fn from_str(line: &str) -> Result<Self> {
        let mut fields = line.splitn(6, ' ');
        let mut parse = || {
            Some(Self {
                case: fields.next()?.into(),
                rank: fields.next()?.parse().ok()?,
                n_pes: fields.next()?.parse().ok()?,
                status: fields.next().and_then(|name| {
                    Status::ALL.into_iter().find(|status| format!("{status:?}") == name)
                })?,
                time: Duration::from_micros(fields.next()?.parse().ok()?),
                text: fields.next()?.replace('\t', "\n"),
            })
        };
        parse().ok_or_else(|| Error::other(format!("{line:?} is not a record of the suite")))
    }
}
