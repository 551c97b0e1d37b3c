//! Ends a rank whose check hangs, and says which check it was.

use std::io::{self, Write};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread;
use std::time::Duration;

use tagweave::{Error, Rank, Result};

/// A thread that shares nothing with the provider, so that no fault there can stop it.
pub(crate) struct Watchdog(Sender<String>);

impl Watchdog {
    pub fn start(rank: Rank, deadline: Duration) -> Result<Self> {
        let (sender, names) = mpsc::channel();
        let watch = move || {
            let mut current = String::from("the first communicator");
            loop {
                match names.recv_timeout(deadline) {
                    Ok(next) => current = next,
                    Err(RecvTimeoutError::Disconnected) => return,
                    Err(RecvTimeoutError::Timeout) => break,
                }
            }
            let why = format!("error: rank {rank} did not finish {current} within {deadline:?}\n");
            let _ = io::stderr().write_all(why.as_bytes());
            // The exit handlers of a library that is stuck could hang too.
            signal_hook::low_level::exit(1)
        };
        let spawned = thread::Builder::new().name("watchdog".into()).spawn(watch);
        spawned.map(|_| Self(sender)).map_err(|cause| Error::system("start a thread", cause))
    }

    /// Starts the clock anew for the check of this name.
    pub fn watch(&self, name: &str) {
        let _ = self.0.send(name.into());
    }
}
