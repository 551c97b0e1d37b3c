//! Waiting until every member has come.

use std::sync::atomic::Ordering;

use tagweave_common::{Error, Result};
use tagweave_pml::{Core, Word};

use super::doublings;
use crate::Communicator;
use crate::communicator::hash;

/// A barrier that this process has entered. It moves on during any call that makes progress.
#[derive(Debug)]
pub struct Barrier<'a> {
    communicator: &'a Communicator,
    key: u64,
    outcome: Option<Result<()>>,
}

impl Communicator {
    /// Returns once every member has called it.
    pub fn barrier(&self) -> Result<()> {
        if self.everyone.len() != self.size() {
            return self.start_barrier()?.wait();
        }
        doublings(self.size()).try_for_each(|distance| {
            let distance = distance as isize;
            self.trade::<u8>(&[], self.around(distance), &mut [], self.around(-distance))
        })
    }

    /// Enters a barrier without waiting for the others.
    pub fn start_barrier(&self) -> Result<Barrier<'_>> {
        let key = hash((self.id, self.barriers.fetch_add(1, Ordering::Relaxed)));
        let started = self.pml().lock().exchange(key, self.everyone.clone(), Word::default());
        self.reported(started).map(|()| Barrier { communicator: self, key, outcome: None })
    }
}

impl Barrier<'_> {
    /// Makes progress once, and returns whether every member has entered.
    pub fn test(&mut self) -> Result<bool> {
        let outcome = self.communicator.poll(|core| self.check(core));
        self.communicator.reported(outcome.transpose()).map(|passed| passed.is_some())
    }

    /// Waits until every member has entered.
    pub fn wait(mut self) -> Result<()> {
        let communicator = self.communicator;
        communicator.reported(communicator.pml().wait(|core| self.check(core)))
    }

    fn check(&mut self, core: &mut Core) -> Option<Result<()>> {
        if self.outcome.is_none() {
            self.outcome = core.take_exchange(self.key).map(|words| words.map(drop));
        }
        if self.outcome.is_none() && core.is_revoked(self.communicator.cid) {
            core.cancel_exchange(self.key);
            self.outcome = Some(Err(Error::Revoked));
        }
        self.outcome.clone()
    }
}

impl Drop for Barrier<'_> {
    fn drop(&mut self) {
        let mut core = self.communicator.pml().lock();
        if self.check(&mut core).is_none() {
            core.abandon_exchange(self.key, self.communicator.id);
        }
    }
}
