//! The table of operations.
//!
//! It is a slab whose entries are written and read in place. Moving an entry by value right after
//! writing its fields stalls the processor for longer than the rest of a message takes.

use std::ops::{Index, IndexMut};

use tagweave_common::{LocalCid, prefetch_to_write};

use super::OpId;
use super::operations::{Kind, Operation, Owner};

pub(super) struct Table {
    entries: Vec<Operation>,
    /// The first vacant entry. There always is one, and its owner names the next.
    vacant: OpId,
}

impl Default for Table {
    fn default() -> Self {
        let mut table = Self { entries: Vec::new(), vacant: OpId(0) };
        table.grow();
        table
    }
}

impl Table {
    /// The id that the next operation to be inserted gets.
    #[inline(always)]
    pub(super) fn next_id(&self) -> OpId {
        self.vacant
    }

    #[inline(always)]
    pub(super) fn insert(&mut self, operation: Operation) -> OpId {
        let id = self.vacant;
        let entry = &mut self.entries[id.index()];
        let Owner::Vacant { next } = entry.owner else {
            unreachable!("the vacant chain is broken")
        };
        *entry = operation;
        self.vacant = next;
        prefetch_to_write(self.entries.as_ptr().wrapping_add(next.index()));
        if next.index() == self.entries.len() {
            self.grow();
        }
        id
    }

    #[inline(always)]
    pub(super) fn remove(&mut self, id: OpId) {
        self.entries[id.index()].owner = Owner::Vacant { next: self.vacant };
        self.vacant = id;
    }

    /// The owner of `id`, which need not name an operation.
    #[inline(always)]
    pub(super) fn owner(&self, id: OpId) -> Option<Owner> {
        Some(self.entries.get(id.index())?.owner)
    }

    /// The operations that have not ended.
    pub(super) fn pending(&self) -> impl Iterator<Item = (OpId, &Operation)> {
        let is_pending = |operation: &Operation| {
            operation.outcome.is_none() && !matches!(operation.owner, Owner::Vacant { .. })
        };
        (0..).map(OpId).zip(&self.entries).filter(move |(_, operation)| is_pending(operation))
    }

    #[cold]
    fn grow(&mut self) {
        let owner = Owner::Vacant { next: OpId(self.entries.len() as u32 + 1) };
        self.entries
            .push(Operation { owner, ..Operation::new(Kind::Send, LocalCid(0), None, None) });
    }
}

impl Index<OpId> for Table {
    type Output = Operation;

    #[inline(always)]
    fn index(&self, id: OpId) -> &Operation {
        &self.entries[id.index()]
    }
}

impl IndexMut<OpId> for Table {
    #[inline(always)]
    fn index_mut(&mut self, id: OpId) -> &mut Operation {
        &mut self.entries[id.index()]
    }
}
