//! Tagged sends and receives, each of which holds its memory until libfabric has let go of it.
//!
//! Buffers are lent on the terms of [`SendBuffer`] and [`RecvBuffer`]. One that is not contiguous
//! is copied here, so the callers treat all alike.

use std::cell::UnsafeCell;
use std::ffi::c_void;
use std::ops::Range;
use std::ptr;

use slab::Slab;
use tagweave_common::{RecvBuffer, SendBuffer};
use tagweave_libfabric_sys::{self as sys, fi_cq_tagged_entry, iovec};

use super::registrar::Registrar;
use super::{Address, Errno, Objects};

/// How many completions one read of the queue takes.
const BATCH: usize = 64;

/// An endpoint whose operations are each started for some purpose `P`.
pub struct Endpoint<P> {
    /// First, so that it closes before the memory of its operations is freed.
    pub objects: Objects,
    registrar: Option<Box<Registrar>>,
    operations: Slab<Started<P>>,
    /// By the operations' keys. libfabric keeps their addresses.
    #[allow(clippy::vec_box)]
    contexts: Vec<Box<Context>>,
    batch: Box<[fi_cq_tagged_entry; BATCH]>,
    unread: Range<usize>,
    max_inject: usize,
    /// Takes what does not fit a receive, on providers that cannot truncate. It is never read.
    overflow: Vec<u8>,
}

// SAFETY: the pointers in contexts and completions belong to no thread.
unsafe impl<P: Send> Send for Endpoint<P> {}

/// What a message is sent with.
#[derive(Clone, Copy, Debug)]
pub struct Label {
    /// Its tag.
    pub bits: u64,
    /// Its completion data.
    pub data: Option<u64>,
}

/// The messages that a receive accepts.
#[derive(Clone, Copy, Debug)]
pub struct Filter {
    /// The tag wanted.
    pub bits: u64,
    /// The bits of it that may differ.
    pub ignore: u64,
    /// The sender, or `None` for any.
    pub source: Option<Address>,
}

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

/// Why an operation was not started.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// There is no room until progress has been made.
    Busy,
    /// It cannot be done.
    Failed(Errno),
}

/// Names an operation until it has finished, and a claim until its message is received.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Operation(usize);

struct Started<P> {
    /// `None` once it has been abandoned.
    purpose: Option<P>,
    memory: Memory,
}

enum Memory {
    /// The caller's, with room for so many bytes.
    Lent(usize),
    /// A copy that is being sent.
    Outgoing(#[allow(dead_code)] Vec<u8>),
    /// Room that is handed back with the message in it.
    Incoming(Vec<u8>),
    /// Room for a message that is then unpacked into this range of a buffer.
    Staged(Vec<u8>, RecvBuffer, Range<usize>),
    /// None yet: a peek that claims what it finds.
    Claiming,
    /// None yet: a message waits for [`Endpoint::receive_claimed`].
    Claimed,
}

#[repr(C)]
struct Context {
    scratch: UnsafeCell<sys::fi_context2>,
    key: usize,
}

impl<P: Copy> Endpoint<P> {
    /// Wraps an open endpoint. Receives can take `overflow` bytes more than they have room for.
    pub fn new(
        objects: Objects,
        max_inject: usize,
        overflow: usize,
        registers: bool,
    ) -> Result<Self, Errno> {
        let mut endpoint = Self {
            registrar: registers.then(|| Box::new(objects.registrar())),
            objects,
            operations: Slab::new(),
            contexts: Vec::new(),
            batch: Box::new([fi_cq_tagged_entry::default(); BATCH]),
            unread: 0..0,
            max_inject,
            overflow: Vec::new(),
        };
        endpoint.overflow = endpoint.lasting_buffer(overflow)?;
        Ok(endpoint)
    }

    /// A buffer for [`receive_owned`](Self::receive_owned), which is registered only once. The
    /// caller keeps it, at this capacity, for as long as the endpoint.
    pub fn lasting_buffer(&mut self, capacity: usize) -> Result<Vec<u8>, Errno> {
        let mut buffer = Vec::with_capacity(capacity);
        if let Some(registrar) = self.registrar.as_mut().filter(|_| capacity > 0) {
            registrar.keep(capacity_of(&mut buffer))?;
        }
        Ok(buffer)
    }

    /// Sends a range of `buffer`. Returns whether that is over, in which case nothing finishes.
    #[inline]
    pub fn send(
        &mut self,
        to: Address,
        label: Label,
        buffer: &SendBuffer,
        range: Range<usize>,
        purpose: P,
    ) -> Result<bool, Refusal> {
        match buffer.as_slice().map(|bytes| &bytes[range.clone()]) {
            Some(bytes) if bytes.len() <= self.max_inject => {
                self.inject(to, label, bytes).map(|()| true)
            }
            Some(bytes) => self.start_send(to, label, bytes, Memory::Lent(0), purpose),
            None => {
                let mut copy = vec![0; range.len()];
                buffer.read(range.start, &mut copy);
                self.start_send(to, label, copy.as_slice(), Memory::Outgoing(copy), purpose)
            }
        }
    }

    /// Sends a copy of `bytes`. A long one finishes with `purpose`.
    pub fn send_copy(
        &mut self,
        to: Address,
        label: Label,
        bytes: &[u8],
        purpose: P,
    ) -> Result<(), Refusal> {
        if bytes.len() <= self.max_inject {
            return self.inject(to, label, bytes);
        }
        self.send_owned(to, label, bytes.to_vec(), purpose)
    }

    /// Sends `copy`, and finishes with `purpose` however short it is.
    pub fn send_owned(
        &mut self,
        to: Address,
        label: Label,
        copy: Vec<u8>,
        purpose: P,
    ) -> Result<(), Refusal> {
        self.start_send(to, label, copy.as_slice(), Memory::Outgoing(copy), purpose).map(drop)
    }

    #[inline]
    fn inject(&mut self, to: Address, label: Label, bytes: &[u8]) -> Result<(), Refusal> {
        let (endpoint, base, len) = (self.objects.endpoint.raw, bytes.as_ptr().cast(), bytes.len());
        // SAFETY: the bytes are copied before the call returns.
        accepted(unsafe {
            match label.data {
                Some(data) => {
                    call!(endpoint, tagged => injectdata(base, len, data, to.0, label.bits))
                }
                None => call!(endpoint, tagged => inject(base, len, to.0, label.bits)),
            }
        })
    }

    fn start_send(
        &mut self,
        Address(to): Address,
        Label { bits, data }: Label,
        bytes: *const [u8],
        memory: Memory,
        purpose: P,
    ) -> Result<bool, Refusal> {
        let (endpoint, base, len) = (self.objects.endpoint.raw, bytes.cast(), bytes.len());
        let key = self.next_key();
        let source = iovec { iov_base: bytes.cast_mut().cast(), iov_len: len };
        let (context, how) = (self.context(key), self.describe(key, source, sys::FI_SEND)?);
        // SAFETY: the bytes are lent or in `memory`, which is kept until the send has finished.
        self.started(key, unsafe {
            match data {
                Some(data) => {
                    call!(endpoint, tagged => senddata(base, len, how, data, to, bits, context))
                }
                None => call!(endpoint, tagged => send(base, len, how, to, bits, context)),
            }
        })?;
        self.keep(purpose, memory);
        Ok(false)
    }

    /// Receives into a range of `buffer`.
    #[inline]
    pub fn receive(
        &mut self,
        filter: Filter,
        buffer: RecvBuffer,
        range: Range<usize>,
        purpose: P,
    ) -> Result<Operation, Refusal> {
        let (room, memory) = room_in(buffer, range);
        let key = self.next_key();
        self.post(filter, room, key, 0)?;
        Ok(self.keep(purpose, memory))
    }

    /// Receives into the capacity of `bytes`, which is taken unless the receive is refused.
    #[inline]
    pub fn receive_owned(
        &mut self,
        filter: Filter,
        bytes: &mut Vec<u8>,
        purpose: P,
    ) -> Result<(), Refusal> {
        let key = self.next_key();
        self.post(filter, capacity_of(bytes), key, 0)?;
        self.keep(purpose, Memory::Incoming(std::mem::take(bytes)));
        Ok(())
    }

    /// Looks for a waiting message, and with `claim` sets it aside for the operation returned.
    pub fn peek(&mut self, filter: Filter, claim: bool, purpose: P) -> Result<Operation, Refusal> {
        let flags = u64::from(sys::FI_PEEK) | if claim { sys::FI_CLAIM } else { 0 };
        let key = self.next_key();
        self.post_message(filter, &[], key, flags)?;
        Ok(self.keep(purpose, if claim { Memory::Claiming } else { Memory::Lent(0) }))
    }

    /// Receives the first `len` bytes of the message with tag `bits` that a peek has claimed.
    pub fn receive_claimed(
        &mut self,
        Operation(key): Operation,
        bits: u64,
        buffer: RecvBuffer,
        len: usize,
        purpose: P,
    ) -> Result<(), Refusal> {
        assert!(matches!(self.operations[key].memory, Memory::Claimed));
        let (room, memory) = room_in(buffer, 0..len);
        let filter = Filter { bits, ignore: 0, source: None };
        self.post(filter, room, key, sys::FI_CLAIM)?;
        self.operations[key] = Started { purpose: Some(purpose), memory };
        Ok(())
    }

    #[inline]
    fn post(&mut self, filter: Filter, room: iovec, key: usize, flags: u64) -> Result<(), Refusal> {
        let overflow = self.overflow.capacity();
        if room.iov_len < overflow {
            let rooms = [room, capacity_of(&mut self.overflow)];
            let rooms = &rooms[usize::from(room.iov_len == 0)..];
            return self.post_message(filter, rooms, key, flags);
        } else if flags != 0 {
            return self.post_message(filter, &[room], key, flags);
        }
        let (iovec { iov_base, iov_len }, Filter { bits, ignore, .. }) = (room, filter);
        let (endpoint, from) = (self.objects.endpoint.raw, filter.sender());
        let (context, how) = (self.context(key), self.describe(key, room, sys::FI_RECV)?);
        // SAFETY: the caller keeps the room and the context until the receive has finished.
        self.started(key, unsafe {
            call!(endpoint, tagged => recv(iov_base, iov_len, how, from, bits, ignore, context))
        })
    }

    fn post_message(
        &mut self,
        filter: Filter,
        rooms: &[iovec],
        key: usize,
        flags: u64,
    ) -> Result<(), Refusal> {
        let mut descriptors = [ptr::null_mut(); 2];
        for (descriptor, room) in descriptors.iter_mut().zip(rooms) {
            *descriptor = self.describe(key, *room, sys::FI_RECV)?;
        }
        let message = sys::fi_msg_tagged {
            msg_iov: rooms.as_ptr(),
            desc: if self.registrar.is_some() { descriptors.as_mut_ptr() } else { ptr::null_mut() },
            iov_count: rooms.len(),
            addr: filter.sender(),
            tag: filter.bits,
            ignore: filter.ignore,
            context: self.context(key),
            ..Default::default()
        };
        let flags = flags | u64::from(sys::FI_COMPLETION);
        // SAFETY: the caller keeps the rooms and the context until the receive has finished.
        let code = unsafe { call!(self.objects.endpoint.raw, tagged => recvmsg(&message, flags)) };
        self.started(key, code)
    }

    /// What libfabric is told about the memory of an operation that is about to start.
    #[inline]
    fn describe(&mut self, key: usize, memory: iovec, access: u32) -> Result<*mut c_void, Refusal> {
        let Some(registrar) = &mut self.registrar else { return Ok(ptr::null_mut()) };
        registrar.describe(key, memory, access).map_err(Refusal::Failed)
    }

    /// Reads the answer of the call that starts an operation.
    #[inline]
    fn started(&mut self, key: usize, code: isize) -> Result<(), Refusal> {
        accepted(code).inspect_err(|_| self.unregister(key))
    }

    #[inline]
    fn unregister(&mut self, key: usize) {
        if let Some(registrar) = &mut self.registrar {
            registrar.release(key);
        }
    }

    /// Asks for an operation to end soon. One that has matched goes on.
    pub fn cancel(&mut self, Operation(key): Operation) {
        // SAFETY: a context that the provider does not hold is only compared with its own.
        unsafe { call!(self.objects.endpoint.raw, ops => cancel(self.context(key))) };
    }

    /// The unfinished operations whose purposes are `wanted`.
    pub fn find(&self, wanted: impl Fn(P) -> bool) -> Vec<(Operation, P)> {
        let all = self.operations.iter();
        let all = all.filter_map(|(key, started)| Some((Operation(key), started.purpose?)));
        all.filter(|(_, purpose)| wanted(*purpose)).collect()
    }

    /// Whether libfabric works on the caller's memory for an operation, rather than on a copy.
    pub fn is_lent(&self, Operation(key): Operation) -> bool {
        matches!(self.operations[key].memory, Memory::Lent(_))
    }

    /// Gives up waiting for an operation that libfabric may never finish. If its memory
    /// [is lent](Self::is_lent), nothing may be able to move its bytes any more.
    pub fn abandon(&mut self, Operation(key): Operation) {
        self.operations[key].purpose = None;
    }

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

    /// The key of the operation that [`keep`](Self::keep) will add next, which has a context.
    #[inline]
    fn next_key(&mut self) -> usize {
        let key = self.operations.vacant_key();
        if key == self.contexts.len() {
            self.contexts.push(Box::new(Context { scratch: UnsafeCell::default(), key }));
        }
        key
    }

    #[inline]
    fn context(&self, key: usize) -> *mut c_void {
        ptr::from_ref::<Context>(&self.contexts[key]).cast_mut().cast()
    }

    #[inline]
    fn keep(&mut self, purpose: P, memory: Memory) -> Operation {
        Operation(self.operations.insert(Started { purpose: Some(purpose), memory }))
    }
}

impl Filter {
    fn sender(&self) -> sys::fi_addr_t {
        self.source.map_or(sys::FI_ADDR_UNSPEC, |address| address.0)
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

/// Where the provider stores what is meant for a range of `buffer`.
#[inline]
fn room_in(mut buffer: RecvBuffer, range: Range<usize>) -> (iovec, Memory) {
    let iov_len = range.len();
    if let Some(bytes) = buffer.as_mut_slice() {
        return (
            iovec { iov_base: bytes[range].as_mut_ptr().cast(), iov_len },
            Memory::Lent(iov_len),
        );
    }
    let mut bytes = Vec::<u8>::with_capacity(iov_len);
    (iovec { iov_base: bytes.as_mut_ptr().cast(), iov_len }, Memory::Staged(bytes, buffer, range))
}

#[inline]
fn capacity_of(bytes: &mut Vec<u8>) -> iovec {
    iovec { iov_base: bytes.as_mut_ptr().cast(), iov_len: bytes.capacity() }
}

#[inline]
fn accepted(code: isize) -> Result<(), Refusal> {
    match code.unsigned_abs() as u32 {
        0 => Ok(()),
        // A full queue of `shm`'s is reported as a lack of memory.
        sys::FI_EAGAIN | sys::FI_ENOMEM => Err(Refusal::Busy),
        number => Err(Refusal::Failed(Errno(number))),
    }
}
