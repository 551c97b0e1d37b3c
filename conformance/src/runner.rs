//! Takes all ranks through the checks together, and brings them to one verdict on each.

use std::any::Any;
use std::io::{self, Write};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Instant;

use tagweave::provider::parameters::nearest;
use tagweave::{Communicator, Error, Rank, Result, Session};

use crate::check::{Body, Check};
use crate::ring::Ring;
use crate::watchdog::Watchdog;
use crate::{Outcome, Plan, Scale, Verdict, checks};

/// The most ranks that a failure quotes.
const QUOTED: usize = 3;

impl Plan {
    /// The names of the checks chosen. A filter that chooses none is an error.
    pub fn names(&self) -> Result<Vec<String>> {
        Ok(self.chosen()?.iter().map(Check::name).collect())
    }

    /// Runs the checks, and shows each outcome to `observe` as it comes. All ranks call this.
    ///
    /// `session` should be the rank's only one, since a check closes it and opens another. A check
    /// that passes its deadline ends the process, and with it the job.
    pub fn run(
        &self,
        session: Session,
        mut observe: impl FnMut(&Outcome) -> Result<()>,
    ) -> Result<Vec<Outcome>> {
        let checks = self.chosen()?;
        let rank = session.group("mpi://WORLD")?.rank().unwrap_or_default();
        let watchdog = Watchdog::start(rank, self.deadline.unwrap_or(self.scale.deadline()))?;
        let mut stage = Stage::new(session)?;
        let mut outcomes = Vec::new();
        for check in checks {
            let (name, began) = (check.name(), Instant::now());
            watchdog.watch(&name);
            let verdict;
            (stage, verdict) = stage.perform(&check, self.scale)?;
            let outcome = Outcome { name, verdict, seconds: began.elapsed().as_secs_f64() };
            observe(&outcome)?;
            outcomes.push(outcome);
        }
        Ok(outcomes)
    }

    fn chosen(&self) -> Result<Vec<Check>> {
        let names: Vec<_> = checks::all().map(|check| check.name()).collect();
        if let Some(idle) =
            self.filters.iter().find(|filter| !names.iter().any(|name| name.contains(*filter)))
        {
            let parts = names.iter().flat_map(|name| name.split("::").chain([name.as_str()]));
            let nearest = nearest(idle, parts).unwrap_or_default();
            return Err(Error::argument(format_args!(
                "no check has `{idle}` in its name; the nearest is `{nearest}`"
            )));
        }
        let wanted = |name: String| self.filters.iter().any(|filter| name.contains(filter));
        Ok(checks::all().filter(|check| self.filters.is_empty() || wanted(check.name())).collect())
    }
}

/// What the suite keeps open between checks.
struct Stage {
    /// Carries the verdicts. No check touches it.
    judges: Communicator,
    /// Neighbours hold different numbers of these, so their CIDs differ in every check.
    _spacers: Vec<Communicator>,
}

impl Stage {
    fn new(session: Session) -> Result<Self> {
        let rank = session.group("mpi://WORLD")?.rank().unwrap_or_default();
        let alone = session.group("mpi://SELF")?;
        let spacers = (0..rank.0 % 3).map(|_| session.create_from_group(&alone, "spacer"));
        Ok(Self { _spacers: spacers.collect::<Result<_>>()?, judges: session.world()? })
    }

    fn perform(mut self, check: &Check, scale: Scale) -> Result<(Self, Verdict)> {
        if let Some(why) = check.reason_to_skip(&self.judges, scale)? {
            return Ok((self, Verdict::Skipped(why)));
        }
        let rank = self.judges.rank();
        let verdict = match check.body {
            Body::OnRing(body) => {
                let ring = Ring::new(&self.judges, scale)?;
                let complaint = attempt(check, rank, || body(&ring));
                if complaint.is_some() {
                    ring.give_up();
                }
                self.verdict(complaint)?
            }
            Body::Unaided(body) => {
                drop(self);
                let complaint = attempt(check, rank, body);
                self = Self::new(Session::open()?)?;
                self.verdict(complaint)?
            }
        };
        Ok((self, verdict))
    }

    fn verdict(&self, complaint: Option<String>) -> Result<Verdict> {
        let own = complaint.map(|text| format!("rank {}: {text}\0", self.judges.rank()));
        let own = own.unwrap_or_default();
        let lengths = self.judges.all_gather(&[own.len()])?;
        if lengths.iter().all(|&len| len == 0) {
            return Ok(Verdict::Passed);
        }
        let all = self.judges.all_gather_varying(own.as_bytes(), &lengths)?;
        let (all, echo) = (String::from_utf8_lossy(&all), Error::Revoked.to_string());
        // The rank that failed first revoked the communicator, and the others only saw that.
        let (echoes, causes): (Vec<_>, Vec<_>) =
            all.split_terminator('\0').partition(|text| text.ends_with(&echo));
        let quoted = if causes.is_empty() { echoes } else { causes };
        Ok(Verdict::Failed(quoted[..quoted.len().min(QUOTED)].join("\n")))
    }
}

/// Runs a check's body, and returns what went wrong on this rank.
fn attempt(check: &Check, rank: Rank, body: impl FnOnce() -> Result<()>) -> Option<String> {
    match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => None,
        Ok(Err(error)) => {
            // A panic prints itself. This must too, as the job may be past reaching a verdict.
            if error != Error::Revoked {
                let _ = writeln!(io::stderr(), "rank {rank}: {}: {error}", check.name());
            }
            Some(error.to_string())
        }
        Err(panic) => Some(words_of(&*panic).into()),
    }
}

fn words_of(panic: &(dyn Any + Send)) -> &str {
    let formatted = panic.downcast_ref::<String>().map(String::as_str);
    formatted.or_else(|| panic.downcast_ref().copied()).unwrap_or("it panicked")
}
