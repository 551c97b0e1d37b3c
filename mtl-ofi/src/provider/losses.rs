//! Winds up what was under way with lost peers, which may be alive.
//!
//! A transfer fails only once nothing can touch its buffer: libfabric has finished it, or has
//! closed the connection, or the peer has ended and nothing of it can be on its way. Until then it
//! is *held*.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use tagweave_common::{Fault, Loss, Notice, PeerId};

use super::{OfiProvider, Purpose};
use crate::fabric::{Errno, kernel_has_bytes_to_deliver};
use crate::plan::Matching;

/// All that a lost peer sent has arrived once nothing has for this long.
const QUIET: Duration = Duration::from_millis(5);
/// Or after this long, if other peers never let it be quiet.
const LONGEST_DRAIN: Duration = Duration::from_millis(250);
/// A read that finds nothing finished may still have moved part of a message. So many have not.
const IDLE_READS: usize = 64;
/// Keeps other peers' traffic from holding a call that reads until there is nothing.
const MOST_READS: usize = 10_000;
/// How long after a peer's end its acknowledgements may still make room in a socket, which would
/// have libfabric read on. Bytes that wait longer than this are for some other process.
const LAST_ACKNOWLEDGEMENT: Duration = Duration::from_secs(2);

pub struct Losses {
    /// The peers that are lost and not yet drained.
    pub leaving: Vec<Leaving>,
    /// The lost peers that libfabric has a buffer for.
    pub held: Vec<PeerId>,
    /// When each end was proven.
    ended: HashMap<PeerId, Instant>,
    /// Whether removing a peer's address closes the connection to it.
    can_close: bool,
}

pub struct Leaving {
    peer: PeerId,
    since: Instant,
    quiet_since: Instant,
}

impl Losses {
    pub fn new(can_close: bool) -> Self {
        Self { leaving: Vec::new(), held: Vec::new(), ended: HashMap::new(), can_close }
    }

    pub fn begin(&mut self, peer: PeerId) {
        if self.leaving.iter().all(|leaving| leaving.peer != peer) {
            let now = Instant::now();
            self.leaving.push(Leaving { peer, since: now, quiet_since: now });
        }
    }

    pub fn note_end(&mut self, peer: PeerId) {
        self.ended.entry(peer).or_insert_with(Instant::now);
    }
}

impl OfiProvider {
    pub(super) fn report_broken(&mut self, peer: PeerId, cause: Errno) {
        self.report_loss(peer, Loss::Failed(format!("is cut off; libfabric reports: {cause}")));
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
        let mut leaving = std::mem::take(&mut self.losses.leaving);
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
        self.losses.leaving = leaving;
    }

    /// Ends every transfer with a lost peer, and frees what was held for it.
    fn forget(&mut self, peer: PeerId) {
        if self.plan.matching == Matching::Libfabric && self.plan.tags.rank_is_data() {
            // Its waiting messages are known by an address that the next peer may get. If they
            // cannot be claimed now, a parked receive tries again.
            let _ = self.take_over_waiting_messages();
        }
        for (operation, _) in self.endpoint.find(|purpose| purpose.peer() == Some(peer)) {
            self.endpoint.cancel(operation);
        }
        let closed = self.peers.forget(peer, &mut self.endpoint.objects) && self.losses.can_close;
        self.poll_until_idle();
        self.release(peer, closed);
        self.reach.forget(peer);
        // They are as many and as large as any burst so far has needed, which may have been its.
        self.spares.release();
        self.events.notices.push(Notice::Drained(peer));
    }

    /// Sees to a receive from a lost peer that libfabric has been asked to cancel. If it has
    /// matched the start of a message, it may never finish.
    pub(super) fn withdraw_from_lost(&mut self, key: usize, peer: PeerId) {
        self.receives[key].withdrawn = true;
        if !self.losses.held.contains(&peer) {
            self.losses.held.push(peer);
        }
    }

    /// Tries again to fail the transfers that are held.
    #[inline]
    pub(super) fn release_held(&mut self) {
        if self.losses.held.is_empty() {
            return;
        }
        self.poll_until_idle();
        for peer in self.losses.held.clone() {
            if self.losses.leaving.iter().all(|leaving| leaving.peer != peer) {
                self.release(peer, false);
            }
        }
    }

    /// Fails the transfers with a lost peer whose buffers nothing can touch, and holds the others.
    /// `closed` says that the connection to it has just been closed.
    fn release(&mut self, peer: PeerId, closed: bool) {
        let is_doomed = |purpose| match purpose {
            Purpose::Receive(key) => {
                self.receives[key].withdrawn && self.receives[key].peer == Some(peer)
            }
            _ => purpose.peer() == Some(peer),
        };
        let (ended, mut held) = (self.losses.ended.get(&peer).copied(), false);
        let is_beyond_reach =
            |end: Instant| end.elapsed() > LAST_ACKNOWLEDGEMENT || !kernel_has_bytes_to_deliver();
        for (operation, purpose) in self.endpoint.find(is_doomed) {
            let is_stopped = match purpose {
                // A kernel delivers what a dead process wrote, and then libfabric sees the end.
                Purpose::Receive(_) | Purpose::ReceivePiece { .. } if self.plan.streams => closed,
                // It then ends its sends too, but for those that `ofi_rxm` wants an answer to.
                _ if self.plan.streams => {
                    closed || (self.plan.connects && ended.is_some_and(is_beyond_reach))
                }
                _ => closed || ended.is_some(),
            };
            if is_stopped || !self.endpoint.is_lent(operation) {
                self.endpoint.abandon(operation);
                self.fail(purpose);
            } else {
                held = true;
            }
        }
        self.losses.held.retain(|other| *other != peer);
        if held {
            return self.losses.held.push(peer);
        }
        self.fail_pulls_from(peer);
        self.sends.retain(|_, sending| {
            if sending.peer == peer {
                self.events.complete(sending.token, Err(Fault::PeerLost(peer)));
            }
            sending.peer != peer
        });
    }
}
