//! Builds a version's communicators from its plan. That is local, so no death can stop it halfway.

use tagweave_common::{Capabilities, Error, LocalCid, Loss, Result};
use tagweave_pml::{Members, Run};

use super::plan::{Contact, Plan, Seat};
use crate::communicator::{Agreement, Sides, hash};
use crate::{Communicator, Session};

impl Session {
    /// Sets two CIDs aside. Whichever a plan does not use goes back through [`build`](Self::build).
    pub(super) fn reserve_seat(&self) -> Result<Seat> {
        let process = &self.0.process;
        if !process.pml.properties().capabilities.contains(Capabilities::EXTENDED_CID) {
            let provider = self.provider();
            let why = format!("a versioned set needs EXTENDED_CID, which {provider} lacks");
            return Err(Error::unavailable(why));
        }
        let mut core = process.pml.lock();
        let cids = [(); 2].map(|()| core.allocate_cid(LocalCid(0)));
        let [Some(LocalCid(bubble_cid)), Some(LocalCid(visit_cid))] = cids else {
            cids.into_iter().flatten().for_each(|cid| core.release_cid(cid));
            return Err(core.out_of_cids("this process"));
        };
        drop(core);
        let contact = Contact {
            card: process.card.clone(),
            node: process.placement.node,
            address: process.launcher.elastic_client().ok().map(|client| client.address()),
        };
        Ok(Seat { peer: process.placement.me, bubble_cid, visit_cid, contact: Some(contact) })
    }

    /// Gives up a seat that others may have been told of, and may yet send to.
    pub(super) fn abandon_seat(&self, seat: &Seat) {
        let mut core = self.0.process.pml.lock();
        core.abandon_cid(LocalCid(seat.bubble_cid));
        core.abandon_cid(LocalCid(seat.visit_cid));
    }

    /// Makes the processes of a plan reachable. Returns the bubble if `own` is a member's seat,
    /// and the intercommunicator if there are visitors.
    pub(super) fn build(&self, plan: &Plan, own: &Seat) -> Result<[Option<Communicator>; 2]> {
        let process = &self.0.process;
        let mut core = process.pml.lock();
        for Seat { peer, contact, .. } in plan.seats.iter().chain(&plan.visitors) {
            match contact {
                Some(Contact { card, node, .. }) => {
                    core.meet(*peer, card.clone(), *node == process.placement.node);
                }
                None => core.lose(*peer, Loss::Failed("died during a move".into())),
            }
        }
        drop(core);

        let group = |seats: &[Seat]| seats.iter().map(|seat| seat.peer).collect::<Members>();
        let (members, visitors) = (group(&plan.seats), group(&plan.visitors));
        let is_member = members.rank_of(own.peer).is_some();
        let make = |name: &str, sides: Option<Sides>, cid: fn(&Seat) -> u32| {
            let Some(sides) = sides else {
                process.pml.lock().release_cid(LocalCid(cid(own)));
                return Ok(None);
            };
            let seats = plan.seats.iter().chain(&plan.visitors).take(sides.everyone.len());
            let runs = seats.map(|seat| Run { word: [cid(seat), 0, 0, 0], count: 1 }).collect();
            let id = hash((plan.lineage, plan.number, name));
            self.establish(sides, Agreement { cid: LocalCid(cid(own)), id, runs, group: None })
                .map(Some)
        };
        let bubble = is_member.then(|| Sides::one(members.clone()));
        let visit = (!visitors.is_empty()).then(|| {
            let everyone = members.iter().chain(visitors.iter()).collect();
            let (local, remote) = if is_member { (members, visitors) } else { (visitors, members) };
            Sides { local, remote: Some(remote), everyone }
        });
        Ok([
            make("bubble", bubble, |seat| seat.bubble_cid)?,
            make("visit", visit, |seat| seat.visit_cid)?,
        ])
    }
}
