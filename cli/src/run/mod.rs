//! `tagweave run`: starts the ranks of a job on this machine and sees them to their end.
//!
//! One thread, the supervisor, makes every decision. PMIx, signals and output have threads of
//! their own that only send it events, so nothing that blocks can keep it from ending the job.

mod arguments;
mod binding;
pub(crate) mod control;
mod crew;
mod guard;
mod input;
mod lines;
mod os;
mod output;
mod roster;
mod signals;
mod spawn;
mod supervisor;

use std::ffi::OsString;
use std::process::ExitCode;

use tagweave::Registry;
use tagweave_common::{Error, Result};

pub(crate) use self::arguments::Arguments;
pub(crate) use self::guard::{GUARD, Guard};
use crate::Settings;

/// A job to launch.
#[derive(Clone, Debug)]
pub struct Launch {
    /// Its programs, whose ranks follow each other.
    pub programs: Vec<Program>,
    /// What holds for all of them.
    pub options: Options,
}

/// One program of a job, and the ranks that run it.
#[derive(Clone, Debug)]
pub struct Program {
    /// How many ranks run it.
    pub ranks: u32,
    /// The name of their process set, if not `app://N` for the Nth program.
    pub set: Option<String>,
    /// The file to run, or its name on the path.
    pub file: OsString,
    /// Its arguments.
    pub arguments: Vec<OsString>,
}

/// The options that hold for a whole job.
#[derive(Clone, Debug, Default, clap::Args)]
pub struct Options {
    /// Make this machine look like K nodes, each with a block of the ranks
    #[arg(long, value_name = "K", value_parser = clap::value_parser!(u32).range(1..))]
    pub nodes: Option<u32>,
    /// Where ranks may run [default: core if each can have its own, else none]
    #[arg(long, value_name = "WHAT")]
    pub bind_to: Option<BindTo>,
    /// When a rank fails, tell the others and let them go on
    #[arg(long)]
    pub keep_going: bool,
    /// Let the job grow and shrink while it runs; implies --keep-going
    #[arg(long)]
    pub elastic: bool,
    /// Replace up to N members of a versioned set that fail
    #[arg(long, value_name = "N", default_value_t = 0, requires = "elastic")]
    pub respawn: u32,
    /// Start each line of output with the rank that wrote it
    #[arg(long)]
    pub tag_output: bool,
    /// The job's parameters.
    #[command(flatten)]
    pub settings: Settings,
}

/// Where ranks may run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum BindTo {
    /// Each on one core, in turn
    Core,
    /// Wherever the launcher may
    None,
}

impl Options {
    fn keeps_going(&self) -> bool {
        self.keep_going || self.elastic
    }
}

impl Launch {
    /// A job of `ranks` copies of this executable with these arguments.
    pub fn of_this_executable(
        ranks: u32,
        arguments: impl IntoIterator<Item = impl Into<OsString>>,
        options: Options,
    ) -> Result<Self> {
        let file = std::env::current_exe()
            .map_err(|cause| Error::system("find this executable", cause))?;
        let arguments = arguments.into_iter().map(Into::into).collect();
        Ok(Self {
            programs: vec![Program { ranks, set: None, file: file.into(), arguments }],
            options,
        })
    }

    /// Runs the job to its end, and returns the status to exit with. Its parameters must be
    /// those of `registry`.
    ///
    /// The process becomes the launcher, with its signals and PMIx, so it can do this only once.
    /// Its `main` must be [`crate::main`], which the launcher starts again as its guard.
    pub fn run(&self, registry: &Registry) -> Result<ExitCode> {
        supervisor::supervise(self, registry).map(ExitCode::from)
    }
}
