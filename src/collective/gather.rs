//! Collectives that move one block per member. The forms that end in `_varying` take each
//! block's length; the others cut their buffers evenly.

use bytemuck::Pod;
use smallvec::{SmallVec, smallvec};
use tagweave_common::{Error, Rank, Result, SendMode, Status};

use super::{TAG, doublings};
use crate::Communicator;

/// Up to this many members, a collective allocates only its result.
const FEW: usize = 8;

impl Communicator {
    /// Gives every member all members' `values`, one after another by rank.
    ///
    /// ```
    /// tagweave::local(3, |session| {
    ///     let world = session.world()?;
    ///     assert_eq!(world.all_gather(&[world.rank().0 * 10])?, [0, 10, 20]);
    ///     Ok(())
    /// })?;
    /// # Ok::<(), tagweave::Error>(())
    /// ```
    pub fn all_gather<T: Pod>(&self, values: &[T]) -> Result<Vec<T>> {
        self.all_gather_varying(values, &self.even(values.len()))
    }

    /// As [`all_gather`](Self::all_gather), where rank `r` gives `counts[r]` values.
    pub fn all_gather_varying<T: Pod>(&self, values: &[T], counts: &[usize]) -> Result<Vec<T>> {
        self.require_counts(
            "all_gather",
            counts,
            counts.get(self.rank().index()) == Some(&values.len()),
        )?;
        // Bruck's algorithm: the blocks gather from this rank's on, and are turned round at the end.
        let (rank, size) = (self.rank().index(), self.size());
        let span = |blocks: usize| -> usize { counts.iter().cycle().skip(rank).take(blocks).sum() };
        let mut all = vec![T::zeroed(); span(size)];
        all[..values.len()].copy_from_slice(values);
        for distance in doublings(size) {
            let blocks = distance.min(size - distance);
            let (known, rest) = all[..span(distance + blocks)].split_at_mut(span(distance));
            self.trade(
                &known[..span(blocks)],
                self.around(-(distance as isize)),
                rest,
                self.around(distance as isize),
            )?;
        }
        all.rotate_left(span(size - rank));
        Ok(all)
    }

    /// Gives `root` all members' `values`, one after another by rank; the others get `None`.
    pub fn gather<T: Pod>(&self, values: &[T], root: Rank) -> Result<Option<Vec<T>>> {
        self.gather_varying(values, &self.even(values.len()), root)
    }

    /// As [`gather`](Self::gather), where rank `r` gives `counts[r]` values. Only `root` reads `counts`.
    pub fn gather_varying<T: Pod>(
        &self,
        values: &[T],
        counts: &[usize],
        root: Rank,
    ) -> Result<Option<Vec<T>>> {
        self.require_root("gather", root)?;
        if self.rank() != root {
            return self.give(values, root).map(|()| None);
        }
        self.require_counts("gather", counts, counts.get(root.index()) == Some(&values.len()))?;
        let mut all = vec![T::zeroed(); counts.iter().sum()];
        self.transfer([(root, values)], blocks_mut(&mut all, counts))?;
        Ok(Some(all))
    }

    /// Fills each member's `values` with its block of the root's `all`. Only `root` reads `all`.
    pub fn scatter<T: Pod>(&self, all: &[T], values: &mut [T], root: Rank) -> Result<()> {
        self.scatter_varying(all, &self.even(values.len()), values, root)
    }

    /// As [`scatter`](Self::scatter), where rank `r` gets `counts[r]` values. Only `root` reads `counts`.
    pub fn scatter_varying<T: Pod>(
        &self,
        all: &[T],
        counts: &[usize],
        values: &mut [T],
        root: Rank,
    ) -> Result<()> {
        self.require_root("scatter", root)?;
        if self.rank() != root {
            return self.take(values, root);
        }
        self.require_counts("scatter", counts, total(counts) == Some(all.len()))?;
        self.transfer(blocks(all, counts), [(root, values)])
    }

    /// Sends block `r` of `values` to rank `r`, and returns the blocks that came, by rank.
    pub fn all_to_all<T: Pod>(&self, values: &[T]) -> Result<Vec<T>> {
        let counts = self.even(values.len() / self.size());
        self.all_to_all_varying(values, &counts, &counts)
    }

    /// As [`all_to_all`](Self::all_to_all), where rank `r` gets `send_counts[r]` values from this
    /// one and gives it `receive_counts[r]`.
    pub fn all_to_all_varying<T: Pod>(
        &self,
        values: &[T],
        send_counts: &[usize],
        receive_counts: &[usize],
    ) -> Result<Vec<T>> {
        self.require_counts("all_to_all", send_counts, total(send_counts) == Some(values.len()))?;
        self.require_counts("all_to_all", receive_counts, true)?;
        let mut all = vec![T::zeroed(); receive_counts.iter().sum()];
        // Each starts with its next neighbour, so that not all send to one rank at once.
        let outgoing =
            blocks(values, send_counts).cycle().skip(self.rank().index() + 1).take(self.size());
        self.transfer(outgoing, blocks_mut(&mut all, receive_counts))?;
        Ok(all)
    }

    /// Runs all these sends and receives at once.
    fn transfer<'a, T: Pod>(
        &'a self,
        outgoing: impl IntoIterator<Item = (Rank, &'a [T])>,
        incoming: impl IntoIterator<Item = (Rank, &'a mut [T])>,
    ) -> Result<()> {
        self.scope(|scope| {
            let (mut receives, mut own) = (SmallVec::<[_; FEW]>::new(), (&[][..], &mut [][..]));
            for (from, block) in incoming {
                if from == self.rank() {
                    own.1 = block;
                    continue;
                }
                let expected = size_of_val(block);
                receives.push((expected, scope.receive_any_tag(block, from.into(), TAG.into())?));
            }
            for (to, block) in outgoing {
                if to == self.rank() {
                    own.0 = block;
                    continue;
                }
                scope.send_in_mode(block, to, TAG, SendMode::Standard)?;
            }
            if own.0.len() == own.1.len() {
                own.1.copy_from_slice(own.0);
            }
            for (expected, receive) in &mut receives {
                self.require_filled(*expected, receive.wait()?)?;
            }
            let status = Status { source: self.rank(), tag: TAG, len: size_of_val(own.0) };
            self.require_filled(size_of_val(own.1), status)
        })
    }

    fn even(&self, count: usize) -> SmallVec<[usize; FEW]> {
        smallvec![count; self.size()]
    }

    fn require_counts(
        &self,
        operation: &str,
        counts: &[usize],
        fit_the_buffer: bool,
    ) -> Result<()> {
        self.require_one_group(operation)?;
        let why = if counts.len() != self.size() {
            format!("`{operation}` got {} counts for {} members", counts.len(), self.size())
        } else if !fit_the_buffer || total(counts).is_none() {
            format!(
                "`{operation}` got a buffer whose length does not fit one block per member, of the lengths given"
            )
        } else {
            return Ok(());
        };
        self.reported(Err(Error::argument(why)))
    }
}

fn total(counts: &[usize]) -> Option<usize> {
    counts.iter().try_fold(0, |sum: usize, count| sum.checked_add(*count))
}

fn blocks<'a, T>(
    mut values: &'a [T],
    counts: &[usize],
) -> impl Iterator<Item = (Rank, &'a [T])> + Clone {
    (0..)
        .zip(counts)
        .filter_map(move |(rank, &count)| Some((Rank(rank), values.split_off(..count)?)))
}

fn blocks_mut<'a, T>(
    mut values: &'a mut [T],
    counts: &[usize],
) -> impl Iterator<Item = (Rank, &'a mut [T])> {
    (0..)
        .zip(counts)
        .filter_map(move |(rank, &count)| Some((Rank(rank), values.split_off_mut(..count)?)))
}
