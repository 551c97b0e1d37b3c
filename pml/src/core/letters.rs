//! Bytes from one process to another that need no communicator, for protocols that make one.

use std::collections::HashMap;

use tagweave_common::{PeerId, Rank};

use super::Core;
use super::control::Control;
use crate::Members;

/// How much of a letter fits in one control message.
const PAGE: usize = 960;

#[derive(Default)]
pub(super) struct Letters {
    /// By key and sender.
    arrived: HashMap<u64, HashMap<PeerId, Letter>>,
    /// Who must send a letter with a key before they exit.
    owed: HashMap<u64, Members>,
}

#[derive(Default)]
struct Letter {
    bytes: Vec<u8>,
    whole: bool,
}

impl Letters {
    pub(super) fn deliver(&mut self, key: u64, from: PeerId, page: &[u8], last: bool) {
        let letter = self.arrived.entry(key).or_default().entry(from).or_default();
        letter.bytes.extend(page);
        letter.whole = last;
    }
}

impl Core {
    /// Sends `bytes`, which are not empty, under a `key` that is used once for each receiver.
    pub fn send_letter(&mut self, key: u64, to: PeerId, bytes: &[u8]) {
        let mut pages = bytes.chunks(PAGE).peekable();
        while let Some(page) = pages.next() {
            let last = pages.peek().is_none();
            self.send_control(to, &Control::Letter { key, page: page.into(), last });
        }
    }

    /// Whether a letter with this key has yet to leave the process.
    pub fn is_sending_letter(&self, key: u64) -> bool {
        self.control.is_sending_for(key)
    }

    /// Whether anyone has begun to send a letter with this key.
    pub fn has_letters(&mut self, key: u64) -> bool {
        self.read_control();
        self.letters.arrived.contains_key(&key)
    }

    /// The letter from a peer, or `Some(None)` once it is certain that none will come.
    pub fn poll_letter(&mut self, key: u64, from: PeerId) -> Option<Option<Vec<u8>>> {
        self.read_control();
        let letter = self.letters.arrived.get_mut(&key).and_then(|letters| letters.get_mut(&from));
        if let Some(letter) = letter.filter(|letter| letter.whole) {
            return Some(Some(std::mem::take(letter).bytes));
        }
        (self.losses.is_drained(from) && !self.is_reading_control()).then_some(None)
    }

    /// Takes any of `members` for failed if it exits without having sent a letter with this key.
    /// A launcher may tell a death to the dead process's own job only, and others see just an exit.
    pub fn require_letters(&mut self, key: u64, members: Members) {
        self.letters.owed.insert(key, members);
    }

    /// Drops what is left of the letters with this key, and requires no more.
    pub fn discard_letters(&mut self, key: u64) {
        self.letters.arrived.remove(&key);
        self.letters.owed.remove(&key);
    }

    /// Each member watches the next that still owes its letter, and tells all if one is gone.
    pub(super) fn check_owed_letters(&mut self) {
        let owed = &self.letters.owed;
        self.losses.forget_denunciations(|members| owed.values().any(|owing| owing == members));
        for (key, members) in owed.clone() {
            let arrived = self.letters.arrived.get(&key);
            let own = members.rank_of(self.me).unwrap_or_default().0;
            let size = members.len() as u32;
            let others = (1..size).filter_map(|step| members.get(Rank((own + step) % size)));
            let owing = others.filter(|peer| arrived.is_none_or(|from| !from.contains_key(peer)));
            let (gone, living): (Vec<_>, Vec<_>) =
                owing.partition(|peer| self.losses.is_drained(*peer));
            self.keep_an_eye_on(living.first().copied());
            if !self.is_reading_control() {
                gone.into_iter().for_each(|peer| self.denounce(peer, &members));
            }
        }
    }
}
