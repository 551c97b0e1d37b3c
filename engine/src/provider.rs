//! The engine and a link, as a provider.

use std::os::fd::RawFd;

use tagweave_common::{
    Arm, Capabilities, Context, Effort, Envelope, Error, Events, Fault, Found, Handle, Notice,
    Pattern, Peer, PeerId, Properties, Provider, Received, RecvBuffer, RecvOp, Result, SendOp,
    Sent, Status, TagLayout, Token,
};

use crate::inbound::{Message, Receive, status};
use crate::intercept::Interceptor;
use crate::link::Loopback;
use crate::matching::Serial;
use crate::protocol::Protocol;
use crate::{Both, Link};

/// A provider that matches in software and sends over `L`.
pub struct Engine<L> {
    link: Both<L, Loopback>,
    protocol: Protocol,
    me: PeerId,
    /// Lost peers that the link may have more from.
    draining: Vec<PeerId>,
}

impl<L: Link> Engine<L> {
    /// The engine on an open link.
    pub fn new(link: L, context: &Context<'_>) -> Result<Self> {
        Ok(Self {
            link: Both(link, Loopback::open(context)?),
            protocol: Protocol::new(context),
            me: context.me,
            draining: Vec::new(),
        })
    }

    #[inline(always)]
    fn deliver(
        &mut self,
        (envelope, message): (Envelope, Message),
        receive: Receive,
    ) -> Result<Received, Fault> {
        let received = self.protocol.deliver(&envelope, message, receive);
        self.send_answers();
        received
    }

    /// The sender may be waiting for an answer, and the caller may not be back for a while.
    #[inline(always)]
    fn send_answers(&mut self) {
        if !self.protocol.backlog.is_empty() {
            self.protocol.write_backlog(&mut self.link);
        }
    }

    #[inline(never)]
    fn match_or_post(&mut self, receive: &RecvOp) -> Result<Received, Fault> {
        match self.protocol.unexpected.take(&receive.pattern) {
            Some(waiting) => self.deliver(waiting, Receive::of(receive)),
            None if self.may_intercept(receive) => self.intercept(receive),
            None => Ok(self.protocol.post(receive)),
        }
    }

    #[inline(always)]
    fn may_intercept(&self, receive: &RecvOp) -> bool {
        receive.patience > 0 && self.protocol.is_idle()
    }

    #[inline(never)]
    fn intercept(&mut self, receive: &RecvOp) -> Result<Received, Fault> {
        let mut interceptor = Interceptor::new(&mut self.protocol, receive);
        for _ in 0..receive.patience {
            if self.link.poll(Effort::Quick, &mut interceptor) {
                break;
            }
        }
        let received = interceptor.answer();
        self.send_answers();
        Ok(received)
    }

    #[cold]
    fn drain_lost_peers(&mut self) {
        self.draining.retain(|&peer| {
            let drained = self.link.drain(peer, &mut self.protocol);
            if drained {
                self.protocol.forget(peer);
                self.protocol.events.notices.push(Notice::Drained(peer));
            }
            !drained
        });
    }
}

impl<L: Link> Provider for Engine<L> {
    fn properties(&self) -> Properties {
        let budget = ("unexpected budget", format!("{} bytes", self.protocol.pool.budget()));
        Properties {
            layout: TagLayout::WIDE,
            capabilities: Capabilities::EXTENDED_CID | Capabilities::BOUNDED_UNEXPECTED,
            layout_parameter: None,
            details: [self.link.details(), vec![budget]].concat(),
        }
    }

    fn address(&self) -> Vec<u8> {
        self.link.0.address()
    }

    fn add_peer(&mut self, peer: &Peer<'_>) -> Result<String> {
        let route = if peer.id == self.me {
            self.link.1.add_peer(peer)?
        } else {
            self.link.0.add_peer(peer)?
        };
        let route = route.ok_or_else(|| Error::unavailable("it is on another node or in another network namespace (`pml = shm,tcp` reaches it)"))?;
        if let Some(state) = self.protocol.meet(peer.id) {
            state.eager_limit = route.eager_limit;
        }
        Ok(route.description)
    }

    fn lose_peer(&mut self, peer: PeerId) {
        self.draining.push(peer);
    }

    fn send(&mut self, send: &SendOp) -> Result<Sent, Fault> {
        self.protocol.send(&mut self.link, send)
    }

    fn inject_limit(&self) -> usize {
        L::SHORT_LIMIT
    }

    fn inject(&mut self, peer: PeerId, envelope: &Envelope, bytes: &[u8]) -> bool {
        self.protocol.inject(&mut self.link.0, peer, envelope.by_fields(), bytes)
    }

    fn receive(&mut self, receive: &RecvOp) -> Result<Received, Fault> {
        // The two usual cases come first, and pay for no registers that the others need.
        if self.protocol.unexpected.is_empty() {
            if self.may_intercept(receive) {
                return self.intercept(receive);
            }
            if self.protocol.posted.has_room() {
                return Ok(self.protocol.post(receive));
            }
        }
        self.match_or_post(receive)
    }

    fn probe(&mut self, pattern: &Pattern, _: Option<PeerId>) -> Result<Option<Status>, Fault> {
        Ok(self
            .protocol
            .unexpected
            .peek(pattern)
            .map(|(envelope, message)| status(envelope, message.len)))
    }

    fn claim(&mut self, pattern: &Pattern, _: Option<PeerId>) -> Result<Option<Found>, Fault> {
        Ok(self.protocol.unexpected.take(pattern).map(|waiting| Found {
            status: status(&waiting.0, waiting.1.len),
            handle: Handle(self.protocol.claimed.insert(waiting) as u64),
        }))
    }

    fn receive_claimed(
        &mut self,
        message: Handle,
        buffer: RecvBuffer,
        token: Token,
    ) -> Result<Received, Fault> {
        let waiting = self.protocol.claimed.remove(message.0 as usize);
        self.deliver(waiting, Receive { buffer, token })
    }

    fn cancel(&mut self, receive: Handle, token: Token) {
        if self.protocol.posted.withdraw(Serial(receive.0)).is_some() {
            self.protocol.events.complete(token, Err(Fault::Cancelled));
        }
    }

    fn progress(&mut self, effort: Effort, events: &mut Events) -> bool {
        let mut moved = self.link.poll(effort, &mut self.protocol);
        if effort == Effort::Thorough {
            moved |= self.protocol.fetch_overdue(&mut self.link);
        }
        if !self.protocol.backlog.is_empty() {
            moved |= self.protocol.write_backlog(&mut self.link);
        }
        if !self.draining.is_empty() {
            self.drain_lost_peers();
        }
        if !self.protocol.events.is_empty() {
            events.append(&mut self.protocol.events);
        }
        moved
    }

    fn arm(&mut self, descriptors: &mut Vec<RawFd>) -> Arm {
        if !self.protocol.events.is_empty() || self.protocol.overdue.is_watching() {
            return Arm::Busy;
        }
        self.link.arm(descriptors).max(if self.draining.is_empty() {
            Arm::Sleep
        } else {
            Arm::PollOnly
        })
    }

    fn flush(&mut self) -> Vec<PeerId> {
        [self.link.unflushed(), self.protocol.backlog.clone()].concat()
    }

    fn unexpected_high_water(&self) -> Option<usize> {
        Some(self.protocol.pool.high_water())
    }
}
