//! What a rank does between two polls: spin, give way, or sleep.

use std::os::fd::{BorrowedFd, RawFd};
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tagweave_common::{Arm, Context};

use crate::Pml;
use crate::core::{Stranded, TICK};
use crate::parameters::SPIN;

/// Polls between two looks at the clock.
const POLLS_PER_LOOK: u32 = 64;
/// Polls in a row under the lock. It divides `POLLS_PER_LOOK`, and is a power of two.
const BURST: u32 = 16;
/// The polls that a provider may make for a blocking receive: a round trip between far cores.
const PATIENCE: u32 = 512;
/// Most messages come within this time, so no system call is made before it.
const PURE_SPIN: Duration = Duration::from_micros(20);
/// A yield that took longer than this ran another thread.
const SWITCH: Duration = Duration::from_micros(2);
/// The timed yields in a row that must run nobody else before a core counts as this rank's own.
/// One proves little: the scheduler may pass over a thread that has had its share.
const QUICK_YIELDS: u32 = 4;
/// In a job with more ranks than cores, one early yield in this many is timed. After a switch of
/// processes the clock is a page that must be looked up again.
const SAMPLING: u32 = 8;
/// A yield that took longer than this ran a thread that does not yield back.
const TIME_SLICE: Duration = Duration::from_micros(700);
/// How long to sleep rather than yield after that. The scheduler favours a sleeper that wakes.
const SHY_PERIOD: Duration = Duration::from_millis(100);
/// How often a rank gives way to the others of its job before it sleeps, however long they take.
const TURNS: u32 = 32;
/// The longest sleep when work may come unannounced.
pub(crate) const LONGEST_NAP: Duration = Duration::from_millis(1);
/// A wait in which nothing has moved for this long, and for so many sleeps, is a long one.
const LONG_WAIT: (Duration, u32) = (Duration::from_secs(1), 10);

/// What this process has learnt about who else wants its core.
pub(crate) struct Pace {
    spin: Duration,
    /// Whether the job itself has more ranks here than cores. Long yields are then the rule.
    oversubscribed: bool,
    /// The quick yields still wanted. Until there are none, a wait yields between all polls.
    crowding: AtomicU32,
    origin: Instant,
    /// In nanoseconds from `origin`.
    shy_until: AtomicU64,
}

impl Pace {
    pub(crate) fn new(context: &Context<'_>) -> Self {
        let oversubscribed = tagweave_host::is_oversubscribed(context.local_size);
        Self {
            spin: context.parameters.get(&SPIN),
            oversubscribed,
            crowding: if oversubscribed { QUICK_YIELDS } else { 0 }.into(),
            origin: Instant::now(),
            shy_until: 0.into(),
        }
    }

    #[inline(always)]
    pub(crate) fn patience(&self) -> u32 {
        if self.is_crowded() { 0 } else { PATIENCE }
    }

    #[inline(always)]
    fn is_crowded(&self) -> bool {
        self.crowding.load(Relaxed) > 0
    }

    fn is_shy(&self, now: Instant) -> bool {
        ((now - self.origin).as_nanos() as u64) < self.shy_until.load(Relaxed)
    }

    /// Yields, and learns from how long that took.
    fn give_way(&self, before: Instant) {
        std::thread::yield_now();
        let after = Instant::now();
        let away = after - before;
        let crowding = if away < SWITCH {
            self.crowding.load(Relaxed).saturating_sub(1)
        } else if away < TIME_SLICE || self.oversubscribed {
            QUICK_YIELDS
        } else {
            self.shy_until.store((after + SHY_PERIOD - self.origin).as_nanos() as u64, Relaxed);
            0
        };
        self.crowding.store(crowding, Relaxed);
    }
}

/// One wait in progress. A front end with a loop of its own calls [`pause`](Self::pause) in it.
#[derive(Debug, Default)]
pub struct Waiter {
    polls: u32,
    idle_since: Option<Instant>,
    sleeps: u32,
}

#[derive(Clone, Copy)]
enum Rest {
    StayAwake,
    SleepUntil(Option<Instant>),
}

impl Waiter {
    /// Lets time pass, no further than `deadline`, after a poll that `moved` something or not.
    /// The caller must not hold the lock.
    #[inline]
    pub fn pause(&mut self, pml: &Pml, moved: bool, deadline: Option<Instant>) {
        self.rest(pml, moved, Rest::SleepUntil(deadline));
    }

    /// As [`pause`](Self::pause), but it only spins and yields.
    pub fn spin(&mut self, pml: &Pml, moved: bool) {
        self.rest(pml, moved, Rest::StayAwake);
    }

    #[inline]
    fn rest(&mut self, pml: &Pml, moved: bool, rest: Rest) {
        if moved {
            *self = Self::default();
            return;
        }
        self.polls = self.polls.wrapping_add(1);
        if self.polls.is_multiple_of(POLLS_PER_LOOK) || self.sleeps > 0 || pml.pace.is_crowded() {
            self.idle(pml, rest);
        }
    }

    /// Whether the wait has gone from spinning to sleeping, so that every pause is a long one.
    #[inline]
    pub fn has_slept(&self) -> bool {
        self.sleeps > 0
    }

    /// For a wait without end that has slept.
    #[cold]
    pub(crate) fn how_stranded(&self) -> Stranded {
        let (time, sleeps) = LONG_WAIT;
        let long = self.sleeps >= sleeps && self.idle_since.is_some_and(|at| at.elapsed() >= time);
        if long { Stranded::ForLong } else { Stranded::Yes }
    }

    /// How many polls to make before the next pause.
    #[inline(always)]
    pub fn next_burst(&mut self, pml: &Pml) -> u32 {
        if self.has_slept() || pml.pace.is_crowded() {
            return 1;
        }
        self.polls |= BURST - 1;
        BURST
    }

    #[cold]
    fn idle(&mut self, pml: &Pml, rest: Rest) {
        let (pace, crowded) = (&pml.pace, pml.pace.is_crowded());
        let takes_turns = pace.oversubscribed && self.polls < TURNS && self.sleeps == 0;
        if crowded {
            let yields = pml.lock().count_yield();
            if takes_turns && !yields.is_multiple_of(SAMPLING) {
                return std::thread::yield_now();
            }
        }
        let now = Instant::now();
        let idle = now - *self.idle_since.get_or_insert(now);
        let pure_spin = if pace.oversubscribed { SWITCH } else { PURE_SPIN };
        if idle < pure_spin.min(pace.spin) && !crowded {
            return;
        }
        let is_drowsy = !takes_turns && (idle >= pace.spin || self.sleeps > 0 || pace.is_shy(now));
        if let (Rest::SleepUntil(deadline), true) = (rest, is_drowsy) {
            let most = deadline.map_or(TICK, |deadline| deadline.saturating_duration_since(now));
            return self.sleep(pml, idle, most);
        }
        pace.give_way(now);
    }

    fn sleep(&mut self, pml: &Pml, idle: Duration, most: Duration) {
        let mut descriptors = vec![pml.inbox.descriptor()];
        let shared = pml.core.is_shared();
        let longest = match pml.lock().fall_asleep(&mut descriptors) {
            Arm::Busy => None,
            // A nap in proportion to the wait so far adds little to it.
            Arm::PollOnly => Some((idle / 8).min(LONGEST_NAP)),
            // Another thread's progress may disarm the provider.
            Arm::Sleep if shared => Some(LONGEST_NAP),
            Arm::Sleep => Some(TICK),
        };
        let Some(longest) = longest else { return std::thread::yield_now() };
        if wait_readable(&descriptors, longest.min(most)) {
            pml.inbox.silence();
        }
        self.sleeps += 1;
        pml.lock().wake_up();
    }
}

/// Sleeps until a descriptor is readable, a signal comes or the time is up. Returns whether the
/// first descriptor is readable.
#[allow(unsafe_code)]
fn wait_readable(descriptors: &[RawFd], timeout: Duration) -> bool {
    // SAFETY: `poll` only looks; a descriptor that another thread has closed just ends the sleep.
    let borrow = |descriptor: &RawFd| unsafe { BorrowedFd::borrow_raw(*descriptor) };
    let mut set: Vec<_> = descriptors
        .iter()
        .map(|descriptor| PollFd::from_borrowed_fd(borrow(descriptor), PollFlags::IN))
        .collect();
    poll(&mut set, Timespec::try_from(timeout).ok().as_ref()).is_ok()
        && !set[0].revents().is_empty()
}
