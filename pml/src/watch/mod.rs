//! Finds out whether the peers that this process waits for still exist.
//!
//! Only kernels are asked, so a peer that computes for minutes or is stopped in a debugger is
//! alive: a local one through a pidfd, any other through its [`lifeline`].

mod lifeline;
mod rota;

use std::collections::{HashMap, VecDeque};
use std::time::Instant;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, getpid, pidfd_open};
use serde::{Deserialize, Serialize};
use tagweave_common::{Context, Loss, PeerId, Result};

use self::lifeline::{Lifeline, Ports, Probe};
pub(crate) use self::rota::Rota;

/// How many remote peers are probed at once. The others wait their turn.
const PROBES_AT_ONCE: usize = 4;
/// How many new hosts are.
const TRIALS_AT_ONCE: usize = 8;

/// How many local peers the ranks of one core look at in one check, and the fewest that a rank
/// does. Many ranks on few cores, all waiting for each other, would otherwise do nothing else.
const LOOKS_PER_CORE: usize = 1024;
const FEWEST_LOOKS: usize = 16;

pub(crate) struct Watch {
    /// How many local peers a check looks at, and the last one that it did.
    looks: usize,
    last_looked_at: PeerId,
    lifeline: Lifeline,
    probes: HashMap<PeerId, Probe>,
    /// One round on each host that has only just been met. The first few are under way.
    trials: VecDeque<(Ports, Probe)>,
}

/// How others can watch a process.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Trace {
    process: Option<Process>,
    ports: Ports,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct Process {
    pid: i32,
    /// Since Linux 6.9 this tells a process from a later one with the same id.
    pidfd_inode: u64,
}

impl Watch {
    pub(crate) fn new(context: &Context<'_>, provider: &str) -> Result<Self> {
        let cores = tagweave_host::cores().unwrap_or(1);
        Ok(Self {
            looks: (LOOKS_PER_CORE * cores / context.local_size.max(1) as usize).max(FEWEST_LOOKS),
            last_looked_at: PeerId::default(),
            lifeline: Lifeline::new(context, provider.split(',').any(|part| part == "tcp"))?,
            probes: HashMap::new(),
            trials: VecDeque::new(),
        })
    }

    pub(crate) fn trace(&self) -> Trace {
        Trace { process: Process::own(), ports: self.lifeline.ports() }
    }

    /// Tries the probes on a new peer. Once its host has vanished it is too late to learn that
    /// they work.
    pub(crate) fn meet(&mut self, Trace { ports, .. }: &Trace) {
        if self.lifeline.needs_trial(ports) {
            let mut probe = Probe::new(Instant::now());
            if self.trials.len() < TRIALS_AT_ONCE {
                probe.advance(&mut self.lifeline, ports, Instant::now());
            }
            self.trials.push_back((ports.clone(), probe));
        }
    }

    /// Whether a peer that was awaited at the last check has yet to show life.
    pub(crate) fn is_undecided(&self, peer: PeerId) -> bool {
        self.probes.get(&peer).is_some_and(Probe::is_undecided)
    }

    /// Looks at the `awaited` peers, forgets all others, and returns those found to be gone.
    /// [`Loss::Exited`] is a kernel's word that the process has ended.
    pub(crate) fn check<'a>(
        &mut self,
        awaited: impl Iterator<Item = (PeerId, &'a Trace)>,
    ) -> Vec<(PeerId, Loss)> {
        let now = Instant::now();
        let mut turns = 0..TRIALS_AT_ONCE;
        self.trials.retain_mut(|(ports, probe)| {
            turns.next().is_none() || {
                probe.advance(&mut self.lifeline, ports, now);
                probe.is_under_way()
            }
        });
        let (mut gone, mut remote) = (Vec::new(), Vec::new());
        let mut awaited: Vec<_> = awaited.collect();
        awaited.sort_by_key(|(peer, _)| (*peer <= self.last_looked_at, *peer));
        let mut looks = 0..self.looks;
        for (peer, trace) in awaited {
            let local = trace.process.filter(|_| self.lifeline.shares_pids_with(&trace.ports));
            if local.is_some() && !self.probes.contains_key(&peer) {
                let Some(_) = looks.next() else { continue };
                self.last_looked_at = peer;
            }
            match local.and_then(Process::has_ended) {
                Some(true) => gone.push((peer, Loss::Exited)),
                Some(false) => {}
                None => {
                    let probe = self.probes.remove(&peer).unwrap_or_else(|| Probe::new(now));
                    remote.push((peer, trace, probe));
                }
            }
        }
        self.probes.clear();
        remote.sort_by_key(|(.., probe)| probe.turn());
        let mut silent_hosts: Vec<(&Ports, Loss)> = Vec::new();
        for (turn, (peer, Trace { ports, .. }, mut probe)) in remote.into_iter().enumerate() {
            if let Some((_, loss)) =
                silent_hosts.iter().find(|(host, _)| host.shares_host_with(ports))
            {
                gone.push((peer, loss.clone()));
            } else if turn < PROBES_AT_ONCE
                && let Some(loss) = probe.advance(&mut self.lifeline, ports, now)
            {
                silent_hosts.extend((loss != Loss::Exited).then(|| (ports, loss.clone())));
                gone.push((peer, loss));
            }
            self.probes.insert(peer, probe);
        }
        gone
    }
}

impl Process {
    fn own() -> Option<Self> {
        let pidfd = pidfd_open(getpid(), PidfdFlags::empty()).ok()?;
        Some(Self {
            pid: getpid().as_raw_pid(),
            pidfd_inode: rustix::fs::fstat(pidfd).ok()?.st_ino,
        })
    }

    /// `None` if the kernel will not say. The descriptor is not kept: there may be few to spare.
    fn has_ended(self) -> Option<bool> {
        let pidfd = match pidfd_open(Pid::from_raw(self.pid.max(0))?, PidfdFlags::empty()) {
            Err(Errno::SRCH) => return Some(true),
            opened => opened.ok()?,
        };
        let exited =
            poll(&mut [PollFd::new(&pidfd, PollFlags::IN)], Some(&Timespec::default())).ok()? > 0;
        Some(exited || rustix::fs::fstat(&pidfd).ok()?.st_ino != self.pidfd_inode)
    }
}
