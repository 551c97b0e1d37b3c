//! Starting other programs, and visiting their sets.

use std::env;
use std::ffi::OsString;
use std::sync::Arc;

use tagweave_common::parameters::ENVIRONMENT_PREFIX;
use tagweave_common::{Error, Result};
use tagweave_pmix::{JobPlan, Spawn};
use tagweave_pml::parameters::PML;

use super::lobby::Lobby;
use super::plan::{Knock, Seat, Ticket};
use super::{decode, encode};
use crate::{Communicator, Session};

impl Session {
    /// Has the launcher start `count` processes of `program` as a job of their own, on this
    /// process's provider. It returns when they exist. Meet them with [`Communicator::visit`].
    pub fn spawn(
        &self,
        count: u32,
        program: impl Into<OsString>,
        arguments: impl IntoIterator<Item = impl Into<OsString>>,
    ) -> Result<()> {
        let arguments = arguments.into_iter().map(Into::into).collect();
        self.lobby()?.note_spawn();
        self.launch(count, program.into(), arguments, Vec::new())
    }

    pub(super) fn launch(
        &self,
        count: u32,
        file: OsString,
        arguments: Vec<OsString>,
        mut variables: Vec<(OsString, OsString)>,
    ) -> Result<()> {
        let process = &self.0.process;
        let client = process.launcher.elastic_client()?;
        if !(1..=JobPlan::MAX_SIZE).contains(&count) {
            let most = JobPlan::MAX_SIZE;
            let why = format!("from 1 to {most} processes can be started at once, not {count}");
            return Err(Error::argument(why));
        }
        let provider = OsString::from(format!("{ENVIRONMENT_PREFIX}{}", PML.spec.name));
        variables.extend(env::vars_os().filter(|(name, _)| {
            name.to_string_lossy().starts_with(ENVIRONMENT_PREFIX) && *name != provider
        }));
        variables.push((provider, self.provider().into()));
        let folder =
            env::current_dir().map_err(|cause| Error::system("find the working folder", cause))?;

        let (answer, done) = process.expect_answer();
        client.spawn(Spawn { count, file, arguments, variables, folder }, done);
        process.pml.wait(|_| answer.get().cloned())
    }

    /// The process's lobby, or why its launcher cannot carry one.
    pub(super) fn lobby(&self) -> Result<&Arc<Lobby>> {
        let process = &self.0.process;
        let client = process.launcher.elastic_client()?;
        Ok(process.lobby.get_or_init(|| Lobby::open(client, &process.inbox, &process.card)))
    }
}

impl Communicator {
    /// Makes an intercommunicator between this communicator's members, who all call this, and the
    /// members of the [`ElasticSet`](crate::ElasticSet) that another program has joined as `name`.
    ///
    /// It waits for that set's next move. The visitors do not become members, so they may exit or
    /// crash at any time. It fails if no such set answers for five seconds; a process that
    /// has [spawned](Session::spawn) a job gives it a minute to start. A process makes one visit
    /// at a time.
    pub fn visit(&self, name: &str) -> Result<Communicator> {
        self.require_one_group("visit")?;
        let (session, process) = (&self.session, &self.session.0.process);
        let lobby = self.reported(session.lobby())?;
        if lobby.has_door(name) {
            let why = format!("this process is a member of `{name}`, and so cannot visit it");
            return self.reported(Err(Error::argument(why)));
        }
        let seat = self.reported(session.reserve_seat())?;
        let plan = lobby.enter(&process.pml, name, |serial| self.knock_together(&seat, serial));
        let plan = self.reported(plan.inspect_err(|_| session.abandon_seat(&seat)))?;
        let [_, visit] = self.reported(session.build(&plan, &seat))?;
        lobby.welcome(plan, seat.peer);
        Ok(visit.expect("the plan has visitors"))
    }

    /// One knock for all members, on the first one's ticket.
    fn knock_together(&self, seat: &Seat, serial: u32) -> Result<Knock> {
        let own = encode(&(serial, seat));
        let lengths = self.all_gather(&[own.len()])?;
        let all = self.all_gather_varying(&own, &lengths)?;
        let mut rest = &all[..];
        let party = lengths
            .iter()
            .map(|&len| decode::<(u32, Seat)>(rest.split_off(..len).unwrap_or_default()));
        let (serials, party): (Vec<u32>, Vec<Seat>) = party.collect::<Result<_>>()?;
        let ticket = Ticket { owner: party[0].peer, serial: serials[0] };
        Ok(Knock { ticket, visiting: true, party })
    }
}
