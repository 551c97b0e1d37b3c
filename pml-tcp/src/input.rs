//! Reads a connection: short frames through a scratch buffer, long bodies straight to their place.

use std::io::IoSliceMut;
use std::sync::Arc;

use rustix::io::Errno;
use rustix::net::{RecvAncillaryBuffer, RecvFlags, recv, recvmsg};
use socket2::Socket;
use tagweave_common::{Loss, PeerId};
use tagweave_engine::{Decoder, Header, Sink};

/// From this length on, a body is worth a read of its own.
const DIRECT: usize = 8 << 10;
/// How much is read on a guess after a long body, since another may follow and be copied twice.
const PEEK: usize = Header::LEN + 1024;
/// The most reads in one poll, so that one sender does not starve the others.
const READS: usize = 8;

pub(crate) struct Input {
    socket: Arc<Socket>,
    decoder: Decoder,
}

impl Input {
    pub(crate) fn new(socket: Arc<Socket>) -> Self {
        Self { socket, decoder: Decoder::default() }
    }

    pub(crate) fn socket(&self) -> &Socket {
        &self.socket
    }

    /// Delivers what has come. Returns whether anything had, or how the connection has ended.
    #[inline]
    pub(crate) fn read(
        &mut self,
        peer: PeerId,
        scratch: &mut [u8],
        sink: &mut impl Sink,
    ) -> Result<bool, Loss> {
        for reads in 0..READS {
            let window = if self.decoder.body_left() >= DIRECT { sink.window(peer) } else { None };
            let direct = window.as_ref().map_or(0, |window| window.len());
            let (outcome, asked) = match window {
                Some(window) => {
                    let parts =
                        &mut [IoSliceMut::new(window), IoSliceMut::new(&mut scratch[..PEEK])];
                    let message = recvmsg(
                        &self.socket,
                        parts,
                        &mut RecvAncillaryBuffer::default(),
                        RecvFlags::empty(),
                    );
                    (message.map(|message| message.bytes), direct + PEEK)
                }
                None => (
                    recv(&self.socket, &mut *scratch, RecvFlags::empty()).map(|(count, _)| count),
                    scratch.len(),
                ),
            };
            let count = match outcome {
                Err(Errno::AGAIN | Errno::INTR) => return Ok(reads > 0),
                Ok(0) | Err(Errno::CONNRESET | Errno::PIPE) => return Err(Loss::Exited),
                Err(cause) => {
                    return Err(Loss::Failed(format!("cannot be reached any more: {cause}")));
                }
                Ok(count) => count,
            };
            if direct > 0 {
                self.decoder.skip(peer, count.min(direct), sink);
            }
            self.decoder.feed(peer, &scratch[..count.saturating_sub(direct)], sink);
            if count < asked || self.decoder.body_left() == 0 {
                break;
            }
        }
        Ok(true)
    }
}
