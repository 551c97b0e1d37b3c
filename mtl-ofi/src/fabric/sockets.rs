//! Looks at the TCP sockets that libfabric opens and does not show.

use std::collections::HashSet;
use std::ffi::c_int;
use std::net::{IpAddr, SocketAddr};

/// Whether any TCP socket of this process holds bytes that the other end's kernel has not
/// acknowledged. If the sockets cannot be listed, one may.
pub fn kernel_has_bytes_to_deliver() -> bool {
    descriptors().is_none_or(|mut all| all.any(|descriptor| unacknowledged(descriptor) > 0))
}

/// The far ends of the connections that were made to `own` or to one of `peers`, if the sockets
/// can be listed.
pub fn connected_hosts(own: SocketAddr, peers: &HashSet<SocketAddr>) -> Option<HashSet<IpAddr>> {
    let far_end = |descriptor| {
        let (near, far) =
            (end(descriptor, libc::getsockname)?, end(descriptor, libc::getpeername)?);
        (near == own || peers.contains(&far)).then_some(far.ip())
    };
    Some(descriptors()?.filter_map(far_end).collect())
}

/// Reads a `sockaddr_in` or a `sockaddr_in6`.
pub fn socket_address(bytes: &[u8]) -> Option<SocketAddr> {
    let (&[family @ .., high, low], rest) = bytes.split_first_chunk::<4>()?;
    let ip = match c_int::from(u16::from_ne_bytes(family)) {
        libc::AF_INET => IpAddr::from(*rest.first_chunk::<4>()?),
        libc::AF_INET6 => IpAddr::from(*rest.get(4..)?.first_chunk::<16>()?),
        _ => return None,
    };
    Some(SocketAddr::new(ip, u16::from_be_bytes([high, low])))
}

fn descriptors() -> Option<impl Iterator<Item = c_int>> {
    let entries = std::fs::read_dir("/proc/self/fd").ok()?;
    Some(entries.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok()))
}

type AskName = unsafe extern "C" fn(c_int, *mut libc::sockaddr, *mut libc::socklen_t) -> c_int;

fn end(descriptor: c_int, ask: AskName) -> Option<SocketAddr> {
    let mut name = [0u8; size_of::<libc::sockaddr_in6>()];
    let mut len = name.len() as libc::socklen_t;
    // SAFETY: the kernel writes at most `len` bytes, or fails if this is no such socket.
    let status = unsafe { ask(descriptor, name.as_mut_ptr().cast(), &mut len) };
    socket_address(&name).filter(|_| status == 0)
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
