//! What travels on a link: a fixed header, and for some kinds a body.

use bytemuck::{CheckedBitPattern, Pod, Zeroable};
use tagweave_common::{Envelope, Rank, RemoteCid, SendBuffer, Tag, field};

/// The start of a frame. A link copies it as bytes, and needs only [`body_len`](Self::body_len).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Header {
    /// A message's match bits, and after them the slot of the send that an answer is for.
    cid_and_source: u64,
    tag_and_send: u64,
    /// The kind in the low byte, and a length above it.
    word: u64,
}

const _: () = assert!(Header::LEN == 24);

#[derive(Clone, Copy, Debug, PartialEq, Eq, CheckedBitPattern)]
#[repr(u8)]
pub(crate) enum Kind {
    /// A message with its payload.
    Eager,
    /// The same, to be answered with [`Matched`](Self::Matched).
    EagerSynchronous,
    /// The payload that an [`Accept`](Self::Accept) asked for.
    Data,
    /// A message without its payload, to be answered with [`Accept`](Self::Accept).
    Offer,
    /// The same, for a message that would have been eager if its sender had had credit.
    OfferWithoutCredit,
    /// Asks for this many bytes of an offer.
    Accept,
    Matched,
    /// The total cost of eager messages that the peer may have sent since it began.
    Credit,
    /// Where the payload of the offer just before lies in its sender's memory.
    Location,
    /// The receiver has fetched an accepted payload itself, so its [`Data`](Self::Data) is dropped.
    Fetched,
}

impl Header {
    /// Its size in bytes.
    pub const LEN: usize = size_of::<Self>();

    /// A copy, made one [`field`] at a time.
    #[inline(always)]
    pub fn by_fields(&self) -> Self {
        Self {
            cid_and_source: field(&self.cid_and_source),
            tag_and_send: field(&self.tag_and_send),
            word: field(&self.word),
        }
    }

    /// How many bytes of body follow.
    #[inline]
    pub fn body_len(&self) -> usize {
        if self.word as u8 <= Kind::Data as u8 { self.len() } else { 0 }
    }

    /// Whether its receiver has asked for the body. Both ends are then making progress, so a link
    /// may take less of it than there is room for.
    #[inline]
    pub fn was_asked_for(&self) -> bool {
        self.kind() == Some(Kind::Data)
    }

    #[inline]
    pub(crate) fn new(kind: Kind, envelope: Envelope, send: u32, len: usize) -> Self {
        let pair = |low: u32, high: u32| u64::from(low) | u64::from(high) << 32;
        Self {
            cid_and_source: pair(envelope.cid.0, envelope.source.0),
            tag_and_send: pair(envelope.tag.0 as u32, send),
            word: (len as u64) << 8 | kind as u64,
        }
    }

    #[inline(always)]
    pub(crate) fn envelope(&self) -> Envelope {
        Envelope {
            cid: RemoteCid(self.cid_and_source as u32),
            source: Rank((self.cid_and_source >> 32) as u32),
            tag: Tag(self.tag_and_send as i32),
        }
    }

    #[inline(always)]
    pub(crate) fn send(&self) -> u32 {
        (self.tag_and_send >> 32) as u32
    }

    /// A frame about a message that has been matched. The receiver's slot takes the CID's place.
    pub(crate) fn answer(kind: Kind, send: u32, transfer: u32, len: usize) -> Self {
        Self::new(kind, Envelope { cid: RemoteCid(transfer), ..Envelope::default() }, send, len)
    }

    #[inline]
    pub(crate) fn kind(&self) -> Option<Kind> {
        bytemuck::checked::try_cast(self.word as u8).ok()
    }

    /// Whether it is [`Kind::Eager`] with a payload of `len` bytes.
    #[inline(always)]
    pub(crate) fn is_eager_with(&self, len: usize) -> bool {
        self.word == (len as u64) << 8 | Kind::Eager as u64
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        (self.word >> 8) as usize
    }

    pub(crate) fn transfer(&self) -> u32 {
        self.cid_and_source as u32
    }
}

/// A frame on its way out.
#[derive(Clone, Copy, Debug)]
pub struct Frame {
    /// Its header.
    pub header: Header,
    /// Its body is the first [`Header::body_len`] bytes of this.
    pub body: SendBuffer,
    /// How much of the header and the body the link has taken. The link keeps this count.
    pub taken: usize,
    /// Whether someone is waiting for it to leave the process.
    pub awaited: bool,
    /// Whether the receiver drops the rest of the body. A link may then leave it out, and have
    /// the other end count it as [filled](crate::Sink::filled).
    pub unwanted: bool,
}

impl Frame {
    #[inline]
    pub(crate) fn new(header: Header, body: SendBuffer, awaited: bool) -> Self {
        Self { header, body, taken: 0, awaited, unwanted: false }
    }

    /// The length of the header and the body together.
    #[inline]
    pub fn total_len(&self) -> usize {
        Header::LEN + self.header.body_len()
    }

    /// Appends what is left of the frame to `bytes`, until that holds `limit`. Returns whether the
    /// frame has all been taken. It serves links that carry a plain stream of bytes.
    #[inline]
    pub fn append_to(&mut self, bytes: &mut Vec<u8>, limit: usize) -> bool {
        if self.taken == 0 && bytes.len() < limit {
            bytes.extend_from_slice(bytemuck::bytes_of(&self.header));
            self.taken = Header::LEN;
        }
        let (start, count) =
            (bytes.len(), (self.total_len() - self.taken).min(limit.saturating_sub(bytes.len())));
        if count > 0 {
            let offset = self.taken - Header::LEN;
            match self.body.as_slice() {
                Some(body) => bytes.extend_from_slice(&body[offset..offset + count]),
                None => {
                    bytes.resize(start + count, 0);
                    self.body.read(offset, &mut bytes[start..]);
                }
            }
            self.taken += count;
        }
        self.taken == self.total_len()
    }
}
