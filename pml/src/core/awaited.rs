//! Works out at each tick whom this process is waiting for, and has the watch look at them.

use std::collections::{BTreeSet, HashMap};
use std::io::Write;

use tagweave_common::{LocalCid, Loss, PeerId};

use super::Core;
use crate::watch::Rota;

/// How many different probes of one tick have their sources watched.
const WATCHED_PROBES: usize = 16;
/// For how many ticks a provider may hold a buffer for a lost peer.
const LONGEST_HOLD: u32 = 100;

#[derive(Default)]
pub(super) struct Awaited {
    /// What has been waited for since the last tick without an operation to show for it.
    peers: BTreeSet<PeerId>,
    probes: Vec<(LocalCid, Option<PeerId>)>,
    /// Whose turn it is to be watched for the any-source receives of each communicator.
    rotas: HashMap<LocalCid, Rota>,
    /// The lost peers whose ends may yet need proof, and for how many ticks the provider has held
    /// a buffer for each. Their cards are kept: the launcher has none for a peer of another job.
    holds: HashMap<PeerId, u32>,
}

impl Awaited {
    pub(super) fn note_probe(&mut self, cid: LocalCid, source: Option<PeerId>) {
        if self.probes.len() < WATCHED_PROBES && !self.probes.contains(&(cid, source)) {
            self.probes.push((cid, source));
        }
    }

    pub(super) fn note_loss(&mut self, peer: PeerId) {
        self.holds.insert(peer, 0);
    }
}

impl Core {
    /// Checks on `peers` at the next tick. A wait on anything but an operation calls this as it polls.
    pub fn keep_an_eye_on(&mut self, peers: impl IntoIterator<Item = PeerId>) {
        self.awaited.peers.extend(peers);
    }

    /// Asks the watch about every peer that has been waited on for a whole tick.
    pub(super) fn check_awaited_peers(&mut self) {
        let mut awaited = std::mem::take(&mut self.awaited.peers);
        awaited.extend(self.exchanges.awaited_peers());
        let mut sources: BTreeSet<_> = self.awaited.probes.drain(..).collect();
        for id in self.pending_where(|_| true) {
            let operation = &mut self.operations[id];
            if std::mem::replace(&mut operation.aged, true) {
                sources.insert((operation.cid, operation.peer));
            }
        }
        let may_send = |peer: &PeerId| *peer != self.me && !self.losses.is_lost(*peer);
        for (cid, source) in sources {
            match (source, self.comms.get(cid)) {
                (None, Some(comm)) => {
                    let undecided = |peer: &PeerId| {
                        self.peers.trace(*peer).is_none() || self.watch.is_undecided(*peer)
                    };
                    let rota = self.awaited.rotas.entry(cid).or_default();
                    awaited.extend(rota.turn(&comm.peers, may_send, undecided));
                }
                _ => awaited.extend(source),
            }
        }
        awaited.retain(may_send);
        awaited.extend(self.check_holds());
        awaited.iter().for_each(|peer| self.want_card(*peer));
        let traces = awaited.iter().filter_map(|peer| Some((*peer, self.peers.trace(*peer)?)));
        for (peer, loss) in self.watch.check(traces) {
            match loss {
                Loss::Exited => self.bury(peer, loss),
                Loss::Failed(_) => self.lose(peer, loss),
            }
        }
    }

    /// The lost peers whose ends would free a buffer. An operation must neither return while its
    /// buffer can be touched nor wait for ever, so a hold that lasts ends the process.
    fn check_holds(&mut self) -> Vec<PeerId> {
        let held = if self.losses.any() { self.provider.held_for() } else { return Vec::new() };
        for &peer in &held {
            let ticks = self.awaited.holds.entry(peer).or_default();
            *ticks += 1;
            if *ticks > LONGEST_HOLD {
                self.abort_for(peer);
            }
        }
        let is_over =
            |peer: &PeerId, _: &mut _| self.losses.is_drained(*peer) && !held.contains(peer);
        self.awaited.holds.extract_if(is_over).for_each(|(peer, _)| self.peers.forget(peer));
        held
    }

    fn abort_for(&self, peer: PeerId) -> ! {
        let message = format!(
            "tagweave: {}, and `{}` cannot take back the buffer of a transfer with it; rank {} \
             ends rather than have that memory used after it is freed\n",
            self.losses.error(peer, None),
            self.provider_name,
            self.me.index
        );
        let _ = std::io::stderr().write_all(message.as_bytes());
        // Exit handlers would enter the layer, whose lock is held.
        std::process::abort()
    }
}
