//! A message never reaches another communicator, however CIDs are chosen, freed and reused.

use std::collections::VecDeque;

use tagweave::provider::Capabilities;
use tagweave::provider::parameters::FromValue;
use tagweave::{Any, Communicator, Error, Rank, Result, Session, Tag};

use crate::check::{Check, check};
use crate::payload::{Random, assert_bytes, payload};
use crate::ring::{Ring, TAG, assert_carries, number};

pub(super) const CHECKS: &[Check] = &[
    check!(members_with_different_cids_learn_each_others).needs_ranks(2).unless(cids_are_global),
    check!(message_ahead_of_its_communicator_waits).needs_ranks(2),
    check!(order_holds_while_a_cid_is_looked_up),
    check!(first_use_comes_late_and_out_of_order),
    check!(unreceived_message_never_reaches_a_later_communicator),
    check!(late_sender_never_reaches_a_later_communicator).needs_ranks(2),
    check!(freeing_completes_a_sender_that_nobody_receives_from).needs_ranks(2),
    check!(ranks_free_at_different_times_with_messages_in_flight),
    check!(exhaustion_fails_on_all_members_and_passes).unless(cids_are_plentiful),
];

fn members_with_different_cids_learn_each_others(ring: &Ring) -> Result<()> {
    // Freed CIDs come back at any time, so the ranks might pick the same one by chance.
    let mut held = Vec::new();
    loop {
        let created = ring.session().world()?;
        let cids = created.all_gather(&[created.local_cid()])?;
        assert_carries(&created, 0)?;
        assert_eq!(created.remote_cid(ring.right), Some(cids[ring.right.index()].to_remote()));
        if cids[0] != cids[1] {
            return Ok(());
        }
        assert!(held.len() < 100, "ranks 0 and 1 always get the same CID");
        held.push(created);
        held.extend(ring.is_first().then(|| alone(ring.session())).transpose()?);
    }
}

/// Some rank ends each creation first, and sends at once to those that have not.
fn message_ahead_of_its_communicator_waits(ring: &Ring) -> Result<()> {
    for round in 0..ring.scaled(6, 24) {
        let created = if round % 3 == 0 { ring.session().world()? } else { ring.dup()? };
        created.scope(|scope| {
            created.ranks().try_for_each(|to| scope.send(&round, to, TAG).map(drop))?;
            for from in created.ranks() {
                assert_eq!(number(&created, from, Any)?, round);
            }
            Ok(())
        })?;
    }
    Ok(())
}

/// The first sends wait for the receiver's CID, and the later ones find it known.
fn order_holds_while_a_cid_is_looked_up(ring: &Ring) -> Result<()> {
    let created = ring.session().world()?;
    let sizes = ring.protocol_sizes().into_iter().chain([8; 100]);
    let messages: Vec<_> = sizes.zip(0..).map(|(len, at)| payload(len, ring.me, at)).collect();
    created.scope(|scope| {
        for message in &messages {
            scope.send(message, ring.right, TAG)?.test()?;
        }
        for (serial, message) in messages.iter().enumerate() {
            let expected = payload(message.len(), ring.left, serial);
            let (bytes, _) = created.receive_vec(Any, Any)?;
            assert_bytes(&bytes, &expected, format_args!("message {serial}"));
        }
        Ok(())
    })
}

fn first_use_comes_late_and_out_of_order(ring: &Ring) -> Result<()> {
    let (count, mut random) = (ring.scaled(12, 48), Random::new(ring.me.0.into()));
    let (mut created, mut spacers) = (Vec::new(), Vec::new());
    for serial in 0..count {
        spacers.extend((random.below(2) == 0).then(|| alone(ring.session())).transpose()?);
        // Every rank gets its turn to lead, in a membership that PMIx may not have seen.
        let turned = ring.ranks().cycle().skip(serial % ring.size()).take(ring.size());
        created.push(ring.session().create_from_group(&ring.group().include(turned)?, "late")?);
    }
    let mut sends = Vec::new();
    for serial in random.order(count) {
        let on = &created[serial];
        sends.push(on.start_send(vec![serial as u64], on.around(1), TAG)?);
    }
    for serial in random.order(count) {
        assert_eq!(number(&created[serial], Any, Any)?, serial as u64);
    }
    tagweave::wait_all(&mut sends)
}

fn unreceived_message_never_reaches_a_later_communicator(ring: &Ring) -> Result<()> {
    for round in 0..ring.scaled(20, 150) {
        let created = ring.dup()?;
        assert_carries(&created, round)?;
        created.send(&[u64::MAX; 2], ring.right, TAG)?;
    }
    Ok(())
}

fn late_sender_never_reaches_a_later_communicator(ring: &Ring) -> Result<()> {
    let kept = Some(ring.dup()?).filter(|_| ring.is_first());
    let mut later = VecDeque::new();
    for round in 0..ring.scaled(10, 60) {
        later.push_back(ring.dup()?);
        if let Some(kept) = &kept {
            kept.ranks().skip(1).try_for_each(|to| kept.send(&[u64::MAX; 2], to, TAG))?;
        }
        assert_carries(&later[later.len() - 1], round)?;
        if round % 2 == 1 {
            later.pop_front();
        }
    }
    ring.barrier()?;
    for communicator in &later {
        assert_eq!(communicator.try_probe(Any, Any)?, None);
    }
    Ok(())
}

fn freeing_completes_a_sender_that_nobody_receives_from(ring: &Ring) -> Result<()> {
    let created = ring.dup()?;
    if ring.is_first() {
        let (small, large) = ([0u8; 8], vec![0u8; 2 << 20]);
        for message in [&small[..], &large] {
            created.scope(|scope| {
                scope.send(message, ring.last(), TAG)?;
                scope.send_synchronous(message, ring.last(), TAG).map(drop)
            })?;
        }
    }
    drop(created);
    assert_carries(&ring.dup()?, 0)
}

fn ranks_free_at_different_times_with_messages_in_flight(ring: &Ring) -> Result<()> {
    let (mut random, mut alive) = (Random::new(ring.me.0.into()), Vec::new());
    for round in 0..ring.scaled(20, 150) {
        let created = ring.dup()?;
        assert_carries(&created, round)?;
        alive.push(created);
        let parting = &alive[random.below(alive.len())];
        parting.send(&[u64::MAX; 2], Rank(random.below(ring.size()) as u32), Tag(0))?;
        while !alive.is_empty() && random.below(2) == 0 {
            alive.swap_remove(random.below(alive.len()));
        }
        // Only the message of a communicator's own round may have its tag.
        for communicator in &alive {
            assert_eq!(communicator.try_probe(Any, TAG)?, None);
        }
    }
    Ok(())
}

/// One rank uses up its CIDs alone.
fn exhaustion_fails_on_all_members_and_passes(ring: &Ring) -> Result<()> {
    let mut hoard = Vec::new();
    loop {
        if ring.me == ring.last() {
            hoard.extend(std::iter::from_fn(|| alone(ring.session()).ok()));
        }
        // The others' farewells may free a few more.
        match ring.dup() {
            Ok(created) => hoard.push(created),
            Err(Error::Limit(why)) => {
                assert!(why.contains(&cid_limit(ring.session()).to_string()), "{why}");
                break;
            }
            Err(other) => return Err(other),
        }
    }
    assert_carries(ring, 0)?;
    drop(hoard);
    assert_carries(&ring.dup()?, 1)
}

fn alone(session: &Session) -> Result<Communicator> {
    session.create_from_group(&session.group("mpi://SELF")?, "alone")
}

fn cids_are_global(world: &Communicator) -> Result<Option<String>> {
    let extended = world.session().properties().capabilities.contains(Capabilities::EXTENDED_CID);
    Ok((!extended).then(|| "needs a provider with EXTENDED_CID".into()))
}

fn cids_are_plentiful(world: &Communicator) -> Result<Option<String>> {
    Ok((cid_limit(world.session()) > 1 << 16).then(|| "needs --mca pml_base_max_cid 4095".into()))
}

/// The most communicators that can be alive at once.
fn cid_limit(session: &Session) -> usize {
    let in_the_layout = session.properties().layout.max_cid().0 as usize + 1;
    let setting = session.parameters().iter().find(|it| it.spec.name == "pml_base_max_cid");
    let asked = setting.and_then(|it| usize::from_value(it.spec.kind.parse(&it.text).ok()?));
    asked.map_or(in_the_layout, |asked| asked.min(in_the_layout))
}
