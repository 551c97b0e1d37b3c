//! The socket calls that need more than one line: readiness, options and the send queue.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};

use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use socket2::Socket;
use tagweave_common::PeerId;

/// What a socket is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Source {
    Listener,
    Handshake(usize),
    Connection(PeerId),
}

/// The high half of an event's data is a peer's index, which is never as large as these.
const LISTENER: u32 = u32::MAX;
const HANDSHAKE: u32 = u32::MAX - 1;

/// Tells which sockets need attention.
pub(crate) struct Poller(OwnedFd);

impl Poller {
    pub(crate) fn new() -> io::Result<Self> {
        Ok(Self(epoll::create(CreateFlags::CLOEXEC)?))
    }

    pub(crate) fn add(&self, socket: &Socket, source: Source) -> io::Result<()> {
        Ok(epoll::add(&self.0, socket, encode(source), EventFlags::IN)?)
    }

    /// Changes what an added socket is for, and whether room to write is reported too.
    pub(crate) fn watch(&self, socket: &Socket, source: Source, room: bool) {
        let flags = if room { EventFlags::IN | EventFlags::OUT } else { EventFlags::IN };
        // It allocates nothing, so it fails only for a socket that was removed.
        let _ = epoll::modify(&self.0, socket, encode(source), flags);
    }

    /// Closing is not enough while a forked child holds the socket too.
    pub(crate) fn remove(&self, socket: &Socket) {
        let _ = epoll::delete(&self.0, socket);
    }

    pub(crate) fn ready(&self) -> Vec<Source> {
        let mut events = [MaybeUninit::uninit(); 64];
        let found = epoll::wait(&self.0, &mut events, Some(&Timespec::default()));
        found
            .map(|(events, _)| events.iter().map(|event| decode(event.data)).collect())
            .unwrap_or_default()
    }
}

impl AsRawFd for Poller {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}

fn encode(source: Source) -> EventData {
    let (high, low) = match source {
        Source::Listener => (LISTENER, 0),
        Source::Handshake(slot) => (HANDSHAKE, slot as u32),
        Source::Connection(peer) => (peer.index, peer.job),
    };
    EventData::new_u64(u64::from(high) << 32 | u64::from(low))
}

fn decode(data: EventData) -> Source {
    match ((data.u64() >> 32) as u32, data.u64() as u32) {
        (LISTENER, _) => Source::Listener,
        (HANDSHAKE, slot) => Source::Handshake(slot as usize),
        (index, job) => Source::Connection(PeerId { job, index }),
    }
}

/// Sets a new connection up for messages.
pub(crate) fn tune(socket: &Socket) -> io::Result<()> {
    // Within a machine there is no congestion, and a scheme that paces its packets only adds delay.
    if is_loopback(socket) {
        let _ = socket.set_tcp_congestion(b"reno");
    }
    socket.set_tcp_nodelay(true)
}

pub(crate) fn is_loopback(socket: &Socket) -> bool {
    let own = socket.local_addr().ok().and_then(|own| own.as_socket());
    own.is_some_and(|own| own.ip().to_canonical().is_loopback())
}

/// Whether the other host has acknowledged all that was written. It also acknowledges what has
/// come, so that a peer that asks the same need not wait for the kernel's timer.
#[allow(unsafe_code)]
pub(crate) fn is_acknowledged(socket: &Socket) -> bool {
    let _ = socket.set_tcp_quickack(true);
    let mut waiting: libc::c_int = 0;
    // SAFETY: this request writes one `int`.
    let failed = unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &mut waiting) } != 0;
    failed || waiting == 0
}
