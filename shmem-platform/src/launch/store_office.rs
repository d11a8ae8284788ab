//! Mailboxes as keys of torchrun's store.
//!
//! A value is a line with the state and the rank's mailbox that set it, and then the contents. Every step
//! is a compare-and-set, whose reply tells the winner only because no two ranks write the same line.

use std::io;

use super::mailbox::{Mailbox, Office, State};
use super::store::Store;

pub(super) struct StoreOffice {
    store: Store,
    /// The key that lists the mailboxes, one to a line. Their own keys begin with it.
    index: String,
    own: Mailbox,
}

impl StoreOffice {
    pub fn enter(store: Store, job: &str, own: Mailbox, greeting: &str) -> io::Result<Self> {
        let office = Self { store, index: format!("/anyshmem/{job}"), own };
        let value = office.value(State::New, greeting.as_bytes());
        office.store.compare_set(&office.key(own), b"", &value)?;
        office.store.append(&office.index, format!("{own}\n").as_bytes())?;
        Ok(office)
    }

    fn key(&self, mailbox: Mailbox) -> String {
        format!("{}/{mailbox}", self.index)
    }

    fn value(&self, state: State, contents: &[u8]) -> Vec<u8> {
        [format!("{state:?} {}\n", self.own).as_bytes(), contents].concat()
    }

    /// Whether this call made the change. The contents stay unless there are `new` ones.
    fn change(
        &self,
        mailbox: Mailbox,
        from: State,
        to: State,
        new: Option<&[u8]>,
    ) -> io::Result<bool> {
        let key = self.key(mailbox);
        let before = self.store.get(&key)?.unwrap_or_default();
        let Some((_, contents)) = parse(&before).filter(|(state, _)| *state == from) else {
            return Ok(false);
        };
        let after = self.value(to, new.unwrap_or(contents));
        Ok(self.store.compare_set(&key, &before, &after)? == after)
    }
}

impl Office for StoreOffice {
    fn list(&self) -> io::Result<Vec<(Mailbox, State)>> {
        let (index, mut found) = (self.store.get(&self.index)?.unwrap_or_default(), Vec::new());
        for mailbox in String::from_utf8_lossy(&index).lines().filter_map(Mailbox::parse) {
            let value = self.store.get(&self.key(mailbox))?.unwrap_or_default();
            found.extend(parse(&value).map(|(state, _)| (mailbox, state)));
        }
        // Those that are gone leave the index, unless a rank has arrived meanwhile.
        let kept: String = found.iter().map(|(mailbox, _)| format!("{mailbox}\n")).collect();
        if kept.len() < index.len() {
            self.store.compare_set(&self.index, &index, kept.as_bytes())?;
        }
        Ok(found)
    }

    fn advance(&self, mailbox: Mailbox, from: State, to: State) -> io::Result<bool> {
        self.change(mailbox, from, to, None)
    }

    fn answer(&self, claimed: Mailbox, answer: &[u8]) -> io::Result<()> {
        self.change(claimed, State::Claimed, State::Answered, Some(answer)).map(drop)
    }

    fn read(&self, mailbox: Mailbox, state: State) -> io::Result<Option<Vec<u8>>> {
        let value = self.store.get(&self.key(mailbox))?.unwrap_or_default();
        Ok(parse(&value).filter(|(found, _)| *found == state).map(|(_, contents)| contents.into()))
    }

    fn discard(&self, mailbox: Mailbox) {
        let _ = self.store.delete(&self.key(mailbox));
    }
}

impl Drop for StoreOffice {
    fn drop(&mut self) {
        self.discard(self.own);
    }
}

fn parse(value: &[u8]) -> Option<(State, &[u8])> {
    let end = value.iter().position(|&byte| byte == b'\n')?;
    let (state, _writer) = str::from_utf8(&value[..end]).ok()?.split_once(' ')?;
    Some((State::parse(state)?, &value[end + 1..]))
}
