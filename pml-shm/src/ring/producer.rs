//! The writing end of a ring.

use std::slice;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use tagweave_common::{Arm, copy, prefetch_to_write};
use tagweave_engine::{Frame, Header};

use super::shuttles::Place;
use super::{Content, INLINE, LINE, Memory, Shuttles, Word, answer, ask, shuttles_len};
use crate::copy::{self, Strategy};

/// How many frames ahead cache lines are taken from the reader, so that a stream of stores does
/// not wait for each. Further ahead, the reader's own prefetcher takes them back first.
const AHEAD: u32 = 5;

const NO_PIECE: (u32, Place) = (0, Place::RING);

pub(crate) struct Producer<M> {
    memory: M,
    /// How many slots and data bytes have been written, and how many of them are known to be read.
    /// All counts wrap.
    slots: u32,
    data: u32,
    slots_read: u32,
    data_read: u32,
    strategy: Strategy,
    shuttles: Arc<Shuttles<M>>,
    /// Where the stretch that is being written goes.
    place: Place,
    /// Whether the last write stopped although there was room.
    pausing: bool,
}

impl<M: Memory> Producer<M> {
    pub(crate) fn new(memory: M, shuttles: Arc<Shuttles<M>>) -> Self {
        shuttles.add_ours(&memory);
        Self {
            shuttles,
            place: Place::RING,
            pausing: false,
            strategy: Strategy::new(memory.data_len()),
            memory,
            slots: 0,
            data: 0,
            slots_read: 0,
            data_read: 0,
        }
    }

    /// Writes a frame, or some of it, and calls `wake` if the reader sleeps. Returns whether all did.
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
        self.publish(frame.header.by_fields(), NO_PIECE, fill, wake);
        true
    }

    /// As [`write`](Self::write), if there is room for all of the frame with one slot.
    #[inline(always)]
    pub(crate) fn write_short(&mut self, header: Header, body: &[u8], wake: impl FnOnce()) -> bool {
        if !self.finds(Self::has_slot) {
            return false;
        }
        if body.len() > INLINE {
            let Some(piece) = self.copy_one_piece(body) else { return false };
            self.publish(header, (piece, self.place), |_| {}, wake);
            if body.len() < copy::OVERWRITE_FROM && self.place == Place::RING {
                self.claim_data(piece.next_multiple_of(LINE));
            }
            return true;
        }
        self.publish(
            header,
            NO_PIECE,
            #[inline(always)]
            |inline| copy(&mut inline[..body.len()], body),
            wake,
        );
        true
    }

    /// Tells the receiver that the buffers of unfinished sends may change from now on.
    pub(crate) fn forsake(self) {
        self.memory.control().forsaken.0.store(1, Relaxed);
        // Pairs with the one in `Consumer::is_forsaken`.
        M::heavy_fence();
    }

    /// Asks to be woken when there is more room.
    pub(crate) fn ask_for_room(&mut self) -> Arm {
        let arm = ask::<M>(&self.memory.control().wants_room);
        if self.refresh() || self.pausing { Arm::Busy } else { arm }
    }

    #[inline(never)]
    fn write_pieces(&mut self, frame: &mut Frame, mut wake: impl FnMut()) -> bool {
        let len = frame.header.body_len();
        let step = copy::piece_len(len, self.memory.data_len());
        let mut offset = frame.taken.saturating_sub(Header::LEN);
        self.pausing = false;
        let turn_ends = offset + shuttles_len(self.memory.data_len() as usize);
        while offset < len {
            if !self.finds(Self::has_slot) {
                return false;
            }
            if frame.unwanted {
                self.publish(frame.header, NO_PIECE, |_| {}, &mut wake);
                return true;
            }
            let into_stretch = offset as u32 % M::STRETCH;
            if into_stretch == 0 {
                // In an exchange, the shuttles come back if this end reads before it goes on.
                let has_run_out = self.place != Place::RING && !self.shuttles.holds_any();
                if has_run_out && offset >= turn_ends && frame.header.was_asked_for() {
                    self.pausing = true;
                    return false;
                }
                self.place = self.shuttles.take();
            }
            let Some(piece) = self.fill_piece(
                into_stretch,
                (len - offset).min(step.min(M::STRETCH - into_stretch) as usize) as u32,
                #[inline(always)]
                |strategy, room| strategy.copy_in(&frame.body, offset, room),
            ) else {
                return false;
            };
            self.publish(frame.header.by_fields(), (piece, self.place), |_| {}, &mut wake);
            offset += piece as usize;
            frame.taken = Header::LEN + offset;
        }
        true
    }

    /// Copies all of a body and returns its length, if there is room for it in one piece.
    #[inline(never)]
    fn copy_one_piece(&mut self, body: &[u8]) -> Option<u32> {
        let len = (body.len() <= copy::SHORTEST_PIECE.min(M::STRETCH as usize))
            .then_some(body.len() as u32)?;
        self.place = self.shuttles.take();
        let before_the_end = self.memory.data_len() - (self.data & (self.memory.data_len() - 1));
        if self.place == Place::RING && len > before_the_end {
            return None;
        }
        self.fill_piece(0, len, |_, room| copy::overwrite(room, body))
    }

    /// Has up to `most` bytes at `offset` of a stretch filled in. Returns how many, unless there is
    /// no room.
    #[inline(always)]
    fn fill_piece(
        &mut self,
        offset: u32,
        most: u32,
        fill: impl FnOnce(&mut Strategy, &mut [u8]),
    ) -> Option<u32> {
        let (memory, start, piece) = if self.place == Place::RING {
            let start = self.data & (self.memory.data_len() - 1);
            let piece = most.min(self.memory.data_len() - start);
            if !self.finds(|ring| ring.room() >= piece) {
                return None;
            }
            self.data = self.data.wrapping_add(piece.next_multiple_of(LINE));
            (&self.memory, start, piece)
        } else {
            let (memory, start) = self.shuttles.locate(self.place)?;
            (memory, start + offset, most)
        };
        memory.with_data(
            start,
            piece,
            #[inline(always)]
            |data| {
                // SAFETY: the reader has finished with these bytes, as the acquire in `refresh` saw,
                // or the one in `Consumer::has_frames` for a shuttle.
                let room = unsafe { slice::from_raw_parts_mut(data, piece as usize) };
                fill(&mut self.strategy, room);
            },
        );
        Some(piece)
    }

    /// Fetches the lines that a later frame will need if the bodies keep this length.
    fn claim_data(&mut self, len: u32) {
        let ahead = (AHEAD - 1) * len;
        if self.finds(|ring| ring.room() >= ahead + len) {
            for offset in (ahead..ahead + len).step_by(LINE as usize) {
                let start = self.data.wrapping_add(offset) & (self.memory.data_len() - 1);
                self.memory.with_data(start, 0, |line| prefetch_to_write(line));
            }
        }
    }

    #[inline(always)]
    fn publish(
        &mut self,
        header: Header,
        (piece, place): (u32, Place),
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
                (content.piece, content.place, content.header) = (piece as u16, place.0, header);
            },
        );
        self.slots = slot.wrapping_add(1);
        // Pairs with the acquire in `Consumer::has_frames`.
        self.memory.stamp(slot).store(self.slots, Release);
        prefetch_to_write(self.memory.stamp(slot.wrapping_add(AHEAD)));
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

#[cfg(test)]
mod tests {
    use tagweave_common::SendBuffer;

    use super::*;
    use crate::mapping::{Mapping, SMALLEST_DATA};

    /// The sender of an eager message may go on to compute, and nobody could fetch the rest.
    #[test]
    fn only_a_body_that_was_asked_for_pauses_when_the_shuttles_run_out() {
        const LEN: usize = SMALLEST_DATA + shuttles_len(SMALLEST_DATA);
        for kind in 0..=2 {
            let memory = Mapping::create(SMALLEST_DATA).unwrap().0;
            let mut ring = Producer::new(memory, Default::default());
            let header: Header = bytemuck::cast([0, 0, (LEN as u64) << 8 | kind]);
            let body = SendBuffer::zeros(LEN);
            let mut frame = Frame { header, body, taken: 0, awaited: true, unwanted: false };
            if header.was_asked_for() {
                assert!(!ring.write(&mut frame, || ()));
                assert_eq!(ring.ask_for_room(), Arm::Busy);
            }
            assert!(ring.write(&mut frame, || ()));
        }
    }
}
