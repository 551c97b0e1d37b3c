//! Communicators: a group, and a context of its own for its messages.

mod agreement;
mod creation;
mod messages;
mod probe;

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use tagweave_common::{Error, LocalCid, Rank, RemoteCid, Result};
use tagweave_pml::{Core, Members, Pml};

pub use self::agreement::CidExchange;
pub(crate) use self::agreement::{Agreement, hash};
pub(crate) use self::creation::Sides;
pub use self::messages::{Any, Select};
pub use self::probe::Message;
use crate::process::Process;
use crate::{Group, Session};

/// A group of processes whose messages no other communicator can receive.
///
/// Messages from one sender match in the order sent, and receives in the order posted. Threads
/// may share it, but must not run two of its collectives at once. Dropping it is local and never
/// waits; messages that it has not received are dropped.
///
/// In an *intercommunicator* the ranks of sends and receives name the members of a second group.
pub struct Communicator {
    process: Arc<Process>,
    pub(crate) session: Session,
    pub(crate) cid: LocalCid,
    /// The name that all members share.
    pub(crate) id: u64,
    rank: Rank,
    local: Members,
    remote: Option<Members>,
    /// Both groups, in the order that all members share.
    pub(crate) everyone: Members,
    cid_exchange: CidExchange,
    /// How many non-blocking barriers have been started.
    pub(crate) barriers: AtomicU64,
}

impl Communicator {
    /// This process's rank.
    #[inline]
    pub fn rank(&self) -> Rank {
        self.rank
    }

    /// The number of members; of this process's own group, in an intercommunicator.
    #[inline]
    pub fn size(&self) -> usize {
        self.local.len()
    }

    /// Every rank, in order.
    pub fn ranks(&self) -> impl DoubleEndedIterator<Item = Rank> + Clone + use<> {
        (0..self.size() as u32).map(Rank)
    }

    /// The rank `offset` places from this one, with the ranks in a ring.
    pub fn around(&self, offset: isize) -> Rank {
        let size = self.size() as isize;
        Rank(((self.rank.index() as isize + offset.rem_euclid(size)) % size) as u32)
    }

    /// The rank `offset` places from this one, or [`Rank::ABSENT`] past either end.
    pub fn along(&self, offset: isize) -> Rank {
        let index =
            self.rank.index().checked_add_signed(offset).filter(|index| *index < self.size());
        index.map_or(Rank::ABSENT, |index| Rank(index as u32))
    }

    /// The group that this process is in.
    pub fn group(&self) -> Group {
        Group { members: self.local.clone(), me: self.process.placement.me }
    }

    /// The other group, if this is an intercommunicator.
    pub fn remote_group(&self) -> Option<Group> {
        self.remote.clone().map(|members| Group { members, ..self.group() })
    }

    /// The session that it belongs to.
    pub fn session(&self) -> &Session {
        &self.session
    }

    /// The CID that this process receives on.
    pub fn local_cid(&self) -> LocalCid {
        self.cid
    }

    /// The CID that `rank` receives on, if this process has had to learn it.
    pub fn remote_cid(&self, rank: Rank) -> Option<RemoteCid> {
        self.remote.as_ref().unwrap_or(&self.local).get(rank)?;
        self.pml().lock().cid_table(self.cid)?.get(rank)
    }

    /// The way in which the members learn each other's CIDs.
    pub fn cid_exchange(&self) -> CidExchange {
        self.cid_exchange
    }

    /// The members that are known to have failed. Until this call has named it, a failure ends
    /// every receive from [`Any`] source, since the message might have been that member's.
    pub fn acknowledge_failures(&self) -> Group {
        let failed = self.pml().lock().acknowledge_failures(self.cid);
        self.group().with(failed.into_iter())
    }

    /// Makes every operation on this communicator, pending or later, fail on all members with
    /// [`Error::Revoked`](crate::Error::Revoked). It frees those who wait for a rank that has given up.
    pub fn revoke(&self) {
        self.pml().lock().revoke(self.cid);
    }

    #[inline(always)]
    pub(crate) fn pml(&self) -> &Pml {
        &self.process.pml
    }

    /// Asks `ready`, and if it has no answer makes progress once and asks again.
    pub(crate) fn poll<T>(&self, mut ready: impl FnMut(&mut Core) -> Option<T>) -> Option<T> {
        let mut core = self.pml().lock();
        ready(&mut core).or_else(|| {
            core.progress();
            ready(&mut core)
        })
    }

    /// Passes an error by the session's handler. The caller does not hold the lock.
    #[inline(always)]
    pub(crate) fn reported<T>(&self, outcome: Result<T>) -> Result<T> {
        outcome.map_err(|error| self.session.report(error))
    }

    /// As [`reported`](Self::reported), for the boxed errors of sends and receives.
    #[inline(always)]
    pub(crate) fn unboxed<T>(&self, outcome: Result<T, Box<Error>>) -> Result<T> {
        outcome.map_err(|error| self.session.report(*error))
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        self.pml().lock().retire_comm(self.cid);
    }
}

impl fmt::Debug for Communicator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Communicator(rank {} of {}, CID {})", self.rank, self.size(), self.cid)
    }
}
