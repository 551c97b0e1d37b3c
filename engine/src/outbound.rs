//! The sender's half of the protocols.
//!
//! A message goes *eagerly*, payload and all, if it is short and its sender has credit. Any other
//! is *offered*, and its payload follows when the receiver has accepted it. Either way its header
//! takes its place in the one stream to that peer, which keeps the order.

use std::sync::atomic::{Ordering, fence};

use tagweave_common::{Envelope, Fault, PeerId, SendBuffer, SendMode, SendOp, Sent, Status, Token};

use crate::frame::Kind;
use crate::protocol::{PeerState, Protocol};
use crate::{Frame, Header, Link, Written};

pub(crate) struct Queued {
    pub(crate) frame: Frame,
    pub(crate) then: Then,
}

/// What follows once a frame has left.
#[derive(Clone, Copy)]
pub(crate) enum Then {
    Nothing,
    Complete(Token),
    /// The send in this slot may be answered from now on.
    Listen(u32),
}

/// A send that waits for [`Kind::Accept`] or [`Kind::Matched`].
pub(crate) struct Awaiting {
    pub(crate) peer: PeerId,
    pub(crate) token: Token,
    buffer: SendBuffer,
    /// An answer before this would end the send while the queue still points at its buffer.
    listening: bool,
}

impl PeerState {
    /// The protocol for a message.
    #[inline(always)]
    fn kind_for(&self, len: usize, mode: SendMode) -> Kind {
        let short = len <= self.eager_limit;
        match (short && self.account.affords(len), mode) {
            (true, SendMode::Standard) => Kind::Eager,
            (true, SendMode::Synchronous) => Kind::EagerSynchronous,
            (false, SendMode::Standard) if short => Kind::OfferWithoutCredit,
            (false, _) => Kind::Offer,
        }
    }
}

impl Protocol {
    /// Sends a standard message in one go, if the link's quick way takes it.
    #[inline(always)]
    pub(crate) fn inject(
        &mut self,
        link: &mut impl Link,
        peer: PeerId,
        envelope: Envelope,
        body: &[u8],
    ) -> bool {
        let Some(state) = self.peers.get_mut(peer) else { return false };
        let sent = state.kind_for(body.len(), SendMode::Standard) == Kind::Eager
            && state.queue.is_empty()
            && link.write_short(peer, Header::new(Kind::Eager, envelope, 0, body.len()), body);
        if sent {
            state.account.spend(body.len());
        }
        sent
    }

    #[inline(always)]
    pub(crate) fn send(&mut self, link: &mut impl Link, send: &SendOp) -> Result<Sent, Fault> {
        let (peer, envelope) = (send.peer.by_fields(), send.envelope.by_fields());
        let (buffer, awaited) = (send.buffer.by_fields(), send.awaited);
        let state = self.peers.get_mut(peer).ok_or(Fault::PeerLost(peer))?;
        let kind = state.kind_for(buffer.len(), send.mode);
        if matches!(kind, Kind::Eager | Kind::EagerSynchronous) {
            state.account.spend(buffer.len());
        }
        let slot = self.awaiting.vacant_key() as u32;
        let mut frame =
            Frame::new(Header::new(kind, envelope, slot, buffer.len()), buffer, awaited);
        let written =
            if state.queue.is_empty() { link.write(peer, &mut frame) } else { Written::Blocked };
        if kind == Kind::Eager && written == Written::All {
            return Ok(Sent::Done);
        }
        self.follow_up(send, frame, written);
        if kind == Kind::Offer && !awaited {
            self.tell_location(link, peer, slot, &buffer);
        }
        Ok(Sent::Posted)
    }

    #[inline(never)]
    fn follow_up(
        &mut self,
        &SendOp { peer, buffer, token, .. }: &SendOp,
        frame: Frame,
        written: Written,
    ) {
        let then = match frame.header.kind() {
            Some(Kind::Eager) => Then::Complete(token),
            _ => Then::Listen(self.awaiting.insert(Awaiting {
                peer,
                token,
                buffer,
                listening: false,
            }) as u32),
        };
        match written {
            Written::All | Written::Held => self.taken(peer, then, written),
            Written::Blocked | Written::NotMine => self.enqueue(peer, frame, then),
        }
    }

    /// Queues a frame without a body. It leaves before the call that caused it returns.
    pub(crate) fn answer(&mut self, peer: PeerId, header: Header) {
        self.enqueue(peer, Frame::new(header, SendBuffer::EMPTY, false), Then::Nothing);
    }

    fn enqueue(&mut self, peer: PeerId, frame: Frame, then: Then) {
        let Some(state) = self.peers.get_mut(peer) else { return };
        if state.queue.is_empty() {
            self.backlog.push(peer);
        }
        state.queue.push_back(Queued { frame, then });
    }

    /// Writes as much of every queue as the link takes. Returns whether it took anything.
    #[inline(never)]
    pub(crate) fn write_backlog(&mut self, link: &mut impl Link) -> bool {
        let mut moved = false;
        for position in (0..self.backlog.len()).rev() {
            let peer = self.backlog[position];
            loop {
                let Some(queue) = self
                    .peers
                    .get_mut(peer)
                    .map(|state| &mut state.queue)
                    .filter(|queue| !queue.is_empty())
                else {
                    self.backlog.swap_remove(position);
                    break;
                };
                let Queued { frame, then } = &mut queue[0];
                let (before, then) = (frame.taken, *then);
                let written = link.write(peer, frame);
                if matches!(written, Written::Blocked | Written::NotMine) {
                    moved |= frame.taken != before;
                    break;
                }
                queue.pop_front();
                self.taken(peer, then, written);
                moved = true;
            }
        }
        link.push(self);
        moved
    }

    /// The link has all of a frame.
    fn taken(&mut self, peer: PeerId, then: Then, written: Written) {
        // A receiver that fetches must see the frame before any later change to its buffer.
        fence(Ordering::Release);
        match (then, self.peers.get_mut(peer)) {
            (Then::Complete(token), Some(state)) if written == Written::Held => {
                state.held.push(token)
            }
            (Then::Complete(token), _) => self.events.complete(token, Ok(Status::default())),
            (Then::Listen(slot), _) => self.awaiting[slot as usize].listening = true,
            (Then::Nothing, _) => {}
        }
    }

    pub(crate) fn complete_held(&mut self, peer: PeerId) {
        for token in self.peers.get_mut(peer).into_iter().flat_map(|state| state.held.drain(..)) {
            self.events.complete(token, Ok(Status::default()));
        }
    }

    /// Handles [`Kind::Accept`] and [`Kind::Matched`].
    pub(crate) fn take_answer(&mut self, peer: PeerId, header: Header) {
        let slot = header.send() as usize;
        let is_meant = |send: &Awaiting| {
            send.peer == peer && send.listening && header.len() <= send.buffer.len()
        };
        if !self.awaiting.get(slot).is_some_and(is_meant) {
            return self.reject(peer, "an answer to no message");
        }
        let Awaiting { token, buffer, .. } = self.awaiting.remove(slot);
        if header.kind() == Some(Kind::Matched) {
            return self.events.complete(token, Ok(Status::default()));
        }
        let data = Header::answer(Kind::Data, 0, header.transfer(), header.len());
        self.enqueue(peer, Frame::new(data, buffer, false), Then::Complete(token));
    }
}
