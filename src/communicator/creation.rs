//! The calls that make communicators.

use std::sync::atomic::AtomicU64;

use tagweave_common::{Error, PeerId, Rank, Result};
use tagweave_pml::{CommSpec, Members, RemoteCids, Run};

use super::agreement::{Agreement, CidExchange, Proposal, hash};
use crate::{Communicator, Group, Session};

/// The colour of a member that joins no part of a split.
const NO_COLOUR: u32 = u32::MAX;

/// Who is in a new communicator.
pub(crate) struct Sides {
    pub(crate) local: Members,
    pub(crate) remote: Option<Members>,
    pub(crate) everyone: Members,
}

impl Sides {
    /// Those of a communicator with one group.
    pub(crate) fn one(members: Members) -> Self {
        Self { local: members.clone(), remote: None, everyone: members }
    }
}

impl Session {
    /// Makes a communicator of `group`. Its members, and no others, call this with one `tag`.
    /// Creations over one group that run at the same time need different tags.
    ///
    /// ```
    /// use tagweave::Rank;
    ///
    /// tagweave::local(3, |session| {
    ///     let pair = session.group("mpi://WORLD")?.include([Rank(2), Rank(0)])?;
    ///     if let Some(rank) = pair.rank() {
    ///         let communicator = session.create_from_group(&pair, "org.example.pair")?;
    ///         assert_eq!((communicator.rank(), communicator.size()), (rank, 2));
    ///     }
    ///     Ok(())
    /// })?;
    /// # Ok::<(), tagweave::Error>(())
    /// ```
    pub fn create_from_group(&self, group: &Group, tag: &str) -> Result<Communicator> {
        self.create(Sides::one(group.members.clone()), tag)
    }

    /// Makes an intercommunicator between `local`, which holds this process, and `remote`. The
    /// members of both call this with one `tag`, each naming its own group first.
    pub fn create_intercommunicator(
        &self,
        local: &Group,
        remote: &Group,
        tag: &str,
    ) -> Result<Communicator> {
        if remote.size() == 0 || local.intersection(remote).size() != 0 {
            return Err(self.report(Error::argument(
                "an intercommunicator needs two groups with no member in common",
            )));
        }
        let (first, second) = if local.members().next() < remote.members().next() {
            (local, remote)
        } else {
            (remote, local)
        };
        let everyone = first.members().chain(second.members()).collect();
        self.create(
            Sides { local: local.members.clone(), remote: Some(remote.members.clone()), everyone },
            tag,
        )
    }

    fn create(&self, sides: Sides, tag: &str) -> Result<Communicator> {
        let (process, everyone) = (&*self.0.process, &sides.everyone);
        let proposal =
            Proposal { process, key: hash((everyone, tag)), everyone, parent: None, extra: [0; 2] };
        let agreement = self.own_rank(&sides.local).and_then(|_| proposal.agree());
        agreement
            .and_then(|agreement| self.establish(sides, agreement))
            .map_err(|error| self.report(error))
    }

    fn own_rank(&self, members: &Members) -> Result<Rank> {
        members
            .rank_of(self.0.process.placement.me)
            .ok_or_else(|| Error::argument("this process is not in the group"))
    }

    pub(crate) fn establish(
        &self,
        Sides { local, remote, everyone }: Sides,
        agreement: Agreement,
    ) -> Result<Communicator> {
        let Agreement { cid, id, runs, group } = agreement;
        let process = self.0.process.clone();
        let rank = self.own_rank(&local)?;
        let peers = remote.clone().unwrap_or_else(|| local.clone());
        let start = if everyone.get(Rank(0)) == peers.get(Rank(0)) { 0 } else { local.len() };
        let (cids, cid_exchange) = match group {
            Some(group) => (RemoteCids::Lookup { group }, CidExchange::Pmix),
            None => {
                (RemoteCids::Known(Run::cid_table(&runs, start, peers.len())), CidExchange::Fabric)
            }
        };
        process.pml.lock().add_comm(CommSpec {
            cid,
            id: Some(id),
            rank,
            peers,
            everyone: everyone.clone(),
            cids,
            guarded: true,
        })?;
        let (session, barriers) = (self.clone(), AtomicU64::new(0));
        Ok(Communicator {
            process,
            session,
            cid,
            id,
            rank,
            local,
            remote,
            everyone,
            cid_exchange,
            barriers,
        })
    }
}

impl Communicator {
    /// Makes another communicator with the same members. All of them call this.
    pub fn dup(&self) -> Result<Communicator> {
        let sides = Sides {
            local: self.local.clone(),
            remote: self.remote.clone(),
            everyone: self.everyone.clone(),
        };
        self.reported(
            self.agree([0; 2]).and_then(|agreement| self.session.establish(sides, agreement)),
        )
    }

    /// Makes a communicator of the members that give the same `colour`, ranked by `key` and then
    /// by their ranks here. All members call this; one with no colour gets no communicator.
    ///
    /// ```
    /// tagweave::local(4, |session| {
    ///     let world = session.world()?;
    ///     let row = world.split(Some(world.rank().0 / 2), 0)?.expect("it gave a colour");
    ///     assert_eq!((row.size(), row.rank().0), (2, world.rank().0 % 2));
    ///     Ok(())
    /// })?;
    /// # Ok::<(), tagweave::Error>(())
    /// ```
    pub fn split(&self, colour: Option<u32>, key: i32) -> Result<Option<Communicator>> {
        self.require_one_group("split")?;
        match colour {
            Some(NO_COLOUR) => self.reported(Err(Error::argument(format_args!(
                "a colour is at most {}",
                NO_COLOUR - 1
            )))),
            Some(colour) => self.join_part(colour, key).map(Some),
            None => {
                let agreement = self.reported(self.agree([NO_COLOUR, 0]))?;
                self.pml().lock().release_cid(agreement.cid);
                Ok(None)
            }
        }
    }

    /// Makes a communicator of the members on this node. All members call this.
    pub fn split_by_node(&self) -> Result<Communicator> {
        self.require_one_group("split_by_node")?;
        self.join_part(self.session.node(), 0)
    }

    /// Makes one communicator of an intercommunicator's two groups. The members of one group
    /// give `high`, and get the higher ranks.
    pub fn merge(&self, high: bool) -> Result<Communicator> {
        if self.remote.is_none() {
            return self.reported(Err(Error::argument("`merge` needs an intercommunicator")));
        }
        self.join_part(0, high.into())
    }

    pub(crate) fn require_one_group(&self, operation: &str) -> Result<()> {
        match self.remote {
            Some(_) => self.reported(Err(Error::argument(format_args!(
                "`{operation}` does not take an intercommunicator; `merge` it first"
            )))),
            None => Ok(()),
        }
    }

    fn join_part(&self, colour: u32, key: i32) -> Result<Communicator> {
        let agreement = self.reported(self.agree([colour, key as u32]))?;
        let words =
            agreement.runs.iter().flat_map(|run| std::iter::repeat_n(run.word, run.count as usize));
        let mut part: Vec<(_, PeerId)> =
            words.zip(self.everyone.iter()).filter(|(word, _)| word[2] == colour).collect();
        part.sort_by_key(|(word, _)| word[3] as i32);
        let members: Members = part.iter().map(|(_, peer)| *peer).collect();
        let runs = part.iter().map(|&(word, _)| Run { word, count: 1 }).collect();
        let agreement = Agreement { id: hash((agreement.id, colour)), runs, ..agreement };
        self.reported(self.session.establish(Sides::one(members), agreement))
    }

    fn agree(&self, extra: [u32; 2]) -> Result<Agreement> {
        if self.pml().lock().is_revoked(self.cid) {
            return Err(Error::Revoked);
        }
        Proposal {
            process: &self.process,
            key: self.id,
            everyone: &self.everyone,
            parent: Some(self.cid),
            extra,
        }
        .agree()
    }
}
