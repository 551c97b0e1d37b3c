//! Winds up what was under way with peers that have ended.
//!
//! Closing an endpoint makes UCX fail its sends and rendezvous. But UCX waits for ever for the
//! missing fragments of an eager message, so those receives are found and failed here.

use std::collections::HashSet;

use tagweave_common::{Fault, LocalCid, Notice, PeerId, Rank};

use crate::LAYOUT;
use crate::links::Links;
use crate::ucp::{Message, Transfer, Worker};

/// The tick at which a lost peer's endpoint closes, after what was on the wire has landed.
const CLOSE_AT: u8 = 2;
/// The tick by which UCX has failed all that it is going to.
const GIVE_UP_AT: u8 = 4;

#[derive(Default)]
pub struct Losses {
    /// Peers that are being wound up, and for how many ticks.
    recent: Vec<(PeerId, u8)>,
    /// Peers that nothing more can come from.
    gone: HashSet<PeerId>,
}

impl Losses {
    pub fn begin(&mut self, peer: PeerId) {
        self.recent.push((peer, 0));
    }

    pub fn in_progress(&self) -> bool {
        !self.recent.is_empty()
    }

    #[inline]
    pub fn any_gone(&self) -> bool {
        !self.gone.is_empty()
    }

    pub fn is_gone(&self, peer: PeerId) -> bool {
        self.gone.contains(&peer)
    }

    /// Takes each loss one step further. The worker has just been drained.
    pub fn tick(&mut self, worker: &Worker, links: &mut Links, notices: &mut Vec<Notice>) {
        for (peer, age) in &mut self.recent {
            *age += 1;
            if *age >= CLOSE_AT {
                links.close(*peer);
            }
        }
        let over = self.recent.extract_if(.., |(_, age)| *age == GIVE_UP_AT);
        let over: Vec<PeerId> = over.map(|(peer, _)| peer).collect();
        if !over.is_empty() {
            self.gone.extend(&over);
            worker.transfers().for_each(|transfer| self.examine(worker, &transfer, notices));
            notices.extend(over.into_iter().map(Notice::Drained));
        }
    }

    /// Fails a transfer if its other end is gone, or asks who that is.
    pub fn examine(&self, worker: &Worker, transfer: &Transfer, notices: &mut Vec<Notice>) {
        match (transfer.message, transfer.peer) {
            (Message::Awaited, _) => {}
            (_, Some(peer)) if self.is_gone(peer) => {
                worker.abandon(transfer, Fault::PeerLost(peer))
            }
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
                Some(peer) if self.is_gone(peer) => {
                    worker.abandon(&transfer, Fault::PeerLost(peer))
                }
                Some(peer) => worker.name_sender(&transfer, peer),
                // Its fragments may still be landing. The end of that loss asks again.
                None if self.in_progress() => {}
                None => worker.abandon(&transfer, Fault::SenderLost(rank)),
            }
        }
    }
}
