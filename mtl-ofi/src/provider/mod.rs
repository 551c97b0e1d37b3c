//! The [`Provider`] itself: its state, and what becomes of each operation that libfabric finishes.
//! Each module below adds the methods for one part of the work.

mod flush;
mod inbox;
mod losses;
mod offload;
mod peers;
mod pull;
mod reach;
mod receive;
mod send;
mod waiting;

use std::collections::VecDeque;
use std::os::fd::RawFd;

use slab::Slab;
use tagweave_common::{
    Arm, Context, Effort, Error, Events, Fault, Found, Handle, Pattern, Peer, PeerId, Properties,
    Provider, Received, RecvBuffer, RecvOp, RemoteCid, Result, SendOp, Sent, Status, Token,
};
use tagweave_engine::matching::Posted;

use self::inbox::Inbox;
use self::losses::Losses;
use self::offload::Offload;
use self::peers::Peers;
use self::pull::Pieces;
use self::reach::Reach;
use self::receive::{Message, Receiving, Spares};
use self::send::Sending;
use self::waiting::Waiting;
use crate::fabric::{Description, Endpoint, Errno, Finished, Library, Objects};
use crate::plan::{Matching, Plan};

/// The longest piece that is copied on its way from or to memory that is not contiguous.
const LONGEST_COPIED_PIECE: usize = 128 << 10;

pub struct OfiProvider {
    endpoint: Endpoint<Purpose>,
    plan: Plan,
    properties: Properties,
    me: PeerId,
    peers: Peers,
    losses: Losses,
    reach: Reach,
    inbox: Inbox,
    /// Announced messages that their receivers have not finished pulling.
    sends: Slab<Sending>,
    /// Every receive that has not completed. Its key is its handle.
    receives: Slab<Receiving>,
    /// Those of them that wait for tagweave to match them.
    parked: Posted<usize>,
    unexpected: Waiting,
    /// Messages that [`Provider::claim`] has handed out, by handle.
    claimed: Slab<Message>,
    spares: Spares,
    pieces: Pieces,
    offload: Offload,
    /// Receives that have matched, and that libfabric has had no room for.
    starved: VecDeque<usize>,
    /// What has happened since the last [`Provider::progress`].
    events: Events,
}

/// What an operation of libfabric's is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Purpose {
    /// Sends a whole message.
    Send {
        peer: PeerId,
        token: Token,
    },
    /// Sends a packet.
    Packet {
        peer: PeerId,
    },
    /// Sends the ping with this number.
    Ping {
        peer: PeerId,
        number: u32,
    },
    /// Sends a piece of an announced message.
    SendPiece {
        peer: PeerId,
        send: usize,
        len: usize,
    },
    /// Receives a piece of an announced message.
    ReceivePiece {
        peer: PeerId,
        receive: usize,
    },
    /// Receives whatever libfabric matches with this receive.
    Receive(usize),
    /// Receives into the inbox, in this position.
    Inbox(usize),
    /// Receives a claimed marker, to be rid of it.
    Discard,
    Peek,
}

impl OfiProvider {
    pub fn new(
        objects: Objects,
        description: &Description,
        plan: Plan,
        properties: Properties,
        library: &Library,
        context: &Context<'_>,
    ) -> Result<Self> {
        let name = objects.name().map_err(|cause| Error::system("name the endpoint", cause))?;
        let unready = |cause| Error::system("post libfabric's receives", cause);
        let mut endpoint =
            Endpoint::new(objects, description.max_inject, plan.overflow, plan.registers)
                .map_err(unready)?;
        let mut provider = Self {
            plan,
            properties,
            me: context.me,
            losses: Losses::new(plan.connects && library.cleans_up),
            reach: Reach::new(&name, &plan, context.parameters),
            peers: Peers::new(name, description, &plan),
            // The shares of libfabric's receive queue leave each kind of receive its room.
            inbox: Inbox::new(description.receive_depth / 4, &plan, &mut endpoint)
                .map_err(unready)?,
            pieces: Pieces::new(description.receive_depth / 4),
            offload: Offload::new(description.receive_depth / 2, description.send_depth / 2),
            sends: Slab::new(),
            receives: Slab::new(),
            parked: Posted::default(),
            unexpected: Waiting::default(),
            claimed: Slab::new(),
            spares: Spares::default(),
            starved: VecDeque::new(),
            events: Events::default(),
            endpoint,
        };
        provider.refill_inbox().map_err(unready)?;
        Ok(provider)
    }

    /// Whether libfabric matches the messages on `cid`. It never does on the control CID, which is
    /// probed often and mostly in vain.
    #[inline]
    fn is_offloaded(&self, cid: RemoteCid) -> bool {
        self.plan.matching == Matching::Libfabric
            && cid != self.plan.tags.layout.control_cid().to_remote()
    }

    /// Reads the completion queue once. Returns whether anything had finished.
    #[inline]
    fn poll(&mut self) -> bool {
        let mut moved = false;
        let mut next = self.endpoint.poll().or_else(|| self.endpoint.next());
        while let Some(finished) = next {
            moved = true;
            self.finish(finished);
            next = self.endpoint.next();
        }
        // What cannot be posted now is tried again by the next call.
        let _ = self.refill_inbox();
        moved
    }

    #[inline]
    fn finish(&mut self, Finished { purpose, result, bytes }: Finished<Purpose>) {
        if let (Err(cause), Some(peer)) = (result, purpose.peer()) {
            self.report_broken(peer, cause);
            return self.fail(purpose);
        }
        match purpose {
            Purpose::Inbox(position) => self.inbox_received(position, result.ok(), bytes),
            Purpose::Send { token, .. } => self.whole_sent(token, Ok(Status::default())),
            Purpose::Packet { .. } | Purpose::Discard => {}
            Purpose::Ping { peer, number } => {
                self.peers.with_receipt(peer, |receipt| receipt.ping_left(number))
            }
            Purpose::SendPiece { send, len, .. } => self.piece_sent(send, len),
            Purpose::ReceivePiece { receive, .. } => self.piece_received(receive),
            Purpose::Receive(receive) => self.offloaded_received(receive, result),
            Purpose::Peek => self.offload.peeked = Some(result),
        }
    }

    /// Ends an operation with a peer that is lost. An announced message fails later, when
    /// libfabric holds none of its pieces.
    fn fail(&mut self, purpose: Purpose) {
        match purpose {
            Purpose::Send { peer, token } => self.whole_sent(token, Err(Fault::PeerLost(peer))),
            Purpose::ReceivePiece { .. } => self.pieces.posted -= 1,
            Purpose::Receive(key) => self.offloaded_received(key, Err(Errno::ABANDONED)),
            _ => {}
        }
    }
}

impl Purpose {
    /// The process at the other end, if it is known.
    #[inline]
    fn peer(self) -> Option<PeerId> {
        match self {
            Self::Send { peer, .. }
            | Self::Packet { peer }
            | Self::Ping { peer, .. }
            | Self::SendPiece { peer, .. }
            | Self::ReceivePiece { peer, .. } => Some(peer),
            Self::Receive(_) | Self::Inbox(_) | Self::Discard | Self::Peek => None,
        }
    }
}

impl Provider for OfiProvider {
    fn properties(&self) -> Properties {
        self.properties.clone()
    }

    fn address(&self) -> Vec<u8> {
        self.peers.own_address()
    }

    fn add_peer(&mut self, peer: &Peer<'_>) -> Result<String> {
        self.peers.add(peer, &mut self.endpoint.objects)
    }

    fn lose_peer(&mut self, peer: PeerId) {
        self.peers.lose(peer, &mut self.endpoint.objects);
        self.losses.begin(peer);
    }

    fn note_end(&mut self, peer: PeerId) {
        self.losses.note_end(peer);
    }

    fn held_for(&self) -> Vec<PeerId> {
        self.losses.held.clone()
    }

    fn send(&mut self, send: &SendOp) -> Result<Sent, Fault> {
        self.start_send(send)
    }

    fn receive(&mut self, receive: &RecvOp) -> Result<Received, Fault> {
        self.start_receive(receive)
    }

    fn probe(&mut self, pattern: &Pattern, peer: Option<PeerId>) -> Result<Option<Status>, Fault> {
        let found = self.search_offloaded(pattern, peer, false)?;
        Ok(found.map(|message| message.status).or_else(|| self.unexpected.find(pattern)))
    }

    fn claim(&mut self, pattern: &Pattern, peer: Option<PeerId>) -> Result<Option<Found>, Fault> {
        let found = self.search_offloaded(pattern, peer, true)?;
        Ok(found.or_else(|| self.unexpected.take(pattern)).map(|message| Found {
            status: message.status,
            handle: Handle(self.claimed.insert(message) as u64),
        }))
    }

    fn receive_claimed(
        &mut self,
        Handle(handle): Handle,
        buffer: RecvBuffer,
        token: Token,
    ) -> Result<Received, Fault> {
        let message = self.claimed.remove(handle as usize);
        self.receive_message(message, None, buffer, token)
    }

    fn cancel(&mut self, Handle(receive): Handle, token: Token) {
        self.cancel_receive(receive as usize, token);
    }

    fn progress(&mut self, effort: Effort, events: &mut Events) -> bool {
        let mut moved = self.poll();
        for _ in 0..self.starved.len() {
            let Some(receive) = self.starved.pop_front() else { break };
            self.resume(receive);
        }
        if self.offload.parked > 0 {
            // A provider that cannot peek now may be able to on the next call.
            moved |= self.take_over_waiting_messages().unwrap_or(false);
        }
        if !self.peers.backlogged.is_empty() {
            moved |= self.send_backlogs();
        }
        if !self.losses.leaving.is_empty() {
            self.drain_leaving_peers(moved);
        }
        if effort == Effort::Thorough {
            self.release_held();
            self.check_reach();
        }
        if !self.events.is_empty() {
            events.append(&mut self.events);
            moved = true;
        }
        moved
    }

    fn arm(&mut self, _descriptors: &mut Vec<RawFd>) -> Arm {
        if self.events.is_empty() { Arm::PollOnly } else { Arm::Busy }
    }

    fn flush(&mut self) -> Vec<PeerId> {
        self.ask_for_confirmations()
    }

    fn unexpected_high_water(&self) -> Option<usize> {
        (self.plan.matching == Matching::Tagweave).then_some(self.spares.high_water)
    }
}

impl Drop for OfiProvider {
    fn drop(&mut self) {
        self.say_goodbye();
    }
}
