//! UCX's configuration, and the context that holds its devices.

use std::ffi::CString;
use std::ptr;
use std::rc::Rc;

use tagweave_ucx_sys as sys;

use super::library::{Failure, Library, printed, transports_in};
use crate::LAYOUT;

/// What `UCX_*` variables and `ucx.conf` say.
pub struct Config {
    ucp: &'static Library,
    handle: *mut sys::ucp_config_t,
}

impl Config {
    pub fn read(ucp: &'static Library) -> Result<Self, Failure> {
        let mut handle = ptr::null_mut();
        // SAFETY: the prefix and the file name may be null.
        Failure::check(unsafe { ucp.ucp_config_read(ptr::null(), ptr::null(), &mut handle) })?;
        Ok(Self { ucp, handle })
    }

    /// One `UCX_NAME=value` a line.
    pub fn text(&self) -> String {
        // SAFETY: the handle and the stream are open.
        printed(|stream| unsafe {
            let flags = sys::UCS_CONFIG_PRINT_CONFIG;
            self.ucp.ucp_config_print(self.handle, stream, c"".as_ptr(), flags);
        })
    }

    pub fn set(&mut self, name: &str, value: &str) -> Result<(), Failure> {
        let text = |text| CString::new(text).map_err(|_| Failure(sys::UCS_ERR_INVALID_PARAM));
        let (name, value) = (text(name)?, text(value)?);
        // SAFETY: UCX copies both strings.
        Failure::check(unsafe {
            self.ucp.ucp_config_modify(self.handle, name.as_ptr(), value.as_ptr())
        })
    }
}

impl Drop for Config {
    fn drop(&mut self) {
        // SAFETY: a context keeps nothing of the configuration that it was made from.
        unsafe { self.ucp.ucp_config_release(self.handle) }
    }
}

/// The size of the job, which UCX chooses transports and thresholds by.
#[derive(Clone, Copy)]
pub struct Scale {
    pub processes: u32,
    pub per_node: u32,
}

/// An open UCP context.
pub struct Context {
    pub(super) ucp: &'static Library,
    pub(super) handle: sys::ucp_context_h,
}

impl Context {
    pub fn open(config: &Config, scale: Scale) -> Result<Rc<Self>, Failure> {
        let params = sys::ucp_params_t {
            field_mask: u64::from(
                sys::UCP_PARAM_FIELD_FEATURES
                    | sys::UCP_PARAM_FIELD_TAG_SENDER_MASK
                    | sys::UCP_PARAM_FIELD_ESTIMATED_NUM_EPS
                    | sys::UCP_PARAM_FIELD_ESTIMATED_NUM_PPN,
            ),
            features: (sys::UCP_FEATURE_TAG | sys::UCP_FEATURE_AM | sys::UCP_FEATURE_WAKEUP).into(),
            tag_sender_mask: u64::MAX << LAYOUT.tag_bits,
            estimated_num_eps: scale.processes as usize,
            estimated_num_ppn: scale.per_node as usize,
            ..Default::default()
        };
        let (ucp, mut handle) = (config.ucp, ptr::null_mut());
        let (major, minor) = (sys::UCP_API_MAJOR, sys::UCP_API_MINOR);
        // SAFETY: `params` holds the fields that its mask names.
        let status =
            unsafe { ucp.ucp_init_version(major, minor, &params, config.handle, &mut handle) };
        Failure::check(status).map(|()| Rc::new(Self { ucp, handle }))
    }

    /// The transports and devices that it may use.
    pub fn transports(&self) -> Vec<String> {
        // SAFETY: the handle and the stream are open.
        let report = printed(|out| unsafe { self.ucp.ucp_context_print_info(self.handle, out) });
        transports_in(&report, " resource ")
    }

    /// How many bytes UCX needs in front of a request that its user allocates.
    pub(super) fn request_size(&self) -> Result<usize, Failure> {
        let field_mask = sys::UCP_ATTR_FIELD_REQUEST_SIZE.into();
        let mut facts = sys::ucp_context_attr_t { field_mask, ..Default::default() };
        // SAFETY: UCX fills only the field that the mask names.
        Failure::check(unsafe { self.ucp.ucp_context_query(self.handle, &mut facts) })?;
        Ok(facts.request_size)
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: workers own their context, so none is left.
        unsafe { self.ucp.ucp_cleanup(self.handle) }
    }
}
