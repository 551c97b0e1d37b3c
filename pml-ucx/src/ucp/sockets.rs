//! Cuts the TCP connection under an endpoint, which closing the endpoint leaves half open.
//!
//! If bytes are still waiting to leave when the peer closes its half too, UCX 1.13 frees the
//! connection and then writes to it. One that has broken first is cleared away soundly.

use std::ffi::c_int;
use std::fs;

use super::endpoint::Endpoint;

/// How many words of UCX's endpoint are searched. It fills a cache line, and lists its lanes there.
const WORDS: usize = 8;

impl Endpoint {
    /// No call names a lane's socket, but UCX polls each socket under the address of its lane.
    pub fn cut_sockets(&self) {
        // SAFETY: the endpoint is open and at least that long, and no call into UCX is running.
        let words = unsafe { self.handle.cast::<[usize; WORDS]>().read_volatile() };
        // The first word is the worker.
        let is_lane = |key| key > c_int::MAX as usize && words[1..].contains(&key);
        for (socket, _) in polled().into_iter().filter(|(_, key)| is_lane(*key)) {
            // SAFETY: the descriptor stays open, and UCX's to close.
            unsafe { libc::shutdown(socket, libc::SHUT_RDWR) };
        }
    }
}

/// Every descriptor in an epoll set of this process, with the key that it is reported under.
fn polled() -> Vec<(c_int, usize)> {
    let entry = |line: &str| match line.split_whitespace().collect::<Vec<_>>()[..] {
        ["tfd:", descriptor, "events:", _, "data:", key, ..] => {
            Some((descriptor.parse().ok()?, usize::from_str_radix(key, 16).ok()?))
        }
        _ => None,
    };
    let mut entries = Vec::new();
    for descriptor in fs::read_dir("/proc/self/fd").into_iter().flatten().flatten() {
        if fs::read_link(descriptor.path()).is_ok_and(|to| to.ends_with("anon_inode:[eventpoll]")) {
            let facts = std::path::Path::new("/proc/self/fdinfo").join(descriptor.file_name());
            entries.extend(fs::read_to_string(facts).unwrap_or_default().lines().filter_map(entry));
        }
    }
    entries
}
