//! Gives a blocking receive its message straight from the link.
//!
//! Usually the very next frame is the one that it waits for. Then it need not be posted, matched
//! in the queue, and completed. Any other frame has it posted first, so the order is the same.

use tagweave_common::{Loss, PeerId, Received, RecvOp};

use crate::inbound::status;
use crate::matching::Key;
use crate::protocol::Protocol;
use crate::{Flow, Header, Sink};

/// Stands between the link and the protocol while a receive is the only one, and is not posted.
pub(crate) struct Interceptor<'a> {
    protocol: &'a mut Protocol,
    receive: &'a RecvOp,
    key: Key,
    answer: Option<Received>,
}

impl<'a> Interceptor<'a> {
    #[inline(always)]
    pub(crate) fn new(protocol: &'a mut Protocol, receive: &'a RecvOp) -> Self {
        Self { protocol, receive, key: Key::of_pattern(&receive.pattern), answer: None }
    }

    /// Posts the receive, unless it has been answered.
    #[inline(always)]
    pub(crate) fn answer(self) -> Received {
        match self.answer {
            Some(Received::Done(status)) => Received::Done(status.by_fields()),
            Some(Received::Posted(handle)) => Received::Posted(handle),
            None => self.protocol.post(self.receive),
        }
    }

    #[inline(never)]
    fn pass_on(&mut self, peer: PeerId, header: Header, body: &[u8]) -> Flow {
        self.answer.get_or_insert_with(|| self.protocol.post(self.receive));
        self.protocol.frame(peer, header, body)
    }
}

impl Sink for Interceptor<'_> {
    #[inline(always)]
    fn frame(&mut self, peer: PeerId, header: Header, body: &[u8]) -> Flow {
        if self.answer.is_none()
            && self.key.accepts(&header.envelope())
            && self.protocol.admit_whole_message(peer, header, body)
        {
            self.receive.buffer.by_fields().write(0, body);
            self.answer = Some(Received::Done(status(&header.envelope(), body.len())));
            return Flow::Enough;
        }
        self.pass_on(peer, header, body)
    }

    fn body(&mut self, peer: PeerId, bytes: &[u8]) -> Flow {
        self.protocol.body(peer, bytes)
    }

    fn window(&mut self, peer: PeerId) -> Option<&mut [u8]> {
        self.protocol.window(peer)
    }

    fn filled(&mut self, peer: PeerId, count: usize) -> Flow {
        self.protocol.filled(peer, count)
    }

    fn flushed(&mut self, peer: PeerId) {
        self.protocol.flushed(peer);
    }

    fn broken(&mut self, peer: PeerId, loss: Loss) {
        self.protocol.broken(peer, loss);
    }
}
