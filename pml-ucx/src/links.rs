//! The endpoints to peers, and what this process must wait for before it may leave them.
//!
//! A process that connects says hello, and the other connects back. Otherwise UCX would answer a
//! sender through a hidden endpoint, which can be neither flushed nor closed when the sender dies.

use std::rc::Rc;

use tagweave_common::{PeerId, PeerMap};

use crate::ucp::{Card, Endpoint, Errand, Failure, Note, Worker};

#[derive(Default)]
pub struct Links {
    links: PeerMap<Link>,
    /// [`Worker::receives`] at the last flush.
    receives_flushed: u64,
}

struct Link {
    flush: Option<Errand>,
    endpoint: Endpoint,
    /// Whether the peer's hello has come.
    greeted: bool,
    /// Whether anything was sent since the last flush began.
    unflushed: bool,
    broken: bool,
    shares_memory: bool,
}

/// What a live peer can do to this process once the endpoint to it has been dropped.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reach {
    /// Send the rest of an eager message.
    Fragments,
    /// Read or write the buffer of any transfer that has begun.
    Buffers,
}

impl Links {
    /// Connects to the owner of `card`, unless that has been done.
    pub fn connect(&mut self, worker: &Rc<Worker>, card: &Card) -> Result<&Endpoint, Failure> {
        self.link(worker, card).map(|link| &link.endpoint)
    }

    /// Answers a hello.
    pub fn greet(&mut self, worker: &Rc<Worker>, card: &Card) {
        // If the way back fails, the sender has left, or `add_peer` will say what is wrong.
        if let Ok(link) = self.link(worker, card) {
            link.greeted = true;
        }
    }

    /// The endpoint to a peer, if it works. It will be flushed.
    #[inline(always)]
    pub fn for_sending(&mut self, peer: PeerId) -> Option<&Endpoint> {
        let link = self.links.get_mut(peer).filter(|link| !link.broken)?;
        link.unflushed = true;
        Some(&link.endpoint)
    }

    /// Stops sending to a peer. Returns whether there was a working link to it.
    pub fn mark_broken(&mut self, peer: PeerId) -> bool {
        self.links.get_mut(peer).is_some_and(|link| !std::mem::replace(&mut link.broken, true))
    }

    /// Takes over the hidden endpoint of a lost peer, so that it can be closed.
    pub fn adopt(&mut self, worker: &Rc<Worker>, card: &Card) {
        if self.links.get(card.owner()).is_none()
            && let Ok(link) = Link::open(worker, card)
        {
            self.links.get_or_insert_with(card.owner(), || Link { broken: true, ..link });
        }
    }

    pub fn shares_memory(&self, peer: PeerId) -> bool {
        self.links.get(peer).is_some_and(|link| link.shares_memory)
    }

    pub fn reach_once_closed(&self, peer: PeerId) -> Reach {
        let stays_open = self.links.get(peer).is_some_and(|link| !link.endpoint.can_close());
        if stays_open || self.shares_memory(peer) { Reach::Buffers } else { Reach::Fragments }
    }

    /// Breaks the TCP connections to a peer on another node, so that nothing more comes from it.
    pub fn cut(&self, peer: PeerId) {
        if let Some(link) = self.links.get(peer)
            && self.reach_once_closed(peer) == Reach::Fragments
        {
            link.endpoint.cut_sockets();
        }
    }

    /// Closes the endpoint to a peer, which fails what UCX has under way with it.
    pub fn close(&mut self, peer: PeerId) {
        if let Some(Link { endpoint, shares_memory: true, .. }) = self.links.remove(peer)
            && endpoint.can_close()
        {
            endpoint.tell(Note::Parting);
        }
    }

    /// Notes that a peer is past hearing that its endpoint closes.
    pub fn spare_parting(&mut self, peer: PeerId) {
        if let Some(link) = self.links.get_mut(peer) {
            link.shares_memory = false;
        }
    }

    /// Tells every peer that this process hears nothing more, and returns who they were.
    pub fn bid_farewell(&mut self, me: PeerId) -> Vec<PeerId> {
        let others = self.working().filter(|(peer, _)| *peer != me).map(|(peer, link)| {
            link.endpoint.tell(Note::Farewell);
            link.broken = true;
            peer
        });
        others.collect()
    }

    /// The peers that could still lose something if this process exited now.
    pub fn flush(&mut self, worker: &Worker) -> Vec<PeerId> {
        // UCX does not say which receives it acknowledged, or to whom.
        let received = std::mem::replace(&mut self.receives_flushed, worker.receives());
        let may_owe = received != worker.receives();
        let waiting = self.working().filter_map(|(peer, link)| {
            link.unflushed |= may_owe && link.greeted;
            (!link.is_flushed()).then_some(peer)
        });
        waiting.collect()
    }

    fn working(&mut self) -> impl Iterator<Item = (PeerId, &mut Link)> {
        self.links.iter_mut().filter(|(_, link)| !link.broken)
    }

    fn link(&mut self, worker: &Rc<Worker>, card: &Card) -> Result<&mut Link, Failure> {
        let peer = card.owner();
        if self.links.get(peer).is_some() {
            return Ok(self.links.get_mut(peer).expect("it was just seen"));
        }
        let link = Link::open(worker, card)?;
        link.endpoint.tell(Note::Hello);
        Ok(self.links.get_or_insert_with(peer, || link))
    }
}

impl Link {
    fn open(worker: &Rc<Worker>, card: &Card) -> Result<Self, Failure> {
        let endpoint = Endpoint::open(worker, card)?;
        let shares_memory = endpoint.transports().iter().any(|name| name.ends_with("/memory"));
        let (greeted, unflushed, broken) = (false, false, false);
        Ok(Self { flush: None, endpoint, greeted, unflushed, broken, shares_memory })
    }

    fn is_flushed(&mut self) -> bool {
        self.flush.take_if(|flush| flush.has_ended());
        // UCX polls a transport only once a thread of its own has noticed the first message on
        // it. Until the peer has answered, it could take our exit for the end of our messages.
        if self.unflushed && self.greeted && self.flush.is_none() {
            self.unflushed = false;
            self.flush = Some(self.endpoint.flush()).filter(|flush| !flush.has_ended());
        }
        !self.unflushed && self.flush.is_none()
    }
}
