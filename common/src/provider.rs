//! The trait that carries tagged messages over one kind of fabric.

use std::os::fd::RawFd;

use crate::{
    Envelope, LocalCid, Pattern, PeerId, Rank, RecvBuffer, Result, SendBuffer, Tag, TagLayout,
    field,
};

/// Moves tagged messages between processes and matches them by MPI's rules.
///
/// - Messages from one sender arrive in the order sent, whatever their CIDs, and each takes the
///   oldest receive that accepts it. One that no receive accepts waits, even on an unknown CID.
/// - An operation completes, even with a fault, only once nothing can touch its buffer.
/// - No method waits for another process.
///
/// The caller holds the lock, keeps CIDs, ranks and tags within the layout, and drops the
/// provider only at the end of the process's part in the job. Dropping never waits for a peer.
pub trait Provider: Send {
    /// What this provider can do. It never changes.
    fn properties(&self) -> Properties;

    /// What a peer passes to [`add_peer`](Self::add_peer) to reach this process.
    fn address(&self) -> Vec<u8>;

    /// Makes a peer, which may be this process, ready for sends; returns a few words on the way
    /// that reaches it. Messages may come from a peer before it is added.
    fn add_peer(&mut self, peer: &Peer<'_>) -> Result<String>;

    /// Gives up a peer, whether or not it was added. Its process may be alive, and come back.
    ///
    /// The provider takes in what did arrive, fails the transfers with the peer that cannot
    /// finish, frees what it holds for it, and then reports [`Notice::Drained`] within a fraction
    /// of a second. Unmatched receives stay posted: the caller cancels them.
    fn lose_peer(&mut self, peer: PeerId);

    /// Tells that the process of a lost peer is proven to have ended.
    fn note_end(&mut self, _peer: PeerId) {}

    /// The lost peers whose transfers cannot fail yet, because something could still touch their
    /// buffers. The caller looks for proof of their ends, and ends this process if one stays here.
    fn held_for(&self) -> Vec<PeerId> {
        Vec::new()
    }

    /// Starts a send to a peer that was added. After [`Sent::TryAgain`] the caller makes
    /// progress and offers the same send before any later one to that peer.
    fn send(&mut self, send: &SendOp) -> Result<Sent, Fault>;

    /// The longest message to offer to [`inject`](Self::inject). It never changes.
    fn inject_limit(&self) -> usize {
        0
    }

    /// Sends a standard message as [`Sent::Done`], or returns false having sent nothing, and
    /// [`send`](Self::send) follows. Its arguments fit registers, which is all that it is for.
    fn inject(&mut self, _peer: PeerId, _envelope: &Envelope, _bytes: &[u8]) -> bool {
        false
    }

    /// Starts a receive. However many are posted, none is refused.
    fn receive(&mut self, receive: &RecvOp) -> Result<Received, Fault>;

    /// Looks for the oldest waiting message that `pattern` accepts. `peer` is as in [`RecvOp`].
    fn probe(&mut self, pattern: &Pattern, peer: Option<PeerId>) -> Result<Option<Status>, Fault>;

    /// As [`probe`](Self::probe), but takes the message out of matching.
    fn claim(&mut self, pattern: &Pattern, peer: Option<PeerId>) -> Result<Option<Found>, Fault>;

    /// Receives a message that [`claim`](Self::claim) found.
    fn receive_claimed(
        &mut self,
        message: Handle,
        buffer: RecvBuffer,
        token: Token,
    ) -> Result<Received, Fault>;

    /// Withdraws a receive whose completion has not been handed out yet. It completes with
    /// [`Fault::Cancelled`], or as usual if a message matched it first.
    fn cancel(&mut self, receive: Handle, token: Token);

    /// Moves messages and appends what has happened to `events`. Returns whether anything moved.
    fn progress(&mut self, effort: Effort, events: &mut Events) -> bool;

    /// Prepares for the caller to sleep, and appends the descriptors that become readable when
    /// there is work. The next [`progress`](Self::progress) is [`Effort::Thorough`].
    fn arm(&mut self, descriptors: &mut Vec<RawFd>) -> Arm;

    /// The peers that could still lose a completed send or an acknowledgement if this process
    /// exited now. The caller makes progress until there are none, and may then go on sending.
    fn flush(&mut self) -> Vec<PeerId>;

    /// Answers [`Notice::WhoIs`] with a peer that has been added, or `None` if it is gone.
    fn introduce(&mut self, _cid: LocalCid, _rank: Rank, _peer: Option<PeerId>) {}

    /// The most bytes that waiting messages have held at once, if the provider can tell.
    fn unexpected_high_water(&self) -> Option<usize> {
        None
    }
}

/// What a provider can do.
#[derive(Clone, Debug)]
pub struct Properties {
    /// The fields of its match bits.
    pub layout: TagLayout,
    /// Its optional abilities.
    pub capabilities: Capabilities,
    /// The parameter that gives more CID bits, if one does.
    pub layout_parameter: Option<&'static str>,
    /// Facts for `tagweave info`, by name: library path and version, transports, limits.
    pub details: Vec<(&'static str, String)>,
}

bitflags::bitflags! {
    /// The optional abilities of a provider.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Capabilities: u32 {
        /// The two ends of a message may hold different CIDs for one communicator.
        const EXTENDED_CID = 1;
        /// Messages that no receive has matched hold no more than a stated budget.
        const BOUNDED_UNEXPECTED = 1 << 1;
    }
}

/// A process and the way to it.
#[derive(Clone, Copy, Debug)]
pub struct Peer<'a> {
    /// Its name.
    pub id: PeerId,
    /// What its provider's [`Provider::address`] returned.
    pub address: &'a [u8],
    /// Whether the launcher placed it on this node.
    pub same_node: bool,
}

/// The caller's name for an operation. It is free for reuse once the operation has completed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Token(pub u32);

/// The provider's name for a posted receive or a claimed message.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Handle(pub u64);

/// A send.
#[derive(Clone, Copy, Debug)]
pub struct SendOp {
    /// The receiver.
    pub peer: PeerId,
    /// What the receiver matches. On the control CID the source is zero, the mode is standard
    /// and the message is at most 1 KiB, so that its receiver never needs to ask who sent it.
    pub envelope: Envelope,
    /// The payload.
    pub buffer: SendBuffer,
    /// When it completes.
    pub mode: SendMode,
    /// Whether the caller waits for it at once, so that holding it back gains nothing.
    pub awaited: bool,
    /// Names it in its completion.
    pub token: Token,
}

/// When a send completes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SendMode {
    /// Once the buffer may be used again.
    Standard,
    /// Once a receive has matched it as well.
    Synchronous,
}

/// The answer to a send.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sent {
    /// It is complete, and no completion follows.
    Done,
    /// A completion follows.
    Posted,
    /// There is no room now, and nothing was sent.
    TryAgain,
}

/// A receive.
#[derive(Clone, Copy, Debug)]
pub struct RecvOp {
    /// The messages that it accepts.
    pub pattern: Pattern,
    /// The process behind the pattern's source, which need not have been added.
    pub peer: Option<PeerId>,
    /// Where the payload goes. No byte past the message or the capacity is written.
    pub buffer: RecvBuffer,
    /// How many polls the provider may make before it answers, because the caller has nothing
    /// else to do. It stops at the first that moves anything, and is free to make none.
    pub patience: u32,
    /// Names it in its completion.
    pub token: Token,
}

/// The answer to a receive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Received {
    /// It is complete, and no completion follows.
    Done(Status),
    /// A completion follows.
    Posted(Handle),
}

/// The message that a receive or a probe matched.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Status {
    /// The sender's rank.
    pub source: Rank,
    /// The message's tag.
    pub tag: Tag,
    /// The bytes sent. More than the buffer's capacity means that the message was truncated,
    /// which still completes its sender.
    pub len: usize,
}

impl Status {
    /// A copy, made one [`field`] at a time.
    #[doc(hidden)]
    #[inline(always)]
    pub fn by_fields(&self) -> Self {
        Self { source: field(&self.source), tag: field(&self.tag), len: field(&self.len) }
    }

    /// How many whole values of type `T` the message holds.
    pub fn count<T>(&self) -> usize {
        self.len.checked_div(size_of::<T>()).unwrap_or(0)
    }
}

/// A message taken out of matching.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Found {
    /// What it is.
    pub status: Status,
    /// Names it to [`Provider::receive_claimed`].
    pub handle: Handle,
}

/// Why an operation failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// It was withdrawn.
    Cancelled,
    /// The peer at its other end is lost.
    PeerLost(PeerId),
    /// The sender of the message that a receive matched is lost, and only its rank is known.
    SenderLost(Rank),
    /// The fabric failed, in its own words.
    Transport(&'static str),
}

/// How much one call of [`Provider::progress`] looks at.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effort {
    /// Where messages are likely. This is the spin loop.
    Quick,
    /// Everything, new connections included. It comes every few microseconds of a wait.
    Thorough,
}

/// What [`Provider::progress`] reports.
#[derive(Debug, Default)]
pub struct Events {
    /// Operations that have ended.
    pub completions: Vec<Completion>,
    /// Everything else. The caller reads these after the completions.
    pub notices: Vec<Notice>,
}

impl Events {
    /// Whether there is nothing to report.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.completions.is_empty() && self.notices.is_empty()
    }

    /// Reports the end of an operation.
    #[inline(always)]
    pub fn complete(&mut self, token: Token, result: Result<Status, Fault>) {
        self.completions.push(Completion { token, result });
    }

    /// Moves everything from `earlier`, where a provider keeps what happens between two calls.
    #[inline]
    pub fn append(&mut self, earlier: &mut Events) {
        if self.is_empty() {
            return std::mem::swap(self, earlier);
        }
        self.completions.append(&mut earlier.completions);
        self.notices.append(&mut earlier.notices);
    }
}

/// The end of a posted operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Completion {
    /// The operation.
    pub token: Token,
    /// How it ended. A send's status is the default one.
    pub result: Result<Status, Fault>,
}

/// News from a provider that ends no operation.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Notice {
    /// The provider needs this peer added.
    AddressWanted(PeerId),
    /// The provider needs to know who sent from this rank on this CID.
    WhoIs(LocalCid, Rank),
    /// The way to a peer has broken. The caller answers with [`Provider::lose_peer`].
    Lost(PeerId, Loss),
    /// Nothing more will come from a peer that was lost.
    Drained(PeerId),
}

/// How a peer was lost.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Loss {
    /// Its process has ended, which may be the proper end of its work.
    Exited,
    /// It crashed, was killed or cannot be reached, for this reason.
    Failed(String),
}

/// Whether the caller may sleep.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Arm {
    /// Yes, until a descriptor is readable.
    Sleep,
    /// Only for a moment: work can come without a descriptor showing it.
    PollOnly,
    /// No, there is work now.
    Busy,
}
