//! Kills a random rank at a random moment of mixed traffic. The others go on without it.

use std::thread;
use std::time::Duration;

use libtest_mimic::Trial;
use tagweave::{Error, Rank, Result, Session};
use tagweave_conformance::Random;

use crate::{
    KILLED, PROVIDERS, Role, assert_lost, confined, die, finish, finished, setting, traffic,
};

pub const ROLES: &[Role] = &[("soak", rank)];

const RANKS: usize = 4;

/// Runs the job, and then lists the shared memory that is left.
const SCRIPT: &str = r#"
    "$TAGWEAVE" run --keep-going $OPTIONS "$RANK" || status=$?
    find /dev/shm -mindepth 1 -printf 'left %p\n'
    sed '1d; s/^/left /' /proc/sysvipc/shm
    exit ${status:-0}"#;

/// One test for each provider and seed, so that a name is enough to repeat one.
pub fn tests() -> Vec<Trial> {
    let providers = PROVIDERS.into_iter().chain(["shm,tcp"]);
    let seeds = 0..setting("SOAK_RUNS", 8);
    let trial = |seed, provider| {
        Trial::test(format!("soak_{provider}_{seed}"), move || {
            soak(provider, seed);
            Ok(())
        })
    };
    seeds.flat_map(|seed| providers.clone().map(move |provider| trial(seed, provider))).collect()
}

fn soak(provider: &str, seed: u64) {
    let nodes = provider.split(',').count();
    let job = confined(SCRIPT, "soak")
        .env("OPTIONS", format!("-n {RANKS} --nodes {nodes} --mca pml {provider}"))
        .env("SOAK_SEED", seed.to_string());
    let job = finished(job.exits(KILLED), RANKS - 1);
    assert!(!job.stdout().contains("left "));
}

fn rank() -> Result<()> {
    let mut random = Random::new(setting("SOAK_SEED", 0));
    let victim = Rank(random.below(RANKS) as u32);
    // From the first creation to many rounds in.
    let longest = 500 << random.below(10);
    let life = Duration::from_micros(random.below(longest) as u64);
    let first_round = random.below(1000);

    let session = Session::open()?;
    let everyone = session.group("mpi://WORLD")?;
    let survivors = everyone.exclude([victim])?;
    // Nobody is still opening its session when the clock starts.
    let roll_call = session.create_from_group(&everyone, "roll call");
    if everyone.rank() == Some(victim) {
        thread::spawn(move || {
            thread::sleep(life);
            die()
        });
    }
    match roll_call.and_then(|_| work_until_an_error(&session, first_round)) {
        Err(Error::Revoked) => {}
        other => assert_lost(other, victim.0),
    }
    traffic::rounds(&session.create_from_group(&survivors, "survivors")?, 2)?;
    finish()
}

fn work_until_an_error(session: &Session, first_round: usize) -> Result<()> {
    let mut comm = session.world()?;
    for serial in first_round.. {
        traffic::round(&comm, serial)?;
        if serial % 4 == 0 {
            comm = comm.dup().inspect_err(|_| comm.revoke())?;
        }
    }
    Ok(())
}
