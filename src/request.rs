//! Operations in progress, and the ways to wait for them.

use std::fmt;
use std::time::{Duration, Instant};

use tagweave_common::{Result, Status};
use tagweave_pml::{Core, OpId, Started};

use crate::Communicator;

/// A send or a receive that has been started.
///
/// One from a [`Scope`](crate::Scope) borrows its buffer, and the scope waits for it at the latest.
/// One from [`Communicator::start_send`] or [`Communicator::start_receive`] owns its buffer `B`;
/// dropping it never waits. That cancels a receive, and a send goes on whenever progress is made:
/// at the latest when the rank ends, unless it ends with a failure.
pub struct Request<'a, B: Send + 'static = ()> {
    communicator: &'a Communicator,
    state: State,
    /// Whether [`wait_any`] or [`test_any`] has returned it.
    announced: bool,
    /// `None` in a scope, which then is in charge of the buffer.
    buffer: Option<B>,
}

enum State {
    Pending(OpId),
    Done(Result<Status>),
}

impl<'a, B: Send> Request<'a, B> {
    #[inline]
    pub(crate) fn new(communicator: &'a Communicator, started: Started, buffer: Option<B>) -> Self {
        let state = match started {
            Started::Done(status) => State::Done(Ok(status)),
            Started::Pending(id) => State::Pending(id),
        };
        Self { communicator, state, announced: false, buffer }
    }

    /// Waits for the operation to end. Calling it again gives the same answer.
    #[inline]
    pub fn wait(&mut self) -> Result<Status> {
        match self.state {
            State::Done(Ok(status)) => Ok(status),
            State::Done(Err(ref error)) => Err(error.clone()),
            State::Pending(id) => {
                let outcome = self.communicator.pml().finish(id).map_err(|error| *error);
                self.state = State::Done(outcome.clone());
                self.communicator.reported(outcome)
            }
        }
    }

    /// Waits for the operation to end, or returns `None` at `deadline` and leaves it running.
    pub fn wait_until(&mut self, deadline: Instant) -> Result<Option<Status>> {
        let pml = self.communicator.pml();
        pml.wait_until(Some(deadline), |core| self.is_done(core).then_some(()))
            .map(|()| self.wait())
            .transpose()
    }

    /// As [`wait_until`](Self::wait_until), with the deadline `timeout` from now.
    pub fn wait_for(&mut self, timeout: Duration) -> Result<Option<Status>> {
        match Instant::now().checked_add(timeout) {
            Some(deadline) => self.wait_until(deadline),
            None => self.wait().map(Some),
        }
    }

    /// Makes progress once, and returns the outcome if the operation has ended.
    pub fn test(&mut self) -> Result<Option<Status>> {
        let done = self.communicator.poll(|core| self.is_done(core).then_some(()));
        done.map(|()| self.wait()).transpose()
    }

    /// Withdraws a receive that no message has matched: it then ends with
    /// [`Error::Cancelled`](crate::Error::Cancelled). A send goes on.
    pub fn cancel(&mut self) {
        if let State::Pending(id) = self.state {
            self.communicator.pml().lock().cancel(id);
        }
    }

    #[inline]
    fn is_done(&self, core: &Core) -> bool {
        match self.state {
            State::Pending(id) => core.is_done(id),
            State::Done(_) => true,
        }
    }
}

impl<T: Send> Request<'_, Vec<T>> {
    /// Waits for the operation to end, and gives its buffer back at the length that it had.
    pub fn finish(mut self) -> Result<(Vec<T>, Status)> {
        let status = self.wait()?;
        Ok((self.buffer.take().unwrap_or_default(), status))
    }
}

impl<B: Send> Drop for Request<'_, B> {
    #[inline]
    fn drop(&mut self) {
        if let State::Pending(id) = self.state
            && let Some(buffer) = self.buffer.take()
        {
            self.communicator.session.0.process.adopt(id, Box::new(buffer));
        }
    }
}

impl<B: Send> fmt::Debug for Request<'_, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.state {
            State::Pending(_) => f.write_str("Request(pending)"),
            State::Done(outcome) => write!(f, "Request({outcome:?})"),
        }
    }
}

/// Waits for all `requests`, in turn. It stops at the first error, and the rest keep running.
#[inline]
pub fn wait_all<B: Send>(requests: &mut [Request<'_, B>]) -> Result<()> {
    requests.iter_mut().try_for_each(|request| request.wait().map(drop))
}

/// Makes progress once, and returns whether all `requests` have ended.
pub fn test_all<B: Send>(requests: &mut [Request<'_, B>]) -> Result<bool> {
    let Some(communicator) = communicator_of(requests) else { return Ok(true) };
    let done = communicator
        .poll(|core| requests.iter().all(|request| request.is_done(core)).then_some(()));
    done.map_or(Ok(false), |()| wait_all(requests).map(|()| true))
}

/// Waits for one of `requests` that has not been returned before, and returns its position and
/// outcome. `None` means that all have been returned.
///
/// ```
/// use tagweave::{Rank, Tag, wait_any};
///
/// tagweave::local(3, |session| {
///     let world = session.world()?;
///     if world.rank() != Rank(0) {
///         return world.send(&[world.rank().0], Rank(0), Tag(0));
///     }
///     let start = |rank| world.start_receive(vec![0u32], Rank(rank), Tag(0));
///     let mut requests = vec![start(1)?, start(2)?];
///     while let Some((position, status)) = wait_any(&mut requests) {
///         let (values, _) = requests.swap_remove(position).finish()?;
///         assert_eq!(values, [status?.source.0]);
///     }
///     Ok(())
/// })?;
/// # Ok::<(), tagweave::Error>(())
/// ```
pub fn wait_any<B: Send>(requests: &mut [Request<'_, B>]) -> Option<(usize, Result<Status>)> {
    let communicator =
        communicator_of(requests).filter(|_| requests.iter().any(|request| !request.announced))?;
    let position = communicator.pml().wait(|core| {
        first_new(requests, core).or_else(|| {
            let pending = requests.iter().filter_map(|request| match request.state {
                State::Pending(id) => Some(id),
                State::Done(_) => None,
            });
            core.fail_if_stranded(pending);
            None
        })
    });
    Some(announce(requests, position))
}

/// As [`wait_any`], but makes progress only once. `None` also means that none has ended.
pub fn test_any<B: Send>(requests: &mut [Request<'_, B>]) -> Option<(usize, Result<Status>)> {
    let position = communicator_of(requests)?.poll(|core| first_new(requests, core))?;
    Some(announce(requests, position))
}

/// The communicator to make progress through.
fn communicator_of<'a, B: Send>(requests: &[Request<'a, B>]) -> Option<&'a Communicator> {
    let first = requests.first()?.communicator;
    let one_rank =
        requests.iter().all(|request| std::ptr::eq(request.communicator.pml(), first.pml()));
    assert!(one_rank, "the requests belong to different ranks");
    Some(first)
}

fn first_new<B: Send>(requests: &[Request<'_, B>], core: &Core) -> Option<usize> {
    requests.iter().position(|request| !request.announced && request.is_done(core))
}

fn announce<B: Send>(requests: &mut [Request<'_, B>], position: usize) -> (usize, Result<Status>) {
    requests[position].announced = true;
    (position, requests[position].wait())
}
