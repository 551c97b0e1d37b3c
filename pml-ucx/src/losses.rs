//! Winds up what was under way with lost peers, which may be alive.
//!
//! Closing an endpoint makes UCX fail its sends and rendezvous. Two things are left. UCX waits for
//! ever for the missing fragments of an eager message, so those receives are found and failed
//! here. And a peer on this node reaches our buffers by cross-memory attach, which no close stops,
//! so failures are withheld until it has said that it has closed too, or has ended.

use std::collections::{HashMap, HashSet};

use tagweave_common::{Completion, Fault, LocalCid, Notice, PeerId, Rank};

use crate::LAYOUT;
use crate::links::{Links, Reach};
use crate::ucp::{Message, Transfer, Worker};

/// The tick at which a lost peer's connections are cut, after what was on the wire has landed.
const CUT_AT: u8 = 2;
/// The tick at which its endpoint closes.
const CLOSE_AT: u8 = 3;
/// The tick by which UCX has stopped its transports, and failed most of what it is going to.
const GIVE_UP_AT: u8 = 5;

#[derive(Default)]
pub struct Losses {
    /// Peers that are being wound up, and for how many ticks.
    recent: Vec<(PeerId, u8)>,
    /// Peers that have been wound up.
    gone: HashSet<PeerId>,
    /// What lost peers can still do, for those that can do anything.
    reach: HashMap<PeerId, Reach>,
    /// Peers that have ended, or have closed their endpoints on this node.
    out: HashSet<PeerId>,
    withheld: Vec<Completion>,
}

impl Losses {
    pub fn begin(&mut self, peer: PeerId, links: &Links) {
        self.gone.remove(&peer);
        self.recent.retain(|(recent, _)| *recent != peer);
        self.recent.push((peer, 0));
        if !self.out.contains(&peer) {
            let reach = self.reach.entry(peer).or_insert(Reach::Fragments);
            *reach = links.reach_once_closed(peer).max(*reach);
        }
    }

    pub fn in_progress(&self) -> bool {
        !self.recent.is_empty()
    }

    /// Whether [`withhold`](Self::withhold) has to see every completion.
    pub fn any_in_reach(&self) -> bool {
        self.in_reach().next().is_some()
    }

    #[inline]
    pub fn any_gone(&self) -> bool {
        !self.gone.is_empty()
    }

    pub fn is_gone(&self, peer: PeerId) -> bool {
        self.gone.contains(&peer)
    }

    pub fn is_lost(&self, peer: PeerId) -> bool {
        self.is_gone(peer) || self.recent.iter().any(|(recent, _)| *recent == peer)
    }

    pub fn is_ruled_out(&self, peer: PeerId) -> bool {
        self.out.contains(&peer)
    }

    /// Notes that a peer touches no memory here any more, and fails what waited for that.
    pub fn rule_out(&mut self, peer: PeerId, worker: &Worker, notices: &mut Vec<Notice>) {
        self.out.insert(peer);
        if self.reach.remove(&peer).is_some() {
            worker.return_completions(&mut self.withheld);
            if self.is_gone(peer) {
                self.examine_all(worker, notices);
            }
        }
    }

    /// Takes each loss one step further. The worker has just been drained.
    pub fn tick(&mut self, worker: &Worker, links: &mut Links, notices: &mut Vec<Notice>) {
        for (peer, age) in &mut self.recent {
            *age += 1;
            if *age == CUT_AT && !self.out.contains(peer) {
                links.cut(*peer);
            } else if *age >= CLOSE_AT {
                links.close(*peer);
            }
        }
        let over = self.recent.extract_if(.., |(_, age)| *age == GIVE_UP_AT);
        let over: Vec<PeerId> = over.map(|(peer, _)| peer).collect();
        if !over.is_empty() {
            self.gone.extend(&over);
            self.examine_all(worker, notices);
            notices.extend(over.into_iter().map(Notice::Drained));
        }
    }

    /// Keeps back the failures of transfers whose buffers a peer can still reach.
    pub fn withhold(&mut self, worker: &Worker) {
        let failures = worker.extract_completions(|end| self.culprit(end).is_some());
        self.withheld.extend(failures);
    }

    /// The peers for which a transfer can neither finish nor fail.
    pub fn held_for(&self, worker: &Worker) -> Vec<PeerId> {
        if self.gone.is_empty() {
            return Vec::new();
        }
        let matched = worker.transfers().filter(|transfer| transfer.message != Message::Awaited);
        let stuck = matched.filter_map(|transfer| transfer.peer).filter(|peer| self.is_gone(*peer));
        let withheld = self.withheld.iter().filter_map(|end| self.culprit(end));
        stuck.chain(withheld).collect::<HashSet<_>>().into_iter().collect()
    }

    /// Fails a transfer if its other end is gone, or asks who that is.
    pub fn examine(&self, worker: &Worker, transfer: &Transfer, notices: &mut Vec<Notice>) {
        match (transfer.message, transfer.peer) {
            (Message::Awaited, _) => {}
            (_, Some(peer)) => self.fail_if_gone(worker, transfer, peer),
            // A control message is too short to come in fragments.
            (Message::Arriving(envelope), None) if envelope.cid.0 != LAYOUT.control_cid().0 => {
                notices.push(Notice::WhoIs(LocalCid(envelope.cid.0), envelope.source));
            }
            _ => {}
        }
    }

    /// Takes the answer to a question that [`examine`](Self::examine) asked.
    pub fn introduce(&self, worker: &Worker, cid: LocalCid, rank: Rank, sender: Option<PeerId>) {
        let asked_about = |transfer: &Transfer| match transfer.message {
            Message::Arriving(envelope) => {
                transfer.peer.is_none()
                    && (envelope.cid, envelope.source) == (cid.to_remote(), rank)
            }
            _ => false,
        };
        for transfer in worker.transfers().filter(asked_about) {
            match sender {
                Some(peer) => {
                    worker.name_sender(&transfer, peer);
                    self.fail_if_gone(worker, &transfer, peer);
                }
                // Its fragments may still be landing. The end of that loss asks again.
                None if self.in_progress() => {}
                None => worker.abandon(&transfer, Fault::SenderLost(rank)),
            }
        }
    }

    fn examine_all(&self, worker: &Worker, notices: &mut Vec<Notice>) {
        worker.transfers().for_each(|transfer| self.examine(worker, &transfer, notices));
    }

    fn fail_if_gone(&self, worker: &Worker, transfer: &Transfer, peer: PeerId) {
        let is_free = match self.reach.get(&peer) {
            None => true,
            // UCX ends a send itself, once it has revoked the key to its buffer.
            Some(Reach::Fragments) => transfer.message != Message::Outgoing,
            Some(Reach::Buffers) => false,
        };
        if is_free && self.is_gone(peer) {
            worker.abandon(transfer, Fault::PeerLost(peer));
        }
    }

    fn in_reach(&self) -> impl Iterator<Item = PeerId> {
        self.reach.iter().filter(|(_, reach)| **reach == Reach::Buffers).map(|(peer, _)| *peer)
    }

    /// A peer that may still reach the buffer of a transfer that has failed.
    fn culprit(&self, end: &Completion) -> Option<PeerId> {
        match end.result {
            Err(Fault::PeerLost(peer)) => self.in_reach().find(|near| *near == peer),
            Err(Fault::SenderLost(_)) => self.in_reach().next(),
            _ => None,
        }
    }
}
