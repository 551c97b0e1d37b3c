//! What all sessions of one rank share: the launcher, the provider and the history of creations.
//!
//! It starts with the first session and lasts until the rank ends, because peers keep its address.

use std::cell::RefCell;
use std::collections::HashSet;
use std::ffi::{c_int, c_void};
use std::sync::atomic::AtomicU32;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use parking_lot::Mutex;
use tagweave_common::{Capabilities, Context, Log, Parameters, Result};
use tagweave_pml::parameters::{CID_EXCHANGE, COMM_VERBOSE, TIMING, VERBOSE};
use tagweave_pml::select::{Board, Selection};
use tagweave_pml::{Inbox, OpId, Pml, Registry};

use crate::elastic::{Joined, Lobby};
use crate::launcher::{self, Launcher, Placement};

/// The rank that this operating-system process is, and its id, which a forked child does not share.
static PROCESS: Mutex<Option<(Arc<Process>, u32)>> = Mutex::new(None);

thread_local! {
    /// The rank that this thread is, in [`local`](crate::local()).
    pub(crate) static THREAD_RANK: RefCell<Option<Arc<Process>>> = const { RefCell::new(None) };
}

pub(crate) struct Process {
    pub(crate) pml: Pml,
    pub(crate) launcher: Arc<dyn Launcher>,
    pub(crate) placement: Placement,
    pub(crate) parameters: Parameters,
    pub(crate) inbox: Inbox,
    pub(crate) comm_log: Log,
    pub(crate) timing: Log,
    /// Hashes of the memberships that have been through PMIx.
    pub(crate) constructed: Mutex<HashSet<u64>>,
    /// How many creations this rank has led.
    pub(crate) serial: AtomicU32,
    pub(crate) open_sessions: AtomicU32,
    /// What a process of another job needs in order to reach this one.
    pub(crate) card: Vec<u8>,
    pub(crate) joined: Mutex<Joined>,
    pub(crate) lobby: OnceLock<Arc<Lobby>>,
    /// Operations whose requests were dropped, with the buffers that they use.
    orphans: Mutex<Vec<(OpId, Box<dyn Send>)>>,
}

impl Process {
    /// The rank that the caller belongs to, started now if this is its first session.
    pub(crate) fn current(
        registry: &Registry,
        parameters: impl FnOnce() -> Result<Parameters>,
    ) -> Result<Arc<Self>> {
        if let Some(rank) = THREAD_RANK.with_borrow(Clone::clone) {
            return Ok(rank);
        }
        let mut slot = PROCESS.lock();
        if let Some((process, _)) = &*slot {
            return Ok(process.clone());
        }
        let began = Instant::now();
        let parameters = parameters()?;
        let programs_threads = tagweave_host::other_threads().unwrap_or_default();
        let process = Self::start(launcher::connect(&parameters)?, registry, parameters, began)?;
        process.find_bystanders(&programs_threads);
        *slot = Some((process.clone(), std::process::id()));
        finalize_at_exit();
        Ok(process)
    }

    pub(crate) fn start(
        launcher: Arc<dyn Launcher>,
        registry: &Registry,
        parameters: Parameters,
        began: Instant,
    ) -> Result<Arc<Self>> {
        let placement = launcher.placement();
        let Placement { me, job_size, local_size, local_rank, one_machine, .. } = placement;
        let log = |parameter| Log::new(parameters.get(parameter), me.index);
        let (comm_log, timing) = (log(&COMM_VERBOSE), log(&TIMING));
        let mut since = began;
        let mut phase = |name: &str| {
            timing.say(format_args!("timing: {name} took {:.1?}", since.elapsed()));
            since = Instant::now();
        };
        phase("reading parameters and reaching the launcher");

        let devices = &registry.devices(&parameters, local_rank);
        phase("finding RDMA devices");

        let context = Context {
            me,
            job_size,
            local_size,
            local_rank,
            one_machine,
            devices,
            parameters: &parameters,
            log: log(&VERBOSE),
        };
        let required = if parameters.get(&CID_EXCHANGE) == "pmix" {
            Capabilities::EXTENDED_CID
        } else {
            Capabilities::empty()
        };
        let (opened, card_key) =
            Selection::new(registry, &context, required)?.agree(&mut Store(&*launcher))?;
        phase("opening a provider and agreeing on it");

        let (inbox, card) = (Inbox::new()?, opened.card());
        let pml = Pml::new(opened, launcher.runtime(card_key, &inbox)?, inbox.clone(), &context);
        phase("subscribing to failures");
        Ok(Arc::new(Self {
            pml,
            launcher,
            placement,
            parameters,
            inbox,
            comm_log,
            timing,
            constructed: Mutex::default(),
            serial: AtomicU32::new(0),
            open_sessions: AtomicU32::new(0),
            card,
            joined: Mutex::default(),
            lobby: OnceLock::new(),
            orphans: Mutex::default(),
        }))
    }

    /// Takes the threads that there are, but for `programs`, to be those of libraries.
    pub(crate) fn find_bystanders(&self, programs: &[u32]) {
        if let Some(mut threads) = tagweave_host::other_threads() {
            threads.retain(|thread| !programs.contains(thread));
            self.pml.lock().set_bystanders(threads);
        }
    }

    /// A place for the launcher's answer, and the function that fills it and wakes a waiting rank.
    pub(crate) fn expect_answer<T: Send + Sync>(
        &self,
    ) -> (Arc<OnceLock<T>>, impl FnOnce(T) + Send + use<T>) {
        let (answer, inbox) = (Arc::new(OnceLock::new()), self.inbox.clone());
        (answer.clone(), move |value| {
            answer.get_or_init(|| value);
            inbox.wake();
        })
    }

    /// Keeps the buffer of a dropped request until its operation has ended. Waiting here instead
    /// would turn an early return with an error into a hang that never shows the error.
    pub(crate) fn adopt(&self, operation: OpId, buffer: Box<dyn Send>) {
        let mut orphans = self.orphans.lock();
        let mut core = self.pml.lock();
        core.cancel(operation);
        core.progress();
        if orphans.len() == orphans.capacity() || orphans.len() < 64 {
            orphans.retain(|(operation, _)| core.take(*operation).is_none());
        }
        orphans.push((operation, buffer));
    }

    /// Frees the buffers of dropped requests that have ended.
    pub(crate) fn release_orphans(&self) {
        let mut orphans = self.orphans.lock();
        let mut core = self.pml.lock();
        orphans.retain(|(operation, _)| core.take(*operation).is_none());
    }

    /// Sees the sends of dropped requests out, at the end of a rank that has not failed.
    pub(crate) fn finish_orphans(&self) {
        let orphans = self.orphans.lock();
        orphans.iter().for_each(|(operation, _)| self.pml.wait_for(*operation));
        if !orphans.is_empty() {
            self.pml.flush();
        }
    }
}

struct Store<'a>(&'a dyn Launcher);

impl Board for Store<'_> {
    fn share(&mut self, entries: &[(&str, &[u8])]) -> Result<()> {
        self.0.share(entries)
    }

    fn read(&mut self, index: u32, key: &str) -> Result<Vec<u8>> {
        self.0.read(index, key)
    }
}

/// A rank that exits with a session open does not finalize, so its launcher reports it.
#[allow(unsafe_code)]
fn finalize_at_exit() {
    unsafe extern "C" {
        /// As `atexit`, but the function is told the status.
        fn on_exit(function: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
    }
    extern "C" fn finalize(status: c_int, _: *mut c_void) {
        let Some(mut slot) = PROCESS.try_lock() else { return };
        let own = slot.take_if(|(_, pid)| *pid == std::process::id());
        if let Some(process) = own.and_then(|(process, _)| Arc::into_inner(process)) {
            if status == 0 {
                process.finish_orphans();
            }
            // In this order the launcher hears that the rank has left before any peer can miss it.
            process.launcher.finalize();
            drop(process.pml);
        }
    }
    // SAFETY: `finalize` ignores its pointer and cannot unwind.
    unsafe { on_exit(finalize, std::ptr::null_mut()) };
}
