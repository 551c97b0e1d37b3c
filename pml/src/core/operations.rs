//! Operations that have started and whose outcome has not been collected.

use std::collections::VecDeque;

use tagweave_common::{Error, Fault, Handle, LocalCid, PeerId, Result, Status, Tag, Token};

use super::Core;

/// Names an operation until its outcome is collected.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct OpId(pub u32);

/// How a send or a receive began.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Started {
    /// It is complete. A send's status is the default one.
    Done(Status),
    /// It is under way, and its buffer is in use.
    Pending(OpId),
}

pub(super) struct Operation {
    pub(super) kind: Kind,
    pub(super) cid: LocalCid,
    /// The other end, if one was named.
    pub(super) peer: Option<PeerId>,
    /// The tag before folding, if one was named.
    pub(super) tag: Option<Tag>,
    pub(super) owner: Owner,
    /// Why this layer cancelled it.
    pub(super) doom: Option<Doom>,
    /// Whether a tick has seen it pending, so that the next will check on its peer.
    pub(super) aged: bool,
    pub(super) outcome: Option<Result<Status, Fault>>,
}

#[derive(Clone, Copy)]
pub(super) enum Kind {
    Send,
    /// `handle` is there for as long as a cancel could succeed.
    Receive {
        capacity: usize,
        handle: Option<Handle>,
    },
}

/// Who gets the outcome.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Owner {
    /// Whoever calls [`Core::take`].
    Caller,
    /// The same, under a mark that tells it from later operations with its id.
    Marked(usize),
    /// [`Core::next_finished`], with this cookie.
    Cookie(usize),
    Nobody,
    Control,
}

#[derive(Clone, Copy)]
pub(super) enum Doom {
    Lost(PeerId),
    Revoked,
}

pub(super) type Finished = VecDeque<(usize, OpId)>;

const _: () = assert!(size_of::<Operation>() <= 112);

impl Operation {
    #[inline]
    pub(super) fn new(kind: Kind, cid: LocalCid, peer: Option<PeerId>, tag: Option<Tag>) -> Self {
        Self { kind, cid, peer, tag, owner: Owner::Caller, doom: None, aged: false, outcome: None }
    }

    pub(super) fn is_collective(&self) -> bool {
        self.tag.is_some_and(|tag| tag.0 < 0)
    }
}

impl OpId {
    #[inline]
    pub(super) fn index(self) -> usize {
        self.0 as usize
    }

    #[inline]
    pub(super) fn token(self) -> Token {
        Token(self.0)
    }
}

impl Core {
    /// Whether an operation has ended.
    #[inline]
    pub fn is_done(&self, id: OpId) -> bool {
        self.operations[id.index()].outcome.is_some()
    }

    /// The outcome of an operation that has ended, after which `id` names nothing.
    #[inline]
    pub fn take(&mut self, id: OpId) -> Option<Result<Status>> {
        let operation = &self.operations[id.index()];
        let outcome = match (operation.outcome?, operation.kind) {
            (Ok(status), Kind::Receive { capacity, .. }) => {
                self.accept(status, operation.tag, capacity)
            }
            (Ok(status), Kind::Send) if operation.doom.is_none() => Ok(status),
            (outcome, _) => {
                Err(self.explain_operation(id, outcome.err().unwrap_or(Fault::Cancelled)))
            }
        };
        self.operations.remove(id.index());
        Some(outcome)
    }

    /// Has the outcome of an operation come from [`next_finished`](Self::next_finished) instead.
    #[inline]
    pub fn notify(&mut self, id: OpId, cookie: usize) {
        let operation = &mut self.operations[id.index()];
        operation.owner = Owner::Cookie(cookie);
        if operation.outcome.is_some() {
            self.finished.push_back((cookie, id));
        }
    }

    /// Marks an operation, so that one who may not be the only one to take it can find it again.
    #[inline]
    pub fn mark(&mut self, id: OpId, mark: usize) {
        self.operations[id.index()].owner = Owner::Marked(mark);
    }

    /// Whether `id` names an operation with this mark.
    #[inline]
    pub fn is_marked(&self, id: OpId, mark: usize) -> bool {
        self.operations
            .get(id.index())
            .is_some_and(|operation| operation.owner == Owner::Marked(mark))
    }

    /// Whether `id` names an operation with this cookie.
    pub fn has_cookie(&self, id: OpId, cookie: usize) -> bool {
        self.operations
            .get(id.index())
            .is_some_and(|operation| operation.owner == Owner::Cookie(cookie))
    }

    /// Whether any send has yet to end.
    pub fn has_pending_sends(&self) -> bool {
        !self.pending_where(|operation| matches!(operation.kind, Kind::Send)).is_empty()
    }

    /// Whether [`next_finished`](Self::next_finished) has an answer.
    #[inline]
    pub fn has_finished(&self) -> bool {
        !self.finished.is_empty()
    }

    /// The cookie and the outcome of the oldest ended operation that has a cookie.
    #[inline]
    pub fn next_finished(&mut self) -> Option<(usize, Result<Status>)> {
        let (cookie, id) = self.finished.pop_front()?;
        Some((cookie, self.take(id)?))
    }

    /// Asks for a receive to end with [`Error::Cancelled`]. One that a message has matched, and
    /// any send, goes on.
    pub fn cancel(&mut self, id: OpId) {
        let operation = &mut self.operations[id.index()];
        if let Kind::Receive { handle, .. } = &mut operation.kind {
            // Whoever cancels does not mind that no message could have come.
            operation.doom = None;
            if let (Some(handle), None) = (handle.take(), operation.outcome) {
                self.provider.cancel(handle, id.token());
            }
        }
    }

    /// Ends an operation for a reason of this layer's, as soon as its buffer is free.
    pub(super) fn condemn(&mut self, id: OpId, doom: Doom) {
        if self.operations[id.index()].doom.is_none() {
            self.cancel(id);
            self.operations[id.index()].doom = Some(doom);
        }
    }

    /// The id that the next operation to be recorded gets.
    #[inline]
    pub(super) fn next_id(&self) -> OpId {
        OpId(self.operations.vacant_key() as u32)
    }

    #[inline]
    pub(super) fn record(&mut self, operation: Operation) -> OpId {
        OpId(self.operations.insert(operation) as u32)
    }

    /// The pending operations that `wanted` picks.
    pub(super) fn pending_where(&self, wanted: impl Fn(&Operation) -> bool) -> Vec<OpId> {
        let picked = self
            .operations
            .iter()
            .filter(|(_, operation)| operation.outcome.is_none() && wanted(operation));
        picked.map(|(index, _)| OpId(index as u32)).collect()
    }

    #[inline]
    pub(super) fn complete(&mut self, id: OpId, result: Result<Status, Fault>) {
        let operation = &mut self.operations[id.index()];
        operation.outcome = Some(result);
        match operation.owner {
            Owner::Caller | Owner::Marked(_) => {}
            Owner::Cookie(cookie) => self.finished.push_back((cookie, id)),
            Owner::Nobody => drop(self.operations.remove(id.index())),
            Owner::Control => self.complete_control(id, result),
        }
    }

    /// Counts a received message, and reports it if it did not fit.
    #[inline]
    pub(super) fn accept(
        &mut self,
        status: Status,
        asked: Option<Tag>,
        capacity: usize,
    ) -> Result<Status> {
        let tag = asked.unwrap_or(status.tag);
        self.counters.messages_received += 1;
        self.counters.bytes_received += status.len.min(capacity) as u64;
        if status.len > capacity {
            return Err(Error::Truncated { sender: status.source, tag, len: status.len, capacity });
        }
        Ok(Status { tag, ..status })
    }

    #[cold]
    fn explain_operation(&mut self, id: OpId, fault: Fault) -> Error {
        let operation = &self.operations[id.index()];
        let (cid, collective) = (operation.cid, operation.is_collective());
        let fault = match (fault, operation.doom) {
            (Fault::Cancelled, Some(Doom::Revoked)) => return self.closed_error(cid),
            (Fault::Cancelled, Some(Doom::Lost(peer))) => Fault::PeerLost(peer),
            _ => fault,
        };
        self.explain(cid, collective, fault)
    }

    /// The error for a fault on a communicator.
    #[cold]
    pub(super) fn explain(&mut self, cid: LocalCid, collective: bool, fault: Fault) -> Error {
        match fault {
            Fault::Cancelled => Error::Cancelled,
            Fault::Transport(why) => {
                Error::system(format_args!("carry a message over {}", self.provider_name), why)
            }
            Fault::SenderLost(rank) => {
                let fault = match self.comms.get(cid).and_then(|comm| comm.peers.get(rank)) {
                    Some(peer) => Fault::PeerLost(peer),
                    None => Fault::Transport("its sender is lost"),
                };
                self.explain(cid, collective, fault)
            }
            Fault::PeerLost(peer) => {
                let comm = self.comms.get(cid);
                let rank = comm.and_then(|comm| {
                    comm.peers.rank_of(peer).or_else(|| comm.everyone.rank_of(peer))
                });
                if let Some(comm) = comm.filter(|comm| collective && comm.guarded) {
                    self.denounce(peer, &comm.everyone.clone());
                }
                self.losses.error(peer, rank)
            }
        }
    }
}
