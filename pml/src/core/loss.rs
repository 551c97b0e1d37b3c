//! What follows from a lost peer or a revoked communicator.
//!
//! A peer is first *lost*: nothing more is sent to it. Once the provider has taken in all that it
//! sent, it is *drained*, and only then do receives fail. A peer that merely exited fails the
//! operations that name it; one that *failed* also ends its communicators' collectives and
//! any-source receives. A lost peer may be alive, so its end is a separate piece of news.

use std::collections::{BTreeSet, HashMap};
use std::io::Write;

use tagweave_common::{Error, Fault, LocalCid, Loss, PeerId, Rank};

use super::control::Control;
use super::operations::{Doom, Kind, Operation};
use super::{Core, Incoming, OpId};
use crate::Members;
use crate::watch::Rota;

/// How many different probes of one tick have their sources watched.
const WATCHED_PROBES: usize = 16;
/// For how many ticks a provider may hold a buffer for a lost peer.
const LONGEST_HOLD: u32 = 100;
/// The longest reason that is passed on, in characters, so that it fits a control message.
const LONGEST_REASON: usize = 200;

#[derive(Default)]
pub(super) struct Losses {
    lost: HashMap<PeerId, Lost>,
    /// The drained peers, oldest first.
    drained: Vec<PeerId>,
    failed: Vec<PeerId>,
    /// What has been waited for since the last tick without an operation to show for it.
    awaited: BTreeSet<PeerId>,
    probed: Vec<(LocalCid, Option<PeerId>)>,
    /// Whose turn it is to be watched for the any-source receives of each communicator.
    rotas: HashMap<LocalCid, Rota>,
    stranded: Stranded,
    /// The threads that cannot enter the layer, if they are known.
    bystanders: Option<Vec<u32>>,
}

/// Whether the only thread that has entered the layer is in a wait without end.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Stranded {
    #[default]
    No,
    Yes,
    /// For so long that what it has sent to itself has arrived.
    ForLong,
}

struct Lost {
    loss: Loss,
    drained: bool,
    ended: bool,
    /// For how many ticks the provider has held a buffer for it.
    held: u32,
    denounced: Vec<Members>,
}

impl Losses {
    #[inline]
    pub(super) fn any(&self) -> bool {
        !self.drained.is_empty()
    }

    pub(super) fn count(&self) -> usize {
        self.drained.len()
    }

    pub(super) fn is_lost(&self, peer: PeerId) -> bool {
        self.lost.contains_key(&peer)
    }

    pub(super) fn is_drained(&self, peer: PeerId) -> bool {
        self.lost.get(&peer).is_some_and(|lost| lost.drained)
    }

    pub(super) fn failed_among(&self, members: &Members) -> Vec<PeerId> {
        self.failed.iter().copied().filter(|peer| members.rank_of(*peer).is_some()).collect()
    }

    pub(super) fn error(&self, peer: PeerId, rank: Option<Rank>) -> Error {
        Error::PeerLost { rank: rank.unwrap_or(Rank(peer.index)), peer, how: self.how(peer).into() }
    }

    fn how(&self, peer: PeerId) -> &str {
        match self.lost.get(&peer) {
            Some(Lost { loss: Loss::Failed(how), .. }) => how,
            _ => "has exited",
        }
    }
}

impl Core {
    /// The peers that are lost and drained, oldest first. The list only grows.
    pub fn lost_peers(&self) -> &[PeerId] {
        &self.losses.drained
    }

    /// The error that says what became of a lost peer.
    pub fn loss_error(&self, peer: PeerId, rank: Option<Rank>) -> Error {
        self.losses.error(peer, rank)
    }

    /// The error for the first of `members` that has failed, if one has. The caller then gives up
    /// what it was doing with them, and they are told so.
    pub fn failure_among(&mut self, members: &Members) -> Option<Error> {
        let peer = *self.losses.failed_among(members).first()?;
        self.denounce(peer, members);
        Some(self.losses.error(peer, members.rank_of(peer)))
    }

    /// Whether a member has revoked a communicator, as far as this process has heard.
    pub fn is_revoked(&self, cid: LocalCid) -> bool {
        self.comms.get(cid).is_some_and(|comm| comm.revoked)
    }

    /// Checks on `peers` at the next tick. A wait on anything but an operation calls this as it polls.
    pub fn keep_an_eye_on(&mut self, peers: impl IntoIterator<Item = PeerId>) {
        self.losses.awaited.extend(peers);
    }

    /// The members of a communicator that have failed. From now on they do not end its
    /// any-source receives.
    pub fn acknowledge_failures(&mut self, cid: LocalCid) -> Vec<PeerId> {
        let Some(comm) = self.comms.get_mut(cid) else { return Vec::new() };
        comm.acknowledged = comm.failed.len();
        comm.failed.clone()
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

    /// Gives up a peer. A later report may still turn an exit into a failure.
    pub fn lose(&mut self, peer: PeerId, loss: Loss) {
        match self.losses.lost.get_mut(&peer) {
            Some(known) if known.loss == Loss::Exited && loss != Loss::Exited => {
                known.loss = loss;
                if known.drained {
                    self.mourn(peer);
                }
            }
            Some(_) => {}
            None => {
                let denounced = Vec::new();
                let lost = Lost { loss, drained: false, ended: false, held: 0, denounced };
                self.losses.lost.insert(peer, lost);
                self.log.say(format_args!("{peer} {}", self.losses.how(peer)));
                for queued in self.forget_peer(peer) {
                    self.complete(OpId(queued.send.token.0), Err(Fault::PeerLost(peer)));
                }
                self.provider.lose_peer(peer);
            }
        }
    }

    /// Gives up a peer whose process is proven to have ended.
    pub(super) fn bury(&mut self, peer: PeerId, loss: Loss) {
        self.lose(peer, loss);
        if let Some(lost) = self.losses.lost.get_mut(&peer).filter(|lost| !lost.ended) {
            lost.ended = true;
            self.provider.note_end(peer);
        }
    }

    /// Fails the receives that a drained peer leaves without hope.
    pub(super) fn mourn(&mut self, peer: PeerId) {
        let Some(lost) = self.losses.lost.get_mut(&peer) else { return };
        if !std::mem::replace(&mut lost.drained, true) {
            self.losses.drained.push(peer);
        }
        if lost.loss != Loss::Exited && !self.losses.failed.contains(&peer) {
            self.losses.failed.push(peer);
            for (_, comm) in
                self.comms.iter_mut().filter(|(_, comm)| comm.everyone.rank_of(peer).is_some())
            {
                comm.failed.push(peer);
            }
        }
        for id in self.pending_where(is_unmatched_receive) {
            self.condemn_if_hopeless(id);
        }
    }

    #[cold]
    pub(super) fn condemn_if_hopeless(&mut self, receive: OpId) {
        let &Operation { cid, peer: source, tag, .. } = &self.operations[receive];
        let incoming = Incoming { cid, from: None, tag };
        if let Some(lost) = self.obstacle(incoming, source) {
            self.condemn(receive, Doom::Lost(lost));
            // The caller may be waiting for a send to a member that is in the same state.
            if incoming.is_collective() {
                self.spoil_collectives(cid, lost);
            }
        }
    }

    /// The lost peer that a receive from `source` must fail for, unless its message is here.
    fn obstacle(&self, incoming: Incoming, source: Option<PeerId>) -> Option<PeerId> {
        source.filter(|source| self.losses.is_drained(*source)).or_else(|| {
            let comm = self.comms.get(incoming.cid).filter(|comm| comm.guarded)?;
            match source {
                _ if incoming.is_collective() => comm.failed.first().copied(),
                None => comm.failed.get(comm.acknowledged).copied(),
                Some(_) => None,
            }
        })
    }

    /// As [`obstacle`](Self::obstacle), for a probe that found nothing and may be repeated.
    pub(super) fn probe_obstacle(
        &mut self,
        incoming: Incoming,
        source: Option<PeerId>,
    ) -> Option<PeerId> {
        let probed = &mut self.losses.probed;
        if probed.len() < WATCHED_PROBES && !probed.contains(&(incoming.cid, source)) {
            probed.push((incoming.cid, source));
        }
        if !self.losses.any() && self.losses.stranded == Stranded::No {
            return None;
        }
        self.obstacle(incoming, source).or_else(|| self.deserter(incoming.cid, source))
    }

    /// Fails the first of `awaited` if all are receives that nobody is left to send to.
    /// A wait calls this with what it waits for.
    #[inline(always)]
    pub fn fail_if_stranded(&mut self, awaited: impl IntoIterator<Item = OpId>) {
        if self.losses.stranded != Stranded::No {
            self.fail_if_deserted(awaited);
        }
    }

    #[cold]
    fn fail_if_deserted(&mut self, awaited: impl IntoIterator<Item = OpId>) {
        let deserter = |id| {
            let operation = &self.operations[id];
            let &Operation { cid, peer, .. } =
                Some(operation).filter(|o| is_unmatched_receive(o))?;
            Some((id, self.deserter(cid, peer)?))
        };
        if let Some(&[(id, lost), ..]) =
            awaited.into_iter().map(deserter).collect::<Option<Vec<_>>>().as_deref()
        {
            self.condemn(id, Doom::Lost(lost));
        }
    }

    /// Tells whether this process could still send to itself.
    pub(crate) fn set_stranded(&mut self, stranded: Stranded) {
        let matters = stranded == Stranded::ForLong || self.losses.any();
        self.losses.stranded = if matters { stranded } else { Stranded::No };
    }

    /// Names the threads that will never enter the layer. Once there is no other beside the one
    /// that waits, a receive that only this process could answer fails.
    pub fn set_bystanders(&mut self, threads: Vec<u32>) {
        self.losses.bystanders = Some(threads);
    }

    /// The last process that could have answered a stranded receive, which may be this one.
    fn deserter(&self, cid: LocalCid, source: Option<PeerId>) -> Option<PeerId> {
        let only_me = || self.comms.get(cid).is_some_and(|comm| comm.peers.iter().eq([self.me]));
        match self.losses.stranded {
            Stranded::No => None,
            Stranded::ForLong if source.map_or_else(only_me, |source| source == self.me) => {
                let bystanders = self.losses.bystanders.as_ref()?;
                let others = tagweave_host::other_threads()?;
                others.iter().all(|thread| bystanders.contains(thread)).then_some(self.me)
            }
            _ if source.is_none() => self.last_to_leave(cid),
            _ => None,
        }
    }

    /// One of a communicator's other members, if all of them are drained.
    fn last_to_leave(&self, cid: LocalCid) -> Option<PeerId> {
        let others = || {
            self.comms
                .get(cid)
                .into_iter()
                .flat_map(|comm| comm.peers.iter())
                .filter(|peer| *peer != self.me)
        };
        others().all(|peer| self.losses.is_drained(peer)).then(|| others().last())?
    }

    /// Tells `members` that a collective of theirs has failed for want of `peer`. They may be
    /// waiting for this process, which will not do its part.
    pub fn denounce(&mut self, peer: PeerId, members: &Members) {
        let how = match self.losses.lost.get(&peer).map(|lost| &lost.loss) {
            Some(Loss::Failed(how)) => how.chars().take(LONGEST_REASON).collect(),
            _ => String::from("exited while a collective operation needed it"),
        };
        self.lose(peer, Loss::Failed(how.clone()));
        let Some(lost) =
            self.losses.lost.get_mut(&peer).filter(|lost| !lost.denounced.contains(members))
        else {
            return;
        };
        lost.denounced.push(members.clone());
        let (me, message) = (self.me, Control::Missing { peer, how });
        members
            .iter()
            .filter(|member| *member != me)
            .for_each(|member| self.send_control(member, &message));
    }

    /// Asks the watch about every peer that has been waited on for a whole tick.
    pub(super) fn check_awaited_peers(&mut self) {
        let mut awaited = std::mem::take(&mut self.losses.awaited);
        awaited.extend(self.exchanges.awaited_peers());
        let mut sources: BTreeSet<_> = self.losses.probed.drain(..).collect();
        for id in self.pending_where(|_| true) {
            let operation = &mut self.operations[id];
            if std::mem::replace(&mut operation.aged, true) {
                sources.insert((operation.cid, operation.peer));
            }
        }
        let may_send = |peer: &PeerId| *peer != self.me && !self.losses.lost.contains_key(peer);
        for (cid, source) in sources {
            match (source, self.comms.get(cid)) {
                (None, Some(comm)) => {
                    let undecided = |peer: &PeerId| {
                        self.peers.trace(*peer).is_none() || self.watch.is_undecided(*peer)
                    };
                    let rota = self.losses.rotas.entry(cid).or_default();
                    awaited.extend(rota.turn(&comm.peers, may_send, undecided));
                }
                _ => awaited.extend(source),
            }
        }
        awaited.retain(may_send);
        awaited.extend(self.check_holds());
        awaited.iter().for_each(|peer| self.want_card(*peer));
        let traces = awaited.iter().filter_map(|peer| Some((*peer, self.peers.trace(*peer)?)));
        for (peer, loss) in self.watch.check(traces) {
            match loss {
                Loss::Exited => self.bury(peer, loss),
                Loss::Failed(_) => self.lose(peer, loss),
            }
        }
    }

    /// The lost peers whose ends would free a buffer. An operation must neither return while its
    /// buffer can be touched nor wait for ever, so a hold that lasts ends the process.
    fn check_holds(&mut self) -> Vec<PeerId> {
        let held = if self.losses.any() { self.provider.held_for() } else { return Vec::new() };
        for (peer, lost) in &mut self.losses.lost {
            lost.held = if held.contains(peer) { lost.held + 1 } else { 0 };
        }
        if let Some((&peer, _)) = self.losses.lost.iter().find(|(_, lost)| lost.held > LONGEST_HOLD)
        {
            let message = format!(
                "tagweave: {}, and `{}` cannot take back the buffer of a transfer with it; rank {} \
                 ends rather than have that memory used after it is freed\n",
                self.losses.error(peer, None),
                self.provider_name,
                self.me.index
            );
            let _ = std::io::stderr().write_all(message.as_bytes());
            // Exit handlers would enter the layer, whose lock is held.
            std::process::abort();
        }
        held
    }
}

fn is_unmatched_receive(operation: &Operation) -> bool {
    matches!(operation.kind, Kind::Receive { handle: Some(_), .. })
}
