//! The state behind the lock, and the progress loop. Each file beside this one adds one concern.

mod awaited;
mod comms;
mod control;
mod exchange;
mod letters;
mod loss;
mod operations;
mod peers;
mod receive;
mod retire;
mod revoke;
mod send;
mod stranded;
mod table;
mod way;

use std::fmt;
use std::os::fd::RawFd;
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

use tagweave_common::{
    Arm, Completion, Context, Effort, Events, Log, Notice, PeerId, Provider, Status, Tag, TagLayout,
};

use self::awaited::Awaited;
use self::comms::Comms;
pub use self::comms::{CommSpec, RemoteCids};
use self::control::ControlChannel;
use self::exchange::Exchanges;
pub use self::exchange::{Run, Word};
use self::letters::Letters;
use self::loss::Losses;
use self::operations::Finished;
pub use self::operations::{Attempt, Courier, OpId, Started};
use self::peers::Peers;
pub use self::receive::{Claimed, Incoming};
use self::retire::CidPool;
pub use self::send::Outgoing;
use self::stranded::Solitude;
pub(crate) use self::stranded::Stranded;
use self::table::Table;
use crate::parameters::{COMM_VERBOSE, COUNTERS};
use crate::watch::Watch;
use crate::{Inbox, News, Opened, Runtime};

/// How often awaited peers are checked and freed communicators are emptied.
pub(crate) const TICK: Duration = Duration::from_millis(100);

/// A thorough poll costs system calls, during which a message would wait. It is due after this
/// many polls, of which a patient receive and a yield count as several.
const THOROUGH_AT: u32 = 8192;
const BUSY_POLL: u32 = 2;
const PATIENT_RECEIVE: u32 = THOROUGH_AT / 128;
const YIELD: u32 = THOROUGH_AT / 8;
/// It is due sooner, after this many polls in a row, if nothing moves.
const LULL: u32 = 512;

/// Everything that the layer's lock protects.
pub struct Core {
    /// First, so that it is dropped before the buffers that it may still point into.
    provider: Box<dyn Provider>,
    layout: TagLayout,
    max_tag: Tag,
    inject_limit: usize,
    me: PeerId,
    comms: Comms,
    peers: Peers,
    operations: Table,
    finished: Finished,
    events: Events,
    control: ControlChannel,
    exchanges: Exchanges,
    letters: Letters,
    cids: CidPool,
    losses: Losses,
    awaited: Awaited,
    solitude: Solitude,
    watch: Watch,
    runtime: Box<dyn Runtime>,
    inbox: Inbox,
    counters: Counters,
    polls: u32,
    lull: u32,
    yields: u32,
    last_thorough: Duration,
    last_tick: Duration,
    sleepers: u32,
    provider_name: &'static str,
    log: Log,
    comm_log: Log,
    counter_log: Log,
}

/// What has passed through the provider, tagweave's own protocol aside.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
// Neighbours that change together would be added as one vector, which takes thrice the work.
#[repr(C)]
pub struct Counters {
    /// Sends started.
    pub messages_sent: u64,
    /// Receives completed.
    pub messages_received: u64,
    /// The bytes of those sends.
    pub bytes_sent: u64,
    /// The bytes of those receives.
    pub bytes_received: u64,
    /// The most bytes that unmatched messages held at once, if the provider can tell.
    pub unexpected_high_water: Option<usize>,
    /// Remote CIDs that were asked of the launcher.
    pub cid_lookups: u64,
}

impl Core {
    pub(crate) fn new(
        opened: Opened,
        runtime: Box<dyn Runtime>,
        inbox: Inbox,
        context: &Context<'_>,
    ) -> Self {
        let properties = opened.provider.properties();
        let log = |parameter| Log::new(context.parameters.get(parameter), context.me.index);
        Self {
            peers: Peers::new(opened.kind()),
            inject_limit: opened.provider.inject_limit(),
            provider: opened.provider,
            layout: properties.layout,
            max_tag: properties.layout.max_tag(),
            me: context.me,
            comms: Comms::default(),
            operations: Table::default(),
            finished: Finished::default(),
            events: Events::default(),
            control: ControlChannel::default(),
            exchanges: Exchanges::default(),
            letters: Letters::default(),
            cids: CidPool::new(&properties, context.parameters),
            losses: Losses::default(),
            awaited: Awaited::default(),
            solitude: Solitude::default(),
            watch: opened.watch,
            runtime,
            inbox,
            counters: Counters::default(),
            polls: 0,
            lull: 0,
            yields: 0,
            last_thorough: Duration::ZERO,
            last_tick: coarse_now(),
            sleepers: 0,
            provider_name: opened.name,
            log: context.log,
            comm_log: log(&COMM_VERBOSE),
            counter_log: log(&COUNTERS),
        }
    }

    /// Moves messages once, without waiting. Returns whether anything moved.
    #[inline]
    pub fn progress(&mut self) -> bool {
        self.progress_with(|_, _| false)
    }

    /// As [`progress`](Self::progress), for a front end that uses cookies.
    #[inline(always)]
    pub fn progress_with(&mut self, courier: impl Courier) -> bool {
        // The clock serves a program that polls now and then, and would never reach the count.
        self.spin_up_to(1, courier) || (coarse_now() != self.last_thorough && self.catch_up())
    }

    #[cold]
    #[inline(never)]
    fn catch_up(&mut self) -> bool {
        self.polls = THOROUGH_AT;
        self.spin_up_to(0, |_, _| false)
    }

    /// Polls until something moves, at most `polls` times, for a caller that keeps calling until
    /// something happens. The tighter this loop, the sooner a message is seen.
    #[inline(always)]
    pub fn spin_up_to(&mut self, polls: u32, courier: impl Courier) -> bool {
        let (provider, events) = (&mut *self.provider, &mut self.events);
        let empty = (0..polls)
            .take_while(|_| !provider.progress(Effort::Quick, events) && events.is_empty())
            .count() as u32;
        let mut moved = self.read_events(courier) | (empty < polls);
        self.polls += BUSY_POLL + empty;
        self.lull = if moved { 0 } else { self.lull + empty };
        if self.polls >= THOROUGH_AT || self.lull >= LULL {
            moved |= self.progress_thoroughly();
        } else if self.has_chores() {
            moved |= self.do_chores();
        }
        if moved && self.sleepers > 0 {
            self.inbox.wake();
        }
        moved
    }

    /// The counters so far.
    pub fn counters(&self) -> Counters {
        Counters { unexpected_high_water: self.provider.unexpected_high_water(), ..self.counters }
    }

    #[inline(always)]
    fn read_events(&mut self, courier: impl Courier) -> bool {
        if self.events.is_empty() {
            return false;
        }
        for position in 0..self.events.completions.len() {
            match self.events.completions[position] {
                Completion { token, result: Ok(Status { source, tag, len }) } => {
                    self.succeed(OpId(token.0), Status { source, tag, len }, courier)
                }
                Completion { token, result: Err(fault) } => {
                    self.complete(OpId(token.0), Err(fault))
                }
            }
        }
        self.events.completions.clear();
        if !self.events.notices.is_empty() {
            self.read_notices();
        }
        true
    }

    #[cold]
    fn progress_thoroughly(&mut self) -> bool {
        let now = coarse_now();
        (self.polls, self.lull, self.last_thorough) = (0, 0, now);
        let moved = self.provider.progress(Effort::Thorough, &mut self.events)
            | self.read_events(|_, _| false)
            | self.do_chores()
            | self.read_control();
        if now - self.last_tick >= TICK {
            self.last_tick = now;
            self.empty_closed_comms();
            self.check_owed_letters();
            self.check_awaited_peers();
        }
        moved
    }

    /// Grants the patience that a receive asks for, unless this layer has work of its own to do.
    #[inline(always)]
    fn grant_patience(&mut self, asked: u32) -> u32 {
        if asked == 0 || self.polls >= THOROUGH_AT || self.sleepers > 0 || self.has_chores() {
            return 0;
        }
        self.polls += PATIENT_RECEIVE;
        asked
    }

    #[inline(always)]
    fn has_chores(&self) -> bool {
        self.peers.has_backlog() || self.exchanges.is_active() || self.inbox.has_news()
    }

    #[inline(never)]
    fn do_chores(&mut self) -> bool {
        self.read_news()
            | self.retry_backlog()
            | (self.exchanges.is_active() && self.read_control())
    }

    #[cold]
    fn read_notices(&mut self) {
        for notice in std::mem::take(&mut self.events.notices) {
            match notice {
                Notice::AddressWanted(peer) => self.want_peer(peer),
                Notice::WhoIs(cid, rank) => self.identify(cid, rank),
                Notice::Lost(peer, loss) => self.lose(peer, loss),
                Notice::Drained(peer) => self.mourn(peer),
            }
        }
    }

    fn read_news(&mut self) -> bool {
        let any = self.inbox.has_news();
        for news in if any { self.inbox.take() } else { Vec::new() } {
            match news {
                News::Card { peer, card, same_node } => self.take_card(peer, card, same_node),
                News::Cid { group, peer, cid } => self.take_cid(group, peer, cid),
                News::Lost(peer, loss) => self.lose(peer, loss),
                News::Ended(peer, loss) => self.bury(peer, loss),
            }
        }
        any
    }

    /// Returns how many there have been, which wraps.
    pub(crate) fn count_yield(&mut self) -> u32 {
        self.polls += YIELD;
        self.yields = self.yields.wrapping_add(1);
        self.yields
    }

    /// Unless the answer is [`Arm::Busy`], the caller sleeps and then calls [`wake_up`](Self::wake_up).
    pub(crate) fn fall_asleep(&mut self, descriptors: &mut Vec<RawFd>) -> Arm {
        let busy = self.read_control();
        let mut arm = if busy { Arm::Busy } else { self.provider.arm(descriptors) };
        if self.peers.is_refused() {
            arm = arm.max(Arm::PollOnly);
        }
        self.polls = THOROUGH_AT;
        self.sleepers += u32::from(arm != Arm::Busy);
        arm
    }

    pub(crate) fn wake_up(&mut self) {
        self.sleepers -= 1;
        self.polls = THOROUGH_AT;
    }

    pub(crate) fn is_flushed(&mut self) -> bool {
        let mut owed = self.provider.flush();
        owed.retain(|peer| !self.losses.is_lost(*peer));
        let flushed = owed.is_empty() && !self.peers.has_queued() && self.control.is_flushed();
        self.keep_an_eye_on(owed);
        flushed
    }
}

impl Drop for Core {
    fn drop(&mut self) {
        self.counter_log.say(format_args!(
            "counters of {}: {}",
            self.provider_name,
            self.counters()
        ));
    }
}

impl fmt::Display for Counters {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            messages_sent, bytes_sent, messages_received, bytes_received, cid_lookups, ..
        } = self;
        write!(f, "sent {messages_sent} messages ({bytes_sent} bytes), ")?;
        write!(
            f,
            "received {messages_received} ({bytes_received} bytes), {cid_lookups} CID lookups"
        )?;
        self.unexpected_high_water
            .map_or(Ok(()), |bytes| write!(f, ", at most {bytes} unexpected bytes"))
    }
}

/// The time of the last scheduler tick, which is several times cheaper to read than the time.
#[inline]
fn coarse_now() -> Duration {
    let now = clock_gettime(ClockId::MonotonicCoarse);
    Duration::new(now.tv_sec as u64, now.tv_nsec as u32)
}
