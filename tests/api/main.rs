//! The crate under conditions that take parameters or providers of their own, with threads as ranks.

mod cids;
mod heap;
mod providers;
mod scale;
mod scopes;

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;
use std::{panic, thread};

use parking_lot::Mutex;
use tagweave::{Builder, Communicator, Result, Session, Tag};

/// Long enough that only a hang reaches it, even on a crowded machine.
const DEADLINE: Duration = Duration::from_secs(300);

const TAG: Tag = Tag(0);

/// Runs a job under the deadline. Jobs take turns, since ranks that poll slow each other down.
fn job<T: Send + 'static>(
    settings: Builder,
    ranks: u32,
    rank: impl Fn(Session) -> Result<T> + Send + Sync + 'static,
) -> Result<Vec<T>> {
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let _turn = ONE_AT_A_TIME.lock();
    let (alive, ended) = mpsc::channel::<()>();
    let job = thread::spawn(move || {
        let _alive = alive;
        settings.local(ranks, rank)
    });
    assert_eq!(ended.recv_timeout(DEADLINE), Err(RecvTimeoutError::Disconnected), "the job hangs");
    job.join().unwrap_or_else(|panic| panic::resume_unwind(panic))
}

/// Passes `stamp` round the ring, into a receive that would take any stray message first.
fn assert_carries(communicator: &Communicator, stamp: u64) -> Result<()> {
    let (right, left, mut heard) = (communicator.around(1), communicator.around(-1), !stamp);
    communicator.send_receive(&stamp, right, TAG, &mut heard, left, tagweave::Any)?;
    assert_eq!(heard, stamp, "on {communicator:?}");
    Ok(())
}

fn alone(session: &Session) -> Result<Communicator> {
    session.create_from_group(&session.group("mpi://SELF")?, "alone")
}
