//! Judges from what each rank has done whether it has failed. No I/O.

use super::signals;

/// What is known of every rank that has been started.
#[derive(Default)]
pub(super) struct Roster {
    stages: Vec<Stage>,
    running: usize,
    /// Whether any rank has used PMIx. Until then this may be a job of plain programs.
    parallel: bool,
    /// Ranks that exited with status 0 and never connected, which is fine for plain programs.
    absent: Vec<u32>,
    /// How many ranks have left the job, by finalizing or by ending.
    departures: u64,
}

#[derive(Clone, Copy)]
enum Stage {
    Started,
    Connected,
    /// With its place in the order of departures.
    Finalized(u64),
    Ended(u64),
}

/// How a process ended.
#[derive(Clone, Copy, Debug)]
pub(super) enum Exit {
    Status(i32),
    Signal(i32),
}

/// A rank's failure.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Failure {
    pub rank: u32,
    /// Completes "rank 3 ...".
    pub how: String,
    /// The launcher's exit status, if this is the first failure.
    pub status: u8,
    pub killed: bool,
}

impl Roster {
    pub fn next_number(&self) -> u32 {
        self.stages.len() as u32
    }

    /// Returns the number of the process.
    pub fn started(&mut self) -> u32 {
        self.running += 1;
        self.attached()
    }

    /// Numbers a process that the job neither waits for nor fails with.
    pub fn attached(&mut self) -> u32 {
        self.stages.push(Stage::Started);
        self.next_number() - 1
    }

    pub fn detached(&mut self, number: u32) {
        self.advance(number, Stage::Ended(self.departures));
    }

    pub fn has_finalized(&self, number: u32) -> bool {
        matches!(self.stages.get(number as usize), Some(Stage::Finalized(_)))
    }

    pub fn is_over(&self) -> bool {
        self.running == 0
    }

    pub fn is_parallel(&self) -> bool {
        self.parallel
    }

    /// Returns the failures of ranks that `rank` would now wait for in vain.
    pub fn connected(&mut self, rank: u32) -> Vec<Failure> {
        self.advance(rank, Stage::Connected);
        self.parallel = true;
        self.absent.drain(..).map(never_joined).collect()
    }

    pub fn finalized(&mut self, rank: u32) {
        self.departures += 1;
        self.advance(rank, Stage::Finalized(self.departures));
    }

    /// The failure that caused the others. Ranks fail when they lose a peer, and may well exit
    /// before it does, so the one to blame was killed or else was the first to leave.
    pub fn cause<'a>(&self, failures: &'a [Failure]) -> Option<&'a Failure> {
        failures
            .iter()
            .min_by_key(|failure| (!failure.killed, self.stages[failure.rank as usize].departure()))
    }

    /// Whether a rank that left before the one that failed has yet to exit, and so may be its cause.
    pub fn may_have_another_cause(&self, failure: &Failure) -> bool {
        let departure = self.stages[failure.rank as usize].departure();
        let is_ahead =
            |stage: &Stage| matches!(stage, Stage::Finalized(_)) && stage.departure() < departure;
        !failure.killed && self.stages.iter().any(is_ahead)
    }

    pub fn ended(&mut self, rank: u32, exit: Exit) -> Option<Failure> {
        self.running -= 1;
        self.departures += 1;
        let stage = self.stages[rank as usize];
        self.stages[rank as usize] = Stage::Ended(stage.departure().unwrap_or(self.departures));
        let failure = |how, status| Failure { rank, how, status, killed: false };
        match (exit, stage) {
            (Exit::Signal(signal), _) => {
                let how = format!("was killed by {}", signals::name(signal));
                Some(Failure { killed: true, ..failure(how, 128 + signal as u8) })
            }
            (Exit::Status(0), Stage::Finalized(_) | Stage::Ended(_)) => None,
            (Exit::Status(0), Stage::Connected) => {
                Some(failure("exited without closing its session or finalizing".into(), 1))
            }
            (Exit::Status(0), Stage::Started) if self.parallel => Some(never_joined(rank)),
            (Exit::Status(0), Stage::Started) => {
                self.absent.push(rank);
                None
            }
            (Exit::Status(status), _) => {
                Some(failure(format!("exited with status {status}"), status as u8))
            }
        }
    }

    /// A process that a rank left behind can still report in its name.
    fn advance(&mut self, rank: u32, next: Stage) {
        if let Some(stage) =
            self.stages.get_mut(rank as usize).filter(|stage| !matches!(stage, Stage::Ended(_)))
        {
            *stage = next;
        }
    }
}

impl Stage {
    fn departure(self) -> Option<u64> {
        match self {
            Self::Started | Self::Connected => None,
            Self::Finalized(departure) | Self::Ended(departure) => Some(departure),
        }
    }
}

fn never_joined(rank: u32) -> Failure {
    Failure {
        rank,
        how: "exited without joining the job, which other ranks did".into(),
        status: 1,
        killed: false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_absent_rank_fails_whether_the_others_connect_before_or_after_its_exit() {
        let mut roster = Roster::default();
        assert_eq!([(); 3].map(|()| roster.started()), [0, 1, 2]);
        assert_eq!(roster.ended(0, Exit::Status(0)), None);
        assert_eq!(roster.connected(1), [never_joined(0)]);
        assert_eq!(roster.ended(2, Exit::Status(0)), Some(never_joined(2)));
        roster.finalized(1);
        assert_eq!(roster.ended(1, Exit::Status(0)), None);
        assert!(roster.is_over());
    }

    #[test]
    fn the_first_rank_to_leave_is_the_cause_even_if_it_exits_last() {
        let mut roster = Roster::default();
        for rank in [0, 1] {
            roster.started();
            roster.connected(rank);
        }
        roster.finalized(1);
        roster.finalized(0);
        let mut failures = Vec::from_iter(roster.ended(0, Exit::Status(1)));
        assert!(roster.may_have_another_cause(&failures[0]));
        failures.extend(roster.ended(1, Exit::Status(101)));
        let cause = roster.cause(&failures).unwrap();
        assert_eq!((cause.rank, cause.status), (1, 101));
        assert!(!roster.may_have_another_cause(cause));
    }
}
