//! Makes progress, and waits in a way that leaves room for Open MPI's other components.

use std::cell::Cell;
use std::ffi::c_int;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::{Duration, Instant};

use tagweave_common::Status;
use tagweave_pml::{Core, Guard, Waiter};

use crate::bridge::{Opaque, bridge_progress_others};
use crate::layer::{Layer, layer, open_layer};
use crate::transfer::{Waiting, courier};

/// Our own polls for each turn of the other components.
const POLLS_PER_TURN: u32 = 256;
/// What a blocking receive counts as.
const PATIENT_RECEIVE: u32 = 8;
/// The longest sleep. Other components have no descriptor to end it with.
const NAP: Duration = Duration::from_millis(1);

thread_local! {
    /// Whether this thread has moved a message from inside `opal_progress`.
    static MOVED_MEANWHILE: Cell<bool> = const { Cell::new(false) };
}

/// When the other components are due. It outlasts a wait, so that many short waits do not
/// starve them. Threads may lose each other's counts, which only delays a turn.
#[derive(Default)]
pub(crate) struct Turns {
    polls: AtomicU32,
    /// Whether another component must be polled without a pause.
    restless: AtomicBool,
}

/// The callback of `opal_progress`.
#[unsafe(no_mangle)]
extern "C" fn tagweave_progress() -> c_int {
    let moved =
        open_layer().is_some_and(|layer| layer.poll(|core| core.progress_with(courier), |_| ()).0);
    if moved {
        MOVED_MEANWHILE.set(true);
    }
    moved.into()
}

/// Waits for requests. Asking about them may take long, so that is done only after news, and
/// now and then for what other threads have completed.
#[unsafe(no_mangle)]
extern "C" fn tagweave_wait(is_over: extern "C" fn(Opaque) -> bool, wait: Opaque) {
    let (layer, mut waiter) = (layer(), Waiter::default());
    loop {
        let (moved, ()) = layer.spin(&mut waiter, |_| ());
        if moved && is_over(wait) {
            return;
        }
        if layer.pause(&mut waiter, moved, || is_over(wait)) {
            return;
        }
    }
}

impl Layer {
    /// Makes progress until `ready` has an answer.
    #[inline(always)]
    pub(crate) fn wait<T>(&self, mut ready: impl FnMut(&mut Core) -> Option<T>) -> T {
        let mut waiter = Waiter::default();
        loop {
            match self.spin(&mut waiter, &mut ready) {
                (_, Some(answer)) => return answer,
                (moved, None) => self.pause(&mut waiter, moved, || false),
            };
        }
    }

    /// The patience for a blocking receive, during which no other component has a turn.
    #[inline(always)]
    pub(crate) fn patience(&self) -> u32 {
        let polls = self.turns.polls.load(Relaxed);
        if polls >= POLLS_PER_TURN || self.turns.restless.load(Relaxed) {
            return 0;
        }
        self.turns.polls.store(polls + PATIENT_RECEIVE, Relaxed);
        self.pml.patience()
    }

    /// Gives every component a turn, this one included. Returns whether a message of ours moved.
    pub(crate) fn progress_everything(&self, may_yield: bool) -> bool {
        self.turns.polls.store(0, Relaxed);
        self.turns.restless.store(bridge_progress_others(may_yield), Relaxed);
        MOVED_MEANWHILE.replace(false)
    }

    /// As [`poll`](Self::poll), but a few times if nothing moves.
    #[inline(always)]
    fn spin<T>(&self, waiter: &mut Waiter, look: impl FnOnce(&mut Core) -> T) -> (bool, T) {
        let polls =
            if self.turns.restless.load(Relaxed) { 1 } else { waiter.next_burst(&self.pml) };
        self.turns.polls.store(self.turns.polls.load(Relaxed) + polls, Relaxed);
        self.poll(
            #[inline(always)]
            |core| core.spin_up_to(polls, courier),
            look,
        )
    }

    /// Moves messages once, lets `look` see the result, and completes the requests that have
    /// ended. Also returns whether anything moved.
    #[inline(always)]
    fn poll<T>(
        &self,
        advance: impl FnOnce(&mut Core) -> bool,
        look: impl FnOnce(&mut Core) -> T,
    ) -> (bool, T) {
        let mut core = self.pml.lock();
        let moved = advance(&mut core);
        let seen = look(&mut core);
        if !core.has_finished() {
            return (moved, seen);
        }
        self.deliver(core);
        (true, seen)
    }

    #[inline(never)]
    fn deliver<'a>(&'a self, mut core: Guard<'a, Core>) {
        while let Some((cookie, result)) = core.next_finished() {
            let (waiting, more) = (Waiting::from_cookie(cookie), core.has_finished());
            drop(core);
            match result {
                Ok(Status { source, tag, len }) => waiting.succeed(source, tag, len),
                Err(why) => _ = self.fail(waiting, why),
            }
            if !more {
                return;
            }
            core = self.pml.lock();
        }
    }

    /// Lets time pass between two polls, unless `is_over` says so after the others' turn.
    #[inline(always)]
    fn pause(&self, waiter: &mut Waiter, moved: bool, is_over: impl FnOnce() -> bool) -> bool {
        let restless = self.turns.restless.load(Relaxed);
        if self.turns.polls.load(Relaxed) < POLLS_PER_TURN && !restless && !waiter.has_slept() {
            waiter.pause(&self.pml, moved, None);
            return false;
        }
        // The waiter knows better when to yield: to a process that computes, it costs a time slice.
        let moved = self.progress_everything(false) | moved;
        if is_over() {
            return true;
        }
        if restless {
            waiter.spin(&self.pml, moved);
        } else {
            waiter.pause(&self.pml, moved, waiter.has_slept().then(|| Instant::now() + NAP));
        }
        false
    }
}
