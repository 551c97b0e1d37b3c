//! An ordered set of processes, which costs nothing per member when it is a range of one job.

use std::sync::Arc;

use tagweave_common::{PeerId, Rank};

/// The processes of a group, by rank. Clones share their storage.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Members(Repr);

/// A range is never stored as a list, so that equal sets compare and hash alike.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Repr {
    Range { first: PeerId, len: u32 },
    List(Arc<[PeerId]>),
}

impl Members {
    /// `len` processes of one job, from `first` on.
    pub fn range(first: PeerId, len: u32) -> Self {
        Self(Repr::Range { first: if len == 0 { PeerId::default() } else { first }, len })
    }

    /// How many there are.
    #[inline]
    pub fn len(&self) -> usize {
        match &self.0 {
            Repr::Range { len, .. } => *len as usize,
            Repr::List(peers) => peers.len(),
        }
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The process at `rank`.
    #[inline]
    pub fn get(&self, rank: Rank) -> Option<PeerId> {
        match &self.0 {
            Repr::Range { first, len } => {
                (rank.0 < *len).then(|| PeerId { index: first.index + rank.0, ..*first })
            }
            Repr::List(peers) => peers.get(rank.index()).copied(),
        }
    }

    /// The rank of `peer`. It searches, unless the members are a range.
    pub fn rank_of(&self, peer: PeerId) -> Option<Rank> {
        match &self.0 {
            Repr::Range { first, len } => {
                let offset = peer.index.checked_sub(first.index)?;
                (peer.job == first.job && offset < *len).then_some(Rank(offset))
            }
            Repr::List(peers) => {
                peers.iter().position(|member| *member == peer).map(|rank| Rank(rank as u32))
            }
        }
    }

    /// Every process, in rank order.
    pub fn iter(&self) -> impl Iterator<Item = PeerId> + '_ {
        (0..self.len() as u32).filter_map(|rank| self.get(Rank(rank)))
    }
}

impl FromIterator<PeerId> for Members {
    fn from_iter<I: IntoIterator<Item = PeerId>>(peers: I) -> Self {
        let mut peers = peers.into_iter();
        let Some(first) = peers.next() else { return Self::range(PeerId::default(), 0) };
        let mut len = 1;
        while let Some(peer) = peers.next() {
            if peer.job != first.job || Some(peer.index) != first.index.checked_add(len) {
                let list = Self::range(first, len).iter().chain([peer]).chain(peers).collect();
                return Self(Repr::List(list));
            }
            len += 1;
        }
        Self::range(first, len)
    }
}
