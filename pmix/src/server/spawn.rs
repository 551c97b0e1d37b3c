//! A client's request for more processes, which the launcher answers from its own thread.

use std::ffi::{CStr, OsStr, OsString, c_void};
use std::os::unix::ffi::OsStrExt;
use std::ptr;

use tagweave_pmix_sys as sys;

use super::{Namespace, split_variable};
use crate::Spawn;
use crate::call::SUCCESS;
use crate::value::{read_text, until_null};

/// The answer that a client waits for. Dropping it says that its processes were not started.
#[derive(Debug)]
pub struct SpawnReply {
    done: sys::pmix_spawn_cbfunc_t,
    data: *mut c_void,
}

// SAFETY: PMIx lets a host answer from any thread.
unsafe impl Send for SpawnReply {}

impl SpawnReply {
    /// # Safety
    /// `done` and `data` come from one upcall that nothing else answers.
    pub(super) unsafe fn new(done: sys::pmix_spawn_cbfunc_t, data: *mut c_void) -> Self {
        Self { done, data }
    }

    /// Says that the processes are running. A client that is told their `job` keeps some 60 KB
    /// about it for ever.
    pub fn started(mut self, job: Option<&Namespace>) {
        self.send(SUCCESS, job);
    }

    fn send(&mut self, status: sys::pmix_status_t, job: Option<&Namespace>) {
        if let Some(done) = self.done.take() {
            let name = job.map_or(ptr::null_mut(), |job| job.0.as_ptr().cast_mut());
            // SAFETY: this is the upcall's one answer, and PMIx copies the name.
            unsafe { done(status, name, self.data) };
        }
    }
}

impl Drop for SpawnReply {
    fn drop(&mut self) {
        self.send(sys::PMIX_ERR_JOB_FAILED_TO_LAUNCH, None);
    }
}

/// # Safety
/// The strings and lists of `app` are valid or null.
pub(super) unsafe fn read(app: &sys::pmix_app_t) -> Spawn {
    let word = |text: &CStr| OsString::from(OsStr::from_bytes(text.to_bytes()));
    // SAFETY: the caller vouches for them.
    unsafe {
        let list = |list| until_null(list).iter().map(|&text| read_text(text)).collect::<Vec<_>>();
        Spawn {
            count: app.maxprocs.try_into().unwrap_or(0),
            file: word(&read_text(app.cmd)),
            arguments: list(app.argv).iter().skip(1).map(|text| word(text)).collect(),
            variables: list(app.env).iter().filter_map(|text| split_variable(text)).collect(),
            folder: word(&read_text(app.cwd)).into(),
        }
    }
}
