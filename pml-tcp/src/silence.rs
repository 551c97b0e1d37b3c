//! Finds connections whose packets no longer get through, though the other host may still answer
//! on another network. Only its kernel has to answer, so a peer that does not read is not silent.

use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use socket2::{Socket, TcpKeepalive};
use tagweave_common::Loss;

/// How many packets in a row must have gone unanswered.
const UNANSWERED: u8 = 3;
/// The time between two looks at all connections, and the least between two keep-alives.
const INTERVAL: Duration = Duration::from_secs(1);
/// The longest time between keep-alives, and the most of them, that Linux takes.
const LONGEST_INTERVAL: Duration = Duration::from_secs(32767);
const MOST_PROBES: u32 = 127;

pub(crate) struct Silence {
    timeout: Duration,
    /// `None` while no connection leaves this host.
    next_look: Option<Instant>,
}

impl Silence {
    pub(crate) fn new(timeout: Duration) -> Self {
        Self { timeout, next_look: None }
    }

    /// Has the kernel test a new connection whenever it is idle.
    pub(crate) fn watch(&mut self, socket: &Socket) {
        if self.timeout.is_zero() || crate::socket::is_loopback(socket) {
            return;
        }
        let interval = (self.timeout / 5).clamp(INTERVAL, LONGEST_INTERVAL);
        let keepalive = TcpKeepalive::new().with_time(interval).with_interval(interval);
        let _ = socket.set_tcp_keepalive(&keepalive.with_retries(MOST_PROBES));
        self.next_look.get_or_insert_with(Instant::now);
    }

    /// Whether it is time to [`judge`](Self::judge) every connection.
    pub(crate) fn is_due(&mut self) -> bool {
        let due = self.next_look.as_mut().filter(|time| **time <= Instant::now());
        due.map(|time| *time = Instant::now() + INTERVAL).is_some()
    }

    /// `TCP_USER_TIMEOUT` would do this, but it also ends a connection whose window stays shut.
    pub(crate) fn judge(&self, socket: &Socket) -> Option<Loss> {
        let state = state_of(socket)?;
        let silence =
            Duration::from_millis(state.tcpi_last_ack_recv.min(state.tcpi_last_data_recv).into());
        (state.tcpi_retransmits.max(state.tcpi_probes) >= UNANSWERED && silence >= self.timeout).then(|| {
            Loss::Failed(format!(
                "has a TCP connection on which nothing has got through for {} s (`pml_base_host_timeout`)",
                silence.as_secs()
            ))
        })
    }
}

#[allow(unsafe_code)]
fn state_of(socket: &Socket) -> Option<libc::tcp_info> {
    let mut len = size_of::<libc::tcp_info>() as libc::socklen_t;
    // SAFETY: the structure is all integers, and the kernel writes at most `len` bytes to it.
    unsafe {
        let mut state: libc::tcp_info = std::mem::zeroed();
        let place = (&raw mut state).cast();
        (libc::getsockopt(socket.as_raw_fd(), libc::IPPROTO_TCP, libc::TCP_INFO, place, &mut len)
            == 0)
            .then_some(state)
    }
}
