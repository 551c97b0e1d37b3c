//! Takes the members of a communicator in turns, since there may be too many to watch at once.

use tagweave_common::{PeerId, Rank};

use crate::Members;

/// How many members are watched at once.
const AT_ONCE: usize = 16;

#[derive(Default)]
pub(crate) struct Rota {
    watched: Vec<PeerId>,
    next: usize,
}

impl Rota {
    /// The members to watch now, among the `wanted`. One keeps its place while it is `undecided`.
    pub(crate) fn turn(
        &mut self,
        members: &Members,
        wanted: impl Fn(&PeerId) -> bool,
        undecided: impl Fn(&PeerId) -> bool,
    ) -> &[PeerId] {
        self.watched.retain(|peer| wanted(peer) && undecided(peer));
        for _ in 0..members.len() {
            if self.watched.len() == AT_ONCE {
                break;
            }
            self.next %= members.len();
            let member = members.get(Rank(self.next as u32));
            self.watched.extend(member.filter(|peer| wanted(peer) && !self.watched.contains(peer)));
            self.next += 1;
        }
        &self.watched
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn every_member_has_a_turn_while_a_suspect_keeps_its_place() {
        let (members, mut rota) = (Members::range(PeerId::default(), 100), Rota::default());
        let mut seen = BTreeSet::new();
        for _ in 0..7 {
            let watched = rota.turn(&members, |peer| peer.index != 0, |peer| peer.index == 3);
            assert!(watched.len() == AT_ONCE && watched.iter().any(|peer| peer.index == 3));
            seen.extend(watched.iter().map(|peer| peer.index));
        }
        assert!(seen.into_iter().eq(1..100));
    }
}
