//! Sends: straight to the provider, or into the peer's queue while something is missing.

use tagweave_common::{
    Envelope, Error, Fault, LocalCid, PeerId, Rank, Result, SendBuffer, SendMode, SendOp, Sent,
    Status, Tag,
};

use super::operations::{Doom, Kind, Operation};
use super::way::Way;
use super::{Attempt, Core, OpId, Started};

/// A send as a front end asks for it.
#[derive(Clone, Copy, Debug)]
pub struct Outgoing {
    /// The communicator.
    pub cid: LocalCid,
    /// The receiver.
    pub to: Rank,
    /// The tag, which is negative for a collective's message.
    pub tag: Tag,
    /// The payload.
    pub buffer: SendBuffer,
    /// When it completes.
    pub mode: SendMode,
    /// Whether the caller waits for it at once.
    pub awaited: bool,
}

/// A send that waits for an address, a CID or room.
#[derive(Clone, Copy)]
pub(super) struct Queued {
    pub(super) send: SendOp,
    /// The communicator's id and the receiver's rank, if the envelope still lacks its CID.
    pub(super) unresolved: Option<(u64, Rank)>,
}

impl Core {
    /// Starts a send.
    #[inline(always)]
    pub fn send(&mut self, outgoing: Outgoing) -> Attempt {
        let Outgoing { cid, to, tag, buffer, mode, .. } = outgoing;
        if mode == SendMode::Standard
            && let Some(bytes) = buffer.as_slice()
            && self.inject(cid, to, tag, bytes)
        {
            return Ok(Started::Done(Status::default()));
        }
        self.send_at_length(outgoing)
    }

    /// The longest message that [`inject`](Self::inject) may take.
    pub fn inject_limit(&self) -> usize {
        self.inject_limit
    }

    /// Completes a short standard send, if nothing stands in its way. Otherwise it does nothing.
    #[inline(always)]
    pub fn inject(&mut self, cid: LocalCid, to: Rank, tag: Tag, bytes: &[u8]) -> bool {
        if bytes.len() > self.inject_limit {
            return false;
        }
        let Ok(Way { comm, peer: Some(peer), tag: Some(tag) }) = self.way(cid, Some(to), Some(tag))
        else {
            return false;
        };
        let Some(remote) = comm.table.get(to) else { return false };
        let envelope = Envelope { cid: remote, source: comm.rank, tag };
        let sent = self.peers.is_ready(peer) && self.provider.inject(peer, &envelope, bytes);
        if sent {
            self.count_send(bytes.len());
        }
        sent
    }

    #[inline(always)]
    fn send_at_length(&mut self, outgoing: Outgoing) -> Attempt {
        let Outgoing { cid, to, tag, buffer, mode, awaited } = outgoing;
        let (comm, peer, wire_tag) = match self.way(cid, Some(to), Some(tag)) {
            Ok(Way { comm, peer, tag }) => {
                (comm, peer.unwrap_or_default(), tag.unwrap_or_default())
            }
            Err(bar) => return Err(self.explain_bar(cid, bar)),
        };
        let remote = comm.table.get(to);
        let envelope =
            Envelope { cid: remote.unwrap_or_default(), source: comm.rank, tag: wire_tag };
        let token = self.operations.next_id().token();
        let send = SendOp { peer, envelope, buffer, mode, awaited, token };
        self.count_send(buffer.len());
        let answer = if remote.is_some() { self.offer(&send) } else { Ok(Sent::TryAgain) };
        match answer {
            Ok(Sent::Done) => Ok(Started::Done(Status::default())),
            _ => self.record_send(&send, &answer, cid, to, tag).map(Started::Pending),
        }
    }

    #[inline(always)]
    fn count_send(&mut self, len: usize) {
        self.counters.messages_sent += 1;
        self.counters.bytes_sent += len as u64;
    }

    /// Records a send that is not over yet.
    #[inline(never)]
    fn record_send(
        &mut self,
        send: &SendOp,
        answer: &Result<Sent, Fault>,
        cid: LocalCid,
        to: Rank,
        tag: Tag,
    ) -> Result<OpId, Box<Error>> {
        let sent = answer.map_err(|fault| self.explain(cid, tag.0 < 0, fault))?;
        let id =
            self.operations.insert(Operation::new(Kind::Send, cid, Some(send.peer), Some(tag)));
        if sent == Sent::TryAgain {
            self.postpone(*send, cid, to);
        }
        Ok(id)
    }

    /// Hands a send to the provider, unless it would overtake one in the peer's queue.
    #[inline(always)]
    pub(super) fn offer(&mut self, send: &SendOp) -> Result<Sent, Fault> {
        if self.peers.is_ready(send.peer) { self.provider.send(send) } else { Ok(Sent::TryAgain) }
    }

    #[cold]
    fn postpone(&mut self, send: SendOp, cid: LocalCid, to: Rank) {
        let comm = self.comms.get(cid).filter(|comm| comm.table.get(to).is_none());
        let unresolved = comm.and_then(|comm| comm.id).map(|comm| (comm, to));
        if unresolved.is_some() && !self.losses.is_lost(send.peer) {
            self.look_up_cid(cid, to, send.peer);
        }
        self.enqueue(Queued { send, unresolved }, None);
    }

    /// Queues a send whose operation has been recorded, and sends it at once if it can.
    pub(super) fn enqueue(&mut self, queued: Queued, position: Option<usize>) {
        let peer = queued.send.peer;
        if self.losses.is_lost(peer) {
            return self.complete(OpId(queued.send.token.0), Err(Fault::PeerLost(peer)));
        }
        if self.peers.push(queued, position) {
            self.want_peer(peer);
            self.read_news();
            self.drain_queue(peer);
        }
    }

    /// The position of the first send in a peer's queue that still waits for a CID.
    pub(super) fn first_without_cid(&mut self, peer: PeerId) -> Option<usize> {
        self.peers.queue(peer).position(|queued| {
            queued.unresolved.is_some_and(|(id, rank)| {
                self.comms.with_id(id).is_some_and(|(_, comm)| comm.table.get(rank).is_none())
            })
        })
    }

    /// Offers every peer's queued sends again.
    pub(super) fn retry_backlog(&mut self) -> bool {
        let mut moved = false;
        for peer in self.peers.take_backlog() {
            moved |= self.drain_queue(peer);
        }
        moved
    }

    fn drain_queue(&mut self, peer: PeerId) -> bool {
        let mut moved = false;
        while let Some(Queued { mut send, unresolved }) = self.peers.next_to_send(peer) {
            let id = OpId(send.token.0);
            let mut answer = None;
            if let Some((comm, rank)) = unresolved {
                match self.comms.with_id(comm).map(|(_, comm)| (comm.table.get(rank), comm.revoked))
                {
                    Some((Some(remote), _)) => send.envelope.cid = remote,
                    Some((None, false)) => break,
                    Some((None, true)) | None => {
                        self.condemn(id, Doom::Revoked);
                        answer = Some(Err(Fault::Cancelled));
                    }
                }
            }
            let outcome = match answer.unwrap_or_else(|| self.provider.send(&send)) {
                Ok(Sent::TryAgain) => {
                    self.peers.note_refusal(peer);
                    break;
                }
                Ok(Sent::Posted) => None,
                Ok(Sent::Done) => Some(Ok(Status::default())),
                Err(fault) => Some(Err(fault)),
            };
            self.peers.pop(peer);
            moved = true;
            if let Some(outcome) = outcome {
                self.complete(id, outcome);
            }
        }
        moved
    }
}
