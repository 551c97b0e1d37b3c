//! The checks that every provider must pass, written once against the `tagweave` crate's public
//! API. They run on any number of ranks, under any launcher or as threads.
//!
//! ```
//! use tagweave_conformance::{Plan, Verdict};
//!
//! let plan = Plan { filters: vec!["wildcard".into()], ..Plan::default() };
//! for outcomes in tagweave::local(2, |session| plan.run(session, |_| Ok(())))? {
//!     assert!(outcomes.iter().all(|outcome| outcome.verdict == Verdict::Passed));
//! }
//! # Ok::<(), tagweave::Error>(())
//! ```

#![forbid(unsafe_code)]

mod check;
mod checks;
mod payload;
mod ring;
mod runner;
mod watchdog;

use std::time::Duration;

use serde::Serialize;

pub use crate::payload::{Random, payload};

/// Which checks to run. Every rank must have the same plan.
#[derive(Clone, Debug, Default)]
pub struct Plan {
    /// Only checks whose names contain one of these; all if there are none.
    pub filters: Vec<String>,
    /// How hard the checks work.
    pub scale: Scale,
    /// How long one check may take before the job is ended; [`Scale::deadline`] by default.
    pub deadline: Option<Duration>,
}

/// How hard the checks work.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Scale {
    /// Fewer sizes and rounds, for an emulated machine.
    Quick,
    /// Seconds of work, and tens of megabytes a rank.
    #[default]
    Standard,
    /// Messages of over 4 GiB and long floods as well.
    Large,
}

impl Scale {
    /// A time that only a check that hangs will take.
    pub fn deadline(self) -> Duration {
        Duration::from_secs(if self == Self::Large { 600 } else { 100 })
    }
}

/// What became of one check. Every rank gets the same verdict.
#[derive(Clone, Debug, Serialize)]
pub struct Outcome {
    /// The check's topic and name, as `topic::name`.
    pub name: String,
    /// How it ended.
    #[serde(flatten)]
    pub verdict: Verdict,
    /// How long it took on this rank.
    pub seconds: f64,
}

/// How a check ended.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase", tag = "result", content = "why")]
pub enum Verdict {
    /// It held on every rank.
    Passed,
    /// It did not, and these are the words of the ranks that saw it.
    Failed(String),
    /// It does not apply to this job, for this reason.
    Skipped(String),
}
