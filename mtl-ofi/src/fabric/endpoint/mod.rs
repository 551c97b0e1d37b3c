//! Tagged sends and receives, each of which holds its memory until libfabric has let go of it.
//!
//! Buffers are lent on the terms of `SendBuffer` and `RecvBuffer`. One that is not contiguous
//! is copied here, so the callers treat all alike.

mod completion;
mod receive;
mod send;

use std::cell::UnsafeCell;
use std::ffi::c_void;
use std::ops::Range;
use std::ptr;

use slab::Slab;
use tagweave_common::RecvBuffer;
use tagweave_libfabric_sys::{self as sys, fi_cq_tagged_entry, iovec};

pub use self::completion::{Arrival, Finished};
pub use self::receive::Filter;
pub use self::send::Label;
use super::registrar::Registrar;
use super::{Errno, Objects};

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
