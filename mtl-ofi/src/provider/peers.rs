//! Peers: their addresses, what waits to go to them, and how they leave.

use std::collections::{HashSet, VecDeque};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use tagweave_common::{Error, Events, Fault, Loss, Notice, Peer, PeerId, PeerMap, Result};

use super::OfiProvider;
use super::flush::Receipt;
use super::send::Outgoing;
use crate::fabric::{Address, Description, Errno, Objects, Region};
use crate::plan::{Matching, Plan};

/// Changes whenever `wire` does.
const WIRE_VERSION: u32 = 1;
/// All that a lost peer sent has arrived once nothing has for this long.
const QUIET: Duration = Duration::from_millis(5);
/// Or after this long, if other peers never let it be quiet.
const LONGEST_DRAIN: Duration = Duration::from_millis(250);
/// A read that finds nothing finished may still have moved part of a message. So many have not.
const IDLE_READS: usize = 64;
/// Keeps other peers' traffic from holding a call that reads until there is nothing.
const MOST_READS: usize = 10_000;

pub struct Peers {
    /// Those with something in their backlog.
    pub backlogged: Vec<PeerId>,
    /// Those that are lost and not yet drained.
    pub leaving: Vec<Leaving>,
    states: PeerMap<PeerState>,
    /// A message that one of these announced can be matched long after it has gone.
    lost: HashSet<PeerId>,
    own_name: Vec<u8>,
    /// Everything that both ends must agree on, in words.
    dialect: String,
    way: String,
}

#[derive(Default)]
struct PeerState {
    address: Option<Address>,
    backlog: VecDeque<Outgoing>,
    receipt: Receipt,
    reported_lost: bool,
    /// The file that it leaves behind if it is killed.
    file: Option<PathBuf>,
}

pub struct Leaving {
    peer: PeerId,
    since: Instant,
    quiet_since: Instant,
}

impl Peers {
    pub fn new(own_name: Vec<u8>, description: &Description, plan: &Plan) -> Self {
        let Plan { tag_mode, tags, matching, whole_limit, .. } = *plan;
        let layout = tags.layout;
        let Description { provider, domain, .. } = description;
        let mut dialect = format!(
            "{provider} with {tag_mode} ({layout}), matching by {matching}, whole messages of up to \
             {whole_limit} bytes and wire version {WIRE_VERSION}"
        );
        if description.is_confined() {
            let boot =
                std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
            dialect += &format!(", within machine {}", boot.trim());
        }
        Self {
            backlogged: Vec::new(),
            leaving: Vec::new(),
            states: PeerMap::default(),
            lost: HashSet::new(),
            own_name,
            dialect,
            way: format!("libfabric's {provider} on {domain}"),
        }
    }

    pub fn own_address(&self) -> Vec<u8> {
        [self.dialect.as_bytes(), b"\0", &self.own_name].concat()
    }

    pub fn add(&mut self, peer: &Peer<'_>, objects: &mut Objects) -> Result<String> {
        let mut parts = peer.address.splitn(2, |&byte| byte == 0);
        let (dialect, name) = (parts.next().unwrap_or_default(), parts.next().unwrap_or_default());
        if dialect != self.dialect.as_bytes() || name.is_empty() {
            return Err(Error::unavailable(format!(
                "{} uses {}, but this process uses {}; give all ranks the same `mtl_ofi_` \
                 parameters and `FI_` variables",
                peer.id,
                String::from_utf8_lossy(dialect).escape_debug(),
                self.dialect
            )));
        }
        if !self.is_lost(peer.id) && self.address(peer.id).is_none() {
            let doing = format!("give libfabric the address of {}", peer.id);
            let address = objects.insert(name).map_err(|cause| Error::system(doing, cause))?;
            let state = self.states.get_or_insert_with(peer.id, PeerState::default);
            state.address = Some(address);
            state.file = Region::file_of(name);
        }
        Ok(self.way.clone())
    }

    #[inline]
    fn address(&self, peer: PeerId) -> Option<Address> {
        self.states.get(peer)?.address
    }

    /// The address of `peer`, which is asked for the first time that it is missed.
    #[inline]
    pub fn want_address(&mut self, peer: PeerId, events: &mut Events) -> Option<Address> {
        if let Some(state) = self.states.get(peer) {
            return state.address;
        }
        if !self.is_lost(peer) {
            self.states.get_or_insert_with(peer, PeerState::default);
            events.notices.push(Notice::AddressWanted(peer));
        }
        None
    }

    /// The address of `peer`, unless what is sent now would overtake something or go nowhere.
    pub fn address_if_clear(&self, peer: PeerId) -> Option<Address> {
        self.states
            .get(peer)
            .filter(|state| state.backlog.is_empty() && !state.reported_lost)?
            .address
    }

    /// The address for a new message, which [`flush`](tagweave_common::Provider::flush) will wait
    /// for, or `None` if it has to wait.
    #[inline]
    pub fn address_for_message(&mut self, peer: PeerId) -> Result<Option<Address>, Fault> {
        let state = self.states.get_mut(peer).filter(|state| !state.reported_lost);
        let state = state.ok_or(Fault::PeerLost(peer))?;
        state.receipt.sent();
        Ok(state.address.filter(|_| state.backlog.is_empty()))
    }

    pub fn with_receipt(&mut self, peer: PeerId, change: impl FnOnce(&mut Receipt)) {
        if let Some(state) = self.states.get_mut(peer) {
            change(&mut state.receipt);
        }
    }

    /// The receipt of each peer that can be sent to, and whether it has a backlog.
    pub fn receipts(&mut self) -> impl Iterator<Item = (PeerId, &mut Receipt, bool)> {
        let reachable = self.states.iter_mut().filter(|(_, state)| !state.reported_lost);
        reachable.map(|(peer, state)| (peer, &mut state.receipt, !state.backlog.is_empty()))
    }

    /// Puts something at the end of a peer's backlog, or drops it if the peer is lost.
    pub fn defer(&mut self, peer: PeerId, outgoing: Outgoing) {
        if let Some(state) = self.states.get_mut(peer).filter(|state| !state.reported_lost) {
            if state.backlog.is_empty() {
                self.backlogged.push(peer);
            }
            state.backlog.push_back(outgoing);
        }
    }

    /// The front of a peer's backlog, once it has an address.
    pub fn take_deferred(&mut self, peer: PeerId) -> Option<(Address, Outgoing)> {
        let state = self.states.get_mut(peer)?;
        Some((state.address?, state.backlog.pop_front()?))
    }

    pub fn put_back(&mut self, peer: PeerId, outgoing: Outgoing) {
        if let Some(state) = self.states.get_mut(peer).filter(|state| !state.reported_lost) {
            state.backlog.push_front(outgoing);
        }
    }

    pub fn has_backlog(&self, peer: PeerId) -> bool {
        self.states.get(peer).is_some_and(|state| !state.backlog.is_empty())
    }

    pub fn lose(&mut self, peer: PeerId, objects: &mut Objects) {
        let file = self.states.get_mut(peer).and_then(|state| state.file.take());
        if let (Some(file), Some(region)) = (file, objects.region()) {
            region.remove_later(file);
        }
        self.stop_sending(peer);
        self.lost.insert(peer);
        if self.leaving.iter().all(|leaving| leaving.peer != peer) {
            let now = Instant::now();
            self.leaving.push(Leaving { peer, since: now, quiet_since: now });
        }
    }

    /// Returns whether it had not been stopped before.
    fn stop_sending(&mut self, peer: PeerId) -> bool {
        if self.is_lost(peer) {
            return false;
        }
        let state = self.states.get_or_insert_with(peer, PeerState::default);
        state.backlog.clear();
        !std::mem::replace(&mut state.reported_lost, true)
    }

    pub fn is_lost(&self, peer: PeerId) -> bool {
        self.lost.contains(&peer)
    }
}

impl OfiProvider {
    pub(super) fn report_broken(&mut self, peer: PeerId, cause: Errno) {
        self.report_loss(peer, Loss::Failed(format!("libfabric reports: {cause}")));
    }

    pub(super) fn report_loss(&mut self, peer: PeerId, loss: Loss) {
        if self.peers.stop_sending(peer) {
            self.events.notices.push(Notice::Lost(peer, loss));
        }
    }

    /// Reads the completion queue until it stays empty. Returns whether anything had finished.
    pub(super) fn poll_until_idle(&mut self) -> bool {
        let (mut moved, mut idle_reads) = (false, 0);
        for _ in 0..MOST_READS {
            idle_reads = if self.poll() { 0 } else { idle_reads + 1 };
            moved |= idle_reads == 0;
            if idle_reads == IDLE_READS {
                break;
            }
        }
        moved
    }

    pub(super) fn drain_leaving_peers(&mut self, moved: bool) {
        // The time is read first, so that a pause before it is followed by reads.
        let now = Instant::now();
        let moved = self.poll_until_idle() || moved;
        let mut leaving = std::mem::take(&mut self.peers.leaving);
        leaving.retain_mut(|Leaving { peer, since, quiet_since }| {
            if moved {
                *quiet_since = now;
            }
            let drained = now - *quiet_since >= QUIET || now - *since >= LONGEST_DRAIN;
            if drained {
                self.forget(*peer);
            }
            !drained
        });
        self.peers.leaving = leaving;
    }

    /// Ends every transfer with a lost peer, and frees what was held for it.
    fn forget(&mut self, peer: PeerId) {
        if self.plan.matching == Matching::Libfabric && self.plan.tags.rank_is_data() {
            // Its waiting messages are known by an address that the next peer may get. If they
            // cannot be claimed now, a parked receive tries again.
            let _ = self.take_over_waiting_messages();
        }
        let with_peer = |purpose: super::Purpose| purpose.peer() == Some(peer);
        for operation in self.endpoint.find(with_peer) {
            self.endpoint.cancel(operation);
        }
        if let Some(address) = self.peers.states.remove(peer).and_then(|state| state.address) {
            self.endpoint.objects.remove(address);
        }

        self.poll_until_idle();
        for operation in self.endpoint.find(with_peer) {
            if let Some(purpose) = self.endpoint.abandon(operation) {
                self.fail(purpose);
            }
        }
        self.fail_pulls_from(peer);
        self.sends.retain(|_, sending| {
            if sending.peer == peer {
                self.events.complete(sending.token, Err(Fault::PeerLost(peer)));
            }
            sending.peer != peer
        });
        self.events.notices.push(Notice::Drained(peer));
    }
}
