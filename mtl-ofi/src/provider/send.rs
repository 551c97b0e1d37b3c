//! Sends: whole at once, or announced and then piece by piece as the receiver pulls.

use tagweave_common::{Fault, PeerId, SendBuffer, SendMode, SendOp, Sent, Status, Token};

use super::flush::Receipt;
use super::{LONGEST_COPIED_PIECE, OfiProvider, Purpose};
use crate::fabric::{Address, Label, Refusal};
use crate::wire::{Announcement, Kind, LONGEST_INLINE, LONGEST_PACKET, Packet, Pull};

/// Programs count on a send of this length to themselves being over at once, as it is on ob1.
/// A copy for any other peer would not have left the process, and could wait for the next call.
const LONGEST_TO_ITSELF: usize = 4 << 10;

/// A message that has been announced.
pub struct Sending {
    pub peer: PeerId,
    pub token: Token,
    buffer: SendBuffer,
    /// How many of the bytes that the receiver wants have not left, once it has said.
    unsent: Option<usize>,
    /// What it has asked for so far, and of how much. Any other pull would count bytes twice.
    asked: Option<(u64, u64)>,
}

/// Something that waits for room or for an address. Nothing to the same peer overtakes it.
pub enum Outgoing {
    Bytes(Label, Vec<u8>),
    Pieces(Pull),
    Ping(u32),
}

impl OfiProvider {
    #[inline]
    pub(super) fn start_send(&mut self, send: &SendOp) -> Result<Sent, Fault> {
        let SendOp { peer, token, ref buffer, .. } = *send;
        let address = self.peers.address_for_message(peer)?;
        let (kind, limit) = match self.is_offloaded(send.envelope.cid) {
            false => (Kind::Inbox, self.inbox.limit),
            true if !self.offload.has_room_to_send() => (Kind::Whole, LONGEST_INLINE),
            true if buffer.as_slice().is_some() => (Kind::Whole, self.plan.whole_limit),
            true => (Kind::Whole, self.plan.whole_limit.min(LONGEST_COPIED_PIECE)),
        };
        let is_whole = buffer.len() <= limit && send.mode == SendMode::Standard;
        if is_whole && peer == self.me && buffer.len() <= LONGEST_TO_ITSELF {
            return Ok(self.send_to_itself(kind, send));
        }
        let Some(address) = address else { return Ok(Sent::TryAgain) };
        if !is_whole {
            self.announce(send);
            return Ok(Sent::Posted);
        }
        let (label, purpose) =
            (self.plan.tags.label(kind, &send.envelope), Purpose::Send { peer, token });
        match self.endpoint.send(address, label, buffer, 0..buffer.len(), purpose) {
            Ok(true) => Ok(Sent::Done),
            Ok(false) => {
                self.offload.sending += 1;
                Ok(Sent::Posted)
            }
            Err(Refusal::Busy) => {
                self.reach.note_refusal(peer);
                Ok(Sent::TryAgain)
            }
            Err(Refusal::Failed(cause)) => {
                self.report_broken(peer, cause);
                Err(Fault::PeerLost(peer))
            }
        }
    }

    #[inline(never)]
    fn send_to_itself(&mut self, kind: Kind, SendOp { envelope, buffer, .. }: &SendOp) -> Sent {
        let copy = &mut [0; LONGEST_TO_ITSELF][..buffer.len()];
        buffer.read(0, copy);
        self.send_bytes(self.me, self.plan.tags.label(kind, envelope), copy);
        Sent::Done
    }

    #[inline]
    pub(super) fn whole_sent(&mut self, token: Token, result: Result<Status, Fault>) {
        self.offload.sending -= 1;
        self.events.complete(token, result);
    }

    fn announce(&mut self, &SendOp { peer, envelope, buffer, token, .. }: &SendOp) {
        let send = self.sends.insert(Sending { peer, token, buffer, unsent: None, asked: None });
        let piece = self.piece_limit(buffer.as_slice().is_some());
        let announcement = Announcement {
            envelope,
            send: send as u32,
            len: buffer.len() as u64,
            piece: piece as u64,
        };
        let mut room = [0; LONGEST_INLINE];
        let inline = room.get_mut(..buffer.len()).unwrap_or_default();
        buffer.read(0, inline);
        self.send_packet(peer, Packet::Announce(announcement, inline));
        if self.is_offloaded(envelope.cid) {
            self.send_bytes(peer, self.plan.tags.label(Kind::Marker, &envelope), &[]);
        }
    }

    /// The longest piece for a buffer.
    pub(super) fn piece_limit(&self, contiguous: bool) -> usize {
        self.plan.piece_limit.min(if contiguous { usize::MAX } else { LONGEST_COPIED_PIECE })
    }

    pub(super) fn pulled(&mut self, from: PeerId, pull: Pull) {
        let send = pull.send as usize;
        let Some(sending) = self.sends.get_mut(send).filter(|sending| sending.peer == from) else {
            return;
        };
        let follows = sending.asked.unwrap_or((0, pull.total)) == (pull.start, pull.total);
        let advances = pull.start < pull.end || pull.total == 0;
        if !(follows && advances)
            || pull.end > pull.total
            || pull.total > sending.buffer.len() as u64
        {
            return;
        }
        sending.asked = Some((pull.end, pull.total));
        sending.unsent.get_or_insert(pull.total as usize);
        if pull.total == 0 {
            self.piece_sent(send, 0);
        } else if pull.piece > 0 {
            self.defer(from, Outgoing::Pieces(pull));
        }
    }

    pub(super) fn piece_sent(&mut self, send: usize, len: usize) {
        let unsent = self.sends[send].unsent.get_or_insert(len);
        *unsent -= len;
        if *unsent == 0 {
            self.events.complete(self.sends.remove(send).token, Ok(Status::default()));
        }
    }

    pub(super) fn send_packet(&mut self, peer: PeerId, packet: Packet<'_>) {
        let label = self.plan.tags.packet_label();
        self.send_bytes(peer, label, packet.encode(self.me, &mut [0; LONGEST_PACKET]));
        if matches!(packet, Packet::Pull(_)) {
            self.peers.with_receipt(peer, Receipt::sent);
        }
    }

    fn send_bytes(&mut self, peer: PeerId, label: Label, bytes: &[u8]) {
        let purpose = Purpose::Packet { peer };
        let address = self.peers.address_if_clear(peer);
        if address.is_none_or(|to| self.endpoint.send_copy(to, label, bytes, purpose).is_err()) {
            self.defer(peer, Outgoing::Bytes(label, bytes.to_vec()));
        }
    }

    fn defer(&mut self, peer: PeerId, outgoing: Outgoing) {
        self.peers.want_address(peer, &mut self.events);
        self.peers.defer(peer, outgoing);
    }

    /// Sends what there is now room for. Returns whether there was any.
    pub(super) fn send_backlogs(&mut self) -> bool {
        let mut moved = false;
        let mut backlogged = std::mem::take(&mut self.peers.backlogged);
        backlogged.retain(|&peer| {
            while let Some((address, mut outgoing)) = self.peers.take_deferred(peer) {
                if let Err(refusal) = self.send_outgoing(peer, address, &mut outgoing, &mut moved) {
                    match refusal {
                        Refusal::Busy => self.reach.note_refusal(peer),
                        Refusal::Failed(cause) => self.report_broken(peer, cause),
                    }
                    self.peers.put_back(peer, outgoing);
                    break;
                }
            }
            self.peers.has_backlog(peer)
        });
        self.peers.backlogged = backlogged;
        moved
    }

    /// After a refusal, `outgoing` is what is left of it.
    fn send_outgoing(
        &mut self,
        peer: PeerId,
        address: Address,
        outgoing: &mut Outgoing,
        moved: &mut bool,
    ) -> Result<(), Refusal> {
        let pull = match outgoing {
            Outgoing::Pieces(pull) => pull,
            &mut Outgoing::Ping(number) => {
                let bytes = Packet::Ping(number).encode(self.me, &mut [0; LONGEST_PACKET]).to_vec();
                let label = self.plan.tags.packet_label();
                return self.endpoint.send_owned(
                    address,
                    label,
                    bytes,
                    Purpose::Ping { peer, number },
                );
            }
            Outgoing::Bytes(label, bytes) => {
                self.endpoint.send_copy(address, *label, bytes, Purpose::Packet { peer })?;
                *moved = true;
                return Ok(());
            }
        };
        self.peers.with_receipt(peer, Receipt::sent);
        while pull.start < pull.end {
            let (send, end) =
                (pull.send as usize, pull.end.min(pull.start + u64::from(pull.piece)));
            let range = pull.start as usize..end as usize;
            let (label, len) = (self.plan.tags.piece_label(pull.number), range.len());
            let purpose = Purpose::SendPiece { peer, send, len };
            if self.endpoint.send(address, label, &self.sends[send].buffer, range, purpose)? {
                self.piece_sent(send, len);
            }
            (pull.start, pull.number, *moved) = (end, pull.number.wrapping_add(1), true);
        }
        Ok(())
    }
}
