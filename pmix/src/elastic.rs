//! What the clients and the hosted server of an elastic job say to each other.

use std::ffi::{CStr, OsString};
use std::path::PathBuf;

use tagweave_common::PeerId;
use tagweave_pmix_sys as sys;

use crate::value::{Info, Value};

/// The event that carries bytes from one client to others.
pub(crate) const BULLETIN: sys::pmix_status_t = sys::PMIX_EXTERNAL_ERR_BASE - 7401;
/// The event that carries a [`Standing`] to the launcher.
pub(crate) const STANDING: sys::pmix_status_t = sys::PMIX_EXTERNAL_ERR_BASE - 7402;
/// The key of either one's content.
pub(crate) const CONTENT: &CStr = c"tagweave.content";

/// Holds the name of the set that a process was started to join.
const JOINS: &str = "TAGWEAVE_JOINS";
/// Set if it was started in place of one that died.
const REPLACES: &str = "TAGWEAVE_REPLACES";
/// Set if that set may have members on other machines than those of the process's own launch.
pub(crate) const SPREAD: &str = "TAGWEAVE_SPREAD";

/// Processes to start, as a job of their own.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Spawn {
    /// How many.
    pub count: u32,
    /// The file to run, or its name on the path.
    pub file: OsString,
    /// Its arguments.
    pub arguments: Vec<OsString>,
    /// The variables to add to the launcher's environment.
    pub variables: Vec<(OsString, OsString)>,
    /// The working folder, or an empty path for the launcher's.
    pub folder: PathBuf,
}

/// Why a process was started after the others. It travels in the environment.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Errand {
    /// The set that it is to join.
    pub set: String,
    /// Whether it takes the place of a member that died.
    pub replaces: bool,
}

impl Spawn {
    /// The errand that its processes are given.
    pub fn errand(&self) -> Option<Errand> {
        Errand::read(|wanted| {
            self.variables.iter().rfind(|(name, _)| name == wanted).map(|(_, value)| value.clone())
        })
    }
}

impl Errand {
    /// The errand of this process.
    pub fn own() -> Option<Self> {
        Self::read(|name| std::env::var_os(name))
    }

    fn read(variable: impl Fn(&str) -> Option<OsString>) -> Option<Self> {
        let set = variable(JOINS)?.into_string().ok()?;
        Some(Self { set, replaces: variable(REPLACES).is_some() })
    }

    /// What to put in the environment of the process.
    pub fn variables(&self) -> Vec<(OsString, OsString)> {
        let replaces = self.replaces.then(|| (REPLACES.into(), "1".into()));
        [(JOINS.into(), (&self.set).into())].into_iter().chain(replaces).collect()
    }

    /// Whether a variable belongs to an errand, which other processes must not inherit.
    pub fn uses(variable: &str) -> bool {
        [JOINS, REPLACES, SPREAD].contains(&variable)
    }
}

/// Where a process stands in a versioned set, as it tells the launcher.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Standing {
    /// The set's name.
    pub set: String,
    /// The provider that the process uses, which newcomers must use too.
    pub provider: String,
    /// Its part in the set.
    pub role: Role,
}

/// A process's part in a versioned set.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum Role {
    /// It is about to make the first version with the others of its launch.
    Founding,
    /// It has moved to a version.
    Member {
        /// The version's number.
        version: u64,
        /// Its rank there.
        rank: u32,
        /// The members that this version has let in.
        joined: Vec<PeerId>,
        /// The members that this version has given up for dead.
        died: Vec<PeerId>,
    },
    /// It has left.
    Left {
        /// Whether the program said so. If not, it may be on its way out with an error.
        on_purpose: bool,
    },
}

/// The details of an event of ours. It is of use only to those who hear it at once, and Open MPI's
/// catch-all handler would take it for a reason to abort.
pub(crate) fn details(content: Vec<u8>) -> Vec<Info> {
    vec![
        Info::new(CONTENT, Value::Bytes(content)),
        Info::flag(sys::PMIX_EVENT_DO_NOT_CACHE),
        Info::flag(sys::PMIX_EVENT_NON_DEFAULT),
    ]
}

pub(crate) fn content(details: &Value) -> Option<&[u8]> {
    if let Value::Bytes(bytes) = details.find(CONTENT)? { Some(bytes) } else { None }
}
