//! The calling end: dials every address that may lead to a peer, and keeps the first that does.

use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use tagweave_common::{Loss, PeerId};
use tagweave_host::explain;

use super::{HEAD_START, Outcome, Setup, Step, say, stranger};
use crate::Address;
use crate::handshake::{Challenge, Ruling, Verdict};
use crate::socket::Poller;

/// How long another host's refusals are tried again. It may not yet listen beyond loopback.
const PERSISTENCE: Duration = Duration::from_secs(3);

/// The effort to reach one peer.
pub(super) struct Dial {
    address: Address,
    untried: VecDeque<SocketAddr>,
    failures: Vec<String>,
    began: Instant,
    /// When to try another address; never, while a hello is out or the peer's own dial is awaited.
    next_try: Option<Instant>,
}

impl Setup {
    pub(crate) fn dial(&mut self, peer: PeerId, address: Address, poller: &Poller) {
        let (untried, now) = (self.routes(&address), Instant::now());
        self.dials.insert(
            peer,
            Dial { address, untried, failures: Vec::new(), began: now, next_try: Some(now) },
        );
        self.run_timers(poller);
    }

    pub(crate) fn has_timers(&self) -> bool {
        !self.outcomes.is_empty() || self.dials.values().any(|dial| dial.next_try.is_some())
    }

    /// Stops dialling a peer.
    pub(crate) fn abandon(&mut self, peer: PeerId, poller: &Poller) {
        self.dials.remove(&peer);
        self.close_where(poller, |step| step.dialled() == Some(peer));
    }

    /// Dials the addresses whose turn has come, and gives up where none is left.
    pub(crate) fn run_timers(&mut self, poller: &Poller) {
        let is_due = |dial: &Dial| dial.next_try.is_some_and(|time| time <= Instant::now());
        while let Some((&peer, dial)) = self.dials.iter_mut().find(|(_, dial)| is_due(dial)) {
            if let Some(to) = dial.untried.pop_front() {
                dial.next_try = Some(Instant::now() + HEAD_START);
                if let Err(cause) = tagweave_host::dial(to)
                    .and_then(|socket| self.begin(socket, Step::Challenge { peer, to }, poller))
                {
                    self.note_failure(peer, to, cause);
                }
            } else if self
                .handshakes
                .iter()
                .any(|(_, handshake)| handshake.step.dialled() == Some(peer))
            {
                // A peer that computes answers late. The kernel ends an attempt that leads nowhere.
                dial.next_try = None;
            } else {
                self.start_over(peer);
            }
        }
    }

    pub(super) fn take_challenge(
        &mut self,
        slot: usize,
        peer: PeerId,
        to: SocketAddr,
        poller: &Poller,
    ) -> io::Result<()> {
        let (handshake, dial) =
            (&mut self.handshakes[slot], self.dials.get_mut(&peer).ok_or_else(stranger)?);
        let challenge: Challenge = handshake.hear()?;
        let hello = dial.address.secret.hello(&challenge, self.me).ok_or_else(stranger)?;
        handshake.step = Step::Verdict { peer, to, challenge };
        say(&handshake.socket, &hello)?;
        dial.next_try = None;
        self.close_where(
            poller,
            |step| matches!(step, Step::Challenge { peer: other, .. } if *other == peer),
        );
        Ok(())
    }

    pub(super) fn take_verdict(
        &mut self,
        slot: usize,
        peer: PeerId,
        challenge: &Challenge,
        poller: &Poller,
    ) -> io::Result<()> {
        let verdict: Verdict = self.handshakes[slot].hear()?;
        let dial = self.dials.get(&peer).ok_or_else(stranger)?;
        match dial.address.secret.ruling(challenge, &verdict).ok_or_else(stranger)? {
            Ruling::Welcome => self.succeed(slot, peer, poller),
            // The peer's own connection has its hello on the way.
            Ruling::Duplicate => self.close(slot, poller),
            Ruling::Full => self.give_up(
                peer,
                "has run out of file descriptors (raise `ulimit -n`)".into(),
                poller,
            ),
        }
        Ok(())
    }

    /// The peer itself answered and then hung up, as a listener with too many strangers does.
    pub(super) fn redial(&mut self, peer: PeerId, to: SocketAddr) {
        if let Some(dial) = self.dials.get_mut(&peer) {
            dial.untried.push_front(to);
            dial.next_try = Some(Instant::now());
        }
    }

    pub(super) fn note_failure(&mut self, peer: PeerId, to: SocketAddr, cause: io::Error) {
        let Some(dial) = self.dials.get_mut(&peer) else { return };
        dial.next_try = Some(Instant::now());
        if cause.kind() == io::ErrorKind::ConnectionRefused
            && self.network.is_local(&dial.address.endpoint)
        {
            self.dials.remove(&peer);
            return self.outcomes.push_back((peer, Outcome::Unreachable(Loss::Exited)));
        }
        dial.failures.push(format!("{to}: {}", explain(cause)));
    }

    /// Every address has failed.
    fn start_over(&mut self, peer: PeerId) {
        let Some(mut dial) = self.dials.remove(&peer) else { return };
        if dial.began.elapsed() < PERSISTENCE {
            let (untried, next_try) =
                (self.routes(&dial.address), Some(Instant::now() + HEAD_START));
            self.dials.insert(peer, Dial { untried, next_try, failures: Vec::new(), ..dial });
        } else {
            dial.failures.dedup();
            let why = format!("cannot be reached over TCP; tried {}", dial.failures.join("; "));
            self.outcomes.push_back((peer, Outcome::Unreachable(Loss::Failed(why))));
        }
    }
}
