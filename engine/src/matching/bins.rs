//! Finds the oldest entry of a list that has a given key.
//!
//! Entries that share a key form a chain in order of age. Only its first, the *head*, is in the
//! hash table, so a long run of one key does not slow down another that shares its bucket. Nothing
//! is ever unlinked: a search steps over the entries that have left, once. The table is our own
//! because its links live by position, which takes a third of the instructions of a general map.

use super::Key;
use super::list::List;

const END: u32 = u32::MAX;

/// The entries of a list, up to some age, sorted by key.
#[derive(Default)]
pub(super) struct Bins {
    /// The first head in each bucket. Their number is a power of two.
    buckets: Vec<u32>,
    /// One for each position from `first` on that has been sorted in.
    links: Vec<Links>,
    first: usize,
    /// The list's layout that the positions belong to.
    layout: u64,
    /// A bit for each class that a key has had.
    classes: u32,
}

#[derive(Clone, Copy)]
struct Links {
    next: u32,
    /// In a head: the next one in its bucket, and the ends of what may be left of its chain.
    next_head: u32,
    oldest: u32,
    newest: u32,
}

impl Bins {
    /// Sorts in the entries that have come since the last call.
    #[inline(always)]
    pub(super) fn catch_up<T>(&mut self, list: &List<T>, key_of: impl Fn(&T) -> Key) {
        if self.layout != list.layout() || self.first + self.links.len() != list.span().end {
            self.sort_in(list, key_of);
        }
    }

    #[inline(always)]
    pub(super) fn classes(&self) -> u32 {
        self.classes
    }

    #[inline(always)]
    pub(super) fn oldest<T>(
        &mut self,
        list: &List<T>,
        key: Key,
        key_of: impl Fn(&T) -> Key,
    ) -> Option<usize> {
        let head = self.head(list, key, self.bucket(key), key_of)?;
        loop {
            let oldest = self.links[head].oldest as usize;
            if list.holds(self.first + oldest) {
                return Some(self.first + oldest);
            }
            match self.links[oldest].next {
                END => return None,
                next => self.links[head].oldest = next,
            }
        }
    }

    #[inline(always)]
    fn head<T>(
        &self,
        list: &List<T>,
        key: Key,
        bucket: usize,
        key_of: impl Fn(&T) -> Key,
    ) -> Option<usize> {
        let mut head = self.buckets[bucket];
        while head != END {
            if key_of(&list[self.first + head as usize]) == key {
                return Some(head as usize);
            }
            head = self.links[head as usize].next_head;
        }
        None
    }

    #[inline(never)]
    fn sort_in<T>(&mut self, list: &List<T>, key_of: impl Fn(&T) -> Key) {
        let span = list.span();
        if self.layout != list.layout() || span.end - self.first > self.buckets.len() {
            (self.first, self.layout, self.classes) = (span.start, list.layout(), 0);
            self.links.clear();
            self.buckets.clear();
            self.buckets.resize((2 * span.len()).next_power_of_two(), END);
        }
        for position in self.first + self.links.len()..span.end {
            let (key, index) = (key_of(&list[position]), self.links.len() as u32);
            let (bucket, mut next_head) = (self.bucket(key), END);
            match self.head(list, key, bucket, &key_of) {
                Some(head) => {
                    let newest = std::mem::replace(&mut self.links[head].newest, index);
                    self.links[newest as usize].next = index;
                }
                None => next_head = std::mem::replace(&mut self.buckets[bucket], index),
            }
            self.links.push(Links { next: END, next_head, oldest: index, newest: index });
            self.classes |= 1 << key.class();
        }
    }

    #[inline(always)]
    fn bucket(&self, key: Key) -> usize {
        key.hash() as usize & (self.buckets.len() - 1)
    }
}
