//! The connection to one peer.

use std::ffi::c_void;
use std::ptr;
use std::rc::Rc;

use tagweave_common::PeerId;
use tagweave_ucx_sys as sys;

use super::library::{Failure, printed, transports_in};
use super::worker::{Card, Note, Signal, Worker};

/// An open UCP endpoint. Dropping it fails its operations and waits for nothing.
pub struct Endpoint {
    pub(super) handle: sys::ucp_ep_h,
    /// Boxed, because UCX holds its address for the error callback.
    pub(super) ends: Box<Ends>,
    handles_errors: bool,
}

pub(super) struct Ends {
    pub worker: Rc<Worker>,
    pub peer: PeerId,
}

impl Endpoint {
    pub fn open(worker: &Rc<Worker>, card: &Card) -> Result<Self, Failure> {
        // UCX's loopback transport is only for endpoints that cannot fail.
        let handles_errors = card.handles_errors() && card.bytes() != worker.card.bytes();
        let ends = Box::new(Ends { worker: worker.clone(), peer: card.owner() });
        let error_fields =
            sys::UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE | sys::UCP_EP_PARAM_FIELD_ERR_HANDLER;
        let params = sys::ucp_ep_params_t {
            field_mask: u64::from(
                sys::UCP_EP_PARAM_FIELD_REMOTE_ADDRESS
                    | if handles_errors { error_fields } else { 0 },
            ),
            address: card.address(),
            err_mode: sys::UCP_ERR_HANDLING_MODE_PEER,
            err_handler: sys::ucp_err_handler_t {
                cb: Some(on_broken),
                arg: ptr::from_ref(&*ends).cast_mut().cast(),
            },
            ..Default::default()
        };
        let mut handle = ptr::null_mut();
        // A peer is free to have left, so that is no cause for UCX to print errors.
        Failure::check(worker.ucp.hushing("", || {
            // SAFETY: a card holds a worker's address, and `ends` outlives the endpoint.
            unsafe { worker.ucp.ucp_ep_create(worker.handle, &params, &mut handle) }
        }))?;
        Ok(Self { handle, ends, handles_errors })
    }

    pub fn worker(&self) -> &Worker {
        &self.ends.worker
    }

    /// Whether dropping it closes it. Any other kind closes only with the peer's help.
    pub fn can_close(&self) -> bool {
        self.handles_errors
    }

    /// The transports and devices that it uses.
    pub fn transports(&self) -> Vec<String> {
        // SAFETY: the endpoint and the stream are open.
        let report =
            printed(|out| unsafe { self.worker().ucp.ucp_ep_print_info(self.handle, out) });
        transports_in(&report, " lane[")
    }

    /// Sends a note ahead of any later message. A failure comes as a [`Signal::Broken`].
    pub fn tell(&self, note: Note) {
        let (ucp, card) = (self.worker().ucp, self.worker().card.bytes());
        let params = sys::ucp_request_param_t {
            op_attr_mask: sys::UCP_OP_ATTR_FIELD_FLAGS,
            flags: sys::UCP_AM_SEND_FLAG_EAGER,
            ..Default::default()
        };
        let (id, data) = (note as u32, card.as_ptr().cast());
        // SAFETY: the card lives as long as the worker.
        let answer = unsafe {
            ucp.ucp_am_send_nbx(self.handle, id, ptr::null(), 0, data, card.len(), &params)
        };
        drop(Errand::of(&self.ends.worker, answer));
    }

    /// Starts to make sure that what was sent no longer needs this process.
    pub fn flush(&self) -> Errand {
        // SAFETY: the endpoint is open.
        let answer =
            unsafe { self.worker().ucp.ucp_ep_flush_nbx(self.handle, &Default::default()) };
        Errand::of(&self.ends.worker, answer)
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        // Any other is left to the worker's end.
        if self.can_close() {
            let params = sys::ucp_request_param_t {
                op_attr_mask: sys::UCP_OP_ATTR_FIELD_FLAGS,
                flags: sys::UCP_EP_CLOSE_FLAG_FORCE,
                ..Default::default()
            };
            // SAFETY: the endpoint is open, and its error callback is not called after this.
            let answer = unsafe { self.worker().ucp.ucp_ep_close_nbx(self.handle, &params) };
            drop(Errand::of(&self.ends.worker, answer));
        }
    }
}

unsafe extern "C" fn on_broken(ends: *mut c_void, _: sys::ucp_ep_h, status: sys::ucs_status_t) {
    // SAFETY: `open` passed the ends, which outlive the endpoint.
    let Ends { worker, peer } = unsafe { &*ends.cast::<Ends>() };
    worker.signals.borrow_mut().push(Signal::Broken(*peer, Failure(status)));
}

/// A flush, a close or a note, in a request of UCX's own. It goes on if this is dropped.
pub struct Errand {
    request: Option<(*mut c_void, Rc<Worker>)>,
}

impl Errand {
    fn of(worker: &Rc<Worker>, answer: sys::ucs_status_ptr_t) -> Self {
        let under_way = Failure::check_started(answer) == Ok(true);
        Self { request: under_way.then(|| (answer, worker.clone())) }
    }

    /// Whether it has ended, well or not.
    pub fn has_ended(&self) -> bool {
        self.request.as_ref().is_none_or(|(request, worker)| {
            // SAFETY: the request has not been freed.
            unsafe { worker.ucp.ucp_request_check_status(*request) != sys::UCS_INPROGRESS }
        })
    }
}

impl Drop for Errand {
    fn drop(&mut self) {
        if let Some((request, worker)) = &self.request {
            // SAFETY: it is freed once, and UCX keeps it for as long as it is under way.
            unsafe { worker.ucp.ucp_request_free(*request) }
        }
    }
}
