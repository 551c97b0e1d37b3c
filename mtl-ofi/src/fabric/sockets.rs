//! Looks at the TCP sockets that libfabric opens and does not show.

use std::ffi::c_int;

/// Whether any TCP socket of this process holds bytes that the other end's kernel has not
/// acknowledged. If the sockets cannot be listed, one may.
pub fn kernel_has_bytes_to_deliver() -> bool {
    let Ok(entries) = std::fs::read_dir("/proc/self/fd") else { return true };
    let mut descriptors =
        entries.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    descriptors.any(|descriptor| unacknowledged(descriptor) > 0)
}

fn unacknowledged(descriptor: c_int) -> c_int {
    /// The first byte of `TCP_INFO`, for a connection that can still deliver.
    const ESTABLISHED: u8 = 1;
    let (mut state, mut len, mut bytes) = (0u8, 1, 0);
    // SAFETY: both calls only read the socket's state, into variables of the sizes given. They
    // fail for a descriptor that is closed or of another kind.
    unsafe {
        libc::getsockopt(
            descriptor,
            libc::IPPROTO_TCP,
            libc::TCP_INFO,
            (&raw mut state).cast(),
            &mut len,
        );
        if state == ESTABLISHED {
            libc::ioctl(descriptor, libc::TIOCOUTQ, &raw mut bytes);
        }
    }
    bytes
}
