//! What travels between two endpoints.
//!
//! A short standard message is sent *whole*. Any other is *announced* by a packet; once a receive
//! has matched it, the receiver posts receives for its *pieces* and *pulls* them. So a piece is
//! never unexpected and never truncated. Where libfabric matches, an empty *marker* follows the
//! announcement and stands for the message in libfabric's queues.

use bytemuck::{Pod, Zeroable};
use tagweave_common::{Envelope, MatchBits, Pattern, PeerId, Rank, Tag, TagLayout};

use crate::fabric::{Address, Arrival, Filter, Label};

/// How many bits of the tag hold the [`Kind`].
pub const PROTOCOL_BITS: u32 = 2;
/// The longest message that can travel inside its announcement.
pub const LONGEST_INLINE: usize = 1024;
/// The longest packet. It has room for any message on the control CID too.
pub const LONGEST_PACKET: usize = size_of::<Header>() + size_of::<Announcement>() + LONGEST_INLINE;

/// What a tagged message of libfabric's is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// A whole message, for libfabric to match.
    Whole = 0,
    /// The stand-in for an announced message, which matches the same receives.
    Marker = 1,
    /// A packet, or a whole message for tagweave to match.
    Inbox = 2,
    /// A piece of an announced message. The other bits are a number that its receiver chose.
    Piece = 3,
}

/// Puts envelopes into libfabric's tags and completion data.
#[derive(Clone, Copy, Debug)]
pub struct Tags {
    pub layout: TagLayout,
    /// Whether the match bits travel as completion data, so that no receive needs a mask.
    pub bits_in_data: bool,
}

impl Tags {
    /// Whether the rank travels as completion data, so that only an address can select a sender.
    #[inline]
    pub fn rank_is_data(&self) -> bool {
        self.layout.rank_bits == 0
    }

    #[inline]
    pub fn label(&self, kind: Kind, envelope: &Envelope) -> Label {
        let (kind, MatchBits(bits)) = (self.bits_of(kind), self.layout.encode(envelope));
        if self.bits_in_data {
            return Label { bits: kind, data: Some(bits) };
        }
        Label { bits: kind | bits, data: self.rank_is_data().then_some(envelope.source.0.into()) }
    }

    #[inline]
    pub fn envelope(&self, arrival: &Arrival) -> Envelope {
        let bits = if self.bits_in_data { arrival.data } else { arrival.bits };
        let envelope = self.layout.decode(MatchBits(bits));
        if self.rank_is_data() {
            Envelope { source: Rank(arrival.data as u32), ..envelope }
        } else {
            envelope
        }
    }

    #[inline]
    pub fn is_marker(&self, arrival: &Arrival) -> bool {
        arrival.bits & self.bits_of(Kind::Marker) != 0
    }

    /// The envelope of every packet. No message has it: those on the control CID are from rank zero.
    #[inline]
    pub fn packet_envelope(&self) -> Envelope {
        Envelope { cid: self.layout.control_cid().to_remote(), source: Rank(1), tag: Tag(0) }
    }

    pub fn packet_label(&self) -> Label {
        self.label(Kind::Inbox, &self.packet_envelope())
    }

    pub fn piece_label(&self, number: u64) -> Label {
        Label { bits: self.bits_of(Kind::Piece) | number & self.envelope_mask(), data: None }
    }

    pub fn piece_filter(&self, number: u64) -> Filter {
        Filter { bits: self.piece_label(number).bits, ignore: 0, source: None }
    }

    #[inline]
    pub fn inbox_filter(&self) -> Filter {
        let ignore = if self.bits_in_data { 0 } else { self.envelope_mask() };
        Filter { bits: self.bits_of(Kind::Inbox), ignore, source: None }
    }

    /// Accepts the whole messages and markers that `pattern` does.
    #[inline]
    pub fn filter(&self, pattern: &Pattern, source: Option<Address>) -> Filter {
        let selector = self.layout.select(pattern);
        Filter {
            bits: selector.bits.0,
            ignore: self.any_message().ignore & !selector.compare,
            source,
        }
    }

    /// Accepts every whole message and marker.
    #[inline]
    pub fn any_message(&self) -> Filter {
        Filter { bits: 0, ignore: self.bits_of(Kind::Marker) | self.envelope_mask(), source: None }
    }

    #[inline]
    fn bits_of(&self, kind: Kind) -> u64 {
        (kind as u64) << self.layout.protocol_shift()
    }

    #[inline]
    fn envelope_mask(&self) -> u64 {
        (1 << self.layout.protocol_shift()) - 1
    }
}

/// A message of this protocol's own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Packet<'a> {
    /// A message, with its bytes if they are few.
    Announce(Announcement, &'a [u8]),
    /// A receive has matched an announced message, and is ready for some of its pieces.
    Pull(Pull),
    /// Asks to be told when this, and so all that was sent before it, has arrived.
    Ping(u32),
    /// The answer to the ping with this number.
    Pong(u32),
    /// The sender is closing its endpoint.
    Goodbye,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Announcement {
    pub envelope: Envelope,
    /// The sender's name for the message.
    pub send: u32,
    pub len: u64,
    /// The longest piece that suits the sender.
    pub piece: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Pull {
    /// As in the announcement.
    pub send: u32,
    /// The length of each piece but the last.
    pub piece: u32,
    /// How many bytes all pulls for this message ask for together.
    pub total: u64,
    /// The bytes that this one asks for.
    pub start: u64,
    pub end: u64,
    /// The number of the first piece. The others count up from it.
    pub number: u64,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Header {
    kind: u32,
    from: PeerId,
}

impl<'a> Packet<'a> {
    /// Writes the packet into `room`, and returns the part that it fills.
    pub fn encode<'r>(&self, from: PeerId, room: &'r mut [u8; LONGEST_PACKET]) -> &'r [u8] {
        let (kind, body, inline): (u32, &[u8], &[u8]) = match self {
            Self::Announce(announcement, inline) => (0, bytemuck::bytes_of(announcement), inline),
            Self::Pull(pull) => (1, bytemuck::bytes_of(pull), &[]),
            Self::Ping(number) => (2, bytemuck::bytes_of(number), &[]),
            Self::Pong(number) => (3, bytemuck::bytes_of(number), &[]),
            Self::Goodbye => (4, &[], &[]),
        };
        let mut len = 0;
        for part in [bytemuck::bytes_of(&Header { kind, from }), body, inline] {
            room[len..][..part.len()].copy_from_slice(part);
            len += part.len();
        }
        &room[..len]
    }

    /// Reads a packet and who sent it, or `None` if the bytes are not one.
    pub fn decode(bytes: &'a [u8]) -> Option<(PeerId, Self)> {
        let (Header { kind, from }, body) = take(bytes)?;
        let packet = match kind {
            0 => take(body).map(|(announcement, inline)| Self::Announce(announcement, inline))?,
            1 => Self::Pull(take(body)?.0),
            2 => Self::Ping(take(body)?.0),
            3 => Self::Pong(take(body)?.0),
            4 => Self::Goodbye,
            _ => return None,
        };
        from.is_plausible().then_some((from, packet))
    }
}

fn take<T: Pod>(bytes: &[u8]) -> Option<(T, &[u8])> {
    let (front, rest) = bytes.split_at_checked(size_of::<T>())?;
    Some((bytemuck::pod_read_unaligned(front), rest))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_packet_is_read_as_written_and_a_cut_one_not_at_all() {
        let from = PeerId { job: 3, index: 9 };
        let announcement = Announcement { send: 7, len: 5 << 30, ..Zeroable::zeroed() };
        let pull = Pull { send: 1, piece: 2, total: 3, start: 4, end: 5, number: 6 };
        let announce = Packet::Announce(announcement, &[]);
        for packet in
            [announce, Packet::Pull(pull), Packet::Ping(1), Packet::Pong(2), Packet::Goodbye]
        {
            let mut room = [0; LONGEST_PACKET];
            let bytes = packet.encode(from, &mut room);
            assert_eq!(Packet::decode(bytes), Some((from, packet)));
            assert!((0..bytes.len()).all(|len| Packet::decode(&bytes[..len]).is_none()));
        }
    }
}
