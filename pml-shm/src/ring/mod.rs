//! A queue of frames from one process to another.
//!
//! A frame takes one or more *slots*, each a cache line. The first has its header, and a short
//! body too. A longer body goes through the *data* bytes in pieces, with a slot for each, so that
//! the receiver copies one piece out while the sender copies the next one in.
//!
//! The receiver polls only the next slot, and tells what it has read once per quarter of the ring.

#![allow(unsafe_code)]

mod consumer;
#[cfg(test)]
mod model;
mod producer;
mod shuttles;
mod slack;

use std::sync::atomic::{AtomicU32, Ordering};

use tagweave_common::Arm;
use tagweave_engine::Header;

pub(crate) use self::consumer::Consumer;
pub(crate) use self::producer::Producer;
pub(crate) use self::shuttles::{Shuttles, shuttles_len};
pub(crate) use self::slack::Slack;

/// The longest body that fits a slot.
const INLINE: usize = 32;
/// Pieces start at multiples of this, so that no two share a cache line.
const LINE: u32 = 64;

/// The memory of a ring: shared memory, or loom's model of it. Slots are numbered without end.
pub(crate) trait Memory: Clone {
    type Word: Word;
    const SLOTS: u32;
    /// The length of a [shuttle](shuttles), a power of two.
    const STRETCH: u32;

    /// A power of two. The shuttles follow that many bytes.
    fn data_len(&self) -> u32;
    fn control(&self) -> &Control<Self::Word>;
    /// One more than the number of the slot that was last written here.
    fn stamp(&self, slot: u32) -> &Self::Word;
    fn with_content<T>(&self, slot: u32, access: impl FnOnce(*mut Content) -> T) -> T;
    fn with_data<T>(&self, start: u32, len: u32, access: impl FnOnce(*mut u8) -> T) -> T;

    /// Comes between publishing something and looking for a sleeper. A real fence here would
    /// stall each send until its cache line has crossed, so the processor may still hold the store
    /// back for a moment and miss a sleeper; that one's first sleep is short for this reason.
    fn light_fence();
    /// Comes between announcing a sleep and the last look.
    fn heavy_fence();
}

/// What a slot holds beside its stamp.
#[derive(Clone, Copy)]
#[repr(C, packed(4))]
pub(crate) struct Content {
    /// The length of this slot's piece of the data; zero if the body is `inline`, or is cut short.
    piece: u16,
    /// The [`Place`](shuttles::Place) of the piece, as the writer sees it.
    place: u8,
    header: Header,
    inline: [u8; INLINE],
}

/// Each part has a pair of cache lines to itself, since they are fetched in pairs.
#[derive(Default)]
#[repr(C)]
pub(crate) struct Control<W> {
    read: Apart<Read<W>>,
    wants_frames: Apart<W>,
    wants_room: Apart<W>,
    /// Set once the sender has given the receiver up.
    forsaken: Apart<W>,
}

/// What the receiver has finished with.
#[derive(Default)]
#[repr(C)]
struct Read<W> {
    slots: W,
    data: W,
    /// Its recent time to copy a piece out, for [`Strategy`](crate::copy::Strategy).
    cost: W,
}

#[derive(Default)]
#[repr(C, align(128))]
struct Apart<T>(T);

/// An `AtomicU32`.
pub(crate) trait Word {
    fn load(&self, order: Ordering) -> u32;
    fn store(&self, value: u32, order: Ordering);
    fn swap(&self, value: u32, order: Ordering) -> u32;
}

macro_rules! word {
    ($type:ty) => {
        impl Word for $type {
            #[inline(always)]
            fn load(&self, order: Ordering) -> u32 {
                <$type>::load(self, order)
            }

            #[inline(always)]
            fn store(&self, value: u32, order: Ordering) {
                <$type>::store(self, value, order)
            }

            #[inline(always)]
            fn swap(&self, value: u32, order: Ordering) -> u32 {
                <$type>::swap(self, value, order)
            }
        }
    };
}

word!(AtomicU32);
#[cfg(test)]
word!(loom::sync::atomic::AtomicU32);

/// Asks the other end for a wake-up. The caller then looks once more, and if it finds nothing
/// sleeps as the answer says: only briefly after a new request, which the other end may have missed.
fn ask<M: Memory>(flag: &Apart<M::Word>) -> Arm {
    let standing = flag.0.swap(1, Ordering::Relaxed) != 0;
    // Pairs with the fence in `answer`.
    M::heavy_fence();
    if standing { Arm::Sleep } else { Arm::PollOnly }
}

/// Wakes the other end, once, if it has asked.
#[inline(always)]
fn answer<M: Memory>(flag: &Apart<M::Word>, wake: impl FnOnce()) {
    M::light_fence();
    if flag.0.load(Ordering::Relaxed) != 0 && flag.0.swap(0, Ordering::Relaxed) != 0 {
        wake();
    }
}
