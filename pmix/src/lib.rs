//! PMIx, through which a launcher tells processes about their job and about each other.
//!
//! A rank holds a [`Client`], and a launcher hosts a [`Server`]. Both are the real OpenPMIx
//! library, opened at run time, which allows one of the two in a process.

mod call;
mod client;
mod elastic;
mod launch;
mod library;
mod parameters;
mod server;
mod value;

pub use client::{Address, Bulletin, Client, ContextId, Event, Job};
pub use elastic::{Errand, Role, Spawn, Standing};
pub use launch::{is_launched, shell_words};
pub use library::{Library, Version};
pub use parameters::{LIBRARY, SIGKILL_TIMEOUT};
pub use server::{Ending, JobPlan, Namespace, Part, Report, Server, SpawnReply, check_set_name};
