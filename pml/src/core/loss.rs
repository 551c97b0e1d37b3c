//! What follows from a lost peer.
//!
//! A peer is first *lost*: nothing more is sent to it. Once the provider has taken in all that it
//! sent, it is *drained*, and only then do receives fail. A peer that merely exited fails the
//! operations that name it; one that *failed* also ends its communicators' collectives and
//! any-source receives. A lost peer may be alive, so its end is a separate piece of news.

use std::collections::HashMap;

use tagweave_common::{Error, Fault, LocalCid, Loss, PeerId, Rank};

use super::control::Control;
use super::operations::{Doom, Kind, Operation};
use super::{Core, Incoming, OpId};
use crate::Members;

/// The longest reason that is passed on, in characters, so that it fits a control message.
const LONGEST_REASON: usize = 200;

/// A lost peer is remembered for good, so that an operation that names it fails and does not wait.
/// A job that grows and shrinks loses any number of them, so the record is small.
#[derive(Default)]
pub(super) struct Losses {
    lost: HashMap<PeerId, Lost>,
    /// Each way in which a peer has failed, once.
    reasons: Vec<String>,
    /// How many are drained.
    drained: usize,
    /// The drained peers that have failed, oldest first.
    failed: Vec<PeerId>,
    /// Who has been told of which peer of late.
    denounced: Vec<(PeerId, Members)>,
}

#[derive(Clone, Copy)]
struct Lost {
    /// Its place in `reasons`, unless it has merely exited.
    reason: Option<u32>,
    drained: bool,
    ended: bool,
}

impl Losses {
    #[inline]
    pub(super) fn any(&self) -> bool {
        self.drained > 0
    }

    pub(super) fn count(&self) -> usize {
        self.drained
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

    /// Lets a peer be denounced again, except to the members that still `matter`.
    pub(super) fn forget_denunciations(&mut self, matter: impl Fn(&Members) -> bool) {
        self.denounced.retain(|(_, members)| matter(members));
    }

    fn how(&self, peer: PeerId) -> &str {
        self.reason(peer).unwrap_or("has exited")
    }

    fn reason(&self, peer: PeerId) -> Option<&str> {
        Some(&self.reasons[self.lost.get(&peer)?.reason? as usize])
    }

    fn file(&mut self, loss: Loss) -> Option<u32> {
        let Loss::Failed(how) = loss else { return None };
        let place = self.reasons.iter().position(|known| *known == how).unwrap_or_else(|| {
            self.reasons.push(how);
            self.reasons.len() - 1
        });
        Some(place as u32)
    }
}

impl Core {
    /// Whether any peer is lost and drained.
    pub fn has_lost_peers(&self) -> bool {
        self.losses.any()
    }

    /// Whether this process has given up `peer`.
    pub fn is_lost(&self, peer: PeerId) -> bool {
        self.losses.is_lost(peer)
    }

    /// Whether the process of `peer` is proven to have ended.
    pub fn has_ended(&self, peer: PeerId) -> bool {
        self.losses.lost.get(&peer).is_some_and(|lost| lost.ended)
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

    /// The members of a communicator that have failed. From now on they do not end its
    /// any-source receives.
    pub fn acknowledge_failures(&mut self, cid: LocalCid) -> Vec<PeerId> {
        let Some(comm) = self.comms.get_mut(cid) else { return Vec::new() };
        comm.acknowledged = comm.failed.len();
        comm.failed.clone()
    }

    /// Gives up a peer. A later report may still turn an exit into a failure.
    pub fn lose(&mut self, peer: PeerId, loss: Loss) {
        match self.losses.lost.get(&peer).copied() {
            Some(known) if known.reason.is_some() || loss == Loss::Exited => {}
            Some(known) => {
                let reason = self.losses.file(loss);
                self.losses.lost.insert(peer, Lost { reason, ..known });
                if known.drained {
                    self.mourn(peer);
                }
            }
            None => {
                let reason = self.losses.file(loss);
                self.losses.lost.insert(peer, Lost { reason, drained: false, ended: false });
                self.log.say(format_args!("{peer} {}", self.losses.how(peer)));
                self.awaited.note_loss(peer);
                for queued in self.cut_off(peer) {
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
        self.losses.drained += usize::from(!std::mem::replace(&mut lost.drained, true));
        if lost.reason.is_some() && !self.losses.failed.contains(&peer) {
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
    #[inline(always)]
    pub(super) fn probe_obstacle(
        &mut self,
        incoming: Incoming,
        source: Option<PeerId>,
    ) -> Option<PeerId> {
        self.awaited.note_probe(incoming.cid, source);
        let obstacle = self.losses.any().then(|| self.obstacle(incoming, source));
        obstacle.flatten().or_else(|| self.deserter(incoming.cid, source))
    }

    /// Tells `members` that a collective of theirs has failed for want of `peer`. They may be
    /// waiting for this process, which will not do its part.
    pub fn denounce(&mut self, peer: PeerId, members: &Members) {
        let how =
            self.losses.reason(peer).unwrap_or("exited while a collective operation needed it");
        let how: String = how.chars().take(LONGEST_REASON).collect();
        self.lose(peer, Loss::Failed(how.clone()));
        let denunciation = (peer, members.clone());
        if self.losses.denounced.contains(&denunciation) {
            return;
        }
        self.losses.denounced.push(denunciation);
        let (me, message) = (self.me, Control::Missing { peer, how });
        members
            .iter()
            .filter(|member| *member != me)
            .for_each(|member| self.send_control(member, &message));
    }
}

pub(super) fn is_unmatched_receive(operation: &Operation) -> bool {
    matches!(operation.kind, Kind::Receive { handle: Some(_), .. })
}
