//! Finds the peers that libfabric cannot connect to over TCP.
//!
//! It refuses sends alike while it tries in vain and while a peer is too busy to answer. But the
//! kernel of a busy peer has accepted the connection, so the sockets tell the two apart.

use std::collections::{HashMap, HashSet};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use tagweave_common::{Loss, Parameters, PeerId, PeerMap};
use tagweave_host::HOST_TIMEOUT;

use super::OfiProvider;
use crate::fabric::{connected_hosts, socket_address};
use crate::plan::Plan;

/// How often the sockets are looked at while sends are refused.
const PERIOD: Duration = Duration::from_millis(500);

pub struct Reach {
    /// Where this endpoint listens, unless there is nothing to find.
    own: Option<SocketAddr>,
    timeout: Duration,
    /// The peers whose hosts a connection has been seen with.
    reached: PeerMap<()>,
    /// The others that a send has been refused to since the last look.
    refused: HashSet<PeerId>,
    /// For how many looks in a row that has been so. Time does not count, since the program may
    /// spend it outside any call, while no connection is tried.
    fruitless: HashMap<PeerId, u32>,
    last_look: Instant,
}

impl Reach {
    pub fn new(own_name: &[u8], plan: &Plan, parameters: &Parameters) -> Self {
        let timeout = parameters.get(&HOST_TIMEOUT);
        Self {
            own: socket_address(own_name).filter(|_| plan.streams && !timeout.is_zero()),
            timeout,
            reached: PeerMap::default(),
            refused: HashSet::new(),
            fruitless: HashMap::new(),
            last_look: Instant::now(),
        }
    }

    #[inline(never)]
    pub fn note_refusal(&mut self, peer: PeerId) {
        if self.own.is_some() && self.reached.get(peer).is_none() {
            self.refused.insert(peer);
        }
    }

    pub fn forget(&mut self, peer: PeerId) {
        self.reached.remove(peer);
    }
}

impl OfiProvider {
    #[inline]
    pub(super) fn check_reach(&mut self) {
        if !self.reach.refused.is_empty() && self.reach.last_look.elapsed() >= PERIOD {
            self.look_at_sockets();
        }
    }

    #[cold]
    fn look_at_sockets(&mut self) {
        let reach = &mut self.reach;
        reach.last_look = Instant::now();
        let refused: Vec<_> = reach
            .refused
            .drain()
            .filter_map(|peer| Some((peer, self.peers.socket(peer)?)))
            .collect();
        let sockets = refused.iter().map(|(_, socket)| *socket).collect();
        let Some(hosts) = reach.own.and_then(|own| connected_hosts(own, &sockets)) else { return };
        let earlier = std::mem::take(&mut reach.fruitless);
        for (peer, socket) in refused {
            let looks = earlier.get(&peer).copied().unwrap_or(0);
            if hosts.contains(&socket.ip()) {
                self.reach.reached.get_or_insert_with(peer, || ());
            } else if PERIOD * looks <= self.reach.timeout {
                self.reach.fruitless.insert(peer, looks + 1);
            } else {
                let how = format!(
                    "cannot be reached by libfabric at {socket} (`pml_base_host_timeout`); set \
                     `FI_TCP_IFACE` to an interface that joins the hosts"
                );
                self.report_loss(peer, Loss::Failed(how));
            }
        }
    }
}
