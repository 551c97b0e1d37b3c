//! Reads the completion queue, and hands each operation's memory back.

use std::ffi::c_void;

use tagweave_libfabric_sys::{self as sys, fi_cq_tagged_entry};

use super::{BATCH, Context, Endpoint, Memory, Started};
use crate::fabric::Errno;

/// The message that a receive or a peek matched.
#[derive(Clone, Copy, Debug)]
pub struct Arrival {
    /// Its tag.
    pub bits: u64,
    /// Its completion data, if it was sent with any.
    pub data: u64,
    /// The bytes sent, even if fewer were stored.
    pub len: usize,
}

/// An operation that has ended.
#[derive(Debug)]
pub struct Finished<P> {
    /// What it was started for.
    pub purpose: P,
    /// How it ended. A send's arrival means nothing.
    pub result: Result<Arrival, Errno>,
    /// The message, after [`Endpoint::receive_owned`].
    pub bytes: Vec<u8>,
}

impl<P: Copy> Endpoint<P> {
    /// Moves messages and reads the completion queue, once all of the last read has been taken.
    /// An operation that did not end cleanly is returned, and the others wait for `next`.
    #[inline]
    pub fn poll(&mut self) -> Option<Finished<P>> {
        if !self.unread.is_empty() {
            return None;
        }
        let batch = self.batch.as_mut_ptr().cast();
        // SAFETY: there is room for `BATCH` entries of the queue's format.
        let count = unsafe { call!(self.objects.queue.raw, ops => read(batch, BATCH)) };
        self.unread = 0..usize::try_from(count).unwrap_or(0);
        if count == -(sys::FI_EAVAIL as isize) { self.read_error() } else { None }
    }

    /// The next operation that the last [`poll`](Self::poll) found finished.
    #[inline]
    pub fn next(&mut self) -> Option<Finished<P>> {
        loop {
            let fi_cq_tagged_entry { op_context, len, data, tag, .. } =
                self.batch[self.unread.next()?];
            let arrival = Arrival { bits: tag, data, len };
            if let Some(finished) = self.finish(op_context, Ok(arrival)) {
                return Some(finished);
            }
        }
    }

    #[cold]
    fn read_error(&mut self) -> Option<Finished<P>> {
        // Later versions of the entry are longer, and not every provider minds which was asked for.
        let mut entries = [sys::fi_cq_err_entry::default(); 2];
        // SAFETY: there is room for the entry.
        if unsafe { call!(self.objects.queue.raw, ops => readerr(entries.as_mut_ptr(), 0)) } <= 0 {
            return None;
        }
        let [entry, _] = entries;
        // Some providers give the number a sign.
        let result = match entry.err.unsigned_abs() {
            // Providers disagree on what `len` is here, but not on how much did not fit.
            sys::FI_ETRUNC if entry.olen > 0 => {
                let room = self.operations[self.key_of(entry.op_context)?].memory.room();
                Ok(Arrival { bits: entry.tag, data: entry.data, len: room + entry.olen })
            }
            number => Err(Errno(number)),
        };
        self.finish(entry.op_context, result)
    }

    #[inline]
    fn finish(
        &mut self,
        context: *mut c_void,
        result: Result<Arrival, Errno>,
    ) -> Option<Finished<P>> {
        let key = self.key_of(context)?;
        let started = &mut self.operations[key];
        if matches!(started.memory, Memory::Claiming) && result.is_ok() {
            started.memory = Memory::Claimed;
            return Some(Finished { purpose: started.purpose?, result, bytes: Vec::new() });
        }
        self.unregister(key);
        let Started { purpose, memory } = self.operations.remove(key);
        let (purpose, stored) =
            (purpose?, result.map_or(0, |arrival| arrival.len.min(memory.room())));
        let filled = |mut bytes: Vec<u8>| {
            // SAFETY: the provider has stored this many bytes, which are within the capacity.
            unsafe { bytes.set_len(stored) };
            bytes
        };
        let bytes = match memory {
            Memory::Incoming(bytes) => filled(bytes),
            Memory::Staged(bytes, mut buffer, range) => {
                buffer.write(range.start, &filled(bytes));
                Vec::new()
            }
            _ => Vec::new(),
        };
        Some(Finished { purpose, result, bytes })
    }

    /// The operation that a completion is about. An injected send fails without a context, and
    /// `ofi_rxm` reports some failures with a buffer of its own in that place.
    #[inline]
    fn key_of(&self, context: *mut c_void) -> Option<usize> {
        // SAFETY: it is null, one of ours, or such a buffer, which is longer than a context.
        let key = unsafe { context.cast::<Context>().as_ref() }?.key;
        (self.operations.contains(key) && self.context(key) == context).then_some(key)
    }
}

impl Memory {
    /// How many bytes a receive can store.
    #[inline]
    fn room(&self) -> usize {
        match self {
            Self::Lent(room) => *room,
            Self::Incoming(bytes) => bytes.capacity(),
            Self::Staged(_, _, range) => range.len(),
            Self::Outgoing(_) | Self::Claiming | Self::Claimed => 0,
        }
    }
}
