//! A list in order of age, whose entries leave from anywhere.
//!
//! It is a vector that is only appended to. An entry that leaves is marked, and the marked ones
//! are squeezed out when the vector is full, so each step touches one entry and no neighbour.

use std::ops::Index;

/// Names an entry for as long as it is in its queue. It has 63 bits, so it never wraps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Serial(pub u64);

/// The most positions that are looked at one by one.
const SHALLOW: usize = 8;
/// The bit that marks the serial number of an entry that has left.
const GONE: u64 = 1 << 63;

// Neighbours that change together would be added as one vector, whose load stalls.
#[repr(C)]
pub(super) struct List<T> {
    len: usize,
    nodes: Vec<Node<T>>,
    /// The position of the oldest entry.
    start: usize,
    next_serial: u64,
    /// Changes whenever positions that have been used come to mean other entries.
    layout: u64,
}

struct Node<T> {
    serial: u64,
    value: T,
}

impl<T> Default for List<T> {
    fn default() -> Self {
        Self { nodes: Vec::new(), start: 0, len: 0, next_serial: 0, layout: 0 }
    }
}

impl<T> List<T> {
    #[inline(always)]
    pub(super) fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The positions that entries lie among.
    #[inline(always)]
    pub(super) fn span(&self) -> std::ops::Range<usize> {
        self.start..self.nodes.len()
    }

    #[inline(always)]
    pub(super) fn layout(&self) -> u64 {
        self.layout
    }

    #[inline(always)]
    pub(super) fn oldest(&self) -> Option<(usize, &T)> {
        Some((self.start, &self.nodes.get(self.start)?.value))
    }

    /// Whether the entry at `position` has not left. One that has can still be read.
    #[inline(always)]
    pub(super) fn holds(&self, position: usize) -> bool {
        self.nodes[position].serial & GONE == 0
    }

    pub(super) fn position_of(&self, Serial(serial): Serial) -> Option<usize> {
        let position = self.nodes.binary_search_by_key(&serial, |node| node.serial & !GONE).ok()?;
        self.holds(position).then_some(position)
    }

    /// Whether [`find`](Self::find) is cheaper than hashing. It may change the layout.
    #[inline(always)]
    pub(super) fn is_shallow(&mut self) -> bool {
        if self.len <= SHALLOW / 2 && self.span().len() > SHALLOW {
            self.squeeze();
        }
        self.span().len() <= SHALLOW
    }

    #[inline(always)]
    pub(super) fn find(&self, wanted: impl Fn(&T) -> bool) -> Option<usize> {
        self.span().find(|&position| wanted(&self[position]) && self.holds(position))
    }

    #[inline(always)]
    pub(super) fn has_room(&self) -> bool {
        self.nodes.len() != self.nodes.capacity()
    }

    #[inline(always)]
    pub(super) fn push(&mut self, value: T) -> (Serial, &mut T) {
        while !self.has_room() {
            self.squeeze();
        }
        let serial = self.next_serial;
        let node = self.nodes.push_mut(Node { serial, value });
        self.next_serial += 1;
        self.len += 1;
        (Serial(serial), &mut node.value)
    }

    #[inline(always)]
    pub(super) fn remove(&mut self, position: usize) {
        self.len -= 1;
        if self.len == 0 {
            self.nodes.clear();
            self.start = 0;
            self.layout += 1;
            return;
        }
        self.nodes[position].serial |= GONE;
        if position == self.start {
            self.start += 1;
            while !self.holds(self.start) {
                self.start += 1;
            }
        }
    }

    /// Leaves at least half of the vector free, so that this costs little per entry.
    #[cold]
    fn squeeze(&mut self) {
        self.nodes.retain(|node| node.serial & GONE == 0);
        self.nodes.reserve(self.len.max(1));
        self.start = 0;
        self.layout += 1;
    }
}

impl<T> Index<usize> for List<T> {
    type Output = T;

    #[inline(always)]
    fn index(&self, position: usize) -> &T {
        &self.nodes[position].value
    }
}
