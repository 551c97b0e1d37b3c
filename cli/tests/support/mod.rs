//! Runs a command under a deadline, and prints all that it wrote if the test fails.

// Each test program uses a part of this.
#![allow(dead_code, unused_macros)]

use std::ffi::OsStr;
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

/// The tests of a program that is its own harness, because its ranks run it too.
macro_rules! tests {
    ($($test:ident,)*) => {
        vec![$(libtest_mimic::Trial::test(stringify!($test), || Ok($test()))),*]
    };
}

/// The command under test.
pub const TAGWEAVE: &str = env!("CARGO_BIN_EXE_tagweave");

/// Long enough that only a hang reaches it, even on a crowded machine.
const DEADLINE: Duration = Duration::from_secs(120);

/// The most output that a failure prints, from its end.
const SHOWN: usize = 16 << 10;

/// A command with its own temporary folder, none of the user's parameters, and no input.
pub struct Job {
    command: Command,
    folder: TempDir,
    child: Option<Child>,
}

/// `tagweave` with these arguments, which are separated by spaces.
pub fn tagweave(arguments: &str) -> Job {
    Job::new(TAGWEAVE).args(arguments.split_whitespace())
}

impl Job {
    pub fn new(program: impl AsRef<OsStr>) -> Self {
        let folder = TempDir::new().unwrap();
        let file = |name| fs::File::create(folder.path().join(name)).unwrap();
        let mut command = Command::new(program);
        for (name, _) in env::vars_os() {
            let ours = |prefix| name.to_string_lossy().starts_with(prefix);
            if ["TAGWEAVE_", "OMPI_MCA_", "PMIX_", "PMI_", "SLURM_"].into_iter().any(ours) {
                command.env_remove(name);
            }
        }
        fs::create_dir(folder.path().join("tmp")).unwrap();
        command
            .env("TMPDIR", folder.path().join("tmp"))
            .env("XDG_CONFIG_HOME", folder.path())
            .current_dir(folder.path())
            .stdin(Stdio::null())
            .stdout(file("stdout"))
            .stderr(file("stderr"));
        Self { command, folder, child: None }
    }

    pub fn args(self, arguments: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        self.with(|command| command.args(arguments))
    }

    pub fn env(self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.with(|command| command.env(name, value))
    }

    /// Changes anything else about the command.
    pub fn with(mut self, change: impl FnOnce(&mut Command) -> &mut Command) -> Self {
        change(&mut self.command);
        self
    }

    /// Puts a file in the command's working folder.
    pub fn file(self, name: &str, text: &str) -> Self {
        fs::write(self.path(name), text).unwrap();
        self
    }

    /// A file in the command's working folder.
    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn start(mut self) -> Self {
        self.child();
        self
    }

    /// The command's process, which is started if it has not been.
    pub fn child(&mut self) -> &mut Child {
        self.child.get_or_insert_with(|| self.command.spawn().unwrap())
    }

    pub fn signal(&mut self, signal: Signal) {
        kill_process(Pid::from_child(self.child()), signal).unwrap();
    }

    /// Runs the command to its end.
    #[track_caller]
    pub fn wait(&mut self) -> ExitStatus {
        until("the command ends", || self.child().try_wait().unwrap().is_some());
        self.child().wait().unwrap()
    }

    /// Runs the command to its end, which must come with `status` and leave no temporary file.
    #[track_caller]
    pub fn exits(mut self, status: i32) -> Self {
        assert_eq!(self.wait().code(), Some(status));
        assert_eq!(self.leftovers(), [] as [PathBuf; 0]);
        self
    }

    /// Checks that standard error holds `text`.
    #[track_caller]
    pub fn says(self, text: &str) -> Self {
        assert!(self.stderr().contains(text), "standard error lacks `{text}`");
        self
    }

    /// Checks that standard output holds `text`.
    #[track_caller]
    pub fn prints(self, text: &str) -> Self {
        assert!(self.stdout().contains(text), "standard output lacks `{text}`");
        self
    }

    /// What it has written to standard output so far.
    pub fn stdout(&self) -> String {
        self.read("stdout")
    }

    /// What it has written to standard error so far.
    pub fn stderr(&self) -> String {
        self.read("stderr")
    }

    /// The lines of standard output, sorted, since ranks write in any order.
    pub fn sorted_lines(&self) -> Vec<String> {
        let mut lines: Vec<_> = self.stdout().lines().map(String::from).collect();
        lines.sort();
        lines
    }

    /// What is in its temporary folder.
    pub fn leftovers(&self) -> Vec<PathBuf> {
        fs::read_dir(self.path("tmp")).unwrap().map(|entry| entry.unwrap().path()).collect()
    }

    fn read(&self, name: &str) -> String {
        String::from_utf8_lossy(&fs::read(self.path(name)).unwrap()).into()
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        if let Some(child) = &mut self.child {
            let _ = child.kill().and_then(|()| child.wait());
        }
        if thread::panicking() {
            let end = |text: String| {
                text[text.ceil_char_boundary(text.len().saturating_sub(SHOWN))..].to_owned()
            };
            let (command, out, errors) = (&self.command, end(self.stdout()), end(self.stderr()));
            eprintln!("--- {command:?}\n--- stdout\n{out}\n--- stderr\n{errors}");
        }
    }
}

/// Waits for `condition`, and fails the test at the deadline.
#[track_caller]
pub fn until(what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < DEADLINE, "waited {DEADLINE:?} in vain until {what}");
        thread::sleep(Duration::from_millis(5));
    }
}
