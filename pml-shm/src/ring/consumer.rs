//! The reading end of a ring. It trusts nothing that it finds there.

use std::slice;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use tagweave_common::{Arm, Loss, PeerId};
use tagweave_engine::{Flow, Header, Sink};

use super::{LINE, Memory, Word, answer, ask};
use crate::copy::{self, Meter, prefetch_to_read};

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
}

impl<M: Memory> Consumer<M> {
    pub(crate) fn new(memory: M) -> Self {
        Self {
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
        // Pairs with the release in `Producer::publish`.
        self.memory.stamp(self.slots).load(Acquire) == self.slots.wrapping_add(1)
    }

    /// Delivers the slot that [`has_frames`](Self::has_frames) saw, and those behind it, up to a
    /// ring's worth. It calls `wake` if the writer sleeps for want of room.
    #[inline(always)]
    pub(crate) fn read(&mut self, peer: PeerId, sink: &mut impl Sink, mut wake: impl FnMut()) {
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
                    return;
                }
            }
            if flow == Flow::Enough || !self.has_frames() {
                return;
            }
        }
    }

    /// Asks to be woken by the next frame.
    pub(crate) fn ask_for_frames(&mut self) -> Arm {
        let arm = ask::<M>(&self.memory.control().wants_frames);
        if self.has_frames() { Arm::Busy } else { arm }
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
                match inline.get(..header.body_len()).filter(|_| piece == 0 && self.body_left == 0)
                {
                    Some(body) => Ok(sink.frame(peer, header, body)),
                    None => Err((piece, header)),
                }
            },
        );
        short.unwrap_or_else(|(piece, header)| self.read_piece(peer, header, piece, sink))
    }

    #[inline(never)]
    fn read_piece(
        &mut self,
        peer: PeerId,
        header: Header,
        piece: u32,
        sink: &mut impl Sink,
    ) -> Flow {
        let (data_len, begins) = (self.memory.data_len(), self.body_left == 0);
        let (start, left) =
            (self.data & (data_len - 1), if begins { header.body_len() } else { self.body_left });
        if piece == 0 || piece > data_len - start || piece as usize > left {
            sink.broken(peer, Loss::Failed("wrote a malformed frame to shared memory".into()));
            // No frame is that long, so nothing after this is taken for a new one.
            self.body_left = usize::MAX;
            return Flow::Enough;
        }
        self.body_left = left - piece as usize;
        if self.body_left > 0 {
            prefetch_to_read(self.memory.stamp(self.slots.wrapping_add(1)));
        }
        self.data = self.data.wrapping_add(piece.next_multiple_of(LINE));
        self.memory.with_data(start, piece, |data| {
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
        })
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
