//! Opens a C library at run time, so that one binary serves machines with and without it.

#![allow(unsafe_code)]

use std::ffi::{CStr, OsStr, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_LAZY};

/// A library that tagweave can use.
#[derive(Clone, Copy, Debug)]
pub struct Wanted {
    /// The name that the loader knows it by, such as `libucp.so.0`.
    pub soname: &'static str,
    /// The Debian package that holds it.
    pub package: &'static str,
    /// The parameter that gives another path to it.
    pub parameter: &'static str,
}

/// Why a library could not be opened.
#[derive(Debug, thiserror::Error)]
#[error(
    "{} cannot be loaded: {cause} (Debian: apt install {}; or set `{}` to its path)",
    wanted.soname, wanted.package, wanted.parameter
)]
pub struct NotLoaded {
    wanted: Wanted,
    cause: libloading::Error,
}

impl Wanted {
    /// Whether a copy is in this process already.
    pub fn is_loaded(&self) -> bool {
        // SAFETY: nothing is loaded, so no constructor runs.
        unsafe { Library::open(Some(self.soname), RTLD_LAZY | libc::RTLD_NOLOAD) }.is_ok()
    }

    /// Takes the copy that is already loaded, else the one at `path` (a file or its folder),
    /// else the loader's. It is never unloaded, since such libraries leave threads and hooks.
    ///
    /// # Safety
    /// Loading runs the library's constructors; the file must be the library that is named.
    pub unsafe fn open(&self, path: Option<&Path>) -> Result<libloading::Library, NotLoaded> {
        // Global, because these libraries load plug-ins that look their symbols up by name.
        let flags = RTLD_LAZY | RTLD_GLOBAL | libc::RTLD_NODELETE;
        let file = match path {
            Some(folder) if folder.is_dir() => folder.join(self.soname),
            Some(file) => file.to_owned(),
            None => self.soname.into(),
        };
        // SAFETY: the caller vouches for the file.
        unsafe {
            Library::open(Some(self.soname), flags | libc::RTLD_NOLOAD)
                .or_else(|_| Library::open(Some(file), flags))
        }
        .map(Into::into)
        .map_err(|cause| NotLoaded { wanted: *self, cause })
    }
}

/// The file that holds the function at `address`.
#[expect(clippy::not_unsafe_ptr_arg_deref, reason = "`dladdr` only compares the address")]
pub fn file_of(address: *const c_void) -> Option<PathBuf> {
    // SAFETY: `dladdr` takes any address, and on success names a file with a C string.
    unsafe {
        let mut found: libc::Dl_info = std::mem::zeroed();
        (libc::dladdr(address, &mut found) != 0 && !found.dli_fname.is_null())
            .then(|| OsStr::from_bytes(CStr::from_ptr(found.dli_fname).to_bytes()).into())
    }
}
