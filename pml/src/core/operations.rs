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

/// The answer to a send or a receive. The error is boxed so that the whole stays in registers.
pub type Attempt = Result<Started, Box<Error>>;

/// Takes the cookie and the status of an operation that has succeeded, or returns false to leave
/// them for [`Core::next_finished`]. It runs under the lock.
pub trait Courier: Fn(usize, Status) -> bool + Copy {}

impl<F: Fn(usize, Status) -> bool + Copy> Courier for F {}

/// Makes an error out of the way of the path that succeeds.
#[cold]
#[inline(never)]
pub(super) fn refusal(error: impl FnOnce() -> Error) -> Box<Error> {
    Box::new(error())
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
    /// The entry holds no operation.
    Vacant {
        next: OpId,
    },
}

#[derive(Clone, Copy)]
pub(super) enum Doom {
    Lost(PeerId),
    Revoked,
}

/// The ended operations that have cookies, oldest first.
pub(super) type Finished = VecDeque<(usize, Ending)>;

pub(super) enum Ending {
    Success(Status),
    /// The outcome is still in the table.
    Recorded(OpId),
}

const _: () = assert!(size_of::<Operation>() <= 112);

impl Operation {
    #[inline(always)]
    pub(super) fn new(kind: Kind, cid: LocalCid, peer: Option<PeerId>, tag: Option<Tag>) -> Self {
        Self { kind, cid, peer, tag, owner: Owner::Caller, doom: None, aged: false, outcome: None }
    }

    pub(super) fn is_collective(&self) -> bool {
        self.tag.is_some_and(|tag| tag.0 < 0)
    }
}

impl OpId {
    #[inline(always)]
    pub(super) fn index(self) -> usize {
        self.0 as usize
    }

    #[inline(always)]
    pub(super) fn token(self) -> Token {
        Token(self.0)
    }
}

impl Core {
    /// Whether an operation has ended.
    #[inline(always)]
    pub fn is_done(&self, id: OpId) -> bool {
        self.operations[id].outcome.is_some()
    }

    /// The outcome of an operation that has ended, after which `id` names nothing.
    #[inline(always)]
    pub fn take(&mut self, id: OpId) -> Option<Result<Status, Box<Error>>> {
        self.is_done(id).then(|| self.collect(id))
    }

    /// As [`take`](Self::take), for an operation that is known to have ended.
    #[inline(always)]
    pub fn collect(&mut self, id: OpId) -> Result<Status, Box<Error>> {
        if let Some(Ok(Status { source, tag, len })) = self.operations[id].outcome
            && let Some(status) = self.settle(id, Status { source, tag, len })
        {
            return Ok(status);
        }
        Err(refusal(move || self.collect_failure(id)))
    }

    /// Forgets an operation that the provider has ended with `status`, if that is a success.
    /// Returns the status as the owner sees it.
    #[inline(always)]
    fn settle(&mut self, id: OpId, status: Status) -> Option<Status> {
        let operation = &self.operations[id];
        match operation.kind {
            Kind::Receive { capacity, .. } if status.len <= capacity => {
                let tag = operation.tag.unwrap_or(status.tag);
                self.operations.remove(id);
                Some(self.accept(Status { tag, ..status }))
            }
            Kind::Send if operation.doom.is_none() => {
                self.operations.remove(id);
                Some(Status::default())
            }
            _ => None,
        }
    }

    /// As [`complete`](Self::complete), but a success with a cookie is first offered to `courier`.
    #[inline(always)]
    pub(super) fn succeed(&mut self, id: OpId, status: Status, courier: impl Courier) {
        if let Owner::Cookie(cookie) = self.operations[id].owner
            && let Some(status) = self.settle(id, status)
        {
            if !courier(cookie, status) {
                self.finished.push_back((cookie, Ending::Success(status)));
            }
        } else {
            self.complete(id, Ok(status));
        }
    }

    /// Has the outcome of an operation come from [`next_finished`](Self::next_finished) instead.
    #[inline(always)]
    pub fn notify(&mut self, id: OpId, cookie: usize) {
        let operation = &mut self.operations[id];
        operation.owner = Owner::Cookie(cookie);
        if operation.outcome.is_some() {
            self.finished.push_back((cookie, Ending::Recorded(id)));
        }
    }

    /// Marks an operation, so that one who may not be the only one to take it can find it again.
    #[inline(always)]
    pub fn mark(&mut self, id: OpId, mark: usize) {
        self.operations[id].owner = Owner::Marked(mark);
    }

    /// Whether `id` names an operation with this mark.
    #[inline(always)]
    pub fn is_marked(&self, id: OpId, mark: usize) -> bool {
        self.operations.owner(id) == Some(Owner::Marked(mark))
    }

    /// Whether `id` names an operation with this cookie.
    pub fn has_cookie(&self, id: OpId, cookie: usize) -> bool {
        self.operations.owner(id) == Some(Owner::Cookie(cookie))
    }

    /// Whether any send has yet to end.
    pub fn has_pending_sends(&self) -> bool {
        !self.pending_where(|operation| matches!(operation.kind, Kind::Send)).is_empty()
    }

    /// Whether [`next_finished`](Self::next_finished) has an answer.
    #[inline(always)]
    pub fn has_finished(&self) -> bool {
        !self.finished.is_empty()
    }

    /// The cookie and the outcome of the oldest ended operation that has a cookie.
    #[inline(always)]
    pub fn next_finished(&mut self) -> Option<(usize, Result<Status, Box<Error>>)> {
        Some(match self.finished.pop_front()? {
            (cookie, Ending::Success(status)) => (cookie, Ok(status)),
            (cookie, Ending::Recorded(id)) => (cookie, self.collect(id)),
        })
    }

    /// Asks for a receive to end with [`Error::Cancelled`]. One that a message has matched, and
    /// any send, goes on.
    pub fn cancel(&mut self, id: OpId) {
        let operation = &mut self.operations[id];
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
        if self.operations[id].doom.is_none() {
            self.cancel(id);
            self.operations[id].doom = Some(doom);
        }
    }

    /// The pending operations that `wanted` picks.
    pub(super) fn pending_where(&self, wanted: impl Fn(&Operation) -> bool) -> Vec<OpId> {
        self.operations
            .pending()
            .filter(|(_, operation)| wanted(operation))
            .map(|(id, _)| id)
            .collect()
    }

    #[inline(always)]
    pub(super) fn complete(&mut self, id: OpId, result: Result<Status, Fault>) {
        let operation = &mut self.operations[id];
        operation.outcome = Some(result);
        match operation.owner {
            Owner::Caller | Owner::Marked(_) | Owner::Vacant { .. } => {}
            Owner::Cookie(cookie) => self.finished.push_back((cookie, Ending::Recorded(id))),
            Owner::Nobody => self.operations.remove(id),
            Owner::Control => self.complete_control(id, result.is_ok()),
        }
    }

    /// Counts a received message.
    #[inline(always)]
    pub(super) fn accept(&mut self, status: Status) -> Status {
        self.counters.messages_received += 1;
        self.counters.bytes_received += status.len as u64;
        status
    }

    #[cold]
    fn collect_failure(&mut self, id: OpId) -> Error {
        let operation = &self.operations[id];
        let (&Operation { kind, cid, tag, doom, outcome, .. }, collective) =
            (operation, operation.is_collective());
        self.operations.remove(id);
        let fault = match (outcome.expect("the operation has ended"), kind) {
            (Ok(status), Kind::Receive { capacity, .. }) => {
                self.accept(Status { len: capacity, ..status });
                return Error::Truncated {
                    sender: status.source,
                    tag: tag.unwrap_or(status.tag),
                    len: status.len,
                    capacity,
                };
            }
            (outcome, _) => outcome.err().unwrap_or(Fault::Cancelled),
        };
        match (fault, doom) {
            (Fault::Cancelled, Some(Doom::Revoked)) => self.closed_error(cid),
            (Fault::Cancelled, Some(Doom::Lost(peer))) => {
                self.explain(cid, collective, Fault::PeerLost(peer))
            }
            _ => self.explain(cid, collective, fault),
        }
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
            Fault::PeerLost(peer) if peer == self.me && !self.losses.is_lost(peer) => {
                Error::argument("only this rank could send the message, and its one thread waits")
            }
            Fault::PeerLost(peer) => {
                let comm = self.comms.get(cid);
                let rank = comm.and_then(|comm| {
                    comm.peers.rank_of(peer).or_else(|| comm.everyone.rank_of(peer))
                });
                if collective {
                    self.spoil_collectives(cid, peer);
                }
                self.losses.error(peer, rank)
            }
        }
    }
}
