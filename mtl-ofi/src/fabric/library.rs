//! Loads libfabric, once in a process.

use std::ffi::{CStr, c_int};
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use tagweave_common::{Error, Result};
use tagweave_libfabric_sys::{self as sys, Libfabric};
use tagweave_loader::Wanted;

const WANTED: Wanted =
    Wanted { soname: "libfabric.so.1", package: "libfabric1", parameter: "mtl_ofi_library" };

/// Has `ofi_rxm` close the connection to a peer whose address is removed.
const CLEAN_UP: &str = "FI_AV_REMOVE_CLEANUP";

static LOADED: OnceLock<Library> = OnceLock::new();

/// The loaded library.
#[derive(Debug)]
pub struct Library {
    pub(super) functions: Libfabric,
    /// Its release.
    pub version: Version,
    /// Its file.
    pub path: PathBuf,
    /// Whether it is sure to have read `FI_AV_REMOVE_CLEANUP` as true, which it does only once.
    pub cleans_up: bool,
}

impl Library {
    /// The copy that this process uses, which is loaded from `path` if there is none yet.
    pub fn load(path: Option<&Path>) -> Result<&'static Self> {
        if let Some(library) = LOADED.get() {
            return Ok(library);
        }
        let cleans_up = match std::env::var(CLEAN_UP) {
            Ok(value) => ["1", "on", "yes", "true"].contains(&value.to_lowercase().as_str()),
            Err(_) => !WANTED.is_loaded(),
        };
        set_default(CLEAN_UP, 1);
        // SAFETY: the file is libfabric by the loader's word, or by the user's.
        let functions = unsafe { Libfabric::new(WANTED.open(path).map_err(Error::unavailable)?) };
        let oldest = Version::from(sys::API_VERSION);
        let remedy = format!("set `{}` to libfabric {oldest} or later", WANTED.parameter);
        let functions = functions.map_err(|name| {
            Error::unavailable(format!("{} has no `{name}` that fits; {remedy}", WANTED.soname))
        })?;
        // SAFETY: the function has no preconditions.
        let version = Version::from(unsafe { (functions.fi_version)() });
        let path = tagweave_loader::file_of(functions.fi_version as _).unwrap_or_default();
        if version < oldest {
            let path = path.display();
            return Err(Error::unavailable(format!("{path} is libfabric {version}; {remedy}")));
        }
        Ok(LOADED.get_or_init(|| Self { functions, version, path, cleans_up }))
    }
}

/// Sets one of the environment variables that libfabric is configured by, unless the user has.
pub fn set_default(variable: &str, value: impl fmt::Display) {
    if std::env::var_os(variable).is_none() {
        // SAFETY: Rust's own readers take the same lock. A `getenv` in another thread's C code
        // could race with this, as it does with every MPI library's start-up: libfabric has no
        // other way to take these settings.
        unsafe { std::env::set_var(variable, value.to_string()) };
    }
}

/// A major and a minor version.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version(pub u32, pub u32);

impl From<u32> for Version {
    fn from(packed: u32) -> Self {
        Self(packed >> 16, packed & 0xffff)
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.0, self.1)
    }
}

/// One of libfabric's error numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Errno(pub(super) u32);

impl Errno {
    /// A receive was withdrawn.
    pub const CANCELLED: Self = Self(sys::FI_ECANCELED);
    /// A peek found nothing.
    pub const NO_MESSAGE: Self = Self(sys::FI_ENOMSG);
    /// An operation was given up. No number of libfabric's says so.
    pub const ABANDONED: Self = Self(u32::MAX - 1);
    /// Memory could not be registered. Nor that.
    pub const UNREGISTERED: Self = Self(u32::MAX);

    /// Turns a return code into a result.
    pub(super) fn check(code: c_int) -> Result<(), Self> {
        if code < 0 { Err(Self(code.unsigned_abs())) } else { Ok(()) }
    }

    /// What libfabric calls it.
    pub fn text(self) -> &'static str {
        if self == Self::UNREGISTERED {
            return "this rank cannot register its memory (is `ulimit -l` too low?)";
        }
        // SAFETY: any number gives a string that is never freed.
        let text = |library: &Library| unsafe {
            CStr::from_ptr((library.functions.fi_strerror)(self.0 as c_int)).to_str().ok()
        };
        LOADED.get().and_then(text).unwrap_or("unknown error")
    }
}

impl fmt::Display for Errno {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.text())
    }
}
