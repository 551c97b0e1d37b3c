//! The engine's state apart from its link, so that a link can deliver into it.

use std::collections::{HashSet, VecDeque};

use slab::Slab;
use tagweave_common::{Context, Envelope, Events, Fault, Loss, Notice, PeerId, PeerMap, Token};

use crate::UNEXPECTED_BUDGET;
use crate::credit::{Account, Pool};
use crate::fetch::{Locations, Overdue};
use crate::inbound::{Message, Receive, Target, Transfer};
use crate::matching::{Posted, Unexpected};
use crate::outbound::{Awaiting, Queued, Then};

pub(crate) struct Protocol {
    pub(crate) peers: PeerMap<PeerState>,
    pub(crate) posted: Posted<Receive>,
    pub(crate) unexpected: Unexpected<Message>,
    pub(crate) claimed: Slab<(Envelope, Message)>,
    /// Payloads that are on their way in, or stored.
    pub(crate) transfers: Slab<Transfer>,
    /// Sends that wait for their receivers' answers.
    pub(crate) awaiting: Slab<Awaiting>,
    /// The peers whose queues are not empty.
    pub(crate) backlog: Vec<PeerId>,
    pub(crate) overdue: Overdue,
    pub(crate) pool: Pool,
    /// Peers that have been given up. One that is alive after all must not be heard again.
    gone: HashSet<PeerId>,
    pub(crate) events: Events,
}

pub(crate) struct PeerState {
    pub(crate) account: Account,
    pub(crate) eager_limit: usize,
    /// Frames that the link has had no room for.
    pub(crate) queue: VecDeque<Queued>,
    /// The sends whose frames the link holds.
    pub(crate) held: Vec<Token>,
    /// The transfer that the rest of the current frame's body is for.
    pub(crate) inflow: Option<u32>,
    pub(crate) locations: Locations,
}

impl Protocol {
    pub(crate) fn new(context: &Context<'_>) -> Self {
        Self {
            peers: PeerMap::default(),
            posted: Posted::default(),
            unexpected: Unexpected::default(),
            claimed: Slab::new(),
            transfers: Slab::new(),
            awaiting: Slab::new(),
            backlog: Vec::new(),
            overdue: Overdue::default(),
            pool: Pool::new(
                context.parameters.get(&UNEXPECTED_BUDGET),
                context.me.job,
                context.job_size,
            ),
            gone: HashSet::new(),
            events: Events::default(),
        }
    }

    /// The state of a peer, which may be new. `None` if it has been given up.
    #[cold]
    pub(crate) fn meet(&mut self, peer: PeerId) -> Option<&mut PeerState> {
        let pool = &mut self.pool;
        let fresh = || PeerState {
            account: pool.open_account(peer),
            eager_limit: 0,
            queue: VecDeque::new(),
            held: Vec::new(),
            inflow: None,
            locations: Locations::default(),
        };
        (!self.gone.contains(&peer)).then(|| self.peers.get_or_insert_with(peer, fresh))
    }

    /// Gives up a peer that has broken the protocol.
    #[cold]
    pub(crate) fn reject(&mut self, peer: PeerId, what: &str) {
        self.events.notices.push(Notice::Lost(
            peer,
            Loss::Failed(format!("sent {what}, which the protocol does not allow")),
        ));
        self.forget(peer);
    }

    /// Fails all that is unfinished with a peer. Its whole messages stay, and so do the headers
    /// of the others: a receive that matches one fails, rather than skip to a later message.
    pub(crate) fn forget(&mut self, peer: PeerId) {
        self.gone.insert(peer);
        let Some(state) = self.peers.remove(peer) else { return };
        self.pool.close_account(&state.account);
        self.backlog.retain(|other| *other != peer);
        let lost = Err(Fault::PeerLost(peer));
        for then in state
            .queue
            .into_iter()
            .map(|queued| queued.then)
            .chain(state.held.into_iter().map(Then::Complete))
        {
            if let Then::Complete(token) = then {
                self.events.complete(token, lost);
            }
        }
        self.awaiting.retain(|_, send| {
            if send.peer == peer {
                self.events.complete(send.token, lost);
            }
            send.peer != peer
        });
        self.transfers.retain(|_, transfer| {
            match transfer.receiver().filter(|_| transfer.peer == peer) {
                Some(token) => {
                    self.events.complete(token, lost);
                    false
                }
                None => transfer.peer != peer || !matches!(transfer.target, Target::Nowhere),
            }
        });
    }
}
