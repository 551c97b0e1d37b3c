//! Probes, matched or not.

use tagweave_common::{Result, Status};
use tagweave_pml::{Claimed, Core, Incoming};

use crate::bridge::{Address, Outcome, Verdict};
use crate::layer::layer;

#[unsafe(no_mangle)]
extern "C" fn tagweave_probe(
    address: &Address,
    blocking: bool,
    mut claimed: Option<&mut Option<Box<Claimed>>>,
    outcome: &mut Outcome,
) {
    let layer = layer();
    // `Some(None)` gives up without a message.
    let mut attempt =
        |core: &mut Core| match look(core, layer.incoming(address), claimed.as_deref_mut()) {
            None => layer.forbids_waiting(address).then_some(None),
            found => Some(found),
        };
    let first = attempt(&mut layer.pml.lock());
    let answer = first.or_else(|| {
        if blocking {
            return Some(layer.wait(&mut attempt));
        }
        // Programs poll with probes, and all components count on that for their progress.
        layer.progress_everything(true);
        attempt(&mut layer.pml.lock())
    });
    match answer {
        None => *outcome = Outcome::bare(Verdict::Pending),
        Some(None) => *outcome = Outcome::some_member_lost(),
        Some(Some(Ok(Status { source, tag, len }))) => outcome.succeed(source, tag, len),
        Some(Some(Err(why))) => {
            *outcome = layer.judge_error(why.into());
            layer.insist(outcome);
        }
    }
}

#[inline(always)]
fn look(
    core: &mut Core,
    incoming: Incoming,
    claimed: Option<&mut Option<Box<Claimed>>>,
) -> Option<Result<Status>> {
    let Some(slot) = claimed else { return core.probe(incoming).transpose() };
    let found = core.claim(incoming).transpose()?;
    Some(found.map(|message| slot.insert(Box::new(message)).status))
}
