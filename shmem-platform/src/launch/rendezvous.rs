//! Hands rank 0's unique id to the other ranks.
//!
//! Each rank makes a mailbox. Rank 0 asks every mailbox whether its owner is alive, which tells this
//! job's from those that a dead job left, and answers them once every rank has replied. The first
//! rank whose time runs out answers them all instead, so all name the same absentees.

use std::collections::{BTreeSet, HashSet};
use std::io;
use std::time::{Duration, Instant};

use shmem_api::{Error, Result};

use super::absence::Lookout;
use super::folder_office::FolderOffice;
use super::identity::{AgentStore, rendezvous_folder};
use super::mailbox::{Mailbox, Office, State};
use super::store::Store;
use super::store_office::StoreOffice;
use super::{Launch, launch_error};

/// How long a rank 0 that has no id stays, to tell late ranks why.
const BAD_NEWS_WAIT: Duration = Duration::from_secs(5);
/// How long past its own deadline a rank waits for an answer that is being written.
const ANSWER_WAIT: Duration = Duration::from_secs(5);
/// Bounds the list of absentees when a launcher's size is absurd.
const MOST_ABSENTEES: usize = 1 << 16;

pub(super) fn exchange_id(
    launch: &Launch,
    software: &str,
    timeout: Duration,
    make_id: impl FnOnce() -> Result<Vec<u8>>,
) -> Result<Vec<u8>> {
    let own = Mailbox::new(launch.rank(), launch.n_pes());
    let (place, office) = enter(launch, own, software, timeout)?;
    let id = (launch.rank() == 0).then(make_id);
    let mut rendezvous = Rendezvous {
        launch,
        office: &*office,
        own,
        software,
        lookout: Lookout::new(launch),
        timeout,
        start: Instant::now(),
        asked: HashSet::new(),
        heard_from_rank_0: launch.rank() == 0,
    };
    let id = id.transpose().inspect_err(|error| {
        launch.job_folder.iter().for_each(|folder| folder.blame(0));
        // Trouble with the office must not hide the first error.
        let _ = rendezvous.spread_bad_news(error);
    })?;
    rendezvous.attend(id.as_deref()).map_err(|error| unusable(&place, &error))?
}

/// Makes this rank's mailbox, and says where that is.
fn enter(
    launch: &Launch,
    own: Mailbox,
    software: &str,
    timeout: Duration,
) -> Result<(String, Box<dyn Office>)> {
    if let Some(AgentStore { host, port, job }) = &launch.store {
        let place = format!("torchrun's store at {host}:{port}");
        let store = Store::connect((&**host, *port), timeout.max(ANSWER_WAIT));
        match store.and_then(|store| StoreOffice::enter(store, job, own, software)) {
            Ok(office) => return Ok((place, Box::new(office))),
            Err(error) if launch.shared_folder.is_none() => return Err(unusable(&place, &error)),
            Err(_) => {}
        }
    }
    let folder = rendezvous_folder(launch)?;
    let place = folder.display().to_string();
    let office =
        FolderOffice::enter(folder, own, software).map_err(|why| unusable(&place, &why))?;
    Ok((place, Box::new(office)))
}

fn unusable(place: &str, error: &io::Error) -> Error {
    launch_error(format!(
        "the PEs cannot bootstrap in {place}: {error}; \
         set SHMEM_RENDEZVOUS to an existing folder that all of them can write"
    ))
}

struct Rendezvous<'a> {
    launch: &'a Launch,
    office: &'a dyn Office,
    own: Mailbox,
    software: &'a str,
    lookout: Lookout<'a>,
    timeout: Duration,
    start: Instant,
    /// On rank 0, the mailboxes that this call has asked.
    asked: HashSet<Mailbox>,
    heard_from_rank_0: bool,
}

impl Rendezvous<'_> {
    /// Waits for this rank's answer. Rank 0 brings the `id`. The outer error is trouble with the office.
    fn attend(&mut self, mut id: Option<&[u8]>) -> io::Result<Result<Vec<u8>>> {
        let own = self.own;
        loop {
            self.heard_from_rank_0 |= self.office.advance(own, State::Asked, State::Alive)?;
            if let Some(bytes) = id
                && self.answer_if_complete(bytes)?
            {
                id = None;
            }
            if let Some(answer) = self.office.read(own, State::Answered)? {
                return Ok(self.read(&answer));
            }
            if let Err(error) = self.look_out()
                && self.office.claim(own)?
            {
                return Ok(Err(error));
            }
            let waited = self.start.elapsed();
            if waited >= self.timeout && self.give_up()? {
                continue;
            }
            if waited >= self.timeout.saturating_add(ANSWER_WAIT) {
                return Ok(Err(self.timed_out(vec![0])));
            }
            self.pause();
        }
    }

    /// Asks the mailboxes that are new to this call, and gives those whose owners have replied.
    fn roll_call(&mut self, wanted: impl Fn(usize) -> bool) -> io::Result<Vec<Mailbox>> {
        // A listing can show a file twice if it is renamed meanwhile.
        let mut alive = HashSet::new();
        for (mailbox, state) in self.office.list()? {
            if mailbox == self.own || !wanted(mailbox.rank) || state == State::Answered {
                continue;
            }
            if !self.asked.contains(&mailbox) {
                if self.office.advance(mailbox, state, State::Asked)? {
                    self.asked.insert(mailbox);
                }
            } else if state == State::Alive {
                alive.insert(mailbox);
            }
        }
        Ok(alive.into_iter().collect())
    }

    fn answer_if_complete(&mut self, id: &[u8]) -> io::Result<bool> {
        let own = self.own;
        let mut alive = self.roll_call(|_| true)?;
        alive.push(own);
        if let Some(reason) = contradiction(&alive, own.n_pes) {
            return self.answer_all(&alive, format!("refused:{reason}").as_bytes());
        }
        if alive.len() < own.n_pes {
            return Ok(false);
        }
        if let Some(reason) = self.difference(&alive)? {
            return self.answer_all(&alive, format!("refused:{reason}").as_bytes());
        }
        // Every rank is in this rendezvous, so any other mailbox is a dead job's.
        let current: HashSet<_> = alive.iter().collect();
        for (mailbox, _) in self.office.list()? {
            if !current.contains(&mailbox) {
                self.office.discard(mailbox);
            }
        }
        if let Some(folder) = &self.launch.job_folder {
            folder.forgive(own.n_pes);
        }
        self.answer_all(&alive, &[b"id:", id].concat())
    }

    /// Names the lowest rank whose software is not rank 0's.
    fn difference(&self, alive: &[Mailbox]) -> io::Result<Option<String>> {
        let (ours, mut others) = (self.software, Vec::new());
        for &mailbox in alive.iter().filter(|mailbox| mailbox.rank != 0) {
            let greeting = self.office.read(mailbox, State::Alive)?;
            let theirs = greeting.map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
            let theirs = theirs.filter(|theirs| theirs != ours);
            others.extend(theirs.map(|theirs| (mailbox.rank, theirs)));
        }
        Ok(others.into_iter().min().map(|(rank, theirs)| {
            format!(
                "PE 0 runs {ours}, but PE {rank} runs {theirs}; give all the same SHMEM_BACKEND \
                 and the same installation, which `anyshmem info` shows"
            )
        }))
    }

    fn give_up(&self) -> io::Result<bool> {
        let own = self.own;
        let mut listed = self.office.list()?;
        // A live rank 0 has asked every mailbox, and those that stay asked are a dead job's.
        let is_present = |mailbox: Mailbox, state| match self.heard_from_rank_0 {
            true => mailbox.rank == 0 || state != State::Asked,
            false => mailbox.rank != 0,
        };
        let present: BTreeSet<_> = listed
            .iter()
            .filter(|&&(mailbox, state)| state != State::Answered && is_present(mailbox, state))
            .map(|(mailbox, _)| mailbox.rank)
            .chain([own.rank])
            .collect();
        let missing = (0..own.n_pes).filter(|rank| !present.contains(rank)).take(MOST_ABSENTEES);
        let missing: Vec<_> = missing.map(|rank| rank.to_string()).collect();
        // A dead job's mailbox looks present once claimed, so first claim every rank that could look.
        listed.sort_by_key(|&(mailbox, state)| !is_present(mailbox, state));
        let mailboxes: Vec<_> = listed.into_iter().map(|(mailbox, _)| mailbox).collect();
        self.answer_all(&mailboxes, format!("missing:{}", missing.join(",")).as_bytes())
    }

    /// Answers this rank and `others`, unless another rank is already answering this one.
    fn answer_all(&self, others: &[Mailbox], answer: &[u8]) -> io::Result<bool> {
        if !self.office.claim(self.own)? {
            return Ok(false);
        }
        // All are claimed before any can leave, so that nobody takes a leaver for an absentee.
        let mut claimed = vec![self.own];
        for &mailbox in others {
            if self.office.claim(mailbox)? {
                claimed.push(mailbox);
            }
        }
        claimed.into_iter().try_for_each(|mailbox| self.office.answer(mailbox, answer))?;
        Ok(true)
    }

    /// Tells each rank, as it arrives, why rank 0 has no id.
    fn spread_bad_news(&mut self, error: &Error) -> io::Result<()> {
        let answer = format!("failed:{error}");
        let mut told = HashSet::from([0]);
        loop {
            for mailbox in self.roll_call(|rank| !told.contains(&rank))? {
                if self.office.claim(mailbox)? {
                    self.office.answer(mailbox, answer.as_bytes())?;
                    told.insert(mailbox.rank);
                }
            }
            if told.len() >= self.launch.n_pes()
                || self.start.elapsed() >= self.timeout.min(BAD_NEWS_WAIT)
                || self.look_out().is_err()
            {
                return Ok(());
            }
            self.pause();
        }
    }

    fn look_out(&mut self) -> Result<()> {
        self.lookout.check(|| self.office.list().is_ok_and(|all| all.len() == 1))
    }

    fn read(&self, answer: &[u8]) -> Result<Vec<u8>> {
        if let Some(id) = answer.strip_prefix(b"id:") {
            return Ok(id.to_vec());
        }
        let text = String::from_utf8_lossy(answer);
        Err(match text.split_once(':').unwrap_or(("", &text)) {
            ("missing", ranks) => self.timed_out(ranks.split(',').flat_map(str::parse).collect()),
            ("failed", message) => Error::PeerFailed { pe: 0, message: message.into() },
            (_, reason) => launch_error(reason),
        })
    }

    fn timed_out(&self, missing: Vec<usize>) -> Error {
        let waiting_for = self.launch.describe_start();
        let (pe, after) = (self.launch.rank(), self.timeout);
        Error::Timeout { pe, waiting_for, missing, last_calls: String::new(), after }
    }

    /// Sleeps for a share of the time waited so far. Large jobs poll less, to leave the cores to
    /// the ranks that are still starting.
    fn pause(&self) {
        let longest = Duration::from_micros(2000 + 100 * self.launch.n_pes().min(1024) as u64);
        std::thread::sleep((self.start.elapsed() / 16).clamp(Duration::from_micros(50), longest));
    }
}

fn contradiction(alive: &[Mailbox], n_pes: usize) -> Option<String> {
    let mut ranks = HashSet::new();
    alive.iter().find_map(|mailbox| {
        let Mailbox { rank, n_pes: theirs, .. } = *mailbox;
        if theirs != n_pes {
            return Some(format!("PE 0 was told of {n_pes} PEs, but PE {rank} of {theirs}"));
        }
        (!ranks.insert(rank)).then(|| {
            format!(
                "two processes claim rank {rank}; if they belong to different jobs, \
                 give each job its own SHMEM_JOB_ID"
            )
        })
    })
}
