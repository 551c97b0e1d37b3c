//! Which kernel and namespaces a process lives in, and what its processor is like.

use std::{fs, io};

use rustix::io::Errno;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::rand::{GetRandomFlags, getrandom};
use serde::{Deserialize, Serialize};
use tagweave_common::parameters::{FromValue, Kind};
use tagweave_common::{Error, Result};

/// Tells whether two processes can see each other's sockets and process ids. Host names cannot:
/// containers on one kernel have different ones, and copies of one image have the same.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Machine {
    boot: Option<String>,
    network_namespace: Option<u64>,
    pid_namespace: Option<u64>,
}

impl Machine {
    /// Where this process is. Without `/proc` it shares nothing with any other.
    pub fn here() -> Self {
        let namespace = |kind| Some(rustix::fs::stat(format!("/proc/self/ns/{kind}")).ok()?.st_ino);
        Self {
            boot: fs::read_to_string("/proc/sys/kernel/random/boot_id").ok(),
            network_namespace: namespace("net"),
            pid_namespace: namespace("pid"),
        }
    }

    /// Whether loopback and abstract sockets reach from one to the other.
    pub fn shares_network_with(&self, other: &Self) -> bool {
        self.shares(other, |machine| machine.network_namespace)
    }

    /// Whether a process id means the same in both.
    pub fn shares_pids_with(&self, other: &Self) -> bool {
        self.shares(other, |machine| machine.pid_namespace)
    }

    fn shares(&self, other: &Self, namespace: fn(&Self) -> Option<u64>) -> bool {
        self.boot.is_some()
            && self.boot == other.boot
            && namespace(self).is_some_and(|own| namespace(other) == Some(own))
    }
}

/// The size of a core's second-level cache, if the kernel tells it.
pub fn core_cache_size() -> Option<usize> {
    let text = fs::read_to_string("/sys/devices/system/cpu/cpu0/cache/index2/size").ok()?;
    usize::from_value(Kind::Size { min: 1, max: usize::MAX }.parse(text.trim()).ok()?)
}

/// The bytes that are free for shared-memory files. Containers often have few.
pub fn room_for_shared_files() -> u64 {
    rustix::fs::statvfs("/dev/shm").map_or(0, |room| room.f_bavail.saturating_mul(room.f_frsize))
}

/// How many cores the ranks of this node share. A rank that is bound to one knows only the machine's.
pub fn cores() -> Option<usize> {
    let allowed = std::thread::available_parallelism().ok()?.get();
    let is_core = |line: &&str| line.starts_with("cpu") && !line.starts_with("cpu ");
    if allowed > 1 {
        Some(allowed)
    } else {
        Some(fs::read_to_string("/proc/stat").ok()?.lines().filter(is_core).count())
    }
}

/// Whether so many ranks on this node are more than it has cores.
pub fn is_oversubscribed(ranks: u32) -> bool {
    cores().is_some_and(|cores| ranks as usize > cores)
}

/// Bytes that nobody can guess.
pub fn random() -> Result<[u8; 16]> {
    let mut bytes = [0; 16];
    rustix::io::retry_on_intr(|| getrandom(&mut bytes, GetRandomFlags::empty()))
        .map_err(|cause| Error::system("get random bytes", cause))?;
    Ok(bytes)
}

/// Calls `open`. If only the soft limit on descriptors stands in its way, it doubles that limit.
pub fn with_descriptor<T>(mut open: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    match open() {
        Err(cause) if Errno::from_io_error(&cause) == Some(Errno::MFILE) => {
            let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
            let current = current.map(|soft| (2 * soft).min(maximum.unwrap_or(u64::MAX)));
            setrlimit(Resource::Nofile, Rlimit { current, maximum }).or(Err(cause))?;
            open()
        }
        opened => opened,
    }
}

/// Adds the remedy to an error that a limit of this process causes.
pub fn explain(cause: io::Error) -> io::Error {
    if Errno::from_io_error(&cause) != Some(Errno::MFILE) {
        return cause;
    }
    io::Error::other("this process has run out of file descriptors (raise `ulimit -n`)")
}

/// The ids of this process's threads but the caller's, unless the kernel will not list them.
pub fn other_threads() -> Option<Vec<u32>> {
    let id = |path: std::path::PathBuf| path.file_name()?.to_str()?.parse().ok();
    let own: u32 = id(std::fs::read_link("/proc/thread-self").ok()?)?;
    let threads = std::fs::read_dir("/proc/self/task").ok()?.map(|entry| id(entry.ok()?.path()));
    threads.filter(|thread| *thread != Some(own)).collect()
}
