//! A worker: progress, sleep, and the notes that workers send each other beside tagged messages.

use std::cell::{Cell, RefCell};
use std::ffi::c_void;
use std::os::fd::RawFd;
use std::rc::Rc;
use std::{ptr, slice};

use slab::Slab;
use tagweave_common::{Completion, PeerId};
use tagweave_ucx_sys as sys;

use super::context::Context;
use super::datatype::Datatype;
use super::library::{Failure, Library};
use super::requests::Requests;
use super::tagged::Params;

/// An open UCP worker.
pub struct Worker {
    pub(super) ucp: &'static Library,
    pub(super) handle: sys::ucp_worker_h,
    pub(super) requests: Requests,
    pub(super) params: Params,
    pub(super) claimed: RefCell<Slab<sys::ucp_tag_message_h>>,
    pub(super) datatype: Datatype,
    pub(super) signals: RefCell<Vec<Signal>>,
    /// How many receives have started, each of which may owe its sender an acknowledgement.
    pub(super) receives: Cell<u64>,
    pub card: Card,
    pub context: Rc<Context>,
}

/// What a worker has learnt that ends no operation.
pub enum Signal {
    Note(Note, Card),
    Broken(PeerId, Failure),
}

/// A message between workers, which carries its sender's [`Card`] and nothing else.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Note {
    /// The sender has connected.
    Hello,
    /// The sender can receive nothing more.
    Farewell,
    /// The sender is testing whether anything gets through.
    Echo,
    /// The sender has given the receiver up, and touches its memory no more.
    Parting,
}

const NOTES: [Note; 4] = [Note::Hello, Note::Farewell, Note::Echo, Note::Parting];

/// Who a worker is and how to reach it: a [`PeerId`], the error mode, then UCX's address.
#[derive(Clone)]
pub struct Card(Box<[u8]>);

impl Card {
    const MODE: usize = size_of::<PeerId>();

    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let card =
            (bytes.len() > Self::MODE + 1 && bytes[Self::MODE] <= 1).then(|| Self(bytes.into()));
        card.filter(|card| card.owner().is_plausible())
    }

    pub fn bytes(&self) -> &[u8] {
        &self.0
    }

    pub fn owner(&self) -> PeerId {
        bytemuck::pod_read_unaligned(&self.0[..Self::MODE])
    }

    /// Whether its endpoints report failures. Both ends must agree.
    pub fn handles_errors(&self) -> bool {
        self.0[Self::MODE] == 1
    }

    pub(super) fn address(&self) -> *const sys::ucp_address_t {
        self.0[Self::MODE + 1..].as_ptr().cast()
    }
}

impl Worker {
    pub fn open(
        context: &Rc<Context>,
        me: PeerId,
        handle_errors: bool,
    ) -> Result<Rc<Self>, Failure> {
        let ucp = context.ucp;
        let (requests, datatype) = (Requests::new(context.request_size()?), Datatype::new(ucp)?);
        let params = sys::ucp_worker_params_t {
            field_mask: sys::UCP_WORKER_PARAM_FIELD_THREAD_MODE.into(),
            thread_mode: sys::UCS_THREAD_MODE_SERIALIZED,
            ..Default::default()
        };
        let mut handle = ptr::null_mut();
        // UCX complains here of each of our defaults whose transport is not in use.
        Failure::check(ucp.hushing("invalid configuration", || {
            // SAFETY: `params` holds the field that its mask names.
            unsafe { ucp.ucp_worker_create(context.handle, &params, &mut handle) }
        }))?;
        let mut worker = Self {
            ucp,
            handle,
            requests,
            params: Params::new(),
            claimed: RefCell::default(),
            datatype,
            signals: RefCell::default(),
            receives: Cell::new(0),
            card: Card(Box::default()),
            context: context.clone(),
        };
        let header = [bytemuck::bytes_of(&me), &[handle_errors.into()]].concat();
        worker.card = Card([header, worker.address()?].concat().into());

        let worker = Rc::new(worker);
        worker.listen::<0>()?;
        worker.listen::<1>()?;
        worker.listen::<2>()?;
        worker.listen::<3>()?;
        worker.study_requests();
        Ok(worker)
    }

    /// Polls the transports once. Returns whether anything moved.
    #[inline]
    pub fn progress(&self) -> bool {
        // SAFETY: the worker is open, and no callback calls back into it.
        unsafe { self.ucp.ucp_worker_progress(self.handle) != 0 }
    }

    /// Takes in all that had arrived by now. Returns whether there was anything.
    pub fn drain(&self) -> bool {
        /// Enough polls to empty any transport's queue, should others keep sending.
        const POLLS: usize = 4096;
        (0..POLLS).take_while(|_| self.progress()).count() > 0
    }

    /// Moves out the completions. Returns whether there were any.
    #[inline]
    pub fn take_completions(&self, completions: &mut Vec<Completion>) -> bool {
        let mut finished = self.requests.finished.borrow_mut();
        let any = !finished.is_empty();
        if any && completions.is_empty() {
            std::mem::swap(completions, &mut finished);
        } else if any {
            completions.append(&mut finished);
        }
        any
    }

    /// Takes out the completions that are `wanted`.
    pub fn extract_completions(&self, wanted: impl Fn(&Completion) -> bool) -> Vec<Completion> {
        self.requests.finished.borrow_mut().extract_if(.., |end| wanted(end)).collect()
    }

    pub fn return_completions(&self, completions: &mut Vec<Completion>) {
        self.requests.finished.borrow_mut().append(completions);
    }

    #[inline]
    pub fn has_signals(&self) -> bool {
        !self.signals.borrow().is_empty()
    }

    pub fn has_completions(&self) -> bool {
        !self.requests.finished.borrow().is_empty()
    }

    pub fn take_signals(&self) -> Vec<Signal> {
        self.signals.take()
    }

    /// The descriptor that the next event makes readable, or `None` while UCX has work in hand.
    pub fn arm(&self) -> Option<RawFd> {
        let mut descriptor = -1;
        // SAFETY: the worker is open, and its context has the wake-up feature.
        let armed = unsafe {
            self.ucp.ucp_worker_get_efd(self.handle, &mut descriptor) == sys::UCS_OK
                && self.ucp.ucp_worker_arm(self.handle) == sys::UCS_OK
        };
        armed.then_some(descriptor)
    }

    fn address(&self) -> Result<Vec<u8>, Failure> {
        let (mut address, mut len) = (ptr::null_mut(), 0);
        // SAFETY: the address is `len` bytes long until it is released.
        unsafe {
            Failure::check(self.ucp.ucp_worker_get_address(self.handle, &mut address, &mut len))?;
            let copy = slice::from_raw_parts(address.cast::<u8>(), len).to_vec();
            self.ucp.ucp_worker_release_address(self.handle, address);
            Ok(copy)
        }
    }

    /// Takes the active messages of number `NOTE` as that kind of note.
    fn listen<const NOTE: usize>(self: &Rc<Self>) -> Result<(), Failure> {
        let params = sys::ucp_am_handler_param_t {
            field_mask: u64::from(
                sys::UCP_AM_HANDLER_PARAM_FIELD_ID
                    | sys::UCP_AM_HANDLER_PARAM_FIELD_FLAGS
                    | sys::UCP_AM_HANDLER_PARAM_FIELD_CB
                    | sys::UCP_AM_HANDLER_PARAM_FIELD_ARG,
            ),
            id: NOTES[NOTE] as u32,
            flags: sys::UCP_AM_FLAG_WHOLE_MSG,
            cb: Some(on_note::<NOTE>),
            arg: ptr::from_ref(&self.signals).cast_mut().cast(),
        };
        // SAFETY: the `Rc` keeps the signals in place for as long as the worker is open.
        Failure::check(unsafe { self.ucp.ucp_worker_set_am_recv_handler(self.handle, &params) })
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        // UCX complains of every message and request that is left, which is no fault here.
        self.ucp.hushing("", || {
            // SAFETY: endpoints own their worker, so none is left, and the requests that UCX
            // may still end are freed only after this.
            unsafe { self.ucp.ucp_worker_destroy(self.handle) }
        });
    }
}

unsafe extern "C" fn on_note<const NOTE: usize>(
    signals: *mut c_void,
    _header: *const c_void,
    _header_len: usize,
    data: *mut c_void,
    len: usize,
    _facts: *const sys::ucp_am_recv_param_t,
) -> sys::ucs_status_t {
    // SAFETY: `listen` passed the signals. Notes are sent eagerly, so `data` is the payload.
    let (signals, bytes) = unsafe {
        (&*signals.cast::<RefCell<Vec<Signal>>>(), slice::from_raw_parts(data.cast(), len))
    };
    signals.borrow_mut().extend(Card::parse(bytes).map(|card| Signal::Note(NOTES[NOTE], card)));
    sys::UCS_OK
}
