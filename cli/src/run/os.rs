//! The two things that the launcher needs of the system and that have no safe form.

#![allow(unsafe_code)]

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::{io, mem, ptr};

use rustix::process::{self, Resource, Rlimit, Signal};
use rustix::thread::{CpuSet, sched_setaffinity};

/// Makes the command's process die with the calling thread, run on `place`, and keep to the
/// limit on open `files`.
pub(super) fn confine(command: &mut Command, place: Option<CpuSet>, files: Rlimit) {
    let launcher = process::getpid();
    let prepare = move || -> io::Result<()> {
        process::set_parent_process_death_signal(Some(Signal::KILL))?;
        if process::getppid() != Some(launcher) {
            return Err(rustix::io::Errno::SRCH.into());
        }
        if let Some(place) = &place {
            sched_setaffinity(None, place)?;
        }
        Ok(process::setrlimit(Resource::Nofile, files)?)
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
