//! Probes, matched or not.

use tagweave_common::{Error, Status};
use tagweave_pml::{Claimed, Core};

use crate::bridge::{Address, Outcome, Verdict};
use crate::layer::{Layer, layer};

#[unsafe(no_mangle)]
extern "C" fn tagweave_probe(
    address: &Address,
    blocking: bool,
    mut claimed: Option<&mut Option<Box<Claimed>>>,
    outcome: &mut Outcome,
) {
    let layer = layer();
    let mut found = layer.look(&mut layer.pml.lock(), address, claimed.as_deref_mut(), outcome);
    if blocking && found.is_none() {
        found = Some(layer.wait(|core| layer.look(core, address, claimed.as_deref_mut(), outcome)));
    }
    // Programs poll with probes, and all components count on that for their progress.
    if found.is_none() && layer.progress_everything(true) {
        found = layer.look(&mut layer.pml.lock(), address, claimed, outcome);
    }
    match found {
        None => outcome.verdict = Verdict::Pending,
        Some(Ok(())) => {}
        Some(Err(why)) => {
            *outcome = layer.judge_error(why);
            layer.insist(outcome);
        }
    }
}

impl Layer {
    /// `None` if the probe must go on. An error is left to the caller, since the lock is held.
    #[inline(always)]
    fn look(
        &self,
        core: &mut Core,
        address: &Address,
        claimed: Option<&mut Option<Box<Claimed>>>,
        outcome: &mut Outcome,
    ) -> Option<Result<(), Box<Error>>> {
        let found = match claimed {
            None => core.probe(self.incoming(address)),
            Some(slot) => core
                .claim(self.incoming(address))
                .map(|message| message.map(|message| slot.insert(Box::new(message)).status)),
        };
        match found {
            Ok(Some(Status { source, tag, len })) => outcome.succeed(source, tag, len),
            Ok(None) if self.forbids_waiting(address) => *outcome = Outcome::some_member_lost(),
            Ok(None) => return None,
            Err(why) => return Some(Err(why)),
        }
        Some(Ok(()))
    }
}
