//! Bindings to the part of OpenPMIx that tagweave calls. `make bindings` remakes them.

#![allow(missing_docs, non_camel_case_types, non_snake_case, unsafe_code, clippy::all)]
#![allow(clippy::undocumented_unsafe_blocks)]

mod bindings;

pub use bindings::*;
