//! The launcher's event loop.

mod elastic;
mod exits;
mod stop;

use std::collections::VecDeque;
use std::ffi::OsString;
use std::io;
use std::rc::Rc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal};
use tagweave::Registry;
use tagweave_common::{Error, Result};
use tagweave_pmix::{JobPlan, Namespace, Report, SIGKILL_TIMEOUT, Server, Spawn};

use self::stop::status_of;
use super::control::{self, Call};
use super::crew::{Crew, Hand};
use super::guard::Guarded;
use super::output::Output;
use super::roster::{Exit, Failure, Roster};
use super::spawn::{self, Spawner};
use super::{Launch, Program, signals};

/// Runs the job and returns the status to exit with.
pub(super) fn supervise(launch: &Launch, registry: &Registry) -> Result<u8> {
    let plan = launch.plan()?;
    let parameters = launch.options.settings.parameters(registry)?;
    let spawner = Spawner::new(launch, plan.size(), &parameters)?;
    let processes = Guarded::start().map_err(|cause| Error::system("prepare the job", cause))?;

    let (sender, events) = mpsc::channel();
    let inbox = Inbox(sender);
    let (to_pmix, to_signals, to_output) = (inbox.clone(), inbox.clone(), inbox.clone());
    let report = move |job: &Namespace, rank, report| {
        to_pmix.post(Event::Reported(job.clone(), rank, report));
    };
    let server = Server::start(&parameters, processes.folder(), plan.elastic, report)?;
    let job = server.register(&plan)?;
    if plan.elastic {
        let inbox = inbox.clone();
        control::listen(processes.folder(), move |call| inbox.post(Event::Called(call)))
            .map_err(|cause| Error::system("open the job's control socket", cause))?;
    }
    let output = signals::catch(move |signal| to_signals.post(Event::Signal(signal)))
        .and_then(|()| {
            Output::start(launch.options.tag_output, move |result| {
                to_output.post(Event::OutputEnded(result))
            })
        })
        .map_err(|cause| Error::system("start the launcher's threads", cause))?;
    if let Some(advice) = launch.slurm_advice() {
        output.remark(&advice);
    }

    let mut supervisor = Supervisor {
        writing: output.threads(),
        keep_going: launch.options.keeps_going(),
        respawns: launch.options.respawn,
        patience: parameters.get(&SIGKILL_TIMEOUT),
        events,
        inbox,
        server,
        spawner,
        job: job.clone(),
        plan,
        output,
        processes,
        roster: Roster::default(),
        crew: Crew::default(),
        alive: Vec::new(),
        cut_off: Vec::new(),
        ended_jobs: Vec::new(),
        unreaped: VecDeque::new(),
        finished: Vec::new(),
        failures: Vec::new(),
        write_failure: None,
        status: None,
        stopping: false,
        interrupted: false,
        kill_at: None,
        announce_at: None,
        verdict_at: None,
    };
    supervisor.start_ranks(&job, &launch.programs)?;
    supervisor.await_ranks();
    supervisor.await_attached();
    supervisor.await_output();
    match supervisor.write_failure {
        Some(cause) => Err(Error::system("write the job's output", cause)),
        None => Ok(supervisor.status.unwrap_or(0)),
    }
}

enum Event {
    Reported(Namespace, u32, Report),
    Called(Call),
    Exited(Vec<(u32, Exit)>),
    Signal(Signal),
    OutputEnded(io::Result<()>),
}

#[derive(Clone)]
struct Inbox(Sender<Event>);

impl Inbox {
    fn post(&self, event: Event) {
        // Once the job is over nobody needs to know.
        let _ = self.0.send(event);
    }
}

struct Supervisor {
    keep_going: bool,
    /// How many more failed members to replace.
    respawns: u32,
    /// The time from SIGTERM to SIGKILL.
    patience: Duration,
    events: Receiver<Event>,
    inbox: Inbox,
    server: Server,
    spawner: Spawner,
    /// The first job, and its plan.
    job: Namespace,
    plan: JobPlan,
    output: Output,
    /// How many output threads have not ended.
    writing: usize,
    processes: Guarded,
    roster: Roster,
    crew: Crew,
    alive: Vec<(u32, Pid)>,
    /// Processes that their set has given up, and when to kill them if they are still there.
    cut_off: Vec<(Instant, u32)>,
    /// Jobs without a process, and when to have PMIx forget them.
    ended_jobs: Vec<(Instant, Namespace)>,
    /// Ended processes of an elastic job, and when their groups have had time to finish.
    unreaped: VecDeque<(Instant, Pid)>,
    /// Ranks whose proper exit the others have not been told of.
    finished: Vec<(Namespace, u32)>,
    /// Failures that will end the job once it is clear which came first.
    failures: Vec<Failure>,
    /// Why output was lost. It is told last, since the other pump may have ended by then.
    write_failure: Option<io::Error>,
    /// The status of the first failure.
    status: Option<u8>,
    stopping: bool,
    /// Whether a signal has asked the launcher to end.
    interrupted: bool,
    kill_at: Option<Instant>,
    announce_at: Option<Instant>,
    verdict_at: Option<Instant>,
}

impl Supervisor {
    fn start_ranks(&mut self, job: &Namespace, programs: &[Program]) -> Result<()> {
        let commands = programs.iter().flat_map(|Program { ranks, file, arguments, .. }| {
            let (file, arguments) = (file.clone(), arguments.clone());
            let command = Spawn { count: *ranks, file, arguments, ..Spawn::default() };
            std::iter::repeat_n(Rc::new(command), *ranks as usize)
        });
        for (rank, command) in (0..).zip(commands) {
            let variables = self.server.environment(job, &self.plan, rank)?;
            if let Err(cause) = self.start_process(job, rank, &command, variables) {
                // A job that was never whole is not worth going on with.
                self.stop_for(&spawn::failure(rank, &command.file, &cause));
            }
            for event in self.events.try_iter().collect::<Vec<_>>() {
                match event {
                    // The first numbers are for the ranks of this job.
                    Event::Called(_) | Event::Reported(_, _, Report::Spawns(..)) => {
                        self.inbox.post(event)
                    }
                    _ => self.handle(event),
                }
            }
            self.judge();
            if self.stopping {
                break;
            }
        }
        Ok(())
    }

    /// Returns the number of the process.
    fn start_process(
        &mut self,
        job: &Namespace,
        rank: u32,
        command: &Rc<Spawn>,
        variables: Vec<(OsString, OsString)>,
    ) -> io::Result<u32> {
        let started = self.spawner.start(self.roster.next_number(), command, variables)?;
        let number = self.roster.started();
        self.processes.add(started.pid);
        self.output.attach(number, started.out, started.errors);
        self.alive.push((number, started.pid));
        self.crew.0.insert(number, Hand::new(job, rank, started.pid, command));
        Ok(number)
    }

    fn await_ranks(&mut self) {
        while !self.roster.is_over() {
            let deadline = self.plan.elastic.then(|| self.enforce_deadlines()).flatten();
            let reap_at = self.unreaped.front().map(|(time, _)| *time);
            let times = [self.kill_at, self.announce_at, self.verdict_at, deadline, reap_at];
            self.handle_next(times.into_iter().flatten().min());
            self.judge();
            let now = Instant::now();
            if self.kill_at.take_if(|time| *time <= now).is_some() {
                self.signal_ranks(Signal::KILL);
            }
            if self.announce_at.take_if(|time| *time <= now).is_some() {
                self.announce_finished();
            }
            while let Some((_, group)) = self.unreaped.pop_front_if(|(time, _)| *time <= now) {
                self.processes.release(group);
            }
        }
    }

    /// Gives attached programs a moment to see the job end, before they lose their launcher.
    fn await_attached(&mut self) {
        let limit = after(self.patience);
        if !self.crew.0.is_empty() {
            self.announce_finished();
        }
        while !self.crew.0.is_empty() && self.handle_next(Some(limit)) {}
    }

    /// Gives what the ranks left behind, such as a `tee`, a moment to finish. A slow reader is
    /// waited for without limit, unless a signal has asked for the end.
    fn await_output(&mut self) {
        self.output.finish(self.kill_at.unwrap_or_else(|| after(self.patience)));
        while self.writing > 0 {
            let limit = self.interrupted.then(|| after(self.patience.max(Duration::from_secs(1))));
            if !self.handle_next(limit) {
                break;
            }
        }
    }

    /// Returns whether an event came before `limit`.
    fn handle_next(&mut self, limit: Option<Instant>) -> bool {
        let patience =
            limit.map_or(Duration::MAX, |limit| limit.saturating_duration_since(Instant::now()));
        self.events.recv_timeout(patience).map(|event| self.handle(event)).is_ok()
    }

    fn handle(&mut self, event: Event) {
        match event {
            Event::Reported(job, rank, report) => {
                if let Some(number) = self.crew.number_of(&job, rank) {
                    self.take_report(number, report);
                }
            }
            Event::Called(call) => self.take_call(call),
            Event::Exited(exits) => {
                exits.into_iter().for_each(|(rank, exit)| self.note_exit(rank, exit))
            }
            Event::Signal(Signal::CHILD) => self.collect_exits(),
            Event::Signal(signal) => self.pass_on(signal),
            Event::OutputEnded(result) => {
                self.writing -= 1;
                match result {
                    Ok(()) => {}
                    // The reader has seen enough, and the job ends as any command in a pipeline.
                    Err(cause) if cause.kind() == io::ErrorKind::BrokenPipe => {
                        self.stop(Signal::TERM, status_of(Signal::PIPE));
                    }
                    Err(cause) => {
                        self.write_failure = Some(cause);
                        self.stop(Signal::TERM, 1);
                    }
                }
            }
        }
    }

    fn take_report(&mut self, rank: u32, report: Report) {
        match report {
            Report::Connected => {
                self.crew.0.entry(rank).and_modify(|hand| hand.connected = true);
                for failure in self.roster.connected(rank) {
                    // Only ranks of the first job can end before any process has connected.
                    self.fail(&self.job.clone(), failure.rank, failure);
                }
            }
            Report::Finalized => self.roster.finalized(rank),
            // A program that was attached ends only itself.
            Report::Aborted { .. } if self.crew.0[&rank].attached => {}
            Report::Aborted { status, message } => {
                // Open MPI says N/A when it has no reason to give.
                let reason = match message.as_str() {
                    "" | "N/A" => String::new(),
                    _ => format!(": {message}"),
                };
                let how = format!("aborted the job with status {status}{reason}");
                // Only eight bits reach the shell, and they must not turn a failure into 0.
                let status = (status as u8).max((status != 0).into());
                self.stop_for(&Failure { rank, how, status, killed: false });
            }
            Report::Stands(standing) => self.note_standing(rank, standing),
            Report::Spawns(command, reply) => match self.launch(command) {
                Ok(numbers) => {
                    // Newcomers introduce themselves.
                    let first = &self.crew.0[&numbers[0]];
                    reply.started(first.errand.is_none().then_some(&first.job));
                }
                Err(why) => self.output.remark(&format!("for process {rank}: {why}")),
            },
        }
    }
}

fn after(delay: Duration) -> Instant {
    const NEVER: Duration = Duration::from_secs(1 << 32);
    Instant::now() + delay.min(NEVER)
}
