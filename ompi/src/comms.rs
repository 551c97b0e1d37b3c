//! Open MPI's communicators as the layer's.
//!
//! Usually the two are one to one. Fault tolerance ends a communicator's collectives when a
//! member dies and all but its recovery traffic when it is revoked, so there each kind of traffic
//! has a *lane*: a communicator of the layer that can be closed alone.

use std::hash::Hasher;
use std::ops::RangeInclusive;

use siphasher::sip::SipHasher13;
use tagweave_common::{CidTable, LocalCid, Rank, Tag};
use tagweave_pml::{CommSpec, Core, Incoming, Members, RemoteCids};

use crate::bridge::{ANY, Address, Communicator, Group, bridge_member};
use crate::layer::{Layer, layer};

/// The tags of shrink and agree, from `coll_tags.h`. The bridge asserts them.
const RECOVERY_TAGS: RangeInclusive<i32> = -30..=-27;

#[derive(Clone, Copy)]
enum Lane {
    PointToPoint,
    Collective,
    Recovery,
}

const LANES: [Lane; 3] = [Lane::PointToPoint, Lane::Collective, Lane::Recovery];

#[unsafe(no_mangle)]
extern "C" fn tagweave_add_comm(comm: &Communicator) -> bool {
    let layer = layer();
    let peers = members(&comm.remote);
    let everyone = if comm.local.handle == comm.remote.handle {
        peers.clone()
    } else {
        let mut sides = [members(&comm.local), peers.clone()];
        sides.sort_by_key(|side| side.get(Rank(0)));
        sides.iter().flat_map(Members::iter).collect()
    };
    let mut core = layer.pml.lock();
    let added = layer.lanes().iter().try_for_each(|&lane| {
        let cid = layer.lane_cid(comm.index, lane);
        if core.is_revoked(cid) {
            core.del_comm(cid);
        }
        // Some PMIx versions answer with a CID from an earlier group, so the members are asked.
        let (id, cids) = if comm.has_global_index {
            (None, RemoteCids::Known(CidTable::Global(cid.to_remote())))
        } else {
            (Some(lane_id(comm.extended_cid, lane)), RemoteCids::Gather)
        };
        let (rank, peers, everyone) = (Rank(comm.rank), peers.clone(), everyone.clone());
        core.add_comm(CommSpec { cid, id, rank, peers, everyone, cids, guarded: false })
    });
    drop(core);
    if added.is_ok() && !comm.has_global_index {
        // Only blocking calls make such a communicator. A member that went on before its part of
        // the gathering was done would hold up the others' sends.
        for cid in layer.lanes().iter().map(|&lane| layer.lane_cid(comm.index, lane)) {
            let is_known =
                |core: &Core| core.cid_table(cid).is_none_or(|table| table.get(Rank(0)).is_some());
            layer.wait(|core| (is_known(core) || core.is_revoked(cid)).then_some(()));
        }
    }
    added.map_err(|why| layer.complain(why)).is_ok()
}

/// After a failure, messages may still be on their way. A closed lane goes on dropping them,
/// which completes their senders, until the index is used again.
#[unsafe(no_mangle)]
extern "C" fn tagweave_del_comm(comm: u32) {
    let layer = layer();
    let mut core = layer.pml.lock();
    for &lane in layer.lanes() {
        let cid = layer.lane_cid(comm, lane);
        if layer.fault_tolerant { core.close_comm(cid) } else { core.del_comm(cid) }
    }
}

#[unsafe(no_mangle)]
extern "C" fn tagweave_revoke(comm: u32, collectives_only: bool) {
    let layer = layer();
    if layer.fault_tolerant {
        let mut core = layer.pml.lock();
        core.close_comm(layer.lane_cid(comm, Lane::Collective));
        if !collectives_only {
            core.close_comm(layer.lane_cid(comm, Lane::PointToPoint));
        }
    }
}

impl Layer {
    pub(crate) fn most_communicators(&self) -> u32 {
        let cids = self.pml.properties().layout.max_cid().0 + 1;
        (cids / self.lanes().len() as u32).min(i32::MAX as u32)
    }

    /// The CID that carries messages with this address.
    #[inline(always)]
    pub(crate) fn cid(&self, address: &Address) -> LocalCid {
        if !self.fault_tolerant {
            return LocalCid(address.comm);
        }
        let lane = match address.tag {
            ANY.. => Lane::PointToPoint,
            tag if RECOVERY_TAGS.contains(&tag) => Lane::Recovery,
            _ => Lane::Collective,
        };
        self.lane_cid(address.comm, lane)
    }

    #[inline(always)]
    pub(crate) fn incoming(&self, address: &Address) -> Incoming {
        Incoming {
            cid: self.cid(address),
            from: (address.rank != ANY).then_some(Rank(address.rank as u32)),
            tag: (address.tag != ANY).then_some(Tag(address.tag)),
        }
    }

    /// Whether fault tolerance forbids a blocking call to go on waiting for any source.
    #[inline]
    pub(crate) fn forbids_waiting(&self, address: &Address) -> bool {
        self.fault_tolerant
            && address.rank == ANY
            && !RECOVERY_TAGS.contains(&address.tag)
            && crate::bridge::bridge_has_unacknowledged_failure(address.comm)
    }

    #[inline]
    fn lanes(&self) -> &'static [Lane] {
        if self.fault_tolerant { &LANES } else { &LANES[..1] }
    }

    #[inline]
    fn lane_cid(&self, comm: u32, lane: Lane) -> LocalCid {
        LocalCid(comm * self.lanes().len() as u32 + lane as u32)
    }
}

fn members(group: &Group) -> Members {
    // SAFETY: the group lives as long as the call that described it, and has `size` members.
    (0..group.size).map(|rank| unsafe { bridge_member(group.handle, rank) }).collect()
}

fn lane_id([base, sub]: [u64; 2], lane: Lane) -> u64 {
    let mut hasher = SipHasher13::new();
    [base, sub, lane as u64].iter().for_each(|word| hasher.write(&word.to_le_bytes()));
    hasher.finish()
}
