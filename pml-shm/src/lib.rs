//! A [`Link`] on shared memory, between the processes of one node.
//!
//! A sender makes a ring for each peer that it writes to, in anonymous memory, and hands it over
//! through a socket. So there is no file to leave behind, and no file system to run out of.

mod copy;
mod door;
mod mapping;
mod reader;
mod ring;

use std::os::fd::RawFd;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tagweave_common::parameters::Spec;
use tagweave_common::{
    Arm, Context, Effort, Error, Loss, Parameter, Peer, PeerId, PeerMap, Result,
};
use tagweave_engine::{Frame, Header, Link, Route, Sink, Written};
use tagweave_host::Machine;

use crate::door::{Caller, Door, Name};
use crate::mapping::Mapping;
use crate::reader::Reader;
use crate::ring::{Consumer, Producer, Shuttles, Slack};

static EAGER_LIMIT: Parameter<usize> = Parameter::size(
    "pml_shm_eager_limit",
    0,
    1 << 30,
    "256k",
    "The longest message that shm sends before its receive is known",
);
static RING_SIZE: Parameter<usize> = Parameter::size(
    "pml_shm_ring_size",
    0,
    mapping::LARGEST_DATA,
    "0",
    "The payload bytes in each ring, rounded up to a power of two; with 0 it follows the cache size",
);

/// About what a rank's rings hold together, if it writes to every rank of its node.
const RINGS_PER_RANK: usize = 16 << 20;
/// This many rings are always polled.
const FEW_RINGS: usize = 4;
/// After so many thorough polls without a frame, a ring is left to thorough polls alone.
const QUIET_AFTER: u32 = 64;

/// The shared-memory link.
pub struct Shm {
    door: Door,
    machine: Machine,
    neighbours: PeerMap<Neighbour>,
    /// The rings that others write to, the `lively` ones first.
    incoming: Vec<Incoming>,
    lively: usize,
    slack: Slack,
    /// The peers whose last write found no room, and those that a ring could not be made for.
    blocked: Vec<PeerId>,
    broken: Vec<(PeerId, Loss)>,
    armed: bool,
    data_len: usize,
    eager_limit: usize,
}

#[derive(Serialize, Deserialize)]
struct Address {
    machine: Machine,
    door: Name,
}

struct Neighbour {
    door: Name,
    ring: Option<Producer<Mapping>>,
    shuttles: Arc<Shuttles<Mapping>>,
    blocked: bool,
}

struct Incoming {
    peer: PeerId,
    door: Name,
    ring: Consumer<Mapping>,
    reader: Reader,
    quiet_for: u32,
}

impl Link for Shm {
    const SPANS_NODES: bool = false;
    const SHORT_LIMIT: usize = copy::SHORTEST_PIECE;

    fn parameters() -> Vec<&'static Spec> {
        vec![&EAGER_LIMIT.spec, &RING_SIZE.spec]
    }

    fn open(context: &Context<'_>) -> Result<Self> {
        let wanted = match context.parameters.get(&RING_SIZE) {
            0 => usual_ring_size(context.local_size),
            size => size,
        };
        Ok(Self {
            door: Door::open(context.me)?,
            machine: Machine::here(),
            neighbours: PeerMap::default(),
            incoming: Vec::new(),
            lively: 0,
            slack: Slack::default(),
            blocked: Vec::new(),
            broken: Vec::new(),
            armed: false,
            data_len: wanted
                .next_power_of_two()
                .clamp(mapping::SMALLEST_DATA, mapping::LARGEST_DATA),
            eager_limit: context.parameters.get(&EAGER_LIMIT),
        })
    }

    fn address(&self) -> Vec<u8> {
        postcard::to_stdvec(&Address { machine: self.machine.clone(), door: self.door.name() })
            .expect("plain data encodes")
    }

    fn details(&self) -> Vec<(&'static str, String)> {
        vec![
            ("shm eager limit", format!("{} bytes", self.eager_limit)),
            ("shm ring", format!("{} bytes", self.data_len)),
        ]
    }

    fn add_peer(&mut self, peer: &Peer<'_>) -> Result<Option<Route>> {
        let Address { machine, door } = postcard::from_bytes(peer.address)
            .map_err(|cause| Error::system("read its shm address", cause))?;
        if !(peer.same_node && self.machine.shares_network_with(&machine)) {
            return Ok(None);
        }
        self.neighbours.get_or_insert_with(peer.id, || Neighbour::new(door));
        Ok(Some(Route { eager_limit: self.eager_limit, description: "shm".into() }))
    }

    #[inline(always)]
    fn write(&mut self, peer: PeerId, frame: &mut Frame) -> Written {
        self.slack.reset();
        let Some(neighbour) = self.neighbours.get_mut(peer) else { return Written::NotMine };
        let Some(ring) = &mut neighbour.ring else { return self.write_first(peer, frame) };
        let whole = ring.write(frame, || self.door.ring_bell(neighbour.door));
        if neighbour.blocked == whole {
            neighbour.blocked = !whole;
            self.note_blocked(peer, !whole);
        }
        if whole { Written::All } else { Written::Blocked }
    }

    #[inline(always)]
    fn write_short(&mut self, peer: PeerId, header: Header, body: &[u8]) -> bool {
        self.slack.reset();
        match self.neighbours.get_mut(peer) {
            Some(Neighbour { ring: Some(ring), door, .. }) => {
                ring.write_short(header, body, || self.door.ring_bell(*door))
            }
            _ => false,
        }
    }

    #[inline(always)]
    fn poll(&mut self, effort: Effort, sink: &mut impl Sink) -> bool {
        if effort == Effort::Thorough {
            return self.poll_thoroughly(sink);
        }
        self.slack.take();
        let mut moved = false;
        for incoming in self.incoming.iter_mut().take(self.lively) {
            moved |= incoming.read(&self.door, &mut self.slack, sink);
        }
        moved
    }

    fn fetch(&mut self, peer: PeerId, address: usize, into: &mut [u8]) -> bool {
        let incoming = self.incoming.iter_mut().find(|incoming| incoming.peer == peer);
        incoming.is_some_and(|incoming| {
            incoming.reader.read(address, into) && !incoming.ring.is_forsaken()
        })
    }

    fn can_fetch(&self, peer: PeerId) -> bool {
        self.neighbours.get(peer).is_some()
    }

    fn arm(&mut self, descriptors: &mut Vec<RawFd>) -> Arm {
        self.armed = true;
        descriptors.push(self.door.bell());
        let mut arm = if self.door.is_expecting() { Arm::PollOnly } else { Arm::Sleep };
        for peer in &self.blocked {
            let ring = self.neighbours.get_mut(*peer).and_then(|neighbour| neighbour.ring.as_mut());
            arm = arm.max(ring.map_or(Arm::PollOnly, Producer::ask_for_room));
        }
        arm = self
            .incoming
            .iter_mut()
            .map(|incoming| incoming.ring.ask_for_frames())
            .fold(arm, Arm::max);
        if self.broken.is_empty() { arm } else { Arm::Busy }
    }

    fn drain(&mut self, peer: PeerId, sink: &mut impl Sink) -> bool {
        self.admit(sink);
        while let Some(position) = self.incoming.iter().position(|incoming| incoming.peer == peer) {
            self.lively -= usize::from(position < self.lively);
            let mut incoming = self.incoming.remove(position);
            // A peer that is alive after all could keep this up for ever.
            (0..mapping::SLOTS)
                .take_while(|_| incoming.read(&self.door, &mut self.slack, sink))
                .for_each(drop);
        }
        if let Some(ring) = self.neighbours.remove(peer).and_then(|neighbour| neighbour.ring) {
            ring.forsake();
        }
        self.note_blocked(peer, false);
        true
    }
}

impl Shm {
    /// Makes the ring to a peer, and hands it over.
    #[cold]
    fn write_first(&mut self, peer: PeerId, frame: &mut Frame) -> Written {
        let Some(neighbour) = self.neighbours.get_mut(peer) else { return Written::NotMine };
        match self.door.hand_over(neighbour.door, self.data_len) {
            Ok(Some(mapping)) => {
                neighbour.ring = Some(Producer::new(mapping, neighbour.shuttles.clone()));
                return self.write(peer, frame);
            }
            Ok(None) => {}
            Err(loss) if self.broken.iter().all(|(other, _)| *other != peer) => {
                self.broken.push((peer, loss))
            }
            Err(_) => {}
        }
        if !std::mem::replace(&mut neighbour.blocked, true) {
            self.note_blocked(peer, true);
        }
        Written::Blocked
    }

    #[cold]
    fn note_blocked(&mut self, peer: PeerId, blocked: bool) {
        self.blocked.retain(|other| *other != peer);
        self.blocked.extend(blocked.then_some(peer));
    }

    #[cold]
    fn poll_thoroughly(&mut self, sink: &mut impl Sink) -> bool {
        if self.door.has_callers() {
            self.admit(sink);
        }
        self.broken.drain(..).for_each(|(peer, loss)| sink.broken(peer, loss));
        let mut moved = false;
        for incoming in &mut self.incoming {
            incoming.quiet_for = incoming.quiet_for.saturating_add(1);
            moved |= incoming.read(&self.door, &mut self.slack, sink);
        }
        if self.armed && self.incoming.iter().any(|incoming| incoming.quiet_for <= 1) {
            self.armed = false;
            self.incoming.iter_mut().for_each(|incoming| incoming.ring.stop_asking());
        }
        self.lively = 0;
        for position in 0..self.incoming.len() {
            if self.incoming[position].quiet_for < QUIET_AFTER {
                self.incoming.swap(position, self.lively);
                self.lively += 1;
            }
        }
        self.lively = self.lively.max(self.incoming.len().min(FEW_RINGS));
        moved
    }

    /// Takes the rings that senders have handed over.
    fn admit(&mut self, sink: &mut impl Sink) {
        while let Some(Caller { peer, door, mapping, reader }) = self.door.admit() {
            match mapping {
                Ok(mapping) => {
                    let neighbour =
                        self.neighbours.get_or_insert_with(peer, || Neighbour::new(door));
                    self.incoming.push(Incoming {
                        peer,
                        door,
                        ring: Consumer::new(mapping, neighbour.shuttles.clone()),
                        reader,
                        quiet_for: 0,
                    });
                }
                Err(cause) => sink.broken(
                    peer,
                    Loss::Failed(format!("sent shared memory that cannot be used: {cause}")),
                ),
            }
        }
    }
}

/// Half of a core's cache, so that the ring and the user's buffer fit in it together. Ranks that
/// share a core share that cache too.
fn usual_ring_size(ranks: u32) -> usize {
    let share = if tagweave_host::is_oversubscribed(ranks) { 4 } else { 2 };
    let cache = tagweave_host::core_cache_size().unwrap_or(1 << 20);
    (cache / share).min(RINGS_PER_RANK / ranks.max(1) as usize)
}

impl Neighbour {
    fn new(door: Name) -> Self {
        Self { door, ring: None, shuttles: Arc::default(), blocked: false }
    }
}

impl Incoming {
    #[inline(always)]
    fn read(&mut self, door: &Door, slack: &mut Slack, sink: &mut impl Sink) -> bool {
        let any = self.ring.has_frames();
        if any {
            self.read_frames(door, slack, sink);
        }
        any
    }

    /// Apart, so that a poll that finds nothing saves no registers.
    #[inline(never)]
    fn read_frames(&mut self, door: &Door, slack: &mut Slack, sink: &mut impl Sink) {
        self.quiet_for = 0;
        let has_caught_up = self.ring.read(self.peer, sink, || door.ring_bell(self.door));
        slack.note_read(self.peer, has_caught_up);
    }
}
