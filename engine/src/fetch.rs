//! Lets a long message arrive while its sender computes.
//!
//! Two cores that copy in turn are faster than one that goes through the kernel, so a receiver
//! first asks for the payload. If none comes, the sender is busy elsewhere, and the receiver
//! fetches the payload itself where the link can.

use std::collections::HashMap;
use std::sync::atomic::{Ordering, fence};

use tagweave_common::{Effort, PeerId, SendBuffer, Token};

use crate::frame::Kind;
use crate::inbound::{Receive, Target, Transfer};
use crate::outbound::{Queued, Then};
use crate::protocol::{PeerState, Protocol};
use crate::{Header, Link};

/// How many thorough polls, of some microseconds each, a sender has to begin its answer.
const PATIENCE: u8 = 3;
/// How much is fetched before looking whether the sender has come back.
const STRETCH: usize = 256 << 10;

/// Where a peer's offered payloads lie, by its slots.
#[derive(Default)]
pub(crate) struct Locations(HashMap<u32, usize>);

/// The transfers that may have to be fetched, with the polls that they have left.
#[derive(Default)]
pub(crate) struct Overdue(Vec<(u32, u8)>);

impl Locations {
    pub(crate) fn note(&mut self, header: Header) {
        self.0.insert(header.send(), header.len());
    }

    pub(crate) fn forget(&mut self, send: u32) -> Option<usize> {
        if self.0.is_empty() { None } else { self.0.remove(&send) }
    }
}

impl Overdue {
    pub(crate) fn watch(&mut self, transfer: u32) {
        self.0.push((transfer, PATIENCE));
    }

    pub(crate) fn is_watching(&self) -> bool {
        !self.0.is_empty()
    }
}

impl PeerState {
    /// Lets go of a payload that has been fetched, and returns its send. The receiver may never
    /// read again, so the send cannot wait for room for what is left of its frame.
    pub(crate) fn skip_data(&mut self, fetched: Header) -> Option<Token> {
        let Queued { frame, then } = self.queue.iter_mut().find(|Queued { frame, .. }| {
            frame.header.kind() == Some(Kind::Data) && frame.header.transfer() == fetched.transfer()
        })?;
        if frame.taken == 0 {
            frame.header = Header::answer(Kind::Data, 0, fetched.transfer(), 0);
        }
        (frame.body, frame.unwanted) = (SendBuffer::zeros(frame.header.body_len()), true);
        match std::mem::replace(then, Then::Nothing) {
            Then::Complete(token) => Some(token),
            Then::Nothing | Then::Listen(_) => None,
        }
    }
}

impl Protocol {
    /// Follows the offer of a send that nobody waits for yet.
    #[inline(never)]
    pub(crate) fn tell_location(
        &mut self,
        link: &mut impl Link,
        peer: PeerId,
        send: u32,
        buffer: &SendBuffer,
    ) {
        let Some(address) = buffer.as_slice().map(|bytes| bytes.as_ptr().expose_provenance())
        else {
            return;
        };
        let location = Header::answer(Kind::Location, send, 0, address);
        if link.can_fetch(peer) && location.len() == address {
            self.answer(peer, location);
            self.write_backlog(link);
        }
    }

    /// Fetches the payloads whose senders have not answered in time.
    pub(crate) fn fetch_overdue(&mut self, link: &mut impl Link) -> bool {
        let mut moved = false;
        for (slot, polls) in std::mem::take(&mut self.overdue.0) {
            let Some(transfer) = self.transfers.get(slot as usize) else { continue };
            let (peer, Some(send)) = (transfer.peer, transfer.accepted) else { continue };
            // A sender that is in the middle of another payload is not busy elsewhere.
            let Some(state) = self.peers.get_mut(peer).filter(|state| state.inflow.is_none())
            else {
                continue;
            };
            if polls > 1 {
                self.overdue.0.push((slot, polls - 1));
            } else if let Some(address) = state.locations.forget(send) {
                moved |= self.fetch(link, peer, slot, address);
            }
        }
        moved
    }

    fn fetch(&mut self, link: &mut impl Link, peer: PeerId, slot: u32, address: usize) -> bool {
        let &Transfer { target: Target::Receive(Receive { mut buffer, token }), expected, .. } =
            &self.transfers[slot as usize]
        else {
            return false;
        };
        let is_awaited = |protocol: &Self| {
            protocol.transfers.get(slot as usize).is_some_and(|transfer| {
                transfer.accepted.is_some() && transfer.receiver() == Some(token)
            })
        };
        // A payload that was asked for ahead of its receive may be longer than the buffer.
        let fits = expected.min(buffer.capacity());
        for start in (0..fits).step_by(STRETCH) {
            let stretch =
                buffer.as_mut_slice().map(|bytes| &mut bytes[start..fits.min(start + STRETCH)]);
            if !stretch.is_some_and(|stretch| link.fetch(peer, address + start, stretch)) {
                return start > 0;
            }
            // The sender may change its buffer once it has sent the payload. If that has not even
            // begun by now, what was fetched is good; if it has, it overwrites what was fetched.
            // The fence pairs with the one in `Protocol::taken`.
            fence(Ordering::Acquire);
            while is_awaited(self) && link.poll(Effort::Thorough, self) {}
            if !is_awaited(self) {
                return true;
            }
        }
        // The program may make no further call, so the sender must have been told. If it cannot
        // be, the payload comes in the usual way.
        let is_clear = self.peers.get(peer).is_some_and(|state| state.queue.is_empty());
        if is_clear && link.write_short(peer, Header::answer(Kind::Fetched, 0, slot, 0), &[]) {
            let transfer = &mut self.transfers[slot as usize];
            transfer.target = Target::Nowhere;
            self.events.complete(token, Ok(transfer.status));
        }
        true
    }
}
