//! Finds the oldest entry of a list that has a given key.

use hashbrown::HashTable;

use super::Key;
use super::list::{List, Position};

/// The entries of a list, up to some age, sorted by key.
#[derive(Default)]
pub(super) struct Bins {
    /// The oldest entry of each key.
    heads: HashTable<Position>,
    /// By position, the ring of entries that share a key, in order of age.
    rings: Vec<Ring>,
    /// Entries with a later serial number are not here yet.
    sorted_up_to: u64,
}

#[derive(Clone, Copy, Default)]
struct Ring {
    previous: u32,
    next: u32,
}

impl Bins {
    /// Sorts in the entries that have come since the last call.
    #[inline]
    pub(super) fn catch_up<T>(&mut self, list: &List<T>, key_of: impl Fn(&T) -> Key) {
        if self.sorted_up_to == list.last_serial() {
            return;
        }
        self.rings.resize(list.extent(), Ring::default());
        let key_at = |position: &Position| key_of(&list[*position]);
        for position in list.newer_than(self.sorted_up_to) {
            let (key, index) = (key_at(&position), position.0);
            let entry = self.heads.entry(
                key.hash(),
                |head| key_at(head) == key,
                |head| key_at(head).hash(),
            );
            let head = entry.or_insert(position).get().0;
            let tail = if head == index { index } else { self.rings[head as usize].previous };
            self.rings[index as usize] = Ring { previous: tail, next: head };
            self.rings[tail as usize].next = index;
            self.rings[head as usize].previous = index;
        }
        self.sorted_up_to = list.last_serial();
    }

    #[inline]
    pub(super) fn oldest<T>(
        &self,
        list: &List<T>,
        key: Key,
        key_of: impl Fn(&T) -> Key,
    ) -> Option<Position> {
        self.heads.find(key.hash(), |head| key_of(&list[*head]) == key).copied()
    }

    /// Takes out an entry that is about to leave the list.
    #[inline(always)]
    pub(super) fn remove<T>(&mut self, list: &List<T>, position: Position, key: Key) {
        if list.serial(position) <= self.sorted_up_to {
            self.unlink(position, key);
        }
    }

    fn unlink(&mut self, position: Position, key: Key) {
        let Ring { previous, next } = self.rings[position.0 as usize];
        self.rings[previous as usize].next = next;
        self.rings[next as usize].previous = previous;
        match self.heads.find_entry(key.hash(), |head| *head == position) {
            Ok(head) if next == position.0 => drop(head.remove()),
            Ok(head) => *head.into_mut() = Position(next),
            Err(_) => {}
        }
    }
}
