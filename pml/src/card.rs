//! What a process publishes so that others can reach it and tell whether it lives.

use serde::{Deserialize, Serialize};
use tagweave_common::{Component, Context, Provider, Result};

use crate::watch::{Trace, Watch};

/// Changes whenever two builds could misread each other.
pub const WIRE_VERSION: u32 = 1;

/// A provider that is open, and not yet in use.
pub struct Opened {
    /// The component's name.
    pub name: &'static str,
    /// The provider.
    pub provider: Box<dyn Provider>,
    pub(crate) watch: Watch,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Card {
    /// The provider's name and layout, which both ends must share.
    pub(crate) kind: String,
    pub(crate) address: Vec<u8>,
    pub(crate) trace: Trace,
}

impl Opened {
    pub(crate) fn new(component: &dyn Component, context: &Context<'_>) -> Result<Self> {
        Ok(Self {
            name: component.name(),
            provider: component.open(context)?,
            watch: Watch::new(context, component.name())?,
        })
    }

    /// The bytes that a [`Runtime`](crate::Runtime) hands to peers.
    pub fn card(&self) -> Vec<u8> {
        let card =
            Card { kind: self.kind(), address: self.provider.address(), trace: self.watch.trace() };
        postcard::to_stdvec(&(WIRE_VERSION, card)).expect("plain data encodes")
    }

    pub(crate) fn kind(&self) -> String {
        format!("{} ({})", self.name, self.provider.properties().layout)
    }
}

/// Says why a peer that published `card` cannot talk to a provider of `own_kind`, if it cannot.
pub fn check_card(card: &[u8], own_kind: &str) -> Result<(), String> {
    Card::read(card, own_kind).map(drop)
}

impl Card {
    /// The error continues a sentence that starts with the peer's name.
    pub(crate) fn read(bytes: &[u8], own_kind: &str) -> Result<Self, String> {
        let malformed = |cause| format!("published a malformed address: {cause}");
        let (version, rest) = postcard::take_from_bytes::<u32>(bytes).map_err(malformed)?;
        if version != WIRE_VERSION {
            return Err(format!(
                "speaks wire version {version} and this process {WIRE_VERSION}: run one build of tagweave on all ranks"
            ));
        }
        let card: Self = postcard::from_bytes(rest).map_err(malformed)?;
        if card.kind != own_kind {
            return Err(format!(
                "uses {} and this process {own_kind}: give all ranks the same `pml`",
                card.kind
            ));
        }
        Ok(card)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn another_wire_version_is_refused_by_name() {
        let why = Card::read(&[9, 1, 2, 3], "shm").unwrap_err();
        assert!(why.contains("wire version 9 and this process 1"), "{why}");
    }
}
