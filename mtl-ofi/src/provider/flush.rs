//! Finds out when this process can exit without losing what it has sent.
//!
//! A completion does not say on every provider that a message has arrived, so a ping follows the
//! last message to each peer. Its answer settles the matter. A peer that makes no calls gives none;
//! then it is enough that the ping has left and that the kernel has nothing more to deliver.

use std::time::{Duration, Instant};

use tagweave_common::PeerId;

use super::OfiProvider;
use super::send::Outgoing;
use crate::fabric::kernel_has_bytes_to_deliver;
use crate::wire::Packet;

/// How long a ping that has left waits for its answer. A fabric that reorders has caught up by then.
const ANSWER_TIME: Duration = Duration::from_millis(10);

/// What is known about the arrival of the messages to one peer.
#[derive(Default)]
pub struct Receipt {
    stage: Stage,
    last_ping: u32,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Stage {
    #[default]
    NothingSent,
    Sent,
    Pinging,
    PingLeft(Instant),
    Arrived,
}

impl Receipt {
    #[inline]
    pub fn sent(&mut self) {
        self.stage = Stage::Sent;
    }

    pub fn ping_left(&mut self, number: u32) {
        if number == self.last_ping && self.stage == Stage::Pinging {
            self.stage = Stage::PingLeft(Instant::now());
        }
    }

    pub fn answered(&mut self, number: u32) {
        if number == self.last_ping && self.stage != Stage::Sent {
            self.stage = Stage::Arrived;
        }
    }
}

impl OfiProvider {
    /// Lists the peers that something may still be on its way to, and pings them.
    pub(super) fn ask_for_confirmations(&mut self) -> Vec<PeerId> {
        let overdue = |stage| matches!(stage, Stage::PingLeft(at) if at.elapsed() >= ANSWER_TIME);
        // libfabric may hold bytes that the kernel had no room for, so it gets a turn between looks.
        let delivered = self.peers.receipts().any(|(_, receipt, _)| overdue(receipt.stage))
            && !kernel_has_bytes_to_deliver()
            && !self.poll_until_idle()
            && !kernel_has_bytes_to_deliver();
        let (mut pings, mut unconfirmed) = (Vec::new(), Vec::new());
        for (peer, receipt, has_backlog) in
            self.peers.receipts().filter(|(peer, ..)| *peer != self.me)
        {
            receipt.stage = match receipt.stage {
                // What `shm` has accepted is in memory that the peer has mapped.
                Stage::Sent if self.plan.shared_memory => Stage::Arrived,
                Stage::Sent => {
                    receipt.last_ping = receipt.last_ping.wrapping_add(1);
                    pings.push((peer, Outgoing::Ping(receipt.last_ping)));
                    Stage::Pinging
                }
                stage if delivered && overdue(stage) => Stage::Arrived,
                stage => stage,
            };
            if has_backlog || matches!(receipt.stage, Stage::Pinging | Stage::PingLeft(_)) {
                unconfirmed.push(peer);
            }
        }
        for (peer, ping) in pings {
            self.peers.defer(peer, ping);
        }
        unconfirmed
    }

    /// Tells the peers that were sent to, if there is room, since libfabric will not.
    pub(super) fn say_goodbye(&mut self) {
        let contacted = self
            .peers
            .receipts()
            .filter(|(peer, receipt, _)| receipt.stage != Stage::NothingSent && *peer != self.me);
        for peer in contacted.map(|(peer, ..)| peer).collect::<Vec<_>>() {
            self.send_packet(peer, Packet::Goodbye);
        }
    }
}
