//! Turns rounds of a workload into one figure: the median of several timed batches.

use std::time::Instant;

use serde::Serialize;
use tagweave::{Communicator, Rank, Result};

use super::crossing::Crossing;
use super::rounds::Pair;
use super::{Kind, Workload};

const BATCHES: usize = 7;

/// A batch grows until it lasts this long, so that the clock and the barrier do not count.
const BATCH_SECONDS: f64 = 0.01;

/// One rank's side of the measurements on a communicator of two.
pub(crate) struct Bench<'a> {
    world: &'a Communicator,
    pair: Pair<'a>,
    crossing: Option<Crossing>,
    /// Counts all rounds, so that no payload looks like the one before.
    round: u64,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub(crate) struct Measurement {
    #[serde(flatten)]
    pub workload: Workload,
    pub value: f64,
    pub unit: &'static str,
    pub lowest: f64,
    pub highest: f64,
    /// What a cache line took between the ranks just before and just after, on one machine.
    pub crossing_ns: Option<[f64; 2]>,
}

impl<'a> Bench<'a> {
    /// Prepares for `workloads`. Both ranks call this, and then measure the same ones in turn.
    pub fn new(world: &'a Communicator, workloads: &[Workload]) -> Result<Self> {
        let (pair, crossing) = (Pair::new(world, workloads), Crossing::between(world)?);
        Ok(Self { world, pair, crossing, round: 0 })
    }

    pub fn measure(&mut self, workload: Workload) -> Result<Measurement> {
        let alive = if workload.kind == Kind::Create { workload.argument } else { 0 };
        let _alive = (0..alive).map(|_| self.pair.create()).collect::<Result<Vec<_>>>()?;

        self.batch(workload, 1)?;
        let mut rounds = 1;
        while self.batch(workload, rounds)?.0 < BATCH_SECONDS {
            rounds *= 2;
        }
        let before = self.crossing_ns()?;
        let mut values = [0.0; BATCHES];
        for value in &mut values {
            let (seconds, operations) = self.batch(workload, rounds)?;
            *value = workload.value(seconds / operations as f64);
        }
        let crossing_ns = before.zip(self.crossing_ns()?).map(Into::into);
        values.sort_by(f64::total_cmp);
        let [lowest, value, highest] = [0, BATCHES / 2, BATCHES - 1].map(|place| values[place]);
        Ok(Measurement {
            workload,
            value,
            unit: workload.kind.unit(),
            lowest,
            highest,
            crossing_ns,
        })
    }

    /// The seconds that `rounds` took by rank 0's clock, and the operations in them.
    fn batch(&mut self, workload: Workload, rounds: u64) -> Result<(f64, usize)> {
        let rounds = self.round..self.round + rounds;
        self.round = rounds.end;
        self.world.barrier()?;
        let start = Instant::now();
        let operations = self.pair.run(workload, rounds)?;
        let mut seconds = [start.elapsed().as_secs_f64()];
        self.world.broadcast(&mut seconds, Rank(0))?;
        Ok((seconds[0], operations))
    }

    fn crossing_ns(&mut self) -> Result<Option<f64>> {
        self.world.barrier()?;
        Ok(self.crossing.as_mut().and_then(Crossing::nanoseconds))
    }
}
