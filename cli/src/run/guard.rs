//! A second process that cleans up after the launcher, however the launcher ends.
//!
//! It reads the ids of the ranks' process groups from a pipe, negated when one is released. The
//! pipe closes only when the launcher is gone, which is its cue to kill them and remove the job's folder.

use std::io::{self, BufRead, Write};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitCode, Stdio};
use std::time::Duration;
use std::{fs, thread};

use rustix::process::{Pid, Signal, WaitOptions, kill_process, kill_process_group, waitpid};
use tempfile::TempDir;

/// The hidden subcommand that the guard runs as.
pub(crate) const GUARD: &str = "guard-job";

pub(super) const FOLDER_PREFIX: &str = "tagweave-run-";

/// The launcher's hold on its guard. Dropping it kills what is left of the job.
pub(super) struct Guarded {
    guard: Child,
    groups: Vec<Pid>,
    folder: TempDir,
}

impl Guarded {
    /// Makes a temporary folder that only this user can enter, and starts the guard.
    pub fn start() -> io::Result<Self> {
        let private = std::os::unix::fs::PermissionsExt::from_mode(0o700);
        let folder =
            tempfile::Builder::new().prefix(FOLDER_PREFIX).permissions(private).tempdir()?;
        // This name holds even if the file has been replaced, as by a build.
        let guard = Command::new("/proc/self/exe")
            .arg0("tagweave")
            .arg(GUARD)
            .arg(folder.path())
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()?;
        Ok(Self { guard, groups: Vec::new(), folder })
    }

    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    /// Takes charge of a process group, whose leader must stay unreaped so that its id stays its own.
    pub fn add(&mut self, group: Pid) {
        self.groups.push(group);
        self.tell(group.as_raw_pid());
    }

    /// Kills what is left of a group whose leader has ended, and reaps the leader.
    pub fn release(&mut self, group: Pid) {
        signal_all(&[group], Signal::KILL);
        self.groups.retain(|other| *other != group);
        self.tell(-group.as_raw_pid());
        let _ = waitpid(Some(group), WaitOptions::empty());
    }

    fn tell(&mut self, id: i32) {
        if let Some(pipe) = &mut self.guard.stdin {
            // Without a guard the ranks themselves still die with the launcher.
            let _ = pipe.write_all(format!("{id}\n").as_bytes());
        }
    }

    /// Sends `signal` to every rank and to whatever it has started.
    pub fn signal(&self, signal: Signal) {
        signal_all(&self.groups, signal);
    }
}

impl Drop for Guarded {
    fn drop(&mut self) {
        self.signal(Signal::KILL);
        remove(self.folder.path());
        // Its work is done, and it would only repeat it.
        let _ = self.guard.kill();
        let _ = self.guard.wait();
        for &rank in &self.groups {
            // Only an error in the launcher leaves a rank running, and it may have left its group.
            let _ = kill_process(rank, Signal::KILL)
                .and_then(|()| waitpid(Some(rank), WaitOptions::empty()));
        }
    }
}

/// The guard's own command line.
#[derive(clap::Args)]
pub(crate) struct Guard {
    folder: PathBuf,
}

impl Guard {
    pub fn run(self) -> ExitCode {
        if !self
            .folder
            .file_name()
            .is_some_and(|name| name.to_string_lossy().starts_with(FOLDER_PREFIX))
        {
            return ExitCode::FAILURE;
        }
        let mut groups = Vec::new();
        let lines = io::stdin().lock().lines().map_while(Result::ok);
        for id in lines.filter_map(|line| line.parse::<i32>().ok()) {
            match id {
                2.. => groups.extend(Pid::from_raw(id)),
                _ => groups.retain(|group| -group.as_raw_pid() != id),
            }
        }
        signal_all(&groups, Signal::KILL);
        remove(&self.folder);
        ExitCode::SUCCESS
    }
}

fn signal_all(groups: &[Pid], signal: Signal) {
    for &group in groups {
        // A group that has ended needs no signal.
        let _ = kill_process_group(group, signal);
    }
}

/// A process that has just been killed can still finish making a file, so this tries again.
fn remove(folder: &Path) {
    for _ in 0..20 {
        match fs::remove_dir_all(folder) {
            Err(cause) if cause.kind() != io::ErrorKind::NotFound => {
                thread::sleep(Duration::from_millis(10))
            }
            _ => return,
        }
    }
}
