//! Receives that wait for messages and messages that wait for receives, each found in constant
//! time. A receive waits in the queue of its pattern, and a message in that of every pattern that
//! accepts it.

use hashbrown::HashMap;
use hashbrown::hash_map::Entry;
use slab::Slab;
use tagweave_common::{Envelope, Pattern, TagFilter};

/// Waiting receives, each known by a number of the caller's.
#[derive(Debug, Default)]
pub struct Receives {
    queues: Queues<(u64, usize)>,
    posted: u64,
    wildcards: usize,
}

/// Where a receive waits.
#[derive(Clone, Copy, Debug)]
pub struct Place(usize);

impl Receives {
    pub fn post(&mut self, pattern: &Pattern, receive: usize) -> Place {
        let key = Key::of(pattern);
        self.posted += 1;
        self.wildcards += usize::from(key.is_wildcard());
        Place(self.queues.push(key, (self.posted, receive)))
    }

    /// Takes out the oldest receive that accepts `envelope`.
    pub fn take(&mut self, envelope: &Envelope) -> Option<usize> {
        let keys = Key::accepting(envelope);
        let keys = if self.wildcards == 0 { &keys[..1] } else { &keys };
        let fronts = keys.iter().filter_map(|key| self.queues.front(key));
        let (oldest, _) = fronts.min_by_key(|(_, (age, _))| *age)?;
        Some(self.withdraw(Place(oldest)))
    }

    pub fn withdraw(&mut self, Place(node): Place) -> usize {
        let (key, (_, receive)) = self.queues.remove(node);
        self.wildcards -= usize::from(key.is_wildcard());
        receive
    }
}

/// Waiting messages.
#[derive(Debug)]
pub struct Messages<M> {
    queues: Queues<usize>,
    messages: Slab<(M, [usize; 4])>,
}

impl<M> Default for Messages<M> {
    fn default() -> Self {
        Self { queues: Queues::default(), messages: Slab::new() }
    }
}

impl<M> Messages<M> {
    pub fn store(&mut self, envelope: &Envelope, message: M) {
        let index = self.messages.vacant_key();
        let nodes = Key::accepting(envelope).map(|key| self.queues.push(key, index));
        self.messages.insert((message, nodes));
    }

    /// The oldest message that `pattern` accepts.
    pub fn find(&self, pattern: &Pattern) -> Option<&M> {
        Some(&self.messages[self.index_of(pattern)?].0)
    }

    /// Takes out the message that [`find`](Self::find) finds.
    #[inline]
    pub fn take(&mut self, pattern: &Pattern) -> Option<M> {
        let (message, nodes) = self.messages.remove(self.index_of(pattern)?);
        for node in nodes {
            self.queues.remove(node);
        }
        Some(message)
    }

    #[inline]
    fn index_of(&self, pattern: &Pattern) -> Option<usize> {
        if self.messages.is_empty() { None } else { Some(self.queues.front(&Key::of(pattern))?.1) }
    }
}

/// A pattern as numbers. Wildcards have the bit above the source's or the tag's 32.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Key {
    cid: u32,
    source: u64,
    tag: u64,
}

const ANY: u64 = 1 << 32;

impl Key {
    fn of(pattern: &Pattern) -> Self {
        let tag = match pattern.tag {
            TagFilter::Exactly(tag) => tag.0.cast_unsigned().into(),
            TagFilter::AnyUser => ANY,
            TagFilter::AnyInternal => ANY | 1,
        };
        Self { cid: pattern.cid.0, source: pattern.source.map_or(ANY, |rank| rank.0.into()), tag }
    }

    /// The keys of all patterns that accept `envelope`, the exact one first.
    fn accepting(envelope: &Envelope) -> [Self; 4] {
        let (source, tag) = (envelope.source.0.into(), envelope.tag.0.cast_unsigned().into());
        let any_tag = ANY | u64::from(envelope.tag.0 < 0);
        [(source, tag), (source, any_tag), (ANY, tag), (ANY, any_tag)].map(|(source, tag)| Self {
            cid: envelope.cid.0,
            source,
            tag,
        })
    }

    fn is_wildcard(&self) -> bool {
        (self.source | self.tag) & ANY != 0
    }
}

/// First-in, first-out queues by key, as rings of nodes, any of which can be taken out.
#[derive(Debug, Default)]
struct Queues<T> {
    fronts: HashMap<Key, usize>,
    nodes: Slab<Node<T>>,
}

#[derive(Debug)]
struct Node<T> {
    key: Key,
    value: T,
    previous: usize,
    next: usize,
}

impl<T: Copy> Queues<T> {
    fn push(&mut self, key: Key, value: T) -> usize {
        let node = self.nodes.vacant_key();
        let next = *self.fronts.entry(key).or_insert(node);
        self.nodes.insert(Node { key, value, previous: node, next });
        let previous = std::mem::replace(&mut self.nodes[next].previous, node);
        self.nodes[node].previous = previous;
        self.nodes[previous].next = node;
        node
    }

    fn front(&self, key: &Key) -> Option<(usize, T)> {
        self.fronts.get(key).map(|&node| (node, self.nodes[node].value))
    }

    fn remove(&mut self, node: usize) -> (Key, T) {
        let Node { key, value, previous, next } = self.nodes.remove(node);
        if next == node {
            self.fronts.remove(&key);
            return (key, value);
        }
        self.nodes[previous].next = next;
        self.nodes[next].previous = previous;
        if let Entry::Occupied(mut front) = self.fronts.entry(key)
            && *front.get() == node
        {
            front.insert(next);
        }
        (key, value)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use tagweave_common::{LocalCid, Rank, RemoteCid, Tag};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn matches_as_two_plain_lists_do(
            steps in prop::collection::vec((0..5, 0..2u32, 0..2u32, -2..2, any::<bool>(), 0..4usize), 0..200),
        ) {
            let (mut receives, mut messages) = (Receives::default(), Messages::default());
            let mut posted: Vec<(Pattern, usize, Place)> = Vec::new();
            let mut waiting: Vec<(Envelope, usize)> = Vec::new();
            for (id, (action, cid, source, tag, any_source, filter)) in steps.into_iter().enumerate() {
                let envelope = Envelope { cid: RemoteCid(cid), source: Rank(source), tag: Tag(tag) };
                let pattern = Pattern {
                    cid: LocalCid(cid),
                    source: (!any_source).then_some(Rank(source)),
                    tag: *[TagFilter::AnyUser, TagFilter::AnyInternal].get(filter).unwrap_or(&TagFilter::Exactly(Tag(tag))),
                };
                if action < 2 {
                    let expected = posted.iter().position(|(pattern, ..)| pattern.accepts(&envelope));
                    prop_assert_eq!(receives.take(&envelope), expected.map(|at| posted.remove(at).1));
                    if expected.is_none() {
                        messages.store(&envelope, id);
                        waiting.push((envelope, id));
                    }
                } else if action < 4 {
                    let expected = waiting.iter().position(|(envelope, _)| pattern.accepts(envelope));
                    prop_assert_eq!(messages.take(&pattern), expected.map(|at| waiting.remove(at).1));
                    if expected.is_none() {
                        posted.push((pattern, id, receives.post(&pattern, id)));
                    }
                } else if filter < posted.len() {
                    let (_, id, place) = posted.remove(filter);
                    prop_assert_eq!(receives.withdraw(place), id);
                }
            }
        }
    }
}
