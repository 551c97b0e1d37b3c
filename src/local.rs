//! Runs the ranks of a job as threads.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::mpsc;
use std::time::Instant;

use tagweave_common::{Error, Loss, Result};

use crate::launcher::ThreadJob;
use crate::process::{Process, THREAD_RANK};
use crate::{Builder, Session};

/// Runs `rank` on `ranks` threads that form one job, and returns what each returned, by rank.
///
/// It needs no launcher and no C library, which suits tests. If a rank fails or panics, those
/// that wait for it fail too, and the first error or panic comes out of this call.
///
/// ```
/// let sums = tagweave::local(3, |session| {
///     let world = session.world()?;
///     let mut total = [world.rank().0];
///     world.all_reduce(&mut total, tagweave::op::sum)?;
///     Ok(total[0])
/// })?;
/// assert_eq!(sums, [3, 3, 3]);
/// # Ok::<(), tagweave::Error>(())
/// ```
pub fn local<T: Send>(ranks: u32, rank: impl Fn(Session) -> Result<T> + Sync) -> Result<Vec<T>> {
    Session::builder().local(ranks, rank)
}

impl Builder {
    /// As [`local`], with these settings.
    pub fn local<T: Send>(
        self,
        ranks: u32,
        rank: impl Fn(Session) -> Result<T> + Sync,
    ) -> Result<Vec<T>> {
        if ranks == 0 {
            return Err(Error::argument("a job needs at least one rank"));
        }
        let parameters = self.parameters()?;
        let job = ThreadJob::new(ranks);
        let (outcomes, by_time) = mpsc::channel();
        let run = |index| {
            let outcome = catch_unwind(AssertUnwindSafe(|| {
                let process = Process::start(
                    job.rank(index),
                    &self.registry,
                    parameters.clone(),
                    Instant::now(),
                )?;
                process.find_bystanders(&[]);
                THREAD_RANK.set(Some(process.clone()));
                rank(Session::new(process.clone())).inspect(|_| process.finish_orphans())
            }));
            let loss = match &outcome {
                Ok(Ok(_)) => Loss::Exited,
                Ok(Err(error)) => Loss::Failed(format!("failed: {error}")),
                Err(_) => Loss::Failed("panicked".into()),
            };
            // The outcome goes first, so that it comes before those that it causes.
            let _ = outcomes.send((index, outcome));
            THREAD_RANK.take();
            job.report(index, loss);
        };
        std::thread::scope(|scope| {
            for index in 0..ranks {
                let thread = std::thread::Builder::new().name(format!("rank {index}"));
                if let Err(cause) = thread.spawn_scoped(scope, move || run(index)) {
                    let _ = outcomes.send((index, Ok(Err(Error::system("start a thread", cause)))));
                    job.report(index, Loss::Failed("could not start".into()));
                }
            }
        });
        let mut results = Vec::new();
        for (index, outcome) in by_time.try_iter() {
            results.push((index, outcome.unwrap_or_else(|panic| resume_unwind(panic))?));
        }
        results.sort_by_key(|(index, _)| *index);
        Ok(results.into_iter().map(|(_, result)| result).collect())
    }
}
