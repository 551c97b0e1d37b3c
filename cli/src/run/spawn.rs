//! Starts the process of one rank.

use std::env;
use std::ffi::{OsStr, OsString};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use rustix::process::{Pid, Resource, Rlimit, getrlimit, setrlimit};
use rustix::thread::CpuSet;
use tagweave_common::parameters::{ENVIRONMENT_PREFIX, TUNE_VARIABLE};
use tagweave_common::{Error, Parameters, Result};
use tagweave_pmix::{Errand, Spawn};

use super::roster::Failure;
use super::{BindTo, Launch, binding, input, os};

/// The launcher holds two pipes and a PMIx connection for each rank, and a few files of its own.
const FILES_PER_RANK: u64 = 3;
const FILES_BESIDES: u64 = 32;

/// What the ranks of a job have in common.
pub(super) struct Spawner {
    environment: Vec<(OsString, OsString)>,
    places: Vec<CpuSet>,
    files: os::Files,
}

/// A rank that is running, as the leader of a process group of its own.
pub(super) struct Started {
    pub pid: Pid,
    pub out: OwnedFd,
    pub errors: OwnedFd,
}

impl Spawner {
    /// Copies the launcher's environment as it is now, and raises its limit on open files.
    pub fn new(launch: &Launch, size: u32, parameters: &Parameters) -> Result<Self> {
        let files = os::Files::now();
        require_files(size)?;
        setrlimit(Resource::Nofile, Rlimit { current: files.limit.maximum, ..files.limit })
            .map_err(|cause| Error::system("raise the limit on open files", cause))?;

        // Open MPI 4.1 otherwise takes itself for a lone process, as it does not know this launcher.
        let mut environment = vec![("OMPI_MCA_schizo".into(), "^orte".into())];
        if launch.options.keeps_going() {
            // Not Open MPI's variable, which would make a stock library expect its own launcher.
            environment.push((format!("{ENVIRONMENT_PREFIX}mpi_ft_enable").into(), "true".into()));
        }
        environment.extend(env::vars_os().filter(|(name, _)| !is_from_another_launcher(name)));
        environment.extend(launch.options.settings.variables(parameters));
        // Ranks that come and go would end up sharing some cores and leaving others idle.
        let bind_to =
            if launch.options.elastic { Some(BindTo::None) } else { launch.options.bind_to };
        Ok(Self { environment, places: binding::places(bind_to, size), files })
    }

    /// The variables that set the ranks' parameters.
    pub fn parameters(&self) -> impl Iterator<Item = &(OsString, OsString)> {
        self.environment.iter().filter(|(name, _)| {
            name == TUNE_VARIABLE || name.to_string_lossy().starts_with(ENVIRONMENT_PREFIX)
        })
    }

    /// Starts `rank`, which finds its PMIx server through `variables`.
    pub fn start(
        &self,
        rank: u32,
        program: &Spawn,
        variables: Vec<(OsString, OsString)>,
    ) -> io::Result<Started> {
        let mut command = Command::new(&program.file);
        command
            .args(&program.arguments)
            .env_clear()
            .envs(self.environment.iter().map(|(name, value)| (name, value)))
            .envs(program.variables.iter().map(|(name, value)| (name, value)))
            .envs(variables)
            .process_group(0)
            .stdin(if rank == 0 { input::for_first_rank()? } else { Stdio::null() })
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        if !program.folder.as_os_str().is_empty() {
            command.current_dir(&program.folder);
        }
        os::confine(&mut command, self.places.get(rank as usize).copied(), self.files.clone());
        let mut child = command.spawn()?;
        let (out, errors) = child.stdout.take().zip(child.stderr.take()).expect("both are piped");
        Ok(Started { pid: Pid::from_child(&child), out: out.into(), errors: errors.into() })
    }
}

/// Checks that the launcher may open enough files for `size` ranks.
pub(super) fn require_files(size: u32) -> Result<()> {
    let needed = u64::from(size) * FILES_PER_RANK + FILES_BESIDES;
    match getrlimit(Resource::Nofile).maximum.filter(|&limit| limit < needed) {
        Some(limit) => Err(Error::unavailable(format_args!(
            "{size} ranks need {needed} open files in the launcher, and `ulimit -Hn` allows {limit}"
        ))),
        None => Ok(()),
    }
}

/// Why `program` did not start, with the status that a shell would give.
pub(super) fn failure(rank: u32, program: &OsStr, cause: &io::Error) -> Failure {
    let file = program.to_string_lossy();
    let (status, why) = match cause.kind() {
        io::ErrorKind::NotFound
            if file.contains('/') && std::fs::exists(program).unwrap_or(false) =>
        {
            (127, "the interpreter that it names was not found".into())
        }
        io::ErrorKind::NotFound if file.contains('/') => (127, "there is no such file".into()),
        io::ErrorKind::NotFound if std::fs::exists(program).unwrap_or(false) => {
            (127, format!("it is not on the PATH (the one in this folder is ./{file})"))
        }
        io::ErrorKind::NotFound => (127, "it is not on the PATH".into()),
        _ => (126, cause.to_string()),
    };
    Failure { rank, how: format!("could not start `{file}`: {why}"), status, killed: false }
}

/// A launcher that is itself a rank must not show its ranks the way to its own server.
fn is_from_another_launcher(name: &OsString) -> bool {
    let name = name.to_string_lossy();
    name.starts_with("PMIX_SERVER_URI") || name.starts_with("PMIX_DSTORE_") || Errand::uses(&name)
}
