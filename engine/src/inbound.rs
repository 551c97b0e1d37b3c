//! The receiver's half of the protocols: matching what arrives, and landing its payload.

use tagweave_common::{
    Envelope, Fault, Handle, Loss, Notice, PeerId, Received, RecvBuffer, RecvOp, Status, Token,
    copy,
};

use crate::frame::Kind;
use crate::protocol::Protocol;
use crate::{Flow, Header, Sink};

/// The longest payload that a waiting message keeps in its queue entry.
const INLINE: usize = 16;
/// The longest message that is fetched ahead of its receive when its sender had no credit.
/// Programs lean on sends of this size returning, though MPI does not promise it.
const FETCH_LIMIT: usize = 64 << 10;
/// The handle of a receive that has matched, and so cannot be cancelled.
const MATCHED: Handle = Handle(u64::MAX);

#[derive(Clone, Copy)]
pub(crate) struct Receive {
    pub(crate) buffer: RecvBuffer,
    pub(crate) token: Token,
}

/// A message that no receive has matched.
#[derive(Clone, Copy)]
pub(crate) struct Message {
    pub(crate) len: usize,
    payload: Payload,
}

#[derive(Clone, Copy)]
enum Payload {
    Inline([u8; INLINE]),
    /// In this transfer, whole or still arriving.
    Stored(u32),
    /// Still with its sender.
    Offered {
        peer: PeerId,
        send: u32,
    },
}

const _: () = assert!(size_of::<Message>() <= 32);

/// A payload that is on its way in, or stored.
pub(crate) struct Transfer {
    pub(crate) peer: PeerId,
    pub(crate) status: Status,
    /// How many bytes are coming, and how many of them have come.
    pub(crate) expected: usize,
    arrived: usize,
    /// The offer whose [`Kind::Data`] frame it waits for.
    pub(crate) accepted: Option<u32>,
    /// The synchronous send to answer once it is matched and whole.
    synchronous: Option<u32>,
    pub(crate) target: Target,
}

pub(crate) enum Target {
    Receive(Receive),
    Store(Vec<u8>),
    /// The payload has been fetched, and whatever comes is dropped.
    Nowhere,
}

impl Receive {
    #[inline(always)]
    pub(crate) fn of(receive: &RecvOp) -> Self {
        Self { buffer: receive.buffer.by_fields(), token: receive.token }
    }
}

impl Transfer {
    pub(crate) fn receiver(&self) -> Option<Token> {
        if let Target::Receive(receive) = self.target { Some(receive.token) } else { None }
    }
}

#[inline]
pub(crate) fn status(envelope: &Envelope, len: usize) -> Status {
    Status { source: envelope.source, tag: envelope.tag, len }
}

impl Sink for Protocol {
    #[inline(always)]
    fn frame(&mut self, peer: PeerId, header: Header, body: &[u8]) -> Flow {
        if self.admit_whole_message(peer, header, body) {
            self.take_whole_message(peer, header, body)
        } else {
            self.take_other_frame(peer, header, body)
        }
    }

    fn body(&mut self, peer: PeerId, bytes: &[u8]) -> Flow {
        self.land(peer, bytes.len(), |target, offset| match target {
            Target::Receive(receive) => receive.buffer.write(offset, bytes),
            Target::Store(stored) => stored.extend_from_slice(bytes),
            Target::Nowhere => {}
        })
    }

    fn window(&mut self, peer: PeerId) -> Option<&mut [u8]> {
        let Transfer { target, arrived, expected, .. } =
            &mut self.transfers[self.peers.get(peer)?.inflow? as usize];
        let Target::Receive(receive) = target else { return None };
        let end = receive.buffer.capacity().min(*expected);
        receive.buffer.as_mut_slice()?.get_mut(*arrived..end).filter(|window| !window.is_empty())
    }

    fn filled(&mut self, peer: PeerId, count: usize) -> Flow {
        self.land(peer, count, |_, _| {})
    }

    fn flushed(&mut self, peer: PeerId) {
        self.complete_held(peer);
    }

    fn broken(&mut self, peer: PeerId, loss: Loss) {
        self.events.notices.push(Notice::Lost(peer, loss));
    }
}

impl Protocol {
    /// Whether no receive is posted, and nothing waits to be written or reported.
    #[inline(always)]
    pub(crate) fn is_idle(&self) -> bool {
        self.posted.is_empty() && self.backlog.is_empty() && self.events.is_empty()
    }

    #[inline(always)]
    pub(crate) fn post(&mut self, receive: &RecvOp) -> Received {
        Received::Posted(Handle(self.posted.push(&receive.pattern, Receive::of(receive)).0))
    }

    /// Redeems the credit of a frame that is all of a message, and that calls for no answer.
    /// Returns whether it is one.
    #[inline(always)]
    pub(crate) fn admit_whole_message(
        &mut self,
        peer: PeerId,
        header: Header,
        body: &[u8],
    ) -> bool {
        header.is_eager_with(body.len())
            && self.peers.get_mut(peer).is_some_and(|state| {
                !state.account.needs_review_after(body.len()) && {
                    self.pool.redeem(&mut state.account, body.len());
                    true
                }
            })
    }

    /// Gives a waiting message to the receive that has matched it.
    #[inline(always)]
    pub(crate) fn deliver(
        &mut self,
        envelope: &Envelope,
        message: Message,
        mut receive: Receive,
    ) -> Result<Received, Fault> {
        let status = status(envelope, message.len);
        match message.payload {
            Payload::Inline(bytes) => {
                receive.buffer.write(0, &bytes[..message.len]);
                self.pool.release(message.len);
                Ok(Received::Done(status))
            }
            Payload::Stored(slot) => self.deliver_stored(slot, receive),
            Payload::Offered { peer, send } => {
                self.peers.get(peer).ok_or(Fault::PeerLost(peer))?;
                self.accept(peer, send, status, Target::Receive(receive));
                Ok(Received::Posted(MATCHED))
            }
        }
    }

    /// Copies what has been stored. The rest, if any is to come, goes straight to the receive.
    #[inline(never)]
    fn deliver_stored(&mut self, slot: u32, mut receive: Receive) -> Result<Received, Fault> {
        let transfer = &mut self.transfers[slot as usize];
        self.pool.release(transfer.status.len);
        let (peer, whole) =
            (transfer.peer, transfer.arrived == transfer.expected && transfer.accepted.is_none());
        if !whole && self.peers.get(peer).is_none() {
            self.transfers.remove(slot as usize);
            return Err(Fault::PeerLost(peer));
        }
        if let Target::Store(stored) = &transfer.target {
            receive.buffer.write(0, stored);
        }
        transfer.target = Target::Receive(receive);
        Ok(if whole { Received::Done(self.conclude(slot)) } else { Received::Posted(MATCHED) })
    }

    #[inline(always)]
    fn take_whole_message(&mut self, peer: PeerId, header: Header, body: &[u8]) -> Flow {
        match self.posted.take(&header.envelope()) {
            Some(Receive { mut buffer, token }) => {
                buffer.write(0, body);
                self.finish(token, status(&header.envelope(), body.len()))
            }
            None => {
                // A probe may be waiting for it, and a look at the next frame can be slow.
                let is_lone = self.posted.is_empty() && self.unexpected.is_empty();
                self.store_whole_message(peer, header, body);
                if is_lone { Flow::Enough } else { Flow::More }
            }
        }
    }

    #[inline(never)]
    fn store_whole_message(&mut self, peer: PeerId, header: Header, body: &[u8]) {
        if body.len() > INLINE {
            self.begin_eager(peer, header, None, body);
        } else if let Payload::Inline(bytes) = self.keep(peer, header, Payload::Inline([0; INLINE]))
        {
            // Filled in place: moving bytes that have just been stored piecemeal would stall.
            copy(&mut bytes[..body.len()], body);
        }
    }

    #[inline(never)]
    fn take_other_frame(&mut self, peer: PeerId, header: Header, body: &[u8]) -> Flow {
        if self.peers.get(peer).is_none() && self.meet(peer).is_none() {
            return Flow::More;
        }
        let Some(state) = self.peers.get_mut(peer) else { return Flow::More };
        match header.kind() {
            Some(Kind::Eager | Kind::EagerSynchronous) => {
                let due = state.account.needs_review_after(header.len());
                self.pool.redeem(&mut state.account, header.len());
                let receive = self.posted.take(&header.envelope());
                let flow = self.begin_eager(peer, header, receive, body);
                // Only now does the pool know whether the message has freed its credit.
                if due {
                    self.top_up(peer);
                }
                return flow;
            }
            Some(Kind::Data) => return self.begin_data(peer, header, body),
            Some(Kind::Offer | Kind::OfferWithoutCredit) => self.take_offer(peer, header),
            Some(Kind::Accept | Kind::Matched) => self.take_answer(peer, header),
            Some(Kind::Location) => state.locations.note(header),
            Some(Kind::Fetched) => {
                if let Some(token) = state.skip_data(header) {
                    self.events.complete(token, Ok(Status::default()));
                }
            }
            Some(Kind::Credit) => state.account.receive_grant(header.len()),
            None => self.reject(peer, "a frame of an unknown kind"),
        }
        Flow::More
    }

    fn begin_eager(
        &mut self,
        peer: PeerId,
        header: Header,
        receive: Option<Receive>,
        body: &[u8],
    ) -> Flow {
        let len = header.len();
        let slot = self.transfers.insert(Transfer {
            peer,
            status: status(&header.envelope(), len),
            expected: len,
            arrived: 0,
            accepted: None,
            synchronous: (header.kind() == Some(Kind::EagerSynchronous)).then_some(header.send()),
            // The length is the peer's word, so it reserves no more than credit could cover.
            target: receive.map_or_else(
                || Target::Store(Vec::with_capacity(len.min(self.pool.budget() / 4))),
                Target::Receive,
            ),
        }) as u32;
        if receive.is_none() {
            self.keep(peer, header, Payload::Stored(slot));
        }
        self.open_inflow(peer, slot, body)
    }

    fn begin_data(&mut self, peer: PeerId, header: Header, body: &[u8]) -> Flow {
        let transfer = self
            .transfers
            .get_mut(header.transfer() as usize)
            .filter(|transfer| transfer.peer == peer);
        let fits = |transfer: &&mut Transfer| {
            transfer.expected == header.len() || matches!(transfer.target, Target::Nowhere)
        };
        if let Some(transfer) = transfer.filter(fits)
            && let Some(send) = transfer.accepted.take()
            && let Some(state) = self.peers.get_mut(peer)
        {
            transfer.expected = header.len();
            state.locations.forget(send);
            return self.open_inflow(peer, header.transfer(), body);
        }
        self.reject(peer, "a payload that was not asked for");
        Flow::More
    }

    fn take_offer(&mut self, peer: PeerId, header: Header) {
        let (status, starved) = (
            status(&header.envelope(), header.len()),
            header.kind() == Some(Kind::OfferWithoutCredit),
        );
        if starved {
            self.top_up(peer);
        }
        if let Some(receive) = self.posted.take(&header.envelope()) {
            self.accept(peer, header.send(), status, Target::Receive(receive));
        } else if starved && status.len <= FETCH_LIMIT && self.pool.has_room_for(status.len) {
            let slot = self.accept(
                peer,
                header.send(),
                status,
                Target::Store(Vec::with_capacity(status.len)),
            );
            self.keep(peer, header, Payload::Stored(slot));
        } else {
            self.unexpected.push(
                header.envelope(),
                Message {
                    len: status.len,
                    payload: Payload::Offered { peer, send: header.send() },
                },
            );
        }
    }

    /// Asks for as much of an offered payload as its target has room for.
    fn accept(&mut self, peer: PeerId, send: u32, status: Status, target: Target) -> u32 {
        let expected = match &target {
            Target::Receive(receive) => status.len.min(receive.buffer.capacity()),
            Target::Store(_) | Target::Nowhere => status.len,
        };
        let transfer = Transfer {
            peer,
            status,
            expected,
            arrived: 0,
            accepted: Some(send),
            synchronous: None,
            target,
        };
        let slot = self.transfers.insert(transfer) as u32;
        self.answer(peer, Header::answer(Kind::Accept, send, slot, expected));
        self.overdue.watch(slot);
        slot
    }

    #[inline(always)]
    fn keep(&mut self, peer: PeerId, header: Header, payload: Payload) -> &mut Payload {
        self.pool.hold(header.len());
        if self.pool.is_overdrawn() {
            self.reject_if_overdrawn(peer);
        }
        &mut self.unexpected.push(header.envelope(), Message { len: header.len(), payload }).payload
    }

    #[cold]
    fn reject_if_overdrawn(&mut self, peer: PeerId) {
        if self.peers.get(peer).is_some_and(|state| state.account.is_overdrawn()) {
            self.reject(
                peer,
                "more than its credit (all ranks need one `pml_base_unexpected_budget`)",
            );
        }
    }

    #[cold]
    fn top_up(&mut self, peer: PeerId) {
        if let Some(total) =
            self.peers.get_mut(peer).and_then(|state| self.pool.top_up(&mut state.account))
        {
            self.answer(peer, Header::answer(Kind::Credit, 0, 0, total));
        }
    }

    fn open_inflow(&mut self, peer: PeerId, slot: u32, body: &[u8]) -> Flow {
        if let Some(state) = self.peers.get_mut(peer) {
            state.inflow = Some(slot);
        }
        self.body(peer, body)
    }

    /// Accounts for `count` more bytes of the current body, which `put` puts in place.
    #[inline]
    fn land(&mut self, peer: PeerId, count: usize, put: impl FnOnce(&mut Target, usize)) -> Flow {
        let Some(state) = self.peers.get_mut(peer) else { return Flow::More };
        let Some(slot) = state.inflow else { return Flow::More };
        let transfer = &mut self.transfers[slot as usize];
        put(&mut transfer.target, transfer.arrived);
        transfer.arrived += count;
        if transfer.arrived < transfer.expected {
            return Flow::More;
        }
        state.inflow = None;
        match transfer.target {
            Target::Receive(Receive { token, .. }) => {
                let status = self.conclude(slot);
                return self.finish(token, status);
            }
            Target::Nowhere => drop(self.transfers.remove(slot as usize)),
            Target::Store(_) => {}
        }
        Flow::More
    }

    /// Ends a transfer that is matched and whole.
    fn conclude(&mut self, slot: u32) -> Status {
        let Transfer { peer, status, synchronous, .. } = self.transfers.remove(slot as usize);
        if let Some(send) = synchronous {
            self.answer(peer, Header::answer(Kind::Matched, send, 0, 0));
        }
        status
    }

    #[inline(always)]
    fn finish(&mut self, token: Token, status: Status) -> Flow {
        self.events.complete(token, Ok(status));
        if self.posted.is_empty() { Flow::Enough } else { Flow::More }
    }
}
