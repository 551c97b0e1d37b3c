//! Hears of processes that end, and fails the collective calls that would wait for them for ever.

use std::collections::BTreeMap;
use std::thread;
use std::time::Duration;

use parking_lot::Mutex;
use tagweave_common::{Error, Loss, PeerId, Rank, Result};
use tagweave_pmix_sys as sys;

use super::calls::Connection;
use super::{Bulletin, Client};
use crate::call::Answer;
use crate::elastic::{BULLETIN, content};
use crate::value::{Proc, Value};

/// A handler hears only the codes that it names.
const CODES: &[sys::pmix_status_t] = &[
    sys::PMIX_ERR_LOST_CONNECTION,
    sys::PMIX_EVENT_PROC_TERMINATED,
    sys::PMIX_ERR_PROC_ABORTED,
    sys::PMIX_ERR_PROC_ABORTED_BY_SIG,
    sys::PMIX_ERR_PROC_FAILED_TO_START,
    sys::PMIX_ERR_PROC_KILLED_BY_CMD,
    sys::PMIX_ERR_PROC_TERM_WO_SYNC,
    sys::PMIX_JCTRL_PREEMPT_ALERT,
    BULLETIN,
];

/// How long a collective call that PMIx has failed waits for the launcher to say why.
const NEWS_DELAY: Duration = Duration::from_secs(2);

/// News from the launcher.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    /// A process has ended. Not every launcher reports that.
    Ended(PeerId, Loss),
    /// The launcher itself is gone.
    ServerLost,
}

/// The processes that a collective call waits for.
pub(super) enum Members {
    Job(u32),
    Listed(Vec<PeerId>),
}

pub(super) struct Watch {
    listener: Box<dyn Fn(Event) + Send + Sync>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    ended: BTreeMap<PeerId, Loss>,
    waiting: BTreeMap<u64, Waiter>,
    next_ticket: u64,
}

struct Waiter {
    members: Members,
    done: Box<dyn FnOnce(Result<Value>) + Send>,
}

impl Client {
    pub(super) fn listen(&self) -> Result<()> {
        let client = self.clone();
        let handler = Box::new(move |code, source, details| client.hear(code, source, &details));
        (self.0.connection.listen(CODES, handler).map(drop))
            .map_err(|status| self.library().error("listen for the launcher's events", status))
    }

    /// Makes a call that all `members` must make. `done` gets PMIx's answer, or the end of a
    /// member if that comes first.
    pub(super) fn collective(
        &self,
        doing: &'static str,
        members: Members,
        done: Box<dyn FnOnce(Result<Value>) + Send>,
        call: impl FnOnce(Connection, Box<dyn FnOnce(Answer) + Send>),
    ) {
        let Some(ticket) = self.0.watch.enrol(Waiter { members, done }) else { return };
        let client = self.clone();
        let conclude = move |answer: Answer| {
            let waiter = client.0.watch.state.lock().waiting.remove(&ticket);
            if let Some(Waiter { done, .. }) = waiter {
                done(answer.map_err(|status| client.library().error(doing, status)));
            }
        };
        // PMIx notices a member's end before the launcher does, and does not say whose it was. A
        // rank that failed on that word alone could exit first, and be blamed.
        let answered = move |answer: Answer| match answer {
            Ok(_) => conclude(answer),
            Err(status) => drop(thread::spawn(move || {
                thread::sleep(NEWS_DELAY);
                conclude(Err(status));
            })),
        };
        call(self.0.connection, Box::new(answered));
    }

    fn hear(&self, code: sys::pmix_status_t, source: Option<Proc>, details: &Value) {
        match code {
            sys::PMIX_ERR_LOST_CONNECTION => return (self.0.watch.listener)(Event::ServerLost),
            sys::PMIX_JCTRL_PREEMPT_ALERT => return self.deliver(Bulletin::Recalled),
            BULLETIN => {
                return self.deliver(Bulletin::Posted(content(details).unwrap_or_default()));
            }
            _ => {}
        }
        let proc = match (details.find(sys::PMIX_EVENT_AFFECTED_PROC), &source) {
            (Some(Value::Proc(proc)), _) | (_, Some(proc)) => proc,
            _ => return,
        };
        let told = details.find(sys::PMIX_EVENT_TEXT_MESSAGE).and_then(Value::as_str);
        let loss = match code {
            sys::PMIX_EVENT_PROC_TERMINATED => Loss::Exited,
            sys::PMIX_ERR_PROC_ABORTED_BY_SIG => {
                Loss::Failed(told.unwrap_or("was killed by a signal").into())
            }
            _ => Loss::Failed(told.unwrap_or("has failed").into()),
        };
        let peer = proc.peer();
        if peer.job == self.0.job.me.job {
            self.0.watch.record(peer, &loss);
        } else {
            // No collective call spans jobs, and an elastic launcher starts any number of them.
            (self.0.watch.listener)(Event::Ended(peer, loss));
        }
    }
}

impl Watch {
    pub fn new(listener: impl Fn(Event) + Send + Sync + 'static) -> Self {
        Self { listener: Box::new(listener), state: Mutex::default() }
    }

    /// Returns the waiter's ticket, or fails it at once if a member has already ended.
    fn enrol(&self, waiter: Waiter) -> Option<u64> {
        let mut state = self.state.lock();
        let mut ended = state.ended.iter();
        if let Some(error) = ended.find_map(|(&peer, loss)| waiter.members.error(peer, loss)) {
            drop(state);
            (waiter.done)(Err(error));
            return None;
        }
        let ticket = state.next_ticket;
        state.next_ticket += 1;
        state.waiting.insert(ticket, waiter);
        Some(ticket)
    }

    fn record(&self, peer: PeerId, loss: &Loss) {
        let mut state = self.state.lock();
        if state.ended.insert(peer, loss.clone()).is_some() {
            return;
        }
        let stranded: Vec<_> = state
            .waiting
            .extract_if(.., |_, waiter| waiter.members.rank_of(peer).is_some())
            .collect();
        drop(state);
        (self.listener)(Event::Ended(peer, loss.clone()));
        for (_, Waiter { members, done }) in stranded {
            done(Err(members.error(peer, loss).expect("it is a member")));
        }
    }
}

impl Members {
    fn rank_of(&self, peer: PeerId) -> Option<Rank> {
        match self {
            Self::Job(job) => (peer.job == *job).then_some(Rank(peer.index)),
            Self::Listed(peers) => {
                peers.iter().position(|&member| member == peer).map(|rank| Rank(rank as u32))
            }
        }
    }

    /// The error that the end of `peer` causes, if it is a member.
    fn error(&self, peer: PeerId, loss: &Loss) -> Option<Error> {
        let how = match loss {
            Loss::Exited => "has exited",
            Loss::Failed(how) => how,
        };
        Some(Error::PeerLost { rank: self.rank_of(peer)?, peer, how: how.into() })
    }
}
