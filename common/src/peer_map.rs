//! A table by [`PeerId`] that is an array lookup on the hot path and follows peers as they come and go.

use crate::PeerId;

/// State per peer. A peer without an entry costs at most one pointer.
#[derive(Debug)]
pub struct PeerMap<T> {
    jobs: Vec<Job<T>>,
}

#[derive(Debug)]
struct Job<T> {
    id: u32,
    entries: Vec<Option<Box<T>>>,
    occupied: usize,
}

impl<T> Default for PeerMap<T> {
    fn default() -> Self {
        Self { jobs: Vec::new() }
    }
}

impl<T> PeerMap<T> {
    /// The entry of `peer`.
    #[inline]
    pub fn get(&self, peer: PeerId) -> Option<&T> {
        let job = self.jobs.iter().find(|job| job.id == peer.job)?;
        job.entries.get(peer.index as usize)?.as_deref()
    }

    /// The entry of `peer`.
    #[inline]
    pub fn get_mut(&mut self, peer: PeerId) -> Option<&mut T> {
        let job = self.jobs.iter_mut().find(|job| job.id == peer.job)?;
        job.entries.get_mut(peer.index as usize)?.as_deref_mut()
    }

    /// The entry of `peer`, made first if there is none.
    pub fn get_or_insert_with(&mut self, peer: PeerId, make: impl FnOnce() -> T) -> &mut T {
        let position = self.jobs.iter().position(|job| job.id == peer.job).unwrap_or_else(|| {
            self.jobs.push(Job { id: peer.job, entries: Vec::new(), occupied: 0 });
            self.jobs.len() - 1
        });
        let (job, index) = (&mut self.jobs[position], peer.index as usize);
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
        let position = self.jobs.iter().position(|job| job.id == peer.job)?;
        let job = &mut self.jobs[position];
        let entry = job.entries.get_mut(peer.index as usize)?.take()?;
        job.occupied -= 1;
        if job.occupied == 0 {
            self.jobs.remove(position);
        }
        Some(*entry)
    }

    /// How many peers have an entry.
    pub fn len(&self) -> usize {
        self.jobs.iter().map(|job| job.occupied).sum()
    }

    /// Whether no peer has an entry.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.jobs.is_empty()
    }

    /// Every entry with its peer.
    pub fn iter_mut(&mut self) -> impl Iterator<Item = (PeerId, &mut T)> {
        self.jobs.iter_mut().flat_map(|Job { id, entries, .. }| {
            let job = *id;
            (0..).zip(entries).filter_map(move |(index, entry)| {
                Some((PeerId { job, index }, entry.as_deref_mut()?))
            })
        })
    }
}
