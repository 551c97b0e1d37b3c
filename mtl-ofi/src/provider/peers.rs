//! Peers: their addresses, and what waits to go to them.

use std::collections::{HashSet, VecDeque};
use std::net::SocketAddr;
use std::path::PathBuf;

use tagweave_common::{Error, Events, Fault, Notice, Peer, PeerId, PeerMap, Result};

use super::flush::Receipt;
use super::send::Outgoing;
use crate::fabric::{Address, Description, Objects, Region, socket_address};
use crate::plan::Plan;

/// Changes whenever `wire` does.
const WIRE_VERSION: u32 = 1;

pub struct Peers {
    /// Those with something in their backlog.
    pub backlogged: Vec<PeerId>,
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
    /// Where it listens, if its name is a socket's.
    socket: Option<SocketAddr>,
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
            state.socket = socket_address(name);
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
    }

    /// Frees what is held for a lost peer. Returns whether libfabric had its address.
    pub fn forget(&mut self, peer: PeerId, objects: &mut Objects) -> bool {
        let address = self.states.remove(peer).and_then(|state| state.address);
        address.map(|address| objects.remove(address)).is_some()
    }

    pub fn socket(&self, peer: PeerId) -> Option<SocketAddr> {
        self.states.get(peer)?.socket
    }

    /// Returns whether it had not been stopped before.
    pub fn stop_sending(&mut self, peer: PeerId) -> bool {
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
