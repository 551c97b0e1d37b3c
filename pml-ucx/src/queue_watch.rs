//! Finds out whether a peer's death has blocked this process's shared-memory queue.
//!
//! All of a node's senders write to one UCX queue per receiver. One that is killed between taking
//! a place in it and filling that place hides every later message, and UCX has no call that mends
//! this. So after a loss a second worker sends a note through the queue, to see if it comes out.

use crate::ucp::{Endpoint, Note, Worker};

/// How many ticks a queue may take to show itself empty before the note is sent.
const PATIENCE: u32 = 25;
/// How many ticks with nothing arriving prove that the note is stuck.
const PROOF: u32 = 500;

#[derive(Default)]
pub struct QueueWatch {
    ticks: u32,
    /// The second worker's endpoint to the first.
    tester: Option<Endpoint>,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Verdict {
    Open,
    Undecided,
    Blocked,
}

impl QueueWatch {
    /// Looks again. The worker has just been drained, which `moved` something or did not.
    pub fn tick(&mut self, worker: &Worker, moved: bool) -> Verdict {
        // UCX refuses to sleep while a place in the queue is taken.
        if worker.arm().is_some() {
            return Verdict::Open;
        }
        if let Some(tester) = &self.tester {
            tester.worker().drain();
            self.ticks += u32::from(!moved);
            return if self.ticks < PROOF { Verdict::Undecided } else { Verdict::Blocked };
        }
        self.ticks += 1;
        if self.ticks >= PATIENCE {
            let card = &worker.card;
            let tester = Worker::open(&worker.context, card.owner(), card.handles_errors())
                .and_then(|second| Endpoint::open(&second, card));
            // Without a transport between two workers of one node there is no such queue.
            let Ok(tester) = tester else { return Verdict::Open };
            tester.tell(Note::Echo);
            *self = Self { ticks: 0, tester: Some(tester) };
        }
        Verdict::Undecided
    }
}
