//! Bindings to UCX's UCP layer, loaded at run time. `make bindings` remakes them.

#![allow(unsafe_code, missing_docs, non_camel_case_types, non_snake_case, non_upper_case_globals)]
#![allow(clippy::all, clippy::undocumented_unsafe_blocks)]

mod bindings;

pub use bindings::*;
