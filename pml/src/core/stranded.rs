//! Fails a wait that nobody is left to end: the other senders are gone, and so are this process's
//! other threads.

use tagweave_common::{LocalCid, PeerId};

use super::loss::is_unmatched_receive;
use super::operations::{Doom, Operation};
use super::{Core, OpId};

#[derive(Default)]
pub(super) struct Solitude {
    stranded: Stranded,
    /// The threads that cannot enter the layer, if they are known.
    bystanders: Option<Vec<u32>>,
}

/// Whether the only thread that has entered the layer is in a wait without end.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Stranded {
    #[default]
    No,
    Yes,
    /// For so long that what it has sent to itself has arrived.
    ForLong,
}

impl Core {
    /// Fails the first of `awaited` if all are receives that nobody is left to send to.
    /// A wait calls this with what it waits for.
    #[inline(always)]
    pub fn fail_if_stranded(&mut self, awaited: impl IntoIterator<Item = OpId>) {
        if self.solitude.stranded != Stranded::No {
            self.fail_if_deserted(awaited);
        }
    }

    #[cold]
    fn fail_if_deserted(&mut self, awaited: impl IntoIterator<Item = OpId>) {
        let deserter = |id| {
            let operation = &self.operations[id];
            let &Operation { cid, peer, .. } =
                Some(operation).filter(|o| is_unmatched_receive(o))?;
            Some((id, self.deserter(cid, peer)?))
        };
        if let Some(&[(id, lost), ..]) =
            awaited.into_iter().map(deserter).collect::<Option<Vec<_>>>().as_deref()
        {
            self.condemn(id, Doom::Lost(lost));
        }
    }

    /// Tells whether this process could still send to itself.
    pub(crate) fn set_stranded(&mut self, stranded: Stranded) {
        let matters = stranded == Stranded::ForLong || self.losses.any();
        self.solitude.stranded = if matters { stranded } else { Stranded::No };
    }

    /// Names the threads that will never enter the layer. Once there is no other beside the one
    /// that waits, a receive that only this process could answer fails.
    pub fn set_bystanders(&mut self, threads: Vec<u32>) {
        self.solitude.bystanders = Some(threads);
    }

    /// The last process that could have answered a stranded receive, which may be this one.
    pub(super) fn deserter(&self, cid: LocalCid, source: Option<PeerId>) -> Option<PeerId> {
        let only_me = || self.comms.get(cid).is_some_and(|comm| comm.peers.iter().eq([self.me]));
        match self.solitude.stranded {
            Stranded::No => None,
            Stranded::ForLong if source.map_or_else(only_me, |source| source == self.me) => {
                let bystanders = self.solitude.bystanders.as_ref()?;
                let others = tagweave_host::other_threads()?;
                others.iter().all(|thread| bystanders.contains(thread)).then_some(self.me)
            }
            _ if source.is_none() => self.last_to_leave(cid),
            _ => None,
        }
    }

    /// One of a communicator's other members, if all of them are drained.
    fn last_to_leave(&self, cid: LocalCid) -> Option<PeerId> {
        let others = || {
            self.comms
                .get(cid)
                .into_iter()
                .flat_map(|comm| comm.peers.iter())
                .filter(|peer| *peer != self.me)
        };
        others().all(|peer| self.losses.is_drained(peer)).then(|| others().last())?
    }
}
