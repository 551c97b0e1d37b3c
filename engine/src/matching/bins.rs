//! Finds the oldest entry of a list that has a given key.
//!
//! Entries that share a key form a ring in order of age. Only its oldest, the *head*, is in the
//! hash table, so a long run of one key does not slow down another that shares its bucket. The
//! table is our own because its links live by position: that takes a third of the instructions
//! of a general map.

use super::Key;
use super::list::{List, Position};

const END: u32 = u32::MAX;
const NOT_A_HEAD: u32 = u32::MAX - 1;

/// The entries of a list, up to some age, sorted by key.
#[derive(Default)]
pub(super) struct Bins {
    /// The first head in each bucket. There are as many as `links`, a power of two.
    buckets: Vec<u32>,
    links: Vec<Links>,
    /// Entries with a later serial number are not here yet.
    sorted_up_to: u64,
}

#[derive(Clone, Copy, Default)]
struct Links {
    previous: u32,
    next: u32,
    next_head: u32,
}

impl Bins {
    /// Sorts in the entries that have come since the last call.
    #[inline(always)]
    pub(super) fn catch_up<T>(&mut self, list: &List<T>, key_of: impl Fn(&T) -> Key) {
        if self.sorted_up_to != list.last_serial() {
            self.sort_in(list, key_of);
        }
    }

    #[inline(always)]
    pub(super) fn oldest<T>(
        &self,
        list: &List<T>,
        key: Key,
        key_of: impl Fn(&T) -> Key,
    ) -> Option<Position> {
        let mut head = self.buckets[self.bucket(key)];
        while head != END {
            if key_of(&list[Position(head)]) == key {
                return Some(Position(head));
            }
            head = self.links[head as usize].next_head;
        }
        None
    }

    /// Takes out an entry that is about to leave the list.
    #[inline(always)]
    pub(super) fn remove(&mut self, position: Position, serial: u64, key: impl FnOnce() -> Key) {
        if serial <= self.sorted_up_to {
            self.unlink(position, key());
        }
    }

    #[inline(never)]
    fn sort_in<T>(&mut self, list: &List<T>, key_of: impl Fn(&T) -> Key) {
        if self.links.len() < list.extent() {
            let len = list.extent().next_power_of_two();
            *self = Self::default();
            (self.buckets, self.links) = (vec![END; len], vec![Links::default(); len]);
        }
        for position @ Position(index) in list.newer_than(self.sorted_up_to) {
            let key = key_of(&list[position]);
            self.links[index as usize] = match self.oldest(list, key, &key_of) {
                Some(Position(head)) => {
                    let tail = std::mem::replace(&mut self.links[head as usize].previous, index);
                    self.links[tail as usize].next = index;
                    Links { previous: tail, next: head, next_head: NOT_A_HEAD }
                }
                None => {
                    let bucket = self.bucket(key);
                    Links {
                        previous: index,
                        next: index,
                        next_head: std::mem::replace(&mut self.buckets[bucket], index),
                    }
                }
            };
        }
        self.sorted_up_to = list.last_serial();
    }

    #[inline(never)]
    fn unlink(&mut self, Position(index): Position, key: Key) {
        let Links { previous, next, next_head } = self.links[index as usize];
        let mut successor = next_head;
        if next != index {
            self.links[previous as usize].next = next;
            self.links[next as usize].previous = previous;
            if next_head == NOT_A_HEAD {
                return;
            }
            self.links[next as usize].next_head = next_head;
            successor = next;
        }
        let bucket = self.bucket(key);
        let mut link = &mut self.buckets[bucket];
        while *link != index {
            let head = *link as usize;
            link = &mut self.links[head].next_head;
        }
        *link = successor;
    }

    #[inline(always)]
    fn bucket(&self, key: Key) -> usize {
        key.hash() as usize & (self.buckets.len() - 1)
    }
}
