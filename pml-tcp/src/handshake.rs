//! The three messages that open a connection. Each proves the listener's secret without showing it.
//!
//! 1. The listener sends a [`Challenge`], which tells the dialler that it has the right process.
//! 2. The dialler sends a [`Hello`] that is good for this challenge only.
//! 3. The listener sends a [`Verdict`], and frames follow.

use bytemuck::{Pod, Zeroable};
use serde::{Deserialize, Serialize};
use siphasher::sip128::SipHasher24;
use tagweave_common::PeerId;

type Nonce = [u8; 16];
type Proof = [u8; 16];

/// What a listener publishes with its address, to the processes of its job alone.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Secret(pub(crate) [u8; 16]);

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Challenge {
    nonce: Nonce,
    proof: Proof,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Hello {
    peer: PeerId,
    proof: Proof,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Verdict(Proof);

/// What a [`Verdict`] says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Ruling {
    Welcome,
    /// The listener has, or is making, another connection with the caller.
    Duplicate,
    /// The listener has no descriptor to keep the connection with.
    Full,
}

impl Secret {
    pub(crate) fn challenge(&self, nonce: Nonce) -> Challenge {
        Challenge { nonce, proof: self.prove(b"challenge", &nonce, &[]) }
    }

    /// The answer to a challenge, if that comes from the holder of this secret.
    pub(crate) fn hello(&self, challenge: &Challenge, me: PeerId) -> Option<Hello> {
        let proof = self.prove(b"hello", &challenge.nonce, bytemuck::bytes_of(&me));
        same(challenge.proof, self.challenge(challenge.nonce).proof)
            .then_some(Hello { peer: me, proof })
    }

    /// Who has answered a challenge, if that one knows this secret.
    pub(crate) fn caller(&self, challenge: &Challenge, hello: &Hello) -> Option<PeerId> {
        (same(hello.proof, self.hello(challenge, hello.peer)?.proof) && hello.peer.is_plausible())
            .then_some(hello.peer)
    }

    pub(crate) fn verdict(&self, challenge: &Challenge, ruling: Ruling) -> Verdict {
        Verdict(self.prove(b"verdict", &challenge.nonce, &[ruling as u8]))
    }

    /// What a verdict says, if it is genuine.
    pub(crate) fn ruling(&self, challenge: &Challenge, verdict: &Verdict) -> Option<Ruling> {
        [Ruling::Welcome, Ruling::Duplicate, Ruling::Full]
            .into_iter()
            .find(|ruling| same(verdict.0, self.verdict(challenge, *ruling).0))
    }

    fn prove(&self, step: &[u8], nonce: &Nonce, claim: &[u8]) -> Proof {
        SipHasher24::new_with_key(&self.0).hash(&[step, nonce, claim].concat()).as_bytes()
    }
}

/// One comparison of whole numbers, whose time tells nothing of where they differ.
fn same(a: Proof, b: Proof) -> bool {
    u128::from_ne_bytes(a) ^ u128::from_ne_bytes(b) == 0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_secret_answers_a_challenge_and_only_once() {
        let (secret, other, me) = (Secret([1; 16]), Secret([2; 16]), PeerId { job: 3, index: 4 });
        let (first, second) = (secret.challenge([5; 16]), secret.challenge([6; 16]));
        let hello = secret.hello(&first, me).unwrap();
        assert_eq!(secret.caller(&first, &hello), Some(me));
        assert_eq!(secret.caller(&second, &hello), None);
        assert_eq!(
            secret.caller(&first, &Hello { peer: PeerId { index: 5, ..me }, ..hello }),
            None
        );
        assert!(other.hello(&first, me).is_none());
        assert_eq!(
            secret.ruling(&first, &secret.verdict(&first, Ruling::Full)),
            Some(Ruling::Full)
        );
        assert_eq!(secret.ruling(&first, &other.verdict(&first, Ruling::Welcome)), None);
    }
}
