//! Turns what a user typed into a parameter's value.

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

/// The values that a parameter takes.
#[derive(Clone, Copy, Debug)]
pub enum Kind {
    /// On or off.
    Flag,
    /// A whole number.
    Size {
        /// The smallest allowed.
        min: usize,
        /// The largest allowed.
        max: usize,
    },
    /// A time.
    Duration,
    /// One of these words.
    Choice(&'static [&'static str]),
    /// A file or folder.
    Path,
    /// Words separated by commas.
    List,
    /// A [`NameFilter`].
    Filter,
}

/// Names to choose among, or to leave out.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NameFilter {
    /// The names listed, in lower case.
    pub names: Vec<String>,
    /// Whether they are the ones to leave out.
    pub exclude: bool,
}

impl NameFilter {
    /// Whether `name` passes. An empty filter passes everything.
    pub fn allows(&self, name: &str) -> bool {
        self.names.is_empty() || self.names.iter().any(|listed| listed == name) != self.exclude
    }
}

/// The Rust type of one [`Kind`] of value.
pub trait FromValue: Sized {
    /// The value, if it is of this type.
    fn from_value(value: Value) -> Option<Self>;
}

macro_rules! values {
    ($($variant:ident($type:ty),)*) => {
        /// A value of any [`Kind`].
        #[derive(Clone, Debug, PartialEq, Eq)]
        pub enum Value {
            $(#[doc = concat!("A value of [`Kind::", stringify!($variant), "`].")] $variant($type),)*
        }

        $(impl FromValue for $type {
            fn from_value(value: Value) -> Option<Self> {
                if let Value::$variant(inner) = value { Some(inner) } else { None }
            }
        })*
    };
}

values! {
    Flag(bool),
    Size(usize),
    Duration(Duration),
    Choice(&'static str),
    Path(Option<PathBuf>),
    List(Vec<String>),
    Filter(NameFilter),
}

/// Longer than any job, and short enough to add to any clock reading.
const LONGEST: Duration = Duration::from_secs(365 * 24 * 3600);

impl Kind {
    /// Reads `text`. The error displays as what was expected.
    pub fn parse(self, text: &str) -> Result<Value, Self> {
        let lower = text.to_ascii_lowercase();
        match self {
            Self::Flag => flag(&lower).map(Value::Flag),
            Self::Size { min, max } => {
                size(&lower).filter(|size| (min..=max).contains(size)).map(Value::Size)
            }
            Self::Duration => duration(&lower).filter(|time| *time <= LONGEST).map(Value::Duration),
            Self::Choice(words) => {
                words.iter().find(|word| **word == lower).map(|word| Value::Choice(word))
            }
            Self::Path => Some(Value::Path((!text.is_empty()).then(|| text.into()))),
            Self::List => Some(Value::List(list(text))),
            Self::Filter => filter(&lower).map(Value::Filter),
        }
        .ok_or(self)
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Flag => f.write_str("true or false"),
            Self::Size { min, max } => {
                write!(f, "a whole number from {min} to {max}, with k, m or g if wanted")
            }
            Self::Duration => f.write_str("a time of up to a year, such as 2, 0.5s, 20ms or 100us"),
            Self::Choice(words) => write!(f, "one of {}", words.join(", ")),
            Self::Path => f.write_str("a path"),
            Self::List => f.write_str("a list such as a,b"),
            Self::Filter => f.write_str("a list such as a,b, or ^a,b to leave those out"),
        }
    }
}

/// Strips the spaces and the pair of quotes that people put around a value.
pub(super) fn unquote(text: &str) -> &str {
    let text = text.trim();
    let inside = |quote| text.strip_prefix(quote)?.strip_suffix(quote);
    inside('"').or_else(|| inside('\'')).unwrap_or(text).trim()
}

fn flag(text: &str) -> Option<bool> {
    match text {
        "true" | "yes" | "on" | "enabled" => Some(true),
        "false" | "no" | "off" | "disabled" => Some(false),
        _ => text.parse::<u32>().ok().map(|level| level != 0),
    }
}

fn split_unit(text: &str) -> (&str, &str) {
    let number = text.trim_end_matches(|c: char| c.is_ascii_alphabetic());
    (number.trim_end(), &text[number.len()..])
}

fn size(text: &str) -> Option<usize> {
    let (number, unit) = split_unit(text);
    let shift = match unit {
        "" | "b" => 0,
        "k" | "kb" | "kib" => 10,
        "m" | "mb" | "mib" => 20,
        "g" | "gb" | "gib" => 30,
        _ => return None,
    };
    number.parse::<usize>().ok()?.checked_mul(1 << shift)
}

fn duration(text: &str) -> Option<Duration> {
    let (number, unit) = split_unit(text);
    let per_second = match unit {
        "" | "s" => 1.0,
        "ms" => 1e3,
        "us" => 1e6,
        _ => return None,
    };
    Duration::try_from_secs_f64(number.parse::<f64>().ok()? / per_second).ok()
}

fn list(text: &str) -> Vec<String> {
    text.split(',').map(unquote).filter(|word| !word.is_empty()).map(String::from).collect()
}

fn filter(text: &str) -> Option<NameFilter> {
    let rest = text.strip_prefix('^');
    let names = list(rest.unwrap_or(text));
    let mixed = names.iter().any(|name| name.contains('^'));
    (!mixed).then_some(NameFilter { names, exclude: rest.is_some() })
}
