//! What can go wrong, said so that the reader knows what to do next.

use std::fmt::Display;

use crate::{PeerId, Rank, Tag};

/// A result whose error is [`Error`] unless another is named.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed.
#[derive(Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A rank is not in the communicator or group.
    #[error("rank {rank} is out of range: there are {size} members, from 0 to {}", size.saturating_sub(1))]
    RankOutOfRange {
        /// The rank given.
        rank: Rank,
        /// The number of members.
        size: usize,
    },
    /// A tag is negative, or does not fit the provider's match bits.
    #[error("tag {tag} is out of range: this provider takes tags from 0 to {max}")]
    TagOutOfRange {
        /// The tag given.
        tag: Tag,
        /// The largest tag.
        max: Tag,
    },
    /// A message was longer than the buffer that received it.
    #[error("a message of {len} bytes from rank {sender} {} does not fit a buffer of {capacity} bytes", purpose(*tag))]
    Truncated {
        /// Who sent it.
        sender: Rank,
        /// Its tag.
        tag: Tag,
        /// Its length in bytes.
        len: usize,
        /// The buffer's length in bytes.
        capacity: usize,
    },
    /// A receive was cancelled before a message matched it.
    #[error("the receive was cancelled")]
    Cancelled,
    /// A process that the operation needs has ended or cannot be reached.
    #[error("rank {rank}{} {how}", job_position(*rank, *peer))]
    PeerLost {
        /// Its rank in the communicator of the operation.
        rank: Rank,
        /// Its name in the job.
        peer: PeerId,
        /// What happened to it.
        how: Box<str>,
    },
    /// A member has revoked the communicator.
    #[error("the communicator has been revoked")]
    Revoked,
    /// There is no CID or rank left in the match bits.
    #[error("{0}")]
    Limit(Box<str>),
    /// An argument makes no sense.
    #[error("{0}")]
    Argument(Box<str>),
    /// A parameter or a parameter file is wrong.
    #[error("{0}")]
    Parameter(Box<str>),
    /// A provider or a library cannot be used here.
    #[error("{0}")]
    Unavailable(Box<str>),
    /// The launcher, the fabric or the operating system failed.
    #[error("{0}")]
    System(Box<str>),
}

impl Error {
    /// An [`Error::Argument`].
    pub fn argument(why: impl Display) -> Self {
        Self::Argument(why.to_string().into())
    }

    /// An [`Error::Unavailable`].
    pub fn unavailable(why: impl Display) -> Self {
        Self::Unavailable(why.to_string().into())
    }

    /// An [`Error::System`] that says what was being done and what went wrong.
    pub fn system(doing: impl Display, cause: impl Display) -> Self {
        Self::System(format!("cannot {doing}: {cause}").into())
    }
}

/// The same text as `Display`, because `main` and `unwrap` print this one.
impl std::fmt::Debug for Error {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        Display::fmt(self, f)
    }
}

fn job_position(rank: Rank, peer: PeerId) -> String {
    if rank.0 == peer.index { String::new() } else { format!(" ({peer} of its job)") }
}

fn purpose(tag: Tag) -> String {
    if tag.0 < 0 { "in a collective".into() } else { format!("with tag {tag}") }
}
