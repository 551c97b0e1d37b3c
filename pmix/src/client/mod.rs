//! A rank's connection to its launcher.

mod calls;
mod data;
mod elastic;
mod events;
mod group;
mod names;

use std::env;
use std::ffi::CStr;
use std::sync::{Arc, OnceLock};

use tagweave_common::{Error, Parameters, PeerId, Result};
use tagweave_pmix_sys as sys;

use self::calls::Connection;
pub use self::elastic::{Address, Bulletin};
pub use self::events::Event;
pub use self::group::ContextId;
use crate::call::wait;
use crate::elastic::SPREAD;
use crate::launch::with_remedy;
use crate::server::{ELASTIC, HOSTED};
use crate::value::{Info, Proc, Value, c_string};
use crate::{Library, Version};

/// A connection to the PMIx server of the launcher. Clones share it.
///
/// Closures run on PMIx's thread, or on the caller's when the answer is known at once. They must
/// not block, nor call a method here that waits.
#[derive(Clone)]
pub struct Client(Arc<Shared>);

struct Shared {
    connection: Connection,
    me: Proc,
    job: Job,
    /// The ranks of this job on this node, in order.
    neighbours: Vec<u32>,
    hosted: bool,
    /// Whether the launcher is `tagweave run --elastic`.
    elastic: bool,
    reader: OnceLock<elastic::Reader>,
    names: names::Names,
    gets: data::Gets,
    watch: events::Watch,
}

/// This process's place in its job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Job {
    /// This process.
    pub me: PeerId,
    /// How many processes were launched together.
    pub size: u32,
    /// How many of them are on this node.
    pub local_size: u32,
    /// This one's position among those.
    pub local_rank: u32,
    /// A number that those share, and no other process of the job.
    pub node: u32,
    /// How many nodes the job is on.
    pub nodes: u32,
    /// Whether those nodes are one machine, as under `tagweave run --nodes`.
    pub one_machine: bool,
}

impl Client {
    /// Connects to the launcher, which a process can do once. `listener` hears every [`Event`].
    pub fn connect(
        parameters: &Parameters,
        listener: impl Fn(Event) + Send + Sync + 'static,
    ) -> Result<Self> {
        let (connection, me) =
            Library::open(parameters).and_then(Connection::open).map_err(with_remedy)?;
        let whole = Proc { rank: sys::PMIX_RANK_WILDCARD, ..me.clone() };
        let fact = |key| known(connection, &whole, key);
        let missing =
            |what| Error::system("join the job", format_args!("PMIx does not give {what}"));

        let size = fact(sys::PMIX_JOB_SIZE).number().ok_or_else(|| missing("its size"))? as u32;
        let mut neighbours: Vec<u32> = (fact(sys::PMIX_LOCAL_PEERS).as_str().unwrap_or_default())
            .split(',')
            .filter_map(|rank| rank.parse().ok())
            .collect();
        neighbours.sort_unstable();
        let local_rank =
            neighbours.binary_search(&me.rank).map_err(|_| missing("the ranks on this node"))?;
        let local_size = neighbours.len() as u32;
        let hosted = fact(HOSTED) == Value::Flag(true);
        let elastic = fact(ELASTIC) == Value::Flag(true);
        let nodes = match fact(sys::PMIX_NUM_NODES).number() {
            _ if local_size == size => 1,
            Some(nodes) => nodes as u32,
            None => size.div_ceil(local_size),
        };

        let names = names::Names::default();
        let job = Job {
            me: names.peer(&me),
            size,
            local_size,
            local_rank: local_rank as u32,
            node: node_of(connection, &me).unwrap_or(neighbours[0]),
            nodes,
            one_machine: hosted || (nodes == 1 && env::var_os(SPREAD).is_none()),
        };
        let (gets, watch) = (data::Gets::default(), events::Watch::new(listener));
        let client = Self(Arc::new(Shared {
            connection,
            me,
            job,
            neighbours,
            hosted,
            elastic,
            reader: OnceLock::new(),
            names,
            gets,
            watch,
        }));
        client.listen()?;
        Ok(client)
    }

    /// This process's place in its job.
    pub fn job(&self) -> Job {
        self.0.job
    }

    /// The library that this client runs on.
    pub fn library(&self) -> &'static Library {
        self.0.connection.library
    }

    /// The release of the launcher's PMIx, if it tells.
    pub fn server_version(&self) -> Option<Version> {
        Version::find_in(&env::var("PMIX_VERSION").ok()?)
    }

    /// Whether the launcher placed `peer`, of this job, on this node.
    pub fn is_local(&self, peer: PeerId) -> bool {
        peer.job == self.0.job.me.job && self.0.neighbours.binary_search(&peer.index).is_ok()
    }

    /// Whether the launcher has named the job of `peer`, without which nothing can be asked of it.
    pub fn can_name(&self, peer: PeerId) -> bool {
        self.0.names.proc(peer).is_ok()
    }

    /// The launcher's number for the node of `peer`, if it tells.
    pub fn node_of(&self, peer: PeerId) -> Option<u32> {
        node_of(self.0.connection, &self.0.names.proc(peer).ok()?)
    }

    /// The names of the launcher's process sets. A launcher that cannot be asked has none.
    pub fn process_sets(&self) -> Vec<String> {
        let answer = self.query(sys::PMIX_QUERY_PSET_NAMES, None);
        let names = answer.as_str().unwrap_or_default().split(',');
        names.filter(|name| !name.is_empty()).map(str::to_owned).collect()
    }

    /// The members of the launcher's process set of that name, in order.
    pub fn process_set(&self, name: &str) -> Option<Vec<PeerId>> {
        let name = Info::new(sys::PMIX_PSET_NAME, Value::text(name));
        let Value::Procs(procs) = self.query(sys::PMIX_QUERY_PSET_MEMBERSHIP, Some(name)) else {
            return None;
        };
        let mut members: Vec<_> = procs.iter().map(|proc| self.0.names.peer(proc)).collect();
        members.sort_unstable();
        Some(members)
    }

    /// Asks the launcher to end the whole job with `status`. The caller then exits.
    pub fn abort(&self, status: i32, message: &str) {
        self.0.connection.abort(status, &c_string(message));
    }

    /// Tells the launcher that this process has done its part, so that its exit is no failure.
    /// Every later call fails.
    pub fn finalize(&self) {
        self.0.connection.close();
    }

    fn query(&self, key: &CStr, qualifier: Option<Info>) -> Value {
        // Sets change, so PMIx must not answer from its cache.
        let qualifiers: Vec<_> =
            qualifier.into_iter().chain([Info::flag(sys::PMIX_QUERY_REFRESH_CACHE)]).collect();
        let answer = wait(|done| self.0.connection.query(key, &qualifiers, done));
        answer.unwrap_or_default().find(key).cloned().unwrap_or_default()
    }
}

/// A fact that the launcher gave at the start. This never asks the server.
fn known(connection: Connection, proc: &Proc, key: &CStr) -> Value {
    wait(|done| connection.get(proc, Some(key), &[Info::flag(sys::PMIX_OPTIONAL)], done))
        .unwrap_or_default()
}

fn node_of(connection: Connection, proc: &Proc) -> Option<u32> {
    // Unless told otherwise, PMIx 4 looks for this key among the facts of its own node.
    let directives = [Info::flag(sys::PMIX_OPTIONAL), Info::flag(sys::PMIX_JOB_INFO)];
    let node = wait(|done| connection.get(proc, Some(sys::PMIX_NODEID), &directives, done));
    Some(node.ok()?.number()? as u32)
}
