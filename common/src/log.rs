//! Lines on standard error that a `*_verbose` parameter turns on.

use std::fmt;
use std::io::Write;

/// One switchable stream of remarks from one process.
#[derive(Clone, Copy, Debug, Default)]
pub struct Log {
    speaker: Option<u32>,
}

impl Log {
    /// A stream that speaks as process `index` if it is `enabled`.
    pub fn new(enabled: bool, index: u32) -> Self {
        Self { speaker: enabled.then_some(index) }
    }

    /// Prints one line, in one write so that ranks do not tear each other's.
    #[inline]
    pub fn say(&self, remark: fmt::Arguments<'_>) {
        if let Some(index) = self.speaker {
            // A closed standard error must not end the job.
            let _ =
                std::io::stderr().write_all(format!("[tagweave {index}] {remark}\n").as_bytes());
        }
    }
}
