//! Accepts `-np N`, as `mpirun`'s users write it.

use std::ffi::OsString;

use clap::Parser;
use clap::error::{ContextKind, ContextValue};

/// Parses `words`, or exits with the reason.
///
/// clap reads `-np` as `-n p`. Respelling it only after that complaint leaves alone a `-np` that
/// belongs to the launched program.
pub(crate) fn parse<P: Parser>(words: impl IntoIterator<Item = OsString>) -> P {
    let mut words: Vec<_> = words.into_iter().collect();
    P::try_parse_from(&words).unwrap_or_else(|error| {
        let misread =
            error.get(ContextKind::InvalidValue) == Some(&ContextValue::String("p".into()));
        match words.iter_mut().find(|word| *word == "-np") {
            Some(word) if misread => *word = "--np".into(),
            _ => error.exit(),
        }
        P::parse_from(words)
    })
}
