//! The CID under which each member of a communicator receives.

use crate::{Rank, RemoteCid};

/// The remote CIDs of one communicator.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum CidTable {
    /// Every member holds this CID, so nothing is stored per member.
    Global(RemoteCid),
    /// Each member chose its own. `None` is one that has not been looked up yet.
    Extended(Box<[Option<RemoteCid>]>),
}

impl CidTable {
    /// A table for `members` whose CIDs are all still to be looked up.
    pub fn unresolved(members: usize) -> Self {
        Self::Extended(vec![None; members].into())
    }

    /// The table for runs of members, in rank order, that share a CID.
    pub fn from_runs(runs: &[(RemoteCid, usize)]) -> Self {
        match runs {
            [(first, _), rest @ ..] if rest.iter().all(|(cid, _)| cid == first) => {
                Self::Global(*first)
            }
            _ => Self::Extended(
                runs.iter()
                    .flat_map(|&(cid, count)| std::iter::repeat_n(Some(cid), count))
                    .collect(),
            ),
        }
    }

    /// The CID of `rank`, if it is known.
    #[inline]
    pub fn get(&self, rank: Rank) -> Option<RemoteCid> {
        match self {
            Self::Global(cid) => Some(*cid),
            Self::Extended(cids) => *cids.get(rank.index())?,
        }
    }

    /// Records the answer to a lookup.
    pub fn resolve(&mut self, rank: Rank, cid: RemoteCid) {
        if let Self::Extended(cids) = self {
            cids[rank.index()] = Some(cid);
        }
    }
}
