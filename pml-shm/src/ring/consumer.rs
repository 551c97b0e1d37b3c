//! The reading end of a ring. It trusts nothing that it finds there.

use std::slice;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use tagweave_common::{Arm, Loss, PeerId, prefetch_to_read};
use tagweave_engine::{Flow, Sink};

use super::shuttles::Place;
use super::{LINE, Memory, Shuttles, Word, answer, ask, slack};
use crate::copy::{self, Meter};

pub(crate) struct Consumer<M> {
    memory: M,
    /// How many slots and data bytes have been read, and how many of them the writer has been
    /// told of. All counts wrap.
    slots: u32,
    data: u32,
    slots_reported: u32,
    data_reported: u32,
    /// How much of the current frame's body is still to come.
    body_left: usize,
    meter: Meter,
    shuttles: Arc<Shuttles<M>>,
}

impl<M: Memory> Consumer<M> {
    pub(crate) fn new(memory: M, shuttles: Arc<Shuttles<M>>) -> Self {
        shuttles.add_theirs(&memory);
        Self {
            shuttles,
            memory,
            slots: 0,
            data: 0,
            slots_reported: 0,
            data_reported: 0,
            body_left: 0,
            meter: Meter::default(),
        }
    }

    #[inline(always)]
    pub(crate) fn has_frames(&self) -> bool {
        self.is_written(self.slots)
    }

    #[inline(always)]
    fn is_written(&self, slot: u32) -> bool {
        // Pairs with the release in `Producer::publish`.
        self.memory.stamp(slot).load(Acquire) == slot.wrapping_add(1)
    }

    /// Delivers the slot that [`has_frames`](Self::has_frames) saw, and those behind it, up to a
    /// ring's worth. It calls `wake` if the writer sleeps for want of room. Returns whether it has
    /// caught up with the writer between two frames, although the sink wants more.
    #[inline(always)]
    pub(crate) fn read(
        &mut self,
        peer: PeerId,
        sink: &mut impl Sink,
        mut wake: impl FnMut(),
    ) -> bool {
        let (first_slot, first_data) = (self.slots, self.data);
        loop {
            let flow = self.read_slot(peer, sink);
            self.slots = self.slots.wrapping_add(1);
            if self.slots.wrapping_sub(self.slots_reported) >= M::SLOTS.div_ceil(4)
                || self.data.wrapping_sub(self.data_reported) >= self.memory.data_len() / 4
            {
                self.report(&mut wake);
                if self.slots.wrapping_sub(first_slot) >= M::SLOTS
                    || self.data.wrapping_sub(first_data) >= self.memory.data_len() / 2
                {
                    return false;
                }
            }
            if flow == Flow::Enough || !self.has_frames() {
                return flow == Flow::More && self.body_left == 0;
            }
            if self.slots.wrapping_sub(first_slot).is_multiple_of(slack::RUN)
                && !self.is_written(self.slots.wrapping_add(slack::LEAD))
            {
                slack::wait_for(slack::LEAD);
            }
        }
    }

    /// Asks to be woken by the next frame.
    pub(crate) fn ask_for_frames(&mut self) -> Arm {
        let arm = ask::<M>(&self.memory.control().wants_frames);
        if self.has_frames() { Arm::Busy } else { arm }
    }

    /// Whether what has just been read from the sender's memory may be something else by now.
    pub(crate) fn is_forsaken(&self) -> bool {
        // Pairs with the one in `Producer::forsake`.
        M::heavy_fence();
        self.memory.control().forsaken.0.load(Relaxed) != 0
    }

    pub(crate) fn stop_asking(&mut self) {
        self.memory.control().wants_frames.0.store(0, Relaxed);
    }

    #[inline(always)]
    fn read_slot(&mut self, peer: PeerId, sink: &mut impl Sink) -> Flow {
        let short = self.memory.with_content(
            self.slots,
            #[inline(always)]
            |content| {
                // SAFETY: the writer has finished with this slot. The lengths are read once, so one
                // that lies and writes on can change only the bytes that are copied.
                let (piece, header, inline) =
                    unsafe { ((*content).piece, (*content).header, &(*content).inline) };
                let is_short = piece == 0 && self.body_left == 0;
                let body = inline.get(..header.body_len()).filter(|_| is_short)?;
                Some(sink.frame(peer, header, body))
            },
        );
        match short {
            Some(flow) => flow,
            None => self.read_piece(peer, sink),
        }
    }

    #[inline(never)]
    fn read_piece(&mut self, peer: PeerId, sink: &mut impl Sink) -> Flow {
        // SAFETY: as in `read_slot`.
        let (piece, place, header) = self.memory.with_content(self.slots, |content| unsafe {
            (u32::from((*content).piece), (*content).place, (*content).header)
        });
        let (len, begins) = (header.body_len(), self.body_left == 0);
        let left = if begins { len } else { self.body_left };
        if piece == 0 && !begins && left <= len {
            return sink.filled(peer, std::mem::take(&mut self.body_left));
        }
        let is_inside = piece > 0 && piece as usize <= left && left <= len;
        let found = match is_inside.then_some(Place(place).mirrored()) {
            Some(Place::RING) => {
                let start = self.data & (self.memory.data_len() - 1);
                self.data = self.data.wrapping_add(piece.next_multiple_of(LINE));
                (piece <= self.memory.data_len() - start).then_some((&self.memory, start))
            }
            Some(place) => {
                let offset = (len - left) as u32 % M::STRETCH;
                let found = self.shuttles.locate(place).filter(|_| offset + piece <= M::STRETCH);
                if found.is_some() && (piece as usize == left || offset + piece == M::STRETCH) {
                    self.shuttles.hold(place);
                }
                found.map(|(memory, start)| (memory, start + offset))
            }
            None => None,
        };
        let Some((memory, start)) = found else {
            sink.broken(peer, Loss::Failed("wrote a malformed frame to shared memory".into()));
            // No frame is that long, so nothing after this is taken for a new one.
            self.body_left = usize::MAX;
            return Flow::Enough;
        };
        self.body_left = left - piece as usize;
        if self.body_left > 0 {
            prefetch_to_read(self.memory.stamp(self.slots.wrapping_add(1)));
        }
        memory.with_data(
            start,
            piece,
            #[inline(always)]
            |data| {
                // SAFETY: the writer has finished with these bytes, and they are only copied.
                let bytes = unsafe { slice::from_raw_parts(data, piece as usize) };
                if begins && bytes.len() < copy::SHORTEST_PIECE {
                    return sink.frame(peer, header, bytes);
                }
                if begins {
                    sink.frame(peer, header, &[]);
                }
                self.meter.time(bytes.len(), || {
                    match sink.window(peer).and_then(|window| window.get_mut(..bytes.len())) {
                        Some(window) => {
                            copy::overwrite(window, bytes);
                            sink.filled(peer, bytes.len())
                        }
                        None => sink.body(peer, bytes),
                    }
                })
            },
        )
    }

    #[inline(never)]
    fn report(&mut self, wake: impl FnOnce()) {
        let control = self.memory.control();
        match self.meter.take_cost() {
            0 => {}
            cost => control.read.0.cost.store(cost, Relaxed),
        }
        // These pair with the acquires in `Producer::refresh`.
        control.read.0.data.store(self.data, Release);
        control.read.0.slots.store(self.slots, Release);
        (self.slots_reported, self.data_reported) = (self.slots, self.data);
        answer::<M>(&control.wants_room, wake);
    }
}
