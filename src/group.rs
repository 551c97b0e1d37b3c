//! Ordered sets of processes.

use std::collections::HashSet;

use tagweave_common::{Error, PeerId, Rank, Result};
use tagweave_pml::Members;

/// An ordered set of processes, from which communicators are made. All its methods are local.
///
/// ```
/// tagweave::local(4, |session| {
///     let world = session.group("mpi://WORLD")?;
///     let even = world.filter(|rank| rank.0 % 2 == 0);
///     assert_eq!(even.size(), 2);
///     assert_eq!(world.difference(&even).union(&even).size(), 4);
///     Ok(())
/// })?;
/// # Ok::<(), tagweave::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Group {
    pub(crate) members: Members,
    pub(crate) me: PeerId,
}

impl Group {
    /// The number of members.
    pub fn size(&self) -> usize {
        self.members.len()
    }

    /// This process's rank, if it is a member.
    pub fn rank(&self) -> Option<Rank> {
        self.members.rank_of(self.me)
    }

    /// The members' names, in rank order.
    pub fn members(&self) -> impl Iterator<Item = PeerId> + '_ {
        self.members.iter()
    }

    /// The rank in `other` of the member that has `rank` here.
    pub fn translate(&self, rank: Rank, other: &Group) -> Option<Rank> {
        other.members.rank_of(self.members.get(rank)?)
    }

    /// The members at `ranks`, in that order.
    pub fn include(&self, ranks: impl IntoIterator<Item = Rank>) -> Result<Group> {
        let mut seen = HashSet::new();
        let members = ranks.into_iter().map(|rank| {
            let peer =
                self.members.get(rank).ok_or(Error::RankOutOfRange { rank, size: self.size() })?;
            if seen.insert(rank) {
                Ok(peer)
            } else {
                Err(Error::argument(format_args!("rank {rank} is listed twice")))
            }
        });
        Ok(Group { members: members.collect::<Result<_>>()?, me: self.me })
    }

    /// All members but those at `ranks`.
    pub fn exclude(&self, ranks: impl IntoIterator<Item = Rank>) -> Result<Group> {
        Ok(self.difference(&self.include(ranks)?))
    }

    /// The members whose ranks `keep` accepts.
    pub fn filter(&self, mut keep: impl FnMut(Rank) -> bool) -> Group {
        self.with(
            (0..).zip(self.members()).filter(|(rank, _)| keep(Rank(*rank))).map(|(_, peer)| peer),
        )
    }

    /// These members, followed by those of `other` that are not among them.
    pub fn union(&self, other: &Group) -> Group {
        self.with(self.members().chain(other.difference(self).members()))
    }

    /// The members that are in `other` too.
    pub fn intersection(&self, other: &Group) -> Group {
        self.sift(other, true)
    }

    /// The members that are not in `other`.
    pub fn difference(&self, other: &Group) -> Group {
        self.sift(other, false)
    }

    fn sift(&self, other: &Group, shared: bool) -> Group {
        let theirs: HashSet<PeerId> = other.members().collect();
        self.with(self.members().filter(|peer| theirs.contains(peer) == shared))
    }

    pub(crate) fn with(&self, members: impl Iterator<Item = PeerId>) -> Group {
        Group { members: members.collect(), me: self.me }
    }
}
