//! Run-time parameters: each is declared once, and checked before anything reads it.

mod sources;
mod value;

use std::collections::BTreeMap;
use std::fmt;
use std::marker::PhantomData;
use std::path::PathBuf;
use std::time::Duration;

pub use sources::{ENVIRONMENT_PREFIX, OPEN_MPI_PREFIX, TUNE_VARIABLE};
pub use value::{FromValue, Kind, NameFilter, Value};

use crate::{Error, Result};

/// Declared here because several providers read it.
pub static KEEP_GOING: Parameter<bool> = Parameter::flag(
    "mpi_ft_enable",
    "false",
    "Whether the job goes on after a rank is killed, so that queues which that blocks are avoided",
);

/// The declaration of a parameter, without its Rust type.
#[derive(Debug)]
pub struct Spec {
    /// Its name, as in `--mca NAME VALUE`.
    pub name: &'static str,
    /// The values that it takes.
    pub kind: Kind,
    /// Its value when nothing sets it, as a user would type it.
    pub default: &'static str,
    /// One sentence on what it does.
    pub help: &'static str,
}

/// The declaration of a parameter whose value is a `T`.
///
/// ```
/// use tagweave_common::{Parameter, Parameters};
///
/// static LIMIT: Parameter<usize> = Parameter::size("limit", 0, 1 << 30, "64k", "Largest piece");
/// assert_eq!(Parameters::default().get(&LIMIT), 65536);
/// ```
#[derive(Debug)]
pub struct Parameter<T> {
    /// The declaration, for lists of parameters.
    pub spec: Spec,
    value: PhantomData<fn() -> T>,
}

type Text = &'static str;

impl<T> Parameter<T> {
    const fn new(name: Text, kind: Kind, default: Text, help: Text) -> Self {
        Self { spec: Spec { name, kind, default, help }, value: PhantomData }
    }
}

impl Parameter<bool> {
    /// A switch. Any number but zero turns it on, as Open MPI's verbosity levels do.
    pub const fn flag(name: Text, default: Text, help: Text) -> Self {
        Self::new(name, Kind::Flag, default, help)
    }
}

impl Parameter<usize> {
    /// A count or a number of bytes, which may end in `k`, `m` or `g`.
    pub const fn size(name: Text, min: usize, max: usize, default: Text, help: Text) -> Self {
        Self::new(name, Kind::Size { min, max }, default, help)
    }
}

impl Parameter<Duration> {
    /// A time in seconds, or with `ms` or `us` after it.
    pub const fn duration(name: Text, default: Text, help: Text) -> Self {
        Self::new(name, Kind::Duration, default, help)
    }
}

impl Parameter<&'static str> {
    /// One of a few words. The first is the default.
    pub const fn choice(name: Text, words: &'static [Text], help: Text) -> Self {
        Self::new(name, Kind::Choice(words), words[0], help)
    }
}

impl Parameter<Option<PathBuf>> {
    /// A file or folder; none by default.
    pub const fn path(name: Text, help: Text) -> Self {
        Self::new(name, Kind::Path, "", help)
    }
}

impl Parameter<Vec<String>> {
    /// Words separated by commas.
    pub const fn list(name: Text, default: Text, help: Text) -> Self {
        Self::new(name, Kind::List, default, help)
    }
}

impl Parameter<NameFilter> {
    /// Names to choose among, or after `^` names to leave out; all by default.
    pub const fn filter(name: Text, help: Text) -> Self {
        Self::new(name, Kind::Filter, "", help)
    }
}

/// Where a value came from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Origin {
    /// Nothing set it.
    Default,
    /// A line of a parameter file.
    File(PathBuf, usize),
    /// An environment variable.
    Environment(String),
    /// `--mca`.
    CommandLine,
    /// The program.
    Code,
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Default => f.write_str("default"),
            Self::File(path, line) => write!(f, "{}:{line}", path.display()),
            Self::Environment(variable) => f.write_str(variable),
            Self::CommandLine => f.write_str("--mca"),
            Self::Code => f.write_str("code"),
        }
    }
}

/// The values of a set of parameters.
#[derive(Clone, Debug, Default)]
pub struct Parameters {
    settings: BTreeMap<&'static str, Setting>,
}

/// One parameter and its value.
#[derive(Clone, Debug)]
pub struct Setting {
    /// The parameter.
    pub spec: &'static Spec,
    /// The value as it was typed, without quotes or spaces around it.
    pub text: String,
    /// Who set it.
    pub origin: Origin,
}

impl Parameters {
    /// These parameters, each at its default.
    pub fn new(specs: impl IntoIterator<Item = &'static Spec>) -> Self {
        let default = |spec: &'static Spec| {
            (spec.name, Setting { spec, text: spec.default.into(), origin: Origin::Default })
        };
        Self { settings: specs.into_iter().map(default).collect() }
    }

    /// Sets a parameter, over any earlier value. A wrong name or value is an error.
    pub fn set(&mut self, name: &str, text: &str, origin: Origin) -> Result<()> {
        let refuse = |why: String| Error::Parameter(format!("{why} (set by {origin})").into());
        let name = name.trim().to_ascii_lowercase();
        let Some(setting) = self.settings.get_mut(name.as_str()) else {
            let nearest = nearest(&name, self.settings.keys().copied()).unwrap_or_default();
            return Err(refuse(format!("unknown parameter `{name}`; the nearest is `{nearest}`")));
        };
        let text = value::unquote(text);
        if let Err(expected) = setting.spec.kind.parse(text) {
            return Err(refuse(format!("`{name}` cannot be `{text}`: it takes {expected}")));
        }
        (setting.text, setting.origin) = (text.into(), origin);
        Ok(())
    }

    /// The value of `parameter`, which is its default if it is not in this set.
    pub fn get<T: FromValue>(&self, parameter: &Parameter<T>) -> T {
        let spec = &parameter.spec;
        let text = self.settings.get(spec.name).map_or(spec.default, |setting| &setting.text);
        let value = spec.kind.parse(text).ok().and_then(T::from_value);
        value.unwrap_or_else(|| panic!("the default of `{}` is not of its kind", spec.name))
    }

    /// Whether anything has set `parameter`.
    pub fn is_set<T>(&self, parameter: &Parameter<T>) -> bool {
        self.settings
            .get(parameter.spec.name)
            .is_some_and(|setting| setting.origin != Origin::Default)
    }

    /// Every parameter, by name.
    pub fn iter(&self) -> impl Iterator<Item = &Setting> {
        self.settings.values()
    }
}

/// The candidate that `word` is most likely a misspelling of.
pub fn nearest<'a>(word: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    // After a slip of the finger, a missing or a needless prefix is the likeliest mistake.
    let is_tail =
        |whole: &str, tail: &str| whole.strip_suffix(tail).is_some_and(|head| head.ends_with('_'));
    candidates.into_iter().min_by_key(|candidate| {
        let distance = strsim::osa_distance(word, candidate);
        (distance > 2 && !is_tail(candidate, word) && !is_tail(word, candidate), distance)
    })
}
