//! The thread that sends waiting frames when the program does not come back to do it.
//!
//! It shares nothing with the rest but the output queues, and sleeps when there are no bursts.

use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Weak};
use std::thread;
use std::time::Duration;

use crate::output::Queue;

/// Half of the millisecond within which a frame leaves; the scheduler has the other half.
const PERIOD: Duration = Duration::from_micros(500);

/// It starts with the first burst, and ends when this is dropped.
#[derive(Default)]
pub(crate) struct Flusher(Option<Option<Sender<Weak<Queue>>>>);

impl Flusher {
    /// Starts it if need be. Where no thread can be started, nothing may wait.
    pub(crate) fn is_running(&mut self) -> bool {
        let start = || {
            let (sender, receiver) = mpsc::channel();
            thread::Builder::new()
                .name("tagweave-tcp".into())
                .spawn(move || run(&receiver))
                .ok()
                .map(|_| sender)
        };
        self.0.get_or_insert_with(start).is_some()
    }

    pub(crate) fn look_after(&mut self, queue: &Arc<Queue>) {
        if self.is_running()
            && let Some(Some(sender)) = &self.0
        {
            let _ = sender.send(Arc::downgrade(queue));
        }
    }
}

fn run(requests: &Receiver<Weak<Queue>>) {
    settle_in();
    while let Ok(first) = requests.recv() {
        let mut queues = vec![first];
        // It stays awake through a run of bursts, so that a sender need not wake it for each.
        let mut in_demand = true;
        while in_demand || !queues.is_empty() {
            thread::sleep(PERIOD);
            let known = queues.len();
            queues.extend(requests.try_iter());
            in_demand = queues.len() > known;
            queues.sort_unstable_by_key(Weak::as_ptr);
            queues.dedup_by_key(|queue| queue.as_ptr());
            queues.retain(|queue| queue.upgrade().is_some_and(|queue| !queue.rescue()));
        }
    }
}

/// Leaves signals to the program's own threads, and asks for a short time slice: since Linux 6.12
/// that lets a waking thread interrupt a rank that computes on the same core.
#[allow(unsafe_code)]
fn settle_in() {
    // SAFETY: these calls read and write only the zeroed structures given, and affect this thread.
    unsafe {
        let mut signals = std::mem::zeroed();
        libc::sigfillset(&mut signals);
        libc::pthread_sigmask(libc::SIG_BLOCK, &signals, std::ptr::null_mut());
        let mut attributes: libc::sched_attr = std::mem::zeroed();
        if libc::syscall(
            libc::SYS_sched_getattr,
            0,
            &raw mut attributes,
            size_of_val(&attributes),
            0,
        ) == 0
        {
            attributes.sched_runtime = 100_000;
            libc::syscall(libc::SYS_sched_setattr, 0, &attributes, 0);
        }
    }
}
