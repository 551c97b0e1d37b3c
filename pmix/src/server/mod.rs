//! The PMIx server that a launcher hosts for the ranks of one machine.

#![allow(unsafe_code)]

mod door;
mod plan;
mod spawn;
mod upcalls;

use std::collections::HashSet;
use std::ffi::{CStr, CString, OsStr, OsString, c_char};
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{env, fs, ptr};

use parking_lot::Mutex;
use tagweave_common::{Error, Parameters, PeerId, Result};
use tagweave_pmix_sys as sys;

pub use self::plan::{JobPlan, Part, check_set_name};
pub use self::spawn::SpawnReply;
use self::upcalls::Host;
use crate::call::{SUCCESS, on_status, start, succeeded, wait};
use crate::value::{Arena, Info, Proc, Value, c_string};
use crate::{Library, Spawn, Standing};

/// The job-level key that tells a client that this server is its own, and so that the whole job
/// is on one machine.
pub(crate) const HOSTED: &CStr = c"tagweave.hosted";

/// The job-level key that tells whether the launcher starts more processes on request.
pub(crate) const ELASTIC: &CStr = c"tagweave.elastic";

/// Settings that spare the server work at its start. It hands no topology to its clients, so it
/// need not discover one, and plain messages reach them sooner than shared-memory files.
const SHORTCUTS: [(&str, &str); 4] = [
    ("HWLOC_SYNTHETIC", "pu:1"),
    ("HWLOC_PLUGINS_PATH", ""),
    ("PMIX_MCA_gds", "hash"),
    ("PMIX_MCA_psec", "native"),
];

/// A running PMIx server. It serves until the process exits.
pub struct Server {
    library: &'static Library,
    host: &'static Host,
    folder: PathBuf,
    me: Proc,
    /// The [`PeerId::job`] of every job so far. Ranks remember the lost ones, so none may recur.
    job_ids: Mutex<HashSet<u32>>,
}

/// The name of a job. Only its ranks learn it, and it is what lets them connect.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Namespace(CString);

/// What a rank has told the server. It is reported before any later call of the rank's returns.
#[derive(Debug)]
pub enum Report {
    /// It has connected.
    Connected,
    /// It has done its part.
    Finalized,
    /// It asks for the end of the job.
    Aborted {
        /// The status that the launcher should exit with.
        status: i32,
        /// Why.
        message: String,
    },
    /// It has a new place in a versioned set.
    Stands(Standing),
    /// It asks for more processes.
    Spawns(Spawn, SpawnReply),
}

/// How a rank ended, for [`Server::announce`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending<'a> {
    /// It did its part and exited.
    Finished,
    /// A signal killed it; the text completes "rank 3 ...".
    Killed(&'a str),
    /// It failed otherwise; the text completes "rank 3 ...".
    Failed(&'a str),
}

impl Server {
    /// Starts the server, which keeps its files in `folder`. `listener` runs on PMIx's thread.
    ///
    /// It starts fastest while the process has only one thread, and then changes the process's
    /// environment: the ranks' environment should be copied before.
    pub fn start(
        parameters: &Parameters,
        folder: &Path,
        elastic: bool,
        listener: impl Fn(&Namespace, u32, Report) + Send + Sync + 'static,
    ) -> Result<Self> {
        take_shortcuts();
        let library = Library::open(parameters)?;
        library.claim()?;
        let (host, module) = Host::install(Box::new(listener), elastic);
        let me =
            Proc { namespace: c_string(format!("tagweave-run-{}", std::process::id())), rank: 0 };
        let path = Value::text(folder.as_os_str().as_bytes());
        let directives = [
            Info::new(sys::PMIX_SERVER_NSPACE, Value::Text(me.namespace.clone())),
            Info::new(sys::PMIX_SERVER_RANK, Value::Rank(me.rank)),
            Info::new(sys::PMIX_SERVER_TMPDIR, path.clone()),
            Info::new(sys::PMIX_SYSTEM_TMPDIR, path),
        ];
        let (mut arena, earlier) = (Arena::default(), door::listeners());
        // SAFETY: the module is static, and the arena outlives the call.
        succeeded(unsafe {
            library.api.PMIx_server_init(module, arena.infos(&directives), directives.len())
        })
        .map_err(|status| library.error("start the PMIx server", status))?;
        door::listeners()
            .into_iter()
            .filter(|socket| !earlier.contains(socket))
            .for_each(door::secure);
        Ok(Self { library, host, folder: folder.into(), me, job_ids: Mutex::default() })
    }

    /// Makes a job and its process sets known, before any of its ranks starts.
    pub fn register(&self, plan: &JobPlan) -> Result<Namespace> {
        let mut job = Namespace::unguessable()?;
        while !self.job_ids.lock().insert(job.peer(0).job) {
            job = Namespace::unguessable()?;
        }
        let mut facts = plan.describe(&self.folder);
        facts.push(Info::new(sys::PMIX_JOBID, Value::Text(self.me.namespace.clone())));
        let (api, size) = (&self.library.api, plan.size());
        let refused = |status| self.library.error("register the job", status);

        let mut arena = Arena::default();
        let (name, infos, len) = (arena.text(&job.0), arena.infos(&facts), facts.len());
        // SAFETY: the arena holds the arguments until the answer.
        wait(|done| unsafe {
            start(arena, done, |call| {
                api.PMIx_server_register_nspace(name, size as _, infos, len, Some(on_status), call)
            });
        })
        .map_err(refused)?;

        for rank in 0..size {
            let proc = sys::pmix_proc_t::from(&job.proc(rank));
            // SAFETY: with no callback the call waits, so `proc` outlives it.
            succeeded(unsafe {
                let (user, group, none) = (libc::geteuid(), libc::getegid(), ptr::null_mut());
                api.PMIx_server_register_client(&proc, user, group, none, None, none)
            })
            .map_err(refused)?;
        }
        for (part, ranks) in plan.ranks_by_part() {
            if let Some(name) = &part.name {
                self.host.extend_set(name, ranks.map(|rank| job.proc(rank)));
            }
        }
        Ok(job)
    }

    /// Frees what the server holds for a job whose ranks have all ended.
    pub fn deregister(&self, job: &Namespace) {
        let mut arena = Arena::default();
        let name = arena.text(&job.0);
        // SAFETY: the arena holds the name until the answer, which always comes.
        unsafe {
            start(arena, drop, |call| {
                self.library.api.PMIx_server_deregister_nspace(name, Some(on_status), call);
                SUCCESS
            });
        }
    }

    /// Gives the process set `name` these members. Without any, it ceases to exist.
    pub fn redefine_set<'a>(
        &self,
        name: &str,
        members: impl Iterator<Item = (&'a Namespace, u32)>,
    ) {
        self.host.replace_set(name, members.map(|(job, rank)| job.proc(rank)).collect());
    }

    /// Asks `rank` to leave its versioned sets.
    pub fn recall(&self, job: &Namespace, rank: u32) {
        let details = [
            Info::new(sys::PMIX_EVENT_CUSTOM_RANGE, Value::Procs(vec![job.proc(rank)])),
            Info::flag(sys::PMIX_EVENT_DO_NOT_CACHE),
            Info::flag(sys::PMIX_EVENT_NON_DEFAULT),
        ];
        let (code, range) = (sys::PMIX_JCTRL_PREEMPT_ALERT, sys::PMIX_RANGE_CUSTOM);
        self.library.notify(code, &self.me, range, &details);
    }

    /// The environment variables with which a rank finds this server.
    pub fn environment(
        &self,
        job: &Namespace,
        plan: &JobPlan,
        rank: u32,
    ) -> Result<Vec<(OsString, OsString)>> {
        let proc = sys::pmix_proc_t::from(&job.proc(rank));
        let mut list = ptr::null_mut();
        // SAFETY: PMIx grows the empty list with `malloc`, and leaves it to the caller.
        let (status, entries) = unsafe {
            (self.library.api.PMIx_server_setup_fork(&proc, &mut list), take_strings(list))
        };
        succeeded(status).map_err(|status| self.library.error("prepare a rank", status))?;

        let mut variables: Vec<(OsString, OsString)> = (entries.iter())
            .filter_map(|entry| split_variable(entry))
            .filter(|(name, _)| name != "PMIX_HOSTNAME")
            .collect();
        variables.push(("PMIX_HOSTNAME".into(), plan.node_name(plan.node_of(rank)).into()));
        if plan.elastic {
            // A client keeps its last 512 events, even those that it sent and asked not to be kept.
            variables.push(("PMIX_MCA_pmix_max_events".into(), "4".into()));
        }
        Ok(variables)
    }

    /// Tells the ranks that listen for it that `rank` has ended, and with `keep` also those that
    /// connect later.
    pub fn announce(&self, job: &Namespace, rank: u32, ending: Ending<'_>, keep: bool) {
        let (code, text) = match ending {
            Ending::Finished => (sys::PMIX_EVENT_PROC_TERMINATED, "has exited"),
            Ending::Killed(how) => (sys::PMIX_ERR_PROC_ABORTED_BY_SIG, how),
            Ending::Failed(how) => (sys::PMIX_ERR_PROC_TERM_WO_SYNC, how),
        };
        let mut details = vec![
            Info::new(sys::PMIX_EVENT_AFFECTED_PROC, Value::Proc(job.proc(rank))),
            Info::new(sys::PMIX_EVENT_TEXT_MESSAGE, Value::text(text)),
        ];
        details.extend((!keep).then(|| Info::flag(sys::PMIX_EVENT_DO_NOT_CACHE)));
        if ending == Ending::Finished {
            // Open MPI's catch-all handler takes any event for a reason to abort.
            details.push(Info::flag(sys::PMIX_EVENT_NON_DEFAULT));
        }
        self.library.notify(code, &self.me, sys::PMIX_RANGE_LOCAL, &details);
    }
}

impl Namespace {
    /// The name by which other processes know `rank` of this job.
    pub fn peer(&self, rank: u32) -> PeerId {
        self.proc(rank).peer()
    }

    /// PMIx listens on a loopback port and believes the user id that a client claims, so a name
    /// that cannot be guessed is what keeps other users out.
    fn unguessable() -> Result<Self> {
        let mut bytes = [0; 16];
        (fs::File::open("/dev/urandom").and_then(|mut source| source.read_exact(&mut bytes)))
            .map_err(|cause| Error::system("read /dev/urandom", cause))?;
        Ok(Self(c_string(format!("tagweave-{:032x}", u128::from_ne_bytes(bytes)))))
    }

    fn proc(&self, rank: u32) -> Proc {
        Proc { namespace: self.0.clone(), rank }
    }
}

fn split_variable(entry: &CStr) -> Option<(OsString, OsString)> {
    let mut halves = entry.to_bytes().splitn(2, |&byte| byte == b'=').map(OsStr::from_bytes);
    Some((halves.next()?.into(), halves.next()?.into()))
}

fn take_shortcuts() {
    if fs::read_dir("/proc/self/task").is_ok_and(|threads| threads.count() == 1) {
        for (name, value) in SHORTCUTS {
            // SAFETY: there is no other thread to read the environment meanwhile.
            unsafe { env::set_var(name, value) };
        }
    }
}

/// # Safety
/// `list` is null, or a null-terminated list of strings, all from `malloc` and not used again.
unsafe fn take_strings(list: *mut *mut c_char) -> Vec<CString> {
    // SAFETY: the caller hands over the list and its strings.
    unsafe {
        let entries = crate::value::until_null(list);
        let strings = entries.iter().map(|&entry| CStr::from_ptr(entry).into()).collect();
        entries.iter().for_each(|&entry| libc::free(entry.cast()));
        libc::free(list.cast());
        strings
    }
}
