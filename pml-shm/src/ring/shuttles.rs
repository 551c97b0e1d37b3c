//! Buffers that go back and forth between the two processes of a pair.
//!
//! A cache line that a core has just read is one that it can write cheaply, whereas a line of its
//! own ring must first be taken back from the reader. So each ring's memory has one more buffer,
//! a *shuttle*, which belongs to whoever last read a body from it. An answer, or the next step of
//! an exchange, then goes into warm memory. A writer that holds none uses its ring.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use super::Memory;

/// Where a body lies, as one end sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, bytemuck::CheckedBitPattern)]
#[repr(u8)]
pub(super) enum Place {
    Ring,
    /// The shuttle behind the ring that this end writes.
    OurShuttle,
    TheirShuttle,
}

/// One process's view of the two shuttles. Its two ends share it, but never at the same moment.
pub(crate) struct Shuttles<M> {
    ours: OnceLock<M>,
    theirs: OnceLock<M>,
    /// Those that this process may write, the warmer first.
    held: [AtomicU8; 2],
}

impl Place {
    pub(super) fn from_code(code: u8) -> Option<Self> {
        bytemuck::checked::try_cast(code).ok()
    }

    /// The same place, as the other end sees it.
    pub(super) fn mirrored(self) -> Self {
        match self {
            Self::Ring => Self::Ring,
            Self::OurShuttle => Self::TheirShuttle,
            Self::TheirShuttle => Self::OurShuttle,
        }
    }
}

impl<M> Default for Shuttles<M> {
    fn default() -> Self {
        Self { ours: OnceLock::new(), theirs: OnceLock::new(), held: Default::default() }
    }
}

impl<M: Memory> Shuttles<M> {
    pub(super) fn add_ours(&self, memory: &M) {
        self.ours.get_or_init(|| memory.clone());
        self.hold(Place::OurShuttle);
    }

    pub(super) fn add_theirs(&self, memory: &M) {
        self.theirs.get_or_init(|| memory.clone());
    }

    /// The memory of a shuttle that has room for `len` bytes. They start at its `data_len`.
    #[inline]
    pub(super) fn memory(&self, place: Place, len: usize) -> Option<&M> {
        let memory = match place {
            Place::Ring => None,
            Place::OurShuttle => self.ours.get(),
            Place::TheirShuttle => self.theirs.get(),
        };
        memory.filter(|memory| len <= shuttle_len(memory.data_len() as usize))
    }

    /// The place for a body of `len` bytes. A shuttle passes to the reader with it.
    #[inline]
    pub(super) fn take(&self, len: usize) -> Place {
        let warmer = Place::from_code(self.held[0].load(Relaxed));
        let Some(place) = warmer.filter(|place| self.memory(*place, len).is_some()) else {
            return Place::Ring;
        };
        self.held[0].store(self.held[1].load(Relaxed), Relaxed);
        self.held[1].store(Place::Ring as u8, Relaxed);
        place
    }

    /// Notes that all of a shuttle's body has been read.
    #[inline]
    pub(super) fn hold(&self, place: Place) {
        self.held[1].store(self.held[0].load(Relaxed), Relaxed);
        self.held[0].store(place as u8, Relaxed);
    }
}

/// The length of the shuttle behind a ring with `data_len` bytes.
pub(crate) const fn shuttle_len(data_len: usize) -> usize {
    data_len / 2
}
