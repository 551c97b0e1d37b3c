//! A small space of CIDs, gone round many times and used up.

use std::collections::VecDeque;

use tagweave::{Any, Builder, Error, Rank, Result, Session};

use crate::{TAG, alone, assert_carries, heap, job};

/// What a layout of 12 bits leaves beside the control CID.
const CIDS: usize = 4095;

/// No round has this number.
const STRAY: u64 = u64::MAX;

fn few_cids() -> Builder {
    Session::builder().set("pml", "shm").set("pml_base_max_cid", &CIDS.to_string())
}

fn ofi_with_12_bits() -> Builder {
    Session::builder().set("pml", "ofi").set("mtl_ofi_tag_mode", "ofi_tag_1")
}

#[test]
fn a_million_cycles_run_in_constant_memory() {
    job(few_cids(), 2, |session| cycle(&session, 1_000_000)).unwrap();
}

#[test]
fn cycles_go_round_the_12_bit_layout_of_ofi() {
    let rank = |session: Session| {
        assert_eq!(session.properties().layout.cid_bits, 12);
        cycle(&session, 5 * CIDS as u64)
    };
    job(ofi_with_12_bits(), 2, rank).unwrap();
}

/// Each communicator is freed with a message in flight, and at another time on each rank.
fn cycle(session: &Session, rounds: u64) -> Result<()> {
    let world = session.world()?;
    let (group, rank) = (world.group(), u64::from(world.rank().0));
    let (mut alive, mut peaks) = (VecDeque::new(), [0; 2]);
    for round in 0..rounds {
        let created = match round % 2 {
            0 => world.dup()?,
            _ => session.create_from_group(&group, "cycle")?,
        };
        assert!((created.local_cid().0 as usize) < CIDS);
        assert_carries(&created, round)?;
        alive.push_back(created);
        while alive.len() as u64 > (round / 7 + rank * 20) % 41 {
            let parting = alive.pop_front().unwrap();
            parting.send(&STRAY, parting.around(1), TAG)?;
        }
        let peak = &mut peaks[usize::from(round > rounds / 4)];
        *peak = heap::held().max(*peak);
    }
    // At a million rounds, that is less than one byte for each.
    let [early, late] = peaks;
    assert!(late - early < 512 << 10, "rank {rank} grew from {early} to {late} bytes");
    Ok(())
}

#[test]
fn a_late_sender_reaches_nobody_while_the_others_go_round_all_cids() {
    let rank = |session: Session| {
        let world = session.world()?;
        let kept = world.dup()?;
        let retired = kept.local_cid();
        let kept = (world.rank() == Rank(0)).then_some(kept);
        // Holding a great many at once makes the lowest free CID sweep the whole space.
        let mut alive = Vec::new();
        for round in 0..3 * CIDS as u64 {
            if let (Some(kept), true) = (&kept, round % 16 == 0) {
                world.ranks().skip(1).try_for_each(|to| kept.send(&STRAY, to, TAG))?;
            }
            let created = world.dup()?;
            assert_ne!(created.local_cid(), retired);
            assert_carries(&created, round)?;
            alive.push(created);
            if alive.len() == CIDS - 2 {
                assert!(alive.drain(..).all(|old| old.try_probe(Any, Any) == Ok(None)));
            }
        }
        // Once the last member has freed it, its CID serves again.
        drop((kept, alive));
        let all = (1..CIDS).map(|_| world.dup()).collect::<Result<Vec<_>>>()?;
        assert_carries(all.iter().find(|created| created.local_cid() == retired).unwrap(), 0)
    };
    job(few_cids(), 3, rank).unwrap();
}

#[test]
fn exhaustion_fails_on_all_members_and_names_the_limit_and_its_parameter() {
    for (settings, parameter) in
        [(few_cids(), "`pml_base_max_cid`"), (ofi_with_12_bits(), "`mtl_ofi_tag_mode`")]
    {
        let rank = |session: Session| {
            let world = session.world()?;
            let hoard =
                (1..if world.rank() == Rank(1) { CIDS } else { 0 }).map(|_| alone(&session));
            let hoard = hoard.collect::<Result<Vec<_>>>()?;
            let errors = [world.dup().err(), session.world().err(), world.split(Some(0), 0).err()];
            assert_carries(&world, 1)?;
            drop(hoard);
            assert_carries(&world.dup()?, 2).map(|()| errors)
        };
        for error in job(settings, 3, rank).unwrap().into_iter().flatten() {
            let Some(Error::Limit(why)) = error else { panic!("{error:?}") };
            assert!(
                why.contains("rank 1 has used all 4095 CIDs") && why.contains(parameter),
                "{why}"
            );
        }
    }
}
