//! The instructions for moving cache lines between cores. Elsewhere than on x86-64, plain copies
//! stand in.

#![allow(unsafe_code)]

#[cfg(target_arch = "x86_64")]
use std::arch::asm;

/// Below this length [`overwrite`] is a plain copy: its instruction is slow to start.
pub(crate) const OVERWRITE_FROM: usize = 512;

/// Copies by whole cache lines: it fetches many of `from` at once, and none of `to`.
#[inline]
pub(crate) fn overwrite(to: &mut [u8], from: &[u8]) {
    #[cfg(target_arch = "x86_64")]
    if to.len() >= OVERWRITE_FROM && to.len() == from.len() {
        // SAFETY: it copies `to.len()` bytes upwards, and both slices have that many.
        return unsafe {
            asm!(
                "rep movsb",
                inout("rcx") to.len() => _,
                inout("rdi") to.as_mut_ptr() => _,
                inout("rsi") from.as_ptr() => _,
                options(nostack, preserves_flags),
            )
        };
    }
    to.copy_from_slice(from);
}

/// Copies to memory, past the caches.
#[cfg(target_arch = "x86_64")]
pub(super) fn stream(to: &mut [u8], from: &[u8]) {
    if is_x86_feature_detected!("avx") {
        // SAFETY: the processor has the feature.
        unsafe { stream_with_avx(to, from) }
    } else {
        overwrite(to, from);
    }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx")]
fn stream_with_avx(to: &mut [u8], from: &[u8]) {
    use std::arch::x86_64::{__m256i, _mm_sfence, _mm256_stream_si256};

    let (head, vectors, tail) = bytemuck::pod_align_to_mut::<u8, __m256i>(to);
    let (from_head, rest) = from.split_at(head.len());
    let (middle, from_tail) = rest.split_at(size_of_val(vectors));
    let (from_vectors, _) = middle.as_chunks::<32>();
    head.copy_from_slice(from_head);
    tail.copy_from_slice(from_tail);
    // SAFETY: each store is to an aligned part of `to`, and the fence orders all of them before
    // any later access.
    unsafe {
        vectors
            .iter_mut()
            .zip(from_vectors)
            .for_each(|(to, from)| _mm256_stream_si256(to, bytemuck::cast(*from)));
        _mm_sfence();
    }
}

#[cfg(not(target_arch = "x86_64"))]
pub(super) use overwrite as stream;
