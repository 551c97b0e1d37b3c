//! `tagweave bench`: times messages between two ranks.

mod crossing;
mod measure;
mod plot;
mod rounds;
mod workload;

use std::path::PathBuf;
use std::process::ExitCode;

use serde_json::json;
use tagweave::{Error, Rank, Registry, Result, Session};

pub(crate) use self::measure::{Bench, Measurement};
pub(crate) use self::workload::{Kind, Workload};
use crate::job::JobOptions;
use crate::print;

/// The command line of `tagweave bench`.
#[derive(clap::Args)]
#[command(after_help = Kind::help())]
pub(crate) struct Arguments {
    /// What to time [default: a sweep over sizes; with --plain, the standard set]
    #[arg(value_name = "WORKLOAD:ARG")]
    workloads: Vec<Workload>,
    /// Print only WORKLOAD:ARG, value, unit, and a cache line's crossing in ns before and after
    #[arg(long, conflicts_with = "json")]
    plain: bool,
    /// Print the results as JSON
    #[arg(long)]
    json: bool,
    /// Also draw the results
    #[arg(long, value_name = "FILE.svg")]
    plot: Option<PathBuf>,
    #[command(flatten)]
    job: JobOptions,
}

impl Arguments {
    pub fn run(mut self, registry: &Registry) -> Result<ExitCode> {
        self.job.ranks.map_or(Ok(()), |ranks| require_two(ranks as usize))?;
        if self.workloads.is_empty() {
            self.workloads = if self.plain { Workload::standard_set() } else { Workload::sweep() };
        }
        self.job.run(registry, 2, |session| self.rank(&session).map(|()| true))
    }

    fn rank(&self, session: &Session) -> Result<()> {
        let world = session.world()?;
        require_two(world.size())?;
        let (reports, provider) = (world.rank() == Rank(0), session.provider());
        if let (true, Some(file)) = (reports, &self.plot) {
            print::require_writable(file)?;
        }
        let mut bench = Bench::new(&world, &self.workloads)?;
        let mut results = Vec::new();
        for &workload in &self.workloads {
            results.push(bench.measure(workload)?);
            if reports {
                self.show_latest(provider, &results)?;
            }
        }
        if reports && self.json {
            print::line(print::json(&json!({ "provider": provider, "results": results })))?;
        }
        match &self.plot {
            Some(file) if reports => print::save(file, &plot::draw(provider, &results)?),
            _ => Ok(()),
        }
    }

    /// Each row appears as soon as it is measured, which shows progress through any launcher.
    fn show_latest(&self, provider: &str, results: &[Measurement]) -> Result<()> {
        let Some((latest, earlier)) = results.split_last().filter(|_| !self.json) else {
            return Ok(());
        };
        let &Measurement { workload, value, unit, lowest, highest, crossing_ns } = latest;
        if self.plain {
            let [before, after] = crossing_ns.unwrap_or_default();
            return print::line(format_args!(
                "{workload} {value:.4} {unit} {before:.0} {after:.0}"
            ));
        }
        if earlier.is_empty() {
            print::line(format_args!("two ranks over {provider}: median (lowest to highest)"))?;
        }
        if earlier.last().is_none_or(|previous| previous.workload.kind != workload.kind) {
            print::line(format_args!("\n{}: {}", workload.kind.name(), workload.kind.meaning()))?;
        }
        let (argument, range) =
            (workload.kind.label(workload.argument), format!("({lowest:.3} to {highest:.3})"));
        let (done, all) = (results.len(), self.workloads.len());
        print::line(format_args!(
            "{argument:>10} {value:>11.3} {unit:<4} {range:<26} [{done}/{all}]"
        ))
    }
}

fn require_two(ranks: usize) -> Result<()> {
    if ranks == 2 {
        return Ok(());
    }
    Err(Error::argument(format_args!(
        "`bench` takes two ranks, not {ranks}; `validate --report` times the pairs of a larger job"
    )))
}
