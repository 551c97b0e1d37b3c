//! A running job of [`member`](crate::member)s, as its owner sees it from outside.

use std::collections::BTreeMap;
use std::fs;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use serde::Deserialize;

use crate::support::{Job, tagweave, until};
use crate::{job, member};

/// Short of the deadline for any wait, so that the failure can show the processes.
const STUCK: Duration = Duration::from_secs(60);

pub struct Steered(pub Job);

/// A line of `tagweave ps --json`.
#[derive(Clone, Debug, Deserialize)]
pub struct Process {
    pub id: u32,
    pub pid: i32,
    pub version: Option<u64>,
    pub state: String,
}

impl Process {
    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_raw(self.pid).unwrap(), signal).unwrap();
    }
}

impl Steered {
    /// Starts a job of `size` members, and waits for its first version.
    pub fn start(size: usize, options: &str) -> Self {
        let job = job(&format!("--elastic -n {size} {options}"), "member");
        // What glibc caches for each thread would count as in use.
        let mut job = Self(job.env("GLIBC_TUNABLES", "glibc.malloc.tcache_count=0").start());
        job.settle(size);
        job
    }

    /// A `tagweave` command that sees this job and no other.
    pub fn command(&self, arguments: &str) -> Job {
        tagweave(arguments).env("TMPDIR", self.0.path("tmp"))
    }

    pub fn processes(&mut self) -> Vec<Process> {
        assert_eq!(self.0.child().try_wait().unwrap(), None, "the job has ended");
        serde_json::from_str(&self.command("ps --json").exits(0).stdout()).unwrap()
    }

    /// Waits until there are just `size` processes, all members of one version.
    #[track_caller]
    pub fn settle(&mut self, size: usize) -> Vec<Process> {
        self.settle_without(size, &[])
    }

    /// As [`settle`](Self::settle), and none of them may have an id in `gone`.
    #[track_caller]
    pub fn settle_without(&mut self, size: usize, gone: &[u32]) -> Vec<Process> {
        let (mut all, start) = (Vec::new(), Instant::now());
        until(&format!("the job has settled at {size} members"), || {
            all = self.processes();
            assert!(start.elapsed() < STUCK, "{size} members were expected, and not {all:#?}");
            let is_settled = |one: &Process| {
                one.state == "member" && one.version == all[0].version && !gone.contains(&one.id)
            };
            all.len() == size && all.iter().all(is_settled)
        });
        all
    }

    /// Ends the job, and checks that no member failed by itself and that all saw the same versions.
    #[track_caller]
    pub fn finish(self, status: i32) -> Job {
        fs::write(self.0.path(member::STOP), "").unwrap();
        let job = self.0.exits(status);
        assert!(!job.stderr().contains("exited with status 101"), "a member has panicked");
        let errors = job.stderr();
        let mut errors = errors.lines().filter(|line| line.starts_with("Error: "));
        assert_eq!(errors.find(|line| !line.ends_with("told to fail")), None);
        let (output, mut versions) = (job.stdout(), BTreeMap::new());
        for line in output.lines().filter_map(|line| line.strip_prefix("version ")) {
            let (number, content) = line.split_once(' ').unwrap();
            assert_eq!(*versions.entry(number).or_insert(content), content, "version {number}");
        }
        assert!(!versions.is_empty());
        job
    }
}
