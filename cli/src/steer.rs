//! `tagweave ps`, `grow`, `shrink` and `attach`, which steer a running elastic job.

use std::ffi::OsString;
use std::io::ErrorKind;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{self, Command, ExitCode};
use std::thread;
use std::time::Duration;

use rustix::io::{FdFlags, fcntl_setfd};
use tagweave::{Error, Result};

use crate::print;
use crate::run::control::{Listing, Remote, Reply, Request, State, Whom};

/// How often `--wait` asks.
const POLL: Duration = Duration::from_millis(10);

#[derive(clap::Args)]
struct Job {
    /// The job, by the process id of its launcher [default: your only elastic job]
    #[arg(long, value_name = "PID")]
    job: Option<u32>,
}

#[derive(clap::Args)]
pub(crate) struct Ps {
    /// Only this job, by the process id of its launcher
    #[arg(long, value_name = "PID")]
    job: Option<u32>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
struct Change {
    #[command(flatten)]
    job: Job,
    /// The set to change [default: the job's only one]
    #[arg(long, value_name = "NAME")]
    pset: Option<String>,
    /// Return only once the change is made
    #[arg(long)]
    wait: bool,
}

#[derive(clap::Args)]
pub(crate) struct Grow {
    /// How many processes to add
    #[arg(value_name = "N", value_parser = count)]
    count: u32,
    #[command(flatten)]
    change: Change,
}

#[derive(clap::Args)]
pub(crate) struct Shrink {
    /// How many members to ask to leave, from the highest rank down
    #[arg(value_name = "N", value_parser = count)]
    #[arg(required_unless_present = "id")]
    count: Option<u32>,
    /// Ask this process instead, as `tagweave ps` numbers it
    #[arg(long, conflicts_with = "count")]
    id: Option<u32>,
    /// Kill those that have not exited after so many seconds
    #[arg(long, value_name = "SECONDS", default_value = "30", value_parser = seconds)]
    deadline: Duration,
    #[command(flatten)]
    change: Change,
}

#[derive(clap::Args)]
pub(crate) struct Attach {
    #[command(flatten)]
    job: Job,
    /// The program and its arguments
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    words: Vec<OsString>,
}

impl Ps {
    pub fn run(self) -> Result<ExitCode> {
        let jobs = match self.job {
            Some(_) => vec![Job { job: self.job }.find()?],
            None => Remote::all(),
        };
        let (mut processes, mut outcome) = (Vec::new(), Ok(ExitCode::SUCCESS));
        for job in &jobs {
            match list(job) {
                Ok(listed) => processes.extend(listed),
                // A job may end while the others are asked.
                Err(_) if self.job.is_none() && !job.is_running() => {}
                Err(error) => outcome = Err(error),
            }
        }
        print::line(if self.json { print::json(&processes) } else { table(&processes) })?;
        outcome
    }
}

impl Grow {
    pub fn run(self) -> Result<ExitCode> {
        let request = Request::Grow { set: self.change.pset.clone(), count: self.count };
        self.change.make(&request, |id, now| match now {
            Some(process) => Ok(process.state != State::Joining),
            None => Err(Error::unavailable(format_args!(
                "process {id} ended before it had joined; `tagweave ps` shows whether \
                 `--respawn` has replaced it"
            ))),
        })
    }
}

impl Shrink {
    pub fn run(self) -> Result<ExitCode> {
        let whom = self.id.map_or(Whom::Last(self.count.unwrap_or_default()), Whom::Process);
        let (set, deadline) = (self.change.pset.clone(), self.deadline);
        self.change.make(&Request::Shrink { set, whom, deadline }, |_, now| Ok(now.is_none()))
    }
}

impl Change {
    /// `is_done` is given the id of a process that the request was about, and its line if it lives.
    fn make(
        &self,
        request: &Request,
        is_done: impl Fn(u32, Option<&Listing>) -> Result<bool>,
    ) -> Result<ExitCode> {
        let job = self.job.find()?;
        let mut processes = ask(&job, request)?.0.processes;
        for process in processes.iter_mut().filter(|_| self.wait) {
            *process = loop {
                let now = list(&job)?.into_iter().find(|now| now.id == process.id);
                if is_done(process.id, now.as_ref())? {
                    break now.unwrap_or(Listing { state: State::Left, ..process.clone() });
                }
                thread::sleep(POLL);
            };
        }
        print::line(table(&processes))?;
        Ok(ExitCode::SUCCESS)
    }
}

impl Attach {
    pub fn run(self) -> Result<ExitCode> {
        let program = self.words[0].to_string_lossy();
        let request = Request::Attach { pid: process::id(), program: program.clone().into() };
        let (Reply { variables, .. }, connection) = ask(&self.job.find()?, &request)?;
        // The program holds the connection without knowing it, so the launcher sees it end.
        let cause = match fcntl_setfd(&connection, FdFlags::empty()) {
            Ok(()) => Command::new(&self.words[0]).args(&self.words[1..]).envs(variables).exec(),
            Err(cause) => cause.into(),
        };
        Err(Error::system(format_args!("start `{program}`"), cause))
    }
}

impl Job {
    fn find(&self) -> Result<Remote> {
        let mut jobs = Remote::all();
        jobs.retain(|job| self.job.is_none_or(|wanted| wanted == job.id));
        if jobs.len() > 1 {
            let ids: Vec<_> = jobs.iter().map(|job| job.id.to_string()).collect();
            let why = format!("name one of your elastic jobs with --job: {}", ids.join(", "));
            return Err(Error::argument(why));
        }
        jobs.pop().ok_or_else(|| {
            let which = self.job.map(|id| format!(" {id}")).unwrap_or_default();
            Error::unavailable(format_args!(
                "you have no elastic job{which} on this machine: \
                 start it with `tagweave run --elastic`, and with the same TMPDIR"
            ))
        })
    }
}

fn ask(job: &Remote, request: &Request) -> Result<(Reply, UnixStream)> {
    let (reply, connection) = job.ask(request).map_err(|cause| {
        let doing = format_args!("reach job {}", job.id);
        match cause.kind() {
            ErrorKind::WouldBlock => Error::system(doing, "it does not answer; is it suspended?"),
            ErrorKind::NotFound | ErrorKind::ConnectionRefused | ErrorKind::ConnectionReset => {
                Error::system(doing, "it has ended")
            }
            _ => Error::system(doing, cause),
        }
    })?;
    Ok((reply.map_err(Error::unavailable)?, connection))
}

fn list(job: &Remote) -> Result<Vec<Listing>> {
    Ok(ask(job, &Request::List)?.0.processes)
}

fn table(processes: &[Listing]) -> String {
    fn or_dash(value: Option<impl ToString>) -> String {
        value.map_or("-".into(), |value| value.to_string())
    }
    let row = |Listing { job, id, pid, set, version, rank, state, program }: &Listing| {
        let [job, id, pid] = [job, id, pid].map(u32::to_string);
        let (set, state) = (or_dash(set.as_ref()), format!("{state:?}").to_lowercase());
        [job, id, pid, set, or_dash(*version), or_dash(*rank), state, program.clone()]
    };
    let head = ["JOB", "ID", "PID", "SET", "VERSION", "RANK", "STATE", "PROGRAM"].map(String::from);
    let rows: Vec<_> = [head].into_iter().chain(processes.iter().map(row)).collect();
    let widths: [_; 8] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].len()).max().unwrap_or(0));
    let line = |row: &[String; 8]| {
        let cells = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  "));
        cells.collect::<String>().trim_end().to_owned()
    };
    rows.iter().map(line).collect::<Vec<_>>().join("\n")
}

fn count(text: &str) -> Result<u32, &'static str> {
    text.parse().ok().filter(|count| *count > 0).ok_or("it is a number of processes, from 1")
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let time = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    time.ok_or("it is a number of seconds, such as 30 or 0.5")
}
