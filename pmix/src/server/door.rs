//! Makes up for what PMIx does not do to its connections. It offers no settings for them, so this
//! finds its listening socket and sets the kernel's, which every accepted connection inherits.

use std::ffi::c_int;
use std::os::fd::RawFd;
use std::{fs, ptr};

/// How long, in seconds, the kernel keeps a silent connection to itself.
const SILENCE: c_int = 3600;

/// How long a greeting may pause once it has begun. A client's comes in one piece.
const PAUSE: libc::timeval = libc::timeval { tv_sec: 1, tv_usec: 0 };

/// The listening sockets of this process.
pub(super) fn listeners() -> Vec<RawFd> {
    let is_listening = |&socket: &RawFd| {
        let (mut answer, mut len) = (0 as c_int, size_of::<c_int>() as libc::socklen_t);
        // SAFETY: the answer has room for `len` bytes, and any descriptor may be asked.
        unsafe {
            libc::getsockopt(
                socket,
                libc::SOL_SOCKET,
                libc::SO_ACCEPTCONN,
                (&raw mut answer).cast(),
                &mut len,
            )
        };
        answer != 0
    };
    let files = fs::read_dir("/proc/self/fd").into_iter().flatten();
    files
        .filter_map(|file| file.ok()?.file_name().to_str()?.parse().ok())
        .filter(is_listening)
        .collect()
}

pub(super) fn secure(listener: RawFd) {
    // Nagle's algorithm would stall its events.
    set(listener, libc::IPPROTO_TCP, libc::TCP_NODELAY, &(1 as c_int));
    // It reads a greeting on its only thread, and would wait for a stray connection's for ever.
    set(listener, libc::IPPROTO_TCP, libc::TCP_DEFER_ACCEPT, &SILENCE);
    set(listener, libc::SOL_SOCKET, libc::SO_RCVTIMEO, &PAUSE);
    ignore_bare_resets(listener);
}

/// PMIx answers a greeting in two writes. If the client has died, the first draws a reset that
/// fails the second, and PMIx then frees a record that stays in its job's list of ranks. A reset
/// without an acknowledgement comes only from a socket that has announced its close before, so
/// dropping it hides nothing.
fn ignore_bare_resets(listener: RawFd) {
    use libc::{BPF_ABS, BPF_B, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET};
    const FLAGS_IN_HEADER: u32 = 13;
    const RESET: u32 = 0x04;
    let step = |code: u32, k, jf| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut steps = [
        step(BPF_LD | BPF_B | BPF_ABS, FLAGS_IN_HEADER, 0),
        step(BPF_JMP | BPF_JEQ | BPF_K, RESET, 1),
        // The answer is how many bytes to keep.
        step(BPF_RET | BPF_K, 0, 0),
        step(BPF_RET | BPF_K, u32::MAX, 0),
    ];
    let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    set(listener, libc::SOL_SOCKET, libc::SO_ATTACH_FILTER, &program);
}

/// The server works without these options, so a refusal is no error.
fn set<T>(socket: RawFd, level: c_int, option: c_int, value: &T) {
    // SAFETY: the kernel reads only the value, and the steps that a filter points to.
    unsafe {
        libc::setsockopt(socket, level, option, ptr::from_ref(value).cast(), size_of::<T>() as _)
    };
}
