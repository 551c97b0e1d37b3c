//! Loads libucp, and turns its statuses, reports and log into Rust's terms.

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_uint};
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::{fmt, ptr};

use parking_lot::Mutex;
use tagweave_common::{Error, Result};
use tagweave_loader::Wanted;
use tagweave_ucx_sys as sys;

const LIBUCP: Wanted =
    Wanted { soname: "libucp.so.0", package: "libucx0", parameter: crate::LIBRARY.spec.name };

/// The process's one copy of UCX.
pub struct Library {
    functions: sys::Ucp,
    pub numbers: [u32; 3],
    pub version: String,
    pub path: PathBuf,
}

static LOADED: OnceLock<Library> = OnceLock::new();

impl Library {
    /// The copy that is loaded, else the one at `path`, else the loader's.
    pub fn load(path: Option<&Path>) -> Result<&'static Self> {
        if let Some(library) = LOADED.get() {
            return Ok(library);
        }
        let (major, minor) = (sys::UCP_API_MAJOR, sys::UCP_API_MINOR);
        let unfit = |what: String| {
            let parameter = LIBUCP.parameter;
            Error::unavailable(format!(
                "{what}; set `{parameter}` to the libucp of UCX {major}.{minor} or later"
            ))
        };
        // SAFETY: the file is libucp, which keeps its functions' types within one soname.
        let functions = unsafe {
            let library = LIBUCP.open(path).map_err(Error::unavailable)?;
            sys::Ucp::from_library(library).map_err(|missing| unfit(missing.to_string()))?
        };
        let mut found = (0, 0, 0);
        // SAFETY: it writes the three numbers.
        unsafe { functions.ucp_get_version(&mut found.0, &mut found.1, &mut found.2) };
        let version = format!("{}.{}.{}", found.0, found.1, found.2);
        let path = tagweave_loader::file_of(functions.ucp_get_version as _).unwrap_or_default();
        if (found.0, found.1) < (major, minor) {
            return Err(unfit(format!("{} is UCX {version}", path.display())));
        }
        Ok(LOADED.get_or_init(|| Self { functions, numbers: found.into(), version, path }))
    }

    /// Runs `call` while UCX's log drops this thread's complaints that begin with `text`.
    pub(super) fn hushing<T>(&self, text: &'static str, call: impl FnOnce() -> T) -> T {
        static HANDLER_STACK: Mutex<()> = Mutex::new(());
        let _alone = HANDLER_STACK.lock();
        HUSHED.set(Some(text));
        // SAFETY: the handler has the type wanted, and is taken off again below.
        unsafe { self.ucs_log_push_handler(Some(hush)) };
        let result = call();
        // SAFETY: the newest handler is the one pushed above.
        unsafe { self.ucs_log_pop_handler() };
        HUSHED.set(None);
        result
    }
}

impl Deref for Library {
    type Target = sys::Ucp;

    #[inline]
    fn deref(&self) -> &sys::Ucp {
        &self.functions
    }
}

thread_local!(static HUSHED: Cell<Option<&'static str>> = const { Cell::new(None) });

unsafe extern "C" fn hush(
    _file: *const c_char,
    _line: c_uint,
    _function: *const c_char,
    level: sys::ucs_log_level_t,
    _component: *const sys::ucs_log_component_config_t,
    format: *const c_char,
    _arguments: *mut sys::__va_list_tag,
) -> sys::ucs_log_func_rc_t {
    // SAFETY: UCX passes a format string.
    let format = unsafe { CStr::from_ptr(format) }.to_bytes();
    let complaint = matches!(level, sys::UCS_LOG_LEVEL_ERROR | sys::UCS_LOG_LEVEL_WARN);
    if complaint && HUSHED.get().is_some_and(|text| format.starts_with(text.as_bytes())) {
        sys::UCS_LOG_FUNC_RC_STOP
    } else {
        sys::UCS_LOG_FUNC_RC_CONTINUE
    }
}

/// A status that is an error.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Failure(pub(super) sys::ucs_status_t);

impl Failure {
    pub(super) fn check(status: sys::ucs_status_t) -> Result<(), Self> {
        if status == sys::UCS_OK { Ok(()) } else { Err(Self(status)) }
    }

    /// Reads the answer of a call that starts something: whether it is still under way.
    #[inline]
    pub(super) fn check_started(answer: sys::ucs_status_ptr_t) -> Result<bool, Self> {
        match answer as isize {
            0 => Ok(false),
            status if (sys::UCS_ERR_LAST.into()..0).contains(&status) => Err(Self(status as _)),
            _ => Ok(true),
        }
    }

    /// Whether this is what a peer's exit looks like. Over TCP and verbs that is a time-out,
    /// and over shared memory a segment or a process that is not there.
    pub fn may_be_exit(self) -> bool {
        matches!(
            self.0,
            sys::UCS_ERR_CONNECTION_RESET
                | sys::UCS_ERR_ENDPOINT_TIMEOUT
                | sys::UCS_ERR_NOT_CONNECTED
                | sys::UCS_ERR_SHMEM_SEGMENT
        )
    }

    /// Whether the endpoint is at fault, rather than one operation on it.
    pub(super) fn ends_endpoint(self) -> bool {
        matches!(
            self.0,
            sys::UCS_ERR_CANCELED
                | sys::UCS_ERR_CONNECTION_RESET
                | sys::UCS_ERR_NOT_CONNECTED
                | sys::UCS_ERR_UNREACHABLE
                | sys::UCS_ERR_IO_ERROR
                | sys::UCS_ERR_LAST_ENDPOINT_FAILURE
                ..=sys::UCS_ERR_FIRST_ENDPOINT_FAILURE
        )
    }

    /// UCX's words for it.
    pub fn text(self) -> &'static str {
        // SAFETY: the answer is a C string in a library that is never unloaded.
        let text = LOADED.get().map(|ucp| unsafe { CStr::from_ptr(ucp.ucs_status_string(self.0)) });
        text.and_then(|text| text.to_str().ok()).unwrap_or("unknown error")
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.text())
    }
}

/// What `print` writes to the stream that it is given. Some facts UCX tells in no other way.
pub(super) fn printed(print: impl FnOnce(*mut sys::FILE)) -> String {
    let (mut text, mut len) = (ptr::null_mut(), 0);
    // SAFETY: once the stream is closed, `text` is a C string that is ours to free.
    unsafe {
        let stream = libc::open_memstream(&raw mut text, &raw mut len);
        if stream.is_null() {
            return String::new();
        }
        print(stream.cast());
        libc::fclose(stream);
        let copy = CStr::from_ptr(text).to_string_lossy().into_owned();
        libc::free(text.cast());
        copy
    }
}

/// The distinct `transport/device` names on those lines of a report that hold `label`.
pub(super) fn transports_in(report: &str, label: &str) -> Vec<String> {
    let mut names = Vec::new();
    for line in report.lines().filter(|line| line.contains(label)) {
        let Some(word) = line.split_whitespace().find(|word| word.contains('/')) else { continue };
        // An endpoint's report puts an index before the name and a path number after it.
        let name = word.trim_start_matches(|c: char| c.is_ascii_digit() || c == ':');
        let name = name.strip_suffix(".0").unwrap_or(name).to_owned();
        if !names.contains(&name) {
            names.push(name);
        }
    }
    names
}
