//! Starts sends. The shortest are injected, and leave nothing to finish.

use std::ops::Range;

use tagweave_common::SendBuffer;
use tagweave_libfabric_sys::{self as sys, iovec};

use super::{Endpoint, Memory, Refusal, accepted};
use crate::fabric::Address;

/// What a message is sent with.
#[derive(Clone, Copy, Debug)]
pub struct Label {
    /// Its tag.
    pub bits: u64,
    /// Its completion data.
    pub data: Option<u64>,
}

impl<P: Copy> Endpoint<P> {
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
}
