//! Bindings to libfabric, loaded at run time. `make bindings` remakes the generated part.

#![allow(unsafe_code)]

#[allow(missing_docs, non_camel_case_types, non_upper_case_globals)]
#[allow(clippy::all, clippy::undocumented_unsafe_blocks)]
mod bindings;

use std::ffi::{CStr, c_char, c_int, c_void};

pub use bindings::*;

/// The version of the interface that these bindings describe.
pub const API_VERSION: u32 = 1 << 16 | 17;

/// The source address of a receive that accepts any sender.
pub const FI_ADDR_UNSPEC: fi_addr_t = fi_addr_t::MAX;

macro_rules! functions {
    ($($name:ident @ $abi:literal: fn($($argument:ty),*) $(-> $result:ty)?;)*) => {
        /// The functions that libfabric exports. All others are reached through its objects.
        #[derive(Debug)]
        pub struct Libfabric {
            $(#[doc = concat!("`", stringify!($name), "`.")]
            pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
        }

        impl Libfabric {
            /// Looks the functions up, or names one that is missing. The library stays loaded.
            ///
            /// Each is taken at the ABI that the bindings were made for, because a plain lookup
            /// gives the newest, whose structures are laid out differently.
            ///
            /// # Safety
            /// `library` is libfabric.
            pub unsafe fn new(library: libloading::Library) -> Result<Self, &'static str> {
                let handle = libloading::os::unix::Library::from(library).into_raw();
                Ok(Self {$(
                    // SAFETY: at this ABI the function has this signature.
                    $name: unsafe {
                        let name = CStr::from_ptr(concat!(stringify!($name), "\0").as_ptr().cast());
                        std::mem::transmute::<
                            *mut c_void,
                            Option<unsafe extern "C" fn($($argument),*) $(-> $result)?>,
                        >(libc::dlvsym(handle, name.as_ptr(), $abi.as_ptr()))
                    }
                    .ok_or(stringify!($name))?,
                )*})
            }
        }
    };
}

functions! {
    fi_version @ c"FABRIC_1.0": fn() -> u32;
    fi_strerror @ c"FABRIC_1.0": fn(c_int) -> *const c_char;
    fi_fabric @ c"FABRIC_1.1": fn(*mut fi_fabric_attr, *mut *mut fid_fabric, *mut c_void) -> c_int;
    fi_dupinfo @ c"FABRIC_1.3": fn(*const fi_info) -> *mut fi_info;
    fi_freeinfo @ c"FABRIC_1.3": fn(*mut fi_info);
    fi_getinfo @ c"FABRIC_1.3":
        fn(u32, *const c_char, *const c_char, u64, *const fi_info, *mut *mut fi_info) -> c_int;
}
