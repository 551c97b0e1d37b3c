//! What the launcher does for an elastic job: it starts, recalls, replaces and attaches processes.
//! Who is in which version is for the members to agree on; the launcher only hears of it.

use std::ffi::OsString;
use std::rc::Rc;
use std::time::{Duration, Instant};

use rustix::process::{self, Pid, Signal};
use tagweave_common::parameters::ENVIRONMENT_PREFIX;
use tagweave_pmix::{Ending, Errand, JobPlan, Namespace, Part, Role, Spawn, Standing};
use tagweave_pml::parameters::PML;

use super::{Supervisor, after};
use crate::run::control::{Call, Reply, Request, State, Whom};
use crate::run::crew::Hand;
use crate::run::roster::Failure;
use crate::run::spawn;

/// How long PMIx gets to see a job's connections close. Release 5 would close them itself, while
/// it still polls them.
const LINGER: Duration = Duration::from_millis(100);

impl Supervisor {
    pub(super) fn take_call(&mut self, call: Call) {
        match call {
            // A caller that has gone needs no reply.
            Call::Asked(request, reply) => drop(reply.send(self.obey(request))),
            Call::HungUp(number) => {
                let ending = match self.roster.has_finalized(number) {
                    true => Ending::Finished,
                    false => Ending::Failed("has ended without closing its session"),
                };
                self.roster.detached(number);
                if let Some(hand) = self.crew.0.remove(&number) {
                    self.announce(&hand.job, hand.rank, ending);
                    self.release(&hand);
                }
            }
        }
    }

    fn obey(&mut self, request: Request) -> Result<Reply, String> {
        let mut variables = Vec::new();
        let numbers = match request {
            Request::List => self.crew.0.keys().copied().collect(),
            Request::Grow { set, count } => {
                let set = self.crew.choose_set(set)?;
                let (_, model) = self.crew.of_set(&set).next().expect("the set has a process");
                self.launch(self.recruits(model, &set, count, false))?
            }
            Request::Shrink { set, whom, deadline } => self.recall(set, whom, deadline)?,
            Request::Attach { pid, program } => vec![self.attach(pid, program, &mut variables)?],
        };
        let processes = numbers.into_iter().filter_map(|number| self.crew.listing(number));
        Ok(Reply { processes: processes.collect(), variables })
    }

    /// Starts further processes, and returns their numbers. Each newcomer to a set is a job of its
    /// own, so that it waits for no other to start, and does not fail with one.
    pub(super) fn launch(&mut self, command: Spawn) -> Result<Vec<u32>, String> {
        self.require_room(command.count)?;
        let size = if command.errand().is_some() { 1 } else { command.count };
        let (command, first) = (Rc::new(command), self.roster.next_number());
        let outcome = (0..command.count / size).try_for_each(|_| self.start_job(&command, size));
        let numbers: Vec<_> = (first..self.roster.next_number()).collect();
        if outcome.is_err() {
            numbers.iter().for_each(|number| self.dismiss(*number, "was not needed"));
        }
        outcome.map(|()| numbers)
    }

    fn start_job(&mut self, command: &Rc<Spawn>, size: u32) -> Result<(), String> {
        let (job, plan) = self.register(size)?;
        for rank in 0..size {
            let variables =
                self.server.environment(&job, &plan, rank).map_err(|e| e.to_string())?;
            if let Err(cause) = self.start_process(&job, rank, command, variables) {
                self.release_if_ended(&job);
                return Err(spawn::failure(rank, &command.file, &cause).how);
            }
        }
        Ok(())
    }

    fn require_room(&self, size: u32) -> Result<(), String> {
        let room = JobPlan::MAX_SIZE.saturating_sub(self.crew.0.len() as u32);
        if self.stopping || self.roster.is_over() {
            return Err("the job is ending".into());
        } else if !(1..=room).contains(&size) {
            return Err(format!("the job can take from 1 to {room} more processes, not {size}"));
        }
        spawn::require_files(self.crew.0.len() as u32 + size).map_err(|error| error.to_string())
    }

    fn register(&self, size: u32) -> Result<(Namespace, JobPlan), String> {
        let parts = vec![Part { name: None, size }];
        let plan = JobPlan { parts, nodes: 1, ..self.plan.clone() };
        Ok((self.server.register(&plan).map_err(|error| error.to_string())?, plan))
    }

    /// The command that starts `count` processes like `model`, as newcomers to `set`.
    fn recruits(&self, model: &Hand, set: &str, count: u32, replaces: bool) -> Spawn {
        let mut command = Spawn { count, ..Spawn::clone(&model.command) };
        let provider = self.provider_variable(Some(set));
        command.variables.retain(|(name, _)| {
            !Errand::uses(&name.to_string_lossy()) && provider.iter().all(|(own, _)| own != name)
        });
        command.variables.extend(provider);
        command.variables.extend(Errand { set: set.into(), replaces }.variables());
        command
    }

    fn provider_variable(&self, set: Option<&str>) -> Option<(OsString, OsString)> {
        let name = format!("{ENVIRONMENT_PREFIX}{}", PML.spec.name);
        Some((name.into(), self.crew.provider(set)?.into()))
    }

    fn recall(
        &mut self,
        set: Option<String>,
        whom: Whom,
        deadline: Duration,
    ) -> Result<Vec<u32>, String> {
        let of_process = |number| Some(self.crew.0.get(&number)?.set()?.into());
        let set = self.crew.choose_set(match whom {
            Whom::Process(number) => set.or_else(|| of_process(number)),
            Whom::Last(_) => set,
        })?;
        // Members keep their order from version to version, but may not all have reported the last.
        let mut members: Vec<_> =
            self.crew.of_set(&set).filter(|(_, hand)| hand.state() == State::Member).collect();
        members.sort_by_key(|(_, hand)| hand.seat().map(|(_, rank)| std::cmp::Reverse(rank)));
        let members: Vec<_> = members.into_iter().map(|(number, _)| number).collect();
        let (chosen, count) = match whom {
            Whom::Last(count) => (members.iter().copied().take(count as usize).collect(), count),
            Whom::Process(number) if members.contains(&number) => (vec![number], 1),
            Whom::Process(number) => {
                return Err(match self.crew.0.contains_key(&number) {
                    true => format!("process {number} is not a member of `{set}`, or is leaving"),
                    false => format!("the job has no process {number}; `tagweave ps` lists them"),
                });
            }
        };
        if count as usize >= members.len() {
            let size = members.len();
            return Err(format!("`{set}` must keep a member, and {count} of its {size} would go"));
        }
        for (_, hand) in self.crew.0.iter_mut().filter(|(number, _)| chosen.contains(number)) {
            hand.deadline = Some(after(deadline));
            self.server.recall(&hand.job, hand.rank);
        }
        Ok(chosen)
    }

    fn attach(
        &mut self,
        pid: u32,
        program: String,
        variables: &mut Vec<(OsString, OsString)>,
    ) -> Result<u32, String> {
        let pid = i32::try_from(pid).ok().and_then(Pid::from_raw).ok_or("that is no process id")?;
        self.require_room(1)?;
        let (job, plan) = self.register(1)?;
        variables.extend(self.spawner.parameters().cloned());
        variables.extend(self.provider_variable(None));
        variables.extend(self.server.environment(&job, &plan, 0).map_err(|e| e.to_string())?);
        let command = Rc::new(Spawn { count: 1, file: program.into(), ..Spawn::default() });
        let number = self.roster.attached();
        self.crew.0.insert(number, Hand { attached: true, ..Hand::new(&job, 0, pid, &command) });
        Ok(number)
    }

    pub(super) fn note_standing(&mut self, number: u32, standing: Standing) {
        let Some(hand) = self.crew.0.get_mut(&number) else { return };
        let set = standing.set.clone();
        let believed = hand.dismissal.is_none();
        let founded = hand.seat().is_some() || matches!(standing.role, Role::Member { .. });
        let role = hand.standing.insert(standing).role.clone();
        if let Role::Member { joined, died, .. } = role {
            hand.debt = None;
            let mut cut_off = Vec::new();
            for (number, other) in self.crew.0.iter_mut().filter(|(_, other)| !other.attached) {
                let peer = other.job.peer(other.rank);
                other.admitted |= joined.contains(&peer);
                if believed && died.contains(&peer) && other.state() != State::Left {
                    cut_off.push(*number);
                }
            }
            // Most are ending by themselves. One that lives could wait for the others for ever.
            cut_off.into_iter().for_each(|number| self.kill_later(number));
        }
        self.review(&set, founded);
    }

    /// Brings PMIx's process set up to date, and ends newcomers that nobody can let in any more.
    pub(super) fn review(&mut self, set: &str, founded: bool) {
        // Until there has been a member, founders may still read the set to learn of each other.
        if founded {
            let members = self.crew.of_set(set).filter(|(_, hand)| hand.seat().is_some());
            self.server.redefine_set(set, members.map(|(_, hand)| (&hand.job, hand.rank)));
        }
        if !self.crew.is_open(set) {
            let waiting = self.crew.of_set(set).filter(|(_, hand)| hand.state() == State::Joining);
            for number in waiting.map(|(number, _)| number).collect::<Vec<_>>() {
                self.dismiss(number, "was not needed");
            }
        }
    }

    /// Starts a process in place of one that has failed, if that is wanted and can help.
    pub(super) fn replace(&mut self, dead: &Hand, failure: &Failure) -> Option<u32> {
        let stays = dead.was_to_stay() && !self.stopping;
        let set = dead.set().filter(|set| self.respawns > 0 && stays && self.crew.is_open(set))?;
        let launched = self.launch(self.recruits(dead, set, 1, true));
        let number = launched.map_err(|why| self.output.remark(&why)).ok()?[0];
        self.respawns -= 1;
        self.crew.0.get_mut(&number)?.debt = Some(dead.debt.unwrap_or(failure.status));
        Some(number)
    }

    /// Kills the processes and forgets the jobs whose time is up. Returns when that is next due.
    pub(super) fn enforce_deadlines(&mut self) -> Option<Instant> {
        let now = Instant::now();
        let is_due = |time: Option<Instant>| time.is_some_and(|time| time <= now);
        let overdue = self.crew.0.iter().filter(|(_, hand)| is_due(hand.deadline));
        for number in overdue.map(|(number, _)| *number).collect::<Vec<_>>() {
            self.output.remark(&format!("process {number} has not gone in time, and is killed"));
            self.dismiss(number, "was killed for not leaving in time");
        }
        for (_, number) in self.cut_off.extract_if(.., |(time, _)| *time <= now) {
            self.crew.0.get(&number).into_iter().for_each(kill);
        }
        for (_, job) in self.ended_jobs.extract_if(.., |(time, _)| *time <= now) {
            self.server.deregister(&job);
        }
        let deadlines = self.crew.0.values().filter_map(|hand| hand.deadline);
        let deadlines = deadlines.chain(self.ended_jobs.first().map(|(time, _)| *time));
        deadlines.chain(self.cut_off.iter().map(|(time, _)| *time)).min()
    }

    fn kill_later(&mut self, number: u32) {
        if self.cut_off.iter().all(|(_, other)| *other != number) {
            self.cut_off.push((after(self.patience), number));
        }
    }

    fn dismiss(&mut self, number: u32, why: &'static str) {
        if let Some(hand) = self.crew.0.get_mut(&number) {
            (hand.deadline, hand.dismissal) = (None, Some(why));
            kill(hand);
        }
    }

    /// Frees what PMIx holds for the job of a process that has ended, if it was the last.
    pub(super) fn release(&mut self, hand: &Hand) {
        // PMIx may have freed its record of a client that died in the greeting, and would do so again.
        if !hand.connected {
            self.crew.of_job(&hand.job).for_each(|other| other.keeps_job = true);
        } else if !hand.keeps_job {
            self.release_if_ended(&hand.job);
        }
    }

    fn release_if_ended(&mut self, job: &Namespace) {
        if self.crew.of_job(job).next().is_none() {
            self.ended_jobs.push((after(LINGER), job.clone()));
        }
    }
}

/// The process is a child that has not been reaped, so its id is still its own.
fn kill(hand: &Hand) {
    let _ = process::kill_process(hand.pid, Signal::KILL);
}
