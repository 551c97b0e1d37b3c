//! Sends and receives. A blocking one, and a send that is over at once, has no request.

use std::{ptr, slice};

use tagweave_common::{Error, Rank, Result, SendBuffer, SendMode, Status, Tag};
use tagweave_pml::{Claimed, Core, OpId, Outgoing, Started};

use crate::bridge::{
    Mode, Opaque, Outcome, Transfer, Verdict, bridge_buffer_return, bridge_buffer_take,
    bridge_complete,
};
use crate::layer::{Layer, layer};

/// Who hears of an operation's end. It travels as a cookie, whose lowest bit tells the two apart.
#[derive(Clone, Copy)]
pub(crate) enum Waiting {
    Request(Opaque),
    /// A buffered send's share of the attached buffer.
    Copy(*mut u8),
}

#[unsafe(no_mangle)]
extern "C" fn tagweave_send(transfer: &Transfer, outcome: &mut Outcome) {
    let layer = layer();
    if transfer.mode == Mode::Buffered {
        return *outcome = layer.send_buffered(transfer);
    }
    let started = layer.pml.lock().send(layer.outgoing(transfer, true));
    *outcome = layer.judge(match started {
        Ok(Started::Done(status)) => Ok(status),
        Ok(Started::Pending(id)) => layer.wait(|core| core.take(id)),
        Err(why) => Err(why),
    });
    layer.insist(outcome);
}

#[unsafe(no_mangle)]
extern "C" fn tagweave_receive(
    transfer: &Transfer,
    claimed: Option<Box<Claimed>>,
    outcome: &mut Outcome,
) {
    let layer = layer();
    let started = layer.begin_receive(&mut layer.pml.lock(), transfer, claimed);
    let result = match started {
        Ok(Started::Done(status)) => Ok(status),
        Ok(Started::Pending(id)) => layer.wait(|core| {
            if layer.forbids_waiting(transfer.address) {
                core.cancel(id);
            }
            core.take(id)
        }),
        Err(why) => Err(why),
    };
    *outcome = match result {
        Err(Error::Cancelled) => return *outcome = Outcome::some_member_lost(),
        result => layer.judge(result),
    };
    layer.insist(outcome);
}

#[unsafe(no_mangle)]
extern "C" fn tagweave_start_send(transfer: &Transfer, operation: &mut u32, outcome: &mut Outcome) {
    let layer = layer();
    if transfer.mode == Mode::Buffered {
        return *outcome = layer.send_buffered(transfer);
    }
    let started = layer.pml.lock().send(layer.outgoing(transfer, false));
    if let Ok(Started::Pending(id)) = started {
        *operation = id.0;
    }
    *outcome = layer.judge_start(started);
}

#[unsafe(no_mangle)]
extern "C" fn tagweave_adopt_send(operation: u32, request: Opaque) {
    layer().pml.lock().notify(OpId(operation), Waiting::Request(request).cookie());
}

/// `operation` lies in the request, which another thread may complete once the lock is released.
#[unsafe(no_mangle)]
unsafe extern "C" fn tagweave_start_receive(
    transfer: *const Transfer,
    claimed: Option<Box<Claimed>>,
    request: Opaque,
    operation: *mut u32,
    outcome: &mut Outcome,
) {
    let layer = layer();
    let mut core = layer.pml.lock();
    // SAFETY: the request, which holds the transfer, cannot complete while the lock is held.
    let started = layer.begin_receive(&mut core, unsafe { &*transfer }, claimed);
    if let Ok(Started::Pending(id)) = started {
        // SAFETY: as above.
        unsafe { operation.write(id.0) };
        core.notify(id, Waiting::Request(request).cookie());
    }
    drop(core);
    *outcome = layer.judge_start(started);
}

#[unsafe(no_mangle)]
extern "C" fn tagweave_cancel(operation: u32, request: Opaque) {
    let mut core = layer().pml.lock();
    // Another thread may have ended the operation, and a new one may have its id.
    if core.has_cookie(OpId(operation), Waiting::Request(request).cookie()) {
        core.cancel(OpId(operation));
    }
}

/// Waits for the sends whose requests the program has freed.
#[unsafe(no_mangle)]
extern "C" fn tagweave_finish_sends() {
    layer().wait(|core| (!core.has_pending_sends()).then_some(()));
}

impl Layer {
    #[inline(always)]
    fn outgoing(&self, transfer: &Transfer, awaited: bool) -> Outgoing {
        let synchronous = transfer.mode == Mode::Synchronous;
        Outgoing {
            cid: self.cid(transfer.address),
            to: Rank(transfer.address.rank as u32),
            tag: Tag(transfer.address.tag),
            buffer: transfer.send_buffer(),
            mode: if synchronous { SendMode::Synchronous } else { SendMode::Standard },
            awaited,
        }
    }

    #[inline(always)]
    fn begin_receive(
        &self,
        core: &mut Core,
        transfer: &Transfer,
        claimed: Option<Box<Claimed>>,
    ) -> Result<Started> {
        match claimed {
            Some(message) => core.receive_claimed(*message, transfer.receive_buffer()),
            None => core.receive(self.incoming(transfer.address), transfer.receive_buffer()),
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
        // SAFETY: the `len` bytes at `copy` are ours until `finish` returns them.
        let buffer = unsafe {
            transfer.send_buffer().read(0, slice::from_raw_parts_mut(copy, len));
            SendBuffer::contiguous(copy, len)
        };
        let mut core = self.pml.lock();
        let result = match core.send(Outgoing { buffer, ..self.outgoing(transfer, true) }) {
            Ok(Started::Pending(id)) => {
                core.notify(id, Waiting::Copy(copy).cookie());
                return Outcome::bare(Verdict::Done);
            }
            started => started.map(|_| Status::default()),
        };
        drop(core);
        self.finish(Waiting::Copy(copy), result)
    }

    /// Passes on the end of an operation. Callbacks call back in, so the lock must not be held.
    #[inline(always)]
    pub(crate) fn finish(&self, waiting: Waiting, result: Result<Status>) -> Outcome {
        let outcome = self.judge(result);
        match waiting {
            // SAFETY: a request lasts until it has been completed.
            Waiting::Request(request) => unsafe { bridge_complete(request, &outcome) },
            Waiting::Copy(copy) => {
                // SAFETY: the send that read the copy has ended.
                unsafe { bridge_buffer_return(copy) };
                self.insist(&outcome);
            }
        }
        outcome
    }

    #[inline(always)]
    fn judge_start(&self, started: Result<Started>) -> Outcome {
        match started {
            Ok(Started::Pending(_)) => Outcome::bare(Verdict::Pending),
            Ok(Started::Done(status)) => self.judge(Ok(status)),
            Err(why) => self.judge(Err(why)),
        }
    }
}

impl Waiting {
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
