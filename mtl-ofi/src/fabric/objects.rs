//! Opens and closes libfabric's objects, and keeps the addresses of peers.

use std::any::Any;
use std::ffi::c_int;
use std::ptr;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tagweave_common::{Error, Result};
use tagweave_libfabric_sys::{self as sys, fid, fid_av, fid_cq, fid_domain, fid_ep};

use super::registrar::Registrar;
use super::{Errno, Info, Region};

/// Longer than the name of an endpoint in any provider.
const LONGEST_NAME: usize = 512;

/// An enabled endpoint with its completion queue and address vector.
pub struct Objects {
    pub(super) endpoint: Arc<Handle<fid_ep>>,
    pub(super) queue: Arc<Handle<fid_cq>>,
    addresses: Arc<Handle<fid_av>>,
    domain: Arc<Handle<fid_domain>>,
    binds_memory: bool,
    shared: Option<(Region, Arc<Cohort>)>,
}

/// The endpoints of `shm` in this process. They use each other's regions without mapping them
/// again, so each stays open, though idle, until none is in use.
type Cohort = Mutex<Vec<Arc<Handle<fid_ep>>>>;
pub(super) type Parents = Arc<dyn Any + Send + Sync>;

/// A peer's entry in the address vector.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Address(pub(super) sys::fi_addr_t);

impl Objects {
    /// Opens the endpoint that `info` describes, for about `peers` peers. One of `shm` needs a region.
    pub fn open(info: Info, peers: usize, region: Option<Region>) -> Result<Self> {
        let (functions, raw, none) = (&info.library.functions, info.raw.as_ptr(), ptr::null_mut());
        let binds_memory = info.describe().binds_memory;
        let mut queue_attributes = sys::fi_cq_attr {
            format: sys::FI_CQ_FORMAT_TAGGED,
            // A descriptor to sleep on costs system calls for every message.
            wait_obj: sys::FI_WAIT_NONE,
            ..Default::default()
        };
        let mut vector_attributes = sys::fi_av_attr { count: peers, ..Default::default() };
        // SAFETY: each call gets live parents, which the new handle then keeps alive.
        unsafe {
            let fabric = Handle::open("fabric", Arc::new(info), |out| {
                (functions.fi_fabric)((*raw).fabric_attr, out, none)
            })?;
            let parent = fabric.raw;
            let domain = Arc::new(Handle::open(
                "domain",
                Arc::new(fabric),
                |out| call!(parent, ops => domain(raw, out, none)),
            )?);
            let queue = Arc::new(Handle::open(
                "completion queue",
                domain.clone(),
                |out| call!(domain.raw, ops => cq_open(&mut queue_attributes, out, none)),
            )?);
            let addresses = Arc::new(Handle::open(
                "address vector",
                domain.clone(),
                |out| call!(domain.raw, ops => av_open(&mut vector_attributes, out, none)),
            )?);
            let parents = Arc::new((queue.clone(), addresses.clone()));
            let endpoint = Handle::open(
                "endpoint",
                parents,
                |out| call!(domain.raw, ops => endpoint(raw, out, none)),
            )?;
            let (this, both_ways) = (endpoint.raw, (sys::FI_TRANSMIT | sys::FI_RECV).into());
            let named = region.as_ref().map(Region::name).map_or(
                0,
                |mut name| call!(this, cm => setname(name.as_mut_ptr().cast(), name.len())),
            );
            Errno::check(named)
                .and_then(|()| {
                    Errno::check(call!(this, fid.ops => bind(queue.raw.cast(), both_ways)))
                })
                .and_then(|()| Errno::check(call!(this, fid.ops => bind(addresses.raw.cast(), 0))))
                .and_then(|()| {
                    Errno::check(call!(this, fid.ops => control(sys::FI_ENABLE as _, none)))
                })
                .map_err(|cause| Error::system("enable libfabric's endpoint", cause))?;
            let endpoint = Arc::new(endpoint);
            let shared = region.map(|mut region| {
                region.adopt();
                (region, join_cohort(endpoint.clone()))
            });
            Ok(Self { endpoint, queue, addresses, domain, binds_memory, shared })
        }
    }

    pub(super) fn registrar(&self) -> Registrar {
        Registrar::new(self.domain.clone(), self.binds_memory.then(|| self.endpoint.clone()))
    }

    /// The region of an endpoint of `shm`.
    pub fn region(&mut self) -> Option<&mut Region> {
        self.shared.as_mut().map(|(region, _)| region)
    }

    /// What peers insert to reach this endpoint.
    pub fn name(&self) -> Result<Vec<u8>, Errno> {
        let (mut name, mut len) = (vec![0u8; LONGEST_NAME], LONGEST_NAME);
        // SAFETY: there is room for `len` bytes.
        Errno::check(unsafe {
            call!(self.endpoint.raw, cm => getname(name.as_mut_ptr().cast(), &mut len))
        })?;
        name.truncate(len);
        Ok(name)
    }

    /// Enters the endpoint with this name in the address vector.
    pub fn insert(&mut self, name: &[u8]) -> Result<Address, Errno> {
        let mut padded = name.to_vec();
        padded.resize(LONGEST_NAME.max(name.len() + 1), 0);
        let mut address = sys::FI_ADDR_UNSPEC;
        // SAFETY: the provider reads one name, by its length or up to a zero, within the padding.
        let inserted = unsafe {
            let name = padded.as_ptr().cast();
            call!(self.addresses.raw, ops => insert(name, 1, &mut address, 0, ptr::null_mut()))
        };
        Errno::check(inserted)?;
        if inserted == 1 { Ok(Address(address)) } else { Err(Errno(sys::FI_EINVAL)) }
    }

    /// Takes a peer out of the address vector. Its address must not be used again.
    pub fn remove(&mut self, mut address: Address) {
        // SAFETY: `insert` made the address. A failure only leaves the entry in place.
        unsafe { call!(self.addresses.raw, ops => remove(&mut address.0, 1, 0)) };
    }
}

fn join_cohort(endpoint: Arc<Handle<fid_ep>>) -> Arc<Cohort> {
    static CURRENT: Mutex<Weak<Cohort>> = Mutex::new(Weak::new());
    let mut current = CURRENT.lock();
    let cohort: Arc<Cohort> = current.upgrade().unwrap_or_default();
    *current = Arc::downgrade(&cohort);
    cohort.lock().push(endpoint);
    cohort
}

/// An open object, which keeps the objects that it was made from open until it has closed.
pub(super) struct Handle<T> {
    pub(super) raw: *mut T,
    _parents: Parents,
}

// SAFETY: libfabric's objects belong to no thread.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: calls that change an object go through `&mut Objects`; other owners only close it.
unsafe impl<T> Sync for Handle<T> {}

impl<T> Handle<T> {
    /// # Safety
    /// When `open` succeeds, it has stored a libfabric object that nothing else closes.
    pub(super) unsafe fn open(
        what: &str,
        parents: Parents,
        open: impl FnOnce(*mut *mut T) -> c_int,
    ) -> Result<Self> {
        let mut raw = ptr::null_mut();
        Errno::check(open(&mut raw))
            .map_err(|cause| Error::system(format_args!("open libfabric's {what}"), cause))?;
        Ok(Self { raw, _parents: parents })
    }
}

impl<T> Drop for Handle<T> {
    fn drop(&mut self) {
        // SAFETY: every object begins with a `fid`, and its children have closed.
        unsafe { call!(self.raw.cast::<fid>(), ops => close()) };
    }
}
