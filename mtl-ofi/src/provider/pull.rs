//! The receiving end of a message that comes in pieces.

use tagweave_common::{Fault, PeerId, Status};

use super::receive::{Announced, Receiving, State};
use super::{OfiProvider, Purpose};
use crate::fabric::Refusal;
use crate::wire::{Packet, Pull};

/// How many pieces of one message are asked for ahead. More are when half of them have come.
const WINDOW: usize = 32;

/// The receives for pieces, of all messages together.
pub struct Pieces {
    pub posted: usize,
    room: usize,
    next_number: u64,
}

impl Pieces {
    pub fn new(room: usize) -> Self {
        Self { posted: 0, room: room.max(1), next_number: 0 }
    }
}

pub struct Pulling {
    from: PeerId,
    status: Status,
    send: u32,
    piece: usize,
    /// How many bytes fit the buffer, and how many of them have been asked for.
    total: usize,
    asked: usize,
    awaited_pieces: usize,
}

impl OfiProvider {
    pub(super) fn start_pulling(&mut self, key: usize, status: Status, announced: &Announced) {
        let Announced { from, send, piece, .. } = *announced;
        if self.peers.is_lost(from) {
            return self.complete(key, Err(Fault::PeerLost(from)));
        }
        let mut buffer = self.receives[key].buffer;
        let piece = piece.clamp(1, self.piece_limit(buffer.as_mut_slice().is_some()));
        let total = status.len.min(buffer.capacity());
        self.receives[key].state = State::Pulling(Pulling {
            from,
            status,
            send,
            piece,
            total,
            asked: 0,
            awaited_pieces: 0,
        });
        self.resume(key);
    }

    /// Posts receives for the next pieces and asks for those. Returns whether any piece is awaited.
    pub(super) fn pull(&mut self, key: usize) -> bool {
        let Receiving { buffer, state: State::Pulling(pulling), .. } = &mut self.receives[key]
        else {
            return true;
        };
        let (peer, start, number) = (pulling.from, pulling.asked, self.pieces.next_number);
        if self.peers.is_lost(peer) {
            // It fails with the peer's other transfers.
            return true;
        }
        let mut refusal = None;
        while pulling.asked < pulling.total
            && pulling.awaited_pieces < WINDOW
            && self.pieces.posted < self.pieces.room
        {
            let end = pulling.total.min(pulling.asked + pulling.piece);
            let filter = self.plan.tags.piece_filter(self.pieces.next_number);
            let purpose = Purpose::ReceivePiece { peer, receive: key };
            refusal = self.endpoint.receive(filter, *buffer, pulling.asked..end, purpose).err();
            if refusal.is_some() {
                break;
            }
            pulling.asked = end;
            pulling.awaited_pieces += 1;
            self.pieces.posted += 1;
            self.pieces.next_number += 1;
        }
        let pull = Pull {
            send: pulling.send,
            piece: pulling.piece as u32,
            total: pulling.total as u64,
            start: start as u64,
            end: pulling.asked as u64,
            number,
        };
        let any_awaited = pulling.awaited_pieces > 0;
        if pull.start < pull.end {
            self.send_packet(peer, Packet::Pull(pull));
        }
        if let Some(Refusal::Failed(cause)) = refusal {
            self.report_broken(peer, cause);
        }
        any_awaited
    }

    pub(super) fn piece_received(&mut self, key: usize) {
        self.pieces.posted -= 1;
        let State::Pulling(pulling) = &mut self.receives[key].state else { return };
        pulling.awaited_pieces -= 1;
        if pulling.asked < pulling.total {
            if pulling.awaited_pieces <= WINDOW / 2 {
                self.resume(key);
            }
        } else if pulling.awaited_pieces == 0 {
            let status = pulling.status;
            self.complete(key, Ok(status));
        }
    }

    /// Fails the receives that pull from `peer`, once libfabric holds none of their pieces.
    pub(super) fn fail_pulls_from(&mut self, peer: PeerId) {
        self.receives.retain(|_, receiving| {
            let fails = matches!(&receiving.state, State::Pulling(pulling) if pulling.from == peer);
            if fails {
                self.events.complete(receiving.token, Err(Fault::PeerLost(peer)));
            }
            !fails
        });
        self.starved.retain(|&key| self.receives.contains(key));
    }
}
