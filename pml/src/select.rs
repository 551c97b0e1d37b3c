//! Chooses a provider, and brings all ranks of a job to the same choice.

use serde::{Deserialize, Serialize};
use tagweave_common::parameters::{NameFilter, nearest};
use tagweave_common::{Capabilities, Component, Context, Error, Parameters, Result};

use crate::parameters::{MTL, PML};
use crate::{Opened, Registry};

/// How many others' views a rank reads in each round of [`Selection::agree`], itself included.
const FAN_IN: u64 = 8;

/// The launcher's key-value store, as start-up uses it.
pub trait Board {
    /// Publishes `entries`, and waits until every process of the job has published its own.
    fn share(&mut self, entries: &[(&str, &[u8])]) -> Result<()>;

    /// What process `index` of the job has shared under `key`.
    fn read(&mut self, index: u32, key: &str) -> Result<Vec<u8>>;
}

/// The components still in the running, best first, and why the others are out.
pub struct Selection<'a> {
    context: &'a Context<'a>,
    required: Capabilities,
    candidates: Vec<&'a dyn Component>,
    refusals: Vec<String>,
}

/// What some ranks can use. One stands for all ranks with the same candidates.
#[derive(Clone, Serialize, Deserialize)]
struct Standing {
    first_rank: u32,
    candidates: Vec<String>,
    refusals: Vec<String>,
}

impl<'a> Selection<'a> {
    /// Ranks the components that the `pml` parameter allows. A provider that lacks a `required`
    /// capability will be passed over.
    pub fn new(
        registry: &'a Registry,
        context: &'a Context<'a>,
        required: Capabilities,
    ) -> Result<Self> {
        let filter = provider_filter(registry, context.parameters)?;
        let mut selection =
            Self { context, required, candidates: Vec::new(), refusals: Vec::new() };
        let mut offers = Vec::new();
        for component in registry.components() {
            let name = component.name();
            if !name.split(',').all(|part| filter.allows(part)) {
                continue;
            }
            if name == "ofi" && !context.parameters.get(&MTL).allows(name) {
                selection.refuse(name, "the `mtl` parameter leaves it out");
                continue;
            }
            match component.query(context) {
                Ok(offer) => {
                    context
                        .log
                        .say(format_args!("{name} bids {}: {}", offer.priority, offer.reason));
                    offers.push((offer.priority, component));
                }
                Err(why) => selection.refuse(name, why),
            }
        }
        offers.sort_by_key(|&(priority, _)| std::cmp::Reverse(priority));
        selection.candidates = offers.into_iter().map(|(_, component)| component).collect();
        Ok(selection)
    }

    /// The names of the components still in the running, best first.
    pub fn ranking(&self) -> impl Iterator<Item = &'static str> {
        self.candidates.iter().map(|component| component.name())
    }

    /// Opens the best provider that will open, without asking any other rank.
    pub fn choose(mut self) -> Result<Opened> {
        let opened = self.open_best().ok_or_else(|| self.failure(&[self.standing()]))?;
        Ok(self.announce(opened))
    }

    /// Opens the best provider that every rank of the job can open, and publishes its card.
    /// Also returns the key that every rank's card is under.
    pub fn agree(mut self, board: &mut dyn Board) -> Result<(Opened, String)> {
        let mut opened = self.open_best();
        // Each attempt that fails leaves all ranks with fewer candidates.
        for attempt in 0.. {
            let card_key = format!("tagweave.card.{attempt}");
            let card = opened.as_ref().map(Opened::card).unwrap_or_default();
            let standings = self.poll_job(board, attempt, (&card_key, &card))?;
            let first = &standings[0].candidates;
            if standings.iter().all(|other| other.candidates.first() == first.first())
                && let Some(opened) = opened
            {
                return Ok((self.announce(opened), card_key));
            }
            let everyone_has =
                |name: &&String| standings.iter().all(|other| other.candidates.contains(name));
            let common = first.iter().filter(everyone_has);
            self.candidates = common
                .filter_map(|name| self.candidates.iter().find(|own| own.name() == name).copied())
                .collect();
            let Some(best) = self.candidates.first() else {
                return Err(self.failure(&standings));
            };
            self.context
                .log
                .say(format_args!("ranks differ; the best that all have is {}", best.name()));
            opened =
                opened.filter(|opened| opened.name == best.name()).or_else(|| self.open_best());
        }
        unreachable!("the candidates run out")
    }

    /// Every distinct standing in the job, the lowest rank's first. Each round multiplies the
    /// number of ranks heard from, so no rank reads more than a few values per round.
    fn poll_job(
        &self,
        board: &mut dyn Board,
        attempt: u32,
        card: (&str, &[u8]),
    ) -> Result<Vec<Standing>> {
        let (me, size) = (u64::from(self.context.me.index), u64::from(self.context.job_size));
        let mut standings = vec![self.standing()];
        let mut card = Some(card);
        let mut stride = 1;
        while stride < size || card.is_some() {
            let key = format!("tagweave.choice.{attempt}.{stride}");
            let view = postcard::to_stdvec(&standings).expect("plain data encodes");
            board.share(&card.take().into_iter().chain([(&*key, &*view)]).collect::<Vec<_>>())?;
            for distance in
                (1..FAN_IN).map(|step| step * stride).take_while(|distance| *distance < size)
            {
                let other = ((me + distance) % size) as u32;
                let theirs: Vec<Standing> = postcard::from_bytes(&board.read(other, &key)?)
                    .map_err(|cause| {
                        Error::system(format_args!("read rank {other}'s providers"), cause)
                    })?;
                standings.extend(theirs);
            }
            standings
                .sort_by(|a, b| (&a.candidates, a.first_rank).cmp(&(&b.candidates, b.first_rank)));
            standings.dedup_by(|a, b| a.candidates == b.candidates);
            stride *= FAN_IN;
        }
        standings.sort_by_key(|standing| standing.first_rank);
        Ok(standings)
    }

    fn open_best(&mut self) -> Option<Opened> {
        while let Some(&component) = self.candidates.first() {
            match Opened::new(component, self.context).and_then(|opened| self.vet(opened)) {
                Ok(opened) => return Some(opened),
                Err(why) => self.refuse(component.name(), why),
            }
            self.candidates.remove(0);
        }
        None
    }

    fn vet(&self, opened: Opened) -> Result<Opened> {
        let lacking = self.required - opened.provider.properties().capabilities;
        match lacking.iter_names().next() {
            Some((name, _)) => {
                Err(Error::unavailable(format_args!("this job needs {name}, which it lacks")))
            }
            None => Ok(opened),
        }
    }

    fn refuse(&mut self, name: &str, why: impl std::fmt::Display) {
        self.context.log.say(format_args!("{name} cannot be used: {why}"));
        self.refusals.push(format!("{name}: {why}"));
    }

    fn announce(&self, opened: Opened) -> Opened {
        self.context.log.say(format_args!("chose {}, the highest bid that opened", opened.name));
        opened
    }

    fn standing(&self) -> Standing {
        Standing {
            first_rank: self.context.me.index,
            candidates: self.ranking().map(String::from).collect(),
            refusals: self.refusals.clone(),
        }
    }

    fn failure(&self, standings: &[Standing]) -> Error {
        let asked = self
            .context
            .parameters
            .iter()
            .find(|setting| setting.spec.name == PML.spec.name && !setting.text.is_empty());
        let with =
            asked.map(|setting| format!(" with `pml = {}`", setting.text)).unwrap_or_default();
        let mut lines = Vec::new();
        if let [only] = standings {
            lines.push(format!("no provider can be used{with}"));
            lines.extend(only.refusals.iter().map(|refusal| format!("  {refusal}")));
        } else {
            lines.push("the ranks have no provider in common".into());
            for Standing { first_rank, candidates, refusals } in standings {
                let has =
                    if candidates.is_empty() { "none".into() } else { candidates.join(" or ") };
                lines.push(format!("  rank {first_rank} can use {has}"));
                lines.extend(refusals.iter().map(|refusal| format!("    {refusal}")));
            }
        }
        lines.push("`tagweave info` lists what this machine has".into());
        Error::unavailable(lines.join("\n"))
    }
}

/// The `pml` parameter in our providers' names. A name that no provider has is an error.
pub fn provider_filter(registry: &Registry, parameters: &Parameters) -> Result<NameFilter> {
    let NameFilter { names: given, exclude } = parameters.get(&PML);
    let mut known: Vec<&str> =
        registry.components().flat_map(|component| component.name().split(',')).collect();
    known.sort_unstable();
    known.dedup();
    let mut names = Vec::new();
    for name in &given {
        match name.as_str() {
            "tagweave" if exclude => {}
            "tagweave" => names.extend(&known),
            "ob1" => names.extend(["shm", "tcp"]),
            "cm" => names.push("ofi"),
            name if known.contains(&name) => names.push(name),
            name => {
                let nearest = nearest(name, known.iter().copied()).unwrap_or_default();
                let known = known.join(", ");
                let why = format!(
                    "unknown provider `{name}` in `pml`; the nearest is `{nearest}` (there are {known})"
                );
                return Err(Error::Parameter(why.into()));
            }
        }
    }
    Ok(NameFilter { names: names.into_iter().map(String::from).collect(), exclude })
}
