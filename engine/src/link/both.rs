//! Two links as one.

use std::os::fd::RawFd;

use tagweave_common::parameters::Spec;
use tagweave_common::{Arm, Context, Effort, Error, Peer, PeerId, Result};

use super::{Link, Route, Sink, Written};
use crate::{Frame, Header};

/// Reaches each peer through `A` if that can, and otherwise through `B`.
pub struct Both<A, B>(pub(crate) A, pub(crate) B);

impl<A: Link, B: Link> Link for Both<A, B> {
    const SPANS_NODES: bool = A::SPANS_NODES || B::SPANS_NODES;
    const SHORT_LIMIT: usize =
        if A::SHORT_LIMIT > B::SHORT_LIMIT { A::SHORT_LIMIT } else { B::SHORT_LIMIT };

    fn parameters() -> Vec<&'static Spec> {
        [A::parameters(), B::parameters()].concat()
    }

    fn open(context: &Context<'_>) -> Result<Self> {
        Ok(Self(A::open(context)?, B::open(context)?))
    }

    fn address(&self) -> Vec<u8> {
        postcard::to_stdvec(&[self.0.address(), self.1.address()]).expect("plain data encodes")
    }

    fn details(&self) -> Vec<(&'static str, String)> {
        [self.0.details(), self.1.details()].concat()
    }

    fn add_peer(&mut self, peer: &Peer<'_>) -> Result<Option<Route>> {
        let [first, second]: [&[u8]; 2] = postcard::from_bytes(peer.address)
            .map_err(|cause| Error::system("read its address", cause))?;
        match self.0.add_peer(&Peer { address: first, ..*peer })? {
            None => self.1.add_peer(&Peer { address: second, ..*peer }),
            route => Ok(route),
        }
    }

    #[inline(always)]
    fn write(&mut self, peer: PeerId, frame: &mut Frame) -> Written {
        match self.0.write(peer, frame) {
            Written::NotMine => self.1.write(peer, frame),
            written => written,
        }
    }

    #[inline(always)]
    fn write_short(&mut self, peer: PeerId, header: Header, body: &[u8]) -> bool {
        self.0.write_short(peer, header, body) || self.1.write_short(peer, header, body)
    }

    #[inline]
    fn push(&mut self, sink: &mut impl Sink) {
        self.0.push(sink);
        self.1.push(sink);
    }

    #[inline(always)]
    fn poll(&mut self, effort: Effort, sink: &mut impl Sink) -> bool {
        self.0.poll(effort, sink) | self.1.poll(effort, sink)
    }

    fn fetch(&mut self, peer: PeerId, address: usize, into: &mut [u8]) -> bool {
        self.0.fetch(peer, address, into) || self.1.fetch(peer, address, into)
    }

    fn can_fetch(&self, peer: PeerId) -> bool {
        self.0.can_fetch(peer) || self.1.can_fetch(peer)
    }

    fn arm(&mut self, descriptors: &mut Vec<RawFd>) -> Arm {
        self.0.arm(descriptors).max(self.1.arm(descriptors))
    }

    fn unflushed(&mut self) -> Vec<PeerId> {
        [self.0.unflushed(), self.1.unflushed()].concat()
    }

    fn drain(&mut self, peer: PeerId, sink: &mut impl Sink) -> bool {
        self.0.drain(peer, sink) & self.1.drain(peer, sink)
    }
}
