//! Accepts `-np N`, as `mpirun`'s users write it, and explains `--mca NAME=VALUE`.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;

use clap::Parser;
use clap::error::{ContextKind, ContextValue};

/// Parses `words`, or exits with the reason.
///
/// clap reads `-np` as `-n p`. Respelling it only after that complaint leaves alone a `-np` that
/// belongs to the launched program.
pub(crate) fn parse<P: Parser>(words: impl IntoIterator<Item = OsString>) -> P {
    let mut words: Vec<_> = words.into_iter().collect();
    P::try_parse_from(&words).unwrap_or_else(|mut error| {
        // The option has then taken the next word for its value, and the complaint is about that.
        let joined = |pair: &&[OsString]| pair[0] == "--mca" && pair[1].as_bytes().contains(&b'=');
        if let Some([_, setting]) = words.windows(2).find(joined) {
            let tip = format!("write `--mca {}`", setting.to_string_lossy().replacen('=', " ", 1));
            error.insert(ContextKind::Suggested, ContextValue::StyledStrs(vec![tip.into()]));
        }
        let misread =
            error.get(ContextKind::InvalidValue) == Some(&ContextValue::String("p".into()));
        match words.iter_mut().find(|word| *word == "-np") {
            Some(word) if misread => *word = "--np".into(),
            _ => error.exit(),
        }
        P::parse_from(words)
    })
}
