//! Lets the writer of a stream get ahead.
//!
//! A reader that keeps up fetches the very lines that the writer is about to fill, and each frame
//! then costs both of them a crossing. One that stays behind reads lines that are at rest.

use tagweave_common::PeerId;

/// Once in this many slots of an unbroken read, a reader makes sure that it is `LEAD` behind.
pub(super) const RUN: u32 = 128;
pub(super) const LEAD: u32 = 64;
/// A reader that catches up with one writer so often in a row is following a stream.
const CATCHES: u32 = 2;
/// It then waits for about this many frames, which take about one crossing.
const GAP: u32 = 24;

/// Tells a stream that is read as fast as it is written from messages that are waited for.
#[derive(Default)]
pub(crate) struct Slack {
    writer: PeerId,
    catches: u32,
    is_due: bool,
}

impl Slack {
    /// What follows a write may be its answer, and is no stream.
    #[inline(always)]
    pub(crate) fn reset(&mut self) {
        (self.catches, self.is_due) = (0, false);
    }

    #[inline(always)]
    pub(crate) fn note_read(&mut self, writer: PeerId, has_caught_up: bool) {
        let earlier = if writer == self.writer { self.catches } else { 0 };
        let catches = if has_caught_up { (earlier + 1).min(CATCHES) } else { 0 };
        *self = Self { writer, catches, is_due: catches == CATCHES };
    }

    /// Comes before a poll, so that it delays nothing that has been read.
    #[inline(always)]
    pub(crate) fn take(&mut self) {
        if self.is_due {
            self.is_due = false;
            wait_for(GAP);
        }
    }
}

/// A spin hint takes about as long as writing a short frame.
#[inline(always)]
pub(super) fn wait_for(frames: u32) {
    (0..frames).for_each(|_| std::hint::spin_loop());
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_one_way_stream_from_one_writer_is_given_slack() {
        let ([left, right], mut slack) =
            ([1, 2].map(|index| PeerId { job: 0, index }), Slack::default());
        for writer in [left, right, left] {
            slack.note_read(writer, true);
            assert!(!slack.is_due);
        }
        slack.reset();
        slack.note_read(left, true);
        assert!(!slack.is_due);
        slack.note_read(left, true);
        assert!(slack.is_due);
        slack.note_read(left, false);
        assert!(!slack.is_due);
    }
}
