//! Asks libfabric which providers and devices can carry tagged messages.

use std::ffi::{CStr, c_char};
use std::ptr::{self, NonNull};

use tagweave_libfabric_sys::{self as sys, fi_info};

use super::{Errno, Library, socket_address};

/// One way to open an endpoint: a provider on a device.
#[derive(Debug)]
pub struct Info {
    pub(super) library: &'static Library,
    pub(super) raw: NonNull<fi_info>,
}

// SAFETY: it is plain memory with one owner.
unsafe impl Send for Info {}
// SAFETY: shared references only read it.
unsafe impl Sync for Info {}

/// What an [`Info`] says.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Description {
    /// The provider, with the layers above it: `verbs;ofi_rxm`.
    pub provider: String,
    /// The device or network interface.
    pub domain: String,
    /// Whether only this machine can reach its address.
    pub loopback: bool,
    /// How many bits a tag has.
    pub tag_bits: u32,
    /// How many bytes can travel beside a message to its completion.
    pub completion_data: usize,
    /// Whether a receive can name its sender.
    pub directed: bool,
    /// The longest message.
    pub max_message: usize,
    /// The longest message that is copied before the call returns.
    pub max_inject: usize,
    /// How many receives can be posted.
    pub receive_depth: usize,
    /// How many sends can be under way.
    pub send_depth: usize,
    /// Whether every buffer must be registered.
    pub needs_registration: bool,
    /// Whether a registration must be bound to the endpoint and enabled.
    pub binds_memory: bool,
}

/// What a listing asks for or offers beyond the least, since each has a price.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Wishes {
    /// Receives that name their sender.
    pub directed: bool,
    /// Registering every buffer. Without the offer EFA and verbs do so themselves, where it pays.
    pub registration: bool,
}

impl Info {
    /// Everything that offers ordered, reliable tagged messages, in libfabric's order of
    /// preference.
    pub fn list(library: &'static Library, wishes: Wishes) -> Result<Vec<Self>, Errno> {
        let hints = Self::hints(library, wishes)?;
        let mut first = ptr::null_mut();
        // SAFETY: the hints are complete, and a node and a service are optional.
        let listed = Errno::check(unsafe {
            let (none, hints) = (ptr::null(), hints.raw.as_ptr());
            (library.functions.fi_getinfo)(sys::API_VERSION, none, none, 0, hints, &mut first)
        });
        if listed == Err(Errno(sys::FI_ENODATA)) {
            return Ok(Vec::new());
        }
        listed?;
        let mut infos = Vec::new();
        while let Some(mut raw) = NonNull::new(first) {
            // SAFETY: the list is ours. An entry that is cut from it is freed by itself.
            first = std::mem::take(unsafe { &mut raw.as_mut().next });
            infos.push(Self { library, raw });
        }
        Ok(infos)
    }

    fn hints(library: &'static Library, wishes: Wishes) -> Result<Self, Errno> {
        // SAFETY: without an original, this allocates a zeroed structure.
        let raw = unsafe { (library.functions.fi_dupinfo)(ptr::null()) };
        let mut raw = NonNull::new(raw).ok_or(Errno(sys::FI_ENOMEM))?;
        // SAFETY: the structure and each of its attributes have just been allocated.
        unsafe {
            let hints = raw.as_mut();
            hints.caps = (sys::FI_TAGGED | sys::FI_SEND | sys::FI_RECV).into();
            hints.caps |= if wishes.directed { sys::FI_DIRECTED_RECV } else { 0 };
            hints.mode = sys::FI_CONTEXT | sys::FI_CONTEXT2;
            (*hints.ep_attr).type_ = sys::FI_EP_RDM;
            (*hints.tx_attr).msg_order = sys::FI_ORDER_SAS.into();
            (*hints.rx_attr).msg_order = sys::FI_ORDER_SAS.into();
            let domain = &mut *hints.domain_attr;
            domain.threading = sys::FI_THREAD_DOMAIN;
            domain.data_progress = sys::FI_PROGRESS_MANUAL;
            domain.resource_mgmt = sys::FI_RM_ENABLED;
            let local = if wishes.registration { sys::FI_MR_LOCAL } else { 0 };
            domain.mr_mode = (local
                | sys::FI_MR_VIRT_ADDR
                | sys::FI_MR_ALLOCATED
                | sys::FI_MR_PROV_KEY
                | sys::FI_MR_ENDPOINT) as _;
        }
        Ok(Self { library, raw })
    }

    /// Its contents.
    pub fn describe(&self) -> Description {
        // SAFETY: libfabric fills every attribute of what it lists, and `self` owns them.
        unsafe {
            let info = self.raw.as_ref();
            let format = (*info.ep_attr).mem_tag_format;
            let memory_modes = (*info.domain_attr).mr_mode as u32;
            Description {
                provider: text((*info.fabric_attr).prov_name),
                domain: text((*info.domain_attr).name),
                loopback: self.is_loopback(),
                tag_bits: if format == 0 { 64 } else { 64 - format.leading_zeros() },
                completion_data: (*info.domain_attr).cq_data_size,
                directed: info.caps & sys::FI_DIRECTED_RECV != 0,
                max_message: (*info.ep_attr).max_msg_size,
                max_inject: (*info.tx_attr).inject_size,
                receive_depth: (*info.rx_attr).size,
                send_depth: (*info.tx_attr).size,
                needs_registration: memory_modes & sys::FI_MR_LOCAL != 0,
                binds_memory: memory_modes & sys::FI_MR_ENDPOINT != 0,
            }
        }
    }

    fn is_loopback(&self) -> bool {
        // SAFETY: `self` owns the structure and its source address.
        unsafe {
            let fi_info { addr_format, src_addr, src_addrlen, .. } = *self.raw.as_ref();
            [sys::FI_SOCKADDR_IN, sys::FI_SOCKADDR_IN6].contains(&addr_format)
                && !src_addr.is_null()
                && socket_address(std::slice::from_raw_parts(src_addr.cast(), src_addrlen))
                    .is_some_and(|address| address.ip().is_loopback())
        }
    }
}

impl Drop for Info {
    fn drop(&mut self) {
        // SAFETY: libfabric allocated it, and nothing else refers to it.
        unsafe { (self.library.functions.fi_freeinfo)(self.raw.as_ptr()) }
    }
}

/// # Safety
/// `string` is null or a C string.
unsafe fn text(string: *const c_char) -> String {
    if string.is_null() {
        return String::new();
    }
    // SAFETY: the caller vouches for it.
    unsafe { CStr::from_ptr(string) }.to_string_lossy().into_owned()
}
