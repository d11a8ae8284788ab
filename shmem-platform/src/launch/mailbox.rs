//! One file per waiting rank, whose name carries its state.
//!
//! Every step is a rename, which is atomic on shared file systems too and which only one process
//! can win. Names hold a random number, so an answer reaches only the call that it was meant for.

use std::fs::{self, DirBuilder, File, OpenOptions};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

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

use State::{Alive, Answered, Asked, Claimed, New};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Mailbox {
    pub rank: usize,
    pub n_pes: usize,
    nonce: u64,
}

/// The folder of mailboxes, as one rank holds it. The last rank to leave removes it.
pub(super) struct Office {
    folder: PathBuf,
    pub own: Mailbox,
}

impl Office {
    /// The mailbox holds `greeting` until it is answered.
    pub fn enter(folder: PathBuf, rank: usize, n_pes: usize, greeting: &str) -> io::Result<Self> {
        let nonce = RandomState::new().hash_one(std::process::id());
        let office = Self { folder, own: Mailbox { rank, n_pes, nonce } };
        loop {
            match DirBuilder::new().mode(0o700).create(&office.folder) {
                Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(error),
                _ => {}
            }
            let mut options = OpenOptions::new();
            options.write(true).create_new(true).mode(0o600);
            // The last rank of an earlier meeting may remove the folder until our file is in it,
            // so only the second check is final.
            let made = check_private(&office.folder)
                .and_then(|()| options.open(office.path(office.own, New)))
                .and_then(|mut file| file.write_all(greeting.as_bytes()))
                .and_then(|()| check_private(&office.folder));
            if unless_gone(made)?.is_some() {
                return Ok(office);
            }
        }
    }

    pub fn list(&self) -> io::Result<Vec<(Mailbox, State)>> {
        let mut found = Vec::new();
        for entry in fs::read_dir(&self.folder)? {
            found.extend(entry?.file_name().to_str().and_then(parse));
        }
        Ok(found)
    }

    /// Whether this call made the change.
    pub fn advance(&self, mailbox: Mailbox, from: State, to: State) -> io::Result<bool> {
        Ok(unless_gone(fs::rename(self.path(mailbox, from), self.path(mailbox, to)))?.is_some())
    }

    /// Takes the sole right to answer, unless somebody else has it or the owner has left.
    pub fn claim(&self, mailbox: Mailbox) -> io::Result<bool> {
        for state in [New, Asked, Alive] {
            if self.advance(mailbox, state, Claimed)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    pub fn answer(&self, claimed: Mailbox, answer: &[u8]) -> io::Result<()> {
        let file = OpenOptions::new().write(true).truncate(true).open(self.path(claimed, Claimed));
        unless_gone(file.and_then(|mut file| file.write_all(answer)))?;
        self.advance(claimed, Claimed, Answered).map(drop)
    }

    /// What the owner has written, unless it has been claimed since it was found alive.
    pub fn greeting(&self, mailbox: Mailbox) -> io::Result<Option<String>> {
        let greeting = unless_gone(fs::read(self.path(mailbox, Alive)))?;
        Ok(greeting.map(|bytes| String::from_utf8_lossy(&bytes).into_owned()))
    }

    pub fn own_answer(&self) -> io::Result<Option<Vec<u8>>> {
        // Opening the folder makes an NFS client forget which names it has found absent.
        File::open(&self.folder)?;
        unless_gone(fs::read(self.path(self.own, Answered)))
    }

    pub fn discard(&self, mailbox: Mailbox) {
        for state in [New, Asked, Alive, Claimed, Answered] {
            let _ = fs::remove_file(self.path(mailbox, state));
        }
    }

    fn path(&self, Mailbox { rank, n_pes, nonce }: Mailbox, state: State) -> PathBuf {
        self.folder.join(format!("{rank}.{n_pes}.{nonce}.{state:?}"))
    }
}

impl Drop for Office {
    fn drop(&mut self) {
        if check_private(&self.folder).is_ok() {
            self.discard(self.own);
            let _ = fs::remove_dir(&self.folder);
        }
    }
}

fn parse(name: &str) -> Option<(Mailbox, State)> {
    let [rank, n_pes, nonce, state] = name.split('.').collect::<Vec<_>>()[..] else { return None };
    let mailbox = Mailbox {
        rank: rank.parse().ok()?,
        n_pes: n_pes.parse().ok()?,
        nonce: nonce.parse().ok()?,
    };
    let state = match state {
        "New" => New,
        "Asked" => Asked,
        "Alive" => Alive,
        "Claimed" => Claimed,
        "Answered" => Answered,
        _ => return None,
    };
    Some((mailbox, state))
}

fn check_private(folder: &Path) -> io::Result<()> {
    let found = fs::symlink_metadata(folder)?;
    let user = rustix::process::geteuid().as_raw();
    if found.is_dir() && found.uid() == user && found.mode() & 0o077 == 0 {
        return Ok(());
    }
    Err(io::Error::other(format!(
        "it must be a folder of user {user} with mode 700, but has owner {} and mode {:o}",
        found.uid(),
        found.mode() & 0o777
    )))
}

fn unless_gone<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(e) if matches!(e.kind(), ErrorKind::NotFound | ErrorKind::StaleNetworkFileHandle) => {
            Ok(None)
        }
        other => other.map(Some),
    }
}
