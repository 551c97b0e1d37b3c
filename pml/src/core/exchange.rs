//! An all-gather of one word per member that needs no communicator, and runs in the background.
//!
//! It is Bruck's algorithm on runs of equal words, so members that all say the same cost
//! logarithmic time and no memory each.

use std::collections::VecDeque;

use hashbrown::HashMap;
use serde::{Deserialize, Serialize};
use tagweave_common::{CidTable, Error, PeerId, Rank, RemoteCid, Result};

use super::Core;
use super::control::{Control, ENTRIES_PER_MESSAGE};
use crate::Members;

/// What one member contributes to an exchange.
pub type Word = [u32; 4];

/// Neighbouring members that contributed the same word.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Run {
    /// Their word.
    pub word: Word,
    /// How many they are.
    pub count: u32,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Purpose {
    /// The front end collects the result.
    Caller,
    /// The key is a communicator's id, and the words are its CIDs.
    Cids,
    /// The front end has lost interest, but the other members need this one's part unless the
    /// communicator with this id is revoked.
    Abandoned(u64),
}

#[derive(Default)]
pub(super) struct Exchanges {
    active: Vec<Exchange>,
    /// Runs by key and sender. A key may be used again, since each sender's runs stay in order.
    mail: HashMap<(u64, PeerId), VecDeque<Run>>,
    results: HashMap<u64, Result<Vec<Run>>>,
}

struct Exchange {
    key: u64,
    members: Members,
    position: usize,
    purpose: Purpose,
    /// The words of `known` members, from this one on and round the end.
    runs: Vec<Run>,
    known: usize,
    /// The distance to the two partners of this step.
    distance: usize,
}

impl Exchanges {
    #[inline]
    pub(super) fn is_active(&self) -> bool {
        !self.active.is_empty()
    }

    pub(super) fn deliver(&mut self, key: u64, from: PeerId, runs: Vec<Run>) {
        self.mail.entry((key, from)).or_default().extend(runs);
    }

    pub(super) fn cancel_abandoned(&mut self, comm: u64) {
        self.active.retain(|exchange| exchange.purpose != Purpose::Abandoned(comm));
    }

    pub(super) fn awaited_peers(&self) -> impl Iterator<Item = PeerId> {
        self.active.iter().filter(|exchange| !exchange.has_all()).map(Exchange::sender)
    }
}

impl Exchange {
    fn has_all(&self) -> bool {
        self.known >= self.members.len()
    }

    fn member(&self, offset: usize) -> PeerId {
        let rank = Rank(((self.position + offset) % self.members.len()) as u32);
        self.members.get(rank).expect("the rank is below the length")
    }

    fn sender(&self) -> PeerId {
        self.member(self.distance)
    }

    /// Takes this step's runs from the mail. Returns whether they are all here.
    fn collect(&mut self, mail: &mut HashMap<(u64, PeerId), VecDeque<Run>>) -> bool {
        let (address, target) =
            ((self.key, self.sender()), self.members.len().min(2 * self.distance));
        let Some(runs) = mail.get_mut(&address) else { return false };
        while self.known < target
            && let Some(run) = runs.pop_front()
        {
            let count = (run.count as usize).min(target - self.known);
            self.known += count;
            Run::append(&mut self.runs, run.word, count);
        }
        if runs.is_empty() {
            mail.remove(&address);
        }
        self.known == target
    }

    fn in_rank_order(&self) -> Vec<Run> {
        let to_the_end = self.members.len() - self.position;
        let mut runs = Run::slice(&self.runs, to_the_end, self.position);
        for run in Run::slice(&self.runs, 0, to_the_end) {
            Run::append(&mut runs, run.word, run.count as usize);
        }
        runs
    }
}

impl Run {
    /// The table for `len` members from `start` on, whose words begin with their CIDs.
    pub fn cid_table(runs: &[Run], start: usize, len: usize) -> CidTable {
        let cids = Self::slice(runs, start, len)
            .into_iter()
            .map(|run| (RemoteCid(run.word[0]), run.count as usize));
        CidTable::from_runs(&cids.collect::<Vec<_>>())
    }

    fn slice(runs: &[Run], mut skip: usize, mut len: usize) -> Vec<Run> {
        let mut slice = Vec::new();
        for run in runs {
            let skipped = skip.min(run.count as usize);
            let taken = len.min(run.count as usize - skipped);
            Self::append(&mut slice, run.word, taken);
            (skip, len) = (skip - skipped, len - taken);
        }
        slice
    }

    fn append(runs: &mut Vec<Run>, word: Word, count: usize) {
        match runs.last_mut() {
            _ if count == 0 => {}
            Some(last) if last.word == word => last.count += count as u32,
            _ => runs.push(Run { word, count: count as u32 }),
        }
    }
}

impl Core {
    /// Starts to gather a word from each of `members`, who all give the same `key`.
    pub fn exchange(&mut self, key: u64, members: Members, word: Word) -> Result<()> {
        // What an earlier one with this key left behind when it failed must not complete this one.
        self.failure_among(&members).map_or(Ok(()), Err)?;
        self.start_exchange(key, members, word, Purpose::Caller)
    }

    /// The words of an exchange that has ended, in rank order. It fails if any member has.
    pub fn take_exchange(&mut self, key: u64) -> Option<Result<Vec<Run>>> {
        if self.exchanges.results.is_empty() { None } else { self.exchanges.results.remove(&key) }
    }

    /// Whether other members still need this process's part in an exchange.
    pub fn is_exchanging(&self) -> bool {
        self.exchanges.is_active()
    }

    /// Lets an exchange end without anyone taking its result. It stops if the communicator with
    /// the id `comm` is revoked later, since some members may then never take part.
    pub fn abandon_exchange(&mut self, key: u64, comm: u64) {
        self.exchanges.results.remove(&key);
        if let Some(exchange) =
            self.exchanges.active.iter_mut().find(|exchange| exchange.key == key)
        {
            exchange.purpose = Purpose::Abandoned(comm);
        }
    }

    /// Stops an exchange that the other members will stop too.
    pub fn cancel_exchange(&mut self, key: u64) {
        self.exchanges.results.remove(&key);
        self.exchanges.active.retain(|exchange| exchange.key != key);
        self.exchanges.mail.retain(|(other, _), _| *other != key);
    }

    pub(super) fn start_exchange(
        &mut self,
        key: u64,
        members: Members,
        word: Word,
        purpose: Purpose,
    ) -> Result<()> {
        let position = members
            .rank_of(self.me)
            .ok_or_else(|| Error::argument("this process is not in the group"))?
            .index();
        if self.exchanges.active.iter().any(|other| other.key == key)
            || self.exchanges.results.contains_key(&key)
        {
            return Err(Error::argument(
                "two threads are creating communicators from one group with one tag",
            ));
        }
        let runs = vec![Run { word, count: 1 }];
        let exchange = Exchange { key, members, position, purpose, runs, known: 1, distance: 1 };
        self.send_step(&exchange);
        self.exchanges.active.push(exchange);
        self.read_control();
        Ok(())
    }

    pub(super) fn advance_exchanges(&mut self) -> bool {
        let (mut moved, mut position) = (false, 0);
        while position < self.exchanges.active.len() {
            let mut exchange = self.exchanges.active.remove(position);
            while !exchange.has_all() && exchange.collect(&mut self.exchanges.mail) {
                exchange.distance *= 2;
                self.send_step(&exchange);
                moved = true;
            }
            match self.verdict(&exchange) {
                Some(result) => {
                    self.conclude(&exchange, result);
                    moved = true;
                }
                None => {
                    self.exchanges.active.insert(position, exchange);
                    position += 1;
                }
            }
        }
        moved
    }

    fn send_step(&mut self, exchange: &Exchange) {
        if exchange.has_all() {
            return;
        }
        let rest = exchange.members.len() - exchange.distance;
        for runs in
            Run::slice(&exchange.runs, 0, exchange.distance.min(rest)).chunks(ENTRIES_PER_MESSAGE)
        {
            self.send_control(
                exchange.member(rest),
                &Control::Runs { key: exchange.key, runs: runs.into() },
            );
        }
    }

    fn verdict(&mut self, exchange: &Exchange) -> Option<Result<Vec<Run>>> {
        if exchange.has_all() {
            // The caller may go and compute next, so its own part must have left first.
            return (!self.control.is_sending_for(exchange.key))
                .then(|| Ok(exchange.in_rank_order()));
        }
        if !self.losses.any() || self.is_reading_control() {
            return None;
        }
        let sender = Some(exchange.sender()).filter(|sender| self.losses.is_drained(*sender));
        let lost = self.losses.failed_among(&exchange.members).first().copied().or(sender)?;
        self.denounce(lost, &exchange.members);
        Some(Err(self.losses.error(lost, exchange.members.rank_of(lost))))
    }

    fn conclude(&mut self, exchange: &Exchange, result: Result<Vec<Run>>) {
        match exchange.purpose {
            Purpose::Caller => drop(self.exchanges.results.insert(exchange.key, result)),
            Purpose::Cids => self.take_gathered_cids(exchange.key, result),
            Purpose::Abandoned(_) => {}
        }
    }
}
