//! A table by [`PeerId`] that is an array lookup on the hot path and follows peers as they come and go.

use crate::PeerId;

/// State per peer. A peer without an entry costs at most one pointer.
#[derive(Debug)]
pub struct PeerMap<T> {
    /// Most peers are of one job, whose entries are at hand. It is empty only if all are.
    first: Job<T>,
    /// In the order of their ids. A set that has grown can have a job for each member.
    others: Vec<Job<T>>,
}

#[derive(Debug)]
struct Job<T> {
    id: u32,
    entries: Vec<Option<Box<T>>>,
    occupied: usize,
}

impl<T> Job<T> {
    fn new(id: u32) -> Self {
        Self { id, entries: Vec::new(), occupied: 0 }
    }
}

impl<T> Default for PeerMap<T> {
    fn default() -> Self {
        Self { first: Job::new(0), others: Vec::new() }
    }
}

impl<T> PeerMap<T> {
    /// The entry of `peer`.
    #[inline(always)]
    pub fn get(&self, peer: PeerId) -> Option<&T> {
        let job = if self.first.id == peer.job {
            &self.first
        } else {
            &self.others[self.position(peer.job)?]
        };
        job.entries.get(peer.index as usize)?.as_deref()
    }

    /// The entry of `peer`.
    #[inline(always)]
    pub fn get_mut(&mut self, peer: PeerId) -> Option<&mut T> {
        self.job_mut(peer.job)?.entries.get_mut(peer.index as usize)?.as_deref_mut()
    }

    /// The entry of `peer`, made first if there is none.
    pub fn get_or_insert_with(&mut self, peer: PeerId, make: impl FnOnce() -> T) -> &mut T {
        if self.is_empty() {
            self.first.id = peer.job;
        } else if self.job_mut(peer.job).is_none() {
            let position = self.others.partition_point(|job| job.id < peer.job);
            self.others.insert(position, Job::new(peer.job));
        }
        let (job, index) =
            (self.job_mut(peer.job).expect("it has just been added"), peer.index as usize);
        if job.entries.len() <= index {
            job.entries.resize_with(index + 1, || None);
        }
        job.entries[index].get_or_insert_with(|| {
            job.occupied += 1;
            Box::new(make())
        })
    }

    /// Takes out the entry of `peer`.
    pub fn remove(&mut self, peer: PeerId) -> Option<T> {
        let job = self.job_mut(peer.job)?;
        let entry = job.entries.get_mut(peer.index as usize)?.take()?;
        job.occupied -= 1;
        self.others.retain(|job| job.occupied > 0);
        if self.is_empty() {
            self.first = self.others.pop().unwrap_or_else(|| Job::new(0));
        }
        Some(*entry)
    }

    /// How many peers have an entry.
    pub fn len(&self) -> usize {
        self.first.occupied + self.others.iter().map(|job| job.occupied).sum::<usize>()
    }

    /// Whether no peer has an entry.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.first.occupied == 0
    }

    /// Every entry with its peer.
    pub fn iter_mut(&mut self) -> impl Iterator<Item = (PeerId, &mut T)> {
        std::iter::once(&mut self.first).chain(&mut self.others).flat_map(
            |Job { id, entries, .. }| {
                let job = *id;
                (0..).zip(entries).filter_map(move |(index, entry)| {
                    Some((PeerId { job, index }, entry.as_deref_mut()?))
                })
            },
        )
    }

    #[inline(always)]
    fn job_mut(&mut self, id: u32) -> Option<&mut Job<T>> {
        if self.first.id == id {
            return Some(&mut self.first);
        }
        let position = self.position(id)?;
        Some(&mut self.others[position])
    }

    /// Inlined although it is rare: a call would have its callers save registers on every path.
    #[inline(always)]
    fn position(&self, id: u32) -> Option<usize> {
        std::hint::cold_path();
        self.others.binary_search_by_key(&id, |job| job.id).ok()
    }
}
