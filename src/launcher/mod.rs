//! What a process needs from whoever started it.

mod pmix;
mod threads;

use std::sync::Arc;

use tagweave_common::parameters::Spec;
use tagweave_common::{LocalCid, Parameters, PeerId, Result};
use tagweave_pmix::Client;
use tagweave_pml::{Inbox, Members, Runtime};

pub(crate) use self::threads::ThreadJob;

/// One process's connection to its launcher.
pub(crate) trait Launcher: Send + Sync {
    /// Where this process is in its job.
    fn placement(&self) -> Placement;

    /// As [`Board::share`](tagweave_pml::select::Board::share).
    fn share(&self, entries: &[(&str, &[u8])]) -> Result<()>;

    /// As [`Board::read`](tagweave_pml::select::Board::read).
    fn read(&self, index: u32, key: &str) -> Result<Vec<u8>>;

    /// The source of the cards that were shared under `card_key`. From now on, processes that
    /// fail are reported to `inbox`, those that failed earlier too.
    fn runtime(&self, card_key: String, inbox: &Inbox) -> Result<Box<dyn Runtime>>;

    /// The names of the process sets other than `mpi://WORLD` and `mpi://SELF`.
    fn process_sets(&self) -> Result<Vec<String>>;

    /// The members of one of those, in an order that every process gets alike.
    fn process_set(&self, name: &str) -> Result<Members>;

    /// Whether group info can be trusted to carry CIDs, or why not.
    fn check_groups(&self) -> Result<(), String>;

    /// Starts to construct a group, under a `name` that was never used, and publishes `cid` in
    /// its group info. `done` gets the id that [`Runtime::request_cid`] knows the group by.
    fn construct_group(&self, name: &str, members: &Members, cid: LocalCid, done: GroupCallback);

    /// The connection through which processes are started and found, or why there is none.
    fn elastic_client(&self) -> Result<&Client>;

    /// Ends the whole job. It returns only where ranks are threads, which cannot be killed:
    /// there, every operation between two ranks fails from now on.
    fn end_job(&self, status: u8, why: &str);

    /// Says that this process is about to exit with all its sessions closed.
    fn finalize(&self);
}

pub(crate) type GroupCallback = Box<dyn FnOnce(Result<u64>) + Send>;

/// The fields of [`Context`](tagweave_common::Context) that the launcher knows.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Placement {
    pub(crate) me: PeerId,
    pub(crate) job_size: u32,
    pub(crate) local_size: u32,
    pub(crate) local_rank: u32,
    pub(crate) one_machine: bool,
    /// A number that the processes of one node share.
    pub(crate) node: u32,
}

/// The parameters of [`connect`] and of `tagweave run`, which reads the same sources.
pub(crate) fn parameters() -> Vec<&'static Spec> {
    vec![&tagweave_pmix::LIBRARY.spec, &tagweave_pmix::SIGKILL_TIMEOUT.spec]
}

/// Connects to the launcher that started this process. With none, it is a job of one rank.
pub(crate) fn connect(parameters: &Parameters) -> Result<Arc<dyn Launcher>> {
    Ok(pmix::connect(parameters)?.unwrap_or_else(ThreadJob::singleton))
}
