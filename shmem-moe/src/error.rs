//! Why a call was refused.

use shmem_api::{DType, Error};

use crate::Config;

/// A bad argument. It comes inside [`Error::Other`], where [`Refusal::of`] finds it.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's message shows what its fields mean")]
pub enum Refusal {
    /// A size is zero, or past its limit.
    #[error(
        "PE {pe} asked for an exchange whose {what} is {found}, but that must be from 1 to {most}"
    )]
    Size { pe: usize, what: &'static str, found: usize, most: usize },

    /// Members asked for different exchanges.
    #[error("the members of a team must ask for the same exchange, but PE {} has {:?} and PE {} has {:?}", pes[0], configs[0], pes[1], configs[1])]
    Configs { pes: [usize; 2], configs: Box<[Config; 2]> },

    /// Members named different teams.
    #[error(
        "PE {pe} has PE {member} in the team of its exchange, but that one has another team; pass each PE's part of one split"
    )]
    Teams { pe: usize, member: usize },

    /// A dispatch has more than [`Config::max_tokens`].
    #[error(
        "a dispatch has {tokens} tokens, but the exchange has room for {max_tokens}; send them in several rounds, or raise max_tokens"
    )]
    TooManyTokens { tokens: usize, max_tokens: usize },

    /// A dispatch has more payloads than [`Exchange::MOST_PAYLOADS`](crate::Exchange::MOST_PAYLOADS).
    #[error("a dispatch has {found} payloads, but can have {most}; join some of them")]
    TooManyPayloads { found: usize, most: usize },

    /// A token's payloads, or its answer, have more than [`Config::token_bytes`].
    #[error(
        "a token's {what} would take {bytes} bytes, but the exchange has room for {token_bytes}; raise token_bytes"
    )]
    TooLarge { what: &'static str, bytes: usize, token_bytes: usize },

    /// Memory is not the rows that the call needs.
    #[error("{what} has {found} elements, but must have {expected}")]
    Length { what: String, found: usize, expected: String },

    /// The halves of a combine differ in their type.
    #[error("out holds {found}, but the answers that were sent hold {expected}; use one type")]
    ElementType { found: DType, expected: DType },

    /// An argument lies where the call also writes or reads.
    #[error("{what} overlaps {other}; give it memory of its own")]
    Overlap { what: String, other: &'static str },

    /// A call needs one that has not been made.
    #[error("{call} needs {needed} before it")]
    Order { call: &'static str, needed: &'static str },
}

impl Refusal {
    /// The refusal inside an error, if it is one.
    pub fn of(error: &Error) -> Option<&Self> {
        match error {
            Error::Other(other) => other.downcast_ref(),
            _ => None,
        }
    }
}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        Self::other(refusal)
    }
}
