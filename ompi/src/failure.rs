//! Turns the layer's errors into verdicts, and decides what the loss of a peer leads to.

use std::time::Duration;

use tagweave_common::{Error, Loss, PeerId};
use tagweave_pml::News;

use crate::bridge::{Outcome, Verdict, bridge_abort, bridge_report_failure};
use crate::layer::{Layer, layer};

/// The launcher knows how a rank died, and its report and exit status should be the job's.
const LAUNCHERS_HEAD_START: Duration = Duration::from_millis(200);

/// Open MPI has learnt of a death.
#[unsafe(no_mangle)]
extern "C" fn tagweave_note_failure(peer: PeerId) {
    layer().inbox.post(News::Lost(peer, Loss::Failed("has failed".into())));
}

/// Ends a job that needs a lost peer, unless fault tolerance is on. Without that, Open MPI's
/// collectives cannot pass the error on, and the other ranks would wait for ever.
#[unsafe(no_mangle)]
extern "C" fn tagweave_abort_for(lost: PeerId) {
    let layer = layer();
    if !layer.fault_tolerant {
        std::thread::sleep(LAUNCHERS_HEAD_START);
        let why = layer.pml.lock().loss_error(lost, None);
        layer.complain(format_args!("{why}, and an operation needs it: aborting the job"));
        bridge_abort();
    }
}

impl Layer {
    /// For an operation that the program cannot withdraw any more.
    #[inline(always)]
    pub(crate) fn insist(&self, outcome: &Outcome) {
        if outcome.verdict == Verdict::Lost {
            tagweave_abort_for(outcome.lost);
        }
    }

    /// The caller must not hold the lock.
    #[cold]
    pub(crate) fn judge_error(&self, why: Box<Error>) -> Outcome {
        match *why {
            Error::Truncated { sender, tag, capacity: len, .. } => Outcome {
                source: sender.0 as i32,
                tag: tag.0,
                len,
                ..Outcome::bare(Verdict::Truncated)
            },
            Error::Cancelled => Outcome::bare(Verdict::Cancelled),
            Error::Revoked => Outcome::bare(Verdict::Revoked),
            Error::PeerLost { rank, peer, .. } => {
                if self.fault_tolerant {
                    bridge_report_failure(peer);
                }
                Outcome { source: rank.0 as i32, lost: peer, ..Outcome::bare(Verdict::Lost) }
            }
            Error::RankOutOfRange { .. } | Error::TagOutOfRange { .. } | Error::Argument(_) => {
                self.complain(why);
                Outcome::bare(Verdict::BadArgument)
            }
            _ => {
                self.complain(why);
                Outcome::bare(Verdict::Failed)
            }
        }
    }
}

impl Outcome {
    /// Ends a wait for any source under fault tolerance.
    pub(crate) fn some_member_lost() -> Self {
        Self::bare(Verdict::Lost)
    }
}
