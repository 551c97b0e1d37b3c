//! The link from a process to itself.

use std::os::fd::RawFd;

use tagweave_common::{Arm, Context, Effort, Peer, PeerId, Result};

use super::{Decoder, Link, Route, Sink, Written};
use crate::Frame;

/// Small enough to stay in the cache between the two copies.
const CAPACITY: usize = 128 << 10;

pub(crate) struct Loopback {
    me: PeerId,
    bytes: Vec<u8>,
    decoder: Decoder,
}

impl Link for Loopback {
    const SPANS_NODES: bool = false;

    fn open(context: &Context<'_>) -> Result<Self> {
        Ok(Self { me: context.me, bytes: Vec::new(), decoder: Decoder::default() })
    }

    fn address(&self) -> Vec<u8> {
        Vec::new()
    }

    fn add_peer(&mut self, peer: &Peer<'_>) -> Result<Option<Route>> {
        Ok((peer.id == self.me)
            .then(|| Route { eager_limit: CAPACITY, description: "its own memory".into() }))
    }

    #[inline]
    fn write(&mut self, peer: PeerId, frame: &mut Frame) -> Written {
        if peer != self.me {
            Written::NotMine
        } else if frame.append_to(&mut self.bytes, CAPACITY) {
            Written::All
        } else {
            Written::Blocked
        }
    }

    #[inline]
    fn poll(&mut self, _: Effort, sink: &mut impl Sink) -> bool {
        let any = !self.bytes.is_empty();
        if any {
            self.deliver(sink);
        }
        any
    }

    fn arm(&mut self, _: &mut Vec<RawFd>) -> Arm {
        if self.bytes.is_empty() { Arm::Sleep } else { Arm::Busy }
    }

    fn drain(&mut self, _: PeerId, _: &mut impl Sink) -> bool {
        true
    }
}

impl Loopback {
    #[inline(never)]
    fn deliver(&mut self, sink: &mut impl Sink) {
        self.decoder.feed(self.me, &self.bytes, sink);
        self.bytes.clear();
    }
}
