//! The writing end of a ring.

use std::slice;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use tagweave_common::{Arm, copy};
use tagweave_engine::{Frame, Header};

use super::{Content, INLINE, LINE, Memory, Word, answer, ask};
use crate::copy::{self, Strategy};

/// How many frames ahead cache lines are taken from the reader, so that a stream of stores does
/// not wait for each. Further ahead, the reader's own prefetcher takes them back first.
const AHEAD: u32 = 5;

pub(crate) struct Producer<M> {
    memory: M,
    /// How many slots and data bytes have been written, and how many of them are known to be read.
    /// All counts wrap.
    slots: u32,
    data: u32,
    slots_read: u32,
    data_read: u32,
    strategy: Strategy,
}

impl<M: Memory> Producer<M> {
    pub(crate) fn new(memory: M) -> Self {
        Self {
            strategy: Strategy::new(memory.data_len()),
            memory,
            slots: 0,
            data: 0,
            slots_read: 0,
            data_read: 0,
        }
    }

    /// Writes what fits of a frame, and calls `wake` if the reader sleeps. Returns whether all did.
    #[inline(always)]
    pub(crate) fn write(&mut self, frame: &mut Frame, wake: impl FnMut()) -> bool {
        let len = frame.header.body_len();
        if len > INLINE {
            return self.write_pieces(frame, wake);
        }
        if !self.finds(Self::has_slot) {
            return false;
        }
        let fill = |inline: &mut [u8; INLINE]| frame.body.read(0, &mut inline[..len]);
        self.publish(frame.header.by_fields(), 0, fill, wake);
        true
    }

    /// As [`write`](Self::write), if the frame fits one slot that is known to be free.
    #[inline(always)]
    pub(crate) fn write_short(&mut self, header: Header, body: &[u8], wake: impl FnOnce()) -> bool {
        let fits = body.len() <= INLINE && self.has_slot();
        if fits {
            self.publish(
                header,
                0,
                #[inline(always)]
                |inline| copy(&mut inline[..body.len()], body),
                wake,
            );
        }
        fits
    }

    /// Asks to be woken when there is more room.
    pub(crate) fn ask_for_room(&mut self) -> Arm {
        let arm = ask::<M>(&self.memory.control().wants_room);
        if self.refresh() { Arm::Busy } else { arm }
    }

    #[inline(never)]
    fn write_pieces(&mut self, frame: &mut Frame, mut wake: impl FnMut()) -> bool {
        let (len, data_len) = (frame.header.body_len(), self.memory.data_len());
        let step = copy::piece_len(len, data_len);
        let mut offset = frame.taken.saturating_sub(Header::LEN);
        while offset < len {
            let start = self.data & (data_len - 1);
            let piece = (len - offset).min(step.min(data_len - start) as usize) as u32;
            if !self.finds(|ring| ring.has_slot() && ring.room() >= piece) {
                return false;
            }
            self.memory.with_data(start, piece, |data| {
                // SAFETY: the reader has finished with these bytes, as the acquire in `refresh` saw.
                self.strategy.copy_in(&frame.body, offset, unsafe {
                    slice::from_raw_parts_mut(data, piece as usize)
                });
            });
            self.data = self.data.wrapping_add(piece.next_multiple_of(LINE));
            self.publish(frame.header.by_fields(), piece, |_| {}, &mut wake);
            offset += piece as usize;
            frame.taken = Header::LEN + offset;
        }
        if len < copy::OVERWRITE_FROM {
            self.claim_data((len as u32).next_multiple_of(LINE));
        }
        true
    }

    /// Fetches the lines that a later frame will need if the bodies keep this length.
    fn claim_data(&mut self, len: u32) {
        let ahead = (AHEAD - 1) * len;
        if self.finds(|ring| ring.room() >= ahead + len) {
            for offset in (ahead..ahead + len).step_by(LINE as usize) {
                let start = self.data.wrapping_add(offset) & (self.memory.data_len() - 1);
                self.memory.with_data(start, 0, |line| copy::prefetch_to_write(line));
            }
        }
    }

    #[inline(always)]
    fn publish(
        &mut self,
        header: Header,
        piece: u32,
        fill: impl FnOnce(&mut [u8; INLINE]),
        wake: impl FnOnce(),
    ) {
        let slot = self.slots;
        self.memory.with_content(
            slot,
            #[inline(always)]
            |content| {
                // SAFETY: the reader has finished with this slot, as the acquire in `refresh` saw.
                let content: &mut Content = unsafe { &mut *content };
                fill(&mut content.inline);
                (content.piece, content.header) = (piece, header);
            },
        );
        self.slots = slot.wrapping_add(1);
        // Pairs with the acquire in `Consumer::has_frames`.
        self.memory.stamp(slot).store(self.slots, Release);
        copy::prefetch_to_write(self.memory.stamp(slot.wrapping_add(AHEAD)));
        answer::<M>(&self.memory.control().wants_frames, wake);
    }

    /// Whether there is `enough` room. The reader's cache line is fetched only if there seems not to be.
    #[inline(always)]
    fn finds(&mut self, enough: impl Fn(&Self) -> bool) -> bool {
        enough(self) || (self.refresh() && enough(self))
    }

    #[inline(always)]
    fn has_slot(&self) -> bool {
        self.slots.wrapping_sub(self.slots_read) < M::SLOTS
    }

    fn room(&self) -> u32 {
        self.memory.data_len().saturating_sub(self.data.wrapping_sub(self.data_read))
    }

    /// Learns what the reader has finished with. Returns whether that is more than before.
    #[inline(never)]
    fn refresh(&mut self) -> bool {
        let read = &self.memory.control().read.0;
        // These pair with the releases in `Consumer::report`.
        let now = (read.slots.load(Acquire), read.data.load(Acquire));
        self.strategy.hear_reader(read.cost.load(Relaxed));
        now != (
            std::mem::replace(&mut self.slots_read, now.0),
            std::mem::replace(&mut self.data_read, now.1),
        )
    }
}
