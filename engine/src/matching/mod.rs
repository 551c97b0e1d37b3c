//! The two queues of MPI matching, at a cost that does not grow with their depth.
//!
//! Each is a list in order of age. Most matches take its oldest entry, and hash nothing. When one
//! does not, the entries are put into hash bins, each entry once, and age decides between bins.

mod bins;
mod list;

use tagweave_common::{Envelope, Pattern, Rank, RemoteCid, Tag, TagFilter};

use self::bins::Bins;
use self::list::List;
pub use self::list::Position;

/// Up to this depth, looking at every entry is cheaper than hashing.
const SHALLOW: usize = 8;

/// The ways to leave fields open: a bit for any source, and a bit for any tag.
const CLASSES: usize = 4;
const ANY_SOURCE: usize = 1;
const ANY_TAG: usize = 2;

/// A pattern, or an envelope as one class of pattern sees it. They match if they are equal.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Key {
    cid_and_source: u64,
    class_and_tag: u64,
}

impl Key {
    #[inline(always)]
    fn of_envelope(Envelope { cid, source, tag }: &Envelope, class: usize) -> Self {
        let source = if class & ANY_SOURCE == 0 { source.0 } else { 0 };
        // Any-tag still tells users' tags from the collectives' by their sign.
        let tag = if class & ANY_TAG == 0 { tag.0 } else { tag.0 >> 31 };
        Self {
            cid_and_source: u64::from(cid.0) | u64::from(source) << 32,
            class_and_tag: u64::from(tag as u32) | (class as u64) << 32,
        }
    }

    #[inline(always)]
    pub(crate) fn of_pattern(pattern: &Pattern) -> Self {
        let cid = RemoteCid(pattern.cid.0);
        if let (Some(source), TagFilter::Exactly(tag)) = (pattern.source, pattern.tag) {
            return Self::of_envelope(&Envelope { cid, source, tag }, 0);
        }
        let (tag, tag_class) = match pattern.tag {
            TagFilter::Exactly(tag) => (tag, 0),
            TagFilter::AnyUser => (Tag(0), ANY_TAG),
            TagFilter::AnyInternal => (Tag(-1), ANY_TAG),
        };
        let (source, source_class) =
            pattern.source.map_or((Rank(0), ANY_SOURCE), |source| (source, 0));
        Self::of_envelope(&Envelope { cid, source, tag }, tag_class | source_class)
    }

    #[inline]
    fn class(&self) -> usize {
        (self.class_and_tag >> 32) as usize % CLASSES
    }

    #[inline(always)]
    pub(crate) fn accepts(&self, envelope: &Envelope) -> bool {
        *self == Self::of_envelope(envelope, 0)
            || (self.class() != 0 && *self == Self::of_envelope(envelope, self.class()))
    }

    /// Neighbouring tags get neighbouring buckets, which then neither collide nor miss the cache.
    /// All else is mixed by a folded multiplication.
    #[inline]
    fn hash(&self) -> u64 {
        let product = u128::from(self.cid_and_source ^ 0x243f_6a88_85a3_08d3)
            * u128::from(self.class_and_tag >> 4 ^ 0x9e37_79b9_7f4a_7c15);
        (product as u64 ^ (product >> 64) as u64) ^ self.class_and_tag & 15
    }
}

/// Receives that wait for messages.
pub struct Posted<T> {
    list: List<(Key, T)>,
    bins: Bins,
    per_class: [u32; CLASSES],
}

impl<T> Default for Posted<T> {
    fn default() -> Self {
        Self { list: List::default(), bins: Bins::default(), per_class: [0; CLASSES] }
    }
}

impl<T: Copy> Posted<T> {
    /// Whether no receive waits.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.list.len() == 0
    }

    /// Adds a receive, behind all others.
    #[inline]
    pub fn push(&mut self, pattern: &Pattern, receive: T) -> Position {
        let key = Key::of_pattern(pattern);
        self.per_class[key.class()] += 1;
        self.list.push((key, receive))
    }

    /// Takes out the oldest receive that accepts `envelope`.
    #[inline]
    pub fn take(&mut self, envelope: &Envelope) -> Option<T> {
        let oldest = self.list.oldest()?;
        let position =
            if self.list[oldest].0.accepts(envelope) { oldest } else { self.search(envelope)? };
        Some(self.remove(position))
    }

    /// Takes out the receive at `position`, if one is there and it is the one meant.
    pub fn withdraw(&mut self, position: Position, is_meant: impl FnOnce(&T) -> bool) -> Option<T> {
        self.list.get(position).filter(|(_, receive)| is_meant(receive))?;
        Some(self.remove(position))
    }

    #[inline(never)]
    fn search(&mut self, envelope: &Envelope) -> Option<Position> {
        if self.list.len() <= SHALLOW {
            return self.list.find(|(key, _)| key.accepts(envelope));
        }
        let key_of = |entry: &(Key, T)| entry.0;
        self.bins.catch_up(&self.list, key_of);
        if self.per_class[0] as usize == self.list.len() {
            return self.bins.oldest(&self.list, Key::of_envelope(envelope, 0), key_of);
        }
        let mut best = None;
        for class in (0..CLASSES).filter(|class| self.per_class[*class] > 0) {
            if let Some(found) =
                self.bins.oldest(&self.list, Key::of_envelope(envelope, class), key_of)
                && best.is_none_or(|best| self.list.serial(found) < self.list.serial(best))
            {
                best = Some(found);
            }
        }
        best
    }

    #[inline]
    fn remove(&mut self, position: Position) -> T {
        let (key, receive) = self.list[position];
        self.per_class[key.class()] -= 1;
        self.bins.remove(position, self.list.serial(position), || key);
        self.list.remove(position);
        receive
    }
}

/// Messages that wait for receives.
pub struct Unexpected<T> {
    list: List<(Envelope, T)>,
    /// One set per class of pattern. A class that no receive uses costs nothing.
    bins: [Bins; CLASSES],
}

impl<T> Default for Unexpected<T> {
    fn default() -> Self {
        Self { list: List::default(), bins: Default::default() }
    }
}

impl<T: Copy> Unexpected<T> {
    /// Whether no message waits.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.list.len() == 0
    }

    /// Adds a message, behind all others.
    #[inline]
    pub fn push(&mut self, envelope: Envelope, message: T) {
        self.list.push((envelope, message));
    }

    /// The oldest message that `pattern` accepts.
    pub fn peek(&mut self, pattern: &Pattern) -> Option<&(Envelope, T)> {
        let position = self.find(pattern)?;
        Some(&self.list[position])
    }

    /// Takes out the oldest message that `pattern` accepts.
    #[inline(always)]
    pub fn take(&mut self, pattern: &Pattern) -> Option<(Envelope, T)> {
        let position = self.find(pattern)?;
        let (entry, serial) = (self.list[position], self.list.serial(position));
        for (class, bins) in self.bins.iter_mut().enumerate() {
            bins.remove(position, serial, || Key::of_envelope(&entry.0, class));
        }
        self.list.remove(position);
        Some(entry)
    }

    #[inline(always)]
    fn find(&mut self, pattern: &Pattern) -> Option<Position> {
        let (oldest, key) = (self.list.oldest()?, Key::of_pattern(pattern));
        if key.accepts(&self.list[oldest].0) { Some(oldest) } else { self.search(key) }
    }

    #[inline(never)]
    fn search(&mut self, key: Key) -> Option<Position> {
        if self.list.len() <= SHALLOW {
            return self.list.find(|(envelope, _)| key.accepts(envelope));
        }
        let key_of = |entry: &(Envelope, T)| Key::of_envelope(&entry.0, key.class());
        let bins = &mut self.bins[key.class()];
        bins.catch_up(&self.list, key_of);
        bins.oldest(&self.list, key, key_of)
    }
}
