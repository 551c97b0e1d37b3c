//! A check, and the conditions under which it applies.

use tagweave::{Communicator, Result};

use crate::Scale;
use crate::ring::Ring;

/// One behaviour. All ranks run its body, and it fails by an error or a panic on any of them.
#[derive(Clone, Copy)]
pub(crate) struct Check {
    module: &'static str,
    function: &'static str,
    pub body: Body,
    fewest_ranks: usize,
    smallest_scale: Scale,
    obstacle: Obstacle,
}

#[derive(Clone, Copy)]
pub(crate) enum Body {
    /// It gets a new communicator of all ranks.
    OnRing(fn(&Ring) -> Result<()>),
    /// It runs while the suite has no session open.
    Unaided(fn() -> Result<()>),
}

/// Says why a check cannot run in this job. All ranks call it, and get the same answer.
type Obstacle = fn(&Communicator) -> Result<Option<String>>;

/// The [`Check`] that has this function's name and body.
macro_rules! check {
    ($function:ident) => {
        check!(OnRing, $function)
    };
    ($body:ident, $function:ident) => {
        $crate::check::Check::new(
            module_path!(),
            stringify!($function),
            $crate::check::Body::$body($function),
        )
    };
}

pub(crate) use check;

impl Check {
    pub const fn new(module: &'static str, function: &'static str, body: Body) -> Self {
        let obstacle = |_: &Communicator| Ok(None);
        Self { module, function, body, fewest_ranks: 1, smallest_scale: Scale::Quick, obstacle }
    }

    pub const fn needs_ranks(self, fewest_ranks: usize) -> Self {
        Self { fewest_ranks, ..self }
    }

    pub const fn needs_scale(self, smallest_scale: Scale) -> Self {
        Self { smallest_scale, ..self }
    }

    pub const fn unless(self, obstacle: Obstacle) -> Self {
        Self { obstacle, ..self }
    }

    pub fn name(&self) -> String {
        let topic = self.module.rsplit("::").next().unwrap_or_default();
        format!("{topic}::{}", self.function)
    }

    pub fn reason_to_skip(&self, world: &Communicator, scale: Scale) -> Result<Option<String>> {
        Ok(Some(match self.smallest_scale {
            _ if world.size() < self.fewest_ranks => format!("needs {} ranks", self.fewest_ranks),
            Scale::Large if scale < Scale::Large => "needs --large".into(),
            Scale::Standard if scale < Scale::Standard => "left out by --quick".into(),
            _ => return (self.obstacle)(world),
        }))
    }
}
