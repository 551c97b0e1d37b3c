//! The numbers that address a message, each its own type so that mixing them does not compile.

use std::fmt;

use bytemuck::{Pod, Zeroable};
use serde::{Deserialize, Serialize};

use crate::field;

macro_rules! number {
    ($(#[$doc:meta])* $name:ident($inner:ty)) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Pod, Zeroable, Serialize, Deserialize)]
        #[repr(transparent)]
        pub struct $name(pub $inner);

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }
    };
}

number! {
    /// A process's position in a group or communicator, from zero.
    Rank(u32)
}
number! {
    /// A label that a receive selects messages by. Negative tags belong to collectives.
    Tag(i32)
}
number! {
    /// The context id under which this process receives on a communicator.
    LocalCid(u32)
}
number! {
    /// The context id under which another process receives on a communicator.
    RemoteCid(u32)
}

impl Rank {
    /// The neighbour that is not there. A send to it or a receive from it ends at once, and
    /// moves nothing. It is far from any rank that arithmetic gives by mistake, such as zero less one.
    pub const ABSENT: Self = Self(3 << 30);

    /// The rank as an index into a slice with one element per member.
    #[inline]
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

impl LocalCid {
    /// This CID as the processes that send to it know it.
    #[inline]
    pub fn to_remote(self) -> RemoteCid {
        RemoteCid(self.0)
    }
}

/// The name of a process, which is the same in every process and is never reused.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Pod,
    Zeroable,
    Serialize,
    Deserialize,
)]
#[repr(C)]
pub struct PeerId {
    /// The launch that started it.
    pub job: u32,
    /// Its position in that launch.
    pub index: u32,
}

impl PeerId {
    /// A copy, made one [`field`] at a time.
    #[doc(hidden)]
    #[inline(always)]
    pub fn by_fields(&self) -> Self {
        Self { job: field(&self.job), index: field(&self.index) }
    }

    /// Whether a name that came over a wire could be a real one. Tables are sized by it.
    pub fn is_plausible(self) -> bool {
        self.index < 1 << 24
    }
}

impl fmt::Display for PeerId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "process {}", self.index)
    }
}

/// What a message is matched by.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Envelope {
    /// The receiver's CID.
    pub cid: RemoteCid,
    /// The sender's rank.
    pub source: Rank,
    /// The message's tag.
    pub tag: Tag,
}

impl Envelope {
    /// A copy, made one [`field`] at a time.
    #[doc(hidden)]
    #[inline(always)]
    pub fn by_fields(&self) -> Self {
        Self { cid: field(&self.cid), source: field(&self.source), tag: field(&self.tag) }
    }
}

/// The messages that a receive or a probe accepts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pattern {
    /// The receiver's CID.
    pub cid: LocalCid,
    /// The sender's rank, or `None` for any.
    pub source: Option<Rank>,
    /// The tags accepted.
    pub tag: TagFilter,
}

/// The tags that a [`Pattern`] accepts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TagFilter {
    /// This tag.
    Exactly(Tag),
    /// Any tag that is not negative: MPI's any-tag.
    AnyUser,
    /// Any negative tag. It serves to empty a freed communicator.
    AnyInternal,
}

impl Pattern {
    /// Whether a message with this envelope matches.
    #[inline]
    pub fn accepts(&self, envelope: &Envelope) -> bool {
        self.cid.to_remote() == envelope.cid
            && self.source.is_none_or(|source| source == envelope.source)
            && match self.tag {
                TagFilter::Exactly(tag) => tag == envelope.tag,
                TagFilter::AnyUser => envelope.tag.0 >= 0,
                TagFilter::AnyInternal => envelope.tag.0 < 0,
            }
    }
}
