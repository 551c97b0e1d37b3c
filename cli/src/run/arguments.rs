//! Reads the command line of `tagweave run`, and checks the job that it describes.

use std::env;
use std::ffi::OsString;
use std::process::ExitCode;

use clap::Parser;
use tagweave::Registry;
use tagweave_common::{Error, Result};
use tagweave_pmix::{JobPlan, Part, check_set_name};

use super::{BindTo, Launch, Options, Program};
use crate::spelling;

/// The command line of `tagweave run`.
#[derive(clap::Args)]
#[command(override_usage = "tagweave run [OPTIONS] -n <N> <PROGRAM>... [: -n <N> <PROGRAM>...]...")]
pub(crate) struct Arguments {
    #[command(flatten)]
    first: PartArguments,
    #[command(flatten)]
    options: Options,
}

#[derive(Parser)]
#[command(
    no_binary_name = true,
    override_usage = "tagweave run ... : -n <N> [--pset <NAME>] <PROGRAM>..."
)]
struct PartArguments {
    /// How many ranks run the program
    #[arg(short = 'n', long = "np", value_name = "N")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=i64::from(JobPlan::MAX_SIZE)))]
    ranks: u32,
    /// The name of their process set [default: app://0, app://1 and so on]
    #[arg(long, value_name = "NAME", value_parser = set_name)]
    pset: Option<String>,
    /// The program and its arguments; a lone `:` starts the next program
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    words: Vec<OsString>,
}

impl Arguments {
    pub fn run(self, registry: &Registry) -> Result<ExitCode> {
        let mut programs = Vec::new();
        let mut part = self.first;
        loop {
            let colon = part.words.iter().position(|word| word == ":");
            let rest = colon.map(|colon| part.words.split_off(colon));
            programs.push(part.into_program()?);
            let Some(rest) = rest else { break };
            part = spelling::parse(rest.into_iter().skip(1));
        }
        Launch { programs, options: self.options }.run(registry)
    }
}

impl PartArguments {
    fn into_program(self) -> Result<Program> {
        let mut words = self.words.into_iter();
        let file = words.next().ok_or_else(|| Error::argument("a program must come before `:`"))?;
        Ok(Program { ranks: self.ranks, set: self.pset, file, arguments: words.collect() })
    }
}

fn set_name(name: &str) -> Result<String, &'static str> {
    check_set_name(name).map(|()| name.into())
}

impl Launch {
    /// The job as PMIx will describe it, or why it cannot be launched.
    pub(super) fn plan(&self) -> Result<JobPlan> {
        let size: u64 = self.programs.iter().map(|program| u64::from(program.ranks)).sum();
        if !(1..=JobPlan::MAX_SIZE.into()).contains(&size) {
            return Err(Error::argument(format_args!(
                "a job has from 1 to {} ranks, not {size}",
                JobPlan::MAX_SIZE
            )));
        }
        let nodes = self.options.nodes.unwrap_or(1);
        if !(1..=size).contains(&nodes.into()) {
            return Err(Error::argument(format_args!(
                "--nodes {nodes} leaves a node empty: with {size} ranks it takes from 1 to {size}"
            )));
        }
        let elastic = self.options.elastic;
        if elastic && self.options.bind_to == Some(BindTo::Core) {
            return Err(Error::argument(
                "an elastic job's ranks are not bound: leave out --bind-to",
            ));
        }
        let part = |(number, program): (usize, &Program)| Part {
            name: program.set.clone().or_else(|| Some(format!("app://{number}"))),
            size: program.ranks,
        };
        let host = rustix::system::uname().nodename().to_string_lossy().into();
        Ok(JobPlan {
            parts: self.programs.iter().enumerate().map(part).collect(),
            host,
            nodes,
            elastic,
        })
    }

    /// What to tell a user who holds several nodes of a Slurm cluster, of which this fills one.
    pub(super) fn slurm_advice(&self) -> Option<String> {
        let number = |name| env::var(name).ok()?.parse::<u32>().ok();
        // Within a step the user has already spread the work, and runs one job on each node.
        let nodes = number("SLURM_JOB_NUM_NODES").filter(|&nodes| nodes > 1)?;
        if number("SLURM_STEP_NUM_TASKS").is_some_and(|tasks| tasks > 1) {
            return None;
        }
        let part = |program: &Program| {
            let words = std::iter::once(&program.file).chain(&program.arguments);
            format!("-n {} {}", program.ranks, tagweave_pmix::shell_words(words))
        };
        let parts = self.programs.iter().map(part).collect::<Vec<_>>().join(" : ");
        Some(format!(
            "this allocation has {nodes} nodes, but every rank starts on this one; to use them all:\n  \
             srun --mpi=pmix {parts}"
        ))
    }
}
