//! Makes a non-blocking PMIx call and brings its answer to a closure.

#![allow(unsafe_code)]

use std::ffi::{c_char, c_void};
use std::fmt::Display;
use std::slice;
use std::sync::{Arc, mpsc};

use tagweave_common::Error;
use tagweave_pmix_sys as sys;

use crate::Library;
use crate::value::{Arena, Info, Proc, Value, read_text};

pub(crate) const SUCCESS: sys::pmix_status_t = sys::PMIX_SUCCESS as _;

/// What PMIx answered: a value, or the status that it failed with.
pub(crate) type Answer = Result<Value, sys::pmix_status_t>;

struct Call {
    /// PMIx reads the arguments of some calls until it answers.
    _arguments: Arc<Arena>,
    done: Box<dyn FnOnce(Answer) + Send>,
}

/// Runs `call`, and `done` once it has an answer: at once if it is refused, else on PMIx's thread.
///
/// # Safety
/// `call` hands its argument to PMIx with one of this module's callbacks, and returns the status.
pub(crate) unsafe fn start(
    arguments: Arena,
    done: impl FnOnce(Answer) + Send + 'static,
    call: impl FnOnce(*mut c_void) -> sys::pmix_status_t,
) {
    // The answer can come before `call` returns, so both sides hold the arguments.
    let arguments = Arc::new(arguments);
    let pending = Call { _arguments: Arc::clone(&arguments), done: Box::new(done) };
    let pending = Box::into_raw(Box::new(pending)).cast();
    let status = call(pending);
    if status != SUCCESS {
        // SAFETY: after any other status PMIx does not call back.
        unsafe { finish(pending, status, Value::Undefined) };
    }
}

/// Starts something that answers through a closure, and waits for the answer.
pub(crate) fn wait<T: Send + 'static>(start: impl FnOnce(Box<dyn FnOnce(T) + Send>)) -> T {
    let (sender, receiver) = mpsc::sync_channel(1);
    start(Box::new(move |answer| drop(sender.send(answer))));
    receiver.recv().expect("a call is answered before it is dropped")
}

pub(crate) unsafe extern "C" fn on_status(status: sys::pmix_status_t, call: *mut c_void) {
    // SAFETY: PMIx hands back what `start` gave it, once.
    unsafe { finish(call, status, Value::Undefined) }
}

pub(crate) unsafe extern "C" fn on_registered(
    status: sys::pmix_status_t,
    _: usize,
    call: *mut c_void,
) {
    // SAFETY: as for `on_status`.
    unsafe { on_status(status, call) }
}

pub(crate) unsafe extern "C" fn on_spawned(
    status: sys::pmix_status_t,
    _namespace: *mut c_char,
    call: *mut c_void,
) {
    // SAFETY: as for `on_status`.
    unsafe { on_status(status, call) }
}

pub(crate) unsafe extern "C" fn on_value(
    status: sys::pmix_status_t,
    value: *mut sys::pmix_value_t,
    call: *mut c_void,
) {
    // SAFETY: as for `on_status`; after a success the value is valid during this call.
    unsafe {
        let value = if status == SUCCESS { value.as_ref() } else { None };
        finish(call, status, value.map(|value| Value::read(value)).unwrap_or_default());
    }
}

pub(crate) unsafe extern "C" fn on_infos(
    status: sys::pmix_status_t,
    infos: *mut sys::pmix_info_t,
    len: usize,
    call: *mut c_void,
    release: sys::pmix_release_cbfunc_t,
    release_data: *mut c_void,
) {
    // SAFETY: as for `on_status`; the list is valid until it is released.
    unsafe {
        let infos = Value::read_infos(infos, len);
        if let Some(release) = release {
            release(release_data);
        }
        finish(call, status, infos);
    }
}

/// # Safety
/// `call` comes from [`start`] and is not used again.
unsafe fn finish(call: *mut c_void, status: sys::pmix_status_t, value: Value) {
    // SAFETY: the caller hands over the box.
    let call = unsafe { Box::from_raw(call.cast::<Call>()) };
    (call.done)(succeeded(status).map(|()| value));
}

pub(crate) fn succeeded(status: sys::pmix_status_t) -> Result<(), sys::pmix_status_t> {
    if matches!(status, SUCCESS | sys::PMIX_OPERATION_SUCCEEDED) { Ok(()) } else { Err(status) }
}

impl Library {
    /// Sends an event to the processes in `range`, without waiting.
    pub(crate) fn notify(
        &self,
        code: sys::pmix_status_t,
        source: &Proc,
        range: u32,
        details: &[Info],
    ) {
        let mut arena = Arena::default();
        let (source, infos) = (arena.procs(slice::from_ref(source)), arena.infos(details));
        let (api, len) = (&self.api, details.len());
        // SAFETY: the arena holds the arguments until the answer.
        unsafe {
            start(arena, drop, |call| {
                api.PMIx_Notify_event(code, source, range as _, infos, len, Some(on_status), call)
            });
        }
    }

    /// The error for a call that failed with `status` while `doing` something.
    pub(crate) fn error(&self, doing: impl Display, status: sys::pmix_status_t) -> Error {
        // SAFETY: it returns a static string for any number.
        let name = unsafe { read_text(self.api.PMIx_Error_string(status)) };
        let (version, name) = (self.version(), name.to_string_lossy());
        Error::system(doing, format_args!("PMIx {version} answered {name} ({status})"))
    }
}
