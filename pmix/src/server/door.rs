//! Keeps stray connections from stalling the server, and Nagle's algorithm from stalling its events.
//!
//! PMIx reads a new connection's greeting on its only thread, and would wait for it for ever.
//! It offers no setting for that, so this finds its listening socket and sets the kernel's.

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

/// Sets the options, which the connections that `listener` accepts inherit.
pub(super) fn limit_waits(listener: RawFd) {
    set(listener, libc::IPPROTO_TCP, libc::TCP_NODELAY, &(1 as c_int));
    set(listener, libc::IPPROTO_TCP, libc::TCP_DEFER_ACCEPT, &SILENCE);
    set(listener, libc::SOL_SOCKET, libc::SO_RCVTIMEO, &PAUSE);
}

/// The server works without these options, so a refusal is no error.
fn set<T>(socket: RawFd, level: c_int, option: c_int, value: &T) {
    // SAFETY: the kernel reads no more than the value's size.
    unsafe {
        libc::setsockopt(socket, level, option, ptr::from_ref(value).cast(), size_of::<T>() as _)
    };
}
