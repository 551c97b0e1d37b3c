//! Views of user memory that outlive the call that lent them.
//!
//! An operation keeps its buffer until it completes, which no lifetime can express. The promise
//! is made once, in an `unsafe` constructor here, so the layers below need no `unsafe` to copy.

#![allow(unsafe_code)]

mod prefetch;

use std::{ptr, slice};

pub use prefetch::{prefetch_to_read, prefetch_to_write};

/// Scattered memory that is read as one run of bytes.
pub trait Pack {
    /// Fills `piece` with the bytes at `offset`. Pieces may be asked for in any order.
    fn pack(&self, offset: usize, piece: &mut [u8]);
}

/// Scattered memory that is written as one run of bytes.
pub trait Unpack {
    /// Stores `piece` at `offset`. Pieces may come in any order.
    fn unpack(&mut self, offset: usize, piece: &[u8]);
}

/// The bytes of a message to send: contiguous, or packed piece by piece.
#[derive(Clone, Copy, Debug)]
pub struct SendBuffer {
    base: *const u8,
    len: usize,
    pack: Option<unsafe fn(*const u8, usize, &mut [u8])>,
}

// SAFETY: the constructors require that any thread may read the memory.
unsafe impl Send for SendBuffer {}

impl SendBuffer {
    /// A message of no bytes.
    pub const EMPTY: Self = Self::from_static(&[]);

    /// Bytes that are never freed.
    pub const fn from_static(bytes: &'static [u8]) -> Self {
        Self { base: bytes.as_ptr(), len: bytes.len(), pack: None }
    }

    /// `len` zeros, which take no memory.
    pub const fn zeros(len: usize) -> Self {
        Self { base: ptr::dangling(), len, pack: Some(|_, _, piece| piece.fill(0)) }
    }

    /// Lends `len` bytes at `base`, which may be null when `len` is zero.
    ///
    /// # Safety
    /// The bytes stay readable and unchanged until the operation given this buffer completes.
    #[inline]
    pub unsafe fn contiguous(base: *const u8, len: usize) -> Self {
        Self { base: if len == 0 { ptr::dangling() } else { base }, len, pack: None }
    }

    /// Lends an object that packs to `len` bytes.
    ///
    /// # Safety
    /// `source` stays in place, and usable from whichever thread makes progress, until the
    /// operation given this buffer completes.
    #[inline]
    pub unsafe fn packed<P: Pack>(source: *const P, len: usize) -> Self {
        unsafe fn pack<P: Pack>(source: *const u8, offset: usize, piece: &mut [u8]) {
            // SAFETY: `source` is the `P` that `packed` was promised.
            unsafe { (*source.cast::<P>()).pack(offset, piece) }
        }
        Self { base: source.cast(), len, pack: Some(pack::<P>) }
    }

    /// A copy, made one [`field`] at a time.
    #[inline(always)]
    pub fn by_fields(&self) -> Self {
        Self { base: field(&self.base), len: field(&self.len), pack: field(&self.pack) }
    }

    /// The length of the message in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether the message has no bytes.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The whole message, if it is contiguous.
    #[inline]
    pub fn as_slice(&self) -> Option<&[u8]> {
        // SAFETY: `contiguous` was promised `len` readable bytes.
        self.pack.is_none().then(|| unsafe { slice::from_raw_parts(self.base, self.len) })
    }

    /// Fills `piece` with the bytes at `offset`.
    ///
    /// # Panics
    /// If the piece reaches past the end of the message.
    #[inline(always)]
    pub fn read(&self, offset: usize, piece: &mut [u8]) {
        assert!(offset <= self.len && piece.len() <= self.len - offset);
        // SAFETY: the range is inside what the constructor was promised.
        unsafe {
            match self.pack {
                None => copy(piece, slice::from_raw_parts(self.base.add(offset), piece.len())),
                Some(_) if piece.is_empty() => {}
                Some(pack) => pack(self.base, offset, piece),
            }
        }
    }
}

/// Room for a message: contiguous, or unpacked piece by piece.
#[derive(Clone, Copy, Debug)]
pub struct RecvBuffer {
    base: *mut u8,
    capacity: usize,
    unpack: Option<unsafe fn(*mut u8, usize, &[u8])>,
}

// SAFETY: the constructors require that any thread may write the memory.
unsafe impl Send for RecvBuffer {}

impl RecvBuffer {
    /// Room for nothing: whatever it receives is dropped.
    pub const EMPTY: Self = Self { base: ptr::dangling_mut(), capacity: 0, unpack: None };

    /// Lends `capacity` bytes at `base`, which may be null when `capacity` is zero.
    ///
    /// # Safety
    /// The bytes stay writable, and nothing else uses them, until the operation given this
    /// buffer completes.
    #[inline]
    pub unsafe fn contiguous(base: *mut u8, capacity: usize) -> Self {
        Self {
            base: if capacity == 0 { ptr::dangling_mut() } else { base },
            capacity,
            unpack: None,
        }
    }

    /// Lends an object that unpacks up to `capacity` bytes.
    ///
    /// # Safety
    /// `target` stays in place, unused by anything else and usable from whichever thread makes
    /// progress, until the operation given this buffer completes.
    #[inline]
    pub unsafe fn unpacked<U: Unpack>(target: *mut U, capacity: usize) -> Self {
        unsafe fn unpack<U: Unpack>(target: *mut u8, offset: usize, piece: &[u8]) {
            // SAFETY: `target` is the `U` that `unpacked` was promised.
            unsafe { (*target.cast::<U>()).unpack(offset, piece) }
        }
        Self { base: target.cast(), capacity, unpack: Some(unpack::<U>) }
    }

    /// A copy, made one [`field`] at a time.
    #[inline(always)]
    pub fn by_fields(&self) -> Self {
        Self {
            base: field(&self.base),
            capacity: field(&self.capacity),
            unpack: field(&self.unpack),
        }
    }

    /// How many bytes fit.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// The whole buffer, if it is contiguous. It is for writing only.
    #[inline]
    pub fn as_mut_slice(&mut self) -> Option<&mut [u8]> {
        // SAFETY: `contiguous` was promised sole use of `capacity` bytes.
        self.unpack
            .is_none()
            .then(|| unsafe { slice::from_raw_parts_mut(self.base, self.capacity) })
    }

    /// Stores `piece` at `offset`, and drops whatever lies past the capacity.
    #[inline(always)]
    pub fn write(&mut self, offset: usize, piece: &[u8]) {
        let fits = piece.len().min(self.capacity.saturating_sub(offset));
        if fits == 0 {
            return;
        }
        // SAFETY: the range is inside what the constructor was promised.
        unsafe {
            match self.unpack {
                None => {
                    copy(slice::from_raw_parts_mut(self.base.add(offset), fits), &piece[..fits])
                }
                Some(unpack) => unpack(self.base, offset, &piece[..fits]),
            }
        }
    }
}

/// Reads one field with a load of its own width.
///
/// Left alone, the compiler copies neighbouring fields with one wide load. If they have just been
/// stored one by one, that load waits until every earlier store has reached the cache, and after
/// a send those include stores to lines that the receiver holds.
#[inline(always)]
pub fn field<T: Copy>(field: &T) -> T {
    // SAFETY: a reference is valid to read.
    unsafe { ptr::read_volatile(field) }
}

/// `copy_from_slice` without the call for a few words, where the call costs more than the copy.
///
/// # Panics
/// If the lengths differ.
#[inline(always)]
pub fn copy(to: &mut [u8], from: &[u8]) {
    /// Copies the first and the last `N` bytes, which is all of up to twice as many.
    #[inline(always)]
    fn ends<const N: usize>(to: &mut [u8], from: &[u8]) {
        let last = from.len() - N;
        to[..N].copy_from_slice(&from[..N]);
        to[last..last + N].copy_from_slice(&from[last..last + N]);
    }

    assert_eq!(to.len(), from.len());
    let len = from.len();
    if (8..=16).contains(&len) {
        ends::<8>(to, from);
    } else if len > 32 {
        to.copy_from_slice(from);
    } else if len > 16 {
        ends::<16>(to, from);
    } else if len >= 4 {
        ends::<4>(to, from);
    } else if len > 0 {
        (to[0], to[len / 2], to[len - 1]) = (from[0], from[len / 2], from[len - 1]);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_write_never_passes_the_capacity() {
        let piece: Vec<u8> = (1..=40).collect();
        for capacity in 0..40 {
            for offset in 0..44 {
                let mut memory = [0; 64];
                // SAFETY: `memory` outlives the buffer.
                let mut buffer = unsafe { RecvBuffer::contiguous(memory.as_mut_ptr(), capacity) };
                buffer.write(offset, &piece);
                let expected =
                    |at| if (offset..capacity).contains(&at) { piece[at - offset] } else { 0 };
                assert_eq!(memory, std::array::from_fn(expected));
            }
        }
    }
}
