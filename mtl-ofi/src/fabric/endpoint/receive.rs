//! Starts receives, peeks and claims.

use std::ops::Range;
use std::ptr;

use tagweave_common::RecvBuffer;
use tagweave_libfabric_sys::{self as sys, iovec};

use super::{Endpoint, Memory, Operation, Refusal, Started, capacity_of};
use crate::fabric::Address;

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

impl<P: Copy> Endpoint<P> {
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
}

impl Filter {
    fn sender(&self) -> sys::fi_addr_t {
        self.source.map_or(sys::FI_ADDR_UNSPEC, |address| address.0)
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
