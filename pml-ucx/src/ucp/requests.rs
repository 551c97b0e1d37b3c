//! The memory of UCX's requests, which we own so that no operation allocates, and the callbacks
//! that turn their ends into completions.

use std::alloc::{self, Layout};
use std::cell::{Cell, RefCell};
use std::ffi::c_void;
use std::ptr::{self, NonNull};

use tagweave_common::{
    Completion, Envelope, Fault, Handle, MatchBits, PeerId, SendBuffer, Status, Token,
    prefetch_to_write,
};
use tagweave_ucx_sys as sys;

use super::datatype::Scattered;
use super::library::Failure;
use crate::LAYOUT;

const SLOTS_PER_CHUNK: usize = 64;
const CACHE_LINE: usize = 64;
/// The lines that a receive touches: UCX's part of a request, and the start of ours.
const WARM_LINES: usize = 5;
/// The length in a receive's [`sys::ucp_tag_recv_info_t`] until a message matches it.
const UNMATCHED: usize = usize::MAX;

/// A pool of requests. It must not move once one has been used.
pub struct Requests {
    /// The bytes in front of each slot, which are UCX's.
    prefix: usize,
    chunks: RefCell<Vec<NonNull<u8>>>,
    free: Cell<*const Slot>,
    /// Where UCX notes the message that a receive matched, counted from the slot.
    info_offset: Cell<isize>,
    /// How far in front of the slot UCX keeps a request's status, if that has been confirmed.
    status_offset: Cell<Option<usize>>,
    request_size: usize,
    pub finished: RefCell<Vec<Completion>>,
}

/// Our part of a request. Its address is what UCX calls the request.
#[repr(C)]
pub struct Slot {
    pool: *const Requests,
    next_free: Cell<*const Slot>,
    index: u32,
    pub stage: Cell<Stage>,
    pub token: Cell<Token>,
    pub peer: Cell<Option<PeerId>>,
    pub capacity: Cell<usize>,
    /// How a receive ended while it was [`Stage::Starting`], or how it is to end if withdrawn.
    pub outcome: Cell<Result<Status, Fault>>,
    pub scattered: Cell<Scattered>,
    /// Stands in for UCX's own note until [`Requests::info_offset`] is known.
    spare_info: Cell<sys::ucp_tag_recv_info_t>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    Idle,
    /// Inside the call that starts a receive.
    Starting,
    Sending,
    Receiving,
    /// A receive that is being cancelled.
    Withdrawing,
    /// Reported as failed, though UCX has not let go of it.
    Abandoned,
}

/// An operation that is under way.
#[derive(Clone, Copy, Debug)]
pub struct Transfer {
    pub handle: Handle,
    pub token: Token,
    /// The other end, if it is known.
    pub peer: Option<PeerId>,
    pub message: Message,
}

/// The message of a [`Transfer`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Message {
    Outgoing,
    /// None has matched the receive yet.
    Awaited,
    Arriving(Envelope),
}

impl Requests {
    pub fn new(request_size: usize) -> Self {
        Self {
            prefix: request_size.next_multiple_of(align_of::<Slot>()),
            chunks: RefCell::default(),
            free: Cell::new(ptr::null()),
            info_offset: Cell::new(std::mem::offset_of!(Slot, spare_info) as isize),
            status_offset: Cell::new(None),
            request_size,
            finished: Vec::with_capacity(SLOTS_PER_CHUNK).into(),
        }
    }

    #[inline]
    pub fn take(&self) -> &Slot {
        if self.free.get().is_null() {
            self.grow();
        }
        // SAFETY: the list holds slots of chunks, which live as long as the pool.
        let slot = unsafe { &*self.free.get() };
        self.free.set(slot.next_free.get());
        slot
    }

    #[inline]
    pub fn release(&self, slot: &Slot) {
        slot.stage.set(Stage::Idle);
        slot.next_free.set(self.free.replace(slot));
    }

    pub fn get(&self, Handle(index): Handle) -> Option<&Slot> {
        let index = index as usize;
        let chunk = *self.chunks.borrow().get(index / SLOTS_PER_CHUNK)?;
        // SAFETY: `grow` wrote every slot of the chunk.
        Some(unsafe { &*self.slot_in(chunk, index % SLOTS_PER_CHUNK) })
    }

    /// Every operation that has not been reported as ended.
    pub fn transfers(&self) -> impl Iterator<Item = Transfer> {
        (0..).map_while(|index| self.get(Handle(index))).filter_map(|slot| self.transfer(slot))
    }

    pub fn transfer(&self, slot: &Slot) -> Option<Transfer> {
        let message = match slot.stage.get() {
            Stage::Sending => Message::Outgoing,
            // SAFETY: `info` is inside the request, and no call into UCX is running.
            Stage::Receiving | Stage::Withdrawing => match unsafe { self.info(slot).read() } {
                sys::ucp_tag_recv_info_t { length: UNMATCHED, .. } => Message::Awaited,
                info => Message::Arriving(LAYOUT.decode(MatchBits(info.sender_tag))),
            },
            _ => return None,
        };
        let (token, peer) = (slot.token.get(), slot.peer.get());
        Some(Transfer { handle: slot.handle(), token, peer, message })
    }

    /// Starts to fetch the request that will be taken next. Where many are in use, it is cold.
    #[inline(always)]
    pub fn warm_next(&self) {
        let last = self.free.get().cast::<u8>().wrapping_add(CACHE_LINE / 2);
        (0..WARM_LINES).for_each(|line| prefetch_to_write(last.wrapping_sub(line * CACHE_LINE)));
    }

    /// Marks a receive that is about to start as matched by nothing.
    #[inline]
    pub fn clear_info(&self, slot: &Slot) {
        // SAFETY: `info` is inside the request, which UCX does not hold now.
        unsafe { (*self.info(slot)).length = UNMATCHED }
    }

    /// Learns where in its request UCX keeps the `info` that it passed to a receive's callback.
    ///
    /// UCX fills that in at the match but shows it only at the end. A receive whose sender dies
    /// between two fragments has no end, and this is the only way to tell it from the others.
    pub fn locate_info(&self, slot: &Slot, info: *const sys::ucp_tag_recv_info_t) {
        let offset = info.addr().wrapping_sub(ptr::from_ref(slot).addr()) as isize;
        let last = -(size_of::<sys::ucp_tag_recv_info_t>() as isize);
        if (-(self.prefix as isize)..=last).contains(&offset) {
            self.info_offset.set(offset);
        }
    }

    /// Confirms, on a receive that has just been cancelled, that a request begins with its status.
    pub fn locate_status(&self, cancelled: Handle) {
        let Some(slot) = self.get(cancelled) else { return };
        // SAFETY: the byte is inside the request, which UCX does not hold now.
        let first = unsafe { Self::status(slot, self.request_size).read() };
        self.status_offset.set((first == sys::UCS_ERR_CANCELED).then_some(self.request_size));
    }

    /// Has UCX drop the fragments that are yet to come for a matched receive, as it does after a
    /// truncation. No call does that. Returns whether this UCX is one that it can be done to.
    pub fn spoil(&self, slot: &Slot) -> bool {
        let Some(offset) = self.status_offset.get() else { return false };
        // SAFETY: it is the request's status, and no call into UCX is running.
        unsafe { Self::status(slot, offset).write(sys::UCS_ERR_CANCELED) };
        true
    }

    fn status(slot: &Slot, offset: usize) -> *mut sys::ucs_status_t {
        ptr::with_exposed_provenance_mut(ptr::from_ref(slot).addr() - offset)
    }

    #[inline]
    fn info(&self, slot: &Slot) -> *mut sys::ucp_tag_recv_info_t {
        let address = ptr::from_ref(slot).addr().wrapping_add_signed(self.info_offset.get());
        ptr::with_exposed_provenance_mut(address)
    }

    #[inline(always)]
    fn has_room_to_finish(&self) -> bool {
        self.finished.try_borrow_mut().is_ok_and(|finished| finished.len() != finished.capacity())
    }

    /// Reports the end of an operation, unless that has been done, and frees its request.
    #[inline(always)]
    fn finish(&self, slot: &Slot, result: Result<Status, Fault>) {
        match slot.stage.get() {
            Stage::Starting => slot.outcome.set(result),
            Stage::Abandoned => {}
            _ => self.finished.borrow_mut().push(Completion { token: slot.token.get(), result }),
        }
        self.release(slot);
    }

    #[cold]
    fn grow(&self) {
        let layout = self.chunk_layout();
        // SAFETY: the layout is not empty.
        let chunk = NonNull::new(unsafe { alloc::alloc_zeroed(layout) })
            .unwrap_or_else(|| alloc::handle_alloc_error(layout));
        chunk.expose_provenance();
        let mut chunks = self.chunks.borrow_mut();
        for position in (0..SLOTS_PER_CHUNK).rev() {
            let place = self.slot_in(chunk, position);
            let slot = Slot {
                pool: self,
                index: (chunks.len() * SLOTS_PER_CHUNK + position) as u32,
                stage: Cell::new(Stage::Idle),
                token: Cell::new(Token(0)),
                peer: Cell::new(None),
                capacity: Cell::new(0),
                next_free: Cell::new(self.free.replace(place)),
                outcome: Cell::new(Ok(Status::default())),
                scattered: Cell::new(Scattered::Source(SendBuffer::EMPTY)),
                spare_info: Cell::default(),
            };
            // SAFETY: the place is inside the chunk, and aligned since the prefix and stride are.
            unsafe { place.write(slot) };
        }
        chunks.push(chunk);
    }

    fn slot_in(&self, chunk: NonNull<u8>, position: usize) -> *mut Slot {
        chunk.as_ptr().wrapping_add(position * self.stride() + self.prefix).cast()
    }

    fn stride(&self) -> usize {
        (self.prefix + size_of::<Slot>()).next_multiple_of(CACHE_LINE)
    }

    fn chunk_layout(&self) -> Layout {
        Layout::from_size_align(self.stride() * SLOTS_PER_CHUNK, CACHE_LINE)
            .expect("a request is a few hundred bytes")
    }
}

impl Drop for Requests {
    fn drop(&mut self) {
        for chunk in self.chunks.take() {
            // SAFETY: it came from `grow`, and the worker that used it has ended.
            unsafe { alloc::dealloc(chunk.as_ptr(), self.chunk_layout()) }
        }
    }
}

impl Slot {
    /// # Safety
    /// `request` is a slot of a pool that is alive.
    #[inline(always)]
    unsafe fn with_pool<'a>(request: *mut c_void) -> (&'a Self, &'a Requests) {
        // SAFETY: as the caller promises, and a pool does not move.
        unsafe {
            let slot = &*request.cast::<Self>();
            (slot, &*slot.pool)
        }
    }

    /// How a receive ended while it was [`Stage::Starting`].
    #[inline(always)]
    pub fn ending(&self) -> Result<Status, Fault> {
        // SAFETY: nothing sets the cell during this call.
        match unsafe { &*self.outcome.as_ptr() } {
            Ok(status) => Ok(status.by_fields()),
            Err(fault) => Err(*fault),
        }
    }

    #[inline]
    pub fn handle(&self) -> Handle {
        Handle(self.index.into())
    }

    #[inline]
    pub fn as_request(&self) -> *mut c_void {
        ptr::from_ref(self).cast_mut().cast()
    }
}

/// What a failure means to an operation with `peer`.
#[cold]
pub fn fault(failure: Failure, peer: Option<PeerId>) -> Fault {
    match peer {
        Some(peer) if failure.ends_endpoint() => Fault::PeerLost(peer),
        _ => Fault::Transport(failure.text()),
    }
}

#[inline]
pub fn status_of(info: &sys::ucp_tag_recv_info_t) -> Status {
    let Envelope { source, tag, .. } = LAYOUT.decode(MatchBits(info.sender_tag));
    Status { source, tag, len: info.length }
}

/// # Safety
/// As for [`Slot::with_pool`].
pub unsafe extern "C" fn on_sent(request: *mut c_void, status: sys::ucs_status_t, _: *mut c_void) {
    // SAFETY: as the caller promises.
    let (slot, pool) = unsafe { Slot::with_pool(request) };
    let result = Failure::check(status).map_err(|failure| fault(failure, slot.peer.get()));
    pool.finish(slot, result.map(|()| Status::default()));
}

/// # Safety
/// As for [`on_sent`], and `info` is readable if a message has matched.
pub unsafe extern "C" fn on_received(
    request: *mut c_void,
    status: sys::ucs_status_t,
    info: *const sys::ucp_tag_recv_info_t,
    _: *mut c_void,
) {
    // SAFETY: as the caller promises.
    let (slot, pool) = unsafe { Slot::with_pool(request) };
    // With room for the completion there is no call here, and so no register to save.
    if status == sys::UCS_OK && pool.has_room_to_finish() {
        // SAFETY: a message has matched.
        return pool.finish(slot, Ok(status_of(unsafe { &*info })));
    }
    // SAFETY: as the caller promises.
    unsafe { on_any_receive(slot, status, info, pool) }
}

/// # Safety
/// As for [`on_received`].
#[cold]
#[inline(never)]
unsafe extern "C" fn on_any_receive(
    slot: &Slot,
    status: sys::ucs_status_t,
    info: *const sys::ucp_tag_recv_info_t,
    pool: &Requests,
) {
    // SAFETY: it is called only once a message has matched.
    let received = || status_of(unsafe { &*info });
    let result = match status {
        sys::UCS_OK => Ok(received()),
        // A card that matches in hardware may report less than was sent.
        sys::UCS_ERR_MESSAGE_TRUNCATED => {
            Ok(Status { len: received().len.max(slot.capacity.get() + 1), ..received() })
        }
        sys::UCS_ERR_CANCELED if slot.stage.get() == Stage::Withdrawing => {
            pool.locate_info(slot, info);
            slot.outcome.get()
        }
        _ if slot.peer.get().is_none() && Failure(status).ends_endpoint() => {
            Err(Fault::SenderLost(received().source))
        }
        _ => Err(fault(Failure(status), slot.peer.get())),
    };
    pool.finish(slot, result);
}
