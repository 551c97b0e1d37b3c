//! Where outsiders meet a set. They have no member's address, so they speak through PMIx events.
//!
//! An outsider calls for a set by name until it is welcomed. Members answer each call from PMIx's
//! thread, so the caller can tell a set that computes from one that is gone.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tagweave_common::{Error, PeerId, Rank, Result};
use tagweave_pmix::{Address, Bulletin, Client};
use tagweave_pml::{Inbox, Pml};

use super::plan::{Knock, Plan, Ticket};
use super::{decode, encode};

/// The pause between two calls, which starts short because the set may be about to be founded.
const FIRST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);
/// How long calls may go unanswered. Pauses are added up, so a suspended job does not time out.
const PATIENCE: Duration = Duration::from_secs(5);
/// The same before the first answer, in a process that has spawned a job, which may be starting.
const PATIENCE_OF_A_PARENT: Duration = Duration::from_secs(60);

/// One process's side of all that, as a member and as an outsider.
pub(crate) struct Lobby {
    client: Client,
    inbox: Inbox,
    card: Vec<u8>,
    state: Mutex<State>,
    /// The serial number of the last knock. Holding it keeps other threads from knocking.
    serial: Mutex<u32>,
}

#[derive(Default)]
struct State {
    /// The sets that this process is a member of, by name.
    doors: HashMap<String, Door>,
    errand: Option<Waiting>,
    recalled: bool,
    has_spawned: bool,
}

struct Door {
    lineage: u64,
    knocks: BTreeMap<Ticket, Knock>,
    /// Those that are served or whose owners are lost. They get no answer, so their callers give up.
    settled: BTreeSet<Ticket>,
}

/// What this process has heard since it began to call.
struct Waiting {
    set: String,
    /// The lineage that answered first, and the card of one of its members.
    host: Option<(u64, Vec<u8>)>,
    answered: bool,
    welcomes: Vec<Plan>,
}

#[derive(Serialize, Deserialize)]
enum Notice {
    /// The knock goes to one lineage, since two sets of one name must not both let it in.
    Call {
        set: String,
        from: Address,
        knock: Option<(u64, Knock)>,
    },
    Here {
        set: String,
        lineage: u64,
        card: Vec<u8>,
    },
    Welcome(Plan),
}

impl Lobby {
    pub(super) fn open(client: &Client, inbox: &Inbox, card: &[u8]) -> Arc<Self> {
        let lobby = Arc::new(Self {
            client: client.clone(),
            inbox: inbox.clone(),
            card: card.into(),
            state: Mutex::default(),
            serial: Mutex::default(),
        });
        let reader = lobby.clone();
        client.read_bulletins(move |bulletin| reader.read(bulletin));
        lobby
    }

    pub(super) fn client(&self) -> &Client {
        &self.client
    }

    /// Whether the launcher has asked this process to leave.
    pub(super) fn is_recalled(&self) -> bool {
        self.state.lock().recalled
    }

    pub(super) fn note_spawn(&self) {
        self.state.lock().has_spawned = true;
    }

    /// Starts to answer for a set.
    pub(super) fn open_door(&self, set: &str, lineage: u64) {
        let door = Door { lineage, knocks: BTreeMap::new(), settled: BTreeSet::new() };
        self.state.lock().doors.insert(set.into(), door);
    }

    pub(super) fn has_door(&self, set: &str) -> bool {
        self.state.lock().doors.contains_key(set)
    }

    pub(super) fn close_door(&self, set: &str) {
        self.state.lock().doors.remove(set);
    }

    /// The knocks at a set's door. Those that are not `open` any more are forgotten.
    pub(super) fn knocks(&self, set: &str, open: impl Fn(Ticket) -> bool) -> Vec<Knock> {
        let mut state = self.state.lock();
        let Some(Door { knocks, settled, .. }) = state.doors.get_mut(set) else {
            return Vec::new();
        };
        settled.extend(knocks.extract_if(.., |ticket, _| !open(*ticket)).map(|(ticket, _)| ticket));
        knocks.values().cloned().collect()
    }

    /// Forgets the knocks of those who will call no more.
    pub(super) fn forget_callers(&self, set: &str, has_ended: impl Fn(PeerId) -> bool) {
        if let Some(door) = self.state.lock().doors.get_mut(set) {
            door.settled.retain(|ticket| !has_ended(ticket.owner));
        }
    }

    /// Tells a plan to those that it lets in.
    pub(super) fn welcome(&self, plan: Plan, me: PeerId) {
        let others = plan.arrivals().filter(|seat| seat.peer != me);
        let to: Vec<_> = others.filter_map(|seat| seat.contact.as_ref()?.address.clone()).collect();
        if !to.is_empty() {
            self.client.post(Some(&to), encode(&Notice::Welcome(plan)));
        }
    }

    /// Calls at a set, with the knock that `compose` makes of a serial number, until it is let in.
    pub(super) fn enter(
        &self,
        pml: &Pml,
        set: &str,
        compose: impl FnOnce(u32) -> Result<Knock>,
    ) -> Result<Plan> {
        let mut serial = self.serial.lock();
        *serial += 1;
        // Another of the party may be let in before this one has finished composing.
        self.state.lock().errand =
            Some(Waiting { set: set.into(), host: None, answered: false, welcomes: Vec::new() });
        let outcome = compose(*serial).and_then(|knock| self.call(pml, set, &knock));
        self.state.lock().errand = None;
        outcome
    }

    fn call(&self, pml: &Pml, set: &str, knock: &Knock) -> Result<Plan> {
        let (mut lineage, mut pause, mut silence) = (None, FIRST_PAUSE, Duration::ZERO);
        let ticket = knock.ticket;
        let mut patience =
            if self.state.lock().has_spawned { PATIENCE_OF_A_PARENT } else { PATIENCE };
        while silence < patience {
            let knock = lineage.map(|lineage| (lineage, knock.clone()));
            let call = Notice::Call { set: set.into(), from: self.client.address(), knock };
            self.client.post(None, encode(&call));
            let has_news = |waiting: &Waiting| {
                !waiting.welcomes.is_empty() || (lineage.is_none() && waiting.host.is_some())
            };
            pml.wait_until(Some(Instant::now() + pause), |core| {
                core.keep_an_eye_on([ticket.owner]);
                self.state.lock().errand.as_ref().is_some_and(has_news).then_some(())
            });
            let (welcome, host, answered) = {
                let mut state = self.state.lock();
                let waiting = state.errand.as_mut().expect("`enter` has set it");
                (
                    waiting.welcomes.drain(..).find(|plan| ticket.is_served(&plan.served)),
                    waiting.host.clone(),
                    std::mem::take(&mut waiting.answered),
                )
            };
            if let Some(plan) = welcome {
                return Ok(plan);
            }
            if pml.lock().is_lost(ticket.owner) {
                return Err(pml.lock().loss_error(ticket.owner, Some(Rank(0))));
            }
            if let Some((found, card)) = host {
                let unfit = |why| Error::unavailable(format_args!("a member of `{set}` {why}"));
                pml.lock().check_card(&card).map_err(unfit)?;
                (lineage, patience) = (Some(found), PATIENCE);
            }
            silence = if answered { Duration::ZERO } else { silence + pause };
            pause = (pause * 2).min(LONGEST_PAUSE);
        }
        Err(Error::unavailable(format_args!(
            "no member of a set `{set}` has answered for {} s: it has ended, has another name, or has given this process up",
            patience.as_secs()
        )))
    }

    /// Returns the answer to a call.
    fn read(&self, bulletin: Bulletin<'_>) -> Option<(Address, Vec<u8>)> {
        let (mut state, mut reply) = (self.state.lock(), None);
        let notice = match bulletin {
            Bulletin::Posted(bytes) => decode(bytes).ok(),
            Bulletin::Recalled => {
                state.recalled = true;
                None
            }
        };
        match (notice, &mut *state) {
            (Some(Notice::Call { set, from, knock }), State { doors, .. }) => {
                let Door { lineage, knocks, settled } = doors.get_mut(&set)?;
                let own = knock.filter(|(wanted, _)| wanted == lineage);
                if own.as_ref().is_some_and(|(_, knock)| settled.contains(&knock.ticket)) {
                    return None;
                }
                knocks.extend(own.map(|(_, knock)| (knock.ticket, knock)));
                let here = Notice::Here { set, lineage: *lineage, card: self.card.clone() };
                reply = Some((from, encode(&here)));
            }
            (Some(Notice::Here { set, lineage, card }), State { errand: Some(waiting), .. })
                if waiting.set == set =>
            {
                waiting.answered |= waiting.host.get_or_insert((lineage, card)).0 == lineage;
            }
            (Some(Notice::Welcome(plan)), State { errand: Some(waiting), .. }) => {
                waiting.welcomes.push(plan);
            }
            _ => {}
        }
        self.inbox.wake();
        reply
    }
}
