//! The living processes of a launcher, and where each stands in a versioned set. No I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Instant;

use rustix::process::Pid;
use tagweave_pmix::{Errand, Namespace, Role, Spawn, Standing};

use super::control::{Listing, State};

/// By their numbers, which go on from the ranks of the first job.
#[derive(Default)]
pub(super) struct Crew(pub BTreeMap<u32, Hand>);

/// One process.
pub(super) struct Hand {
    pub job: Namespace,
    pub rank: u32,
    pub pid: Pid,
    pub command: Rc<Spawn>,
    /// The set that it was started to join.
    pub errand: Option<Errand>,
    pub connected: bool,
    /// Whether its job must stay registered with PMIx even after its end.
    pub keeps_job: bool,
    pub standing: Option<Standing>,
    /// Whether a member has said that it is let in, which can come before its own word.
    pub admitted: bool,
    /// Whether it was attached, and so is no child of the launcher.
    pub attached: bool,
    /// When it is killed, having been asked to leave.
    pub deadline: Option<Instant>,
    /// Why the launcher has killed it, which is then no failure.
    pub dismissal: Option<&'static str>,
    /// The status of the failure that it is to make good, until it is a member.
    pub debt: Option<u8>,
}

impl Hand {
    pub fn new(job: &Namespace, rank: u32, pid: Pid, command: &Rc<Spawn>) -> Self {
        Self {
            job: job.clone(),
            rank,
            pid,
            command: command.clone(),
            errand: command.errand(),
            connected: false,
            keeps_job: false,
            standing: None,
            admitted: false,
            attached: false,
            deadline: None,
            dismissal: None,
            debt: None,
        }
    }

    pub fn set(&self) -> Option<&str> {
        let reported = self.standing.as_ref().map(|standing| &*standing.set);
        reported.or(self.errand.as_ref().map(|errand| &*errand.set))
    }

    /// Its version and its rank there, if it is a member.
    pub fn seat(&self) -> Option<(u64, u32)> {
        match self.standing.as_ref()?.role {
            Role::Member { version, rank, .. } => Some((version, rank)),
            Role::Founding | Role::Left { .. } => None,
        }
    }

    pub fn state(&self) -> State {
        match self.standing.as_ref().map(|standing| &standing.role) {
            _ if self.attached => State::Attached,
            Some(Role::Left { .. }) => State::Left,
            _ if self.deadline.is_some() || self.dismissal.is_some() => State::Leaving,
            Some(Role::Member { .. }) => State::Member,
            _ if self.set().is_some() => State::Joining,
            _ => State::Running,
        }
    }

    /// Whether it can let others into its set, now or soon.
    fn holds_door(&self) -> bool {
        (self.admitted || self.standing.is_some()) && self.state() != State::Left
    }

    /// Whether its set would have kept it, had it not failed.
    pub fn was_to_stay(&self) -> bool {
        let role = self.standing.as_ref().map(|standing| &standing.role);
        role != Some(&Role::Left { on_purpose: true }) && self.deadline.is_none()
    }
}

impl Crew {
    pub fn number_of(&self, job: &Namespace, rank: u32) -> Option<u32> {
        // No number is below its rank, and in the first job they are equal.
        let mut hands = self.0.range(rank..);
        hands.find(|(_, hand)| hand.rank == rank && hand.job == *job).map(|(number, _)| *number)
    }

    pub fn of_job(&mut self, job: &Namespace) -> impl Iterator<Item = &mut Hand> {
        self.0.values_mut().filter(move |hand| hand.job == *job)
    }

    pub fn of_set<'a>(&'a self, set: &'a str) -> impl Iterator<Item = (u32, &'a Hand)> {
        let hands = self.0.iter().map(|(number, hand)| (*number, hand));
        hands.filter(move |(_, hand)| hand.set() == Some(set))
    }

    /// Whether anyone is left to let a newcomer in.
    pub fn is_open(&self, set: &str) -> bool {
        self.of_set(set).any(|(_, hand)| hand.holds_door())
    }

    /// The provider that the sets use.
    pub fn provider(&self, set: Option<&str>) -> Option<&str> {
        let mut standings = self.0.values().filter_map(|hand| hand.standing.as_ref());
        Some(&standings.find(|standing| set.is_none_or(|set| set == standing.set))?.provider)
    }

    /// The set that a request means.
    pub fn choose_set(&self, wanted: Option<String>) -> Result<String, String> {
        let open = self.0.values().filter(|hand| hand.holds_door());
        let sets: Vec<_> =
            open.filter_map(Hand::set).collect::<BTreeSet<_>>().into_iter().collect();
        match (wanted, &sets[..]) {
            (_, []) => Err("no process of the job is in a versioned set".into()),
            (None, [only]) => Ok((*only).into()),
            (None, _) => {
                Err(format!("name one of the job's sets with --pset: {}", sets.join(", ")))
            }
            (Some(set), _) if sets.contains(&&*set) => Ok(set),
            (Some(set), _) => Err(format!("the job has no set `{set}`, only {}", sets.join(", "))),
        }
    }

    pub fn listing(&self, number: u32) -> Option<Listing> {
        let hand = self.0.get(&number)?;
        let (version, rank) = hand.seat().unzip();
        Some(Listing {
            job: std::process::id(),
            id: number,
            pid: hand.pid.as_raw_pid() as u32,
            set: hand.set().map(String::from),
            version,
            rank,
            state: hand.state(),
            program: hand.command.file.to_string_lossy().into(),
        })
    }
}
