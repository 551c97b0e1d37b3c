//! The generic datatype through which UCX packs and unpacks a buffer that is not contiguous.

use std::ffi::c_void;
use std::{ptr, slice};

use tagweave_common::{RecvBuffer, SendBuffer};
use tagweave_ucx_sys as sys;

use super::library::{Failure, Library};

/// What an operation with the [`Datatype`] passes as its buffer. It is UCX's state as well.
#[derive(Clone, Copy)]
pub enum Scattered {
    Source(SendBuffer),
    Target(RecvBuffer),
}

pub struct Datatype {
    ucp: &'static Library,
    pub handle: sys::ucp_datatype_t,
}

impl Datatype {
    pub fn new(ucp: &'static Library) -> Result<Self, Failure> {
        let operations = sys::ucp_generic_dt_ops_t {
            start_pack: Some(start_pack),
            start_unpack: Some(start_unpack),
            packed_size: Some(packed_size),
            pack: Some(pack),
            unpack: Some(unpack),
            finish: Some(finish),
        };
        let mut handle = 0;
        // SAFETY: UCX copies the table.
        let status =
            unsafe { ucp.ucp_dt_create_generic(&operations, ptr::null_mut(), &mut handle) };
        Failure::check(status).map(|()| Self { ucp, handle })
    }
}

impl Drop for Datatype {
    fn drop(&mut self) {
        // SAFETY: the worker that owns it has ended, and its operations with it.
        unsafe { self.ucp.ucp_dt_destroy(self.handle) }
    }
}

extern "C" fn start_pack(_: *mut c_void, buffer: *const c_void, _count: usize) -> *mut c_void {
    buffer.cast_mut()
}

extern "C" fn start_unpack(_: *mut c_void, buffer: *mut c_void, _count: usize) -> *mut c_void {
    buffer
}

extern "C" fn finish(_state: *mut c_void) {}

unsafe extern "C" fn packed_size(state: *mut c_void) -> usize {
    // SAFETY: the state is the `Scattered` of an operation under way.
    match unsafe { *state.cast::<Scattered>() } {
        Scattered::Source(buffer) => buffer.len(),
        Scattered::Target(buffer) => buffer.capacity(),
    }
}

unsafe extern "C" fn pack(
    state: *mut c_void,
    offset: usize,
    to: *mut c_void,
    room: usize,
) -> usize {
    // SAFETY: the state is the `Scattered` of an operation under way.
    let Scattered::Source(buffer) = (unsafe { *state.cast::<Scattered>() }) else { return 0 };
    let len = room.min(buffer.len().saturating_sub(offset));
    if len > 0 {
        // SAFETY: UCX lends `room` bytes.
        buffer.read(offset, unsafe { slice::from_raw_parts_mut(to.cast(), len) });
    }
    len
}

unsafe extern "C" fn unpack(
    state: *mut c_void,
    offset: usize,
    from: *const c_void,
    len: usize,
) -> sys::ucs_status_t {
    // SAFETY: the state is the `Scattered` of an operation under way, and UCX lends `len` bytes.
    unsafe {
        if let (Scattered::Target(mut buffer), 1..) = (*state.cast::<Scattered>(), len) {
            buffer.write(offset, slice::from_raw_parts(from.cast(), len));
        }
    }
    sys::UCS_OK
}
