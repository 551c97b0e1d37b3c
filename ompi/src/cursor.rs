//! Open MPI's convertor as a [`Pack`] and an [`Unpack`], for scattered and for device memory.

use std::cell::UnsafeCell;
use std::ops::Range;

use tagweave_common::{Pack, RecvBuffer, SendBuffer, Unpack};

use crate::bridge::{Opaque, Transfer, bridge_pack, bridge_seek, bridge_unpack};

/// Twice the largest predefined type, `long double _Complex`.
const SPARE: usize = 64;

/// A prepared convertor. Providers cut a message at any byte, but a convertor packs only whole
/// values, so the value that straddles a cut is packed into `spare` and handed out from there.
#[repr(C)]
pub(crate) struct Cursor {
    convertor: Opaque,
    spare_offset: usize,
    spare_len: usize,
    spare: [u8; SPARE],
}

impl Transfer {
    #[inline(always)]
    pub(crate) fn send_buffer(&self) -> SendBuffer {
        // SAFETY: the bridge keeps the memory and the cursor until the operation has ended.
        unsafe {
            if self.cursor.is_null() {
                SendBuffer::contiguous(self.base, self.len)
            } else {
                SendBuffer::packed(self.cursor.cast::<Packer>(), self.len)
            }
        }
    }

    #[inline(always)]
    pub(crate) fn receive_buffer(&self) -> RecvBuffer {
        // SAFETY: the bridge keeps the memory and the cursor until the operation has ended.
        unsafe {
            if self.cursor.is_null() {
                RecvBuffer::contiguous(self.base, self.len)
            } else {
                RecvBuffer::unpacked(self.cursor, self.len)
            }
        }
    }
}

/// [`Pack`] takes a shared reference, though only one thread at a time calls it.
#[repr(transparent)]
struct Packer(UnsafeCell<Cursor>);

impl Pack for Packer {
    fn pack(&self, mut offset: usize, mut piece: &mut [u8]) {
        // SAFETY: a provider packs one piece of a message at a time.
        let cursor = unsafe { &mut *self.0.get() };
        while !piece.is_empty() {
            let filled = cursor.pack_some(offset, piece);
            (offset, piece) = (offset + filled, &mut piece[filled..]);
        }
    }
}

impl Cursor {
    /// Fills the start of `piece`, and returns how much that is.
    fn pack_some(&mut self, offset: usize, piece: &mut [u8]) -> usize {
        if !self.spare_range().contains(&offset) {
            // SAFETY: the convertor is prepared, and writes no more than the length it is given.
            unsafe {
                let position = bridge_seek(self.convertor, offset);
                if position == offset
                    && let packed @ 1.. =
                        bridge_pack(self.convertor, piece.as_mut_ptr(), piece.len())
                {
                    return packed;
                }
                self.spare_offset = position;
                self.spare_len = bridge_pack(self.convertor, self.spare.as_mut_ptr(), SPARE);
            }
            assert!(self.spare_range().contains(&offset), "the convertor skipped byte {offset}");
        }
        let spare = &self.spare[offset - self.spare_offset..self.spare_len];
        let len = spare.len().min(piece.len());
        piece[..len].copy_from_slice(&spare[..len]);
        len
    }

    fn spare_range(&self) -> Range<usize> {
        self.spare_offset..self.spare_offset + self.spare_len
    }
}

impl Unpack for Cursor {
    fn unpack(&mut self, offset: usize, piece: &[u8]) {
        // SAFETY: the convertor is prepared, and reads no more than the length it is given.
        unsafe {
            let position = bridge_seek(self.convertor, offset);
            assert_eq!(position, offset, "an unpacking convertor can start at any byte");
            bridge_unpack(self.convertor, piece.as_ptr(), piece.len());
        }
    }
}
