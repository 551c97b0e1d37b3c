//! The file in `/dev/shm` behind an endpoint of libfabric's `shm`.
//!
//! Peers open it by name at any time, and libfabric removes it only when the endpoint closes. So
//! its owner also removes it at exit, together with those of peers that were killed, and the next
//! process to start removes those that nobody was left to.

use std::fs::{self, File};
use std::hash::{BuildHasher, RandomState};
use std::path::{Path, PathBuf};
use std::sync::Once;
use std::time::Duration;

use parking_lot::Mutex;

const FOLDER: &str = "/dev/shm";
const SCHEME: &str = "fi_shm://";
const PREFIX: &str = "tagweave-ofi-";
/// A younger file may be one that its owner has not locked yet.
const YOUNGEST_LEFTOVER: Duration = Duration::from_secs(10);

/// The files to remove at exit, each with the process that made it, since a child inherits this.
static OWN: Mutex<Vec<(u32, PathBuf)>> = Mutex::new(Vec::new());

/// An endpoint's name, and the lock that shows its file to be in use.
pub struct Region {
    file_name: String,
    lock: Option<File>,
    /// This region's file, and those of lost peers.
    files: Vec<PathBuf>,
}

impl Region {
    /// Chooses a name, which is unique even among containers that share the folder.
    pub fn new() -> Self {
        remove_leftovers();
        let random = RandomState::new().hash_one(());
        Self {
            file_name: format!("{PREFIX}{}-{random:x}", std::process::id()),
            lock: None,
            files: Vec::new(),
        }
    }

    /// The endpoint's name, as a C string.
    pub(super) fn name(&self) -> String {
        format!("{SCHEME}{}\0", self.file_name)
    }

    /// Takes charge of the file, once libfabric has made it.
    pub(super) fn adopt(&mut self) {
        static AT_EXIT: Once = Once::new();
        // SAFETY: the C library runs or forgets the function before its code is unloaded.
        AT_EXIT.call_once(|| _ = unsafe { libc::atexit(remove_own) });
        self.lock = File::open(self.path()).ok().filter(|file| file.lock_shared().is_ok());
        self.remove_later(self.path());
    }

    /// Removes `file` with this region's. Until then other survivors may have to open it, and
    /// libfabric 1.17 crashes if they cannot.
    pub fn remove_later(&mut self, file: PathBuf) {
        OWN.lock().push((std::process::id(), file.clone()));
        self.files.push(file);
    }

    /// The file behind the endpoint with this name, if it is one of tagweave's.
    pub fn file_of(name: &[u8]) -> Option<PathBuf> {
        let file = str::from_utf8(name).ok()?.trim_end_matches('\0').strip_prefix(SCHEME)?;
        (file.starts_with(PREFIX) && !file.contains('/')).then(|| Path::new(FOLDER).join(file))
    }

    fn path(&self) -> PathBuf {
        Path::new(FOLDER).join(&self.file_name)
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        OWN.lock().retain(|(_, own)| !self.files.contains(own));
        for file in &self.files {
            let _ = fs::remove_file(file);
        }
    }
}

extern "C" fn remove_own() {
    // In a forked child the lock may be held by a thread that is not there.
    let Some(own) = OWN.try_lock() else { return };
    for (_, path) in own.iter().filter(|(process, _)| *process == std::process::id()) {
        let _ = fs::remove_file(path);
    }
}

fn remove_leftovers() {
    for entry in fs::read_dir(FOLDER).into_iter().flatten().flatten() {
        let age =
            || entry.metadata().ok().filter(fs::Metadata::is_file)?.modified().ok()?.elapsed().ok();
        if entry.file_name().to_string_lossy().starts_with(PREFIX)
            && age().is_some_and(|age| age > YOUNGEST_LEFTOVER)
            && File::open(entry.path()).is_ok_and(|file| file.try_lock().is_ok())
        {
            let _ = fs::remove_file(entry.path());
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use super::*;

    #[test]
    fn an_old_file_is_removed_unless_it_is_in_use() {
        let (mut in_use, left) = (Region::new(), Region::new());
        let files = [&in_use, &left].map(|region| File::create(region.path()).unwrap());
        in_use.adopt();
        for file in files {
            file.set_modified(SystemTime::now() - 2 * YOUNGEST_LEFTOVER).unwrap();
        }
        remove_leftovers();
        assert_eq!((in_use.path().exists(), left.path().exists()), (true, false));
    }
}
