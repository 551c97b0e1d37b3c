//! How the layer asks the launcher about other processes, and how the answers come back.

use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;
use rustix::event::{EventfdFlags, eventfd};
use tagweave_common::{Error, Loss, PeerId, RemoteCid, Result};

/// The source of addresses and remote CIDs. Its methods run under the layer's lock, never wait
/// for another rank, and answer with [`News`], at once or later from any thread.
pub trait Runtime: Send {
    /// Asks for what `peer` published as its [card](crate::Opened::card).
    fn request_card(&mut self, peer: PeerId, inbox: &Inbox);

    /// Asks for the CID that `peer` gave to the construction of `group`. Only communicators
    /// added with [`RemoteCids::Lookup`](crate::RemoteCids::Lookup) ask.
    fn request_cid(&mut self, group: u64, peer: PeerId, inbox: &Inbox);
}

/// What a [`Runtime`] tells the layer. An error's text continues "rank N ...".
#[derive(Debug)]
pub enum News {
    /// The answer to [`Runtime::request_card`].
    Card {
        /// Whose card.
        peer: PeerId,
        /// The card, or why there is none.
        card: Result<Vec<u8>, String>,
        /// Whether the launcher placed the peer on this node.
        same_node: bool,
    },
    /// The answer to [`Runtime::request_cid`].
    Cid {
        /// The group asked about.
        group: u64,
        /// The member asked about.
        peer: PeerId,
        /// Its CID, or why there is none.
        cid: Result<RemoteCid, String>,
    },
    /// A process is to be given up, though it may be alive.
    Lost(PeerId, Loss),
    /// A process has ended, and touches no memory any more.
    Ended(PeerId, Loss),
}

/// Carries [`News`] from any thread to the layer, and wakes it.
#[derive(Clone, Debug)]
pub struct Inbox(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    news: Mutex<Vec<News>>,
    /// Spares a polling rank the lock. The lock and the descriptor order everything else.
    unread: AtomicBool,
    alarm: OwnedFd,
}

impl Inbox {
    /// An empty inbox.
    pub fn new() -> Result<Self> {
        let alarm = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)
            .map_err(|cause| Error::system("make an event descriptor", cause))?;
        Ok(Self(Arc::new(Shared { news: Mutex::default(), unread: AtomicBool::new(false), alarm })))
    }

    /// Delivers news.
    pub fn post(&self, news: News) {
        let mut queue = self.0.news.lock();
        queue.push(news);
        self.0.unread.store(true, Ordering::Relaxed);
        drop(queue);
        self.wake();
    }

    /// Makes a sleeping wait look at its condition again.
    pub fn wake(&self) {
        // It fails only when the counter is full, and then the sleeper wakes anyway.
        let _ = rustix::io::write(&self.0.alarm, &1u64.to_ne_bytes());
    }

    #[inline]
    pub(crate) fn has_news(&self) -> bool {
        self.0.unread.load(Ordering::Relaxed)
    }

    pub(crate) fn take(&self) -> Vec<News> {
        let mut queue = self.0.news.lock();
        self.0.unread.store(false, Ordering::Relaxed);
        std::mem::take(&mut queue)
    }

    pub(crate) fn descriptor(&self) -> RawFd {
        self.0.alarm.as_raw_fd()
    }

    pub(crate) fn silence(&self) {
        let _ = rustix::io::read(&self.0.alarm, &mut [0; 8]);
    }
}
