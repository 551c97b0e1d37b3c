//! Writes a connection, and gathers a burst of frames into few packets.
//!
//! Sending a packet costs about as much as copying thirty kilobytes. So when frames follow each
//! other closely with no poll between, the later ones wait: in this process if nobody waits for
//! them, and otherwise in the kernel. The next poll sends them, or else the [`Flusher`].

use std::io::IoSlice;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::net::{SendAncillaryBuffer, SendFlags, send, sendmsg};
use socket2::Socket;
use tagweave_engine::{Frame, Header, Written};

use crate::flusher::Flusher;

/// A body up to this length is copied beside its header; a longer one is sent from where it is.
const SHORT: usize = 2 << 10;
/// The most bytes that wait in this process. A longer frame fills packets by itself.
const CAPACITY: usize = 64 << 10;
/// A frame that comes later than this after the last is not part of its burst.
const BURST_GAP: Duration = Duration::from_micros(20);
/// Frames that waited this long were followed by computation, not by a poll.
const LATE: Duration = Duration::from_micros(200);
/// The most frames that start a burst without waiting.
const MOST_PROMPT: u32 = 32;

pub(crate) struct Output {
    queue: Arc<Queue>,
    /// The poll after which the current burst began, its length, and the time of its last packet.
    round: u64,
    burst: u32,
    last_packet: Instant,
    /// How many frames of a burst leave at once. It grows when waiting frames were left late.
    prompt: u32,
}

/// The part that the flusher shares.
pub(crate) struct Queue {
    socket: Arc<Socket>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    bytes: Vec<u8>,
    /// Whether the kernel has been told that more is coming.
    corked: bool,
    /// Since when the flusher knows of something waiting.
    waiting_since: Option<Instant>,
    was_late: bool,
}

impl Output {
    pub(crate) fn new(socket: Arc<Socket>) -> Self {
        Self {
            queue: Arc::new(Queue { socket, state: Mutex::default() }),
            round: 0,
            burst: 0,
            last_packet: Instant::now(),
            prompt: 1,
        }
    }

    /// Also returns whether anything now waits for a [`push`](Self::push).
    pub(crate) fn write(
        &mut self,
        frame: &mut Frame,
        round: u64,
        flusher: &mut Flusher,
    ) -> (Written, bool) {
        let (socket, mut state) = (&*self.queue.socket, self.queue.state.lock());
        if std::mem::take(&mut state.was_late) {
            self.prompt = self.burst.clamp(self.prompt, MOST_PROMPT);
        }
        if state.waiting_since.is_none()
            && (round != self.round || self.last_packet.elapsed() > BURST_GAP)
        {
            // Bursts that a poll ends make it less wary again.
            self.prompt -= u32::from(self.prompt > 1 && self.burst > self.prompt);
            (self.round, self.burst) = (round, 0);
        }
        self.burst = self.burst.saturating_add(1);
        let wait = self.burst > self.prompt && frame.total_len() < CAPACITY && flusher.is_running();
        let written = match frame.body.as_slice() {
            Some(_) if frame.header.body_len() > SHORT => state.write_in_place(socket, frame, wait),
            _ => state.write_copy(socket, frame, wait),
        };
        let holds = state.corked || !state.bytes.is_empty();
        if !holds {
            (self.last_packet, state.waiting_since) = (Instant::now(), None);
        } else if state.waiting_since.is_none() {
            state.waiting_since = Some(Instant::now());
            drop(state);
            flusher.look_after(&self.queue);
        }
        (written, holds)
    }

    /// Sends what waits. Returns whether all of it has left.
    pub(crate) fn push(&mut self) -> bool {
        self.queue.state.lock().push(&self.queue.socket)
    }

    pub(crate) fn is_acknowledged(&self) -> bool {
        self.queue.state.lock().push(&self.queue.socket)
            && crate::socket::is_acknowledged(&self.queue.socket)
    }
}

impl Queue {
    /// The flusher's push. Returns whether all has left.
    pub(crate) fn rescue(&self) -> bool {
        let mut state = self.state.lock();
        let Some(since) = state.waiting_since else { return true };
        state.was_late |= since.elapsed() >= LATE;
        state.push(&self.socket)
    }
}

/// A write that fails counts as one without room: the next read tells what is wrong.
impl State {
    fn write_in_place(&mut self, socket: &Socket, frame: &mut Frame, wait: bool) -> Written {
        let Frame { header, body, taken, .. } = *frame;
        let body = body
            .as_slice()
            .map_or(&[][..], |body| &body[taken.saturating_sub(Header::LEN)..header.body_len()]);
        let parts =
            [&self.bytes, bytemuck::bytes_of(&header).get(taken..).unwrap_or_default(), body]
                .map(IoSlice::new);
        if let Ok(count) = sendmsg(socket, &parts, &mut SendAncillaryBuffer::default(), flags(wait))
        {
            let earlier = count.min(self.bytes.len());
            self.bytes.drain(..earlier);
            frame.taken += count - earlier;
            self.corked = wait;
        }
        if frame.taken == frame.total_len() { Written::All } else { Written::Blocked }
    }

    fn write_copy(&mut self, socket: &Socket, frame: &mut Frame, wait: bool) -> Written {
        while !frame.append_to(&mut self.bytes, CAPACITY) {
            if !self.send_bytes(socket, true) {
                return Written::Blocked;
            }
        }
        if (!wait || frame.awaited) && self.send_bytes(socket, wait) {
            Written::All
        } else {
            Written::Held
        }
    }

    /// Returns whether the kernel has taken them all.
    fn send_bytes(&mut self, socket: &Socket, wait: bool) -> bool {
        if let Ok(count) = send(socket, &self.bytes, flags(wait)) {
            self.bytes.drain(..count);
            self.corked = wait;
        }
        self.bytes.is_empty()
    }

    fn push(&mut self, socket: &Socket) -> bool {
        let gone = self.bytes.is_empty() || self.send_bytes(socket, false);
        if std::mem::take(&mut self.corked) {
            // Setting this option again sends what the kernel has kept.
            let _ = socket.set_tcp_nodelay(true);
        }
        if gone {
            self.waiting_since = None;
        }
        gone
    }
}

fn flags(more: bool) -> SendFlags {
    if more { SendFlags::NOSIGNAL | SendFlags::MORE } else { SendFlags::NOSIGNAL }
}
