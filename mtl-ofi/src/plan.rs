//! How a provider of libfabric is used: who matches, how tags are divided, how long messages are.
//! Whatever is known about single providers is here.

use std::fmt;

use tagweave_common::parameters::KEEP_GOING;
use tagweave_common::{Context, Error, Parameters, Result, TagLayout};

use crate::fabric::{Description, Version};
use crate::parameters::{EAGER_LIMIT, MATCHING, MESSAGE_LIMIT, REGISTRATION, TAG_MODE};
use crate::wire::{LONGEST_PACKET, PROTOCOL_BITS, Tags};

/// The longest piece on a provider in software. libfabric shows no progress within a piece, so
/// a rank that waits for a longer one falls asleep in the middle of it.
const SOFTWARE_PIECE: usize = 512 << 10;
/// The longest piece of a message that is sent in pieces.
const LONGEST_PIECE: usize = 4 << 20;
/// The longest whole message that tagweave matches, unless the provider's own limit is known.
const DEFAULT_WHOLE_LIMIT: usize = 16 << 10;
/// With fewer CID bits than this, ordinary programs would run out of communicators.
const FEWEST_CID_BITS: u32 = 8;
/// The tag modes in order of preference, each with its layout on a tag of 64 bits.
const TAG_MODES: [(&str, TagLayout); 3] = [
    ("ofi_tag_full", layout(30, 0, 32)),
    ("ofi_tag_1", layout(12, 18, 32)),
    ("ofi_tag_2", layout(24, 18, 20)),
];

const fn layout(cid_bits: u32, rank_bits: u32, tag_bits: u32) -> TagLayout {
    TagLayout { protocol_bits: PROTOCOL_BITS, cid_bits, rank_bits, tag_bits }
}

/// How one provider of libfabric is used.
#[derive(Clone, Copy, Debug)]
pub struct Plan {
    pub matching: Matching,
    pub tag_mode: &'static str,
    pub tags: Tags,
    /// The longest message that is sent in one piece, without waiting for its receive.
    pub whole_limit: usize,
    /// The longest piece of any other.
    pub piece_limit: usize,
    /// Whether one sender's messages to the inbox complete in the order sent.
    pub completes_in_order: bool,
    /// How much room a receive needs beyond its buffer so that it is never truncated.
    pub overflow: usize,
    /// Whether it is `shm`.
    pub shared_memory: bool,
    /// Whether it runs on TCP connections.
    pub streams: bool,
    /// Whether it is `ofi_rxm`, which can close the connection to one peer.
    pub connects: bool,
    /// Whether tagweave registers every buffer.
    pub registers: bool,
}

impl Plan {
    pub fn new(provider: &Description, version: Version, parameters: &Parameters) -> Result<Self> {
        if is_early_shm(provider, version) && parameters.get(&KEEP_GOING) {
            return Err(Error::unavailable(format!(
                "`shm` of libfabric {version} spins for ever on a lock that a killed rank held; in a job \
                 that is to go on, use its `tcp`, or `pml = shm`"
            )));
        }
        let matching = Matching::choose(provider, version, parameters)?;
        let (tag_mode, layout) = tag_mode(provider, version, matching, parameters.get(&TAG_MODE))?;
        let shared_memory = provider.is_any_of(&["shm"]);
        let eager_limit = eager_limit(provider);
        let mut limit = parameters.get(&MESSAGE_LIMIT).min(provider.max_message);
        if shared_memory {
            // A longer send to a peer that dies holds up the completion of all later ones.
            limit = limit.min(provider.max_inject);
        }
        let whole_limit = limit.min(match (eager_limit, matching) {
            (_, Matching::Tagweave) => eager_limit.unwrap_or(DEFAULT_WHOLE_LIMIT),
            (Some(own), Matching::Libfabric) if !parameters.is_set(&EAGER_LIMIT) => own,
            (_, Matching::Libfabric) => parameters.get(&EAGER_LIMIT),
        });
        // These drop the connection or the tag when they truncate, or never end a rendezvous
        // that is truncated to nothing.
        let cannot_truncate = matching == Matching::Libfabric
            && eager_limit.is_some_and(|eager_limit| {
                shared_memory || version < Version(2, 0) || whole_limit > eager_limit
            });
        if whole_limit < LONGEST_PACKET {
            return Err(Error::unavailable(format!(
                "libfabric's `{}` sends only {whole_limit} bytes at once, and {LONGEST_PACKET} are \
                 needed; raise the `FI_` variable that limits it",
                provider.provider
            )));
        }
        Ok(Self {
            matching,
            tag_mode,
            tags: Tags { layout, bits_in_data: is_early_shm(provider, version) },
            whole_limit,
            piece_limit: limit.min(if eager_limit.is_some() {
                SOFTWARE_PIECE
            } else {
                LONGEST_PIECE
            }),
            completes_in_order: eager_limit.is_some(),
            overflow: if cannot_truncate { whole_limit } else { 0 },
            shared_memory,
            streams: provider.is_any_of(&["tcp", "net"]),
            connects: provider.is_any_of(&["ofi_rxm"]),
            registers: provider.needs_registration || parameters.get(&REGISTRATION) == "always",
        })
    }
}

/// Who matches messages with receives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Matching {
    /// The provider, in hardware if it can.
    Libfabric,
    /// This crate, from messages that it takes in as they come.
    Tagweave,
}

impl Matching {
    /// Providers that search lists in software have nothing to offload, and each of them stalls
    /// or goes wrong somewhere, so tagweave matches for them.
    pub fn choose(
        provider: &Description,
        version: Version,
        parameters: &Parameters,
    ) -> Result<Self> {
        match (parameters.get(&MATCHING), matching_flaw(provider, version)) {
            ("libfabric", Some(flaw)) => Err(Error::unavailable(format!(
                "`{}` of libfabric {version} {flaw}; leave `{}` at auto",
                provider.provider, MATCHING.spec.name
            ))),
            ("libfabric", None) => Ok(Self::Libfabric),
            ("auto", None) if eager_limit(provider).is_none() => Ok(Self::Libfabric),
            _ => Ok(Self::Tagweave),
        }
    }
}

impl fmt::Display for Matching {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Libfabric => "libfabric",
            Self::Tagweave => "tagweave",
        })
    }
}

/// The values that libfabric's variables get unless the user has set them.
pub fn variables(version: Version, context: &Context<'_>) -> Vec<(&'static str, usize)> {
    // Queues are sized by this, and the default of 1,024 peers is too many or too few.
    let mut variables = vec![("FI_UNIVERSE_SIZE", (2 * context.job_size as usize).max(64))];
    // Without a shared queue, `verbs;ofi_rxm` posts a buffer to a connection that it has just closed.
    variables.push(("FI_OFI_RXM_USE_SRX", 1));
    if context.parameters.is_set(&EAGER_LIMIT) {
        // `verbs;ofi_rxm` would cut messages into segments, and match those of a claimed one anew.
        variables.push(("FI_OFI_RXM_SAR_LIMIT", 0));
    }
    if version < Version(2, 0) {
        // A piece is sent only once its receive is posted, so a second rendezvous is wasted.
        variables.push(("FI_OFI_RXM_EAGER_LIMIT", LONGEST_PIECE));
    }
    variables
}

/// What keeps a provider from matching by MPI's rules, whatever is done around it.
fn matching_flaw(provider: &Description, version: Version) -> Option<&'static str> {
    match provider.provider.as_str() {
        "tcp" | "net" => {
            Some("stalls at an unexpected message from a sender whose address it lacks")
        }

        _ if provider.is_any_of(&["ofi_rxd"]) => Some("corrupts its memory when it matches"),
        _ => is_early_shm(provider, version).then_some("cannot probe"),
    }
}

/// Whether this is a `shm` that may lack probes, share a spin lock between processes, and ignore
/// the mask of a receive that is posted after its message has come.
fn is_early_shm(provider: &Description, version: Version) -> bool {
    provider.is_any_of(&["shm"]) && version < Version(2, 0)
}

/// For a provider that matches in software, the longest message that is worth sending at once and
/// that stays clear of the provider's own rendezvous, which lets later messages complete first and,
/// in `ofi_rxm`, crashes if the sender dies before the match.
fn eager_limit(provider: &Description) -> Option<usize> {
    let at_most = |limit: usize, variable| {
        let set = std::env::var(variable).ok().and_then(|text| text.trim().parse().ok());
        Some(set.map_or(limit, |set: usize| set.min(limit)))
    };
    if provider.is_any_of(&["ofi_rxm"]) {
        at_most(16 << 10, "FI_OFI_RXM_BUFFER_SIZE")
    } else if provider.is_any_of(&["tcp", "net"]) {
        at_most(64 << 10, "FI_TCP_MAX_SAVED_SIZE")
    } else {
        provider.is_any_of(&["shm"]).then_some(provider.max_inject)
    }
}

/// The mode that is `wanted`, or the best, with the layout that the provider's tag leaves it.
fn tag_mode(
    provider: &Description,
    version: Version,
    matching: Matching,
    wanted: &str,
) -> Result<(&'static str, TagLayout)> {
    let mut obstacles = Vec::new();
    for (name, widest) in
        TAG_MODES.into_iter().filter(|(name, _)| [*name, "auto"].contains(&wanted))
    {
        let cid_bits = widest.cid_bits.saturating_sub(64 - provider.tag_bits);
        let by_address = widest.rank_bits == 0 && matching == Matching::Libfabric;
        let obstacle = if cid_bits < FEWEST_CID_BITS {
            format!("its tags have only {} bits", provider.tag_bits)
        } else if widest.rank_bits == 0 && is_early_shm(provider, version) {
            "its completion data is needed for the match bits".into()
        } else if widest.rank_bits == 0 && provider.completion_data < size_of::<u32>() {
            "it has no completion data to carry the rank".into()
        } else if by_address && !provider.directed {
            "its receives cannot name their sender".into()
        } else if by_address && eager_limit(provider).is_some() && version < Version(2, 0) {
            "it cannot tell who sent a message that came before the sender's address".into()
        } else {
            return Ok((name, TagLayout { cid_bits, ..widest }));
        };
        obstacles.push(format!("`{name}`, as {obstacle}"));
    }
    Err(Error::unavailable(format!(
        "libfabric's `{}` cannot use {}; change `{}` or the provider",
        provider.provider,
        obstacles.join("; nor "),
        TAG_MODE.spec.name
    )))
}

#[cfg(test)]
mod tests {
    use tagweave_common::parameters::Origin;

    use super::*;

    fn slingshot() -> Description {
        Description {
            provider: "cxi".into(),
            tag_bits: 48,
            completion_data: 8,
            directed: true,
            max_message: (1 << 32) - 1,
            ..Default::default()
        }
    }

    fn plan(provider: &Description, tag_mode: &str) -> Result<Plan> {
        let mut parameters = Parameters::new(crate::parameters::all());
        parameters.set(TAG_MODE.spec.name, tag_mode, Origin::Code)?;
        Plan::new(provider, Version(1, 17), &parameters)
    }

    #[test]
    fn hardware_matches_whole_messages_itself() {
        let plan = plan(&slingshot(), "auto").unwrap();
        assert_eq!((plan.matching, plan.whole_limit), (Matching::Libfabric, 1 << 30));
    }

    #[test]
    fn the_best_tag_mode_that_fits_is_taken() {
        let chosen = |provider| plan(&provider, "auto").unwrap().tags.layout;
        assert_eq!(chosen(slingshot()), layout(14, 0, 32));
        assert_eq!(chosen(Description { directed: false, ..slingshot() }), layout(8, 18, 20));
        let no_data = Description { completion_data: 0, tag_bits: 64, ..slingshot() };
        assert_eq!(chosen(no_data), layout(12, 18, 32));
    }

    #[test]
    fn a_job_that_is_to_go_on_is_kept_from_a_shared_spin_lock() {
        let mut parameters = Parameters::new(crate::parameters::all());
        parameters.set(KEEP_GOING.spec.name, "true", Origin::Code).unwrap();
        let shm = Description { provider: "shm".into(), max_inject: 4096, ..slingshot() };
        let refusal = Plan::new(&shm, Version(1, 17), &parameters).unwrap_err().to_string();
        assert!(refusal.contains("killed rank"), "{refusal}");
        assert!(Plan::new(&shm, Version(2, 6), &parameters).is_ok());
    }

    #[test]
    fn a_tag_mode_that_does_not_fit_is_refused() {
        let refusal = plan(&slingshot(), "ofi_tag_1").unwrap_err().to_string();
        assert!(refusal.contains("`ofi_tag_1`, as its tags have only 48 bits"), "{refusal}");
    }
}
