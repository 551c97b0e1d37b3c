//! Bytes that tell where they came from, and buffers that tell what touched them.

use std::fmt::Arguments;

use tagweave::Rank;

/// What a buffer holds before anything is received into it.
pub(crate) const BLANK: u8 = 0xa5;

/// The bytes on each side of a [`Guarded`] buffer: more than any copy would round up by.
const GUARD: usize = 256;

/// Bytes in which no stretch looks like another, or like those of another sender or `serial`.
pub fn payload(len: usize, sender: Rank, serial: usize) -> Vec<u8> {
    let mut random = Random::new(u64::from(sender.0) << 32 ^ serial as u64);
    let mut bytes = vec![0; len.next_multiple_of(8)];
    bytes.as_chunks_mut().0.fill_with(|| random.next().to_le_bytes());
    bytes.truncate(len);
    bytes
}

/// As `assert_eq!`, but it prints the first difference in place of megabytes.
#[track_caller]
pub(crate) fn assert_bytes(found: &[u8], expected: &[u8], case: Arguments<'_>) {
    assert_eq!(found.len(), expected.len(), "{case}: the length is wrong");
    if found != expected {
        let at = found.iter().zip(expected).take_while(|(one, other)| one == other).count();
        panic!("{case}: byte {at} of {} is {:#x}, not {:#x}", found.len(), found[at], expected[at]);
    }
}

/// A buffer between guard bytes.
pub(crate) struct Guarded {
    bytes: Vec<u8>,
    start: usize,
    capacity: usize,
}

impl Guarded {
    pub fn new(capacity: usize) -> Self {
        Self::misaligned(capacity, 0)
    }

    /// One that starts `offset` bytes into a cache line.
    pub fn misaligned(capacity: usize, offset: usize) -> Self {
        let bytes = vec![BLANK; capacity + 2 * GUARD + 64 + offset];
        let start = GUARD + bytes.as_ptr().align_offset(64) + offset;
        Self { bytes, start, capacity }
    }

    pub fn buffer(&mut self) -> &mut [u8] {
        &mut self.bytes[self.start..][..self.capacity]
    }

    /// Checks that it starts with `message`, and that no other byte has changed.
    #[track_caller]
    pub fn assert_holds(&self, message: &[u8], case: Arguments<'_>) {
        assert_bytes(&self.bytes[self.start..][..message.len()], message, case);
        self.assert_blank_beyond(message.len(), case);
    }

    /// Checks that only its first `len` bytes have changed.
    #[track_caller]
    pub fn assert_blank_beyond(&self, len: usize, case: Arguments<'_>) {
        let blank = |bytes: &[u8]| bytes.iter().all(|&byte| byte == BLANK);
        assert!(blank(&self.bytes[..self.start]), "{case}: bytes before the buffer were written");
        assert!(blank(&self.bytes[self.start + len..]), "{case}: bytes past {len} were written");
    }
}

/// SplitMix64. Every rank must draw the same numbers from a seed, whatever it was built with.
pub struct Random(u64);

impl Random {
    /// The sequence for `seed`.
    pub fn new(seed: u64) -> Self {
        Self(seed)
    }

    pub(crate) fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ mixed >> 31
    }

    /// The next number, which is below `limit`.
    pub fn below(&mut self, limit: usize) -> usize {
        (self.next() % limit as u64) as usize
    }

    /// The numbers below `count`, in some order.
    pub fn order(&mut self, count: usize) -> Vec<usize> {
        let mut numbers: Vec<_> = (0..count).collect();
        numbers.sort_by_cached_key(|_| self.next());
        numbers
    }
}
