//! Reductions. Values are always combined in rank order, so an operation need not commute.

use std::ops::Range;

use bytemuck::Pod;
use tagweave_common::{Rank, Result};

use super::doublings;
use crate::Communicator;

/// From this many bytes on, bandwidth counts for more than the number of steps.
const LONG: usize = 16 << 10;

impl Communicator {
    /// Combines all members' `values`, element by element, and gives every member the same result.
    /// `combine` must be associative; [`op`](crate::op) has the usual ones.
    ///
    /// ```
    /// tagweave::local(3, |session| {
    ///     let world = session.world()?;
    ///     let mut values = [f64::from(world.rank().0), 1.0];
    ///     world.all_reduce(&mut values, tagweave::op::max)?;
    ///     assert_eq!(values, [2.0, 1.0]);
    ///     Ok(())
    /// })?;
    /// # Ok::<(), tagweave::Error>(())
    /// ```
    pub fn all_reduce<T: Pod>(&self, values: &mut [T], combine: impl Fn(T, T) -> T) -> Result<()> {
        self.require_one_group("all_reduce")?;
        // The lowest ranks pair up, which leaves a power of two for recursive doubling.
        let (rank, players) = (self.rank().index(), 1 << self.size().ilog2());
        let pairs = self.size() - players;
        let paired = rank < 2 * pairs;
        if paired && rank % 2 == 1 {
            self.give(values, self.along(-1))?;
            return self.take(values, self.along(-1));
        }
        let long = size_of_val(values) >= LONG;
        let mut theirs = vec![
            T::zeroed();
            if long && !paired { values.len().div_ceil(2) } else { values.len() }
        ];
        if paired {
            self.take(&mut theirs, self.along(1))?;
            merge(values, &theirs, false, &combine);
        }
        let player = if paired { rank / 2 } else { rank - pairs };
        let partner = |distance: usize| {
            let other = player ^ distance;
            Rank((other + other.min(pairs)) as u32)
        };
        // A long vector is halved at each step, and the halves are handed back in reverse.
        let mut halves = Vec::new();
        let mut own = 0..values.len();
        for distance in doublings(players) {
            let upper = player & distance != 0;
            let (keep, hand_over) = if long { halve(own, upper) } else { (own.clone(), own) };
            let theirs = &mut theirs[..keep.len()];
            self.trade(&values[hand_over.clone()], partner(distance), theirs, partner(distance))?;
            merge(&mut values[keep.clone()], theirs, upper, &combine);
            halves.extend(long.then(|| (distance, [keep.clone(), hand_over])));
            own = keep;
        }
        for (distance, ranges) in halves.into_iter().rev() {
            let [ours, others] = values.get_disjoint_mut(ranges).expect("halves do not overlap");
            self.trade(ours, partner(distance), others, partner(distance))?;
        }
        if paired { self.give(values, self.along(1)) } else { Ok(()) }
    }

    /// As [`all_reduce`](Self::all_reduce), but only `root` gets the result; the others get `None`.
    pub fn reduce<T: Pod>(
        &self,
        values: &[T],
        root: Rank,
        combine: impl Fn(T, T) -> T,
    ) -> Result<Option<Vec<T>>> {
        self.require_root("reduce", root)?;
        let (mut result, mut theirs) = (values.to_vec(), Vec::new());
        for distance in doublings(self.size()) {
            if self.rank().index() & distance != 0 {
                self.give(&result, self.along(-(distance as isize)))?;
                break;
            }
            let child = self.along(distance as isize);
            if child != Rank::ABSENT {
                theirs.resize(values.len(), T::zeroed());
                self.take(&mut theirs, child)?;
                merge(&mut result, &theirs, false, &combine);
            }
        }
        // The tree is rooted at rank 0, to keep the order.
        match (self.rank() == Rank(0), self.rank() == root) {
            (true, false) => self.give(&result, root)?,
            (false, true) => self.take(&mut result, Rank(0))?,
            _ => {}
        }
        Ok((self.rank() == root).then_some(result))
    }

    /// Replaces `values` with the combination of those of all ranks up to and including this one.
    pub fn scan<T: Pod>(&self, values: &mut [T], combine: impl Fn(T, T) -> T) -> Result<()> {
        self.require_one_group("scan")?;
        let mut theirs = vec![T::zeroed(); values.len()];
        for distance in doublings(self.size()) {
            let below = self.along(-(distance as isize));
            self.trade(values, self.along(distance as isize), &mut theirs, below)?;
            if below != Rank::ABSENT {
                merge(values, &theirs, true, &combine);
            }
        }
        Ok(())
    }

    /// The combination of the `values` of all ranks below this one; `None` on rank 0.
    pub fn exclusive_scan<T: Pod>(
        &self,
        values: &[T],
        combine: impl Fn(T, T) -> T,
    ) -> Result<Option<Vec<T>>> {
        let (mut inclusive, mut below) = (values.to_vec(), values.to_vec());
        self.scan(&mut inclusive, combine)?;
        self.trade(&inclusive, self.along(1), &mut below, self.along(-1))?;
        Ok((self.rank() != Rank(0)).then_some(below))
    }
}

fn merge<T: Copy>(ours: &mut [T], theirs: &[T], theirs_first: bool, combine: &impl Fn(T, T) -> T) {
    let pairs = ours.iter_mut().zip(theirs);
    if theirs_first {
        pairs.for_each(|(ours, theirs)| *ours = combine(*theirs, *ours));
    } else {
        pairs.for_each(|(ours, theirs)| *ours = combine(*ours, *theirs));
    }
}

/// The half to keep, and the other.
fn halve(range: Range<usize>, keep_upper: bool) -> (Range<usize>, Range<usize>) {
    let middle = range.start + range.len() / 2;
    let (lower, upper) = (range.start..middle, middle..range.end);
    if keep_upper { (upper, lower) } else { (lower, upper) }
}
