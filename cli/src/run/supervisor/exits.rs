//! What follows when a process ends: the others are told, it is replaced, or the job fails with it.

use std::time::{Duration, Instant};

use rustix::process::{self, Signal, WaitId, WaitIdOptions};
use tagweave_pmix::{Ending, Namespace};

use super::{Event, Supervisor, after};
use crate::run::crew::Hand;
use crate::run::roster::{Exit, Failure};

/// How long the proper exit of a rank goes unannounced. At the end of a job all ranks exit
/// within it, and so are spared a message from each to each.
const EXIT_NEWS_DELAY: Duration = Duration::from_millis(100);

/// How long a failure waits for that of a rank which left earlier and may have caused it.
const INQUEST: Duration = Duration::from_millis(250);

impl Supervisor {
    /// Exits join the queue, behind all that the ranks reported before them. The processes are
    /// left unreaped, so that no stranger can get the id of a group that is still signalled.
    pub(super) fn collect_exits(&mut self) {
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        let mut exits = Vec::new();
        self.alive.retain(|&(rank, pid)| {
            let Ok(Some(end)) = process::waitid(WaitId::Pid(pid), options) else { return true };
            let status = Exit::Status(end.exit_status().unwrap_or_default());
            exits.push((rank, end.terminating_signal().map_or(status, Exit::Signal)));
            false
        });
        // Of exits seen together, a kill is the likelier cause of the others.
        exits.sort_by_key(|(_, exit)| matches!(exit, Exit::Status(_)));
        self.inbox.post(Event::Exited(exits));
    }

    pub(super) fn note_exit(&mut self, number: u32, exit: Exit) {
        let mut hand = self.crew.0.remove(&number).expect("a process ends once");
        match (self.roster.ended(number, exit), hand.dismissal) {
            (Some(_), Some(why)) => self.announce(&hand.job, hand.rank, Ending::Killed(why)),
            (Some(failure), None) => match self.replace(&hand, &failure) {
                Some(heir) => {
                    let outlook = format!("process {heir} replaces it");
                    self.go_on_without(&hand.job, hand.rank, &failure, &outlook);
                    hand.debt = None;
                }
                None => self.fail(&hand.job, hand.rank, failure),
            },
            (None, _) if self.roster.is_parallel() => {
                self.finished.push((hand.job.clone(), hand.rank));
                self.announce_at.get_or_insert_with(|| after(EXIT_NEWS_DELAY));
            }
            (None, _) => {}
        }
        self.status = self.status.or(hand.debt);
        if self.plan.elastic {
            self.unreaped.push_back((after(self.patience), hand.pid));
            hand.set().into_iter().for_each(|set| self.review(set, hand.seat().is_some()));
            self.release(&hand);
        }
    }

    pub(super) fn fail(&mut self, job: &Namespace, rank: u32, failure: Failure) {
        if self.stopping {
            return;
        }
        if !self.keep_going {
            return self.failures.push(failure);
        }
        self.status.get_or_insert(failure.status);
        let outlook = if self.crew.0.is_empty() { "no other is left" } else { "the others go on" };
        self.go_on_without(job, rank, &failure, outlook);
    }

    fn go_on_without(&self, job: &Namespace, rank: u32, failure: &Failure, outlook: &str) {
        let Failure { rank: number, how, killed, .. } = failure;
        self.output.remark(&format!("{} {number} {how}; {outlook}", self.noun()));
        let ending = if *killed { Ending::Killed(how) } else { Ending::Failed(how) };
        self.announce(job, rank, ending);
    }

    /// In an elastic job, ranks change and the launcher's numbers do not.
    fn noun(&self) -> &'static str {
        if self.plan.elastic { "process" } else { "rank" }
    }

    /// Ends the job in the name of the failure that caused the others, once that is known.
    pub(super) fn judge(&mut self) {
        let Some(cause) = self.roster.cause(&self.failures).cloned() else { return };
        let limit = *self.verdict_at.get_or_insert_with(|| after(INQUEST));
        if !self.roster.may_have_another_cause(&cause) || limit <= Instant::now() {
            self.failures.clear();
            self.verdict_at = None;
            self.stop_for(&cause);
        }
    }

    /// Only the first failure is named: the later ones follow from the stop.
    pub(super) fn stop_for(&mut self, Failure { rank, how, status, .. }: &Failure) {
        if !self.stopping {
            self.output.remark(&format!("{} {rank} {how}", self.noun()));
            self.stop(Signal::TERM, *status);
        }
    }

    /// Of those that connect later, only the rank's own job could wait for it.
    pub(super) fn announce(&self, job: &Namespace, rank: u32, ending: Ending<'_>) {
        let is_starting = |hand: &Hand| hand.job == *job && hand.standing.is_none();
        let keep = *job == self.job || self.crew.0.values().any(is_starting);
        self.server.announce(job, rank, ending, keep);
    }

    pub(super) fn announce_finished(&mut self) {
        for (job, rank) in std::mem::take(&mut self.finished) {
            self.announce(&job, rank, Ending::Finished);
        }
    }
}
