//! Non-blocking operations on borrowed buffers, which cannot outlive their borrows.

#![allow(unsafe_code)]

use std::cell::RefCell;
use std::fmt::Display;
use std::marker::PhantomData;
use std::time::{Duration, Instant};

use smallvec::SmallVec;
use tagweave_common::{Error, Rank, Result, SendMode, Tag};
use tagweave_pml::{Attempt, Core, OpId, Started};

use crate::{Communicator, Data, DataMut, Request, Select};

/// How long a rank that is failing waits for its peers to take what it has sent.
const GRACE: Duration = Duration::from_secs(2);

/// It allocates only past the few operations of a halo exchange.
type Ledger = SmallVec<[OpId; 16]>;

/// Starts operations that all end before [`Communicator::scope`] returns.
pub struct Scope<'scope, 'env: 'scope> {
    communicator: &'env Communicator,
    /// The operations started here. Those that have been collected no longer bear our mark.
    started: RefCell<Ledger>,
    /// Invariant, as in `std::thread::Scope`, so that no shorter borrow can pass for `'scope`.
    lifetimes: PhantomData<(&'scope mut &'scope (), &'env mut &'env ())>,
}

impl Communicator {
    /// Runs `body`, then waits for every operation that it has started and not waited for.
    ///
    /// If `body` or one of those fails, or `body` panics, the remaining receives are cancelled.
    /// A send cannot be withdrawn, so if no peer takes it within two seconds the job is ended;
    /// after a lost peer the communicator is [revoked](Self::revoke) instead.
    ///
    /// ```
    /// use tagweave::Tag;
    ///
    /// tagweave::local(2, |session| {
    ///     let world = session.world()?;
    ///     let (other, mine) = (world.around(1), [world.rank().0; 4]);
    ///     let mut theirs = [0; 4];
    ///     world.scope(|scope| {
    ///         scope.receive(&mut theirs, other, Tag(0))?;
    ///         scope.send(&mine, other, Tag(0))?;
    ///         Ok(())
    ///     })?;
    ///     assert_eq!(theirs, [other.0; 4]);
    ///     Ok(())
    /// })?;
    /// # Ok::<(), tagweave::Error>(())
    /// ```
    ///
    /// A buffer cannot be touched, or freed, while the scope lasts:
    ///
    /// ```compile_fail,E0597
    /// # let world = tagweave::Session::open().unwrap().world().unwrap();
    /// world.scope(|scope| {
    ///     let mut short_lived = [0u8; 4];
    ///     std::mem::forget(scope.receive(&mut short_lived, tagweave::Any, tagweave::Any)?);
    ///     Ok(())
    /// });
    /// ```
    #[inline]
    pub fn scope<'env, T>(
        &'env self,
        body: impl for<'scope> FnOnce(&'scope Scope<'scope, 'env>) -> Result<T>,
    ) -> Result<T> {
        let scope =
            Scope { communicator: self, started: RefCell::default(), lifetimes: PhantomData };
        let guard = Withdraw(&scope);
        let outcome = body(&scope).and_then(|value| scope.wait_for_the_rest().map(|()| value));
        std::mem::forget(guard);
        outcome.inspect_err(|error| scope.withdraw(error))
    }

    /// Ends operations whose buffers are about to go away.
    #[cold]
    fn withdraw(&self, operations: &[OpId], cause: &dyn Display) {
        let mut core = self.pml().lock();
        operations.iter().for_each(|id| core.cancel(*id));
        drop(core);
        let mut left = operations.to_vec();
        let mut all_ended = |core: &mut Core| {
            while left.last().is_some_and(|id| core.take(*id).is_some()) {
                left.pop();
            }
            left.is_empty().then_some(())
        };
        if self.pml().wait_until(Some(Instant::now() + GRACE), &mut all_ended).is_some() {
            return;
        }
        let core = self.pml().lock();
        let recovering =
            !std::thread::panicking() && (core.is_revoked(self.cid) || core.has_lost_peers());
        drop(core);
        if !recovering {
            self.session.0.process.launcher.end_job(
                1,
                &format!("{cause}; that left a scope with a send that no rank has received"),
            );
        }
        self.revoke();
        self.pml().wait(all_ended);
    }
}

impl<'scope> Scope<'scope, '_> {
    /// Starts [`Communicator::send`].
    #[inline]
    pub fn send(
        &'scope self,
        data: &'scope (impl Data + ?Sized),
        to: Rank,
        tag: Tag,
    ) -> Result<Request<'scope>> {
        self.send_in_mode(data, to, self.communicator.user_tag(tag)?, SendMode::Standard)
    }

    /// Starts [`Communicator::send_synchronous`].
    pub fn send_synchronous(
        &'scope self,
        data: &'scope (impl Data + ?Sized),
        to: Rank,
        tag: Tag,
    ) -> Result<Request<'scope>> {
        self.send_in_mode(data, to, self.communicator.user_tag(tag)?, SendMode::Synchronous)
    }

    /// Starts [`Communicator::receive`].
    #[inline]
    pub fn receive(
        &'scope self,
        data: &'scope mut (impl DataMut + ?Sized),
        from: impl Into<Select<Rank>>,
        tag: impl Into<Select<Tag>>,
    ) -> Result<Request<'scope>> {
        self.receive_any_tag(data, from.into(), self.communicator.user_tags(tag.into())?)
    }

    #[inline(always)]
    pub(crate) fn send_in_mode(
        &'scope self,
        data: &'scope (impl Data + ?Sized),
        to: Rank,
        tag: Tag,
        mode: SendMode,
    ) -> Result<Request<'scope>> {
        // SAFETY: the borrow lasts as long as the scope, which ends the operation.
        let buffer = unsafe { data.lend() };
        self.start(|core| self.communicator.post_send(core, buffer, to, tag, mode, false))
    }

    /// Takes a collective's tag too.
    #[inline(always)]
    pub(crate) fn receive_any_tag(
        &'scope self,
        data: &'scope mut (impl DataMut + ?Sized),
        from: Select<Rank>,
        tag: Select<Tag>,
    ) -> Result<Request<'scope>> {
        // SAFETY: the borrow lasts as long as the scope, which ends the operation.
        let buffer = unsafe { data.lend_mut() };
        self.start(|core| self.communicator.post_receive(core, buffer, from, tag, 0))
    }

    #[inline(always)]
    fn start(&'scope self, post: impl FnOnce(&mut Core) -> Attempt) -> Result<Request<'scope>> {
        let mut core = self.communicator.pml().lock();
        let started = post(&mut core);
        if let Ok(Started::Pending(id)) = started {
            core.mark(id, self.mark());
            let mut started = self.started.borrow_mut();
            if started.len() == started.capacity() {
                self.make_room(&mut started, &core);
            }
            started.push(id);
        }
        drop(core);
        Ok(Request::new(self.communicator, self.communicator.unboxed(started)?, None))
    }

    /// Forgets what has been collected, so that a long-lived scope stays small.
    fn make_room(&self, started: &mut Ledger, core: &Core) {
        if started.len() >= 1024 {
            self.prune(started, core);
        }
        started.reserve(started.len().max(64));
    }

    fn prune(&self, started: &mut Ledger, core: &Core) {
        started.retain(|id| core.is_marked(*id, self.mark()));
        started.sort_unstable();
        started.dedup();
    }

    /// No two scopes are in one place at one time, and no operation outlives its scope.
    #[inline]
    fn mark(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }

    #[cold]
    fn withdraw(&self, cause: &dyn Display) {
        let mut started = self.started.take();
        self.prune(&mut started, &self.communicator.pml().lock());
        self.communicator.withdraw(&started, cause);
    }

    #[inline]
    fn wait_for_the_rest(&self) -> Result<()> {
        let pml = self.communicator.pml();
        let mut core = pml.lock();
        for &id in self.started.borrow().iter() {
            if !core.is_marked(id, self.mark()) {
                continue;
            }
            if !core.is_done(id) {
                drop(core);
                pml.wait_for(id);
                core = pml.lock();
            }
            if let Err(error) = core.collect(id)
                && *error != Error::Cancelled
            {
                drop(core);
                return self.communicator.unboxed(Err(error));
            }
        }
        Ok(())
    }
}

/// Ends what is left of a scope that a panic leaves.
struct Withdraw<'a, 'scope, 'env>(&'a Scope<'scope, 'env>);

impl Drop for Withdraw<'_, '_, '_> {
    fn drop(&mut self) {
        self.0.withdraw(&"it panicked");
    }
}
