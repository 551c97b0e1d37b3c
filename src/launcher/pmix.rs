//! Any launcher that speaks PMIx: `tagweave run`, `prterun`, `mpirun` or `srun --mpi=pmix`.

use std::io::{self, Write};
use std::sync::Arc;

use parking_lot::Mutex;
use tagweave_common::{Error, LocalCid, Loss, Parameters, PeerId, Result};
use tagweave_pmix::{Client, ContextId, Event};
use tagweave_pml::{Inbox, Members, News, Runtime};

use super::{GroupCallback, Launcher, Placement};

/// The process's one connection, and how many starts have used it.
static CONNECTION: Mutex<Option<(Client, u32)>> = Mutex::new(None);

static LOSSES: Mutex<Losses> = Mutex::new(Losses { inbox: None, earlier: Vec::new() });

struct Pmix {
    client: Client,
    /// A start that fails does so on all ranks, and they may try again. PMIx keeps serving a
    /// key's first value, so each start has keys of its own.
    start: u32,
}

struct Cards {
    client: Client,
    key: String,
}

struct Losses {
    inbox: Option<Inbox>,
    earlier: Vec<(PeerId, Loss)>,
}

/// Connects to the launcher, if one started this process.
pub(super) fn connect(parameters: &Parameters) -> Result<Option<Arc<dyn Launcher>>> {
    if !tagweave_pmix::is_launched()? {
        return Ok(None);
    }
    let mut connection = CONNECTION.lock();
    let (client, starts) = match &mut *connection {
        Some(connection) => connection,
        none => none.insert((Client::connect(parameters, hear)?, 0)),
    };
    *starts += 1;
    Ok(Some(Arc::new(Pmix { client: client.clone(), start: *starts })))
}

fn hear(event: Event) {
    match event {
        Event::Ended(peer, loss) => match &mut *LOSSES.lock() {
            Losses { inbox: Some(inbox), .. } => inbox.post(News::Ended(peer, loss)),
            Losses { earlier, .. } => earlier.push((peer, loss)),
        },
        Event::ServerLost => exit_now(1, "the launcher is gone, so this rank exits"),
    }
}

/// Runs no exit handlers: they would call PMIx, whose own thread this may be.
#[allow(unsafe_code)]
fn exit_now(status: u8, why: &str) -> ! {
    // Standard error has often gone with the launcher.
    let _ = io::stderr().write_all(format!("tagweave: {why}\n").as_bytes());
    // SAFETY: `_exit` has no preconditions.
    unsafe { libc::_exit(status.into()) }
}

impl Pmix {
    fn key(&self, name: &str) -> String {
        format!("{name}@{}", self.start)
    }
}

impl Launcher for Pmix {
    fn placement(&self) -> Placement {
        let job = self.client.job();
        Placement {
            me: job.me,
            job_size: job.size,
            local_size: job.local_size,
            local_rank: job.local_rank,
            one_machine: job.one_machine,
            node: job.node,
        }
    }

    fn share(&self, entries: &[(&str, &[u8])]) -> Result<()> {
        entries.iter().try_for_each(|(key, value)| self.client.put(&self.key(key), value))?;
        self.client.commit()?;
        // Values stay where they are until someone asks, so that start-up does not grow with the job.
        self.client.fence(!self.client.fetches_on_demand())
    }

    fn read(&self, index: u32, key: &str) -> Result<Vec<u8>> {
        self.client.get(PeerId { index, ..self.client.job().me }, &self.key(key))
    }

    fn runtime(&self, card_key: String, inbox: &Inbox) -> Result<Box<dyn Runtime>> {
        let mut losses = LOSSES.lock();
        losses.earlier.drain(..).for_each(|(peer, loss)| inbox.post(News::Ended(peer, loss)));
        losses.inbox = Some(inbox.clone());
        Ok(Box::new(Cards { client: self.client.clone(), key: self.key(&card_key) }))
    }

    fn process_sets(&self) -> Result<Vec<String>> {
        Ok(self.client.process_sets())
    }

    fn process_set(&self, name: &str) -> Result<Members> {
        let unlisted = || {
            Error::unavailable(format_args!("the launcher does not list the members of `{name}`"))
        };
        self.client.process_set(name).map(Members::from_iter).ok_or_else(unlisted)
    }

    fn check_groups(&self) -> Result<(), String> {
        self.client.check_groups()
    }

    fn construct_group(&self, name: &str, members: &Members, cid: LocalCid, done: GroupCallback) {
        let members: Vec<_> = members.iter().collect();
        self.client.construct(name, &members, cid, |context| done(context.map(|ContextId(id)| id)));
    }

    fn elastic_client(&self) -> Result<&Client> {
        self.client.check_elastic().map(|()| &self.client)
    }

    fn end_job(&self, status: u8, why: &str) {
        self.client.abort(status.into(), why);
        exit_now(status, why);
    }

    fn finalize(&self) {
        self.client.finalize();
    }
}

impl Runtime for Cards {
    fn request_card(&mut self, peer: PeerId, inbox: &Inbox) {
        // Such a peer is one that a move is letting in, and its card comes with the move's plan.
        if !self.client.can_name(peer) {
            return;
        }
        let (inbox, same_node) = (inbox.clone(), self.client.is_local(peer));
        self.client.get_then(peer, &self.key, move |card| {
            let card = card.map_err(|cause| format!("has no address: {cause}"));
            inbox.post(News::Card { peer, card, same_node });
        });
    }

    fn request_cid(&mut self, group: u64, peer: PeerId, inbox: &Inbox) {
        let inbox = inbox.clone();
        self.client.remote_cid(peer, ContextId(group), move |cid| {
            let cid = cid.map_err(|cause| format!("has no CID in the group's info: {cause}"));
            inbox.post(News::Cid { group, peer, cid });
        });
    }
}
