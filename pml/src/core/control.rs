//! The layer's own messages, which travel on the control CID, in order with all others.
//!
//! No receive is kept posted for them: a standing wildcard would slow every match.

#![allow(unsafe_code)]

use hashbrown::HashMap;
use serde::{Deserialize, Serialize};
use tagweave_common::{
    Envelope, Loss, Pattern, PeerId, Rank, RecvBuffer, SendBuffer, SendMode, SendOp, Sent, Tag,
    TagFilter,
};

use super::exchange::Run;
use super::operations::{Kind, Operation, Owner};
use super::send::Queued;
use super::{Core, OpId};

/// The longest control message, as [`SendOp::envelope`] promises.
const LONGEST: usize = 1024;

/// How many entries of a list fit in one message, however large their numbers are.
pub(super) const ENTRIES_PER_MESSAGE: usize = 36;

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Control {
    /// The next runs of an exchange.
    Runs {
        key: u64,
        runs: Vec<Run>,
    },
    /// The sender has freed these communicators, and will send nothing more on them.
    Freed(Vec<u64>),
    Revoked(u64),
    /// A collective of the receiver's cannot finish without this process.
    Missing {
        peer: PeerId,
        how: String,
    },
    /// The next page of a letter.
    Letter {
        key: u64,
        page: Vec<u8>,
        last: bool,
    },
}

#[derive(Default)]
pub(super) struct ControlChannel {
    /// The bytes of unfinished sends, with the key of the exchange or letter of each.
    sending: HashMap<OpId, (Vec<u8>, Option<u64>)>,
    /// The message being received. There is one at a time, which keeps them in order.
    incoming: Vec<u8>,
    receiving: Receiving,
    /// Messages about communicators that are still being created here.
    early: HashMap<u64, Vec<(PeerId, Control)>>,
}

#[derive(Default, PartialEq)]
enum Receiving {
    #[default]
    Nothing,
    Pending,
    Arrived,
}

impl ControlChannel {
    pub(super) fn is_flushed(&self) -> bool {
        self.sending.is_empty()
    }

    pub(super) fn is_sending_for(&self, exchange: u64) -> bool {
        self.sending.values().any(|(_, key)| *key == Some(exchange))
    }

    pub(super) fn hold(&mut self, comm: u64, from: PeerId, message: Control) {
        self.early.entry(comm).or_default().push((from, message));
    }
}

impl Core {
    /// Sends a control message. One to a lost peer is dropped.
    pub(super) fn send_control(&mut self, peer: PeerId, message: &Control) {
        let bytes = postcard::to_extend(&(self.me, message), Vec::with_capacity(64))
            .expect("plain data encodes");
        assert!(bytes.len() <= LONGEST);
        let cid = self.layout.control_cid();
        let send = SendOp {
            peer,
            envelope: Envelope { cid: cid.to_remote(), source: Rank(0), tag: Tag(0) },
            // SAFETY: `sending` keeps the bytes until the send completes.
            buffer: unsafe { SendBuffer::contiguous(bytes.as_ptr(), bytes.len()) },
            mode: SendMode::Standard,
            awaited: true,
            token: self.operations.next_id().token(),
        };
        if let Ok(answer @ (Sent::Posted | Sent::TryAgain)) = self.offer(&send) {
            let id = self.operations.insert(Operation {
                owner: Owner::Control,
                ..Operation::new(Kind::Send, cid, Some(peer), None)
            });
            let exchange = match message {
                Control::Runs { key, .. } | Control::Letter { key, .. } => Some(*key),
                _ => None,
            };
            self.control.sending.insert(id, (bytes, exchange));
            if answer == Sent::TryAgain {
                // A send that waits for a CID may be waiting for this very exchange.
                let position = exchange.and_then(|_| self.first_without_cid(peer));
                self.enqueue(Queued { send, unresolved: None }, position);
            }
        }
    }

    pub(super) fn complete_control(&mut self, id: OpId, succeeded: bool) {
        self.operations.remove(id);
        if self.control.sending.remove(&id).is_none() {
            self.control.receiving =
                if succeeded { Receiving::Arrived } else { Receiving::Nothing };
        }
    }

    /// Handles the control messages that have arrived, and moves exchanges on.
    pub(super) fn read_control(&mut self) -> bool {
        let mut moved = false;
        while self.next_control() {
            self.control.receiving = Receiving::Nothing;
            if let Ok((from, message)) = postcard::from_bytes(&self.control.incoming) {
                self.obey(from, message);
            }
            moved = true;
        }
        self.advance_exchanges() | moved
    }

    /// Whether a message is on its way in, behind which others may wait.
    pub(super) fn is_reading_control(&self) -> bool {
        self.control.receiving != Receiving::Nothing
    }

    fn next_control(&mut self) -> bool {
        let cid = self.layout.control_cid();
        // An exact pattern is a hash lookup in every provider, however many messages wait.
        let pattern = Pattern { cid, source: Some(Rank(0)), tag: TagFilter::Exactly(Tag(0)) };
        while self.control.receiving == Receiving::Nothing
            && let Ok(Some(found)) = self.provider.claim(&pattern, None)
        {
            let incoming = &mut self.control.incoming;
            incoming.resize(found.status.len.min(LONGEST), 0);
            // SAFETY: nothing touches `incoming` while `receiving` is `Pending`.
            let buffer = unsafe { RecvBuffer::contiguous(incoming.as_mut_ptr(), incoming.len()) };
            self.control.receiving =
                match self.receive_internally(cid, found.handle, buffer, Owner::Control) {
                    Ok(None) => Receiving::Arrived,
                    Ok(Some(_)) => Receiving::Pending,
                    Err(_) => Receiving::Nothing,
                };
        }
        self.control.receiving == Receiving::Arrived
    }

    /// Handles what came for a communicator before it was added.
    pub(super) fn replay_control(&mut self, comm: u64) {
        for (from, message) in self.control.early.remove(&comm).unwrap_or_default() {
            self.obey(from, message);
        }
    }

    fn obey(&mut self, from: PeerId, message: Control) {
        match message {
            Control::Runs { key, runs } => self.exchanges.deliver(key, from, runs),
            Control::Freed(comms) => {
                comms.into_iter().for_each(|comm| self.note_farewell(comm, from))
            }
            Control::Revoked(comm) => match self.comms.with_id(comm) {
                Some((cid, _)) => self.revoke(cid),
                None => self.control.hold(comm, from, message),
            },
            Control::Missing { peer, how } if peer != self.me => self.lose(peer, Loss::Failed(how)),
            Control::Missing { .. } => {}
            Control::Letter { key, page, last } => self.letters.deliver(key, from, &page, last),
        }
    }
}
