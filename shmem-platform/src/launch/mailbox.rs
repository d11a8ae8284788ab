//! One mailbox per waiting rank, and what a place must offer to hold them.
//!
//! Only one process can win each step of a mailbox's state. Names hold a random number, so an answer
//! reaches only the call that it was meant for.

use std::hash::{BuildHasher, RandomState};
use std::{fmt, io};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    /// Made by its owner.
    New,
    /// Rank 0 wants to know whether the owner is alive.
    Asked,
    /// The owner is.
    Alive,
    /// Somebody is writing an answer into it.
    Claimed,
    /// The owner can read it.
    Answered,
}

impl State {
    pub const ALL: [Self; 5] = [Self::New, Self::Asked, Self::Alive, Self::Claimed, Self::Answered];

    /// Reads what `Debug` writes.
    pub fn parse(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|state| format!("{state:?}") == name)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Mailbox {
    pub rank: usize,
    pub n_pes: usize,
    nonce: u64,
}

impl Mailbox {
    pub fn new(rank: usize, n_pes: usize) -> Self {
        Self { rank, n_pes, nonce: RandomState::new().hash_one(std::process::id()) }
    }

    /// Reads what `Display` writes.
    pub fn parse(name: &str) -> Option<Self> {
        let [rank, n_pes, nonce] = name.split('.').collect::<Vec<_>>()[..] else { return None };
        let (rank, n_pes, nonce) = (rank.parse().ok()?, n_pes.parse().ok()?, nonce.parse().ok()?);
        Some(Self { rank, n_pes, nonce })
    }
}

impl fmt::Display for Mailbox {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}.{}", self.rank, self.n_pes, self.nonce)
    }
}

/// A job's mailboxes, as one rank holds them. Its own holds a greeting until it is answered, and is
/// removed when this is dropped.
pub(super) trait Office {
    fn list(&self) -> io::Result<Vec<(Mailbox, State)>>;

    /// Whether this call made the change.
    fn advance(&self, mailbox: Mailbox, from: State, to: State) -> io::Result<bool>;

    fn answer(&self, claimed: Mailbox, answer: &[u8]) -> io::Result<()>;

    /// What the mailbox holds, if it is in this state.
    fn read(&self, mailbox: Mailbox, state: State) -> io::Result<Option<Vec<u8>>>;

    fn discard(&self, mailbox: Mailbox);

    /// Takes the sole right to answer, unless somebody else has it or the owner has left.
    fn claim(&self, mailbox: Mailbox) -> io::Result<bool> {
        for state in [State::New, State::Asked, State::Alive] {
            if self.advance(mailbox, state, State::Claimed)? {
                return Ok(true);
            }
        }
        Ok(false)
    }
}
