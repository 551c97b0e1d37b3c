//! Receives, and the matching that tagweave does itself.

use tagweave_common::{
    Envelope, Fault, Handle, PeerId, Received, RecvBuffer, RecvOp, Status, Token,
};
use tagweave_engine::matching::Serial;

use super::OfiProvider;
use super::pull::Pulling;
use crate::fabric::Operation;
use crate::wire::{Packet, Pull};

/// How many emptied buffers are kept for the next unexpected messages.
const MOST_SPARES: usize = 256;

/// A receive that has not completed.
pub struct Receiving {
    pub token: Token,
    pub buffer: RecvBuffer,
    /// Its sender, if that is known.
    pub peer: Option<PeerId>,
    /// Whether it has been cancelled after its sender was lost.
    pub withdrawn: bool,
    pub state: State,
}

pub enum State {
    /// It waits for tagweave to match it, and says whether libfabric holds its messages.
    Parked {
        place: Serial,
        offloaded: bool,
    },
    /// It is posted to libfabric.
    Offloaded(Operation),
    /// It has matched, and waits for nothing that could be cancelled.
    Matched,
    /// It has matched a message that libfabric holds, and waits for room to receive it.
    Claimed(Claim, Status),
    Pulling(Pulling),
}

/// A message that has arrived, and that no receive has taken.
pub struct Message {
    pub status: Status,
    pub body: Body,
}

pub enum Body {
    Bytes(Vec<u8>),
    Announced(Announced),
    Claimed(Claim),
}

/// A message whose sender waits to hear that it has been received.
pub struct Announced {
    pub from: PeerId,
    /// As in its announcement.
    pub send: u32,
    pub piece: usize,
    /// All of its bytes, or none.
    pub inline: Vec<u8>,
}

/// A whole message that libfabric holds and has taken out of its matching.
#[derive(Clone, Copy)]
pub struct Claim {
    pub operation: Operation,
    pub bits: u64,
}

impl Message {
    pub fn new(envelope: &Envelope, len: usize, body: Body) -> Self {
        Self { status: status(envelope, len), body }
    }
}

#[inline]
pub fn status(envelope: &Envelope, len: usize) -> Status {
    Status { source: envelope.source, tag: envelope.tag, len }
}

impl OfiProvider {
    #[inline]
    pub(super) fn start_receive(&mut self, receive: &RecvOp) -> Result<Received, Fault> {
        let RecvOp { ref pattern, peer, buffer, token, .. } = *receive;
        // Whatever tagweave holds is older than anything that libfabric does.
        if let Some(message) = self.unexpected.take(pattern) {
            return self.receive_message(message, peer, buffer, token);
        }
        let (key, offloaded) =
            (self.receives.vacant_key(), self.is_offloaded(pattern.cid.to_remote()));
        let operation = if offloaded { self.offload_receive(receive, key)? } else { None };
        let state = operation.map(State::Offloaded).unwrap_or_else(|| {
            self.offload.parked += usize::from(offloaded);
            State::Parked { place: self.parked.push(pattern, key), offloaded }
        });
        self.receives.insert(Receiving { token, buffer, peer, withdrawn: false, state });
        Ok(Received::Posted(Handle(key as u64)))
    }

    /// Starts a receive whose message is already here.
    pub(super) fn receive_message(
        &mut self,
        message: Message,
        peer: Option<PeerId>,
        mut buffer: RecvBuffer,
        token: Token,
    ) -> Result<Received, Fault> {
        if let Body::Bytes(bytes) = message.body {
            buffer.write(0, &bytes);
            self.spares.recycle(bytes);
            return Ok(Received::Done(message.status));
        }
        let key = self.receives.insert(Receiving {
            token,
            buffer,
            peer,
            withdrawn: false,
            state: State::Matched,
        });
        self.deliver(key, message);
        Ok(Received::Posted(Handle(key as u64)))
    }

    /// Matches a whole message that is in the inbox.
    #[inline]
    pub(super) fn bytes_arrived(&mut self, envelope: &Envelope, bytes: &[u8]) {
        if let Some(key) = self.parked.take(envelope) {
            self.receives[key].buffer.write(0, bytes);
            self.complete(key, Ok(status(envelope, bytes.len())));
        } else {
            let body = Body::Bytes(self.spares.copy(bytes));
            self.unexpected.store(envelope, Message::new(envelope, bytes.len(), body));
        }
    }

    /// Matches any other message.
    pub(super) fn message_arrived(&mut self, envelope: &Envelope, message: Message) {
        match self.parked.take(envelope) {
            Some(key) => {
                self.offload.parked -= usize::from(self.is_offloaded(envelope.cid));
                self.deliver(key, message);
            }
            None => self.unexpected.store(envelope, message),
        }
    }

    /// Gives a message to the receive that has matched it.
    pub(super) fn deliver(&mut self, key: usize, Message { status, body }: Message) {
        let receiving = &mut self.receives[key];
        let bytes = match body {
            Body::Bytes(bytes) => bytes,
            Body::Claimed(claim) => {
                receiving.state = State::Claimed(claim, status);
                return self.resume(key);
            }
            Body::Announced(Announced { from, send, inline, .. })
                if inline.len() == status.len || receiving.buffer.capacity() == 0 =>
            {
                self.send_packet(from, Packet::Pull(Pull { send, ..Pull::default() }));
                inline
            }
            Body::Announced(announced) => return self.start_pulling(key, status, &announced),
        };
        self.receives[key].buffer.write(0, &bytes);
        self.spares.recycle(bytes);
        self.complete(key, Ok(status));
    }

    /// Posts what a matched receive needs from libfabric, or has it tried again later.
    pub(super) fn resume(&mut self, key: usize) {
        let posted = match self.receives[key].state {
            State::Claimed(claim, status) => self.receive_from_claim(key, claim, status),
            _ => self.pull(key),
        };
        if !posted {
            self.starved.push_back(key);
        }
    }

    #[inline]
    pub(super) fn complete(&mut self, key: usize, result: Result<Status, Fault>) {
        self.events.complete(self.receives.remove(key).token, result);
    }

    pub(super) fn cancel_receive(&mut self, key: usize, token: Token) {
        // A receive that has completed in the meantime may have left its key to another.
        match self.receives.get(key).filter(|receiving| receiving.token == token) {
            Some(&Receiving { state: State::Parked { place, offloaded }, .. }) => {
                self.parked.withdraw(place);
                self.offload.parked -= usize::from(offloaded);
                self.complete(key, Err(Fault::Cancelled));
            }
            Some(&Receiving { ref state, peer, .. }) => {
                match *state {
                    State::Offloaded(operation) => self.endpoint.cancel(operation),
                    State::Claimed(..) => {}
                    _ => return,
                }
                if let Some(peer) = peer.filter(|&peer| self.peers.is_lost(peer)) {
                    self.withdraw_from_lost(key, peer);
                }
            }
            None => {}
        }
    }
}

/// The memory of unexpected messages, which is used again so that a steady flow allocates nothing.
#[derive(Default)]
pub struct Spares {
    buffers: Vec<Vec<u8>>,
    in_use: usize,
    pub high_water: usize,
}

impl Spares {
    pub fn copy(&mut self, bytes: &[u8]) -> Vec<u8> {
        if bytes.is_empty() {
            return Vec::new();
        }
        self.in_use += bytes.len();
        self.high_water = self.high_water.max(self.in_use);
        let mut buffer = self.buffers.pop().unwrap_or_default();
        buffer.extend_from_slice(bytes);
        buffer
    }

    /// Gives back the buffers that are not in use.
    pub fn release(&mut self) {
        self.buffers = Vec::new();
    }

    fn recycle(&mut self, mut buffer: Vec<u8>) {
        self.in_use -= buffer.len();
        if !buffer.is_empty() && self.buffers.len() < MOST_SPARES {
            buffer.clear();
            self.buffers.push(buffer);
        }
    }
}
