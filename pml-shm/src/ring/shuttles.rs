//! Buffers that go back and forth between the two processes of a pair.
//!
//! A cache line that a core has just read is one that it can write cheaply, whereas a line of its
//! own ring must first be taken back from the reader. So each ring's memory has some more buffers,
//! *shuttles*, each of which belongs to whoever last read from it. An answer, or the next step of
//! an exchange, then goes into warm memory. A writer that holds none uses its ring.
//!
//! A body is cut into stretches of a shuttle's length, and each goes one way or the other.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use super::Memory;

/// The most shuttles behind one ring.
const MOST: u32 = 32;

/// Where a stretch lies, as one end sees it. Any byte is one, though it may name no memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Place(pub(super) u8);

/// One process's view of the shuttles. Its two ends share it, but never at the same moment.
pub(crate) struct Shuttles<M> {
    /// The memory of the ring that this end writes, and of the one that it reads.
    memories: [OnceLock<M>; 2],
    /// Those that this process may write, the warmest last.
    held: [AtomicU8; 2 * MOST as usize],
    count: AtomicU8,
}

impl Place {
    pub(super) const RING: Self = Self(0);
    /// The bit of a shuttle that lies behind the other end's ring. Its number, from 1, is above it.
    const THEIRS: u8 = 1;

    /// The same place, as the other end sees it.
    #[inline]
    pub(super) fn mirrored(self) -> Self {
        if self.0 <= Self::THEIRS { self } else { Self(self.0 ^ Self::THEIRS) }
    }
}

impl<M> Default for Shuttles<M> {
    fn default() -> Self {
        Self {
            memories: Default::default(),
            held: std::array::from_fn(|_| 0.into()),
            count: 0.into(),
        }
    }
}

impl<M: Memory> Shuttles<M> {
    pub(super) fn add_ours(&self, memory: &M) {
        self.memories[0].get_or_init(|| memory.clone());
        (1..=count_behind(memory)).for_each(|number| self.hold(Place((number << 1) as u8)));
    }

    pub(super) fn add_theirs(&self, memory: &M) {
        self.memories[1].get_or_init(|| memory.clone());
    }

    /// The memory that a shuttle is in, and where it starts.
    #[inline]
    pub(super) fn locate(&self, place: Place) -> Option<(&M, u32)> {
        let memory = self.memories[usize::from(place.0 & Place::THEIRS)].get()?;
        let index = u32::from(place.0 >> 1).checked_sub(1)?;
        (index < count_behind(memory)).then(|| (memory, memory.data_len() + index * M::STRETCH))
    }

    #[inline]
    pub(super) fn holds_any(&self) -> bool {
        self.count.load(Relaxed) > 0
    }

    /// The place for a stretch. A shuttle passes to the reader with the last piece of it.
    #[inline]
    pub(super) fn take(&self) -> Place {
        let Some(rest) = self.count.load(Relaxed).checked_sub(1) else { return Place::RING };
        self.count.store(rest, Relaxed);
        Place(self.held[usize::from(rest)].load(Relaxed))
    }

    /// Notes that all of a shuttle's stretch has been read.
    #[inline]
    pub(super) fn hold(&self, place: Place) {
        let count = self.count.load(Relaxed);
        // Only a peer that lies can hand over more than there are.
        if let Some(top) = self.held.get(usize::from(count)) {
            top.store(place.0, Relaxed);
            self.count.store(count + 1, Relaxed);
        }
    }
}

#[inline]
fn count_behind<M: Memory>(memory: &M) -> u32 {
    (shuttles_len(memory.data_len() as usize) as u32 / M::STRETCH).min(MOST)
}

/// The room for shuttles behind a ring with `data_len` bytes.
pub(crate) const fn shuttles_len(data_len: usize) -> usize {
    data_len / 2
}
