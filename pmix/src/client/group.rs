//! PMIx groups, whose group info carries each member's local CID to the others.

use std::env;

use tagweave_common::{Error, LocalCid, PeerId, RemoteCid, Result};
use tagweave_pmix_sys as sys;

use super::Client;
use super::events::Members;
use crate::Version;
use crate::value::{Info, Value, c_string};

/// The releases whose groups pass `make test-launchers`, by who hosts the server.
const SOUND_WHEN_HOSTED: &[Version] = &[Version(4, 2, 2), Version(5, 0, 11), Version(6, 1, 0)];
const SOUND_UNDER_PRRTE: &[Version] = &[Version(5, 0, 11)];

/// The launcher's number for a group, which is the same in all its members.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ContextId(pub u64);

impl Client {
    /// Whether groups can be trusted with CIDs here, or why not. Elsewhere their calls fail, hang
    /// or, worst, answer with the CID of another group.
    pub fn check_groups(&self) -> Result<(), String> {
        let version = self.library().version();
        let sound = if self.0.hosted {
            SOUND_WHEN_HOSTED
        } else if env::var_os("PRTE_LAUNCHED").is_some() {
            SOUND_UNDER_PRRTE
        } else {
            return Err("this launcher does not construct PMIx groups".into());
        };
        if self.server_version() != Some(version) {
            Err(format!("this rank has loaded PMIx {version}, and the launcher another release"))
        } else if !sound.contains(&version) {
            Err(format!("the groups of PMIx {version} are not known to work"))
        } else {
            Ok(())
        }
    }

    /// Joins a group of this job's processes and publishes `cid` in its group info. `done` runs once
    /// all `members` have joined, or one has ended. A name has at most 255 bytes and is used once.
    pub fn construct(
        &self,
        name: &str,
        members: &[PeerId],
        cid: LocalCid,
        done: impl FnOnce(Result<ContextId>) + Send + 'static,
    ) {
        const DOING: &str = "construct a PMIx group";
        let procs: Vec<_> = match members.iter().map(|&peer| self.0.names.proc(peer)).collect() {
            Ok(procs) => procs,
            Err(error) => return done(Err(error)),
        };
        let cid = Info::new(sys::PMIX_GROUP_LOCAL_CID, Value::Size(cid.0 as usize));
        let directives = [
            Info::flag(sys::PMIX_GROUP_ASSIGN_CONTEXT_ID),
            Info::new(sys::PMIX_GROUP_INFO, Value::Infos(vec![cid])),
        ];
        let context =
            |results: Value| match results.find(sys::PMIX_GROUP_CONTEXT_ID).and_then(Value::number)
            {
                Some(id) if id != usize::MAX => Ok(ContextId(id as u64)),
                _ => Err(Error::system(DOING, "the launcher assigned it no context id")),
            };
        self.collective(
            DOING,
            Members::Listed(members.to_vec()),
            Box::new(move |answer| done(answer.and_then(context))),
            |connection, done| connection.construct(&c_string(name), &procs, &directives, done),
        );
    }

    /// Leaves a group. `done` runs once all `members` have left, or one of them has ended.
    pub fn destruct(
        &self,
        name: &str,
        members: &[PeerId],
        done: impl FnOnce(Result<()>) + Send + 'static,
    ) {
        self.collective(
            "destruct a PMIx group",
            Members::Listed(members.to_vec()),
            Box::new(move |answer| done(answer.map(drop))),
            |connection, done| connection.destruct(&c_string(name), done),
        );
    }

    /// Fetches the CID that `peer` published in the group `context`, and gives it to `done`.
    pub fn remote_cid(
        &self,
        peer: PeerId,
        context: ContextId,
        done: impl FnOnce(Result<RemoteCid>) + Send + 'static,
    ) {
        let group = Info::qualifier(sys::PMIX_GROUP_CONTEXT_ID, Value::Size(context.0 as usize));
        let cid = |value: Value| value.number()?.try_into().ok().map(RemoteCid);
        self.fetch(peer, sys::PMIX_GROUP_LOCAL_CID, Some(group), cid, done);
    }
}
