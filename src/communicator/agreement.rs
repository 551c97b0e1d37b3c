//! How the members of a new communicator pick their CIDs and learn each other's.
//!
//! Each takes its own lowest free CID, and one exchange over the fabric tells it to all. A member
//! that expects PMIx to carry the CIDs keeps its own back; what the first member does decides.

use std::hash::{Hash, Hasher};
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use siphasher::sip::SipHasher13;
use tagweave_common::{Capabilities, Error, LocalCid, Rank, Result};
use tagweave_pml::parameters::CID_EXCHANGE;
use tagweave_pml::{Members, Run, Word};

use crate::process::Process;

/// What a member says in place of a CID.
const EXHAUSTED: u32 = u32::MAX;
const KEPT_BACK: u32 = u32::MAX - 1;

/// How long a member without a CID waits for farewells that are already on their way.
const RECLAIM_TIME: Duration = Duration::from_millis(100);

/// The way in which a communicator's members learn each other's CIDs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CidExchange {
    /// From PMIx group info, each on first contact.
    Pmix,
    /// From the members themselves, during creation.
    Fabric,
}

/// One creation, as one member takes part in it.
pub(super) struct Proposal<'a> {
    pub(super) process: &'a Process,
    /// What tells this creation from others that run at the same time.
    pub(super) key: u64,
    pub(super) everyone: &'a Members,
    /// The communicator that it derives from, whose revocation ends it.
    pub(super) parent: Option<LocalCid>,
    /// Two more numbers for the others to see.
    pub(super) extra: [u32; 2],
}

pub(crate) struct Agreement {
    pub(crate) cid: LocalCid,
    /// A name that no other creation has.
    pub(crate) id: u64,
    /// Every member's CID, the first member's serial number, and every member's `extra`.
    pub(crate) runs: Vec<Run>,
    /// The PMIx group that has the CIDs, if `runs` has not.
    pub(crate) group: Option<u64>,
}

impl Proposal<'_> {
    /// If this fails halfway, others may have succeeded and may send to the CID that was offered,
    /// so that one is never used again.
    pub(super) fn agree(&self) -> Result<Agreement> {
        let pml = &self.process.pml;
        let extended = pml.properties().capabilities.contains(Capabilities::EXTENDED_CID);
        let leader = self.everyone.get(Rank(0));
        let leads = leader == Some(self.process.placement.me);
        let serial = if leads { self.process.serial.fetch_add(1, Ordering::Relaxed) } else { 0 };
        let mut keep_back = extended && self.expects_pmix()?;
        let mut reclaimed = false;
        let mut offer = pml.lock().allocate_cid(LocalCid(0));
        loop {
            let said = offer.map_or(EXHAUSTED, |cid| if keep_back { KEPT_BACK } else { cid.0 });
            let abandon = |_: &Error| offer.into_iter().for_each(|cid| pml.lock().abandon_cid(cid));
            let runs =
                self.exchange([said, serial, self.extra[0], self.extra[1]]).inspect_err(abandon)?;
            let highest = runs.iter().map(|run| run.word[0]).max().unwrap_or(said);
            let id = hash((leader, runs[0].word[1]));
            match offer {
                Some(cid) if highest != EXHAUSTED => {
                    if runs[0].word[0] == KEPT_BACK {
                        return Ok(Agreement {
                            cid,
                            id,
                            runs,
                            group: Some(self.construct_group(id, cid).inspect_err(abandon)?),
                        });
                    } else if highest == KEPT_BACK {
                        keep_back = false;
                    } else if extended || runs.iter().all(|run| run.word[0] == highest) {
                        return Ok(Agreement { cid, id, runs, group: None });
                    } else {
                        let mut core = pml.lock();
                        core.release_cid(cid);
                        offer = core.allocate_cid(LocalCid(highest));
                    }
                }
                _ => {
                    offer.into_iter().for_each(|cid| pml.lock().release_cid(cid));
                    if std::mem::replace(&mut reclaimed, true) {
                        let before = runs.iter().take_while(|run| run.word[0] != EXHAUSTED);
                        let rank: u32 = before.map(|run| run.count).sum();
                        return Err(pml.lock().out_of_cids(format_args!("rank {rank}")));
                    }
                    offer = self.reclaim()?;
                }
            }
        }
    }

    /// PMIx is the way for a membership's first `create_from_group`, where it can be trusted.
    fn expects_pmix(&self) -> Result<bool> {
        let Process { launcher, placement, parameters, constructed, comm_log, .. } = self.process;
        // The launcher has not named the members of a versioned set that other launches started.
        let spans_jobs = || self.everyone.iter().any(|peer| peer.job != placement.me.job);
        if self.parent.is_some() || self.everyone.len() == 1 || spans_jobs() {
            return Ok(false);
        }
        let seen = || constructed.lock().contains(&hash(self.everyone));
        match parameters.get(&CID_EXCHANGE) {
            "fabric" => Ok(false),
            "pmix" => launcher.check_groups().map(|()| true).map_err(|why| {
                Error::unavailable(format_args!("`cid_exchange = pmix` cannot work: {why}"))
            }),
            _ if seen() => Ok(false),
            _ => Ok(launcher
                .check_groups()
                .map_err(|why| comm_log.say(format_args!("CIDs go over the fabric: {why}")))
                .is_ok()),
        }
    }

    fn exchange(&self, word: Word) -> Result<Vec<Run>> {
        let pml = &self.process.pml;
        pml.lock().exchange(self.key, self.everyone.clone(), word)?;
        pml.wait(|core| {
            core.take_exchange(self.key).or_else(|| {
                self.parent.is_some_and(|parent| core.is_revoked(parent)).then(|| {
                    core.cancel_exchange(self.key);
                    Err(Error::Revoked)
                })
            })
        })
    }

    /// Has all members say which communicators they have freed, and tries for a CID again.
    fn reclaim(&self) -> Result<Option<LocalCid>> {
        let pml = &self.process.pml;
        pml.lock().announce_retired();
        pml.flush();
        self.exchange(Word::default())?;
        Ok(pml
            .wait_until(Some(Instant::now() + RECLAIM_TIME), |core| core.allocate_cid(LocalCid(0))))
    }

    fn construct_group(&self, id: u64, cid: LocalCid) -> Result<u64> {
        let Process { pml, launcher, constructed, comm_log, timing, .. } = self.process;
        let (membership, began) = (hash(self.everyone), Instant::now());
        let name = format!("tagweave-{membership:016x}-{id:016x}");
        comm_log.say(format_args!("CID {cid}: publishing it in the PMIx group {name}"));
        let (answer, done) = self.process.expect_answer();
        launcher.construct_group(&name, self.everyone, cid, Box::new(done));
        // PMIx itself would wait for ever for a member that has died, so each watches the next.
        let next = self
            .everyone
            .rank_of(self.process.placement.me)
            .and_then(|own| self.everyone.get(Rank((own.0 + 1) % self.everyone.len() as u32)));
        let group = pml.wait(|core| {
            core.keep_an_eye_on(next);
            core.failure_among(self.everyone).map(Err).or_else(|| answer.get().cloned())
        })?;
        constructed.lock().insert(membership);
        timing.say(format_args!("timing: constructing a PMIx group took {:.1?}", began.elapsed()));
        Ok(group)
    }
}

/// A hash that every process computes alike.
pub(crate) fn hash(value: impl Hash) -> u64 {
    let mut hasher = SipHasher13::new();
    value.hash(&mut hasher);
    hasher.finish()
}
