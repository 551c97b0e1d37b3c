//! Merges streams of bytes into one, a whole line at a time.

use std::io::{self, Read, Seek, Write};

use tempfile::SpooledTempFile;

/// The longest unfinished line that is held in memory. A longer one waits in a nameless file,
/// since making its writer or the others wait could deadlock the job.
const HELD_IN_MEMORY: usize = 1 << 20;

/// The merged stream.
pub(super) struct Merged<W> {
    out: W,
    /// The stream whose unfinished line the output ends with.
    unfinished: Option<usize>,
}

/// One of the streams that are merged.
pub(super) struct Stream {
    id: usize,
    label: String,
    held: Option<SpooledTempFile>,
}

impl<W: Write> Merged<W> {
    pub fn new(out: W) -> Self {
        Self { out, unfinished: None }
    }

    pub fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }

    /// Writes a line of the launcher's own.
    pub fn remark(&mut self, line: &str) -> io::Result<()> {
        Stream::new(usize::MAX, String::new()).feed(format!("{line}\n").as_bytes(), self)
    }
}

impl Stream {
    /// A stream whose lines start with `label`. Each has its own `id`.
    pub fn new(id: usize, label: String) -> Self {
        Self { id, label, held: None }
    }

    /// Passes on the lines that `bytes` complete, and holds the rest.
    pub fn feed(&mut self, bytes: &[u8], merged: &mut Merged<impl Write>) -> io::Result<()> {
        for piece in bytes.split_inclusive(|&byte| byte == b'\n') {
            let rest = if piece.ends_with(b"\n") { piece } else { self.hold(piece) };
            if !rest.is_empty() {
                self.release(merged)?;
                self.write(rest, merged)?;
            }
        }
        Ok(())
    }

    /// Whether the start of a line is being held.
    pub fn holds_something(&self) -> bool {
        self.held.is_some()
    }

    /// Passes on the start of a line. If another stream writes before its end comes, the line
    /// is ended there, so that no line ever mixes two streams.
    pub fn release(&mut self, merged: &mut Merged<impl Write>) -> io::Result<()> {
        let Some(mut held) = self.held.take() else { return Ok(()) };
        held.rewind()?;
        let mut block = [0; 8192];
        loop {
            match held.read(&mut block)? {
                0 => return Ok(()),
                len => self.write(&block[..len], merged)?,
            }
        }
    }

    /// Returns what there is no room for, as on a full disk.
    fn hold<'a>(&mut self, mut piece: &'a [u8]) -> &'a [u8] {
        let held = self.held.get_or_insert_with(|| SpooledTempFile::new(HELD_IN_MEMORY));
        while let Ok(len @ 1..) = held.write(piece) {
            piece = &piece[len..];
        }
        piece
    }

    fn write(&self, piece: &[u8], merged: &mut Merged<impl Write>) -> io::Result<()> {
        if merged.unfinished != Some(self.id) {
            if merged.unfinished.is_some() {
                merged.out.write_all(b"\n")?;
            }
            merged.out.write_all(self.label.as_bytes())?;
        }
        merged.unfinished = (!piece.ends_with(b"\n")).then_some(self.id);
        merged.out.write_all(piece)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Feeds the pieces to two streams, an empty one meaning a release.
    fn merge(pieces: &[(usize, &str)]) -> String {
        let mut merged = Merged::new(Vec::new());
        let mut streams = [0, 1].map(|id| Stream::new(id, format!("{id}:")));
        for &(id, piece) in pieces {
            match piece {
                "" => streams[id].release(&mut merged).unwrap(),
                _ => streams[id].feed(piece.as_bytes(), &mut merged).unwrap(),
            }
        }
        String::from_utf8(merged.out).unwrap()
    }

    #[test]
    fn a_line_waits_for_its_end() {
        assert_eq!(merge(&[(0, "a\nb"), (1, "x\n\n"), (0, "c\nd")]), "0:a\n1:x\n1:\n0:bc\n");
    }

    #[test]
    fn a_released_line_is_continued_only_by_its_own_stream() {
        assert_eq!(merge(&[(0, "n? "), (0, ""), (0, "7\n")]), "0:n? 7\n");
        assert_eq!(merge(&[(0, "end"), (0, ""), (1, "x"), (1, "")]), "0:end\n1:x");
    }

    #[test]
    fn a_line_too_long_for_memory_stays_whole() {
        let half = "a".repeat(HELD_IN_MEMORY);
        let merged = merge(&[(0, &half), (0, &half), (1, "x\n"), (0, "\n")]);
        assert!(merged == format!("1:x\n0:{half}{half}\n"));
    }
}
