//! Runs a subcommand on every rank of a job: the launcher's job, or else one that it starts.

use std::env;
use std::process::ExitCode;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tagweave::{Builder, Communicator, Error, Registry, Result, Session};
use tagweave_common::parameters::Origin;
use tagweave_pmix::{JobPlan, is_launched};

use crate::Settings;
use crate::run::{BindTo, Launch, Options};

/// The job that a subcommand starts when no launcher has started it.
#[derive(clap::Args)]
#[command(next_help_heading = "The job")]
pub(crate) struct JobOptions {
    /// How many ranks to start
    #[arg(short = 'n', long = "np", value_name = "N")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=i64::from(JobPlan::MAX_SIZE)))]
    pub ranks: Option<u32>,
    /// Make this machine look like K nodes
    #[arg(long, value_name = "K", value_parser = clap::value_parser!(u32).range(1..))]
    nodes: Option<u32>,
    /// Where ranks may run [default: core if each can have its own, else none]
    #[arg(long, value_name = "WHAT")]
    bind_to: Option<BindTo>,
    /// Run the ranks as threads of this process, which needs no PMIx
    #[arg(long, conflicts_with_all = ["nodes", "bind_to"])]
    threads: bool,
    #[command(flatten)]
    settings: Settings,
}

impl JobOptions {
    /// Has every rank call `rank`, which returns whether it succeeded.
    pub fn run(
        &self,
        registry: &Registry,
        default_ranks: u32,
        rank: impl Fn(Session) -> Result<bool> + Sync,
    ) -> Result<ExitCode> {
        let (builder, ranks) = (self.builder(registry)?, self.ranks.unwrap_or(default_ranks));
        let succeeded = match (self.threads, is_launched()?) {
            (true, false) => builder.local(ranks, rank)?.into_iter().all(|succeeded| succeeded),
            (true, true) => {
                return Err(Error::argument(
                    "--threads starts a job of its own, so run it without a launcher",
                ));
            }
            (false, true) => rank(self.vet(builder.open()?)?)?,
            (false, false) => {
                let (nodes, bind_to, settings) = (self.nodes, self.bind_to, self.settings.clone());
                let options = Options { nodes, bind_to, settings, ..Options::default() };
                return Launch::of_this_executable(ranks, env::args_os().skip(1), options)?
                    .run(registry);
            }
        };
        Ok(if succeeded { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }

    fn builder(&self, registry: &Registry) -> Result<Builder> {
        let parameters = self.settings.parameters(registry)?;
        let given = parameters.iter().filter(|setting| setting.origin != Origin::Default);
        let builder = Session::builder().registry(registry.clone());
        Ok(given.fold(builder, |builder, setting| builder.set(setting.spec.name, &setting.text)))
    }

    fn vet(&self, session: Session) -> Result<Session> {
        let size = session.group("mpi://WORLD")?.size();
        match self.ranks {
            Some(asked) if asked as usize != size => Err(Error::argument(format_args!(
                "-n {asked} was given, but the launcher has started {size} ranks; leave it out"
            ))),
            _ => Ok(session),
        }
    }
}

/// Gives every member all members' values, by rank.
pub(crate) fn share<T: Serialize + DeserializeOwned>(
    communicator: &Communicator,
    value: &T,
) -> Result<Vec<T>> {
    let failed = |cause| Error::system("exchange descriptions with the other ranks", cause);
    let mut own = serde_json::to_vec(value).map_err(failed)?;
    own.push(b'\n');
    let lengths = communicator.all_gather(&[own.len()])?;
    let all = communicator.all_gather_varying(&own, &lengths)?;
    serde_json::Deserializer::from_slice(&all).into_iter().map(|one| one.map_err(failed)).collect()
}
