//! The ranks of a check, in a ring.
//!
//! Most checks have every rank send to its right and receive from its left. That one shape covers
//! messages to self in a job of one, and every kind of link in a job over several nodes.

use std::ops::Deref;

use tagweave::{Communicator, Data, DataMut, Rank, Result, Status, Tag};

use crate::Scale;

/// The tag of messages whose tag does not matter.
pub(crate) const TAG: Tag = Tag(7);

/// An empty message.
pub(crate) const NOTHING: [u8; 0] = [];

/// A new communicator of all ranks.
pub(crate) struct Ring {
    world: Communicator,
    /// Carries the signals between neighbours, out of reach of a check's wildcards.
    signals: Communicator,
    pub me: Rank,
    pub left: Rank,
    pub right: Rank,
    scale: Scale,
}

/// Which of a message and its receive comes first. Providers handle the two quite differently.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Arrival {
    Expected,
    Unexpected,
}

pub(crate) const ARRIVALS: [Arrival; 2] = [Arrival::Expected, Arrival::Unexpected];

impl Ring {
    pub fn new(parent: &Communicator, scale: Scale) -> Result<Self> {
        // Not from a group: where that goes through PMIx, each creation is slower than the last.
        let world = parent.dup()?;
        let (me, left, right) = (world.rank(), world.around(-1), world.around(1));
        Ok(Self { signals: world.dup()?, world, me, left, right, scale })
    }

    /// Frees the ranks that wait for this one.
    pub fn give_up(&self) {
        self.world.revoke();
        self.signals.revoke();
    }

    pub fn is_first(&self) -> bool {
        self.me == Rank(0)
    }

    pub fn last(&self) -> Rank {
        Rank(self.size() as u32 - 1)
    }

    /// `quick` under `--quick`, and otherwise `usual`.
    pub fn scaled<T>(&self, quick: T, usual: T) -> T {
        if self.scale == Scale::Quick { quick } else { usual }
    }

    /// A size well inside each protocol: inline, eager, in pieces, and rendezvous.
    pub fn protocol_sizes(&self) -> Vec<usize> {
        let quick = vec![8, 1000, 70_000, (1 << 20) + 3];
        self.scaled(quick, vec![1, 24, 1000, 9000, 70_000, 300_000, (1 << 20) + 3, 3 << 19])
    }

    /// Returns once the left neighbour has come this far. All ranks call it.
    pub fn await_left(&self) -> Result<()> {
        self.signal(self.right, self.left, Tag(0))
    }

    /// Returns once the right neighbour has come this far. All ranks call it.
    pub fn await_right(&self) -> Result<()> {
        self.signal(self.left, self.right, Tag(1))
    }

    fn signal(&self, to: Rank, from: Rank, tag: Tag) -> Result<()> {
        self.signals.send_receive(&NOTHING, to, tag, &mut [0u8; 0], from, tag).map(drop)
    }

    /// Sends `outgoing` to the right, and receives from the left. The inner result is the receive's.
    pub fn pass(
        &self,
        arrival: Arrival,
        outgoing: &(impl Data + ?Sized),
        incoming: &mut (impl DataMut + ?Sized),
    ) -> Result<Result<Status>> {
        self.scope(|scope| match arrival {
            Arrival::Expected => {
                let mut receive = scope.receive(incoming, self.left, TAG)?;
                self.await_right()?;
                self.send(outgoing, self.right, TAG)?;
                Ok(receive.wait())
            }
            Arrival::Unexpected => {
                scope.send(outgoing, self.right, TAG)?;
                self.await_left()?;
                Ok(self.receive(incoming, self.left, TAG))
            }
        })
    }

    /// Calls `then` once the left neighbour has started to send its `messages`, as this rank does
    /// to its right.
    pub fn with_waiting<D: Data, T>(
        &self,
        messages: &[(Tag, D)],
        then: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        self.scope(|scope| {
            for (tag, data) in messages {
                scope.send(data, self.right, *tag)?;
            }
            self.await_left()?;
            then()
        })
    }

    /// The status of a message from the left.
    pub fn status(&self, tag: Tag, len: usize) -> Status {
        Status { source: self.left, tag, len }
    }
}

impl Deref for Ring {
    type Target = Communicator;

    fn deref(&self) -> &Communicator {
        &self.world
    }
}

/// Receives one number.
pub(crate) fn number(
    communicator: &Communicator,
    from: impl Into<tagweave::Select<Rank>>,
    tag: impl Into<tagweave::Select<Tag>>,
) -> Result<u64> {
    let mut value = u64::MAX;
    let status = communicator.receive(&mut value, from, tag)?;
    assert_eq!(status.len, size_of::<u64>());
    Ok(value)
}

/// Checks that `communicator` carries a message round its ring. All its members call this.
pub(crate) fn assert_carries(communicator: &Communicator, stamp: u64) -> Result<()> {
    let (left, right) = (communicator.around(-1), communicator.around(1));
    let signed = |rank: Rank| [stamp, rank.0.into()];
    let (own, mut heard) = (signed(communicator.rank()), [0; 2]);
    communicator.send_receive(&own, right, TAG, &mut heard, left, TAG)?;
    assert_eq!(heard, signed(left), "on {communicator:?}");
    Ok(())
}
