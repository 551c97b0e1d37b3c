//! A version as programs see it.

use tagweave_common::PeerId;

use super::plan::Plan;
use crate::Group;

/// Who is in one version of an [`ElasticSet`](crate::ElasticSet), and how that came about.
/// It is the same in all members.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Version {
    /// It counts from 1. Before a process's first move it is 0, and all groups are empty.
    pub number: u64,
    /// The members by rank: first those who stayed, in their old order, and then those who joined.
    pub members: Group,
    /// The members of the version before, by the ranks that they had.
    pub previous: Group,
    /// Those who are in both. In the first version there are none.
    pub stayed: Group,
    /// Those who are new.
    pub joined: Group,
    /// Those who said that they were going.
    pub left: Group,
    /// Those who went without a word.
    pub died: Group,
}

impl Version {
    pub(super) fn of(plan: &Plan, me: PeerId) -> Self {
        let group = |peers: &[PeerId]| Group { members: peers.iter().copied().collect(), me };
        let members = Group { members: plan.members().collect(), me };
        let previous = group(if plan.number > 1 { &plan.previous } else { &[] });
        Self {
            number: plan.number,
            stayed: members.intersection(&previous),
            joined: members.difference(&previous),
            left: group(&plan.left),
            died: group(&plan.died()),
            members,
            previous,
        }
    }
}
