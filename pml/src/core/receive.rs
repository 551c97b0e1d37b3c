//! Receives and probes.

use tagweave_common::{
    Error, Fault, Found, Handle, LocalCid, Pattern, PeerId, Rank, Received, RecvBuffer, RecvOp,
    Result, Status, Tag, TagFilter,
};

use super::operations::{Kind, Operation, Owner, refusal};
use super::way::Way;
use super::{Attempt, Core, OpId, Started};

/// The messages that a front end asks for.
#[derive(Clone, Copy, Debug)]
pub struct Incoming {
    /// The communicator.
    pub cid: LocalCid,
    /// The sender, or `None` for any.
    pub from: Option<Rank>,
    /// The tag, or `None` for any that is not negative.
    pub tag: Option<Tag>,
}

/// A message that a matched probe took. It must be received or discarded.
#[derive(Debug)]
pub struct Claimed {
    /// What it is.
    pub status: Status,
    cid: LocalCid,
    handle: Handle,
}

impl Core {
    /// Starts a receive. With [patience](crate::Pml::patience), a message that comes within a
    /// moment completes it before it has been recorded anywhere.
    #[inline(always)]
    pub fn receive(&mut self, incoming: Incoming, buffer: RecvBuffer, patience: u32) -> Attempt {
        self.receive_for(Owner::Caller, incoming, buffer, patience)
    }

    /// Starts a receive, and does as [`notify`](Self::notify) unless it is over at once.
    #[inline(always)]
    pub fn receive_and_notify(
        &mut self,
        incoming: Incoming,
        buffer: RecvBuffer,
        cookie: usize,
    ) -> Attempt {
        self.receive_for(Owner::Cookie(cookie), incoming, buffer, 0)
    }

    #[inline(always)]
    fn receive_for(
        &mut self,
        owner: Owner,
        incoming: Incoming,
        buffer: RecvBuffer,
        patience: u32,
    ) -> Attempt {
        let (pattern, peer) = self.pattern(incoming)?;
        let (patience, token) = (self.grant_patience(patience), self.operations.next_id().token());
        let answer = self.provider.receive(&RecvOp { pattern, peer, buffer, patience, token });
        let started = self.begin_receive(&answer, owner, incoming, peer, buffer.capacity())?;
        if let Started::Pending(id) = started
            && self.losses.any()
        {
            self.condemn_if_hopeless(id);
        }
        Ok(started)
    }

    /// The message that a receive would get now, if there is one.
    #[inline(always)]
    pub fn probe(&mut self, incoming: Incoming) -> Result<Option<Status>, Box<Error>> {
        let (pattern, peer) = self.pattern(incoming)?;
        match &self.provider.probe(&pattern, peer) {
            Ok(Some(status)) => Ok(Some(incoming.unfold(status.by_fields()))),
            answer => self.judge_miss(answer.as_ref().err(), incoming, peer).map(|()| None),
        }
    }

    /// As [`probe`](Self::probe), but no other receive can get the message.
    #[inline(always)]
    pub fn claim(&mut self, incoming: Incoming) -> Result<Option<Claimed>, Box<Error>> {
        let (pattern, peer) = self.pattern(incoming)?;
        match &self.provider.claim(&pattern, peer) {
            Ok(Some(Found { status, handle })) => {
                let status = incoming.unfold(status.by_fields());
                Ok(Some(Claimed { status, cid: incoming.cid, handle: *handle }))
            }
            answer => self.judge_miss(answer.as_ref().err(), incoming, peer).map(|()| None),
        }
    }

    /// Starts to receive a claimed message.
    pub fn receive_claimed(&mut self, message: Claimed, buffer: RecvBuffer) -> Attempt {
        let Claimed { status, cid, handle } = message;
        let peer = self.comms.get(cid).and_then(|comm| comm.peers.get(status.source));
        let answer =
            self.provider.receive_claimed(handle, buffer, self.operations.next_id().token());
        let incoming = Incoming { cid, from: Some(status.source), tag: Some(status.tag) };
        let started =
            self.begin_receive(&answer, Owner::Caller, incoming, peer, buffer.capacity())?;
        if let Started::Pending(id) = started {
            self.operations[id].kind = Kind::Receive { capacity: buffer.capacity(), handle: None };
        }
        Ok(started)
    }

    /// Drops a claimed message, which completes its sender.
    pub fn discard(&mut self, message: Claimed) {
        self.receive_internally(message.cid, message.handle, RecvBuffer::EMPTY, Owner::Nobody).ok();
    }

    /// Drops every message that waits on `cid`.
    pub(super) fn discard_waiting(&mut self, cid: LocalCid) {
        self.discard_matching(cid, TagFilter::AnyUser);
        self.discard_matching(cid, TagFilter::AnyInternal);
    }

    pub(super) fn discard_matching(&mut self, cid: LocalCid, tag: TagFilter) {
        while let Ok(Some(Found { status, handle })) =
            self.provider.claim(&Pattern { cid, source: None, tag }, None)
        {
            self.discard(Claimed { status, cid, handle });
        }
    }

    /// Receives a claimed message for this layer. Returns the operation, unless it is complete.
    pub(super) fn receive_internally(
        &mut self,
        cid: LocalCid,
        message: Handle,
        buffer: RecvBuffer,
        owner: Owner,
    ) -> Result<Option<OpId>, Fault> {
        Ok(
            match self.provider.receive_claimed(
                message,
                buffer,
                self.operations.next_id().token(),
            )? {
                Received::Done(_) => None,
                Received::Posted(_) => {
                    let kind = Kind::Receive { capacity: buffer.capacity(), handle: None };
                    Some(
                        self.operations
                            .insert(Operation { owner, ..Operation::new(kind, cid, None, None) }),
                    )
                }
            },
        )
    }

    #[inline(always)]
    fn pattern(
        &mut self,
        Incoming { cid, from, tag }: Incoming,
    ) -> Result<(Pattern, Option<PeerId>), Box<Error>> {
        match self.way(cid, from, tag) {
            Ok(Way { peer, tag, .. }) => {
                let tag = tag.map_or(TagFilter::AnyUser, TagFilter::Exactly);
                Ok((Pattern { cid, source: from, tag }, peer))
            }
            Err(bar) => Err(self.explain_bar(cid, bar)),
        }
    }

    #[inline(always)]
    fn begin_receive(
        &mut self,
        answer: &Result<Received, Fault>,
        owner: Owner,
        incoming: Incoming,
        peer: Option<PeerId>,
        capacity: usize,
    ) -> Attempt {
        let Incoming { cid, tag, .. } = incoming;
        match *answer {
            Ok(Received::Done(Status { source, tag, len })) if len <= capacity => {
                Ok(Started::Done(self.accept(incoming.unfold(Status { source, tag, len }))))
            }
            Ok(Received::Posted(handle)) => {
                let kind = Kind::Receive { capacity, handle: Some(handle) };
                let operation = Operation { owner, ..Operation::new(kind, cid, peer, tag) };
                Ok(Started::Pending(self.operations.insert(operation)))
            }
            // Truncation is reported in one place, whether or not the message was here first.
            Ok(Received::Done(status)) => {
                std::hint::cold_path();
                let kind = Kind::Receive { capacity, handle: None };
                let operation = Operation { owner, ..Operation::new(kind, cid, peer, tag) };
                let id = self.operations.insert(operation);
                self.complete(id, Ok(status));
                Ok(Started::Pending(id))
            }
            Err(ref fault) => {
                let collective = incoming.is_collective();
                Err(refusal(move || self.explain(cid, collective, *fault)))
            }
        }
    }

    /// A probe that finds nothing fails if nothing can come.
    #[inline(always)]
    fn judge_miss(
        &mut self,
        fault: Option<&Fault>,
        incoming: Incoming,
        peer: Option<PeerId>,
    ) -> Result<(), Box<Error>> {
        let fault = match fault {
            Some(fault) => *fault,
            None => match self.probe_obstacle(incoming, peer) {
                Some(lost) => Fault::PeerLost(lost),
                None => return Ok(()),
            },
        };
        let (cid, collective) = (incoming.cid, incoming.is_collective());
        Err(refusal(move || self.explain(cid, collective, fault)))
    }
}

impl Incoming {
    /// A status with the tag as it was asked for.
    #[inline(always)]
    fn unfold(&self, status: Status) -> Status {
        Status { tag: self.tag.unwrap_or(status.tag), ..status }
    }

    pub(super) fn is_collective(&self) -> bool {
        self.tag.is_some_and(|tag| tag.0 < 0)
    }
}
