//! Finds and opens the PMIx library.

#![allow(unsafe_code)]

use std::ffi::CStr;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{fmt, fs, iter};

use tagweave_common::{Error, Parameters, Result};
use tagweave_loader::Wanted;
use tagweave_pmix_sys::Pmix;

use crate::LIBRARY;

const WANTED: Wanted =
    Wanted { soname: "libpmix.so.2", package: "libpmix2", parameter: "pmix_library" };

/// The first release with group info and qualified values.
const OLDEST: Version = Version(4, 2, 0);

static OPENED: OnceLock<Library> = OnceLock::new();

/// The PMIx library of this process.
pub struct Library {
    pub(crate) api: Pmix,
    version: Version,
    path: PathBuf,
    initialized: AtomicBool,
}

impl Library {
    /// Opens the copy that is already loaded, else the one in [`LIBRARY`], else the one that the
    /// launcher uses, else the system's. Later calls return the same one.
    pub fn open(parameters: &Parameters) -> Result<&'static Self> {
        if let Some(library) = OPENED.get() {
            return Ok(library);
        }
        let library = match parameters.get(&LIBRARY) {
            Some(path) => Self::load(Some(&path))?,
            None => Self::load(launchers_copy().as_deref()).or_else(|_| Self::load(None))?,
        };
        Ok(OPENED.get_or_init(|| library))
    }

    /// Its release.
    pub fn version(&self) -> Version {
        self.version
    }

    /// The file that it was loaded from.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Takes the right to initialize the library, which does not survive a second time.
    pub(crate) fn claim(&self) -> Result<()> {
        if self.initialized.swap(true, Ordering::Relaxed) {
            return Err(Error::unavailable("PMIx can be started only once in a process"));
        }
        Ok(())
    }

    fn load(path: Option<&Path>) -> Result<Self> {
        // SAFETY: the file is PMIx by its name, or by the word of the user.
        let api = unsafe { Pmix::from_library(WANTED.open(path).map_err(Error::unavailable)?) }
            .map_err(Error::unavailable)?;
        let Ok(get_version) = api.PMIx_Get_version else {
            let path = path.unwrap_or(Path::new(WANTED.soname)).display();
            return Err(Error::unavailable(format_args!("{path} is not a PMIx library")));
        };
        let path = tagweave_loader::file_of(get_version as _).unwrap_or_default();
        // SAFETY: it returns a static string, and needs no initialization.
        let banner = unsafe { CStr::from_ptr(get_version()) }.to_string_lossy();
        match Version::find_in(&banner) {
            Some(version) if version >= OLDEST => {
                Ok(Self { api, version, path, initialized: AtomicBool::new(false) })
            }
            _ => Err(Error::unavailable(format_args!(
                "{} is {banner}, and {OLDEST} or later is needed: set `{}` to a newer one",
                path.display(),
                WANTED.parameter
            ))),
        }
    }
}

/// The library that the launcher's daemon has loaded. It is an ancestor of this process, since a
/// script may stand between them, and a client of its own version understands it best.
fn launchers_copy() -> Option<PathBuf> {
    std::env::var_os("PMIX_NAMESPACE")?;
    let owner = |process: &Path| Some(process.metadata().ok()?.uid());
    let parent = |process: &PathBuf| {
        let status = fs::read_to_string(process.join("status")).ok()?;
        let id = status.lines().find_map(|line| line.strip_prefix("PPid:"))?;
        Some(Path::new("/proc").join(id.trim()))
    };
    let me = PathBuf::from("/proc/self");
    iter::successors(parent(&me), parent)
        // Another user does not get to choose the code that this process runs.
        .take_while(|process| owner(process) == owner(&me))
        .find_map(|process| mapped_library(&fs::read_to_string(process.join("maps")).ok()?))
}

fn mapped_library(maps: &str) -> Option<PathBuf> {
    let mut files = maps.lines().filter_map(|line| Some(Path::new(&line[line.find('/')?..])));
    let is_pmix = |file: &&Path| {
        file.file_name().is_some_and(|name| name.to_string_lossy().starts_with(WANTED.soname))
    };
    files.find(is_pmix).map(Path::to_owned)
}

/// A release of OpenPMIx: major, minor and patch number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version(pub u32, pub u32, pub u32);

impl Version {
    /// The first version number in `text`.
    pub(crate) fn find_in(text: &str) -> Option<Self> {
        text.split(|c: char| !c.is_ascii_digit() && c != '.').find_map(|word| {
            let mut numbers = word.split('.').map(|number| number.parse().ok());
            Some(Self(numbers.next()??, numbers.next()??, numbers.next()??))
        })
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}.{}", self.0, self.1, self.2)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_are_read_from_banners_and_variables() {
        let banner = "OpenPMIx 5.0.11rc2 (PMIx Standard: 4.2, Stable ABI: 0.0)";
        assert_eq!(Version::find_in(banner), Some(Version(5, 0, 11)));
        assert_eq!(Version::find_in("3.2.5a1"), Some(Version(3, 2, 5)));
        assert_eq!(Version::find_in("PMIx 4.2"), None);
    }

    #[test]
    fn the_library_is_told_from_its_plugins_in_a_memory_map() {
        let maps = "7f00-7f01 rw-p 00000000 00:00 0\n\
                    7f01-7f02 r--p 00000000 fe:01 11  /opt/libpmix.so.2/mca_gds.so\n\
                    7f02-7f03 r--p 00000000 fe:01 12  /opt/my mpi/libpmix.so.2.13.8\n";
        assert_eq!(mapped_library(maps), Some("/opt/my mpi/libpmix.so.2.13.8".into()));
    }
}
