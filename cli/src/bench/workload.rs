//! What can be timed, and how it is named on the command line.

use std::fmt;
use std::str::FromStr;

use serde::Serialize;
use tagweave_common::parameters::{self, FromValue, nearest};

use crate::print;

/// The most bytes that a window of messages spans, and so the largest message.
pub(super) const FOOTPRINT: usize = 64 << 20;

/// A kind of workload and its size or depth.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub(crate) struct Workload {
    #[serde(rename = "workload")]
    pub kind: Kind,
    pub argument: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Kind {
    Latency,
    Rate,
    Bandwidth,
    Exchange,
    Dup,
    Create,
    Posted,
    Unexpected,
}

use Kind::{Bandwidth, Create, Dup, Exchange, Latency, Posted, Rate, Unexpected};

impl Workload {
    /// A few points of each kind, for comparisons with other libraries.
    pub(super) fn standard_set() -> Vec<Self> {
        Self::list(&[
            (Latency, &[8, 1 << 10, 16 << 10, 256 << 10, 4 << 20]),
            (Rate, &[8, 256]),
            (Bandwidth, &[16 << 10, 1 << 20]),
            (Exchange, &[4 << 10, 256 << 10]),
            (Dup, &[1]),
            (Posted, &[4096]),
            (Unexpected, &[4096]),
        ])
    }

    /// Enough points to draw curves.
    pub(super) fn sweep() -> Vec<Self> {
        Self::list(&[
            (Latency, &[8, 64, 1 << 10, 16 << 10, 256 << 10, 4 << 20]),
            (Rate, &[8, 64, 256, 1 << 10]),
            (Bandwidth, &[1 << 10, 16 << 10, 256 << 10, 1 << 20, 4 << 20]),
            (Exchange, &[64, 4 << 10, 256 << 10]),
            (Dup, &[1]),
            (Create, &[10, 1000]),
            (Posted, &[16, 256, 4096]),
            (Unexpected, &[16, 256, 4096]),
        ])
    }

    fn list(table: &[(Kind, &[usize])]) -> Vec<Self> {
        let of_kind = |&(kind, arguments): &(Kind, &[usize])| -> Vec<_> {
            arguments.iter().map(|&argument| Self { kind, argument }).collect()
        };
        table.iter().flat_map(of_kind).collect()
    }

    /// The figure, in [`Kind::unit`], for operations of this many seconds each.
    pub(super) fn value(self, seconds: f64) -> f64 {
        match self.kind {
            Rate => 1e-6 / seconds,
            Bandwidth => self.argument as f64 * 1e-9 / seconds,
            _ => seconds * 1e6,
        }
    }
}

impl FromStr for Workload {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (name, argument) =
            text.split_once(':').ok_or("expected WORKLOAD:ARG, such as latency:8")?;
        let kind = Kind::ALL.into_iter().find(|kind| kind.name() == name).ok_or_else(|| {
            let nearest = nearest(name, Kind::ALL.map(Kind::name)).unwrap_or_default();
            format!("there is no workload `{name}`; the nearest is `{nearest}`")
        })?;
        let range = parameters::Kind::Size { min: 1, max: kind.largest_argument() };
        let parsed = range.parse(argument).map_err(|takes| format!("`{name}` takes {takes}"))?;
        let argument = usize::from_value(parsed).expect("a size is a number");
        if matches!(kind, Posted | Unexpected) && !argument.is_power_of_two() {
            return Err(format!("the depth of `{name}` must be a power of two"));
        }
        Ok(Self { kind, argument })
    }
}

impl fmt::Display for Workload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.kind.name(), self.argument)
    }
}

impl Kind {
    pub(super) const ALL: [Self; 8] =
        [Latency, Rate, Bandwidth, Exchange, Dup, Create, Posted, Unexpected];

    pub(super) fn name(self) -> &'static str {
        self.words().0
    }

    pub(super) fn meaning(self) -> &'static str {
        self.words().1
    }

    fn words(self) -> (&'static str, &'static str) {
        match self {
            Latency => ("latency", "one way of a ping-pong, by message size"),
            Rate => ("rate", "messages a second in windows of 64, by size"),
            Bandwidth => ("bandwidth", "bytes a second in windows of 64, by size"),
            Exchange => ("exchange", "both ranks send and receive at once, by size"),
            Dup => ("dup", "duplicate a communicator, pass a barrier, free it"),
            Create => ("create", "one create_from_group, by communicators alive"),
            Posted => ("posted", "one match, by receives waiting"),
            Unexpected => ("unexpected", "one match, by messages waiting"),
        }
    }

    pub(super) fn unit(self) -> &'static str {
        match self {
            Rate => "M/s",
            Bandwidth => "GB/s",
            _ => "us",
        }
    }

    /// An argument as a person reads it.
    pub(super) fn label(self, argument: usize) -> String {
        match self {
            Latency | Rate | Bandwidth | Exchange => print::size(argument),
            Dup | Create | Posted | Unexpected => argument.to_string(),
        }
    }

    fn largest_argument(self) -> usize {
        match self {
            Latency | Rate | Bandwidth | Exchange => FOOTPRINT,
            Dup => 1,
            Create => 1_000_000,
            Posted | Unexpected => 16384,
        }
    }

    pub(super) fn help() -> String {
        let line = |kind: Self| format!("  {:<11} {}", kind.name(), kind.meaning());
        format!("Workloads:\n{}", Self::ALL.map(line).join("\n"))
    }
}
