//! What the members say in a move, and the version that follows from it. No I/O.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use tagweave_common::PeerId;
use tagweave_pmix::Address;

/// A process, and the CIDs that it has set aside for the next version.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Seat {
    pub peer: PeerId,
    pub bubble_cid: u32,
    /// For the intercommunicator with visitors, should the version have any.
    pub visit_cid: u32,
    /// How to reach it. Plans leave this out for the old members, who know each other.
    pub contact: Option<Contact>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Contact {
    pub card: Vec<u8>,
    pub node: u32,
    pub address: Option<Address>,
}

/// A request to be let in: by one newcomer, or by a party of visitors.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Knock {
    pub ticket: Ticket,
    pub visiting: bool,
    pub party: Vec<Seat>,
}

/// Tells a knock from all others. A process has one open at a time, with rising serial numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Ticket {
    pub owner: PeerId,
    pub serial: u32,
}

/// The last knock of each living process that has been let in. Knocks are repeated, and one that
/// was answered twice would name CIDs that serve something else by then.
pub(super) type Served = BTreeMap<PeerId, u32>;

/// A member's answer to the roll call.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) enum Answer {
    Staying {
        seat: Seat,
        knocks: Vec<Knock>,
        /// The members and former guests that it has lost.
        lost: Vec<PeerId>,
    },
    Leaving,
}

/// All that a process needs to build a version by itself.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Plan {
    /// Tells this set from any other of its name.
    pub lineage: u64,
    pub number: u64,
    /// Those who stayed, in their old order, and then the newcomers.
    pub seats: Vec<Seat>,
    pub visitors: Vec<Seat>,
    pub previous: Vec<PeerId>,
    pub left: Vec<PeerId>,
    pub served: Served,
}

impl Ticket {
    pub fn is_served(self, served: &Served) -> bool {
        served.get(&self.owner).is_some_and(|last| self.serial <= *last)
    }
}

impl Plan {
    /// The state before the first version. Nothing is built from it, so it has no CIDs.
    pub fn of_founders(lineage: u64, founders: impl Iterator<Item = PeerId>) -> Self {
        let seat = |peer| Seat { peer, bubble_cid: 0, visit_cid: 0, contact: None };
        Self { lineage, seats: founders.map(seat).collect(), ..Self::default() }
    }

    pub fn members(&self) -> impl Iterator<Item = PeerId> + '_ {
        self.seats.iter().map(|seat| seat.peer)
    }

    /// The members of the previous version that are gone without a word.
    pub fn died(&self) -> Vec<PeerId> {
        let known: BTreeSet<_> = self.members().chain(self.left.iter().copied()).collect();
        self.previous.iter().copied().filter(|peer| !known.contains(peer)).collect()
    }

    /// The newcomers and visitors that this version lets in.
    pub fn arrivals(&self) -> impl Iterator<Item = &Seat> {
        let old: BTreeSet<_> = self.previous.iter().collect();
        self.seats.iter().filter(move |seat| !old.contains(&seat.peer)).chain(&self.visitors)
    }

    /// Fills in how to reach the old members, which those who are let in need to know. A member
    /// whose answer is missing has died since the plan was drafted.
    pub fn add_contacts(&mut self, answers: Vec<Option<Answer>>) {
        let contacts = answers.into_iter().filter_map(|answer| match answer? {
            Answer::Staying { seat, .. } => Some((seat.peer, seat.contact?)),
            Answer::Leaving => None,
        });
        let mut contacts: BTreeMap<_, _> = contacts.collect();
        for seat in self.seats.iter_mut().filter(|seat| seat.contact.is_none()) {
            seat.contact = contacts.remove(&seat.peer);
        }
    }

    /// The version after this one, given each member's answer by rank, or `None` from the dead.
    pub fn next(&self, answers: &[Option<Answer>]) -> Self {
        let mut next = Self {
            lineage: self.lineage,
            number: self.number + 1,
            previous: self.members().collect(),
            served: self.served.clone(),
            ..Self::default()
        };
        let (mut waiting, mut gone) = (BTreeMap::new(), BTreeSet::<PeerId>::new());
        for (peer, answer) in self.members().zip(answers) {
            match answer {
                Some(Answer::Staying { seat, knocks, lost }) => {
                    next.seats.push(Seat { contact: None, ..*seat });
                    waiting.extend(knocks.iter().map(|knock| (knock.ticket, knock)));
                    gone.extend(lost);
                }
                Some(Answer::Leaving) => next.left.push(peer),
                None => {}
            }
        }
        // A member that one other cannot reach is of no use to the rest, even if it lives.
        next.seats.retain(|seat| !gone.contains(&seat.peer));
        next.served.retain(|peer, _| !gone.contains(peer));
        for Knock { ticket, visiting, party } in waiting.into_values() {
            // Members set one CID aside for visitors, so a second party waits for the next move.
            let must_wait = *visiting && !next.visitors.is_empty();
            if must_wait || ticket.is_served(&next.served) || gone.contains(&ticket.owner) {
                continue;
            }
            next.served.insert(ticket.owner, ticket.serial);
            if *visiting { &mut next.visitors } else { &mut next.seats }.extend_from_slice(party);
        }
        next
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn peer(index: u32) -> PeerId {
        PeerId { job: 1, index }
    }

    fn seat(index: u32) -> Seat {
        Seat { peer: peer(index), bubble_cid: index, visit_cid: index + 100, contact: None }
    }

    fn knock(index: u32, visiting: bool) -> Knock {
        let ticket = Ticket { owner: peer(index), serial: 0 };
        Knock { ticket, visiting, party: vec![seat(index)] }
    }

    fn staying(index: u32, knocks: &[Knock], lost: &[u32]) -> Option<Answer> {
        let lost = lost.iter().copied().map(peer).collect();
        Some(Answer::Staying { seat: seat(index), knocks: knocks.into(), lost })
    }

    #[test]
    fn a_member_that_answered_is_dead_all_the_same_if_another_has_lost_it() {
        let next = Plan::of_founders(0, (0..5).map(peer)).next(&[
            None,
            staying(1, &[], &[]),
            Some(Answer::Leaving),
            staying(3, &[knock(9, false)], &[1, 2]),
            staying(4, &[knock(9, false)], &[]),
        ]);
        assert_eq!(next.seats, [seat(3), seat(4), seat(9)]);
        assert_eq!((next.died(), next.left), (vec![peer(0), peer(1)], vec![peer(2)]));
    }

    #[test]
    fn repeated_knocks_are_served_once_and_visitors_in_turn() {
        let answers = [staying(0, &[knock(7, true), knock(8, true)], &[])];
        let first = Plan::of_founders(0, [peer(0)].into_iter()).next(&answers);
        let second = first.next(&answers);
        assert_eq!([&first.visitors[..], &second.visitors], [[seat(7)], [seat(8)]]);
        assert_eq!(second.next(&answers).visitors, []);
    }
}
