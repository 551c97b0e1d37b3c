//! Evenly spaced blocks of a slice, such as a column of a matrix, as one message.

#![allow(unsafe_code)]

use std::ops::Range;

use bytemuck::Pod;
use tagweave_common::{Error, Pack, RecvBuffer, Result, SendBuffer, Unpack};

use crate::data::{Data, DataMut, sealed};

/// A view of `count` blocks of `block` values, each starting `stride` values after the last.
///
/// It is packed and unpacked as it travels, and matches any buffer of the same length.
///
/// ```
/// use tagweave::{Session, Strided, Tag};
///
/// let world = Session::open()?.world()?;
/// let matrix = [1, 2, 3, 4, 5, 6];
/// let mut copy = [0; 6];
/// let second_column = Strided::new(&matrix[1..], 2, 1, 3)?;
/// let mut first_column = Strided::new_mut(&mut copy, 2, 1, 3)?;
/// let me = world.rank();
/// world.send_receive(&second_column, me, Tag(0), &mut first_column, me, Tag(0))?;
/// assert_eq!(copy, [2, 0, 0, 5, 0, 0]);
/// # Ok::<(), tagweave::Error>(())
/// ```
#[derive(Debug)]
pub struct Strided<B> {
    bytes: B,
    shape: Shape,
}

/// In bytes.
#[derive(Clone, Copy, Debug)]
struct Shape {
    len: usize,
    block: usize,
    stride: usize,
}

impl<'a> Strided<&'a [u8]> {
    /// A view to send. Blocks must not overlap or reach past the end of `values`.
    pub fn new<T: Pod>(values: &'a [T], count: usize, block: usize, stride: usize) -> Result<Self> {
        Ok(Self {
            shape: Shape::new(values, count, block, stride)?,
            bytes: bytemuck::cast_slice(values),
        })
    }
}

impl<'a> Strided<&'a mut [u8]> {
    /// A view to receive into. Values between the blocks are left alone.
    pub fn new_mut<T: Pod>(
        values: &'a mut [T],
        count: usize,
        block: usize,
        stride: usize,
    ) -> Result<Self> {
        Ok(Self {
            shape: Shape::new(values, count, block, stride)?,
            bytes: bytemuck::cast_slice_mut(values),
        })
    }
}

impl Shape {
    fn new<T>(values: &[T], count: usize, block: usize, stride: usize) -> Result<Self> {
        let (count, stride) = if count <= 1 || block == 0 {
            (count.min(block).min(1), block)
        } else {
            (count, stride)
        };
        if stride < block {
            return Err(Error::argument(format_args!(
                "blocks of {block} values overlap at a stride of {stride}"
            )));
        }
        let span = count
            .checked_sub(1)
            .map_or(0, |gaps| gaps.saturating_mul(stride).saturating_add(block));
        if span > values.len() {
            return Err(Error::argument(format_args!(
                "{count} blocks of {block} at a stride of {stride} span {span} values, and the slice has {}",
                values.len()
            )));
        }
        let bytes = |values: usize| values.saturating_mul(size_of::<T>());
        Ok(Self { len: bytes(count * block), block: bytes(block), stride: bytes(stride) })
    }

    /// Calls `copy` with each stretch of the view and of the piece that `len` bytes at `offset` cover.
    #[inline(always)]
    fn walk(self, offset: usize, len: usize, mut copy: impl FnMut(Range<usize>, Range<usize>)) {
        let (mut start, within) = (offset / self.block * self.stride, offset % self.block);
        let mut done = 0;
        if within != 0 {
            done = len.min(self.block - within);
            copy(start + within..start + within + done, 0..done);
            start += self.stride;
        }
        let mut whole_blocks = |block: usize| {
            while len - done >= block {
                copy(start..start + block, done..done + block);
                (start, done) = (start + self.stride, done + block);
            }
        };
        // A constant length turns the copy of one number into a move.
        match self.block {
            4 => whole_blocks(4),
            8 => whole_blocks(8),
            16 => whole_blocks(16),
            block => whole_blocks(block),
        }
        if done < len {
            copy(start..start + len - done, done..len);
        }
    }
}

impl<B: AsRef<[u8]>> Pack for Strided<B> {
    fn pack(&self, offset: usize, piece: &mut [u8]) {
        let bytes = self.bytes.as_ref();
        self.shape
            .walk(offset, piece.len(), |view, part| piece[part].copy_from_slice(&bytes[view]));
    }
}

impl Unpack for Strided<&mut [u8]> {
    fn unpack(&mut self, offset: usize, piece: &[u8]) {
        self.shape
            .walk(offset, piece.len(), |view, part| self.bytes[view].copy_from_slice(&piece[part]));
    }
}

impl<B> sealed::Sealed for Strided<B> {}

impl<B: AsRef<[u8]> + Sync> Data for Strided<B> {
    unsafe fn lend(&self) -> SendBuffer {
        // SAFETY: the caller keeps the borrow, and the view is `Sync`.
        unsafe { SendBuffer::packed(self, self.shape.len) }
    }
}

impl DataMut for Strided<&mut [u8]> {
    unsafe fn lend_mut(&mut self) -> RecvBuffer {
        let capacity = self.shape.len;
        // SAFETY: the caller keeps the borrow, and the view is `Send`.
        unsafe { RecvBuffer::unpacked(self, capacity) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_piece_packs_to_the_same_bytes_as_the_whole() {
        let values: Vec<u8> = (0..=255).collect();
        for block in [1, 3, 4, 8, 16] {
            let view = Strided::new(&values, 5, block, 21).unwrap();
            let whole: Vec<u8> =
                values.chunks(21).take(5).flat_map(|row| row[..block].to_vec()).collect();
            for start in 0..whole.len() {
                for end in start + 1..=whole.len() {
                    let mut piece = vec![0; end - start];
                    view.pack(start, &mut piece);
                    assert_eq!(piece, whole[start..end]);
                }
            }
        }
    }

    #[test]
    fn a_view_that_overlaps_or_overruns_is_refused() {
        assert!(Strided::new(&[0u32; 10], 2, 3, 2).unwrap_err().to_string().contains("overlap"));
        assert!(
            Strided::new(&[0u32; 10], 3, 1, 5).unwrap_err().to_string().contains("span 11 values")
        );
        assert!(Strided::new(&[0u32; 10], usize::MAX, 2, 2).is_err());
    }
}
