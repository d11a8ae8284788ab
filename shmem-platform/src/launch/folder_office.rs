//! Mailboxes as files, whose names carry their states.
//!
//! Every step is a rename, which is atomic on shared file systems too.

use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use super::mailbox::State::{self, Answered, Claimed, New};
use super::mailbox::{Mailbox, Office};

/// The last rank to leave removes the folder.
pub(super) struct FolderOffice {
    folder: PathBuf,
    own: Mailbox,
}

impl FolderOffice {
    pub fn enter(folder: PathBuf, own: Mailbox, greeting: &str) -> io::Result<Self> {
        let office = Self { folder, own };
        loop {
            match DirBuilder::new().mode(0o700).create(&office.folder) {
                Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(error),
                _ => {}
            }
            let mut options = OpenOptions::new();
            options.write(true).create_new(true).mode(0o600);
            // The last rank of an earlier rendezvous may remove the folder until our file is in it,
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

    fn path(&self, mailbox: Mailbox, state: State) -> PathBuf {
        self.folder.join(format!("{mailbox}.{state:?}"))
    }
}

impl Office for FolderOffice {
    fn list(&self) -> io::Result<Vec<(Mailbox, State)>> {
        let mut found = Vec::new();
        for entry in fs::read_dir(&self.folder)? {
            found.extend(entry?.file_name().to_str().and_then(parse));
        }
        Ok(found)
    }

    fn advance(&self, mailbox: Mailbox, from: State, to: State) -> io::Result<bool> {
        Ok(unless_gone(fs::rename(self.path(mailbox, from), self.path(mailbox, to)))?.is_some())
    }

    fn answer(&self, claimed: Mailbox, answer: &[u8]) -> io::Result<()> {
        let file = OpenOptions::new().write(true).truncate(true).open(self.path(claimed, Claimed));
        unless_gone(file.and_then(|mut file| file.write_all(answer)))?;
        self.advance(claimed, Claimed, Answered).map(drop)
    }

    fn read(&self, mailbox: Mailbox, state: State) -> io::Result<Option<Vec<u8>>> {
        // Opening the folder makes an NFS client forget which names it has found absent.
        File::open(&self.folder)?;
        unless_gone(fs::read(self.path(mailbox, state)))
    }

    fn discard(&self, mailbox: Mailbox) {
        for state in State::ALL {
            let _ = fs::remove_file(self.path(mailbox, state));
        }
    }
}

impl Drop for FolderOffice {
    fn drop(&mut self) {
        if check_private(&self.folder).is_ok() {
            self.discard(self.own);
            let _ = fs::remove_dir(&self.folder);
        }
    }
}

fn parse(name: &str) -> Option<(Mailbox, State)> {
    let (mailbox, state) = name.rsplit_once('.')?;
    Mailbox::parse(mailbox).zip(State::parse(state))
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
