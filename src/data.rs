//! The types that can be sent and received.

#![allow(unsafe_code)]

use bytemuck::Pod;
use tagweave_common::{RecvBuffer, SendBuffer};

pub(crate) mod sealed {
    pub trait Sealed {}
}

/// What can be sent: a number, a slice, array or vector of [`Pod`] values, or a
/// [`Strided`](crate::Strided) view. Send one value of your own type with [`std::slice::from_ref`].
pub trait Data: sealed::Sealed {
    /// # Safety
    /// `self` stays borrowed until the operation given the buffer completes.
    #[doc(hidden)]
    unsafe fn lend(&self) -> SendBuffer;
}

/// What can be received into. A vector takes as much as its length, not its capacity.
pub trait DataMut: sealed::Sealed {
    /// # Safety
    /// `self` stays mutably borrowed until the operation given the buffer completes.
    #[doc(hidden)]
    unsafe fn lend_mut(&mut self) -> RecvBuffer;
}

macro_rules! contiguous {
    ($([$($generics:tt)*] $type:ty => $slice:expr, $slice_mut:expr;)*) => {$(
        impl<$($generics)*> sealed::Sealed for $type {}

        impl<$($generics)*> Data for $type {
            #[inline]
            unsafe fn lend(&self) -> SendBuffer {
                let values: &[_] = $slice(self);
                // SAFETY: plain data has no padding, and the caller keeps the borrow.
                unsafe { SendBuffer::contiguous(values.as_ptr().cast(), size_of_val(values)) }
            }
        }

        impl<$($generics)*> DataMut for $type {
            #[inline]
            unsafe fn lend_mut(&mut self) -> RecvBuffer {
                let values: &mut [_] = $slice_mut(self);
                let capacity = size_of_val(values);
                // SAFETY: any bytes are valid plain data, and the caller keeps the borrow.
                unsafe { RecvBuffer::contiguous(values.as_mut_ptr().cast(), capacity) }
            }
        }
    )*};
}

macro_rules! numbers {
    ($($type:ty)*) => {
        contiguous! { $([] $type => std::slice::from_ref, std::slice::from_mut;)* }
    };
}

contiguous! {
    [T: Pod] [T] => <[T]>::as_ref, <[T]>::as_mut;
    [T: Pod, const N: usize] [T; N] => <[T; N]>::as_slice, <[T; N]>::as_mut_slice;
    [T: Pod] Vec<T> => Vec::as_slice, Vec::as_mut_slice;
}

numbers!(u8 u16 u32 u64 u128 usize i8 i16 i32 i64 i128 isize f32 f64);
