//! What is particular to UCX, on providers that share one process. The conformance suite has the
//! rest. `UCX_TLS` chooses the transports.

#![allow(unsafe_code)]

mod endings;
mod job;
mod messages;
