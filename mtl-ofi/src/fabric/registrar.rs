//! Registers the memory of operations, for providers that ask for `FI_MR_LOCAL`.

use std::collections::HashMap;
use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;

use tagweave_libfabric_sys::{self as sys, fid_domain, fid_ep, fid_mr, iovec};

use super::Errno;
use super::objects::{Handle, Parents};

/// It must be dropped after the endpoint's other owners, which may be using its registrations.
pub(super) struct Registrar {
    domain: Arc<Handle<fid_domain>>,
    /// What registrations are bound to, under `FI_MR_ENDPOINT`. They then keep it open.
    endpoint: Option<Arc<Handle<fid_ep>>>,
    /// Keys must differ where the provider does not choose them.
    next_key: u64,
    /// By address, buffers that are received into again and again.
    lasting: HashMap<usize, Handle<fid_mr>>,
    /// By the keys of their operations, all others. A provider's own cache makes these cheap.
    passing: HashMap<usize, Handle<fid_mr>>,
}

impl Registrar {
    pub fn new(domain: Arc<Handle<fid_domain>>, endpoint: Option<Arc<Handle<fid_ep>>>) -> Self {
        Self { domain, endpoint, next_key: 0, lasting: HashMap::new(), passing: HashMap::new() }
    }

    /// Registers a buffer that outlives the endpoint.
    pub fn keep(&mut self, room: iovec) -> Result<(), Errno> {
        let registration = self.register(room, sys::FI_RECV)?;
        self.lasting.insert(room.iov_base.addr(), registration);
        Ok(())
    }

    /// The descriptor of some memory, which is good until `operation` is released.
    /// `access` is `FI_SEND` or `FI_RECV`, and only the latter needs writable memory.
    #[inline(never)]
    pub fn describe(
        &mut self,
        operation: usize,
        memory: iovec,
        access: u32,
    ) -> Result<*mut c_void, Errno> {
        if memory.iov_len == 0 {
            return Ok(ptr::null_mut());
        }
        let raw = match self.lasting.get(&memory.iov_base.addr()) {
            Some(registration) => registration.raw,
            None => {
                let registration = self.register(memory, access)?;
                self.passing.entry(operation).insert_entry(registration).get().raw
            }
        };
        // SAFETY: the registration is open.
        Ok(unsafe { (*raw).mem_desc })
    }

    /// Ends the registration of an operation that has finished, or was refused.
    #[inline(never)]
    pub fn release(&mut self, operation: usize) {
        self.passing.remove(&operation);
    }

    fn register(&mut self, memory: iovec, access: u32) -> Result<Handle<fid_mr>, Errno> {
        self.next_key += 1;
        let (iovec { iov_base, iov_len }, key, none) = (memory, self.next_key, ptr::null_mut());
        let parents: Parents = Arc::new((self.domain.clone(), self.endpoint.clone()));
        // SAFETY: the domain and the endpoint are open, and the registration keeps them so.
        unsafe {
            let (domain, access) = (self.domain.raw, access.into());
            let registration = Handle::open(
                "registration",
                parents,
                |out| call!(domain, mr => reg(iov_base, iov_len, access, 0, key, 0, out, none)),
            )
            .map_err(|_| Errno::UNREGISTERED)?;
            if let Some(endpoint) = &self.endpoint {
                let this = registration.raw;
                Errno::check(call!(this, fid.ops => bind(endpoint.raw.cast(), 0)))?;
                Errno::check(call!(this, fid.ops => control(sys::FI_ENABLE as _, none)))?;
            }
            Ok(registration)
        }
    }
}

/// No provider that runs without hardware asks for `FI_MR_ENDPOINT`, so these objects play one.
#[cfg(test)]
mod tests {
    use std::cell::RefCell;
    use std::ffi::c_int;

    use sys::fid;

    use super::*;

    thread_local! {
        static CALLS: RefCell<Vec<String>> = const { RefCell::new(Vec::new()) };
    }

    /// An object whose context is the number that its calls are noted under.
    fn object(number: usize) -> fid {
        let (close, bind, control) = (Some(close as _), Some(bind as _), Some(control as _));
        let ops = Box::leak(Box::new(sys::fi_ops { close, bind, control, ..Default::default() }));
        fid { ops, context: ptr::without_provenance_mut(number), ..Default::default() }
    }

    fn note(object: *mut fid, call: &str) -> c_int {
        // SAFETY: the objects are never freed.
        let number = unsafe { (*object).context.addr() };
        CALLS.with_borrow_mut(|calls| calls.push(format!("{call} {number}")));
        0
    }

    extern "C" fn close(object: *mut fid) -> c_int {
        note(object, "close")
    }

    extern "C" fn bind(object: *mut fid, to: *mut fid, _: u64) -> c_int {
        note(object, "bind") + note(to, "to")
    }

    extern "C" fn control(object: *mut fid, command: c_int, _: *mut c_void) -> c_int {
        note(object, if command == sys::FI_ENABLE as c_int { "enable" } else { "control" })
    }

    extern "C" fn register(
        _: *mut fid,
        base: *const c_void,
        _: usize,
        _: u64,
        _: u64,
        key: u64,
        _: u64,
        out: *mut *mut fid_mr,
        _: *mut c_void,
    ) -> c_int {
        let registration = fid_mr { fid: object(key as usize), mem_desc: base.cast_mut(), key };
        // SAFETY: the caller passes a place for the answer.
        unsafe { out.write(Box::leak(Box::new(registration))) };
        0
    }

    fn opened<T>(object: T) -> Arc<Handle<T>> {
        // SAFETY: it begins with a `fid`, and `out` is a place for the answer.
        let handle = unsafe {
            Handle::open("", Arc::new(()), |out: *mut *mut T| {
                out.write(Box::leak(Box::new(object)));
                0
            })
        };
        Arc::new(handle.unwrap())
    }

    #[test]
    fn a_registration_is_bound_then_enabled_and_closes_before_its_endpoint() {
        let mr = Box::leak(Box::new(sys::fi_ops_mr { reg: Some(register), ..Default::default() }));
        let domain = opened(fid_domain { fid: object(100), mr, ..Default::default() });
        let endpoint = opened(fid_ep { fid: object(200), ..Default::default() });
        let mut registrar = Registrar::new(domain.clone(), Some(endpoint));
        let [inbox, lent] =
            [4096, 8192].map(|at| iovec { iov_base: ptr::without_provenance_mut(at), iov_len: 8 });
        registrar.keep(inbox).unwrap();
        for (operation, memory) in [inbox, lent].into_iter().enumerate() {
            assert_eq!(registrar.describe(operation, memory, sys::FI_RECV), Ok(memory.iov_base));
            registrar.release(operation);
        }
        drop(registrar);
        assert_eq!(
            CALLS.take().join(", "),
            "bind 1, to 200, enable 1, bind 2, to 200, enable 2, close 2, close 1, close 200"
        );
    }
}
