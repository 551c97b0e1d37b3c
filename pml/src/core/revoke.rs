//! Closes a communicator that is still held: to all operations, or to its collectives.

use tagweave_common::{Error, Fault, LocalCid, PeerId};

use super::Core;
use super::control::Control;
use super::operations::Doom;

impl Core {
    /// Whether a member has revoked a communicator, as far as this process has heard.
    pub fn is_revoked(&self, cid: LocalCid) -> bool {
        self.comms.get(cid).is_some_and(|comm| comm.revoked)
    }

    /// Ends every operation on a communicator, now and later, on all its members.
    pub fn revoke(&mut self, cid: LocalCid) {
        let Some(comm) = self.comms.get(cid).filter(|comm| !comm.revoked) else { return };
        // Every member passes it on, so it reaches all even if the first dies while telling them.
        // One that has freed the communicator has said its last word on it.
        if let Some(id) = comm.id.filter(|_| !self.comms.closed.contains(&cid)) {
            let others: Vec<PeerId> =
                comm.everyone.iter().filter(|member| *member != self.me).collect();
            others.into_iter().for_each(|member| self.send_control(member, &Control::Revoked(id)));
        }
        self.close_comm(cid);
    }

    /// As [`revoke`](Self::revoke), but in this process only.
    pub fn close_comm(&mut self, cid: LocalCid) {
        let Some(comm) = self.comms.get_mut(cid) else { return };
        comm.revoked = true;
        self.peers.retry_all(&comm.peers);
        comm.id.inspect(|id| self.exchanges.cancel_abandoned(*id));
        self.comms.closed.insert(cid);
        for id in self.pending_where(|operation| operation.cid == cid) {
            self.condemn(id, Doom::Revoked);
        }
        self.discard_waiting(cid);
    }

    /// The error for an operation on a communicator that takes no more.
    #[cold]
    pub(super) fn closed_error(&mut self, cid: LocalCid) -> Error {
        let cause = self.comms.get(cid).and_then(|comm| match (comm.revoked, comm.guarded) {
            (false, _) => comm.spoilt_by,
            (true, false) => comm.failed.first().copied(),
            (true, true) => None,
        });
        cause.map_or(Error::Revoked, |peer| self.explain(cid, false, Fault::PeerLost(peer)))
    }

    /// Ends a communicator's collectives for good, since one has failed for want of `peer`. What
    /// the other members send for them is dropped: they would wait for it to be received, and a
    /// later collective would take it for its own.
    pub(super) fn spoil_collectives(&mut self, cid: LocalCid, peer: PeerId) {
        let Some(comm) =
            self.comms.get_mut(cid).filter(|comm| comm.guarded && comm.spoilt_by.is_none())
        else {
            return;
        };
        comm.spoilt_by = Some(peer);
        let everyone = comm.everyone.clone();
        self.comms.spoilt.insert(cid);
        self.denounce(peer, &everyone);
    }

    /// Has a CID drop for ever what comes for it, after a creation that failed in this process
    /// and may have succeeded in others.
    pub fn abandon_cid(&mut self, cid: LocalCid) {
        self.comms.closed.insert(cid);
    }
}
