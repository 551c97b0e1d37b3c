//! The launcher of a job whose ranks are threads of this process.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::{Condvar, Mutex};
use tagweave_common::{Error, LocalCid, Loss, PeerId, Result};
use tagweave_pmix::Client;
use tagweave_pml::{Inbox, Members, News, Runtime};

use super::{GroupCallback, Launcher, Placement};

const NO_GROUPS: &str = "this job has no PMIx server";

#[derive(Default)]
pub(crate) struct ThreadJob {
    size: u32,
    /// Whether the one rank is the whole process, and may end it.
    owns_process: bool,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    values: HashMap<(u32, String), Vec<u8>>,
    /// Calls of `share` by all ranks together.
    shares: u64,
    inboxes: Vec<(u32, Inbox)>,
    losses: Vec<(u32, Loss, Telling)>,
}

/// The kind of news that a loss is.
type Telling = fn(PeerId, Loss) -> News;

struct ThreadRank {
    job: Arc<ThreadJob>,
    index: u32,
}

struct Cards {
    job: Arc<ThreadJob>,
    key: String,
}

impl ThreadJob {
    pub(crate) fn new(size: u32) -> Arc<Self> {
        Arc::new(Self { size, ..Self::default() })
    }

    pub(super) fn singleton() -> Arc<dyn Launcher> {
        Arc::new(Self { size: 1, owns_process: true, ..Self::default() }).rank(0)
    }

    pub(crate) fn rank(self: &Arc<Self>, index: u32) -> Arc<dyn Launcher> {
        Arc::new(ThreadRank { job: self.clone(), index })
    }

    /// Tells the other ranks that one has ended.
    pub(crate) fn report(&self, index: u32, loss: Loss) {
        self.tell(index, loss, News::Ended);
    }

    fn tell(&self, index: u32, loss: Loss, news: Telling) {
        let mut state = self.state.lock();
        for (_, inbox) in state.inboxes.iter().filter(|(other, _)| *other != index) {
            inbox.post(news(peer(index), loss.clone()));
        }
        state.losses.push((index, loss, news));
        self.changed.notify_all();
    }

    fn value(&self, index: u32, key: &str) -> Result<Vec<u8>, String> {
        self.state
            .lock()
            .values
            .get(&(index, key.into()))
            .cloned()
            .ok_or_else(|| format!("has not published {key}"))
    }
}

impl Launcher for ThreadRank {
    fn placement(&self) -> Placement {
        let size = self.job.size;
        Placement {
            me: peer(self.index),
            job_size: size,
            local_size: size,
            local_rank: self.index,
            one_machine: true,
            node: 0,
        }
    }

    fn share(&self, entries: &[(&str, &[u8])]) -> Result<()> {
        let mut state = self.job.state.lock();
        state
            .values
            .extend(entries.iter().map(|&(key, value)| ((self.index, key.into()), value.into())));
        state.shares += 1;
        let all = state.shares.next_multiple_of(self.job.size.into());
        self.job.changed.notify_all();
        self.job
            .changed
            .wait_while(&mut state, |state| state.shares < all && state.losses.is_empty());
        match state.losses.first() {
            Some((index, ..)) if state.shares < all => {
                Err(Error::system("start", format_args!("rank {index} has ended")))
            }
            _ => Ok(()),
        }
    }

    fn read(&self, index: u32, key: &str) -> Result<Vec<u8>> {
        self.job
            .value(index, key)
            .map_err(|why| Error::system("start", format_args!("rank {index} {why}")))
    }

    fn runtime(&self, card_key: String, inbox: &Inbox) -> Result<Box<dyn Runtime>> {
        let mut state = self.job.state.lock();
        for (index, loss, news) in state.losses.iter().filter(|(index, ..)| *index != self.index) {
            inbox.post(news(peer(*index), loss.clone()));
        }
        state.inboxes.push((self.index, inbox.clone()));
        Ok(Box::new(Cards { job: self.job.clone(), key: card_key }))
    }

    fn process_sets(&self) -> Result<Vec<String>> {
        Ok(Vec::new())
    }

    fn process_set(&self, name: &str) -> Result<Members> {
        Err(Error::argument(format_args!("there is no process set `{name}`")))
    }

    fn check_groups(&self) -> Result<(), String> {
        Err(NO_GROUPS.into())
    }

    fn construct_group(
        &self,
        _name: &str,
        _members: &Members,
        _cid: LocalCid,
        done: GroupCallback,
    ) {
        done(Err(Error::unavailable(NO_GROUPS)));
    }

    fn elastic_client(&self) -> Result<&Client> {
        Err(Error::unavailable(
            "this job has no launcher to add processes; start it with `tagweave run --elastic`",
        ))
    }

    fn end_job(&self, status: u8, why: &str) {
        if self.job.owns_process {
            eprintln!("tagweave: {why}");
            std::process::exit(status.into());
        }
        for index in 0..self.job.size {
            let how = format!("was cut off when rank {} ended the job: {why}", self.index);
            // Its thread goes on until it has seen the error.
            self.job.tell(index, Loss::Failed(how), News::Lost);
        }
    }

    fn finalize(&self) {}
}

impl Runtime for Cards {
    fn request_card(&mut self, peer: PeerId, inbox: &Inbox) {
        inbox.post(News::Card {
            peer,
            card: self.job.value(peer.index, &self.key),
            same_node: true,
        });
    }

    fn request_cid(&mut self, group: u64, peer: PeerId, inbox: &Inbox) {
        inbox.post(News::Cid {
            group,
            peer,
            cid: Err(format!("has no CID to look up: {NO_GROUPS}")),
        });
    }
}

fn peer(index: u32) -> PeerId {
    PeerId { job: 0, index }
}
