//! The checks, a file to a topic.

mod arguments;
mod buffers;
mod cids;
mod collectives;
mod communicators;
mod matching;
mod pressure;
mod probes;
mod requests;
mod sessions;
mod threads;

use crate::check::Check;

/// Simple things come first. Threads come last, because a rank takes its lock in another way once
/// a second thread has entered, and the others should check the way that most programs take.
pub(crate) fn all() -> impl Iterator<Item = Check> {
    let topics = [
        buffers::CHECKS,
        matching::CHECKS,
        probes::CHECKS,
        requests::CHECKS,
        arguments::CHECKS,
        collectives::CHECKS,
        sessions::CHECKS,
        communicators::CHECKS,
        cids::CHECKS,
        pressure::CHECKS,
        threads::CHECKS,
    ];
    topics.into_iter().flatten().copied()
}
