//! What the Rust and the Open MPI front ends share: it selects a provider, finds peers and their
//! CIDs, retries, waits, and turns a peer's death into errors.
//!
//! A front end [`select`]s a provider, wraps it in a [`Pml`], and then does everything through
//! the [`Core`] behind [`Pml::lock`].

mod card;
mod core;
mod lock;
mod members;
pub mod parameters;
mod registry;
mod runtime;
pub mod select;
mod wait;
mod watch;

use std::time::Instant;

pub use card::{Opened, WIRE_VERSION, check_card};
pub use lock::Guard;
pub use members::Members;
pub use registry::Registry;
pub use runtime::{Inbox, News, Runtime};
use tagweave_common::{Context, Error, Properties, Result, Status};
pub use wait::Waiter;

use crate::core::Stranded;
pub use crate::core::{
    Attempt, Claimed, CommSpec, Core, Counters, Courier, Incoming, OpId, Outgoing, RemoteCids, Run,
    Started, Word,
};
use crate::lock::BiasedLock;
use crate::wait::Pace;

/// One process's tag-matching layer.
pub struct Pml {
    core: BiasedLock<Core>,
    inbox: Inbox,
    pace: Pace,
    provider_name: &'static str,
    properties: Properties,
}

impl Pml {
    /// Starts the layer on a provider whose card has been published. `runtime` answers into `inbox`.
    pub fn new(
        opened: Opened,
        runtime: Box<dyn Runtime>,
        inbox: Inbox,
        context: &Context<'_>,
    ) -> Self {
        Self {
            provider_name: opened.name,
            properties: opened.provider.properties(),
            pace: Pace::new(context),
            core: BiasedLock::new(Core::new(opened, runtime, inbox.clone(), context)),
            inbox,
        }
    }

    /// The name of the provider in use.
    pub fn provider_name(&self) -> &'static str {
        self.provider_name
    }

    /// What the provider in use can do.
    #[inline]
    pub fn properties(&self) -> &Properties {
        &self.properties
    }

    /// Enters the layer. It costs no atomic operation until a second thread has entered.
    ///
    /// # Panics
    /// It may panic or deadlock if this thread is inside already.
    #[inline(always)]
    pub fn lock(&self) -> Guard<'_, Core> {
        self.core.lock()
    }

    /// The patience for a [receive](Core::receive) that its caller waits for at once.
    #[inline(always)]
    pub fn patience(&self) -> u32 {
        // It is spent under the lock, which another thread may need to send what is awaited.
        if self.core.is_shared() { 0 } else { self.pace.patience() }
    }

    /// Makes progress until `ready` has an answer.
    #[inline]
    pub fn wait<T>(&self, ready: impl FnMut(&mut Core) -> Option<T>) -> T {
        self.wait_until(None, ready).expect("only a deadline ends a wait without an answer")
    }

    /// Makes progress until `ready` has an answer or `deadline` has passed.
    #[inline]
    pub fn wait_until<T>(
        &self,
        deadline: Option<Instant>,
        mut ready: impl FnMut(&mut Core) -> Option<T>,
    ) -> Option<T> {
        let mut waiter = Waiter::default();
        let mut core = self.lock();
        if let Some(answer) = ready(&mut core) {
            return Some(answer);
        }
        loop {
            let moved = core.spin_up_to(waiter.next_burst(self), |_, _| false);
            let stranded = waiter.has_slept() && deadline.is_none() && !self.core.is_shared();
            if stranded {
                core.set_stranded(waiter.how_stranded());
            }
            let answer = ready(&mut core);
            if stranded {
                core.set_stranded(Stranded::No);
            }
            if let Some(answer) = answer {
                return Some(answer);
            }
            drop(core);
            if deadline.is_some_and(|deadline| Instant::now() >= deadline) {
                return None;
            }
            waiter.pause(self, moved, deadline);
            core = self.lock();
        }
    }

    /// Makes progress until an operation has ended, and collects its outcome.
    #[inline(always)]
    pub fn finish(&self, id: OpId) -> Result<Status, Box<Error>> {
        self.wait_for(id);
        self.lock().collect(id)
    }

    /// Makes progress until an operation has ended.
    #[inline(never)]
    pub fn wait_for(&self, id: OpId) {
        let abort = AbortOnUnwind;
        self.wait(
            #[inline(always)]
            |core| {
                if core.is_done(id) {
                    return Some(());
                }
                core.fail_if_stranded([id]);
                None
            },
        );
        std::mem::forget(abort);
    }

    /// Waits until this process could exit without losing anything that it has sent.
    pub fn flush(&self) {
        // No descriptor tells when the far end has acknowledged, so look again at short intervals.
        let soon = || Some(Instant::now() + wait::LONGEST_NAP);
        while self.wait_until(soon(), |core| core.is_flushed().then_some(())).is_none() {}
    }
}

/// A panic must not leave a wait, whose caller would free a buffer that is still in use.
struct AbortOnUnwind;

impl Drop for AbortOnUnwind {
    fn drop(&mut self) {
        std::process::abort();
    }
}
