//! A program's, or a library's, own handle on the job.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use parking_lot::Mutex;
use tagweave_common::parameters::{Origin, Spec, nearest};
use tagweave_common::{Error, Parameters, PeerId, Properties, Result};
use tagweave_pml::{Counters, Members, Registry};

use crate::process::Process;
use crate::{Communicator, Group, launcher};

pub(crate) const WORLD: &str = "mpi://WORLD";
const SELF: &str = "mpi://SELF";

/// An open connection to the job, from which groups and communicators are made.
///
/// A process may open and close any number of sessions, at once or in turn. Every process of the
/// job must open a first one, which waits for the others; later opens are local. A session closes
/// when it and its communicators have been dropped, once all that it sent has left the process.
#[derive(Clone)]
pub struct Session(pub(crate) Arc<Shared>);

type ErrorHandler = Arc<dyn Fn(&Session, &Error) + Send + Sync>;

pub(crate) struct Shared {
    pub(crate) process: Arc<Process>,
    error_handler: Mutex<Option<ErrorHandler>>,
}

impl Session {
    /// Opens a session with the parameters that the launcher, the environment and files give.
    pub fn open() -> Result<Self> {
        Self::builder().open()
    }

    /// Starts to describe a session with parameters or providers of the program's own.
    pub fn builder() -> Builder {
        Builder::default()
    }

    pub(crate) fn new(process: Arc<Process>) -> Self {
        process.open_sessions.fetch_add(1, Ordering::Relaxed);
        Self(Arc::new(Shared { process, error_handler: Mutex::default() }))
    }

    /// The names of the process sets: `mpi://WORLD`, `mpi://SELF` and the launcher's own.
    pub fn process_sets(&self) -> Result<Vec<String>> {
        Ok([WORLD, SELF]
            .into_iter()
            .map(String::from)
            .chain(self.0.process.launcher.process_sets()?)
            .collect())
    }

    /// The group of a process set.
    pub fn group(&self, process_set: &str) -> Result<Group> {
        let Process { placement, launcher, .. } = &*self.0.process;
        let me = placement.me;
        let members = if process_set.eq_ignore_ascii_case(WORLD) {
            Members::range(PeerId { index: 0, ..me }, placement.job_size)
        } else if process_set.eq_ignore_ascii_case(SELF) {
            Members::range(me, 1)
        } else {
            let names = self.process_sets()?;
            if !names.iter().any(|name| name == process_set) {
                let nearest =
                    nearest(process_set, names.iter().map(String::as_str)).unwrap_or(WORLD);
                return Err(Error::argument(format_args!(
                    "there is no process set `{process_set}`; the nearest is `{nearest}`"
                )));
            }
            launcher.process_set(process_set)?
        };
        Ok(Group { members, me })
    }

    /// A new communicator of all processes of the job. All of them call this.
    pub fn world(&self) -> Result<Communicator> {
        self.create_from_group(&self.group(WORLD)?, WORLD)
    }

    /// The name of the provider that carries this process's messages, such as `shm,tcp`.
    pub fn provider(&self) -> &'static str {
        self.0.process.pml.provider_name()
    }

    /// That provider's tag layout, and with it the limits on tags, ranks and CIDs.
    pub fn properties(&self) -> &Properties {
        self.0.process.pml.properties()
    }

    /// The parameters in force.
    pub fn parameters(&self) -> &Parameters {
        &self.0.process.parameters
    }

    /// A number that the processes on this node share.
    pub fn node(&self) -> u32 {
        self.0.process.placement.node
    }

    /// What this process has sent and received, in all its sessions.
    pub fn counters(&self) -> Counters {
        self.0.process.pml.lock().counters()
    }

    /// Has `handler` see each error of this session's messages, collectives and creations before
    /// the failing call returns it. The handler is lent the session; one that owned a clone of
    /// it, or one of its communicators, would keep it open for ever.
    pub fn on_error(&self, handler: impl Fn(&Session, &Error) + Send + Sync + 'static) {
        *self.0.error_handler.lock() = Some(Arc::new(handler));
    }

    /// Ends every process of the job. The launcher prints `why` and exits with `status`.
    ///
    /// # Panics
    /// Under [`local`](crate::local()), where that is how a rank ends.
    pub fn abort(&self, status: u8, why: &str) -> ! {
        self.0.process.launcher.end_job(status, why);
        panic!("the job was aborted with status {status}: {why}")
    }

    /// Shows an error to the handler. The caller does not hold the lock.
    #[cold]
    pub(crate) fn report(&self, error: Error) -> Error {
        let handler = self.0.error_handler.lock().clone();
        if let Some(handler) = handler {
            handler(self, &error);
        }
        error
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        // A panic must reach the launcher, not wait for a peer to read.
        if self.process.open_sessions.fetch_sub(1, Ordering::Relaxed) == 1
            && !std::thread::panicking()
        {
            self.process.pml.wait(|core| (!core.is_exchanging()).then_some(()));
            self.process.pml.flush();
        }
    }
}

impl fmt::Debug for Session {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Session").field("provider", &self.provider()).finish_non_exhaustive()
    }
}

/// The settings of a session that is still to be opened.
///
/// ```
/// let session = tagweave::Session::builder().set("pml", "tcp").open()?;
/// assert_eq!(session.provider(), "tcp");
/// # Ok::<(), tagweave::Error>(())
/// ```
#[derive(Clone, Default)]
pub struct Builder {
    pub(crate) registry: Registry,
    settings: Vec<(String, String)>,
}

impl Builder {
    /// Sets a parameter, over what any other source says. `tagweave info --params` lists them.
    pub fn set(mut self, name: &str, value: &str) -> Self {
        self.settings.push((name.into(), value.into()));
        self
    }

    /// Chooses among these components instead of the built-in ones.
    pub fn registry(self, registry: Registry) -> Self {
        Self { registry, ..self }
    }

    /// Every parameter that a session with these components takes.
    pub fn specs(&self) -> Vec<&'static Spec> {
        self.registry.specs().into_iter().chain(launcher::parameters()).collect()
    }

    /// Opens the session. A process's first session fixes its parameters, so a later one that
    /// sets another value is refused.
    pub fn open(self) -> Result<Session> {
        let process = Process::current(&self.registry, || self.parameters())?;
        let wanted = self.apply(process.parameters.clone())?;
        for (fixed, wanted) in process.parameters.iter().zip(wanted.iter()) {
            if fixed.spec.kind.parse(&fixed.text).ok() != wanted.spec.kind.parse(&wanted.text).ok()
            {
                let (name, value) = (fixed.spec.name, &fixed.text);
                return Err(Error::Parameter(format!("`{name}` is `{value}` since this process's first session, and cannot change").into()));
            }
        }
        Ok(Session::new(process))
    }

    pub(crate) fn parameters(&self) -> Result<Parameters> {
        let mut parameters = Parameters::new(self.specs());
        parameters.load(None)?;
        self.apply(parameters)
    }

    fn apply(&self, mut parameters: Parameters) -> Result<Parameters> {
        self.settings
            .iter()
            .try_for_each(|(name, value)| parameters.set(name, value, Origin::Code))?;
        Ok(parameters)
    }
}
