//! Matching by libfabric.
//!
//! A receive that libfabric cannot take, for lack of room or of the sender's address, is parked,
//! and so is every later one until none is left. Meanwhile tagweave claims each message that no
//! earlier receive takes and matches it itself, so the order holds and nothing waits for room.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use tagweave_common::{
    Envelope, Fault, LocalCid, Pattern, PeerId, RecvBuffer, RecvOp, Status, TagFilter,
};

use super::receive::{Body, Claim, Message, State, status};
use super::waiting::Waiting;
use super::{OfiProvider, Purpose};
use crate::fabric::{Arrival, Errno, Filter, Operation, Refusal};

/// How long to wait for something that needs no other process before the provider counts as broken.
const PATIENCE: Duration = Duration::from_secs(10);

pub struct Offload {
    /// How many receives are parked for messages that libfabric holds.
    pub parked: usize,
    /// How many whole messages libfabric is sending.
    pub sending: usize,
    /// The answer to the peek that is under way.
    pub peeked: Option<Result<Arrival, Errno>>,
    posted: usize,
    /// Whether the posted receives name their senders' addresses.
    directed: bool,
    receive_room: usize,
    send_room: usize,
    /// Announced messages whose markers have not been matched.
    announced: Waiting,
    /// Receives whose markers were reported before the announcements.
    unpaired: VecDeque<(Envelope, usize)>,
    /// Claimed markers that libfabric has had no room to drop.
    spent_markers: Vec<Claim>,
}

impl Offload {
    pub fn new(receive_room: usize, send_room: usize) -> Self {
        Self {
            parked: 0,
            sending: 0,
            peeked: None,
            posted: 0,
            directed: false,
            receive_room,
            send_room,
            announced: Waiting::default(),
            unpaired: VecDeque::new(),
            spent_markers: Vec::new(),
        }
    }

    /// Receives with and without an address are never posted together. The matching code that
    /// providers share keeps them in separate queues, and in 2.6 loses the order between those.
    #[inline]
    fn can_post(&self, filter: &Filter) -> bool {
        self.posted < self.receive_room
            && (self.posted == 0 || self.directed == filter.source.is_some())
    }

    /// Whether to send another long message whole. Each stays in libfabric's send queue until it
    /// is matched, and a queue that is full of them would keep out the one that is waited for.
    #[inline]
    pub fn has_room_to_send(&self) -> bool {
        self.sending < self.send_room
    }
}

impl OfiProvider {
    /// Posts a receive to libfabric, unless it has to be parked.
    #[inline]
    pub(super) fn offload_receive(
        &mut self,
        receive: &RecvOp,
        key: usize,
    ) -> Result<Option<Operation>, Fault> {
        let filter = self.filter(&receive.pattern, receive.peer);
        let Some(filter) = filter.filter(|filter| self.offload.can_post(filter)) else {
            return Ok(None);
        };
        let room = 0..receive.buffer.capacity().min(self.plan.whole_limit);
        match self.endpoint.receive(filter, receive.buffer, room, Purpose::Receive(key)) {
            Ok(operation) => {
                self.offload.posted += 1;
                self.offload.directed = filter.source.is_some();
                Ok(Some(operation))
            }
            Err(Refusal::Busy) => Ok(None),
            Err(Refusal::Failed(cause)) => Err(transport(cause)),
        }
    }

    /// What to ask libfabric for, unless tagweave has to do the matching.
    #[inline]
    fn filter(&mut self, pattern: &Pattern, peer: Option<PeerId>) -> Option<Filter> {
        let mut source = None;
        if self.plan.tags.rank_is_data() && pattern.source.is_some() {
            source = Some(self.peers.want_address(peer?, &mut self.events)?);
        }
        (self.offload.parked == 0).then(|| self.plan.tags.filter(pattern, source))
    }

    #[inline]
    pub(super) fn offloaded_received(&mut self, key: usize, result: Result<Arrival, Errno>) {
        let receiving = &mut self.receives[key];
        let peer = receiving.peer;
        let state = std::mem::replace(&mut receiving.state, State::Matched);
        self.offload.posted -= usize::from(matches!(state, State::Offloaded(_)));
        let result = match (result, state) {
            // The peek has told the length, and not every provider tells it again.
            (Ok(_), State::Claimed(_, status)) => Ok(status),
            (Ok(arrival), _) if self.plan.tags.is_marker(&arrival) => {
                let envelope = self.plan.tags.envelope(&arrival);
                return match self.offload.announced.take(&exactly(&envelope)) {
                    Some(message) => self.deliver(key, message),
                    None => self.offload.unpaired.push_back((envelope, key)),
                };
            }
            (Ok(arrival), _) => Ok(status(&self.plan.tags.envelope(&arrival), arrival.len)),
            (Err(Errno::CANCELLED), _) => Err(Fault::Cancelled),
            (Err(cause), _) => {
                let lost = peer.filter(|&peer| self.peers.is_lost(peer));
                Err(lost.map_or(transport(cause), Fault::PeerLost))
            }
        };
        self.complete(key, result);
    }

    /// Keeps an announced message for the receive that matches its marker. Markers with one
    /// envelope are matched in the order of their announcements.
    pub(super) fn await_marker(&mut self, envelope: &Envelope, message: Message) {
        let position = self.offload.unpaired.iter().position(|(marker, _)| marker == envelope);
        match position.and_then(|position| self.offload.unpaired.remove(position)) {
            Some((_, key)) => self.deliver(key, message),
            None => self.offload.announced.store(envelope, message),
        }
    }

    /// Looks among the messages that libfabric holds. After `None`, the answer is among tagweave's.
    /// Without `claim`, only the status of the message means anything.
    #[inline]
    pub(super) fn search_offloaded(
        &mut self,
        pattern: &Pattern,
        peer: Option<PeerId>,
        claim: bool,
    ) -> Result<Option<Message>, Fault> {
        if !self.is_offloaded(pattern.cid.to_remote()) || self.unexpected.find(pattern).is_some() {
            return Ok(None);
        }
        match self.filter(pattern, peer) {
            Some(filter) => Ok(self.peek(filter, claim)?.map(|(_, message)| message)),
            None => self.take_over_waiting_messages().map(|_| None),
        }
    }

    /// Claims and matches every message that waits in libfabric. Returns whether there was one.
    pub(super) fn take_over_waiting_messages(&mut self) -> Result<bool, Fault> {
        let mut any = false;
        while let Some((envelope, message)) = self.peek(self.plan.tags.any_message(), true)? {
            self.message_arrived(&envelope, message);
            any = true;
        }
        Ok(any)
    }

    fn peek(&mut self, filter: Filter, claim: bool) -> Result<Option<(Envelope, Message)>, Fault> {
        let started =
            self.wait_for(|this| match this.endpoint.peek(filter, claim, Purpose::Peek) {
                Err(Refusal::Busy) => None,
                Err(Refusal::Failed(cause)) => Some(Err(transport(cause))),
                Ok(operation) => Some(Ok(operation)),
            });
        let operation = started??;
        let answer = self.wait_for(|this| this.offload.peeked.take());
        let arrival = match answer.inspect_err(|_| self.endpoint.abandon(operation))? {
            Ok(arrival) => arrival,
            Err(Errno::NO_MESSAGE) => return Ok(None),
            Err(cause) => return Err(transport(cause)),
        };
        let (envelope, found) =
            (self.plan.tags.envelope(&arrival), Claim { operation, bits: arrival.bits });
        if !self.plan.tags.is_marker(&arrival) {
            return Ok(Some((
                envelope,
                Message::new(&envelope, arrival.len, Body::Claimed(found)),
            )));
        }
        // The announcement has arrived before its marker, but may not have been reported yet.
        let pattern = exactly(&envelope);
        let message = self.wait_for(|this| match claim {
            true => this.offload.announced.take(&pattern),
            false => (this.offload.announced.find(&pattern))
                .map(|status| Message { status, body: Body::Claimed(found) }),
        })?;
        if claim {
            self.offload.spent_markers.push(found);
            self.offload.spent_markers.retain(|&Claim { operation, bits }| {
                let (nowhere, purpose) = (RecvBuffer::EMPTY, Purpose::Discard);
                self.endpoint.receive_claimed(operation, bits, nowhere, 0, purpose)
                    == Err(Refusal::Busy)
            });
        }
        Ok(Some((envelope, message)))
    }

    /// Reads the completion queue until `ready` has something.
    fn wait_for<T>(&mut self, mut ready: impl FnMut(&mut Self) -> Option<T>) -> Result<T, Fault> {
        let mut deadline = None;
        for round in 0u64.. {
            if let Some(value) = ready(self) {
                return Ok(value);
            }
            // Counting rounds keeps the clock off the common path.
            if round > 1000
                && Instant::now() > *deadline.get_or_insert_with(|| Instant::now() + PATIENCE)
            {
                break;
            }
            self.poll();
        }
        Err(Fault::Transport("libfabric does not answer a probe"))
    }

    /// Receives a claimed message. Returns whether libfabric had room.
    pub(super) fn receive_from_claim(&mut self, key: usize, claim: Claim, status: Status) -> bool {
        let (buffer, purpose) = (self.receives[key].buffer, Purpose::Receive(key));
        let len = status.len.min(buffer.capacity());
        match self.endpoint.receive_claimed(claim.operation, claim.bits, buffer, len, purpose) {
            Err(Refusal::Busy) => return false,
            Err(Refusal::Failed(cause)) => self.complete(key, Err(transport(cause))),
            Ok(()) => {}
        }
        true
    }
}

fn exactly(envelope: &Envelope) -> Pattern {
    Pattern {
        cid: LocalCid(envelope.cid.0),
        source: Some(envelope.source),
        tag: TagFilter::Exactly(envelope.tag),
    }
}

fn transport(cause: Errno) -> Fault {
    Fault::Transport(cause.text())
}
