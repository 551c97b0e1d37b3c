//! How the members of one version agree on the next, whichever of them die meanwhile.
//!
//! In the *roll call* each tells all others whether it stays, and drafts a plan from what it hears.
//! Drafts differ if a member dies halfway through its letters. So those who stay then take *turns*
//! in rank order: each adopts the plan of every turn that it hears, and in its own turn sends the
//! plan that it holds to all others. A letter is awaited until it comes or its sender is dead.
//!
//! Take the lowest member that gets to the end. It lived through every later turn, so whoever
//! took one had adopted its plan, and sent that same plan on. All who get to the end thus hold it.

use serde::de::DeserializeOwned;
use tagweave_common::{PeerId, Result};
use tagweave_pml::{Core, Pml};

use super::plan::{Answer, Plan};
use super::{decode, encode};
use crate::communicator::hash;

/// The move away from one version, as one member takes part in it.
pub(super) struct Move<'a> {
    pub me: PeerId,
    pub from: &'a Plan,
}

impl Move<'_> {
    /// From now on, a member that exits without answering the roll call has failed.
    pub fn expect(&self, core: &mut Core) {
        core.require_letters(self.key("roll call"), self.from.members().collect());
    }

    /// Answers the roll call with a farewell, which is all that a member that leaves has to do.
    pub fn leave(&self, pml: &Pml) {
        self.announce(pml, &Answer::Leaving);
        Self::conclude(pml, self.key("roll call"));
    }

    /// Whether another member has answered the roll call.
    pub fn has_begun(&self, core: &mut Core) -> bool {
        core.has_letters(self.key("roll call"))
    }

    fn announce(&self, pml: &Pml, answer: &Answer) {
        self.send(pml, self.key("roll call"), self.from.members(), &encode(answer));
    }

    /// Takes part to the end. Returns the plan, and the answers that this member has heard.
    pub fn agree(&self, pml: &Pml, own: Answer) -> Result<(Plan, Vec<Option<Answer>>)> {
        let (roll_call, turns) = (self.key("roll call"), self.key("turns"));
        self.announce(pml, &own);
        let members: Vec<_> = self.from.members().collect();
        let hear = |&peer| {
            if peer == self.me {
                Ok(Some(own.clone()))
            } else {
                Self::hear(pml, roll_call, peer, &members)
            }
        };
        let answers = members.iter().map(hear).collect::<Result<Vec<_>>>()?;

        let staying = answers.iter().filter_map(|answer| match answer {
            Some(Answer::Staying { seat, .. }) => Some(seat.peer),
            _ => None,
        });
        let staying: Vec<_> = staying.collect();
        let mut plan = self.from.next(&answers);
        for &peer in &staying {
            if peer == self.me {
                self.send(pml, turns, staying.iter().copied(), &encode(&plan));
            } else if let Some(theirs) = Self::hear(pml, turns, peer, &staying)? {
                plan = theirs;
            }
        }
        pml.lock().discard_letters(roll_call);
        Self::conclude(pml, turns);
        Ok((plan, answers))
    }

    /// The caller may go and compute next, so its own letters must have left first.
    fn conclude(pml: &Pml, key: u64) {
        pml.wait(|core| (!core.is_sending_letter(key)).then_some(()));
        pml.lock().discard_letters(key);
    }

    fn key(&self, phase: &str) -> u64 {
        hash((self.from.lineage, self.from.number, phase))
    }

    fn send(&self, pml: &Pml, key: u64, to: impl Iterator<Item = PeerId>, bytes: &[u8]) {
        let mut core = pml.lock();
        to.filter(|peer| *peer != self.me).for_each(|peer| core.send_letter(key, peer, bytes));
    }

    /// The letter of `from`, unless it is dead. All of `watched` are looked at meanwhile, so that
    /// several deaths take no longer to find than one.
    fn hear<T: DeserializeOwned>(
        pml: &Pml,
        key: u64,
        from: PeerId,
        watched: &[PeerId],
    ) -> Result<Option<T>> {
        let letter = pml.wait(|core| {
            core.poll_letter(key, from).or_else(|| {
                core.keep_an_eye_on(watched.iter().copied());
                None
            })
        });
        if letter.is_none() {
            // It may be alive and wait for this member, while the others wait for it.
            pml.lock().denounce(from, &watched.iter().copied().collect());
        }
        letter.map(|bytes| decode(&bytes)).transpose()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;
    use std::time::{Duration, Instant};

    use tagweave_common::{Loss, Rank};

    #[test]
    fn the_others_move_on_when_only_one_has_lost_a_living_member() {
        let moved = Barrier::new(2);
        let sizes = crate::Session::builder().set("pml", "shm").local(3, |session| {
            let mut set = session.join("set")?;
            let bubble = set.advance()?;
            let (rank, second) = (bubble.rank(), bubble.group().members().nth(1).unwrap());
            // The first to move may cut it off, but only after all have entered it.
            let _ = bubble.barrier();
            if rank == Rank(0) {
                // Its answer to the roll call comes first.
                let pml = &session.0.process.pml;
                pml.wait_until(Some(Instant::now() + Duration::from_millis(300)), |_| None::<()>);
                pml.lock().lose(second, Loss::Failed("is out of reach".into()));
            }
            let size = set.advance().map(|bubble| bubble.size());
            if rank != Rank(1) {
                moved.wait();
            }
            Ok(size.ok())
        });
        let sizes = sizes.unwrap();
        assert_eq!([sizes[0], sizes[2]], [Some(2); 2]);
    }
}
