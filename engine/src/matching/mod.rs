//! The two queues of MPI matching, at a cost that does not grow with their depth.
//!
//! Each is a list in order of age. Most matches take its oldest entry, and hash nothing. When one
//! does not, the entries are put into hash bins, each entry once, and age decides between bins.

mod bins;
mod list;

use tagweave_common::{Envelope, Pattern, Rank, RemoteCid, Tag, TagFilter};

use self::bins::Bins;
use self::list::List;
pub use self::list::Serial;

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

    /// The envelope of a key that leaves nothing open.
    #[inline(always)]
    fn envelope(&self) -> Envelope {
        let (cid, source) = (self.cid_and_source as u32, (self.cid_and_source >> 32) as u32);
        Envelope { cid: RemoteCid(cid), source: Rank(source), tag: Tag(self.class_and_tag as i32) }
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
}

impl<T> Default for Posted<T> {
    fn default() -> Self {
        Self { list: List::default(), bins: Bins::default() }
    }
}

impl<T: Copy> Posted<T> {
    /// Whether no receive waits.
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.list.is_empty()
    }

    /// Whether [`push`](Self::push) would move no other entry.
    #[inline(always)]
    pub fn has_room(&self) -> bool {
        self.list.has_room()
    }

    /// Adds a receive, behind all others.
    #[inline(always)]
    pub fn push(&mut self, pattern: &Pattern, receive: T) -> Serial {
        self.list.push((Key::of_pattern(pattern), receive)).0
    }

    /// Takes out the oldest receive that accepts `envelope`.
    #[inline(always)]
    pub fn take(&mut self, envelope: &Envelope) -> Option<T> {
        let (oldest, (key, _)) = self.list.oldest()?;
        let position = if key.accepts(envelope) {
            oldest
        } else if self.list.span().len() == 1 {
            return None;
        } else {
            self.search(Key::of_envelope(envelope, 0))?
        };
        Some(self.remove(position))
    }

    /// Takes out a receive, if it is still there.
    pub fn withdraw(&mut self, receive: Serial) -> Option<T> {
        Some(self.remove(self.list.position_of(receive)?))
    }

    #[inline(never)]
    fn search(&mut self, exact: Key) -> Option<usize> {
        if self.list.is_shallow() {
            return self.list.find(|(key, _)| key.accepts(&exact.envelope()));
        }
        let key_of = |entry: &(Key, T)| entry.0;
        self.bins.catch_up(&self.list, key_of);
        if self.bins.classes() == 1 {
            return self.bins.oldest(&self.list, exact, key_of);
        }
        self.search_classes(&exact.envelope())
    }

    #[inline(never)]
    fn search_classes(&mut self, envelope: &Envelope) -> Option<usize> {
        let present = self.bins.classes();
        let keys = (0..CLASSES)
            .filter(|class| present >> class & 1 != 0)
            .map(|class| Key::of_envelope(envelope, class));
        keys.filter_map(|key| self.bins.oldest(&self.list, key, |entry| entry.0)).min()
    }

    #[inline(always)]
    fn remove(&mut self, position: usize) -> T {
        let receive = self.list[position].1;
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
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.list.is_empty()
    }

    /// Adds a message, behind all others.
    #[inline(always)]
    pub fn push(&mut self, envelope: Envelope, message: T) -> &mut T {
        &mut self.list.push((envelope, message)).1.1
    }

    /// The oldest message that `pattern` accepts.
    #[inline]
    pub fn peek(&mut self, pattern: &Pattern) -> Option<&(Envelope, T)> {
        let position = self.find(pattern)?;
        Some(&self.list[position])
    }

    /// Takes out the oldest message that `pattern` accepts.
    #[inline(always)]
    pub fn take(&mut self, pattern: &Pattern) -> Option<(Envelope, T)> {
        let position = self.find(pattern)?;
        let entry = self.list[position];
        self.list.remove(position);
        Some(entry)
    }

    #[inline(always)]
    fn find(&mut self, pattern: &Pattern) -> Option<usize> {
        let ((oldest, (envelope, _)), key) = (self.list.oldest()?, Key::of_pattern(pattern));
        if key.accepts(envelope) {
            Some(oldest)
        } else if self.list.is_shallow() {
            self.scan(key)
        } else if key.class() == 0 {
            self.search::<0>(key)
        } else {
            [Self::search::<1>, Self::search::<2>, Self::search::<3>][key.class() - 1](self, key)
        }
    }

    #[inline(never)]
    fn scan(&self, key: Key) -> Option<usize> {
        self.list.find(|(envelope, _)| key.accepts(envelope))
    }

    #[inline(never)]
    fn search<const CLASS: usize>(&mut self, key: Key) -> Option<usize> {
        let key_of = |entry: &(Envelope, T)| Key::of_envelope(&entry.0, CLASS);
        self.bins[CLASS].catch_up(&self.list, key_of);
        self.bins[CLASS].oldest(&self.list, key, key_of)
    }
}
