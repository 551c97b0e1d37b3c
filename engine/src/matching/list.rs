//! A list in order of age whose entries keep their positions, and leave from anywhere.

use std::ops::Index;

/// Where an entry is, for as long as it is in its queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Position(pub u32);

const NONE: u32 = u32::MAX;
const VACANT: u64 = 0;

pub(super) struct List<T> {
    nodes: Vec<Node<T>>,
    oldest: u32,
    newest: u32,
    /// The first of the vacant nodes, which are chained through `newer`.
    vacant: u32,
    len: usize,
    last_serial: u64,
}

struct Node<T> {
    /// Grows with each entry. It has 64 bits, so it never wraps.
    serial: u64,
    older: u32,
    newer: u32,
    value: T,
}

impl<T> Default for List<T> {
    fn default() -> Self {
        Self {
            nodes: Vec::new(),
            oldest: NONE,
            newest: NONE,
            vacant: NONE,
            len: 0,
            last_serial: VACANT,
        }
    }
}

impl<T> List<T> {
    #[inline]
    pub(super) fn len(&self) -> usize {
        self.len
    }

    /// One more than the largest position there has been.
    pub(super) fn extent(&self) -> usize {
        self.nodes.len()
    }

    #[inline]
    pub(super) fn oldest(&self) -> Option<Position> {
        (self.oldest != NONE).then_some(Position(self.oldest))
    }

    #[inline]
    pub(super) fn serial(&self, position: Position) -> u64 {
        self.nodes[position.0 as usize].serial
    }

    #[inline]
    pub(super) fn last_serial(&self) -> u64 {
        self.last_serial
    }

    pub(super) fn get(&self, position: Position) -> Option<&T> {
        self.nodes
            .get(position.0 as usize)
            .filter(|node| node.serial != VACANT)
            .map(|node| &node.value)
    }

    #[inline]
    pub(super) fn find(&self, wanted: impl Fn(&T) -> bool) -> Option<Position> {
        self.walk_from(self.oldest).find(|position| wanted(&self[*position]))
    }

    /// The entries that came after `serial`, oldest first.
    #[inline]
    pub(super) fn newer_than(&self, serial: u64) -> impl Iterator<Item = Position> {
        let mut first = self.oldest;
        if self.nodes.get(first as usize).is_some_and(|node| node.serial <= serial) {
            let mut cursor = self.newest;
            first = NONE;
            while let Some(node) =
                self.nodes.get(cursor as usize).filter(|node| node.serial > serial)
            {
                (first, cursor) = (cursor, node.older);
            }
        }
        self.walk_from(first)
    }

    #[inline]
    fn walk_from(&self, mut cursor: u32) -> impl Iterator<Item = Position> {
        std::iter::from_fn(move || {
            let newer = self.nodes.get(cursor as usize)?.newer;
            Some(Position(std::mem::replace(&mut cursor, newer)))
        })
    }

    #[inline]
    pub(super) fn push(&mut self, value: T) -> Position {
        self.last_serial += 1;
        let node = Node { serial: self.last_serial, older: self.newest, newer: NONE, value };
        let index = match self.nodes.get_mut(self.vacant as usize) {
            Some(vacant) => {
                std::mem::replace(&mut self.vacant, std::mem::replace(vacant, node).newer)
            }
            None => {
                self.nodes.push(node);
                self.nodes.len() as u32 - 1
            }
        };
        match self.nodes.get_mut(self.newest as usize) {
            Some(newest) => newest.newer = index,
            None => self.oldest = index,
        }
        self.newest = index;
        self.len += 1;
        Position(index)
    }

    #[inline]
    pub(super) fn remove(&mut self, Position(index): Position) {
        let node = &mut self.nodes[index as usize];
        let (older, newer) = (node.older, node.newer);
        (node.serial, node.newer) = (VACANT, self.vacant);
        self.vacant = index;
        match self.nodes.get_mut(older as usize) {
            Some(node) => node.newer = newer,
            None => self.oldest = newer,
        }
        match self.nodes.get_mut(newer as usize) {
            Some(node) => node.older = older,
            None => self.newest = older,
        }
        self.len -= 1;
    }
}

impl<T> Index<Position> for List<T> {
    type Output = T;

    #[inline]
    fn index(&self, position: Position) -> &T {
        &self.nodes[position.0 as usize].value
    }
}
