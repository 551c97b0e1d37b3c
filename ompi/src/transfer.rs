//! Sends and receives. A blocking one, and a send that is over at once, has no request.
//!
//! Results are taken apart where they arise and never moved whole. A wide load of what was stored
//! field by field waits for all earlier stores, and after a send those include a remote cache line.

use std::{ptr, slice};

use tagweave_common::{Error, LocalCid, Rank, RecvBuffer, SendBuffer, SendMode, Status, Tag};
use tagweave_pml::{Attempt, Claimed, Core, Incoming, OpId, Outgoing, Started};

use crate::bridge::{
    Address, Mode, Outcome, Ticket, Transfer, Verdict, bridge_buffer_return, bridge_buffer_take,
    bridge_fail, bridge_succeed, bridge_try_succeed,
};
use crate::layer::{Layer, layer};

/// Who hears of an operation's end. It travels as a cookie, whose lowest bit tells the two apart.
#[derive(Clone, Copy)]
pub(crate) enum Waiting {
    Request(*mut Ticket),
    /// A buffered send's share of the attached buffer.
    Copy(*mut u8),
}

/// Completes a request under the lock, if that calls nothing back.
#[inline(always)]
pub(crate) fn courier(cookie: usize, Status { source, tag, len }: Status) -> bool {
    match Waiting::from_cookie(cookie) {
        // SAFETY: a request lasts until it has been completed.
        Waiting::Request(request) => unsafe {
            bridge_try_succeed(request, source.0 as i32, tag.0, len)
        },
        Waiting::Copy(_) => false,
    }
}

/// Returns whether it succeeded. Only if not is there an outcome.
#[unsafe(no_mangle)]
extern "C" fn tagweave_send(transfer: &Transfer, outcome: &mut Outcome) -> bool {
    let (layer, mut operation) = (layer(), 0);
    layer.begin_send(transfer, true, &mut operation, outcome)
        || layer.finish_send(OpId(operation), outcome)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn tagweave_inject(
    base: *const u8,
    len: usize,
    comm: u32,
    rank: u32,
    tag: i32,
) -> bool {
    // SAFETY: the bytes are the caller's for as long as this call lasts.
    let buffer = unsafe { SendBuffer::contiguous(base, len) };
    let bytes = buffer.as_slice().unwrap_or_default();
    layer().pml.lock().inject(LocalCid(comm), Rank(rank), Tag(tag), bytes)
}

#[unsafe(no_mangle)]
extern "C" fn tagweave_receive(
    transfer: &Transfer,
    claimed: Option<Box<Claimed>>,
    outcome: &mut Outcome,
) {
    let (layer, buffer) = (layer(), transfer.receive_buffer());
    let started = match claimed {
        Some(message) => layer.pml.lock().receive_claimed(*message, buffer),
        None => {
            layer.pml.lock().receive(layer.incoming(&transfer.address), buffer, layer.patience())
        }
    };
    layer.await_receive(started, Some(&transfer.address), outcome);
}

#[unsafe(no_mangle)]
unsafe extern "C" fn tagweave_receive_usual(
    base: *mut u8,
    len: usize,
    comm: u32,
    rank: u32,
    tag: i32,
    outcome: &mut Outcome,
) {
    // SAFETY: the bytes are the caller's for as long as this call lasts.
    let (layer, buffer) = (layer(), unsafe { RecvBuffer::contiguous(base, len) });
    let incoming = exactly(comm, rank, tag);
    let started = layer.pml.lock().receive(incoming, buffer, layer.patience());
    layer.await_receive(started, None, outcome);
}

/// Returns whether it has succeeded already. Only if not is there an outcome.
#[unsafe(no_mangle)]
extern "C" fn tagweave_start_send(
    transfer: &Transfer,
    operation: &mut u32,
    outcome: &mut Outcome,
) -> bool {
    layer().begin_send(transfer, false, operation, outcome)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn tagweave_adopt_send(ticket: *mut Ticket) {
    // SAFETY: nothing can complete the request before this call has told the layer of it.
    let id = OpId(unsafe { (*ticket).operation });
    layer().pml.lock().notify(id, Waiting::Request(ticket).cookie());
}

#[unsafe(no_mangle)]
unsafe extern "C" fn tagweave_start_receive(
    transfer: *const Transfer,
    claimed: Option<Box<Claimed>>,
    ticket: *mut Ticket,
) {
    let layer = layer();
    // SAFETY: the transfer is the caller's, or lies in a request that has not started yet.
    let (incoming, buffer) =
        unsafe { (layer.incoming(&(*transfer).address), (*transfer).receive_buffer()) };
    layer.start_receive(ticket, |core, cookie| {
        let Some(message) = claimed else {
            return core.receive_and_notify(incoming, buffer, cookie);
        };
        core.receive_claimed(*message, buffer).inspect(|started| {
            if let Started::Pending(id) = *started {
                core.notify(id, cookie);
            }
        })
    });
}

#[unsafe(no_mangle)]
unsafe extern "C" fn tagweave_start_usual_receive(
    base: *mut u8,
    len: usize,
    comm: u32,
    rank: u32,
    tag: i32,
    ticket: *mut Ticket,
) {
    // SAFETY: the bridge keeps the memory until the operation has ended.
    let buffer = unsafe { RecvBuffer::contiguous(base, len) };
    layer().start_receive(
        ticket,
        #[inline(always)]
        |core, cookie| core.receive_and_notify(exactly(comm, rank, tag), buffer, cookie),
    );
}

#[unsafe(no_mangle)]
unsafe extern "C" fn tagweave_cancel(ticket: *mut Ticket) {
    let mut core = layer().pml.lock();
    // SAFETY: the program's handle keeps the request.
    let id = OpId(unsafe { (*ticket).operation });
    // Another thread may have ended the operation, and a new one may have its id.
    if core.has_cookie(id, Waiting::Request(ticket).cookie()) {
        core.cancel(id);
    }
}

#[inline(always)]
fn exactly(comm: u32, rank: u32, tag: i32) -> Incoming {
    Incoming { cid: LocalCid(comm), from: Some(Rank(rank)), tag: Some(Tag(tag)) }
}

/// Waits for the sends whose requests the program has freed.
#[unsafe(no_mangle)]
extern "C" fn tagweave_finish_sends() {
    layer().wait(|core| (!core.has_pending_sends()).then_some(()));
}

impl Layer {
    #[inline(always)]
    fn begin_send(
        &self,
        transfer: &Transfer,
        awaited: bool,
        operation: &mut u32,
        outcome: &mut Outcome,
    ) -> bool {
        if transfer.mode == Mode::Buffered {
            *outcome = self.send_buffered(transfer);
            return outcome.verdict == Verdict::Done;
        }
        let outgoing = self.outgoing(transfer, awaited);
        let started = self.pml.lock().send(outgoing);
        match started {
            Ok(Started::Done(_)) => return true,
            Ok(Started::Pending(id)) => (*operation, outcome.verdict) = (id.0, Verdict::Pending),
            Err(why) => *outcome = self.judge_error(why),
        }
        false
    }

    #[inline(never)]
    fn finish_send(&self, id: OpId, outcome: &mut Outcome) -> bool {
        if outcome.verdict == Verdict::Pending {
            self.await_outcome(id, |_| (), outcome);
        }
        self.insist(outcome);
        outcome.verdict == Verdict::Done
    }

    /// Only fault tolerance needs the `address`.
    #[inline(always)]
    fn await_receive(&self, started: Attempt, address: Option<&Address>, outcome: &mut Outcome) {
        match started {
            Ok(Started::Done(Status { source, tag, len })) => outcome.succeed(source, tag, len),
            Ok(Started::Pending(id)) => self.finish_receive(Ok(id), address, outcome),
            Err(why) => self.finish_receive(Err(why), address, outcome),
        }
    }

    #[inline(never)]
    fn finish_receive(
        &self,
        started: Result<OpId, Box<Error>>,
        address: Option<&Address>,
        outcome: &mut Outcome,
    ) {
        match started {
            Ok(id) => {
                let withdraw = |core: &mut Core| {
                    if address.is_some_and(|address| self.forbids_waiting(address)) {
                        core.cancel(id);
                    }
                };
                self.await_outcome(id, withdraw, outcome);
            }
            Err(why) => *outcome = self.judge_error(why),
        }
        self.insist(outcome);
        if outcome.verdict == Verdict::Cancelled {
            *outcome = Outcome::some_member_lost();
        }
    }

    /// Waits for an operation. `meanwhile` runs at each poll.
    #[inline(always)]
    fn await_outcome(&self, id: OpId, meanwhile: impl Fn(&mut Core), outcome: &mut Outcome) {
        let mut error = None;
        self.wait(|core| {
            meanwhile(core);
            match core.take(id)? {
                Ok(Status { source, tag, len }) => outcome.succeed(source, tag, len),
                Err(why) => error = Some(why),
            }
            Some(())
        });
        if let Some(why) = error {
            *outcome = self.judge_error(why);
        }
    }

    #[inline(always)]
    fn outgoing(&self, transfer: &Transfer, awaited: bool) -> Outgoing {
        let synchronous = transfer.mode == Mode::Synchronous;
        Outgoing {
            cid: self.cid(&transfer.address),
            to: Rank(transfer.address.rank as u32),
            tag: Tag(transfer.address.tag),
            buffer: transfer.send_buffer(),
            mode: if synchronous { SendMode::Synchronous } else { SendMode::Standard },
            awaited,
        }
    }

    /// `start` takes the cookie of the request.
    #[inline(always)]
    fn start_receive(&self, ticket: *mut Ticket, start: impl FnOnce(&mut Core, usize) -> Attempt) {
        let (mut core, waiting) = (self.pml.lock(), Waiting::Request(ticket));
        match start(&mut core, waiting.cookie()) {
            // SAFETY: the request cannot complete while the lock is held.
            Ok(Started::Pending(id)) => unsafe { (*ticket).operation = id.0 },
            Ok(Started::Done(Status { source, tag, len })) => {
                drop(core);
                waiting.succeed(source, tag, len);
            }
            Err(why) => {
                drop(core);
                self.fail(waiting, why);
            }
        }
    }

    /// Copies the message into the attached buffer, and sends it from there in the background.
    #[inline(never)]
    fn send_buffered(&self, transfer: &Transfer) -> Outcome {
        let len = transfer.len;
        // A refusal makes progress, which may free what earlier sends hold.
        let mut attempts = (0..2).map(|_| bridge_buffer_take(len.max(1)));
        let Some(copy) = attempts.find(|copy| !copy.is_null()) else {
            return Outcome::bare(Verdict::NoBuffer);
        };
        // SAFETY: the `len` bytes at `copy` are ours until the send has ended.
        let buffer = unsafe {
            transfer.send_buffer().read(0, slice::from_raw_parts_mut(copy, len));
            SendBuffer::contiguous(copy, len)
        };
        let mut core = self.pml.lock();
        let waiting = Waiting::Copy(copy);
        match core.send(Outgoing { buffer, ..self.outgoing(transfer, true) }) {
            Ok(Started::Pending(id)) => core.notify(id, waiting.cookie()),
            Ok(Started::Done(Status { source, tag, len })) => {
                drop(core);
                waiting.succeed(source, tag, len);
            }
            Err(why) => {
                drop(core);
                return self.fail(waiting, why);
            }
        }
        Outcome::bare(Verdict::Done)
    }

    /// Passes on that an operation has failed. The lock must not be held.
    #[cold]
    pub(crate) fn fail(&self, waiting: Waiting, why: Box<Error>) -> Outcome {
        let outcome = self.judge_error(why);
        match waiting {
            // SAFETY: a request lasts until it has been completed.
            Waiting::Request(request) => unsafe { bridge_fail(request, &outcome) },
            Waiting::Copy(copy) => {
                // SAFETY: the send that read the copy has ended.
                unsafe { bridge_buffer_return(copy) };
                self.insist(&outcome);
            }
        }
        outcome
    }
}

impl Waiting {
    /// Passes on that an operation has succeeded. Callbacks call back in, so the lock must not
    /// be held.
    #[inline(always)]
    pub(crate) fn succeed(self, source: Rank, tag: Tag, len: usize) {
        // SAFETY: a request lasts until it has been completed, and a copy until it is returned.
        unsafe {
            match self {
                Self::Request(request) => bridge_succeed(request, source.0 as i32, tag.0, len),
                Self::Copy(copy) => bridge_buffer_return(copy),
            }
        }
    }

    #[inline]
    fn cookie(self) -> usize {
        match self {
            Self::Request(request) => request.expose_provenance(),
            Self::Copy(copy) => copy.expose_provenance() << 1 | 1,
        }
    }

    #[inline]
    pub(crate) fn from_cookie(cookie: usize) -> Self {
        if cookie & 1 == 0 {
            Self::Request(ptr::with_exposed_provenance_mut(cookie))
        } else {
            Self::Copy(ptr::with_exposed_provenance_mut(cookie >> 1))
        }
    }
}
