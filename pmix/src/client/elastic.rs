//! Starts processes, and reaches those that this one has no fabric address for yet.

use std::env;
use std::ffi::{CStr, CString};

use serde::{Deserialize, Serialize};
use tagweave_common::{Error, Result};
use tagweave_pmix_sys as sys;

use super::Client;
use crate::call::wait;
use crate::elastic::{BULLETIN, CONTENT, SPREAD, STANDING, details};
use crate::launch::shell_words;
use crate::value::{Info, Proc, Value};
use crate::{Spawn, Standing};

/// PRRTE's key for what `prterun --runtime-options` takes. A spawned job does not inherit them.
const RUNTIME_OPTIONS: &CStr = c"pmix.runopt";

/// Where a bulletin for one process goes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Address {
    namespace: CString,
    rank: u32,
}

/// What a member of a versioned set listens for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Bulletin<'a> {
    /// What another process has [posted](Client::post).
    Posted(&'a [u8]),
    /// The launcher wants this process to leave.
    Recalled,
}

/// What a reader of bulletins may answer, and to whom.
type Reply = Option<(Address, Vec<u8>)>;

pub(super) type Reader = Box<dyn Fn(Bulletin<'_>) -> Reply + Send + Sync>;

impl Client {
    /// Whether the launcher starts processes for a running job and carries bulletins, or why not.
    pub fn check_elastic(&self) -> Result<()> {
        let why = if self.0.elastic || (!self.0.hosted && env::var_os("PRTE_LAUNCHED").is_some()) {
            return Ok(());
        } else if self.0.hosted {
            "`tagweave run` was not given `--elastic`"
        } else {
            "this launcher cannot add processes to a job; `tagweave run --elastic` and `prterun` can"
        };
        Err(Error::unavailable(why))
    }

    /// Starts a job. `done` runs once its processes exist, or cannot.
    pub fn spawn(&self, mut spawn: Spawn, done: impl FnOnce(Result<()>) + Send + 'static) {
        let mut directives = Vec::new();
        if !self.0.hosted {
            directives.push(Info::new(RUNTIME_OPTIONS, Value::text("recoverable,notifyerrors")));
        }
        // A job on one machine listens on loopback only, so it can meet no process elsewhere.
        let mut placement = Vec::new();
        if self.0.job.one_machine {
            let host = super::known(self.0.connection, &self.0.me, sys::PMIX_HOSTNAME);
            placement
                .extend(host.as_str().map(|host| Info::new(sys::PMIX_HOST, Value::text(host))));
        } else {
            spawn.variables.push((SPREAD.into(), "1".into()));
        }
        let doing = format!("start {} of {}", spawn.count, shell_words([&spawn.file]));
        let library = self.library();
        self.0.connection.spawn(&spawn, &directives, &placement, move |answer| {
            done(answer.map(drop).map_err(|status| library.error(doing, status)));
        });
    }

    /// Where others can post to this process.
    pub fn address(&self) -> Address {
        Address { namespace: self.0.me.namespace.clone(), rank: self.0.me.rank }
    }

    /// Sends `bytes` to some processes, or with `None` to all of the launcher's. Only those that
    /// [read bulletins](Self::read_bulletins) by then get them.
    pub fn post(&self, to: Option<&[Address]>, bytes: Vec<u8>) {
        let (range, details) = addressed(to, bytes);
        self.notify(BULLETIN, range, details);
    }

    /// Sets the process's one reader of bulletins, which runs on PMIx's thread.
    pub fn read_bulletins(&self, reader: impl Fn(Bulletin<'_>) -> Reply + Send + Sync + 'static) {
        self.0.reader.get_or_init(|| Box::new(reader));
    }

    /// Tells `tagweave run` where this process stands. Other launchers would not understand.
    pub fn report(&self, standing: &Standing) {
        if self.0.elastic {
            let details = details(postcard::to_stdvec(standing).expect("plain data encodes"));
            self.notify(STANDING, sys::PMIX_RANGE_RM, details);
        }
    }

    /// Runs on PMIx's thread.
    pub(super) fn deliver(&self, bulletin: Bulletin<'_>) {
        if let Some((to, bytes)) = self.0.reader.get().and_then(|reader| reader(bulletin)) {
            let (range, details) = addressed(Some(&[to]), bytes);
            self.0.connection.notify(BULLETIN, &self.0.me, range, &details);
        }
    }

    /// PMIx 4.2 files an event in its cache on the caller's thread, without a lock. So this makes
    /// the call from the answer to a local get, which is on PMIx's own thread.
    fn notify(&self, code: sys::pmix_status_t, range: u32, details: Vec<Info>) {
        let (connection, me) = (self.0.connection, self.0.me.clone());
        wait(|done| {
            connection.get(
                &self.0.me,
                Some(CONTENT),
                &[Info::flag(sys::PMIX_OPTIONAL)],
                move |_| {
                    connection.notify(code, &me, range, &details);
                    done(());
                },
            );
        });
    }
}

/// The range and the details of a bulletin.
fn addressed(to: Option<&[Address]>, bytes: Vec<u8>) -> (u32, Vec<Info>) {
    let mut details = details(bytes);
    let Some(to) = to else { return (sys::PMIX_RANGE_SESSION, details) };
    let proc = |to: &Address| Proc { namespace: to.namespace.clone(), rank: to.rank };
    details
        .push(Info::new(sys::PMIX_EVENT_CUSTOM_RANGE, Value::Procs(to.iter().map(proc).collect())));
    (sys::PMIX_RANGE_CUSTOM, details)
}
