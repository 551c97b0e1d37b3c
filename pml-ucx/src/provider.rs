//! [`Provider`] on a UCP worker.

use std::os::fd::RawFd;
use std::rc::Rc;
use std::time::{Duration, Instant};

use tagweave_common::{
    Arm, Capabilities, Context, Effort, Envelope, Error, Events, Fault, Found, Handle, LocalCid,
    Loss, Notice, Pattern, Peer, PeerId, Properties, Provider, Rank, Received, RecvBuffer, RecvOp,
    Result, SendOp, Sent, Status, Token,
};

use crate::defaults::Situation;
use crate::links::Links;
use crate::losses::Losses;
use crate::queue_watch::{QueueWatch, Verdict};
use crate::ucp::{self, Card, Config, Library, Message, Note, Scale, Signal, Worker};
use crate::{ERROR_HANDLING, KEEP_GOING, LAYOUT, LIBRARY};

/// The least time between two steps of the work that follows a loss.
const TICK: Duration = Duration::from_millis(2);

/// What all of UCX's transports send without a request.
const INLINE: usize = 64;

const BLOCKED: &str = "a killed process has blocked UCX's shared-memory queue (to do without \
                       it, set `mpi_ft_enable` and let UCX_TLS include a network)";

pub struct UcxProvider {
    worker: Rc<Worker>,
    links: Links,
    losses: Losses,
    watch: Option<QueueWatch>,
    /// When the next step of the work that follows a loss is due, if there is such work.
    next_tick: Option<Instant>,
    /// Whether the watch found that nothing more can come from this node.
    blocked: bool,
    notices: Vec<Notice>,
    details: Vec<(&'static str, String)>,
}

impl UcxProvider {
    pub fn open(context: &Context<'_>) -> Result<Self> {
        let library = Library::load(context.parameters.get(&LIBRARY).as_deref())?;
        let refuse = |failure| {
            Error::unavailable(format!(
                "UCX {} cannot start: {failure} (check the UCX_* variables against `ucx_info -d`)",
                library.version
            ))
        };
        let mut config = Config::read(library).map_err(refuse)?;
        let variables: Vec<String> =
            std::env::vars_os().filter_map(|(name, _)| name.into_string().ok()).collect();
        let mut made = Vec::new();
        let situation = Situation {
            version: library.numbers,
            variables: &variables,
            configuration: &config.text(),
            ports: &crate::ports(context.devices),
            keep_going: context.parameters.get(&KEEP_GOING),
            shared_file_room: tagweave_host::room_for_shared_files()
                / u64::from(context.local_size.max(1)),
        };
        for (name, value) in situation.defaults() {
            // Newer versions refuse a name that they do not know.
            if config.set(name, &value).is_ok() {
                made.push(format!("UCX_{name}={value}"));
            }
        }
        let scale = Scale { processes: context.job_size, per_node: context.local_size };
        let handle_errors = context.parameters.get(&ERROR_HANDLING);
        let worker = ucp::Context::open(&config, scale)
            .and_then(|ucp| Worker::open(&ucp, context.me, handle_errors))
            .map_err(refuse)?;
        let details = vec![
            ("library", library.path.display().to_string()),
            ("version", library.version.clone()),
            ("transports", worker.context.transports().join(", ")),
            ("defaults", made.join(" ")),
        ];
        Ok(Self {
            worker,
            links: Links::default(),
            losses: Losses::default(),
            watch: None,
            next_tick: None,
            blocked: false,
            notices: Vec::new(),
            details,
        })
    }

    /// Once a peer is gone, a new receive may match the first part of its last message.
    #[inline(never)]
    fn checked(
        &mut self,
        receive: impl FnOnce(&Worker) -> Result<Received, Fault>,
    ) -> Result<Received, Fault> {
        let received = receive(&self.worker);
        if self.losses.any_gone()
            && let Ok(Received::Posted(handle)) = received
        {
            self.examine(handle);
        }
        received
    }

    #[cold]
    fn examine(&mut self, receive: Handle) {
        match self.worker.transfer(receive) {
            Some(transfer) if self.blocked && transfer.message == Message::Awaited => {
                self.worker.withdraw(receive, transfer.token, Fault::Transport(BLOCKED));
            }
            Some(transfer) => self.losses.examine(&self.worker, &transfer, &mut self.notices),
            None => {}
        }
    }

    #[cold]
    fn attend(&mut self, effort: Effort, events: &mut Events) -> bool {
        let due =
            effort == Effort::Thorough && self.next_tick.is_some_and(|tick| Instant::now() >= tick);
        let moved = due && self.worker.drain();
        for signal in self.worker.take_signals() {
            self.heed(signal);
        }
        if due {
            self.tick(moved);
        }
        if self.losses.any_in_reach() {
            self.losses.withhold(&self.worker);
        }
        let noticed = !self.notices.is_empty();
        events.notices.append(&mut self.notices);
        moved || noticed
    }

    fn heed(&mut self, signal: Signal) {
        let (peer, loss) = match signal {
            Signal::Note(Note::Hello, card) => {
                if self.agrees_with(&card) {
                    self.greet(&card);
                }
                if self.blocked {
                    self.give_up();
                }
                return;
            }
            Signal::Note(Note::Echo, _) => return self.watch = None,
            Signal::Note(Note::Farewell, card) => (card.owner(), Loss::Failed(BLOCKED.into())),
            Signal::Note(Note::Parting, card) => {
                self.losses.rule_out(card.owner(), &self.worker, &mut self.notices);
                (card.owner(), Loss::Failed("has given this rank up".into()))
            }
            // UCX cannot tell a crash from an orderly end. The launcher can, and will say so.
            Signal::Broken(peer, failure) if failure.may_be_exit() => {
                // Within a node, only the other end's close or exit breaks a connection.
                if self.links.shares_memory(peer) {
                    self.note_end(peer);
                }
                (peer, Loss::Exited)
            }
            Signal::Broken(peer, failure) => (peer, Loss::Failed(format!("UCX: {failure}"))),
        };
        if self.links.mark_broken(peer) {
            self.notices.push(Notice::Lost(peer, loss));
        }
    }

    fn greet(&mut self, card: &Card) {
        if !self.losses.is_lost(card.owner()) {
            self.links.greet(&self.worker, card);
        } else if !self.losses.is_ruled_out(card.owner()) {
            // It was given up before it connected, so there is an endpoint to wind up after all.
            self.links.adopt(&self.worker, card);
            self.lose_peer(card.owner());
        }
    }

    fn tick(&mut self, moved: bool) {
        self.losses.tick(&self.worker, &mut self.links, &mut self.notices);
        let verdict = self.watch.as_mut().map(|watch| watch.tick(&self.worker, moved));
        self.watch.take_if(|_| verdict != Some(Verdict::Undecided));
        if verdict == Some(Verdict::Blocked) {
            self.give_up();
        }
        let unfinished =
            self.losses.in_progress() || self.losses.any_in_reach() || self.watch.is_some();
        self.next_tick = unfinished.then(|| Instant::now() + TICK);
    }

    /// Leaves the job, so that neither this process nor a peer waits for what cannot arrive.
    fn give_up(&mut self) {
        self.blocked = true;
        for transfer in self.worker.transfers() {
            self.worker.withdraw(transfer.handle, transfer.token, Fault::Transport(BLOCKED));
        }
        let peers = self.links.bid_farewell(self.worker.card.owner());
        let loss = |peer| Notice::Lost(peer, Loss::Failed(BLOCKED.into()));
        self.notices.extend(peers.into_iter().map(loss));
    }

    fn unless_blocked<T>(&self, found: Option<T>) -> Result<Option<T>, Fault> {
        if found.is_none() && self.blocked { Err(Fault::Transport(BLOCKED)) } else { Ok(found) }
    }

    fn agrees_with(&self, card: &Card) -> bool {
        card.handles_errors() == self.worker.card.handles_errors()
    }
}

impl Provider for UcxProvider {
    fn properties(&self) -> Properties {
        Properties {
            layout: LAYOUT,
            capabilities: Capabilities::EXTENDED_CID,
            layout_parameter: None,
            details: self.details.clone(),
        }
    }

    fn address(&self) -> Vec<u8> {
        self.worker.card.bytes().into()
    }

    fn add_peer(&mut self, peer: &Peer<'_>) -> Result<String> {
        let refuse = |why: String| Error::system(format_args!("reach {} by UCX", peer.id), why);
        let card = Card::parse(peer.address).filter(|card| card.owner() == peer.id);
        let card = card.ok_or_else(|| refuse("its address is not one of UCX".into()))?;
        if self.blocked {
            return Err(refuse(BLOCKED.into()));
        }
        if !self.agrees_with(&card) {
            return Err(refuse(format!("set `{}` alike in both", ERROR_HANDLING.spec.name)));
        }
        match self.links.connect(&self.worker, &card) {
            Ok(endpoint) => Ok(format!("ucx ({})", endpoint.transports().join(", "))),
            Err(failure) if failure.may_be_exit() => {
                self.notices.push(Notice::Lost(peer.id, Loss::Exited));
                Ok(format!("ucx, which finds it gone ({failure})"))
            }
            Err(failure) => Err(refuse(format!(
                "{failure} (do UCX_TLS and UCX_NET_DEVICES leave a way to it?)"
            ))),
        }
    }

    fn lose_peer(&mut self, peer: PeerId) {
        self.links.mark_broken(peer);
        self.losses.begin(peer, &self.links);
        // A note that is on its way proves nothing about this loss.
        self.watch = (!self.blocked).then(QueueWatch::default);
        self.next_tick.get_or_insert_with(Instant::now);
    }

    fn note_end(&mut self, peer: PeerId) {
        self.links.spare_parting(peer);
        self.losses.rule_out(peer, &self.worker, &mut self.notices);
    }

    fn held_for(&self) -> Vec<PeerId> {
        self.losses.held_for(&self.worker)
    }

    fn send(&mut self, send: &SendOp) -> Result<Sent, Fault> {
        self.links.for_sending(send.peer).ok_or(Fault::PeerLost(send.peer))?.send(send)
    }

    fn inject_limit(&self) -> usize {
        INLINE
    }

    fn inject(&mut self, peer: PeerId, envelope: &Envelope, bytes: &[u8]) -> bool {
        self.links.for_sending(peer).is_some_and(|endpoint| endpoint.inject(envelope, bytes))
    }

    fn receive(&mut self, receive: &RecvOp) -> Result<Received, Fault> {
        if self.losses.any_gone() {
            return self.checked(|worker| worker.receive(receive));
        }
        self.worker.receive(receive)
    }

    fn probe(&mut self, pattern: &Pattern, _: Option<PeerId>) -> Result<Option<Status>, Fault> {
        self.unless_blocked(self.worker.probe(pattern))
    }

    fn claim(&mut self, pattern: &Pattern, _: Option<PeerId>) -> Result<Option<Found>, Fault> {
        self.unless_blocked(self.worker.claim(pattern))
    }

    fn receive_claimed(
        &mut self,
        message: Handle,
        buffer: RecvBuffer,
        token: Token,
    ) -> Result<Received, Fault> {
        self.checked(|worker| worker.receive_claimed(message, buffer, token))
    }

    fn cancel(&mut self, receive: Handle, token: Token) {
        self.worker.withdraw(receive, token, Fault::Cancelled);
    }

    fn progress(&mut self, effort: Effort, events: &mut Events) -> bool {
        let mut moved = self.worker.progress();
        if self.worker.has_signals() || self.next_tick.is_some() || !self.notices.is_empty() {
            moved |= self.attend(effort, events);
        }
        self.worker.take_completions(&mut events.completions) || moved
    }

    fn arm(&mut self, descriptors: &mut Vec<RawFd>) -> Arm {
        // The first refusal may only be the echo of an event that has been handled.
        for _ in 0..2 {
            if self.worker.progress()
                || self.worker.has_completions()
                || self.worker.has_signals()
                || !self.notices.is_empty()
            {
                return Arm::Busy;
            }
            if let Some(descriptor) = self.worker.arm() {
                descriptors.push(descriptor);
                // Ticks also go on while a lost peer is in reach, but those have nothing to do.
                let has_steps = self.losses.in_progress() || self.watch.is_some();
                return if has_steps { Arm::PollOnly } else { Arm::Sleep };
            }
        }
        // UCX waits for room in a peer's queue, which no descriptor shows.
        Arm::PollOnly
    }

    fn flush(&mut self) -> Vec<PeerId> {
        self.links.flush(&self.worker)
    }

    fn introduce(&mut self, cid: LocalCid, rank: Rank, peer: Option<PeerId>) {
        self.losses.introduce(&self.worker, cid, rank, peer);
    }
}
