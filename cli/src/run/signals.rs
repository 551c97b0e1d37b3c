//! Catches the signals that the launcher acts on.

use std::{io, thread};

use rustix::process::Signal;
use signal_hook::iterator::Signals;

use super::os;

/// Those that are passed on to the ranks and end the job.
pub(super) const FATAL: [Signal; 4] = [Signal::INT, Signal::TERM, Signal::HUP, Signal::QUIT];

/// Those that are only passed on.
const HARMLESS: [Signal; 7] = [
    Signal::USR1,
    Signal::USR2,
    Signal::ALARM,
    Signal::URG,
    Signal::XCPU,
    Signal::TSTP,
    Signal::CONT,
];

/// Hands `listener` SIGCHLD and the signals above, except those that the launcher was started to
/// ignore, which its ranks then ignore too.
pub(super) fn catch(listener: impl Fn(Signal) + Send + 'static) -> io::Result<()> {
    let wanted = FATAL.into_iter().chain(HARMLESS).filter(|&signal| !os::is_ignored(signal));
    let mut signals = Signals::new(wanted.chain([Signal::CHILD]).map(Signal::as_raw))?;
    os::unblock_signals();
    let relay = move || signals.forever().filter_map(Signal::from_named_raw).for_each(listener);
    thread::Builder::new().name("signals".into()).spawn(relay).map(drop)
}

/// A signal as people know it: `SIGKILL`.
pub(super) fn name(signal: i32) -> String {
    signal_hook::low_level::signal_name(signal)
        .map_or_else(|| format!("signal {signal}"), Into::into)
}
