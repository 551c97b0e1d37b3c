//! The C calls of a client, one safe method each.

#![allow(unsafe_code)]

use std::ffi::{CStr, OsStr, c_void};
use std::os::unix::ffi::OsStrExt;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};
use std::{ptr, slice, thread};

use tagweave_common::Result;
use tagweave_pmix_sys as sys;

use crate::call::{
    Answer, on_infos, on_registered, on_spawned, on_status, on_value, start, succeeded, wait,
};
use crate::value::{Arena, Info, Proc, Value, c_string};
use crate::{Library, Spawn};

/// Hears an event's code, its source and its details.
type Handler = Box<dyn Fn(sys::pmix_status_t, Option<Proc>, Value) + Send + Sync>;

/// PMIx gives a handler no argument of the caller's.
static HANDLER: OnceLock<Handler> = OnceLock::new();

/// Gets and events are also started on PMIx's own thread. There they would wait for a lock that
/// `PMIx_Finalize` holds while it waits for that thread, so the two must never overlap.
static CLOSING: AtomicBool = AtomicBool::new(false);
static STARTING: AtomicU32 = AtomicU32::new(0);

pub(super) trait Done: FnOnce(Answer) + Send + 'static {}
impl<F: FnOnce(Answer) + Send + 'static> Done for F {}

/// The library, initialized as a client.
#[derive(Clone, Copy)]
pub(super) struct Connection {
    pub library: &'static Library,
}

impl Connection {
    pub fn open(library: &'static Library) -> Result<(Self, Proc)> {
        library.claim()?;
        let mut me = sys::pmix_proc_t::default();
        // SAFETY: `me` is writable, and there are no directives.
        succeeded(unsafe { library.api.PMIx_Init(&mut me, ptr::null_mut(), 0) })
            .map_err(|status| library.error("reach the launcher's PMIx server", status))?;
        Ok((Self { library }, Proc::from(&me)))
    }

    pub fn close(self) {
        CLOSING.store(true, SeqCst);
        while STARTING.load(SeqCst) > 0 {
            thread::yield_now();
        }
        // SAFETY: there are no directives. A second call, like any other, is refused.
        unsafe { self.library.api.PMIx_Finalize(ptr::null(), 0) };
    }

    pub fn abort(self, status: i32, message: &CStr) {
        // SAFETY: the message is a C string, and no list of processes means the whole job.
        unsafe { self.library.api.PMIx_Abort(status, message.as_ptr(), ptr::null_mut(), 0) };
    }

    pub fn put(self, key: &CStr, value: &Value) -> Result<(), sys::pmix_status_t> {
        let mut arena = Arena::default();
        let value = arena.value(value);
        // SAFETY: PMIx copies the key and the value before it returns.
        succeeded(unsafe { self.library.api.PMIx_Put(sys::PMIX_GLOBAL as _, key.as_ptr(), value) })
    }

    pub fn commit(self) -> Result<(), sys::pmix_status_t> {
        // SAFETY: it takes no arguments.
        succeeded(unsafe { self.library.api.PMIx_Commit() })
    }

    /// A barrier over this process's whole job.
    pub fn fence(self, directives: &[Info], done: impl Done) {
        let mut arena = Arena::default();
        let (infos, len) = (arena.infos(directives), directives.len());
        // SAFETY: the arena holds the arguments until the answer.
        unsafe {
            start(arena, done, |call| {
                self.library.api.PMIx_Fence_nb(ptr::null(), 0, infos, len, Some(on_status), call)
            });
        }
    }

    /// With no key, it gets all that `proc` has.
    pub fn get(self, proc: &Proc, key: Option<&CStr>, directives: &[Info], done: impl Done) {
        let mut arena = Arena::default();
        let (proc, key) = (
            arena.procs(slice::from_ref(proc)),
            key.map_or(ptr::null_mut(), |key| arena.text(key)),
        );
        let (infos, len) = (arena.infos(directives), directives.len());
        // SAFETY: the arena holds the arguments until the answer.
        unsafe {
            start(arena, done, |call| {
                let api = &self.library.api;
                unless_closing(|| api.PMIx_Get_nb(proc, key, infos, len, Some(on_value), call))
                    .unwrap_or(sys::PMIX_ERR_LOST_CONNECTION)
            });
        }
    }

    pub fn notify(self, code: sys::pmix_status_t, me: &Proc, range: u32, details: &[Info]) {
        unless_closing(|| self.library.notify(code, me, range, details));
    }

    pub fn spawn(self, spawn: &Spawn, directives: &[Info], placement: &[Info], done: impl Done) {
        let mut arena = Arena::default();
        let word = |word: &OsStr| c_string(word.as_bytes());
        let words = [&spawn.file].into_iter().chain(&spawn.arguments);
        let variables = spawn.variables.iter();
        let app = sys::pmix_app_t {
            cmd: arena.text(&word(&spawn.file)),
            argv: arena.texts(words.map(|argument| word(argument))),
            env: arena.texts(
                variables.map(|(name, value)| word(&[&**name, value].join(OsStr::new("=")))),
            ),
            cwd: arena.text(&word(spawn.folder.as_os_str())),
            maxprocs: spawn.count as _,
            info: arena.infos(placement),
            ninfo: placement.len(),
        };
        let (app, infos, len) = (arena.keep(vec![app]), arena.infos(directives), directives.len());
        // SAFETY: the arena holds the arguments until the answer.
        unsafe {
            start(arena, done, |call| {
                self.library.api.PMIx_Spawn_nb(infos, len, app, 1, Some(on_spawned), call)
            });
        }
    }

    pub fn query(self, key: &CStr, qualifiers: &[Info], done: impl Done) {
        let mut arena = Arena::default();
        let query = arena.query(key, qualifiers);
        // SAFETY: the arena holds the arguments until the answer.
        unsafe {
            start(arena, done, |call| {
                self.library.api.PMIx_Query_info_nb(query, 1, Some(on_infos), call)
            });
        }
    }

    pub fn construct(self, name: &CStr, members: &[Proc], directives: &[Info], done: impl Done) {
        let mut arena = Arena::default();
        let (name, procs, size) = (arena.text(name), arena.procs(members), members.len());
        let (infos, len) = (arena.infos(directives), directives.len());
        let api = &self.library.api;
        // SAFETY: the arena holds the arguments until the answer.
        unsafe {
            start(arena, done, |call| {
                api.PMIx_Group_construct_nb(name, procs, size, infos, len, Some(on_infos), call)
            });
        }
    }

    pub fn destruct(self, name: &CStr, done: impl Done) {
        let mut arena = Arena::default();
        let name = arena.text(name);
        // SAFETY: the arena holds the name until the answer.
        unsafe {
            start(arena, done, |call| {
                self.library.api.PMIx_Group_destruct_nb(name, ptr::null(), 0, Some(on_status), call)
            });
        }
    }

    /// Sets the process's one handler, for the events with these codes.
    pub fn listen(self, codes: &'static [sys::pmix_status_t], handler: Handler) -> Answer {
        HANDLER.get_or_init(|| handler);
        let (first, len, api) = (codes.as_ptr().cast_mut(), codes.len(), &self.library.api);
        // SAFETY: PMIx only reads the codes, which are static.
        wait(|done| unsafe {
            start(Arena::default(), done, |call| {
                let (handler, registered) = (Some(on_event as _), Some(on_registered as _));
                api.PMIx_Register_event_handler(
                    first,
                    len,
                    ptr::null_mut(),
                    0,
                    handler,
                    registered,
                    call,
                )
            });
        })
    }
}

fn unless_closing<T>(call: impl FnOnce() -> T) -> Option<T> {
    STARTING.fetch_add(1, SeqCst);
    let outcome = (!CLOSING.load(SeqCst)).then(call);
    STARTING.fetch_sub(1, SeqCst);
    outcome
}

unsafe extern "C" fn on_event(
    _registration: usize,
    code: sys::pmix_status_t,
    source: *const sys::pmix_proc_t,
    infos: *mut sys::pmix_info_t,
    len: usize,
    _results: *mut sys::pmix_info_t,
    _results_len: usize,
    proceed: sys::pmix_event_notification_cbfunc_fn_t,
    chain: *mut c_void,
) {
    // SAFETY: the source and the details are valid until `proceed` is called, with its own data.
    unsafe {
        if let Some(handler) = HANDLER.get() {
            handler(code, source.as_ref().map(Proc::from), Value::read_infos(infos, len));
        }
        if let Some(proceed) = proceed {
            proceed(
                sys::PMIX_EVENT_ACTION_COMPLETE,
                ptr::null_mut(),
                0,
                None,
                ptr::null_mut(),
                chain,
            );
        }
    }
}
