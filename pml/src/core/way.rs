//! From a communicator, a rank and a tag to what the provider needs, for sends and receives alike.

use tagweave_common::{Error, LocalCid, PeerId, Rank, Tag};

use super::Core;
use super::comms::Comm;

/// An address that has been checked. What was left open stays `None`.
pub(super) struct Way<'a> {
    pub(super) comm: &'a Comm,
    pub(super) peer: Option<PeerId>,
    /// Folded to the provider's layout.
    pub(super) tag: Option<Tag>,
}

/// Why an operation cannot start. Making an [`Error`] of it is kept off the path that succeeds.
#[derive(Clone, Copy)]
pub(super) enum Bar {
    Communicator,
    Rank(Rank),
    Tag(Tag),
    Closed,
}

impl Core {
    #[inline(always)]
    pub(super) fn way(
        &self,
        cid: LocalCid,
        rank: Option<Rank>,
        tag: Option<Tag>,
    ) -> Result<Way<'_>, Bar> {
        let comm = self.comms.get(cid).ok_or(Bar::Communicator)?;
        let peer = rank.map(|rank| comm.peers.get(rank).ok_or(Bar::Rank(rank))).transpose()?;
        let tag = match tag {
            // One comparison tells a program's own tag, which is used as it is.
            Some(tag) if tag.0 as u32 > self.max_tag.0 as u32 => {
                if tag.0 >= 0 {
                    return Err(Bar::Tag(tag));
                }
                if comm.spoilt_by.is_some() {
                    return Err(Bar::Closed);
                }
                Some(self.layout.fold(tag))
            }
            tag => tag,
        };
        if comm.revoked { Err(Bar::Closed) } else { Ok(Way { comm, peer, tag }) }
    }

    #[cold]
    #[inline(never)]
    pub(super) fn explain_bar(&mut self, cid: LocalCid, bar: Bar) -> Box<Error> {
        let size = self.comms.get(cid).map_or(0, |comm| comm.peers.len());
        Box::new(match bar {
            Bar::Communicator => Error::argument(format_args!("no communicator has CID {cid}")),
            Bar::Rank(rank) => Error::RankOutOfRange { rank, size },
            Bar::Tag(tag) => Error::TagOutOfRange { tag, max: self.max_tag },
            Bar::Closed => self.closed_error(cid),
        })
    }
}
