//! How a world ends. The first PE to fail keeps its own error, and leaves every peer its last words.
//! Only the way in which they travel is a backend's own.

use std::sync::OnceLock;
use std::time::Duration;

use crate::Error;

/// Why a PE has ended its world, if it has. Only the first cause counts.
#[derive(Debug, Default)]
pub struct OwnFailure(OnceLock<Error>);

impl OwnFailure {
    /// What the PE's calls return.
    #[inline]
    pub fn get(&self) -> Option<&Error> {
        self.0.get()
    }

    /// Ends the world for this PE alone.
    pub fn abandon(&self, error: &Error) {
        self.0.get_or_init(|| error.clone());
    }

    /// Ends `pe`'s world because of `error`, and says whether the peers must be told.
    #[must_use]
    pub fn fail(&self, pe: usize, error: &Error, has_failed: impl FnOnce() -> bool) -> bool {
        // A peer's failure stays visible anyway, and must not hide a more precise error of our own.
        let is_known = matches!(error, Error::PeerFailed { .. }) && has_failed();
        !is_known && self.0.set(as_fatal(pe, error)).is_ok()
    }
}

/// The room for the message that a failing PE leaves its peers.
pub const LAST_WORDS: usize = 1016;

/// What a failing PE tells its peers, padded with zeros.
pub fn last_words(error: &Error) -> [u8; LAST_WORDS] {
    let text = match error {
        Error::Panicked { message, .. } => format!("it panicked: {message}"),
        error => error.to_string(),
    };
    let mut bytes = [0; LAST_WORDS];
    let len = text.len().min(LAST_WORDS);
    bytes[..len].copy_from_slice(&text.as_bytes()[..len]);
    bytes
}

/// The error for a peer that left these [`last_words`].
pub fn peer_failed(pe: usize, last_words: &[u8]) -> Error {
    let message = match String::from_utf8_lossy(last_words).trim_end_matches('\0') {
        "" => "an operation on one of its streams failed".into(),
        text => text.into(),
    };
    Error::PeerFailed { pe, message }
}

/// What `pe`'s own calls return once it has ended the world because of `error`. It is always fatal, so
/// that a loop which retries other errors ends.
pub fn as_fatal(pe: usize, error: &Error) -> Error {
    if error.is_fatal() { error.clone() } else { peer_failed(pe, &last_words(error)) }
}

/// A timeout that blames nobody.
pub fn timeout(pe: usize, waiting_for: String, after: Duration) -> Error {
    Error::Timeout { pe, waiting_for, missing: Vec::new(), last_calls: String::new(), after }
}
