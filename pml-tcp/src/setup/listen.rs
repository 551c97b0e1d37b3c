//! The listening end: challenges each caller, and keeps strangers from using up its descriptors.

use std::io;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};
use socket2::Socket;
use tagweave_common::PeerId;
use tagweave_host::{Reach, explain, with_descriptor};

use super::{HEAD_START, Setup, Step, say, stranger};
use crate::handshake::{Challenge, Hello, Ruling};
use crate::socket::{Poller, Source};

/// The most connections that may be waiting to prove the secret. The oldest makes room.
const MOST_STRANGERS: u64 = 256;

impl Setup {
    /// Greets the connections that have come.
    pub(crate) fn accept(&mut self, poller: &Poller) {
        let most =
            MOST_STRANGERS.min(getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX) / 4).max(1);
        for _ in 0..most {
            let accept = || self.listener.accept4(libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK);
            let socket = match with_descriptor(accept) {
                Ok((socket, _)) => socket,
                Err(cause)
                    if Errno::from_io_error(&cause) == Some(Errno::MFILE)
                        && (self.spare.take().is_some()
                            || self.drop_stranger(0, HEAD_START, poller)) =>
                {
                    continue;
                }
                Err(_) => break,
            };
            self.drop_stranger(most as usize - 1, Duration::ZERO, poller);
            let Ok(nonce) = tagweave_host::random() else { continue };
            let challenge = self.secret.challenge(nonce);
            // A connection that fails here is dialled again, if it was a peer's.
            let _ = say(&socket, &challenge).and_then(|()| {
                self.begin(socket, Step::Hello { challenge, since: Instant::now() }, poller)
            });
        }
        self.spare = self.spare.take().or_else(spare);
    }

    pub(super) fn take_hello(
        &mut self,
        slot: usize,
        challenge: &Challenge,
        poller: &Poller,
        is_connected: impl Fn(PeerId) -> bool,
    ) -> io::Result<()> {
        let hello: Hello = self.handshakes[slot].hear()?;
        let peer = self.secret.caller(challenge, &hello).ok_or_else(stranger)?;
        // It has proved itself, and is no longer a stranger to drop.
        self.handshakes[slot].step = Step::Proven;
        let is_own_hello =
            |step: &Step| matches!(step, Step::Verdict { peer: other, .. } if *other == peer);
        let own_wins = self.me < peer
            && self.handshakes.iter().any(|(_, handshake)| is_own_hello(&handshake.step));
        let ruling = if own_wins || is_connected(peer) {
            Ruling::Duplicate
        } else if self.recover_spare(poller) {
            Ruling::Welcome
        } else {
            Ruling::Full
        };
        say(&self.handshakes[slot].socket, &self.secret.verdict(challenge, ruling))?;
        match ruling {
            Ruling::Welcome => self.succeed(slot, peer, poller),
            Ruling::Duplicate => self.close(slot, poller),
            Ruling::Full => {
                self.close(slot, poller);
                self.give_up(
                    peer,
                    format!("cannot be let in: {}", explain(Errno::MFILE.into())),
                    poller,
                );
            }
        }
        Ok(())
    }

    /// Makes sure of the spare descriptor, at a stranger's cost if need be.
    fn recover_spare(&mut self, poller: &Poller) -> bool {
        self.spare = self.spare.take().or_else(spare);
        if self.spare.is_none() && self.drop_stranger(0, Duration::ZERO, poller) {
            self.spare = spare();
        }
        self.spare.is_some()
    }

    /// Drops the oldest unproven connection if there are more than `allowed` and it has had `time`.
    fn drop_stranger(&mut self, allowed: usize, time: Duration, poller: &Poller) -> bool {
        let strangers =
            self.handshakes.iter().filter_map(|(slot, handshake)| match handshake.step {
                Step::Hello { since, .. } => Some((since, slot)),
                _ => None,
            });
        let strangers: Vec<_> = strangers.collect();
        let oldest = strangers
            .iter()
            .min()
            .filter(|(since, _)| strangers.len() > allowed && since.elapsed() >= time);
        oldest.map(|&(_, slot)| self.close(slot, poller)).is_some()
    }

    pub(super) fn widen(&mut self, poller: &Poller) -> io::Result<()> {
        self.accept(poller);
        poller.remove(&self.listener);
        self.listener.shutdown(std::net::Shutdown::Read)?;
        (self.listener, _) =
            self.network.bind_port(Reach::Everywhere, self.port, Some(i32::MAX))?;
        self.reach = Reach::Everywhere;
        poller.add(&self.listener, Source::Listener)
    }
}

pub(super) fn spare() -> Option<Socket> {
    with_descriptor(|| Socket::new(socket2::Domain::UNIX, socket2::Type::DGRAM, None)).ok()
}
