//! Open MPI's convertor as a [`Pack`] and an [`Unpack`], for scattered and for device memory.

use std::cell::UnsafeCell;
use std::ops::Range;

use tagweave_common::{Pack, RecvBuffer, SendBuffer, Unpack};

use crate::bridge::{Opaque, Transfer, bridge_next_block, bridge_pack, bridge_seek, bridge_unpack};

/// Twice the largest predefined type, `long double _Complex`.
const SPARE: usize = 64;

/// A prepared convertor. Providers cut a message at any byte, which a convertor cannot always do.
/// Then it runs ahead of the cut, and the cursor hands out what it has gone past.
#[repr(C)]
pub(crate) struct Cursor {
    convertor: Opaque,
    /// Whether the type has values of over 16 bytes. Open MPI overruns a buffer of its own when
    /// it unpacks part of one, so such a type is stored block by block.
    has_wide_values: bool,
    ahead_offset: usize,
    ahead_len: usize,
    /// Where the stretch ahead lies, when storing block by block.
    block: *mut u8,
    /// The stretch ahead, when packing: a convertor packs only whole values.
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
        if !self.ahead().contains(&offset) {
            // SAFETY: the convertor is prepared, and writes no more than the length it is given.
            unsafe {
                let position = bridge_seek(self.convertor, offset);
                if position == offset
                    && let packed @ 1.. =
                        bridge_pack(self.convertor, piece.as_mut_ptr(), piece.len())
                {
                    return packed;
                }
                self.ahead_offset = position;
                self.ahead_len = bridge_pack(self.convertor, self.spare.as_mut_ptr(), SPARE);
            }
            assert!(self.ahead().contains(&offset), "the convertor skipped byte {offset}");
        }
        let spare = &self.spare[offset - self.ahead_offset..self.ahead_len];
        let len = spare.len().min(piece.len());
        piece[..len].copy_from_slice(&spare[..len]);
        len
    }

    /// Stores the start of `piece` in the block that it belongs to, and returns how much that is.
    fn store_some(&mut self, offset: usize, piece: &[u8]) -> usize {
        // SAFETY: the convertor is prepared, and names blocks of the host's memory that the
        // receive may write. The copy stays inside one.
        unsafe {
            if offset < self.ahead_offset {
                (self.ahead_offset, self.ahead_len) = (bridge_seek(self.convertor, 0), 0);
            }
            while !self.ahead().contains(&offset) {
                self.ahead_offset += self.ahead_len;
                self.block = bridge_next_block(self.convertor, &mut self.ahead_len);
                assert!(!self.block.is_null(), "the convertor ended before byte {offset}");
            }
            let len = piece.len().min(self.ahead().end - offset);
            self.block.add(offset - self.ahead_offset).copy_from(piece.as_ptr(), len);
            len
        }
    }

    fn ahead(&self) -> Range<usize> {
        self.ahead_offset..self.ahead_offset + self.ahead_len
    }
}

impl Unpack for Cursor {
    fn unpack(&mut self, mut offset: usize, mut piece: &[u8]) {
        if self.has_wide_values {
            while !piece.is_empty() {
                let stored = self.store_some(offset, piece);
                (offset, piece) = (offset + stored, &piece[stored..]);
            }
            return;
        }
        // SAFETY: the convertor is prepared, and reads no more than the length it is given.
        unsafe {
            let position = bridge_seek(self.convertor, offset);
            assert_eq!(position, offset, "an unpacking convertor can start at any byte");
            bridge_unpack(self.convertor, piece.as_ptr(), piece.len());
        }
    }
}
