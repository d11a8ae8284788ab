//! An exclusive lock on a file.

use std::fs::{File, TryLockError};
use std::ops::Deref;
use std::thread;
use std::time::{Duration, Instant};

/// Closing the file would not unlock it, if the process has forked meanwhile.
pub(super) struct Locked(File);

impl Locked {
    /// Gives the file back if another holds it for that long. One that cannot be locked at all counts as locked.
    pub fn within(limit: Duration, file: File) -> Result<Self, File> {
        let start = Instant::now();
        while let Err(TryLockError::WouldBlock) = file.try_lock() {
            if start.elapsed() >= limit {
                return Err(file);
            }
            thread::sleep(Duration::from_millis(1));
        }
        Ok(Self(file))
    }
}

impl Deref for Locked {
    type Target = File;

    fn deref(&self) -> &File {
        &self.0
    }
}

impl Drop for Locked {
    fn drop(&mut self) {
        let _ = self.0.unlock();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_of_the_descriptor_does_not_keep_the_lock() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let lock = || Locked::within(Duration::ZERO, file.reopen().unwrap());
        let first = lock().ok().unwrap();
        let _as_in_a_fork = first.try_clone().unwrap();
        assert!(lock().is_err());
        drop(first);
        assert!(lock().is_ok());
    }
}
