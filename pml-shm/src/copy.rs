//! experiment
#![allow(unsafe_code, missing_docs)]
use std::sync::LazyLock;
use tagweave_common::SendBuffer;
fn knob(n: &str, d: usize) -> usize {
    std::env::var(n).map_or(d, |v| v.parse().unwrap())
}
static K: LazyLock<[usize; 6]> = LazyLock::new(|| {
    [
        knob("K_NT", 1 << 30),
        knob("K_CLAIM", 16384),
        knob("K_MIN", 4096),
        knob("K_MAX", 32768),
        knob("K_DIV", 4),
        knob("K_COPY", 0),
    ]
});
pub(crate) fn piece_len(len: usize, data_len: u32) -> u32 {
    ((len / K[4]).clamp(K[2], K[3]).next_multiple_of(64) as u32).min(data_len / 4)
}
pub(crate) fn claim(data: *mut u8, len: usize) {
    for o in (0..len).step_by(64) {
        // SAFETY: hint
        unsafe {
            std::arch::asm!("prefetchw [{}]", in(reg) data.add(o), options(nostack, preserves_flags))
        }
    }
}
pub(crate) struct Strategy;
impl Strategy {
    pub(crate) fn new(_: u32) -> Self {
        Self
    }
    pub(crate) fn hear_reader(&mut self, _: u32) {}
    pub(crate) fn worth_claiming(&self, len: usize) -> u32 {
        if len >= K[0] { 0 } else { len.min(K[1]) as u32 }
    }
    pub(crate) fn copy_in(&mut self, body: &SendBuffer, offset: usize, to: &mut [u8]) {
        use std::arch::x86_64::*;
        match body.as_slice() {
            // SAFETY: experiment
            Some(from) if body.len() >= K[0] => unsafe {
                let from = &from[offset..];
                let n = to.len() / 16;
                for i in 0..n {
                    _mm_stream_si128(
                        to.as_mut_ptr().cast::<__m128i>().add(i),
                        _mm_loadu_si128(from.as_ptr().cast::<__m128i>().add(i)),
                    );
                }
                let l = to.len();
                to[n * 16..].copy_from_slice(&from[n * 16..l]);
                _mm_sfence();
            },
            _ => body.read(offset, to),
        }
    }
}
#[derive(Default)]
pub(crate) struct Meter {}
impl Meter {
    pub(crate) fn time<T>(&mut self, _: usize, f: impl FnOnce() -> T) -> T {
        f()
    }
    pub(crate) fn take_cost(&mut self) -> u32 {
        0
    }
}
