//! How payload is cut and copied into a ring.
//!
//! Ordinary stores are best between cores that share a cache, and stores that bypass it can be
//! twice as fast between cores that do not. A virtual machine does not tell which it has, and may
//! move them. So each ring times both ways now and then, and keeps the faster.

mod processor;

use std::time::Instant;

use tagweave_common::SendBuffer;

pub(crate) use self::processor::{OVERWRITE_FROM, overwrite};

/// Each piece costs its reader a cache miss on a slot, and no piece is read before it is whole.
pub(crate) const SHORTEST_PIECE: usize = 8 << 10;
pub(crate) const LONGEST_PIECE: usize = 32 << 10;
const _: () = assert!(LONGEST_PIECE <= u16::MAX as usize, "a slot holds it in 16 bits");
/// Shorter pieces are neither timed nor streamed: the clock and the fence would show.
const LONG: usize = 16 << 10;
/// One long piece in this many is timed, since reading the clock stalls the copies around it.
const SAMPLING: u32 = 7;
/// The laps of the ring in a period. The first still shows the way before, and is not counted.
const LAPS: usize = 4;
/// How many periods pass between two trials of the other way.
const PATIENCE: std::ops::RangeInclusive<u32> = 4..=64;

/// The length of the pieces of a body, a power of two.
pub(crate) fn piece_len(body_len: usize, ring_len: u32) -> u32 {
    ((body_len / 8).clamp(SHORTEST_PIECE, LONGEST_PIECE).next_power_of_two() as u32)
        .min(ring_len / 4)
}

/// A writer's choice between the two ways.
pub(crate) struct Strategy {
    streaming: bool,
    meter: Meter,
    /// The sum and the number of the costs that the reader has reported in this period.
    readers_costs: (u64, u64),
    last_heard: u32,

    lap: usize,
    copied: usize,
    phase: Phase,
    patience: u32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Phase {
    Settled { periods: u32, cost: u32 },
    Trial { to_beat: u32 },
}

impl Strategy {
    pub(crate) fn new(ring_len: u32) -> Self {
        let (phase, patience) = (Phase::Settled { periods: 0, cost: 0 }, *PATIENCE.start());
        Self {
            streaming: false,
            meter: Meter::default(),
            readers_costs: (0, 0),
            last_heard: 0,
            lap: ring_len as usize,
            copied: 0,
            phase,
            patience,
        }
    }

    /// Fills `piece`, which is in the ring and starts on a cache line, from `body` at `offset`.
    #[inline]
    pub(crate) fn copy_in(&mut self, body: &SendBuffer, offset: usize, piece: &mut [u8]) {
        let Some(bytes) = body.as_slice().map(|bytes| &bytes[offset..][..piece.len()]) else {
            return body.read(offset, piece);
        };
        if bytes.len() < LONG {
            return overwrite(piece, bytes);
        }
        let copy = if self.streaming { processor::stream } else { overwrite };
        self.meter.time(bytes.len(), || copy(piece, bytes));
        let before = self.copied;
        self.copied += bytes.len();
        if before < self.lap && self.copied >= self.lap {
            (self.meter, self.readers_costs) = (Meter::default(), (0, 0));
        } else if self.copied >= LAPS * self.lap {
            let (sum, reports) = self.readers_costs;
            let cost = self.meter.take_cost().saturating_add((sum / reports.max(1)) as u32);
            self.copied = 0;
            // Streaming also spends the memory's bandwidth, so it has to win clearly.
            self.end_period(if self.streaming { cost.saturating_add(cost / 6) } else { cost });
        }
    }

    pub(crate) fn hear_reader(&mut self, cost: u32) {
        if cost != std::mem::replace(&mut self.last_heard, cost) {
            self.readers_costs = (self.readers_costs.0 + u64::from(cost), self.readers_costs.1 + 1);
        }
    }

    fn end_period(&mut self, measured: u32) {
        self.phase = match self.phase {
            Phase::Settled { periods, cost } => {
                let cost = if cost == 0 { measured } else { cost.midpoint(measured) };
                if periods + 1 < self.patience {
                    Phase::Settled { periods: periods + 1, cost }
                } else {
                    self.streaming = !self.streaming;
                    Phase::Trial { to_beat: cost }
                }
            }
            Phase::Trial { to_beat } if measured < to_beat => {
                self.patience = *PATIENCE.start();
                Phase::Settled { periods: 0, cost: measured }
            }
            Phase::Trial { to_beat } => {
                self.streaming = !self.streaming;
                self.patience = (2 * self.patience).min(*PATIENCE.end());
                Phase::Settled { periods: 0, cost: to_beat }
            }
        };
    }
}

/// Times a sample of the long copies at one end of a ring.
#[derive(Default)]
pub(crate) struct Meter {
    copies: u32,
    nanoseconds: u64,
    bytes: u64,
}

impl Meter {
    #[inline]
    pub(crate) fn time<T>(&mut self, len: usize, copy: impl FnOnce() -> T) -> T {
        self.copies = self.copies.wrapping_add((len >= LONG).into());
        let start = (len >= LONG && self.copies.is_multiple_of(SAMPLING)).then(Instant::now);
        let result = copy();
        if let Some(start) = start {
            self.nanoseconds += start.elapsed().as_nanos() as u64;
            self.bytes += len as u64;
        }
        result
    }

    /// Nanoseconds per mebibyte since the last call, or zero if nothing was timed.
    pub(crate) fn take_cost(&mut self) -> u32 {
        let cost = self.nanoseconds.saturating_mul(1 << 20).checked_div(self.bytes).unwrap_or(0);
        (self.nanoseconds, self.bytes) = (0, 0);
        cost.try_into().unwrap_or(u32::MAX)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ring_follows_the_faster_way_when_that_changes() {
        let mut strategy = Strategy::new(1 << 16);
        for faster in [true, false, true] {
            let mut on_the_faster = 0;
            for _ in 0..2000 {
                on_the_faster += u32::from(strategy.streaming == faster);
                strategy.end_period(if strategy.streaming == faster { 100 } else { 250 });
            }
            assert!(on_the_faster > 1800, "{on_the_faster}");
        }
    }

    #[test]
    fn both_ways_copy_every_length_at_every_alignment() {
        let from: Vec<u8> = (0..1200).map(|at| (at % 251) as u8).collect();
        for copy in [overwrite, processor::stream] {
            for (start, len) in
                (0..17).flat_map(|start| [0, 1, 15, 16, 65, 511, 512, 1100].map(|len| (start, len)))
            {
                let mut to = vec![0xff; 1200];
                copy(&mut to[start..start + len], &from[3..3 + len]);
                assert_eq!(to[start..start + len], from[3..3 + len]);
                assert!(to[..start].iter().chain(&to[start + len..]).all(|byte| *byte == 0xff));
            }
        }
    }
}
