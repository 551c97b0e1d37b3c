//! Operations that all members of a communicator call, in the same order.
//!
//! They are the textbook algorithms on ordinary messages, under a tag that no program can use.

mod barrier;
mod gather;
mod reduce;

use bytemuck::Pod;
use tagweave_common::{Error, Rank, Result, SendMode, Status, Tag};

pub use self::barrier::Barrier;
use crate::Communicator;

/// One tag serves all: members call collectives in one order, and messages keep theirs.
const TAG: Tag = Tag(-1);

impl Communicator {
    /// Copies `values` from `root` to every member.
    ///
    /// ```
    /// use tagweave::Rank;
    ///
    /// tagweave::local(3, |session| {
    ///     let world = session.world()?;
    ///     let mut values = [world.rank().0; 2];
    ///     world.broadcast(&mut values, Rank(1))?;
    ///     assert_eq!(values, [1, 1]);
    ///     Ok(())
    /// })?;
    /// # Ok::<(), tagweave::Error>(())
    /// ```
    pub fn broadcast<T: Pod>(&self, values: &mut [T], root: Rank) -> Result<()> {
        self.require_root("broadcast", root)?;
        // A binomial tree: the parent is as far below as the lowest set bit of the position.
        let position = (self.rank().index() + self.size() - root.index()) % self.size();
        let span = if position == 0 {
            self.size().next_power_of_two()
        } else {
            1 << position.trailing_zeros()
        };
        if position != 0 {
            self.take(values, self.around(-(span as isize)))?;
        }
        let mut children = doublings(span.min(self.size() - position)).rev();
        children.try_for_each(|distance| self.give(values, self.around(distance as isize)))
    }

    fn require_root(&self, operation: &str, root: Rank) -> Result<()> {
        self.require_one_group(operation)?;
        if root.index() >= self.size() {
            return self.reported(Err(Error::RankOutOfRange { rank: root, size: self.size() }));
        }
        Ok(())
    }

    fn give<T: Pod>(&self, values: &[T], to: Rank) -> Result<()> {
        self.send_in_mode(values, to, TAG, SendMode::Standard)
    }

    fn take<T: Pod>(&self, values: &mut [T], from: Rank) -> Result<()> {
        let status = self.receive_any_tag(values, from.into(), TAG.into())?;
        self.require_filled(size_of_val(values), status)
    }

    fn trade<T: Pod>(
        &self,
        outgoing: &[T],
        to: Rank,
        incoming: &mut [T],
        from: Rank,
    ) -> Result<()> {
        let status = self.swap(outgoing, (to, TAG), incoming, (from.into(), TAG.into()))?;
        self.require_filled(size_of_val(incoming), status)
    }

    fn require_filled(&self, expected: usize, Status { source, len, .. }: Status) -> Result<()> {
        if len != expected && source != Rank::ABSENT {
            let why = format_args!(
                "rank {source} gave {len} bytes to a collective in which this rank expects {expected}"
            );
            return self.reported(Err(Error::argument(why)));
        }
        Ok(())
    }
}

/// 1, 2, 4 and so on, below `limit`.
fn doublings(limit: usize) -> impl DoubleEndedIterator<Item = usize> {
    (0..limit.next_power_of_two().trailing_zeros()).map(|exponent| 1 << exponent)
}
