//! Process sets that grow, shrink and heal. `docs/elastic.md` describes the protocol.

mod agreement;
mod bubble;
mod lobby;
mod outside;
mod plan;
mod version;

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};
use std::{env, fmt};

use serde::Serialize;
use serde::de::DeserializeOwned;
use tagweave_common::{Error, Loss, PeerId, Result};
use tagweave_pmix::{Errand, Role, Standing};
use tagweave_pml::Core;

use self::agreement::Move;
pub(crate) use self::lobby::Lobby;
use self::plan::{Answer, Knock, Plan, Seat, Ticket};
pub use self::version::Version;
use crate::communicator::hash;
use crate::process::Process;
use crate::{Communicator, Session};

/// The sets that a process has joined, by name, each with its current bubble.
pub(crate) type Joined = HashMap<String, Weak<Communicator>>;

/// This process's membership of a set whose members come and go.
///
/// The set has numbered [`Version`]s, and each has a communicator of its own: its *bubble*. All
/// members see the same versions in the same order. When the set [has changed](Self::has_changed),
/// or an operation in the bubble has failed, each member calls [`advance`](Self::advance).
///
/// ```
/// use tagweave::Rank;
///
/// tagweave::local(3, |session| {
///     let mut set = session.join("workers")?;
///     let bubble = set.advance()?;
///     if bubble.rank() == Rank(0) {
///         return Ok(set.leave());
///     }
///     let bubble = set.advance()?;
///     assert_eq!((bubble.size(), set.version().left.size()), (2, 1));
///     Ok(())
/// })?;
/// # Ok::<(), tagweave::Error>(())
/// ```
///
/// Dropping it leaves the set too, but lets the others finish what they do in the bubble.
pub struct ElasticSet {
    session: Session,
    name: String,
    /// Without one, the set can still shrink.
    lobby: Option<Arc<Lobby>>,
    state: State,
    version: Version,
    bubble: Option<Arc<Communicator>>,
    visit: Option<Communicator>,
    /// Processes that have left or visited. Their connections are released when they are found gone.
    outsiders: Vec<PeerId>,
    replaces: bool,
    /// Whether the program has seen that it is asked to leave.
    knows_of_recall: AtomicBool,
}

enum State {
    /// Owes no roll call an answer: it is yet to be let in, or has given one.
    Between,
    Member(Plan),
    /// A move has failed, for this reason.
    Out(Error),
}

impl Session {
    /// Takes up this process's place in the versioned set `name`. It is local; the first
    /// [`advance`](ElasticSet::advance) gives the first communicator.
    ///
    /// A process that was started to grow that set becomes a newcomer. Any other founds it, together
    /// with the launcher's process set of that name or, if there is none, with its whole job.
    pub fn join(&self, name: &str) -> Result<ElasticSet> {
        let process = &self.0.process;
        tagweave_pmix::check_set_name(name).map_err(|why| {
            Error::argument(format_args!("a set cannot be named `{name}`: {why}"))
        })?;
        if process.joined.lock().contains_key(name) {
            return Err(Error::argument(format_args!("this process has joined `{name}` before")));
        }
        let errand = Errand::own().filter(|errand| errand.set == name);
        let state = if errand.is_some() { State::Between } else { self.found(name)? };
        process.joined.lock().insert(name.into(), Weak::new());
        let set = ElasticSet {
            session: self.clone(),
            name: name.into(),
            lobby: self.lobby().ok().cloned(),
            state,
            version: Version::of(&Plan::default(), process.placement.me),
            bubble: None,
            visit: None,
            outsiders: Vec::new(),
            replaces: errand.is_some_and(|errand| errand.replaces),
            knows_of_recall: AtomicBool::new(false),
        };
        if let State::Member(plan) = &set.state {
            set.open_door(plan);
            set.report(Role::Founding);
        }
        Ok(set)
    }

    /// Revokes the current bubble of the set `name`, so that all members' operations in it fail and
    /// the set [has changed](ElasticSet::has_changed). It suits an [error handler](Self::on_error).
    ///
    /// ```
    /// # let session = tagweave::Session::open()?;
    /// session.on_error(|session, _| session.start_move("workers"));
    /// # Ok::<(), tagweave::Error>(())
    /// ```
    pub fn start_move(&self, name: &str) {
        let bubble = self.0.process.joined.lock().get(name).and_then(Weak::upgrade);
        bubble.inspect(|bubble| bubble.revoke());
    }

    fn found(&self, name: &str) -> Result<State> {
        let world = self.group(crate::session::WORLD)?;
        let listed = self.process_sets()?.iter().any(|other| other == name);
        let founders = if listed { self.group(name)?.intersection(&world) } else { world };
        if founders.rank().is_none() {
            return Err(Error::argument(format_args!(
                "the launcher's set `{name}` does not hold this process, which can only `visit` it"
            )));
        }
        Ok(State::Member(Plan::of_founders(hash((name, &founders.members)), founders.members())))
    }
}

impl ElasticSet {
    /// Moves to the next version, and returns its bubble. All members that stay call this, and it
    /// waits for them; it does not wait for one that has left or died.
    ///
    /// The old bubble is revoked first, which frees the members that wait in it. Its resources are
    /// released once all members have dropped it. A death never makes this fail: the new version
    /// lacks the dead member, or else has changed already. After an error the process is no member.
    pub fn advance(&mut self) -> Result<Arc<Communicator>> {
        if let State::Out(error) = &self.state {
            return Err(error.clone());
        }
        self.burst();
        self.try_to_advance().inspect_err(|error| self.withdraw(State::Out(error.clone()), false))
    }

    /// The version that this process has last moved to.
    pub fn version(&self) -> &Version {
        &self.version
    }

    /// Whether it is time to [`advance`](Self::advance): a member has died, left or begun to move,
    /// someone waits to be let in, or this process has been asked to leave. It never waits.
    pub fn has_changed(&self) -> bool {
        let mut core = self.process().pml.lock();
        core.progress();
        self.sees_change(&mut core)
    }

    /// As [`has_changed`](Self::has_changed), but waits for a change for up to `timeout`.
    pub fn wait_for_change(&self, timeout: Duration) -> bool {
        let changed = |core: &mut Core| self.sees_change(core).then_some(());
        self.process().pml.wait_until(Instant::now().checked_add(timeout), changed).is_some()
    }

    /// Has the launcher start `count` more processes with this one's command line. It returns when
    /// they exist; the set changes when they have joined it. Any one member may call this.
    pub fn grow(&self, count: u32) -> Result<()> {
        self.recruit(count, false)
    }

    /// As [`grow`](Self::grow), but the new processes know themselves for replacements.
    pub fn replace(&self, count: u32) -> Result<()> {
        self.recruit(count, true)
    }

    /// Whether this process was started in place of one that died.
    pub fn is_replacement(&self) -> bool {
        self.replaces
    }

    /// Whether `tagweave shrink` has asked this process to [`leave`](Self::leave). It is killed if
    /// it has not exited by the deadline.
    pub fn is_asked_to_leave(&self) -> bool {
        let asked = self.lobby().is_some_and(Lobby::is_recalled);
        self.knows_of_recall.store(asked, Relaxed);
        asked
    }

    /// Leaves the set and revokes the bubble, so that the others move on. As a short send does,
    /// it may wait for a member to make some call, but never for its move.
    pub fn leave(mut self) {
        self.burst();
        self.withdraw(State::Between, true);
    }

    /// The intercommunicator with the processes that [visit](Communicator::visit) this version, if
    /// any do. It outlasts later moves; one that is not taken before the next move is revoked.
    pub fn take_visitors(&mut self) -> Option<Communicator> {
        self.visit.take()
    }

    fn try_to_advance(&mut self) -> Result<Arc<Communicator>> {
        let seat = self.session.reserve_seat()?;
        let plan = self.next_plan(&seat).inspect_err(|_| self.session.abandon_seat(&seat))?;
        let [bubble, visit] = self.session.build(&plan, &seat)?;
        let bubble = Arc::new(bubble.expect("the plan has a seat for this process"));
        self.process().joined.lock().insert(self.name.clone(), Arc::downgrade(&bubble));

        let died = plan.died();
        self.outsiders.extend(plan.left.iter().chain(plan.visitors.iter().map(|seat| &seat.peer)));
        self.outsiders.sort_unstable();
        self.outsiders.dedup();
        let mut core = self.session.0.process.pml.lock();
        for &peer in &died {
            core.lose(
                peer,
                Loss::Failed(format!("was given up by the members of `{}`", self.name)),
            );
        }
        self.outsiders.retain(|peer| !core.is_lost(*peer));
        self.lobby().inspect(|lobby| lobby.forget_callers(&self.name, |peer| core.has_ended(peer)));
        self.departure(&plan).expect(&mut core);
        core.announce_retired();
        drop(core);
        self.process().release_orphans();

        self.version = Version::of(&plan, seat.peer);
        let joined = self.version.joined.members().collect();
        self.report(Role::Member { version: plan.number, rank: bubble.rank().0, joined, died });
        // Newcomers pass it on too: the old members may all have died after telling only some.
        self.lobby().inspect(|lobby| lobby.welcome(plan.clone(), seat.peer));
        (self.state, self.bubble, self.visit) = (State::Member(plan), Some(bubble.clone()), visit);
        Ok(bubble)
    }

    fn next_plan(&mut self, seat: &Seat) -> Result<Plan> {
        let pml = &self.session.0.process.pml;
        let State::Member(current) = &std::mem::replace(&mut self.state, State::Between) else {
            let knock = |serial| {
                let ticket = Ticket { owner: seat.peer, serial };
                Ok(Knock { ticket, visiting: false, party: vec![seat.clone()] })
            };
            let plan = self.session.lobby()?.enter(pml, &self.name, knock)?;
            self.open_door(&plan);
            return Ok(plan);
        };
        let core = pml.lock();
        let known = current.members().chain(current.served.keys().copied());
        let lost = known.filter(|peer| core.is_lost(*peer)).collect();
        let own = Answer::Staying { seat: seat.clone(), knocks: self.knocks(current, &core), lost };
        drop(core);
        let (mut plan, answers) = self.departure(current).agree(pml, own)?;
        if plan.members().all(|member| member != seat.peer) {
            let why = format!("the other members of `{}` have given this process up", self.name);
            return Err(Error::unavailable(why));
        }
        plan.add_contacts(answers);
        Ok(plan)
    }

    fn sees_change(&self, core: &mut Core) -> bool {
        let (State::Member(plan), Some(bubble)) = (&self.state, &self.bubble) else { return true };
        core.keep_an_eye_on(self.outsiders.iter().copied());
        self.departure(plan).has_begun(core)
            || core.is_revoked(bubble.cid)
            || plan.members().any(|member| core.is_lost(member))
            || !self.knocks(plan, core).is_empty()
            || (self.lobby().is_some_and(Lobby::is_recalled) && !self.knows_of_recall.load(Relaxed))
    }

    fn knocks(&self, plan: &Plan, core: &Core) -> Vec<Knock> {
        let open = |ticket: Ticket| !ticket.is_served(&plan.served) && !core.is_lost(ticket.owner);
        self.lobby().map(|lobby| lobby.knocks(&self.name, open)).unwrap_or_default()
    }

    fn recruit(&self, count: u32, replaces: bool) -> Result<()> {
        let program =
            env::current_exe().map_err(|cause| Error::system("find this executable", cause))?;
        let variables = Errand { set: self.name.clone(), replaces }.variables();
        self.session.launch(count, program.into(), env::args_os().skip(1).collect(), variables)
    }

    /// Ends the current version's communicators on all their members.
    fn burst(&mut self) {
        self.bubble.take().inspect(|bubble| bubble.revoke());
        self.visit.take().inspect(Communicator::revoke);
    }

    fn withdraw(&mut self, state: State, on_purpose: bool) {
        self.bubble = None;
        self.burst();
        let pml = &self.session.0.process.pml;
        pml.lock().announce_retired();
        if let State::Member(plan) = std::mem::replace(&mut self.state, state) {
            self.departure(&plan).leave(pml);
            self.report(Role::Left { on_purpose });
        }
        self.lobby().inspect(|lobby| lobby.close_door(&self.name));
    }

    fn departure<'a>(&self, from: &'a Plan) -> Move<'a> {
        Move { me: self.process().placement.me, from }
    }

    fn open_door(&self, plan: &Plan) {
        self.lobby().inspect(|lobby| lobby.open_door(&self.name, plan.lineage));
    }

    fn report(&self, role: Role) {
        let standing =
            Standing { set: self.name.clone(), provider: self.session.provider().into(), role };
        self.lobby().inspect(|lobby| lobby.client().report(&standing));
    }

    fn lobby(&self) -> Option<&Lobby> {
        self.lobby.as_deref()
    }

    fn process(&self) -> &Process {
        &self.session.0.process
    }
}

impl Drop for ElasticSet {
    fn drop(&mut self) {
        // A member that panics has not left but died, and the others will find it so.
        if !std::thread::panicking() {
            self.withdraw(State::Between, false);
        }
    }
}

impl fmt::Debug for ElasticSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Version { number, members, .. } = &self.version;
        write!(f, "ElasticSet({}, version {number}, {} members)", self.name, members.size())
    }
}

fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(value).expect("plain data encodes")
}

fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    postcard::from_bytes(bytes).map_err(|cause| Error::system("read a member's message", cause))
}
