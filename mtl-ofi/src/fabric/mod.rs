//! Safe wrappers over libfabric. All of this crate's unsafe code is here.

#![allow(unsafe_code)]

/// Calls a function from one of the tables of a libfabric object.
macro_rules! call {
    ($object:expr, $($table:ident).+ => $function:ident($($argument:expr),* $(,)?)) => {{
        let object = $object;
        let function = (*(*object).$($table).+).$function;
        function.expect("libfabric fills its tables")(object.cast(), $($argument),*)
    }};
}

mod endpoint;
mod info;
mod library;
mod objects;
mod region;
mod registrar;
mod sockets;

pub use endpoint::{Arrival, Endpoint, Filter, Finished, Label, Operation, Refusal};
pub use info::{Description, Info, Wishes};
pub use library::{Errno, Library, Version, set_default};
pub use objects::{Address, Objects};
pub use region::Region;
pub use sockets::{connected_hosts, kernel_has_bytes_to_deliver, socket_address};
