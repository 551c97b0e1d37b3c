//! Hands out local CIDs, and takes one back only when no message can come for it any more.
//!
//! A process that frees a communicator tells every member so, behind all that it has sent. The
//! CID is retired until each member has said that or is lost. Farewells go out in batches, so a
//! program that frees only a few communicators sends none.

use std::collections::BTreeSet;

use hashbrown::{HashMap, HashSet};
use tagweave_common::{Error, LocalCid, Parameters, PeerId, Properties, TagFilter};

use super::Core;
use super::control::{Control, ENTRIES_PER_MESSAGE};
use super::operations::Doom;
use crate::Members;
use crate::parameters::MAX_CID;

pub(super) struct CidPool {
    /// Free CIDs below `unused`, from which on all are free.
    free: BTreeSet<u32>,
    unused: u32,
    count: u32,
    limiting_parameter: Option<&'static str>,
    /// The ids of freed communicators whose members have not been told.
    unannounced: HashMap<Members, Vec<u64>>,
    unannounced_cids: HashSet<LocalCid>,
}

/// Who has left a communicator.
#[derive(Default)]
pub(super) struct Farewells {
    from: HashSet<PeerId>,
    /// Whether this process has freed it.
    retired: bool,
}

impl CidPool {
    pub(super) fn new(properties: &Properties, parameters: &Parameters) -> Self {
        let (fitting, allowed) =
            (properties.layout.max_cid().0 + 1, parameters.get(&MAX_CID) as u32);
        Self {
            free: BTreeSet::new(),
            unused: 0,
            count: fitting.min(allowed),
            limiting_parameter: if allowed < fitting {
                Some(MAX_CID.spec.name)
            } else {
                properties.layout_parameter
            },
            unannounced: HashMap::new(),
            unannounced_cids: HashSet::new(),
        }
    }
}

impl Core {
    /// Takes the lowest free CID that is not below `least`.
    pub fn allocate_cid(&mut self, least: LocalCid) -> Option<LocalCid> {
        let pool = &mut self.cids;
        let cid = pool.free.range(least.0..).next().copied().unwrap_or(pool.unused.max(least.0));
        if cid >= pool.count {
            return None;
        }
        if !pool.free.remove(&cid) {
            pool.free.extend(pool.unused..cid);
            pool.unused = cid + 1;
        }
        self.comm_log.say(format_args!("CID {cid}: allocated"));
        Some(LocalCid(cid))
    }

    /// Gives back a CID that no process will send to.
    pub fn release_cid(&mut self, cid: LocalCid) {
        self.comm_log.say(format_args!("CID {cid}: free again"));
        self.cids.free.insert(cid.0);
    }

    /// The error for a creation in which the member `who` had no CID left.
    pub fn out_of_cids(&self, who: impl std::fmt::Display) -> Error {
        let remedy = self
            .cids
            .limiting_parameter
            .map(|name| format!(", or allow more with `{name}`"))
            .unwrap_or_default();
        let why = format!(
            "too many communicators: {who} has used all {} CIDs; free some on all their members{remedy}",
            self.cids.count
        );
        Error::Limit(why.into())
    }

    /// Frees a communicator whose CID came from [`allocate_cid`](Self::allocate_cid). It never waits.
    pub fn retire_comm(&mut self, cid: LocalCid) {
        let Some(comm) = self.comms.get_mut(cid) else { return };
        comm.farewells.retired = true;
        self.cids.unannounced.entry(comm.everyone.clone()).or_default().extend(comm.id);
        self.cids.unannounced_cids.insert(cid);
        self.comms.closed.insert(cid);
        self.comm_log.say(format_args!("CID {cid}: retired"));
        if self.cids.unannounced_cids.len() >= ENTRIES_PER_MESSAGE {
            self.announce_retired();
        }
    }

    /// Sends the farewells that are being saved up.
    pub fn announce_retired(&mut self) {
        // A request that its owner has leaked must not match on the CID's next communicator.
        let cids = std::mem::take(&mut self.cids.unannounced_cids);
        for id in self.pending_where(|operation| cids.contains(&operation.cid)) {
            self.condemn(id, Doom::Revoked);
        }
        for (members, ids) in std::mem::take(&mut self.cids.unannounced) {
            let farewell = Control::Freed(ids);
            members.iter().for_each(|member| self.send_control(member, &farewell));
        }
    }

    pub(super) fn note_farewell(&mut self, id: u64, from: PeerId) {
        match self.comms.with_id(id) {
            Some((cid, comm)) => {
                comm.farewells.from.insert(from);
                self.release_if_deserted(cid);
            }
            // A lost peer was not waited for, so its farewell may come after the end.
            None if self.losses.is_lost(from) => {}
            None => self.control.hold(id, from, Control::Freed(vec![id])),
        }
    }

    /// Drops what has come for retired and revoked communicators, which completes its senders.
    pub(super) fn empty_closed_comms(&mut self) {
        for cid in self.comms.closed.iter().copied().collect::<Vec<_>>() {
            self.discard_waiting(cid);
            self.release_if_deserted(cid);
        }
        for cid in self.comms.spoilt.iter().copied().collect::<Vec<_>>() {
            self.discard_matching(cid, TagFilter::AnyInternal);
        }
    }

    fn release_if_deserted(&mut self, cid: LocalCid) {
        let Some(comm) = self.comms.get(cid).filter(|comm| comm.farewells.retired) else { return };
        let left = &comm.farewells.from;
        let is_gone = |member| left.contains(&member) || self.losses.is_drained(member);
        if left.len() + self.losses.count() >= comm.everyone.len()
            && comm.everyone.iter().all(is_gone)
        {
            self.del_comm(cid);
            self.release_cid(cid);
        }
    }
}
