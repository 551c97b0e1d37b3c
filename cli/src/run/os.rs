//! What the launcher needs of the system that has no safe form.

#![allow(unsafe_code)]

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::{fs, io, mem, ptr};

use rustix::process::{self, Resource, Rlimit, Signal};
use rustix::thread::{CpuSet, sched_setaffinity};

/// The open files of the launcher as it was started, which is how its ranks start too.
#[derive(Clone)]
pub(super) struct Files {
    pub limit: Rlimit,
    /// In order.
    inherited: Vec<u32>,
}

impl Files {
    pub fn now() -> Self {
        // SAFETY: this only reads a flag, of any descriptor.
        let is_inherited = |&file: &u32| unsafe { libc::fcntl(file as _, libc::F_GETFD) } == 0;
        let entries = fs::read_dir("/proc/self/fd").into_iter().flatten();
        let open = entries.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
        let mut inherited: Vec<_> = open.filter(is_inherited).collect();
        inherited.sort_unstable();
        Self { limit: process::getrlimit(Resource::Nofile), inherited }
    }

    /// Has `exec` close what was opened since, as PMIx's connections to earlier ranks are. Before
    /// Linux 5.11 they stay open, which does no harm beyond using up descriptors.
    fn restore(&self) -> io::Result<()> {
        let mut first = 3;
        for &kept in self.inherited.iter().chain(&[u32::MAX]) {
            if first < kept {
                // SAFETY: this only sets a flag on descriptors.
                unsafe {
                    libc::syscall(libc::SYS_close_range, first, kept - 1, libc::CLOSE_RANGE_CLOEXEC)
                };
            }
            first = first.max(kept.saturating_add(1));
        }
        Ok(process::setrlimit(Resource::Nofile, self.limit)?)
    }
}

/// Makes the command's process die with the calling thread, run on `place` and have only `files`.
pub(super) fn confine(command: &mut Command, place: Option<CpuSet>, files: Files) {
    let launcher = process::getpid();
    let prepare = move || -> io::Result<()> {
        process::set_parent_process_death_signal(Some(Signal::KILL))?;
        if process::getppid() != Some(launcher) {
            return Err(rustix::io::Errno::SRCH.into());
        }
        if let Some(place) = &place {
            sched_setaffinity(None, place)?;
        }
        files.restore()
    };
    // SAFETY: it only makes system calls, so it needs no lock that another thread held at the fork.
    unsafe { command.pre_exec(prepare) };
}

/// Whether this process ignores `signal`, as it does SIGHUP under `nohup`.
pub(super) fn is_ignored(signal: Signal) -> bool {
    // SAFETY: with no new action this only fills `action`, for which zeros are valid.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        libc::sigaction(signal.as_raw(), ptr::null(), &mut action) == 0
            && action.sa_sigaction == libc::SIG_IGN
    }
}

/// Lets every signal reach the calling thread and what it starts, whatever its parent blocked.
pub(super) fn unblock_signals() {
    // SAFETY: zeros are the empty set.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &mem::zeroed(), ptr::null_mut()) };
}
