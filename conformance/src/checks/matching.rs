//! Which receive gets which message: the ordering rules of section 3.5 of the MPI standard.

use std::collections::VecDeque;

use tagweave::{Any, Rank, Result, Select, Status, Tag};

use crate::check::{Check, check};
use crate::payload::{Random, assert_bytes, payload};
use crate::ring::{ARRIVALS, Arrival, Ring, TAG, number};

pub(super) const CHECKS: &[Check] = &[
    check!(receive_selects_by_tag),
    check!(receive_selects_by_source).needs_ranks(2),
    check!(every_bit_of_a_tag_counts_up_to_the_largest),
    check!(wildcards_report_the_source_and_the_tag),
    check!(wildcard_takes_the_oldest_waiting_message),
    check!(message_takes_the_oldest_receive_whatever_its_wildcards),
    check!(wildcard_source_keeps_each_senders_order),
    check!(wildcards_take_nothing_from_a_collective),
    check!(order_holds_where_the_protocol_changes),
    check!(order_holds_between_standard_and_synchronous_sends),
    check!(random_traffic_matches_as_a_plain_list_does),
    check!(absent_neighbour_moves_nothing),
];

fn receive_selects_by_tag(ring: &Ring) -> Result<()> {
    let messages: Vec<_> = (0..8).map(|tag| (Tag(tag), tag as u64)).collect();
    ring.with_waiting(&messages, || {
        for (tag, value) in messages.iter().rev() {
            assert_eq!(number(ring, ring.left, *tag)?, *value);
        }
        Ok(())
    })
}

fn receive_selects_by_source(ring: &Ring) -> Result<()> {
    let own = u64::from(ring.me.0);
    ring.scope(|scope| {
        ring.ranks().try_for_each(|to| scope.send(&own, to, TAG).map(drop))?;
        ring.barrier()?;
        for from in ring.ranks().rev() {
            assert_eq!(number(ring, from, TAG)?, u64::from(from.0));
        }
        Ok(())
    })
}

fn every_bit_of_a_tag_counts_up_to_the_largest(ring: &Ring) -> Result<()> {
    let Tag(largest) = ring.session().properties().layout.max_tag();
    assert!(largest >= 32_767, "MPI promises tags up to 32767");
    let bits = (0..=largest.ilog2()).flat_map(|bit| [1 << bit, largest ^ 1 << bit]);
    let messages: Vec<_> = bits.chain([0, largest]).map(|tag| (Tag(tag), tag as u64)).collect();
    ring.with_waiting(&messages, || {
        for (tag, value) in messages.iter().rev() {
            assert_eq!(number(ring, ring.left, *tag)?, *value);
        }
        Ok(())
    })?;
    let status = ring.send_receive(&0u8, ring.right, Tag(largest), &mut 0u8, Any, Any)?;
    assert_eq!(status, ring.status(Tag(largest), 1));
    Ok(())
}

fn wildcards_report_the_source_and_the_tag(ring: &Ring) -> Result<()> {
    for len in ring.protocol_sizes() {
        let (outgoing, mut incoming) = (payload(len, ring.me, len), vec![0u8; len + 1]);
        for (from, tag) in patterns(ring) {
            let status = ring.send_receive(&outgoing, ring.right, TAG, &mut incoming, from, tag)?;
            assert_eq!(status, ring.status(TAG, len), "{from:?}, {tag:?}");
        }
    }
    Ok(())
}

fn wildcard_takes_the_oldest_waiting_message(ring: &Ring) -> Result<()> {
    let tags = [5, 3, 9, 3, 1, 5];
    let messages: Vec<_> = tags.into_iter().map(Tag).zip(0u64..).collect();
    ring.with_waiting(&messages, || {
        assert_eq!(number(ring, Any, Tag(3))?, 1);
        assert_eq!(number(ring, Any, Any)?, 0);
        assert_eq!(number(ring, ring.left, Tag(5))?, 5);
        assert_eq!(number(ring, ring.left, Any)?, 2);
        assert_eq!(number(ring, Any, Any)?, 3);
        assert_eq!(number(ring, Any, Any)?, 4);
        Ok(())
    })
}

fn message_takes_the_oldest_receive_whatever_its_wildcards(ring: &Ring) -> Result<()> {
    let mut random = Random::new(1);
    let mut slots = [u64::MAX; 64];
    ring.scope(|scope| {
        for slot in &mut slots {
            let (from, tag) = patterns(ring)[random.below(4)];
            scope.receive(slot, from, tag)?;
        }
        ring.await_right()?;
        (0..64u64).try_for_each(|serial| ring.send(&serial, ring.right, TAG))
    })?;
    assert!(slots.into_iter().eq(0..64), "the receives got {slots:?}");
    Ok(())
}

fn wildcard_source_keeps_each_senders_order(ring: &Ring) -> Result<()> {
    let len = |serial: usize| if serial % 10 == 3 { 100_000 } else { 1 + serial };
    let messages: Vec<_> = (0..40).map(|serial| payload(len(serial), ring.me, serial)).collect();
    ring.scope(|scope| {
        messages.iter().try_for_each(|message| scope.send(message, Rank(0), TAG).map(drop))?;
        let (mut heard, mut incoming) = (vec![0; ring.size()], vec![0u8; 100_000]);
        for _ in 0..if ring.is_first() { messages.len() * ring.size() } else { 0 } {
            let Status { source, len: got, .. } = ring.receive(&mut incoming, Any, TAG)?;
            let serial = heard[source.index()];
            let case = format_args!("message {serial} of rank {source}");
            assert_bytes(&incoming[..got], &payload(len(serial), source, serial), case);
            heard[source.index()] += 1;
        }
        Ok(())
    })
}

fn wildcards_take_nothing_from_a_collective(ring: &Ring) -> Result<()> {
    let mut receive = ring.start_receive(vec![0u64], Any, Any)?;
    let ranks = ring.all_gather(&[ring.me])?;
    assert!(ranks.into_iter().eq(ring.ranks()));
    ring.barrier()?;
    assert_eq!(receive.test()?, None);
    ring.await_right()?;
    ring.send(&42u64, ring.right, TAG)?;
    assert_eq!(receive.finish()?, (vec![42], ring.status(TAG, 8)));
    Ok(())
}

/// Each small message follows a large one, which it could easily overtake.
fn order_holds_where_the_protocol_changes(ring: &Ring) -> Result<()> {
    let sizes: Vec<_> = ring.protocol_sizes().into_iter().rev().flat_map(|len| [len, 4]).collect();
    let script: Vec<_> = sizes.into_iter().map(|len| Step::exact(ring, len)).collect();
    ARRIVALS.into_iter().try_for_each(|arrival| play(ring, &script, arrival))
}

fn order_holds_between_standard_and_synchronous_sends(ring: &Ring) -> Result<()> {
    let step = |serial: usize| Step {
        synchronous: serial.is_multiple_of(3),
        ..Step::exact(ring, 8 + serial * 300)
    };
    let script: Vec<_> = (0..30).map(step).collect();
    ARRIVALS.into_iter().try_for_each(|arrival| play(ring, &script, arrival))
}

/// The reference is a list that each receive searches from its head.
fn random_traffic_matches_as_a_plain_list_does(ring: &Ring) -> Result<()> {
    for seed in 0..ring.scaled(2, 6) {
        let mut random = Random::new(seed);
        let mut script: Vec<_> = (0..150)
            .map(|_| {
                let longest = [40, 40, 40, 2000, 2000, 80_000][random.below(6)];
                let (tag, synchronous) = (Tag(random.below(5) as i32), random.below(8) == 0);
                Step { tag, synchronous, ..Step::exact(ring, random.below(longest)) }
            })
            .collect();
        let mut waiting: VecDeque<_> = script.iter().map(|step| step.tag).enumerate().collect();
        for step in &mut script {
            let (any_source, any_tag) = (random.below(3) == 0, random.below(3) == 0);
            let wanted = waiting[random.below(waiting.len())].1;
            let place = waiting.iter().position(|(_, tag)| any_tag || *tag == wanted);
            step.gets = place.and_then(|place| waiting.remove(place)).map(|(serial, _)| serial);
            step.pattern = (
                if any_source { Any.into() } else { ring.left.into() },
                if any_tag { Any.into() } else { wanted.into() },
            );
        }
        play(ring, &script, ARRIVALS[seed as usize % 2])?;
    }
    Ok(())
}

fn absent_neighbour_moves_nothing(ring: &Ring) -> Result<()> {
    let (below, above) = (ring.along(-1), ring.along(1));
    assert_eq!(
        (below == Rank::ABSENT, above == Rank::ABSENT),
        (ring.is_first(), ring.me == ring.last())
    );
    let mut heard = Rank::ABSENT.0;
    let status = ring.send_receive(&ring.me.0, above, TAG, &mut heard, below, TAG)?;
    assert_eq!((heard, status.source), (below.0, below));
    assert_eq!(status.len, if ring.is_first() { 0 } else { 4 });

    ring.send_synchronous(&1u8, Rank::ABSENT, TAG)?;
    assert_eq!(ring.probe(Rank::ABSENT, Any)?.source, Rank::ABSENT);
    assert_eq!(ring.receive_vec::<u8>(Rank::ABSENT, TAG)?.0, []);
    Ok(())
}

type Pattern = (Select<Rank>, Select<Tag>);

/// The four ways to ask for a message with [`TAG`] from the left.
fn patterns(ring: &Ring) -> [Pattern; 4] {
    let (left, tag) = (ring.left.into(), TAG.into());
    [(left, tag), (Any.into(), tag), (left, Any.into()), (Any.into(), Any.into())]
}

/// The nth send and the nth receive of a script.
struct Step {
    len: usize,
    tag: Tag,
    synchronous: bool,
    pattern: Pattern,
    /// The step whose message this receive must get, if not its own.
    gets: Option<usize>,
}

impl Step {
    fn exact(ring: &Ring, len: usize) -> Self {
        Self { len, tag: TAG, synchronous: false, pattern: patterns(ring)[0], gets: None }
    }
}

/// Starts all sends and all receives of `script`, and checks what each receive got.
fn play(ring: &Ring, script: &[Step], arrival: Arrival) -> Result<()> {
    let serials = || script.iter().enumerate();
    let gets: Vec<_> = serials().map(|(own, step)| step.gets.unwrap_or(own)).collect();
    let outgoing: Vec<_> = serials().map(|(at, step)| payload(step.len, ring.me, at)).collect();
    let mut incoming: Vec<_> = gets.iter().map(|&serial| vec![0u8; script[serial].len]).collect();
    ring.scope(|scope| {
        let send_all = || {
            script.iter().zip(&outgoing).try_for_each(|(step, message)| match step.synchronous {
                true => scope.send_synchronous(message, ring.right, step.tag).map(drop),
                false => scope.send(message, ring.right, step.tag).map(drop),
            })
        };
        if arrival == Arrival::Unexpected {
            send_all()?;
            ring.await_left()?;
        }
        let receives = script.iter().zip(&mut incoming);
        let receives =
            receives.map(|(step, into)| scope.receive(into, step.pattern.0, step.pattern.1));
        let mut receives = receives.collect::<Result<Vec<_>>>()?;
        if arrival == Arrival::Expected {
            ring.await_right()?;
            send_all()?;
        }
        for (receive, &serial) in receives.iter_mut().zip(&gets) {
            let expected = ring.status(script[serial].tag, script[serial].len);
            assert_eq!(receive.wait(), Ok(expected), "message {serial}, {arrival:?}");
        }
        Ok(())
    })?;
    for (found, serial) in incoming.iter().zip(gets) {
        let expected = payload(found.len(), ring.left, serial);
        assert_bytes(found, &expected, format_args!("message {serial}, {arrival:?}"));
    }
    Ok(())
}
