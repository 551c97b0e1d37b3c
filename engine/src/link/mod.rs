//! What the engine needs of a fabric: frames between two processes, reliably and in order.

mod both;
mod decoder;
mod loopback;

use std::os::fd::RawFd;

use tagweave_common::parameters::Spec;
use tagweave_common::{Arm, Context, Effort, Loss, Peer, PeerId, Result};

pub use self::both::Both;
pub use self::decoder::Decoder;
pub(crate) use self::loopback::Loopback;
use crate::{Frame, Header};

/// Carries frames to and from other processes. No method waits for another process.
///
/// A link must be able to write to any peer that it has read from, added or not. The engine
/// carries a process's messages to itself.
pub trait Link: Send + Sized + 'static {
    /// Whether it reaches other nodes.
    const SPANS_NODES: bool;

    /// The longest body to offer to [`write_short`](Self::write_short).
    const SHORT_LIMIT: usize = 0;

    /// The parameters that it reads.
    fn parameters() -> Vec<&'static Spec> {
        Vec::new()
    }

    /// Opens it, or says why that cannot be done.
    fn open(context: &Context<'_>) -> Result<Self>;

    /// What a peer's [`add_peer`](Self::add_peer) gets.
    fn address(&self) -> Vec<u8>;

    /// Facts for `tagweave info`, by name.
    fn details(&self) -> Vec<(&'static str, String)> {
        Vec::new()
    }

    /// Notes the way to a peer, or returns `None` if this link does not reach it. Both ends must
    /// answer alike.
    fn add_peer(&mut self, peer: &Peer<'_>) -> Result<Option<Route>>;

    /// Takes as much of a frame as it can. After [`Written::Blocked`] the engine offers the same
    /// frame again, and no other to that peer.
    fn write(&mut self, peer: PeerId, frame: &mut Frame) -> Written;

    /// Takes all of a frame at once, as [`Written::All`], or none of it. It is tried before
    /// [`write`](Self::write) by a link that has a quicker way for short bodies.
    #[inline(always)]
    fn write_short(&mut self, _peer: PeerId, _header: Header, _body: &[u8]) -> bool {
        false
    }

    /// Sends on the frames that it [holds](Written::Held).
    fn push(&mut self, _sink: &mut impl Sink) {}

    /// Does as [`push`](Self::push), and hands over what has arrived. Returns whether anything had.
    fn poll(&mut self, effort: Effort, sink: &mut impl Sink) -> bool;

    /// Copies from `address` in a peer's memory without that peer's help, where the link
    /// [can](Self::can_fetch). Returns whether all of `into` was filled before the peer
    /// [drained](Self::drain) this process, which fails its sends and frees their buffers.
    fn fetch(&mut self, _peer: PeerId, _address: usize, _into: &mut [u8]) -> bool {
        false
    }

    /// Whether it is worth telling `peer` where a long payload lies. A link that says so also
    /// has [`write_short`](Self::write_short), and leaves out what is [unwanted](Frame::unwanted).
    fn can_fetch(&self, _peer: PeerId) -> bool {
        false
    }

    /// As [`Provider::arm`](tagweave_common::Provider::arm). Room for a blocked frame is work too.
    fn arm(&mut self, descriptors: &mut Vec<RawFd>) -> Arm;

    /// The peers that would lose a written frame if this process exited now.
    fn unflushed(&mut self) -> Vec<PeerId> {
        Vec::new()
    }

    /// Hands over what a lost peer has sent. Returns whether that was all, in which case it has
    /// forgotten the peer; otherwise it is called again.
    fn drain(&mut self, peer: PeerId, sink: &mut impl Sink) -> bool;
}

/// How a link reaches a peer.
#[derive(Clone, Debug)]
pub struct Route {
    /// The longest message to send without waiting for its receive.
    pub eager_limit: usize,
    /// A few words for `pml_base_verbose`.
    pub description: String,
}

/// What became of a frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Written {
    /// All of it has left the process.
    All,
    /// All of it is copied, and [`Sink::flushed`] will say when it has left.
    Held,
    /// Some or all of it remains.
    Blocked,
    /// This link does not know the peer.
    NotMine,
}

/// Whether the engine wants more frames from this poll.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flow {
    /// Yes.
    More,
    /// The caller may have what it waits for. What follows would have to be stored, and is better
    /// left where it is for now, if that is free.
    Enough,
}

/// Where a link delivers. Frames of one peer come in order, one after the other.
pub trait Sink {
    /// A frame begins. `body` is the start of its body, or all of it.
    fn frame(&mut self, peer: PeerId, header: Header, body: &[u8]) -> Flow;

    /// The next bytes of the current frame's body.
    fn body(&mut self, peer: PeerId, bytes: &[u8]) -> Flow;

    /// The memory that the next bytes of the body are for, if they can be put there directly.
    fn window(&mut self, peer: PeerId) -> Option<&mut [u8]>;

    /// This many bytes have been put in the [`window`](Self::window).
    fn filled(&mut self, peer: PeerId, count: usize) -> Flow;

    /// Every frame that was held for `peer` has left the process.
    fn flushed(&mut self, peer: PeerId);

    /// The way to `peer` has broken. [`Link::drain`] follows.
    fn broken(&mut self, peer: PeerId, loss: Loss);
}
