//! Tagged sends, receives and probes: the path of every message.

use std::cell::UnsafeCell;
use std::ffi::c_void;
use std::ptr;

use tagweave_common::{
    Completion, Envelope, Fault, Found, Handle, LocalCid, Pattern, PeerId, Received, RecvBuffer,
    RecvOp, SendMode, SendOp, Sent, Status, TagFilter, Token,
};
use tagweave_ucx_sys as sys;

use super::datatype::Scattered;
use super::endpoint::Endpoint;
use super::library::Failure;
use super::requests::{Message, Slot, Stage, Transfer, fault, on_received, on_sent, status_of};
use super::worker::Worker;
use crate::LAYOUT;

/// The parameters that do not change from one operation to the next.
pub(super) struct Params {
    inject: sys::ucp_request_param_t,
    /// All but the request.
    receive: UnsafeCell<sys::ucp_request_param_t>,
}

impl Params {
    pub(super) fn new() -> Self {
        let inject = sys::ucp_request_param_t {
            op_attr_mask: sys::UCP_OP_ATTR_FIELD_MEMORY_TYPE | sys::UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL,
            ..params_for(ptr::null_mut())
        };
        let mut receive = params_for(ptr::null_mut());
        // Before 1.16, only the callback tells what a receive that ends at once has received.
        receive.op_attr_mask |= sys::UCP_OP_ATTR_FLAG_NO_IMM_CMPL;
        receive.cb.recv = Some(on_received);
        Self { inject, receive: receive.into() }
    }
}

/// Naming the kind of memory spares UCX a look-up per message on a node with GPUs.
#[inline]
fn params_for(request: *mut c_void) -> sys::ucp_request_param_t {
    sys::ucp_request_param_t {
        op_attr_mask: sys::UCP_OP_ATTR_FIELD_REQUEST
            | sys::UCP_OP_ATTR_FIELD_CALLBACK
            | sys::UCP_OP_ATTR_FIELD_MEMORY_TYPE,
        request,
        memory_type: sys::UCS_MEMORY_TYPE_HOST,
        ..Default::default()
    }
}

impl Endpoint {
    /// Sends a message if that needs no request.
    #[inline(always)]
    pub fn inject(&self, envelope: &Envelope, bytes: &[u8]) -> bool {
        let (Worker { ucp, params, .. }, bits) = (self.worker(), LAYOUT.encode(envelope).0);
        let (data, len) = (bytes.as_ptr().cast(), bytes.len());
        // SAFETY: with these parameters, UCX keeps nothing beyond the call.
        unsafe { ucp.ucp_tag_send_nbx(self.handle, data, len, bits, &params.inject).is_null() }
    }

    #[inline]
    pub fn send(&self, send: &SendOp) -> Result<Sent, Fault> {
        let worker = self.worker();
        let slot = worker.requests.take();
        let mut params = params_for(slot.as_request());
        params.cb.send = Some(on_sent);
        let (data, count) = match send.buffer.as_slice() {
            Some(bytes) => (bytes.as_ptr().cast(), bytes.len()),
            None => {
                (worker.scatter(slot, Scattered::Source(send.buffer), &mut params).cast_const(), 1)
            }
        };
        let start = match send.mode {
            SendMode::Standard => {
                params.op_attr_mask |=
                    if send.awaited { sys::UCP_OP_ATTR_FLAG_FAST_CMPL } else { 0 };
                worker.ucp.ucp_tag_send_nbx
            }
            SendMode::Synchronous => worker.ucp.ucp_tag_send_sync_nbx,
        };
        // SAFETY: the buffer is lent, and the slot is taken, until the send completes.
        let answer =
            unsafe { start(self.handle, data, count, LAYOUT.encode(&send.envelope).0, &params) };
        let started = Failure::check_started(answer);
        if started == Ok(true) {
            slot.stage.set(Stage::Sending);
            slot.token.set(send.token);
            slot.peer.set(Some(send.peer));
            return Ok(Sent::Posted);
        }
        worker.requests.release(slot);
        started.map(|_| Sent::Done).map_err(|failure| fault(failure, Some(send.peer)))
    }
}

impl Worker {
    #[inline(always)]
    pub fn receive(&self, receive: &RecvOp) -> Result<Received, Fault> {
        let selector = LAYOUT.select(&receive.pattern);
        let &RecvOp { ref buffer, token, ref peer, patience, .. } = receive;
        self.start_receive(
            buffer.by_fields(),
            token,
            peer.as_ref(),
            patience,
            |data, count, params| {
                let (bits, mask) = (selector.bits.0, selector.compare);
                // SAFETY: `start_receive` passes a buffer and a slot that are ours until it ends.
                unsafe { self.ucp.ucp_tag_recv_nbx(self.handle, data, count, bits, mask, params) }
            },
        )
    }

    pub fn probe(&self, pattern: &Pattern) -> Option<Status> {
        self.look_for(pattern, false).map(|(_, status)| status)
    }

    pub fn claim(&self, pattern: &Pattern) -> Option<Found> {
        let (message, status) = self.look_for(pattern, true)?;
        Some(Found { status, handle: Handle(self.claimed.borrow_mut().insert(message) as u64) })
    }

    pub fn receive_claimed(
        &self,
        Handle(key): Handle,
        buffer: RecvBuffer,
        token: Token,
    ) -> Result<Received, Fault> {
        let message = self.claimed.borrow_mut().try_remove(key as usize);
        let message = message.ok_or(Fault::Transport("no such message has been claimed"))?;
        self.start_receive(buffer, token, None, 0, |data, count, params| {
            // SAFETY: as in `receive`, and the message was claimed and is received once.
            unsafe { self.ucp.ucp_tag_msg_recv_nbx(self.handle, data, count, message, params) }
        })
    }

    /// Ends a receive with `fault`, unless it has ended or a message has matched it.
    pub fn withdraw(&self, receive: Handle, token: Token, fault: Fault) {
        if let Some(slot) = self.requests.get(receive)
            && let Some(transfer) = self.requests.transfer(slot)
            && (transfer.token, transfer.message) == (token, Message::Awaited)
        {
            slot.stage.set(Stage::Withdrawing);
            slot.outcome.set(Err(fault));
            // SAFETY: the request is a receive of this worker that is under way.
            unsafe { self.ucp.ucp_request_cancel(self.handle, slot.as_request()) }
        }
    }

    /// How many receives have ever started.
    pub fn receives(&self) -> u64 {
        self.receives.get()
    }

    /// Every send and receive that is under way.
    pub fn transfers(&self) -> impl Iterator<Item = Transfer> {
        self.requests.transfers()
    }

    pub fn transfer(&self, handle: Handle) -> Option<Transfer> {
        self.requests.transfer(self.requests.get(handle)?)
    }

    /// Records who is sending to a receive from any source.
    pub fn name_sender(&self, transfer: &Transfer, peer: PeerId) {
        if let Some(slot) = self.requests.get(transfer.handle) {
            slot.peer.set(Some(peer));
        }
    }

    /// Fails a transfer that UCX would wait on for ever, and leaves its request to UCX.
    /// Fragments that still come are dropped. Nothing else may be able to touch the buffer.
    pub fn abandon(&self, transfer: &Transfer, fault: Fault) {
        if let Some(slot) = self.requests.get(transfer.handle)
            && (transfer.message == Message::Outgoing || self.requests.spoil(slot))
        {
            slot.stage.set(Stage::Abandoned);
            let completion = Completion { token: transfer.token, result: Err(fault) };
            self.requests.finished.borrow_mut().push(completion);
        }
    }

    /// Cancels one receive, whose callback shows the pool how UCX lays out a request.
    pub(super) fn study_requests(&self) {
        let pattern = Pattern { cid: LocalCid(0), source: None, tag: TagFilter::AnyUser };
        let receive =
            RecvOp { pattern, peer: None, buffer: RecvBuffer::EMPTY, patience: 0, token: Token(0) };
        if let Ok(Received::Posted(handle)) = self.receive(&receive) {
            self.withdraw(handle, receive.token, Fault::Cancelled);
            self.requests.locate_status(handle);
        }
        self.requests.finished.borrow_mut().clear();
    }

    #[inline(always)]
    fn start_receive(
        &self,
        mut buffer: RecvBuffer,
        token: Token,
        peer: Option<&PeerId>,
        patience: u32,
        start: impl FnOnce(*mut c_void, usize, *const sys::ucp_request_param_t) -> sys::ucs_status_ptr_t,
    ) -> Result<Received, Fault> {
        self.receives.set(self.receives.get() + 1);
        let slot = self.requests.take();
        if patience == 0 {
            self.requests.warm_next();
        }
        slot.stage.set(Stage::Starting);
        slot.token.set(token);
        match peer {
            Some(peer) => slot.peer.set(Some(peer.by_fields())),
            None => slot.peer.set(None),
        }
        slot.capacity.set(buffer.capacity());
        self.requests.clear_info(slot);
        let params = self.params.receive.get();
        // SAFETY: UCX reads them only during a call, and no callback starts a receive.
        unsafe { (*params).request = slot.as_request() };
        let answer = match buffer.as_mut_slice() {
            Some(bytes) => start(bytes.as_mut_ptr().cast(), bytes.len(), params),
            None => {
                std::hint::cold_path();
                // SAFETY: as above.
                let mut params = unsafe { *params };
                start(self.scatter(slot, Scattered::Target(buffer), &mut params), 1, &params)
            }
        };
        if slot.stage.get() == Stage::Starting {
            if let Err(failure) = Failure::check_started(answer) {
                self.requests.release(slot);
                return Err(fault(failure, slot.peer.get()));
            }
            (0..patience).any(|_| self.progress());
            if slot.stage.get() == Stage::Starting {
                slot.stage.set(Stage::Receiving);
                return Ok(Received::Posted(slot.handle()));
            }
        }
        slot.ending().map(Received::Done)
    }

    fn look_for(&self, pattern: &Pattern, claim: bool) -> Option<(sys::ucp_tag_message_h, Status)> {
        let (selector, mut info) = (LAYOUT.select(pattern), Default::default());
        let (bits, mask) = (selector.bits.0, selector.compare);
        // SAFETY: the worker is open.
        let message =
            unsafe { self.ucp.ucp_tag_probe_nb(self.handle, bits, mask, claim.into(), &mut info) };
        (!message.is_null()).then(|| (message, status_of(&info)))
    }

    /// Has an operation go through the generic datatype. Returns what it takes for its buffer.
    fn scatter(
        &self,
        slot: &Slot,
        buffer: Scattered,
        params: &mut sys::ucp_request_param_t,
    ) -> *mut c_void {
        params.op_attr_mask |= sys::UCP_OP_ATTR_FIELD_DATATYPE;
        params.datatype = self.datatype.handle;
        slot.scattered.set(buffer);
        slot.scattered.as_ptr().cast()
    }
}
