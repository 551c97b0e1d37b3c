//! Output that fails with an error, not a panic, when its reader has gone or the disk is full.

use std::fmt::Display;
use std::io::{self, Write};
use std::path::Path;

use serde::Serialize;
use tagweave::{Error, Result};

/// Prints `text` and a line end.
pub(crate) fn line(text: impl Display) -> Result<()> {
    writeln!(io::stdout(), "{text}").map_err(|cause| Error::system("print", cause))
}

pub(crate) fn json(value: &impl Serialize) -> String {
    serde_json::to_string_pretty(value).expect("plain data encodes")
}

pub(crate) fn save(file: &Path, text: &str) -> Result<()> {
    std::fs::write(file, text).map_err(|cause| unwritable(file, cause))
}

/// Finds out before a long run that its result could not be saved. It changes no file.
pub(crate) fn require_writable(file: &Path) -> Result<()> {
    let outcome = if file.exists() {
        std::fs::File::options().append(true).open(file).map(drop)
    } else {
        let folder = file.parent().filter(|folder| !folder.as_os_str().is_empty());
        tempfile::tempfile_in(folder.unwrap_or(Path::new("."))).map(drop)
    };
    outcome.map_err(|cause| unwritable(file, cause))
}

fn unwritable(file: &Path, cause: io::Error) -> Error {
    Error::system(format_args!("write {}", file.display()), cause)
}

/// A number of bytes in the largest unit that divides it.
pub(crate) fn size(bytes: usize) -> String {
    let units = [(30, "GiB"), (20, "MiB"), (10, "KiB")];
    let fitting =
        units.into_iter().find(|(shift, _)| bytes > 0 && bytes.is_multiple_of(1 << shift));
    let (shift, unit) = fitting.unwrap_or((0, "B"));
    format!("{} {unit}", bytes >> shift)
}
