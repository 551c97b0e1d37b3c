//! How an envelope is packed into match bits, and the limits that follow from it.

use std::fmt;

use crate::{Envelope, LocalCid, Pattern, Rank, RemoteCid, Tag, TagFilter};

/// The widths of the fields in a provider's match bits: from the top, protocol, CID, rank, tag.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TagLayout {
    /// Bits that the provider keeps for itself.
    pub protocol_bits: u32,
    /// Bits for the receiver's CID, at most 32.
    pub cid_bits: u32,
    /// Bits for the sender's rank, at most 32. With none, the rank travels beside the match bits.
    pub rank_bits: u32,
    /// Bits for the tag and its sign, from 16 to 32.
    pub tag_bits: u32,
}

/// An envelope packed by a [`TagLayout`] of at most 64 bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MatchBits(pub u64);

/// A pattern packed by a [`TagLayout`] of at most 64 bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Selector {
    /// The bits wanted.
    pub bits: MatchBits,
    /// The bits that must be equal. The protocol bits are not among them.
    pub compare: u64,
}

/// Open MPI's collectives use fixed tags just below zero, neighbourhood tags around -2^30, and
/// count down between the two for non-blocking ones. A folded tag stays in its own range.
const FIXED_TAGS: i32 = 1024;
const NEIGHBOURHOOD_TAGS: i32 = 4096;
const NEIGHBOURHOOD_START: i32 = -(1 << 30) + NEIGHBOURHOOD_TAGS / 4;

impl TagLayout {
    /// Three whole words, for providers that match in software. The envelope is the match bits.
    pub const WIDE: Self = Self { protocol_bits: 0, cid_bits: 32, rank_bits: 32, tag_bits: 32 };

    /// The largest tag.
    #[inline]
    pub const fn max_tag(&self) -> Tag {
        Tag(ones(self.tag_bits - 1) as i32)
    }

    /// The largest rank.
    pub const fn max_rank(&self) -> Rank {
        let bits = if self.rank_bits == 0 || self.rank_bits > 31 { 31 } else { self.rank_bits };
        Rank(ones(bits) as u32)
    }

    /// The largest CID that a communicator can have.
    pub const fn max_cid(&self) -> LocalCid {
        LocalCid(self.control_cid().0 - 1)
    }

    /// The CID that is reserved for tagweave's own protocol.
    pub const fn control_cid(&self) -> LocalCid {
        LocalCid(ones(self.cid_bits) as u32)
    }

    /// Brings a negative tag into this layout's range, and leaves any other alone.
    #[inline]
    pub fn fold(&self, tag: Tag) -> Tag {
        if tag.0 >= -FIXED_TAGS || self.tag_bits == 32 {
            tag
        } else if tag.0 <= NEIGHBOURHOOD_START {
            Tag(-FIXED_TAGS - 1 - (NEIGHBOURHOOD_START - tag.0) % NEIGHBOURHOOD_TAGS)
        } else {
            let reserved = FIXED_TAGS + NEIGHBOURHOOD_TAGS;
            Tag(-reserved - 1 - (-tag.0) % (self.max_tag().0 - reserved))
        }
    }

    /// Packs an envelope whose fields are within the limits. The protocol bits are zero.
    #[inline]
    pub fn encode(&self, envelope: &Envelope) -> MatchBits {
        let cid = u64::from(envelope.cid.0) << (self.rank_bits + self.tag_bits);
        let rank = (u64::from(envelope.source.0) & ones(self.rank_bits)) << self.tag_bits;
        MatchBits(cid | rank | (envelope.tag.0 as u64 & ones(self.tag_bits)))
    }

    /// Unpacks match bits. The source is zero in a layout without rank bits.
    #[inline]
    pub fn decode(&self, MatchBits(bits): MatchBits) -> Envelope {
        let spare = 32 - self.tag_bits;
        Envelope {
            cid: RemoteCid((bits >> (self.rank_bits + self.tag_bits) & ones(self.cid_bits)) as u32),
            source: Rank((bits >> self.tag_bits & ones(self.rank_bits)) as u32),
            tag: Tag((bits as i32) << spare >> spare),
        }
    }

    /// Packs a pattern whose fields are within the limits.
    #[inline]
    pub fn select(&self, pattern: &Pattern) -> Selector {
        let cid = pattern.cid.to_remote();
        if let (Some(source), TagFilter::Exactly(tag)) = (pattern.source, pattern.tag) {
            let compare = ones(self.protocol_shift());
            return Selector { bits: self.encode(&Envelope { cid, source, tag }), compare };
        }
        std::hint::cold_path();
        let sign = 1 << (self.tag_bits - 1);
        let (tag, tag_mask) = match pattern.tag {
            TagFilter::Exactly(tag) => (tag, ones(self.tag_bits)),
            TagFilter::AnyUser => (Tag(0), sign),
            TagFilter::AnyInternal => (Tag(!self.max_tag().0), sign),
        };
        let rank_mask = pattern.source.map_or(0, |_| ones(self.rank_bits) << self.tag_bits);
        let cid_mask = ones(self.cid_bits) << (self.rank_bits + self.tag_bits);
        let source = pattern.source.unwrap_or_default();
        Selector {
            bits: self.encode(&Envelope { cid, source, tag }),
            compare: cid_mask | rank_mask | tag_mask,
        }
    }

    /// The position of the lowest protocol bit.
    #[inline]
    pub const fn protocol_shift(&self) -> u32 {
        self.cid_bits + self.rank_bits + self.tag_bits
    }
}

impl fmt::Display for TagLayout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { protocol_bits, cid_bits, rank_bits, tag_bits } = self;
        write!(f, "CID {cid_bits}, rank {rank_bits}, tag {tag_bits}, protocol {protocol_bits} bits")
    }
}

#[inline]
const fn ones(count: u32) -> u64 {
    !u64::MAX.unbounded_shl(count)
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const NARROW: TagLayout =
        TagLayout { protocol_bits: 2, cid_bits: 24, rank_bits: 18, tag_bits: 20 };

    /// Its fields fill the word.
    const FULL: TagLayout = TagLayout { protocol_bits: 0, cid_bits: 26, ..NARROW };

    fn envelope() -> impl Strategy<Value = Envelope> {
        let max_tag = NARROW.max_tag().0;
        let tags = prop::sample::select(vec![-max_tag - 1, -1, 0, 1, max_tag]);
        let ranks = prop::sample::select(vec![0, 1, NARROW.max_rank().0]);
        let cids = prop::sample::select(vec![0, NARROW.control_cid().0]);
        (cids, ranks, tags).prop_map(|(cid, source, tag)| Envelope {
            cid: RemoteCid(cid),
            source: Rank(source),
            tag: Tag(tag),
        })
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 2000, ..Default::default() })]

        #[test]
        fn bits_match_exactly_when_the_pattern_accepts(
            sent in envelope(), wanted in envelope(), any_source: bool, filter in 0..3usize,
        ) {
            let pattern = Pattern {
                cid: LocalCid(wanted.cid.0),
                source: (!any_source).then_some(wanted.source),
                tag: [TagFilter::Exactly(wanted.tag), TagFilter::AnyUser, TagFilter::AnyInternal][filter],
            };
            for layout in [NARROW, FULL] {
                let (bits, selector) = (layout.encode(&sent), layout.select(&pattern));
                prop_assert_eq!(layout.decode(bits), sent);
                prop_assert_eq!((bits.0 ^ selector.bits.0) & selector.compare == 0, pattern.accepts(&sent));
            }
        }
    }

    #[test]
    fn folding_keeps_the_ranges_of_collectives_apart() {
        let fold = |tags: std::ops::Range<i32>| -> HashSet<i32> {
            tags.map(|tag| NARROW.fold(Tag(tag)).0).collect()
        };
        let fixed = fold(-100..0);
        let non_blocking = fold(-3_000_000..-2000);
        let neighbourhood = fold(-(1 << 30) - 1100..-(1 << 30) + 1);
        assert_eq!((fixed.len(), neighbourhood.len()), (100, 1101));
        assert!(fixed.is_disjoint(&non_blocking) && fixed.is_disjoint(&neighbourhood));
        assert!(non_blocking.is_disjoint(&neighbourhood));
        let range = !NARROW.max_tag().0..0;
        assert!(non_blocking.union(&neighbourhood).all(|tag| range.contains(tag)));
        assert!(range.contains(&NARROW.fold(Tag(i32::MIN)).0));
    }
}
