//! The processes that this one has had to do with: their cards, and the sends that wait for them.

use std::collections::VecDeque;

use tagweave_common::{LocalCid, Loss, Peer, PeerId, PeerMap, Rank};

use super::Core;
use super::send::Queued;
use crate::Members;
use crate::card::Card;
use crate::watch::Trace;

pub(super) struct Peers {
    contacts: PeerMap<Contact>,
    /// The peers whose queues are worth another try. One that lacks a card or a CID is not among
    /// them until that comes: a first all-to-all has thousands, and polls often.
    backlog: Vec<PeerId>,
    /// How many sends are in all queues together.
    queued: usize,
    /// Whether the provider has turned a queued send away since the last round of retries.
    refused: bool,
    own_kind: String,
}

#[derive(Default)]
struct Contact {
    /// Added, and nothing is queued: the one thing that a send checks.
    ready: bool,
    added: bool,
    /// Whether to add it when its card comes. A peer that is only watched is not added.
    wanted: bool,
    in_backlog: bool,
    same_node: bool,
    card: Option<Card>,
    queue: VecDeque<Queued>,
    /// The provider's questions that this peer is the answer to.
    introductions: Vec<(LocalCid, Rank)>,
}

impl Peers {
    pub(super) fn new(own_kind: String) -> Self {
        Self {
            contacts: PeerMap::default(),
            backlog: Vec::new(),
            queued: 0,
            refused: false,
            own_kind,
        }
    }

    #[inline]
    pub(super) fn is_ready(&self, peer: PeerId) -> bool {
        self.contacts.get(peer).is_some_and(|contact| contact.ready)
    }

    #[inline]
    pub(super) fn has_backlog(&self) -> bool {
        !self.backlog.is_empty()
    }

    pub(super) fn is_refused(&self) -> bool {
        self.refused
    }

    pub(super) fn has_queued(&self) -> bool {
        self.queued > 0
    }

    pub(super) fn note_refusal(&mut self, peer: PeerId) {
        self.refused = true;
        self.retry(peer);
    }

    /// Has the next round offer the peer's queue again.
    pub(super) fn retry(&mut self, peer: PeerId) {
        if let Some(contact) = self.contacts.get_mut(peer)
            && !contact.queue.is_empty()
            && !std::mem::replace(&mut contact.in_backlog, true)
        {
            self.backlog.push(peer);
        }
    }

    /// The same for the members of a communicator whose CIDs have come, or never will.
    pub(super) fn retry_all(&mut self, members: &Members) {
        if self.has_queued() {
            members.iter().for_each(|peer| self.retry(peer));
        }
    }

    pub(super) fn trace(&self, peer: PeerId) -> Option<&Trace> {
        Some(&self.contacts.get(peer)?.card.as_ref()?.trace)
    }

    pub(super) fn forget(&mut self, peer: PeerId) {
        self.contacts.remove(peer);
    }

    /// Queues a send, at the end unless a position is given. Returns whether it is the first in line.
    pub(super) fn push(&mut self, queued: Queued, position: Option<usize>) -> bool {
        let peer = queued.send.peer;
        let contact = self.contacts.get_or_insert_with(peer, Contact::default);
        let position = position.unwrap_or(contact.queue.len());
        contact.queue.insert(position, queued);
        contact.ready = false;
        self.queued += 1;
        position == 0
    }

    pub(super) fn queue(&self, peer: PeerId) -> impl Iterator<Item = &Queued> {
        self.contacts.get(peer).into_iter().flat_map(|contact| &contact.queue)
    }

    pub(super) fn next_to_send(&self, peer: PeerId) -> Option<Queued> {
        self.contacts.get(peer).filter(|contact| contact.added)?.queue.front().copied()
    }

    pub(super) fn pop(&mut self, peer: PeerId) {
        if let Some(contact) = self.contacts.get_mut(peer) {
            self.queued -= usize::from(contact.queue.pop_front().is_some());
            contact.ready = contact.queue.is_empty();
        }
    }

    /// Starts a round of retries.
    pub(super) fn take_backlog(&mut self) -> Vec<PeerId> {
        self.refused = false;
        for &peer in &self.backlog {
            self.contacts.get_mut(peer).into_iter().for_each(|contact| contact.in_backlog = false);
        }
        std::mem::take(&mut self.backlog)
    }
}

impl Core {
    /// Says why a peer that published `card` cannot talk to this process, if it cannot.
    pub fn check_card(&self, card: &[u8]) -> Result<(), String> {
        crate::check_card(card, &self.peers.own_kind)
    }

    /// Takes the card of a peer that the runtime may know nothing of.
    pub fn meet(&mut self, peer: PeerId, card: Vec<u8>, same_node: bool) {
        if !self.losses.is_lost(peer) {
            self.peers.contacts.get_or_insert_with(peer, Contact::default);
            self.take_card(peer, Ok(card), same_node);
        }
    }

    /// Adds a peer to the provider, once its card is here.
    pub(super) fn want_peer(&mut self, peer: PeerId) {
        if self.losses.is_lost(peer) {
            return;
        }
        let contact = self.peers.contacts.get_or_insert_with(peer, Contact::default);
        let asked = std::mem::replace(&mut contact.wanted, true);
        if contact.card.is_some() {
            self.add_peer(peer);
        } else if !asked {
            self.runtime.request_card(peer, &self.inbox);
        }
    }

    /// Fetches the card of a peer that is to be watched.
    pub(super) fn want_card(&mut self, peer: PeerId) {
        if self.peers.contacts.get(peer).is_none() {
            self.peers.contacts.get_or_insert_with(peer, Contact::default);
            self.runtime.request_card(peer, &self.inbox);
        }
    }

    pub(super) fn take_card(
        &mut self,
        peer: PeerId,
        card: Result<Vec<u8>, String>,
        same_node: bool,
    ) {
        let Some(contact) =
            self.peers.contacts.get_mut(peer).filter(|contact| contact.card.is_none())
        else {
            return;
        };
        match card.and_then(|bytes| Card::read(&bytes, &self.peers.own_kind)) {
            Ok(card) => {
                (contact.card, contact.same_node) = (Some(card), same_node);
                if contact.wanted {
                    self.add_peer(peer);
                }
            }
            Err(why) => self.lose(peer, Loss::Failed(why)),
        }
    }

    /// Answers the provider's question of who is behind a rank.
    pub(super) fn identify(&mut self, cid: LocalCid, rank: Rank) {
        let peer = self.comms.get(cid).and_then(|comm| comm.peers.get(rank));
        match peer.filter(|peer| !self.losses.is_lost(*peer)) {
            Some(peer) => {
                self.peers
                    .contacts
                    .get_or_insert_with(peer, Contact::default)
                    .introductions
                    .push((cid, rank));
                self.want_peer(peer);
            }
            None => self.provider.introduce(cid, rank, None),
        }
    }

    fn add_peer(&mut self, peer: PeerId) {
        let Some(contact) = self.peers.contacts.get_mut(peer) else { return };
        if let (false, Some(card)) = (contact.added, &mut contact.card) {
            self.watch.meet(&card.trace);
            let address = std::mem::take(&mut card.address);
            match self.provider.add_peer(&Peer {
                id: peer,
                address: &address,
                same_node: contact.same_node,
            }) {
                Ok(way) => self.log.say(format_args!("reaches {peer} through {way}")),
                Err(why) => {
                    return self.lose(peer, Loss::Failed(format!("cannot be reached: {why}")));
                }
            }
            (contact.added, contact.ready) = (true, contact.queue.is_empty());
        }
        for (cid, rank) in contact.introductions.drain(..) {
            self.provider.introduce(cid, rank, Some(peer));
        }
        self.peers.retry(peer);
    }

    /// Keeps nothing of a lost peer but its card, and returns the sends that waited for it.
    pub(super) fn cut_off(&mut self, peer: PeerId) -> VecDeque<Queued> {
        let Some(contact) = self.peers.contacts.get_mut(peer) else { return VecDeque::new() };
        let Contact { card, queue, introductions, .. } = std::mem::take(contact);
        contact.card = card;
        self.peers.queued -= queue.len();
        for (cid, rank) in introductions {
            self.provider.introduce(cid, rank, None);
        }
        queue
    }
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, Instant};

    use tagweave_common::{Capabilities, Context, Error, Parameters, SendBuffer, SendMode, Tag};

    use super::*;
    use crate::select::Selection;
    use crate::{CommSpec, Inbox, Outgoing, Pml, Registry, RemoteCids, Runtime, Started};

    const OTHER: PeerId = PeerId { job: 7, index: 0 };

    /// A launcher as it is for the processes of another job.
    struct Silent;

    impl Runtime for Silent {
        fn request_card(&mut self, _: PeerId, _: &Inbox) {}
        fn request_cid(&mut self, _: u64, _: PeerId, _: &Inbox) {}
    }

    /// A process that has met [`OTHER`].
    fn acquainted() -> Pml {
        let (registry, parameters) = (Registry::default(), Parameters::default());
        let context = Context::alone(&parameters);
        let selection = Selection::new(&registry, &context, Capabilities::empty()).unwrap();
        let opened = selection.choose().unwrap();
        let card = opened.card();
        let pml = Pml::new(opened, Box::new(Silent), Inbox::new().unwrap(), &context);
        pml.lock().meet(OTHER, card, true);
        pml
    }

    fn soon() -> Option<Instant> {
        Some(Instant::now() + Duration::from_secs(30))
    }

    #[test]
    fn a_lost_peer_can_be_watched_until_it_is_drained_and_holds_nothing() {
        let pml = acquainted();
        pml.lock().lose(OTHER, Loss::Failed("is said to have died".into()));
        assert!(pml.lock().peers.trace(OTHER).is_some());
        let is_forgotten = |core: &mut Core| core.peers.contacts.is_empty().then_some(());
        assert!(pml.wait_until(soon(), is_forgotten).is_some());
    }

    #[test]
    fn a_send_without_a_cid_is_not_retried_and_ends_with_its_communicator() {
        let (pml, cid) = (acquainted(), LocalCid(0));
        let mut core = pml.lock();
        let (peers, cids) = (Members::range(OTHER, 1), RemoteCids::Lookup { group: 1 });
        let (id, rank, everyone) = (Some(1), Rank(0), peers.clone());
        core.add_comm(CommSpec { cid, id, rank, peers, everyone, cids, guarded: true }).unwrap();
        let (buffer, mode) = (SendBuffer::EMPTY, SendMode::Standard);
        let started =
            core.send(Outgoing { cid, to: rank, tag: Tag(0), buffer, mode, awaited: true });
        let Ok(Started::Pending(send)) = started else { panic!("{started:?}") };
        core.progress();
        assert!(!core.peers.has_backlog() && !core.is_flushed());
        core.close_comm(cid);
        drop(core);
        assert_eq!(
            pml.wait_until(soon(), |core| core.take(send)),
            Some(Err(Error::Revoked.into()))
        );
        assert!(pml.lock().is_flushed());
    }
}
