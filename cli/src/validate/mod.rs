//! `tagweave validate`: runs the conformance suite on a job.

mod pairs;
mod report;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use tagweave::{Rank, Registry, Result, Session};
use tagweave_conformance::{Outcome, Plan, Scale, Verdict};

use crate::job::JobOptions;
use crate::print;

/// Enough for every check, and not a power of two, which collectives find easiest.
const DEFAULT_RANKS: u32 = 3;

/// The command line of `tagweave validate`.
#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// Run only the checks whose names contain one of these
    #[arg(value_name = "FILTER")]
    filters: Vec<String>,
    /// Fewer sizes and rounds, for an emulated machine
    #[arg(long, conflicts_with = "large")]
    quick: bool,
    /// Also messages of over 4 GiB, and a flood of 1 GiB
    #[arg(long)]
    large: bool,
    /// End the job when one check takes longer [default: 100, or 600 with --large]
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    deadline: Option<Duration>,
    /// Also time pairs of nodes, and write hosts, versions and all results as JSON
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
    /// Print the names of the checks, and run none
    #[arg(long, conflicts_with = "report")]
    list: bool,
    #[command(flatten)]
    job: JobOptions,
}

impl Arguments {
    pub fn run(self, registry: &Registry) -> Result<ExitCode> {
        let scale = match (self.quick, self.large) {
            (true, _) => Scale::Quick,
            (_, true) => Scale::Large,
            _ => Scale::Standard,
        };
        let plan = Plan { filters: self.filters.clone(), scale, deadline: self.deadline };
        let names = plan.names()?;
        if self.list {
            return print::line(names.join("\n")).map(|()| ExitCode::SUCCESS);
        }
        self.job.run(registry, DEFAULT_RANKS, |session| self.rank(session, &plan, registry))
    }

    fn rank(&self, session: Session, plan: &Plan, registry: &Registry) -> Result<bool> {
        let world = session.group("mpi://WORLD")?;
        let speaks = world.rank() == Some(Rank(0));
        let say = |text: String| if speaks { print::line(text) } else { Ok(()) };
        if let (true, Some(file)) = (speaks, &self.report) {
            print::require_writable(file)?;
        }
        let ranks = if world.size() == 1 { "rank" } else { "ranks" };
        say(format!("checking {} on {} {ranks}", session.provider(), world.size()))?;

        let outcomes = plan.run(session, |outcome| say(describe(outcome)))?;
        if let Some(file) = &self.report {
            report::write(file, registry, plan, &outcomes)?.into_iter().try_for_each(say)?;
        }
        let count = |is: fn(&Verdict) -> bool| outcomes.iter().filter(|it| is(&it.verdict)).count();
        let passed = count(|verdict| *verdict == Verdict::Passed);
        let failed = count(|verdict| matches!(verdict, Verdict::Failed(_)));
        let skipped = outcomes.len() - passed - failed;
        let skipped = if skipped == 0 { String::new() } else { format!("{skipped} skipped\n") };
        say(format!("\n{skipped}{passed} passed, {failed} failed"))?;
        // One status is enough, and another rank's would stop the job before the count is out.
        Ok(failed == 0 || !speaks)
    }
}

fn describe(Outcome { name, verdict, seconds }: &Outcome) -> String {
    match verdict {
        Verdict::Passed if *seconds < 1.0 => format!("ok       {name}"),
        Verdict::Passed => format!("ok       {name} ({seconds:.1} s)"),
        Verdict::Skipped(why) => format!("skipped  {name} ({why})"),
        Verdict::Failed(why) => format!("FAILED   {name}\n{why}").replace('\n', "\n           "),
    }
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let time = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    time.filter(|time| !time.is_zero()).ok_or("expected a number of seconds above zero")
}
