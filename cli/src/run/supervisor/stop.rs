//! Passes signals on to the ranks, and stops them.

use rustix::process::{self, Signal};

use super::{Supervisor, after};
use crate::run::signals;

impl Supervisor {
    pub(super) fn pass_on(&mut self, signal: Signal) {
        if !signals::FATAL.contains(&signal) {
            self.signal_ranks(signal);
            if signal == Signal::TSTP {
                let _ = process::kill_process(process::getpid(), Signal::STOP);
            }
        } else if !std::mem::replace(&mut self.interrupted, true) {
            self.stop(signal, status_of(signal));
        } else if signal == Signal::INT {
            // A second Ctrl-C means now. Other signals come twice by themselves, as from `timeout`.
            self.signal_ranks(Signal::KILL);
        }
    }

    pub(super) fn stop(&mut self, signal: Signal, status: u8) {
        self.status.get_or_insert(status);
        if !std::mem::replace(&mut self.stopping, true) {
            self.signal_ranks(signal);
            // A suspended rank acts on no signal until it runs again.
            self.signal_ranks(Signal::CONT);
            self.kill_at = Some(after(self.patience));
        }
    }

    pub(super) fn signal_ranks(&self, signal: Signal) {
        self.processes.signal(signal);
        // A rank can have moved to another process group, where that did not reach it.
        for &(_, pid) in
            self.alive.iter().filter(|&&(_, pid)| process::getpgid(Some(pid)) != Ok(pid))
        {
            let _ = process::kill_process(pid, signal);
        }
    }
}

pub(super) fn status_of(signal: Signal) -> u8 {
    128 + signal.as_raw() as u8
}
