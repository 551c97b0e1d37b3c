//! Cuts a stream of bytes into frames.

use tagweave_common::PeerId;

use crate::{Header, Sink};

/// The reading end of what [`Frame::append_to`](crate::Frame::append_to) writes.
#[derive(Debug, Default)]
pub struct Decoder {
    partial: [u8; Header::LEN],
    partial_len: usize,
    body_left: usize,
}

impl Decoder {
    /// Hands the next bytes of the stream from `peer` to the sink, wherever they begin and end.
    #[inline]
    pub fn feed(&mut self, peer: PeerId, mut bytes: &[u8], sink: &mut impl Sink) {
        while !bytes.is_empty() {
            if self.body_left > 0 {
                sink.body(peer, self.take_body(&mut bytes));
            } else if let Some(header) = self.take_header(&mut bytes) {
                self.body_left = header.body_len();
                sink.frame(peer, header, self.take_body(&mut bytes));
            }
        }
    }

    /// How much of the current frame's body is still to come.
    pub fn body_left(&self) -> usize {
        self.body_left
    }

    /// Notes that `count` bytes of the body went straight into the sink's window.
    pub fn skip(&mut self, peer: PeerId, count: usize, sink: &mut impl Sink) {
        self.body_left -= count;
        sink.filled(peer, count);
    }

    #[inline]
    fn take_header(&mut self, bytes: &mut &[u8]) -> Option<Header> {
        if self.partial_len == 0
            && let Some(whole) = bytes.split_off(..Header::LEN)
        {
            return Some(bytemuck::pod_read_unaligned(whole));
        }
        let part = bytes.split_off(..bytes.len().min(Header::LEN - self.partial_len))?;
        self.partial[self.partial_len..][..part.len()].copy_from_slice(part);
        self.partial_len = (self.partial_len + part.len()) % Header::LEN;
        (self.partial_len == 0).then(|| bytemuck::pod_read_unaligned(&self.partial))
    }

    #[inline]
    fn take_body<'a>(&mut self, bytes: &mut &'a [u8]) -> &'a [u8] {
        let body = bytes.split_off(..bytes.len().min(self.body_left)).unwrap_or_default();
        self.body_left -= body.len();
        body
    }
}
