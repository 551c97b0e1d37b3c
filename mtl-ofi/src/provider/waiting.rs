//! Messages that wait for receives, in the engine's queue.

use slab::Slab;
use tagweave_common::{Envelope, Pattern, Status};
use tagweave_engine::matching::Unexpected;

use super::receive::Message;

#[derive(Default)]
pub struct Waiting {
    queue: Unexpected<usize>,
    messages: Slab<Message>,
}

impl Waiting {
    pub fn store(&mut self, envelope: &Envelope, message: Message) {
        self.queue.push(*envelope, self.messages.insert(message));
    }

    /// The status of the oldest message that `pattern` accepts.
    pub fn find(&mut self, pattern: &Pattern) -> Option<Status> {
        self.queue.peek(pattern).map(|&(_, key)| self.messages[key].status)
    }

    /// Takes out the message that [`find`](Self::find) finds.
    #[inline]
    pub fn take(&mut self, pattern: &Pattern) -> Option<Message> {
        self.queue.take(pattern).map(|(_, key)| self.messages.remove(key))
    }
}
