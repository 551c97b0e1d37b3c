//! The communicators, by local CID, and the way from a rank to its process and its CID.

use hashbrown::{HashMap, HashSet};
use tagweave_common::{CidTable, Error, LocalCid, Loss, PeerId, Rank, RemoteCid, Result};

use super::Core;
use super::exchange::{Purpose, Run};
use super::retire::Farewells;
use crate::Members;

/// A communicator as a front end describes it.
#[derive(Clone, Debug)]
pub struct CommSpec {
    /// The CID that this process receives on.
    pub cid: LocalCid,
    /// A name that all members share and that no other communicator has had. It may be left out
    /// if the CIDs are [`RemoteCids::Known`] and the communicator is neither retired nor revoked.
    pub id: Option<u64>,
    /// This process's rank, as receivers see it.
    pub rank: Rank,
    /// The processes that ranks name: the remote group, in an intercommunicator.
    pub peers: Members,
    /// All processes that hold the communicator, in an order that they share. `peers` is one
    /// stretch of it.
    pub everyone: Members,
    /// The CIDs of `peers`.
    pub cids: RemoteCids,
    /// Whether the failure of any member ends collectives and any-source receives. A front end
    /// with rules of its own for that says no.
    pub guarded: bool,
}

/// Where a communicator's remote CIDs come from. Sends wait in order until theirs is known.
#[derive(Clone, Debug)]
pub enum RemoteCids {
    /// The front end has them.
    Known(CidTable),
    /// From the [`Runtime`](crate::Runtime), each on first contact.
    Lookup {
        /// The launcher's name for the group whose construction published them.
        group: u64,
    },
    /// From the members, who all say so. They are gathered in the background.
    Gather,
}

pub(super) struct Comm {
    pub(super) id: Option<u64>,
    pub(super) rank: Rank,
    pub(super) peers: Members,
    pub(super) everyone: Members,
    pub(super) table: CidTable,
    /// The group to look CIDs up in, and the lookups under way.
    lookup: Option<(u64, HashMap<PeerId, Rank>)>,
    pub(super) guarded: bool,
    pub(super) revoked: bool,
    /// Members that have failed, oldest first, and how many of them the program knows of.
    pub(super) failed: Vec<PeerId>,
    pub(super) acknowledged: usize,
    /// The peer for want of which a collective has failed here. The members are out of step from
    /// then on, so no later one may run.
    pub(super) spoilt_by: Option<PeerId>,
    pub(super) farewells: Farewells,
}

#[derive(Default)]
pub(super) struct Comms {
    by_cid: Vec<Option<Box<Comm>>>,
    by_id: HashMap<u64, LocalCid>,
    by_group: HashMap<u64, LocalCid>,
    /// Those that are retired or revoked, and drop whatever comes.
    pub(super) closed: HashSet<LocalCid>,
    /// Those that drop the messages of collectives.
    pub(super) spoilt: HashSet<LocalCid>,
}

impl Comms {
    #[inline]
    pub(super) fn get(&self, cid: LocalCid) -> Option<&Comm> {
        self.by_cid.get(cid.0 as usize)?.as_deref()
    }

    pub(super) fn get_mut(&mut self, cid: LocalCid) -> Option<&mut Comm> {
        self.by_cid.get_mut(cid.0 as usize)?.as_deref_mut()
    }

    pub(super) fn with_id(&mut self, id: u64) -> Option<(LocalCid, &mut Comm)> {
        let cid = *self.by_id.get(&id)?;
        Some((cid, self.get_mut(cid)?))
    }

    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = (LocalCid, &mut Comm)> {
        (0..)
            .zip(&mut self.by_cid)
            .filter_map(|(cid, comm)| Some((LocalCid(cid), comm.as_deref_mut()?)))
    }
}

impl Core {
    /// Starts to serve a communicator. Messages that came ahead of it are waiting.
    pub fn add_comm(&mut self, spec: CommSpec) -> Result<()> {
        let CommSpec { cid, id, rank, peers, everyone, cids, guarded } = spec;
        self.check_limits(cid, peers.len().max(rank.index() + 1))?;
        self.comm_log
            .say(format_args!("CID {cid}: {} members, remote CIDs {cids:?}", everyone.len()));
        let gather = matches!(cids, RemoteCids::Gather).then(|| everyone.clone());
        let (table, lookup) = match cids {
            RemoteCids::Known(table) => (table, None),
            RemoteCids::Gather => (CidTable::unresolved(peers.len()), None),
            RemoteCids::Lookup { group } => {
                self.comms.by_group.insert(group, cid);
                (CidTable::unresolved(peers.len()), Some((group, HashMap::new())))
            }
        };
        let failed = self.losses.failed_among(&everyone);
        let farewells = Farewells::default();
        let comm = Comm {
            id,
            rank,
            peers,
            everyone,
            table,
            lookup,
            guarded,
            revoked: false,
            failed,
            acknowledged: 0,
            spoilt_by: None,
            farewells,
        };
        let slots = &mut self.comms.by_cid;
        slots.resize_with(slots.len().max(cid.0 as usize + 1), || None);
        slots[cid.0 as usize] = Some(Box::new(comm));
        let Some(id) = id else { return Ok(()) };
        self.comms.by_id.insert(id, cid);
        self.replay_control(id);
        gather.map_or(Ok(()), |everyone| {
            self.start_exchange(id, everyone, [cid.0, 0, 0, 0], Purpose::Cids)
        })
    }

    /// Forgets a communicator at once and drops the messages that wait on it. The caller sees to
    /// it that no more come; [`retire_comm`](Self::retire_comm) does that for it.
    pub fn del_comm(&mut self, cid: LocalCid) {
        self.discard_waiting(cid);
        let Some(comm) = self.comms.by_cid.get_mut(cid.0 as usize).and_then(Option::take) else {
            return;
        };
        self.peers.retry_all(&comm.peers);
        self.comms.closed.remove(&cid);
        self.comms.spoilt.remove(&cid);
        if let Some(id) = comm.id {
            self.comms.by_id.remove(&id);
        }
        if let Some((group, _)) = comm.lookup {
            self.comms.by_group.remove(&group);
        }
    }

    /// The CIDs of a communicator's members, as far as they are known.
    pub fn cid_table(&self, cid: LocalCid) -> Option<&CidTable> {
        self.comms.get(cid).map(|comm| &comm.table)
    }

    fn check_limits(&self, cid: LocalCid, size: usize) -> Result<()> {
        let (max_cid, max_rank, name) =
            (self.layout.max_cid(), self.layout.max_rank(), self.provider_name);
        let why = if cid > max_cid {
            format!("CID {cid} is out of range: {name} takes CIDs up to {max_cid}")
        } else if size - 1 > max_rank.index() {
            format!(
                "a communicator of {size} members is too large: {name} takes ranks up to {max_rank}"
            )
        } else if self.comms.get(cid).is_some() {
            format!("CID {cid} is in use")
        } else {
            return Ok(());
        };
        Err(Error::Limit(why.into()))
    }

    /// Asks the launcher for the CID of `rank`, unless that is under way or not its job.
    pub(super) fn look_up_cid(&mut self, cid: LocalCid, rank: Rank, peer: PeerId) {
        if let Some(Comm { lookup: Some((group, asked)), .. }) = self.comms.get_mut(cid)
            && asked.insert(peer, rank).is_none()
        {
            self.counters.cid_lookups += 1;
            self.runtime.request_cid(*group, peer, &self.inbox);
        }
    }

    pub(super) fn take_cid(&mut self, group: u64, peer: PeerId, answer: Result<RemoteCid, String>) {
        let Some(&cid) = self.comms.by_group.get(&group) else { return };
        let Some(Comm { lookup: Some((_, asked)), table, .. }) = self.comms.get_mut(cid) else {
            return;
        };
        let Some(rank) = asked.remove(&peer) else { return };
        match answer {
            Ok(remote) if remote.0 <= self.layout.max_cid().0 => {
                table.resolve(rank, remote);
                self.peers.retry(peer);
                self.comm_log.say(format_args!(
                    "CID {cid}: rank {rank} has CID {remote}, from PMIx group info"
                ));
            }
            Ok(remote) => self
                .lose(peer, Loss::Failed(format!("published CID {remote}, which is out of range"))),
            Err(why) => self.lose(peer, Loss::Failed(why)),
        }
    }

    /// Ends a [`RemoteCids::Gather`].
    pub(super) fn take_gathered_cids(&mut self, id: u64, gathered: Result<Vec<Run>>) {
        let Some((cid, comm)) = self.comms.with_id(id) else { return };
        let Ok(runs) = gathered else {
            // No send could ever leave, and none may wait for ever.
            return self.close_comm(cid);
        };
        let start = comm
            .peers
            .get(Rank(0))
            .and_then(|first| comm.everyone.rank_of(first))
            .unwrap_or_default();
        comm.table = Run::cid_table(&runs, start.index(), comm.peers.len());
        self.peers.retry_all(&comm.peers);
        self.comm_log.say(format_args!("CID {cid}: gathered {:?}", comm.table));
    }
}
