//! Receives that are always posted, for packets and for the messages that tagweave matches.

use tagweave_common::{Loss, PeerId};

use super::receive::{Announced, Body, Message};
use super::{OfiProvider, Purpose};
use crate::fabric::{Arrival, Endpoint, Errno, Refusal};
use crate::plan::{Matching, Plan};
use crate::wire::{Announcement, LONGEST_PACKET, Packet};

/// More than a provider takes in at once, so that it seldom has to keep a message itself.
const MOST_RECEIVES: usize = 64;

pub struct Inbox {
    /// The longest message that fits.
    pub limit: usize,
    /// Buffers that are not posted.
    idle: Vec<Vec<u8>>,
    /// By position, receives that have finished before an earlier one.
    early: Vec<Option<(Option<Arrival>, Vec<u8>)>>,
    next_to_post: usize,
    next_to_read: usize,
}

impl Inbox {
    pub(super) fn new(
        room: usize,
        plan: &Plan,
        endpoint: &mut Endpoint<Purpose>,
    ) -> Result<Self, Errno> {
        let count = room.clamp(1, MOST_RECEIVES);
        let limit = match plan.matching {
            Matching::Tagweave => plan.whole_limit,
            Matching::Libfabric => LONGEST_PACKET,
        };
        Ok(Self {
            limit,
            idle: (0..count).map(|_| endpoint.lasting_buffer(limit)).collect::<Result<_, _>>()?,
            early: vec![None; count],
            next_to_post: 0,
            next_to_read: 0,
        })
    }

    fn after(&self, position: usize) -> usize {
        if position + 1 == self.early.len() { 0 } else { position + 1 }
    }
}

impl OfiProvider {
    #[inline]
    pub(super) fn refill_inbox(&mut self) -> Result<(), Errno> {
        while let Some(buffer) = self.inbox.idle.last_mut() {
            let position = self.inbox.next_to_post;
            match self.endpoint.receive_owned(
                self.plan.tags.inbox_filter(),
                buffer,
                Purpose::Inbox(position),
            ) {
                Ok(()) => self.inbox.next_to_post = self.inbox.after(position),
                Err(Refusal::Busy) => break,
                Err(Refusal::Failed(cause)) => return Err(cause),
            }
            self.inbox.idle.pop();
        }
        Ok(())
    }

    /// There is no arrival when a sender has died in the middle of its message.
    #[inline]
    pub(super) fn inbox_received(
        &mut self,
        position: usize,
        arrival: Option<Arrival>,
        bytes: Vec<u8>,
    ) {
        if self.plan.completes_in_order {
            return self.read(arrival, bytes);
        }
        // Messages match receives in order, but libfabric may complete them in any.
        self.inbox.early[position] = Some((arrival, bytes));
        while let Some((arrival, bytes)) = self.inbox.early[self.inbox.next_to_read].take() {
            self.inbox.next_to_read = self.inbox.after(self.inbox.next_to_read);
            self.read(arrival, bytes);
        }
    }

    #[inline]
    fn read(&mut self, arrival: Option<Arrival>, bytes: Vec<u8>) {
        if let Some(arrival) = arrival {
            let envelope = self.plan.tags.envelope(&arrival);
            if envelope != self.plan.tags.packet_envelope() {
                self.bytes_arrived(&envelope, &bytes);
            } else if let Some((from, packet)) = Packet::decode(&bytes) {
                self.packet_arrived(from, packet);
            }
        }
        self.inbox.idle.push(bytes);
    }

    fn packet_arrived(&mut self, from: PeerId, packet: Packet<'_>) {
        match packet {
            Packet::Announce(announcement, inline) => self.announced(from, announcement, inline),
            Packet::Pull(pull) => self.pulled(from, pull),
            Packet::Ping(number) => self.send_packet(from, Packet::Pong(number)),
            Packet::Pong(number) => {
                self.peers.with_receipt(from, |receipt| receipt.answered(number))
            }
            Packet::Goodbye => self.report_loss(from, Loss::Exited),
        }
    }

    fn announced(&mut self, from: PeerId, announcement: Announcement, inline: &[u8]) {
        let Announcement { envelope, send, len, piece } = announcement;
        let announced =
            Announced { from, send, piece: piece as usize, inline: self.spares.copy(inline) };
        let message = Message::new(&envelope, len as usize, Body::Announced(announced));
        if self.is_offloaded(envelope.cid) {
            self.await_marker(&envelope, message);
        } else {
            self.message_arrived(&envelope, message);
        }
    }
}
