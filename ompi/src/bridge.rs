//! The types and the C functions of `ompi/c/bridge.h`.

use std::ffi::{c_char, c_void};

use tagweave_common::{PeerId, Rank, Tag};

/// `MPI_ANY_SOURCE` and `MPI_ANY_TAG`.
pub(crate) const ANY: i32 = -1;

/// A C structure that only the bridge looks into.
pub(crate) type Opaque = *mut c_void;

#[repr(C)]
pub(crate) struct Job {
    pub(crate) me: PeerId,
    pub(crate) size: u32,
    pub(crate) local_size: u32,
    pub(crate) local_rank: u32,
    pub(crate) fault_tolerant: bool,
    pub(crate) verbose: bool,
}

#[repr(C)]
pub(crate) struct Limits {
    pub(crate) communicators: u32,
    pub(crate) max_tag: i32,
    pub(crate) extended_cids: bool,
    pub(crate) inject: usize,
}

#[repr(C)]
pub(crate) struct Group {
    pub(crate) handle: Opaque,
    pub(crate) size: u32,
}

#[repr(C)]
pub(crate) struct Communicator {
    pub(crate) index: u32,
    pub(crate) rank: u32,
    pub(crate) local: Group,
    pub(crate) remote: Group,
    pub(crate) extended_cid: [u64; 2],
    pub(crate) has_global_index: bool,
}

#[repr(C)]
pub(crate) struct Address {
    pub(crate) comm: u32,
    pub(crate) rank: i32,
    pub(crate) tag: i32,
}

#[derive(Clone, Copy, PartialEq)]
#[repr(C)]
#[expect(dead_code, reason = "C makes the values")]
pub(crate) enum Mode {
    Standard,
    Synchronous,
    Buffered,
    Receive,
}

/// Whoever passes one keeps its memory and its cursor in place until the operation has ended.
#[repr(C)]
pub(crate) struct Transfer {
    pub(crate) address: Address,
    pub(crate) mode: Mode,
    pub(crate) base: *mut u8,
    pub(crate) len: usize,
    pub(crate) cursor: *mut crate::cursor::Cursor,
}

/// Lies in a request, which another thread may complete and free once the lock is released.
#[repr(C)]
pub(crate) struct Ticket {
    pub(crate) operation: u32,
}

#[derive(Clone, Copy, PartialEq)]
#[repr(C)]
pub(crate) enum Verdict {
    Done,
    Pending,
    Truncated,
    Cancelled,
    Lost,
    Revoked,
    NoBuffer,
    BadArgument,
    Failed,
}

#[repr(C)]
pub(crate) struct Outcome {
    pub(crate) verdict: Verdict,
    pub(crate) source: i32,
    pub(crate) tag: i32,
    pub(crate) lost: PeerId,
    pub(crate) len: usize,
}

impl Outcome {
    #[inline(always)]
    pub(crate) fn succeed(&mut self, source: Rank, tag: Tag, len: usize) {
        (self.verdict, self.source, self.tag, self.len) =
            (Verdict::Done, source.0 as i32, tag.0, len);
    }

    /// An outcome that has no message to describe.
    #[inline]
    pub(crate) fn bare(verdict: Verdict) -> Self {
        Self { verdict, source: ANY, tag: ANY, lost: PeerId::default(), len: 0 }
    }
}

unsafe extern "C" {
    pub(crate) fn free(memory: *mut c_void);

    pub(crate) fn bridge_declare_parameter(
        name: *const c_char,
        preset: *const c_char,
        help: *const c_char,
    );
    pub(crate) fn bridge_parameter(name: *const c_char) -> *mut c_char;
    pub(crate) fn bridge_publish(key: *const c_char, bytes: *const u8, len: usize) -> bool;
    pub(crate) fn bridge_fetch(peer: PeerId, key: *const c_char, len: &mut usize) -> *mut u8;
    pub(crate) safe fn bridge_is_on_this_node(peer: PeerId) -> bool;
    pub(crate) fn bridge_member(group: Opaque, rank: u32) -> PeerId;
    pub(crate) safe fn bridge_has_unacknowledged_failure(comm: u32) -> bool;
    pub(crate) safe fn bridge_report_failure(peer: PeerId);
    pub(crate) safe fn bridge_abort() -> !;
    pub(crate) safe fn bridge_progress_others(may_yield: bool) -> bool;

    pub(crate) fn bridge_succeed(ticket: *mut Ticket, source: i32, tag: i32, len: usize);
    pub(crate) fn bridge_try_succeed(
        ticket: *mut Ticket,
        source: i32,
        tag: i32,
        len: usize,
    ) -> bool;
    pub(crate) fn bridge_fail(ticket: *mut Ticket, outcome: &Outcome);
    pub(crate) safe fn bridge_buffer_take(len: usize) -> *mut u8;
    pub(crate) fn bridge_buffer_return(buffer: *mut u8);
    pub(crate) fn bridge_seek(convertor: Opaque, offset: usize) -> usize;
    pub(crate) fn bridge_pack(convertor: Opaque, piece: *mut u8, len: usize) -> usize;
    pub(crate) fn bridge_next_block(convertor: Opaque, len: &mut usize) -> *mut u8;
    pub(crate) fn bridge_unpack(convertor: Opaque, piece: *const u8, len: usize);
}
